"""Censoring in a table: target cells such as `<0.5`, and a column of event indicators."""

import logging
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.io.conversion import describe_cell, get_column_kind, normalize_cells, to_floats
from errbar.io.inference import infer_parse_options
from errbar.io.parse_options import ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.io.text import match_regex, to_arrow_text
from errbar.predictive.censored_scores import validate_censoring
from errbar.tabular.targets import get_target_names

logger = logging.getLogger(__name__)

_BELOW, _ABOVE = "(?:<=?|=<|[≤≦⩽＜])", "(?:>=?|=>|[≥≧⩾＞])"
_LIMIT = r"[\s\pZ]*([-+−(]?\p{Sc}?[.,]?\d)"
_LIMIT_NAME = r"(?:[lu]?l?o[dq]|[lu]ol|[mi]?dl|[mpl]?[qr]l|(?:detection |reporting )?limit.*)"
_NON_DETECT = (
    rf"(?i)^(?:n[./]? ?d\.?|b[./]?[dq][./]?l\.?|b[dq]|blq|bl?lo[dq]|tntc|trace|[<>≤≥]|lo[dq]"
    rf"|(?:{_BELOW}|{_ABOVE}|below|above) ?(?:the )?{_LIMIT_NAME}"
    r"|(?:not|non|un)[- ]?detect(?:ed|able)?|below detection)$"
)
_OBSERVED_VALUES = ("1", "true", "t", "yes", "y")
_CENSORED_VALUES = ("0", "false", "f", "no", "n")


def split_censored_cells(column: pd.Series, options: ParseOptions) -> tuple[pd.Series, np.ndarray]:
    """Return `column` with a cell such as `<0.5` replaced by its limit, and the censoring codes.

    A cell in `options.na_values` is missing, not censored.
    """
    if get_column_kind(column) != "label":
        return column, np.zeros(len(column), np.int8)
    text = _trim_cells(column, options)
    is_below, is_above = (match_regex(text, f"^{mark}{_LIMIT}") for mark in (_BELOW, _ABOVE))
    if (codes := is_above.astype(np.int8) - is_below).any():
        limits = pc.replace_substring_regex(text, f"^(?:{_BELOW}|{_ABOVE}){_LIMIT}", r"\1")
        column = pd.Series(limits, dtype="str", name=column.name).set_axis(column.index)
    return column, codes


def find_non_detects(column: pd.Series, options: ParseOptions) -> np.ndarray:
    """Return the mask of the cells, such as `ND` and `<LOD`, that are censored without a limit."""
    if get_column_kind(column) != "label":
        return np.zeros(len(column), bool)
    return match_regex(_trim_cells(column, options), _NON_DETECT)


def parse_censored_column(
    column: pd.Series, options: ParseOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of a numeric target `column`, NaN if missing, and its censoring codes."""
    if (is_non_detect := find_non_detects(column, options)).any():
        raise ErrbarError(
            f"The target {quote_value(column.name)} has {is_non_detect.sum():,} censored value(s) "
            f"without a limit: {describe_cell(column, is_non_detect)}. Skipping them would bias "
            "the model, so write each with its limit, as in '<0.5' or '>100'. If the cell means "
            "that nothing was measured, leave it empty or use the command's `na` option."
        )
    limits, codes = split_censored_cells(column, options)
    if codes.any():  # A limit may be the only cell that shows the decimal mark.
        options = infer_parse_options(options, [limits])
    return to_floats(limits, "number", options), codes


def parse_censored_targets(y: Any, censoring: ArrayLike | None = None) -> tuple[Any, Any]:
    """Return `y` as numbers and its censoring codes, if it has text cells such as `<0.5`.

    The numbers are a frame with the names and index of `y`. Any other `y` is returned unchanged,
    with `censoring`.
    """
    if hasattr(y, "detach"):  # A tensor has no text, and may be on another device.
        return y, censoring
    source = y.to_pandas() if type(y).__module__.startswith("polars.") else y
    if not isinstance(source, pd.Series | pd.DataFrame):
        try:
            source = np.asarray(source)
        except ValueError:  # Validation of the targets reports a ragged `y`.
            return y, censoring
        if source.dtype.kind not in "OUS" or source.ndim not in (1, 2):
            return y, censoring
    frame, names, options = pd.DataFrame(source), get_target_names(y), ParseOptions()
    if len(names) != frame.shape[1]:
        names = ("",) * frame.shape[1]
    columns = [frame.iloc[:, index].rename(name or "y") for index, name in enumerate(names)]
    if not any(has_censored_cells(column, options) for column in columns):
        return y, censoring
    pairs = [parse_censored_column(column, options) for column in columns]
    values, codes = map(np.column_stack, zip(*pairs, strict=True))
    if validate_censoring(censoring, codes.shape) is not None:
        raise ErrbarError("y has censored cells such as '<0.5', so censoring must be None.")
    return pd.DataFrame(values, frame.index, list(names)), codes


def has_censored_cells(column: pd.Series, options: ParseOptions) -> bool:
    """Return whether `column` has a censored cell, with or without a limit."""
    _, codes = split_censored_cells(column, options)
    return bool(codes.any() or find_non_detects(column, options).any())


def apply_events(event: pd.Series, codes: np.ndarray, options: ParseOptions) -> np.ndarray:
    """Return the `codes` (rows,) of the target's cells, with 1 where `event` is 0, false or no."""
    name = quote_value(event.name)
    text = pc.utf8_lower(normalize_cells(event, options))
    text = pc.replace_substring_regex(text, r"^(\d)[.,]0+$", r"\1")
    if text.null_count:
        row = event.index[np.argmax(text.is_null())]
        raise ErrbarError(f"The `event` column {name} is missing in row {row}.")
    values = text.to_numpy(zero_copy_only=False)
    is_observed, is_censored = np.isin(values, _OBSERVED_VALUES), np.isin(values, _CENSORED_VALUES)
    if (is_other := ~is_observed & ~is_censored).any():
        distinct = sorted(set(values))
        cause = f"It has the values {quote_values(distinct)}; {describe_cell(event, is_other)}."
        if distinct == ["1", "2"]:
            cause = "It is coded 1 and 2, and either may be the event; R's survival package uses 2."
        raise ErrbarError(
            f"The `event` column {name} must hold 1, true or yes where the target was observed, "
            f"and 0, false or no where it is right-censored. {cause} Recode the column."
        )
    if (is_conflict := np.where(is_censored, codes < 0, codes > 0)).any():
        raise ErrbarError(
            f"The `event` column {name} contradicts the < or > in the target: "
            f"{describe_cell(event, is_conflict)}."
        )
    if re.search(r"(?i)(?<!un)cens", str(event.name)):
        logger.warning(
            f"In the `event` column {name}, 1, true or yes is read as observed. If it means "
            "censored, invert the column."
        )
    return np.where(is_censored, 1, codes).astype(np.int8)


def describe_censoring(censoring: np.ndarray | None) -> str:
    """Return a clause that counts the censored values, or "" if `censoring` is None."""
    if censoring is None:
        return ""
    counts = {"left": np.sum(censoring < 0), "right": np.sum(censoring > 0)}
    text = " and ".join(f"{count:,} {side}-censored" for side, count in counts.items() if count)
    return f", with {text} value(s)"


def _trim_cells(column: pd.Series, options: ParseOptions) -> pa.Array:
    """Return the trimmed text of `column`, with null for the user's missing-value markers only."""
    text = pc.utf8_trim_whitespace(to_arrow_text(column))
    markers = pa.array([marker.strip().lower() for marker in options.na_values], text.type)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), markers), None, text)
