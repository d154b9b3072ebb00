"""One layer of an LSTM in one direction, as a loop. PyTorch unrolls its other recurrent layers while it traces.

The arrays are [time, batch, feature]. Whatever does not depend on the previous step is one product outside the loop.
"""

from collections.abc import Sequence
from typing import Any

from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, concatenate, dot, elementwise, for_loop, full
from emitters.hlo.shapes import U8


def _gates(sums: HloArray) -> list[HloArray]:
    """Return the input, forget, cell and output gates."""
    size = sums.dims[-1] // 4
    functions = ("logistic", "logistic", "tanh", "logistic")
    return [elementwise(name, sums[..., at * size : (at + 1) * size]) for at, name in enumerate(functions)]


def _input_sums(x: HloArray, weights: Sequence[HloArray], has_biases: bool) -> HloArray:
    sums = dot(x, weights[0], (2, 1))
    return sums + (weights[2] + weights[3]) if has_biases else sums


def _in_order(x: HloArray, is_reversed: bool) -> HloArray:
    return x.reverse(0) if is_reversed else x


@lowers(aten.mkldnn_rnn_layer)
def lstm(call: Call, x: HloArray, *arguments: Any) -> list[HloArray]:
    *weights, hidden, cell = (each.widen() for each in arguments[:6])
    is_reversed, has_biases = arguments[6], arguments[11]
    sums, state = _input_sums(_in_order(x.widen(), is_reversed), weights, has_biases), hidden.dims[-2:]

    def step(at: HloArray, hidden: HloArray, cell: HloArray, outputs: HloArray, *fixed: HloArray) -> list[HloArray]:
        sums, weight = fixed
        admit, forget, candidate, emit = _gates(sums.read(0, at)[0] + dot(hidden, weight, (1, 1)))
        cell = forget * cell + admit * candidate
        hidden = emit * elementwise("tanh", cell)
        return [hidden, cell, outputs.write(0, at, hidden[None])]

    start = [hidden.reshape(state), cell.reshape(state), full(sums.element, (x.dims[0], *state), 0)]
    last_hidden, last_cell, outputs = for_loop(range(x.dims[0]), step, start, [sums, weights[1]])
    # The last result is oneDNN's workspace. The gradient here recomputes what it needs instead.
    workspace = full(U8, list(map(call.evaluation.concrete, call.fake[3].shape)) if call.is_used(3) else [0], 0)
    return [_in_order(outputs, is_reversed), last_hidden.reshape(hidden.dims), last_cell.reshape(cell.dims), workspace]


@lowers(aten.mkldnn_rnn_layer_backward)
def lstm_backward(call: Call, *arguments: Any) -> list[HloArray]:
    x, *weights, hidden, cell, outputs = (each.widen() for each in arguments[:8])
    is_reversed, has_biases, steps, state = arguments[13], arguments[17], x.dims[0], hidden.dims[-2:]
    of_outputs, of_hidden, of_cell = (
        full(x.element, dims, 0) if grad is None else grad.widen().reshape(dims)
        for grad, dims in zip(arguments[10:13], (outputs.dims, state, state))
    )
    x, outputs, of_outputs = (_in_order(each, is_reversed) for each in (x, outputs, of_outputs))
    previous = concatenate([hidden.reshape((1, *state)), outputs[:-1]], 0)
    gates = _gates(_input_sums(x, weights, has_biases) + dot(previous, weights[1], (2, 1)))

    def next_cell(at: HloArray, cells: HloArray, forget: HloArray, added: HloArray) -> list[HloArray]:
        return [cells.write(0, at + 1, forget.read(0, at) * cells.read(0, at) + added.read(0, at))]

    cells = cell.reshape((1, *state)).pad_to((steps + 1, *state))
    (cells,) = for_loop(range(steps), next_cell, [cells], [gates[1], gates[0] * gates[2]])

    def step(turn: HloArray, of_hidden: HloArray, of_cell: HloArray, of_sums: HloArray, *fixed: HloArray) -> Any:
        at = steps - 1 - turn
        admit, forget, candidate, emit, old_cell, squashed, of_output = (each.read(0, at)[0] for each in fixed[1:])
        of_hidden += of_output
        of_cell += of_hidden * emit * (1 - squashed * squashed)
        of_gates = [
            of_cell * candidate * admit * (1 - admit),
            of_cell * old_cell * forget * (1 - forget),
            of_cell * admit * (1 - candidate * candidate),
            of_hidden * squashed * emit * (1 - emit),
        ]
        row = concatenate(of_gates, 1)
        return [row @ fixed[0], of_cell * forget, of_sums.write(0, at, row[None])]

    of_sums = full(x.element, (steps, state[0], 4 * state[1]), 0)
    fixed = [weights[1], *gates, cells[:-1], elementwise("tanh", cells[1:]), of_outputs]
    of_hidden, of_cell, of_sums = for_loop(range(steps), step, [of_hidden, of_cell, of_sums], fixed)
    rows = of_sums.reshape((steps * state[0], 4 * state[1]))
    of_weights = [dot(rows, each.reshape((rows.dims[0], each.dims[2])), (0, 0)) for each in (x, previous)]
    of_bias, of_x = rows.sum(0)[0], _in_order(dot(of_sums, weights[0], (2, 0)), is_reversed)
    return [of_x, *of_weights, of_bias, of_bias, of_hidden.reshape(hidden.dims), of_cell.reshape(cell.dims)]
