"""The `Predictive` interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.predictive.calibration import Calibration
from errbar.predictive.inflation import OodInflation
from errbar.predictive.metrics import COVERAGE_LEVELS
from errbar.utils.validation import is_positive_number

RandomState = int | np.random.Generator | None
Scores = dict[str, float]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictive(ABC):
    """A distribution for each row, in the targets' units. `len` gives the row count.

    A subclass defines its own scores and calibration. Arguments named `y` hold targets or labels,
    shaped (rows,) for one target and (rows, targets) for several.

    Attributes:
        calibration: The correction fitted on held-out rows; None (the default) for none.
        inflation: Each row's out-of-distribution inflation; None (the default) for none.
    """

    calibration: Calibration | None = None
    inflation: OodInflation | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def log_prob(self, y: ArrayLike) -> np.ndarray:
        """Return the log-density or log-probability of each entry of `y`."""

    @abstractmethod
    def joint_log_prob(self, y: ArrayLike) -> np.ndarray:
        """Return the joint log-density or log-probability (rows,) of each row of `y`."""

    @abstractmethod
    def level_of(self, y: ArrayLike) -> np.ndarray:
        """Return the level above which the interval or prediction set contains each of `y`."""

    @abstractmethod
    def sample(self, count: int = 1, random_state: RandomState = None) -> np.ndarray:
        """Return independent outcomes for each row, (count, rows) or (count, rows, targets).

        Args:
            count: The number of outcomes per row; 1 by default.
            random_state: A seed or generator; None (the default) for an unseeded one.
        """

    @abstractmethod
    def compute_scores(self, y: ArrayLike, threshold: ArrayLike | None, level: float) -> Scores:
        """Return the result of `errbar.scores.score` for `y`, `threshold` and `level`."""

    @abstractmethod
    def compute_brier_score(self, y: ArrayLike, threshold: ArrayLike | None = None) -> float:
        """Return the result of `errbar.scores.brier` for `y` and `threshold`."""

    @classmethod
    def _fit_calibration(
        cls, folds: Sequence[tuple[Self, ArrayLike]], class_conditional: bool
    ) -> Calibration:
        """Implement `fit_pooled_calibration` for non-empty `folds` of this class."""
        raise ErrbarError(f"{cls.__name__} does not support calibration.")

    def compute_nll(self, y: ArrayLike) -> float:
        """Return the negative log-likelihood of `y`, in nats per row."""
        return float(-self.joint_log_prob(y).mean())

    def compute_coverage(self, y: ArrayLike, levels: ArrayLike) -> np.ndarray:
        """Return the fraction of `y` inside the interval or prediction set at each of `levels`."""
        min_levels = np.sort(self.level_of(y), axis=None)
        return np.searchsorted(min_levels, np.asarray(levels)) / len(min_levels)

    def compute_calibration_error(self, y: ArrayLike) -> float:
        """Return the mean |observed − nominal| coverage of `y` over `COVERAGE_LEVELS`."""
        return float(np.mean(abs(self.compute_coverage(y, COVERAGE_LEVELS) - COVERAGE_LEVELS)))

    def with_calibration(self, calibration: Calibration | None) -> Self:
        """Return a copy that applies `calibration` in place of any current one."""
        return replace(self, calibration=calibration)


def squeeze_targets(values: np.ndarray) -> np.ndarray:
    """Return `values` (..., targets) without the last axis if there is one target."""
    return values[..., 0] if values.shape[-1] == 1 else values


def validate_level(level: float) -> None:
    """Raise unless `level` is a number between 0 and 1."""
    if not (is_positive_number(level) and level < 1):
        raise ErrbarError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")


def fit_calibration(dist: Predictive, y: ArrayLike, class_conditional: bool = False) -> Calibration:
    """Fit a calibration of `dist` to held-out targets `y`, ignoring any that it already has."""
    return fit_pooled_calibration([(dist, y)], class_conditional)


def fit_pooled_calibration(
    folds: Sequence[tuple[Predictive, ArrayLike]], class_conditional: bool = False
) -> Calibration:
    """Fit one calibration to `folds`: pairs of a distribution and its held-out targets."""
    if not all(len(dist) for dist, _ in folds):
        raise ErrbarError("There are no rows to calibrate on.")
    return folds[0][0]._fit_calibration(folds, class_conditional)
