"""Writing of an Excel workbook in constant memory. No cell is written as a formula."""

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import xlsxwriter

from errbar.errors import ErrbarError
from errbar.io.formatting import Writer, decode_column, format_column, format_value

MAX_ROW_COUNT, MAX_COLUMN_COUNT, MAX_CELL_LENGTH = 1_048_576, 16_384, 32_767

_DECIMAL_LITERAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.([0-9]+))?")
_DATE_FORMATS = {
    datetime: "yyyy-mm-dd hh:mm:ss",
    date: "yyyy-mm-dd",
    time: "hh:mm:ss",
    timedelta: "[h]:mm:ss",
}


@contextmanager
def open_excel_writer(file: IO[bytes]) -> Iterator[Writer]:
    """Yield a function that appends rows to the sheet "predictions" of a workbook in `file`."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        workbook = xlsxwriter.Workbook(file, options)
        writer = _SheetWriter(workbook)
        try:
            yield writer.write_rows
            workbook.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
        finally:
            writer.sheet.row_data_fh.close()


class _SheetWriter:
    """A sheet of `workbook`, and the index `row` of its next row."""

    def __init__(self, workbook: xlsxwriter.Workbook) -> None:
        self.sheet, self.row = workbook.add_worksheet("predictions"), 0
        self.get_format = cache(lambda pattern: workbook.add_format({"num_format": pattern}))

    def write_rows(self, header: Sequence[str], columns: Sequence[pd.Series]) -> None:
        if max(self.row, 1) + len(columns[0]) > MAX_ROW_COUNT or len(header) > MAX_COLUMN_COUNT:
            raise ErrbarError(
                f"A sheet is limited to {MAX_ROW_COUNT:,} rows and {MAX_COLUMN_COUNT:,} columns. "
                "Write .csv or .parquet instead."
            )
        if self.row == 0:
            for column, name in enumerate(header):
                self._write_text(column, name)
            self.sheet.freeze_panes(1, 0)
            self.row = 1
        is_untyped = [isinstance(column.dtype, pd.StringDtype) for column in columns]
        for record in zip(*map(_to_cells, columns), strict=True):
            for column, cell in enumerate(record):
                self._write_cell(column, cell, is_untyped[column])
            self.row += 1

    def _write_cell(self, column: int, cell: Any, is_untyped: bool) -> None:
        """If `is_untyped` (CSV input), "1.50" becomes a number shown as 1.50; "007" stays text."""
        if is_untyped and len(cell) <= 15 and (match := _DECIMAL_LITERAL.fullmatch(cell)):
            pattern = "0." + "0" * len(match[1]) if match[1] else "0"
            self.sheet.write_number(self.row, column, float(cell), self.get_format(pattern))
        elif isinstance(cell, bool):
            self.sheet.write_boolean(self.row, column, cell)
        elif isinstance(cell, float | int | Decimal) and _is_exact_as_double(cell):
            self.sheet.write_number(self.row, column, _ExactFloat(cell))
        elif isinstance(cell, date | time | timedelta):
            pattern = next(value for key, value in _DATE_FORMATS.items() if isinstance(cell, key))
            self.sheet.write_number(self.row, column, _to_serial(cell), self.get_format(pattern))
        elif text := cell if isinstance(cell, str) else format_value(cell):
            self._write_text(column, text)

    def _write_text(self, column: int, text: str) -> None:
        if len(text) > MAX_CELL_LENGTH:
            raise ErrbarError(
                f"Row {self.row + 1} has a cell of {len(text):,} characters; a sheet's limit is "
                f"{MAX_CELL_LENGTH:,}. Write .csv or .parquet instead."
            )
        if text.startswith("<r>") and text.endswith("</r>"):
            # XlsxWriter would treat this as its own rich-text markup and write it unescaped.
            self.sheet.write_rich_string(self.row, column, text[0], text[1], text[2:])
        else:
            self.sheet.write_string(self.row, column, text)


class _ExactFloat(float):
    """XlsxWriter formats numbers to 16 digits, and a double may need 17."""

    def __format__(self, format_spec: str) -> str:
        return repr(float(self)).removesuffix(".0")


def _to_cells(column: pd.Series) -> list[Any]:
    """Return Python values: text for one that a sheet cannot represent; "" or None if missing."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column.astype(object).where(column.notna(), "").tolist()
    array = decode_column(column)
    if not pa.types.is_temporal(array.type):
        return array.to_pylist()
    # A sheet has no time zones, a resolution of one millisecond, and the years 1900 to 9999.
    pattern = r"((19|[2-9]\d)\d\d-\d\d-\d\d ?)?(-?\d{1,7}:\d\d:\d\d(\.\d{1,3}0*)?)?"
    pairs = zip(array, format_column(column).to_pylist(), strict=True)
    return [cell.as_py() if text and re.fullmatch(pattern, text) else text for cell, text in pairs]


def _to_serial(value: date | time | timedelta) -> float:
    """Return Excel's day count. XlsxWriter's own conversion is a day short on 1900-01-01."""
    if isinstance(value, time):
        value = datetime.combine(date.min, value) - datetime.min
    elif isinstance(value, date):
        timestamp = datetime.fromisoformat(value.isoformat())
        # Excel counts a 29 February 1900.
        value = timestamp - datetime(1899, 12, 31 if timestamp < datetime(1900, 3, 1) else 30)
    return _ExactFloat(value / timedelta(days=1))


def _is_exact_as_double(number: float | Decimal) -> bool:
    if isinstance(number, float):
        return math.isfinite(number)
    # Excel displays 15 digits, and would round a longer integer when it saves the file.
    return Decimal(f"{float(number):.15g}") == number
