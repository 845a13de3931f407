"""Encoders that turn one date, time or categorical column into several features."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from errbar.io.datetimes import SECONDS_PER_DAY as DAY
from errbar.io.parse_options import ParseOptions
from errbar.serialization.registry import stored
from errbar.tabular.labels import LabelColumn, LabelRule, LevelIndex
from errbar.tabular.standardization import compute_mean_and_std

YEAR = 365.2425 * DAY
MAX_INDICATOR_COUNT = 64
MAX_TARGET_COUNT = 8
FOLD_COUNT = 10
FOLD_SEED = 0x5EED_F01D  # Unlikely to be the seed with which a user simulated the levels.


@stored("cyclic-encoder")
@dataclass(frozen=True, eq=False)
class CyclicEncoder:
    """The sine and cosine of a date's phase in the year, the week and the day.

    Attributes:
        name: The column's name.
        periods: In seconds. Each gives two features.
    """

    name: str
    periods: tuple[float, ...]

    @classmethod
    def fit(cls, name: str, kind: str, seconds: np.ndarray) -> Self:
        """Select the periods that `seconds` spans, and samples at more than two phases."""
        seconds = seconds[~np.isnan(seconds)]
        span = np.ptp(seconds)

        def count_phases(period: float, bin_count: int) -> int:
            return len(pd.unique((seconds % period * (bin_count / period)).astype(int)))

        periods: list[float] = []
        if kind == "date" and span >= 0.95 * YEAR and count_phases(YEAR, 12) > 2:
            periods += [YEAR, YEAR / 2]
        if kind == "date" and span >= 14 * DAY and len(np.unique(seconds // DAY)) * 5 * DAY > span:
            periods += [7 * DAY, 3.5 * DAY]
        if (span >= DAY if kind == "date" else seconds.max() <= DAY) and count_phases(DAY, 24) > 2:
            periods += [DAY, DAY / 2]
        return cls(name, tuple(periods))

    @property
    def feature_count(self) -> int:
        return 2 * len(self.periods)

    def compute_features(self, seconds: np.ndarray) -> np.ndarray:
        """Encode `seconds`, shape (rows,), as (rows, feature_count); NaN gives 0."""
        periods, seconds = np.array(self.periods), seconds[:, None]
        angles = (2 * np.pi / periods * (seconds % periods)).astype(np.float32)
        features = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
        return np.where(np.isnan(seconds), 0, features.reshape(len(seconds), self.feature_count))


@stored("category-encoder")
@dataclass(frozen=True, eq=False)
class CategoryEncoder:
    """Centered one-hot indicators, plus target encoding above `MAX_INDICATOR_COUNT` levels.

    An unseen level is encoded as 0, the mean of the levels.

    Attributes:
        name: The column's name.
        levels: By decreasing frequency; "" is the missing value.
        frequencies: Shape (indicators,): the weighted frequency of each level that has an
            indicator. With target encoding, only the most frequent levels have one.
        target_encoding: Shape (levels, features), with no features for few levels: each level's
            log frequency and its mean targets, shrunk towards zero (Micci-Barreca, 2001).
        rule: How cells are matched to `levels`.
    """

    name: str
    levels: tuple[str, ...]
    frequencies: np.ndarray
    target_encoding: np.ndarray
    rule: LabelRule

    @classmethod
    def fit(
        cls, name: str, column: LabelColumn, weight: np.ndarray, targets: Iterable[np.ndarray]
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        """Return the encoder, each row's level index, and each row's out-of-fold target encoding.

        `targets` is the result of `standardize_targets`, or is empty.
        """
        totals = np.bincount(column.codes, weight, len(column.levels))
        order = np.argsort(-totals, kind="stable")
        codes, frequencies = np.argsort(order)[column.codes], totals[order] / totals.sum()
        levels = tuple(column.levels[index] for index in order)
        by_level, by_row = np.zeros((len(levels), 0)), np.zeros((len(codes), 0))
        indicator_count = 1 if len(levels) == 2 else len(levels)
        if len(levels) > MAX_INDICATOR_COUNT:
            by_level, by_row = _fit_target_encoding(codes, frequencies, targets, weight)
            indicator_count = MAX_INDICATOR_COUNT // 4
        encoder = cls(name, levels, frequencies[:indicator_count], by_level, column.rule)
        return encoder, codes, by_row

    @property
    def feature_count(self) -> int:
        return len(self.frequencies) + self.target_encoding.shape[1]

    def find_codes(self, column: pd.Series, options: ParseOptions) -> np.ndarray:
        """Return each cell's index in `levels`, or -1 for an unseen label."""
        codes, labels = self.rule.factorize_labels(column, options)
        return np.array([self._index.find_level(label) for label in labels])[codes]

    def find_exact_codes(self, values: np.ndarray) -> np.ndarray | None:
        """The fast path of `find_codes`; None unless each of `values` is exactly a level."""
        indices = self._index.by_text
        codes = [indices.get(cell) if isinstance(cell, str) else None for cell in values.tolist()]
        return None if None in codes else np.array(codes, int)

    def write_features(self, codes: np.ndarray, out: np.ndarray) -> None:
        """Encode `codes`, shape (rows,), into `out`, shape (rows, feature_count)."""
        count = len(self.frequencies)
        # Any two levels are 2 apart, like the values of a standardized balanced binary column.
        indicators = np.eye(count + 2, count) - self.frequencies
        indicators *= 2 if count == 1 else np.sqrt(2)
        indicators[-1] = 0
        out[:, :count] = indicators.astype(np.float32)[np.minimum(codes, count)]
        out[:, count:] = self.target_encoding[codes] * (codes >= 0)[:, None]

    @cached_property
    def _index(self) -> LevelIndex:
        return LevelIndex(self.levels, self.rule)


