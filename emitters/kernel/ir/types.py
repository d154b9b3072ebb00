"""The scalar types of the kernel IR. An integer type carries its signedness, which LLVM's types do not."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False, slots=True)
class Type:
    """A scalar type. Each type is a single object, so types are compared with `is`."""

    name: str
    llvm: str
    """The type's name in LLVM text."""
    bits: int
    is_float: bool = False
    is_signed: bool = False

    @property
    def size(self) -> int:
        """The bytes that one element takes in memory."""
        return -(-self.bits // 8)

    def __repr__(self) -> str:
        return self.name


SIGNED = {bits: Type(f"i{bits}", f"i{bits}", bits, is_signed=True) for bits in (8, 16, 32, 64, 128)}
UNSIGNED = {bits: Type(f"u{bits}", f"i{bits}", bits) for bits in (8, 16, 32, 64, 128)}
I8, I16, I32, I64, I128 = SIGNED.values()
U8, U16, U32, U64, U128 = UNSIGNED.values()
BOOL = Type("bool", "i1", 1)
F16 = Type("f16", "half", 16, is_float=True)  # Used only in conversions, on machines that have them.
BF16 = Type("bf16", "bfloat", 16, is_float=True)  # Used only for the operands of a dot-product instruction.
F32 = Type("f32", "float", 32, is_float=True)
F64 = Type("f64", "double", 64, is_float=True)
POINTER = Type("pointer", "ptr", 64)
VOID = Type("void", "void", 0)
