"""Chooses one layout for a whole convolutional network: channels last, whatever layout the module was written in.

A convolution with many features is fastest with its lanes along them. In a channels-first network, that would cost a
transpose on both sides of every layer, and the transpose after it would keep the bias, the residual and the activation
out of its epilogue. So each such convolution asks for its arrays channels last, and the request spreads to their
operands and users for as long as those work in any order. Transposes remain only where it stops.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from emitters.cpu.matmul.packed_filters import is_packed
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import TupleShape
from emitters.machine import Machine
from emitters.passes.axis_orders import Order, Reordering, operand_order, result_order
from emitters.passes.convolutions import Convolution
from emitters.passes.substitution import with_operands

_Requests = Sequence[tuple[Instruction, Order]]


def channels_last(computation: Computation, machine: Machine) -> Computation:
    """Return `computation` with its convolutional networks, also those in its loops and branches, channels last."""
    body = computation.instructions()
    if not any(instruction.opcode in ("convolution", "while", "conditional") for instruction in body):
        return computation
    orders = _choose_orders(body, machine)
    reordering = Reordering(orders)
    for instruction in body:
        if not (orders and reordering.add(instruction)):
            has_steps = instruction.opcode in ("while", "conditional")
            calls = tuple(channels_last(callee, machine) for callee in instruction.calls) if has_steps else None
            reordering.logical[instruction] = with_operands(instruction, reordering.logical, calls)
    root = reordering.logical[computation.root]
    return computation if root is computation.root else Computation(computation.parameters, root)


def _choose_orders(body: Sequence[Instruction], machine: Machine) -> dict[Instruction, Order]:
    """Return the order of each instruction that is to be rebuilt."""
    convolutions = (each for each in body if each.opcode == "convolution")
    requests = {each: wanted for each in convolutions if (wanted := _requests(each, machine))}
    if all(_is_plain(order) for wanted in requests.values() for _, order in wanted):
        return {}
    spread = _Spread(body, requests)
    networks = [spread.start_at(convolution) for convolution in requests]
    return {value: order for network in networks if network.gains(machine) for value, order in network.orders.items()}


def _requests(instruction: Instruction, machine: Machine) -> _Requests:
    """Return the arrays that a convolution wants channels last, each with the order that makes it so."""
    if not all(value.array.size for value in (instruction, *instruction.operands)):
        return []
    conv, (image, kernel) = Convolution(instruction), instruction.operands
    labels, fewest = conv.labels, conv.lanes(machine)
    if (conv.groups * conv.outputs if conv.has_narrow_groups(machine) else conv.outputs) < fewest or not conv.window:
        return []
    if conv.is_filter_gradient:
        wanted = [
            (image, (labels.input_feature, *labels.input_spatial, labels.input_batch)),
            (kernel, (labels.kernel_input, *labels.kernel_spatial, labels.kernel_output)),
        ]
    else:
        wanted = [
            (image, (labels.input_batch, *labels.input_spatial, labels.input_feature)),
            (instruction, (labels.output_batch, *labels.output_spatial, labels.output_feature)),
        ]
    return [(value, order) for value, order in wanted if value.array.dims[order[-1]] >= fewest]


@dataclass
class _Network:
    """Some convolutions, and the instructions that their requests have reached."""

    layers: list[Convolution] = field(default_factory=list)
    orders: dict[Instruction, Order] = field(default_factory=dict)
    has_neighbours: bool = False
    """Whether it touches another network. A request crosses a `broadcast` only from its result to its operand."""

    def gains(self, machine: Machine) -> bool:
        """Return whether the network is faster channels last, transposes at its ends included.

        A lone layer may have a form that needs no transposes, and so have layers of one tap, which are plain products.
        """
        is_deep = len(self.layers) > 1 and any(_taps(layer) > 1 for layer in self.layers)
        if is_deep or self.has_neighbours or any(is_packed(layer, machine) for layer in self.layers):
            return True
        transposes = ((value, order) for value, order in self.orders.items() if value.opcode == "transpose")
        return any(_is_plain(order) or _is_plain(operand_order(value, order)) for value, order in transposes)


class _Spread:
    """Spreads the convolutions' requests through a computation. An instruction keeps the first order to reach it."""

    def __init__(self, body: Sequence[Instruction], requests: Mapping[Instruction, _Requests]) -> None:
        self._unmet = dict(requests)
        self._networks: dict[Instruction, _Network] = {}
        self._users: defaultdict[Instruction, list[Instruction]] = defaultdict(list)
        for user in body:
            for operand in user.operands:
                self._users[operand].append(user)

    def start_at(self, convolution: Instruction) -> _Network:
        """Return the network of `convolution`, or an empty one if that has been returned before."""
        network, pending = _Network(), deque[tuple[Instruction, Order]]()

        def meet(instruction: Instruction) -> None:
            if instruction in self._unmet:
                network.layers.append(Convolution(instruction))
                pending.extend(self._unmet.pop(instruction))

        meet(convolution)
        while pending:
            value, order = pending.popleft()
            if other := self._networks.get(value):
                if other is not network:
                    other.has_neighbours = network.has_neighbours = True
                continue
            if (inner := operand_order(value, order)) is not None:
                pending += [(operand, inner) for operand in value.operands if _has_axes(operand)]
            elif value.opcode != "convolution":
                continue
            self._networks[value], network.orders[value] = network, order
            meet(value)
            for user in self._users[value]:
                meet(user)
                if (outer := result_order(user, order)) is not None:
                    pending.append((user, outer))
        return network


def _taps(conv: Convolution) -> int:
    """Return the taps of the filter that a convolution applies, or of which it is the gradient."""
    return math.prod(conv.positions if conv.is_filter_gradient else [w.size for w in conv.window])


def _is_plain(order: Order | None) -> bool:
    return order is not None and list(order) == sorted(order)


def _has_axes(value: Instruction) -> bool:
    return isinstance(value.shape, TupleShape) or value.array.rank > 0
