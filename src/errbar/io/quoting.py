"""Quoting of column names and cell values in messages."""

from collections.abc import Sequence
from typing import Any


def quote_value(value: object) -> str:
    """Return the `repr` of `str(value)`, truncated to 60 characters."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def quote_values(values: Sequence[Any], max_count: int = 6) -> str:
    """Return the first `max_count` of `values`, quoted, and the count of the remainder."""
    text = ", ".join(map(quote_value, values[:max_count]))
    return text if len(values) <= max_count else f"{text} and {len(values) - max_count:,} more"
