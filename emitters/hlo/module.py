"""Instructions, computations and modules: the graph that the readers build and the passes rewrite.

An instruction points at its operands and does not know its users. A computation is only its parameters and its root, so
it has no list of instructions to keep up to date, and an instruction that loses its last user is simply gone.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from emitters.hlo.shapes import ArrayShape, Shape

Node = TypeVar("Node")
NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})


class WindowDimension(NamedTuple):
    """How the window of a convolution, `reduce-window` or `select-and-scatter` moves along one dimension.

    `low` and `high` pad the operand. `window_dilation` spaces out the window's elements and `base_dilation` the
    operand's; HLO text calls them `rhs_dilate` and `lhs_dilate`.
    """

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    window_dilation: int = 1
    base_dilation: int = 1
    reversed: bool = False


class ConvolutionDimensions(NamedTuple):
    """Which dimension of a convolution's input, kernel and output plays each role: `dim_labels` in HLO text."""

    input_batch: int
    input_feature: int
    input_spatial: tuple[int, ...]
    kernel_input: int
    kernel_output: int
    kernel_spatial: tuple[int, ...]
    output_batch: int
    output_feature: int
    output_spatial: tuple[int, ...]


class Instruction:
    """One operation. Passes never change an instruction; they build new ones. Instructions compare by identity.

    `attributes` has every attribute that the opcode table lists for the opcode, under its name in HLO text, with
    defaults filled in. `calls` are the called computations: (condition, body) for `while`, (true, false) or the
    branches for `conditional`, and (select, scatter) for `select-and-scatter`.
    """

    __slots__ = ("attributes", "calls", "name", "opcode", "operands", "shape")

    def __init__(
        self,
        opcode: str,
        shape: Shape,
        operands: tuple["Instruction", ...] = (),
        attributes: Mapping[str, Any] = NO_ATTRIBUTES,
        calls: tuple["Computation", ...] = (),
        name: str = "",
    ) -> None:
        self.opcode = opcode
        self.shape = shape
        self.operands = operands
        self.attributes = attributes
        self.calls = calls
        self.name = name

    @property
    def array(self) -> ArrayShape:
        """The shape of an instruction that is known not to be a tuple."""
        assert isinstance(self.shape, ArrayShape), self
        return self.shape

    def __repr__(self) -> str:
        return f"<{self.name} = {self.shape} {self.opcode}>"


@dataclass(eq=False, frozen=True, slots=True)
class Computation:
    """A function from its parameters to its root. An instruction that the root does not depend on is not part of it."""

    parameters: tuple[Instruction, ...]
    root: Instruction
    name: str = ""
    _order: list[Instruction] = field(default_factory=list, init=False, repr=False)
    """The result of `instructions`, which every pass asks for several times. The graph never changes."""

    def instructions(self) -> list[Instruction]:
        """Return the parameters, then the rest with operands before their users. Only the graph decides the order."""
        if not self._order:
            self._order[:] = post_order([*self.parameters, self.root], attrgetter("operands"))
        return self._order.copy()


class Alias(NamedTuple):
    """A result that may take a parameter's memory. The paths index into nested tuples."""

    result_path: tuple[int, ...]
    parameter: int
    parameter_path: tuple[int, ...]


class Donor(NamedTuple):
    """A parameter whose memory any result may take."""

    parameter: int
    parameter_path: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Module:
    """A whole program. `parameter_shapes` and `result_shape` carry the layouts of the calling convention.

    A reader also fills in `listing`, so that the verifier can check dead code too. It has every computation and
    instruction of the source, with callees before their callers and operands before their users.
    """

    entry: Computation
    parameter_shapes: tuple[Shape, ...]
    result_shape: Shape
    aliases: tuple[Alias, ...] = ()
    donors: tuple[Donor, ...] = ()
    name: str = ""
    listing: Mapping[Computation, Sequence[Instruction]] | None = None

    def computations(self) -> list[Computation]:
        """Return every computation that the entry reaches, with callees before their callers."""
        return post_order([self.entry], callees)


def callees(computation: Computation) -> list[Computation]:
    """Return the computations that `computation` calls directly, once for each call."""
    return [callee for instruction in computation.instructions() for callee in instruction.calls]


def post_order(roots: Iterable[Node], successors: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Return the nodes of an acyclic graph in depth-first post-order.

    The walk keeps its own stack, because the chains of instructions in real models are too long for Python's.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(successors(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
