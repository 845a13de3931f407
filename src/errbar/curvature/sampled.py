"""Linearized prediction from a few Jacobian-vector products (JVPs).

The exact output covariance needs one backward pass for each output of a row. For weight samples
δ ~ N(0, Λ⁻¹), the products J·δ are samples of all outputs at once, at one forward pass each.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from errbar.core.network import Network
from errbar.curvature.jacobian import MAX_CHUNK_ELEMENTS, MAX_FULL_OUTPUT_COUNT, JacobianShape
from errbar.curvature.output_covariance import LinearizedNetwork
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.batching import split_into_chunks

DEFAULT_JVP_COUNT = 12
MAX_CACHED_ELEMENTS = 2**28
"""If the weight samples have more elements on a CPU, each call generates them."""
MAX_SHARED_DIRECTION_COUNT = 2
"""With shared weights, this many exact directions cost about as much as the default JVPs."""
MAX_EXACT_DIRECTION_COUNT = 512
NEGLIGIBLE_COST, MAX_UNSHARED_COST = 2**19, 2**27
"""Limits on an exact covariance's multiplications per row, with and without shared weights."""


def is_sampling_cheaper(network: Network, weights: Array, x: Any) -> bool:
    """Return whether JVPs should replace the exact covariance, for inputs like `x`."""
    if not network.supports_jvps:
        return False
    shape = JacobianShape.measure(network, weights, x, 0)
    if shape.is_head_only:
        return False
    cost = shape.output_count * network.multiplications_per_row
    if not shape.has_shared_weights:
        is_large = shape.output_count > MAX_EXACT_DIRECTION_COUNT and cost > MAX_UNSHARED_COST
        return is_large or shape.output_count > MAX_FULL_OUTPUT_COUNT
    is_negligible = cost <= NEGLIGIBLE_COST and shape.output_count <= MAX_EXACT_DIRECTION_COUNT
    return shape.output_count > MAX_SHARED_DIRECTION_COUNT and not is_negligible


@dataclass(frozen=True)
class SampledNetwork(LinearizedNetwork):
    """A `LinearizedNetwork` whose covariance is the second moment of `count` JVPs.

    Attributes:
        count: The number of weight samples.
        seed: Their seed. They are fixed, so a row's prediction does not depend on its batch.
    """

    count: int = DEFAULT_JVP_COUNT
    seed: int = 0

    def compute_jvps(self, x: Any) -> tuple[Array, Array]:
        """Return the outputs (observations, outputs) at `x`, and `count` stacked JVPs."""
        return self.network.compute_jvps(self._weights, self._get_tangents(), x)

    def backpropagate_jvps(self, x: Any, grad_outputs: Array, grad_jvps: Array) -> Array:
        """Return the gradient of `x`, given those of the two results of `compute_jvps`."""
        tangents = self._get_tangents()
        return self.network.backpropagate_jvps(self._weights, tangents, x, grad_outputs, grad_jvps)

    def compute_output_moments(self, x: Any, *, joint: bool) -> tuple[Array, Array]:
        xp, (mean, jvps) = get_namespace(self.theta), self.compute_jvps(x)
        if not joint:
            return mean, xp.mean(jvps * jvps, axis=0)
        by_observation = xp.permute_dims(jvps, (1, 0, 2))
        return mean, by_observation.mT @ by_observation / self.count

    @property
    def _weights(self) -> Array:
        return self.theta[: self.network.weight_count]

    def _get_tangents(self) -> Iterable[Array]:
        max_elements = MAX_CACHED_ELEMENTS * math.isqrt(self.network.chunk_multiplier)
        is_cached = self.count * self.network.weight_count <= max_elements
        return self._cached_tangents if is_cached else self._generate_tangents()

    @cached_property
    def _cached_tangents(self) -> list[Array]:
        return list(self._generate_tangents())

    def _generate_tangents(self) -> Iterator[Array]:
        """Yield each weight sample δ, which is zero before the first block of `precision`."""
        xp, rng = get_namespace(self.theta), np.random.default_rng(self.seed)
        start = self.blocks[0].start
        size = self.network.weight_count - start
        for chunk in split_into_chunks(self.count, math.ceil(MAX_CHUNK_ELEMENTS / size)):
            normals = self.network.sample_normals((chunk.stop - chunk.start, size), rng)
            for tangent in self.precision.multiply_root(normals):
                yield xp.concat([xp.zeros_like(self.theta[:start]), tangent]) if start else tangent
