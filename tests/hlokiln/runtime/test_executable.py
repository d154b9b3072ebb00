"""The CPU loader: arguments of any layout, results that later calls leave alone, threads and forks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import emitters
from hlokiln.errors import ArtifactError
from hlokiln.format import targets
from tests.emitters.support import compiled, normal
from tests.hlokiln.support import in_new_process

DOUBLE = "ENTRY e { x = f32[300,400]{0,1} parameter(0)  ROOT y = f32[300,400]{0,1} add(x, x) }"


@pytest.fixture(scope="module")
def double():
    return emitters.compile(DOUBLE)


def test_arguments_may_have_any_strides_and_alignment(double):
    run, x = double.load(), normal(300, 400)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (x, np.asfortranarray(x), x[::-1], np.broadcast_to(x[0], x.shape), unaligned, jax.numpy.asarray(x)):
        (result,) = run(given)
        np.testing.assert_array_equal(result, 2 * np.asarray(given))
        assert result.flags.f_contiguous


def test_a_later_call_never_changes_an_earlier_result(double):
    run, x = double.load(), normal(300, 400)
    views = [run(x * n)[0][1:].T[3] for n in range(6)]
    for n, view in enumerate(views):
        np.testing.assert_array_equal(view, 2 * (x * n)[1:, 3])


def test_the_memory_of_a_dropped_result_is_reused(double):
    run, x = double.load(), normal(300, 400)
    assert len({run(x)[0].ctypes.data for _ in range(5)}) == 1


def test_the_error_names_the_wrong_argument(double):
    run = double.load()
    with pytest.raises(TypeError, match="takes 1 arrays"):
        run()
    with pytest.raises(TypeError, match="argument 0 has dtype float64"):
        run(np.zeros((300, 400)))
    with pytest.raises(ValueError, match=r"argument 0 has shape \(400, 300\)"):
        run(np.zeros((400, 300), np.float32))


def test_python_numbers_take_the_type_of_the_parameter_but_are_not_truncated():
    run = emitters.compile(
        "ENTRY e { n = s8[] parameter(0) x = f16[] parameter(1) ROOT t = (s8[], f16[]) tuple(n, x) }"
    ).load()
    assert run(3, 2) == (3, 2.0)
    with pytest.raises(TypeError, match=r"argument 0 is the float 1\.5"):
        run(1.5, 2.0)
    with pytest.raises(OverflowError):
        run(300, 2.0)


@pytest.mark.parametrize(("element", "lowest", "highest"), [("pred", 0, 1), ("s4", -8, 7), ("u2", 0, 3)])
def test_python_integers_do_not_wrap_around_in_narrow_types(element, lowest, highest):
    run = emitters.compile(f"ENTRY e {{ ROOT x = {element}[] parameter(0) }}").load()
    assert [int(run(value)[0]) for value in (lowest, highest)] == [lowest, highest]
    for value in (lowest - 1, highest + 1):
        with pytest.raises(OverflowError, match=f"argument 0 is {value}"):
            run(value)


def test_many_threads_share_one_executable():
    w = normal(200, 200)
    run = compiled(lambda x, w: jax.nn.softmax(x @ w) @ w, w, w).load()
    inputs = [normal(200, 200, seed=seed) for seed in range(8)]
    expected = [run(x, w)[0] for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for n, result in enumerate(pool.map(lambda x: run(x, w)[0], inputs * 30)):
            np.testing.assert_array_equal(result, expected[n % 8])


def test_a_call_releases_the_gil():
    # The module spins until it sees its argument change, which only another Python thread can bring about.
    module = """
    more { s = (s32[], s32[4096]) parameter(0)  seen = s32[] get-tuple-element(s), index=0  zero = s32[] constant(0)
      ROOT go = pred[] compare(seen, zero), direction=EQ }
    add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
    look { s = (s32[], s32[4096]) parameter(0)  x = s32[4096] get-tuple-element(s), index=1
      old = s32[] get-tuple-element(s), index=0  new = s32[] reduce(x, old), dimensions={0}, to_apply=add
      ROOT t = (s32[], s32[4096]) tuple(new, x) }
    ENTRY e { s = (s32[], s32[4096]) parameter(0)  w = (s32[], s32[4096]) while(s), condition=more, body=look
      ROOT r = s32[] get-tuple-element(w), index=0 }"""
    run, flag = emitters.compile(module).load(), np.zeros(4096, np.int32)
    threading.Timer(0.05, flag.put, (0, 7)).start()
    assert run(0, flag) == (7,)


def with_threads(count, code, *arguments):
    return in_new_process("import hlokiln, numpy as np, os, sys\n" + code, *arguments, HLOKILN_THREADS=str(count))


def test_the_result_does_not_depend_on_the_number_of_threads(tmp_path):
    x = normal(700, 900)
    compiled(lambda x: (x.sum(), x.sum(0), x.T @ x, jax.nn.softmax(x), x.reshape(-1).argsort()), x).save(tmp_path / "a")
    np.save(tmp_path / "x.npy", x)
    code = (
        "import hashlib; print(hashlib.sha256(b''.join(hlokiln.load(sys.argv[1])(np.load(sys.argv[2])))).hexdigest())"
    )
    assert len({with_threads(n, code, tmp_path / "a", tmp_path / "x.npy") for n in (1, 2, 7, 64)}) == 1


def test_all_modules_share_one_pool_which_a_forked_child_starts_again(double, tmp_path):
    double.save(tmp_path / "a")
    code = """
