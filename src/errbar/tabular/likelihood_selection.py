"""Selection of a table's likelihood and target transform from the settings and the rows."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from errbar.errors import ErrbarError
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.hurdle import Hurdle
from errbar.likelihoods.location_scale import LocationScaleLikelihood
from errbar.likelihoods.mixture import Mixture
from errbar.likelihoods.negative_binomial import NegativeBinomial
from errbar.likelihoods.ordinal import Ordinal, has_float32_resolution
from errbar.likelihoods.registry import get_likelihood_class
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.regression import RegressionPredictive
from errbar.predictive.transform import Bound, TargetTransform
from errbar.tabular.bound_selection import (
    MAX_PILOT_ROW_COUNT,
    LinearPilot,
    is_nonnegative,
    select_warp,
)
from errbar.tabular.levels import find_lattice_step, find_unseen_levels
from errbar.tabular.standardization import compute_mean_and_std

Limits = tuple[float | None, float | None]

MAX_ORDINAL_LEVEL_COUNT = 20
MIN_ROWS_PER_LEVEL = 8
MAX_MEDIAN_COUNT = 20
"""Larger counts are modeled by a density, whose noise is more flexible."""
MIN_DISPERSION_RATIO = 0.75
"""The negative binomial cannot fit a variance below this multiple of the mean."""
MAX_FREQUENCY_DIVERGENCE = 0.02
"""In nats per row: the misfit of the frequencies of the counts that causes a second fit."""
MIN_HURDLE_FRACTION = 0.2
"""With fewer zeros before a gap, a component of the mixture models them as well."""
MIN_PILE_FRACTION = 0.02
"""The fraction of the rows on a bound from which their point mass is part of the likelihood."""


class TargetModel(NamedTuple):
    """A configured likelihood, and the transform of the targets that it receives."""

    likelihood: RegressionLikelihood
    transform: TargetTransform


@dataclass(frozen=True, eq=False)
class LikelihoodSelector:
    """The training rows and the user's settings that determine a `TargetModel`.

    Attributes:
        x: The features, (rows, features).
        y: The targets, (rows, targets).
        weight: The row weights, (rows,).
        bounds: The user's lower and upper bound of every target; either may be None.
        censoring: The codes, shaped like `y`; None if every value is exact.
        exposure: Shape (rows,), or None.
        infers_family: Whether the method chooses the support and the family.
    """

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    bounds: Limits
    censoring: np.ndarray | None
    exposure: np.ndarray | None
    infers_family: bool

    def select_model(self, name: str) -> TargetModel:
        """Return the model for the likelihood `name`, which may be "auto"."""
        if name == "auto" and self.exposure is not None:
            name = NegativeBinomial.name
        if name == "auto" and self.infers_family:
            return self._infer_model()
        cls = cast(type[RegressionLikelihood], get_likelihood_class(name, "regression"))
        for setting, is_supported in [
            ("censoring", cls.supports_censoring),
            ("exposure", cls.supports_exposure),
        ]:
            if getattr(self, setting) is not None and not is_supported:
                raise ErrbarError(f"The {cls.name} likelihood does not support {setting}.")
        if cls.standardizes_targets:
            return self._build_continuous(
                cast(type[LocationScaleLikelihood], cls), infers_bounds=False
            )
        if cls is Ordinal:
            return self._build_ordinal(extends_range=False)
        if self._has_own_bounds:
            raise ErrbarError(
                f"The {cls.name} likelihood has the lower bound 0 and no upper bound, not "
                f"bounds={self.bounds}."
            )
        return self._build_hurdle() if cls is Hurdle else self._build_unscaled(cls)

    def revise_count_model(self, dist: RegressionPredictive, y: np.ndarray) -> TargetModel | None:
        """Return a more flexible model if `dist`, a negative binomial fit, misfits its rows `y`."""
        if y.shape[1] > 1:
            return None
        y = y[:, 0]
        is_underdispersed = _is_underdispersed(np.mean((y - dist.mean) ** 2 / dist.mean), y)
        edges = np.unique(np.quantile(y, np.linspace(0, 0.999, 40), method="lower"))
        expected = np.diff(dist.cdf(edges[:, None] + 0 * y).mean(axis=1), prepend=0, append=1)
        actual = np.bincount(edges.searchsorted(y), minlength=len(expected)) / len(y)
        divergence = actual @ np.log((actual + 1e-12) / (expected.clip(0) + 1e-12))
        if not is_underdispersed and divergence < MAX_FREQUENCY_DIVERGENCE + len(edges) / len(y):
            return None
        if self._has_few_levels():
            return self._build_ordinal(extends_range=True)
        if not is_underdispersed and actual[0] > expected[0] and edges[0] == 0:
            return self._build_hurdle()
        return self._infer_continuous()

    @property
    def _has_own_bounds(self) -> bool:
        """Whether `bounds` says more than that the target is nonnegative."""
        return self.bounds not in ((None, None), (0, None))

    def _infer_model(self) -> TargetModel:
        is_exact = self.censoring is None
        if is_exact and not self._has_own_bounds and all(_is_count(self.x, y) for y in self.y.T):
            return self._build_unscaled(NegativeBinomial)
        if is_exact and self._has_few_levels():
            return self._build_ordinal(extends_range=True)
        return self._infer_continuous()

    def _infer_continuous(self) -> TargetModel:
        y, is_left_censored = self.y[:, 0], self.censoring is not None and self.censoring.min() < 0
        allows_hurdle = self.y.shape[1] == 1 and not (self._has_own_bounds or is_left_censored)
        if allows_hurdle and y.min() == 0 and is_nonnegative(y) and self._has_hurdle():
            return self._build_hurdle(allows_counts=False)
        model = self._build_continuous(Mixture, infers_bounds=True)
        return self._simplify_lognormal(model, np.ones(len(y), bool))

    def _simplify_lognormal(self, model: TargetModel, mask: np.ndarray) -> TargetModel:
        """Replace the mixture of `model` by one Gaussian, if the rows under `mask` are log-normal.

        On a log scale, components that the data leave unused would dominate the variance.
        """
        y, bounds = self.y[mask], model.transform.bounds
        if y.shape[1] > 1 or self.censoring is not None or len(bounds) != 1:
            return model
        is_log = bounds[0].value == 0 and bounds[0].sign * bounds[0].width > np.median(y) > 0
        if is_log and LinearPilot(self.x[mask], y[:, 0]).has_lognormal_residuals():
            return model._replace(likelihood=Heteroscedastic.from_targets(y))
        return model

    def _has_hurdle(self) -> bool:
        """Return whether the zeros of the one target are apart from its positive values.

        Otherwise they are the values below zero of one latent variable, as in a Tobit model.
        """
        positive, zero_fraction = self.y[self.y > 0] / self.y.max(), np.mean(self.y == 0)
        has_gap = np.quantile(positive, 0.05) > positive.std() / 3
        is_apart = zero_fraction > 0.5 or (has_gap and zero_fraction >= MIN_HURDLE_FRACTION)
        return len(positive) > 1 and bool(is_apart or self._select_warp(Bound(0, 1, 0.0)))

    def _select_warp(self, bound: Bound, max_width: float = math.inf) -> Bound | None:
        """Apply `select_warp` to the rows that are not on `bound`."""
        y = self.y[:, bound.target]
        rows = np.flatnonzero(y != bound.value)
        rows = rows[:: len(rows) // MAX_PILOT_ROW_COUNT + 1]
        codes = None if self.censoring is None else self.censoring[rows, bound.target]
        return select_warp(self.x[rows], y[rows], bound, max_width, codes)

    def _select_positive_bound(self, target: int) -> Bound:
        """Return a bound at zero with no point mass. The data is linear unless a warp gains."""
        y = self.y[:, target]
        return self._select_warp(Bound(target, 1, 0.0)) or Bound(
            target, 1, 0.0, float(y[y > 0].min())
        )

    def _has_few_levels(self) -> bool:
        levels, counts = np.unique(self.y[:, 0], return_counts=True)
        max_count = min(MAX_ORDINAL_LEVEL_COUNT, len(self.y) / MIN_ROWS_PER_LEVEL)
        if self.y.shape[1] > 1 or not 2 <= len(levels) <= max_count:
            return False
        # Off a lattice, unseen values cannot be listed, so none may be likely.
        is_complete = find_lattice_step(levels) is not None or counts.min() >= MIN_ROWS_PER_LEVEL
        return is_complete and has_float32_resolution(levels)

    def _build_unscaled(self, cls: type[RegressionLikelihood]) -> TargetModel:
        cls(self.y.shape[1]).validate_targets(self.y)
        likelihood = cls.from_targets(
            self.y / (1 if self.exposure is None else self.exposure.mean())
        )
        return TargetModel(likelihood, TargetTransform.create_identity(self.y.shape[1]))

    def _build_ordinal(self, extends_range: bool) -> TargetModel:
        likelihood = Ordinal.from_targets(self.y)
        likelihood.validate_targets(self.y)
        levels, (low, high) = np.array(likelihood.levels), self.bounds
        if low is None:
            low = (0 if levels[0] >= 0 else -math.inf) if extends_range else levels[0]
        if high is None:
            high = math.inf if extends_range else levels[-1]
        unseen = tuple(find_unseen_levels(levels, low, high).tolist())
        return TargetModel(replace(likelihood, unseen=unseen), TargetTransform.create_identity(1))

    def _build_hurdle(self, allows_counts: bool = True) -> TargetModel:
        Hurdle().validate_targets(self.y)
        if self.censoring is not None and self.censoring.min() < 0:
            raise ErrbarError("The hurdle likelihood does not support left censoring; use bounds.")
        model = TargetModel(Hurdle.from_targets(self.y), TargetTransform.create_identity(1))
        is_positive = self.y[:, 0] > 0
        y = self.y[is_positive]
        is_count = not (y % 1).any() and np.median(y) <= MAX_MEDIAN_COUNT
        if allows_counts and is_count and self.censoring is None:
            positive = model._replace(
                likelihood=replace(NegativeBinomial.from_targets(y - 1), minimum=1)
            )
        elif self.infers_family:
            bounds = (self._select_positive_bound(0),)
            likelihood = replace(Mixture.from_targets(y), is_censored=self.censoring is not None)
            positive = TargetModel(likelihood, fit_transform(y, self.weight[is_positive], bounds))
            positive = self._simplify_lognormal(positive, is_positive)
        else:
            return model
        return positive._replace(
            likelihood=Hurdle.from_positive_part(positive.likelihood, is_positive)
        )

    def _build_continuous(
        self, cls: type[LocationScaleLikelihood], infers_bounds: bool
    ) -> TargetModel:
        bounds = tuple(
            bound
            for index in range(self.y.shape[1])
            for bound in self._select_bounds(index, infers_bounds)
        )
        transform = fit_transform(self.y, self.weight, bounds)
        is_piled = np.mean(transform.find_atoms(self.y) != 0, axis=0).max() >= MIN_PILE_FRACTION
        is_censored = bool(is_piled) or self.censoring is not None
        return TargetModel(replace(cls.from_targets(self.y), is_censored=is_censored), transform)

    def _select_bounds(self, target: int, infers_bounds: bool) -> list[Bound]:
        """Return the bounds of one target. Only a bound without rows on it can be approached."""
        y, (low, high), bounds = self.y[:, target], self.bounds, []
        # Half of the range each, so that the exponential regions cannot overlap.
        max_width = math.inf if low is None or high is None else (high - low) / 2
        for sign, value in ((1, low), (-1, high)):
            if value is not None:
                bound = Bound(target, sign, value)
                is_open = self.infers_family and not (y == value).any()
                bounds.append((is_open and self._select_warp(bound, max_width)) or bound)
        if low is None and high is None and infers_bounds and is_nonnegative(y):
            bounds.append(self._select_positive_bound(target) if y.min() else Bound(target, 1, 0.0))
        return bounds


def fit_transform(
    y: np.ndarray, weight: np.ndarray, bounds: tuple[Bound, ...] = ()
) -> TargetTransform:
    """Return the transform that standardizes the targets `y` (rows, targets) within `bounds`."""
    latent = TargetTransform.create_identity(y.shape[1], bounds).to_latent(y)
    mean, std, extent = compute_mean_and_std(latent, weight)
    return TargetTransform(mean, np.where(std > 0, std, 1e-3 * extent), bounds)


def validate_bounds(bounds: Any, y: np.ndarray) -> Limits:
    """Return `bounds` as finite floats or None, after checking that they contain `y`."""
    try:
        low, high = (
            None if v is None or math.isinf(v) else float(v)
            for v in ((None, None) if bounds is None else bounds)
        )
    except (TypeError, ValueError):
        raise ErrbarError(f"bounds must be (low, high), numbers or None, not {bounds!r}.") from None
    limits = -math.inf if low is None else low, math.inf if high is None else high
    if not limits[0] < limits[1]:
        raise ErrbarError(f"The lower bound must be below the upper one, but bounds={bounds!r}.")
    if (is_outside := (y < limits[0]) | (y > limits[1])).any():
        raise ErrbarError(
            f"{is_outside.sum():,} target(s), such as {y[is_outside][0]:g}, lie outside "
            f"bounds={bounds!r}."
        )
    return low, high


def _is_count(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y` (rows,) resembles counts: small, skewed and not underdispersed."""
    if not 0 <= y.min() <= 2 or (y % 1).any() or y.max() < 2 or np.median(y) > MAX_MEDIAN_COUNT:
        return False
    # On a scale with a ceiling, the frequencies do not decay towards the largest value.
    max_top_count = max(0.01 * len(y), 3, np.sum(y == y.max() - 1) / 3)
    has_tail = np.sum(y == y.max()) <= max_top_count and np.mean((y - y.mean()) ** 3) > 0
    if not has_tail or np.gcd.reduce(np.minimum(y, 1e15).astype(np.int64)) > 1:
        return False
    pilot = LinearPilot(x, y)
    return not _is_underdispersed(pilot.compute_residual_std(pilot.y) ** 2 / y.mean(), pilot.y)


def _is_underdispersed(ratio: float, y: np.ndarray) -> bool:
    """Return whether `ratio`, of the variance of the counts `y` to their mean, is too low.

    The margin is two standard errors of that ratio for Poisson counts.
    """
    return bool(ratio < MIN_DISPERSION_RATIO - 2 * ratio * math.sqrt((2 + 1 / y.mean()) / len(y)))
