"""Footer detection: the notes, totals and statistics that follow a table's last data row."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from errbar.io.aggregates import MAX_COLUMN_COUNT, find_statistic, is_aggregate_row
from errbar.io.cell_types import CellTypes, detect_short_rows, is_blank
from errbar.io.text import fold_label, to_text

MAX_FOOTER_ROW_COUNT = 50
REFERENCE_ROW_COUNT = 100
MIN_SUMMARY_STATISTIC_COUNT = 3

_COMMENT = re.compile(r"#+( .*[^\W\d]|\W*$)")
_SENTENCE = re.compile(r".*:(\s|$)|(\S+\s+){2}\S")


@dataclass(frozen=True)
class ModelInputs:
    """The cells that a fitted model accepts.

    Attributes:
        levels: The levels of all its categorical columns.
        numeric_columns: The names of its columns that reject text.
    """

    levels: Collection[str]
    numeric_columns: Collection[str]


def has_final_data_row(grid: pd.DataFrame) -> bool:
    """Return whether the last row starts with a number or a repeated label: the fast path."""
    first_column, cell = grid.iloc[:, 0], grid.iloc[-1, 0]
    if not isinstance(cell, str):
        return bool(pd.notna(cell))
    is_number = bool(re.fullmatch(r"-?\d+(\.\d+)?", cell))
    return is_number or (not is_blank(cell) and (first_column == cell).sum() > 1)


@dataclass
class FooterDetector(CellTypes):
    """A classifier of a table's trailing rows. A `row` argument indexes `row_numbers`.

    Attributes:
        grid: The table's last block.
        names: The name of each column of `grid` that belongs to the table.
        read_columns: Reads the given columns of the whole table.
        model_inputs: If provided, every row that the model accepts is data, even an aggregate.
    """

    grid: pd.DataFrame
    names: dict[int, str]
    read_columns: Callable[[list[int]], pd.DataFrame]
    model_inputs: ModelInputs | None

    def __post_init__(self) -> None:
        reference_count = max(5, min(REFERENCE_ROW_COUNT, 20_000 // len(self.names)))
        rows = self.grid.iloc[-MAX_FOOTER_ROW_COUNT - reference_count :]
        cells = to_text(pd.Series(rows.to_numpy(object).ravel(), dtype=object)).fillna("")
        self.text = cells.str.strip().to_numpy(object).reshape(rows.shape)
        super().__init__(self.text.ravel().tolist(), rows.shape[1])
        self.row_numbers = rows.index.to_numpy()
        self.is_short = detect_short_rows(rows, max(self.names))
        self.levels = set(map(fold_label, self.model_inputs.levels if self.model_inputs else ()))

    def count_rows(self) -> int:
        """Return the number of trailing rows of `grid` that are not data."""
        start = end = len(self.row_numbers)
        min_start = max(1, end - MAX_FOOTER_ROW_COUNT)
        # Blank lines separate a footer only in a table that is not double-spaced.
        section_starts = np.flatnonzero(np.diff(self.row_numbers) > 1) + 1
        if len(section_starts) <= max(2, end // 3):
            for first in section_starts[section_starts >= min_start].tolist():
                if all(self._is_footer(row, is_separated=True) for row in range(first, end)):
                    start = first
                    break
        while start > min_start and self._is_footer(start - 1, is_separated=False):
            start -= 1
        return end - start

    def _is_footer(self, row: int, is_separated: bool) -> bool:
        """`is_separated` means that `row` is in a section that a blank line precedes."""
        columns = np.flatnonzero(self.is_numeric[row] | self.is_text[row]).tolist()
        if not columns or self.is_numeric[row, columns[0]]:
            return False
        column, label = columns[0], self.text[row, columns[0]]
        if fold_label(label) in self.levels and not self._is_text_rejected(row, column):
            return False
        if (to_text(self.grid[column].loc[: self.row_numbers[row] - 1]).str.strip() == label).any():
            return False
        if statistic := find_statistic(label):
            return self._is_summary(row, column, len(columns), statistic)
        return self._is_note(row, column, len(columns), is_separated)

    def _find_numeric_columns_above(self, row: int) -> np.ndarray:
        return self.find_numeric_columns(np.flatnonzero(self.is_numeric[:row].any(axis=1)))

    def _is_text_rejected(self, row: int, column: int) -> bool:
        if self.model_inputs and column in self.names:
            return self.names[column] in self.model_inputs.numeric_columns
        return column not in self.names or bool(self._find_numeric_columns_above(row)[column])

    def _is_note(self, row: int, column: int, cell_count: int, is_separated: bool) -> bool:
        """A note is prose that does not match the column types; separators may split it."""
        label, is_short = self.text[row, column], bool(self.is_short[row])
        is_numeric_column = self._find_numeric_columns_above(row)
        is_mistyped = self.is_text[row] & is_numeric_column
        is_comment = bool(_COMMENT.match(label))
        is_sentence = is_comment or bool(_SENTENCE.match(label))
        if cell_count == 1:
            if is_comment or (is_sentence and (is_separated or is_short)):
                return True
            if is_mistyped.any():
                return is_separated or (" " in label and self._is_text_rejected(row, column))
            return is_separated and " " in label and is_short
        if not (is_sentence or (is_separated and " " in label)):
            return False
        if is_mistyped[column] and self._is_text_rejected(row, column):
            return True
        if not (self.is_numeric[row] & is_numeric_column).any():
            surplus_cells = self.text[row, ~self.grid.columns.isin(list(self.names))]
            return is_mistyped.any() or any(surplus_cells) or is_short
        # Prose has a space after each comma, as in "Source agency, 2024"; data rows do not.
        first_cell, cell = map(str, self.grid[column + 1].iloc[[0, row - len(self.text)]])
        return is_short and cell.startswith(" ") and not first_cell.startswith(" ")

    def _is_summary(self, row: int, column: int, cell_count: int, statistic: str) -> bool:
        """The label alone is insufficient: "Total" and "Max" may be levels."""
        if any(self._is_text_rejected(row, j) for j in np.flatnonzero(self.is_text[row]).tolist()):
            return True
        if self.model_inputs or cell_count == 1:
            return self.model_inputs is None
        statistics = [find_statistic(label) for label in self.text[:, column]]
        start = row
        while start > 1 and statistics[start - 1] and row - start < MAX_FOOTER_ROW_COUNT:
            start -= 1
        if start >= 10 and len({*statistics[start:]} - {None}) >= MIN_SUMMARY_STATISTIC_COUNT:
            return True
        columns = [j for j, cell in enumerate(self.text[row]) if cell and j > column]
        table = self.read_columns(columns[:MAX_COLUMN_COUNT]).loc[: self.row_numbers[row]]
        return is_aggregate_row(statistic, table, max_offset=row - start)
