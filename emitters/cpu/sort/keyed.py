"""Sorts a row whose comparator orders keys, by turning the keys into unsigned integers.

Keys are packed into *words* of up to 64 bits. The positions are sorted by each word in turn, least significant first,
in the quickest of three stable ways:

- A short row is ranked by counting.
- In a longer row, if a word and a position fit in one integer, those integers go through a sorting network.
- Any other row, and any very long one, takes a radix sort.

A sort of one operand needs no positions if each element can be rebuilt from its key, since equal elements cannot then
be told apart. That may depend on the data: JAX gives -0 the key of +0, and gives all NaNs one key. Such a sort
of bytes only counts how often each value occurs.
"""

from collections.abc import Sequence

from emitters.cpu.compress import compressed, count_true
from emitters.cpu.context import CpuContext
from emitters.cpu.sort import network
from emitters.cpu.sort.radix import radix_order
from emitters.cpu.sort.rows import Row, Span, load_positions
from emitters.cpu.sort.tally import sort_bytes
from emitters.indexing.algebra import Index, Indices
from emitters.kernel.comparators import KeyOrder
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import I32, I64, U32, U64, UNSIGNED, Type
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import vector_loop
from emitters.kernel.nested import evaluate

_MAX_COUNTED_VECTORS = 12
"""A row whose words fill at most this many vectors is ranked by counting rather than by the radix sort."""
_MAX_COUNTED_LENGTH = 24
"""A row of at most this many elements is ranked by counting rather than by the network."""
_FEWEST_NETWORK_LANES = 8
"""With fewer integers than this in a vector, the radix sort is faster than the network."""
_FEWEST_NETWORK_ELEMENTS = 1 << 12
"""A smaller sort would not repay compiling the network, which takes three times as long as the radix sort."""
_MAX_PAIRED_LENGTH = 1 << 12
"""In a longer row, the radix sort orders positions faster than the network does."""
_TALLIED = range(256, 1 << 31)
"""The lengths of the rows of bytes that are sorted by counting each value."""
_SAMPLES = 512
"""How many elements of a row are read to choose the bounds of its parts."""


