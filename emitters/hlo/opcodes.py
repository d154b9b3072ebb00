"""The opcode table, which declares every operation once: its operands, attributes and shape rule.

The readers, both verifiers of HLO, the printer, the cache key and docs/operations.md all follow this table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from emitters.hlo.module import Instruction
from emitters.hlo.refusals import DYNAMIC_SHAPES, SEVERAL_DEVICES, quoted
from emitters.hlo.rules import checks, elementwise, internal, library, linear_algebra, movement, reductions, structure
from emitters.hlo.shapes import Kind, Shape
from hlokiln.errors import UnsupportedModule

ShapeRule = Callable[[Instruction], Shape]
"""Checks an instruction's operands and attributes, and returns the shape that the instruction must have."""

REQUIRED: Final = object()
"""Stands in place of a default for an attribute that has none."""

INTEGER = frozenset({Kind.SIGNED, Kind.UNSIGNED})
FLOAT = frozenset({Kind.FLOAT})
BITS = INTEGER | {Kind.PRED}
INEXACT = FLOAT | {Kind.COMPLEX}
SIGNED = INEXACT | {Kind.SIGNED}
NUMBER = INTEGER | INEXACT
ORDERED = BITS | FLOAT
ANY = BITS | INEXACT


@dataclass(frozen=True, slots=True)
class Opcode:
    """One row of the table."""

    operands: int
    rule: ShapeRule
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that the operation takes, each with its default or with REQUIRED."""
    variadic: bool = False
    """Whether the operation may have more operands than `operands` says."""
    kinds: frozenset[Kind] | None = None
    """The kinds of element that the first operand may have. None leaves that check to the rule."""
    calls: tuple[str, ...] = ()
    """The attributes that name called computations in text, in the order of `Instruction.calls`."""
    checked: tuple[str, ...] = ()
    """Attributes that the readers check, and then drop or fold into others."""
    ignored: tuple[str, ...] = ()
    """Attributes that cannot change what hlokiln computes."""
    internal_attributes: tuple[str, ...] = ()
    """Attributes that the compiler's passes may add. A user's module cannot have them."""
    needs_shape: bool = False
    """Whether the rule reads the instruction's own shape, so that HLO text cannot leave that shape out."""
    note: str = ""
    """A remark for docs/operations.md."""


def _required(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, REQUIRED)


def _empty(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, ())


def _alike(names: str, operands: int, kinds: frozenset[Kind], **details: Any) -> dict[str, Opcode]:
    """Return rows for elementwise operations whose operands and result all have one shape."""
    return dict.fromkeys(names.split(), Opcode(operands, elementwise.uniform, kinds=kinds, **details))


def _collective(rule: ShapeRule, attributes: Mapping[str, Any], *calls: str) -> Opcode:
    ignored = ("channel_id", "use_global_device_ids", "constrain_layout")
    checked = ("replica_groups", "has_dynamic_root")
    note = "`replica_groups` may name only device 0, and `has_dynamic_root` must be false."
    return Opcode(1, rule, attributes, variadic=True, calls=calls, checked=checked, ignored=ignored, note=note)


_DIMENSIONS = _required("dimensions")
_BATCH_NORM = _required("epsilon", "feature_index")
_ACCURACY = ("result_accuracy",)
_APPLY = ("to_apply",)

