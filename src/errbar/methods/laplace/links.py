"""Link approximations: from Gaussian outputs to the samples that a likelihood is averaged over.

The standard normal samples are fixed, so a row's prediction does not depend on its batch. Each link
has `sample_outputs`, which returns (samples, rows, outputs), and `backpropagate_mean`, the VJP of
the predictive mean to the Gaussian's mean and covariance.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from errbar.curvature.linalg import cast_like, compute_cholesky, to_float64
from errbar.likelihoods.base import Likelihood
from errbar.utils.arrays import Array, get_namespace, log_sum_exp

MAX_JOINT_OUTPUT_COUNT = 128
"""With more outputs, only their variances are computed."""
MAX_MARGINAL_SAMPLE_COUNT = 16
SINKHORN_ITERATION_COUNT = 6


def generate_normal_samples(count: int, output_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return about (`count`, `output_count`) stratified, antithetic, moment-matched normals."""
    if output_count > MAX_JOINT_OUTPUT_COUNT:
        count = min(count, MAX_MARGINAL_SAMPLE_COUNT)
    return _generate_antithetic_normals(math.ceil(count / 2), output_count, rng)


def generate_mixing_samples(count: int, jvp_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return at least `count` samples for `mix_jvps`, and enough to preserve the second moment."""
    return _generate_antithetic_normals(max(math.ceil(count / 2), jvp_count), jvp_count, rng)


def _generate_antithetic_normals(
    pair_count: int, output_count: int, rng: np.random.Generator
) -> np.ndarray:
    levels = 0.5 + (np.arange(pair_count) + 0.5) / (2 * pair_count)
    quantiles = np.array([NormalDist().inv_cdf(level) for level in levels])
    samples = rng.permuted(np.tile(quantiles[:, None], output_count), axis=0)
    samples *= rng.choice([-1.0, 1.0], samples.shape) / np.sqrt(np.mean(quantiles**2))
    if pair_count >= output_count:
        left, _, right = np.linalg.svd(samples, full_matrices=False)
        samples = left @ right * math.sqrt(pair_count)
    return np.concatenate([samples, -samples])


@dataclass(frozen=True)
class MarginalLink:
    """Samples each output independently, which suffices for independent targets or labels.

    Attributes:
        likelihood: The likelihood whose mean is differentiated.
        normal_samples: (samples, outputs).
        is_joint: Whether `covariance` is (rows, outputs, outputs) rather than its diagonal.
    """

    likelihood: Likelihood
    normal_samples: Array
    is_joint = False

    def sample_outputs(self, mean: Array, covariance: Array) -> Array:
        """Return samples of N(`mean`, `covariance`): (samples, rows, outputs)."""
        return mean + _compute_std(covariance) * self.normal_samples[:, None]

    def backpropagate_mean(
        self, mean: Array, covariance: Array, cotangents: Array
    ) -> tuple[Array, Array]:
        """Return the VJPs of the predictive mean to `mean` and `covariance`."""
        xp, outputs = get_namespace(mean), self.sample_outputs(mean, covariance)
        grad_outputs = self.likelihood.backpropagate_mean(outputs, cotangents / len(outputs))
        grad_std = xp.sum(grad_outputs * self.normal_samples[:, None], axis=0)
        return xp.sum(grad_outputs, axis=0), grad_std / (2 * _compute_std(covariance))


class JointLink(MarginalLink):
    """Samples the outputs with their full covariance."""

    is_joint = True

    def sample_outputs(self, mean: Array, covariance: Array) -> Array:
        return self._transform_normals(mean, compute_cholesky(covariance))

    def _transform_normals(self, mean: Array, cholesky: Array) -> Array:
        offsets = self.normal_samples @ cast_like(cholesky, mean).reshape((-1, mean.shape[1])).mT
        return mean + offsets.reshape((len(offsets), *mean.shape))

    def backpropagate_mean(
        self, mean: Array, covariance: Array, cotangents: Array
    ) -> tuple[Array, Array]:
        xp, cholesky = get_namespace(mean), compute_cholesky(covariance)
        outputs = self._transform_normals(mean, cholesky)
        grad_outputs = self.likelihood.backpropagate_mean(outputs, cotangents / len(outputs))
        grad_cholesky = to_float64(xp.permute_dims(grad_outputs, (1, 2, 0)) @ self.normal_samples)
        # The derivative of the Cholesky factor (Murray, 2016).
        inner, inverse = cholesky.mT @ grad_cholesky, xp.linalg.inv(cholesky)
        gradient = inverse.mT @ (xp.tril(inner) + xp.tril(inner, k=-1)) @ inverse / 4
        return xp.sum(grad_outputs, axis=0), cast_like(gradient + gradient.mT, mean)


class ProbitLink(MarginalLink):
    """softmax(mean / √(1 + π·variance/8)), for more than 128 classes.

    The samples have independent logits, and are then adjusted to average to those probabilities,
    because a few samples estimate the mutual information well but not a small probability.
    """

    def sample_outputs(self, mean: Array, covariance: Array) -> Array:
        logits = to_float64(mean * _compute_probit_scale(covariance))
        samples = to_float64(super().sample_outputs(mean, covariance))
        return cast_like(_match_mean_probabilities(samples, logits - log_sum_exp(logits)), mean)

    def backpropagate_mean(
        self, mean: Array, covariance: Array, cotangents: Array
    ) -> tuple[Array, Array]:
        scale = _compute_probit_scale(covariance)
        grad_mean = self.likelihood.backpropagate_mean(mean * scale, cotangents) * scale
        return grad_mean, -math.pi / 16 * grad_mean * mean * scale**2


def mix_jvps(normal_samples: Array, jvps: Array) -> Array:
    """Return output offsets (samples, rows, outputs) that have the second moment of `jvps`.

    `normal_samples` is (samples, JVPs). Mixing is cheap, and gives Gaussian tails.
    """
    mixed = (normal_samples / math.sqrt(len(jvps))) @ jvps.reshape((len(jvps), -1))
    return mixed.reshape((-1, *jvps.shape[1:]))


def select_link(
    likelihood: Likelihood, normal_samples: Array, uses_probit: bool = True
) -> MarginalLink:
    """Return the joint link for 2 to 128 outputs; else the probit for classes, or the marginal."""
    if 1 < likelihood.output_count <= MAX_JOINT_OUTPUT_COUNT:
        return JointLink(likelihood, normal_samples)
    link_class = ProbitLink if likelihood.has_softmax_link and uses_probit else MarginalLink
    return link_class(likelihood, normal_samples)


def _match_mean_probabilities(logits: Array, log_mean: Array) -> Array:
    """Shift `logits` (samples, rows, classes) to log-probabilities with the mean exp(`log_mean`).

    Sinkhorn iterations approach that mean. A rank-one term makes it exact (Altschuler, 2017).
    """
    xp = get_namespace(logits)
    for _ in range(SINKHORN_ITERATION_COUNT):
        logits = logits - log_sum_exp(logits)
        logits = logits + (log_mean - log_sum_exp(logits, axis=0))
    ratios = xp.exp(logits - log_sum_exp(logits) - log_mean)
    ratios = ratios / xp.clip(xp.mean(ratios, axis=0), min=1.0)
    sample_deficits = 1 - xp.sum(ratios * xp.exp(log_mean), axis=-1, keepdims=True)
    sample_deficits = xp.clip(sample_deficits, min=0.0) + 1e-12
    class_deficits = xp.clip(1 - xp.mean(ratios, axis=0), min=0.0)
    ratios = ratios + class_deficits * sample_deficits / xp.mean(sample_deficits, axis=0)
    return log_mean + xp.log(ratios + 1e-100)


def _compute_std(variance: Array) -> Array:
    return get_namespace(variance).sqrt(variance + 1e-30)


def _compute_probit_scale(variance: Array) -> Array:
    return 1 / get_namespace(variance).sqrt(1 + math.pi / 8 * variance)
