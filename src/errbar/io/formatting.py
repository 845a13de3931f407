"""Lossless formatting of typed values as text, for output formats that lack their type."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import timedelta

import pandas as pd
import pyarrow as pa

from errbar.io.text import apply_rewrites, format_cell, to_arrow

Writer = Callable[[Sequence[str], Sequence[pd.Series]], None]
"""Takes the header, which is the same at every call, and the columns of the next rows."""

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_TEMPORAL_REWRITES = ((r"\.0+($|[Z+-])", r"\1"), (r"(:.*[+-]\d\d)(\d\d)$", r"\1:\2"))


def decode_column(column: pd.Series) -> pa.Array:
    """Return `column` as an array without dictionary encoding, and with float16 as float32."""
    array = to_arrow(column)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


def format_column(column: pd.Series) -> pa.Array:
    """Return `column` as `large_string`; a missing value is null."""
    if column.dtype == object:
        return pa.array(map(format_value, column.where(column.notna(), None)), pa.large_string())
    array = decode_column(column)
    if pa.types.is_duration(array.type):
        ticks, unit = array.cast(pa.int64()).to_pylist(), array.type.unit
        return pa.array([_format_duration(count, unit) for count in ticks], pa.large_string())
    if pa.types.is_temporal(array.type):
        return apply_rewrites(array.cast(pa.large_string()), _TEMPORAL_REWRITES)
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    if is_number or array.type in (pa.string(), pa.large_string()):
        return array.cast(pa.large_string())
    return pa.array(map(format_value, array.to_pylist()), pa.large_string())


def format_value(value: object) -> str | None:
    """Format bytes as UTF-8 with escapes, durations as `[h]:mm:ss`, and nested values as JSON."""
    if isinstance(value, bytes):
        value = re.sub(rb"[\0-\x1f\\]", lambda match: b"\\x%02x" % match[0][0], value)
    if isinstance(value, timedelta):
        nanoseconds = value // timedelta(microseconds=1) * 1000 + getattr(value, "nanoseconds", 0)
        return _format_duration(nanoseconds, "ns")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=format_value)
    return format_cell(value)


def _format_duration(ticks: int | None, unit: str) -> str | None:
    if ticks is None:
        return None
    seconds, fraction = divmod(abs(ticks), _TICKS_PER_SECOND[unit])
    decimals = f".{str(_TICKS_PER_SECOND[unit] + fraction)[1:]}".rstrip(".0")
    sign = "-" if ticks < 0 else ""
    return f"{sign}{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimals}"
