"""The numba backend's `Objective`: batches, gradients and random numbers for training."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload_method

from errbar.backends.numba import passes
from errbar.backends.numba.passes import DELTA, VALUE, WEIGHT_OFFSET, Buffers
from errbar.core.data import ArrayData
from errbar.jit.cache import INLINED, jitable, kernel
from errbar.jit.indirect import call_kernel
from errbar.jit.simd import random
from errbar.jit.simd.matrices import allocate_aligned, transpose_rows
from errbar.jit.subnormals import flush_subnormals
from errbar.likelihoods.base import BatchBuffers, Likelihood
from errbar.utils.parallel import iter_interruptible_chunks


class Workspace(NamedTuple):
    """The state of one training loop, which threads must not share.

    The methods of `Objective`, other than `run`, exist only inside compiled loops.

    Attributes:
        buffers: The network's activations.
        batch: The likelihood's arrays; its outputs are views of `buffers`.
        x: The inputs of all training rows, (rows, inputs).
        y: Their targets, (rows, targets).
        weight: Their weights, (rows,).
        order: The permutation of the rows in the current epoch.
        batch_counter: The number of batches loaded so far, (1,).
        rng_state: The state of the random number generator, (1,).
        batches_per_epoch: The number of batches that cover the rows.
        shuffle: Whether each epoch permutes `order`.
        likelihood_address: The address of the compiled `Likelihood.evaluate_batch`.
        dropout: The dropout rate of hidden units.
    """

    buffers: Buffers
    batch: BatchBuffers
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    order: np.ndarray
    batch_counter: np.ndarray
    rng_state: np.ndarray
    batches_per_epoch: int
    shuffle: bool
    likelihood_address: int
    dropout: float

    def run(self, loop: Callable[..., None], start: int, stop: int, *state: Any) -> None:
        compiled_loop = kernel(loop)
        for chunk_start, chunk_stop in iter_interruptible_chunks(start, stop):
            with flush_subnormals():
                compiled_loop(self, chunk_start, chunk_stop, *state)


def create_workspace(
    allocate_buffers: Callable[[int], Buffers],
    likelihood: Likelihood,
    data: ArrayData,
    batch_size: int,
    rng: np.random.Generator,
    dropout: float,
    shuffle: bool,
) -> Workspace:
    """Implement `Network.create_objective`; `allocate_buffers` takes the batch's row count."""
    # Batch sizes differ by at most one row, so that all gradients have a similar variance.
    batches_per_epoch = -(-data.row_count // batch_size)
    buffers = allocate_buffers(-(-data.row_count // batches_per_epoch))
    dtype, capacity, last = buffers.units.dtype, buffers.units.shape[2], len(buffers.layers) - 1
    data = ArrayData.from_arrays(data.x, data.y, data.weight, dtype)
    batch = BatchBuffers(
        outputs=passes.get_units(buffers, VALUE, last),
        grad_outputs=passes.get_units(buffers, DELTA, last),
        noise=np.zeros(likelihood.noise_parameter_count, dtype),
        grad_noise=np.zeros(likelihood.noise_parameter_count, dtype),
        y=allocate_aligned((data.y.shape[1], capacity), dtype),
        weight=allocate_aligned((capacity,), dtype),
        scratch=allocate_aligned((likelihood.scratch_count, capacity), dtype),
        constants=np.array(likelihood.kernel_constants, float),
    )
    return Workspace(
        buffers=buffers,
        batch=batch,
        x=data.x,
        y=data.y,
        weight=data.weight,
        order=np.arange(data.row_count),
        batch_counter=np.zeros(1, np.int64),
        rng_state=random.create_rng_state(rng),
        batches_per_epoch=batches_per_epoch,
        shuffle=shuffle,
        likelihood_address=likelihood.compile_kernel(batch),
        dropout=float(dropout),
    )


def _register_method(function: Callable[..., Any]) -> None:
    """Make `function` a method of `Workspace` inside compiled code."""

    @overload_method(types.BaseNamedTuple, function.__name__, jit_options=INLINED)  # type: ignore[call-arg]
    @wraps(function)
    def select_overload(self: Any, *arguments: Any) -> Any:
        return function if self.instance_class is Workspace else None


@_register_method
def load_next_batch(self: Workspace) -> None:
    step, batch_count, order = self.batch_counter[0], self.batches_per_epoch, self.order
    self.batch_counter[0] = step + 1
    if batch_count == 1 and step > 0:
        return
    start = step % batch_count * len(order) // batch_count
    stop = (step % batch_count + 1) * len(order) // batch_count
    if self.shuffle:  # The steps from `start` to `stop` of a Fisher–Yates shuffle.
        for i in range(start, stop):
            j = i + int(random.sample_uniform(self.rng_state) * (len(order) - i))
            order[i], order[j] = order[j], order[i]
    rows, weight = order[start:stop], self.batch.weight
    passes.load_rows(self.buffers, self.x, rows)
    transpose_rows(self.batch.y, self.y, rows)
    for i in range(len(weight)):
        weight[i] = self.weight[rows[i]] * batch_count if i < len(rows) else 0.0


@jitable
def _evaluate_likelihood(self: Workspace, theta: np.ndarray) -> float:
    start, noise = self.buffers.layers[-1, WEIGHT_OFFSET], self.batch.noise
    for i in range(len(noise)):
        noise[i] = theta[start + i]
    return call_kernel(self.likelihood_address, self.batch)


@jitable
def _write_noise_gradient(self: Workspace, gradient: np.ndarray, factor: float) -> None:
    start, grad_noise = self.buffers.layers[-1, WEIGHT_OFFSET], self.batch.grad_noise
    for i in range(len(grad_noise)):
        gradient[start + i] = factor * grad_noise[i]


@_register_method
def forward(self: Workspace, theta: np.ndarray) -> float:
    passes.forward(self.buffers, theta, self.dropout, self.rng_state)
    return _evaluate_likelihood(self, theta)


@_register_method
def backward(self: Workspace, theta: np.ndarray, gradient: np.ndarray) -> None:
    passes.backward(self.buffers, theta, gradient)
    _write_noise_gradient(self, gradient, 1.0)


@_register_method
def forward_local(self: Workspace, mean: np.ndarray, variance: np.ndarray) -> float:
    passes.forward_local(self.buffers, mean, variance, self.rng_state)
    return _evaluate_likelihood(self, mean)


@_register_method
def backward_local(
    self: Workspace,
    mean: np.ndarray,
    variance: np.ndarray,
    mean_gradient: np.ndarray,
    variance_gradient: np.ndarray,
) -> None:
    passes.backward_local(self.buffers, mean, variance, mean_gradient, variance_gradient)
    _write_noise_gradient(self, mean_gradient, 1.0)
    _write_noise_gradient(self, variance_gradient, 0.0)


@_register_method
def fill_normal(self: Workspace, out: np.ndarray) -> None:
    random.fill_normal(out, self.rng_state)


@_register_method
def sample_uniform(self: Workspace) -> float:
    return random.sample_uniform(self.rng_state)
