"""The gradient of a perceptron's backward pass with respect to its inputs.

A linearized posterior's variance depends on each layer's inputs and deltas, so its gradient with
respect to x passes through both the forward and the backward pass. Arrays are (..., rows, units).
"""

from collections.abc import Sequence

import numpy as np

from errbar.backends.numba.activations import RELU, SIN, TANH
from errbar.backends.numba.passes import DERIVATIVE, VALUE, WEIGHT_OFFSET, WIDTH, Buffers, get_units


def compute_input_gradient(
    buffers: Buffers,
    weights: np.ndarray,
    grad_outputs: np.ndarray,
    grad_inputs: Sequence[np.ndarray | None],
    deltas: Sequence[np.ndarray],
    grad_deltas: Sequence[np.ndarray | None],
) -> np.ndarray:
    """Implement `Linearization.compute_input_gradient`; `buffers` holds the forward pass."""
    row_count, last = len(grad_outputs), len(buffers.layers) - 1
    starts, widths = buffers.layers[:, WEIGHT_OFFSET], buffers.layers[:, WIDTH]
    matrices = [weights[starts[i] : starts[i + 1]].reshape(widths[i + 1], -1) for i in range(last)]
    values = [get_units(buffers, VALUE, layer, 1)[:, :row_count].T for layer in range(last)]
    derivatives = [get_units(buffers, DERIVATIVE, layer)[:, :row_count].T for layer in range(last)]

    # The adjoint of the backward pass runs from the first layer to the last. It depends on x only
    # through the activations' derivatives.
    curvature_terms: list[np.ndarray | float] = [0.0] * last
    adjoint = np.zeros_like(deltas[0][:, :, 0])
    for layer in range(1, 1 if buffers.activation == RELU else last):
        if (grad := grad_deltas[layer - 1]) is not None:
            adjoint = adjoint + grad[:, :, 0]
        matrix = matrices[layer][:, :-1]
        grad_derivative = np.sum(adjoint * (deltas[layer][:, :, 0] @ matrix), axis=0)
        z = values[layer - 1] @ matrices[layer - 1].T
        curvature_terms[layer] = grad_derivative * _compute_second_derivative(buffers.activation, z)
        adjoint = (adjoint * derivatives[layer]) @ matrix.T

    gradient = grad_outputs
    for layer in reversed(range(last)):
        gradient = gradient @ matrices[layer][:, :-1]
        if (grad := grad_inputs[layer]) is not None:
            gradient = gradient + grad[:, 0, :-1]
        if layer > 0:
            gradient = gradient * derivatives[layer] + curvature_terms[layer]

    input_count = widths[0] - len(buffers.bins)
    for index, (column, _, inverse_width) in enumerate(buffers.bins, start=input_count):
        gradient[:, int(column)] += (
            gradient[:, index] * inverse_width * (abs(values[0][:, index]) < 0.5)
        )
    return gradient[:, :input_count]


def _compute_second_derivative(activation: int, z: np.ndarray) -> np.ndarray:
    """Return the second derivative of a smooth `activation` at the pre-activations `z`."""
    if activation == SIN:
        return -np.sin(z)
    if activation == TANH:
        return -2 * np.tanh(z) * (1 - np.tanh(z) ** 2)
    centered = np.tanh(z / 2)  # 2·sigmoid(z) − 1
    return (1 - centered**2) * (2 - z * centered) / 4
