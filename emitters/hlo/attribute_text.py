"""Parses and formats the values of attributes in HLO text, such as `{size=3x3 pad=1_1x1_1}` or `b01f_01io->b01f`.

`PARSERS` has a parser for each attribute's name, and `format_value` is their inverse. A parser checks only the syntax;
the opcode's shape rule checks whether the value makes sense.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from emitters.hlo.module import Alias, ConvolutionDimensions, Donor, WindowDimension
from emitters.hlo.refusals import quoted
from hlokiln.errors import MalformedModule, UnsupportedModule

_INTEGER = r"-?[0-9]{1,19}"
_LIST = rf"\{{\s*+(?:{_INTEGER}\s*+(?:,\s*+{_INTEGER}\s*+)*+)?\}}"
_RANGE = rf"\[\s*({_INTEGER})\s*:\s*({_INTEGER})\s*(?::\s*({_INTEGER})\s*)?\]"
_ALIAS = rf"({_LIST})\s*:\s*\(\s*({_INTEGER})\s*,\s*({_LIST})\s*(?:,\s*(?:may|must)-alias\s*)?\)"
_DONOR = rf"\(\s*({_INTEGER})\s*,\s*({_LIST})\s*\)"
_TOLERANCE = r"tolerance\s*=\s*\{(?:\s*+(?:atol|rtol|ulps)\s*=\s*[-+.\w]++\s*+,?)*+\s*\}"
_WINDOW_FIELDS = {
    "size": "size",
    "stride": "stride",
    "lhs_dilate": "base_dilation",
    "rhs_dilate": "window_dilation",
    "rhs_reversal": "reversed",
}
"""The field of `WindowDimension` for each name in text. `pad` is not listed, because it sets two fields."""


def _match(pattern: str, text: str, example: str) -> re.Match[str]:
    """Match the whole of `text`, or raise an error that shows `example` as a valid value."""
    match = re.fullmatch(pattern, text, re.ASCII | re.DOTALL)
    if not match:
        raise MalformedModule(f"expected a value such as {example}, not {quoted(text)}")
    return match


def _items(item: str, text: str, example: str) -> list[Any]:
    """Return the groups of each match of `item` in a list in braces."""
    _match(rf"\{{(?:\s*+(?:{item})\s*+,?)*+\s*\}}", text, example)
    return re.findall(item, text[1:-1], re.ASCII)


def integer(text: str) -> int:
    return int(_match(_INTEGER, text, "1")[0])


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(_INTEGER, _match(_LIST, text, "{0,1}")[0])))


def _lists(text: str) -> tuple[tuple[int, ...], ...]:
    return tuple(map(_integers, _items(_LIST, text, "{{0,0}}")))


def _boolean(text: str) -> bool:
    return _match("true|false", text.lower(), "true")[0] == "true"


def _float32(text: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(_match(r"-?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d+)?", text, "0.001")[0]))


def _string(text: str) -> str:
    """Return a quoted string without its quotes and with its C escapes decoded."""
    if text[:1] not in "\"'":
        return text  # A backend_config may be bare JSON.
    return re.sub(r"\\([0-3][0-7]{2}|[nrt\\'\"])", lambda match: codecs.decode(match[0], "unicode_escape"), text[1:-1])


def _slice(text: str) -> tuple[tuple[int, int, int], ...]:
    ranges = _items(_RANGE, text, "{[0:4], [0:8:2]}")
    return tuple((int(start), int(limit), int(stride or 1)) for start, limit, stride in ranges)


def _by_dimension(text: str, pattern: str, example: str) -> list[list[int]]:
    """Parse a value such as `0_1x2_3`, in which `x` separates the dimensions and `_` the numbers of each."""
    _match(rf"{pattern}(?:x{pattern})*+", text, example)
    return [list(map(int, dimension.split("_"))) for dimension in text.split("x")]


def _padding(text: str) -> tuple[tuple[int, ...], ...]:
    """Return (low, high, interior) for each dimension. Text may omit an interior padding of 0."""
    dimensions = _by_dimension(text, rf"{_INTEGER}(?:_{_INTEGER}){{1,2}}", "0_0x1_1_2")
    return tuple((*amounts, 0)[:3] for amounts in dimensions)


def _window(text: str) -> tuple[WindowDimension, ...]:
    columns: dict[str, list[int]] = {}
    for name, value in _items(r"(\w++)\s*=\s*([-\dx_]++)", text, "{size=3x3 stride=2x2 pad=1_1x1_1}"):
        if name == "pad":
            pairs = _by_dimension(value, f"{_INTEGER}_{_INTEGER}", "1_1x1_1")
            given = {"low": [low for low, _ in pairs], "high": [high for _, high in pairs]}
        elif name in _WINDOW_FIELDS:
            given = {_WINDOW_FIELDS[name]: [number for (number,) in _by_dimension(value, _INTEGER, "3x3")]}
        else:
            raise MalformedModule(f"{quoted(name)} is not a field of a window")
        if given.keys() & columns.keys():
            raise MalformedModule(f"the window's {name} is given twice")
        columns |= given
    if any(len(column) != len(columns.get("size", ())) for column in columns.values()):
        raise MalformedModule("a window needs a size, and each of its other fields must have as many dimensions")
    rows = [dict(zip(columns, row)) for row in zip(*columns.values())]
    return tuple(WindowDimension(**row | {"reversed": bool(row.get("reversed"))}) for row in rows)


def _dim_labels(text: str) -> ConvolutionDimensions:
    """Parse the labels of a convolution's input, kernel and output into the positions of their dimensions."""
    parts = _match(r"(\w+)_(\w+)->(\w+)", text[:200], "b01f_01io->b01f").groups()
    fields: list[Any] = []
    for labels, letters in zip(parts, ("bf", "io", "bf")):
        expected = letters + "0123456789"[: max(len(labels) - 2, 0)]
        if sorted(labels) != sorted(expected):
            raise MalformedModule(f"{quoted(labels)} must have each of the labels {quoted(expected)} exactly once")
        first, second, *spatial = map(labels.index, expected)
        fields += [first, second, tuple(spatial)]
    return ConvolutionDimensions(*fields)


