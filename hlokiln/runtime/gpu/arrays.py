"""Arrays in a device's memory, and their exchange with other libraries through DLPack."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hlokiln.format.dtypes import DTYPE_NAMES, DTYPES, itemsize
from hlokiln.runtime.gpu.device import Allocation, Device

_LEGACY_STREAM = 1  # DLPack's number for CUDA's default stream, on which the loader does all its work.
_HOST_DEVICES = (1, 3)  # DLPack's device types for ordinary host memory and for pinned host memory.

# DLPack's code for each element type. Types below 8 bits are left out: DLPack packs them, and hlokiln does not.
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_CODES = {
    **{f"s{bits}": 0 for bits in (8, 16, 32, 64)},
    **{f"u{bits}": 1 for bits in (8, 16, 32, 64)},
    **{f"f{bits}": 2 for bits in (16, 32, 64)},
    "bf16": 4,
    **{f"c{bits}": 5 for bits in (64, 128)},
    "pred": 6,
    **{f"f8{name}": code for code, name in enumerate(_FLOAT8, 7)},
}
_CODES_BY_DTYPE_NAME = {DTYPE_NAMES[element]: code for element, code in _CODES.items()}
_ELEMENT_TYPES = {(code, 8 * itemsize(element), 1): element for element, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`. The memory of a capsule named "dltensor" begins with one."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @classmethod
    def inside(cls, capsule: object) -> "_Tensor":
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        return cls.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class Loan:
    """Records whether a piece of memory has been handed to another library.

    A DLPack consumer lets go of an array as soon as it has queued its last use of it. It may have done so on any
    stream, not only on the one that it named. So before such memory is written again, the whole GPU is waited for.
    """

    is_out = False

    def recall(self, device: Device) -> None:
        if self.is_out:
            device.synchronize_others()


class DeviceArray:
    """A result that was left on the GPU. Pass it to another call, to a `from_dlpack`, or to `numpy.asarray`."""

    def __init__(
        self, device: Device, memory: Allocation, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        self._device, self.memory, self.dtype, self.shape, self.strides = device, memory, dtype, shape, strides
        self.loan = Loan()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        # Copy the whole span of bytes that the array touches. With negative strides, it begins before the address.
        reaches = [stride * (size - 1) for size, stride in zip(self.shape, self.strides)]
        behind = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + self.dtype.itemsize, np.uint8)
        with self._device.current():
            self._device.copy(span.ctypes.data, self.memory.address - behind, span.size)
        return np.ndarray(self.shape, self.dtype, span, behind, self.strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device.dlpack_device

    def __dlpack__(
        self, *, stream: object = None, max_version: object = None, dl_device: object = None, copy: bool | None = None
    ) -> object:
        """Return a DLPack capsule. The call that made the array has finished, so `stream` has nothing to wait for."""
        if copy or dl_device not in (None, self._device.dlpack_device):
            raise BufferError("the array can be shared, but not copied or moved, through DLPack")
        code = _CODES_BY_DTYPE_NAME.get(self.dtype.name)
        if code is None:
            raise BufferError(f"{self.dtype} cannot be shared through DLPack, which packs several elements into a byte")
        # NumPy makes the capsule from an array that pretends to be on the host, and never reads the data. The capsule
        # keeps this array alive. Its device and its type are corrected afterwards.
        typestr = "<c16" if self.dtype.itemsize == 16 else f"<u{self.dtype.itemsize}"
        interface = {"shape": self.shape, "strides": self.strides, "typestr": typestr, "version": 3}
        holder = SimpleNamespace(__array_interface__={**interface, "data": (self.memory.address, False)}, array=self)
        capsule = np.asarray(holder).__dlpack__()
        tensor = _Tensor.inside(capsule)
        (tensor.device_type, tensor.device_id), tensor.code = self._device.dlpack_device, code
        self.loan.is_out = True
        return capsule

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)}>"


def can_cross(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Return whether an array can be shared through DLPack. An empty one is not worth it, and may have no address."""
    return dtype.name in _CODES_BY_DTYPE_NAME and 0 not in shape


def on_device(argument: Any, device: Device, number: int) -> DeviceArray | None:
    """Return `argument` as a `DeviceArray` that shares its memory, or None if that memory is the host's."""
    if isinstance(argument, np.ndarray) or not hasattr(argument, "__dlpack_device__"):
        return None
    if (where := tuple(argument.__dlpack_device__()))[0] in _HOST_DEVICES:
        return None
    if where != device.dlpack_device:
        raise ValueError(f"argument {number} is on DLPack device {where}, and the module on {device.dlpack_device}")
    if isinstance(argument, DeviceArray):
        return argument
    # The capsule is kept but never marked as consumed, so its own destructor tells the producer when we are done.
    capsule = argument.__dlpack__(stream=_LEGACY_STREAM)
    tensor = _Tensor.inside(capsule)
    element = _ELEMENT_TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if element is None:
        raise TypeError(f"argument {number} has DLPack type code {tensor.code} of {tensor.bits} bits, which HLO lacks")
    dtype, shape = DTYPES[element], tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else [math.prod(shape[n + 1 :]) for n in range(len(shape))]
    memory = Allocation(tensor.data + tensor.byte_offset, capsule)
    return DeviceArray(device, memory, dtype, shape, tuple(step * dtype.itemsize for step in steps))
