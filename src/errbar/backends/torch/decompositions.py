"""Fused attention and recurrent functions, rewritten as calls of a given linear function.

PyTorch applies their weights inside one call. Exposing each product gives those weights Kronecker
factors, like those of any other linear layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""`F.linear`, or a function that records the call."""
State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""Maps the products of the input and of the hidden state, and the old state, to the new state."""


def run_attention(linear: Linear, *args: Any, **kwargs: Any) -> Any:
    """Compute `F.multi_head_attention_forward`, which itself receives identity projections."""
    *sequences, width, head_count, weight, bias = args[:7]
    *options, output_weight, output_bias = args[7:]
    names = "q_proj_weight", "k_proj_weight", "v_proj_weight"
    if kwargs.get("use_separate_proj_weight"):
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = list(map(linear, sequences, [kwargs[name] for name in names], biases))
    else:
        distinct = {id(sequence): sequence for sequence in sequences}
        products = {
            key: linear(value, weight, bias).chunk(3, -1) for key, value in distinct.items()
        }
        projected = [products[id(sequence)][index] for index, sequence in enumerate(sequences)]
    identity = torch.eye(width, dtype=projected[0].dtype, device=projected[0].device)
    kwargs |= dict.fromkeys(names, identity) | {"use_separate_proj_weight": True}
    arguments: Any = (*projected, width, head_count, None, None, *options, identity, None)
    values, attention = F.multi_head_attention_forward(*arguments, **kwargs)
    return linear(values, output_weight, output_bias), attention


def _update_lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    memory = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory


def _update_gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    inputs, hidden = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, update = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
    candidate = (inputs[2] + reset * hidden[2]).tanh()
    return (candidate + update * (state[0] - candidate),)


def _update_tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _update_relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def run_cell(cell: Cell, linear: Linear, x: Tensor, state: Any, *weights: Any) -> Tensor | State:
    """Compute one step, with the arguments of `torch.lstm_cell` or `torch.gru_cell`."""
    state = (state,) if isinstance(state, Tensor) else tuple(state)
    input_weight, hidden_weight = weights[:2]
    input_bias, hidden_bias = (*weights[2:], None, None)[:2]
    from_hidden = linear(state[0], hidden_weight, hidden_bias)
    state = cell(linear(x, input_weight, input_bias), from_hidden, state)
    return state if len(state) > 1 else state[0]


def run_recurrent(cell: Cell, linear: Linear, *args: Any) -> State | None:
    """Compute `torch.lstm` or `torch.gru` without dropout. Return None for packed sequences."""
    x, initial, weights, has_bias, layer_count, _, _, is_bidirectional, is_batch_first = args
    if not isinstance(has_bias, bool):
        return None
    initial = (initial,) if isinstance(initial, Tensor) else initial
    direction_count, final_states = 1 + is_bidirectional, list[State]()
    size = len(weights) // (layer_count * direction_count)
    x = x.transpose(0, 1) if is_batch_first else x
    for _ in range(layer_count):
        outputs = []
        for is_reversed in (False, True)[:direction_count]:
            index = len(final_states)
            state = tuple(values[index] for values in initial)
            layer = weights[index * size : (index + 1) * size]
            sequence, state = _run_steps(
                cell, linear, x.flip(0) if is_reversed else x, state, layer
            )
            outputs.append(sequence.flip(0) if is_reversed else sequence)
            final_states.append(state)
        x = torch.cat(outputs, -1)
    stacked = map(torch.stack, zip(*final_states, strict=True))
    return x.transpose(0, 1) if is_batch_first else x, *stacked


def _run_steps(
    cell: Cell, linear: Linear, x: Tensor, state: State, weights: Sequence[Tensor]
) -> tuple[Tensor, State]:
    """Run one direction of one layer. `weights` has two matrices, any biases, any projection."""
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    outputs = []
    for from_input in linear(x, weights[0], input_bias):
        state = cell(from_input, linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:
            state = (linear(state[0], weights[-1], None), *state[1:])
        outputs.append(state[0])
    return torch.stack(outputs), state


_CELLS = {
    "lstm": _update_lstm,
    "gru": _update_gru,
    "rnn_tanh": _update_tanh,
    "rnn_relu": _update_relu,
}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: run_attention,
    **{getattr(torch, name): partial(run_recurrent, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(run_cell, cell) for name, cell in _CELLS.items()},
}
"""For each fused function, one that takes a `Linear` and then the same arguments."""
