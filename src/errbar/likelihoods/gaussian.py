"""The Gaussian likelihood with constant noise."""

import math
from dataclasses import dataclass

import numpy as np

from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers, apply_lower_bound
from errbar.likelihoods.location_scale import LocationScaleLikelihood
from errbar.predictive.censoring import evaluate_censored_gaussian
from errbar.predictive.components import Components
from errbar.predictive.densities import evaluate_gaussian
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace


@stored("gaussian")
@dataclass(frozen=True)
class Gaussian(LocationScaleLikelihood):
    """Gaussian noise with one learned scale per target. Noise parameters: the raw scales."""

    name = "gaussian"
    is_homoscedastic_gaussian = True

    @property
    def initial_noise(self) -> np.ndarray:
        return np.full(self.target_count, math.log(0.5))

    def compute_components(self, outputs: ArrayT, noise: ArrayT) -> Components[ArrayT]:
        return Components(outputs[..., None], self.to_scale(noise)[..., None, :, None])

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        return directions * (get_namespace(outputs).ones_like(outputs) / self.to_scale(noise))

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, noise, grad_noise, y, weight, _, constants = batch
        count, total = len(outputs), 0.0
        for i in range(count):
            if len(y) > count:
                grad_noise[i], term = _evaluate_censored_target(
                    grad_outputs[i], y[i], y[count + i], outputs[i], noise[i], constants[0], weight
                )
            else:
                grad_noise[i], term = _evaluate_target(
                    grad_outputs[i], y[i], outputs[i], noise[i], constants[0], weight
                )
            total += term
        return total


def compute_gaussian_terms(
    y: Array, mean: Array, raw_scale: Array, min_scale: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Return the weighted derivatives for `mean` and `raw_scale`, and the weighted log-density."""
    scale, derivative = apply_lower_bound(raw_scale, min_scale)
    log_density, grad_mean, grad_scale = evaluate_gaussian(y, mean, scale)
    return weight * grad_mean, weight * grad_scale * derivative, weight * log_density


def compute_censored_terms(
    y: Array, code: Array, mean: Array, raw_scale: Array, min_scale: Array | float,
    weight: Array | int,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Return `compute_gaussian_terms` for `y` with the censoring `code`."""
    scale, derivative = apply_lower_bound(raw_scale, min_scale)
    log_prob, grad_mean, grad_scale = evaluate_censored_gaussian(y, code, mean, scale)
    return grad_mean * weight, grad_scale * derivative * weight, log_prob * weight


_evaluate_target = fused(writes=1)(compute_gaussian_terms)
_evaluate_censored_target = fused(writes=1)(compute_censored_terms)
