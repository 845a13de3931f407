"""Header detection: finding the column names and the first data row among a file's first rows."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from errbar.errors import ErrbarError
from errbar.io.cell_types import CellTypes, detect_numeric_cells, is_blank

logger = logging.getLogger(__name__)

MAX_HEADER_ROW_COUNT = 10

Record = Sequence[str]


def find_header(
    records: Sequence[Record], expected: Collection[str], header_row: int | None
) -> tuple[tuple[str, ...] | None, int]:
    """Return the header's cells, or None, and the index in `records` of the first data row.

    Args:
        records: The first rows of a file.
        expected: Column names that only a header would contain.
        header_row: The header's 1-based row number; 0 for no header, and None to detect it.
    """
    cell_counts = np.array([sum(not is_blank(cell) for cell in record) for record in records], int)
    if not cell_counts.any():
        raise ErrbarError("it is empty.")
    if header_row is None:
        index, start = _detect_header(records, cell_counts, expected)
    elif 0 <= header_row <= len(records):
        index, start = (header_row - 1 if header_row else None), header_row
    else:
        raise ErrbarError(f"`header` must be from 0 to {len(records)}, not {header_row}.")
    if title_count := np.count_nonzero(cell_counts[:start]) - (index is not None):
        logger.info("Skipped %d row(s) of titles or units above row %d.", title_count, start + 1)
    return None if index is None else _align_header(records[index], records[start:]), start


def _detect_header(
    records: Sequence[Record], cell_counts: np.ndarray, expected: Collection[str]
) -> tuple[int | None, int]:
    """Return the index of the header, or None, and the index of the first data row."""
    rows, comment = np.flatnonzero(cell_counts).tolist(), None
    while len(rows) > 1 and _is_comment(records[rows[0]], *cell_counts[[rows[0], rows[-1]]]):
        comment = rows.pop(0)
    width = np.median(cell_counts[rows[len(rows) // 2 :]])
    wide_rows = [i for i in rows if 2 * cell_counts[i] > width or _is_series_header(records[i])]
    names = {name.strip().casefold() for name in expected if re.search(r"[^\W\d]", name)}
    head = _LeadingRows(records, rows)

    candidates: list[int] = []
    for row in wide_rows:
        has_name = any(cell.strip().casefold() in names for cell in records[row])
        if has_name and cell_counts[row] >= width and not head.has_repeated_labels(row):
            return row, head.find_data_start(row)
        if head.is_data(row):
            break
        candidates.append(row)
    if not head.numeric_columns.any() or len(candidates) == len(wide_rows):
        first = next((row for row in wide_rows if cell_counts[row] >= width), wide_rows[0])
        return (None, first) if head.has_repeated_labels(first) else (first, first + 1)
    widest = [row for row in candidates if cell_counts[row] == cell_counts[candidates].max()]
    # Of two candidates, the lower is a row of units if they are adjacent, and otherwise the header.
    while len(widest) > 1 and widest[1] > widest[0] + 1:
        widest.pop(0)
    if widest and cell_counts[widest[0]] >= width - 1:
        return widest[0], head.find_data_start(widest[0])
    start = wide_rows[len(candidates)]
    if comment is not None and len(_strip_comment(records[comment])) == len(records[start]):
        return comment, comment + 1
    earlier = [row for row in rows if row < start]
    while earlier and len(records[earlier[-1]]) > 1 and head.has_column_types(earlier[-1]):
        start = earlier.pop()
    return None, start


class _LeadingRows(CellTypes):
    """A file's first `records`. `rows` indexes those that are neither blank nor comments."""

    def __init__(self, records: Sequence[Record], rows: list[int]) -> None:
        width = max(len(records[row]) for row in rows)
        super().__init__([cell for row in records for cell in [*row, *[""] * width][:width]], width)
        self.records, self.rows = records, rows
        self.numeric_columns = self.find_numeric_columns(rows[len(rows) // 2 :])
        # For each row, the counts of its text cells and numeric cells in the numeric columns.
        self.text_counts = self.is_text[:, self.numeric_columns].sum(axis=1)
        self.numeric_counts = self.is_numeric[:, self.numeric_columns].sum(axis=1)

    def has_column_types(self, row: int) -> bool:
        return self.text_counts[row] == 0 < self.numeric_counts[row]

    def find_data_start(self, header_row: int) -> int:
        """Return the first row below `header_row` that is not units: text in numeric columns."""
        row = header_row + 1
        if row not in self.rows[:-2] or self.is_numeric[row].any():
            return row
        unit_count = self.text_counts[row]
        has_single_unit = unit_count == self.is_text[row].sum() == 1 < len(self.numeric_columns)
        if unit_count >= 2 and row + 1 in self.rows[:MAX_HEADER_ROW_COUNT]:
            return self.find_data_start(row)
        return row + 1 if unit_count >= 2 or has_single_unit else row

    def is_data(self, row: int) -> bool:
        text_count, numeric_count = self.text_counts[row], self.numeric_counts[row]
        if self._is_numeric_header(row, min_count=2 if text_count else 3):
            return False
        return numeric_count > text_count or (text_count == 0 and self.has_repeated_labels(row))

    def has_repeated_labels(self, row: int) -> bool:
        """Return whether most text cells of `row` recur below it, as levels do and names do not."""
        record = self.records[row]
        below = [self.records[i] for i in self.rows if i > row and self.records[i] != record]
        columns = np.flatnonzero(self.is_text[row])[:20].tolist()
        repeat_count = sum(any(other[j : j + 1] == [record[j]] for other in below) for j in columns)
        return 2 * repeat_count > len(columns)

    def _is_numeric_header(self, row: int, min_count: int) -> bool:
        """Return whether `row` is a sequence (indices, years, wavelengths), unlike those below."""
        if not self._is_sequence(row, min_count):
            return False
        below = [other for other in self.rows if other > row][:20]
        cells = [cell.strip() for other in below for cell in self.records[other]]
        if self.is_numeric[row].sum() < 5 and all(map(str.isdigit, cells)):
            return False  # In a table of integers, 1, 2, 3 may be data.
        return bool(below) and not any(self._is_sequence(other, min_count) for other in below)

    def _is_sequence(self, row: int, min_count: int) -> bool:
        """Return whether `row` has ten monotonic numbers, or `min_count` consecutive integers."""
        cells = [self.records[row][j] for j in np.flatnonzero(self.is_numeric[row]).tolist()]
        try:
            values = np.array([float(cell.replace(",", ".")) for cell in cells])
        except ValueError:
            return False
        if len(values) < min_count or not (np.abs(values) < 1e15).all():
            return False
        steps = np.diff(values)
        if len(values) >= 10:
            return bool((steps > 0).all() or (steps < 0).all())
        is_consecutive = all(cell.strip().isdigit() for cell in cells) and (steps == 1).all()
        return bool(is_consecutive and (values[0] in (0, 1) or values[0] > 1800))


def _is_comment(record: Record, cell_count: int, data_cell_count: int) -> bool:
    """A column may be named "#", but then its row has `data_cell_count` cells."""
    has_prefix = bool(re.match(r"#+( |$)", record[0]))
    return has_prefix and (cell_count != data_cell_count or " " in record[0][:2])


def _strip_comment(record: Record) -> tuple[str, ...]:
    return tuple(record[1:] if record[0] == "#" else [record[0].lstrip("# "), *record[1:]])


def _is_series_header(record: Record) -> bool:
    """Return whether `record` is an unnamed index column and one named column."""
    return len(record) == 2 and not record[0] and bool(record[1])


def _align_header(header: Record, data: Sequence[Record]) -> tuple[str, ...]:
    """Return `header` without a comment prefix, and with a cell for each column of `data`."""
    data = [record for record in data if not all(map(is_blank, record))]
    if not data or not header:
        return tuple(header)
    width = Counter(map(len, data)).most_common(1)[0][0]
    if (header[0] == "#" and len(header) == width + 1) or re.match(r"# (?!of )", header[0]):
        return _strip_comment(header)
    # R writes row names without a header cell.
    is_wider = all(len(record) == len(header) + 1 and not is_blank(record[-1]) for record in data)
    row_names = [record[0] for record in data]
    if is_wider and len(header) > 1 and len(set(row_names)) == len(data) > 2:
        is_counter = row_names == [str(number) for number in range(1, len(data) + 1)]
        if is_counter or not detect_numeric_cells(row_names).any():
            return ("", *header)
    return tuple(header)
