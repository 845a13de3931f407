"""Detecting out-of-distribution (OOD) rows, and setting how much each is inflated.

A numeric cell is OOD beyond a margin around its column's training range. The margins are set so
that few rows of the training distribution have an OOD cell, however many columns there are. At
`d` standard deviations beyond the margin, the added std is `importance * d² / (1 + d)` training
target stds: quadratic at first, like the remainder of a linear extrapolation, and then linear.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.random import Generator

from errbar.core.posterior import Posterior
from errbar.io.frames import Table, get_column_names, has_column_names, take_rows
from errbar.predictive.chunks import OutputChunks
from errbar.predictive.transform import TargetTransform
from errbar.serialization.registry import stored
from errbar.tabular.encoding import MAX_Z_SCORE, Encoding, ParsedTable
from errbar.tabular.means import compute_mean_gradient
from errbar.tabular.schema import Columns, get_label_rules

RANGE_FALSE_POSITIVE_RATE = 0.015
LEVEL_FALSE_POSITIVE_RATE = 0.015
TAIL_VALUE_COUNT = 4
MIN_TAIL_SCALE = 0.05
"""In standard deviations; it applies where a column's extreme values are tied."""
MIN_RANGE_IMPORTANCE = 0.1
"""A column with no effect inside its range may have one far outside it."""
IMPORTANCE_ROW_COUNT = 128


class OodScores(NamedTuple):
    """What `OodDetector.score_rows` finds in a table.

    Attributes:
        is_unseen: Shape (rows, columns): unseen levels, and missing cells in columns that had none
            in training.
        is_ood: Shape (rows, columns + constant columns): those cells, the numbers beyond the
            margins, and new values in columns that were constant.
        variance: Shape (rows,): each row's `OodInflation.variance`.
    """

    is_unseen: np.ndarray
    is_ood: np.ndarray
    variance: np.ndarray


