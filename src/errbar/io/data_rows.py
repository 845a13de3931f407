"""Extraction of a table's data rows from a grid with blank rows, repeated headers and footers."""

import logging
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, takewhile
from typing import Protocol

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.cell_types import detect_content, detect_numeric_cells, detect_short_rows, is_blank
from errbar.io.footer import MAX_FOOTER_ROW_COUNT, FooterDetector, ModelInputs, has_final_data_row
from errbar.io.frames import deduplicate_names
from errbar.io.header import find_header
from errbar.io.quoting import quote_value

logger = logging.getLogger(__name__)

HEAD_ROW_COUNT = 200


class Source(Protocol):
    """A text file or a sheet: a grid of cells that contains a table."""

    @property
    def separator(self) -> str:
        """The character between cells: " " for any run of whitespace, and "" in a sheet."""

    def read_head(self, row_count: int) -> list[list[str]]:
        """Return up to `row_count` leading rows as text."""

    def read_grids(self, start: int, width: int) -> Generator[pd.DataFrame]:
        """Yield blocks from row index `start`, with columns 0, 1, ... and 1-based row labels."""


class DataRows:
    """The rows of `source` below its header. The constructor reads up to the first data row.

    Args:
        source: The file or sheet.
        expected: See `find_header`.
        header_row: See `find_header`.
        stack: Closes `source`.

    Attributes:
        header: The verbatim header cell of each column of the table, or None without a header.
        names: The unique name of each column of `source` that belongs to the table, by index.
    """

    def __init__(
        self, source: Source, expected: Collection[str], header_row: int | None, stack: ExitStack
    ) -> None:
        head = source.read_head(max(HEAD_ROW_COUNT, (header_row or 0) + 20))
        if all(is_blank(cell) for record in head for cell in record):
            head = source.read_head(50 * HEAD_ROW_COUNT)
        header, start = find_header(head, expected, header_row)
        width = max(map(len, [*head[start:], header or ()]))
        self._source, self._start, self._width = source, start, width
        self._labels = {j: cell for j, cell in enumerate(header or ()) if not is_blank(cell)}
        grids, leading_grids = stack.enter_context(closing(source.read_grids(start, width))), []
        for grid in grids:
            leading_grids.append(grid)
            if len(rows := self._drop_non_data_rows(grid)):
                break
        else:
            raise ErrbarError("it has a header but no rows.")
        self._grids = chain(leading_grids, grids)
        # Without a header, columns are identified by index, so empty ones are retained. Cells
        # beyond a header's end are not columns: an unquoted separator has shifted their row.
        columns = list(range(width))
        if header is not None:
            unnamed = rows.columns[: len(header)].difference(list(self._labels))
            nonblank = [j for j in unnamed if detect_content(rows[j]).any()]
            columns = sorted([*self._labels, *nonblank])
        self.header = tuple(header[j] for j in columns) if header else None
        names = deduplicate_names(self.header or [str(j + 1) for j in columns])
        self.names = dict(zip(columns, names, strict=True))

    def read_blocks(self, model_inputs: ModelInputs | None) -> Iterator[pd.DataFrame]:
        """Yield the data rows once, in blocks whose columns are `names`."""
        buffered, skipped_count, self._short_count = None, 0, 0
        for grid in self._grids:
            # In a one-column table, an empty row is a missing value.
            rows = grid if len(self.names) == 1 else self._drop_non_data_rows(grid)
            skipped_count += len(grid) - len(rows)
            if not len(rows):
                continue
            # A block is buffered until the next is read, because the last may end in a footer.
            if buffered is not None and _detect_nonblank(rows).sum() <= 2 * MAX_FOOTER_ROW_COUNT:
                rows = pd.concat([buffered, rows])
            elif buffered is not None:
                yield self._select_columns(buffered)
            buffered = rows
        if buffered is not None:
            # Empty lines that end a one-column file are padding; a quoted "" there is a row.
            row_count = np.flatnonzero(buffered.notna().any(axis=1))[-1] + 1
            skipped_count += len(buffered) - row_count
            yield self._select_columns(self._drop_footer(buffered.iloc[:row_count], model_inputs))
        if skipped_count:
            logger.info("Skipped %s empty or repeated header row(s).", f"{skipped_count:,}")
        if self._short_count:
            logger.warning(f"{self._short_count:,} row(s) end early; their last cells are missing.")

    def _drop_non_data_rows(self, grid: pd.DataFrame) -> pd.DataFrame:
        """Drop blank rows, and the repeated headers of concatenated files."""
        grid, cells = grid[_detect_nonblank(grid)], self._labels
        if len(cells) < 2 or max(cells) not in grid or detect_numeric_cells([cells[max(cells)]])[0]:
            return grid
        is_header = np.ones(len(grid), bool)
        for column, cell in cells.items():
            is_header &= (grid[column] == cell).to_numpy()
            if not is_header.any():
                return grid
        return grid[~is_header]

    def _select_columns(self, grid: pd.DataFrame) -> pd.DataFrame:
        """Return the columns `names`, and count short rows. Raise if cells may be misaligned."""
        columns = list(self.names)
        for column in grid.columns.difference(columns):
            if len(surplus := grid[column][detect_content(grid[column])]):
                raise ErrbarError(
                    f"row {surplus.index[0]} has more cells than the table has columns, such as "
                    f"{quote_value(surplus.iloc[0])}. Quote any cell that contains the separator."
                )
        if len(columns) > 1:
            short_rows = grid.index[detect_short_rows(grid, columns[-1])]
            self._short_count += len(short_rows)
            if self._source.separator == " " and len(short_rows):
                raise ErrbarError(
                    f"row {short_rows[0]} has {grid.loc[short_rows[0]].count()} cells for "
                    f"{len(columns)} columns, and whitespace does not show which are missing. "
                    "Write NA for those, and quote names that contain a space."
                )
        if list(grid.columns) != columns:
            absent_columns = [column for column in columns if column not in grid]
            grid = grid.reindex(columns=columns).astype(dict.fromkeys(absent_columns, "str"))
        return grid.set_axis(list(self.names.values()), axis=1)

    def _drop_footer(self, grid: pd.DataFrame, model_inputs: ModelInputs | None) -> pd.DataFrame:
        def read_columns(columns: list[int]) -> pd.DataFrame:
            """Blocks that were already yielded are read again; few files need this."""
            blocks, first_row = [], grid.index[0]
            if first_row > self._start + 1:
                with closing(self._source.read_grids(self._start, self._width)) as grids:
                    for block in takewhile(lambda block: block.index[0] < first_row, grids):
                        blocks.append(block.loc[: first_row - 1].reindex(columns=columns))
            return pd.concat([*blocks, grid[columns]])

        if len(self.names) < 2 or has_final_data_row(grid):
            return grid
        end = len(grid) - FooterDetector(grid, self.names, read_columns, model_inputs).count_rows()
        for row_number, row in grid.iloc[end:].iterrows():
            label = quote_value(str(row[detect_content(row)].iloc[0]).strip())
            logger.warning("Skipped row %d, which reads as a footer: %s.", row_number, label)
        return grid.iloc[:end]


def _detect_nonblank(grid: pd.DataFrame) -> np.ndarray:
    """Return the mask of the rows with content. The first column usually suffices."""
    has_content = np.zeros(len(grid), bool)
    for column in grid.columns:
        if has_content.all():
            break
        has_content[~has_content] = detect_content(grid[column][~has_content])
    return has_content
