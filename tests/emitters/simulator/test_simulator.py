"""The simulator's teeth: each fault that is put into a right kernel makes it fail."""

import contextlib
import re

import numpy as np
import pytest

import emitters
from emitters.gpu import SimulationError, device, maps, simulate, team
from emitters.kernel.ir.alignment import Alignments
from emitters.kernel.lanes import Lanes, index_below
from hlokiln.errors import InvalidRequest
from tests.emitters.gpu.programs import PROGRAMS, artifact_of, assert_right
from tests.emitters.gpu.support import simulated
from tests.emitters.support import lower

BARRIER = f"  call void @{device.BARRIER}(i32 0)\n"


def _mutant(name, mutate, reverse=False):
    artifact = artifact_of(name, "sm_90")
    program = mutate(artifact.text("llvm"))
    assert program != artifact.text("llvm")
    return simulated(artifact, reverse, program)


def _recompiled(name):
    return simulate(lower(*PROGRAMS[name]))


@pytest.mark.parametrize(
    ("name", "number", "reverse"),
    [
        ("transpose", 0, False),
        ("transpose", 0, True),
        ("matmul", 0, True),
        ("matmul", 1, False),
        ("row_sums", 0, False),
    ],
)
def test_a_dropped_barrier_gives_wrong_results(name, number, reverse):
    def drop(program):
        pieces = program.split(BARRIER)
        return BARRIER.join(pieces[: number + 1]) + BARRIER.join(pieces[number + 1 :])

    run = _mutant(name, drop, reverse)
    with pytest.raises(AssertionError, match="not equal"):
        assert_right(name, run)


@pytest.mark.parametrize(("name", "module"), [("odd_length", team), ("transpose", maps)])
def test_a_dropped_bounds_check_is_a_fault(monkeypatch, name, module):
    def unchecked(b, index, extent):
        return contextlib.nullcontext(index_below(extent, Lanes(b).value(index)))

    monkeypatch.setattr(module, "only_below", unchecked)
    with pytest.raises(SimulationError, match=r"thread \d+ of block \d+ of kernel_0 touches memory outside.*load"):
        assert_right(name, _recompiled(name))


def test_too_little_shared_memory_is_a_fault():
    run = _mutant("transpose", lambda program: re.sub(r"global \[\d+ x i8\]", "global [4096 x i8]", program))
    with pytest.raises(SimulationError, match="outside its buffers"):
        assert_right("transpose", run)


def test_a_misaligned_vector_is_a_fault(monkeypatch):
    monkeypatch.setattr(Alignments, "factor", lambda self, value: 16)
    with pytest.raises(SimulationError, match="misaligned"):
        assert_right("offset_vectors", _recompiled("offset_vectors"))


@pytest.mark.parametrize(("bound", "fault"), [(7, "shuffle"), (32, "barrier")])
def test_divergence_is_a_fault(bound, fault):
    """Only the threads from `bound` on get as far as the shuffles and barriers."""
    guard = f"""
  %thread = call i32 @{device.THREAD}()
  %leaves = icmp ult i32 %thread, {bound}
  br i1 %leaves, label %leave, label %stay
leave:
  ret void
stay:"""
    run = _mutant("row_sums", lambda program: re.sub(r"(?=\n.* = load <)", guard, program, count=1))
    with pytest.raises(SimulationError, match=f"does not reach a {fault}"):
        assert_right("row_sums", run)


def test_a_swap_that_is_not_retried_loses_updates():
    run = _mutant("scatter_add", lambda program: re.sub(r"extractvalue .*", "or i1 1, 1", program))
    with pytest.raises(AssertionError, match="not equal"):
        assert_right("scatter_add", run)


def test_memory_that_is_never_written_is_poison():
    run = _mutant("odd_length", lambda program: re.sub(r"  store float .*\n", "", program))
    assert np.isnan(run(*PROGRAMS["odd_length"][1:])[0]).all()


def test_it_runs_no_cpu_kernels(monkeypatch):
    monkeypatch.delattr(emitters.cpu.backend, "emit")
    assert_right("matmul", _recompiled("matmul"))
    with pytest.raises(InvalidRequest, match=r"sm_80.*sm_90.*not 'host'"):
        simulate(lower(*PROGRAMS["matmul"]), "host")