@stored("ood-detector")
@dataclass(frozen=True, eq=False)
class OodDetector:
    """Thresholds and weights for the columns of an `Encoding`, in the order of its `columns`.

    Attributes:
        margins: Shape (2, numeric columns): the tolerated distance below and above the training
            range, in standard deviations.
        importance: Shape (columns,), from 0 to 1: the effect of one standard deviation of the
            column on the prediction, in standard deviations of the target.
        is_closed: Shape (columns,): whether the training distribution rarely gives the column a
            new level or a missing cell. Only then does such a cell inflate its row.
        constants: The encoding of the columns that were constant in training. The network does
            not read them, and prediction does not require them.
    """

    margins: np.ndarray
    importance: np.ndarray
    is_closed: np.ndarray
    constants: Encoding | None = None

    @classmethod
    def fit(
        cls,
        encoding: Encoding,
        parsed: ParsedTable,
        x: np.ndarray,
        importance: np.ndarray,
        categorical: Columns,
    ) -> Self:
        """Fit to the training rows, both as `parsed` and as encoded features `x`.

        `categorical` is the argument with which `encoding` was fitted.
        """
        numeric_count = len(encoding.numeric_kinds)
        is_closed = _find_closed_columns(encoding, parsed, importance)
        constants = _fit_constants(encoding, parsed.table, x[:, :numeric_count], categorical)
        return cls(compute_margins(x[:, :numeric_count]), importance, is_closed, constants)

    def update_importance(self, importance: np.ndarray, fraction: float) -> Self:
        """Average in the `importance` measured on new rows, which are `fraction` of all rows."""
        mean_square = (1 - fraction) * self.importance**2 + fraction * importance**2
        return replace(self, importance=np.sqrt(mean_square))

    @property
    def constant_columns(self) -> tuple[str, ...]:
        return self.constants.columns if self.constants else ()

    def score_rows(self, encoding: Encoding, parsed: ParsedTable) -> OodScores:
        """Score the rows of `parsed`, a result of `encoding.parse_table`."""
        is_unseen, is_ood, variance = self._score_cells(encoding, parsed)
        if self.constants is not None:
            is_changed = _find_changed_constants(self.constants, encoding, parsed.table)
            is_ood = np.hstack([is_ood, is_changed])
            variance += self.compute_constant_variance(is_changed)
        return OodScores(is_unseen, is_ood, variance)

    @classmethod
    def create_exact(cls, encoding: Encoding) -> Self:
        """Return the detector with no margins, for the constant columns of `encoding`."""
        ones = np.ones(len(encoding.columns))
        return cls(np.zeros((2, len(encoding.numeric_kinds))), ones, ones)

    def find_ood_cells(
        self, encoding: Encoding, values: np.ndarray, codes: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `is_unseen` and `is_ood` (rows, columns), and each number's excess distance.

        `values` is (rows, numeric columns), and `codes` has each categorical column's (rows,).
        """
        scale = encoding.scale[: len(encoding.low)]
        # The tolerance keeps an extreme value in range after rounding to float32.
        rounding = 1e-5 * scale + 1e-7 * np.maximum(abs(encoding.low), abs(encoding.high))
        lower_margin, upper_margin = self.margins * scale + rounding
        lower, upper = encoding.low - lower_margin, encoding.high + upper_margin
        excess = np.maximum(lower - values, values - upper)
        is_new_missing = np.isnan(values) & (encoding.missing_fractions == 0)
        is_new_level = [each[:, None] < 0 for each in codes]
        is_unseen = np.concatenate([is_new_missing, *is_new_level], axis=1)
        is_ood = np.concatenate([is_new_missing | (excess > 0), *is_new_level], axis=1)
        return is_unseen, is_ood, excess

    def compute_variance(
        self, encoding: Encoding, is_unseen: np.ndarray, is_ood: np.ndarray, excess: np.ndarray
    ) -> np.ndarray:
        """Return the added variance (rows,), given the results of `find_ood_cells`."""
        count = len(encoding.low)
        scale, is_beyond = encoding.scale[:count], (is_ood & ~is_unseen)[:, :count]
        distances = np.where(is_beyond, np.minimum(excess, MAX_Z_SCORE * scale), 0) / scale
        range_importance = np.maximum(self.importance[:count], MIN_RANGE_IMPORTANCE)
        variance = (distances**2 / (1 + distances)) ** 2 @ range_importance**2
        return variance + is_unseen @ (self.is_closed * self.importance**2)

    def compute_constant_variance(self, is_changed: np.ndarray) -> np.ndarray:
        """Return the added variance (rows,) for `is_changed`, shaped (rows, constant columns)."""
        # These columns have no measured importance, so they get the mean of the others.
        return is_changed.any(axis=1) * np.mean(self.importance**2)

    def _score_cells(self, encoding: Encoding, parsed: ParsedTable) -> OodScores:
        shape = (len(parsed.table), len(encoding.columns))
        scores = OodScores(np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape[0]))
        for rows, values in parsed.iter_chunks(shape[1]):
            cells = self.find_ood_cells(encoding, values, [each[rows] for each in parsed.codes])
            scores.is_unseen[rows], scores.is_ood[rows], _ = cells
            if scores.is_ood[rows].any():
                scores.variance[rows] = self.compute_variance(encoding, *cells)
        return scores


def _find_closed_columns(
    encoding: Encoding, parsed: ParsedTable, importance: np.ndarray
) -> np.ndarray:
    """Return `OodDetector.is_closed`: the most important columns that the error rate allows.

    By the Good-Turing estimate, new values are as frequent as the values seen once. Other rare
    levels count in part, and each column also gets the mean of its kind, because the columns are
    then selected by this estimate.
    """
    row_count, missing_fractions = len(parsed.table), encoding.missing_fractions
    counts = [np.bincount(codes) for codes in parsed.codes]
    rare_counts = np.array([np.sum(0.5 ** (each[each > 0] - 1.0)) for each in counts])
    rare_counts += np.minimum(rare_counts, 1).sum() / max(len(counts), 1)
    is_complete = missing_fractions == 0
    singleton_count = np.sum(np.round(missing_fractions * row_count) == 1)
    missing_counts = is_complete * singleton_count / max(is_complete.sum(), 1)
    rates = np.concatenate([missing_counts, rare_counts]) / row_count
    order = np.argsort(rates / (importance**2 + 1e-12), kind="stable")
    cumulative_rates = np.cumsum(np.where(rates > LEVEL_FALSE_POSITIVE_RATE, 0, rates)[order])
    return np.maximum(cumulative_rates[np.argsort(order)], rates) <= LEVEL_FALSE_POSITIVE_RATE


def _fit_constants(
    encoding: Encoding, table: Table, x: np.ndarray, categorical: Columns
) -> Encoding | None:
    """Return `OodDetector.constants`; None if the numeric features `x` are sparse."""
    names = {name for name, reason in encoding.dropped_columns.items() if reason == "constant"}
    tolerated_count = max(LEVEL_FALSE_POSITIVE_RATE * len(x), 1)
    if len(names) > tolerated_count:
        # A column with one differing row would have been constant without that row.
        mode_counts = np.maximum(np.sum(x == x.min(0), 0), np.sum(x == x.max(0), 0))
        if np.sum(mode_counts == len(x) - 1) > tolerated_count:
            return None
    if not names:
        return None
    others = [index for index, name in enumerate(encoding.names) if name not in names]
    row, rules = take_rows(table, slice(1)), get_label_rules(categorical)
    return Encoding.fit(row, categorical=rules, drop=others, keep_constant=True, quiet=True)


def _find_changed_constants(constants: Encoding, encoding: Encoding, table: Table) -> np.ndarray:
    """Return a (rows, constant columns) mask of new values. An absent column has none."""
    is_present = np.ones(len(constants.columns), bool)
    if constants.has_names and has_column_names(table):
        is_present = np.isin(constants.columns, get_column_names(table))
    if not is_present.all():
        absent = np.array(constants.columns)[~is_present]
        table = table.assign(**dict.fromkeys(absent, np.nan))  # type: ignore[union-attr]
    if constants.parse_options != encoding.parse_options:
        constants = replace(constants, parse_options=encoding.parse_options)
    detector = OodDetector.create_exact(constants)
    return detector._score_cells(constants, constants.parse_table(table)).is_ood & is_present


def compute_margins(x: np.ndarray) -> np.ndarray:
    """Return `OodDetector.margins` for the standardized numeric columns `x`.

    Each margin is the scale of that tail of that column times one shared factor, the larger of two
    estimates: one for exponential tails, and one by leave-one-out, which covers heavier tails.
    """
    row_count, column_count = x.shape
    # By exchangeability, a new value exceeds one end of a range with probability 1 / (rows + 1).
    rate_ratio = 2 * column_count / (row_count + 1) / RANGE_FALSE_POSITIVE_RATE
    if rate_ratio <= 1:
        return np.zeros((2, column_count))
    tail_count = min(TAIL_VALUE_COUNT, row_count - 2)
    # With an exponential tail, the excess over the maximum in estimated scales has a Lomax law.
    exponential_factor = tail_count * (rate_ratio ** (1 / tail_count) - 1)
    scales, leave_one_out_scores = [], np.zeros(row_count)
    for side in (-x, x):
        tail = -np.sort(-np.partition(side, -tail_count - 2, axis=0)[-tail_count - 2 :], axis=0)
        scale, scale_without_extreme = (
            np.maximum(each[:-1].mean(axis=0) - each[-1], MIN_TAIL_SCALE)
            for each in (tail[:-1], tail[1:])
        )
        scales.append(scale)
        is_constant_without_extreme = tail[1] == side.min(axis=0)
        scores = (tail[0] - tail[1]) / scale_without_extreme * ~is_constant_without_extreme
        np.maximum.at(leave_one_out_scores, side.argmax(axis=0), scores)
    # The top two scores are skipped if possible, so that one column cannot set every margin.
    rank = max(math.ceil(RANGE_FALSE_POSITIVE_RATE * row_count), min(column_count, 3))
    empirical_factor = np.sort(leave_one_out_scores)[-rank] * (1 + 100 / row_count)
    return max(exponential_factor, empirical_factor) * np.array(scales, float)


def compute_importance(
    posterior: Posterior,
    encoding: Encoding,
    x: np.ndarray,
    transform: TargetTransform | None,
    rng: Generator,
) -> np.ndarray:
    """Return `OodDetector.importance`: the first-order effect of permuting each column of `x`.

    One gradient pass serves all columns. For a classifier the effect is on the log-probabilities,
    relative to that of all columns together; `transform` is then None. For a regression it is
    relative to the std of the target, or of its latent variable.
    """
    x = x[rng.choice(len(x), IMPORTANCE_ROW_COUNT, replace=len(x) < IMPORTANCE_ROW_COUNT)]
    is_classifier, likelihood = transform is None, posterior.likelihood
    transform = None if likelihood.standardizes_targets else transform
    chunks = OutputChunks.from_outputs(posterior.compute_outputs(x))
    dist: Any = likelihood.build_predictive(chunks, transform=transform)
    mean = np.reshape(dist.mean, (len(x), -1))
    # Random signs sum the squared gradients of all outputs in expectation.
    cotangents = rng.choice([-1.0, 1.0], mean.shape) / math.sqrt(mean.shape[1])
    if is_classifier:
        cotangents /= np.maximum(mean, 1e-6)
    elif transform is not None:
        cotangents /= np.sqrt(mean.var(axis=0) + np.mean(dist.std**2, axis=0))
    gradient = compute_mean_gradient(posterior, transform, x, cotangents)
    changes = gradient.astype(float) * (x - np.roll(x, 1, axis=0)) / math.sqrt(2)
    numeric_count = len(encoding.numeric_kinds)
    effects = np.zeros((len(encoding.columns), len(x)))
    np.add.at(effects, encoding.feature_columns, changes.T)
    # Only the trend of a date can leave the range, and a numeric feature has unit variance.
    effects[:numeric_count] = gradient[:, :numeric_count].T
    importance = np.sqrt(np.mean(np.nan_to_num(effects) ** 2, axis=1))
    return np.minimum(importance / (max(np.linalg.norm(importance), 1) if is_classifier else 1), 1)
