"""Expands `rng` and `rng-bit-generator` into the counter-based generators Threefry and Philox.

Both are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". Each scrambles a counter under a key, so an
element's bits depend only on its position, and the elements can be computed in any order and fused like any others.
`rng-bit-generator` assigns counters to elements as XLA:CPU does, so the two give the same bits.
"""

import math
from collections.abc import Sequence

from emitters.hlo.builder import (
    HloArray,
    concatenate,
    elementwise,
    iota,
    operands_of,
    operation,
    pack,
    stack,
    unsigned_type,
    where,
)
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import F32, U32, U64, ElementType, leaves

# These constants are part of the generators' definitions.
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def rng_bit_generator(instruction: Instruction) -> Instruction:
    """Return the next state and the random bits.

    The state holds the key and then the counter. A type of fewer than 32 bits takes the low bits of a 32-bit word.
    """
    (state,) = operands_of(instruction)
    _, output = leaves(instruction.shape)
    generate = _threefry_bits if instruction.attributes["algorithm"] == "rng_three_fry" else _philox_bits
    counter, words = generate(state, output.dims, output.element.bits == 64)
    new_state = concatenate([state[:1], stack(counter, 0), state[1 + len(counter) :]], 0)
    return pack([new_state, words.convert(unsigned_type(output.element.bits)).bitcast(output.element)])


def rng(instruction: Instruction) -> Instruction:
    """Draw from a normal distribution of mean a and deviation b, or uniformly from [a, b), for the operands a and b."""
    element, dims = instruction.array.element, instruction.array.dims
    a, b = operands_of(instruction)
    if instruction.attributes["distribution"] == "rng_normal":
        mean, deviation = a.widen(), b.widen()
        return (mean + deviation * _standard_normal(mean.element, dims)).convert(element).instruction
    if element.is_float:
        fraction = _unit_interval(a.widen().element, dims)
        # The usual a + (b - a) * fraction is avoided, because b - a can overflow.
        x = (a.widen() * (1 - fraction) + b.widen() * fraction).convert(element)
        # Rounding gives each end of the range half a share of the draws. The range excludes b, so its half goes to a.
        return where((x >= a) & (x < b), x, a).instruction
    low, high = a.convert(U64), b.convert(U64)
    # The upper half of a 128-bit product scales a random 64-bit word to [0, high - low), with no division.
    offset = elementwise("mulhi", _join(*_fresh_words(dims)), high - low)
    return (low + offset).convert(element).instruction


def _fresh_words(dims: Sequence[int]) -> list[HloArray]:
    """Return two arrays of random u32. `inline.py` replaces each `rng-key` by a key that no other draw uses."""
    return _threefry(operation("rng-key", U64, ()), _positions(dims))


def _unit_interval(element: ElementType, dims: Sequence[int]) -> HloArray:
    """Return uniform f32 or f64 numbers in [0, 1), from as many random bits as the type's significand has."""
    low, high = _fresh_words(dims)
    word, precision = (low, 24) if element is F32 else (_join(low, high), 53)
    return (word >> (element.bits - precision)).convert(element) * 2.0**-precision


def _standard_normal(element: ElementType, dims: Sequence[int]) -> HloArray:
    """Return normal numbers of mean 0 and deviation 1, by the Box-Muller transform."""
    radius = elementwise("sqrt", -2 * elementwise("log", 1 - _unit_interval(element, dims)))
    return radius * elementwise("cosine", math.tau * _unit_interval(element, dims))


def _threefry_bits(state: HloArray, dims: tuple[int, ...], wide: bool) -> tuple[list[HloArray], HloArray]:
    """Return the next counter, and random words of `dims`: u64 if `wide`, and otherwise u32."""
    key, counter = state[0], state[1]
    if wide:
        return [counter + math.prod(dims)], _join(*_threefry(key, counter + _positions(dims)))
    # Each counter gives two words. As in XLA, they become neighbours along the first dimension of even size, or along
    # the longest dimension if all are odd.
    sizes = dims or (1,)
    axis = next((axis for axis, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    before, blocks, after = sizes[:axis], -(-sizes[axis] // 2), sizes[axis + 1 :]
    words = stack(_threefry(key, counter + _positions((*before, blocks, *after))), axis + 1)
    words = words.reshape((*before, 2 * blocks, *after))[tuple(map(slice, sizes))]
    return [counter + math.prod((*before, blocks, *after))], words.reshape(dims)


def _philox_bits(state: HloArray, dims: tuple[int, ...], wide: bool) -> tuple[list[HloArray], HloArray]:
    """Return the next counter, and random words of `dims`: u64 if `wide`, and otherwise u32.

    The counter has 128 bits. If the state has only two words, the key also serves as the counter's upper half.
    """
    length = state.dims[0]
    key, low, high = state[0], state[1], state[2 if length > 2 else 0]

    def advanced(steps: HloArray | int) -> list[HloArray]:
        moved = low + steps
        return [moved, high + (moved < low).convert(U64)]

    size = math.prod(dims)
    blocks = -(-size // (2 if wide else 4))
    words = _philox(key, advanced(iota(U64, [blocks])))
    if wide:
        words = [_join(*words[:2]), _join(*words[2:])]
    return advanced(blocks)[: length - 1], stack(words, 1).reshape([blocks * len(words)])[:size].reshape(dims)


def _threefry(key: HloArray, counter: HloArray) -> list[HloArray]:
    """Return the two u32 words of Threefry-2x32 with 20 rounds."""
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    a, b = (word + subkey for word, subkey in zip(_halves(counter), keys))
    for group in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << distance) | (b >> (32 - distance))) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return [a, b]


def _philox(key: HloArray, counter: list[HloArray]) -> list[HloArray]:
    """Return the four u32 words of Philox-4x32 with 10 rounds."""
    keys = _halves(key)
    a, b, c, d = (*_halves(counter[0]), *_halves(counter[1]))
    for _ in range(10):
        a_low, a_high = _halves(a.convert(U64) * _PHILOX_MULTIPLIERS[0])
        c_low, c_high = _halves(c.convert(U64) * _PHILOX_MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ keys[0], c_low, a_high ^ d ^ keys[1], a_low
        keys = [subkey + step for subkey, step in zip(keys, _PHILOX_KEY_STEPS)]
    return [a, b, c, d]


def _positions(dims: Sequence[int]) -> HloArray:
    """Return each element's position in row-major order."""
    return iota(U64, [math.prod(dims)]).reshape(dims)


def _halves(word: HloArray) -> list[HloArray]:
    """Return the low and high halves of u64 words."""
    return [word.convert(U32), (word >> 32).convert(U32)]


def _join(low: HloArray, high: HloArray) -> HloArray:
    return low.convert(U64) | (high.convert(U64) << 32)