def _replica_groups(text: str) -> tuple[tuple[int, ...], ...]:
    """Return the groups as listed. A compact form is not expanded: any with several devices gives `((0, 1),)`."""
    if text.startswith("{"):
        return _lists(text)
    sizes = _match(r"(?:mesh)?\[([^\]]*)\].*", text, "{{0}}")[1]
    alone = all(size.rpartition("=")[2].strip() == "1" for size in sizes.split(","))
    return ((0,),) if alone else ((0, 1),)


def _pairs(text: str) -> tuple[tuple[int, ...], ...]:
    pairs = _lists(text)
    if any(len(pair) != 2 for pair in pairs):
        raise MalformedModule("each pair must have two numbers, a source and a target")
    return pairs


def _result_accuracy(text: str) -> str:
    return _match(rf"\{{\s*(?:mode\s*=\s*(?:default|highest)|{_TOLERANCE})\s*\}}", text.lower(), "{mode=highest}")[0]


def aliases(text: str) -> list[Alias]:
    """Parse a module's `input_output_alias`."""
    entries = _items(_ALIAS, text, "{ {0}: (0, {}, may-alias) }")
    return [Alias(_integers(result), int(number), _integers(path)) for result, number, path in entries]


def donors(text: str) -> list[Donor]:
    """Parse a module's `buffer_donor`."""
    return [Donor(int(number), _integers(path)) for number, path in _items(_DONOR, text, "{ (0, {}) }")]


def _operand_layouts(text: str) -> tuple[tuple[int, ...] | None, ...]:
    """Return the layout of each shape in a list. A row-major layout is None, as it is in a shape."""
    written = [layout for _, layout in _items(rf"(\w++\[[\d,]*+\])({_LIST})?", text, "{f32[2,3]{0,1}, s32[]}")]
    layouts = [_integers(layout or "{}") for layout in written]
    return tuple(None if layout == tuple(reversed(range(len(layout)))) else layout for layout in layouts)


def _operand_aliases(text: str) -> tuple[tuple[tuple[int, ...], int], ...]:
    """Return the path of each result that starts out as an operand, with the number of that operand."""
    entries = _items(_ALIAS, text, "{{0}: (1, {})}")
    if any(_integers(path) for _, _, path in entries):
        raise UnsupportedModule("a result cannot alias a part of a tuple")
    return tuple((_integers(result), int(operand)) for result, operand, _ in entries)


