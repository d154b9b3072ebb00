"""Expands the conversions that the elemental emitter lacks: bitcasts that change width, and stochastic rounding."""

import functools
import operator

from emitters.hlo.builder import (
    HloArray,
    elementwise,
    iota,
    make_complex,
    operands_of,
    stack,
    unsigned_type,
    where,
)
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import component_type


def bitcast_convert(instruction: Instruction) -> Instruction:
    """Rebuild a bitcast between widths, or to or from a complex type, from shifts of unsigned words.

    The array of the narrower type has an extra last dimension, which lists the pieces of a wide element from the least
    significant. A complex number counts as its real part followed by its imaginary part.
    """
    (x,) = operands_of(instruction)
    target, dims = instruction.array.element, instruction.array.dims
    if x.element.bits == target.bits and not (x.element.is_complex or target.is_complex):
        return instruction
    if x.element.is_complex:
        x = stack([x.real, x.imag], x.rank)
    part = component_type(target)
    part_dims = (*dims, 2) if target.is_complex else dims
    words = x.bitcast(unsigned_type(x.element.bits))
    if x.element.bits > part.bits:
        words = _split_words(words, part.bits)
    elif x.element.bits < part.bits:
        words = _join_words(words.reshape((*part_dims, part.bits // x.element.bits)), part.bits)
    parts = words.reshape(part_dims).bitcast(part)
    return (make_complex(parts[..., 0], parts[..., 1]) if target.is_complex else parts).instruction


def _split_words(words: HloArray, bits: int) -> HloArray:
    """Return each word's pieces of `bits` bits along a new last dimension."""
    shifts = iota(words.element, [words.element.bits // bits]) * bits
    mask = (1 << bits) - 1
    return ((words[..., None] >> shifts) & mask).convert(unsigned_type(bits))


def _join_words(pieces: HloArray, bits: int) -> HloArray:
    """Return the words of `bits` bits that the pieces along the last dimension make up."""
    word, piece_bits = unsigned_type(bits), pieces.element.bits
    shifted = (pieces[..., n].convert(word) << (n * piece_bits) for n in range(pieces.dims[-1]))
    return functools.reduce(operator.or_, shifted)


def stochastic_convert(instruction: Instruction) -> Instruction:
    """Round away from zero if the random bits, read as a fraction of 1, are below the fractional part."""
    x, random = operands_of(instruction)
    x = x.widen()
    whole = elementwise("floor", abs(x))
    threshold = ((abs(x) - whole) * 2.0**random.element.bits).convert(random.element)
    magnitude = where(random < threshold, whole + 1, whole)
    return where(x < 0, -magnitude, magnitude).convert(instruction.array.element).instruction