_ELEMENTWISE = {
    **_alike("add multiply maximum minimum", 2, ANY),
    **_alike("subtract divide power", 2, NUMBER),
    **_alike("remainder", 2, INTEGER | FLOAT),
    **_alike("atan2", 2, INEXACT),
    **_alike("mulhi", 2, INTEGER, note="The high half of the full product."),
    **_alike("fma", 3, FLOAT, note="Rounds once, on every target."),
    **_alike("and or xor", 2, BITS),
    **_alike("shift-left shift-right-arithmetic shift-right-logical", 2, INTEGER),
    **_alike("not", 1, BITS),
    **_alike("count-leading-zeros popcnt", 1, INTEGER),
    **_alike("negate", 1, NUMBER),
    **_alike("sign", 1, SIGNED),
    **_alike("ceil floor round-nearest-afz round-nearest-even", 1, FLOAT),
    **_alike("erf", 1, FLOAT, checked=_ACCURACY),
    **_alike("sqrt rsqrt cbrt logistic", 1, INEXACT, checked=_ACCURACY),
    **_alike("exponential exponential-minus-one exp2 exp10 log log-plus-one log2 log10", 1, INEXACT, checked=_ACCURACY),
    **_alike("sine cosine tan asin acos atan sinh cosh tanh asinh acosh atanh", 1, INEXACT, checked=_ACCURACY),
    "abs": Opcode(1, elementwise.real_valued, kinds=SIGNED),
    "real": Opcode(1, elementwise.real_valued, kinds=INEXACT),
    "imag": Opcode(1, elementwise.real_valued, kinds=INEXACT),
    "complex": Opcode(2, elementwise.complex_, kinds=FLOAT, note="From f32 or f64."),
    "is-finite": Opcode(1, elementwise.predicate, kinds=FLOAT),
    "compare": Opcode(
        2,
        elementwise.predicate,
        {"direction": REQUIRED, "total_order": False},
        kinds=ANY,
        checked=("type", "order"),
        note="`total_order` is written `type=TOTALORDER` or `order=TOTAL`.",
    ),
    "select": Opcode(3, elementwise.select, note="The condition may be a scalar."),
    "clamp": Opcode(3, elementwise.clamp, kinds=ANY, note="Either bound may be a scalar."),
    "convert": Opcode(1, elementwise.convert, kinds=ANY, needs_shape=True),
    "stochastic-convert": Opcode(2, elementwise.stochastic_convert, needs_shape=True, note="To signed integers."),
    "reduce-precision": Opcode(
        1, elementwise.reduce_precision, _required("exponent_bits", "mantissa_bits"), kinds=FLOAT
    ),
}
ELEMENTWISE = frozenset(_ELEMENTWISE)

_MOVEMENT = {
    "constant": Opcode(0, movement.constant, _required("literal"), internal_attributes=("stored",), needs_shape=True),
    "iota": Opcode(0, movement.iota, _required("iota_dimension"), needs_shape=True),
    "broadcast": Opcode(1, movement.broadcast, _empty("dimensions"), needs_shape=True),
    "reshape": Opcode(1, movement.reshape, ignored=("inferred_dimension",), needs_shape=True),
    "bitcast": Opcode(
        1,
        movement.bitcast,
        needs_shape=True,
        note="Reads the layouts of its operand and its result. The element width stays the same.",
    ),
    "bitcast-convert": Opcode(
        1, elementwise.bitcast_convert, needs_shape=True, note="Between widths, it adds or removes a last dimension."
    ),
    "transpose": Opcode(1, movement.transpose, _DIMENSIONS),
    "reverse": Opcode(1, movement.reverse, _DIMENSIONS),
    "copy": Opcode(1, structure.identity),
    "slice": Opcode(1, movement.slice_, _required("slice")),
    "pad": Opcode(2, movement.pad, _empty("padding"), note="Negative and interior padding too."),
    "concatenate": Opcode(1, movement.concatenate, _DIMENSIONS, variadic=True),
    "dynamic-slice": Opcode(1, movement.dynamic_slice, _required("dynamic_slice_sizes"), variadic=True),
    "dynamic-update-slice": Opcode(2, movement.dynamic_update_slice, variadic=True),
    "gather": Opcode(
        2,
        movement.gather,
        _required("offset_dims", "collapsed_slice_dims", "start_index_map")
        | _empty("operand_batching_dims", "start_indices_batching_dims")
        | _required("index_vector_dim", "slice_sizes"),
        ignored=("indices_are_sorted",),
    ),
    "scatter": Opcode(
        3,
        movement.scatter,
        _required("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")
        | _empty("input_batching_dims", "scatter_indices_batching_dims")
        | _required("index_vector_dim"),
        variadic=True,
        calls=_APPLY,
        ignored=("indices_are_sorted", "unique_indices"),
        internal_attributes=("fills",),
    ),
    "get-dimension-size": Opcode(1, movement.get_dimension_size, _DIMENSIONS),
    "set-dimension-size": Opcode(
        2, movement.set_dimension_size, _DIMENSIONS, note="Only to a constant that is the static size."
    ),
}

