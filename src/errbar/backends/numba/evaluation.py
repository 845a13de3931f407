"""Evaluation of trained perceptrons: outputs, input gradients and Jacobian factors."""

from collections.abc import Sequence

import numpy as np

from errbar.backends.numba import passes, second_order
from errbar.backends.numba.passes import DELTA, UNIT_OFFSET, VALUE, WIDTH, Buffers
from errbar.jit.cache import jitable, kernel
from errbar.jit.simd.fusion import add_values, copy_values


@jitable
def _load_chunk(buffers: Buffers, x: np.ndarray, start: int) -> int:
    """Load as many rows of `x` from `start` as `buffers` holds, and return the stop index."""
    stop = min(start + buffers.units.shape[2], len(x))
    passes.load_rows(buffers, x[start:stop], buffers.indices[: stop - start])
    return stop


@kernel
def write_outputs(
    buffers: Buffers, weights: np.ndarray, x: np.ndarray, with_derivatives: bool, out: np.ndarray
) -> None:
    """Write the outputs of a stack of `weights` to `out`, (samples, outputs, rows)."""
    values = passes.get_units(buffers, VALUE, len(buffers.layers) - 1)
    for start in range(0, len(x), buffers.units.shape[2]):
        stop = _load_chunk(buffers, x, start)
        for sample in range(len(weights)):
            passes.forward_deterministic(buffers, weights[sample], with_derivatives)
            for k in range(len(values)):
                copy_values(out[sample, k][start:stop], values[k])


@kernel
def write_local_outputs(
    buffers: Buffers, moments: np.ndarray, x: np.ndarray, rng_state: np.ndarray, out: np.ndarray
) -> None:
    """Write sampled outputs to `out`; `moments` holds the weights' mean and variance."""
    values = passes.get_units(buffers, VALUE, len(buffers.layers) - 1)
    for start in range(0, len(x), buffers.units.shape[2]):
        stop = _load_chunk(buffers, x, start)
        for sample in range(len(out)):
            passes.forward_local(buffers, moments[0], moments[1], rng_state)
            for k in range(len(values)):
                copy_values(out[sample, k][start:stop], values[k])


@kernel
def add_input_gradient(
    buffers: Buffers, weights: np.ndarray, x: np.ndarray, cotangents: np.ndarray, out: np.ndarray
) -> None:
    """Add the VJP of `cotangents` (samples, outputs, rows) to `out`, (inputs, rows)."""
    deltas = passes.get_units(buffers, DELTA, len(buffers.layers) - 1)
    for start in range(0, len(x), buffers.units.shape[2]):
        stop = _load_chunk(buffers, x, start)
        for sample in range(len(weights)):
            passes.forward_deterministic(buffers, weights[sample], True)
            for k in range(len(deltas)):
                copy_values(deltas[k][: stop - start], cotangents[sample, k][start:stop])
            passes.backpropagate_to_inputs(buffers, weights[sample])
            for k in range(len(out)):
                add_values(out[k][start:stop], buffers.units[DELTA, k])


@kernel
def _backpropagate_to_hidden(buffers: Buffers, weights: np.ndarray) -> None:
    passes.backpropagate_to_hidden(buffers, weights)


class PerceptronLinearization:
    """The numba backend's `Linearization`. `buffers` must have capacity for all rows of `x`."""

    def __init__(self, buffers: Buffers, weights: np.ndarray, x: np.ndarray) -> None:
        self._buffers, self._weights, self._row_count = buffers, weights, len(x)
        extents = buffers.layers[:, [UNIT_OFFSET, WIDTH]]
        self._spans = [slice(first, first + width) for first, width in extents]
        outputs = np.empty((1, buffers.layers[-1, WIDTH], len(x)), x.dtype)
        write_outputs(buffers, weights[None], x, True, outputs)
        self.outputs = outputs[0].T
        values = buffers.units[VALUE, :, : len(x)].T
        self.inputs = [values[:, None, span.start : span.stop + 1] for span in self._spans[:-1]]

    def backpropagate(self, cotangents: np.ndarray) -> Sequence[np.ndarray]:
        deltas = self._buffers.units[DELTA, :, : self._row_count]
        first = self._spans[1].start
        stacked = np.empty((len(cotangents), *deltas[first:].shape), deltas.dtype)
        for direction, cotangent in enumerate(cotangents):
            deltas[self._spans[-1]] = cotangent.T
            _backpropagate_to_hidden(self._buffers, self._weights)
            stacked[direction] = deltas[first:]
        result = stacked.transpose(0, 2, 1)[:, :, None]
        return [result[..., span.start - first : span.stop - first] for span in self._spans[1:]]

    def compute_input_gradient(
        self,
        grad_outputs: np.ndarray,
        grad_inputs: Sequence[np.ndarray | None],
        cotangents: np.ndarray,
        grad_deltas: Sequence[np.ndarray | None],
    ) -> np.ndarray:
        arrays = grad_outputs, grad_inputs, self.backpropagate(cotangents), grad_deltas
        return second_order.compute_input_gradient(self._buffers, self._weights, *arrays)
