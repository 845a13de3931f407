"""A `Predictive` for the distributions that other libraries' regressors return."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.evaluation.quadrature import build_probability_grid
from errbar.predictive.base import Predictive, RandomState, Scores
from errbar.predictive.censored_scores import compute_pit_calibration_error, draw_pit
from errbar.predictive.metrics import adjust_thresholds
from errbar.utils.batching import split_into_chunks

REQUIRED_METHODS = ("cdf", "ppf", "mean", "std")
CRPS_LEVELS, CRPS_WEIGHTS = build_probability_grid(401, 5.0)
MAX_QUANTILE_COUNT = 2**20
"""The approximate number of quantiles that `crps` holds in memory."""


@dataclass(frozen=True, eq=False, repr=False)
class ScipyPredictive(Predictive):
    """Independent distributions of each row and target, with `RegressionPredictive`'s names.

    Attributes:
        frozen: A frozen `scipy.stats` distribution, or an object with its methods, such as
            NGBoost's. Its parameters have the shape (rows,) or (rows, targets).
    """

    frozen: Any

    def __post_init__(self) -> None:
        has_density = hasattr(self.frozen, "logpdf") or hasattr(self.frozen, "logpmf")
        missing = [name for name in REQUIRED_METHODS if not hasattr(self.frozen, name)]
        if missing := missing + ["logpdf"] * (not has_density):
            raise ErrbarError(
                f"The predictive distribution, a {type(self.frozen).__name__}, must have the "
                f"methods of a frozen scipy.stats distribution, but lacks {', '.join(missing)}."
            )

    def __len__(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows,) or (rows, targets)."""
        return self.mean.shape

    @property
    def has_atoms(self) -> bool:
        """Whether the distribution is discrete."""
        return not hasattr(self.frozen, "logpdf")

    @cached_property
    def mean(self) -> np.ndarray:
        """The predictive mean, (rows,) or (rows, targets)."""
        return np.asarray(self.frozen.mean(), float)

    @cached_property
    def std(self) -> np.ndarray:
        """The total standard deviation, shaped like `mean`."""
        return np.asarray(self.frozen.std(), float)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of a value of at most `y`."""
        return self.frozen.cdf(y)

    def sf(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of exceeding `y`."""
        return self.frozen.sf(y) if hasattr(self.frozen, "sf") else 1 - self.cdf(y)

    def point_mass(self, y: ArrayLike) -> np.ndarray:
        """Return the probability of exactly `y`."""
        return np.exp(self.log_prob(y)) if self.has_atoms else np.zeros(self.shape)

    def pit(self, y: ArrayLike, random_state: RandomState = 0) -> np.ndarray:
        """Return the probability integral transform of `y`, randomized at a point mass."""
        cdf = self.cdf(y)
        return draw_pit(cdf - self.point_mass(y), cdf, random_state)

    def quantile(self, probability: ArrayLike) -> np.ndarray:
        """Return the quantiles at `probability`, whose axes precede those of `mean`."""
        levels = np.asarray(probability, float)
        return self.frozen.ppf(levels.reshape(levels.shape + (1,) * self.mean.ndim))

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds of the central interval at `level`."""
        return tuple(self.quantile([(1 - level) / 2, (1 + level) / 2]))

    def crps(self, y: np.ndarray) -> np.ndarray:
        """Return the CRPS of `y`: twice the integral of the pinball loss over the levels."""
        total, chunk_size = np.zeros(self.mean.shape), 1 + MAX_QUANTILE_COUNT // self.mean.size
        for nodes in split_into_chunks(len(CRPS_LEVELS), chunk_size):
            errors = np.moveaxis(y - self.quantile(CRPS_LEVELS[nodes]), 0, -1)
            total += 2 * (errors * (CRPS_LEVELS[nodes] - (errors < 0))) @ CRPS_WEIGHTS[nodes]
        return total

    def log_prob(self, y: ArrayLike) -> np.ndarray:
        return self.frozen.logpmf(y) if self.has_atoms else self.frozen.logpdf(y)

    def joint_log_prob(self, y: ArrayLike) -> np.ndarray:
        return self.log_prob(y).reshape(len(self), -1).sum(axis=1)

    def level_of(self, y: ArrayLike) -> np.ndarray:
        cdf = self.cdf(y)
        return np.maximum(1 - 2 * cdf, 2 * (cdf - self.point_mass(y)) - 1).clip(min=0)

    def compute_calibration_error(self, y: ArrayLike) -> float:
        return compute_pit_calibration_error(self.pit(y))

    def sample(self, count: int = 1, random_state: RandomState = None) -> np.ndarray:
        levels = np.random.default_rng(random_state).random((count, *self.mean.shape))
        return self.frozen.ppf(levels)

    def compute_scores(self, y: ArrayLike, threshold: ArrayLike | None, level: float) -> Scores:
        y = np.asarray(y, float)
        if y.shape != self.mean.shape:
            raise ErrbarError(f"The predictions have the shape {self.mean.shape}, not {y.shape}.")
        return {
            "rmse": float(np.sqrt(np.mean((y - self.mean) ** 2, axis=0)).mean()),
            "nll": self.compute_nll(y),
            "crps": float(self.crps(y).mean()),
            "calibration_error": self.compute_calibration_error(y),
            "coverage": float(self.compute_coverage(y, level)),
            "brier": self.compute_brier_score(y, threshold),
        }

    def compute_brier_score(self, y: ArrayLike, threshold: ArrayLike | None = None) -> float:
        y = np.asarray(y, float)
        thresholds = np.broadcast_to(
            np.median(y, axis=0) if threshold is None else threshold, y.shape
        )
        columns = map(adjust_thresholds, np.atleast_2d(y.T), np.atleast_2d(thresholds.T))
        boundaries = np.column_stack(list(columns)).reshape(y.shape)
        return float(np.mean((self.cdf(boundaries) - (y <= thresholds)) ** 2))
