"""The instructions by which the threads of a warp exchange values. Only a mask that names the whole warp is known."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emitters.simulator.faults import Fault
from emitters.simulator.instructions.integers import BINARY
from emitters.simulator.instructions.table import Form, Shape, defines
from emitters.simulator.memory import Memory
from emitters.simulator.threads import WARP, Array, require_whole_warps

_LANES = np.arange(WARP)
_ALL = 0xFFFFFFFF


def _collective(results: Sequence[str], operands: Sequence[str], function: Callable[..., Sequence[Array]]) -> Form:
    """Return the form of an instruction that ends with a mask. `function` sees a row for each warp."""

    def run(memory: Memory, ids: Array, *values: Array) -> list[Array]:
        *inputs, masks = values
        require_whole_warps(ids)
        if (masks != _ALL).any():
            raise Fault(ids[masks != _ALL][0], "names only a part of its warp, which the simulator does not support")
        outputs = function(*(each.reshape(-1, WARP) for each in inputs))
        return [np.broadcast_to(each, (len(ids) // WARP, WARP)).ravel() for each in outputs]

    return Form(results, [*operands, "b32"], run, has_context=True)


def _ballot(votes: Array) -> Array:
    """Pack the last axis, which has a truth value for each lane, into a mask."""
    return np.packbits(votes, -1, bitorder="little").view(np.uint32)


@defines("shfl.sync.(up|down|bfly|idx).b32")
def _shuffle(shape: Shape, mode: str) -> Form:
    def shuffle(values: Array, operand: Array, control: Array) -> list[Array]:
        operand, segment = operand & 31, control >> 8 & 31
        first = _LANES & segment
        bound = first | control & 31 & ~segment
        if mode == "idx":
            sources = first | operand & ~segment
        else:
            sources = BINARY[{"up": "sub", "down": "add", "bfly": "xor"}[mode]](_LANES, operand)
        is_valid = sources >= bound if mode == "up" else sources <= bound
        return [np.take_along_axis(values, np.where(is_valid, sources, _LANES), 1), is_valid]

    return _collective(["b32", "pred"][: shape[0]], ["b32"] * 3, shuffle)


@defines("vote.sync.(all|any|uni).pred")
@defines("vote.sync.(ballot).b32")
def _vote(shape: Shape, mode: str) -> Form:
    def vote(votes: Array) -> list[Any]:
        mask = _ballot(votes)
        return [{"ballot": mask, "all": mask == _ALL, "any": mask != 0, "uni": (mask == _ALL) | (mask == 0)}[mode]]

    return _collective(["b32" if mode == "ballot" else "pred"], ["pred"], vote)


@defines("match.(any|all).sync.(b32|b64)")
def _match(shape: Shape, mode: str, type: str) -> Form:
    def match(values: Array) -> list[Any]:
        peers = _ballot(values[:, :, None] == values[:, None, :])[..., 0]
        return [peers] if mode == "any" else [peers * (peers == _ALL), peers == _ALL]

    return _collective(["b32", "pred"][: shape[0]], [type], match)


@defines("redux.sync.(add|min|max).([us]32)")
@defines("redux.sync.(and|or|xor).(b32)")
def _reduce(shape: Shape, name: str, type: str) -> Form:
    return _collective([type], [type], lambda values: [BINARY[name].reduce(values, 1, values.dtype, keepdims=True)])
