"""What the members with Gaussian noise and a closed-form conditional posterior share."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.likelihoods.base import Likelihood
from errbar.methods.auto.censored_rows import Censoring
from errbar.predictive.censoring import evaluate_censored_gaussian
from errbar.utils.arrays import log_sum_exp


class ClosedFormMember(Protocol):
    """A posterior whose weights are Gaussian given its sampled hyperparameters."""

    @property
    def name(self) -> str: ...

    @property
    def network(self) -> Perceptron: ...

    @property
    def columns(self) -> np.ndarray:
        """The indices of the inputs that `network` reads."""

    @property
    def log_densities(self) -> np.ndarray:
        """The leave-one-out log-density of each validation row."""

    def draw_thetas(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` posterior samples, (count, parameters)."""


def compute_held_out_log_densities(
    residuals: Sequence[np.ndarray],
    variances: Sequence[np.ndarray],
    likelihood: Likelihood,
    censoring: Censoring | None = None,
) -> np.ndarray:
    """Return the leave-one-out log-densities (rows,), summed over targets.

    `residuals` and `variances` hold the Gaussian leave-one-out prediction (rows, targets) for each
    posterior sample of the hyperparameters. Their harmonic mean removes a row's influence on those
    samples too (Gelfand, Dey and Chang, 1992). With `censoring`, the results are log-likelihoods.
    """
    variance = np.maximum(variances, likelihood.min_noise_std**2)
    offsets, codes = censoring or (0, np.zeros(1))
    terms = evaluate_censored_gaussian(
        np.add(residuals, offsets), codes, np.zeros(1), np.sqrt(variance)
    )[0]
    terms = -terms.sum(-1)
    return math.log(len(terms)) - log_sum_exp(terms, axis=0)[0]


def build_gaussian_theta(
    network: Perceptron,
    likelihood: Likelihood,
    matrices: Sequence[np.ndarray],
    noise_stds: np.ndarray,
) -> np.ndarray:
    """Return a theta that predicts Gaussian noise in the output layout of `likelihood`.

    Args:
        network: The architecture.
        likelihood: A location-scale likelihood, whose other outputs are neutral at 0.
        matrices: Each layer's weights and biases. The last has one row for each target's mean.
        noise_stds: The noise of each target, (targets,).
    """
    theta = np.append(np.zeros(network.weight_count), likelihood.initial_noise)
    for block, matrix in zip(network.blocks, matrices, strict=True):
        block.get_matrix(theta)[: len(matrix)] = matrix
    raw_scales, count = likelihood.to_raw_scale(noise_stds), likelihood.target_count
    if likelihood.has_input_dependent_noise:
        network.blocks[-1].get_matrix(theta)[count : 2 * count, -1] = raw_scales
    else:
        theta[network.weight_count :][:count] = raw_scales
    return theta.astype(network.dtype)
