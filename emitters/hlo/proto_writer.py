"""Writes a module as a binary `xla.HloModuleProto`, which XLA can read. It is the inverse of `readers/from_proto.py`.

Names and ids are numbered afresh, so the bytes depend only on the graph and its calling convention.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from emitters.hlo.module import Computation, ConvolutionDimensions, Instruction, Module
from emitters.hlo.opcodes import OPCODES
from emitters.hlo.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlokiln.format import schema

Fields = dict[str, Any]
"""A message's fields by name, with a dictionary for each message inside it."""
_MAY_ALIAS = 1


def to_proto(module: Module) -> bytes:
    """Return the serialised `HloModuleProto` of a module that has no internal operations."""
    numbers, ids = {each: number for number, each in enumerate(module.computations(), 1)}, itertools.count(1)
    aliases = [_record("Alias", *alias, _MAY_ALIAS) for alias in module.aliases]
    return _serialised(
        "Module",
        name=module.name or "module",
        entry_computation_name=f"computation.{numbers[module.entry]}",
        entry_computation_id=numbers[module.entry],
        computations=[_computation(each, numbers, ids) for each in numbers],
        host_program_shape=_signature(module.parameter_shapes, module.result_shape),
        input_output_alias={"entries": aliases},
        buffer_donor={"entries": [_record("Donor", *donor) for donor in module.donors]},
    )


def _serialised(message: str, **fields: Any) -> bytes:
    return bytes(schema.message_classes()[message](**fields).SerializeToString(deterministic=True))


def _record(message: str, *values: Any) -> Fields:
    """Return the fields of a message, from their values in the schema's order."""
    return {field.name: value for field, value in zip(schema.MESSAGES[message], values)}


def _signature(parameters: tuple[Shape, ...], result: Shape) -> Fields:
    names = [b"p%d" % number for number in range(len(parameters))]
    return {"parameters": list(map(_shape, parameters)), "parameter_names": names, "result": _shape(result)}


@functools.lru_cache(maxsize=4096)
def _shape(shape: Shape) -> bytes:
    if isinstance(shape, TupleShape):
        elements = list(map(_shape, shape.elements))
        return _serialised("Shape", element_type=_number("PrimitiveType", "tuple"), tuple_shapes=elements)
    return _serialised(
        "Shape",
        element_type=_number("PrimitiveType", shape.element.name),
        dimensions=shape.dims,
        is_dynamic_dimension=[False] * shape.rank,
        layout=None if shape.element is TOKEN else {"minor_to_major": shape.major_to_minor[::-1]},
    )


def _number(enumeration: str, name: str) -> int:
    return schema.ENUMS[enumeration].index(name.upper())


def _computation(computation: Computation, numbers: Mapping[Computation, int], ids: Iterator[int]) -> Fields:
    own = dict(zip(computation.instructions(), ids))
    signature = _signature(tuple(each.shape for each in computation.parameters), computation.root.shape)
    return {
        "name": f"computation.{numbers[computation]}",
        "id": numbers[computation],
        "root_id": own[computation.root],
        "program_shape": _serialised("Signature", **signature),
        "instructions": [_instruction(each, own, numbers) for each in own],
    }


def _instruction(
    instruction: Instruction, ids: Mapping[Instruction, int], numbers: Mapping[Computation, int]
) -> Fields:
    opcode, calls = instruction.opcode, [numbers[callee] for callee in instruction.calls]
    fields = {
        "name": f"{opcode}.{ids[instruction]}",
        "opcode": opcode,
        "id": ids[instruction],
        "shape": _shape(instruction.shape),
        "operand_ids": [ids[operand] for operand in instruction.operands],
        "called_computation_ids": calls[::-1] if opcode == "while" else calls,  # The proto lists a loop's body first.
        **_IMPLIED.get(opcode, {}),
    }
    for name in OPCODES[opcode].attributes:
        place, value = _place(instruction, name)
        message, _, field = place.rpartition(".")
        (fields.setdefault(message, {}) if message else fields)[field] = value
    if instruction.attributes.get("operand_layout_constraints"):
        fields["constrain_layout"] = True
    return fields


