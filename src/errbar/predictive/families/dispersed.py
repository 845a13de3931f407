"""The base class of mixtures whose components have a positive mean and a dispersion."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from errbar.predictive.families.base import RowDistributions, stack_moments
from errbar.utils.arrays import log_mean_exp

MIN_DISPERSION = 1e-9


@dataclass(frozen=True, eq=False)
class DispersedDistributions(RowDistributions):
    """Mixtures over posterior samples. The arrays broadcast to (samples, rows, targets).

    Attributes:
        means: Each sample's mean, in that full shape.
        noise_dispersions: The coefficient of mean² in each sample's variance.
        inflation: The variance of a random factor of mean one on `means`, which is epistemic. The
            family stays the same, with the dispersion that has the same variance. Default 0.
    """

    means: np.ndarray
    noise_dispersions: np.ndarray
    inflation: np.ndarray | float = 0.0

    @cached_property
    def dispersions(self) -> np.ndarray:
        """The dispersions including `inflation`, (samples, rows, targets)."""
        total = self.noise_dispersions + self.inflation * (1 + self.noise_dispersions)
        return np.maximum(total, MIN_DISPERSION) + 0 * self.means

    @cached_property
    def shapes(self) -> np.ndarray:
        """The reciprocals of `dispersions`."""
        return 1 / self.dispersions

    @abstractmethod
    def compute_sample_log_probs(self, y: np.ndarray) -> np.ndarray:
        """Return each sample's log-probability (samples, rows, targets) of `y`."""

    def compute_log_prob(self, y: np.ndarray) -> np.ndarray:
        return log_mean_exp(self.compute_sample_log_probs(y), axis=0)

    def compute_joint_log_prob(self, y: np.ndarray) -> np.ndarray:
        return log_mean_exp(self.compute_sample_log_probs(y).sum(axis=2, keepdims=True), axis=0)

    def compute_moments(self) -> np.ndarray:
        squares = self.means**2
        variances = self.dispersions * squares + self.is_discrete * self.means
        return stack_moments(self.means, variances, self.inflation * squares)
