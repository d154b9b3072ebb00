"""Helpers that build small modules, and that convert a module's text to the proto and JSON that XLA would write."""

import base64

import numpy as np
from google.protobuf.message import Message

from emitters.hlo import canonical
from emitters.hlo.readers import read
from emitters.hlo.verifier import verify
from hlokiln.format import schema
from tests.reference.xla import hlo_module_from_text

CALLEES = {
    "add": "a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b)",
    "less": "a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT",
    "step": "a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = (f32[], f32[]) tuple(b, a)",
    "negate": "a = f32[] parameter(0)  ROOT b = f32[] negate(a)",
    "finite": "a = f32[] parameter(0)  ROOT b = pred[] is-finite(a)",
}


def entry(body, header=""):
    """Return a module whose entry has the instructions in `body`, separated by `;`.

    `name:shape` is short for the next parameter. Any of `CALLEES` that the body names is added to the module.
    """
    lines = []
    for part in body.split(";"):
        name, _, shape = part.strip().partition(":")
        lines.append(f"  {name} = {shape} parameter({len(lines)})" if name.isidentifier() else f"  {part.strip()}")
    callees = [f"{name} {{ {text} }}" for name, text in CALLEES.items() if f"={name}" in body or f"{{{name}" in body]
    return "\n".join([f"HloModule m{header}", *callees, "ENTRY main {", *lines, "}"])


def verified(source):
    module = read(source)
    verify(module)
    return module


def encoded(source):
    """Return the canonical bytes of `source`, after reading and verifying it."""
    return canonical.encode(verified(source))


def to_proto(text):
    return hlo_module_from_text(text).as_serialized_hlo_module_proto()


def to_message(text):
    return schema.message_classes()["Module"].FromString(to_proto(text))


def to_json(text, compact=False):
    """Return the module in protobuf's JSON mapping.

    The `compact` variant has snake_case keys, and numbers rather than strings for enums and 64-bit integers.
    """
    return _json_of(to_message(text), compact)


def _json_of(message, compact):
    types = {field.name: field for field in schema.MESSAGES[message.DESCRIPTOR.name]}
    document = {}
    for descriptor, value in message.ListFields():
        field = types[descriptor.name]
        values = [_json_value(field.type, item, compact) for item in (value if field.repeated else [value])]
        document[descriptor.name if compact else descriptor.json_name] = values if field.repeated else values[0]
    return document


def _json_value(kind, value, compact):
    if isinstance(value, Message):
        return _json_of(value, compact)
    if kind == "shape":
        return _json_of(schema.message_classes()["Shape"].FromString(value), compact)
    if kind in ("floats", "doubles"):
        names = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
        return [names.get(str(x), x) for x in np.frombuffer(value, "f4" if kind == "floats" else "f8").tolist()]
    if kind == "bools":
        return list(map(bool, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if kind in schema.ENUMS and not compact:
        return schema.ENUMS[kind][value]
    return str(value) if kind.endswith("int64") and not compact else value
