"""Block-diagonal precisions, with a Kronecker-factored or diagonal curvature for each block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from errbar.core.network import Block
from errbar.curvature.jacobian import (
    NO_GRADIENT,
    BlockJacobian,
    compute_row_products,
    mix_directions,
)
from errbar.curvature.linalg import cast_like, multiply_basis, to_float64, transpose_basis
from errbar.curvature.precision import LogDeterminant, Precision
from errbar.serialization.registry import stored
from errbar.utils.arrays import ZERO, Array, get_namespace


@stored("block-curvature")
@dataclass(frozen=True, eq=False)
class BlockCurvature:
    """The eigendecomposition of one block's curvature.

    Attributes:
        eigenvalues: (block.row_count, block.column_count).
        unit_basis: The eigenvectors of the output-gradient factor. Default None: diagonal.
        input_basis: The eigenvectors of the input factor. Default None: diagonal.
    """

    eigenvalues: Array
    unit_basis: Array | None = None
    input_basis: Array | None = None

    @classmethod
    def from_factors(cls, unit_gram: Array, input_gram: Array, reference: Array) -> BlockCurvature:
        """Decompose `unit_gram` ⊗ `input_gram`, and cast it to the dtype of `reference`.

        A `unit_gram` with one axis is a diagonal.
        """
        xp, unit_values, unit_basis = get_namespace(reference), unit_gram, None
        if unit_gram.ndim == 2:
            unit_values, eigenvectors = xp.linalg.eigh(unit_gram)
            unit_basis = cast_like(eigenvectors, reference)
        input_values, input_basis = xp.linalg.eigh(input_gram)
        left, right = (cast_like(xp.clip(v, min=0), reference) for v in (unit_values, input_values))
        return cls(left[:, None] * right, unit_basis, cast_like(input_basis, reference))

    def add_curvature(self, other: BlockCurvature) -> BlockCurvature:
        """Return the sum with `other`, as the Kronecker product with the same partial traces."""
        if self.input_basis is None:
            return BlockCurvature(self.eigenvalues + other.eigenvalues)
        pairs = zip(self._iter_partial_traces(), other._iter_partial_traces(), strict=True)
        unit_gram, input_gram = (left + right for left, right in pairs)
        trace = float(get_namespace(input_gram).linalg.trace(input_gram)) or 1.0
        return BlockCurvature.from_factors(unit_gram, input_gram / trace, self.eigenvalues)

    def _iter_partial_traces(self) -> Iterator[Array]:
        xp = get_namespace(self.eigenvalues)
        for basis, axis in ((self.unit_basis, 1), (self.input_basis, 0)):
            sums = xp.sum(to_float64(self.eigenvalues), axis=axis)
            yield sums if basis is None else (to_float64(basis) * sums) @ to_float64(basis).mT

    def compute_covariance(self, variance: Array, jacobian: BlockJacobian, joint: bool) -> Array:
        """Return this block's term of J Λ⁻¹ Jᵀ. `variance` is Λ⁻¹ in the eigenbasis."""
        position_count, column_count = jacobian.inputs.shape[1:]
        inputs, grads = multiply_basis(jacobian.inputs, self.input_basis), jacobian.output_grads
        if position_count == 1:
            unit_variance = (inputs[:, 0] * inputs[:, 0]) @ variance.mT
            grads = multiply_basis(grads[:, :, 0], self.unit_basis)
            if grads.shape[1] == 1 and not joint:
                return unit_variance @ (grads[:, 0] ** 2).mT
            return compute_row_products(grads * unit_variance, grads, joint)
        if position_count < column_count or self.unit_basis is None:
            dense = BlockJacobian(inputs, multiply_basis(grads, self.unit_basis)).to_dense()
        else:  # The dense Jacobian is smaller than `grads`, so it is cheaper to rotate.
            dense = self.unit_basis.mT @ BlockJacobian(inputs, grads).to_dense()
        return compute_row_products(dense * variance, dense, joint)

    def backpropagate_covariance(
        self, variance: Array, jacobian: BlockJacobian, cotangents: Array
    ) -> BlockJacobian:
        """Return the VJP of the joint `compute_covariance` to `jacobian`."""
        inputs = multiply_basis(jacobian.inputs, self.input_basis)
        grads = multiply_basis(jacobian.output_grads, self.unit_basis)
        mixed = mix_directions(cotangents, grads)
        if inputs.shape[1] == 1:
            unit_sums = get_namespace(variance).sum(mixed * grads, axis=0)
            input_vjp = inputs * multiply_basis(unit_sums, variance)
            grad_vjp = mixed * multiply_basis(inputs * inputs, variance.mT)
        else:
            grad_dense = BlockJacobian(inputs, mixed).to_dense() * variance
            input_vjp, grad_vjp = BlockJacobian(inputs, grads).backpropagate_dense(grad_dense)
        return BlockJacobian(
            multiply_basis(2 * input_vjp, transpose_basis(self.input_basis)),
            multiply_basis(2 * grad_vjp, transpose_basis(self.unit_basis)),
        )


