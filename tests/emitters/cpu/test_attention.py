"""The CPU's kernel for attention: its ragged edges, and the keys that it leaves out."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import emitters
from emitters.cpu.attention import hiding
from emitters.hlo.readers import read
from emitters.machine import Machine
from hlokiln.format.targets import why_not_runnable
from tests.emitters.attention import LOWEST, attend, causal, checked, count, heads, with_gradients
from tests.emitters.attention import small_sizes_are_fused as small_sizes_are_fused
from tests.emitters.cpu import aarch64
from tests.emitters.cpu.emulation import emulated
from tests.emitters.support import compiled, lower
from tests.reference import evaluate

pytestmark = pytest.mark.usefixtures("small_sizes_are_fused")

# Each has the numbers of queries and of keys, and the depths of the keys and of the values.
RAGGED = [(53, 71, 9, 17), (50, 301, 33, 80)]


def causal_attention(q, k, v):
    return attend(q, k, v, causal)


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("sizes", RAGGED, ids=str)
def test_ragged_sizes(sizes, target, monkeypatch):
    if why_not_runnable(target):  # The emulation lacks the instructions that the exponential would use.
        monkeypatch.setattr(Machine, "has_avx512", False)
    with emulated(target) as name:
        artifact = checked(with_gradients(causal_attention), *heads(1, 3, *sizes), target=name)
    assert (count(artifact), count(artifact, "attention-gradient")) == (1, 1)


@pytest.mark.skipif(not aarch64.IS_AVAILABLE, reason=f"needs {aarch64.COMPILER} and {aarch64.EMULATOR}")
def test_on_aarch64():
    function, arguments = with_gradients(causal_attention), heads(1, 2, *RAGGED[0])
    module = lower(function, *arguments)
    for got, want in zip(aarch64.run_under_qemu(module, *arguments), evaluate(read(module), *arguments), strict=True):
        np.testing.assert_allclose(got, want, 2e-5, 2e-5)


def test_the_queries_of_a_few_long_matrices_are_cut_into_parts():
    artifact = checked(with_gradients(attend), *heads(2, 2, 520, 24, 8))
    assert (count(artifact, "attention-gradient"), count(artifact, "reduce")) == (1, 2)


def test_between_guard_pages(tmp_path):
    q, k, v = heads(1, 2, 53, 71, 9, 17)
    arguments = q, k, v.mT.copy(), np.tri(53, 71, 18, dtype=bool)
    function = with_gradients(lambda q, k, v, keep: attend(q, k, v.mT, lambda s: s + (keep - 1) * 1e9))
    artifact = compiled(function, *arguments)
    (tmp_path / "artifact").write_bytes(bytes(artifact))
    np.savez(tmp_path / "arguments.npz", *arguments)
    code = f"""
import hlokiln, numpy as np
from tests.emitters.cpu.guarded import guard, guarded_copy
for at_end in (False, True):
    buffer = guard(at_end)
    arguments = [guarded_copy(x, buffer) for x in np.load("{tmp_path}/arguments.npz").values()]
    hlokiln.load("{tmp_path}/artifact")(*arguments)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


LENGTH = 150
BAND = np.tri(LENGTH, dtype=bool) & ~np.tri(LENGTH, k=-40, dtype=bool)
MASKINGS = {
    "selected": lambda q, k, v, mask, gain: attend(q, k, v, lambda s: jnp.where(mask == 0, s, LOWEST)),
    "added": lambda q, k, v, mask, gain: attend(q, k, v, lambda s: s + mask),
    "capped": lambda q, k, v, mask, gain: attend(q, k, v, lambda s: jnp.tanh(s * -0.1) * 10 + mask),
    "capped after a gain": lambda q, k, v, mask, gain: attend(q, k, v, lambda s: jnp.tanh(s * gain) + mask),
    "not monotonic": lambda q, k, v, mask, gain: attend(q, k, v, lambda s: mask + 1e4 / (1 + s * s)),
    "weighted": lambda q, k, v, mask, gain: attend(q, k, v, lambda s: s + mask, lambda p: p * gain),
    "smoothed": lambda q, k, v, mask, gain: attend(q, k, v, lambda s: s + mask, lambda p: p + 0.01),
}


def awkward_arguments():
    """Yield arguments in which something that the mask hides may matter after all."""
    for fill in (-np.inf, LOWEST, -1e4):
        plain = [*heads(1, 1, LENGTH, LENGTH, 16), np.where(BAND, 0, fill).astype("f"), np.ones((LENGTH, LENGTH), "f")]
        yield plain
        for number, index, value in [
            *((number, (0, 0, -1, 3), value) for number in (0, 1, 2) for value in (np.nan, np.inf, 3e38, 1e6)),
            *((3, (5, -1), value) for value in (np.nan, np.inf, 0, -50)),
            (3, 30, fill),  # A row is masked entirely.
            (3, slice(48), fill),  # So are whole blocks.
            (3, (30, slice(31)), -1e4 + 5),  # What is visible is nearly as low as what is hidden.
            (4, (5, -1), np.inf),
        ]:
            changed = [x.copy() for x in plain]
            changed[number][index] = value
            yield changed
        yield [plain[0], plain[1] * (np.arange(LENGTH, dtype="f") < 140)[:, None].astype("f"), *changed[2:]]


@pytest.mark.parametrize("name", [*MASKINGS, "gradient of selected", "gradient of added", "gradient of weighted"])
def test_leaving_keys_out_changes_no_bit(name, monkeypatch):
    cases, masking = list(awkward_arguments()), MASKINGS[name.removeprefix("gradient of ")]
    masking = with_gradients(masking) if name.startswith("gradient") else masking
    artifact = checked(masking, *cases[0], tolerance=2e-2 if name == "not monotonic" else 2e-5)
    monkeypatch.setattr(hiding, "may_hide", lambda *_: False)
    thorough = compiled(masking, *cases[0])
    is_monotonic = name not in ("capped after a gain", "not monotonic")
    assert (artifact.text("llvm") != thorough.text("llvm")) == is_monotonic
    function, expected = artifact.load(), thorough.load()
    for arguments in cases:
        for got, want in zip(function(*arguments), expected(*arguments), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("score", [lambda s, mask: causal(s, -30), lambda s, mask: s + mask], ids=["iota", "data"])
def test_hidden_keys_are_left_out(score, monkeypatch):
    """If scores as high as -1 count as hidden, then a mask of -30 shows which keys the kernel leaves out."""

    def function(q, k, v, mask):
        return attend(q / 100, k / 100, v, lambda s: score(s, mask))

    monkeypatch.setattr(hiding, "HIDDEN", -1.0)
    arguments = *heads(1, 1, LENGTH, LENGTH, 16), np.where(BAND, 0, -30).astype("f")
    arguments[2][:, :, -1] = 1e30
    assert abs(function(*arguments)[0, 0, :48]).min() > 1e10
    assert abs(compiled(function, *arguments).load()(*arguments)[0][0, 0, :48]).max() < 10


def test_nans_and_infinities_arise_where_the_definition_has_them():
    cases = list(awkward_arguments())
    module = lower(MASKINGS["added"], *cases[0])
    function, parsed = emitters.compile(module).load(), read(module)
    for arguments in (case for case in cases if not any((abs(x[np.isfinite(x)]) > 1e37).any() for x in case[:3])):
        (got,), (want,) = function(*arguments), evaluate(parsed, *arguments)
        np.testing.assert_array_equal(np.where(np.isfinite(got), 0, got), np.where(np.isfinite(want), 0, want))
