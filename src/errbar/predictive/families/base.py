"""The interface of a distribution family, and the algorithms that need only its CDF."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from errbar.predictive.calibration import ConformalCalibration
from errbar.predictive.chunks import Outputs
from errbar.predictive.inflation import OodInflation
from errbar.predictive.transform import TargetTransform
from errbar.utils.arrays import ArrayT

PANEL_PROBABILITIES = (1e-6, 1e-3, 0.02, 0.12, 0.35, 0.65, 0.88, 0.98, 0.999, 1 - 5e-5, 1 - 1e-6)
"""The quantiles between which the CRPS of a continuous distribution is integrated."""
PANEL_NODE_COUNT = 8


class Adjustments(NamedTuple):
    """Everything but the network's outputs that determines the distributions of a chunk.

    Attributes:
        transform: The transform that was applied to the training targets.
        calibration: The fitted calibration, or None (the default).
        inflation: The rows' out-of-distribution inflation, or None (the default).
        exposure: The factor (rows,) on the mean of a count, or None (the default) for 1.
    """

    transform: TargetTransform
    calibration: ConformalCalibration | None = None
    inflation: OodInflation | None = None
    exposure: np.ndarray | None = None


class RowDistributions(ABC):
    """One distribution for each row and target of a chunk, in the targets' units.

    Results have the shape (rows, targets). So has `y`, unless a method is said to take points:
    then `y` and the result are (points, rows, targets).
    """

    @property
    def is_discrete(self) -> bool:
        """Whether all of the probability lies on point masses."""
        return False

    @property
    def has_atoms(self) -> bool:
        """Whether there is any point mass."""
        return self.is_discrete

    @abstractmethod
    def compute_moments(self) -> np.ndarray:
        """Return the mean, the epistemic std and the aleatoric std, (3, rows, targets)."""

    @abstractmethod
    def compute_log_prob(self, y: np.ndarray) -> np.ndarray:
        """Return the log-probability where `y` is on a point mass, else the log-density."""

    @abstractmethod
    def compute_cdf(self, y: np.ndarray, *, upper: bool = False) -> np.ndarray:
        """Return P(Y ≤ y) at the points `y`, or P(Y > y) if `upper`."""

    @abstractmethod
    def compute_quantile(self, probability: np.ndarray | float) -> np.ndarray:
        """Return the minimum y with P(Y ≤ y) ≥ `probability`, which broadcasts to the result."""

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return outcomes (count, rows, targets)."""

    def compute_mean(self) -> np.ndarray:
        return self.compute_moments()[0]

    def compute_joint_log_prob(self, y: np.ndarray) -> np.ndarray:
        """Return the log-probability (rows, 1) of all targets of each row of `y`."""
        return self.compute_log_prob(y).sum(axis=1, keepdims=True)

    def compute_point_mass(self, y: np.ndarray) -> np.ndarray:
        """Return P(Y = y)."""
        return np.exp(self.compute_log_prob(y)) if self.is_discrete else np.zeros(y.shape)

    def compute_central_level(self, y: np.ndarray) -> np.ndarray:
        """Return the level above which the central interval contains `y`."""
        cdf = self.compute_cdf(y[None])[0]
        return np.maximum(1 - 2 * cdf, 2 * (cdf - self.compute_point_mass(y)) - 1).clip(0, 1)

    def compute_conformal_scores(self, y: np.ndarray) -> np.ndarray:
        """Return scores of `y` that order nested intervals (Chernozhukov et al., 2021)."""
        return self.compute_central_level(y)

    def compute_conformal_interval(self, score: np.ndarray) -> np.ndarray:
        """Return the bounds (2, rows, targets) of the values up to each target's `score`."""
        tail = np.maximum((1 - score) / 2 - 1e-9, 0)  # The score itself is inside.
        return np.stack([self.compute_quantile(tail), self.compute_quantile(1 - tail)])

    def compute_breakpoints(self) -> np.ndarray:
        """Return points that span the distribution, and between which its CDF is smooth."""
        return np.stack([self.compute_quantile(p) for p in PANEL_PROBABILITIES])

    def compute_crps(self, y: np.ndarray) -> np.ndarray:
        """Return ∫ (P(Y ≤ t) − [y ≤ t])² dt at the points `y`, by Gauss–Legendre quadrature."""
        breakpoints, results = self.compute_breakpoints(), np.empty(y.shape)
        nodes, weights = np.polynomial.legendre.leggauss(
            1 if self.is_discrete else PANEL_NODE_COUNT
        )
        for point, values in enumerate(y):
            finite = np.where(np.isfinite(values), values, 0.0)
            edges = np.sort(np.concatenate([breakpoints, finite[None]]), axis=0)
            half_widths = np.diff(edges, axis=0) / 2
            t = edges[:-1] + half_widths * (1 + nodes[:, None, None, None])
            cdf = self.compute_cdf(np.concatenate(t)).reshape(t.shape)
            crps = np.einsum("n,prt,nprt->rt", weights, half_widths, (cdf - (t >= finite)) ** 2)
            results[point] = np.where(np.isfinite(values), crps, abs(values))
        return results


class RegressionModel(Protocol):
    """A likelihood that converts a posterior's outputs to `RowDistributions`."""

    @property
    def target_count(self) -> int: ...

    @property
    def has_identity_link(self) -> bool: ...

    def compute_target_means(
        self, outputs: ArrayT, noise: ArrayT, transform: TargetTransform
    ) -> ArrayT: ...

    def build_distributions(
        self, outputs: Outputs, adjustments: Adjustments
    ) -> RowDistributions: ...


def stack_moments(
    means: np.ndarray, variances: np.ndarray, added: np.ndarray | float
) -> np.ndarray:
    """Return `compute_moments` from each sample's `means` and `variances` (samples, rows, targets).

    `added` is the part of `variances` that is epistemic.
    """
    epistemic = means.var(axis=0) + np.mean(added + 0 * variances, axis=0)
    aleatoric = np.mean(variances - added, axis=0)
    return np.stack([means.mean(axis=0), np.sqrt(epistemic), np.sqrt(aleatoric)])


def select_samples(
    arrays: tuple[np.ndarray, ...], count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Gather `count` random posterior samples per row from `arrays` (samples, rows, targets)."""
    broadcast = np.broadcast_arrays(*arrays)
    sample_count, row_count, _ = broadcast[0].shape
    samples = rng.integers(sample_count, size=(count, row_count))
    return [array[samples, np.arange(row_count)] for array in broadcast]


def solve_quantiles(
    compute_cdf: Callable[[np.ndarray, np.ndarray], np.ndarray],
    probabilities: np.ndarray,
    initial: np.ndarray,
) -> np.ndarray:
    """Return the positive x (count,) at which `compute_cdf(x, indices)` equals `probabilities`."""
    from scipy.optimize import elementwise  # Slow to import, and most predictions do not need it.

    def compute_residual(log_x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        cdf = compute_cdf(np.exp(log_x.ravel()), indices.ravel()).reshape(log_x.shape)
        return cdf - probabilities[indices]

    args, start = (np.arange(len(initial)),), np.log(initial).clip(-600, 600)
    search = elementwise.bracket_root(
        compute_residual,
        start - 0.03,
        start + 0.03,
        xmin=-700,
        xmax=700,
        factor=4,
        args=args,
        maxiter=20,
    )
    tolerances = {"xatol": 1e-9}
    root = elementwise.find_root(compute_residual, search.bracket, args=args, tolerances=tolerances)
    return np.where(search.success, np.exp(root.x), np.where(probabilities < 0.5, 0.0, np.inf))
