"""A loaded CPU artifact. Each call checks the arguments, finds memory for the results, and runs the code."""

import ctypes
import itertools
import weakref
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlokiln.format.abi import Frame
from hlokiln.runtime.arguments import ArrayLayout, check_count, seed_array, unshared
from hlokiln.runtime.memory import AlignedBuffer
from hlokiln.runtime.program import LoadedProgram

_Array: TypeAlias = NDArray[Any]
_MOST_BUFFERS_PER_RESULT = 3
_LOADS_BETWEEN_SWEEPS = 32
_FIRST_ARRAY = len(Frame)
# `array.ctypes.data` takes as long as a small kernel, so a call reads each address straight from the array object.
# NumPy's C ABI fixes it as the first field after the object's header.
_word_at, _DATA_FIELD = ctypes.c_size_t.from_address, object.__basicsize__


class _Workspace:
    """The frame, arena, scratch and result buffers of one call. Only calls that overlap need more than one."""

    def __init__(self, program: LoadedProgram, arrays: int, results: int) -> None:
        self._arena, self._scratch = AlignedBuffer(program.arena_bytes), AlignedBuffer(program.scratch_bytes)
        self.frame: Any = (ctypes.c_uint64 * (_FIRST_ARRAY + arrays))()
        words = {**program.frame, Frame.ARENA: self._arena.address, Frame.SCRATCH: self._scratch.address}
        for word, value in words.items():
            self.frame[word] = value
        self._buffers: list[list[AlignedBuffer]] = [[] for _ in range(results)]

    def buffer_for(self, result: int, size: int) -> AlignedBuffer:
        """Return memory for a result: that of an earlier call if the caller has dropped it, and otherwise new."""
        kept = self._buffers[result]
        for buffer in kept:
            if buffer.is_idle():
                return buffer
        kept[:] = AlignedBuffer(size), *kept[: _MOST_BUFFERS_PER_RESULT - 1]
        return kept[0]


class Executable:
    """A CPU artifact as a function from its flattened parameters to a flat tuple of arrays. Threads may share it."""

    def __init__(self, manifest: Mapping[str, Any], sections: Mapping[str, memoryview]) -> None:
        self._program = LoadedProgram(manifest, sections, bind=None)
        self._parameters = [ArrayLayout(entry) for entry in manifest["parameters"]]
        self._results = [ArrayLayout(entry) for entry in manifest["results"]]
        self._donors: dict[int, int] = {alias["result"]: alias["parameter"] for alias in manifest["aliases"]}
        """For each result that shares its memory with a parameter, the number of that parameter."""
        self._idle_workspaces: list[_Workspace] = []
        _count_load(self)

    def __call__(self, *arguments: ArrayLike, donate: bool = False, seed: int | None = None) -> tuple[_Array, ...]:
        """Run the module.

        With `donate`, the parameters that the module aliases or donates are updated in place. With `seed`, the
        module's random numbers are repeatable.
        """
        check_count(arguments, self._parameters)
        arrays = [self._argument(number, argument) for number, argument in enumerate(arguments)]
        if self._program.takes_seed:
            arrays.append(seed_array(seed))
        addresses = [_word_at(id(array) + _DATA_FIELD).value for array in arrays]
        in_place = unshared(addresses, [array.nbytes for array in arrays]) if donate and self._donors else ()

        try:
            workspace = self._idle_workspaces.pop()
        except IndexError:
            count = len(self._results)
            workspace = _Workspace(self._program, len(arrays) + count, count)
        results = []
        for number, layout in enumerate(self._results):
            # The compiled code reads an aliased parameter from its result's memory. So the result either takes over
            # the argument's memory, or starts as a copy of the argument.
            donor = self._donors.get(number)
            if donor is not None and donor in in_place and arrays[donor].flags.writeable:
                results.append(layout.over(arrays[donor], self._parameters[donor]))
                addresses.append(addresses[donor])
            else:
                buffer = workspace.buffer_for(number, layout.nbytes)
                if donor is not None:
                    self._parameters[donor].copy(arrays[donor], buffer)
                results.append(layout.view(buffer))
                addresses.append(buffer.address)
        workspace.frame[_FIRST_ARRAY:] = addresses
        self._program.run(workspace.frame)
        self._idle_workspaces.append(workspace)
        return tuple(results)

    def _argument(self, number: int, argument: ArrayLike) -> _Array:
        """Return an argument as an array that the code can read, copying it only if its layout differs."""
        layout = self._parameters[number]
        if type(argument) is not np.ndarray or argument.dtype is not layout.dtype or argument.shape != layout.shape:
            argument = layout.checked(argument, number)
        return argument if layout.holds(argument) else layout.copy(argument, AlignedBuffer(layout.nbytes))


_loaded: weakref.WeakValueDictionary[int, Executable] = weakref.WeakValueDictionary()
_load_numbers = itertools.count(1)


def _count_load(executable: Executable) -> None:
    """Record a load, and after every few loads free the idle workspaces of all executables.

    A process that keeps meeting new shapes would otherwise hold an arena and results for each shape that it caches. A
    process that has settled down loads nothing, so its calls go on reusing their memory.
    """
    number = next(_load_numbers)
    _loaded[number] = executable
    if number % _LOADS_BETWEEN_SWEEPS == 0:
        for reference in _loaded.valuerefs():  # This is a snapshot, so other threads may load meanwhile.
            if other := reference():
                other._idle_workspaces.clear()
