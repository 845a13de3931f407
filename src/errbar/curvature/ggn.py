"""Accumulation of the generalized Gauss–Newton matrix Σ JᵀΛJ in one pass over the data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Block, Linearization, Network, SharedLinearization
from errbar.curvature.dense import DensePrecision
from errbar.curvature.directions import DirectionSampler
from errbar.curvature.jacobian import (
    DIRECTION_CHUNK_SIZE,
    MAX_CHUNK_SIZE,
    MAX_FULL_OUTPUT_COUNT,
    BlockJacobian,
    JacobianShape,
    build_dense_jacobian,
)
from errbar.curvature.kronecker import BlockCurvature, BlockDiagonalPrecision
from errbar.curvature.linalg import cast_like, compute_gram, flatten_leading_axes, to_float64
from errbar.curvature.precision import Precision
from errbar.errors import DivergedError
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.missing import compute_masked_log_prob
from errbar.utils.arrays import ZERO, Array, get_namespace
from errbar.utils.batching import count_rows, list_arrays, scale_slice, split_into_chunks, take_rows

CurvatureStructure = Literal["kron", "diagonal", "full"]
CURVATURE_STRUCTURES = get_args(CurvatureStructure)
MIN_INPUTS_PER_COLUMN, MAX_INPUT_STRIDE = 64, 16
"""The bounds on subsampling a convolution's patches for its input factor."""


class FitStatistics(NamedTuple):
    """Weighted sums over the rows, for one network.

    Attributes:
        row_count: The sum of the observations' weights; with missing targets, their mean sum.
        log_likelihood: The total log-likelihood.
        rss: The residual sum of squares of each regression target, (targets,), divided by its
            noise variance if that is constant. Empty for classification.
    """

    row_count: float
    log_likelihood: float
    rss: np.ndarray


def estimate_memory_gib(structure: CurvatureStructure, blocks: Sequence[Block]) -> float:
    """Return the peak memory, in GiB, to accumulate and decompose the curvature of `blocks`."""
    size = sum(block.row_count * block.column_count for block in blocks)
    if structure == "full":
        return 44 * size**2 / 2**30
    squares = [
        n**2
        for b in blocks
        if _is_kronecker(structure, b)
        for n in (b.row_count, b.column_count)[has_diagonal_units(b) :]
    ]
    return (24 * size + 12 * sum(squares) + 32 * max(squares, default=0)) / 2**30


