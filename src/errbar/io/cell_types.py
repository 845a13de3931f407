"""Classification of raw cells as blank, numeric or text, for header and footer detection.

A numeric cell is a number, a date or a time of day.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from errbar.io.datetimes import parse_dates, parse_times_of_day
from errbar.io.numbers import parse_numbers
from errbar.io.parse_options import NUMERIC_NA_VALUES
from errbar.io.text import match_regex, to_arrow_text


class CellTypes:
    """The types of a grid's `cells`, which are in row-major order. A missing value has no type.

    Attributes:
        is_numeric: Mask of shape (rows, width).
        is_text: Mask of shape (rows, width).
    """

    def __init__(self, cells: Sequence[str], width: int) -> None:
        markers = set(NUMERIC_NA_VALUES)
        is_missing = [is_blank(cell) or cell.strip().lower() in markers for cell in cells]
        self.is_numeric = detect_numeric_cells(cells).reshape(-1, width)
        self.is_text = ~self.is_numeric & ~np.reshape(is_missing, (-1, width))

    def find_numeric_columns(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the mask of the columns with more numeric cells than text cells in `rows`."""
        return self.is_numeric[rows].sum(axis=0) > self.is_text[rows].sum(axis=0)


def is_blank(cell: str) -> bool:
    """Return whether `cell` has only whitespace and separators, which some exports pad with."""
    return not cell.strip(" \t\r\n,;\xa0")


def detect_content(column: pd.Series) -> np.ndarray:
    """Return the mask of the cells of `column` that are neither null nor blank."""
    return match_regex(to_arrow_text(column), r"[^\s,;\x{a0}]")


def detect_numeric_cells(cells: Sequence[str]) -> np.ndarray:
    """Return the mask of the `cells` that are a number, a date or a time of day."""
    text = pa.array([cell.strip() for cell in cells], pa.large_string())
    is_numeric = match_regex(text, r"^-?\d+(\.\d+)?$")  # The fast path.
    is_numeric[~is_numeric] = ~np.isnan(np.fmax(*parse_numbers(text.filter(~is_numeric))))
    is_candidate = ~is_numeric & match_regex(text, r"\d.*[-/.: ].*\d")
    if is_candidate.any():
        text = text.filter(is_candidate)
        is_numeric[is_candidate] = ~np.isnan([*parse_dates(text), parse_times_of_day(text)]).all(0)
    return is_numeric


def detect_short_rows(grid: pd.DataFrame, last_column: int) -> np.ndarray:
    """Return the mask of the rows of `grid` that end before `last_column`."""
    return grid.get(last_column, pd.Series(None, grid.index)).isna().to_numpy()
