"""The fitted Laplace approximation: linearized predictions, and posterior samples of networks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from errbar.core.network import Linearization
from errbar.core.posterior import Posterior, Samples
from errbar.curvature.jacobian import MAX_CHUNK_ELEMENTS
from errbar.curvature.linalg import cast_like, promote_ndarray
from errbar.curvature.output_covariance import LinearizedNetwork
from errbar.curvature.precision import Precision
from errbar.curvature.sampled import SampledNetwork
from errbar.methods.laplace.links import MarginalLink, mix_jvps, select_link
from errbar.methods.laplace.replay import LaplaceReplayBuffer
from errbar.predictive.chunks import Outputs
from errbar.serialization.registry import stored
from errbar.training.noise import get_noise_scales, replace_noise_scales
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.batching import split_into_chunks


@stored("laplace-posterior")
@dataclass(frozen=True, eq=False)
class LaplacePosterior(Posterior):
    """N(theta, precision⁻¹) over the last blocks of the network.

    Attributes:
        theta: The mode: the weights followed by the noise parameters.
        precision: The posterior precision of the blocks that it covers.
        normal_samples: The fixed normals (samples, outputs) for non-Gaussian likelihoods.
        row_count: The total weight of the training rows.
        damping: The factor on the prior precision when networks are sampled. Default 1.
        temperature: The value by which `precision` has been divided. Default 1.
        logit_scale: The factor on a classifier's linearized logits. Default 1.
        replay_buffer: The training rows of a small table. Default empty.
        jvp_seed: The seed of the weight samples, if predictions use Jacobian-vector products;
            `normal_samples` then has a column for each. Default None: the exact covariance.
        uses_probit: Whether more than 128 classes get the probit link. Default True.
    """

    theta: Array
    precision: Precision
    normal_samples: Array
    row_count: float
    damping: float = 1.0
    temperature: float = 1.0
    logit_scale: float = 1.0
    replay_buffer: LaplaceReplayBuffer = field(default_factory=LaplaceReplayBuffer)
    jvp_seed: int | None = None
    uses_probit: bool = True

    @cached_property
    def linearized_network(self) -> LinearizedNetwork:
        """The network linearized at `theta`; a `SampledNetwork` if `jvp_seed` is set."""
        if self.jvp_seed is None:
            return LinearizedNetwork(self.network, self.theta, self.precision)
        count = self.normal_samples.shape[1]
        return SampledNetwork(self.network, self.theta, self.precision, count, self.jvp_seed)

    @property
    def link(self) -> MarginalLink:
        """The approximation that turns the output moments into samples."""
        return select_link(self.likelihood, self.normal_samples, self.uses_probit)

    @property
    def weight_span(self) -> slice:
        """The slice of `theta` that the Gaussian covers."""
        return slice(self.linearized_network.blocks[0].start, self.network.weight_count)

    def compute_outputs(self, x: Any) -> Outputs:
        noise, linearized = self.theta[None, self.network.weight_count :], self.linearized_network
        xp, link, chunks = get_namespace(noise), self.link, []
        if self.likelihood.is_homoscedastic_gaussian:
            mean, variance = linearized.compute_output_moments(x, joint=link.is_joint)
            if link.is_joint:
                variance = xp.permute_dims(variance, (1, 0, 2))[None]
            return Outputs(mean[None], noise, variance)
        noise = xp.tile(noise, (len(self.normal_samples), 1))
        if isinstance(linearized, SampledNetwork):
            return Outputs(self._sample_from_jvps(linearized, x), noise)
        for _, linearization in linearized.iter_linearizations(x, link.is_joint):
            moments = self._compute_scaled_moments(linearization, link.is_joint)
            chunks.append(cast_like(link.sample_outputs(*moments), linearization.outputs))
        return Outputs(chunks[0] if len(chunks) == 1 else xp.concat(chunks, axis=1), noise)

    def _sample_from_jvps(self, linearized: SampledNetwork, x: Any) -> Array:
        mean, jvps = linearized.compute_jvps(x)
        values = mix_jvps(self.logit_scale * self.normal_samples, jvps)
        values += self.logit_scale * mean
        return values

    def compute_mean_gradient(self, x: Any, cotangents: Array) -> Array:
        if self.likelihood.has_identity_link:
            # The predictive mean is linear in the outputs, so it is independent of their variance.
            mode = Samples(self.network, self.likelihood, self.theta[None])
            return mode.compute_mean_gradient(x, cotangents)
        link, linearized, chunks = self.link, self.linearized_network, []
        if isinstance(linearized, SampledNetwork):
            values = self._sample_from_jvps(linearized, x)
            grads = (
                self.likelihood.backpropagate_mean(values, cotangents)
                * self.logit_scale
                / len(values)
            )
            mixing = self.normal_samples.mT * math.sqrt(len(values) / linearized.count)
            return linearized.backpropagate_jvps(x, grads.sum(0), mix_jvps(mixing, grads))
        for rows, linearization in linearized.iter_linearizations(x, link.is_joint):
            moments = self._compute_scaled_moments(linearization, link.is_joint)
            grad_mean, grad_covariance = link.backpropagate_mean(*moments, cotangents[rows])
            gradients = self.logit_scale * grad_mean, self.logit_scale**2 * grad_covariance
            chunks.append(linearized.backpropagate_moments(linearization, *gradients))
        return cast_like(get_namespace(self.theta).concat(chunks), self.theta)

    def _compute_scaled_moments(
        self, linearization: Linearization, joint: bool
    ) -> tuple[Array, Array]:
        """Return the mean and the covariance of the outputs, multiplied by `logit_scale`."""
        covariance = self.linearized_network.compute_covariance(linearization, joint)
        mean = promote_ndarray(linearization.outputs)
        return self.logit_scale * mean, self.logit_scale**2 * covariance

    def compute_moments(self) -> tuple[Array, Array]:
        xp = get_namespace(self.theta)
        std = xp.zeros_like(self.theta)
        std[self.weight_span] = xp.sqrt(self._damped_precision.compute_weight_variance())
        return self.theta, self.zero_fixed_rows(std)

    def draw_samples(self, count: int, rng: np.random.Generator) -> Samples:
        return self.build_samples(self.iter_normal_chunks(count, rng), count)

    def iter_normal_chunks(
        self, count: int, rng: np.random.Generator
    ) -> Iterator[tuple[slice, Array]]:
        """Yield the slice and the standard normals of each chunk of `count` weight samples."""
        size = self.weight_span.stop - self.weight_span.start
        for chunk in split_into_chunks(count, math.ceil(MAX_CHUNK_ELEMENTS / size)):
            yield chunk, self.network.sample_normals((chunk.stop - chunk.start, size), rng)

    def build_samples(self, normal_chunks: Iterable[tuple[slice, Array]], count: int) -> Samples:
        """Transform `normal_chunks` from `iter_normal_chunks` into `count` damped samples."""
        xp, mode = get_namespace(self.theta), self.theta
        thetas = xp.zeros((count, len(mode)), dtype=mode.dtype, device=mode.device)
        for chunk, normals in normal_chunks:
            thetas[chunk, self.weight_span] = self._damped_precision.multiply_root(normals)
        self.zero_fixed_rows(thetas)
        thetas += mode
        return Samples(self.network, self.likelihood, thetas)

    def with_temperature(self, temperature: float) -> LaplacePosterior:
        """Return a copy whose covariance is `temperature` times the untempered covariance."""
        if temperature == self.temperature:
            return self
        ratio = self.temperature / temperature
        prior = ratio * np.array(self.precision.prior)
        precision = self.precision.with_hyperparameters(prior, ratio)
        return replace(self, precision=precision, temperature=temperature)

    def with_logit_scale(self, logit_scale: float) -> LaplacePosterior:
        """Return a copy that multiplies the linearized logits by `logit_scale`."""
        if logit_scale == self.logit_scale:
            return self
        diagnostics = self.diagnostics | {"logit_scale": logit_scale}
        return replace(self, logit_scale=logit_scale, diagnostics=diagnostics)

    def scale_hyperparameters(self, prior_factor: float, noise_factor: float) -> LaplacePosterior:
        """Return a copy with each prior precision and each noise scale multiplied by its factor."""
        scales = noise_factor * get_noise_scales(self.network, self.likelihood, self.theta)
        theta = replace_noise_scales(self.network, self.likelihood, self.theta, scales)
        prior = prior_factor * np.array(self.precision.prior)
        precision = self.precision.with_hyperparameters(prior, noise_factor**-2)
        priors = dict(zip(self.diagnostics["prior_precision"], precision.prior, strict=True))
        diagnostics = self.diagnostics | {"prior_precision": priors}
        return replace(self, theta=theta, precision=precision, diagnostics=diagnostics)

    def scale_error(self, factor: float) -> LaplacePosterior:
        """Return a copy with the noise std and the weight std multiplied by `factor`."""
        if factor == 1:
            return self
        scaled = self.scale_hyperparameters(factor**-2, factor)
        return replace(scaled, diagnostics=scaled.diagnostics | {"error_scale": factor})

    def match_expected_error(self, other: LaplacePosterior) -> LaplacePosterior:
        """Scale the error up, never down, to the expected error of `other` on new rows."""
        ratios = other._expected_error / self._expected_error
        return self.scale_error(max(float(np.exp(np.log(ratios).mean())), 1.0))

    @property
    def _expected_error(self) -> np.ndarray:
        scales = get_noise_scales(self.network, self.likelihood, self.theta)
        leverage = self.diagnostics["effective_parameters"] / (self.row_count * len(scales))
        return scales * math.sqrt(1 + min(leverage, 1.0))

    @cached_property
    def _damped_precision(self) -> Precision:
        return self.precision.scale_prior(self.damping)

    def zero_fixed_rows(self, offsets: Array) -> Array:
        """Zero the entries of `offsets` for an embedding's padding row, in place, and return it."""
        for block in self.linearized_network.blocks:
            for row in block.fixed_rows:
                start = block.start + row * block.column_count
                offsets[..., start : start + block.column_count] = 0
        return offsets
