"""PBP's posterior: independent Gaussian weights and a Gamma for each noise precision."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from errbar.core.posterior import Posterior, Samples
from errbar.methods.pbp.moments import Layer, compute_input_vjp, propagate_moments
from errbar.methods.pbp.replay import ReplayBuffer
from errbar.methods.pbp.scaler import Scaler
from errbar.predictive import densities
from errbar.predictive.chunks import Outputs
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.batching import split_into_chunks

CHUNK_UNIT_COUNT = 2**15


@stored("pbp-posterior")
@dataclass(frozen=True, eq=False)
class PropagatedGaussian(Posterior):
    """Predicts by moment propagation. The division by √fan-in is folded into the weights."""

    mean: Array
    variance: Array
    noise_gamma: np.ndarray
    """(targets, 2): the shape and the rate of each noise precision."""
    prior_variance: float
    """The prior variance of a weight multiplied by √fan-in."""
    row_multiplicity: int = 1
    """How many times each row's likelihood is included in the posterior."""
    scaler: Scaler | None = None
    """If set, the fields above describe a network of rows that `scaler` has standardized."""
    row_count: int = 0
    refit_row_count: int = 0
    """The value of `row_count` at the last full fit."""
    input_moments: np.ndarray | None = None
    """(2, inputs): the mean and the standard deviation of the inputs at the last full fit."""
    replay_buffer: ReplayBuffer["PropagatedGaussian"] = field(default_factory=ReplayBuffer)

    @property
    def noise_variance(self) -> np.ndarray:
        shape, rate = self.noise_gamma.T
        return rate / (shape - 1) * self._target_scale**2

    def compute_outputs(self, x: Any, row_slices: Sequence[slice] = ()) -> Outputs:
        """Propagate each of `row_slices` separately; by default, slices that fit in the cache."""
        chunks = [
            propagate_moments(self._layers, self._scale_inputs(x[rows]))[:2]
            for rows in row_slices or self._get_chunk_slices(x)
        ]
        mean, variance = map(self._concatenate_chunks, zip(*chunks, strict=True))
        return Outputs(mean[None], self._get_raw_noise()[None], variance)

    def predict_moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the epistemic variance as NumPy arrays, shaped (rows, targets)."""
        values, _, variance = self.compute_outputs(self.network.asarray(x))
        return self.network.to_numpy(values[0]), self.network.to_numpy(variance)

    def compute_log_density(self, x: Any, y: Array) -> Array:
        """Return each row's predictive log density of `y`."""
        values, noise, variance = self.compute_outputs(x)
        std = (variance + self.likelihood.to_scale(noise) ** 2) ** 0.5
        return get_namespace(y).sum(densities.evaluate_gaussian(y, values[0], std)[0], axis=-1)

    def compute_mean_gradient(self, x: Any, cotangents: Array) -> Array:
        gradient = self._concatenate_chunks(
            [
                compute_input_vjp(
                    self._layers, self._scale_inputs(x[rows]), self._promote_dtype(cotangents[rows])
                )
                for rows in self._get_chunk_slices(x)
            ]
        )
        return gradient / self.network.asarray(self.scaler.x_scale) if self.scaler else gradient

    def draw_samples(self, count: int, rng: np.random.Generator) -> Samples:
        shape, rate = self.noise_gamma.T
        precisions = rng.gamma(shape, 1 / rate, (count, len(shape)))
        normals = self.network.asarray(
            rng.standard_normal((count, self.network.weight_count), np.float32)
        )
        weights = self._unscale_weights(self.mean + normals * self.variance**0.5)
        thetas = [weights, self._convert_to_raw_noise(self._target_scale**2 / precisions)]
        return Samples(
            self.network, self.likelihood, get_namespace(self.mean).concat(thetas, axis=1)
        )

    def compute_moments(self) -> tuple[Array, Array]:
        xp = get_namespace(self.mean)
        # A raw noise parameter is about −½ log precision, whose variance is about 1/(4·shape).
        noise_std = self.network.asarray(0.5 / np.sqrt(self.noise_gamma[:, 0]))
        mean = self._unscale_weights(self.mean[None])[0]
        variance = self._unscale_weights(self.variance[None], is_variance=True)[0]
        return xp.concat([mean, self._get_raw_noise()]), xp.concat([variance**0.5, noise_std])

    def _get_raw_noise(self) -> Array:
        return self._convert_to_raw_noise(self.noise_variance)

    @property
    def _target_scale(self) -> np.ndarray | float:
        return self.scaler.y_scale if self.scaler else 1.0

    def _scale_inputs(self, x: Array) -> Array:
        if self.scaler is None:
            return self._promote_dtype(x)
        asarray = self.network.asarray
        return (self._promote_dtype(x) - asarray(self.scaler.x_mean)) / asarray(self.scaler.x_scale)

    def _unscale_weights(self, weights: Array, *, is_variance: bool = False) -> Array:
        """Fold `scaler` into `weights`, shaped (networks, weights)."""
        if self.scaler is None:
            return weights
        blocks, values = self.network.blocks, self.network.to_numpy(weights).copy()
        for vector in values:
            self.scaler.fold_inputs(blocks[0].get_matrix(vector), is_variance=is_variance)
            self.scaler.fold_targets(blocks[-1].get_matrix(vector), is_variance=is_variance)
        return self.network.asarray(values)

    def _convert_to_raw_noise(self, variance: np.ndarray) -> Array:
        return self.network.asarray(self.likelihood.to_raw_scale(np.sqrt(variance)))

    @cached_property
    def _layers(self) -> list[Layer]:
        """The layers' moments, from standardized inputs to targets in their original scale."""
        mean, variance = self.mean, self.variance
        if self.scaler is not None:
            mean, variance = (self.network.to_numpy(array).copy() for array in (mean, variance))
            self.scaler.fold_targets(self.network.blocks[-1].get_matrix(mean), is_variance=False)
            self.scaler.fold_targets(self.network.blocks[-1].get_matrix(variance), is_variance=True)
            mean, variance = self.network.asarray(mean), self.network.asarray(variance)
        mean, variance = self._promote_dtype(mean), self._promote_dtype(variance)
        return [
            (block.get_matrix(mean), block.get_matrix(variance)) for block in self.network.blocks
        ]

    def _promote_dtype(self, array: Array) -> Array:
        """Cast NumPy arrays to float64, so that BLAS rounding does not depend on the batch."""
        if isinstance(self.mean, np.ndarray):
            return np.astype(array, np.float64, copy=False)  # type: ignore[call-overload]
        return get_namespace(array).astype(array, self.mean.dtype, copy=False)

    def _get_chunk_slices(self, x: Array) -> list[slice]:
        """Return row slices whose temporary arrays fit in the CPU cache."""
        chunk_size = max(
            64, CHUNK_UNIT_COUNT // max(block.row_count for block in self.network.blocks)
        )
        return split_into_chunks(max(len(x), 1), chunk_size)

    def _concatenate_chunks(self, chunks: Sequence[Array]) -> Array:
        concatenated = get_namespace(self.mean).concat(list(chunks))
        return (
            concatenated.astype(self.mean.dtype)
            if isinstance(concatenated, np.ndarray)
            else concatenated
        )
