"""Writing of delimited text, with spreadsheet formulas escaped."""

import logging
from collections.abc import Sequence
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from errbar.io.formatting import format_column
from errbar.io.text import get_raw_bytes, match_regex

logger = logging.getLogger(__name__)

# -5, +44 20 7946 and @name evaluate nothing, so they are not escaped.
_FORMULA = r"(?s)^\s*(=.|[-+@].*([(!|=&*^]|[^eE]\+)|[-+]\$?[A-Z]{1,3}\$?\d+$)"


class CsvWriter:
    """A writer of UTF-8 rows to `file`, with `separator` between cells."""

    def __init__(self, file: IO[bytes], separator: str) -> None:
        self.file, self.separator, self.has_header = file, separator, False

    def write_rows(self, header: Sequence[str], columns: Sequence[pd.Series]) -> None:
        """Append the rows of `columns`. The first call also writes `header`."""
        if not self.has_header:
            names = self._format_cells(pd.Series(header, dtype="str")).to_pylist()
            self.file.write((self.separator.join(names) + "\n").encode())
            self.has_header = True
        rows = _join_cells(*map(self._format_cells, columns), separator=self.separator)
        lines = pa.LargeListArray.from_arrays([0, len(rows)], rows)
        self.file.write(pc.binary_join(lines, pa.scalar("\n", pa.large_string()))[0].as_buffer())
        self.file.write(b"\n")

    def _format_cells(self, column: pd.Series) -> pa.Array:
        nullable_text = format_column(column)
        text = nullable_text.fill_null("")
        if column.dtype.kind in "iuf":
            return text
        raw = get_raw_bytes(text)
        may_be_formula = any(byte in raw for byte in b"=+@(!|&*^")
        may_be_formula |= b"-" in raw and raw.lower() != raw
        if may_be_formula and (is_formula := match_regex(text, _FORMULA)).any():
            logger.warning("Cells that are spreadsheet formulas get a leading apostrophe.")
            text = pc.if_else(is_formula, _join_cells("'", text), text)
        # Other separators are quoted too, or a spreadsheet could split a formula out of a cell.
        special = f'{self.separator}"\r\n;\t'
        if any(byte in raw for byte in special.encode()):
            quoted = _join_cells('"', pc.replace_substring(text, '"', '""'), '"')
            text = pc.if_else(match_regex(text, f"[{special}]"), quoted, text)
        if isinstance(column.dtype, pd.ArrowDtype):  # Parquet distinguishes "" from null.
            text = pc.if_else(pc.equal(nullable_text, "").fill_null(False), '""', text)
        return text


def _join_cells(*operands: pa.Array | str, separator: str = "") -> pa.Array:
    """Concatenate `operands` row by row; a string is broadcast."""
    strings = (pc.cast(operand, pa.large_string()) for operand in (*operands, separator))
    return pc.binary_join_element_wise(*strings)
