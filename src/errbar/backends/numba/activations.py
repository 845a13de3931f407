"""Activation functions. Each rule returns the derivative, then the value."""

from collections.abc import Callable

import numpy as np

from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import Rule, fused
from errbar.utils.arrays import Array, get_namespace

ACTIVATIONS = ("relu", "tanh", "silu", "sin")
RELU, TANH, SILU, SIN = range(len(ACTIVATIONS))


def _evaluate_relu(z: Array) -> tuple[Array, Array]:
    xp = get_namespace(z)
    return xp.where(z > 0, 1.0, 0 * z), xp.maximum(z, 0.0)


def _evaluate_tanh(z: Array) -> tuple[Array, Array]:
    value = 1 - 2 / (get_namespace(z).exp(2 * z) + 1)
    return 1 - value * value, value


def _evaluate_silu(z: Array) -> tuple[Array, Array]:
    sigmoid = 1 / (1 + get_namespace(z).exp(-z))
    value = z * sigmoid
    return sigmoid + value * (1 - sigmoid), value


def _evaluate_sin(z: Array) -> tuple[Array, Array]:
    return get_namespace(z).cos(z), get_namespace(z).sin(z)


def _compile_rules(evaluate: Callable[[Array], tuple[Array, Array]], interleave: int) -> list[Rule]:
    """Return the fused rules of `evaluate` with and without its derivative."""
    return [
        fused(writes=1, updates=1, interleave=interleave)(evaluate),
        fused(updates=1, interleave=interleave)(lambda z: evaluate(z)[1]),
    ]


_apply_relu, _apply_relu_value = _compile_rules(_evaluate_relu, interleave=1)
_apply_tanh, _apply_tanh_value = _compile_rules(_evaluate_tanh, interleave=2)
_apply_silu, _apply_silu_value = _compile_rules(_evaluate_silu, interleave=4)
_apply_sin, _apply_sin_value = _compile_rules(_evaluate_sin, interleave=1)


@jitable
def apply_activation(activation: int, derivatives: np.ndarray, values: np.ndarray) -> None:
    """Replace the pre-activations in `values` by activations, and write their `derivatives`."""
    if activation == RELU:
        _apply_relu(derivatives, values)
    elif activation == TANH:
        _apply_tanh(derivatives, values)
    elif activation == SILU:
        _apply_silu(derivatives, values)
    else:
        _apply_sin(derivatives, values)


@jitable
def apply_activation_value(activation: int, values: np.ndarray) -> None:
    """Replace the pre-activations in `values` by activations."""
    if activation == RELU:
        _apply_relu_value(values)
    elif activation == TANH:
        _apply_tanh_value(values)
    elif activation == SILU:
        _apply_silu_value(values)
    else:
        _apply_sin_value(values)
