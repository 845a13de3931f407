"""Propagation of a Gaussian over the weights to the outputs of the linearized network."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from errbar.core.network import Block, Linearization, Network
from errbar.curvature.jacobian import (
    DIRECTION_CHUNK_SIZE,
    BlockJacobian,
    JacobianShape,
    build_block_jacobians,
    build_unit_directions,
)
from errbar.curvature.kronecker import BlockDiagonalPrecision
from errbar.curvature.linalg import cast_like
from errbar.curvature.precision import Precision
from errbar.utils.arrays import ZERO, Array, get_namespace
from errbar.utils.batching import count_rows, scale_slice, split_into_chunks, take_rows


@dataclass(frozen=True)
class LinearizedNetwork:
    """f(x) + J(x)·(θ − mode) for θ ~ N(mode, Λ⁻¹), evaluated in chunks of bounded memory.

    A covariance is (observations, outputs, outputs) if `joint`, else its diagonal. That between
    the observations of a row is not computed.

    Attributes:
        network: f.
        theta: The mode: the weights followed by the noise parameters.
        precision: Λ. It covers the last `len(precision.prior)` blocks.
    """

    network: Network
    theta: Array
    precision: Precision

    @property
    def first_block(self) -> int:
        """The index of the first block that `precision` covers."""
        return len(self.network.blocks) - len(self.precision.prior)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The blocks that `precision` covers."""
        return self.network.blocks[self.first_block :]

    def compute_output_moments(self, x: Any, *, joint: bool) -> tuple[Array, Array]:
        """Return the mean (rows, outputs) and the covariance of the outputs at inputs `x`."""
        means, covariances = [], []
        for _, linearization in self.iter_linearizations(x, joint):
            means.append(linearization.outputs)
            covariances.append(cast_like(self.compute_covariance(linearization, joint), means[-1]))
        return get_namespace(self.theta).concat(means), get_namespace(self.theta).concat(
            covariances
        )

    def iter_linearizations(self, x: Any, joint: bool) -> Iterator[tuple[slice, Linearization]]:
        """Yield the observations' slice and the linearization of each chunk of `x`."""
        network, weights = self.network, self.theta[: self.network.weight_count]
        row_count = count_rows(x)
        if row_count <= 1:
            yield slice(None), network.linearize(weights, x)
            return
        shape = JacobianShape.measure(network, weights, x, self.first_block)
        direction_count = shape.output_count if joint else DIRECTION_CHUNK_SIZE
        if not shape.is_head_only:
            direction_count = min(direction_count, shape.output_count // shape.observation_count)
        elif not (joint or self.precision.is_dense):
            direction_count = 1
        product_size = shape.weight_count if self.precision.is_dense else None
        chunk_size = shape.compute_chunk_size(network, direction_count, product_size)
        for rows in split_into_chunks(row_count, chunk_size):
            linearization = network.linearize(weights, take_rows(x, rows))
            position_count = len(linearization.outputs) // (rows.stop - rows.start)
            yield scale_slice(rows, position_count), linearization

    def compute_covariance(self, linearization: Linearization, joint: bool) -> Array:
        """Return the covariance of the outputs of each observation of `linearization`."""
        xp, outputs, last = get_namespace(self.theta), linearization.outputs, self.blocks[-1]
        is_head_only = len(self.network.blocks) == 1 and last.is_output
        if is_head_only and not joint and isinstance(self.precision, BlockDiagonalPrecision):
            scales = linearization.backpropagate(xp.ones_like(outputs)[None])[0][0, :1, 0]
            return self.precision.compute_head_variance(linearization.inputs[0][:, 0]) * scales**2
        by_position = []
        for position in range(_count_positions(linearization)):
            chunks = []
            for _, _, jacobians in self._iter_jacobians(linearization, joint, position):
                if last.kind == "dense":
                    jacobians[-1] = jacobians[-1].deduplicate_rows(last.is_output)
                jacobians = [jacobian.promote_factors() for jacobian in jacobians]
                chunks.append(
                    self.precision.compute_covariance(self.blocks, jacobians, joint=joint)
                )
            by_position.append(xp.concat(chunks, axis=1))
        if len(by_position) == 1:
            return by_position[0]
        return xp.stack(by_position, axis=1).reshape((-1, *by_position[0].shape[1:]))

    def backpropagate_moments(
        self, linearization: Linearization, grad_mean: Array, grad_covariance: Array
    ) -> Array:
        """Return the gradient of the inputs, given `grad_mean` and `grad_covariance`."""
        xp, position_count = get_namespace(grad_mean), _count_positions(linearization)
        joint, padding, total = grad_covariance.ndim == 3, [None] * self.first_block, ZERO
        for position in range(position_count):
            grad_position = grad_covariance[position::position_count]
            for chunk, directions, jacobians in self._iter_jacobians(
                linearization, joint, position
            ):
                cotangents = grad_position
                if not joint:
                    identity = xp.eye(
                        len(directions), dtype=grad_mean.dtype, device=grad_mean.device
                    )
                    cotangents = grad_position[:, chunk, None] * identity
                jacobians = [jacobian.promote_factors() for jacobian in jacobians]
                gradients = self.precision.backpropagate_covariance(
                    self.blocks, jacobians, cotangents
                )
                total = total + linearization.compute_input_gradient(
                    grad_mean if position == chunk.start == 0 else xp.zeros_like(grad_mean),
                    padding + [gradient.inputs for gradient in gradients],
                    directions,
                    padding + [gradient.output_grads for gradient in gradients],
                )
        return total

    def _iter_jacobians(
        self, linearization: Linearization, joint: bool, position: int
    ) -> Iterator[tuple[slice, Array, list[BlockJacobian]]]:
        """Yield the slice, unit directions and Jacobians of each chunk of a position's outputs."""
        outputs = linearization.outputs
        output_count = outputs.shape[1]
        by_row, start = outputs.reshape((len(linearization.inputs[0]), -1)), position * output_count
        for chunk in split_into_chunks(
            output_count, output_count if joint else DIRECTION_CHUNK_SIZE
        ):
            units = build_unit_directions(by_row, slice(start + chunk.start, start + chunk.stop))
            units = units.reshape((-1, *outputs.shape))
            yield chunk, units, build_block_jacobians(linearization, units, self.first_block)


def _count_positions(linearization: Linearization) -> int:
    """Return the number of observations in one row of the Jacobian's factors."""
    return len(linearization.outputs) // len(linearization.inputs[0])
