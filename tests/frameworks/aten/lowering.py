"""Runs ATen graphs through the table of operators and the compiler alone, with no backend around them."""

import numpy as np
import torch
from torch._functorch.aot_autograd import aot_function

from emitters import aten, pipeline
from emitters.aten.elements import DTYPES, literal
from emitters.hlo import canonical
from emitters.hlo.builder import HloArray, pack, parameter
from emitters.hlo.module import Computation, Module
from emitters.hlo.shapes import U64, ArrayShape
from emitters.hlo.verifier import verify
from emitters.options import Options
from hlokiln.format import targets
from hlokiln.runtime.artifact import Artifact


class Unsupported(Exception):
    pass


class Batch:
    """Collects graphs and their arguments in one module, since a compile costs far more than a kernel does."""

    def __init__(self):
        self._parameters, self._arguments, self._graphs = [], [], []

    def _parameter(self, element, array):
        self._parameters.append(parameter(len(self._parameters), ArrayShape(element, array.shape)))
        self._arguments.append(array)
        return HloArray(self._parameters[-1])

    def _argument(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        return self._parameter(aten.ELEMENTS[value.dtype], literal(value).instruction.attributes["literal"])

    def add(self, graph_module, arguments):
        if reasons := {reason for node in graph_module.graph.nodes if (reason := aten.why_unsupported(node))}:
            raise Unsupported("; ".join(sorted(reasons)))
        seed = None
        if aten.draws_random_numbers(graph_module.graph):
            seed = self._parameter(U64, np.array(torch.randint(1 << 62, ()).item(), np.uint64))
        self._graphs.append(aten.evaluate(graph_module, list(map(self._argument, arguments)), seed))

    def run(self):
        """Return, for each graph, its outputs or the error of its first failed check."""
        wanted = [x for graph in self._graphs for x in (*graph.outputs, *(check.failed for check in graph.checks))]
        arrays = [x for x in wanted if isinstance(x, HloArray)]
        root = pack(arrays)
        module = Module(
            Computation(tuple(self._parameters), root), tuple(p.shape for p in self._parameters), root.shape
        )
        verify(module)
        built = pipeline.build(canonical.encode(module), targets.resolve("host"), Options())
        tensors = map(_tensor, Artifact(built.artifact).load()(*self._arguments), arrays)
        results = []
        for graph in self._graphs:
            outputs = [next(tensors) if isinstance(x, HloArray) else x for x in graph.outputs]
            errors = [check.error(check.message) for check in graph.checks if next(tensors)]
            results.append(errors[0] if errors else outputs)
        return results


def _tensor(result, array):
    tensor = torch.empty(array.dims, dtype=DTYPES[array.element])
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(result.tobytes(), np.uint8)
    return tensor


def run(graph_module, arguments):
    batch = Batch()
    batch.add(graph_module, arguments)
    (result,) = batch.run()
    if isinstance(result, Exception):
        raise result
    return result


def _compiler(graph_module, examples):
    def call(arguments):
        return run(graph_module, arguments)

    call._boxed_call = True
    return call


def lowered(function, dynamic=False):
    """Return `function` with its forward and backward graphs traced by AOTAutograd, and run by hlokiln."""
    return aot_function(function, _compiler, decompositions=aten.decompositions(), dynamic=dynamic)


def backend(graph_module, examples):
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=_compiler, decompositions=aten.decompositions())(graph_module, examples)
