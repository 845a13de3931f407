"""The training data interface that methods use."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from errbar.utils.arrays import ArrayT
from errbar.utils.batching import split_into_chunks

Batch = tuple[Any, ArrayT, ArrayT]
"""Inputs, targets (observations, targets) and their weights (observations,).

An observation is a row, or one of the equally many positions of each row, such as a pixel. A class
is encoded as its index. A module's observation without targets has the weight 0; if it lacks only
some of them, those are NaN (see `likelihoods/missing.py`).
"""


class Data(Protocol):
    """Training rows, in memory or streamed."""

    @property
    def row_count(self) -> int: ...

    @property
    def position_count(self) -> int:
        """The typical number of observations in one row."""

    def iter_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield every row once. A stream may use its own batch size instead of `batch_size`."""

    def split(self, holdout_count: int, rng: np.random.Generator) -> tuple[Data, Data]:
        """Return the training rows, and about `holdout_count` other rows chosen at random."""


@dataclass(frozen=True)
class ArrayData:
    """Encoded rows in numpy arrays, for the numba backend.

    Attributes:
        x: Inputs, (rows, inputs).
        y: Transformed targets, (rows, targets).
        weight: Row weights, (rows,). A row of weight 2 counts as two rows.
    """

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray

    @classmethod
    def from_arrays(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray | None = None,
        dtype: DTypeLike = np.float32,
    ) -> ArrayData:
        """Convert to writable C-contiguous arrays of `dtype`. `weight` defaults to ones."""
        weight = np.ones(len(x), dtype) if weight is None else weight
        arrays = (x, np.reshape(y, (len(x), -1)), weight)
        return cls(*(np.require(array, dtype, ["C", "W"]) for array in arrays))

    @property
    def row_count(self) -> int:
        return len(self.x)

    @property
    def position_count(self) -> int:
        return 1

    def take_rows(self, rows: np.ndarray | slice) -> ArrayData:
        return ArrayData(self.x[rows], self.y[rows], self.weight[rows])

    def iter_batches(self, batch_size: int) -> Iterator[Batch]:
        for rows in split_into_chunks(self.row_count, batch_size):
            yield self.x[rows], self.y[rows], self.weight[rows]

    def split(self, holdout_count: int, rng: np.random.Generator) -> tuple[ArrayData, ArrayData]:
        order = rng.permutation(self.row_count)
        return self.take_rows(order[holdout_count:]), self.take_rows(order[:holdout_count])
