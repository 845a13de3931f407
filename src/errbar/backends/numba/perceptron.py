"""The multilayer perceptron of table models."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np

from errbar.backends.numba import evaluation
from errbar.backends.numba.activations import ACTIVATIONS
from errbar.backends.numba.objective import create_workspace
from errbar.backends.numba.passes import BUFFER_COUNT, Buffers, allocate_buffers
from errbar.core.data import ArrayData, Data
from errbar.core.network import Block, Linearization, Network, Objective
from errbar.errors import ErrbarError
from errbar.jit.simd.matrices import allocate_aligned
from errbar.jit.simd.random import create_rng_state
from errbar.jit.simd.vector import REGISTER_BYTES
from errbar.likelihoods.base import Likelihood
from errbar.serialization.registry import stored
from errbar.utils.validation import is_integer

CHUNK_SIZE = 64 if REGISTER_BYTES == 64 else 96
"""The maximum rows per evaluation pass: a whole number of matmul panels of the best width."""


@stored("perceptron")
@dataclass(frozen=True, eq=False)
class Perceptron(Network[np.ndarray]):
    """Dense layers with one activation function.

    Attributes:
        input_count: The number of input features.
        hidden_sizes: The hidden layers' widths; () gives a linear model.
        output_count: The number of outputs.
        activation: "relu" (the default), "tanh", "silu" or "sin".
        bins: Piecewise-linear features appended to the inputs, (bins, 3), or None (the default).
            A row (column, low, high) rises from −½ to ½ as that input goes from low to high.
        dtype: The name of the float type; "float32" by default.
    """

    input_count: int
    hidden_sizes: tuple[int, ...]
    output_count: int
    activation: str = "relu"
    bins: np.ndarray | None = None
    dtype: str = "float32"

    step_overhead_seconds = 4e-7

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            choices = ", ".join(ACTIVATIONS)
            raise ErrbarError(f"Unknown activation {self.activation!r}; choose from {choices}.")
        if not all(map(is_integer, self.hidden_sizes)):
            raise ErrbarError(f"Layer sizes must be positive integers, not {self.hidden_sizes}.")
        # The kernels check no bounds, and these fields can come from a file.
        columns = self._bin_table[:, 0]
        if min(self.input_count, self.output_count) < 1:
            raise ErrbarError("A perceptron's input_count and output_count must be positive.")
        if not np.isin(columns, range(self.input_count)).all():
            raise ErrbarError(f"bins refers to columns outside the {self.input_count} inputs.")

    @cached_property
    def _bin_table(self) -> np.ndarray:
        column, low, high = (np.zeros((0, 3)) if self.bins is None else self.bins).T
        return np.column_stack([column, low, 1 / (high - low)]).astype(self.dtype, order="C")

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return (self.input_count + len(self._bin_table), *self.hidden_sizes, self.output_count)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        blocks: list[Block] = []
        for layer, (fan_in, fan_out) in enumerate(pairwise(self.widths), start=1):
            start = blocks[-1].span.stop if blocks else 0
            blocks.append(Block(f"layer {layer}", start, fan_out, fan_in + 1))
        return tuple(blocks)

    def asarray(self, values: Any) -> np.ndarray:
        array = allocate_aligned(np.shape(values), self.dtype)
        array[...] = values
        return array

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def initialize_weights(
        self, rng: np.random.Generator, *, reinitialize: bool = False
    ) -> np.ndarray:
        weights = self.asarray(rng.standard_normal(self.weight_count))
        for block in self.blocks:
            block.get_matrix(weights)[...] /= np.sqrt(block.column_count)
        return weights

    def compute_outputs(self, weights: np.ndarray, x: np.ndarray) -> np.ndarray:
        weights, x = self._validate_arrays(weights, x)
        out = np.empty((len(weights), self.output_count, len(x)), self.dtype)
        buffers = self._allocate_chunk_buffers(len(x), buffer_count=1)
        evaluation.write_outputs(buffers, weights, x, False, out)
        return out.transpose(0, 2, 1)

    def sample_local_outputs(
        self,
        mean: np.ndarray,
        variance: np.ndarray,
        x: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        moments, x = self._validate_arrays(np.stack([mean, variance]), x)
        out = np.empty((count, self.output_count, len(x)), self.dtype)
        buffers = self._allocate_chunk_buffers(len(x))
        evaluation.write_local_outputs(buffers, moments, x, create_rng_state(rng), out)
        return out.transpose(0, 2, 1)

    def compute_input_gradient(
        self, weights: np.ndarray, x: np.ndarray, cotangents: np.ndarray
    ) -> np.ndarray:
        weights, x = self._validate_arrays(weights, x)
        grad_outputs = np.empty((len(weights), self.output_count, len(x)), self.dtype)
        grad_outputs.transpose(0, 2, 1)[...] = cotangents
        out = np.zeros((self.input_count, len(x)), self.dtype)
        buffers = self._allocate_chunk_buffers(len(x))
        evaluation.add_input_gradient(buffers, weights, x, grad_outputs, out)
        return out.T

    def linearize(self, weights: np.ndarray, x: np.ndarray) -> Linearization:
        weights, x = self._validate_arrays(weights, x)
        # A stride that is a multiple of 128 rows would map all units to the same cache sets.
        row_count = len(x) + 16 if -len(x) % 128 < 16 else len(x)
        return evaluation.PerceptronLinearization(self._allocate_buffers(row_count), weights, x)

    def create_objective(
        self,
        likelihood: Likelihood,
        data: Data,
        batch_size: int,
        rng: np.random.Generator,
        *,
        dropout: float = 0.0,
        shuffle: bool = True,
    ) -> Objective:
        assert isinstance(data, ArrayData)
        assert (data.x.shape[1], likelihood.output_count) == (self.input_count, self.output_count)
        settings = likelihood, data, batch_size, rng, dropout, shuffle
        return cast(Objective, create_workspace(self._allocate_buffers, *settings))

    def freeze_dropout(
        self, weights: np.ndarray, rate: float, count: int, rng: np.random.Generator
    ) -> tuple[Network, np.ndarray]:
        """Apply each mask by zeroing the outgoing weights of the dropped hidden units."""
        stack = np.tile(weights, (count, 1))
        for block in self.blocks[1:]:
            # Stratified sampling: each unit is dropped from the fraction `rate` of the masks.
            ranks = rng.permuted(np.tile(np.arange(count), (block.column_count - 1, 1)), axis=1)
            jittered = (ranks + rng.random((block.column_count - 1, 1))).T
            mask = jittered >= rate * count
            block.get_matrix(stack)[:, :, :-1] *= mask[:, None, :] / (1 - rate)
        return self, stack

    def _allocate_buffers(self, row_count: int, buffer_count: int = BUFFER_COUNT) -> Buffers:
        activation, row_count = ACTIVATIONS.index(self.activation), max(row_count, 1)
        return allocate_buffers(self.widths, self._bin_table, activation, row_count, buffer_count)

    def _allocate_chunk_buffers(self, row_count: int, buffer_count: int = BUFFER_COUNT) -> Buffers:
        """Return buffers that split `row_count` rows into equal chunks of up to `CHUNK_SIZE`."""
        chunk_count = max(math.ceil(row_count / CHUNK_SIZE), 1)
        return self._allocate_buffers(math.ceil(row_count / chunk_count), buffer_count)

    def _validate_arrays(self, weights: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if x.ndim != 2 or x.shape[1] != self.input_count:
            raise ErrbarError(f"x must have {self.input_count} inputs, not the shape {x.shape}.")
        if weights.shape[-1] < self.weight_count:
            raise ErrbarError(f"Expected {self.weight_count} weights, not {weights.shape[-1]}.")
        return np.require(weights, self.dtype, ["C", "W"]), np.require(x, self.dtype, ["C", "W"])
