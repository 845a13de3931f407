"""The Gaussian mixture likelihood."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from errbar.jit.cache import kernel
from errbar.jit.simd.fusion import copy_values, fused
from errbar.likelihoods.base import BatchBuffers, apply_lower_bound
from errbar.likelihoods.location_scale import LocationScaleLikelihood
from errbar.likelihoods.reductions import write_log_sum_exp
from errbar.predictive.censoring import evaluate_censored_gaussian
from errbar.predictive.components import Components
from errbar.predictive.densities import evaluate_gaussian
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace, log_sum_exp

MAX_OFFSET = 1.5
"""The bound on a component's offset in noise scales, and the upper bound on its log scale ratio."""
MAX_LOG_SHRINKAGE = 5.0
"""The log scale ratio's lower bound is minus this: some rows of a noisy table are nearly exact."""

Arrays = tuple[Array, ...]


@stored("mixture")
@dataclass(frozen=True)
class Mixture(LocationScaleLikelihood):
    """A mixture of Gaussians, so that the noise's scale and shape both depend on the input.

    Outputs: the means and the raw scales, as for `Heteroscedastic`; then the components' raw
    offsets, raw scale ratios and logits, each (targets, components). Offsets and ratios are
    bounded, so that a component which the data leave unused cannot inflate the variance.

    Attributes:
        component_count: The number of components per target; 3 by default.
    """

    name = "mixture"
    has_input_dependent_noise = True
    scratch_count = 4

    component_count: int = 3

    @classmethod
    def from_output_count(cls, target_count: int, output_count: int) -> Self:
        return cls(target_count, component_count=max((output_count // target_count - 2) // 3, 1))

    @property
    def output_count(self) -> int:
        return self.target_count * (2 + 3 * self.component_count)

    def _split_outputs(self, outputs: ArrayT) -> tuple[ArrayT, ...]:
        """Return means, raw scales, raw offsets, raw ratios and logits: (..., targets, 1 or K)."""
        count = self.target_count
        shape = (*outputs.shape[:-1], 3, count, self.component_count)
        groups = outputs[..., 2 * count :].reshape(shape)
        shared = outputs[..., :count, None], outputs[..., count : 2 * count, None]
        return *shared, *(groups[..., index, :, :] for index in range(3))

    def split_outputs_by_target(self, outputs: ArrayT) -> ArrayT:
        return get_namespace(outputs).concat(self._split_outputs(outputs), axis=-1)

    def compute_components(self, outputs: ArrayT, noise: ArrayT) -> Components[ArrayT]:
        if type(outputs) is np.ndarray and outputs.ndim == 3 and outputs.dtype == np.float64:
            shape = (3, outputs.shape[1], self.target_count, self.component_count, len(outputs))
            out, scratch = np.empty(shape), np.empty((3, len(outputs)))
            values = np.require(outputs.T, requirements=["C", "W"])
            _write_components(values, float(self.min_noise_std), scratch, out)
            return Components(*out.transpose(0, 4, 1, 2, 3))
        mean, raw_scale, raw_offset, raw_ratio, logits = self._split_outputs(outputs)
        log_probs = logits - log_sum_exp(logits)
        center = _sum_components(
            get_namespace(outputs).exp(log_probs) * _limit_value(raw_offset)[0]
        )
        parameters = raw_scale, raw_offset, raw_ratio, center, self.min_noise_std
        return Components(*_compute_component(mean, *parameters), log_probs)

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        """Use the joint information of target and component; the marginal has no closed form."""
        xp = get_namespace(outputs)
        mean, raw_scale, raw_offset, raw_ratio, logits = self._split_outputs(outputs)
        *_, location_direction, scale_direction, logit_direction = self._split_outputs(directions)
        probs = xp.exp(logits - log_sum_exp(logits))
        center = _sum_components(probs * _limit_value(raw_offset)[0])
        parameters = raw_scale, raw_offset, raw_ratio, center, self.min_noise_std
        root = xp.sqrt(probs) / _compute_component(mean, *parameters)[1]
        grad_location, grad_scale = root * location_direction, math.sqrt(2) * root * scale_direction
        grad_log_prob, grad_mean = xp.sqrt(probs) * logit_direction, _sum_components(grad_location)
        grad_raw_scale, grad_ratio = _backpropagate_scale(grad_location, grad_scale, *parameters)
        grad_offset, grad_logit = _backpropagate_center(
            grad_location, grad_log_prob, grad_mean, _sum_components(grad_log_prob), probs,
            raw_scale, raw_offset, center, self.min_noise_std,
        )  # fmt: skip
        grads = grad_mean, _sum_components(grad_raw_scale), grad_offset, grad_ratio, grad_logit
        return xp.concat([grad.reshape((*grad.shape[:-2], -1)) for grad in grads], axis=-1)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grads, _, _, y, weight, scratch, constants = batch
        min_scale, target_count = constants[0], int(constants[1])
        group_size = (len(outputs) - 2 * target_count) // 3
        count = group_size // target_count
        log_marginal, log_normalizer, center = scratch[0], scratch[1], scratch[2]
        total = 0.0
        for i in range(target_count):
            j, start = target_count + i, 2 * target_count + i * count
            mean, raw_scale, grad_mean, grad_raw_scale = outputs[i], outputs[j], grads[i], grads[j]
            offsets, grad_offsets = outputs[start:], grads[start:]
            ratios, grad_ratios = offsets[group_size:], grad_offsets[group_size:]
            logits, grad_logits = ratios[group_size:][:count], grad_ratios[group_size:][:count]
            write_log_sum_exp(log_normalizer, logits, scratch[3])
            _fill_three(grad_mean, grad_raw_scale, center, 0.0)
            for k in range(count):
                _accumulate_center(center, offsets[k], logits[k], log_normalizer)
            # The gradient buffers hold intermediate values until the last loop.
            for k in range(count):
                if len(y) > target_count:
                    _evaluate_censored_component(
                        grad_offsets[k], grad_ratios[k], grad_logits[k], y[i], y[j],
                        mean, raw_scale, offsets[k], ratios[k], logits[k], center, min_scale,
                    )  # fmt: skip
                else:
                    _evaluate_component(
                        grad_offsets[k], grad_ratios[k], grad_logits[k], y[i],
                        mean, raw_scale, offsets[k], ratios[k], logits[k], center, min_scale,
                    )  # fmt: skip
            write_log_sum_exp(log_marginal, grad_logits, scratch[3])
            for k in range(count):
                _apply_responsibility(
                    grad_mean, grad_raw_scale, grad_offsets[k], grad_ratios[k], grad_logits[k],
                    log_marginal, raw_scale, offsets[k], ratios[k], center, min_scale, weight,
                )  # fmt: skip
            for k in range(count):
                _apply_centering(
                    grad_offsets[k], grad_logits[k], grad_mean, weight,
                    logits[k], log_normalizer, raw_scale, offsets[k], center, min_scale,
                )  # fmt: skip
            total += _sum_weighted_difference(log_marginal, log_normalizer, weight)
        return total


def _sum_components(values: ArrayT) -> ArrayT:
    return get_namespace(values).sum(values, axis=-1, keepdims=True)


def _limit_value(raw: ArrayT, negative_bound: float = MAX_OFFSET) -> tuple[ArrayT, ArrayT]:
    """Map `raw` smoothly into (−negative_bound, MAX_OFFSET); also return the derivative."""
    xp = get_namespace(raw)
    relative = xp.where(raw < 0, raw * (1 / negative_bound), raw * (1 / MAX_OFFSET))
    damping = 1 / xp.sqrt(1 + relative * relative)
    return raw * damping, damping * damping * damping


def _compute_scale_ratio(raw_ratio: Array) -> tuple[Array, Array]:
    """Return a component's scale relative to the row's noise scale, and the derivative."""
    log_ratio, derivative = _limit_value(raw_ratio, MAX_LOG_SHRINKAGE)
    ratio = get_namespace(raw_ratio).exp(log_ratio)
    return ratio, ratio * derivative


def _compute_component(
    mean: ArrayT, raw_scale: ArrayT, raw_offset: ArrayT, raw_ratio: ArrayT, center: ArrayT,
    min_scale: ArrayT | float,
) -> tuple[ArrayT, ArrayT]:  # fmt: skip
    """Return a component's location and scale. `center` is the mixture's mean offset."""
    scale = apply_lower_bound(raw_scale, min_scale)[0]
    component_scale = min_scale + (scale - min_scale) * _compute_scale_ratio(raw_ratio)[0]
    return mean + scale * (_limit_value(raw_offset)[0] - center), component_scale


def _backpropagate_scale(
    grad_location: Array, grad_scale: Array, raw_scale: Array, raw_offset: Array, raw_ratio: Array,
    center: Array, min_scale: Array | float,
) -> Arrays:  # fmt: skip
    """Return the VJP of `_compute_component` for `raw_scale` and `raw_ratio`."""
    scale, derivative = apply_lower_bound(raw_scale, min_scale)
    ratio, ratio_derivative = _compute_scale_ratio(raw_ratio)
    offset = _limit_value(raw_offset)[0]
    grad_raw_scale = derivative * (grad_location * (offset - center) + grad_scale * ratio)
    return grad_raw_scale, grad_scale * (scale - min_scale) * ratio_derivative


def _backpropagate_center(
    grad_location: Array, grad_log_prob: Array, grad_mean: Array, grad_log_prob_sum: Array,
    prob: Array, raw_scale: Array, raw_offset: Array, center: Array, min_scale: Array | float,
) -> Arrays:  # fmt: skip
    """Return the VJP for a component's `raw_offset` and logit, which both also move `center`."""
    scale = apply_lower_bound(raw_scale, min_scale)[0]
    offset, derivative = _limit_value(raw_offset)
    grad_logit = grad_log_prob - prob * (grad_log_prob_sum + scale * grad_mean * (offset - center))
    return scale * (grad_location - prob * grad_mean) * derivative, grad_logit


@fused(writes=3)
def _fill_three(value: Array) -> Arrays:
    return value, value, value


@fused(updates=1)
def _accumulate_center(center: Array, raw_offset: Array, logit: Array, normalizer: Array) -> Array:
    return center + get_namespace(logit).exp(logit - normalizer) * _limit_value(raw_offset)[0]


@fused(writes=3)
def _evaluate_component(
    y: Array, mean: Array, raw_scale: Array, raw_offset: Array, raw_ratio: Array, logit: Array,
    center: Array, min_scale: Array,
) -> Arrays:  # fmt: skip
    """Return the derivatives for location and scale, and the unnormalized joint log-density."""
    location, scale = _compute_component(mean, raw_scale, raw_offset, raw_ratio, center, min_scale)
    log_density, grad_location, grad_scale = evaluate_gaussian(y, location, scale)
    return grad_location, grad_scale, log_density + logit


@fused(writes=3)
def _evaluate_censored_component(
    y: Array, code: Array, mean: Array, raw_scale: Array, raw_offset: Array, raw_ratio: Array,
    logit: Array, center: Array, min_scale: Array,
) -> Arrays:  # fmt: skip
    location, scale = _compute_component(mean, raw_scale, raw_offset, raw_ratio, center, min_scale)
    log_prob, grad_location, grad_scale = evaluate_censored_gaussian(y, code, location, scale)
    return grad_location, grad_scale, log_prob + logit


@fused(updates=5)
def _apply_responsibility(
    grad_mean: Array, grad_raw_scale: Array, grad_location: Array, grad_scale: Array,
    log_joint: Array, log_marginal: Array, raw_scale: Array, raw_offset: Array, raw_ratio: Array,
    center: Array, min_scale: Array, weight: Array,
) -> Arrays:  # fmt: skip
    """Weight a component's derivatives by its responsibility, which replaces `log_joint`."""
    responsibility = weight * get_namespace(log_joint).exp(log_joint - log_marginal)
    grad_location, grad_scale = responsibility * grad_location, responsibility * grad_scale
    term, grad_ratio = _backpropagate_scale(
        grad_location, grad_scale, raw_scale, raw_offset, raw_ratio, center, min_scale
    )
    grad_mean, grad_raw_scale = grad_mean + grad_location, grad_raw_scale + term
    return grad_mean, grad_raw_scale, grad_location, grad_ratio, responsibility


@fused(updates=2)
def _apply_centering(
    grad_location: Array, responsibility: Array, grad_mean: Array, weight: Array, logit: Array,
    log_normalizer: Array, raw_scale: Array, raw_offset: Array, center: Array, min_scale: Array,
) -> Arrays:  # fmt: skip
    prob = get_namespace(logit).exp(logit - log_normalizer)
    parameters = raw_scale, raw_offset, center, min_scale
    return _backpropagate_center(
        grad_location, responsibility, grad_mean, weight, prob, *parameters
    )


@fused()
def _sum_weighted_difference(first: Array, second: Array, weight: Array) -> Array:
    return weight * (first - second)


@fused(writes=3, interleave=2)
def _write_component(
    mean: Array, raw_scale: Array, raw_offset: Array, raw_ratio: Array, logit: Array,
    log_normalizer: Array, center: Array, min_scale: Array,
) -> Arrays:  # fmt: skip
    location, scale = _compute_component(mean, raw_scale, raw_offset, raw_ratio, center, min_scale)
    return location, scale, logit - log_normalizer


@kernel
def _write_components(
    outputs: np.ndarray, min_scale: float, scratch: np.ndarray, out: np.ndarray
) -> None:
    """Compile `Mixture.compute_components` for `outputs` (outputs, rows, samples).

    `out` receives the locations, scales and log weights, (3, rows, targets, components, samples).
    `scratch` has the shape (3, samples).
    """
    _, row_count, target_count, count, _ = out.shape
    log_normalizer, center, group_size = scratch[0], scratch[1], target_count * count
    for row in range(row_count):
        for i in range(target_count):
            offset = 2 * target_count + i * count
            ratio, logit = offset + group_size, offset + 2 * group_size
            for k in range(count):
                copy_values(out[2, row, i, k], outputs[logit + k, row])
            logits = out[2, row, i]
            write_log_sum_exp(log_normalizer, logits, scratch[2])
            center[:] = 0.0
            for k in range(count):
                _accumulate_center(center, outputs[offset + k, row], logits[k], log_normalizer)
            for k in range(count):
                _write_component(
                    out[0, row, i, k], out[1, row, i, k], logits[k],
                    outputs[i, row], outputs[target_count + i, row], outputs[offset + k, row],
                    outputs[ratio + k, row], logits[k], log_normalizer, center, min_scale,
                )  # fmt: skip
