"""The Poisson likelihood."""

from dataclasses import dataclass

from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers
from errbar.likelihoods.counts import CountLikelihood
from errbar.likelihoods.log_link import apply_log_link
from errbar.predictive.densities import evaluate_poisson
from errbar.serialization.registry import stored
from errbar.utils.arrays import Array, ArrayT, get_namespace


@stored("poisson")
@dataclass(frozen=True)
class Poisson(CountLikelihood):
    """Counts whose variance equals their mean."""

    name = "poisson"

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        terms = evaluate_poisson(*self.split_targets(outputs, y))[0]
        return get_namespace(terms).sum(terms, axis=-1)

    def compute_information(self, mean: ArrayT, noise: ArrayT) -> ArrayT:
        return mean

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grad_outputs, _, _, y, weight, _, constants = batch
        count, total = len(outputs), 0.0
        for i in range(count):
            total += _evaluate_target(
                grad_outputs[i], y[i], y[-1], len(y) - count, outputs[i],
                constants[i], constants[count + i], constants[2 * count], weight,
            )  # fmt: skip
        return total


@fused(writes=1)
def _evaluate_target(
    y: Array, log_exposure: Array, has_exposure: Array, output: Array,
    offset: Array, knot: Array, minimum: Array, weight: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """Return the weighted derivative for `output`, and the weighted log-probability."""
    log_mean, derivative = apply_log_link(output, offset + has_exposure * log_exposure, knot)
    log_prob, grad_log_mean = evaluate_poisson(abs(y - minimum), log_mean)
    return weight * grad_log_mean * derivative, weight * log_prob
