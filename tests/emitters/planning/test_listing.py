"""The outline that an artifact holds, and its agreement with the listing."""

import re

import pytest
from jax import lax, nn

from hlokiln.format import outline
from hlokiln.format.outline import Place
from tests.emitters.support import compiled, normal


def described(function, *arguments):
    artifact = compiled(function, *arguments, target="x86-64-v3")
    return outline.decode(artifact.text("outline")), artifact.text("optimized-hlo").splitlines()


def test_a_kernel_has_its_operations_by_stage_and_its_line_in_the_listing():
    plan, lines = described(lambda x, w: nn.softmax(x @ w), normal(64, 32), normal(32, 48))
    product, softmax = plan.steps
    assert sorted(product.reads) == [Place("parameter", 0), Place("parameter", 1)]
    assert (softmax.reads, softmax.writes) == (product.writes, (Place("result", 0),))
    kernel = plan.kernels[softmax.callee]
    assert (kernel.hero, kernel.shapes, kernel.in_place) == ("reduce", ["f32[64,48]"], False)
    assert [list(stage)[-1] for stage in kernel.stages] == ["reduce maximum", "reduce add", "divide"]
    assert [lines[each.line - 1] for each in plan.kernels.values()] == [f"{name} {{" for name in plan.kernels]


def test_loops_and_branches_hold_their_steps():
    def step(i, x):
        return lax.cond(x[0] > 0, lambda: x.at[i].set(1), lambda: -x)

    plan, _ = described(lambda n, x: lax.fori_loop(0, n, step, x), 3, normal(64))
    (loop,) = (step for step in plan.steps if step.kind == "while")
    condition, body = loop.bodies
    assert loop.reads == condition[-1].writes
    (choice,) = (step for step in body if step.kind == "conditional")
    updates = [any(plan.kernels[step.callee].in_place for step in branch) for branch in choice.bodies]
    assert updates == [False, True]


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_90"])
def test_a_kernel_has_the_name_of_its_function(target):
    def function(x, w, n):
        return lax.sort(nn.softmax(x @ w)), lax.fori_loop(0, n, lambda i, total: total * 3 + i, 1)

    artifact = compiled(function, normal(64, 32), normal(32, 4800), 3, target=target)
    kernels = outline.decode(artifact.text("outline")).kernels
    defined = re.findall(r"(?m)^define .*?@([^(]+)\(", artifact.text("llvm"))
    in_line = {name for name, kernel in kernels.items() if not kernel.functions}
    assert in_line and len(kernels) - len(in_line) >= 3
    for name in kernels.keys() - in_line:
        assert (kernels[name].functions[0], set(kernels[name].functions) - set(defined)) == (name, set())
