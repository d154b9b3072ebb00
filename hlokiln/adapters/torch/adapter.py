"""`hlokiln.jit` for PyTorch. A model goes through `torch.export`, and then through the lowering of `torch.compile`."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from numpy.typing import NDArray
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from hlokiln.adapters.base import Adapter, Call, Runner, Specialization
from hlokiln.adapters.torch import on_gpu
from hlokiln.adapters.torch.numpy_views import from_numpy, to_numpy
from hlokiln.adapters.torch.tensors import new_seed
from hlokiln.embedded import compiler
from hlokiln.errors import UnsupportedModule
from hlokiln.runtime.artifact import Artifact
from hlokiln.runtime.gpu.executable import GpuExecutable


class _FunctionModule(torch.nn.Module):  # type: ignore[misc]
    """A function as a model. A method's own model becomes a submodule, so that its weights are found."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.owner = function, getattr(function, "__self__", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class TorchAdapter(Adapter):
    """The adapter for a `torch.nn.Module`, one of its methods, or a function of tensors."""

    def __init__(self, model: Any) -> None:
        self._model = model if isinstance(model, torch.nn.Module) else _FunctionModule(model)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        model = self._model
        leaves, tree = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
        state = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        modes = tuple((module.__class__, module.training) for module in model.modules())
        types = tuple(map(_type_of, (*leaves, *state.values())))
        return Call((tree, modes, tuple(state), types), leaves, tree, state)

    def lower(self, call: Call) -> Specialization:
        args, kwargs = pytree.tree_unflatten(call.leaves, call.structure)
        with torch.no_grad():
            exported = torch.export.export(self._model, args, kwargs)
            if any(isinstance(each, torch.Tensor) and not each.is_cpu for each in (*call.leaves, *call.state.values())):
                exported = on_gpu.as_if_on_the_cpu(exported)
            return _TorchSpecialization(exported.run_decompositions(dict(compiler.part("aten").decompositions())), call)

    def is_tracing(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._model(*args, **kwargs)


class _TorchSpecialization(Specialization):
    """A model that is exported for one signature.

    An exported graph is pure: it takes the weights and buffers as inputs, and returns new values for those it changes.
    """

    def __init__(self, exported: Any, call: Call) -> None:
        graph, signature = exported.graph, exported.graph_signature
        self._out_tree, self._constants = exported.call_spec.out_spec, exported.constants

        # The source of an input is the name of a weight, a buffer or a constant, or else the index of an argument.
        arguments = iter(range(len(call.leaves)))
        sources: dict[str, str | int] = {}
        for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs):
            source = next(arguments) if spec.kind is InputKind.USER_INPUT else spec.target
            if isinstance(node.meta.get("val"), torch.Tensor):
                sources[node.name] = source
            else:  # The input is a Python value. The graph is already specialised to it, so it is dropped.
                node.replace_all_uses_with(call.leaves[source])
                graph.erase_node(node)
        self._sources = list(sources.values())

        (output,) = graph.find_nodes(op="output")
        self._outputs = [
            (value, sources[spec.target] if spec.kind is OutputKind.USER_INPUT_MUTATION else spec.target)
            for value, spec in zip(output.args[0], signature.output_specs)
        ]
        """Each output, as a graph node or a Python value, with the source that it overwrites, if there is one."""
        output.args = (tuple(value for value, _ in self._outputs if isinstance(value, torch.fx.Node)),)
        self.module = _to_hlo(exported.graph_module, [self._tensor(source, call) for source in self._sources])

    def parameters(self, call: Call) -> list[NDArray[Any]]:
        return [to_numpy(self._tensor(source, call)) for source in self._sources]

    def load(self, artifact: Artifact) -> Runner:
        executable = artifact.load()
        dtypes = [value.meta["val"].dtype for value, _ in self._outputs if isinstance(value, torch.fx.Node)]

        def run(call: Call) -> Any:
            seed = int(new_seed()) if artifact.manifest["takes_seed"] else None
            if isinstance(executable, GpuExecutable):
                tensors = on_gpu.run(executable, [self._tensor(each, call) for each in self._sources], dtypes, seed)
            else:
                tensors = list(map(from_numpy, executable(*self.parameters(call), seed=seed), dtypes))
            results, returned = iter(tensors), []
            for value, replaced in self._outputs:
                if isinstance(value, torch.fx.Node):
                    value = next(results)
                if replaced is None:
                    returned.append(value)
                else:
                    self._tensor(replaced, call).detach().copy_(value)
            return pytree.tree_unflatten(returned, self._out_tree)

        return run

    def _tensor(self, source: str | int, call: Call) -> Any:
        if isinstance(source, int):
            return call.leaves[source]
        return call.state[source] if source in call.state else self._constants[source]


def _type_of(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype
    if not isinstance(leaf, Hashable):
        raise TypeError(f"an argument must be a tensor or hashable, and {type(leaf).__name__} is neither")
    return type(leaf), leaf


def _to_hlo(graph_module: Any, tensors: list[Any]) -> bytes:
    """Return the module for a graph, which takes and returns row-major arrays."""
    aten, modules = compiler.part("aten"), compiler.part("aten.modules")
    for node in graph_module.graph.nodes:
        if node.op == "call_function" and (reason := aten.why_unsupported(node)):
            raise UnsupportedModule(f"hlokiln cannot compile the model: {reason}")
    arguments = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors]
    convention = modules.Convention([None] * len(graph_module.graph.output_node().args[0]), is_standalone=True)
    return bytes(
        compiler.part("hlo.proto_writer").to_proto(modules.lower(graph_module, arguments, convention, "").module)
    )
