"""The tensor cores' instructions: `ldmatrix` and `mma`.

A warp holds a matrix as *fragments*, a few elements in each thread. The functions that say where each element belongs
follow the ISA's sections "Matrix Fragments for mma.m16n8k8", "mma.m16n8k16" and "mma.m16n8k32". As there, `group` is
`lane >> 2`, `member` is `lane % 4`, and `i` counts a thread's elements from the low end of its first register.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from emitters.simulator.instructions.floats import rounded, widened
from emitters.simulator.instructions.table import DTYPES, Form, Shape, defines
from emitters.simulator.memory import Memory
from emitters.simulator.threads import WARP, Array, require_whole_warps

_Place: TypeAlias = Callable[[int, int, int], tuple[int, int]]
"""Gives the row and the column of an element, from its thread's group, its thread's place in the group, and `i`."""


class _Fragments(NamedTuple):
    depth: int
    a: _Place
    b: _Place


_TF32 = _Fragments(
    8,
    lambda group, member, i: (group if i in (0, 2) else group + 8, member if i in (0, 1) else member + 4),
    lambda group, member, i: (member if i == 0 else member + 4, group),
)
_HALVES = _Fragments(
    16,
    lambda group, member, i: (group if i < 2 or 4 <= i < 6 else group + 8, member * 2 + (i & 1) + (8 if i >= 4 else 0)),
    lambda group, member, i: (member * 2 + (i & 1) + (8 if i >= 2 else 0), group),
)
_BYTES = _Fragments(
    32,
    lambda group, member, i: (group if i < 4 or 8 <= i < 12 else group + 8, member * 4 + (i & 3) + 16 * (i >= 8)),
    lambda group, member, i: (member * 4 + (i & 3) + (16 if i >= 4 else 0), group),
)


def _accumulator_place(group: int, member: int, i: int) -> tuple[int, int]:
    return group if i < 2 else group + 8, member * 2 + (i & 1)


def _holders(place: _Place, rows: int, columns: int) -> Array:
    """Return a matrix that gives each element's position among the warp's fragments, laid end to end."""
    count, holders = rows * columns // WARP, np.empty((rows, columns), np.intp)
    for lane in range(WARP):
        for i in range(count):
            holders[place(lane >> 2, lane % 4, i)] = lane * count + i
    return holders


def _matrices(registers: Sequence[Array], type: str, holders: Array) -> Array:
    """Gather each warp's matrix from its fragments. Every element, and every sum of a few products, fits in f64."""
    words = np.stack(registers, 1).view(np.uint32)
    # A tensor core ignores the 13 bits that f32 has and TF32 lacks.
    elements = (words & 0xFFFFE000).view(np.float32) if type == "tf32" else widened(words.view(DTYPES[type]), type)
    return elements.reshape(-1, holders.size).take(holders, 1).astype(np.float64)


@defines(r"mma.sync.aligned.m16n8k16.row.col.(f32).(b?f16).(\2).f32")
@defines("mma.sync.aligned.m16n8k8.row.col.(f32).(tf32).(tf32).f32")
@defines("mma.sync.aligned.m16n8k32.row.col.(s32).([su]8).([su]8).s32")
def _multiply_accumulate(shape: Shape, type: str, a_type: str, b_type: str) -> Form:
    """The ISA leaves the order and the rounding of a float sum open. Here it is rounded once, the best case."""
    depth, a_place, b_place = {"tf32": _TF32, "f16": _HALVES, "bf16": _HALVES}.get(a_type, _BYTES)
    a, b, c = _holders(a_place, 16, depth), _holders(b_place, depth, 8), _holders(_accumulator_place, 16, 8)
    elements = np.argsort(c, axis=None)

    def multiply(memory: Memory, ids: Array, *registers: Array) -> Any:
        require_whole_warps(ids)
        if memory.counts:
            memory.counts.matrix_instructions += len(ids) // WARP
        d = _matrices(registers[:4], a_type, a) @ _matrices(registers[4:6], b_type, b) + _matrices(
            registers[6:], type, c
        )
        fragments = np.ascontiguousarray(d.reshape(-1, c.size).take(elements, 1).reshape(-1, 4).T)
        return rounded(fragments, type) if type == "f32" else fragments.astype(np.int64).astype(np.int32)

    return Form([type] * 4, ["b32"] * 6 + [type] * 4, multiply, has_context=True)


@defines("ldmatrix.sync.aligned.m8n8.x(1|2|4)(.trans)?(?:.(shared)(?:::cta)?)?.b16")
def _load_matrices(shape: Shape, number: str, is_transposed: str | None, space: str | None) -> Form:
    """Each eight lanes give the addresses of one matrix's rows. Each four lanes then receive a row of every matrix."""
    count = int(number)

    def load(memory: Memory, ids: Array, addresses: Array) -> Any:
        require_whole_warps(ids)
        ids, addresses = (each.reshape(-1, WARP)[:, : 8 * count].ravel() for each in (ids, addresses))
        matrices = memory.load(space, ids, addresses, 16).view(np.uint16).reshape(-1, count, 8, 8)
        by_register = matrices.transpose((1, 0, 3, 2) if is_transposed else (1, 0, 2, 3))
        return np.ascontiguousarray(by_register).view(np.uint32).reshape(count, -1)

    return Form(["b32"] * count, ["u64"], load, has_context=True)
