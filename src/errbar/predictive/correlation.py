"""The correlation between the targets of a row, within one posterior sample."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class TargetCorrelation:
    """The eigendecomposition of the targets' correlation matrix, noise included.

    Attributes:
        eigenvalues: (rows, samples, targets), where the first two axes may both have length 1.
        eigenvectors: The shape of `eigenvalues`, and then (targets,).
    """

    eigenvalues: np.ndarray
    eigenvectors: np.ndarray

    @classmethod
    def from_matrix(cls, correlation: np.ndarray) -> Self:
        """Use `correlation` (targets, targets) for every row and sample."""
        return cls(*np.linalg.eigh(correlation[None, None]))

    @classmethod
    def from_covariance(
        cls, covariance: np.ndarray, noise_fraction: np.ndarray, noise_correlation: np.ndarray
    ) -> Self:
        """Combine the epistemic correlation with that of the noise.

        Args:
            covariance: The epistemic covariance, (samples, rows, targets, targets), at any scale.
            noise_fraction: The noise variance over the total variance, (rows, targets, samples).
            noise_correlation: The correlation of the noise, (targets, targets).
        """
        covariance, fraction = covariance.swapaxes(0, 1).astype(float), noise_fraction.mT
        factors = np.sqrt((1 - fraction).clip(min=0) / (np.linalg.diagonal(covariance) + 1e-100))
        correlation = covariance * factors[..., None] * factors[..., None, :]
        correlation = correlation + noise_correlation * np.sqrt(
            fraction[..., None] * fraction[..., None, :]
        )
        is_diagonal = np.eye(fraction.shape[-1], dtype=bool)
        eigenvalues, eigenvectors = np.linalg.eigh(np.where(is_diagonal, 1.0, correlation))
        # The bound holds exactly, but not for a singular `covariance` that has been rounded.
        bound = fraction.min(axis=-1, keepdims=True) * np.linalg.eigvalsh(noise_correlation)[0]
        return cls(np.maximum(eigenvalues, bound), eigenvectors)

    def compute_log_copula(self, z: np.ndarray) -> np.ndarray:
        """Return the joint minus the marginal log-densities of `z` (rows, targets, samples)."""
        squares = np.einsum("rts,rstk->rsk", z, self.eigenvectors) ** 2
        return -0.5 * np.sum(squares * (1 / self.eigenvalues - 1) + np.log(self.eigenvalues), -1)

    def correlate_normals(self, normals: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Correlate `normals` (count, rows, targets), at the indices `samples` (count, rows, 1)."""
        roots = self.eigenvectors * np.sqrt(self.eigenvalues)[..., None, :]
        result = np.empty_like(normals)
        for index in range(roots.shape[1]):
            correlated = np.einsum("rtk,crk->crt", roots[:, index], normals)
            np.copyto(result, correlated, where=samples % roots.shape[1] == index)
        return result
