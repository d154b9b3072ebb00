"""The canonical form: bytes that hold all that decides a module's results and calling convention, and nothing else.

These bytes are hashed into the cache key, and the compiler starts from the module that `decode` makes of them, so two
modules with one key compile to one artifact.

Instructions are ordered by a depth-first walk of the graph, so names, ids, dead code and the source's order leave no
trace. Equal computations are stored once. So are equal get-tuple-elements, because XLA's dumps write them all as `x#1`.
No other instructions are merged, so two `rng`s stay two.

The bytes are a header, a JSON document and the constants' values. The document holds the calling convention and three
tables, whose entries refer to each other by position:

    shapes:     (element type, dimensions, layout), or ("tuple", element shapes, null)
    operations: (opcode, shape, attribute values, called computations), which is an instruction less its operands
    bodies:     (number of parameters, root, rows), where a row is an operation followed by its operands' rows
"""

import struct
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import orjson

from emitters.hlo.external_calls import is_external
from emitters.hlo.module import (
    NO_ATTRIBUTES,
    Alias,
    Computation,
    ConvolutionDimensions,
    Donor,
    Instruction,
    Module,
    WindowDimension,
    post_order,
)
from emitters.hlo.opcodes import OPCODES
from emitters.hlo.shapes import ELEMENT_TYPES, ArrayShape, Shape, TupleShape

_HEADER = struct.Struct("<4sIQ")
"""The magic bytes, the version, and the length of the JSON document."""
_MAGIC, _VERSION = b"HLOC", 1
_ALIGNMENT = 16
"""The document and each constant are padded to this many bytes, so that `decode` can view the constants in place."""


def encode(module: Module) -> bytes:
    """Return the canonical bytes of a verified module."""
    bodies: dict[Computation, list[Instruction]] = {}

    def callees(computation: Computation) -> list[Computation]:
        bodies[computation] = computation.instructions()
        return [callee for instruction in bodies[computation] for callee in instruction.calls]

    encoder = _Encoder()
    for computation in post_order([module.entry], callees):
        encoder.add(computation, bodies[computation])
    parameters = [encoder.shape(shape, keep_layout=True) for shape in module.parameter_shapes]
    result = encoder.shape(module.result_shape, keep_layout=True)
    tables = [list(table) for table in (encoder.shapes, encoder.operations, encoder.bodies)]
    convention = [parameters, result, sorted(module.aliases), sorted(module.donors)]
    document = orjson.dumps([*tables, *convention], default=tuple)
    document += b" " * (-len(document) % _ALIGNMENT)
    values = [part for data in encoder.literals for part in (data, bytes(-len(data) % _ALIGNMENT))]
    return b"".join([_HEADER.pack(_MAGIC, _VERSION, len(document)), document, *values])


def _position(table: dict[Any, int], entry: Hashable) -> int:
    """Return the position of `entry` in `table`, appending it if it is new."""
    return table.setdefault(entry, len(table))


