"""Student's t likelihood."""

import math
from dataclasses import dataclass

import numpy as np

from errbar.jit.indirect import get_kernel_address
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers, apply_lower_bound
from errbar.likelihoods.location_scale import LocationScaleLikelihood
from errbar.predictive.censoring import evaluate_censored_student_t
from errbar.predictive.components import Components
from errbar.predictive.densities import evaluate_student_t
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace

MIN_DEGREES = 2.5
"""The lower bound of the degrees of freedom: above 2, so that the variance is finite."""


@stored("student-t")
@dataclass(frozen=True)
class StudentT(LocationScaleLikelihood):
    """Heavy-tailed noise. Noise parameters: the raw scales, then the raw degrees of freedom."""

    name = "student-t"

    @property
    def initial_noise(self) -> np.ndarray:
        return np.repeat([math.log(0.5), 1.0], self.target_count)

    def _transform_noise(self, noise: ArrayT) -> tuple[ArrayT, ArrayT]:
        """Return the scales and the degrees of freedom."""
        degrees = apply_lower_bound(noise[..., self.target_count :], MIN_DEGREES)[0]
        return self.to_scale(noise[..., : self.target_count]), degrees

    def compute_components(self, outputs: ArrayT, noise: ArrayT) -> Components[ArrayT]:
        scale, degrees = (array[..., None, :, None] for array in self._transform_noise(noise))
        return Components(outputs[..., None], scale, None, degrees)

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        xp = get_namespace(outputs)
        scale, degrees = self._transform_noise(noise)
        return directions * (xp.ones_like(outputs) * xp.sqrt((degrees + 1) / (degrees + 3)) / scale)

    def compile_kernel(self, batch: BatchBuffers) -> int:
        is_censored = len(batch.y) > self.target_count
        return get_kernel_address(_evaluate_censored if is_censored else self.evaluate_batch, batch)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, noise, grad_noise, y, weight, _, constants = batch
        total = 0.0
        for i in range(len(y)):
            j = len(y) + i
            grad_noise[i], grad_noise[j], term = _evaluate_target(
                grad_outputs[i], y[i], outputs[i], noise[i], noise[j], constants[0], weight
            )
            total += term
        return total


def _evaluate_censored(batch: BatchBuffers) -> float:
    outputs, grad_outputs, noise, grad_noise, y, weight, _, constants = batch
    total = 0.0
    for i in range(len(outputs)):
        j = len(outputs) + i
        grad_noise[i], grad_noise[j], term = _evaluate_censored_target(
            grad_outputs[i], y[i], y[j], outputs[i], noise[i], noise[j], constants[0], weight
        )
        total += term
    return total


def _compute_terms(
    y: Array, code: Array | None, mean: Array, raw_scale: Array, raw_degrees: Array,
    min_scale: Array, weight: Array,
) -> tuple[Array, ...]:  # fmt: skip
    """Return the weighted derivatives for the three parameters, and the weighted log-likelihood."""
    scale, scale_derivative = apply_lower_bound(raw_scale, min_scale)
    degrees, degrees_derivative = apply_lower_bound(raw_degrees, MIN_DEGREES)
    log_prob, grad_mean, grad_scale, grad_degrees = (
        evaluate_student_t(y, mean, scale, degrees)
        if code is None
        else evaluate_censored_student_t(y, code, mean, scale, degrees)
    )
    terms = grad_mean, grad_scale * scale_derivative, grad_degrees * degrees_derivative, log_prob
    return tuple(weight * term for term in terms)


_evaluate_censored_target = fused(writes=1)(_compute_terms)


@fused(writes=1)
def _evaluate_target(
    y: Array, mean: Array, raw_scale: Array, raw_degrees: Array, min_scale: Array, weight: Array
) -> tuple[Array, ...]:
    return _compute_terms(y, None, mean, raw_scale, raw_degrees, min_scale, weight)
