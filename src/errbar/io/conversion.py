"""Conversion of a column of a known kind ("number", "date" or "time") to floats.

Messages identify a cell by the name of its series and its index label, which for a file is the row
number that a spreadsheet shows.
"""

import re
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from errbar.errors import ErrbarError
from errbar.io import datetimes, numbers
from errbar.io.parse_options import NUMERIC_NA_VALUES, ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.io.text import match_regex, to_arrow_text

_KINDS = {"i": "number", "u": "number", "f": "number", "M": "date", "m": "time"}
_AMBIGUITY_HINTS = {
    "number": "its mark may be a decimal or a thousands separator. Convert the column to numbers; "
    'the command also accepts decimal="," or decimal="."',
    "date": "the day or the month may come first. Write the dates as YYYY-MM-DD; "
    'the command also accepts dates="dmy" or dates="mdy".',
}


def get_column_kind(column: pd.Series) -> str:
    """Return "number", "date", "time" or "label", from the dtype of `column` alone."""
    if column.dtype.kind == "c":
        raise ErrbarError(f"Complex data not supported, as in column {quote_value(column.name)}.")
    return _KINDS.get(column.dtype.kind, "label")


def to_floats(column: pd.Series, kind: str, options: ParseOptions) -> np.ndarray:
    """Return `column` as float64: NaN if missing, and seconds if `kind` is "date" or "time".

    Raises:
        ErrbarError: If a cell is ambiguous, or cannot be parsed as `kind`.
    """
    dtype_kind = get_column_kind(column)
    if kind == "number" and column.dtype.kind in "biuf":
        return mask_na_values(column, options).to_numpy(np.float64, na_value=np.nan)
    if dtype_kind == kind == "date":
        timestamps = pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy("M8[us]")
        return (timestamps - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    if dtype_kind == kind == "time":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    values, is_unparseable = parse_cells(column, kind, options)
    if kind == "number" and is_unparseable.any():  # Booleans in a text or categorical dtype.
        words = pc.utf8_lower(pc.utf8_trim_whitespace(to_arrow_text(column)))
        is_boolean = match_regex(words, "^(true|false)$")
        values = np.where(is_boolean, match_regex(words, "^true$"), values)
        is_unparseable &= ~is_boolean
    if is_unparseable.any():
        reject_unparseable_cells(column, is_unparseable, kind)
    return values


def to_numeric_column(column: pd.Series, options: ParseOptions) -> pd.Series:
    """Return `column` parsed as numbers, with the same index and name."""
    values = to_floats(column, "number", options)
    return pd.Series(values, column.index, name=column.name, copy=False)


def mask_na_values(column: pd.Series, options: ParseOptions) -> pd.Series:
    """Return the numeric `column` with NaN for each value in `options.na_values`."""
    return column.mask(column.isin(parse_na_values(options))) if options.na_values else column


def normalize_cells(column: pd.Series, options: ParseOptions) -> pa.Array:
    """Return the cells as trimmed text without the column's unit; a missing value is null."""
    text = pc.utf8_trim_whitespace(to_arrow_text(column))
    if unit := options.get_unit(column.name):
        text = pc.replace_substring_regex(text, rf"(\d)\pZ?{re.escape(unit)}$", r"\1")
    markers = [*NUMERIC_NA_VALUES, *(marker.strip().lower() for marker in options.na_values)]
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(markers, text.type)), None, text)


def parse_cells(column: pd.Series, kind: str, options: ParseOptions) -> tuple[np.ndarray, ...]:
    """Return the values, and the mask of the cells that are neither missing nor of `kind`."""
    is_number = kind == "number"
    values = numbers.parse_literals(to_arrow_text(column), options.decimal) if is_number else None
    is_unparseable = np.zeros(len(column), bool)
    if values is None:
        text = normalize_cells(column, options)
        values = numbers.parse_literals(text, options.decimal) if is_number else None
    if values is None:
        cells = text.fill_null("").dictionary_encode()
        values = _parse_distinct(column, cells, kind, options)[cells.indices.to_numpy()]
        is_unparseable = np.isnan(values) & text.is_valid().to_numpy(zero_copy_only=False)
        if is_number and not is_unparseable.any():
            _check_currency(column, cells, options.get_unit(column.name))
    if is_number and options.na_values:
        values = np.where(np.isin(values, parse_na_values(options)), np.nan, values)
    return values, is_unparseable


