"""Mixtures of Gaussian or Student's t components, mapped to the targets' units and bounds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.families.outliers import OutlierComponent
from errbar.predictive.inflation import MAX_LOG_SCALE_STD
from errbar.predictive.mixtures import Mixtures
from errbar.predictive.transform import TargetTransform
from errbar.utils.arrays import ArrayT, convert_like, get_namespace, log_mean_exp

CONFORMAL_PROBABILITIES = (0.05, 0.5, 0.95)
"""The quantiles that set a conformal interval's center and its lower and upper half-widths."""
RECENTERING_STEP_COUNT = 5
LOG_PRECISION_NODES = np.linspace(-12, 5, 52)
"""In standard deviations: the grid on which Student's t is a scale mixture of Gaussians."""


@dataclass(frozen=True, eq=False)
class ContinuousDistributions(RowDistributions):
    """The image of the standardized `mixtures` under `transform`."""

    mixtures: Mixtures
    transform: TargetTransform

    @classmethod
    def from_mixtures(
        cls, mixtures: Mixtures, adjustments: Adjustments, outliers: OutlierComponent | None = None
    ) -> Self:
        """Apply the calibration's scale factor, then the inflation, and append the `outliers`."""
        transform, calibration, inflation, _ = adjustments
        if calibration is not None:
            mixtures = calibration.scale_mixtures(mixtures)
        if inflation is not None and not inflation.is_zero:
            mixtures = _inflate_mixtures(mixtures, inflation.variance[:, None], transform)
        if outliers is not None and not outliers.is_discrete:
            mixtures = outliers.extend_mixtures(mixtures, transform)
        return cls(mixtures, transform)

    @property
    def has_atoms(self) -> bool:
        return self.transform.has_atoms

    def compute_mean(self) -> np.ndarray:
        if not self.transform.bounds:
            return self.transform.unstandardize(self.mixtures.mean)
        means = self.mixtures.average_components(self._component_moments[0])
        return np.clip(means, *self.transform.limits)

    def compute_moments(self) -> np.ndarray:
        mixtures, transform = self.mixtures, self.transform
        if not transform.bounds:
            return np.stack(
                [self.compute_mean(), *(transform.scale * np.sqrt(np.stack(mixtures.variances)))]
            )
        means, variances = self._component_moments
        low, high = transform.limits[..., None, None]
        scale, mean = transform.scale[:, None, None], self.compute_mean()
        between, within = mixtures.decompose_variance((means - mean[..., None, None]) / scale)
        total, added = mixtures.average_components(variances), 0 * mean
        if mixtures.added_variance is not None:
            # This split of a component's variance is exact where it is Gaussian or log-normal.
            fraction = 1 - (mixtures.noise_scale / mixtures.scale) ** 2
            squares = (np.minimum(means - low, high - means) / scale).clip(1e-100, 1e100) ** 2
            parts = squares * np.expm1(fraction * np.log1p(variances / squares))
            added = mixtures.average_components(parts)
        stds = np.sqrt(np.stack([between + added, np.maximum(within + total - added, 0)]))
        return np.stack([mean, *(transform.scale * stds)])

    def compute_log_prob(self, y: np.ndarray) -> np.ndarray:
        return log_mean_exp(self._compute_sample_log_probs(y))

    def compute_joint_log_prob(self, y: np.ndarray) -> np.ndarray:
        copula = self.mixtures.compute_log_copula(self.transform.standardize(y))
        is_interior = ~self.transform.find_atoms(y)[..., None].any(axis=1, keepdims=True)
        terms = self._compute_sample_log_probs(y)
        if self.mixtures.joins_mixtures:
            terms = log_mean_exp(terms)[..., None]
        return log_mean_exp(terms.sum(axis=1, keepdims=True) + np.where(is_interior, copula, 0.0))

    def compute_point_mass(self, y: np.ndarray) -> np.ndarray:
        codes = self.transform.find_atoms(y)
        if not codes.any():
            return codes
        return np.exp(self.compute_log_prob(y), where=codes != 0, out=np.zeros(y.shape))

    def compute_cdf(self, y: np.ndarray, *, upper: bool = False) -> np.ndarray:
        result = self.mixtures.evaluate(self.transform.standardize(y), upper=upper)[0]
        low, high = self.transform.limits
        return np.where(y < low, float(upper), np.where(y >= high, float(not upper), result))

    def compute_quantile(self, probability: np.ndarray | float) -> np.ndarray:
        return self.transform.unstandardize(self.mixtures.compute_quantile(probability))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.transform.unstandardize(self.mixtures.sample(count, rng))

    def compute_crps(self, y: np.ndarray) -> np.ndarray:
        if self.transform.bounds:
            return super().compute_crps(y)
        distance = self.mixtures.evaluate(self.transform.standardize(y))[1]
        return self.transform.scale * (distance - self.mixtures.compute_half_mean_difference())

    def compute_conformal_scores(self, y: np.ndarray) -> np.ndarray:
        """Return the standardized |y − median| over the 90% interval's half-width on that side."""
        low, median, high = self._conformal_quantiles
        offset = self.transform.standardize(y) - median
        # A point mass includes every latent value beyond its bound.
        offset = np.where(offset * self.transform.find_atoms(y) < 0, 0.0, offset)
        return abs(offset) / np.maximum(np.where(offset > 0, high - median, median - low), 1e-100)

    def compute_conformal_interval(self, score: np.ndarray) -> np.ndarray:
        low, median, high = self._conformal_quantiles
        return self.transform.unstandardize(
            median + score * np.stack([low - median, high - median])
        )

    def _compute_sample_log_probs(self, y: np.ndarray) -> np.ndarray:
        """Return each posterior sample's `compute_log_prob`, (rows, targets, samples)."""
        codes = self.transform.find_atoms(y)
        terms = self.mixtures.compute_sample_log_probs(self.transform.standardize(y), codes)
        return terms + np.where(codes == 0, self.transform.compute_log_jacobian(y), 0.0)[..., None]

    @cached_property
    def _conformal_quantiles(self) -> list[np.ndarray]:
        return [self.mixtures.compute_quantile(p) for p in CONFORMAL_PROBABILITIES]

    @cached_property
    def _component_moments(self) -> tuple[np.ndarray, np.ndarray]:
        mixtures = self.mixtures
        return compute_component_moments(
            self.transform, mixtures.location, mixtures.scale, mixtures.degrees, axis=1
        )