class KeyedSort:
    """Emits the sort of the row at `index` by its `keys`, of which the first is the most significant."""

    def __init__(self, context: CpuContext, index: Indices, keys: Sequence[KeyOrder]) -> None:
        self._b, self._scratch, self._words = context.builder, context.scratch, _in_words(keys)
        self._type = U64 if max(Row(context, index).position_type.bits, _bits(keys)) > 32 else U32
        row = self._row = Row(context, index, self._type.size)
        self._keys, self._order = self._array(self._type), self._array(row.position_type)
        element, is_alone = keys[0].key.array.element, _is_like_the_only_operand(keys, row)
        is_plain = keys[0].key.opcode == "parameter" and (keys[0].total_order or not element.is_float)
        self._tallies = is_alone and is_plain and element.bits == 8 and element.is_integer and row.length in _TALLIED
        self._sorts_values = self._tallies or (is_alone and element.bits >= 16 and self._has_network(self._type))
        self._may_need_order = not (self._sorts_values and is_plain)
        self._is_lossy = self._b.variable(self._b.constant(U32, 0, row.width))
        """Nonzero in each lane that has met an element which its key does not give back."""

    def sort_whole(self) -> None:
        """Emit the sort of the whole row."""

        def collect(lanes: Lanes, at: Index) -> None:
            values = self._row.read(lanes, at)
            self._note_loss(lanes, values)
            self._store(self._keys, lanes.start(at), self._word(self._words[-1], values))
            if self._may_need_order:
                self._store(self._order, lanes.start(at), lanes.value(at).to(self._row.position_type))

        self._row.loop(collect)
        self._sort(None)

    def sort_part(self, part: Index, parts: int) -> None:
        """Emit the sort of the elements in one of several ranges of the first word. `parts.py` explains it."""
        b, row, number = self._b, self._row, Lanes(self._b).value(part)
        sample = self._sample()
        low = b.select(number.eq(0), 0, self._ranked(sample, number * (_SAMPLES // parts)))
        high = self._ranked(sample, (number + 1) * (_SAMPLES // parts))
        first, count = (b.variable(b.constant(I64, 0)) for _ in range(2))

        def collect(lanes: Lanes, at: Index) -> None:
            values = row.read(lanes, at)
            self._note_loss(lanes, values)
            word = self._word(self._words[0], values)
            is_below = lanes.among(word < low)
            is_mine = lanes.among((word >= low) & ((word < high) | number.eq(parts - 1)))
            self._store(self._keys, count.get(), compressed(self._word(self._words[-1], values), is_mine))
            if self._may_need_order:
                self._store(self._order, count.get(), compressed(lanes.value(at).to(I32), is_mine))
            first.set(first.get() + count_true(is_below))
            count.set(count.get() + count_true(is_mine))

        row.loop(collect)
        with b.when(count.get() > 0):
            self._sort(Span(first.get(), count.get()))

    def _sample(self) -> Value:
        """Return an array with the first word of evenly spaced elements."""
        sample, step = self._scratch.take(_SAMPLES * self._type.size), self._row.length // _SAMPLES

        def copy(lanes: Lanes, at: Index) -> None:
            self._store(sample, lanes.start(at), self._word(self._words[0], self._row.read(lanes, at * step)))

        vector_loop(self._b, _SAMPLES, self._row.width, copy)
        return sample

    def _ranked(self, sample: Value, rank: Value) -> Value:
        """Return the greatest word that has at most `rank` of the `sample` below it, by finding one bit at a time."""
        b, type = self._b, self._type
        found = b.variable(b.constant(type, 0))
        with b.loop(0, type.bits) as step:
            tried = found.get() | (b.constant(type, 1 << (type.bits - 1)) >> step.to(type))
            below = b.variable(b.constant(I64, 0))
            with b.loop(0, _SAMPLES, self._row.width) as at:
                below.set(below.get() + count_true(self._load(sample, at, type) < tried))
            found.set(b.select(below.get() <= rank, tried, found.get()))
        return found.get()

    def _sort(self, span: Span | None) -> None:
        """Sort what has been collected, which is the last word and the position of each element, into the results."""
        b = self._b
        if not self._may_need_order:
            self._sort_values(span)
        elif not self._sorts_values:
            self._sort_positions(span)
        else:
            with b.when(b.any(self._is_lossy.get().ne(0))):
                self._sort_positions(span)
            with b.otherwise():
                self._sort_values(span)

    def _sort_values(self, span: Span | None) -> None:
        def write(lanes: Lanes, at: Index) -> None:
            self._row.write(lanes, at, [self._rebuilt(self._load(self._keys, lanes.start(at), self._type))], span)

        if self._tallies:
            sort_bytes(self._keys, self._length(span))
        else:
            network.sort_integers(self._keys, self._type, self._length(span))
        self._row.loop(write, span)

    def _sort_positions(self, span: Span | None) -> None:
        row, order, length = self._row, self._order, self._length(span)
        # Where positions are only the rare alternative to sorting values, a second network is not worth compiling.
        is_one_short_word = self._type is U32 and row.length <= _MAX_PAIRED_LENGTH
        if is_one_short_word and self._has_network(U64) and not self._sorts_values:
            self._order_by_network(span)
        elif row.length <= _MAX_COUNTED_VECTORS * row.context.lanes_of(self._type.size):
            for word in reversed(self._words):
                self._gather_word(word, order, span)
                order = self._counted(order)
        else:
            sort = radix_order(self._scratch, self._type, row.position_type, row.length)
            for word in reversed(self._words):
                self._gather_word(word, order, span)
                sort(self._keys, _bits(word), order, length)
        row.write_in_order(order, span)

    def _gather_word(self, word: Sequence[KeyOrder], order: Value, span: Span | None) -> None:
        """Fill the array of keys with a `word` of the elements in `order`. The last word is there from the start."""
        row = self._row

        def gather(lanes: Lanes, at: Index) -> None:
            values = row.read(lanes, load_positions(lanes, order, row.position_type, at, row.length))
            self._store(self._keys, lanes.start(at), self._word(word, values))

        if word is not self._words[-1]:
            row.loop(gather, span)

    def _order_by_network(self, span: Span | None) -> None:
        """Sort the positions, each as the low half of an integer that has its word in the high half."""
        b, pairs, length = self._b, self._array(U64), self._length(span)
        with b.loop(0, length, self._row.width) as at:
            key, position = (self._load(array, at, U32).to(U64) for array in (self._keys, self._order))
            self._store(pairs, at, key << 32 | position)
        network.sort_integers(pairs, U64, length)
        with b.loop(0, length, self._row.width) as at:
            self._store(self._order, at, self._load(pairs, at, U64).to(U32))

    def _counted(self, order: Value) -> Value:
        """Return `order` sorted by counting the words that precede each. That is quadratic, but has no branches."""
        b, row, type, result = self._b, self._row, self._type, self._array(I32)

        def place(lanes: Lanes, at: Index) -> None:
            mine, rank = self._load(self._keys, lanes.start(at), type), b.variable(b.constant(I32, 0, row.width))
            with b.loop(0, row.length) as other:
                theirs = b.load(b.offset(self._keys, other, type), type)
                goes_first = (theirs < mine) | (theirs.eq(mine) & (other.to(I32) < lanes.value(at).to(I32)))
                rank.set(b.select(goes_first, rank.get() + 1, rank.get()))
            b.store(b.offset(result, rank.get(), I32), self._load(order, lanes.start(at), I32), lanes.mask)

        row.loop(place)
        return result

    def _word(self, keys: Sequence[KeyOrder], values: Sequence[Value]) -> Value:
        """Return the word that packs `keys`, for the element that has the operands' `values`."""
        b, word = self._b, None
        known = dict(zip(self._row.comparator.parameters[::2], values))
        for by, value in zip(keys, evaluate(b, [by.key for by in keys], known)):
            key = formats.order_key(value, by.key.array.element, by.total_order)
            widened = (~key if by.descending else key).to(self._type)
            word = widened if word is None else word << key.type.bits | widened
        assert word is not None
        return b.splat(word, self._row.width)

    def _rebuilt(self, word: Value) -> Value:
        """Return the element that has the one key in `word`, supposing that a key is the element itself."""
        ((by,),) = self._words
        key = word.to(UNSIGNED[_bits([by])])
        return formats.from_order_key(~key if by.descending else key, by.key.array.element, by.total_order)

    def _note_loss(self, lanes: Lanes, values: Sequence[Value]) -> None:
        if self._sorts_values and self._may_need_order:
            rebuilt, bits = self._rebuilt(self._word(self._words[0], values)), UNSIGNED[values[0].type.bits]
            differs = lanes.among(rebuilt.bitcast(bits).ne(values[0].bitcast(bits)))
            self._is_lossy.set(self._b.select(differs, 1, self._is_lossy.get()))

    def _has_network(self, type: Type) -> bool:
        row = self._row
        is_large = row.length > _MAX_COUNTED_LENGTH and row.operands[0].array.size >= _FEWEST_NETWORK_ELEMENTS
        return is_large and row.context.lanes_of(type.size) >= _FEWEST_NETWORK_LANES

    def _length(self, span: Span | None) -> Value:
        return span.length if span else self._b.constant(I64, self._row.length)

    def _array(self, type: Type) -> Value:
        """Return scratch for an entry for each element, with room after them for whole vectors."""
        return self._scratch.take(self._row.length * type.size + network.PADDING_BYTES)

    def _load(self, array: Value, at: Operand, type: Type) -> Value:
        return self._b.load(self._b.offset(array, at, type), type, self._row.width)

    def _store(self, array: Value, at: Operand, vector: Value) -> None:
        self._b.store(self._b.offset(array, at, vector.type), self._b.splat(vector, self._row.width))


def _bits(keys: Sequence[KeyOrder]) -> int:
    return sum(8 * by.key.array.element.size for by in keys)


def _in_words(keys: Sequence[KeyOrder]) -> list[list[KeyOrder]]:
    """Return the keys in runs that each fit in 64 bits."""
    words: list[list[KeyOrder]] = [[]]
    for by in keys:
        if _bits([*words[-1], by]) > 64:
            words.append([])
        words[-1].append(by)
    return words


def _is_like_the_only_operand(keys: Sequence[KeyOrder], row: Row) -> bool:
    """Return whether there is one key and one operand, of one type."""
    return len(keys) == 1 and [operand.array.element for operand in row.operands] == [keys[0].key.array.element]
