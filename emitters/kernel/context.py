"""What a schedule is given to emit one kernel, whatever the target."""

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
    """The state of the kernel that is being emitted. Each target's subclass adds how its threads share the work."""

    builder: Builder
    kernel: Kernel
    memory: dict[Instruction, Memory]
    """Where each stored array is: the kernel's inputs and outputs, and any that the schedule keeps in scratch."""
    scratch: Scratch
    nested: NestedEmitter

    def emitter(self, lanes: Lanes | None = None) -> ElementalEmitter:
        """Return a new elemental emitter for `lanes`, or for scalar code if none are given."""
        return ElementalEmitter(lanes or Lanes(self.builder), self.memory, self.nested)


def kernel_memory(kernel: Kernel, pointers: Sequence[Value], region: Region) -> dict[Instruction, Memory]:
    """Return the memory of a kernel's inputs and outputs, given their `pointers` in that order.

    Loads from the inputs may be shared and hoisted within `region`.
    """
    return {
        value: Memory(
            pointer, value.array, value.array.size, invariant_within=region if at < len(kernel.inputs) else None
        )
        for at, (value, pointer) in enumerate(zip([*kernel.inputs, *kernel.outputs], pointers))
    }
