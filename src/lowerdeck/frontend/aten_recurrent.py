"""Importers of LSTM, GRU and RNN layers, unrolled. Inputs are projected once for the whole sequence."""

from lowerdeck import ops
from lowerdeck.frontend.registry import Call, importer, require_eval_mode
from lowerdeck.ir.node import Node
from lowerdeck.ir.size import static
from lowerdeck.ops import Linear, Slice, Unary


def _gates(x: Node, count: int) -> list[Node]:
    width = x.shape[-1] // count
    return [Slice(x, x.rank - 1, index * width, width) for index in range(count)]


def _step(kind: str, from_input: Node, from_hidden: Node, state: list[Node]) -> list[Node]:
    if kind == "gru":
        (reset, update, new), (h_reset, h_update, h_new) = _gates(from_input, 3), _gates(from_hidden, 3)
        candidate = Unary("tanh", new + Unary("sigmoid", reset + h_reset) * h_new)
        return [candidate + Unary("sigmoid", update + h_update) * (state[0] - candidate)]
    total = from_input + from_hidden
    if kind == "lstm":
        admit, forget, proposal, emit = _gates(total, 4)
        cell = Unary("sigmoid", forget) * state[1] + Unary("sigmoid", admit) * Unary("tanh", proposal)
        return [Unary("sigmoid", emit) * Unary("tanh", cell), cell]
    return [Unary("tanh", total) if kind == "rnn_tanh" else ops.relu(total)]


@importer("lstm gru rnn_tanh rnn_relu")
def recurrent(
    x: Node,
    hx: Node | list[Node],
    params: list[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    call: Call,
) -> list[Node]:
    require_eval_mode(not train or dropout == 0)
    x = ops.transpose(x, 1, 0, 2) if batch_first else x
    (length,), directions = static(x.shape[:1]), 1 + bidirectional
    per_cell = len(params) // (num_layers * directions)
    final_states = []
    for layer in range(num_layers):
        sequences = []
        for direction in range(directions):
            cell = layer * directions + direction
            input_weight, hidden_weight, *rest = params[cell * per_cell : (cell + 1) * per_cell]
            input_bias, hidden_bias = rest[:2] if has_biases else (None, None)
            projected = Linear(x, input_weight, input_bias)
            state: list[Node] = [Slice(initial, 0, cell, 1) for initial in (hx if isinstance(hx, list) else [hx])]
            outputs = {}
            for time in reversed(range(length)) if direction else range(length):
                state = _step(
                    call.name, Slice(projected, 0, time, 1), Linear(state[0], hidden_weight, hidden_bias), state
                )
                if len(rest) % 2:
                    state[0] = Linear(state[0], rest[-1])
                outputs[time] = state[0]
            sequences.append(ops.Concat(tuple(outputs[time] for time in range(length)), 0))
            final_states.append(state)
        x = ops.Concat(tuple(sequences), 2)
    return [ops.transpose(x, 1, 0, 2) if batch_first else x, *(ops.Concat(parts, 0) for parts in zip(*final_states))]
