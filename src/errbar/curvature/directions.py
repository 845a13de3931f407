"""The output directions v along which the Fisher root is backpropagated, with Σ v vᵀ ≈ I.

Unit vectors give the exact GGN matrix, at one backward pass for each output. Random signs give an
unbiased estimate (Hutchinson, 1990), whose error averages out over the observations.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from errbar.core.network import Network
from errbar.curvature.jacobian import (
    DIRECTION_CHUNK_SIZE,
    MAX_FULL_OUTPUT_COUNT,
    JacobianShape,
    build_unit_directions,
)
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.batching import split_into_chunks

MIN_SAMPLE_COUNT = 1024
"""The number of (observation, direction) pairs to reach where a backward pass is expensive."""
NEGLIGIBLE_COST = 2**27
"""Up to this many multiplications over all rows, the exact directions are used."""


@dataclass(frozen=True)
class DirectionSampler:
    """Generates the directions for each chunk of rows.

    Attributes:
        network: The network, which supplies arrays on its device.
        count: The number of random directions; None for the unit vectors.
        rng: The source of the signs.
    """

    network: Network
    count: int | None
    rng: np.random.Generator

    @classmethod
    def plan(
        cls,
        network: Network,
        shape: JacobianShape,
        row_count: int,
        rng: np.random.Generator,
        *,
        exact: bool,
    ) -> Self:
        """Choose the directions for `row_count` rows of this `shape`; unit vectors if `exact`."""
        output_count, observation_count = shape.output_count, row_count * shape.observation_count
        if shape.has_shared_weights or output_count > MAX_FULL_OUTPUT_COUNT:
            count = math.ceil(MIN_SAMPLE_COUNT / observation_count)
            cost = row_count * output_count * network.multiplications_per_row
            exact = exact or (cost <= NEGLIGIBLE_COST and output_count <= MAX_FULL_OUTPUT_COUNT)
        else:
            count = max(math.ceil(16 * max(output_count, 2048) / observation_count), 4)
            exact = exact or output_count <= DIRECTION_CHUNK_SIZE
        if exact or count >= output_count:
            return cls(network, None, rng)
        # The ranks of a distributed fit have different row counts, but must share `rng`'s state.
        return cls(network, count, rng.spawn(1)[0])

    def iter_directions(self, outputs: Array, row_count: int) -> Iterator[Array]:
        """Yield chunks (directions, *outputs.shape), for factors with `row_count` rows."""
        by_row = outputs.reshape((row_count, -1))
        for chunk in split_into_chunks(self.count or by_row.shape[1], DIRECTION_CHUNK_SIZE):
            shape = (chunk.stop - chunk.start, *outputs.shape)
            if self.count is None:
                yield build_unit_directions(by_row, chunk).reshape(shape)
            else:
                normals = self.network.sample_normals(shape, self.rng)
                yield get_namespace(outputs).sign(normals) * self.count**-0.5
