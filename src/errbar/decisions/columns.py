"""Lookup of a model's input columns, and conversion of parsed values to their own types."""

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.frames import find_columns
from errbar.io.quoting import quote_value
from errbar.tabular.encoding import Encoding


def find_input_column(encoding: Encoding, key: str | int) -> str:
    """Return the name in `encoding.columns` of `key`: a training column's name or index."""
    name = encoding.names[find_columns([key], encoding.names, "the model")[0]]
    if name not in encoding.columns:
        reason = encoding.dropped_columns.get(name, "dropped")
        raise ErrbarError(f"The model does not use the column {quote_value(name)} ({reason}).")
    return name


def convert_from_floats(values: np.ndarray, kind: str) -> pd.Series:
    """Invert `to_floats`: return numbers, timestamps or durations, according to `kind`."""
    if kind == "number":
        return pd.Series(values)
    dtype = "M8[us]" if kind == "date" else "m8[us]"
    microseconds = np.round(np.nan_to_num(values) * 1e6).astype(np.int64)
    return pd.Series(microseconds.astype(dtype)).mask(np.isnan(values))


def parse_numeric_columns(encoding: Encoding, frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with typed numbers, dates and times, so that text is parsed only once."""
    frame, parsed = frame.copy(deep=False), encoding.parse_table(frame)
    kinds, indices = encoding.numeric_kinds.values(), encoding.locate_columns(frame)
    for index, kind, values in zip(indices, kinds, parsed.values, strict=False):
        frame.isetitem(index, convert_from_floats(np.asarray(values, float), kind).array)
    return frame


def convert_from_levels(levels: list[str] | tuple[str, ...]) -> pd.Series:
    """Return a column of `levels`, in which the level "" is a missing value."""
    return pd.Series([level or None for level in levels], dtype="str")