_REDUCTIONS = {
    "map": Opcode(1, elementwise.map_, variadic=True, calls=_APPLY, checked=("dimensions",)),
    "reduce": Opcode(
        2,
        reductions.reduce,
        _DIMENSIONS,
        variadic=True,
        calls=_APPLY,
        internal_attributes=("inline", "repeatable", "order_by"),
    ),
    "reduce-window": Opcode(2, reductions.reduce_window, _empty("window"), variadic=True, calls=_APPLY),
    "scan": Opcode(
        1,
        reductions.scan,
        _required("dimensions", "num_carries") | {"is_reverse": False, "is_associative": False},
        variadic=True,
        calls=_APPLY,
        note="Runs in parallel if it is associative and elementwise and outputs its carries, and as a loop otherwise.",
    ),
    "select-and-scatter": Opcode(3, reductions.select_and_scatter, _empty("window"), calls=("select", "scatter")),
    "dot": Opcode(
        2,
        reductions.dot,
        _empty("lhs_batch_dims", "rhs_batch_dims", "lhs_contracting_dims", "rhs_contracting_dims")
        | {"algorithm": "unset"},
        checked=("operand_precision",),
        note="The operands' and the result's types may differ.",
    ),
    "convolution": Opcode(
        2,
        reductions.convolution,
        {"window": (), "dim_labels": REQUIRED, "feature_group_count": 1, "batch_group_count": 1},
        checked=("operand_precision",),
    ),
    "sort": Opcode(
        1,
        reductions.sort,
        _DIMENSIONS,
        variadic=True,
        calls=_APPLY,
        ignored=("is_stable",),
        internal_attributes=("parts",),
        note="Always stable.",
    ),
    "topk": Opcode(1, reductions.topk, {"k": REQUIRED, "largest": True}, kinds=ORDERED, ignored=("is_stable",)),
}

_STRUCTURE = {
    "parameter": Opcode(0, structure.parameter, _required("number"), needs_shape=True),
    "tuple": Opcode(0, structure.tuple_, variadic=True),
    "get-tuple-element": Opcode(1, structure.get_tuple_element, _required("index")),
    "call": Opcode(0, structure.call, variadic=True, calls=_APPLY, ignored=("is_composite",)),
    "fusion": Opcode(
        0,
        structure.call,
        variadic=True,
        calls=("calls",),
        ignored=("kind", "output_to_operand_aliasing"),
        note="Inlined like a call, then fused afresh.",
    ),
    "while": Opcode(1, structure.while_, calls=("condition", "body")),
    "conditional": Opcode(
        2,
        structure.conditional,
        variadic=True,
        calls=("true_computation", "false_computation", "branch_computations"),
    ),
    "opt-barrier": Opcode(1, structure.identity),
    "domain": Opcode(1, structure.identity, ignored=("domain",)),
    "after-all": Opcode(0, structure.after_all, variadic=True),
    "add-dependency": Opcode(2, structure.add_dependency),
    "copy-start": Opcode(1, structure.copy_start, ignored=("cross_program_prefetch_index",)),
    "copy-done": Opcode(1, structure.copy_done),
}

_COLLECTIVES = {
    "partition-id": Opcode(0, structure.device_id, note="Always 0."),
    "replica-id": Opcode(0, structure.device_id, note="Always 0."),
    "all-reduce": _collective(structure.collective, {}, "to_apply"),
    "all-gather": _collective(structure.collective, _DIMENSIONS),
    "reduce-scatter": _collective(structure.collective, _DIMENSIONS, "to_apply"),
    "all-to-all": _collective(structure.all_to_all, _empty("dimensions")),
    "collective-broadcast": _collective(structure.collective, {}),
    "collective-permute": Opcode(
        1,
        structure.collective_permute,
        _required("source_target_pairs"),
        ignored=("channel_id",),
        note="Zeros, where no pair sends to device 0.",
    ),
}