def describe_cell(column: pd.Series, mask: np.ndarray) -> str:
    """Return the row label and the quoted value of the first cell under `mask`."""
    index = int(np.argmax(mask))
    return f"row {column.index[index]} has {quote_value(column.iloc[index])}"


def reject_unparseable_cells(column: pd.Series, is_unparseable: np.ndarray, kind: str) -> NoReturn:
    """Raise an error that names the first cell under `is_unparseable`."""
    count = is_unparseable.sum()
    count_note = f" ({count:,} cells are not {kind}s)" if count > 1 else ""
    raise ErrbarError(
        f"Column {quote_value(column.name)} should hold {kind}s, but "
        f"{describe_cell(column, is_unparseable)}{count_note}. Correct it, mark it as missing (an "
        "empty cell, or the command's `na` option), or list the column in `categorical`."
    )


def _parse_distinct(
    column: pd.Series, cells: pa.DictionaryArray, kind: str, options: ParseOptions
) -> np.ndarray:
    """Return the values of `cells.dictionary`. The column's own format overrides `options`."""
    distinct, codes = cells.dictionary, cells.indices.to_numpy()
    if kind == "time":
        return datetimes.parse_times(distinct, options.get_unit(column.name))
    # A format is True for the parser's first result (decimal point, day first), else False.
    if kind == "number":
        first, second = numbers.parse_numbers(distinct)
        formats = {mark == "." for mark in numbers.detect_decimal_marks(first, second)}
        default_format = {".": True, ",": False}.get(options.decimal or "")
        if options.decimal is None and not match_regex(distinct, ",").any():
            default_format = True
        _check_percentages(column, cells, np.fmin(abs(first), abs(second)))
    else:
        first, second = datetimes.parse_dates(distinct)
        formats, default_format = datetimes.detect_day_first(distinct), options.day_first
    prefers_first = formats.pop() if len(formats) == 1 else None if formats else default_format
    is_ambiguous = (first != second) & ~np.isnan(first) & ~np.isnan(second)
    if prefers_first is None and is_ambiguous.any():
        hint = f"the column mixes two {kind} formats." if formats else _AMBIGUITY_HINTS[kind]
        _reject_ambiguous_cells(column, f"{describe_cell(column, is_ambiguous[codes])}, and {hint}")
    preferred, fallback = (first, second) if prefers_first else (second, first)
    return np.where(np.isnan(preferred), fallback, preferred)


def _check_currency(column: pd.Series, cells: pa.DictionaryArray, unit: str | None) -> None:
    """Raise if an amount has a currency other than `unit`, or than the column's first one."""
    cell_currencies = numbers.extract_currencies(cells.dictionary)
    expected = [numbers.normalize_currency(unit)] if unit else []
    currencies = list(dict.fromkeys([*expected, *filter(None, cell_currencies)]))
    if len(currencies) > 1:
        is_other = np.array([currency in currencies[1:] for currency in cell_currencies])
        cell = describe_cell(column, is_other[cells.indices])
        raise ErrbarError(
            f"Column {quote_value(column.name)} should hold numbers in "
            f"{quote_value(unit or currencies[0])}, but {cell}. "
            f"Convert the amounts in {quote_values(currencies[1:])}."
        )


def _check_percentages(column: pd.Series, cells: pa.DictionaryArray, sizes: np.ndarray) -> None:
    """Raise for 15 in a column with 12%, though not for 0.15. `sizes` are the absolute values."""
    is_percentage = match_regex(cells.dictionary, "%") & (sizes > 0)
    lacks_sign = ~is_percentage & (sizes > max(1, 10 * sizes[is_percentage].max(initial=0)))
    if is_percentage.any() and lacks_sign.any():
        percentage = describe_cell(column, is_percentage[cells.indices])
        number = describe_cell(column, lacks_sign[cells.indices])
        _reject_ambiguous_cells(
            column, f"{percentage}, but {number}. Write all with % or all without."
        )


def _reject_ambiguous_cells(column: pd.Series, reason: str) -> NoReturn:
    raise ErrbarError(f"Column {quote_value(column.name)} is ambiguous: {reason}")


def parse_na_values(options: ParseOptions) -> np.ndarray:
    """Return each of `options.na_values` as a number, or NaN if it is none."""
    point, comma = numbers.parse_numbers(pa.array(options.na_values, pa.large_string()))
    return np.where(np.isnan(point), comma, point)
