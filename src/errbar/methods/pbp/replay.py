"""The replay buffer with which `partial_fit` refits a model.

An online update cannot follow rows into a new input range: the posterior has already pruned the
units that the new range needs.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from errbar.core.data import ArrayData
from errbar.serialization.registry import stored

MAX_CELL_COUNT = 2**20

PosteriorT = TypeVar("PosteriorT")


@stored("pbp-replay-buffer")
@dataclass(eq=False)
class ReplayBuffer(Generic[PosteriorT]):
    """Training rows in memory. It is empty after a save or a pickle, so neither holds rows."""

    rows: ArrayData | None = field(default=None, init=False, repr=False)
    base_posterior: PosteriorT | None = field(default=None, init=False, repr=False)
    """The posterior of the earlier rows that are not in `rows`, if there are any."""

    @classmethod
    def create(cls, rows: ArrayData, base_posterior: PosteriorT | None = None) -> ReplayBuffer:
        """Return a buffer with a copy of `rows`, or an empty one above `MAX_CELL_COUNT` cells."""
        buffer = cls()
        if rows.x.size + rows.y.size <= MAX_CELL_COUNT:
            buffer.rows, buffer.base_posterior = concatenate_rows(rows), base_posterior
        return buffer

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ReplayBuffer, ()


def concatenate_rows(*batches: ArrayData | None) -> ArrayData:
    """Return the rows of all `batches` that are not None, in new arrays."""
    arrays = [(batch.x, batch.y, batch.weight) for batch in batches if batch is not None]
    return ArrayData(*map(np.concatenate, zip(*arrays, strict=True)))
