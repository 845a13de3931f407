"""The weights of the members, and their recalibration, from predictions of held-out rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from errbar.likelihoods.base import Likelihood
from errbar.methods.mcmc.shrinkage import shrink_outputs
from errbar.utils.arrays import log_sum_exp

PRIOR_ROW_COUNT, MAX_PRIOR_FRACTION = 30, 0.3
"""The weights' Dirichlet prior counts as 30 rows, and at most 30% of the validation rows."""
PRIOR_SHARPNESS = 3.0
"""The prior's mean weight falls by exp(−3 Δ) for a member whose mean log score is Δ lower."""
MAX_LOG_DENSITY_DEFICIT = 10.0
"""Limits the influence of one row, relative to the best member, on that prior."""
LOG_NOISE_FACTORS = np.linspace(-1.6, 0.6, 23)
LOG_NOISE_FACTOR_STD = 0.3
LOG_NOISE_FACTOR_BIAS = 0.04
"""The held-out samples are fewer than the final ones and saw fewer rows, so need more noise."""
SPREADS = np.array([0.3, 0.5, 0.75, 1.0])
LOG_LOGIT_FACTORS = np.linspace(-0.4, 0.4, 9)
LOG_LOGIT_FACTOR_STD = 0.1
LOG_WEIGHT_STD, CLASSIFIER_LOG_WEIGHT_STD = 1.0, 0.4
"""A few confident errors dominate a classifier's log score, so its weights move less."""


class HeldOutOutputs(NamedTuple):
    """One architecture's outputs on the rows of one fold, from samples that did not see them.

    Attributes:
        values: The outputs, (samples, rows, outputs).
        noise: The noise parameters, (samples, noise parameters).
        y: The rows' targets.
    """

    values: np.ndarray
    noise: np.ndarray
    y: np.ndarray


class Recalibration(NamedTuple):
    """Adjustments of the Langevin members. The defaults change nothing.

    Attributes:
        log_noise_factor: Added to the raw noise scales.
        logit_factor: Multiplies the logits.
        spread: Multiplies each sample's deviation from the mean outputs.
    """

    log_noise_factor: float = 0.0
    logit_factor: float = 1.0
    spread: float = 1.0

    def adjust_outputs(self, values: np.ndarray, likelihood: Likelihood) -> np.ndarray:
        """Return `values` (..., outputs) with both factors applied."""
        values, count = self.logit_factor * values, likelihood.target_count
        values[..., count : 2 * count] += self.log_noise_factor
        return values


