"""The distance between two predictive distributions of the same rows."""

from typing import NamedTuple

import numpy as np

from errbar.evaluation.diagnostics import RealPredictive
from errbar.evaluation.quadrature import build_probability_grid
from errbar.predictive.base import Predictive
from errbar.predictive.classification import ClassificationPredictive

QUANTILE_LEVELS, QUANTILE_WEIGHTS = build_probability_grid(64, 4.0)


class Discretization(NamedTuple):
    """A predictive distribution as arrays, which are cheap to return from a worker.

    Attributes:
        values: The quantiles at `QUANTILE_LEVELS`, (levels, rows) or (levels, rows, targets); for
            classification, the probabilities, (rows, classes).
        std: The predictive std, (rows,) or (rows, targets); None for classification.
    """

    values: np.ndarray
    std: np.ndarray | None


def discretize_predictive(dist: Predictive) -> Discretization:
    """Return the arrays of `dist` that `compute_wasserstein` needs."""
    if isinstance(dist, ClassificationPredictive):
        return Discretization(dist.probs, None)
    assert isinstance(dist, RealPredictive)
    return Discretization(dist.quantile(QUANTILE_LEVELS), dist.std)


def compute_wasserstein(approximation: Discretization, reference: Discretization) -> float:
    """Return the Wasserstein-1 distance, averaged over the rows and targets.

    For regression it is ∫₀¹ |F⁻¹ − G⁻¹|, in units of the row's std under `reference`. Between
    classes, which are all at distance 1, it is the total variation ½ Σ |p − q|.
    """
    differences = np.abs(approximation.values - reference.values)
    if reference.std is None:
        return float(differences.sum(axis=1).mean() / 2)
    return float(np.mean(np.tensordot(QUANTILE_WEIGHTS, differences, 1) / reference.std))
