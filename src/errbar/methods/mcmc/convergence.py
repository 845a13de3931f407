"""MCMC convergence diagnostics: rank-normalized split R-hat and effective sample size.

Both follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). `samples` has the shape
(chains, samples, ...), with at least four samples per chain; results have the trailing shape.
"""

from typing import Any

import numpy as np

from errbar.core.posterior import Samples
from errbar.errors import ErrbarError

MIN_SAMPLE_COUNT = 4


def compute_r_hat(samples: np.ndarray) -> np.ndarray:
    """Return R-hat, which is near 1 if all half-chains agree in location and scale."""
    halves = _split_chains(samples)
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    ratios = [
        np.divide(*_compute_variances(_normalize_ranks(values))) for values in (halves, folded)
    ]
    return np.sqrt(np.maximum(*ratios))


def compute_effective_sample_size(samples: np.ndarray) -> np.ndarray:
    """Return the bulk effective sample size of all chains together."""
    scores = _normalize_ranks(_split_chains(samples))
    chain_count, length = scores.shape[:2]
    pooled, within = _compute_variances(scores)
    spectrum = np.fft.rfft(scores - scores.mean(axis=1, keepdims=True), 2 * length, axis=1)
    covariance = np.fft.irfft(np.abs(spectrum) ** 2, axis=1)[:, :length].mean(axis=0) / length
    correlation = 1 - (within - covariance) / pooled
    correlation[0] = 1
    # Geyer's initial monotone sequence: sums of adjacent lags are positive and non-increasing.
    pairs = correlation[0 : length - 1 : 2] + correlation[1:length:2]
    autocorrelation_time = 2 * np.minimum.accumulate(np.maximum(pairs, 0), axis=0).sum(axis=0) - 1
    sample_count = chain_count * length
    return sample_count / np.maximum(autocorrelation_time, 1 / np.log10(sample_count))


def compute_prediction_r_hat(posterior: Samples, x: Any) -> np.ndarray:
    """Return R-hat (rows, targets or classes) of the predicted mean at the encoded inputs `x`.

    `posterior` must come from `hmc`, `hmc-linear` or `langevin`, whose `diagnostics["chains"]`
    gives the number of chains among its samples.
    """
    chain_count = posterior.diagnostics.get("chains")
    if not chain_count or len(posterior.thetas) < MIN_SAMPLE_COUNT * chain_count:
        raise ErrbarError(
            f"R-hat needs an hmc, hmc-linear or langevin posterior with at least "
            f"{MIN_SAMPLE_COUNT} samples per chain; raise draws."
        )
    network = posterior.network
    outputs = network.compute_outputs(posterior.thetas, x)
    means = network.to_numpy(posterior.likelihood.compute_mean(outputs))
    return compute_r_hat(means.reshape(chain_count, -1, *means.shape[1:]))


def summarize_chains(samples: np.ndarray) -> dict[str, float]:
    """Return the worst and the median R-hat and effective sample size; {} for too few samples."""
    if samples.shape[1] < MIN_SAMPLE_COUNT:
        return {}
    r_hats, sample_sizes = compute_r_hat(samples), compute_effective_sample_size(samples)
    return {
        "r_hat": float(r_hats.max()),
        "median_r_hat": float(np.median(r_hats)),
        "effective_sample_size": float(sample_sizes.min()),
        "median_effective_sample_size": float(np.median(sample_sizes)),
    }


def _split_chains(samples: np.ndarray) -> np.ndarray:
    half = samples.shape[1] // 2
    return np.concatenate([samples[:, :half], samples[:, -half:]])


def _normalize_ranks(samples: np.ndarray) -> np.ndarray:
    """Replace each sample by the normal quantile of its average rank among all chains."""
    from scipy import special, stats  # Slow to import, and not needed to predict.

    ranks = stats.rankdata(samples.reshape(samples.shape[0] * samples.shape[1], -1), axis=0)
    return special.ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(samples.shape)


def _compute_variances(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pooled and the within-chain variance; they are equal for a constant quantity."""
    length = scores.shape[1]
    within = scores.var(axis=1, ddof=1).mean(axis=0)
    pooled = within * (length - 1) / length + scores.mean(axis=1).var(axis=0, ddof=1)
    return pooled + 1e-12, within + 1e-12
