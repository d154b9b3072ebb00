"""A cursor over HLO text, which reads the pieces that occur all over it: names, shapes and bracketed values."""

import re

from emitters.hlo import limit_checks
from emitters.hlo.refusals import DYNAMIC_SHAPES, blaming, in_text, quoted, unsupported_layout
from emitters.hlo.shapes import ELEMENT_TYPES, ArrayShape, Shape, TupleShape, array_shape
from hlokiln.errors import MalformedModule, ModuleError, TextPlace, UnsupportedModule

Span = tuple[int, int]
"""The offsets at which a part of the text starts and ends."""

# The repetitions are possessive (`*+`, `++`), so that a failed match does not backtrack through a long input.
NAME = r"[A-Za-z_][\w.\-]*+"
STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
ARRAY = r"\w++\s*+\[[^\]\[]*+\](?:\s*+\{[\d,\s]*+(?::[^{}]*+)?\})?"


def pattern(source: str) -> re.Pattern[str]:
    """Compile a regular expression that skips any white space before it."""
    return re.compile(r"\s*+" + source, re.ASCII | re.DOTALL)


_NOT_COMMENT = re.compile(rf"""(?:[^"'/]++|{STRING}|/(?![/*]))*+""", re.DOTALL)
_COMMENT = re.compile(r"//[^\n]*+|/\*.*?\*/", re.DOTALL)
_UP_TO_BRACKET = re.compile(rf"""(?:[^"'(){{}}]++|{STRING})*+""", re.DOTALL)
_SPACE = pattern("")
_NEXT = pattern(r"([%\w.\-]{1,40}|.?)")
_NAME = pattern(rf"%?({NAME})")
_ARRAY = pattern(f"({ARRAY})")
_BUFFER = pattern(rf"b\(\s*+({ARRAY})\s*+\)")
_FLAT_TUPLE = pattern(r"(\([^()]*+\))")
_ARRAY_PARTS = re.compile(r"(\w+)\s*\[(.*)\]\s*(?:\{([^:]*)(?::(.*))?\})?", re.DOTALL)
_NUMBERS = pattern(r"(?:\d{1,19}+\s*+(?:,\s*+\d{1,19}+\s*+)*+)?")
# A line that begins an instruction or closes a computation. An attribute on a line of its own has no space before `=`.
_NEXT_STATEMENT = re.compile(rf"\n[ \t]*+(?:(?:ROOT[ \t]++)?%?{NAME}[ \t]++=|\}}[ \t]*+$)", re.MULTILINE)
_CLOSERS = {"(": ")", "{": "}"}


