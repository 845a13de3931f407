"""The interface of a posterior precision matrix, for any structure of curvature."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from errbar.core.network import Block
from errbar.curvature.jacobian import BlockJacobian
from errbar.utils.arrays import Array


class LogDeterminant(NamedTuple):
    """log det(I + H/τ) and its derivatives with respect to each block's log τ.

    Attributes:
        value: The log-determinant.
        effective_counts: The negative gradient, (blocks,): each block's effective parameter count.
        hessian: (blocks, blocks).
    """

    value: float
    effective_counts: np.ndarray
    hessian: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Precision(ABC):
    """Λ = H + τ: the curvature H of the log-likelihood plus a prior precision τ for each block.

    The arguments `blocks` and `jacobians` list exactly the blocks that the precision covers.

    Attributes:
        is_dense: Whether the covariance needs the dense Jacobian.
        prior: τ for each block.
    """

    is_dense: ClassVar[bool]

    prior: tuple[float, ...]

    def scale_prior(self, factor: float) -> Self:
        """Return a copy with every τ multiplied by `factor`."""
        return replace(self, prior=tuple(factor * precision for precision in self.prior))

    @abstractmethod
    def compute_log_determinant(self, prior: np.ndarray) -> LogDeterminant:
        """Return the complexity term of the log marginal likelihood at τ = `prior`."""

    @abstractmethod
    def with_hyperparameters(self, prior: np.ndarray, curvature_scale: float) -> Self:
        """Return a copy with τ = `prior` and H multiplied by `curvature_scale`."""

    @abstractmethod
    def add_curvature(self, other: Self) -> Self:
        """Return a copy whose H includes that of `other`."""

    @abstractmethod
    def compute_covariance(
        self, blocks: Sequence[Block], jacobians: Sequence[BlockJacobian], *, joint: bool
    ) -> Array:
        """Return J Λ⁻¹ Jᵀ: (rows, directions, directions) if `joint`, else its diagonal."""

    @abstractmethod
    def backpropagate_covariance(
        self, blocks: Sequence[Block], jacobians: Sequence[BlockJacobian], cotangents: Array
    ) -> list[BlockJacobian]:
        """Return the VJP of the joint covariance to `jacobians`, for symmetric `cotangents`."""

    @abstractmethod
    def multiply_root(self, vectors: Array) -> Array:
        """Return R·v for each row v of `vectors`, where R is the covariance root: R Rᵀ = Λ⁻¹."""

    @abstractmethod
    def multiply_root_transpose(self, vectors: Array) -> Array:
        """Return Rᵀ·v for each row v of `vectors`."""

    @abstractmethod
    def compute_weight_variance(self) -> Array:
        """Return the diagonal of Λ⁻¹."""
