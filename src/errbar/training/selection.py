"""Subsets of the training rows, and hyperparameter selection on validation rows."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.utils.arrays import Array
from errbar.utils.batching import take_rows

VALIDATION_BATCH_SIZE = 2048
PROBE_ROW_COUNT = 256
MAX_POSITION_COUNT, MIN_ROW_COUNT = 256, 4


class DensityModel(Protocol):
    """A posterior that gives the predictive log-density of rows."""

    @property
    def network(self) -> Network: ...

    def compute_log_density(self, x: Any, y: Array) -> Array: ...


def split_validation(data: Data, rng: np.random.Generator) -> tuple[Data, Data]:
    """Split `data` into training and validation rows. The latter are 20%, and at most 2,000."""
    return data.split(min(max(data.row_count // 5, 1), 2000), rng)


def sample_rows(data: Data, row_count: int, rng: np.random.Generator) -> Data:
    """Return `row_count` random rows of `data`, or all rows if it has at most twice as many.

    Rows with more than `MAX_POSITION_COUNT` observations, such as images, count as several.
    """
    max_rows = max(row_count * MAX_POSITION_COUNT // data.position_count, MIN_ROW_COUNT)
    row_count = min(row_count, max_rows)
    return data.split(row_count, rng)[1] if data.row_count > 2 * row_count else data


def sample_probe_inputs(network: Network, data: Data, rng: np.random.Generator) -> Any:
    """Return the inputs of one random batch of `data`, with at most 512 rows."""
    x = next(sample_rows(data, PROBE_ROW_COUNT, rng).iter_batches(2 * PROBE_ROW_COUNT))[0]
    return take_rows(x, slice(0, 2 * PROBE_ROW_COUNT))


def select_candidate(
    folds: Sequence[tuple[Sequence[DensityModel], Data]], margins: Sequence[float]
) -> int:
    """Return the index of the candidate with the best penalized validation log-density.

    Args:
        folds: For each fold, the fitted candidates and the validation rows. The first candidate is
            the default.
        margins: For each candidate, the number of paired standard errors by which it must exceed
            the default.
    """
    scores, weights = [], []
    for candidates, validation in folds:
        to_numpy = candidates[0].network.to_numpy
        for x, y, weight in validation.iter_batches(VALIDATION_BATCH_SIZE):
            weights.append(to_numpy(weight))
            scores.append(
                [to_numpy(candidate.compute_log_density(x, y)) for candidate in candidates]
            )
    differences = np.concatenate(scores, axis=1, dtype=float)
    differences -= differences[0]
    row_weights = np.concatenate(weights, dtype=float)
    row_weights /= max(row_weights.sum(), 1e-300)
    mean = differences @ row_weights
    standard_error = np.linalg.norm((differences - mean[:, None]) * row_weights, axis=1)
    return int(np.argmax(np.nan_to_num(mean - standard_error * margins, nan=-np.inf)))