def standardize_targets(y: np.ndarray, class_count: int | None, weight: np.ndarray) -> np.ndarray:
    """Return shape (targets, rows): the first targets, or indicators of frequent classes."""
    columns = np.reshape(y, (len(y), -1))
    if class_count is not None:
        counts = np.bincount(columns[:, 0].astype(int), minlength=class_count)
        columns = columns == np.argsort(-counts, kind="stable")[:-1][:MAX_TARGET_COUNT]
    columns = columns[:, :MAX_TARGET_COUNT].astype(float)
    mean, std, _ = compute_mean_and_std(columns, weight)
    return ((columns - mean) / np.where(std > 0, std, 1)).T


def _fit_target_encoding(
    codes: np.ndarray, frequencies: np.ndarray, targets: Iterable[np.ndarray], weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `CategoryEncoder.target_encoding`, and its out-of-fold value for each row."""
    log_frequencies = np.log(np.maximum(frequencies, 1e-12))
    log_frequencies -= frequencies @ log_frequencies
    by_level, by_row = [log_frequencies], [log_frequencies[codes]]
    # Leaking a row's own target into its features would make the network overconfident.
    folds = np.random.default_rng(FOLD_SEED).integers(FOLD_COUNT, size=len(codes))
    for y in targets:
        by_level.append(_estimate_level_means(codes, y, weight))
        means = [_estimate_level_means(codes, y, weight * (folds != i)) for i in range(FOLD_COUNT)]
        by_row.append(np.array(means)[folds, codes])
    return np.column_stack(by_level), np.column_stack(by_row)


def _estimate_level_means(codes: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the posterior means of a one-way random-effects model, with variances by moments."""
    totals, sums = np.bincount(codes, weight), np.bincount(codes, weight * y)
    is_seen = totals > 0
    explained = np.sum(sums[is_seen] ** 2 / totals[is_seen])
    within = max(weight @ y**2 - explained, 1e-9) / max(totals.sum() - is_seen.sum(), 1)
    between = max((explained - is_seen.sum() * within) / max(totals.sum(), 1e-9), 1e-3)
    return sums / (totals + within / between)
