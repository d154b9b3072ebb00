"""Says where `HloInstructionProto` keeps each attribute of the opcode table.

The table names attributes as HLO text does, while the proto has other names for many and nests them in messages. Each
getter returns the value that `attribute_text.py` would parse from the same attribute in text.
"""

import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from emitters.hlo import opcodes
from emitters.hlo.module import ConvolutionDimensions, WindowDimension
from emitters.hlo.rules.checks import require
from hlokiln.errors import UnsupportedModule
from hlokiln.format import schema

Getter = Callable[[Any], Any]
"""Takes an instruction's proto, and returns one attribute's value."""


def enum_name(name: str, number: int) -> str:
    """Return the name of the value `number` in the schema's enumeration `name`."""
    if not 0 <= number < len(schema.ENUMS[name]):
        raise UnsupportedModule(f"{number} is not a known value of the enumeration {name}")
    return schema.ENUMS[name][number]


def _list(path: str) -> Getter:
    """Return a getter of the repeated field at the dotted `path`, as a tuple."""
    get = attrgetter(path)
    return lambda proto: tuple(get(proto)[:])


def _records(path: str, *fields: str) -> Getter:
    """Return a getter of the repeated message at `path`, as a tuple of the `fields` of each."""
    get, values = attrgetter(path), attrgetter(*fields)
    return lambda proto: tuple(map(values, get(proto)))


def _iota_dimension(proto: Any) -> int:
    require(len(proto.dimensions) == 1, "the field dimensions must name exactly one dimension")
    return int(proto.dimensions[0])


def _window(proto: Any) -> tuple[WindowDimension, ...]:
    fields = attrgetter(*(field.name for field in schema.MESSAGES["WindowDimension"]))
    return tuple(WindowDimension(*fields(dimension)) for dimension in proto.window.dimensions)


def _dim_labels(proto: Any) -> ConvolutionDimensions:
    labels = proto.convolution_dimension_numbers
    return ConvolutionDimensions(
        labels.input_batch_dimension,
        labels.input_feature_dimension,
        tuple(labels.input_spatial_dimensions),
        labels.kernel_input_feature_dimension,
        labels.kernel_output_feature_dimension,
        tuple(labels.kernel_spatial_dimensions),
        labels.output_batch_dimension,
        labels.output_feature_dimension,
        tuple(labels.output_spatial_dimensions),
    )


def _replica_groups(proto: Any) -> tuple[tuple[int, ...], ...]:
    """Return the groups as listed. A compact form is not expanded: any with several devices gives `((0, 1),)`."""
    iota = proto.iota_collective_device_list
    mesh_size = math.prod(min(axis.size, 2) for axis in proto.mesh_axes_replica_group_list.mesh.axes)
    if max(iota.num_replica_groups, iota.num_devices_per_group, mesh_size) > 1:
        return ((0, 1),)
    return tuple(
        tuple(group.replica_ids) for group in proto.collective_device_list.replica_groups or proto.replica_groups
    )


def _operand_aliases(proto: Any) -> tuple[tuple[tuple[int, ...], int], ...]:
    aliases = proto.output_operand_aliasing
    if any(alias.operand_shape_index for alias in aliases):
        raise UnsupportedModule("a result cannot alias a part of a tuple")
    return tuple((tuple(alias.output_shape_index), alias.operand_index) for alias in aliases)


def _transpose_a(proto: Any) -> str:
    """Return `transpose_a`. The proto's default of 0 means that it is unset, which is read as NO_TRANSPOSE."""
    return enum_name("Transpose", proto.triangular_solve_options.transpose_a or 1)


def _same_names(path: str, message: str) -> dict[str, Getter]:
    """Return getters for all the fields of the `message` at `path`, which are named as the attributes are."""
    return {
        field.name: (_list if field.repeated else attrgetter)(f"{path}.{field.name}")
        for field in schema.MESSAGES[message]
    }


_ATTRIBUTES: Mapping[str, Getter] = {
    **{name: attrgetter(name) for name in ("literal", "k", "largest", "epsilon", "feature_index", "has_dynamic_root")},
    **{name: attrgetter(name) for name in ("exponent_bits", "mantissa_bits", "custom_call_target", "backend_config")},
    **{name: _list(name) for name in ("dimensions", "dynamic_slice_sizes", "fft_length")},
    **{name: attrgetter(f"comparison_{name}") for name in ("direction", "type", "order")},
    **{
        field.name.replace("dimensions", "dims"): _list(f"dot_dimension_numbers.{field.name}")
        for field in schema.MESSAGES["DotDimensions"]
    },
    **{name: attrgetter(name) for name in ("num_carries", "is_reverse")},
    "is_associative": lambda proto: enum_name("TriState", proto.is_associative) == "TRI_STATE_TRUE",
    "total_order": lambda proto: False,
    "number": attrgetter("parameter_number"),
    "index": attrgetter("tuple_index"),
    "iota_dimension": _iota_dimension,
    "slice": _records("slice_dimensions", "start", "limit", "stride"),
    "padding": _records("padding_config.dimensions", "edge_padding_low", "edge_padding_high", "interior_padding"),
    "slice_sizes": _list("gather_slice_sizes"),
    "window": _window,
    "dim_labels": _dim_labels,
    "feature_group_count": lambda proto: proto.feature_group_count or 1,
    "batch_group_count": lambda proto: proto.batch_group_count or 1,
    "algorithm": lambda proto: enum_name("Algorithm", proto.precision_config.algorithm).removeprefix("ALG_").lower(),
    "operand_precision": lambda proto: tuple(
        enum_name("Precision", number).lower() for number in proto.precision_config.operand_precision
    ),
    "result_accuracy": lambda proto: enum_name("AccuracyMode", proto.result_accuracy.mode),
    "fft_type": lambda proto: enum_name("FftType", proto.fft_type),
    "lower": attrgetter("cholesky_options.lower"),
    "distribution": lambda proto: enum_name("RandomDistribution", proto.distribution).lower(),
    "replica_groups": _replica_groups,
    "api_version": lambda proto: enum_name("CustomCallApiVersion", proto.custom_call_api_version or 1),
    "custom_call_has_side_effect": attrgetter("custom_call_has_side_effect"),
    "operand_layout_constraints": _list("operand_shapes_with_layout"),
    "output_to_operand_aliasing": _operand_aliases,
    "source_target_pairs": _records("source_target_pairs", "source", "target"),
}
"""The getter of each attribute whose place in the proto is the same for every opcode."""
_OVERRIDES: Mapping[str, Mapping[str, Getter]] = {
    "gather": _same_names("gather_dimension_numbers", "GatherDimensions"),
    "scatter": _same_names("scatter_dimension_numbers", "ScatterDimensions"),
    "triangular-solve": _same_names("triangular_solve_options", "SolveOptions") | {"transpose_a": _transpose_a},
    "rng-bit-generator": {"algorithm": lambda proto: enum_name("RandomAlgorithm", proto.rng_algorithm).lower()},
}
"""The getters that apply to one opcode only."""
GETTERS: Mapping[str, Mapping[str, Getter]] = {
    name: {
        attribute: _OVERRIDES.get(name, {}).get(attribute) or _ATTRIBUTES[attribute]
        for attribute in (*opcode.attributes, *opcode.checked)
    }
    for name, opcode in opcodes.OPCODES.items()
}
"""The getters of each opcode's attributes."""
