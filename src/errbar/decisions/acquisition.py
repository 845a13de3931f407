"""Greedy batch acquisition from joint posterior samples of the mean.

A point's samples give its mean and variance, and its covariance with the other points. After each
selection the samples are conditioned on the selected point having its mean value (the kriging
believer; Ginsbourger et al., 2010), which removes the uncertainty that the batch will resolve.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

MIN_SPACING = 0.05
"""The fraction of its range by which some feature must differ between two points of a batch."""
NEAR_DUPLICATE_PENALTY = 1e6
JITTER = 1e-3
"""The variance that conditioning leaves at a point, as a fraction of its original variance."""


class Points(NamedTuple):
    """Evaluated points.

    Attributes:
        coordinates: What identifies each point in its search space, (points, ...).
        features: The encoded inputs, (points, features).
        samples: The objective under each network, (points, outputs, networks).
    """

    coordinates: np.ndarray
    features: np.ndarray
    samples: np.ndarray

    def take(self, indices: np.ndarray | list[int]) -> Self:
        return type(self)(*(array[indices] for array in self))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class Acquisition:
    """The state of one batch.

    Attributes:
        incumbent: The value to improve on; None to score the variance instead.
        projection: Shape (networks, networks): maps deviations to conditioned deviations.
        spacing: Shape (features,): points that are closer in every feature are near-duplicates.
        selected: The features of the batch's points so far.
    """

    incumbent: float | None
    projection: np.ndarray
    spacing: np.ndarray
    selected: list[np.ndarray]

    @classmethod
    def from_points(cls, points: Points, best_observed: float | None, count: int) -> Self:
        """Start a batch of `count` in the space that `points` cover.

        `best_observed` is the maximum objective in training (∞ if unknown), or None to explore.
        """
        # Noise biases the best observation upwards, and it may lie outside the search space.
        best_mean = float(points.samples.mean(axis=-1).max())
        incumbent = None if best_observed is None else min(best_observed, best_mean)
        spacing = np.ptp(points.features, axis=0) * min(MIN_SPACING, 0.5 / count)
        return cls(incumbent, np.eye(points.samples.shape[-1]), spacing, [])

    def score_points(self, points: Points) -> np.ndarray:
        """Return the log expected improvement, or the log variance, of each of `points`."""
        mean = points.samples.mean(axis=-1, keepdims=True)
        deviations = np.tensordot(points.samples - mean, self.projection, 1)
        std = np.sqrt(np.mean(deviations**2, axis=(1, 2))) + 1e-9
        scores = np.log(std)
        if self.incumbent is not None:
            scores += compute_log_improvement((mean.ravel() - self.incumbent) / std)
        scores = np.arcsinh(scores)  # Monotonic, and small beside the penalty.
        for features in self.selected:
            is_near = (abs(points.features - features) <= self.spacing).all(axis=1)
            scores -= NEAR_DUPLICATE_PENALTY * is_near
        return scores

    def add_point(self, point: Points) -> None:
        """Add the one `point` to the batch, and condition the samples on it."""
        self.selected.append(point.features[0])
        for samples in point.samples[0]:
            deviations = samples - samples.mean()
            residual = deviations @ self.projection
            variance = residual @ residual
            noise = JITTER * (deviations @ deviations) + 1e-18
            # Potter's square-root form of the Kalman update.
            gain = 1 / (variance + noise + np.sqrt(noise * (variance + noise)))
            self.projection -= gain * np.outer(self.projection @ residual, residual)
            if self.incumbent is not None:
                self.incumbent = max(self.incumbent, float(samples.mean()))


def compute_log_improvement(z: np.ndarray) -> np.ndarray:
    """Return log E max(z + ε, 0) for standard normal ε, without underflow (Ament et al., 2023)."""
    from scipy.special import erfcx  # Slow to import.

    distance = abs(z)
    mills_ratio = np.sqrt(np.pi / 2) * erfcx(distance / np.sqrt(2))
    # 1 − d·M(d) cancels for a large distance d, where it approaches this lower bound.
    factor = np.maximum(1 - np.minimum(distance, 1e3) * mills_ratio, 0)
    factor = np.where(distance < 1e3, factor, 1 / (3 + distance**2))
    log_tail = np.log(factor / np.sqrt(2 * np.pi)) - 0.5 * distance**2
    return np.where(z > 0, np.log(np.maximum(z, 1e-300) + np.exp(log_tail)), log_tail)
