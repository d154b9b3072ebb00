"""Turns an instruction's operands into functions that read and write registers.

A register holds an array with an element for each running thread, or with a single element if they all agree. Arrays
are never changed in place, so registers may share one.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from emitters.simulator.instructions.table import DTYPES
from emitters.simulator.syntax import Address, Operand, Register
from emitters.simulator.threads import SPECIAL_REGISTERS, Array

Registers: TypeAlias = dict[Register, Array]
Reader: TypeAlias = Callable[[Registers], Array]
Writer: TypeAlias = Callable[[Registers, Array], None]


def unsigned(register: Register) -> np.dtype[np.generic]:
    return DTYPES["pred" if register.bits == 1 else f"b{register.bits}"]


def register_of(operand: Operand) -> Register | None:
    """Return the register that an operand names, if it names one."""
    name = operand.base if isinstance(operand, Address) else operand
    if isinstance(name, Register):
        return name
    return Register(name, 32) if name in SPECIAL_REGISTERS else None


def reader(operand: Operand, type: str, symbols: Mapping[str, int]) -> Reader:
    """Return the function that reads `operand` as a `type`. An operand that cannot be one raises `ValueError`."""
    dtype, register = DTYPES[type], register_of(operand)
    if isinstance(operand, Address):
        return _address_reader(operand, symbols)
    if register is None:
        constant = _constant(str(operand), type, symbols)
        return lambda registers: constant
    held = unsigned(register)
    if held.itemsize < dtype.itemsize or (register.bits == 1) != (type == "pred"):
        raise ValueError(f"{register.name} cannot hold a {type}")
    if held.itemsize > dtype.itemsize:  # A load, a store or a conversion may use a register that is too wide.
        narrow = f"u{dtype.itemsize}"
        return lambda registers: registers[register].view(held).astype(narrow).view(dtype)
    return lambda registers: value if (value := registers[register]).dtype is dtype else value.view(dtype)


def parameter_reader(operand: Operand, type: str) -> Reader:
    """Return the function that reads a `type` from somewhere within a parameter."""
    if not isinstance(operand, Address) or not isinstance(register := operand.base, Register):
        raise ValueError("the operand is not a parameter")
    dtype = DTYPES[type]
    parts, part = register.bits // 8 // dtype.itemsize, operand.offset // dtype.itemsize
    if operand.offset % dtype.itemsize or not 0 <= part < parts:
        raise ValueError("the operand lies outside its parameter")
    return lambda registers: np.ascontiguousarray(registers[register]).view(dtype)[part::parts]


def writer(operand: Operand, type: str) -> Writer:
    """Return the function that writes a `type` to `operand`. A signed type is extended into a wider register."""
    if operand == "_":
        return lambda registers, value: None
    dtype, register = DTYPES[type], register_of(operand)
    if register is None or (isinstance(operand, Address) and operand.offset) or register.bits < dtype.itemsize * 8 - 7:
        raise ValueError(f"{operand} cannot take a {type}")
    if (held := unsigned(register)).itemsize > dtype.itemsize:
        narrow = dtype if dtype.kind == "i" else np.dtype(f"u{dtype.itemsize}")
        return lambda registers, value: registers.__setitem__(register, value.view(narrow).astype(held))
    return lambda registers, value: registers.__setitem__(register, value)


def _address_reader(address: Address, symbols: Mapping[str, int]) -> Reader:
    bits = address.base.bits if isinstance(address.base, Register) else 64
    base, offset = reader(address.base, f"u{bits}", symbols), _constant(str(address.offset), f"u{bits}", symbols)
    if bits == 64:
        return (lambda registers: base(registers) + offset) if address.offset else base
    return lambda registers: (base(registers) + offset).astype(np.uint64, copy=False)


def _constant(text: str, type: str, symbols: Mapping[str, int]) -> Array:
    dtype = DTYPES[type]
    if text in symbols:
        bits = symbols[text]
    elif text[:2] in ("0f", "0d"):  # These give a float's bits in hexadecimal.
        if len(text) - 2 != 2 * dtype.itemsize:
            raise ValueError(f"{text} is not a {type}")
        bits = int(text[2:], 16)
    elif dtype.kind == "f" and not text.startswith("0x"):
        return np.array([float(text)], dtype)
    else:
        bits = int(text.removesuffix("U"), 0)
    if type == "pred":
        return np.array([bits != 0])
    return np.array([bits % (1 << 8 * dtype.itemsize)], f"u{dtype.itemsize}").view(dtype)
