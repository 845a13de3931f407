"""A precision stored as one dense matrix, with every correlation between weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from errbar.core.network import Block
from errbar.curvature.jacobian import (
    NO_GRADIENT,
    BlockJacobian,
    build_dense_jacobian,
    compute_row_products,
    mix_directions,
)
from errbar.curvature.linalg import cast_like, multiply_basis, to_float64
from errbar.curvature.precision import LogDeterminant, Precision
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, get_namespace


@stored("dense-precision")
@dataclass(frozen=True, eq=False, kw_only=True)
class DensePrecision(Precision):
    """The exact GGN matrix plus the prior precision. Decompositions are computed in float64.

    Attributes:
        cholesky: L with H = L Lᵀ, (weights, weights). H stays semidefinite when L is rounded.
        block_sizes: The weight count of each block.
    """

    is_dense = True

    cholesky: Array
    block_sizes: tuple[int, ...]

    @classmethod
    def from_curvature(
        cls, curvature: Array, sizes: Sequence[int], prior: tuple[float, ...], reference: Array
    ) -> DensePrecision:
        """Factorize `curvature`, with blocks of `sizes`, in the dtype of `reference`."""
        xp = get_namespace(curvature)
        # The jitter exceeds the rounding error of a singular matrix and is negligible in variances.
        eps = xp.finfo(curvature.dtype).eps
        jitter = xp.linalg.diagonal(curvature) * (4.5 * eps * len(curvature)) + 1e-30
        cholesky = cast_like(xp.linalg.cholesky(curvature + xp.diag(jitter)), reference)
        return cls(prior=prior, cholesky=cholesky, block_sizes=tuple(sizes))

    @cached_property
    def _curvature(self) -> Array:
        cholesky = to_float64(self.cholesky)
        return cholesky @ cholesky.mT

    def _compute_root(self, prior: Sequence[float] | np.ndarray) -> tuple[Array, Array]:
        """Return R with R Rᵀ = (H + τ)⁻¹ at τ = `prior`, and τ for each weight."""
        xp, curvature = get_namespace(self.cholesky), self._curvature
        repeated = np.repeat(prior, self.block_sizes)
        weight_prior = xp.asarray(repeated, dtype=curvature.dtype, device=curvature.device)
        eps = xp.finfo(curvature.dtype).eps
        diagonal = weight_prior + xp.linalg.diagonal(curvature) * (0.45 * eps * len(curvature))
        return _invert_lower(xp.linalg.cholesky(curvature + xp.diag(diagonal))).mT, weight_prior

    @cached_property
    def _covariance_root(self) -> Array:
        return cast_like(self._compute_root(self.prior)[0], self.cholesky)

    def compute_log_determinant(self, prior: np.ndarray) -> LogDeterminant:
        xp = get_namespace(self.cholesky)
        root, weight_prior = self._compute_root(prior)
        root = xp.sqrt(weight_prior)[:, None] * root
        covariance = root @ root.mT  # In units of the prior's standard deviations.
        stops = np.cumsum(self.block_sizes).tolist()
        spans = list(map(slice, [0, *stops], stops))
        traces = np.array([float(xp.linalg.trace(covariance[span, span])) for span in spans])
        squares = [[float(xp.sum(covariance[a, b] ** 2)) for a in spans] for b in spans]
        value = -2 * float(xp.sum(xp.log(xp.linalg.diagonal(root))))
        return LogDeterminant(value, self.block_sizes - traces, np.diag(traces) - squares)

    def with_hyperparameters(self, prior: np.ndarray, curvature_scale: float) -> DensePrecision:
        cholesky = self.cholesky * curvature_scale**0.5
        return replace(self, prior=tuple(prior.tolist()), cholesky=cholesky)

    def add_curvature(self, other: DensePrecision) -> DensePrecision:
        total = self._curvature + other._curvature
        return self.from_curvature(total, self.block_sizes, self.prior, self.cholesky)

    def compute_covariance(
        self, blocks: Sequence[Block], jacobians: Sequence[BlockJacobian], *, joint: bool
    ) -> Array:
        whitened = self.multiply_root_transpose(build_dense_jacobian(blocks, jacobians))
        return compute_row_products(whitened, whitened, joint)

    def backpropagate_covariance(
        self, blocks: Sequence[Block], jacobians: Sequence[BlockJacobian], cotangents: Array
    ) -> list[BlockJacobian]:
        mixed = mix_directions(2 * cotangents, build_dense_jacobian(blocks, jacobians))
        grad_dense = self.multiply_root(self.multiply_root_transpose(mixed))
        gradients = []
        for block, jacobian in zip(blocks, jacobians, strict=True):
            grad_block = block._replace(start=block.start - blocks[0].start).get_matrix(grad_dense)
            if block.kind == "embedding":
                gradients.append(
                    BlockJacobian(NO_GRADIENT, jacobian.to_one_hot(block.row_count) @ grad_block)
                )
            else:
                gradients.append(jacobian.backpropagate_dense(grad_block))
        return gradients

    def multiply_root(self, vectors: Array) -> Array:
        return multiply_basis(vectors, self._covariance_root.mT)

    def multiply_root_transpose(self, vectors: Array) -> Array:
        return multiply_basis(vectors, self._covariance_root)

    def compute_weight_variance(self) -> Array:
        return get_namespace(self.cholesky).sum(self._covariance_root**2, axis=1)


def _invert_lower(matrix: Array) -> Array:
    """Invert the lower-triangular `matrix` blockwise, at a quarter of the cost of `linalg.inv`."""
    xp, half = get_namespace(matrix), len(matrix) // 2
    if half < 64:
        return xp.linalg.inv(matrix)
    inverse = xp.zeros_like(matrix)
    inverse[:half, :half] = _invert_lower(matrix[:half, :half])
    inverse[half:, half:] = _invert_lower(matrix[half:, half:])
    inverse[half:, :half] = -inverse[half:, half:] @ matrix[half:, :half] @ inverse[:half, :half]
    return inverse
