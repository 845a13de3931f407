"""Reading of one sheet of an Excel or OpenDocument workbook."""

import re
import zlib
from collections.abc import Collection, Generator
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import pandas as pd
import python_calamine as calamine

from errbar.errors import ErrbarError
from errbar.io.quoting import quote_value, quote_values
from errbar.io.text import format_cell
from errbar.utils.limits import check_limit

BLOCK_ROW_COUNT = 50_000
EXCEL_EPOCH = datetime(1899, 12, 31)


@dataclass(frozen=True)
class Sheet:
    """A sheet's `rows` of cells, in the workbook's types. Implements `data_rows.Source`."""

    rows: list[list[Any]]
    separator = ""

    def read_head(self, row_count: int) -> list[list[str]]:
        """Return the first `row_count` rows as text."""
        return [[format_cell(cell) or "" for cell in row] for row in self.rows[:row_count]]

    def read_grids(self, start: int, width: int) -> Generator[pd.DataFrame]:
        """Yield blocks of object columns from row index `start`."""
        for offset in range(start, len(self.rows), BLOCK_ROW_COUNT):
            rows = self.rows[offset : offset + BLOCK_ROW_COUNT]
            yield pd.DataFrame(rows, range(offset + 1, offset + 1 + len(rows)), dtype=object)


def read_sheet(path: Path, key: str | None, expected: Collection[str]) -> Sheet:
    """Read the sheet whose name or 1-based number is `key`, or that best matches `expected`."""
    try:
        if is_zipfile(path):
            _check_size(path)
        with path.open("rb") as file:
            workbook = calamine.load_workbook(file)
        if key is not None:
            return _load_sheet(workbook, _find_sheet_name(key, workbook.sheet_names))
        sheets = {
            sheet.name: _load_sheet(workbook, sheet.name)
            for sheet in workbook.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and sheet.visible == calamine.SheetVisibleEnum.Visible
        }
    except (calamine.CalamineError, BadZipFile, zlib.error, NotImplementedError) as error:
        raise ErrbarError(f"it is not a workbook, or is corrupt or encrypted ({error}).") from None
    scores = {name: _score_sheet(sheet, expected) for name, sheet in sheets.items() if sheet.rows}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise ErrbarError(f"it has the sheets {quote_values(best)}. Select one with `sheet`.")
    return sheets[best[0]] if best else Sheet([])


def _load_sheet(workbook: Any, name: str) -> Sheet:
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges or []
    except calamine.MergedCellsNotSupported:  # OpenDocument
        sheet, merged_ranges = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows = sheet.to_python(skip_empty_area=False)
    # A vertically merged cell applies to each of its rows, but is stored only in the first.
    for (top, left), (bottom, right) in merged_ranges:
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    _restore_durations(rows)
    return Sheet(rows)


def _score_sheet(sheet: Sheet, expected: Collection[str]) -> tuple[int, bool]:
    """Return the max count of `expected` names in one row, and whether `sheet` is at least 2x2."""
    names = {name.casefold() for name in expected}
    matches = (names & {cell.strip().casefold() for cell in row} for row in sheet.read_head(50))
    return max(map(len, matches)), len(sheet.rows) > 1 and len(sheet.rows[0]) > 1


def _restore_durations(rows: list[list[Any]]) -> None:
    """Under a format such as h:mm, a duration of 24 hours or more is read as a date in 1900."""
    for index, column in enumerate(zip(*rows, strict=True)):
        if time in set(map(type, column)) and any(map(_is_overflowed_time, column)):
            for row, cell in zip(rows, column, strict=True):
                if isinstance(cell, time):
                    row[index] = datetime.combine(EXCEL_EPOCH, cell) - EXCEL_EPOCH
                elif _is_overflowed_time(cell):
                    row[index] = datetime.fromisoformat(cell.isoformat()) - EXCEL_EPOCH


def _is_overflowed_time(cell: object) -> bool:
    return isinstance(cell, date) and cell.year == 1900 and cell.month < 3


def _find_sheet_name(key: str, names: list[str]) -> str:
    for name in names:
        if name.strip().casefold() == key.strip().casefold():
            return name
    if key.isdecimal() and 1 <= int(key) <= len(names):
        return names[int(key) - 1]
    raise ErrbarError(f"it has no sheet {quote_value(key)}, only {quote_values(names, 12)}.")


def _check_size(path: Path) -> None:
    """Check the limits first: a sheet is loaded into a dense grid, however small its file."""
    with ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
        check_limit("unpacked bytes", sum(member.file_size for member in members), "it")
        for member in members:
            if "worksheets/" in member.filename and not member.flag_bits & 1:  # Bit 0: encrypted.
                with archive.open(member) as sheet:
                    corner = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', sheet.read(4096))
                if corner:
                    width = sum((code - 64) * 26**i for i, code in enumerate(reversed(corner[1])))
                    check_limit("sheet cells", width * int(corner[2]), "it")
