"""The plausible values of a target with few distinct values that the training rows lack."""

import numpy as np

MAX_DECIMAL_COUNT = 4
MAX_UNSEEN_STEP_COUNT = 200
"""Unseen values lie within this many steps of the lattice from a level."""


def find_unseen_levels(levels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the other values from `low` to `high` on the lattice of the sorted `levels`.

    The lattice extends by the range of `levels` on both sides. The result is empty without one.
    """
    step = find_lattice_step(levels)
    if step is None:
        return np.zeros(0)
    indices = np.round((levels - levels[0]) / step)
    step_count = int(np.clip(indices[-1], 3, MAX_UNSEEN_STEP_COUNT))
    unseen = np.setdiff1d(indices[:, None] + np.arange(-step_count, step_count + 1), indices)
    values = np.round(levels[0] + step * unseen, 10 - int(np.log10(step))) + 0.0
    return values[(values >= low) & (values <= high)]


def find_lattice_step(levels: np.ndarray) -> float | None:
    """Return the largest step that divides all differences between `levels`, or None."""
    differences = np.diff(levels)
    for decimal_count in range(MAX_DECIMAL_COUNT + 1):
        scaled = differences * 10**decimal_count
        if (
            scaled.max() < 1e12
            and np.allclose(scaled, scaled.round(), 0, 1e-4)
            and scaled.min() > 0.5
        ):
            return float(np.gcd.reduce(scaled.round().astype(np.int64)) / 10**decimal_count)
    multiples = differences / differences.min()
    if np.allclose(multiples, multiples.round(), 0, 1e-6):
        return float(np.ptp(levels) / multiples.round().sum())
    return None
