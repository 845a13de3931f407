"""The weighted mean and standard deviation with which inputs and targets are standardized."""

import numpy as np


def compute_mean_and_std(
    values: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weighted mean and std of each column, without overflow, and its extent.

    Args:
        values: Shape (rows,) or (rows, columns); finite floats.
        weight: Shape (rows,); not all zero.

    Returns:
        The mean, the std and the extent. The extent is the range, or for a constant column its
        magnitude or 1. It is positive, so it can scale a column whose std is 0.
    """
    low, high = values.min(axis=0), values.max(axis=0)
    extent = np.where(high > low, high - low, np.where(low == 0, 1, abs(low)))
    scaled = (values - low) / extent  # Squares of the raw values could overflow.
    mean = np.average(scaled, axis=0, weights=weight)
    std = np.sqrt(np.average((scaled - mean) ** 2, axis=0, weights=weight))
    return low + mean * extent, std * extent, extent
