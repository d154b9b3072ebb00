"""What a schedule of any target is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from emitters.hlo.module import Instruction
from emitters.kernel.elemental import ElementalEmitter
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.operations import Region
from emitters.kernel.lanes import Lanes
from emitters.kernel.memory import Memory, Scratch
from emitters.kernel.nested import NestedEmitter
from emitters.planning.kernels import Kernel


@dataclass(frozen=True)
class KernelContext:
    builder: Builder
    kernel: Kernel
    memory: dict[Instruction, Memory]
    scratch: Scratch
    nested: NestedEmitter

    def emitter(self, lanes: Lanes | None = None) -> ElementalEmitter:
        return ElementalEmitter(lanes or Lanes(self.builder), self.memory, self.nested)


def kernel_memory(kernel: Kernel, pointers: Sequence[Value], region: Region) -> dict[Instruction, Memory]:
    """A kernel's inputs, which do not change within `region`, and its outputs."""
    return {
        value: Memory(
            pointer, value.array, value.array.size, invariant_within=region if at < len(kernel.inputs) else None
        )
        for at, (value, pointer) in enumerate(zip([*kernel.inputs, *kernel.outputs], pointers))
    }
