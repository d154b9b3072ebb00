"""Shows that the simulator catches faults: each test breaks a correct kernel in one way, and expects it to fail."""

import contextlib
import re

import numpy as np
import pytest

import emitters
from emitters.gpu import SimulationError, device, maps, simulate, team
from emitters.kernel.ir.alignment import Alignments
from emitters.kernel.ir.operations import Branch, Loop, Region
from emitters.kernel.ir.types import BOOL, F32, I32
from emitters.kernel.lanes import Lanes, index_below
from emitters.simulator import SimulatedModule
from hlokiln.errors import InvalidRequest
from hlokiln.format.launch_plan import EntryPoint
from hlokiln.runtime.gpu.device import BoundLaunch
from tests.emitters.gpu.programs import PROGRAMS, assert_right
from tests.emitters.support import lower


def compiled(name):
    """Compile a program afresh, so that a test may change its kernel IR, and return it with its first kernel."""
    module = SimulatedModule(lower(*PROGRAMS[name]))
    return module, next(function for function in module.unit.functions if function.block_threads)


def operations(region):
    """Yield every operation in `region`, however deeply nested, in the order of the listing."""
    for operation in region.values:
        yield operation
        match operation.data:
            case Loop(body=inner) | (Region() as inner):
                yield from operations(inner)
            case Branch(then=then, otherwise=otherwise):
                yield from operations(then)
                yield from operations(otherwise) if otherwise else ()


def remove(operation):
    operation.region.values.remove(operation)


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
    module, kernel = compiled(name)
    remove([each for each in operations(kernel.body) if each.data == device.BARRIER][number])
    with pytest.raises(AssertionError, match="not equal"):
        assert_right(name, module.load(reverse))


@pytest.mark.parametrize(("name", "schedule"), [("odd_length", team), ("transpose", maps)])
def test_a_dropped_bounds_check_is_a_fault_that_quotes_the_listing(monkeypatch, name, schedule):
    def unchecked(b, index, extent):
        return contextlib.nullcontext(index_below(extent, Lanes(b).value(index)))

    monkeypatch.setattr(schedule, "only_below", unchecked)
    module, _ = compiled(name)
    with pytest.raises(SimulationError, match=r"thread \d+ of block \d+ of kernel_0 touches memory outside.*load") as e:
        assert_right(name, module.load())
    number, text = re.search(r"at line (\d+) of the LLVM listing: (.*)", str(e.value)).groups()
    assert module.artifact.text("llvm").splitlines()[int(number) - 1].strip() == text


def test_a_load_that_never_reaches_the_ptx_is_not_checked():
    module, kernel = compiled("odd_length")
    b = kernel.parameters[0].builder
    b.load(b.offset(kernel.parameters[0], 1 << 40), F32)
    assert_right("odd_length", module.load())


def test_too_little_shared_memory_is_a_fault():
    module, kernel = compiled("transpose")
    kernel.shared_bytes = 4096
    with pytest.raises(SimulationError, match="outside its buffers"):
        assert_right("transpose", module.load())


def test_a_misaligned_vector_is_a_fault(monkeypatch):
    monkeypatch.setattr(Alignments, "factor", lambda self, value: 16)
    module, _ = compiled("offset_vectors")
    with pytest.raises(SimulationError, match="misaligned"):
        assert_right("offset_vectors", module.load())


@pytest.mark.parametrize(("bound", "fault"), [(7, "shuffle"), (32, "barrier")])
def test_divergence_is_a_fault(bound, fault):
    """The threads below `bound` skip the whole kernel, and so miss its shuffles and barriers."""
    module, kernel = compiled("row_sums")
    b = kernel.parameters[0].builder
    body, kernel.body.values = kernel.body.values, []
    with b.when(b.call(device.THREAD, result=I32) >= bound):
        b.region.values += body
    with pytest.raises(SimulationError, match=f"does not reach a {fault}.*call.*llvm.nvvm"):
        assert_right("row_sums", module.load())


@pytest.mark.parametrize("first_thread", [0, 1])
def test_a_shuffle_in_a_block_of_less_than_a_warp_is_a_fault(first_thread):
    module = SimulatedModule("ENTRY e { x = f32[] parameter(0)  ROOT y = f32[] negate(x) }")
    (kernel,) = module.unit.functions
    b = kernel.parameters[0].builder
    thread = b.call(device.THREAD, result=I32)
    with b.when(thread >= first_thread):
        b.store(b.stack(4), b.warp_shuffle(thread, thread))
    buffer = (gpu := module.device()).allocate(16)
    with pytest.raises(SimulationError, match=r"does not reach a shuffle.*shfl"):
        gpu.launch([BoundLaunch(EntryPoint(kernel.name, blocks=1, threads=8), [(buffer.address, 16)] * 3, 0)])


def test_a_swap_that_is_not_retried_loses_updates():
    module, _ = compiled("scatter_add")
    (retry,) = (
        each
        for function in module.unit.functions
        for each in operations(function.body)
        if each.op == "leave" and each.args[0].op == "cmpxchg"
    )
    retry.args = (retry.builder.constant(BOOL, 1),)
    with pytest.raises(AssertionError, match="not equal"):
        assert_right("scatter_add", module.load())


def test_memory_that_is_never_written_is_poison():
    module, kernel = compiled("odd_length")
    for store in [each for each in operations(kernel.body) if each.op == "store"]:
        remove(store)
    assert np.isnan(module.load()(*PROGRAMS["odd_length"][1:])[0]).all()


def test_the_simulator_runs_the_kernels_of_the_real_artifact(monkeypatch):
    monkeypatch.delattr(emitters.cpu.backend, "emit")
    module, _ = compiled("matmul")
    assert bytes(module.artifact) == bytes(emitters.compile(lower(*PROGRAMS["matmul"]), "sm_90"))
    assert_right("matmul", module.load())


def test_a_cpu_target_is_refused():
    with pytest.raises(InvalidRequest, match=r"sm_80.*sm_90.*not 'host'"):
        simulate(lower(*PROGRAMS["matmul"]), "host")
