"""The mean-field Gaussian posterior of `pvi` and `renyi`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from errbar.core.posterior import Posterior, Samples
from errbar.predictive.chunks import Outputs
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, get_namespace


@stored("mean-field-gaussian")
@dataclass(frozen=True, eq=False)
class MeanFieldGaussian(Posterior):
    """Each entry of theta is an independent N(mean, std²).

    Attributes:
        mean: The weights' means followed by the noise parameters.
        std: Shaped like `mean`; zero for the noise parameters.
        sample_count: The number of networks, or of stochastic forward passes, in a prediction.
        seed: Fixes those networks, so that a row's prediction does not depend on its batch.
        sample_activations: Whether each row's activations are sampled instead. Default False.
    """

    mean: Array
    std: Array
    sample_count: int
    seed: int
    sample_activations: bool = False

    @cached_property
    def _fixed_samples(self) -> Samples:
        return self.draw_fixed_samples()

    def draw_fixed_samples(self) -> Samples:
        """Return the networks with which the posterior predicts."""
        return self.draw_samples(self.sample_count, np.random.default_rng(self.seed))

    def compute_outputs(self, x: Any) -> Outputs:
        if not self.sample_activations:
            return self._fixed_samples.compute_outputs(x)
        rng = np.random.default_rng(self.seed)
        values = self.network.sample_local_outputs(
            self.mean, self.std**2, x, self.sample_count, rng
        )
        noise = self.mean[self.network.weight_count :]
        return Outputs(values, get_namespace(noise).tile(noise, (self.sample_count, 1)))

    def draw_samples(self, count: int, rng: np.random.Generator) -> Samples:
        # Antithetic pairs cancel the first-order Monte Carlo error of the predictive mean.
        normals = rng.standard_normal(((count + 1) // 2, len(self.mean)), np.float32)
        half = self.network.asarray(normals)
        thetas = self.network.create_zeros(count, len(self.mean))
        thetas[: len(half)], thetas[len(half) :] = half, -half[: count // 2]
        thetas *= self.std
        thetas += self.mean
        return Samples(self.network, self.likelihood, thetas)

    def compute_moments(self) -> tuple[Array, Array]:
        return self.mean, self.std

    def compute_mean_gradient(self, x: Any, cotangents: Array) -> Array:
        """Differentiate the fixed weight samples; sampled activations estimate the same mean."""
        return self._fixed_samples.compute_mean_gradient(x, cotangents)

    def prune_weights(self, threshold: float) -> MeanFieldGaussian:
        """Return a copy in which every weight with |mean| / std below `threshold` is zero."""
        mask = abs(self.mean) >= threshold * self.std
        fraction = 1 - float(self.network.to_numpy(mask[: self.network.weight_count]).mean())
        diagnostics = {**self.diagnostics, "pruned_share": fraction}
        return replace(self, mean=self.mean * mask, std=self.std * mask, diagnostics=diagnostics)
