"""A module's calling convention: its parameters and results as flat lists of arrays, and which of them share memory.

Nested tuples are flattened depth first, and tokens are left out because they hold no data.
"""

from collections.abc import Iterator
from typing import Any

from emitters.hlo.module import Module
from emitters.hlo.shapes import TOKEN, ArrayShape, Shape, TupleShape

_Path = tuple[int, ...]
"""The indices that lead to an array through nested tuples. A parameter's path starts with its number."""


def parameters(module: Module) -> dict[_Path, ArrayShape]:
    """Return the arrays that a caller passes, in order, by their paths."""
    return dict(_arrays(TupleShape(module.parameter_shapes)))


def results(module: Module) -> dict[_Path, ArrayShape]:
    """Return the arrays that a caller gets back, in order, by their paths."""
    return dict(_arrays(module.result_shape))


def aliases(module: Module) -> dict[int, int]:
    """Map each parameter that may be updated in place to the result that takes its memory, by flat position.

    The module's explicit aliases come first. Each donor then gets the first result of its shape that is still free.
    """
    inputs, outputs = parameters(module), results(module)
    pairs = {(alias.parameter, *alias.parameter_path): alias.result_path for alias in module.aliases}
    taken = set(pairs.values())
    free: dict[ArrayShape, list[_Path]] = {}
    for path in reversed(outputs):
        if path not in taken:
            free.setdefault(outputs[path], []).append(path)
    for donor in module.donors:
        path = (donor.parameter, *donor.parameter_path)
        if path in inputs and path not in pairs and free.get(inputs[path]):
            pairs[path] = free[inputs[path]].pop()
    numbers = {path: number for number, path in enumerate(outputs)}
    return {
        number: numbers[pairs[path]]
        for number, (path, shape) in enumerate(inputs.items())
        if pairs.get(path) in outputs and outputs[pairs[path]].nbytes == shape.nbytes
    }


def describe(module: Module, shared: dict[int, int]) -> dict[str, Any]:
    """Return the manifest's entries for the calling convention. `shared` is the mapping that `aliases` gave."""

    def entries(arrays: dict[_Path, ArrayShape]) -> list[dict[str, Any]]:
        return [
            {"dtype": array.element.name, "shape": array.dims, "major_to_minor": array.major_to_minor}
            for array in arrays.values()
        ]

    return {
        "parameters": entries(parameters(module)),
        "results": entries(results(module)),
        "aliases": [{"parameter": parameter, "result": result} for parameter, result in shared.items()],
    }


def _arrays(shape: Shape, path: _Path = ()) -> Iterator[tuple[_Path, ArrayShape]]:
    if isinstance(shape, TupleShape):
        for number, element in enumerate(shape.elements):
            yield from _arrays(element, (*path, number))
    elif shape.element is not TOKEN:
        yield path, shape
