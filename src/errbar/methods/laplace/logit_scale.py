"""The factor on the logits of a trained classifier that has memorized noisy labels.

Its training loss and curvature resemble those of separable classes, so neither reveals the noise.
The leave-one-out predictions of a kernel classifier do. The logits are scaled down until their
entropy equals that classifier's calibrated entropy.
"""

import numpy as np

from errbar.core.data import Data
from errbar.likelihoods.base import Likelihood
from errbar.training.leave_one_out import (
    DEFAULT_ROW_COUNT,
    KernelRidge,
    RowSample,
    count_total_rows,
    has_row_observations,
    plan_jacobian_storage,
)
from errbar.training.marginal_likelihood import MAPEstimate

MAX_ROW_COUNT = 2048
"""With more rows, or with shared weights, a network can be far better than the kernel."""
MIN_NLL_GAIN = 0.05
"""The estimated gain per row and label below which the logits are not scaled."""
LOG_SCALES = np.arange(7.0, -7.0, -0.25)


def estimate_logit_scale(estimate: MAPEstimate, data: Data, rng: np.random.Generator) -> float:
    """Return the factor, at most 1, on the logits of `estimate`, which was trained on `data`."""
    network, theta, likelihood = estimate.network, estimate.theta, estimate.likelihood
    row_count = count_total_rows(network, data)
    if not (network.pretrained and likelihood.has_logit_outputs and row_count <= MAX_ROW_COUNT):
        return 1.0
    if not has_row_observations(data):
        return 1.0
    is_factored = plan_jacobian_storage(network, theta, data)[0]
    pairs = zip(network.blocks, is_factored, strict=True)
    if not (
        is_factored[0] and all(factored or block.kind == "direct" for block, factored in pairs)
    ):
        return 1.0
    # A subset overestimates the noise, so it suffices to exclude noise at a fraction of the cost.
    scale = _match_entropy(
        RowSample.from_data(network, theta, data, DEFAULT_ROW_COUNT, rng), likelihood
    )
    if scale < 1 and row_count > DEFAULT_ROW_COUNT:
        return _match_entropy(
            RowSample.from_data(network, theta, data, MAX_ROW_COUNT, rng), likelihood
        )
    return scale


def _match_entropy(sample: RowSample, likelihood: Likelihood) -> float:
    if not sample.batches:
        return 1.0
    (gram, logits), y = sample.compute_input_kernel(), sample.y
    if not (np.isfinite(gram).all() and np.isfinite(logits).all()):
        return 1.0
    labels = y if y.shape == logits.shape else y == np.arange(logits.shape[1])
    scores = KernelRidge(gram).predict_left_out(labels - likelihood.compute_mean(0 * logits))

    def compute_cross_entropy(values: np.ndarray, targets: np.ndarray | None = None) -> float:
        """Return the mean per label; the default `targets` give the entropy of `values`."""
        targets = likelihood.compute_mean(values) if targets is None else targets
        terms = likelihood.compute_log_normalizer(values).sum(1) - (targets * values).sum(1)
        return np.average(terms, weights=sample.row_weights + 1e-30) / likelihood.target_count

    def find_scale(values: np.ndarray, entropy: float) -> float:
        entropies = [compute_cross_entropy(scale * values) for scale in np.exp(LOG_SCALES)]
        return float(np.exp(np.interp(entropy, entropies, LOG_SCALES)))

    best_nll = min(compute_cross_entropy(scale * scores, labels) for scale in np.exp(LOG_SCALES))
    equally_confident = scores * find_scale(scores, compute_cross_entropy(logits))
    if compute_cross_entropy(equally_confident, labels) - best_nll < MIN_NLL_GAIN:
        return 1.0
    return min(find_scale(logits, best_nll), 1.0)