_LIBRARY = {
    "batch-norm-inference": Opcode(5, library.batch_norm_inference, _BATCH_NORM, kinds=FLOAT),
    "batch-norm-training": Opcode(3, library.batch_norm_training, _BATCH_NORM, kinds=FLOAT),
    "batch-norm-grad": Opcode(5, library.batch_norm_grad, _BATCH_NORM, kinds=FLOAT),
    "cholesky": Opcode(1, library.cholesky, {"lower": False}, kinds=INEXACT),
    "triangular-solve": Opcode(
        2,
        library.triangular_solve,
        {"left_side": False, "lower": False, "unit_diagonal": False, "transpose_a": "NO_TRANSPOSE"},
        kinds=INEXACT,
    ),
    "fft": Opcode(1, library.fft, _required("fft_type", "fft_length"), kinds=INEXACT, note="Any length."),
    "rng": Opcode(
        2,
        library.rng,
        _required("distribution"),
        kinds=ORDERED,
        needs_shape=True,
        note="Fresh numbers on each call. Not inside a reducer or a comparator.",
    ),
    "rng-bit-generator": Opcode(1, library.rng_bit_generator, _required("algorithm"), needs_shape=True),
    "custom-call": Opcode(
        0,
        library.custom_call,
        {
            "custom_call_target": REQUIRED,
            "backend_config": "",
            "api_version": "API_VERSION_ORIGINAL",
            "custom_call_has_side_effect": False,
            "operand_layout_constraints": (),
            "output_to_operand_aliasing": (),
        },
        variadic=True,
        ignored=("called_computations", "literal", "schedule", "to_apply"),
        note=(
            "With `api_version=API_VERSION_TYPED_FFI`, any target, as a [library call](library-calls.md) on a CPU. "
            "Otherwise `LuDecomposition`, `Qr`, `ProductOfElementaryHouseholderReflectors` and `Eigh`, which reads its "
            "`backend_config`. "
            "`Sharding`, `SPMDFullToShardShape`, `SPMDShardToFullShape`, `xla.sdy.*`, `LayoutConstraint`, "
            "`annotate_device_placement`, `Pin` and `Unpin` are identities, and a buffer such as `b(f32[8])` is read "
            "as the array that it holds. `AllocateBuffer` and `CreateBuffer` give zeros."
        ),
    ),
}

GROUPS: Mapping[str, Mapping[str, Opcode]] = {
    "Elementwise": _ELEMENTWISE,
    "Data movement": _MOVEMENT,
    "Reductions, contractions and sorts": _REDUCTIONS,
    "Structure and control flow": _STRUCTURE,
    "Collectives with one participant": _COLLECTIVES,
    "Expanded into simpler operations": _LIBRARY,
}
OPCODES: Mapping[str, Opcode] = {name: opcode for group in GROUPS.values() for name, opcode in group.items()}
"""The operations that a user's module may contain."""

