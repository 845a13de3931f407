"""Parsing of numbers and currency amounts from trimmed Arrow text. An unparseable cell is NaN."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from errbar.io.parse_options import AMBIGUOUS_DECIMAL
from errbar.io.text import apply_rewrites, get_raw_bytes, match_regex

SPACE = r"[ \x{a0}\x{202f}\x{2009}]"

_POINT_NUMBER = r"^[+-]?(([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?$"
_COMMA_NUMBER = r"^[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?|,\d+)(e[+-]?\d+)?$"
_CURRENCY = r"(?:(?:us|r|a|c)?\p{Sc}|usd|eur|gbp|chf)"
_CURRENCY_ALIASES = {"US$": "$", "USD": "$", "EUR": "€", "GBP": "£"}
_NUMBER_REWRITES = (
    (r"[−–]", "-"),
    (r"(\.\d+)d([+-]\d+)$", r"\1e\2"),  # Fortran exponent
    (r"^\((.*)\)$", r"-\1"),
    (rf"^([+-]?){_CURRENCY}{SPACE}?|{SPACE}?(?:{_CURRENCY}|%)$", r"\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    (rf"\b(?:{SPACE}|['’])(\d{{3}})\b", r"\1"),
)


def cast_floats(text: pa.Array) -> np.ndarray:
    """Cast float literals to float64; raise `pa.ArrowInvalid` for any other text."""
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def parse_literals(text: pa.Array, decimal: str | None = None) -> np.ndarray | None:
    """Return the values if all cells are float literals with the mark `decimal`: the fast path."""
    if decimal == AMBIGUOUS_DECIMAL or (decimal == "," and b"." in get_raw_bytes(text)):
        return None
    if decimal == ",":
        text = pc.replace_substring(text, ",", ".")
    try:
        cast_floats(text[:16])  # A failing cast still visits every cell, slowly.
        return cast_floats(text)
    except pa.ArrowInvalid:
        return None


def parse_numbers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of the cells under a decimal point, and under a decimal comma."""
    text = pc.utf8_lower(text)
    divisor: np.ndarray | float = 1.0
    if match_regex(text, r"[^\d.,e+-]|-$").any():
        divisor = np.where(match_regex(text, r"%\)?$"), 100.0, 1.0)
        text = apply_rewrites(text, _NUMBER_REWRITES)
    point = pc.if_else(match_regex(text, _POINT_NUMBER + r"|^[+-]?inf(inity)?$"), text, None)
    comma = _replace_commas(pc.if_else(match_regex(text, _COMMA_NUMBER), text, None))
    return cast_floats(pc.replace_substring(point, ",", "")) / divisor, cast_floats(comma) / divisor


def convert_decimal_commas(text: pa.Array) -> pa.Array:
    """Rewrite 1.234,50 as 1234.50, digit for digit. Other cells are unchanged."""
    trimmed = pc.utf8_trim_whitespace(text)
    return pc.if_else(match_regex(trimmed, "(?i)" + _COMMA_NUMBER), _replace_commas(trimmed), text)


def _replace_commas(text: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")


def detect_decimal_marks(point: np.ndarray, comma: np.ndarray) -> set[str]:
    """Return each mark that some cell requires, from the two results of `parse_numbers`."""
    masks = {".": np.isfinite(point) & np.isnan(comma), ",": np.isfinite(comma) & np.isnan(point)}
    return {mark for mark, mask in masks.items() if mask.any()}


def extract_currencies(text: pa.Array) -> list[str | None]:
    """Return the normalized currency of each cell that is an amount, and None for the others."""
    pattern = rf"(?i)^[-+−–(]?(?P<prefix>{_CURRENCY})[^\pL]+$|^[^\pL]+?(?P<suffix>{_CURRENCY})\)?$"
    matches = pc.extract_regex(text, pattern).to_pylist()
    return [match and normalize_currency(match["prefix"] or match["suffix"]) for match in matches]


def normalize_currency(symbol: str) -> str:
    """Return one symbol for all the notations of a currency: "$" for "usd" and "US$"."""
    symbol = unicodedata.normalize("NFKC", symbol).upper()
    return _CURRENCY_ALIASES.get(symbol, symbol)
