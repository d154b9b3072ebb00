"""A module's calling convention: its flattened parameters and results, and which of them share memory."""

from collections.abc import Iterator
from typing import Any

from emitters.hlo.module import Module
from emitters.hlo.shapes import TOKEN, ArrayShape, Shape, TupleShape

_Path = tuple[int, ...]


def parameters(module: Module) -> dict[_Path, ArrayShape]:
    return dict(_arrays(TupleShape(module.parameter_shapes)))


def results(module: Module) -> dict[_Path, ArrayShape]:
    return dict(_arrays(module.result_shape))


def aliases(module: Module) -> dict[int, int]:
    """For each parameter that may be updated in place, the result that takes its memory."""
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
    """The manifest's entries for the calling convention."""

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
