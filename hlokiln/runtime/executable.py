"""A loaded artifact: checks the arguments, finds memory for the results, and calls the code."""

import ctypes
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlokiln.errors import ArtifactError
from hlokiln.format import abi, targets
from hlokiln.format.abi import Frame
from hlokiln.runtime.arguments import ArrayLayout, check_count, seed_array, unshared
from hlokiln.runtime.linker import Library
from hlokiln.runtime.memory import AlignedBuffer
from hlokiln.runtime.threads import runtime_for

_Array: TypeAlias = NDArray[Any]
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes releases the GIL for the call.
_MOST_KEPT_BLOCKS = 3
_FIRST_ARRAY = len(Frame)
# `array.ctypes.data` costs as much as a small kernel. NumPy's C ABI fixes the address as an array's first field.
_word_at, _DATA_FIELD = ctypes.c_size_t.from_address, object.__basicsize__


class _Workspace:
    """The memory of one call in flight. Calls that follow each other share one."""

    def __init__(
        self, fixed: Mapping[Frame, int], arena_size: int, scratch_size: int, arrays: int, results: int
    ) -> None:
        self._arena, self._scratch = AlignedBuffer(arena_size), AlignedBuffer(scratch_size)
        self.frame: Any = (ctypes.c_uint64 * (_FIRST_ARRAY + arrays))()
        for word, value in {**fixed, Frame.ARENA: self._arena.address, Frame.SCRATCH: self._scratch.address}.items():
            self.frame[word] = value
        self._blocks: list[list[AlignedBuffer]] = [[] for _ in range(results)]

    def block_for(self, result: int, size: int) -> AlignedBuffer:
        """The memory of an earlier call's result, if the caller has let go of it."""
        kept = self._blocks[result]
        for block in kept:
            if block.is_idle():
                return block
        kept[:] = AlignedBuffer(size), *kept[: _MOST_KEPT_BLOCKS - 1]
        return kept[0]


class Executable:
    """Call it with the flattened parameters, from any number of threads. It returns a flat tuple of arrays."""

    def __init__(self, manifest: Mapping[str, Any], sections: Mapping[str, memoryview]) -> None:
        if reason := targets.why_not_runnable(manifest["target"]):
            raise ArtifactError(f"the artifact is for {manifest['target']}, and {reason}")
        routines = [bytes(data) for name, data in sections.items() if name.startswith("program/")]
        self._library = Library(bytes(sections["program"]), abi.ENTRY, routines)
        self._entry = _Entry(self._library.address(abi.ENTRY))
        self._constants = AlignedBuffer(len(sections["constants"]))
        self._constants.bytes.data[:] = sections["constants"]
        self._parameters = [ArrayLayout(entry) for entry in manifest["parameters"]]
        self._results = [ArrayLayout(entry) for entry in manifest["results"]]
        self._donors: dict[int, int] = {alias["result"]: alias["parameter"] for alias in manifest["aliases"]}
        self._takes_seed: bool = manifest["takes_seed"]

        runtime, scratch = runtime_for(bytes(sections["runtime"])), manifest["scratch_bytes_per_thread"]
        self._fixed = {
            Frame.LAUNCH: runtime.launch,
            Frame.POOL: runtime.pool.address,
            Frame.SCRATCH_STRIDE: scratch,
            Frame.CONSTANTS: self._constants.address,
        }
        self._sizes = manifest["arena_bytes"], scratch * runtime.threads
        self._idle: list[_Workspace] = []

    def __call__(self, *arguments: ArrayLike, donate: bool = False, seed: int | None = None) -> tuple[_Array, ...]:
        """With `donate`, the parameters that the module aliases or donates are updated in place. With `seed`, the
        module's random numbers repeat."""
        check_count(arguments, self._parameters)
        arrays = [self._argument(number, argument) for number, argument in enumerate(arguments)]
        if self._takes_seed:
            arrays.append(seed_array(seed))
        addresses = [_word_at(id(array) + _DATA_FIELD).value for array in arrays]
        in_place = unshared(addresses, [array.nbytes for array in arrays]) if donate and self._donors else ()

        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._fixed, *self._sizes, len(arrays) + len(self._results), len(self._results))
        results = []
        for number, layout in enumerate(self._results):
            # The code finds an aliased parameter in its result's memory.
            donor = self._donors.get(number)
            if donor is not None and donor in in_place and arrays[donor].flags.writeable:
                results.append(layout.over(arrays[donor], self._parameters[donor]))
                addresses.append(addresses[donor])
            else:
                block = workspace.block_for(number, layout.nbytes)
                if donor is not None:
                    self._parameters[donor].copy(arrays[donor], block)
                results.append(layout.view(block))
                addresses.append(block.address)
        workspace.frame[_FIRST_ARRAY:] = addresses
        self._entry(workspace.frame)
        self._idle.append(workspace)
        return tuple(results)

    def _argument(self, number: int, argument: ArrayLike) -> _Array:
        layout = self._parameters[number]
        if type(argument) is not np.ndarray or argument.dtype is not layout.dtype or argument.shape != layout.shape:
            argument = layout.checked(argument, number)
        return argument if layout.holds(argument) else layout.copy(argument, AlignedBuffer(layout.nbytes))