def compute_ggn(
    structure: CurvatureStructure,
    network: Network,
    likelihood: Likelihood,
    theta: Array,
    data: Data,
    first_block: int,
    rng: np.random.Generator,
    direction_count: int | None = None,
) -> tuple[Precision, FitStatistics]:
    """Accumulate the GGN matrix over `data`.

    Args:
        structure: "kron", "diagonal" or "full".
        network: The network to linearize.
        likelihood: Supplies the Fisher information Λ of the outputs.
        theta: The weights followed by the noise parameters.
        data: The rows to sum over.
        first_block: The index of the first block to cover.
        rng: Draws the random directions that replace unit vectors when there are many outputs.
        direction_count: The random directions for each observation; by default derived from the
            cost and the number of observations.

    Returns:
        The precision with a prior precision of 1, and the fit statistics at `theta`.
    """
    xp, (weights, noise) = (
        get_namespace(theta),
        (theta[: network.weight_count], theta[network.weight_count :]),
    )
    accumulator_class = _DenseAccumulator if structure == "full" else _BlockDiagonalAccumulator
    accumulator = accumulator_class(structure, network, first_block, data.row_count)
    totals, max_row_size = ZERO, -1
    for x, y, batch_weights in data.iter_batches(8 * MAX_CHUNK_SIZE):
        # A batch of longer sequences or larger images needs smaller chunks.
        if (row_size := _count_row_elements(x)) > max_row_size:
            shape = JacobianShape.measure(network, weights, x, first_block)
            max_row_size = row_size
            sampler = DirectionSampler.plan(
                network, shape, data.row_count, rng, exact=structure == "full"
            )
            if direction_count is not None and direction_count < shape.output_count:
                sampler = replace(sampler, count=direction_count)
            product_size = {"kron": 0, "diagonal": shape.shared_size}.get(
                structure, shape.weight_count
            )
            max_directions = min(sampler.count or DIRECTION_CHUNK_SIZE, DIRECTION_CHUNK_SIZE)
            chunk_size = shape.compute_chunk_size(network, max_directions, product_size)
        for rows in split_into_chunks(count_rows(x), chunk_size):
            linearization = network.linearize(weights, take_rows(x, rows))
            outputs, span = linearization.outputs, scale_slice(rows, len(y) // count_rows(x))
            observation_weights = cast_like(batch_weights[span], outputs)
            totals = totals + _sum_statistics(
                likelihood, outputs, y[span], noise, observation_weights
            )
            scales = xp.sqrt(observation_weights)[:, None] * _build_output_mask(likelihood, y[span])
            factor_row_count = len(outputs) if shape.is_head_only else rows.stop - rows.start
            shifted = likelihood.offset_outputs(outputs, y[span])
            for index, directions in enumerate(sampler.iter_directions(outputs, factor_row_count)):
                cotangents = likelihood.multiply_fisher_root(shifted, noise, directions) * scales
                grads = linearization.backpropagate(cotangents)[first_block:]
                accumulator.add_grads(linearization, grads, is_first=index == 0)
            accumulator.add_inputs(linearization, observation_weights)
    totals = network.to_numpy(network.sum_over_ranks(totals))
    if not np.isfinite(totals).all():
        raise DivergedError("The network's log-likelihood is not finite on these rows.")
    return accumulator.build_precision(weights), _build_statistics(totals)


def _count_row_elements(x: Any) -> int:
    return sum(math.prod(array.shape[1:]) for array in list_arrays(x))


def _is_kronecker(structure: CurvatureStructure, block: Block) -> bool:
    return structure == "kron" and block.kind == "dense"


def has_diagonal_units(block: Block) -> bool:
    """Return whether `block` is an output layer too large for a full factor over its units."""
    return block.is_output and block.row_count > MAX_FULL_OUTPUT_COUNT


def _build_output_mask(likelihood: Likelihood, y: Array) -> Array | float:
    """Return 0 for the outputs of each target that is NaN in `y`, and 1 for the others."""
    if likelihood.target_count == 1 or isinstance(y, np.ndarray):  # Only modules allow NaN.
        return 1.0
    xp = get_namespace(y)
    is_observed = cast_like(~xp.isnan(y), y)
    if likelihood.output_count == likelihood.target_count:
        return is_observed
    indices = likelihood.split_outputs_by_target(np.arange(float(likelihood.output_count))[None])[0]
    targets = np.argsort(indices, axis=None) // indices.shape[1]
    return xp.stack([is_observed[:, target] for target in targets.tolist()], axis=1)


def _sum_statistics(
    likelihood: Likelihood, outputs: Array, y: Array, noise: Array, weights: Array
) -> Array:
    """Return the weighted sums of 1, the log-likelihood, the squared residuals and their counts."""
    xp, log_prob = get_namespace(outputs), likelihood.log_prob
    squares = likelihood.compute_squared_residuals(outputs, y, noise)
    if likelihood.target_count > 1 and not isinstance(y, np.ndarray):
        log_prob = partial(compute_masked_log_prob, likelihood)
    counts = cast_like(~xp.isnan(y[:, : squares.shape[1]]), squares)
    columns = [xp.ones_like(weights)[:, None], log_prob(outputs, y, noise)[:, None]]
    terms = xp.concat([*columns, xp.where(counts > 0, squares, 0.0), counts], axis=1)
    return to_float64(weights) @ to_float64(xp.where(weights[:, None] > 0, terms, 0.0))


def _build_statistics(totals: np.ndarray) -> FitStatistics:
    """Convert the result of `_sum_statistics`, as if all targets had their mean count."""
    rss, counts = np.split(totals[2:], 2)
    if len(counts) == 0 or counts.min() == totals[0]:
        return FitStatistics(float(totals[0]), float(totals[1]), rss)
    mean_squares = rss / np.maximum(counts, 1e-30)
    return FitStatistics(float(counts.mean()), float(totals[1]), mean_squares * counts.mean())


class _BlockDiagonalAccumulator:
    """Sums both Kronecker factors of a Kronecker block, and the GGN diagonal of any other."""

    def __init__(
        self, structure: CurvatureStructure, network: Network, first_block: int, row_count: int
    ) -> None:
        self.network, self.first_block, self.row_count = network, first_block, row_count
        self.blocks = network.blocks[first_block:]
        self.is_kronecker = [_is_kronecker(structure, block) for block in self.blocks]
        self.input_grams: list[Array] = [ZERO] * len(self.blocks)
        self.position_counts: list[Array] = [ZERO] * len(self.blocks)
        self.grad_sums: list[Array] = [
            network.asarray(np.zeros((block.row_count, block.column_count), np.float32))
            if block.kind == "embedding"
            else ZERO
            for block in self.blocks
        ]
        self.activities: dict[int, Array] = {}

    def add_grads(
        self, linearization: Linearization, grads: Sequence[Array], is_first: bool
    ) -> None:
        """Add the output gradients `grads` of some directions, the chunk's first if `is_first`."""
        xp, observation_count = get_namespace(grads[0]), len(linearization.outputs)
        for index, (block, grad) in enumerate(zip(self.blocks, grads, strict=True)):
            if block.kind == "direct":
                self.grad_sums[index] += xp.sum(grad[:, :, 0] ** 2, axis=(0, 1))[:, None]
            elif not self.is_kronecker[index]:
                inputs = self._get_inputs(linearization, index, grad)
                self._add_diagonal(index, BlockJacobian(inputs, grad))
            elif has_diagonal_units(block):
                self.grad_sums[index] += to_float64(xp.sum(grad * grad, axis=(0, 1, 2)))
            else:
                self.grad_sums[index] += compute_gram(grad)
            if self.is_kronecker[index] and grad.shape[1:3] != (observation_count, 1):
                activity = xp.sum(abs(grad), axis=(0, 3))
                self.activities[index] = activity if is_first else self.activities[index] + activity

    def _get_inputs(self, linearization: Linearization, index: int, grad: Array) -> Array:
        """Return the input factor of block `index`, without computing those of other blocks."""
        if isinstance(grad, np.ndarray):
            return linearization.inputs[self.first_block + index]
        inputs = cast(SharedLinearization, linearization).sample_inputs(
            self.first_block + index, 1
        )[0]
        return inputs.reshape((*grad.shape[1:3], *inputs.shape[1:]))

    def add_inputs(self, linearization: Linearization, weights: Array) -> None:
        """Add the chunk's inputs, without positions that have no gradient, such as padding."""
        xp = get_namespace(weights)
        for index in compress(range(len(self.blocks)), self.is_kronecker):
            activity, stride, input_weights = self.activities.pop(index, None), 1, weights
            if isinstance(weights, np.ndarray):
                inputs = linearization.inputs[self.first_block + index][:, 0]
            else:
                max_stride = (
                    1 if activity is None else self._choose_stride(index, activity.shape[1])
                )
                shared = cast(SharedLinearization, linearization)
                inputs, stride = shared.sample_inputs(self.first_block + index, max_stride)
            if activity is not None:
                input_weights = cast_like(activity.reshape((-1,))[::stride] > 0, weights)
            self.input_grams[index] += compute_gram(inputs * xp.sqrt(input_weights)[:, None])
            self.position_counts[index] += xp.sum(to_float64(input_weights))

    def _choose_stride(self, index: int, position_count: int) -> int:
        min_count = MIN_INPUTS_PER_COLUMN * self.blocks[index].column_count
        return min(max(self.row_count * position_count // min_count, 1), MAX_INPUT_STRIDE)

    def _add_diagonal(self, index: int, jacobian: BlockJacobian) -> None:
        xp, grads = get_namespace(jacobian.output_grads), jacobian.output_grads
        if self.blocks[index].kind == "embedding":
            squares = flatten_leading_axes(xp.sum(jacobian.sum_lookup_grads() * grads, axis=0))
            # Only modules have embeddings, and the array API has no scatter.
            cast(Any, self.grad_sums[index]).index_add_(0, jacobian.inputs.reshape((-1,)), squares)
        elif jacobian.inputs.shape[1] == 1:
            squares = xp.sum(grads[:, :, 0] ** 2, axis=0)
            self.grad_sums[index] += squares.mT @ jacobian.inputs[:, 0] ** 2
        else:
            self.grad_sums[index] += xp.sum(jacobian.to_dense() ** 2, axis=(0, 1))

    def build_precision(self, reference: Array) -> Precision:
        xp, all_reduce, curvatures = get_namespace(reference), self.network.sum_over_ranks, []
        for index, is_kronecker in enumerate(self.is_kronecker):
            grad_sum = all_reduce(self.grad_sums[index])
            if is_kronecker:
                count = all_reduce(self.position_counts[index]) + 1e-30
                gram = all_reduce(self.input_grams[index]) / count
                curvatures.append(BlockCurvature.from_factors(grad_sum, gram, reference))
            else:
                curvatures.append(BlockCurvature(cast_like(xp.clip(grad_sum, min=0), reference)))
        return BlockDiagonalPrecision(prior=(1.0,) * len(curvatures), curvatures=tuple(curvatures))


class _DenseAccumulator:
    """Sums the dense GGN matrix in float64."""

    def __init__(
        self, structure: CurvatureStructure, network: Network, first_block: int, row_count: int
    ) -> None:
        self.network, self.first_block = network, first_block
        self.blocks, self.total = network.blocks[first_block:], ZERO

    def add_inputs(self, linearization: Linearization, weights: Array) -> None:
        """Do nothing: the dense matrix depends only on the Jacobians."""

    def add_grads(
        self, linearization: Linearization, grads: Sequence[Array], is_first: bool
    ) -> None:
        jacobians = list(map(BlockJacobian, linearization.inputs[self.first_block :], grads))
        self.total += compute_gram(to_float64(build_dense_jacobian(self.blocks, jacobians)))

    def build_precision(self, reference: Array) -> Precision:
        sizes = [block.row_count * block.column_count for block in self.blocks]
        total = self.network.sum_over_ranks(self.total)
        return DensePrecision.from_curvature(total, sizes, (1.0,) * len(sizes), reference)
