"""The training observations on which the corrections are fitted."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.training.selection import PROBE_ROW_COUNT, sample_rows
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.batching import count_rows, scale_slice, split_into_chunks, take_rows

MAX_CHUNK_OUTPUTS = 2**19
MIN_ROW_COUNT = 4
MIN_OBSERVATION_COUNT, MAX_OBSERVATION_COUNT = 32, 2048


@dataclass(frozen=True)
class Probe:
    """Random rows, and a bounded number of their observations that have targets.

    Attributes:
        chunks: For each chunk of rows, its inputs and the indices of the selected observations.
    """

    chunks: list[tuple[Any, list[int]]]

    @classmethod
    def from_data(
        cls,
        network: Network,
        data: Data,
        output_count: int,
        max_rows: int,
        rng: np.random.Generator,
    ) -> Self:
        """Sample at most `max_rows` rows, whose observations have `output_count` outputs."""
        max_rows = min(max_rows, 2 * PROBE_ROW_COUNT)
        max_count = np.clip(
            MAX_CHUNK_OUTPUTS // output_count, MIN_OBSERVATION_COUNT, MAX_OBSERVATION_COUNT
        )
        candidates, row_count = [], 0
        for x, _, weight in sample_rows(data, PROBE_ROW_COUNT, rng).iter_batches(
            2 * PROBE_ROW_COUNT
        ):
            position_count, is_observed = len(weight) // count_rows(x), network.to_numpy(weight) > 0
            size = min(max(MAX_CHUNK_OUTPUTS // (position_count * output_count), 1), max_rows)
            for rows in split_into_chunks(count_rows(x), size):
                indices = np.flatnonzero(is_observed[scale_slice(rows, position_count)])
                if len(indices) and row_count < min(max(size, MIN_ROW_COUNT), max_rows):
                    candidates.append((take_rows(x, rows), indices))
                    row_count += rows.stop - rows.start
            if row_count >= min(MIN_ROW_COUNT, max_rows):
                break
        count = math.ceil(max_count / max(len(candidates), 1))
        select = np.random.default_rng(0).permutation
        return cls([(x, np.sort(select(indices)[:count]).tolist()) for x, indices in candidates])

    @property
    def row_count(self) -> int:
        return sum(count_rows(x) for x, _ in self.chunks)

    def evaluate(self, function: Callable[[Any], Array]) -> Array:
        """Return the selected observations of `function(inputs)`, (..., observations, outputs)."""
        results = [function(x)[..., indices, :] for x, indices in self.chunks]
        return get_namespace(results[0]).concat(results, axis=-2)