INTERNAL_OPCODES: Mapping[str, Opcode] = {
    "matmul": Opcode(
        2,
        internal.matmul,
        _required("batch", "depth"),
        internal_attributes=(
            "is_lanewise",
            "is_part",
            "is_prepacked",
            "margins",
            "words",
            "is_tf32",
            "stored_operands",
        ),
        note=(
            "Multiplies [batch…, m…, k…] by [batch…, k…, n…]. `batch` and `depth` count the batch and k dimensions. "
            "Dots and convolutions become this."
        ),
    ),
    "attention": Opcode(
        3,
        internal.attention,
        _required("batch_dims"),
        variadic=True,
        calls=("score", "shift", "weight"),
        internal_attributes=("has_statistics", "stored_operands"),
        note=(
            "Multiplies queries by keys, takes a softmax of each row, and multiplies by values. It also gives each "
            "row's maximum and sum. Further operands, such as masks, are read by the computations."
        ),
    ),
    "attention-gradient": Opcode(
        7,
        internal.attention_gradient,
        _required("batch_dims", "key_axis"),
        variadic=True,
        calls=("exponent", "term", "gradient"),
        note="The gradients of an attention's queries, keys and values. It computes the weights again, on a CPU.",
    ),
    "materialize": Opcode(
        1,
        internal.materialize,
        note="Its operand, stored in row-major order and never inlined. A `matmul` can then read that layout in place.",
    ),
    "windows": Opcode(
        1,
        internal.windows,
        _required("walks"),
        needs_shape=True,
        note="A view in which each dimension walks one axis of the operand by a step, as in a convolution's windows.",
    ),
    "prefix-scan": Opcode(
        2,
        internal.prefix_scan,
        _required("axis"),
        variadic=True,
        calls=_APPLY,
        note="The running results of a reducer along an axis. Cumulative windows become this.",
    ),
    "fft-round": Opcode(
        4,
        internal.fft_round,
        _required("round", "tables"),
        variadic=True,
        note="A CPU's Fourier transforms along one axis of complex pairs. `tables` names the other operands.",
    ),
    "fft-untangle": Opcode(
        3,
        internal.fft_untangle,
        _required("lanes"),
        needs_shape=True,
        note="Converts between a real signal's spectrum and the spectrum of its pairs of samples, on a CPU.",
    ),
    "external-call": Opcode(
        0,
        internal.external_call,
        _required("callee", "aliases"),
        variadic=True,
        needs_shape=True,
        note="A call of one of the artifact's imports. `aliases` pairs results with the operands that they start as.",
    ),
    "factorize": Opcode(
        2,
        linear_algebra.factorize,
        _required("routine"),
        variadic=True,
        note="A Cholesky, LU or QR factorisation of real matrices, in place.",
    ),
    "matrix-routine": Opcode(
        1,
        linear_algebra.matrix_routine,
        _required("routine", "flags"),
        variadic=True,
        note="A triangular or tridiagonal solve, a product of reflectors or an eigenproblem, on real matrices.",
    ),
    **_alike("lgamma digamma", 1, FLOAT, note="JAX's library call for the function becomes this, in f32 and f64."),
    "unwritten": Opcode(
        0,
        checks.declared,
        needs_shape=True,
        note="An array whose every element is about to be overwritten in place, so that it needs no contents.",
    ),
    "rng-key": Opcode(0, internal.rng_key, note="A fresh key for the expansion of `rng`. Inlining removes it."),
}
"""The operations that only the compiler's passes make. The readers refuse them."""

ALL_OPCODES: Mapping[str, Opcode] = {**OPCODES, **INTERNAL_OPCODES}

REFUSED: Mapping[str, str] = {
    name: reason
    for reason, names in {
        "transfers to and from the host or another device are not supported": (
            "infeed outfeed send send-done recv recv-done"
        ),
        "asynchronous operations are not supported": (
            "async-start async-update async-done all-gather-start all-gather-done all-reduce-start all-reduce-done "
            "collective-permute-start collective-permute-done"
        ),
        SEVERAL_DEVICES: "ragged-all-to-all collective-reduce",
        DYNAMIC_SHAPES: "dynamic-reshape",
        "XLA's global random state is not supported; use rng or rng-bit-generator": "rng-get-and-update-state",
        "this operation is not supported": "dot-general ragged-dot scaled-dot shuffle",
    }.items()
    for name in names.split()
}
"""The operations of XLA that hlokiln knows and does not compile, each with the reason that a user is given."""


def lookup(name: str) -> Opcode:
    """Return the row for an opcode in a user's module, or raise the reason why it has none."""
    if name not in OPCODES:
        raise refusal(name)
    return OPCODES[name]


def refusal(name: str) -> UnsupportedModule:
    """Return the error for a module that uses an opcode outside `OPCODES`."""
    return UnsupportedModule(REFUSED.get(name) or f"unknown opcode {quoted(name)}")
