"""Tuning of the prior precision and the noise by the predictive NLL of validation rows.

The mode and the ratios between the layers' priors and between the targets' noise scales are fixed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from errbar.core.data import Data
from errbar.likelihoods.missing import compute_observed_log_prob, zero_missing
from errbar.methods.laplace.posterior import LaplacePosterior
from errbar.predictive.chunks import Outputs
from errbar.predictive.densities import evaluate_gaussian
from errbar.training.noise import get_noise_scales
from errbar.training.selection import VALIDATION_BATCH_SIZE, sample_rows
from errbar.utils.arrays import Array, get_namespace, log_sum_exp
from errbar.utils.batching import count_rows

MAX_OUTPUT_COUNT = 2**21
"""Rows with many positions or classes are subsampled to about this many outputs."""
LOG_PRIOR_FACTORS = np.arange(-6.0, 16.0, 3.0)
LOG_NOISE_FACTORS = np.arange(-6.0, 5.0, 1.0)
"""The initial grids of the two searches."""
LOG_PRIOR_FACTOR_STD = 2.0
"""The std of a hyperprior around the evidence's choice. The validation NLL is often nearly flat in
the prior precision, and would otherwise let the epistemic uncertainty vanish."""


def tune_on_validation(
    posterior: LaplacePosterior,
    validation: Data,
    rng: np.random.Generator,
    *,
    tune_prior: bool,
    tune_noise: bool,
    scale_logits: bool,
) -> LaplacePosterior:
    """Return `posterior` with the prior and the noise that minimize the NLL of `validation`.

    Args:
        posterior: The posterior as the evidence tuned it.
        validation: Rows that the network was not trained on. At most 4,096 are used.
        rng: Selects those rows.
        tune_prior: Whether to tune a factor on all prior precisions.
        tune_noise: Whether to tune a factor on all constant noise scales, if there are any.
        scale_logits: Whether to tune a classifier's `logit_scale` together with the prior.
    """
    x, y, _ = next(validation.iter_batches(1))
    row_size = len(y) // count_rows(x) * posterior.likelihood.output_count
    max_rows = min(max(MAX_OUTPUT_COUNT // row_size, 1), VALIDATION_BATCH_SIZE)
    batches = list(sample_rows(validation, max_rows, rng).iter_batches(min(max_rows, 256)))
    is_classifier = posterior.likelihood.has_logit_outputs
    tune_noise = tune_noise and posterior.likelihood.noise_scale_count > 0

    @cache
    def evaluate_factors(log_prior: float, log_noise: float) -> tuple[float, float]:
        """Return the NLL at the best log error scale, and that scale."""
        candidate = posterior.scale_hyperparameters(math.exp(log_prior), math.exp(log_noise))
        predictions = [(candidate.compute_outputs(x), y, weight) for x, y, weight in batches]

        def compute_nll(log_scale: float) -> float:
            return _compute_nll(candidate, predictions, math.exp(log_scale))

        # A factor on the whole error, or on the logits, needs no further pass over the rows.
        is_free = tune_prior and (tune_noise or (scale_logits and is_classifier))
        log_scale = minimize_on_grid(compute_nll, LOG_NOISE_FACTORS, 5) if is_free else 0.0
        return compute_nll(log_scale), log_scale

    log_prior = log_noise = 0.0
    if tune_prior:
        local_counts = get_namespace(posterior.theta).stack([batch[2].sum() for batch in batches])
        row_count = float(posterior.network.sum_over_ranks(local_counts.sum()))
        penalty = 1 / (2 * LOG_PRIOR_FACTOR_STD**2 * row_count)
        log_prior = minimize_on_grid(
            lambda x: evaluate_factors(x, 0.0)[0] + penalty * x**2, LOG_PRIOR_FACTORS, 3
        )
    elif tune_noise:
        log_noise = minimize_on_grid(lambda x: evaluate_factors(0.0, x)[0], LOG_NOISE_FACTORS, 4)
    nll, log_scale = evaluate_factors(log_prior, log_noise)
    tuned = posterior.scale_hyperparameters(math.exp(log_prior), math.exp(log_noise))
    scale = math.exp(log_scale)
    tuned = (
        tuned.with_logit_scale(1 / scale)
        if is_classifier
        else tuned.scale_hyperparameters(scale**-2, scale)
    )
    counts = tuned.precision.compute_log_determinant(np.array(tuned.precision.prior))
    updates = {"validation_nll": nll, "effective_parameters": float(counts.effective_counts.sum())}
    return replace(tuned, diagnostics=tuned.diagnostics | updates)


def minimize_on_grid(
    function: Callable[[float], float], grid: np.ndarray, refinement_count: int
) -> float:
    """Return the best point of the uniform `grid`, halving its step `refinement_count` times."""
    values = {point: function(point) for point in grid.tolist()}

    def find_best_point() -> float:
        return min(values, key=lambda point: np.nan_to_num(values[point], nan=np.inf))

    for step in ((grid[1] - grid[0]) / 2 ** np.arange(1, refinement_count + 1)).tolist():
        best = find_best_point()
        values |= {point: function(point) for point in (best - step, best + step)}
    return find_best_point()


def _compute_nll(
    posterior: LaplacePosterior, predictions: list[tuple[Outputs, Array, Array]], scale: float
) -> float:
    """Return the mean NLL of (outputs, targets, weights), with their error times `scale`.

    A classifier's logits are divided by `scale`.
    """
    network, likelihood = posterior.network, posterior.likelihood
    xp, totals = get_namespace(posterior.theta), []
    noise_scales = scale * get_noise_scales(network, likelihood, posterior.theta)
    noise = posterior.theta[network.weight_count :] + 0
    noise[: len(noise_scales)] = network.asarray(likelihood.to_raw_scale(noise_scales))
    for outputs, y, weight in predictions:
        mean, variance = xp.mean(outputs.values, axis=0), outputs.marginal_variance
        if variance is None:
            values = outputs.values
            values = (
                values / scale if likelihood.has_logit_outputs else mean + scale * (values - mean)
            )
            log_probs = compute_observed_log_prob(likelihood, values, y, noise)
            log_density = log_sum_exp(log_probs, axis=0)[0] - math.log(len(log_probs))
        else:
            std = xp.sqrt(likelihood.to_scale(noise) ** 2 + scale**2 * variance)
            log_density = xp.sum(zero_missing(evaluate_gaussian(y, mean, std)[0], y), axis=-1)
        totals.append(xp.stack([xp.sum(weight * log_density), xp.sum(weight)]))
    total, row_count = network.sum_over_ranks(xp.sum(xp.stack(totals), axis=0))
    return -float(total / row_count)
