"""Validation of numeric arguments."""

import math
from numbers import Integral, Real
from typing import TypeGuard

from errbar.errors import ErrbarError


def is_integer(value: object, minimum: int = 1) -> TypeGuard[int]:
    """Return whether `value` is an integer, not a bool, of at least `minimum`."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def is_positive_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is a finite real number, not a bool, above 0."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return the parameter `name`'s `value` as an int, or raise unless `is_integer` holds."""
    if not is_integer(value, minimum):
        expected = "a positive integer" if minimum == 1 else f"an integer of at least {minimum}"
        raise ErrbarError(f"{name} must be {expected}, not {value!r}.")
    return int(value)
