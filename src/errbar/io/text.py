"""Conversion of cells to text, and the string operations that the parsers share."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_INTEGER = re.compile(r"^0*(\d+)(?:[.,]0*)?$")


def is_text(column: pd.Series) -> bool:
    """Return whether `column` has a string or object dtype."""
    return column.dtype.kind in "OUS" and not isinstance(column.dtype, pd.CategoricalDtype)


def to_text(column: pd.Series) -> pd.Series:
    """Return `column` in a string dtype. A missing value stays missing."""
    if isinstance(column.dtype, pd.StringDtype):
        return column
    cells = [format_cell(cell) for cell in column.astype(object).where(column.notna(), None)]
    return pd.Series(cells, column.index, dtype="str", name=column.name)


def format_cell(cell: object) -> str | None:
    """Return text that the parsers convert back to `cell`; None stays None."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, np.timedelta64):
        return str(pd.Timedelta(cell))
    if isinstance(cell, float | np.floating | Decimal):
        text = str(cell).removesuffix(".0")
        # Exactly three decimals are ambiguous with a thousands group.
        return text + "0" if text[-4:-3] == "." and text[-3:].isdigit() else text
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def to_arrow(column: pd.Series, arrow_type: pa.DataType | None = None) -> pa.Array:
    """Return `column` as one array. NaN becomes null, except in a `pd.ArrowDtype` column."""
    array = pa.array(column, arrow_type, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def to_arrow_text(column: pd.Series) -> pa.Array:
    """Return `to_text(column)` as a `large_string` array."""
    return to_arrow(to_text(column), pa.large_string())


def match_regex(text: pa.Array, pattern: str) -> np.ndarray:
    """Return the mask of the cells that contain the RE2 `pattern`; False for a null."""
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def apply_rewrites(text: pa.Array, rewrites: Iterable[tuple[str, str]]) -> pa.Array:
    """Apply each (RE2 pattern, replacement) pair of `rewrites` to `text`, in order."""
    for pattern, replacement in rewrites:
        if match_regex(text, pattern).any():  # Matching is many times faster than replacing.
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def get_raw_bytes(text: pa.LargeStringArray) -> bytes:
    """Return the concatenated cells, which are much faster to search than each cell is."""
    if len(text) == 0 or text.buffers()[2] is None:
        return b""
    offsets = np.frombuffer(text.buffers()[1], np.int64)
    return text.buffers()[2][offsets[text.offset] : offsets[text.offset + len(text)]].to_pybytes()


def normalize_label(label: str) -> str:
    """Normalize the Unicode form, spacing, a final period, and integers such as "7.0" and "007"."""
    label = _INVISIBLE.sub("", unicodedata.normalize("NFKC", label))
    label = " ".join(label.split()).removesuffix(".")
    return match[1] if (match := _INTEGER.match(label)) else label


def fold_label(label: str) -> str:
    """Return the normalized, case-folded form of `label`."""
    return normalize_label(label).casefold()
