"""The negative binomial likelihood."""

import math
from dataclasses import dataclass

import numpy as np

from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers
from errbar.likelihoods.counts import CountLikelihood
from errbar.likelihoods.log_link import apply_log_link, compute_dispersion
from errbar.predictive.densities import evaluate_negative_binomial
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace


@stored("negative-binomial")
@dataclass(frozen=True)
class NegativeBinomial(CountLikelihood):
    """Counts with the variance mean + dispersion·mean²."""

    name = "negative-binomial"

    @property
    def initial_noise(self) -> np.ndarray:
        return np.full(self.target_count, math.log(0.3))

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        shape = 1 / compute_dispersion(noise)[0][..., None, :]
        terms = evaluate_negative_binomial(*self.split_targets(outputs, y), shape)[0]
        return get_namespace(terms).sum(terms, axis=-1)

    def compute_information(self, mean: ArrayT, noise: ArrayT) -> ArrayT:
        return mean / (1 + compute_dispersion(noise)[0] * mean)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, noise, grad_noise, y, weight, _, constants = batch
        count, total = len(outputs), 0.0
        for i in range(count):
            grad_noise[i], term = _evaluate_target(
                grad_outputs[i], y[i], y[-1], len(y) - count, outputs[i], noise[i],
                constants[i], constants[count + i], constants[2 * count], weight,
            )  # fmt: skip
            total += term
        return total


@fused(writes=1)
def _evaluate_target(
    y: Array, log_exposure: Array, has_exposure: Array, output: Array, raw_dispersion: Array,
    offset: Array, knot: Array, minimum: Array, weight: Array,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Return the weighted derivatives for `output` and the noise, and the log-probability."""
    log_mean, derivative = apply_log_link(output, offset + has_exposure * log_exposure, knot)
    dispersion, dispersion_derivative = compute_dispersion(raw_dispersion)
    shape = 1 / dispersion
    log_prob, grad_log_mean, grad_shape = evaluate_negative_binomial(
        abs(y - minimum), log_mean, shape
    )
    grad_noise = -grad_shape * shape * (shape * dispersion_derivative)
    return weight * grad_log_mean * derivative, weight * grad_noise, weight * log_prob
