"""The entry point behind `torch.compile(model, backend="hlokiln")`.

Dynamo captures a graph, and AOTAutograd turns it into functional ATen graphs: one for inference, or a forward and a
backward one for training.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from hlokiln.adapters.torch.loader import Loader
from hlokiln.adapters.torch.partition import partition
from hlokiln.adapters.torch.region import Policy, Region
from hlokiln.embedded import compiler, settings, tally
from hlokiln.embedded.supplier import Supplier


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], *, options: Mapping[str, object] | None = None, mode: str | None = None
) -> Any:
    """Return a function that runs Dynamo's graph. `options` are the compiler's, and Inductor's `mode` is ignored."""
    policy = Policy(settings.is_on("HLOKILN_FALLBACK", default=True), settings.is_on("HLOKILN_CHECK"))
    if policy.checks or settings.is_on("HLOKILN_REPORT"):
        tally.print_summary_at_exit()
    loader = Loader(Supplier(os.environ.get("HLOKILN_URL"), options))
    name = _traced_function()

    def compiler_for(stage: str) -> Callable[[Any, Sequence[Any]], Any]:
        def compile_aten(aten: Any, _: Sequence[Any]) -> Any:
            weights = [] if stage == "backward" else _weights(aten)
            saved = _saved(aten) if stage == "forward" else set()
            title = f"{name}.backward" if stage == "backward" else name
            new_region = functools.partial(Region, title, loader, policy, keeps_weights=stage == "inference")
            return _boxed(partition(aten, weights, saved, new_region, policy.hand_back))

        return compile_aten

    trace = aot_autograd(
        inference_compiler=compiler_for("inference"),
        fw_compiler=compiler_for("forward"),
        bw_compiler=compiler_for("backward"),
        decompositions=compiler.part("aten").decompositions(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    with compiler.collector_paused():
        return trace(graph, example_inputs)


def _boxed(function: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    """Return `function` in the form that AOTAutograd calls, which takes the arguments as one list."""

    def run(arguments: list[Any]) -> Any:
        # AOTAutograd has recorded which results are views and which arguments change, so autograd must not do so again.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return function(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _traced_function() -> str:
    """Return the name of the function that Dynamo is compiling, with its class if it has one."""
    traced = torch._guards.TracingContext.get().traced_code
    return str(traced[0].co_qualname) if traced else "graph"


def _weights(aten: Any) -> list[Any]:
    """Return the graph's inputs that are a model's parameters or buffers."""
    inputs = aten.graph.find_nodes(op="placeholder")
    return [inputs[number] for number in torch._guards.TracingContext.get().fw_metadata.static_input_indices]


def _saved(forward: Any) -> set[Any]:
    """Return the results of a forward graph that only the backward graph reads."""
    results = forward.graph.output_node().args[0]
    visible = torch._guards.TracingContext.get().fw_metadata.num_forward
    return set(results[visible:]) - set(results[:visible])
