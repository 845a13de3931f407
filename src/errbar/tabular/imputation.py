"""Averaging a prediction over stored values of the cells that the network cannot encode.

Those are unseen levels, and missing cells in columns that had none in training.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator

from errbar.core.posterior import Posterior
from errbar.predictive.chunks import Outputs
from errbar.serialization.registry import stored
from errbar.tabular.encoding import Encoding, ParsedTable

IMPUTATION_COUNT = 12
"""Divisible by 2, 3, 4 and 6, so that small balanced factors are represented exactly."""
MAX_QUANTILE_ROW_COUNT = 2000
MIN_STRATIFIED_SAMPLE_COUNT = 48
"""From this many posterior samples, each is paired with one imputation instead of with all."""


@stored("imputer")
@dataclass(frozen=True, eq=False)
class Imputer:
    """Representative values of every column, in encoded form.

    Attributes:
        features: Shape (imputations, features). Each column's values are in an independent random
            order (a Latin hypercube), so no row of this array is a training row.
    """

    features: np.ndarray

    @classmethod
    def fit(
        cls, encoding: Encoding, X: ParsedTable, x: np.ndarray, y: np.ndarray, rng: Generator
    ) -> Self:
        """Take quantiles of each numeric column, and levels stratified by their mean `y`.

        `X` and `x` are the training rows, parsed and encoded; `y` has shape (rows,).
        """
        probabilities = (np.arange(IMPUTATION_COUNT) + 0.5) / IMPUTATION_COUNT
        sample = rng.permutation(len(x))[:MAX_QUANTILE_ROW_COUNT]
        order = np.argsort(x[sample, : len(encoding.numeric_kinds)], axis=0, kind="stable")
        source_rows = [sample[order[(probabilities * len(sample)).astype(int)]]]
        for encoder, codes in zip(encoding.category_encoders, X.codes, strict=True):
            counts = np.bincount(codes)
            level_means = np.bincount(codes, y) / np.maximum(counts, 1)
            weights = np.ones(len(codes))
            if encoder.target_encoding.size:  # An unseen level resembles the rare ones.
                weights = (codes >= len(encoder.frequencies)) / counts[codes]
            rows = np.lexsort((codes, level_means[codes]))
            cumulative = np.cumsum(weights[rows])
            source_rows.append(rows[np.searchsorted(cumulative, probabilities * cumulative[-1])])
        rows_by_column = rng.permuted(np.column_stack(source_rows), axis=0)
        return cls(x[rows_by_column[:, encoding.feature_columns], np.arange(x.shape[1])])

    def list_sources(self, sample_count: int, *, stratify: bool = True) -> np.ndarray:
        """Return the posterior sample behind each sample of `compute_outputs`."""
        is_stratified = stratify and sample_count >= MIN_STRATIFIED_SAMPLE_COUNT
        return np.arange(sample_count).repeat(1 if is_stratified else len(self.features))

    def compute_outputs(
        self, posterior: Posterior, x: np.ndarray, is_imputed: np.ndarray, *, stratify: bool = True
    ) -> Outputs:
        """Return the outputs for `x`, mixed over imputations of the features under `is_imputed`.

        Sample `i` of the result is posterior sample `i // repeat_count` at imputation
        `i % len(features)`, where `repeat_count` is `len(features)`, or 1 if `stratify` and the
        posterior has enough samples. It does not depend on the rows, so neither do the results.
        """
        values, noise, variance = posterior.compute_outputs(x)
        imputation_count = len(self.features)
        sources = self.list_sources(len(values), stratify=stratify)
        if variance is not None:
            variance = _repeat_samples(variance, len(values))[sources]
        values, noise = values[sources], noise[sources]
        rows = np.flatnonzero(is_imputed.any(axis=1))
        for index, features in enumerate(self.features if len(rows) else ()):
            imputed = posterior.compute_outputs(np.where(is_imputed[rows], features, x[rows]))
            samples = slice(index, None, imputation_count)
            values[samples, rows] = imputed.values[sources[samples]]
            if variance is not None and imputed.variance is not None:
                repeated = _repeat_samples(imputed.variance, len(imputed.values))
                variance[samples, ..., rows, :] = repeated[sources[samples]]
        return Outputs(values, noise, variance)


def _repeat_samples(variance: np.ndarray, sample_count: int) -> np.ndarray:
    """Broadcast `Outputs.variance` to a first axis of `sample_count` samples."""
    variance = np.array(variance, ndmin=3, copy=None)
    return np.broadcast_to(variance, (sample_count, *variance.shape[1:]))
