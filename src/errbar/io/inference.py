"""Inference of a text column's kind and unit, and of a table's parse options, from samples."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from errbar.io import conversion, datetimes, numbers
from errbar.io.parse_options import AMBIGUOUS_DECIMAL, ParseOptions
from errbar.io.quoting import quote_value
from errbar.io.text import is_text, match_regex, to_arrow_text

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 1000
MAX_LITERAL_COLUMN_COUNT = 50  # Further columns of float literals add no evidence.

_DATE_NAME = re.compile(r"(\b|_)(date|datum|datetime|timestamp)(\b|_)", re.IGNORECASE)
_UNIT = rf"^(?P<number>[-+−]?[\d.,]*\d){numbers.SPACE}?(?P<unit>[\pL°][\pL°/²³·^.-]{{0,11}}\d?)$"


def parse_column(
    column: pd.Series, options: ParseOptions, warn: Callable[[str], None] = logger.warning
) -> pd.Series:
    """Return `column` as floats, datetimes or timedeltas if it holds those; otherwise unchanged.

    A few unparseable cells are an error. With many, the column stays text and `warn` is called.
    """
    if not is_text(column):
        return conversion.mask_na_values(column, options) if column.dtype.kind in "iuf" else column
    literals = _get_leading_literals(column, options)
    sample = _sample_cells(column, options) if literals is None else literals
    name, unit = quote_value(column.name), options.get_unit(column.name)
    kind = _infer_kind(sample, unit) if literals is None else "number"
    if kind == "label" or _is_zero_padded(sample):
        return column
    if kind == "number" and _DATE_NAME.search(str(column.name)):
        kind = "number" if np.isnan(datetimes.parse_dates(sample)[0]).any() else "date"
    values, is_unparseable = conversion.parse_cells(column, kind, options)
    if is_unparseable.any():
        if _is_predominantly_numeric(values, column[is_unparseable].astype(str)):
            conversion.reject_unparseable_cells(column, is_unparseable, kind)
        cell = conversion.describe_cell(column, is_unparseable)
        warn(f"Column {name} is read as labels, not {kind}s: {cell}.")
        return column
    if unit:
        logger.info("Column %s is read as %ss in %s.", name, kind, quote_value(unit))
    if kind != "number":
        microseconds = np.where(np.isnan(values), np.iinfo(np.int64).min, np.round(values * 1e6))
        values = microseconds.astype(np.int64).view("M8[us]" if kind == "date" else "m8[us]")
    return pd.Series(values, column.index, name=column.name, copy=False)


def infer_parse_options(options: ParseOptions, columns: Iterable[pd.Series]) -> ParseOptions:
    """Return `options` with the units of `columns`, and any unset field on which they agree."""
    marks, date_orders, literal_column_count = set[str](), set[bool](), 0
    for column in filter(is_text, columns):
        has_literals = _get_leading_literals(column, ParseOptions()) is not None
        literal_column_count += has_literals
        if has_literals and literal_column_count > MAX_LITERAL_COLUMN_COUNT:
            continue
        sample = _sample_cells(column, options)
        if not has_literals and not options.get_unit(column.name) and (unit := _infer_unit(sample)):
            options = replace(options, units=(*options.units, (str(column.name), unit)))
            sample = _sample_cells(column, options)
        has_marks = match_regex(sample, r"\d[.,/-]|[.,]\d").any()
        if has_marks and (marks != {"."} or numbers.parse_literals(sample) is None):
            point, comma = numbers.parse_numbers(sample)
            if _get_parsed_fraction(point, comma) > 0.5:
                marks |= numbers.detect_decimal_marks(point, comma)
            else:
                date_orders |= datetimes.detect_day_first(sample)
    if options.decimal in (None, AMBIGUOUS_DECIMAL) and len(marks) == 1:
        options = replace(options, decimal=marks.pop())
    if options.day_first is None and len(date_orders) == 1:
        options = replace(options, day_first=date_orders.pop())
    return options


def is_numeric_text(column: pd.Series, options: ParseOptions) -> bool:
    """Return whether `column` is unambiguously numbers, and not dates or codes in digits."""
    if not is_text(column) or _DATE_NAME.search(str(column.name)):
        return False
    sample = _sample_cells(column, options)
    values = numbers.parse_literals(sample, options.decimal)
    if values is None or len(values) < 100 or _is_zero_padded(sample):
        return False
    return bool((np.abs(values) < 1e15).all())


def has_decimal_commas(column: pd.Series, options: ParseOptions) -> bool:
    """Return whether `column` is text that is mostly numbers, none with a decimal point."""
    if not isinstance(column.dtype, pd.StringDtype):
        return False
    point, comma = numbers.parse_numbers(_sample_cells(column, options))
    has_points = "." in numbers.detect_decimal_marks(point, comma)
    return 2 * np.isnan(comma).sum() <= len(comma) and not has_points


def _sample_cells(column: pd.Series, options: ParseOptions) -> pa.Array:
    """Return about `SAMPLE_SIZE` evenly spaced, normalized cells that are not missing."""
    step = max(1, len(column) // SAMPLE_SIZE) | 1
    text = conversion.normalize_cells(column.iloc[::step], options).drop_null()
    if len(text) < 50 and step > 1:
        text = conversion.normalize_cells(column, options).drop_null()
    return text[:: max(1, len(text) // SAMPLE_SIZE)]


def _get_leading_literals(column: pd.Series, options: ParseOptions) -> pa.Array | None:
    """Return the first `SAMPLE_SIZE` cells if all are float literals: the fast path."""
    if not isinstance(column.dtype, pd.StringDtype) or options.na_values:
        return None
    text = to_arrow_text(column)[:SAMPLE_SIZE]
    values = numbers.parse_literals(text, options.decimal)
    return text if values is not None and len(values) and not np.isnan(values).any() else None


def _infer_kind(sample: pa.Array, unit: str | None) -> str:
    """Return the kind of at least half the cells, or "number" for 90% of many distinct values."""
    if len(sample) == 0:
        return "label"
    if numbers.parse_literals(sample) is not None:
        return "number"
    distinct = sample.unique()
    numeric_fraction = match_regex(distinct, r"^[-+]?\d*[.,]?\d+$").mean()
    if len(distinct) > 10 and numeric_fraction > 0.9 and unit != datetimes.MINUTES_SECONDS:
        return "number"  # One marker, such as <LOD, may fill most of a column of measurements.
    if match_regex(sample, r"\d").mean() < 0.5:
        return "label"
    fractions = {
        "number": _get_parsed_fraction(*numbers.parse_numbers(sample)),
        "date": _get_parsed_fraction(*datetimes.parse_dates(sample)),
        "time": datetimes.detect_times(sample, unit).mean(),
    }
    kind = max(fractions, key=lambda name: fractions[name])
    return kind if fractions[kind] >= 0.5 else "label"


def _get_parsed_fraction(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of the cells that parse under either of two formats."""
    return np.mean(~np.isnan(np.fmax(first, second)))


