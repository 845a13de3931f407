"""Conversion of a `random_state` argument to a seed."""

from numbers import Integral
from typing import Any

import numpy as np

from errbar.errors import ErrbarError


def as_seed(random_state: Any) -> int:
    """Return an integer seed, without using numpy's global generator.

    Args:
        random_state: A non-negative integer, which is returned unchanged; a generator, from which
            the seed is drawn; or None, for entropy from the operating system.
    """
    try:
        rng = np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ErrbarError(
            f"random_state must be a non-negative integer or a generator, not {random_state!r}."
        ) from None
    return int(random_state if isinstance(random_state, Integral) else rng.integers(2**32))
