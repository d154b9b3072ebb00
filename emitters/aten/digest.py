"""A digest of an ATen graph, by which its modules are found in a cache without lowering it again."""

import functools
import hashlib
import operator
from pathlib import Path
from typing import Any

import torch
from torch import fx


def digest(graph: Any) -> str:
    """Return a hash of all in a GraphModule that decides its HLO, apart from its arguments. Names do not count."""
    positions = {node: position for position, node in enumerate(graph.graph.nodes)}
    lines = [_lowering_fingerprint()]
    for node in positions:
        operands = fx.map_arg((node.args, node.kwargs), lambda operand: [positions[operand], "node"])
        lines.append(f"{node.op} {_target(graph, node)} {operands} {getattr(node.meta.get('val'), 'dtype', None)}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _target(graph: Any, node: Any) -> object:
    if node.op == "get_attr":
        held = operator.attrgetter(node.target)(graph)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return (held.dtype, held.shape, held.tolist()) if isinstance(held, torch.Tensor) else digest(held)
    return fx.node._get_qualified_name(node.target) if node.op == "call_function" else None


@functools.cache
def _lowering_fingerprint() -> str:
    """Return a hash of the code that makes modules of a graph, which the compiler's own fingerprint leaves out."""
    folder = Path(__file__).parent
    sources = [*sorted(folder.rglob("*.py")), folder.with_name("weights.py")]
    return hashlib.sha256(b"".join([torch.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()