def _inflate_mixtures(
    mixtures: Mixtures, variance: np.ndarray, transform: TargetTransform
) -> Mixtures:
    """Add the epistemic `variance` (rows, 1). Near a bound, it acts as a factor of mean one."""

    def add_variance(target: Mixtures, variance: np.ndarray, shift: np.ndarray | float) -> Mixtures:
        own = 0 if target.added_variance is None else target.added_variance
        location = target.location + shift
        return replace(target, location=location, added_variance=own + variance[..., None, None])

    if not transform.bounds:
        return add_variance(mixtures, variance, 0.0)
    # A traced array has no values by which to select its rows.
    rows = variance[:, 0] > 0 if type(variance) is np.ndarray else slice(None)
    selected, limited = mixtures.take_rows(rows), variance[rows]
    mean = ContinuousDistributions(selected, transform).compute_mean()
    for bound, is_target in transform.iter_bounds():
        distance = np.maximum(bound.sign * (mean - bound.value), bound.width) / transform.scale
        limited = np.where(
            is_target, np.minimum(limited, (MAX_LOG_SCALE_STD * distance) ** 2), limited
        )
    # The secant method, with a first slope of 1: exact for a linear or exponential transform.
    shift = step = previous = 0 * limited
    expected, max_shift = transform.standardize(mean), 3 * np.sqrt(limited)
    for _ in range(RECENTERING_STEP_COUNT):
        shifted = ContinuousDistributions(
            add_variance(selected, limited, shift[..., None, None]), transform
        )
        error = transform.standardize(shifted.compute_mean()) - expected
        slope = ((error - previous) * step + 1e-30) / (step * step + 1e-30)
        step = np.clip(shift - error / np.clip(slope, 0.05, 2), -max_shift, max_shift) - shift
        shift, previous = shift + step, error
    if not isinstance(rows, slice):
        results = np.zeros((2, len(rows), mean.shape[1]))
        results[:, rows] = limited, shift
        limited, shift = results
    return add_variance(mixtures, limited, shift[..., None, None])


def compute_component_moments(
    transform: TargetTransform, location: ArrayT, scale: ArrayT, degrees: ArrayT | None, axis: int
) -> tuple[ArrayT, ArrayT]:
    """Return `transform.compute_moments` for Gaussian components, or Student's with `degrees`."""
    xp, scale = get_namespace(location), scale + 0 * location
    if degrees is None:
        return transform.compute_moments(location, scale, axis)
    center = transform.compute_moments(location, scale, axis)[0]
    unit = xp.moveaxis(
        xp.moveaxis(0 * center, axis, -1) + convert_like(transform.scale, center), -1, axis
    )
    total = first = second = 0 * center
    for node in LOG_PRECISION_NODES.tolist():
        log_precision = node * xp.sqrt(2 / degrees)
        weight = xp.exp(0.5 * degrees * (log_precision + 1 - xp.exp(log_precision)))
        mean, variance = transform.compute_moments(
            location, scale * xp.exp(-log_precision / 2), axis
        )
        deviation = (mean - center) / unit
        total, first = total + weight, first + weight * deviation
        second = second + weight * (variance + deviation**2)
    return center + unit * first / total, second / total - (first / total) ** 2
