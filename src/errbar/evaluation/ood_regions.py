"""OOD regions to exclude from training: one input's top fifth (tail) or middle third (gap)."""

from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.evaluation.predictors import get_numeric_inputs
from errbar.evaluation.problem import detach_tensor
from errbar.io.conversion import to_floats
from errbar.io.frames import find_columns, get_column, get_column_names
from errbar.io.parse_options import ParseOptions
from errbar.tabular.encoding import Encoding

RANKING_BIN_COUNT = 8
MAX_RANKING_ROW_COUNT = 5000
MIN_FRACTION, MAX_FRACTION = 0.05, 0.6
"""The bounds on a region's fraction of the rows, which tied values move from its nominal value."""


class OodRegion(NamedTuple):
    """The "tail" or "gap" (`kind`) of the input `feature`, as a boolean `mask` (rows,)."""

    kind: str
    feature: str
    mask: np.ndarray


def extract_numeric_columns(
    X: Any, encoding: Encoding | None, feature: str | int | None
) -> dict[str, np.ndarray]:
    """Return the numeric inputs of `X` by name, or only `feature`. A module has no `encoding`."""
    if encoding is None:
        X = detach_tensor(X)
        if isinstance(X, dict | tuple) or np.ndim(X) != 2 or np.asarray(X).dtype.kind != "f":
            X = np.zeros((0, 0))
        X = X if isinstance(X, pd.DataFrame) else np.asarray(X)
    names = get_column_names(X)
    numeric = names if encoding is None else get_numeric_inputs(encoding)
    indices = range(len(names)) if feature is None else find_columns([feature], names)
    if feature is not None and names[indices[0]] not in numeric:
        raise ErrbarError(f"{feature!r} is not a numeric input, so it has no tail or gap.")
    parse_options = ParseOptions() if encoding is None else encoding.parse_options
    columns = {names[i]: get_column(X, i, names[i]) for i in indices if names[i] in numeric}
    return {name: to_floats(column, "number", parse_options) for name, column in columns.items()}


def choose_regions(
    columns: Mapping[str, np.ndarray],
    targets: np.ndarray,
    split_count: int,
    rng: np.random.Generator,
    feature: str | None,
    mask: np.ndarray,
) -> list[list[OodRegion]]:
    """Return the OOD regions of each split.

    Args:
        columns: The numeric inputs by name, each (rows,).
        targets: The targets or class indicators by which the inputs are ranked, (rows, columns).
        split_count: The number of splits.
        rng: Samples the rows for the ranking.
        feature: The input of every region; None takes one per split, the most predictive first.
        mask: The rows that can be ranked on and lie in a region, (rows,).
    """
    if feature is not None:
        if not (regions := build_regions(feature, np.where(mask, columns[feature], np.nan))):
            raise ErrbarError(f"{feature!r} has too few distinct values for an OOD region.")
        return [regions] * split_count
    rows = rng.permutation(np.flatnonzero(mask))[:MAX_RANKING_ROW_COUNT]
    sample = targets[rows] - targets[rows].mean(axis=0)
    sample /= np.where(sample.any(axis=0), sample.std(axis=0), 1)
    names = sorted(columns, key=lambda name: -_sum_explained_squares(columns[name][rows], sample))
    by_input = (build_regions(name, np.where(mask, columns[name], np.nan)) for name in names)
    complete = (regions for regions in by_input if len(regions) == 2)
    return list(islice(cycle(complete), split_count))


def build_regions(feature: str, values: np.ndarray) -> list[OodRegion]:
    """Return the tail and the gap of `values`, if their sizes are valid. Ties are never split."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 2:
        return []
    cdf = np.cumsum(counts)[:-1] / counts.sum()
    low, high, top = (distinct[np.abs(cdf - level).argmin()] for level in (1 / 3, 2 / 3, 4 / 5))
    masks = {"tail": values > top, "gap": (values > low) & (values <= high)}
    regions = (OodRegion(kind, feature, mask) for kind, mask in masks.items())
    return [region for region in regions if MIN_FRACTION <= region.mask.mean() <= MAX_FRACTION]


def _sum_explained_squares(values: np.ndarray, targets: np.ndarray) -> float:
    """Return the between-bin sum of squares of centered `targets`, by quantile bin of `values`."""
    edges = np.sort(values)[len(values) * np.arange(1, RANKING_BIN_COUNT) // RANKING_BIN_COUNT]
    is_in_bin = np.searchsorted(edges, values) == np.arange(RANKING_BIN_COUNT)[:, None]
    row_counts = is_in_bin.sum(axis=1, keepdims=True).clip(min=1)
    return float(np.sum((is_in_bin @ targets) ** 2 / row_counts))
