"""Leave-one-out kernel ridge regression, which estimates how a trained network acts on new rows.

With the kernel matrix K of a few hundred rows, the leave-one-out residuals of the values v are

    e_i = [(K + λ)⁻¹ v]_i / [(K + λ)⁻¹]_ii.

K must not encode the targets, so the Jacobian at the trained weights is unsuitable. The *input
kernel* takes only one relevance per input from the trained network. The *tangent kernel* is J Jᵀ at
initialization (Jacot et al., 2018), and also suits images, sequences and embeddings.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from errbar.core.data import Batch, Data
from errbar.core.network import Linearization, Network
from errbar.curvature.jacobian import (
    DIRECTION_CHUNK_SIZE,
    JacobianShape,
    build_block_jacobians,
    build_dense_jacobian,
    build_unit_directions,
)
from errbar.curvature.linalg import to_float64
from errbar.utils.arrays import ZERO, Array, get_namespace
from errbar.utils.batching import count_rows, split_into_chunks, take_rows

DEFAULT_ROW_COUNT = 512
MAX_DIRECTION_COUNT = 4
"""The number of outputs whose tangent kernels are summed to represent all outputs."""
RIDGE_PENALTIES = np.logspace(-6, 2, 17)
"""Values of λ, relative to the mean eigenvalue of K."""
DUPLICATE_TOLERANCE = 1e-6
"""Rows are duplicates below this squared distance in K's feature space, relative to their norm."""


class KernelRidge:
    """Kernel ridge regression with the kernel matrix `gram`. Duplicates are left out together."""

    def __init__(self, gram: np.ndarray) -> None:
        norm_sums = np.add.outer(gram.diagonal(), gram.diagonal())
        is_duplicate = norm_sums - 2 * gram <= DUPLICATE_TOLERANCE * norm_sums
        rows, self._groups = np.unique(is_duplicate.argmax(axis=1), return_inverse=True)
        eigenvalues, self._eigenvectors = np.linalg.eigh(gram[np.ix_(rows, rows)])
        self._eigenvalues = eigenvalues.clip(min=0) / (eigenvalues.mean() or 1.0)

    def predict_left_out(self, values: np.ndarray) -> np.ndarray:
        """Predict each row of `values` (rows, columns) from the others, at the best penalty."""
        means = np.zeros((len(self._eigenvalues), values.shape[1]))
        np.add.at(means, self._groups, values / np.bincount(self._groups)[self._groups, None])
        rotated, squares = self._eigenvectors.T @ means, self._eigenvectors**2
        shrinkages = (penalty / (self._eigenvalues + penalty) for penalty in RIDGE_PENALTIES)
        residuals = (
            self._eigenvectors @ (shrinkage[:, None] * rotated) / (squares @ shrinkage)[:, None]
            for shrinkage in shrinkages
        )
        return (means - min(residuals, key=lambda each: np.sum(each**2)))[self._groups]


