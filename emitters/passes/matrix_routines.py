"""Rewrites `factorize` and `matrix-routine`: a CPU reads transposes in place, and a GPU computes with loops of HLO."""

from emitters.hlo.builder import HloArray, concatenate, operands_of, pack, parameter, where
from emitters.hlo.module import Computation, Instruction, Module
from emitters.hlo.rules.linear_algebra import Status
from emitters.passes.expand import eigh, lu, matrix_routines, qr, triangular
from emitters.passes.expand.matrices import diagonal, transposed
from emitters.passes.inline import inline
from emitters.passes.rewrite import Replacement, Rules

_MOST_STRIDED_COLUMNS = 32
"""A routine copies strided right-hand sides element by element. For more than this many, a transpose is faster."""


def _solve_in_stored_order(call: Instruction) -> Replacement:
    """Let a solve read an operand's source instead of its transpose, since its routine takes any strides."""
    if call.attributes["routine"] != "solve":
        return None
    (a, b), flags = operands_of(call), set(call.attributes["flags"])
    if (source := _source_of_transpose(a)) is not None:
        return pack(matrix_routines.call("solve", [source, b], flags ^ {"transposed-a"}))
    if b.dims[2] <= _MOST_STRIDED_COLUMNS and (source := _source_of_transpose(b)) is not None:
        return pack([transposed(*matrix_routines.call("solve", [a, source], flags ^ {"transposed-b"}))])
    return None


def _source_of_transpose(stack: HloArray) -> HloArray | None:
    """Return the stack whose matrices `stack` transposes, if there is one. Its batch may have been reshaped since."""
    view = stack.instruction.operands[0] if stack.instruction.opcode == "reshape" else stack.instruction
    if view.opcode != "transpose" or view.array.dims[-2:] != stack.dims[1:]:
        return None
    (source,), (batch, m, n) = operands_of(view), stack.dims
    swapped = (*range(source.rank - 2), source.rank - 1, source.rank - 2)
    return source.reshape((batch, n, m)) if view.attributes["dimensions"] == swapped else None


def _transpose_of_guarded_result(transpose: Instruction) -> Replacement:
    """Cancel the transposes around the `select` by which JAX turns a failed factorisation into NaN."""
    (select,), order = transpose.operands, transpose.attributes["dimensions"]
    if select.opcode != "select" or [each.opcode for each in select.operands] != [
        "broadcast",
        "transpose",
        "broadcast",
    ]:
        return None
    inner = select.operands[1].attributes["dimensions"]
    cancels = [inner[axis] for axis in order] == sorted(order)
    return where(*(operand.transpose(order) for operand in operands_of(select))) if cancels else None


WITH_ROUTINES: Rules = {"matrix-routine": [_solve_in_stored_order], "transpose": [_transpose_of_guarded_result]}


def _as_loops(call: Instruction) -> Replacement:
    """Return the results of a routine as loops. Those are built with tuples, so they are made flat like a module."""
    parameters = tuple(parameter(number, operand.shape) for number, operand in enumerate(call.operands))
    loops = Computation(parameters, pack(_by_loops(call, [*map(HloArray, parameters)])))
    flat = inline(Module(loops, tuple(each.shape for each in parameters), call.shape))
    new = dict(zip(flat.parameters, call.operands))
    for old in flat.instructions()[len(parameters) :]:
        operands = tuple(new[operand] for operand in old.operands)
        new[old] = Instruction(old.opcode, old.shape, operands, old.attributes, old.calls)
    return new[flat.root]


def _by_loops(call: Instruction, operands: list[HloArray]) -> list[HloArray]:
    """Compute the routines that HLO's own operations expand to. The rest replace library calls, which no GPU makes."""
    match call.attributes["routine"], operands:
        case "cholesky", [a, status]:
            factor = triangular.cholesky_by_loops(a)
            fails = (~(diagonal(factor) > 0)).reduce("or", False, [1])[:, 0]
            return [factor, fails.convert(status.element).pad_to(status.dims)]
        case "lu", [a, status]:
            factors, *rows = lu.lu_by_loops(a)
            return [factors, concatenate([status[:, : len(Status)], *rows], 1)]
        case "qr", [a, status, _]:
            packed, taus = qr.qr_by_loops(a)
            return [packed, status, taus]
        case "solve", [a, b]:
            flags = call.attributes["flags"]
            return [triangular.solve_by_loops(a, b, lower="upper" not in flags, unit_diagonal="unit" in flags)]
        case "householder-product", [a, taus]:
            return [qr.householder_product_by_loops(a, taus)]
    assert call.attributes["routine"] == "eigh", call
    return list(eigh.eigh_by_loops(*operands))


WITHOUT_ROUTINES: Rules = {"factorize": [_as_loops], "matrix-routine": [_as_loops]}
