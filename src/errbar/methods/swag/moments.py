"""The moments of a sequence of weight vectors, and the Gaussian that SWAG builds from them."""

import math
from dataclasses import dataclass, field

import numpy as np

from errbar.core.posterior import Samples
from errbar.methods.variational.posterior import MeanFieldGaussian
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, get_namespace

DEFAULT_RANK, DEFAULT_SCALE, DEFAULT_DRAW_COUNT = 20, 0.5, 30
"""The paper's values."""


class IterateMoments:
    """The running mean and variance of vectors shaped like `template`, by Welford's algorithm.

    Args:
        template: Gives the shape, dtype and device.
        rank: The number of latest deviations from the running mean to keep.

    Attributes:
        count: The number of vectors so far.
        mean: Their mean.
    """

    def __init__(self, template: Array, rank: int) -> None:
        xp = get_namespace(template)
        self.count, self.mean, self._squares = 0, xp.zeros_like(template), xp.zeros_like(template)
        shape = rank, len(template)
        self._deviations = xp.zeros(shape, dtype=template.dtype, device=template.device)

    def add_iterate(self, iterate: Array) -> None:
        """Add one vector."""
        difference = iterate - self.mean
        self.mean += difference / (self.count + 1)
        deviation = iterate - self.mean
        self._squares += difference * deviation
        self._deviations[self.count % len(self._deviations)] = deviation
        self.count += 1

    def compute_factors(self, scale: float) -> tuple[Array, Array]:
        """Return s and F, where `scale`·(Σ_diagonal + Σ_low-rank) is diag(s²) + FᵀF."""
        deviations = self._deviations[: self.count]
        factor = deviations * math.sqrt(scale / (len(deviations) - 1))
        return (abs(self._squares) * (scale / self.count)) ** 0.5, factor


@stored("low-rank-gaussian")
@dataclass(frozen=True, eq=False)
class LowRankGaussian(MeanFieldGaussian):
    """N(`mean`, diag(`std`²) + `factor`ᵀ `factor`).

    Attributes:
        factor: (rank, weights + noise parameters).
    """

    factor: Array = field(kw_only=True)

    def draw_samples(self, count: int, rng: np.random.Generator) -> Samples:
        samples = super().draw_samples(count, rng)
        half = rng.standard_normal(((count + 1) // 2, len(self.factor)))
        normals = self.network.asarray(np.concatenate([half, -half])[:count])
        samples.thetas[...] += normals @ self.factor
        return samples

    def compute_moments(self) -> tuple[Array, Array]:
        return self.mean, (self.std**2 + (self.factor**2).sum(0)) ** 0.5
