"""A loaded GPU artifact. Each call copies the arguments to the device, runs the plan, and returns the results."""

import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlokiln.forks import PerProcess
from hlokiln.format import launch_plan
from hlokiln.runtime.arguments import ArrayLayout, check_count, seed_array, unshared
from hlokiln.runtime.gpu.arrays import DeviceArray, Loan, on_device
from hlokiln.runtime.gpu.device import Allocation, Device
from hlokiln.runtime.gpu.walk import Walker
from hlokiln.runtime.memory import AlignedBuffer

_Array: TypeAlias = NDArray[Any] | DeviceArray

_ALIGNMENT = 16  # The kernels assume that every buffer is aligned to this many bytes.
_MOST_KEPT_ALLOCATIONS = 3


class _Slot:
    """The device memory for one parameter or result.

    Memory that the caller has dropped is reused, so that addresses repeat and recorded launches can be replayed.
    """

    def __init__(self, layout: ArrayLayout, device: Device) -> None:
        self.layout, self._device = layout, device
        self._idle: deque[tuple[Allocation, Loan]] = deque(maxlen=_MOST_KEPT_ALLOCATIONS)

    def fresh(self) -> DeviceArray:
        """Return an uninitialised array, whose memory comes back to this slot when the array is dropped."""
        memory, loan = self._idle.pop() if self._idle else (self._device.allocate(self.layout.nbytes), Loan())
        loan.recall(self._device)
        array = self.over(memory)
        weakref.finalize(array, self._idle.append, (memory, array.loan))
        return array

    def over(self, memory: Allocation) -> DeviceArray:
        return DeviceArray(self._device, memory, self.layout.dtype, self.layout.shape, self.layout.strides)

    def copy_of(self, source: _Array) -> DeviceArray:
        array = self.fresh()
        self._device.copy(array.memory.address, _address(source), self.layout.nbytes)
        return array

    def checked(self, argument: object, number: int) -> _Array:
        """Return the argument in this slot's layout. A device array of another layout is rearranged on the host."""
        layout, array = self.layout, on_device(argument, self._device, number)
        if array is not None:
            layout.check(array.dtype, array.shape, number)
            if all(size == 1 or a == b for size, a, b in zip(array.shape, array.strides, layout.strides)):
                return array
        host = layout.checked(argument if array is None else array, number)  # type: ignore[arg-type]
        return host if layout.holds(host) else layout.copy(host, AlignedBuffer(layout.nbytes))


class GpuExecutable:
    """A GPU artifact as a function from its flattened parameters to a flat tuple of arrays.

    Threads may share it. Their calls take turns, because there is one arena.
    """

    def __init__(self, manifest: Mapping[str, Any], sections: Mapping[str, memoryview], device: Device) -> None:
        self._device, self._lock = device, PerProcess(threading.Lock)
        self._walker = Walker(launch_plan.decode(sections["plan"], manifest.get("trip_counts", ())), device)
        self._parameters = [_Slot(ArrayLayout(entry), device) for entry in manifest["parameters"]]
        self._results = [_Slot(ArrayLayout(entry), device) for entry in manifest["results"]]
        self._donors: dict[int, int] = {alias["result"]: alias["parameter"] for alias in manifest["aliases"]}
        """For each result that shares its memory with a parameter, the number of that parameter."""
        seed = ArrayLayout({"dtype": "u64", "shape": [], "major_to_minor": []})
        self._seed = _Slot(seed, device) if manifest["takes_seed"] else None
        constants = np.frombuffer(sections["constants"], np.uint8)
        with device.current():
            self._arena, self._constants = device.allocate(manifest["arena_bytes"]), device.allocate(constants.size)
            device.copy(self._constants.address, constants.ctypes.data, constants.size)

    @property
    def dlpack_device(self) -> tuple[int, int]:
        """The type and the number by which DLPack knows the GPU that the module is loaded on."""
        return self._device.dlpack_device

    def __call__(
        self, *arguments: object, donate: bool = False, seed: int | None = None, on_device: bool = False
    ) -> tuple[Any, ...]:
        """Run the module.

        With `donate`, the parameters that the module aliases or donates are updated in place. With `seed`, the
        module's random numbers are repeatable. With `on_device`, the results stay on the GPU as `DeviceArray`s.
        """
        check_count(arguments, self._parameters)
        with self._lock.get(), self._device.current():
            given = [slot.checked(argument, n) for n, (slot, argument) in enumerate(zip(self._parameters, arguments))]
            sizes = [slot.layout.nbytes for slot in self._parameters]
            donated = unshared([_address(array) for array in given], sizes) if donate and self._donors else set()
            results = [self._result(number, given, donated) for number in range(len(self._results))]
            # The compiled code reads an aliased parameter from its result's memory.
            aliased = {donor: results[number] for number, donor in self._donors.items()}
            inputs = [aliased.get(number) or self._input(number, array) for number, array in enumerate(given)]
            inputs += [self._seed.copy_of(seed_array(seed))] if self._seed else []
            self._walker.run([self._arena.address, self._constants.address, *map(_address, inputs + results)])
            self._device.synchronize()
            if on_device:
                return tuple(results)
            return tuple(self._download(number, array, given, donated) for number, array in enumerate(results))

    def _input(self, number: int, array: _Array) -> DeviceArray:
        if isinstance(array, DeviceArray) and _is_aligned(array):
            return array
        return self._parameters[number].copy_of(array)

    def _result(self, number: int, given: Sequence[_Array], donated: set[int]) -> DeviceArray:
        """Return the array that a result is written to. If it aliases a parameter, it starts with that one's value."""
        slot = self._results[number]
        if number not in self._donors:
            return slot.fresh()
        donor = given[self._donors[number]]
        if self._donors[number] in donated and isinstance(donor, DeviceArray) and _is_aligned(donor):
            layout = slot.layout
            donor.loan.recall(self._device)
            if (donor.dtype, donor.shape, donor.strides) == (layout.dtype, layout.shape, layout.strides):
                # A new array would own the donor, so a loop of donations would build a chain that is never freed.
                return donor
            result = slot.over(Allocation(donor.memory.address, donor))
            result.loan = donor.loan
            return result
        return slot.copy_of(donor)

    def _download(self, number: int, result: DeviceArray, given: Sequence[_Array], donated: set[int]) -> NDArray[Any]:
        """Copy a result to the host: into the donated NumPy array that it aliases, or else into new memory."""
        layout, donor = self._results[number].layout, self._donors.get(number, -1)
        array = given[donor] if donor in donated else None
        if isinstance(array, np.ndarray) and array.flags.writeable:
            host = layout.over(array, self._parameters[donor].layout)
        else:
            host = layout.view(AlignedBuffer(layout.nbytes))
        self._device.copy(host.ctypes.data, result.memory.address, layout.nbytes)
        return host


def _address(array: _Array) -> int:
    return array.memory.address if isinstance(array, DeviceArray) else array.ctypes.data


def _is_aligned(array: DeviceArray) -> bool:
    return array.memory.address % _ALIGNMENT == 0
