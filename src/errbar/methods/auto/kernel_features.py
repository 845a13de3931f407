"""Predictions of a Gaussian process as input features of a network.

A training row's feature is its leave-one-out prediction, so the network learns how far to trust the
process on new rows (stacked generalization; Wolpert, 1992). This works for any likelihood.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from errbar.backends.mixed.features import KernelLayer
from errbar.backends.mixed.network import append_features
from errbar.core.data import ArrayData
from errbar.likelihoods.base import Likelihood
from errbar.methods.auto.gaussian_process import invert_covariance, optimize_process
from errbar.methods.auto.warping import compute_normal_scores

MAX_CENTER_COUNT = 3000
THRESHOLD_COUNT = 5
MAX_INDICATOR_COUNT = 64


class KernelFeatures(NamedTuple):
    """A fitted kernel layer, and its features on the training rows.

    Attributes:
        layer: The layer, which computes the features of new rows.
        values: Each row's features without its own target, (rows, features).
        fold_values: For each fold, `values` without the fold's targets either.
    """

    layer: KernelLayer
    values: np.ndarray
    fold_values: list[np.ndarray]


def build_kernel_targets(y: np.ndarray, likelihood: Likelihood, use_indicators: bool) -> np.ndarray:
    """Return the centered values that a process predicts, (rows, features).

    Classes give indicators of the most frequent ones. Numbers give themselves, or their normal
    scores if the link is not the identity; `use_indicators` adds indicators of exceeding quantiles,
    which describe the shape of the conditional distribution.
    """
    y = y[:, : likelihood.target_count].astype(float)
    if likelihood.has_softmax_link:
        classes, counts = np.unique(y, return_counts=True)
        count = 1 if len(classes) == 2 else MAX_INDICATOR_COUNT
        targets = 2.0 * (y == classes[np.argsort(-counts, kind="stable")[:count]])
        return targets - targets.mean(axis=0)
    columns = [y if likelihood.has_identity_link else compute_normal_scores(y)]
    for column in y.T if use_indicators else ():
        thresholds = np.unique(column)
        if len(thresholds) > 4 * THRESHOLD_COUNT:
            levels = np.arange(1, THRESHOLD_COUNT + 1) / (THRESHOLD_COUNT + 1)
            thresholds = np.unique(np.quantile(column, levels, method="lower"))
        columns.append(column[:, None] > thresholds[thresholds < column.max()])
    targets = np.hstack(columns)[:, :MAX_INDICATOR_COUNT]
    return targets - targets.mean(axis=0)


def fit_kernel_features(
    rows: ArrayData,
    columns: np.ndarray,
    folds: Sequence[np.ndarray],
    smoothness: float,
    rng: np.random.Generator,
) -> KernelFeatures:
    """Fit a Gaussian process to at most `MAX_CENTER_COUNT` of `rows`.

    Args:
        rows: The process's inputs, and the result of `build_kernel_targets`.
        columns: The indices of those inputs among the features.
        folds: The row indices of each validation fold.
        smoothness: The parameter ν of the Matérn kernel.
        rng: Selects the centers and the batches.
    """
    is_held_out = np.isin(np.arange(rows.row_count), np.concatenate([[], *folds]))
    order = np.argsort(is_held_out + rng.random(rows.row_count))
    center_rows, other_rows = np.split(order, [MAX_CENTER_COUNT])
    centers = rows.take_rows(center_rows)
    process = optimize_process(centers, smoothness, rng)
    precision = invert_covariance(process.compute_covariance(centers))
    coefficients, diagonal = precision @ centers.y, precision.diagonal()[:, None]
    # The layer omits the kernel's constant term, which the network's biases replace.
    targets = centers.y - coefficients.sum(axis=0)
    arrays = process.input_scale, centers.x.astype(np.float32), coefficients
    values = np.empty(rows.y.shape, np.float32)
    values[center_rows] = targets - coefficients / diagonal
    layer = KernelLayer(np.arange(len(columns)), *arrays, smoothness)
    values[other_rows] = append_features([layer], rows.x[other_rows])[:, len(columns) :]

    fold_values = [values.copy() for _ in folds]
    for fold, out in zip(folds, fold_values, strict=True):
        # Removing a block of rows is a Schur complement of the precision.
        is_removed = np.isin(center_rows, fold)
        if is_removed.any():
            cross = precision[is_removed]
            covariance = invert_covariance(cross[:, is_removed])
            fold_residuals = covariance @ coefficients[is_removed]
            remaining = diagonal - np.einsum("ij,ij->j", covariance @ cross, cross)[:, None]
            remaining[is_removed] = 1
            residuals = (coefficients - cross.T @ fold_residuals) / remaining
            residuals[is_removed] = fold_residuals
            out[center_rows] = targets - residuals
    return KernelFeatures(KernelLayer(columns, *arrays, smoothness), values, fold_values)
