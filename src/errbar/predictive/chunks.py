"""A posterior's outputs, computed in chunks of rows to bound memory."""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, Self

import numpy as np

from errbar.utils.arrays import ArrayT, get_namespace
from errbar.utils.parallel import Result, parallel_map, use_workers

MIN_CHUNK_SIZE = 192  # With a power of two, the samples' strides would cause cache conflicts.
MAX_CHUNK_SIZE = 8000
VALUES_PER_CHUNK = 2**18
MAX_CACHE_BYTES = 2**27
MIN_PARALLEL_CHUNK_COUNT = 8
TEMPORARY_BYTES = 2**23
"""Half the size of the temporary arrays that the allocator should keep between chunks."""


class Outputs(NamedTuple, Generic[ArrayT]):
    """Equally weighted posterior samples of a network's outputs.

    Attributes:
        values: The outputs, (samples, rows, outputs).
        noise: The noise parameters, (samples, noise parameters).
        variance: Gaussian epistemic variance around each sample, (rows, targets), or None (the
            default). It requires Gaussian noise. If no target is log-transformed, it may also be
            (samples, rows, targets). With four axes, (samples or 1, targets, rows, targets), it is
            the covariance between the targets of each row.
    """

    values: ArrayT
    noise: ArrayT
    variance: ArrayT | None = None

    @property
    def covariance(self) -> ArrayT | None:
        """`variance` as (samples or 1, rows, targets, targets) if it has four axes, else None."""
        if self.variance is None or self.variance.ndim < 4:
            return None
        return get_namespace(self.variance).permute_dims(self.variance, (0, 2, 1, 3))

    @property
    def marginal_variance(self) -> ArrayT | None:
        """`variance` without the covariance between targets: ([samples,] rows, targets)."""
        if (covariance := self.covariance) is None:
            return self.variance
        diagonal = get_namespace(covariance).linalg.diagonal(covariance)
        return diagonal[0] if len(diagonal) == 1 else diagonal


class OutputChunks:
    """Outputs by chunk of rows. Chunks beyond `MAX_CACHE_BYTES` are recomputed at each use.

    Args:
        row_count: The total number of rows.
        compute_outputs: Returns the numpy outputs for a slice of the rows.
        n_jobs: The number of workers; 1 by default.
        first_size: The row count of the first chunk, whose shape sets the others'; 192 by default.

    Attributes:
        first: The outputs of the first chunk.
        slices: The rows of each chunk.
    """

    def __init__(
        self,
        row_count: int,
        compute_outputs: Callable[[slice], Outputs],
        n_jobs: int | None = 1,
        first_size: int = MIN_CHUNK_SIZE,
    ) -> None:
        self.row_count, self._compute_outputs, self._n_jobs = row_count, compute_outputs, n_jobs
        self.first = compute_outputs(slice(0, min(row_count, first_size)))
        values_per_row = len(self.first.values) * self.first.values.shape[2]
        if self.first.covariance is not None:
            values_per_row *= self.first.values.shape[2]
        size = min(max(VALUES_PER_CHUNK // values_per_row, MIN_CHUNK_SIZE), MAX_CHUNK_SIZE)
        starts = [0, *range(first_size, row_count, size)]
        self.slices = list(map(slice, starts, [*starts[1:], row_count]))
        self._cache = {0: self.first}
        self._cached_row_count = MAX_CACHE_BYTES // (values_per_row * self.first.values.itemsize)

    @classmethod
    def from_outputs(cls, outputs: Outputs, first_size: int = MIN_CHUNK_SIZE) -> Self:
        """Wrap numpy `outputs` that are in memory. `first_size` is as in the constructor."""
        return cls(outputs.values.shape[1], partial(take_output_rows, outputs), 1, first_size)

    def map(self, function: Callable[[slice, Outputs], Result]) -> list[Result]:
        """Return `function(rows, outputs)` for each chunk."""

        def process_chunk(rows: slice) -> Result:
            outputs = self._cache.get(rows.start) or self._compute_outputs(rows)
            if rows.stop <= self._cached_row_count:
                self._cache[rows.start] = outputs
            return function(rows, outputs)

        if len(self.slices) > 1:
            # glibc returns freed memory to the kernel above twice the largest block freed so far.
            # Without this untouched block, page faults take a quarter of the prediction time.
            np.empty(TEMPORARY_BYTES, np.uint8)
        with use_workers(self._n_jobs if len(self.slices) >= MIN_PARALLEL_CHUNK_COUNT else 1):
            return parallel_map(process_chunk, self.slices)

    def take_rows(self, mask: np.ndarray) -> Self:
        """Return the rows under the boolean `mask` (rows,), held in memory."""
        selected = self.map(lambda rows, outputs: take_output_rows(outputs, mask[rows]))
        values, _, variances = zip(*selected, strict=True)
        variance = None if variances[0] is None else np.concatenate(variances, axis=-2)
        return self.from_outputs(Outputs(np.hstack(values), self.first.noise, variance))


def take_output_rows(outputs: Outputs, rows: slice | np.ndarray) -> Outputs:
    """Return `outputs` restricted to `rows`: a slice, indices or a mask."""
    variance = None if outputs.variance is None else outputs.variance[..., rows, :]
    return Outputs(outputs.values[:, rows], outputs.noise, variance)
