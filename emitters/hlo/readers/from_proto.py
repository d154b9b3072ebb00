"""Reads `xla.HloModuleProto`, either from its binary form or as the message that the JSON reader builds.

The schema declares only the fields that hlokiln knows, and any other field is refused. It declares shapes as bytes, so
that each distinct shape is decoded once and shared by all the instructions that have it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import message as protobuf
from google.protobuf.unknown_fields import UnknownFieldSet

from emitters.hlo import limit_checks, opcodes
from emitters.hlo.module import NO_ATTRIBUTES, Alias, Donor, Instruction, Module
from emitters.hlo.readers import resolver
from emitters.hlo.readers.attributes import complete
from emitters.hlo.readers.proto_attributes import GETTERS, Getter, enum_name
from emitters.hlo.refusals import (
    DYNAMIC_SHAPES,
    SEVERAL_DEVICES,
    in_instruction,
    located,
    quoted,
    unsupported_layout,
)
from emitters.hlo.rules.checks import as_array, expect, require
from emitters.hlo.shapes import ELEMENT_TYPES, PRED, ArrayShape, Shape, TupleShape, array_shape, layout_of
from hlokiln.errors import InvalidModule, MalformedModule, ModuleError, UnsupportedModule
from hlokiln.format import schema

_SPECIAL_LAYOUTS = ("tiles", "memory_space", "physical_shape", "dynamic_shape_metadata_prefix_bytes")
"""The fields of a layout that must be unset in a dense array in ordinary memory."""


def read_proto(data: bytes) -> Module:
    """Return the module in a serialised `HloModuleProto`, or in an `HloProto` that holds one."""
    # Field 1 is the module in an `HloProto`, and the name in an `HloModuleProto`. The byte 0x1a tells them apart: it is
    # the tag of a module's computations, and a control character that no name holds.
    first_field = _parse("Wrapper", data).hlo_module
    proto = _parse("Module", first_field if b"\x1a" in first_field else data)
    module = read_message(proto)
    _refuse_unknown_fields(proto, "the module")
    return module


def read_message(proto: Any) -> Module:
    """Return the module in a decoded `HloModuleProto`."""
    if not proto.computations:
        raise MalformedModule("the module has no computations")
    limit_checks.check_instruction_count(sum(len(computation.instructions) for computation in proto.computations))
    devices = proto.device_assignment
    if max(devices.replica_count, devices.computation_count) > 1:
        raise UnsupportedModule(f"{SEVERAL_DEVICES}, but device_assignment names several devices")
    decoder = _Decoder(proto.payloads)
    drafts: dict[resolver.Reference, resolver.ComputationDraft] = {}
    for computation in proto.computations:
        if computation.id in drafts:
            raise InvalidModule(f"computation {quoted(computation.name)} has the same id as another, {computation.id}")
        drafts[computation.id] = decoder.computation(computation)

    header = resolver.ModuleHeader(proto.name)
    if proto.host_program_shape.result:
        try:
            parameters = tuple(map(decoder.shape, proto.host_program_shape.parameters))
            header.signature = (parameters, decoder.shape(proto.host_program_shape.result))
        except ModuleError as error:
            raise located(error, "host_program_shape") from None
    header.aliases = [
        Alias(tuple(entry.output_shape_index), entry.parameter_number, tuple(entry.parameter_shape_index))
        for entry in proto.input_output_alias.entries
    ]
    header.donors = [
        Donor(entry.parameter_number, tuple(entry.parameter_shape_index)) for entry in proto.buffer_donor.entries
    ]
    return resolver.resolve(header, drafts, proto.entry_computation_id)


def _parse(name: str, data: bytes) -> Any:
    try:
        return schema.message_classes()[name].FromString(data)
    except protobuf.DecodeError:
        raise MalformedModule("the bytes are not a valid HloModuleProto: they are damaged or cut short") from None


def _refuse_unknown_fields(proto: Any, place: str) -> None:
    """Refuse a message with a field that the schema lacks, since it may change what an operation means.

    Comparing the message's size with and without its unknown fields shows quickly that there are none. The slow walk
    that finds the field runs only when the sizes differ.
    """
    known = type(proto)()
    known.CopyFrom(proto)
    known.DiscardUnknownFields()
    if known.ByteSize() == proto.ByteSize():
        return
    pending = [(proto, place)]
    while pending:
        message, place = pending.pop()
        kind = message.DESCRIPTOR.name
        if kind in ("Computation", "Instruction"):
            place = f"{kind.lower()} {quoted(message.name)}"
        if unknown := UnknownFieldSet(message):
            raise UnsupportedModule(f"{place}: field {unknown[0].field_number} is unknown or not supported")
        for field, value in message.ListFields():
            if field.message_type:
                children = [value] if isinstance(value, protobuf.Message) else value
                pending += [(child, f"{place}, {field.name}") for child in children]


class _Decoder:
    """Decodes the computations of one module. Instructions with equal shapes or attributes share one object."""

    def __init__(self, payloads: Sequence[bytes]) -> None:
        self._payloads = payloads
        self._shapes: dict[bytes, Shape] = {}
        self._attributes: dict[tuple[Any, ...], Mapping[str, Any]] = {}

    def computation(self, proto: Any) -> resolver.ComputationDraft:
        draft = resolver.ComputationDraft(proto.name, proto.root_id)
        for entry in proto.instructions:
            opcode = entry.opcode
            try:
                if opcode not in GETTERS:
                    raise opcodes.refusal(opcode)
                getters = GETTERS[opcode]
                shape = self.shape(entry.shape)
                attributes = self._read_attributes(entry, opcode, shape, getters) if getters else NO_ATTRIBUTES
                calls = entry.called_computation_ids[:]
                if opcode == "while":
                    calls.reverse()  # The proto lists the body first, and `Instruction.calls` the condition.
                instruction = Instruction(opcode, shape, (), attributes, (), entry.name)
                draft.add(entry.id, instruction, entry.operand_ids[:], calls)
            except ModuleError as error:
                raise in_instruction(error, entry.name, opcode, draft.name) from None
        return draft

    def _read_attributes(
        self, proto: Any, opcode: str, shape: Shape, getters: Mapping[str, Getter]
    ) -> Mapping[str, Any]:
        if opcode == "constant":
            return {"literal": self._literal(proto.literal, shape)}
        given = {name: getter(proto) for name, getter in getters.items()}
        if opcode == "custom-call":
            given["backend_config"] = self._backend_config(proto).decode(errors="replace")
            constraints = map(self.shape, given["operand_layout_constraints"])
            given["operand_layout_constraints"] = tuple(map(layout_of, constraints))
        key = (opcode, *given.values())
        if key not in self._attributes:
            self._attributes[key] = complete(opcode, given)
        return self._attributes[key]

    def _backend_config(self, proto: Any) -> bytes:
        """Return an instruction's `backend_config`, which is inline, in a payload, or in the module's payloads."""
        payload = proto.backend_config_payload
        if not proto.HasField("backend_config_payload"):
            return bytes(proto.backend_config)
        in_table = not payload.value and 0 <= payload.id < len(self._payloads)
        return bytes(self._payloads[payload.id] if in_table else payload.value)

    def shape(self, data: bytes, depth: int = 0) -> Shape:
        """Decode a serialised shape that lies inside `depth` tuples."""
        shape = self._shapes.get(data)
        if shape is None:
            proto = _parse("Shape", data)
            _refuse_unknown_fields(proto, "the shape")
            name = enum_name("PrimitiveType", proto.element_type).lower()
            if name == "tuple":
                limit_checks.check_tuple_depth(depth + 1)
                shape = TupleShape(tuple(self.shape(element, depth + 1) for element in proto.tuple_shapes))
            elif name == "buffer":
                limit_checks.check_tuple_depth(depth + 1)
                require(len(proto.tuple_shapes) == 1, "a buffer must hold one array")
                shape = as_array(self.shape(proto.tuple_shapes[0], depth + 1), "what a buffer holds")
            else:
                shape = _array_shape(name, proto)
            self._shapes[data] = shape
        return shape

    def _literal(self, proto: Any, declared: Shape) -> Any:
        """Return a constant's values as an array, or as a tuple of literals if its shape is a tuple."""
        require(proto.shape, "the constant has no literal: its values were left out when the module was written")
        shape = self.shape(proto.shape)
        expect(shape, declared, "the literal")
        if isinstance(shape, TupleShape):
            require(
                len(proto.tuple_literals) == len(shape.elements), "the literal and its tuple shape differ in length"
            )
            return tuple(map(self._literal, proto.tuple_literals, shape.elements))
        return _array_literal(proto, as_array(shape, "a constant"))