def _infer_unit(sample: pa.Array) -> str | None:
    """Return the currency, the duration unit or the suffix of most cells, if any."""
    if currencies := Counter(filter(None, numbers.extract_currencies(sample))):
        return currencies.most_common(1)[0][0]
    if duration_unit := datetimes.infer_duration_unit(sample):
        return duration_unit
    fields = pc.extract_regex(sample, _UNIT).drop_null()
    if len(fields.field("number").unique()) <= 10:  # A few values, such as 1A and 2A, are labels.
        return None
    suffix, count = Counter(fields.field("unit").to_pylist()).most_common(1)[0]
    is_notation = re.fullmatch(r"th|[ap]\.?m\.?|[ed]-?\d", suffix, re.IGNORECASE)
    return suffix if 2 * count >= len(sample) and not is_notation else None


def _is_zero_padded(text: pa.Array) -> bool:
    """Return whether the cells are codes such as 007 and 02134."""
    return bool(match_regex(text, r"^0\d\d").any() and match_regex(text, r"^\d{3,}$").all())


def _is_predominantly_numeric(values: np.ndarray, unparseable: pd.Series) -> bool:
    """Return whether the `unparseable` cells are errors among `values`, rather than levels."""
    parsed = values[~np.isnan(values)]
    if len(unparseable) <= max(1, 0.1 * len(parsed)):
        return True
    is_measurement = (parsed % 1 != 0).any() or unparseable.str.match(r"\s*[<>≤≥~]").mean() > 0.5
    return len(np.unique(parsed)) > 10 and bool(is_measurement or unparseable.nunique() <= 3)
