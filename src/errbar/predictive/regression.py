"""The predictive distribution of numeric targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.predictive.base import Predictive, RandomState, Scores, squeeze_targets, validate_level
from errbar.predictive.calibration import ConformalCalibration, optimize_factors
from errbar.predictive.censored_scores import draw_pit
from errbar.predictive.chunks import OutputChunks, Outputs
from errbar.predictive.families.base import Adjustments, RegressionModel, RowDistributions
from errbar.predictive.metrics import COVERAGE_LEVELS, adjust_thresholds
from errbar.predictive.transform import TargetTransform
from errbar.utils.parallel import Result
from errbar.utils.validation import validate_integer

MAX_SCALE_FACTOR_ROW_COUNT = 5000
"""Enough rows to estimate the scale factor to 1%. The conformal scores use every row."""


@dataclass(frozen=True, eq=False, repr=False)
class RegressionPredictive(Predictive):
    """A mixture over posterior samples for each row and target, evaluated on demand.

    Results have the shape `shape`: (rows,) for one target and (rows, targets) for several. `y`
    broadcasts against it, so it may be a scalar, or a grid of values along leading axes.

    Attributes:
        likelihood: Converts the outputs to distributions, and applies the fields below.
        chunks: The posterior's outputs, with imputed inputs as further samples.
        transform: The transform that was applied to the training targets.
        exposure: The factor (rows,) on the mean of a count; None (the default) for 1.
        calibration: The scale factor and conformal scores; None (the default) for none. The scores
            affect only `interval` and `level_of`.
    """

    likelihood: RegressionModel
    chunks: OutputChunks
    transform: TargetTransform
    exposure: np.ndarray | None = None
    calibration: ConformalCalibration | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return self.chunks.row_count

    def __repr__(self) -> str:
        return f"<Predictive of {self.likelihood.target_count} target(s) for {len(self):,} row(s)>"

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows,) for one target, and (rows, targets) for several."""
        return (len(self), self.likelihood.target_count)[: 1 + (self.likelihood.target_count > 1)]

    @property
    def is_discrete(self) -> bool:
        """Whether all of the probability lies on point masses, as for counts and ratings."""
        return self._first_distributions.is_discrete

    @property
    def has_atoms(self) -> bool:
        """Whether any value has a point mass."""
        return self._first_distributions.has_atoms

    @cached_property
    def mean(self) -> np.ndarray:
        """The predictive mean."""
        if "_moments" in vars(self):  # Avoids a second pass over the rows.
            return self._moments[0].copy()
        if self.transform.bounds or not self.likelihood.has_identity_link:
            return squeeze_targets(self._map_chunks(lambda _, each: each.compute_mean()))

        def average_outputs(_: slice, outputs: Outputs) -> np.ndarray:
            average = outputs.values[..., : self.likelihood.target_count].mean(axis=0, dtype=float)
            return self.likelihood.compute_target_means(average, outputs.noise, self.transform)

        return squeeze_targets(np.concatenate(self.chunks.map(average_outputs)))

    @cached_property
    def std(self) -> np.ndarray:
        """The total standard deviation: std² = epistemic_std² + aleatoric_std²."""
        return np.hypot(self._moments[1], self._moments[2])

    @cached_property
    def epistemic_std(self) -> np.ndarray:
        """The standard deviation of the mean between posterior samples, which more data reduces."""
        return self._moments[1].copy()

    @cached_property
    def aleatoric_std(self) -> np.ndarray:
        """The standard deviation of the observation noise."""
        return self._moments[2].copy()

    def log_prob(self, y: ArrayLike) -> np.ndarray:
        """Return the log-probability of `y` on a point mass, and the log-density elsewhere."""
        return self._evaluate_each(y, lambda each, y: each.compute_log_prob(y))

    def joint_log_prob(self, y: ArrayLike) -> np.ndarray:
        joint = self._evaluate_each(y, lambda each, y: each.compute_joint_log_prob(y))
        return joint[..., 0] if self.likelihood.target_count > 1 else joint

    def point_mass(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of exactly `y`."""
        return self._evaluate_each(y, lambda each, y: each.compute_point_mass(y))

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of a value of at most `y`."""
        return self._evaluate_at(y, lambda each, y: each.compute_cdf(y))

    def sf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of exceeding `y`. Unlike 1 − cdf, it is accurate in the tail."""
        return self._evaluate_at(y, lambda each, y: each.compute_cdf(y, upper=True))

    def pit(self, y: ArrayLike, random_state: RandomState = 0) -> np.ndarray:
        """Return the probability integral transform of `y`, which is uniform if calibrated.

        On a point mass, it is drawn uniformly within the jump of `cdf`, seeded by `random_state`.
        """
        cdf = self.cdf(y)
        if not self.has_atoms:
            return cdf
        return draw_pit(np.maximum(cdf - self.point_mass(y), 0), cdf, random_state)

    def crps(self, y: ArrayLike) -> np.ndarray:
        """Return the continuous ranked probability score of `y`, in the targets' units."""
        return self._evaluate_at(y, lambda each, y: each.compute_crps(y))

    def quantile(self, probability: ArrayLike) -> np.ndarray:
        """Return the quantiles at `probability` in [0, 1]. An array's axes precede `shape`."""
        probabilities = np.asarray(probability, float)
        if not np.all((probabilities >= 0) & (probabilities <= 1)):
            raise ErrbarError(f"probability must lie between 0 and 1, not {probability!r}.")

        def solve_chunk(rows: slice, each: RowDistributions) -> np.ndarray:
            quantiles = [each.compute_quantile(p) for p in probabilities.ravel().tolist()]
            return np.reshape(quantiles, (len(quantiles), rows.stop - rows.start, target_count))

        target_count = self.likelihood.target_count
        return self._map_chunks(solve_chunk).reshape(probabilities.shape + self.shape)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds of the interval at `level`, 0.9 by default.

        The interval is central, or split-conformal if the distribution is calibrated.
        """
        validate_level(level)
        if self.calibration is None:
            return tuple(self.quantile([(1 - level) / 2, (1 + level) / 2]))
        scores = self.calibration.scores
        rank = max(math.ceil((len(scores) + 1) * level - 1e-9), 1)
        if rank > len(scores):
            min_row_count = math.ceil(level / (1 - level) - 1e-9)
            raise ErrbarError(
                f"A {100 * level:g}% interval needs at least {min_row_count:,} calibration rows; "
                f"this model was calibrated on {len(scores):,}."
            )
        bounds = self._map_chunks(lambda _, each: each.compute_conformal_interval(scores[rank - 1]))
        return tuple(squeeze_targets(bounds))

    def level_of(self, y: ArrayLike) -> np.ndarray:
        if self.calibration is None:
            return self._evaluate_each(y, lambda each, y: each.compute_central_level(y))
        scores = self.calibration.scores
        ranks = list(map(np.searchsorted, scores.T, self._compute_conformal_scores(y).T))
        return squeeze_targets(np.stack(ranks, axis=-1) / (len(scores) + 1))

    def sample(self, count: int = 1, random_state: RandomState = None) -> np.ndarray:
        validate_integer("count", count, minimum=0)
        seed = np.random.default_rng(random_state).integers(2**63)

        def sample_chunk(rows: slice, each: RowDistributions) -> np.ndarray:
            return each.sample(count, np.random.default_rng([seed, rows.start]))

        return squeeze_targets(self._map_chunks(sample_chunk))

    def in_pieces(self, function: Callable[[slice, Self], Result]) -> list[Result]:
        """Return `function(rows, dist)` for each chunk: a slice of rows and their distribution.

        The networks run once per row, however many quantities `function` computes.
        """

        def process_chunk(rows: slice, outputs: Outputs) -> Result:
            chunks = OutputChunks.from_outputs(outputs, first_size=rows.stop + 1)
            return function(rows, self._select_rows(rows, chunks))

        return self.chunks.map(process_chunk)

    def compute_mse(self, y: ArrayLike) -> np.ndarray:
        """Return each target's mean squared error of `mean` against `y`."""
        return np.mean((self._validate_targets(y) - self.mean) ** 2, axis=0)

    def compute_scores(self, y: ArrayLike, threshold: ArrayLike | None, level: float) -> Scores:
        targets = self._validate_targets(y)
        events = self._define_event(targets, threshold)

        def sum_scores(rows: slice, dist: Self) -> np.ndarray:
            y = targets[rows]
            brier = np.mean((dist.compute_exceedance(*events[:2, rows]) - events[2, rows]) ** 2)
            means = dist.compute_nll(y), dist.crps(y).mean(), brier
            coverages = dist.compute_coverage(y, [level, *COVERAGE_LEVELS])
            if dist.has_atoms:
                coverages[1:] = dist._compute_randomized_coverage(y, rows.start)
            return len(dist) * np.hstack([means, coverages, dist.compute_mse(y)])

        means = np.sum(self.in_pieces(sum_scores), axis=0) / len(self)
        (nll, crps, brier, coverage), curve, mse = np.split(means, [4, 4 + len(COVERAGE_LEVELS)])
        return {
            "rmse": float(np.sqrt(mse).mean()),
            "nll": float(nll),
            "crps": float(crps),
            "calibration_error": float(np.mean(abs(curve - COVERAGE_LEVELS))),
            "coverage": float(coverage),
            "brier": float(brier),
        }

    def compute_calibration_error(self, y: ArrayLike) -> float:
        if not self.has_atoms:
            return super().compute_calibration_error(y)
        targets = self._validate_targets(y)
        sums = self.in_pieces(
            lambda rows, dist: (
                len(dist) * dist._compute_randomized_coverage(targets[rows], rows.start)
            )
        )
        return float(np.mean(abs(np.sum(sums, axis=0) / len(self) - COVERAGE_LEVELS)))

    def compute_brier_score(self, y: ArrayLike, threshold: ArrayLike | None = None) -> float:
        events = self._define_event(self._validate_targets(y), threshold)
        return float(np.mean((self.compute_exceedance(*events[:2]) - events[2]) ** 2))

    def _compute_randomized_coverage(self, y: np.ndarray, seed: int) -> np.ndarray:
        """Return the coverage at `COVERAGE_LEVELS` of intervals that split point masses."""
        levels = abs(2 * self.pit(y, seed) - 1).reshape(-1, 1)
        return np.mean(levels < COVERAGE_LEVELS, axis=0)

    def compute_exceedance(self, thresholds: np.ndarray, adjusted: np.ndarray) -> np.ndarray:
        """Return P(y > threshold). Only a density needs the `adjusted` threshold."""
        is_exact = self.is_discrete or (self.has_atoms and self.point_mass(thresholds) > 0)
        return self.sf(np.where(is_exact, thresholds, adjusted))

    def _define_event(self, y: np.ndarray, threshold: ArrayLike | None) -> np.ndarray:
        """Stack the thresholds, their continuity corrections, and whether `y` exceeds them."""
        threshold = np.median(y, axis=0) if threshold is None else np.squeeze(threshold)
        thresholds = np.broadcast_to(np.asarray(threshold, float), self.shape)
        columns = map(adjust_thresholds, np.atleast_2d(y.T), np.atleast_2d(thresholds.T))
        return np.stack(
            [thresholds, np.column_stack(list(columns)).reshape(self.shape), y > thresholds]
        )

    @classmethod
    def _fit_calibration(
        cls, folds: Sequence[tuple[Self, ArrayLike]], class_conditional: bool
    ) -> ConformalCalibration:
        if class_conditional:
            raise ErrbarError("`class_conditional` is for classification, not regression.")
        subsets, max_row_count = [], MAX_SCALE_FACTOR_ROW_COUNT / len(folds)
        for dist, y in folds:
            targets = dist._broadcast_targets(y)
            if targets.ndim != 2 or not np.isfinite(targets).all():
                raise ErrbarError(f"Calibration needs finite targets shaped {dist.shape}.")
            mask = np.random.default_rng(0).permutation(len(dist)) < max_row_count
            subset = dist._select_rows(mask, dist.chunks.take_rows(mask))
            # A target outside the support has zero density at every factor.
            in_support = np.isfinite(subset.log_prob(targets[mask])).reshape(targets[mask].shape)
            subsets.append((subset, targets[mask], in_support))

        def compute_log_likelihood(factors: np.ndarray) -> np.ndarray:
            calibration, total = ConformalCalibration(factors, np.empty(0)), np.zeros(len(factors))
            for dist, y, in_support in subsets:
                log_probs = dist.with_calibration(calibration).log_prob(y)
                total += np.sum(log_probs.reshape(y.shape), axis=0, where=in_support)
            return total

        factors = optimize_factors(compute_log_likelihood, targets.shape[1])
        scaling = ConformalCalibration(factors, np.empty(0))
        scores = [dist.with_calibration(scaling)._compute_conformal_scores(y) for dist, y in folds]
        return ConformalCalibration(factors, np.sort(np.concatenate(scores), axis=0))

    def _compute_conformal_scores(self, y: ArrayLike) -> np.ndarray:
        """Return the conformal scores (rows, targets) of `y`."""
        values = self._broadcast_targets(y)
        return self._map_chunks(
            lambda rows, each: each.compute_conformal_scores(values[..., rows, :])
        )

    def _broadcast_targets(self, y: ArrayLike) -> np.ndarray:
        """Return `y` as floats shaped (..., rows, targets)."""
        try:
            values = np.asarray(y, float)
        except (TypeError, ValueError) as error:
            raise ErrbarError(f"The targets must be numbers: {error}") from error
        shape = (len(self), self.likelihood.target_count)
        if shape[1] == 1 and values.shape != shape:
            values = values[..., None]
        try:
            return np.broadcast_to(values, values.shape[:-2] + shape)
        except ValueError:
            if shape[0] == 1 and values.shape[-1] == shape[1]:
                return values[..., None, :]
            raise ErrbarError(f"Expected targets shaped {self.shape}, not {np.shape(y)}.") from None

    def _validate_targets(self, y: ArrayLike) -> np.ndarray:
        """Return `y` as floats shaped `shape`, or raise if it has leading axes."""
        values = self._broadcast_targets(y)
        if values.ndim != 2:
            raise ErrbarError(f"Expected targets shaped {self.shape}, not {np.shape(y)}.")
        return values.reshape(self.shape)

    @cached_property
    def _moments(self) -> np.ndarray:
        return squeeze_targets(self._map_chunks(lambda _, each: each.compute_moments()))

    def _evaluate_each(self, y: ArrayLike, function: Callable[..., np.ndarray]) -> np.ndarray:
        """As `_evaluate_at`, for a `function` that takes one point at a time."""

        def evaluate_points(each: RowDistributions, points: np.ndarray) -> np.ndarray:
            results = np.empty(points.shape)
            for index, point in enumerate(points):
                results[index] = function(each, point)
            return results

        return self._evaluate_at(y, evaluate_points)

    def _evaluate_at(self, y: ArrayLike, function: Callable[..., np.ndarray]) -> np.ndarray:
        """Return `function(distributions, points)` at `y`, whose leading axes are flattened."""
        values = self._broadcast_targets(y)
        points = values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:])
        results = self._map_chunks(lambda rows, each: function(each, points[:, rows]))
        return squeeze_targets(results.reshape(values.shape))

    def _map_chunks(self, function: Callable[[slice, RowDistributions], np.ndarray]) -> np.ndarray:
        """Concatenate each chunk's `function(rows, distributions)`, (..., rows, targets)."""
        if len(self.chunks.slices) == 1:
            return np.array(function(self.chunks.slices[0], self._first_distributions))
        results = self.chunks.map(lambda rows, out: function(rows, self._build_chunk(rows, out)))
        return np.concatenate(results, axis=-2)

    def _build_chunk(self, rows: slice, outputs: Outputs) -> RowDistributions:
        dist = self._select_rows(rows, self.chunks)
        adjustments = Adjustments(self.transform, self.calibration, dist.inflation, dist.exposure)
        return self.likelihood.build_distributions(outputs, adjustments)

    @cached_property
    def _first_distributions(self) -> RowDistributions:
        return self._build_chunk(self.chunks.slices[0], self.chunks.first)

    def _select_rows(self, rows: slice | np.ndarray, chunks: OutputChunks) -> Self:
        inflation = self.inflation and self.inflation.take_rows(rows)
        exposure = None if self.exposure is None else self.exposure[rows]
        return replace(self, chunks=chunks, exposure=exposure, inflation=inflation)