@stored("block-diagonal-precision")
@dataclass(frozen=True, eq=False, kw_only=True)
class BlockDiagonalPrecision(Precision):
    """A precision with independent blocks: a solve is a division in each block's eigenbasis.

    Attributes:
        curvatures: The curvature of each block.
    """

    is_dense = False

    curvatures: tuple[BlockCurvature, ...]

    @cached_property
    def _eigenpairs(self) -> list[tuple[BlockCurvature, Array]]:
        """Each block's curvature, with the posterior variances along its eigenvectors."""
        pairs = zip(self.curvatures, self.prior, strict=True)
        return [(curvature, 1 / (curvature.eigenvalues + prior)) for curvature, prior in pairs]

    def compute_log_determinant(self, prior: np.ndarray) -> LogDeterminant:
        xp = get_namespace(self.curvatures[0].eigenvalues)
        sums: list[Any] = []
        for curvature, precision in zip(self.curvatures, prior.tolist(), strict=True):
            ratio = curvature.eigenvalues / precision
            fraction = ratio / (1 + ratio)
            terms = xp.log1p(ratio), fraction, fraction * fraction
            sums.extend(xp.sum(term) for term in terms)
        values, effective_counts, squares = np.reshape(xp.stack(sums).tolist(), (-1, 3)).T
        return LogDeterminant(values.sum(), effective_counts, np.diag(effective_counts - squares))

    def with_hyperparameters(
        self, prior: np.ndarray, curvature_scale: float
    ) -> BlockDiagonalPrecision:
        scaled = [replace(c, eigenvalues=c.eigenvalues * curvature_scale) for c in self.curvatures]
        return replace(self, prior=tuple(prior.tolist()), curvatures=tuple(scaled))

    def add_curvature(self, other: BlockDiagonalPrecision) -> BlockDiagonalPrecision:
        sums = map(BlockCurvature.add_curvature, self.curvatures, other.curvatures)
        return replace(self, curvatures=tuple(sums))

    def compute_covariance(
        self, blocks: Sequence[Block], jacobians: Sequence[BlockJacobian], *, joint: bool
    ) -> Array:
        total = ZERO
        for block, (curvature, variance), jacobian in zip(
            blocks, self._eigenpairs, jacobians, strict=True
        ):
            if block.kind == "embedding":
                scaled = jacobian.sum_lookup_grads() * variance[jacobian.inputs]
                total = total + compute_row_products(scaled, jacobian.output_grads, joint)
            else:
                total = total + curvature.compute_covariance(variance, jacobian, joint)
        return total

    def compute_head_variance(self, inputs: Array) -> Array:
        """Return the variance (rows, units) of the last block's result for (rows, columns)."""
        curvature, variance = self._eigenpairs[-1]
        unit_variance = multiply_basis(inputs, curvature.input_basis) ** 2 @ variance.mT
        return multiply_basis(unit_variance, _square(transpose_basis(curvature.unit_basis)))

    def backpropagate_covariance(
        self, blocks: Sequence[Block], jacobians: Sequence[BlockJacobian], cotangents: Array
    ) -> list[BlockJacobian]:
        gradients = []
        for block, (curvature, variance), jacobian in zip(
            blocks, self._eigenpairs, jacobians, strict=True
        ):
            if block.kind == "embedding":
                mixed = mix_directions(cotangents, jacobian.output_grads)
                summed = BlockJacobian(jacobian.inputs, mixed).sum_lookup_grads()
                gradients.append(BlockJacobian(NO_GRADIENT, 2 * summed * variance[jacobian.inputs]))
            else:
                gradients.append(curvature.backpropagate_covariance(variance, jacobian, cotangents))
        return gradients

    def multiply_root(self, vectors: Array) -> Array:
        return _join_blocks(
            _multiply_bases(c.unit_basis, matrices * std, transpose_basis(c.input_basis))
            for c, std, matrices in self._split_blocks(vectors)
        )

    def multiply_root_transpose(self, vectors: Array) -> Array:
        return _join_blocks(
            _multiply_bases(transpose_basis(c.unit_basis), matrices, c.input_basis) * std
            for c, std, matrices in self._split_blocks(vectors)
        )

    def compute_weight_variance(self) -> Array:
        return _join_blocks(
            _multiply_bases(
                _square(c.unit_basis), variance[None], _square(transpose_basis(c.input_basis))
            )
            for c, variance in self._eigenpairs
        )[0]

    def _split_blocks(self, vectors: Array) -> Iterator[tuple[BlockCurvature, Array, Array]]:
        """Yield each block's curvature, eigenbasis std and slice of `vectors` as matrices."""
        stop = 0
        for curvature, variance in self._eigenpairs:
            start, stop = stop, stop + variance.shape[0] * variance.shape[1]
            matrices = vectors[:, start:stop].reshape((len(vectors), *variance.shape))
            yield curvature, get_namespace(variance).sqrt(variance), matrices


def _multiply_bases(left: Array | None, matrices: Array, right: Array | None) -> Array:
    product = multiply_basis(matrices, right)
    return product if left is None else left @ product


def _square(basis: Array | None) -> Array | None:
    return None if basis is None else basis**2


def _join_blocks(stacks: Iterator[Array]) -> Array:
    flattened = [stack.reshape((len(stack), -1)) for stack in stacks]
    return (
        flattened[0]
        if len(flattened) == 1
        else get_namespace(flattened[0]).concat(flattened, axis=1)
    )
