"""A least-significant-digit radix sort, which finds the stable order of a row of unsigned keys.

    count the values of every digit, and pair each key with its position
    for each digit, lowest first, unless all keys agree in it:
        turn the digit's counts into the start of each bucket
        move each pair to the next free place in its bucket, in the other of two arrays
    write out the positions

The length is an argument, so the sort is a routine that is compiled once and serves every module.
"""

from collections.abc import Callable

from emitters.indexing.sizes import ceil_div, doublings
from emitters.kernel.ir.builder import Builder, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I64, POINTER, Type
from emitters.kernel.memory import Scratch

_MIN_LENGTH_FOR_WIDE_DIGITS = 1 << 14
"""From this many keys on, digits have 11 bits instead of 8: the sweeps saved outweigh the larger tables of counts."""


def radix_order(
    scratch: Scratch, key_type: Type, position_type: Type, longest: int
) -> Callable[[Value, int, Value, Value], None]:
    """Reserve scratch for up to `longest` keys, and return the function `sort(keys, key_bits, order, length)`.

    That function sorts the positions in `order` by the low `key_bits` of the `keys` that go with them. Equal keys keep
    their order. `key_type` must be wide enough to hold a position too, and the length must be at least 1.
    """
    pairs = [scratch.take(2 * longest * key_type.size) for _ in range(2)]
    widest = 11 if longest >= _MIN_LENGTH_FOR_WIDE_DIGITS else 8
    counts = scratch.take((ceil_div(key_type.bits, widest) << widest) * position_type.size)

    def sort(keys: Value, key_bits: int, order: Value, length: Value) -> None:
        b, digit_bits = keys.builder, widest if key_bits > 16 else 8
        function = b.unit.routine(_radix_sort, key_type, position_type, digit_bits, ceil_div(key_bits, digit_bits))
        b.call(function, keys, order, *pairs, counts, length)

    return sort


def _radix_sort(unit: Unit, name: str, key_type: Type, count_type: Type, digit_bits: int, digits: int) -> Function:
    """Emit the routine `sort(keys, order, first, second, counts, length)`.

    `first` and `second` each have room for `length` pairs of a key and a position, and `counts` for every bucket of
    every digit.
    """
    b = unit.define(name, [POINTER] * 5 + [I64])
    keys, order, first, second, counts, length = b.parameters
    buckets, lanes = 1 << digit_bits, b.machine.vector_bytes // count_type.size

    def counter(digit: Value | int, key: Value) -> Value:
        """Return the address of the count for the bucket that `key` falls in by `digit`."""
        shift = b.as_value(digit, I64).to(key_type) * digit_bits
        return b.offset(b.offset(counts, digit * buckets, count_type), (key >> shift) & (buckets - 1), count_type)

    def post_increment(address: Value) -> Value:
        count = b.load(address, count_type)
        b.store(address, count + 1)
        return count

    with b.loop(0, digits * buckets, lanes) as at:
        b.store(b.offset(counts, at, count_type), b.constant(count_type, 0, lanes))
    # A key and its position lie side by side, so that one load and one store move both.
    with b.loop(0, length) as at:
        key = b.load(b.offset(keys, at, key_type), key_type)
        b.store(b.offset(first, at * 2, key_type), key)
        b.store(b.offset(first, at * 2 + 1, key_type), b.load(b.offset(order, at, count_type), count_type).to(key_type))
        for number in range(digits):
            post_increment(counter(number, key))

    source, target = b.variable(first), b.variable(second)
    with b.loop(0, digits) as digit:
        before, after = source.get(), target.get()
        first_key_count = b.load(counter(digit, b.load(keys, key_type)), count_type)
        is_constant_digit = first_key_count.to(I64).eq(length)
        with b.when(~is_constant_digit):
            _exclusive_sums(b, b.offset(counts, digit * buckets, count_type), buckets, count_type, lanes)
            with b.loop(0, length) as at:
                pair = b.offset(before, at * 2, key_type)
                moved = b.load(pair, key_type, 2)
                place = post_increment(counter(digit, b.load(pair, key_type)))
                b.store(b.offset(after, place.to(I64) * 2, key_type), moved)
            source.set(after)
            target.set(before)
    with b.loop(0, length) as at:
        position = b.load(b.offset(source.get(), at * 2 + 1, key_type), key_type)
        b.store(b.offset(order, at, count_type), position.to(count_type))
    return b.function


def _exclusive_sums(b: Builder, counts: Value, length: int, type: Type, lanes: int) -> None:
    """Replace each of `length` counts with the sum of the counts before it, a vector at a time."""
    zero = b.constant(type, 0, lanes)
    total = b.variable(zero)
    with b.loop(0, length, lanes) as at:
        own = sums = b.load(b.offset(counts, at, type), type, lanes)
        for shift in doublings(1, lanes):
            sums += b.shuffle(zero, range(lanes - shift, 2 * lanes - shift), sums)
        sums += total.get()
        b.store(b.offset(counts, at, type), sums - own)
        total.set(b.shuffle(sums, [lanes - 1] * lanes))