class Scanner:
    """A position in HLO text.

    An error blames the token at `position`, unless it is given a span of its own. A single handler can therefore add
    the line and column.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.statement = 0
        """An offset in the latest instruction, after which that instruction has no others inside it."""
        self._shapes: dict[str, Shape] = {}

    def blank_comments(self) -> None:
        """Replace comments with spaces, which keeps every line and column where it was."""
        text, pieces = self.text, []
        if "//" not in text and "/*" not in text:
            return
        while True:
            pieces.append(self.expect(_NOT_COMMENT, "text")[0])
            if self.position == len(text):
                break
            comment = _COMMENT.match(text, self.position)
            if not comment:
                raise MalformedModule("this comment or string is never closed")
            pieces.append("\n".join(" " * len(line) for line in comment[0].split("\n")))
            self.position = comment.end()
        self.text, self.position = "".join(pieces), 0

    def blame(self, error: ModuleError, span: Span) -> ModuleError:
        """Return `error` with `span` as its place, unless it already has a place in the text."""
        start, end = span
        return error if isinstance(error.place, TextPlace) else blaming(error, self._place(start, end - start))

    def locate(self, error: ModuleError) -> ModuleError:
        """Return `error` prefixed with its line and column."""
        self.peek()
        return in_text(error, error.place if isinstance(error.place, TextPlace) else self._place(self.position))

    def peek(self) -> str:
        """Skip white space, and return the next character, or an empty string at the end of the text."""
        self.match(_SPACE)
        return self.text[self.position : self.position + 1]

    def match(self, expected: re.Pattern[str]) -> re.Match[str] | None:
        """Move past `expected` and return its match, or return None if it does not come next."""
        match = expected.match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, expected: re.Pattern[str], what: str) -> re.Match[str]:
        """Move past `expected` and return its match, or raise an error that calls it `what`."""
        match = self.match(expected)
        if not match:
            raise self.unexpected(what)
        return match

    def accept(self, symbol: str) -> bool:
        """Move past `symbol` if it comes next, and return whether it did."""
        found = self.peek() == symbol[0] and self.text.startswith(symbol, self.position)
        if found:
            self.position += len(symbol)
        return found

    def require(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise self.unexpected(f"'{symbol}'")

    def unexpected(self, what: str) -> ModuleError:
        """Return the error for finding something other than `what` here.

        An instruction that is cut short shows only in what follows it, so the error then blames the end of its line.
        """
        found = _NEXT.match(self.text, self.position)
        assert found
        cause = f"expected {what}, but found {quoted(found[1]) if found[1] else 'the end of the text'}"
        following = _NEXT_STATEMENT.search(self.text, self.statement) if self.statement else None
        if following and following.start() < found.start(1):
            end = len(self.text[: following.start()].rstrip())
            cause += f" on line {self._place(found.start(1)).line}" if found[1] else ""
        elif not found[1]:
            end = len(self.text.rstrip())
        else:
            return self.blame(MalformedModule(cause), found.span(1))
        return self.blame(MalformedModule(cause), (end, end))

    def name(self) -> str:
        return self.expect(_NAME, "a name")[1]

    def bracketed(self) -> str:
        """Read and return the text from an opening brace or parenthesis to the one that closes it."""
        self.peek()
        start, expected = self.position, []
        while True:
            bracket = self.text[self.position : self.position + 1]
            if bracket in _CLOSERS:
                expected.append(_CLOSERS[bracket])
            elif not expected or bracket != expected[-1]:
                raise self.unexpected(f"'{expected[-1]}'" if expected else "'{'")
            else:
                expected.pop()
            self.position += 1
            if not expected:
                return self.text[start : self.position]
            self.match(_UP_TO_BRACKET)

    def shape(self, depth: int = 0) -> Shape:
        """Read a shape that lies inside `depth` tuples. Arrays and flat tuples are parsed once for each spelling."""
        if match := self.match(_ARRAY):
            return self.array(match, 1)
        if match := self.match(_BUFFER):
            return self.array(match, 1)
        flat = _FLAT_TUPLE.match(self.text, self.position)
        if flat and flat[1] in self._shapes:
            self.position = flat.end()
            return self._shapes[flat[1]]
        if self.peek() != "(":
            raise self.unexpected("a shape")
        limit_checks.check_tuple_depth(depth + 1)
        shape = TupleShape(self.shapes(depth + 1))
        if flat:
            self._shapes[flat[1]] = shape
        return shape

    def shapes(self, depth: int = 0) -> tuple[Shape, ...]:
        """Read a list of shapes in parentheses."""
        self.require("(")
        shapes: list[Shape] = []
        while not self.accept(")"):
            if shapes:
                self.require(",")
            shapes.append(self.shape(depth))
        return tuple(shapes)

    def array(self, match: re.Match[str], group: int) -> Shape:
        """Return the shape in the `group` of `match` that matched `ARRAY`."""
        shape = self._shapes.get(match[group])
        if shape is None:
            try:
                shape = self._shapes[match[group]] = _array_shape(match[group])
            except ModuleError as error:
                raise self.blame(error, match.span(group)) from None
        return shape

    def _place(self, offset: int, length: int | None = None) -> TextPlace:
        return TextPlace(self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset), length)


def _numbers(text: str, shape: str) -> list[int]:
    if not _NUMBERS.fullmatch(text):
        raise MalformedModule(
            f"{quoted(shape)} is not a valid shape: its dimensions and layout must be lists of numbers"
        )
    return [int(number) for number in text.replace(",", " ").split()]


def _array_shape(text: str) -> ArrayShape:
    parts = _ARRAY_PARTS.fullmatch(text)
    assert parts
    name, dims, layout, features = parts.groups()
    if name not in ELEMENT_TYPES:
        raise UnsupportedModule(f"the element type {quoted(name)} is unknown or not supported")
    element = ELEMENT_TYPES[name]
    if "<=" in dims or "?" in dims:
        raise UnsupportedModule(f"{DYNAMIC_SHAPES}: {quoted(text)}")
    # Drop the annotations that only spell out the defaults: dense levels, no tail padding, memory space 0 and the
    # element's own size. Any annotation that is left describes a layout that is not supported.
    if features := re.sub(rf"D\([D,]*+\)|L\(1\)|S\(0\)|E\({8 * element.size}\)|\s", "", features or ""):
        raise unsupported_layout(features)
    shape = array_shape(element, _numbers(dims, text), _numbers(layout or "", text) or None)
    limit_checks.check_array(shape)
    return shape
