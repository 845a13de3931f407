"""Detection of rows that aggregate other rows: totals, subtotals and summary statistics."""

import logging
import re
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from errbar.io.numbers import parse_numbers
from errbar.io.quoting import quote_values
from errbar.io.text import apply_rewrites, to_arrow_text

logger = logging.getLogger(__name__)

MAX_COLUMN_COUNT = 50
MIN_TERM_COUNT = 5
RELATIVE_TOLERANCE = 1e-3  # The aggregated cells may have been rounded.

_TOTAL = r"(grand )?totals?|sum|summe|gesamt"
_TOTAL_SUBSTRING = r"(?i)total|summe|gesamt|ergebnis|\bsum\b"
_STANDARD = r"(std?|standard)\W*"
_UNIT_REWRITES = [(r"(\d)\pZ?[\pL°]\D*$", r"\1")]

# Each label pattern, and the values that a row with that label may hold for a column.
_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    _TOTAL: lambda values: [values.sum(), values.mean()],
    r"mean|average|avg": np.mean,
    r"median": np.median,
    r"mode": lambda values: pd.Series(values).mode(),
    r"min(imum)?": np.min,
    r"max(imum)?": np.max,
    r"range": np.ptp,
    r"n|count": len,
    r"var(iance)?": lambda values: _compute_stds(values) ** 2,
    r"cv": lambda values: np.outer([1, 100], _compute_stds(values) / values.mean()),
    rf"s\.?dm?|{_STANDARD}(dev(iation)?)?": lambda values: _compute_stds(values),
    rf"s\.?em?|{_STANDARD}err(or)?": lambda values: _compute_stds(values) / len(values) ** 0.5,
}


def find_statistic(label: str) -> str | None:
    """Return the key in `_STATISTICS` of the statistic that `label` names, or None."""
    return next((key for key in _STATISTICS if re.fullmatch(rf"(?i)({key})\W*", label)), None)


def is_aggregate_row(statistic: str, table: pd.DataFrame, max_offset: int) -> bool:
    """Return whether most numbers in the last row of `table` are `statistic` of their column.

    Up to `max_offset` rows directly above it may be other statistics, and so be excluded. A total
    needs only one matching column, if its sum exceeds every value in that column.
    """
    is_match, number_count = np.zeros((table.shape[1], max_offset + 1), bool), 0
    for index, (_, column) in enumerate(table.items()):
        text = apply_rewrites(pc.utf8_trim_whitespace(to_arrow_text(column)), _UNIT_REWRITES)
        parses = [values for values in parse_numbers(text) if np.isfinite(values[-1])]
        number_count += bool(parses)
        for values, offset in product(parses, range(max_offset + 1)):
            actual, terms = values[-1], values[: -1 - offset]
            terms = terms[np.isfinite(terms)]
            if len(terms) < 2:
                continue
            tolerance = _compute_tolerance(actual, text[-1].as_py())
            with np.errstate(all="ignore"):
                errors = np.abs(np.ravel(_STATISTICS[statistic](terms)) - actual)
            if statistic == _TOTAL and errors[0] <= tolerance < abs(actual) - abs(terms).max():
                return True
            is_match[index, offset] |= (errors <= tolerance).any()
    return bool(2 * is_match.sum(axis=0).max() > number_count)


def find_total_rows(features: pd.DataFrame, target: np.ndarray) -> np.ndarray:
    """Return the mask of the rows whose `target` is a sum of other rows, and log their labels.

    A subtotal must be labeled as one, and sum the run of rows above it. The first or last row needs
    no label if it also sums all other rows in a column of `features`.
    """
    y = target.reshape(len(target), -1)[:, 0]
    is_total, has_label = np.zeros((2, len(y)), bool)
    columns = [column for _, column in features.iloc[:, :MAX_COLUMN_COUNT].items()]
    for column in columns:
        if isinstance(column.dtype, pd.CategoricalDtype):
            has_label |= column.cat.categories.str.contains(_TOTAL_SUBSTRING)[column.array.codes]
        elif isinstance(column.dtype, pd.StringDtype):
            has_label |= column.str.contains(_TOTAL_SUBSTRING, na=False).to_numpy()

    start, sums = 0, np.append(0, np.cumsum(y))
    for row in np.flatnonzero(has_label).tolist():
        if y[row] and abs(y[row] - (sums[row] - sums[start])) <= _compute_tolerance(y[row]):
            is_total[row], start = True, row + 1
    # If two labeled rows are not sums, the label is a level and the other matches are coincidences.
    is_total &= is_total.sum() >= has_label.sum() - 1

    for row in (len(y) - 1, 0):
        is_term = ~is_total & (np.arange(len(y)) != row)
        if is_term.sum() >= MIN_TERM_COUNT and _is_sum(y[row], y[is_term]):
            numeric = (column.to_numpy() for column in columns if column.dtype.kind == "f")
            is_total[row] |= has_label[row] or any(_is_sum(x[row], x[is_term]) for x in numeric)
    if len(labels := features.index[is_total]):
        logger.warning("Skipped row(s) %s: sums of other rows.", quote_values(labels))
    return is_total


def _is_sum(value: float, terms: np.ndarray) -> bool:
    """The factor 2.1 excludes the last term of a doubling series, which nearly equals the sum."""
    is_dominant = abs(value) > 2.1 * np.fmax.reduce(abs(terms))
    return bool(is_dominant and abs(value - np.nansum(terms)) <= _compute_tolerance(value))


def _compute_tolerance(value: float, cell: str = "") -> float:
    """Return the relative tolerance of `value`, plus half the last digit of any `cell` text."""
    decimals = re.search(r"[.,](\d+)\D*$", cell)
    resolution = 10.0 ** -((len(decimals[1]) if decimals else 0) + 2 * ("%" in cell)) if cell else 0
    return resolution / 2 + RELATIVE_TOLERANCE * abs(value)


def _compute_stds(values: np.ndarray) -> np.ndarray:
    return np.array([values.std(), values.std(ddof=1)])
