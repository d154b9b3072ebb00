"""`torch.compile(..., backend="hlokiln")` against eager PyTorch."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hlokiln
from hlokiln.errors import InvalidRequest, UnsupportedModule
from tests.service.harness import environment


def convolutional():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5))


MODELS = {
    "convolutional": (convolutional, (4, 3, 10, 10)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), (2, 5, 16)),
}


def test_the_backend_is_found_with_no_import_and_a_second_run_compiles_nothing(tmp_path):
    program = "import torch; print(torch.compile(lambda x: x.relu() + 1, backend='hlokiln')(torch.ones(2)).tolist())"
    variables = environment(HLOKILN_REPORT="1", XDG_CACHE_HOME=str(tmp_path))
    for summary in ("1 compiled, 0 hits", "0 compiled, 1 hits"):
        done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
        assert done.stdout == "[2.0, 2.0]\n" and f"hlokiln: {summary}, 0 handed back" in done.stderr


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_eager_with_a_compiled_optimiser(fast, name):
    make, shape = MODELS[name]
    theirs = make()
    ours, batches, losses = copy.deepcopy(theirs), torch.randn(4, *shape), []
    for model, wrap in ((ours, fast), (theirs, lambda function: function)):
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        forward, step = wrap(model), wrap(optimiser.step)
        for x in batches:
            optimiser.zero_grad()
            losses.append((forward(x) - 1).square().mean())
            losses[-1].backward()
            step()
    assert_close(losses[:4], losses[4:])
    assert_close(ours.state_dict(), theirs.state_dict())


def test_an_update_in_place_keeps_the_memory_and_raises_the_version(fast):
    def write(cache, position, row):
        cache.index_copy_(0, position, row)
        return cache[:3].sum()

    cache = torch.zeros(1000, 8)
    address, version = cache.data_ptr(), cache._version
    assert fast(write)(cache, torch.tensor([2]), torch.ones(1, 8)) == 8
    assert cache.data_ptr() == address and cache._version > version and cache.sum() == cache[2].sum() == 8


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "with gaps": lambda x: x[1:, ::2, 1:4],
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1),
    "overlapping": lambda x: x.unfold(2, 3, 1),
    "one element": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:, :0],
    "conjugated": lambda x: torch.complex(x, x + 1).conj(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_as_an_argument(fast, name):
    x = VIEWS[name](torch.randn(4, 5, 6))
    assert_close(fast(lambda x: x * 2 + 1)(x), x * 2 + 1, check_stride=name == "transposed")


@pytest.mark.parametrize("name", ["transposed", "with gaps", "one element"])
def test_a_view_that_is_updated_in_place(fast, name):
    ours = torch.randn(4, 5, 6)
    theirs = ours.clone()
    assert_close(fast(lambda x: x.mul_(2) + 1)(VIEWS[name](ours)), VIEWS[name](theirs).mul_(2) + 1)
    assert_close(ours, theirs)


def test_results_share_memory_exactly_where_eager_ones_do(fast):
    def function(x):
        y = x + 1
        return x[1], y, y.t()[1:], x.clone(), x + 1

    x = torch.zeros(2, 3)
    row, y, part, clone, twin = fast(function)(x)
    row += 5
    part += 1
    assert x.tolist() == [[0, 0, 0], [5, 5, 5]] and y.tolist() == [[1, 2, 2]] * 2
    assert not clone.any() and (twin == 1).all()


def test_a_large_result_is_not_reused_while_anything_holds_it(fast):
    add, x = fast(lambda x, y: x + y), torch.zeros(1 << 17)
    holds = [lambda t: t[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.Tensor.__dlpack__]
    view, array, storage, capsule = (hold(add(x, torch.tensor(1.0))) for hold in holds)
    addresses = {add(x, torch.tensor(2.0)).data_ptr() for _ in range(5)}
    assert len(addresses) == 1
    held = view, torch.from_numpy(array), torch.empty(0).set_(storage), torch.from_dlpack(capsule)
    assert all((each == 1).all() for each in held)


def test_autocast(fast):
    model, x = MODELS["transformer"][0](), torch.randn(2, 5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(model.linear1)(x).dtype == torch.bfloat16
        ours, theirs = fast(model)(x), model(x)
    assert_close(ours, theirs, rtol=2**-6, atol=2**-6)  # Each is a few roundings to 8 bits from the exact result.
    ours.square().sum().backward()
    assert model.linear1.weight.grad.dtype == torch.float32


def test_random_numbers_follow_the_seed_and_the_gradient_has_the_same_mask(fast):
    drop, x = fast(nn.Dropout(0.25)), torch.ones(10_000, requires_grad=True)
    torch.manual_seed(3)
    first, second = drop(x), drop(x)
    torch.manual_seed(3)
    assert torch.equal(drop(x), first) and not torch.equal(first, second)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_an_index_out_of_range_raises_as_in_eager(fast):
    embed = fast(nn.Embedding(4, 2))
    embed(torch.tensor([3]))
    with pytest.raises(IndexError):
        embed(torch.tensor([4]))


@torch.library.custom_op("hlokiln_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def with_a_missing_operator(x, total):
    y = x.exp()
    total += y.sum()
    return triple(y.t()).t() + y


def test_a_missing_operator_runs_alone_in_pytorch_and_is_counted(fast, counted, monkeypatch):
    monkeypatch.delenv("HLOKILN_FALLBACK")
    x, ours, theirs, function = torch.randn(2, 3), torch.zeros(()), torch.zeros(()), fast(with_a_missing_operator)
    for _ in range(2):
        assert_close((function(x, ours), ours), (with_a_missing_operator(x, theirs), theirs))
    gained = counted()
    assert gained.pop("compiled") == 2
    ((reason, count),) = gained.items()
    assert "hlokiln_tests.triple" in reason.replace("::", ".") and count == 1


def test_with_no_fallback_a_missing_operator_is_an_error_that_names_it_and_its_line(fast):
    with pytest.raises(UnsupportedModule, match=r"test_backend.py:\d+: .*triple"):
        fast(with_a_missing_operator)(torch.ones(2, 3), torch.zeros(()))


def test_a_shape_that_depends_on_data(fast, monkeypatch):
    monkeypatch.delenv("HLOKILN_FALLBACK")

    def function(x):
        return (x * 2)[x > 0].cumsum(0) + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = fast(function, fullgraph=True)
        for x in (torch.tensor([1.0, -1, 2, 3]), torch.tensor([1.0, -1, -2, 3]), -torch.ones(4)):
            assert_close(compiled(x), function(x))


def test_a_symbolic_graph_is_traced_once_and_compiled_for_each_shape(fast, counted):
    model, graphs = MODELS["transformer"][0](), torch._dynamo.utils.counters["stats"]
    compiled, traced = fast(model, dynamic=True), graphs["unique_graphs"]
    for length in (3, 7, 20, 7):
        x = torch.randn(2, length, 16, requires_grad=True)
        ours, theirs = compiled(x), model(x)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y[..., 0].sum(), x) for y in (ours, theirs)))
    assert graphs["unique_graphs"] == traced + 1 and counted() == {"compiled": 6}


def test_a_shape_runs_in_pytorch_until_it_proves_worth_compiling(fast, counted, monkeypatch):
    monkeypatch.delenv("HLOKILN_FALLBACK")

    def function(x):
        return x.sin().sum(0) * x.shape[0]

    compiled = fast(function, dynamic=True)
    for length in range(5, 25):
        assert_close(compiled(torch.ones(length, 3)), function(torch.ones(length, 3)))
    assert counted() == {"compiled": 1, "deferred": 19}
    for _ in range(5000):
        compiled(torch.ones(9, 3))
    assert counted()["compiled"] == 1

    torch.compiler.reset()  # A later run takes from the cache whatever an earlier one has compiled.
    for length in (5, 9):
        assert_close(compiled(torch.ones(length, 3)), function(torch.ones(length, 3)))
    assert counted() == {"hits": 2}


def test_a_graph_that_draws_random_numbers_is_never_deferred(fast, counted, monkeypatch):
    monkeypatch.delenv("HLOKILN_FALLBACK")
    drop = fast(nn.Dropout(), dynamic=True)
    for length in (5, 6, 7):
        drop(torch.ones(length))
    assert counted() == {"compiled": 3}


def test_kernels_run_on_the_threads_of_pytorch_and_their_number_changes_no_result(fast):
    function, x, before = fast(lambda x: (x @ x).tanh().sum(0)), torch.randn(300, 300), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            (x @ x).tanh()
            running = len(os.listdir("/proc/self/task"))
            results.append(function(x))
            assert len(os.listdir("/proc/self/task")) <= running + os.cpu_count()  # LLVM may have started some.
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_threads_may_share_a_model(fast):
    model, inputs = convolutional().eval().requires_grad_(False), torch.randn(16, 4, 3, 10, 10)
    compiled = fast(model)
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compiled, inputs)), list(map(model, inputs)))


def test_the_service_compiles_if_one_is_named(fast, counted, server, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOKILN_URL", server.url)
    x = torch.randn(11)
    for machine, outcome in enumerate(("compiled", "hits")):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(machine)))
        torch.compiler.reset()
        assert_close(fast(lambda x: x.cos() * 11)(x), x.cos() * 11)
        assert counted() == {outcome: 1}


def test_the_options_are_the_compilers(fast):
    a = torch.full((4,), 1 + 2.0**-12)
    assert torch.equal(fast(lambda a: a * a - 1, options={"allow_contraction": False})(a), a * a - 1)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=f"{InvalidRequest.__name__}.*'freezing'"):
        fast(lambda a: a + 1, options={"freezing": True})(a)


def test_the_check_compares_with_pytorch(fast, monkeypatch):
    monkeypatch.setenv("HLOKILN_CHECK", "1")
    monkeypatch.setattr("hlokiln.embedded.tally.print_summary_at_exit", lambda: None)
    fast(lambda x: x.exp().sum(1))(torch.randn(4, 4))
    check = hlokiln.report()["checks"][-1]
    assert check["peer"] == "PyTorch" and check["difference"] is None and check["peer_seconds"] > 0
