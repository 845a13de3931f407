"""An in-memory copy of a small table's training rows, so that `partial_fit` can refit.

A posterior from few rows has pruned most of its units, and no online update restores them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from errbar.core.data import ArrayData, Data
from errbar.likelihoods.base import Likelihood
from errbar.serialization.registry import stored

MAX_CELL_COUNT = 2**20


@stored("laplace-replay-buffer")
@dataclass(eq=False)
class LaplaceReplayBuffer:
    """The training rows so far. It is serialized empty, so no model file or pickle contains them.

    Attributes:
        rows: The rows, or None if they are unavailable or exceed `MAX_CELL_COUNT` values.
        likelihood: The likelihood as requested, before training raised its minimum noise.
        fitted_row_count: The row count of the last full fit.
    """

    rows: ArrayData | None = field(default=None, init=False, repr=False)
    likelihood: Likelihood | None = field(default=None, init=False)
    fitted_row_count: int = field(default=0, init=False)

    @classmethod
    def from_datasets(
        cls, datasets: list[Data], likelihood: Likelihood | None, fitted_row_count: int
    ) -> LaplaceReplayBuffer:
        """Concatenate `datasets`. The buffer is empty if they are too large or not in memory."""
        buffer = cls()
        tables = [(data.x, data.y, data.weight) for data in datasets if isinstance(data, ArrayData)]
        cell_count = sum(x.size + y.size for x, y, _ in tables)
        if len(tables) == len(datasets) and cell_count <= MAX_CELL_COUNT:
            buffer.rows = ArrayData(*map(np.concatenate, zip(*tables, strict=True)))
            buffer.likelihood, buffer.fitted_row_count = likelihood, fitted_row_count
        return buffer

    def append_rows(self, data: Data) -> LaplaceReplayBuffer:
        """Return a buffer that also holds `data`. An empty buffer stays empty."""
        if self.rows is None:
            return self
        return self.from_datasets([self.rows, data], self.likelihood, self.fitted_row_count)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
