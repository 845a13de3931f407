"""Smoothing of the predictive density between chains that disagree."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from errbar.core.posterior import Samples
from errbar.predictive.chunks import Outputs
from errbar.serialization.registry import stored

HALF_SMOOTHING_RATIO = 10.0
"""The ratio of epistemic to noise variance at which half of the epistemic variance is smoothed."""
DEGREES_OF_FREEDOM = 3


@stored("smoothed-samples")
@dataclass(frozen=True, eq=False)
class SmoothedSamples(Samples[np.ndarray]):
    """Posterior samples from a few chains, for regression.

    Out of distribution, or with very little noise, the samples' outputs form one narrow cluster per
    chain. There they are blended into a Student's t with the same mean and scale, which is the
    predictive distribution of a Gaussian population after four observations.
    """

    def compute_outputs(self, x: Any) -> Outputs:
        values, noise, _ = super().compute_outputs(x)
        likelihood = self.likelihood
        n = likelihood.target_count
        mean = values[..., :n].mean(axis=0, dtype=float)
        deviations = values[..., :n] - mean
        variance = np.mean(deviations**2, axis=0)
        raw_scales = (
            noise[:, None, :n] if likelihood.noise_parameter_count else values[..., n : 2 * n]
        )
        noise_variance = np.mean(likelihood.to_scale(raw_scales).astype(float) ** 2, axis=0)
        fraction = variance / (variance + HALF_SMOOTHING_RATIO * noise_variance)
        values[..., :n] = mean + np.sqrt(1 - fraction) * deviations
        smoothing = fraction * variance * (1 + fraction * (self._variance_ratios - 1))
        return Outputs(values, noise, smoothing)

    @cached_property
    def _variance_ratios(self) -> np.ndarray:
        """Variances whose Gaussian mixture is Student's t, in low-discrepancy order."""
        count = len(self.thetas)
        levels = (np.argsort(np.arange(count) * 0.618034 % 1) + 0.5) / count
        # χ² quantiles by quadrature, because importing scipy would delay every prediction.
        grid = np.linspace(0, 30, 3001)
        cdf = np.cumsum(grid ** (DEGREES_OF_FREEDOM / 2 - 1) * np.exp(-grid / 2))
        return (DEGREES_OF_FREEDOM / np.interp(levels, cdf / cdf[-1], grid))[:, None, None]
