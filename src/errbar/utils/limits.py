"""The maximum input sizes."""

from errbar.errors import ErrbarError

LIMITS = {
    "rows": 50_000_000,
    "columns": 50_000,
    "cells": 2_000_000_000,  # rows times encoded features: 8 GB in float32
    "categories": 1_000_000,  # in one column
    "classes": 2_000,
    "weights": 100_000_000,  # of one network on a table
    "model bytes": 16 * 2**30,
    "characters": 2**24,  # in one line of a text table
    "sheet cells": 100_000_000,  # from a sheet's first cell to its last, empty ones included
    "unpacked bytes": 4 * 2**30,  # of a workbook
}


def check_limit(quantity: str, size: int, subject: str = "the table") -> None:
    """Raise if `size` exceeds `LIMITS[quantity]`. `subject` starts the error message."""
    if size > LIMITS[quantity]:
        raise ErrbarError(f"{subject} has {size:,} {quantity}; the limit is {LIMITS[quantity]:,}.")
