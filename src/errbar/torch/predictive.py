"""The predictive distribution of a module with an output for each pixel, token or time step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from errbar.backends.torch.inputs import as_tensor
from errbar.backends.torch.output_format import OutputFormat
from errbar.errors import ErrbarError
from errbar.predictive.base import Predictive, RandomState, Scores, squeeze_targets

STATISTICS = frozenset(
    [
        "mean",
        "std",
        "epistemic_std",
        "aleatoric_std",
        "probs",
        "label",
        "entropy",
        "epistemic",
        "aleatoric",
    ]
)
FUNCTIONS_OF_TARGETS = frozenset(["cdf", "sf", "crps", "is_correct"])
SCORES = frozenset(["compute_mse", "compute_reliability"])


@dataclass(frozen=True, eq=False, repr=False)
class PositionPredictive(Predictive):
    """A distribution for each position of each row, with the members of its `flat` distribution.

    Results have the shape (rows, *positions), with any axis of classes or targets where the module
    has it. Arguments named `y` follow the conventions of the training targets. Scores average over
    the positions that have all their targets; other results are NaN where a target is missing.

    Attributes:
        build_flat: Returns the distribution of the observations under a boolean mask, or of all
            of them for None.
        mask: (rows, *positions), where a row may be the only position: False where a batch was
            shorter than the longest one.
        output_format: The axes of the outputs, and the conventions of the targets.
    """

    build_flat: Callable[[np.ndarray | None], Predictive]
    mask: np.ndarray
    output_format: OutputFormat

    @cached_property
    def flat(self) -> Any:
        """The distribution with one row for each position in `mask`, in row-major order."""
        return self.build_flat(None).with_calibration(self.calibration)

    def __len__(self) -> int:
        return len(self.mask)

    def __repr__(self) -> str:
        return f"<Predictive for {len(self):,} row(s) of {self.mask.shape[1:]} positions>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("flat", "mask"):
            raise AttributeError(name)
        if name in STATISTICS:
            return self._restore_axes(getattr(self.flat, name))
        if name in FUNCTIONS_OF_TARGETS and hasattr(self.flat, name):
            return lambda y: self._evaluate_at(name, y)
        if name in SCORES and hasattr(self.flat, name):
            return lambda y, *arguments: self._compute_score(name, y, *arguments)
        if name == "shape":
            return self.mean.shape
        if name == "classes" or self.mask.ndim == 1:
            return getattr(self.flat, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def log_prob(self, y: ArrayLike) -> np.ndarray:
        return self._evaluate_at("log_prob", y)

    def joint_log_prob(self, y: ArrayLike) -> np.ndarray:
        """Return the log-density (rows, *positions), joint over the targets of each position."""
        return self._evaluate_at("joint_log_prob", y)

    def level_of(self, y: ArrayLike) -> np.ndarray:
        return self._evaluate_at("level_of", y)

    def sample(self, count: int = 1, random_state: RandomState = None) -> np.ndarray:
        """Return `count` outcomes along a new first axis. Positions are sampled independently."""
        return self._restore_axes(self.flat.sample(count, random_state), 1)

    def quantile(self, probability: ArrayLike) -> np.ndarray:
        """Return the quantiles at `probability`, whose axes come first."""
        return self._restore_axes(self.flat.quantile(probability), np.ndim(probability))

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, ...]:
        """Return the lower and upper bounds of each position's interval at `level`."""
        return tuple(map(self._restore_axes, self.flat.interval(level)))

    def predict_set(self, level: float = 0.9) -> np.ndarray:
        """Return whether each class is in each position's prediction set at `level`."""
        return self._restore_axes(self.flat.predict_set(level))

    def compute_scores(self, y: ArrayLike, threshold: ArrayLike | None, level: float) -> Scores:
        return self._compute_score("compute_scores", y, threshold, level)

    def compute_brier_score(self, y: ArrayLike, threshold: ArrayLike | None = None) -> float:
        return self._compute_score("compute_brier_score", y, threshold)

    def compute_nll(self, y: ArrayLike) -> float:
        """Return the negative log-likelihood of `y`, in nats per position."""
        return float(-np.nanmean(self.joint_log_prob(y)))

    def compute_coverage(self, y: ArrayLike, levels: ArrayLike) -> np.ndarray:
        return self._compute_score("compute_coverage", y, levels)

    def compute_calibration_error(self, y: ArrayLike) -> float:
        return self._compute_score("compute_calibration_error", y)

    def _flatten_targets(self, y: ArrayLike) -> np.ndarray:
        """Return `y` as (observations, targets), with NaN for a missing target."""
        values = as_tensor(y, "targets").detach().cpu().double()
        targets = self.output_format.arrange_targets(values).numpy()
        if targets.shape[:-1] != self.mask.shape:
            raise ErrbarError(
                f"Expected targets at positions {self.mask.shape}, not {targets.shape[:-1]}."
            )
        if targets.shape[-1] > 1 and not getattr(self.flat, "is_multilabel", True):
            raise ErrbarError(
                "A class distribution is scored against class indices, not soft labels."
            )
        return targets[self.mask]

    def _evaluate_at(self, method_name: str, y: ArrayLike) -> np.ndarray:
        if np.isscalar(y):
            return self._restore_axes(getattr(self.flat, method_name)(y))
        targets = self._flatten_targets(y)
        is_missing = np.isnan(targets)
        results = getattr(self.flat, method_name)(squeeze_targets(np.where(is_missing, 0, targets)))
        results = results.reshape(len(targets), -1)
        if results.shape[1] == 1:
            is_missing = is_missing.any(axis=1, keepdims=True)
        return self._restore_axes(squeeze_targets(np.where(is_missing, np.nan, results)))

    def _compute_score(self, method_name: str, y: ArrayLike, *arguments: Any) -> Any:
        targets = self._flatten_targets(y)
        is_observed = ~np.isnan(targets).any(axis=1)
        if not is_observed.any():
            raise ErrbarError("There are no targets to score: all are NaN or ignore_index.")
        dist = self.flat
        if not is_observed.all():
            dist = self.build_flat(is_observed).with_calibration(self.calibration)
        return getattr(dist, method_name)(squeeze_targets(targets[is_observed]), *arguments)

    def _restore_axes(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """Expand the observation `axis` of `values` to rows and positions."""
        leading, trailing = values.shape[:axis], values.shape[axis + 1 :]
        shape = (*leading, *self.mask.shape, *trailing)
        if self.mask.all():
            restored = values.reshape(shape)
        else:
            restored = np.full(shape, {"f": np.nan, "b": False}.get(values.dtype.kind, -1))
            restored[(slice(None),) * axis + (self.mask,)] = values
        if not trailing:
            return restored
        output_axis = self.output_format.output_axis or -1
        return np.moveaxis(restored, -len(trailing), output_axis + 1 - len(trailing))