def _format_operand_aliases(aliases: Iterable[tuple[tuple[int, ...], int]]) -> str:
    return "{" + ", ".join(f"{format_plain(path)}: ({operand}, {{}})" for path, operand in aliases) + "}"


def _each(parser: Callable[[str], Any], names: str) -> dict[str, Callable[[str], Any]]:
    return dict.fromkeys(names.split(), parser)


PARSERS: Mapping[str, Callable[[str], Any]] = {
    **_each(integer, "index iota_dimension index_vector_dim k exponent_bits mantissa_bits feature_index"),
    **_each(integer, "feature_group_count batch_group_count num_carries"),
    **_each(_integers, "dimensions dynamic_slice_sizes slice_sizes fft_length"),
    **_each(_integers, "lhs_batch_dims rhs_batch_dims lhs_contracting_dims rhs_contracting_dims"),
    **_each(_integers, "offset_dims collapsed_slice_dims start_index_map"),
    **_each(_integers, "operand_batching_dims start_indices_batching_dims"),
    **_each(_integers, "update_window_dims inserted_window_dims scatter_dims_to_operand_dims"),
    **_each(_integers, "input_batching_dims scatter_indices_batching_dims"),
    **_each(_boolean, "largest lower left_side unit_diagonal has_dynamic_root custom_call_has_side_effect"),
    **_each(_boolean, "is_reverse is_associative"),
    **_each(str.upper, "direction type order fft_type transpose_a api_version"),
    **_each(str.lower, "algorithm distribution"),
    **_each(_string, "custom_call_target backend_config"),
    "epsilon": _float32,
    "slice": _slice,
    "padding": _padding,
    "window": _window,
    "dim_labels": _dim_labels,
    "operand_precision": lambda text: tuple(_items(r"\w++", text.lower(), "{highest,highest}")),
    "result_accuracy": _result_accuracy,
    "replica_groups": _replica_groups,
    "source_target_pairs": _pairs,
    "operand_layout_constraints": _operand_layouts,
    "output_to_operand_aliasing": _operand_aliases,
}


def format_value(name: str, value: Any) -> str:
    """Return the text of an attribute's value. The attributes of internal operations are formatted too."""
    return _FORMATTERS.get(name, format_plain)(value)


def format_plain(value: Any) -> str:
    """Return the text of a boolean, a number, a word, or a nested list of them."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return "{" + ",".join(map(format_plain, value)) + "}"
    return str(value)


def _format_string(value: str) -> str:
    return '"' + re.sub(r'[\x00-\x1f"\\]', lambda match: f"\\{ord(match[0]):03o}", value) + '"'


def _format_by_dimension(dimensions: Iterable[Iterable[int]]) -> str:
    return "x".join("_".join(str(int(number)) for number in dimension) for dimension in dimensions)


def _format_window(window: tuple[WindowDimension, ...]) -> str:
    """Return a window's text, without the fields that have their default in every dimension."""
    fields = []
    for name, *parts in [*_WINDOW_FIELDS.items(), ("pad", "low", "high")]:
        values = [[getattr(dimension, part) for part in parts] for dimension in window]
        if any(value != [WindowDimension._field_defaults.get(part) for part in parts] for value in values):
            fields.append(f"{name}={_format_by_dimension(values)}")
    return "{" + " ".join(fields) + "}"


def _format_dim_labels(labels: ConvolutionDimensions) -> str:
    parts = []
    for letters, (first, second, spatial) in zip(("bf", "io", "bf"), (labels[:3], labels[3:6], labels[6:])):
        by_axis = zip((first, second, *spatial), (*letters, *map(str, range(len(spatial)))))
        parts.append("".join(label for _, label in sorted(by_axis)))
    return "{}_{}->{}".format(*parts)


_FORMATTERS: Mapping[str, Callable[[Any], str]] = {
    "slice": lambda ranges: "{" + ", ".join("[{}:{}:{}]".format(*bounds) for bounds in ranges) + "}",
    "padding": _format_by_dimension,
    "window": _format_window,
    "dim_labels": _format_dim_labels,
    "output_to_operand_aliasing": _format_operand_aliases,
    "custom_call_target": _format_string,
    "backend_config": _format_string,
}
