"""Checks the attributes that a reader found, and completes them into the set that an instruction holds.

All three readers come through here, so equal modules get equal attributes in whichever form they were written.
"""

from collections.abc import Mapping
from typing import Any

from emitters.hlo.external_calls import TYPED_FFI
from emitters.hlo.module import NO_ATTRIBUTES
from emitters.hlo.opcodes import OPCODES, REQUIRED
from emitters.hlo.refusals import SEVERAL_DEVICES, quoted
from emitters.hlo.rules.library import is_built_in, target_rule
from emitters.hlo.shapes import ElementType, Kind
from hlokiln.errors import InvalidModule, UnsupportedModule
from hlokiln.format import schema

_PRECISIONS = ("default", "high", "highest")
_CHOICES: Mapping[tuple[str, str], tuple[str, ...]] = {
    ("compare", "direction"): ("EQ", "NE", "LT", "LE", "GT", "GE"),
    ("compare", "type"): ("", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"),
    ("compare", "order"): ("", "PARTIAL", "TOTAL", "WEAK"),
    ("custom-call", "api_version"): tuple(schema.ENUMS["CustomCallApiVersion"]),
    ("dot", "algorithm"): tuple(name.removeprefix("ALG_").lower() for name in schema.ENUMS["Algorithm"]),
    ("fft", "fft_type"): tuple(schema.ENUMS["FftType"]),
    ("rng", "distribution"): ("rng_uniform", "rng_normal"),
    ("rng-bit-generator", "algorithm"): tuple(name.lower() for name in schema.ENUMS["RandomAlgorithm"]),
    ("triangular-solve", "transpose_a"): ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"),
}
"""The values that each enumerated attribute may take, by opcode and name. An empty string means unset."""
_COMPARISON_TYPES = {
    Kind.PRED: ("UNSIGNED", "TOTALORDER"),
    Kind.UNSIGNED: ("UNSIGNED", "TOTALORDER"),
    Kind.SIGNED: ("SIGNED", "TOTALORDER"),
    Kind.FLOAT: ("FLOAT", "TOTALORDER"),
    Kind.COMPLEX: ("FLOAT",),
}
"""The values of a `compare`'s `type` that suit each kind of element."""
_SYNONYMS = {
    # Without Shardy, JAX lowers `shard_map` to these two. On one device they are identities, as `Sharding` is.
    "SPMDFullToShardShape": "Sharding",
    "SPMDShardToFullShape": "Sharding",
    # These say how or where an array is to be stored, which hlokiln decides for itself.
    "LayoutConstraint": "Sharding",
    "annotate_device_placement": "Sharding",
    "Pin": "Sharding",
    "Unpin": "Sharding",
    "CreateBuffer": "AllocateBuffer",
}
"""The targets of custom calls that compute the same as another target."""


def complete(opcode: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Check the `given` attributes, and return all that the opcode has, with defaults filled in.

    A `compare` keeps its `type` and `order` until its operands are known. `resolve_comparison` then replaces them.
    """
    attributes = {}
    for name, default in OPCODES[opcode].attributes.items():
        attributes[name] = given.get(name, default)
        if attributes[name] is REQUIRED:
            raise InvalidModule(f"the attribute {name} is missing")
    for name, value in given.items():
        choices = _CHOICES.get((opcode, name))
        if choices and value not in choices:
            raise InvalidModule(f"{name} must be one of {', '.join(filter(None, choices))}, not {quoted(value)}")
    precisions = given.get("operand_precision", ())
    if len(precisions) > 2 or any(precision not in _PRECISIONS for precision in precisions):
        raise InvalidModule(f"operand_precision must give each operand one of {', '.join(_PRECISIONS)}")
    if given.get("replica_groups", ()) not in ((), ((0,),)):
        raise UnsupportedModule(f"{SEVERAL_DEVICES}, but replica_groups names a device other than 0")
    if given.get("has_dynamic_root"):
        raise UnsupportedModule(f"{SEVERAL_DEVICES}, but has_dynamic_root chooses among several devices")
    if opcode == "map" and any(position != axis for position, axis in enumerate(given.get("dimensions", ()))):
        raise InvalidModule("the attribute dimensions must list every dimension of the operands, in order")
    if opcode == "compare":
        attributes |= {"type": given.get("type", ""), "order": given.get("order", "")}
    elif opcode == "custom-call":
        return _custom_call(attributes)
    return attributes or NO_ATTRIBUTES


def _custom_call(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a custom call's attributes, without those that its target ignores, so that they do not affect the key."""
    target, config = attributes["custom_call_target"], attributes["backend_config"]
    if attributes["api_version"] == TYPED_FFI and not is_built_in(target):
        aliases = tuple(sorted(attributes["output_to_operand_aliasing"]))
        layouts = attributes["operand_layout_constraints"] if any(attributes["operand_layout_constraints"]) else ()
        return {**attributes, "operand_layout_constraints": layouts, "output_to_operand_aliasing": aliases}
    target = _SYNONYMS.get(target, target)
    target_rule(target)  # Refuses a target that is not supported.
    defaults = OPCODES["custom-call"].attributes
    return {**defaults, "custom_call_target": target, "backend_config": config if target == "Eigh" else ""}


def resolve_comparison(attributes: Mapping[str, Any], element: ElementType) -> Mapping[str, Any]:
    """Return a `compare`'s attributes with `type` and `order` folded into the one flag `total_order`.

    Some producers spell out the default for the `element` type and others omit it. Both must give the same key.
    """
    kind, order = attributes["type"], attributes["order"]
    if kind and kind not in _COMPARISON_TYPES.get(element.kind, ()):
        raise InvalidModule(f"a comparison of type {kind} is not defined on {element}")
    if order == "WEAK" and not element.is_integer:
        raise UnsupportedModule(f"order=WEAK is not supported on {element}")
    if kind == "TOTALORDER" and order == "PARTIAL":
        raise InvalidModule("type=TOTALORDER contradicts order=PARTIAL")
    total = element.is_float and (kind == "TOTALORDER" or order == "TOTAL")
    return {"direction": attributes["direction"], "total_order": total}
