"""The training history of Markov chains."""

from collections.abc import Sequence

import numpy as np

MAX_POINT_COUNT = 200


def build_history(curves: Sequence[np.ndarray], row_count: int) -> dict[str, np.ndarray]:
    """Return "epoch" and the "log_likelihood" per row, each averaged over the chains.

    Args:
        curves: For each chain, rows of (epoch, log-likelihood). Chains may differ in length; a
            point of the history averages the same fraction of each.
        row_count: The number of training rows.
    """
    point_count = min(MAX_POINT_COUNT, *map(len, curves))
    if point_count == 0:
        return {}
    epochs, means = [], []
    for curve in curves:
        bounds = np.arange(point_count + 1) * len(curve) // point_count
        epochs.append(curve[bounds[1:] - 1, 0])
        means.append(np.add.reduceat(curve[:, 1], bounds[:-1]) / np.diff(bounds))
    return {"epoch": np.mean(epochs, axis=0), "log_likelihood": np.mean(means, axis=0) / row_count}
