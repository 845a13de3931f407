"""Corrections of a predictive distribution that are fitted on held-out rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from errbar.predictive.mixtures import Mixtures
from errbar.serialization.registry import stored
from errbar.utils.arrays import log_sum_exp

MAX_LOG_FACTOR = math.log(1e4)
LOG_FACTOR_TOLERANCE = 1e-3


@stored("conformal")
@dataclass(frozen=True, eq=False)
class ConformalCalibration:
    """A maximum-likelihood scale factor, and split-conformal intervals (Lei et al., 2018).

    The conformal score does not depend on the factor, so fitting both on the same rows keeps the
    finite-sample coverage guarantee.

    Attributes:
        scale_factor: The factor on each target's deviations from the mean, (targets,).
        scores: The sorted conformal scores, (held-out rows, targets).
    """

    scale_factor: np.ndarray
    scores: np.ndarray

    def scale_mixtures(self, mixtures: Mixtures) -> Mixtures:
        """Return `mixtures` scaled about their means by `scale_factor`."""
        mean, factor = mixtures.mean[..., None, None], self.scale_factor[:, None, None]
        location, variance = mean + factor * (mixtures.location - mean), mixtures.added_variance
        scale = factor * mixtures.noise_scale
        variance = None if variance is None else factor**2 * variance
        return replace(mixtures, location=location, noise_scale=scale, added_variance=variance)


@stored("temperature")
@dataclass(frozen=True, eq=False)
class TemperatureCalibration:
    """Temperature scaling (Guo et al., 2017), and split-conformal prediction sets.

    The conformal score is a class's negative log-probability (Sadinle et al., 2019) before the
    temperature is applied, so fitting both on the same rows keeps the coverage guarantee.

    Attributes:
        value: The temperature. Probabilities are raised to the power 1 / value and normalized.
        scores: The sorted conformal scores: one array for all classes, or one for each class. With
            none (the default), prediction sets are not conformal.
    """

    value: float
    scores: tuple[np.ndarray, ...] = ()

    def compute_conformal_levels(self, log_probs: np.ndarray) -> np.ndarray:
        """Return the level above which each class is in the set, from untempered `log_probs`."""
        by_class = np.moveaxis(log_probs, -1, 0)
        pairs = zip(cycle(self.scores), by_class, strict=False)
        return np.stack([known.searchsorted(-new) / (len(known) + 1) for known, new in pairs], -1)

    def apply_temperature(self, log_probs: np.ndarray) -> np.ndarray:
        """Return `log_probs` (..., classes) at this temperature."""
        logits = log_probs / self.value
        return logits - log_sum_exp(logits)


Calibration = ConformalCalibration | TemperatureCalibration


def optimize_factors(log_likelihood: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Return `count` independent positive factors that maximize their posterior densities.

    `log_likelihood` maps the factors (count,) to their log-likelihoods (count,), so one evaluation
    serves every search. A standard normal prior on each log-factor keeps a few well-predicted rows
    from driving the factor to zero.
    """
    from scipy.optimize import elementwise  # Slow to import, and not needed for prediction.

    def compute_loss(log_factors: np.ndarray, indices: np.ndarray) -> np.ndarray:
        factors = np.ones(count)  # scipy passes only the `indices` that have not converged.
        factors[indices] = np.exp(log_factors.clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR))
        return 0.5 * log_factors**2 - log_likelihood(factors)[indices]

    args, tolerances = (np.arange(count),), {"xatol": LOG_FACTOR_TOLERANCE}
    bracket = elementwise.bracket_minimum(compute_loss, np.zeros(count), args=args).bracket
    minimum = elementwise.find_minimum(compute_loss, bracket, args=args, tolerances=tolerances)
    return np.exp(minimum.x.clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR))
