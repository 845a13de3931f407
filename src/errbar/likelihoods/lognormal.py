"""The log-normal likelihood."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import POSITIVE, BatchBuffers, Support, compute_log_target
from errbar.likelihoods.gaussian import Gaussian, compute_censored_terms
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.chunks import Outputs
from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.transform import Bound, TargetTransform
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, convert_like, get_namespace

KNOT_DISTANCE = 12.0
"""The stds of log y above its mean from which the target is linear in the output."""
MAX_LOG_KNOT = 40.0


@stored("lognormal")
@dataclass(frozen=True)
class LogNormal(RegressionLikelihood):
    """Positive targets whose standardized logarithm has Gaussian noise of one scale per target.

    Attributes:
        offsets: The mean of each target's logarithm. Default empty: 0.
        scales: Its standard deviation. Default empty: 1.
    """

    name = "lognormal"
    supports_censoring = True
    min_noise_std = Gaussian.min_noise_std

    offsets: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        logs = compute_log_target(y.astype(float))
        scales = np.where(logs.std(axis=0) > 0, logs.std(axis=0), 1e-3)
        return cls(y.shape[1], tuple(logs.mean(axis=0).tolist()), tuple(scales.tolist()))

    @property
    def support(self) -> Support:
        return POSITIVE

    @property
    def initial_noise(self) -> np.ndarray:
        return self._latent.initial_noise

    @property
    def noise_scale_count(self) -> int:
        return self.target_count

    @property
    def kernel_constants(self) -> tuple[float, ...]:
        """Each target's offset, each target's scale, and `min_noise_std`."""
        count = self.target_count
        return (
            *(self.offsets or [0.0] * count),
            *(self.scales or [1.0] * count),
            self.min_noise_std,
        )

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        values, codes = self.split_censoring(y)
        terms = _compute_terms(
            values, 0 * values if codes is None else codes, 1, outputs, noise[..., None, :],
            *self._get_standardization(outputs), self.min_noise_std, 1,
        )  # fmt: skip
        return get_namespace(y).sum(terms[2], axis=-1)

    def compute_squared_residuals(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        (offset, scale), count = self._get_standardization(outputs), self.target_count
        columns = [(compute_log_target(y[:, :count]) - offset) / scale, y[:, count:]]
        latent = get_namespace(y).concat(columns, axis=1)
        return self._latent.compute_squared_residuals(outputs, latent, noise)

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        """Return the median, which is proportional to the mean."""
        offset, scale = self._get_standardization(outputs)
        exponent = scale * outputs
        xp = get_namespace(outputs)
        return xp.exp(offset + xp.where(exponent < MAX_LOG_KNOT, exponent, MAX_LOG_KNOT))

    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        return self.compute_mean(outputs) * self._get_standardization(outputs)[1] * cotangents

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        return self._latent.multiply_fisher_root(outputs, noise, directions)

    def compute_body_means(
        self, outputs: ArrayT, noise: ArrayT, transform: TargetTransform
    ) -> ArrayT:
        return self._latent.compute_target_means(outputs, noise, self._transform)

    def build_body(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        adjustments = adjustments._replace(transform=self._transform)
        return self._latent.build_distributions(outputs, adjustments)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, noise, grad_noise, y, weight, _, constants = batch
        count, total = len(outputs), 0.0
        for i in range(count):
            grad_noise[i], term = _evaluate_target(
                grad_outputs[i], y[i], y[i - count], len(y) > count, outputs[i], noise[i],
                constants[i], constants[count + i], constants[2 * count], weight,
            )  # fmt: skip
            total += term
        return total

    def _get_standardization(self, template: ArrayT) -> tuple[ArrayT, ArrayT]:
        count, constants = self.target_count, convert_like(self.kernel_constants, template)
        return constants[:count], constants[count : 2 * count]

    @cached_property
    def _latent(self) -> Gaussian:
        return Gaussian(self.target_count)

    @cached_property
    def _transform(self) -> TargetTransform:
        offset, scale = self._get_standardization(np.zeros(1))
        log_knot = np.minimum(KNOT_DISTANCE * np.maximum(scale, 0.5), MAX_LOG_KNOT)
        widths = np.exp(offset + log_knot)
        bounds = tuple(Bound(index, 1, 0.0, width) for index, width in enumerate(widths.tolist()))
        return TargetTransform(widths * (1 - log_knot), widths * scale, bounds)


def _compute_terms(
    y: Array, code: Array, is_censored: Array | int, output: Array, raw_scale: Array,
    offset: Array, scale: Array, min_scale: Array | float, weight: Array | int,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Return the weighted derivatives for `output` and `raw_scale`, and the log-likelihood."""
    log_y, code = compute_log_target(y), code * is_censored
    grad_output, grad_noise, log_prob = compute_censored_terms(
        (log_y - offset) / scale, code, output, raw_scale, min_scale, weight
    )
    log_jacobian = (abs(code) - 1) * (log_y + get_namespace(y).log(scale))
    return grad_output, grad_noise, log_prob + weight * log_jacobian


_evaluate_target = fused(writes=1)(_compute_terms)
