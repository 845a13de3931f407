"""The hurdle likelihood."""

import math
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np

from errbar.errors import ErrbarError
from errbar.jit.indirect import call_kernel
from errbar.jit.simd.fusion import copy_values, fused
from errbar.likelihoods.base import BatchBuffers, Support
from errbar.likelihoods.gamma import Gamma
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.chunks import Outputs
from errbar.predictive.densities import evaluate_bernoulli
from errbar.predictive.families.atoms import AtomDistributions
from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.families.outliers import OutlierComponent
from errbar.predictive.special import compute_softplus
from errbar.predictive.transform import TargetTransform
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace

MAX_STANDARDIZED_ZERO = -1e20
"""The logarithm of zero is standardized to a value below this one."""
OWN_SCRATCH_COUNT = 3


@stored("hurdle")
@dataclass(frozen=True)
class Hurdle(RegressionLikelihood):
    """One target that is zero or follows `positive`. Outputs: those of `positive`, then a logit.

    Attributes:
        positive: The likelihood of the positive values. Default gamma.
        offset: The log-odds of a positive value at the output 0. Default 0.
    """

    name = "hurdle"
    supports_censoring = True
    gate_count = 1

    target_count: int = field(default=1, init=False)
    positive: RegressionLikelihood = field(default_factory=Gamma)
    offset: float = 0.0

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        is_positive = y[:, 0] > 0
        if not is_positive.any():
            raise ErrbarError("The hurdle likelihood needs at least one positive target.")
        return cls.from_positive_part(Gamma.from_targets(y[is_positive, :1]), is_positive)

    @classmethod
    def from_positive_part(cls, positive: RegressionLikelihood, is_positive: np.ndarray) -> Self:
        """Return the hurdle over `positive`, for training rows with the mask `is_positive`."""
        return cls(positive, math.log((is_positive.sum() + 0.5) / ((~is_positive).sum() + 0.5)))

    @classmethod
    def from_output_count(cls, target_count: int, output_count: int) -> Self:
        return cls()

    @property
    def support(self) -> Support:
        return Support(0, is_integer=self.positive.support.is_integer)

    @property
    def output_count(self) -> int:
        return self.positive.output_count + 1

    @property
    def has_input_dependent_noise(self) -> bool:  # type: ignore[override]
        return self.positive.has_input_dependent_noise

    @property
    def initial_noise(self) -> np.ndarray:
        return self.positive.initial_noise

    @property
    def scratch_count(self) -> int:  # type: ignore[override]
        return OWN_SCRATCH_COUNT + self.positive.scratch_count

    @property
    def kernel_constants(self) -> tuple[float, ...]:
        """Those of `positive`, the largest value of a zero, `offset`, and a kernel's address."""
        max_zero = MAX_STANDARDIZED_ZERO if self.positive.standardizes_targets else 0.0
        return (*self.positive.kernel_constants, max_zero, self.offset, 0.0)

    @property
    def description(self) -> str:
        return f"hurdle (a point mass at zero, and {self.positive.name} above it)"

    def with_outliers(self, outliers: OutlierComponent) -> Self:
        """Add continuous `outliers` to `positive`, so that they scale with its probability."""
        if outliers.is_discrete:
            return super().with_outliers(outliers)
        odds = outliers.probabilities * (1 + math.exp(-self.offset))
        odds = odds / (1 - outliers.probabilities.sum())
        conditional = replace(outliers, probabilities=odds / (1 + odds.sum()))
        return replace(self, positive=self.positive.with_outliers(conditional))

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        xp, (values, codes) = get_namespace(y), self.split_censoring(y)
        max_zero, offset = self.kernel_constants[-3:-1]
        codes = 0 * values if codes is None else codes
        terms = _evaluate_gate(values, codes, 1, outputs[..., -1:], max_zero, offset, 1)
        _, weight, positive_values, gate = cast(tuple[ArrayT, ...], terms)
        positive_y = xp.concat([positive_values, y[..., 1:]], axis=-1)
        positive = self.positive.log_prob(outputs[..., :-1], positive_y, noise)
        return gate[..., 0] + weight[..., 0] * positive

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        return self._compute_probability(outputs) * self.positive.compute_mean(outputs[..., :-1])

    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        probability = self._compute_probability(outputs)
        grad_positive = self.positive.backpropagate_mean(
            outputs[..., :-1], probability * cotangents
        )
        grad_logit = self.compute_mean(outputs) * (1 - probability) * cotangents
        return get_namespace(outputs).concat([grad_positive, grad_logit], axis=-1)

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        xp, probability = get_namespace(outputs), self._compute_probability(outputs)
        positive = self.positive.multiply_fisher_root(
            outputs[..., :-1], noise, directions[..., :-1]
        )
        gate = xp.sqrt(1 - probability) * directions[..., -1:]
        return xp.sqrt(probability) * xp.concat([positive, gate], axis=-1)

    def compute_body_means(
        self, outputs: ArrayT, noise: ArrayT, transform: TargetTransform
    ) -> ArrayT:
        means = self.positive.compute_target_means(outputs[..., :-1], noise, transform)
        return self._compute_probability(outputs) * means

    def build_body(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        values, noise, variance = outputs
        body = self.positive.build_distributions(
            Outputs(values[..., :-1], noise, variance), adjustments
        )
        logits = values[..., -1].astype(float) + self.offset
        zero_probability = compute_softplus(-logits)[1].mean(axis=0)[:, None]
        weights = compute_softplus(logits)[1]
        return AtomDistributions(np.zeros(1), zero_probability, 0 * weights, body, weights)

    def compile_kernel(self, batch: BatchBuffers) -> int:
        batch.constants[-1] = self.positive.compile_kernel(batch)
        return super().compile_kernel(batch)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, noise, grad_noise, y, weight, scratch, constants = batch
        positive_weight, positive_y = scratch[0], scratch[1 : 1 + len(y)]
        copy_values(positive_y[-1], y[-1])
        total = _write_gate(
            grad_outputs[-1], positive_weight, positive_y[0], y[0], y[-1], len(y) - 1, outputs[-1],
            constants[-3], constants[-2], weight,
        )  # fmt: skip
        positive = BatchBuffers(
            outputs[:-1], grad_outputs[:-1], noise, grad_noise, positive_y, positive_weight,
            scratch[OWN_SCRATCH_COUNT:], constants,
        )  # fmt: skip
        return total + call_kernel(np.int64(constants[-1]), positive)

    def _compute_probability(self, outputs: ArrayT) -> ArrayT:
        """Return the probability of a positive value, (..., rows, 1)."""
        return compute_softplus(outputs[..., -1:] + self.offset)[1]


def _evaluate_gate(
    y: Array, code: Array, is_censored: Array | int, logit: Array, max_zero: Array | float,
    offset: Array | float, weight: Array | int,
) -> tuple[Array, ...]:  # fmt: skip
    """Return the gradient for `logit`, the positive part's weight and y, and the log-probability.

    A zero that is right-censored is positive, but carries no information about the positive part.
    """
    xp, zero = get_namespace(y), 0 * code
    is_above = xp.where(y > max_zero, zero + 1, 0.0)
    is_positive = xp.where(code * is_censored > 0, 1.0, is_above)
    log_prob, grad_logit = evaluate_bernoulli(is_positive, logit + offset)
    return weight * grad_logit, weight * is_above, xp.where(y > max_zero, y, 1.0), weight * log_prob


_write_gate = fused(writes=3)(_evaluate_gate)