def compute_stacking_weights(log_densities: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Return the mixture weights with the best regularized log score (Yao et al., 2018).

    Args:
        log_densities: Each member's log-density of the held-out rows, (members, rows).
        row_weights: The weights of those rows, (rows,).
    """
    deficits = np.minimum(log_densities.max(axis=0) - log_densities, MAX_LOG_DENSITY_DEFICIT)
    log_prior = -PRIOR_SHARPNESS * np.average(deficits, axis=1, weights=row_weights)
    weights = prior = np.exp(log_prior - log_sum_exp(log_prior))
    densities = np.exp(log_densities - log_densities.max(axis=0))
    prior_fraction = min(PRIOR_ROW_COUNT / len(row_weights), MAX_PRIOR_FRACTION)
    for _ in range(50):  # Expectation-maximization.
        responsibilities = weights * (densities @ (row_weights / (weights @ densities)))
        weights = responsibilities / row_weights.sum() + prior_fraction * prior
        weights /= weights.sum()
    return weights


def stack_members(
    chain_outputs: Sequence[Sequence[HeldOutOutputs]],
    closed_form_log_densities: Sequence[np.ndarray],
    likelihood: Likelihood,
    row_weights: np.ndarray,
) -> tuple[np.ndarray, Recalibration]:
    """Return the members' weights, with the chains first, and the chains' recalibration.

    Each network's noise includes its own error, which a mixture counts again as variance between
    networks. The recalibration removes that excess by the log score, which is proper for the whole
    distribution. The closed-form members are exact posteriors and need none.

    Args:
        chain_outputs: For each architecture, its outputs on each fold.
        closed_form_log_densities: Each other member's log-densities of the folds' rows, in order.
        likelihood: The likelihood of all members.
        row_weights: The weights of the folds' rows.
    """

    def score_members(setting: Recalibration, weights: np.ndarray | None = None) -> np.ndarray:
        folds = [
            _score_fold(outputs, likelihood, setting, weights)
            for outputs in zip(*chain_outputs, strict=True)
        ]
        scores = np.vstack([np.hstack(folds), *closed_form_log_densities], dtype=float)
        return np.nan_to_num(scores, nan=-1e30).clip(-1e30, 1e30)

    weights = compute_stacking_weights(score_members(Recalibration()), row_weights)

    def compute_log_score(setting: Recalibration, weights: np.ndarray = weights) -> float:
        joint = score_members(setting, weights) + np.log(weights)[:, None]
        return float(log_sum_exp(joint, axis=0)[0] @ row_weights)

    setting = Recalibration()
    if likelihood.gate_count and likelihood.has_input_dependent_noise:
        # Few held-out rows pass the gate, and an error in the noise would scale a log-normal mean.
        return weights, setting
    if likelihood.has_input_dependent_noise:
        log_factor = _estimate_parameter(
            lambda value: compute_log_score(Recalibration(log_noise_factor=value)),
            LOG_NOISE_FACTORS,
            LOG_NOISE_FACTOR_STD,
        )
        setting = Recalibration(log_noise_factor=log_factor)
        weights = compute_stacking_weights(score_members(setting), row_weights)
        return weights, Recalibration(log_noise_factor=log_factor - LOG_NOISE_FACTOR_BIAS)
    if not likelihood.has_identity_link:
        spread = _estimate_parameter(
            lambda value: compute_log_score(Recalibration(spread=value)), SPREADS, np.inf
        )
        setting = Recalibration(spread=spread)
        prior_std = CLASSIFIER_LOG_WEIGHT_STD if likelihood.has_logit_outputs else LOG_WEIGHT_STD
        weights = _refine_weights(partial(compute_log_score, setting), weights, prior_std)
    if likelihood.has_logit_outputs:
        log_factor = _estimate_parameter(
            lambda value: compute_log_score(setting._replace(logit_factor=np.exp(value)), weights),
            LOG_LOGIT_FACTORS,
            LOG_LOGIT_FACTOR_STD,
        )
        setting = setting._replace(logit_factor=float(np.exp(log_factor)))
    return weights, setting


def allocate_samples(weights: np.ndarray, sample_count: int) -> np.ndarray:
    """Return integers in proportion to `weights` that sum to `sample_count`."""
    return np.diff(np.round(sample_count * weights.cumsum() / weights.sum()), prepend=0).astype(int)


def _score_fold(
    outputs: Sequence[HeldOutOutputs],
    likelihood: Likelihood,
    setting: Recalibration,
    weights: np.ndarray | None,
) -> np.ndarray:
    """Return the log-densities (architectures, rows) of one fold under `setting`."""
    values = setting.adjust_outputs(np.array([each.values for each in outputs]), likelihood)
    if setting.spread != 1:
        mean = np.average(values.mean(axis=1), axis=0, weights=weights)
        values = shrink_outputs(values, mean, setting.spread)
    noise = np.array([each.noise for each in outputs], values.dtype)
    terms = likelihood.log_prob(values, outputs[0].y, noise)
    return log_sum_exp(terms, axis=1)[:, 0] - np.log(values.shape[1])


def _refine_weights(
    compute_log_score: Callable[[np.ndarray], float], weights: np.ndarray, prior_std: float
) -> np.ndarray:
    """Return the weights with the best score once they also set the mean that samples shrink to.

    The prior on each log-weight is Gaussian with `prior_std`, centered on that of `weights`.
    """
    from scipy.optimize import minimize  # Slow to import, and not needed for prediction.

    def tilt_weights(log_factors: np.ndarray) -> np.ndarray:
        return weights * np.exp(log_factors) / (weights @ np.exp(log_factors))

    def compute_loss(log_factors: np.ndarray) -> float:
        penalty = 0.5 * log_factors @ log_factors / prior_std**2
        return penalty - compute_log_score(tilt_weights(log_factors))

    options = {"eps": 0.01, "maxiter": 4, "maxls": 3}
    start = np.zeros(len(weights))
    return tilt_weights(minimize(compute_loss, start, method="L-BFGS-B", options=options).x)


def _estimate_parameter(
    compute_log_score: Callable[[float], float], grid: np.ndarray, prior_std: float
) -> float:
    """Return a parameter's posterior mean on `grid`, under the prior N(0, `prior_std`²)."""
    log_posterior = np.array([*map(compute_log_score, grid.tolist())]) - (grid / prior_std) ** 2 / 2
    return float(np.exp(log_posterior - log_sum_exp(log_posterior)) @ grid)
