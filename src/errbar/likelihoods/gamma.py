"""The gamma likelihood."""

import math
from dataclasses import dataclass

import numpy as np

from errbar.jit.indirect import get_kernel_address
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import POSITIVE, BatchBuffers, Support, compute_log_target
from errbar.likelihoods.log_link import LogLinkLikelihood, apply_log_link, compute_dispersion
from errbar.predictive.censoring import evaluate_censored_log_gamma
from errbar.predictive.chunks import Outputs
from errbar.predictive.densities import evaluate_log_gamma
from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.families.gamma import GammaDistributions
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace


@stored("gamma")
@dataclass(frozen=True)
class Gamma(LogLinkLikelihood):
    """Positive targets with the variance dispersion·mean²."""

    name = "gamma"
    supports_censoring = True

    @property
    def support(self) -> Support:
        return POSITIVE

    @property
    def initial_noise(self) -> np.ndarray:
        return np.log(self.inflation_scales or [1.0] * self.target_count).clip(-9) + math.log(0.5)

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        y, codes = self.split_censoring(y)
        log_mean, raw = self.compute_log_mean(outputs)[0], noise[..., None, :]
        return get_namespace(y).sum(_compute_terms(y, codes, log_mean, raw)[2], axis=-1)

    def compute_information(self, mean: ArrayT, noise: ArrayT) -> ArrayT:
        return get_namespace(mean).ones_like(mean) / compute_dispersion(noise)[0]

    def build_body(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        return GammaDistributions(*self.compute_parameters(outputs, adjustments))

    def compile_kernel(self, batch: BatchBuffers) -> int:
        is_censored = len(batch.y) > self.target_count
        return get_kernel_address(_evaluate_censored if is_censored else self.evaluate_batch, batch)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, noise, grad_noise, y, weight, _, constants = batch
        count, total = len(outputs), 0.0
        for i in range(count):
            grad_noise[i], term = _evaluate_target(
                grad_outputs[i],
                y[i],
                outputs[i],
                noise[i],
                constants[i],
                constants[count + i],
                weight,
            )
            total += term
        return total


def _evaluate_censored(batch: BatchBuffers) -> float:
    outputs, grad_outputs, noise, grad_noise, y, weight, _, constants = batch
    count, total = len(outputs), 0.0
    for i in range(count):
        grad_noise[i], term = _evaluate_censored_target(
            grad_outputs[i], y[i], y[count + i], outputs[i], noise[i],
            constants[i], constants[count + i], weight,
        )  # fmt: skip
        total += term
    return total


def _compute_terms(
    y: Array, code: Array | None, log_mean: Array, raw_dispersion: Array
) -> tuple[Array, Array, Array]:
    """Return the derivatives for `log_mean` and `raw_dispersion`, and the log-likelihood."""
    dispersion, derivative = compute_dispersion(raw_dispersion)
    log_y, shape = compute_log_target(y), 1 / dispersion
    if code is None:
        log_prob, grad_u, grad_shape = evaluate_log_gamma(log_y - log_mean, shape)
    else:
        log_prob, grad_u, grad_shape = evaluate_censored_log_gamma(log_y - log_mean, code, shape)
    log_jacobian = -log_y if code is None else (abs(code) - 1) * log_y
    return -grad_u, -grad_shape * shape * (shape * derivative), log_prob + log_jacobian


def _compute_weighted_terms(
    y: Array, code: Array | None, output: Array, raw_dispersion: Array, offset: Array, knot: Array,
    weight: Array,
) -> tuple[Array, Array, Array]:  # fmt: skip
    log_mean, derivative = apply_log_link(output, offset, knot)
    grad_log_mean, grad_noise, log_prob = _compute_terms(y, code, log_mean, raw_dispersion)
    return weight * grad_log_mean * derivative, weight * grad_noise, weight * log_prob


_evaluate_censored_target = fused(writes=1)(_compute_weighted_terms)


@fused(writes=1)
def _evaluate_target(
    y: Array, output: Array, raw_dispersion: Array, offset: Array, knot: Array, weight: Array
) -> tuple[Array, Array, Array]:
    return _compute_weighted_terms(y, None, output, raw_dispersion, offset, knot, weight)
