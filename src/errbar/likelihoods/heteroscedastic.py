"""The Gaussian likelihood with input-dependent noise."""

import math
from dataclasses import dataclass

from errbar.jit.simd.fusion import fused
from errbar.likelihoods.base import BatchBuffers, apply_lower_bound
from errbar.likelihoods.gaussian import compute_censored_terms, compute_gaussian_terms
from errbar.likelihoods.location_scale import LocationScaleLikelihood
from errbar.predictive.components import Components
from errbar.serialization.registry import stored
from errbar.utils.arrays import ArrayT, get_namespace

_evaluate_target = fused(writes=2)(compute_gaussian_terms)
_evaluate_censored_target = fused(writes=2)(compute_censored_terms)


@stored("heteroscedastic")
@dataclass(frozen=True)
class Heteroscedastic(LocationScaleLikelihood):
    """Gaussian noise whose scale depends on the input. Outputs: the means, then the raw scales."""

    name = "heteroscedastic"
    has_input_dependent_noise = True

    @property
    def output_count(self) -> int:
        return 2 * self.target_count

    def compute_components(self, outputs: ArrayT, noise: ArrayT) -> Components[ArrayT]:
        scale = self.to_scale(outputs[..., self.target_count :])
        return Components(self.compute_mean(outputs)[..., None], scale[..., None])

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        scale, derivative = apply_lower_bound(outputs[..., self.target_count :], self.min_noise_std)
        roots = [1 / scale, math.sqrt(2) * derivative / scale]
        return directions * get_namespace(outputs).concat(roots, axis=-1)

    @staticmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        outputs, grads, _, _, y, weight, _, constants = batch
        count, total = len(outputs) // 2, 0.0
        for i in range(count):
            j = count + i
            if len(y) > count:
                total += _evaluate_censored_target(
                    grads[i], grads[j], y[i], y[j], outputs[i], outputs[j], constants[0], weight
                )
            else:
                total += _evaluate_target(
                    grads[i], grads[j], y[i], outputs[i], outputs[j], constants[0], weight
                )
        return total
