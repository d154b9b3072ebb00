"""Runs a region's compiled program on PyTorch's own tensors. Nothing is copied on the way in or out."""

import builtins
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from hlokiln.adapters.torch import tensors
from hlokiln.adapters.torch.loader import Program
from hlokiln.adapters.torch.weights import PreparedWeights


class Specialization:
    """A region for one signature. `emitters/aten/modules.py` describes the calling convention."""

    def __init__(self, program: Program, arguments: Sequence[Any], written: Sequence[int]) -> None:
        manifest = program.main.manifest
        self._program = program
        self._tensors = [position for position, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        self.weights = PreparedWeights(program.preparations) if program.preparations else None
        self._takes_seed = len(manifest["parameters"]) > len(self._tensors) + len(program.preparations)
        self.has_effects = bool(written) or self._takes_seed
        results = manifest["results"][: len(manifest["results"]) - bool(program.checks)]
        self._returned = len(results) - len(written)
        in_place = {alias["result"]: alias["parameter"] for alias in manifest["aliases"]}
        self._in_place = list(in_place.values())
        self._results = [
            in_place[number] if number in in_place else tensors.allocator_for(entry)
            for number, entry in enumerate(results)
        ]
        """For each result, the tensor argument that it overwrites, or else a function that allocates it."""
        self._copied_back = [
            (number, position) for number, position in enumerate(written, self._returned) if number not in in_place
        ]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        program, given = self._program, [arguments[position] for position in self._tensors]
        for number in self._in_place:
            given[number].data_ptr()  # This tells PyTorch that the tensor will be written.
        addresses = [tensor.const_data_ptr() for tensor in given]
        binding = self.weights and self.weights.current(given, addresses)
        if self._takes_seed:
            seed = tensors.new_seed()
            addresses.append(seed.data_ptr())
        if binding:
            addresses += binding.addresses
        results = [given[each] if isinstance(each, int) else each() for each in self._results]
        addresses += [result.data_ptr() for result in results]
        if program.checks:
            flags = array("B", bytes(len(program.checks)))
            addresses.append(flags.buffer_info()[0])

        program.main(addresses, tensors.threads())

        if program.checks and any(flags):
            error, message = program.checks[flags.index(1)]
            raise getattr(builtins, error)(message)
        for number, position in self._copied_back:
            arguments[position].detach().copy_(results[number])
        del results[self._returned :]
        for position, number in program.numbers.items():
            results.insert(position, number)
        return results