threads = lambda: len(os.listdir("/proc/self/task"))
x, runs, before = np.ones((300, 400), "f", order="F"), [hlokiln.load(sys.argv[1]) for _ in range(20)], threads()
print(sum(run(x)[0].sum() for run in runs), threads() - before, flush=True)
if not os.fork():
    print(runs[0](x)[0].sum(), threads(), flush=True)
    os._exit(0)
os.wait()
"""
    assert with_threads(4, code, tmp_path / "a").split() == ["4.8e+06", "3", "240000.0", "4"]


def test_the_rounding_mode_of_the_caller_neither_matters_nor_changes(tmp_path):
    compiled(lambda x: x + 1, np.ones(1 << 18, np.float32)).save(tmp_path / "a")
    code = """
import ctypes, platform
run, x, tiny = hlokiln.load(sys.argv[1]), np.full(1 << 18, 1e-20, "f"), 1e-20
ctypes.CDLL("libm.so.6").fesetround(0x800 if platform.machine() == "x86_64" else 0x400000)  # FE_UPWARD
print((run(x)[0] == 1).all(), 1 + tiny > 1)
"""
    assert with_threads(3, code, tmp_path / "a").split() == ["True", "True"]


def test_loading_into_a_fragmented_address_space(double, tmp_path):
    double.save(tmp_path / "a")
    code = """
import ctypes, mmap
libc, loaded = ctypes.CDLL(None), [hlokiln.load(sys.argv[1])]
libc.mmap.restype = size = ctypes.c_size_t
reserve = lambda length: libc.mmap(size(0), size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, size(0))
for pages in range(1, 9):  # Leave one small hole, with every other free page 4 GiB away.
    wall = reserve(4 << 30)
    while reserve(4096) > wall: pass
    libc.munmap(size(wall + (4 << 30) - 4096 * (pages + 1)), size(4096 * pages))
    loaded.append(hlokiln.load(sys.argv[1]))
print(sum(run(np.ones((300, 400), "f"))[0][0, 0] for run in loaded))
"""
    assert with_threads(1, code, tmp_path / "a").strip() == "18.0"


def test_code_for_another_cpu_is_refused():
    foreign = "aarch64" if targets.resolve("host") != "aarch64" else "x86-64-v3"
    with pytest.raises(ArtifactError, match=f"is for {foreign}"):
        emitters.compile(DOUBLE, foreign).load()
