"""The categorical likelihood."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from errbar.errors import ErrbarError
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers, Support
from errbar.likelihoods.logit import LogitLikelihood
from errbar.likelihoods.reductions import write_log_sum_exp
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace, log_sum_exp


@stored("categorical")
@dataclass(frozen=True)
class Categorical(LogitLikelihood):
    """One class out of several. Outputs are logits; the one target column holds the class index.

    On the PyTorch backend the targets may also be soft labels, with a column for each class.

    Attributes:
        class_count: The number of classes; 2 by default.
    """

    name = "categorical"
    has_softmax_link = True
    scratch_count = 2

    target_count: int = field(default=1, init=False)
    class_count: int = 2

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        return cls(class_count or int(y.max()) + 1)

    @classmethod
    def from_output_count(cls, target_count: int, output_count: int) -> Self:
        if output_count == 1:
            raise ErrbarError("The module has one logit, which needs likelihood='bernoulli'.")
        return cls(output_count)

    @property
    def output_count(self) -> int:
        return self.class_count

    @property
    def support(self) -> Support:
        return Support(0, self.class_count - 1, is_integer=True)

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        xp = get_namespace(outputs)
        if y.shape[-1] > 1:  # A class with a logit of −∞ must have no probability in `y`.
            return xp.sum(y * xp.where(y > 0, outputs - log_sum_exp(outputs), 0.0), axis=-1)
        logits, indices = xp.broadcast_arrays(outputs, xp.astype(y, xp.int64))
        selected = xp.take_along_axis(logits, indices[..., :1], axis=-1)
        return (selected - log_sum_exp(outputs))[..., 0]

    def compute_log_normalizer(self, outputs: ArrayT) -> ArrayT:
        return log_sum_exp(outputs)

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        return get_namespace(outputs).exp(outputs - log_sum_exp(outputs))

    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        xp, probs = get_namespace(outputs), self.compute_mean(outputs)
        return probs * (cotangents - xp.sum(probs * cotangents, axis=-1, keepdims=True))

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        xp, probs = get_namespace(outputs), self.compute_mean(outputs)
        scaled = xp.sqrt(probs) * directions
        return scaled - probs * xp.sum(scaled, axis=-1, keepdims=True)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        logits, grad_logits, _, _, y, weight, scratch, _ = batch
        write_log_sum_exp(scratch[0], logits, scratch[1])
        total = 0.0
        for k in range(len(logits)):
            total += _evaluate_class(grad_logits[k], y[0], k, logits[k], scratch[0], weight)
        return total


@fused(writes=1)
def _evaluate_class(
    y: Array, class_index: Array, logit: Array, log_normalizer: Array, weight: Array
) -> tuple[Array, Array]:
    """Return the weighted derivative for one class's `logit`, and its log-likelihood term."""
    xp, log_prob = get_namespace(logit), logit - log_normalizer
    target_weight = xp.where(abs(y - class_index) < 0.5, weight, 0.0)
    return target_weight - weight * xp.exp(log_prob), target_weight * log_prob
