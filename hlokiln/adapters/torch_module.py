"""The PyTorch adapter. A model goes through `torch.export`, through torch-mlir to StableHLO, and then to HLO."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch_mlir import fx, ir
from torch_mlir.compiler_utils import TorchMlirCompilerError
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_decomp_util import get_decomposition_table
from torch_mlir.extras.fx_importer import FxImporter

from hlokiln.adapters.base import Adapter, Call, Runner, Specialization
from hlokiln.errors import UnsupportedModule
from hlokiln.format import stablehlo
from hlokiln.format.dtypes import DTYPES
from hlokiln.runtime.artifact import Artifact

# PyTorch cannot hand tensors of these types to NumPy, so they cross over as integers of the same width.
_NARROW_FLOATS = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "f8e4m3fn", torch.float8_e5m2: "f8e5m2"}


class TorchAdapter(Adapter):
    """The adapter for a `torch.nn.Module`."""

    def __init__(self, model: Any) -> None:
        self._model = model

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
            return _TorchSpecialization(exported.run_decompositions(get_decomposition_table()), call)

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
        self.module = stablehlo.to_hlo(stablehlo.with_resources_in_line(_stablehlo(exported.graph_module)))

    def parameters(self, call: Call) -> list[NDArray[Any]]:
        return [_to_numpy(self._tensor(source, call)) for source in self._sources]

    def load(self, artifact: Artifact) -> Runner:
        executable = artifact.load()

        def run(call: Call) -> Any:
            results, returned = iter(executable(*self.parameters(call))), []
            for value, replaced in self._outputs:
                if isinstance(value, torch.fx.Node):
                    value = _from_numpy(next(results), value.meta["val"].dtype)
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


def _stablehlo(graph_module: Any) -> str:
    context, complaints = ir.Context(), []
    torch_dialect.register_dialect(context)

    def collect(diagnostic: Any) -> bool:
        complaints.append(f"{diagnostic.location}: {diagnostic.message}")
        return True

    context.attach_diagnostic_handler(collect)  # The exception itself does not say which operation failed.
    try:
        return str(fx.stateless_fx_import(graph_module, "stablehlo", fx_importer=FxImporter(context=context)))
    except (TorchMlirCompilerError, NotImplementedError) as error:
        raise UnsupportedModule(f"torch-mlir cannot lower the model: {' '.join(complaints) or error}") from error


def _to_numpy(tensor: Any) -> NDArray[Any]:
    if tensor.dtype not in _NARROW_FLOATS:
        return np.asarray(tensor.numpy(force=True))
    bits = tensor.detach().view(torch.int16 if tensor.element_size() == 2 else torch.int8).numpy(force=True)
    return np.asarray(bits.view(DTYPES[_NARROW_FLOATS[tensor.dtype]]))


def _from_numpy(array: NDArray[Any], dtype: Any) -> Any:
    return torch.from_numpy(array.view(f"i{array.itemsize}") if dtype in _NARROW_FLOATS else array).view(dtype)
