"""Reads protobuf's JSON mapping of `xla.HloModuleProto`.

The JSON is converted to the message that the binary reader decodes, so the two forms share everything after that.
Protobuf's own `json_format` is not used, because it would need XLA's whole schema, and because it converts metadata and
large constants one value at a time.
"""

import base64
import functools
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson

from emitters import limits
from emitters.hlo import limit_checks, opcodes
from emitters.hlo.module import Module
from emitters.hlo.readers.from_proto import read_message
from emitters.hlo.refusals import brief, in_text, located, quoted
from hlokiln.errors import GraphPlace, MalformedModule, ModuleError, TextPlace, UnsupportedModule
from hlokiln.format import schema

Converter = Callable[[Any], Any]
"""Checks the JSON value of a field, and returns what the message's constructor takes for that field."""
_INTEGER_TYPES = ("int32", "int64", "uint32", "uint64")
# JSON objects nest one level for each level of a tuple, and a few more for the module, a computation, an instruction, a
# layout and a tile. Only tuples can nest without bound, so a deeper document is refused for its tuples.
_MAX_DEPTH = limits.TUPLE_DEPTH + 8
# Matches up to and including the next number `-0`. It skips strings, which may hold HLO text that must not change.
_UP_TO_NEGATIVE_ZERO = re.compile(rb'(?:[^"\-eE]++|"(?:[^"\\]++|\\.)*+"|[eE]-?|-(?!0[\s,\]}]))*+(-0)?', re.DOTALL)
_MAYBE_NEGATIVE_ZERO = re.compile(rb"-0[\s,\]}]")


def parse_json(data: bytes) -> Any:
    """Parse JSON that holds a module, keeping the sign of every zero.

    Protobuf's C++ and Go printers write a negative zero as `-0`, which orjson reads as the integer 0. A document that
    may hold one is parsed again with `-0.0` in its place. The first parse gives an error its true column.
    """
    try:
        document = orjson.loads(data)
        if _MAYBE_NEGATIVE_ZERO.search(data):
            respelled = _UP_TO_NEGATIVE_ZERO.sub(lambda match: match[0] + b".0" if match[1] else match[0], data)
            return orjson.loads(respelled)
        return document
    except orjson.JSONDecodeError as error:
        raise in_text(MalformedModule(f"invalid JSON: {error.msg}"), TextPlace(error.lineno, error.colno)) from None


def read_json(document: Mapping[str, Any]) -> Module:
    """Return the module in a parsed `HloModuleProto`, or in an `HloProto` that holds one."""
    inner = document.get("hloModule") or document.get("hlo_module") or document
    fields = _MessageConverter().fields("Module", inner)
    return read_message(schema.message_classes()["Module"](**fields))


class _MessageConverter:
    """Turns JSON objects into the keyword arguments of their messages."""

    def __init__(self) -> None:
        self._converters: dict[str, dict[str, tuple[str, Converter | None]]] = {}
        self._shapes: dict[bytes, bytes] = {}
        self._depth = 0
        self._instructions = 0

    def fields(self, message: str, document: Any) -> dict[str, Any]:
        """Return the keyword arguments that build the schema's `message` from the JSON object `document`."""
        if type(document) is not dict and not isinstance(document, Mapping):
            raise _expected("an object", document)
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise limit_checks.tuples_too_deep()
        converters = self._converters.get(message) or self._make_converters(message)
        fields: dict[str, Any] = {}
        for key, value in document.items():
            try:
                if key not in converters:
                    # A null or an empty list would be absent from the binary form, so it cannot matter.
                    if value not in (None, []):
                        raise UnsupportedModule("this field is unknown or not supported")
                    continue
                name, convert = converters[key]
                if convert and value is not None:
                    if name in fields:
                        raise MalformedModule("this field is given twice, in camelCase and in snake_case")
                    fields[name] = convert(value)
            except ModuleError as error:
                raise _located_in(error, message, document, key) from None
        self._depth -= 1
        return fields

    def _make_converters(self, message: str) -> dict[str, tuple[str, Converter | None]]:
        """Return the name and converter of each field, under both of its spellings. An ignored field has None."""
        converters = self._converters[message] = {}
        for field in schema.MESSAGES[message]:
            first, *rest = field.name.split("_")
            entry = (field.name, None if field.type.startswith("ignored") else self._converter(field))
            camel_case = first + "".join(map(str.capitalize, rest))
            converters[field.name] = converters[camel_case] = entry
        return converters

    def _converter(self, field: schema.Field) -> Converter:
        convert: Converter
        if field.type in _INTEGER_TYPES:
            bounds = np.iinfo(field.type)
            return functools.partial(_integers if field.repeated else _integer, range(bounds.min, bounds.max + 1))
        if field.type == "Instruction":
            return self._instruction_list
        if field.type in schema.MESSAGES:
            convert = functools.partial(self.fields, field.type)
        elif field.type in schema.ENUMS:
            convert = functools.partial(_enum, schema.ENUMS[field.type])
        else:
            convert = self._shape if field.type == "shape" else _SCALARS[field.type]
        return (lambda values: list(map(convert, _array(values)))) if field.repeated else convert

    def _instruction_list(self, values: Any) -> list[dict[str, Any]]:
        self._instructions += len(_array(values))
        limit_checks.check_instruction_count(self._instructions)
        return [self.fields("Instruction", value) for value in values]

    def _shape(self, document: Any) -> bytes:
        """Return a shape as a serialised message. A module repeats few shapes, so each is converted only once."""
        try:
            key = orjson.dumps(document, default=dict)
        except orjson.JSONEncodeError:  # The shape is faulty, and converting it raises an error that says how.
            return self._serialised_shape(document)
        if key not in self._shapes:
            self._shapes[key] = self._serialised_shape(document)
        return self._shapes[key]

    def _serialised_shape(self, document: Any) -> bytes:
        return bytes(schema.message_classes()["Shape"](**self.fields("Shape", document)).SerializeToString())


