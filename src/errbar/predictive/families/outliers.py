"""The part of a predictive distribution that describes extreme targets which no input explains."""

from dataclasses import dataclass, replace

import numpy as np

from errbar.predictive.families.atoms import AtomDistributions
from errbar.predictive.families.base import RowDistributions
from errbar.predictive.mixtures import Mixtures
from errbar.predictive.transform import TargetTransform
from errbar.serialization.registry import stored
from errbar.utils.arrays import ArrayT, convert_like

MIN_RELATIVE_STD = 0.25
"""The minimum std of a group, relative to their distance from the other rows."""
GROUP_RATIO = 4.0
"""The distances of a group's outliers differ by at most this factor."""


@stored("outlier-component")
@dataclass(frozen=True, eq=False)
class OutlierComponent:
    """A mixture component that is independent of the inputs, fitted to the extreme targets.

    It barely overlaps the network's component, so the likelihood factorizes: the network is fitted
    to the other rows, and the weight of this component is the frequency of the extreme ones.

    Attributes:
        values: The extreme targets, (outliers, targets).
        probabilities: The probability of each; 0 where only another target of the row is extreme.
        is_discrete: Whether the component is point masses on `values`, for one target, rather than
            Gaussians around them.
    """

    values: np.ndarray
    probabilities: np.ndarray
    is_discrete: bool

    def mix_means(self, means: ArrayT) -> ArrayT:
        """Return the means (..., targets) of the mixture, given those of the other component."""
        weight, total = self.probabilities.sum(0), (self.probabilities * self.values).sum(0)
        return convert_like(1 - weight, means) * means + convert_like(total, means)

    def add_atoms(self, body: RowDistributions, ones: np.ndarray) -> RowDistributions:
        """Return the mixture of `body` and the point masses. `ones` has the shape (1, rows)."""
        values, indices = np.unique(self.values[:, 0], return_inverse=True)
        masses = np.bincount(indices, self.probabilities[:, 0])
        means, weights = ones * (masses @ values), ones * (1 - masses.sum())
        return AtomDistributions(values, ones.T * masses, means, body, weights)

    def extend_mixtures(self, mixtures: Mixtures, transform: TargetTransform) -> Mixtures:
        """Append one Gaussian for each group of similar outliers to every sample of `mixtures`."""
        x, gaussians = transform.standardize(self.values), []
        groups = np.sign(x) * np.ceil(np.log(2 + abs(x)) / np.log(GROUP_RATIO))
        for group in np.unique(groups[self.probabilities > 0]):
            weights = np.where(groups == group, self.probabilities, 0.0)
            fractions = weights / np.maximum(weights.sum(0), 1e-300)
            mean = np.sum(fractions * x, axis=0)
            std = np.sqrt(np.sum(fractions * (x - mean) ** 2, axis=0))
            std = np.maximum(std, np.maximum(MIN_RELATIVE_STD * abs(mean), 1))
            gaussians.append([mean, std, weights.sum(0) / mixtures.location.shape[2]])
        location, scale, weight = np.transpose(gaussians, (1, 2, 0))[:, :, None]

        def append_components(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            zeros = 0 * mixtures.location
            return np.concatenate([zeros + first, zeros[..., :1] + second], axis=-1)

        remainder = 1 - self.probabilities.sum(0)[:, None, None]
        return replace(
            mixtures,
            location=append_components(mixtures.location, location),
            noise_scale=append_components(mixtures.noise_scale, scale),
            weight=append_components(remainder * mixtures.weight, weight),
        )