class _Encoder:
    """Builds the tables. Each maps an entry to its position, and `literals` maps a constant's bytes to their offset."""

    def __init__(self) -> None:
        self.shapes: dict[Hashable, int] = {}
        self.operations: dict[Hashable, int] = {}
        self.bodies: dict[Hashable, int] = {}
        self.literals: dict[bytes, int] = {}
        self._literal_bytes = 0
        self._computations: dict[Computation, int] = {}
        # The readers share equal shapes and attributes, so most lookups go by `id` and need not build an entry.
        self._shape_objects: dict[tuple[int, bool], int] = {}
        self._operation_objects: dict[Hashable, int] = {}

    def add(self, computation: Computation, instructions: list[Instruction]) -> None:
        """Add the body of a computation whose callees have been added."""
        # A layout matters only on a bitcast, on its operand, and on an external call. All other layouts are dropped.
        bitcasts = [instruction for instruction in instructions if instruction.opcode == "bitcast"]
        laid_out = {*bitcasts, *(bitcast.operands[0] for bitcast in bitcasts), *filter(is_external, instructions)}
        positions: dict[Instruction, int] = {}
        tuple_elements: dict[tuple[int, ...], int] = {}
        position_of = positions.__getitem__
        rows: list[tuple[int, ...]] = []
        for instruction in instructions:
            keep_layout = instruction in laid_out
            ids = instruction.opcode, id(instruction.shape), id(instruction.attributes), instruction.calls, keep_layout
            operation = self._operation_objects.get(ids)
            if operation is None:
                operation = self._operation_objects[ids] = self._operation(instruction, keep_layout)
            row, position = (operation, *map(position_of, instruction.operands)), len(rows)
            if instruction.opcode == "get-tuple-element":
                position = tuple_elements.setdefault(row, position)
            if position == len(rows):
                rows.append(row)
            positions[instruction] = position
        body = (len(computation.parameters), positions[computation.root], tuple(rows))
        self._computations[computation] = _position(self.bodies, body)

    def shape(self, shape: Shape, keep_layout: bool) -> int:
        """Return the position of `shape` in the table of shapes."""
        ids = (id(shape), keep_layout)
        if ids not in self._shape_objects:
            entry: Hashable
            if isinstance(shape, TupleShape):
                entry = ("tuple", tuple(self.shape(element, keep_layout) for element in shape.elements), None)
            else:
                entry = (shape.element.name, shape.dims, shape.layout if keep_layout else None)
            self._shape_objects[ids] = _position(self.shapes, entry)
        return self._shape_objects[ids]

    def _operation(self, instruction: Instruction, keep_layout: bool) -> int:
        """Return the position in the table of operations. A constant's one attribute is the offset of its values."""
        if instruction.opcode == "constant":
            values = (self._offset(instruction.attributes["literal"].tobytes()),)
        else:
            values = tuple(instruction.attributes[name] for name in OPCODES[instruction.opcode].attributes)
        calls = tuple(self._computations[callee] for callee in instruction.calls)
        shape = self.shape(instruction.shape, keep_layout)
        return _position(self.operations, (instruction.opcode, shape, values, calls))

    def _offset(self, data: bytes) -> int:
        if data not in self.literals:
            self.literals[data] = self._literal_bytes
            self._literal_bytes += len(data) + -len(data) % _ALIGNMENT
        return self.literals[data]


def decode(data: bytes) -> Module:
    """Return the module that `encode` wrote. It has no names, and its literals are read-only views of `data`."""
    magic, version, length = _HEADER.unpack_from(data)
    if (magic, version) != (_MAGIC, _VERSION):
        raise ValueError(f"not a canonical module of version {_VERSION}")
    view = memoryview(data)[_HEADER.size :]
    shape_rows, operation_rows, bodies, parameters, result, aliases, donors = orjson.loads(view[:length])

    shapes: list[Shape] = []
    for element, dims, layout in shape_rows:
        if element == "tuple":
            shapes.append(TupleShape(tuple(shapes[position] for position in dims)))
        else:
            shapes.append(ArrayShape(ELEMENT_TYPES[element], tuple(dims), _frozen(layout)))
    operations = [
        (opcode, shapes[shape], _attributes(opcode, shapes[shape], values, view[length:]), calls)
        for opcode, shape, values, calls in operation_rows
    ]

    computations: list[Computation] = []
    for parameter_count, root, rows in bodies:
        instructions: list[Instruction] = []
        instruction_at = instructions.__getitem__
        for operation, *operands in rows:
            opcode, shape, attributes, calls = operations[operation]
            callees = tuple([computations[callee] for callee in calls]) if calls else ()
            instructions.append(Instruction(opcode, shape, tuple(map(instruction_at, operands)), attributes, callees))
        computations.append(Computation(tuple(instructions[:parameter_count]), instructions[root]))
    return Module(
        computations[-1],
        tuple(shapes[position] for position in parameters),
        shapes[result],
        tuple(Alias(*_frozen(alias)) for alias in aliases),
        tuple(Donor(*_frozen(donor)) for donor in donors),
    )


def _frozen(value: Any) -> Any:
    """Return `value` with JSON's lists turned back into tuples, at every depth."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _attributes(opcode: str, shape: Shape, values: list[Any], literals: memoryview) -> Mapping[str, Any]:
    if opcode == "constant":
        assert isinstance(shape, ArrayShape)
        return {"literal": np.frombuffer(literals, shape.element.dtype, shape.size, values[0]).reshape(shape.dims)}
    attributes = dict(zip(OPCODES[opcode].attributes, _frozen(values)))
    if "window" in attributes:
        attributes["window"] = tuple(WindowDimension(*dimension) for dimension in attributes["window"])
    if "dim_labels" in attributes:
        attributes["dim_labels"] = ConvolutionDimensions(*attributes["dim_labels"])
    return attributes or NO_ATTRIBUTES