def _array_shape(name: str, proto: Any) -> ArrayShape:
    require(proto.element_type, "the shape has no element type")
    if name not in ELEMENT_TYPES:
        raise UnsupportedModule(f"the element type {name} is not supported")
    if any(proto.is_dynamic_dimension):
        raise UnsupportedModule(DYNAMIC_SHAPES)
    element, layout = ELEMENT_TYPES[name], proto.layout
    features = {feature: getattr(layout, feature) for feature in _SPECIAL_LAYOUTS} | {
        "dim_level_types": any(layout.dim_level_types),
        "element_size_in_bits": layout.element_size_in_bits not in (0, 8 * element.size),
        "tail_padding_alignment_in_elements": layout.tail_padding_alignment_in_elements not in (0, 1),
    }
    for feature, present in features.items():
        if present:
            raise unsupported_layout(feature)
    shape = array_shape(element, proto.dimensions, layout.minor_to_major or None)
    limit_checks.check_array(shape)
    return shape


def _array_literal(proto: Any, shape: ArrayShape) -> np.ndarray:
    """Return a literal's values in row-major order. The proto stores them in the order of the shape's layout."""
    element = shape.element
    stored = getattr(proto, f"{element.name}s")
    data = stored if isinstance(stored, bytes) else np.array(stored, element.dtype).tobytes()
    found = len(data) / element.size
    require(len(data) == shape.nbytes, "{} has {} elements, but the literal has {}", shape, shape.size, f"{found:.15g}")
    raw: np.ndarray = np.frombuffer(data, np.uint8)
    if element is PRED:
        raw = np.minimum(raw, 1)
    elif element.bits < 8:
        raw = raw & ((1 << element.bits) - 1)  # Some producers extend the sign into the unused bits.
    values = raw.view(element.dtype)
    if shape.layout is None:
        return values.reshape(shape.dims)
    order = shape.major_to_minor
    in_memory_order = values.reshape([shape.dims[axis] for axis in order])
    return in_memory_order.transpose(np.argsort(order).tolist()).copy()