def _place(instruction: Instruction, name: str) -> tuple[str, Any]:
    """Return the dotted path of the field that holds an attribute, and the field's value."""
    opcode, value = instruction.opcode, instruction.attributes[name]
    if name == "literal":
        return name, _literal(value, instruction.array)
    if name == "operand_layout_constraints":
        shapes = (operand.array._replace(layout=layout) for operand, layout in zip(instruction.operands, value))
        return "operand_shapes_with_layout", list(map(_shape, shapes))
    if opcode == "rng-bit-generator":
        return "rng_algorithm", _number("RandomAlgorithm", value)
    path, encode = _FIELDS.get(name, (name, _unchanged))
    return f"{_MESSAGE_OF[opcode]}.{path}" if opcode in _MESSAGE_OF and path == name else path, encode(value)


def _literal(values: np.ndarray, shape: ArrayShape) -> Fields:
    """Return a literal, whose values go in the order of its layout."""
    name, flat = f"{shape.element.name}s", values.transpose(shape.major_to_minor).ravel()
    is_listed = any(field.name == name and field.repeated for field in schema.MESSAGES["Literal"])
    return {"shape": _shape(shape), name: flat.tolist() if is_listed else flat.tobytes()}


def _dim_labels(labels: ConvolutionDimensions) -> Fields:
    fields = {}
    for role, value in labels._asdict().items():
        feature = "_feature" if role in ("kernel_input", "kernel_output") else ""
        fields[f"{role}{feature}_dimension{'s' if role.endswith('spatial') else ''}"] = value
    return fields


def _unchanged(value: Any) -> Any:
    return value


def _records(message: str) -> Callable[[Any], list[Fields]]:
    return lambda rows: [_record(message, *row) for row in rows]


def _enumerated(enumeration: str, prefix: str = "") -> Callable[[str], int]:
    return lambda name: _number(enumeration, prefix + name)


_FIELDS: Mapping[str, tuple[str, Callable[[Any], Any]]] = {
    **{
        field.name.replace("dimensions", "dims"): (f"dot_dimension_numbers.{field.name}", _unchanged)
        for field in schema.MESSAGES["DotDimensions"]
    },
    "algorithm": ("precision_config.algorithm", _enumerated("Algorithm", "alg_")),
    "api_version": ("custom_call_api_version", _enumerated("CustomCallApiVersion")),
    "backend_config": ("backend_config", str.encode),
    "dim_labels": ("convolution_dimension_numbers", _dim_labels),
    "direction": ("comparison_direction", _unchanged),
    "distribution": ("distribution", _enumerated("RandomDistribution")),
    "fft_type": ("fft_type", _enumerated("FftType")),
    "index": ("tuple_index", _unchanged),
    "iota_dimension": ("dimensions", lambda axis: [axis]),
    "is_associative": ("is_associative", lambda flag: _number("TriState", f"tri_state_{flag}")),
    "number": ("parameter_number", _unchanged),
    "output_to_operand_aliasing": ("output_operand_aliasing", _records("OperandAlias")),
    "padding": ("padding_config.dimensions", _records("PaddingDimension")),
    "slice": ("slice_dimensions", _records("Range")),
    "slice_sizes": ("gather_slice_sizes", _unchanged),
    "source_target_pairs": ("source_target_pairs", _records("Pair")),
    "total_order": ("comparison_type", lambda is_total: "TOTALORDER" if is_total else ""),
    "transpose_a": ("transpose_a", _enumerated("Transpose")),
    "window": ("window.dimensions", _records("WindowDimension")),
}
"""The field and the encoding of each attribute that the proto does not keep under its own name, as it is."""
_MESSAGE_OF = {
    "cholesky": "cholesky_options",
    "gather": "gather_dimension_numbers",
    "scatter": "scatter_dimension_numbers",
    "triangular-solve": "triangular_solve_options",
}
"""The opcodes whose attributes lie in a message of their own."""
_IMPLIED: Mapping[str, Fields] = {"fusion": {"fusion_kind": b"kLoop"}, "sort": {"is_stable": True}}
"""What XLA must be told, and an instruction of hlokiln's leaves unsaid."""
