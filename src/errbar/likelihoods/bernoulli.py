"""The Bernoulli likelihood."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from errbar.errors import ErrbarError
from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers, Support
from errbar.likelihoods.logit import LogitLikelihood
from errbar.predictive.densities import evaluate_bernoulli
from errbar.predictive.special import compute_softplus
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace


@stored("bernoulli")
@dataclass(frozen=True)
class Bernoulli(LogitLikelihood):
    """Independent binary labels, with one logit each. Targets may be soft labels in [0, 1]."""

    name = "bernoulli"

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        raise ErrbarError("likelihood='bernoulli' is for modules; on a table use 'categorical'.")

    @property
    def support(self) -> Support:
        return Support(0, 1)

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        return get_namespace(outputs).sum(evaluate_bernoulli(y, outputs)[0], axis=-1)

    def compute_log_normalizer(self, outputs: ArrayT) -> ArrayT:
        return compute_softplus(outputs)[0]

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        return compute_softplus(outputs)[1]

    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        return self.compute_mean(outputs) * self.compute_mean(-outputs) * cotangents

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        variance = self.compute_mean(outputs) * self.compute_mean(-outputs)
        return directions * get_namespace(outputs).sqrt(variance)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        logits, grad_logits, _, _, y, weight, _, _ = batch
        total = 0.0
        for i in range(len(y)):
            total += _evaluate_label(grad_logits[i], y[i], logits[i], weight)
        return total


@fused(writes=1)
def _evaluate_label(y: Array, logit: Array, weight: Array) -> tuple[Array, Array]:
    """Return the weighted derivative for `logit`, and the weighted log-probability of `y`."""
    log_prob, grad_logit = evaluate_bernoulli(y, logit)
    return weight * grad_logit, weight * log_prob
