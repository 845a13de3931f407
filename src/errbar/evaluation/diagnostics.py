"""Statistics of one predictive distribution, as records for the tables of `Results`."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import rankdata

from errbar import scores
from errbar.evaluation import binning
from errbar.evaluation.scipy_predictive import ScipyPredictive
from errbar.predictive.base import Predictive
from errbar.predictive.censored_scores import compute_pit_coverage
from errbar.predictive.classification import ClassificationPredictive
from errbar.predictive.metrics import BIN_COUNT
from errbar.predictive.regression import RegressionPredictive

Record = dict[str, Any]
Records = list[Record]
RealPredictive = RegressionPredictive | ScipyPredictive

PIT_BIN_COUNT = 10
DISTANCE_BIN_COUNT = 8
INTERVAL_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
RETAINED_FRACTIONS = np.arange(1, 11) / 10


def compute_epistemic_uncertainty(dist: Predictive) -> np.ndarray:
    """Return each row's mutual information, or mean epistemic std, without OOD inflation."""
    assert isinstance(dist, RegressionPredictive | ClassificationPredictive)
    dist = dist if dist.inflation is None else replace(dist, inflation=None)
    if isinstance(dist, ClassificationPredictive):
        # A difference of entropies leaves rounding error where the exact value is 0.
        return np.where(dist.epistemic > 1e-12 * dist.entropy, dist.epistemic, 0)
    return _flatten_rows(dist.epistemic_std).mean(axis=1)


def compute_total_uncertainty(dist: Predictive) -> np.ndarray:
    """Return each row's entropy, or its predictive std averaged over targets."""
    if isinstance(dist, RealPredictive):
        return _flatten_rows(dist.std).mean(axis=1)
    assert isinstance(dist, ClassificationPredictive)
    return dist.entropy


def build_pit_records(pit: np.ndarray, binned_pit: np.ndarray) -> Records:
    """Return the histograms of the probability integral transform and of its binned version."""
    density, binned_density = (
        np.histogram(each.clip(0, 1), PIT_BIN_COUNT, (0, 1), density=True)[0]
        for each in (pit, binned_pit)
    )
    centers = np.round((np.arange(PIT_BIN_COUNT) + 0.5) / PIT_BIN_COUNT, 6)
    binned = binning.add_prefix({"density": binned_density})
    return _to_records(pit=centers, density=density, **binned)


def build_calibration_records(
    coverage: np.ndarray, binned_pit: np.ndarray, subset_dist: RealPredictive
) -> Records:
    """Return `coverage`, that of `binned_pit`, and the mean width, at `INTERVAL_LEVELS`."""
    lower, upper = subset_dist.quantile([(1 - INTERVAL_LEVELS) / 2, (1 + INTERVAL_LEVELS) / 2])
    width = _flatten_rows(upper - lower).mean(axis=1)
    binned = binning.add_prefix({"coverage": compute_pit_coverage(binned_pit, INTERVAL_LEVELS)})
    return _to_records(level=INTERVAL_LEVELS, coverage=coverage, width=width, **binned)


def build_prediction_records(dist: RealPredictive, y: np.ndarray, rows: np.ndarray) -> Records:
    """Return the first target's true value, mean and 90% interval for the row indices `rows`."""
    true, mean, lower, upper = (_flatten_rows(v)[:, 0] for v in (y, dist.mean, *dist.interval(0.9)))
    return _to_records(row=rows, true=true, mean=mean, lower=lower, upper=upper)


def build_reliability_records(dist: ClassificationPredictive, y: np.ndarray) -> Records:
    """Return the row count, mean confidence and accuracy of each non-empty confidence bin."""
    confidence, accuracy, row_counts = scores.reliability(dist, y)
    bins = np.ceil(confidence * BIN_COUNT).clip(1, BIN_COUNT).astype(int) - 1
    return _to_records(bin=bins, rows=row_counts, confidence=confidence, accuracy=accuracy)


def build_retention_records(dist: Predictive, y: np.ndarray) -> Records:
    """Return the accuracy or RMSE on the most certain rows. Tied rows get their mean loss."""
    if isinstance(dist, ClassificationPredictive):
        losses = _flatten_rows(dist.log_probs.argmax(axis=-1) == dist.encode_labels(y))
    else:
        assert isinstance(dist, RealPredictive)
        losses = (_flatten_rows(dist.mean) - _flatten_rows(y)) ** 2
    _, _, ranks, counts = np.unique_all(compute_total_uncertainty(dist))
    tied_means = np.column_stack([np.bincount(ranks, column) / counts for column in losses.T])
    row_counts = np.ceil(RETAINED_FRACTIONS * len(dist) - 1e-9).astype(int)
    means = tied_means.repeat(counts, axis=0).cumsum(axis=0)[row_counts - 1] / row_counts[:, None]
    if isinstance(dist, ClassificationPredictive):
        return _to_records(kept=RETAINED_FRACTIONS, accuracy=means.mean(axis=1))
    return _to_records(kept=RETAINED_FRACTIONS, rmse=np.sqrt(means).mean(axis=1))


def score_ood_detection(in_distribution: np.ndarray, ood: np.ndarray) -> Record:
    """Return the AUROC and the ratio of means of the uncertainties `ood` and `in_distribution`."""
    rank_sum = float(rankdata(np.r_[ood, in_distribution])[: len(ood)].sum())
    auroc = (rank_sum - len(ood) * (len(ood) + 1) / 2) / len(ood) / len(in_distribution)
    # A deterministic network's epistemic uncertainty is 0 everywhere; its ratio is defined as 1.
    ratio = 1.0 if ood.mean() == in_distribution.mean() else ood.mean() / in_distribution.mean()
    return {"auroc": auroc, "epistemic_ratio": float(ratio)}


def build_distance_records(x: np.ndarray, train_x: np.ndarray, epistemic: np.ndarray) -> Records:
    """Return the mean `epistemic` in quantile bins of each row's distance to `train_x`."""
    mean = _flatten_rows(train_x).mean(axis=0, dtype=float)
    x, train_x = _flatten_rows(x) - mean, _flatten_rows(train_x) - mean
    squares = (x**2).sum(axis=1) + np.min((train_x**2).sum(axis=1) - 2 * x @ train_x.T, axis=1)
    distance = np.sqrt(squares.clip(min=0))
    bins = np.array_split(np.argsort(distance, kind="stable"), min(DISTANCE_BIN_COUNT, len(x)))
    means = np.array([(distance[rows].mean(), epistemic[rows].mean()) for rows in bins])
    return _to_records(bin=np.arange(len(bins)), distance=means[:, 0], epistemic=means[:, 1])


def _flatten_rows(values: np.ndarray) -> np.ndarray:
    return np.reshape(values, (len(values), -1))


def _to_records(**columns: np.ndarray) -> Records:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
