"""The ordinal likelihood."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from errbar.errors import ErrbarError
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers, Support
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.chunks import Outputs
from errbar.predictive.densities import evaluate_bernoulli
from errbar.predictive.families.atoms import AtomDistributions
from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.special import compute_softplus
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, convert_like, get_namespace

MAX_LEVEL_COUNT = 200
UNSEEN_COUNT = 0.25
"""The pseudo-count of an unseen value next to a level that has few rows."""
UNSEEN_DECAY = 0.25
"""The factor on that pseudo-count for each further typical spacing between the levels."""


@stored("ordinal")
@dataclass(frozen=True)
class Ordinal(RegressionLikelihood):
    """One target with few distinct values, by continuation ratios (Tutz, 1991).

    Output k is the logit of exceeding level k, given that it is reached, so any distribution over
    the levels can be represented. Each logit also includes the normalized sum of all outputs, which
    correlates the logits under an independent prior, as the shared slope of an ordered logit does.

    Attributes:
        levels: The sorted distinct values. Default (0, 1).
        counts: The number of training rows at each level, which sets the logits at the output 0.
            Default empty: logits of 0.
        unseen: Other values that are possible. Each receives a little of the probability of the
            nearest level. Default none.
    """

    name = "ordinal"
    scratch_count = 2

    target_count: int = field(default=1, init=False)
    levels: tuple[float, ...] = (0.0, 1.0)
    counts: tuple[int, ...] = ()
    unseen: tuple[float, ...] = ()

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        levels, counts = np.unique(y[:, 0], return_counts=True)
        if not 2 <= len(levels) <= MAX_LEVEL_COUNT:
            raise ErrbarError(
                f"The ordinal likelihood needs 2 to {MAX_LEVEL_COUNT} distinct target values, "
                f"but y has {len(levels):,}."
            )
        if not has_float32_resolution(levels):
            raise ErrbarError("The ordinal likelihood needs values that differ within six digits.")
        return cls(tuple(levels.tolist()), tuple(counts.tolist()))

    @classmethod
    def from_output_count(cls, target_count: int, output_count: int) -> Self:
        return cls(tuple(map(float, range(output_count + 1))))

    def with_target_range(self, low: float, high: float) -> Self:
        """Start the levels at `low` if the targets do not fit those from 0, as ratings from 1."""
        if low >= 0 and high <= self.output_count:
            return self
        return type(self)(tuple(level + math.floor(low) for level in self.levels))

    @property
    def support(self) -> Support:
        values = self._grid[0]
        return Support(values[0], values[-1], bool((values % 1 == 0).all()))

    @property
    def output_count(self) -> int:
        return len(self.levels) - 1

    @property
    def description(self) -> str:
        return f"ordinal ({len(self.levels)} values from {self.levels[0]:g} to {self.levels[-1]:g})"

    @cached_property
    def kernel_constants(self) -> tuple[float, ...]:
        """The offsets of the logits, then the thresholds between the levels, starting at −∞."""
        levels, offsets = np.array(self.levels), np.zeros(self.output_count)
        if self.counts:
            counts = np.array(self.counts)
            offsets = np.log((counts.sum() - counts.cumsum()[:-1]) / counts[:-1])
        return (*offsets.tolist(), -math.inf, *((levels[1:] + levels[:-1]) / 2).tolist())

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        thresholds = convert_like(self.kernel_constants[self.output_count :], outputs)
        terms = _evaluate_threshold(y, thresholds[:-1], thresholds[1:], self._to_logits(outputs), 1)
        return get_namespace(outputs).sum(terms[1], axis=-1)

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        return self._compute_probs(outputs) @ convert_like(self._level_means[:, None], outputs)

    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        xp, logits = get_namespace(outputs), self._to_logits(outputs)
        steps = self._compute_survival(logits)[..., 1:] * convert_like(
            np.diff(self._level_means), outputs
        )
        above = xp.flip(xp.cumulative_sum(xp.flip(steps, axis=-1), axis=-1), axis=-1)
        return _couple_outputs(above * compute_softplus(-logits)[1] * cotangents)

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        logits = self._to_logits(outputs)
        information = self._compute_survival(logits)[..., 1:] * compute_softplus(-logits)[1]
        return _couple_outputs(get_namespace(outputs).sqrt(information) * directions)

    def build_body(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        probs = self._compute_probs(outputs.values.astype(float))
        if adjustments.inflation is not None:
            odds = adjustments.inflation.variance[:, None]
            probs = (probs + odds * np.array(self.counts) / sum(self.counts)) / (1 + odds)
        values, transitions = self._grid
        return AtomDistributions(
            values, probs.mean(axis=0) @ transitions, probs @ self._level_means
        )

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, _, _, y, weight, scratch, constants = batch
        count, total, shared, grad_shared = len(outputs), 0.0, scratch[0], scratch[1]
        factor = 1 / math.sqrt(count)
        _fill_zeros(shared, grad_shared, factor)
        for k in range(count):
            _add_scaled(shared, outputs[k], factor)
        for k in range(count):
            total += _write_threshold(
                grad_outputs[k], y[0], constants[count + k], constants[count + k + 1], outputs[k],
                shared, constants[k], weight,
            )  # fmt: skip
            _add_scaled(grad_shared, grad_outputs[k], factor)
        for k in range(count):
            _add_scaled(grad_outputs[k], grad_shared, 1.0)
        return total

    def _to_logits(self, outputs: ArrayT) -> ArrayT:
        offsets = convert_like(self.kernel_constants[: self.output_count], outputs)
        return _couple_outputs(outputs) + offsets

    def _compute_survival(self, logits: ArrayT) -> ArrayT:
        """Return the probability of reaching each level, (..., levels)."""
        xp = get_namespace(logits)
        terms = xp.concat([0 * logits[..., :1], compute_softplus(-logits)[0]], axis=-1)
        return xp.exp(-xp.cumulative_sum(terms, axis=-1))

    def _compute_probs(self, outputs: ArrayT) -> ArrayT:
        """Return the probability of each level, (..., levels)."""
        logits = self._to_logits(outputs)
        stops = [compute_softplus(-logits)[1], 0 * logits[..., :1] + 1]
        return self._compute_survival(logits) * get_namespace(logits).concat(stops, axis=-1)

    @cached_property
    def _level_means(self) -> np.ndarray:
        return self._grid[1] @ self._grid[0]

    @cached_property
    def _grid(self) -> tuple[np.ndarray, np.ndarray]:
        """All possible values, and the probability of each given each level, (levels, values)."""
        levels, unseen = np.array(self.levels), np.array(self.unseen)
        transitions = np.eye(len(levels), len(levels) + len(unseen))
        if len(unseen):
            distances = abs(unseen - levels[:, None]) / np.median(np.diff(levels))
            counts = np.array(self.counts)[:, None]
            # A value next to a frequent level would have been seen, if it were plausible.
            weights = UNSEEN_DECAY ** (distances - 1) * (distances == distances.min(axis=0))
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
            transitions[:, len(levels) :] = weights * UNSEEN_COUNT / counts / (1 + counts**2 / 100)
        values = np.concatenate([levels, unseen])
        order = values.argsort()
        return values[order], (transitions / transitions.sum(axis=1, keepdims=True))[:, order]


def has_float32_resolution(levels: np.ndarray) -> bool:
    """Return whether the thresholds between the sorted `levels` separate them in float32."""
    magnitudes = np.maximum(abs(levels[1:]), abs(levels[:-1]))
    return bool(np.all((np.diff(levels) > 1e-6 * magnitudes + 1e-30) & (magnitudes < 1e30)))


def _couple_outputs(values: ArrayT) -> ArrayT:
    """Apply the symmetric linear map from the outputs to the logits."""
    total = get_namespace(values).sum(values, axis=-1, keepdims=True)
    return values + total / math.sqrt(values.shape[-1])


def _evaluate_threshold(
    y: Array, previous: Array, threshold: Array, logit: Array, weight: Array | int
) -> tuple[Array, Array]:
    """Return the weighted derivative for `logit` and log-probability of one continuation."""
    xp, one = get_namespace(logit), 0 * logit + 1
    log_prob, grad_logit = evaluate_bernoulli(xp.where(y > threshold, one, 0.0), logit)
    active_weight = xp.where(y > previous, one * weight, 0.0)
    return active_weight * grad_logit, active_weight * log_prob


@fused(writes=1)
def _write_threshold(
    y: Array, previous: Array, threshold: Array, output: Array, shared: Array, offset: Array,
    weight: Array,
) -> tuple[Array, Array]:  # fmt: skip
    return _evaluate_threshold(y, previous, threshold, output + shared + offset, weight)


@fused(writes=2)
def _fill_zeros(template: Array) -> tuple[Array, Array]:
    return 0 * template, 0 * template


@fused(updates=1)
def _add_scaled(total: Array, values: Array, factor: Array) -> Array:
    return total + factor * values