@dataclass(frozen=True)
class RowSample:
    """Some training rows of a trained network. Its numpy results cover all ranks.

    Attributes:
        network: The network.
        weights: Its trained weights, (network.weight_count,).
        batches: This rank's rows.
    """

    network: Network
    weights: Array
    batches: list[Batch]

    @classmethod
    def from_data(
        cls, network: Network, theta: Array, data: Data, max_rows: int, rng: np.random.Generator
    ) -> RowSample:
        """Draw about `max_rows` rows of `data`, over all ranks, for the weights in `theta`."""
        remaining = math.ceil(max_rows * data.row_count / count_total_rows(network, data))
        subset, batches = data.split(remaining, rng)[1] if remaining < data.row_count else data, []
        for x, y, weight in subset.iter_batches(remaining):
            is_complete = (network.to_numpy(weight) > 0) & ~np.isnan(network.to_numpy(y)).any(
                axis=1
            )
            if rows := np.flatnonzero(is_complete)[:remaining].tolist():
                batches.append(take_rows((x, y, weight), rows))
            if (remaining := remaining - len(rows)) <= 0:
                break
        return cls(network, theta[: network.weight_count], batches)

    @cached_property
    def y(self) -> np.ndarray:
        """The targets, (rows, targets)."""
        return self._gather_rows([y for _, y, _ in self.batches])

    @cached_property
    def row_weights(self) -> np.ndarray:
        """The row weights, (rows,)."""
        return self._gather_rows([weight for *_, weight in self.batches])

    @cached_property
    def outputs(self) -> np.ndarray:
        """The trained network's outputs, (rows, outputs)."""
        stack = self.weights[None]
        return self._gather_rows(
            [self.network.compute_outputs(stack, x)[0] for x, *_ in self.batches]
        )

    def compute_input_kernel(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the Matérn 3/2 kernel matrix of a dense first block's inputs, and `outputs`.

        Each input is scaled by the square root of its relevance: the RMS gradient of the outputs
        times the input's std. The full relevance would encode the targets if inputs are many.
        """
        network, xp = self.network, get_namespace(self.weights)
        matrix, inputs, squares = network.blocks[0].get_matrix(self.weights), [], ZERO
        outputs = []
        for linearization in self._iter_linearizations(self.weights):
            outputs.append(linearization.outputs)
            directions = build_unit_directions(linearization.outputs, slice(DIRECTION_CHUNK_SIZE))
            grads = linearization.backpropagate(directions)[0]
            squares = squares + xp.sum((grads[:, :, 0] @ matrix) ** 2, axis=(0, 1))
            inputs.append(linearization.inputs[0][:, 0])
        features = self._gather_rows(inputs)
        features -= features.mean(axis=0)
        std = features.std(axis=0)
        relevance = np.sqrt(network.to_numpy(network.sum_over_ranks(squares))) * std
        features *= np.sqrt(relevance) / np.where(std > 0, std, 1.0)
        products = features @ features.T
        norm_sums = np.add.outer(products.diagonal(), products.diagonal())
        distances = np.sqrt((norm_sums - 2 * products).clip(min=0))
        distances /= distances.mean() or 1.0
        return (1 + distances) * np.exp(-distances), self._gather_rows(outputs)

    def compute_tangent_kernel(self, is_factored: list[bool]) -> np.ndarray:
        """Return J Jᵀ at initialization. `is_factored` is from `plan_jacobian_storage`."""
        network, xp = self.network, get_namespace(self.weights)
        # The seed is fixed because all ranks need the same weights.
        weights = network.initialize_weights(np.random.default_rng(0), reinitialize=True)
        chunks = (
            list(self._iter_jacobian_factors(linearization, is_factored))
            for linearization in self._iter_linearizations(weights)
        )
        factors = [network.gather_over_ranks(xp.concat(each)) for each in zip(*chunks, strict=True)]
        terms = (
            to_float64(inputs @ inputs.mT) * to_float64(grads @ grads.mT)
            for inputs, grads in zip(factors[::2], factors[1::2], strict=True)
        )
        return network.to_numpy(sum(terms, ZERO))

    def _iter_jacobian_factors(
        self, linearization: Linearization, is_factored: list[bool]
    ) -> Iterator[Array]:
        """Yield the two factors of each block's Jacobian, rows first."""
        xp, outputs = get_namespace(self.weights), linearization.outputs
        directions = build_unit_directions(outputs, slice(MAX_DIRECTION_COUNT))
        jacobians = build_block_jacobians(linearization, directions, 0)
        for block, jacobian, factored in zip(
            self.network.blocks, jacobians, is_factored, strict=True
        ):
            if factored:
                inputs, grad = jacobian.inputs[:, 0], jacobian.output_grads[:, :, 0]
            else:
                inputs = xp.ones_like(outputs[:, :1])
                grad = build_dense_jacobian([block], [jacobian])
            yield inputs
            yield xp.permute_dims(grad, (1, 0, 2)).reshape((len(inputs), -1))

    def _iter_linearizations(self, weights: Array) -> Iterator[Linearization]:
        first_inputs = self.batches[0][0]
        shape = JacobianShape.measure(self.network, weights, first_inputs, 0)
        size = shape.compute_chunk_size(self.network, MAX_DIRECTION_COUNT)
        for x, y, _ in self.batches:
            for rows in split_into_chunks(len(y), size):
                yield self.network.linearize(weights, take_rows(x, rows))

    def _gather_rows(self, arrays: list[Array]) -> np.ndarray:
        joined = self.network.gather_over_ranks(get_namespace(self.weights).concat(arrays))
        return self.network.to_numpy(joined).astype(float)


def count_total_rows(network: Network, data: Data) -> float:
    """Return the row count of `data`, summed over the ranks of `network`."""
    return float(network.sum_over_ranks(network.asarray(np.array([data.row_count])))[0])


def has_row_observations(data: Data) -> bool:
    """Return whether each row of `data` is one observation, as a leave-one-out estimate needs."""
    x, y, _ = next(data.iter_batches(1))
    return len(y) == count_rows(x)


def plan_jacobian_storage(network: Network, theta: Array, data: Data) -> tuple[list[bool], int]:
    """Return whether each block is dense with one position, and the size of a row's Jacobian."""
    x = take_rows(next(data.iter_batches(1))[0], slice(0, 1))
    linearization = network.linearize(theta[: network.weight_count], x)
    direction_count = min(linearization.outputs.shape[1], MAX_DIRECTION_COUNT)
    is_factored, row_size = [], 0
    for block, inputs in zip(network.blocks, linearization.inputs, strict=True):
        is_factored.append(block.kind == "dense" and inputs.shape[1] == 1)
        direction_size = block.row_count * (1 if is_factored[-1] else block.column_count)
        row_size += direction_count * direction_size + block.column_count
        if block.kind == "embedding":  # Its indices become one-hot vectors.
            row_size += inputs.shape[1] * block.row_count
    return is_factored, row_size