def _located_in(error: ModuleError, message: str, document: Mapping[str, Any], key: str) -> ModuleError:
    """Return `error` prefixed with the field `key`, and with the computation or instruction that `document` is."""
    # The name of one of these lists adds nothing to an error that already says where in the list it arose.
    is_list = key in ("computations", "instructions", "tupleShapes", "tuple_shapes")
    if not is_list or ": " not in str(error):
        error = located(error, brief(key))
    if message == "Instruction" and (opcode := str(document.get("opcode"))) not in opcodes.OPCODES:
        error = opcodes.refusal(opcode)  # An unsupported opcode is the real cause of its unknown fields.
    if message in ("Computation", "Instruction"):
        name = document.get("name", "")
        error = located(error, f"{message.lower()} {quoted(name)}")
        inner = error.place if isinstance(error.place, GraphPlace) else GraphPlace()
        error.place = inner._replace(computation=str(name)) if message == "Computation" else GraphPlace("", str(name))
    return error


def _expected(what: str, value: Any) -> MalformedModule:
    return MalformedModule(f"expected {what}, not {reprlib.repr(value)}")


def _array(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        raise _expected("an array", value)
    return value


def _integer(bounds: range, value: Any) -> int:
    try:
        if type(value) in (int, str) or (type(value) is float and value.is_integer()):
            number = int(value)
            if bounds.start <= number < bounds.stop:
                return number
    except ValueError:
        pass
    raise _expected(f"an integer in [{bounds.start}, {bounds.stop})", value)


def _integers(bounds: range, values: Any) -> Any:
    """Convert a list of integers. A long list of plain numbers, such as a constant's, is checked as a whole."""
    is_long_and_plain = len(_array(values)) > 8 and set(map(type, values)) == {int}
    if is_long_and_plain and min(values) in bounds and max(values) in bounds:
        return values
    return [_integer(bounds, value) for value in values]


def _enum(names: list[str], value: Any) -> int:
    if not isinstance(value, str):
        return _integer(range(1 << 31), value)
    if value not in names:
        raise UnsupportedModule(f"the value {quoted(value)} is unknown")
    return names.index(value)


def _bool(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _expected("true or false", value)
    return value


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise _expected("a string", value)
    # A Python string may hold a lone surrogate, which protobuf would not accept.
    return value if value.isascii() else value.encode(errors="replace").decode()


def _bytes(value: Any) -> bytes:
    try:  # The JSON mapping allows standard and URL-safe base64, with or without padding.
        text = _string(value).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise _expected("base64", value) from None


def _floats(dtype: type[np.floating[Any]], values: Any) -> np.ndarray:
    try:
        if set(map(type, _array(values))) <= {float, int, str}:
            with np.errstate(over="raise"):
                return np.fromiter(map(float, values), np.float64, len(values)).astype(dtype)
    except (ValueError, OverflowError, FloatingPointError):
        pass
    raise MalformedModule(f"expected numbers that fit {np.dtype(dtype).name}, 'NaN', 'Infinity' or '-Infinity'")


_SCALARS: Mapping[str, Converter] = {
    "bool": _bool,
    "string": _string,
    "bytes": _bytes,
    "float": lambda value: float(_floats(np.float32, [value])[0]),
    "floats": lambda values: _floats(np.float32, values).tobytes(),
    "doubles": lambda values: _floats(np.float64, values).tobytes(),
    "bools": lambda values: bytes(map(_bool, _array(values))),
}
