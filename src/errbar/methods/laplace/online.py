"""Online Laplace updates, which need no earlier rows (Ritter et al., 2018).

The current posterior is the prior for the new rows. The mode moves to

    argmax log p(new rows | θ) − ½ (θ − mode)ᵀ Λ (θ − mode),

and the curvature of the new rows at that point is added to Λ.
"""

from dataclasses import replace

import numpy as np

from errbar.core.data import Data
from errbar.curvature.ggn import CurvatureStructure, compute_ggn
from errbar.methods.laplace.posterior import LaplacePosterior
from errbar.training.gradient import FullBatchGradient
from errbar.training.noise import get_noise_scales, replace_noise_scales
from errbar.training.optimizer import require_finite
from errbar.utils.arrays import Array, get_namespace

MAX_EVALUATION_COUNT = 300


def update_posterior(
    posterior: LaplacePosterior,
    data: Data,
    structure: CurvatureStructure,
    tune_noise: bool,
    rng: np.random.Generator,
) -> LaplacePosterior:
    """Condition `posterior`, whose curvature has `structure`, on the new rows `data`.

    The prior precisions are unchanged. If `tune_noise`, the noise is pooled over old and new rows.
    """
    network, likelihood, previous = posterior.network, posterior.likelihood, posterior.precision
    theta = _find_updated_mode(posterior, data, rng)
    first = posterior.linearized_network.first_block
    increment, statistics = compute_ggn(structure, network, likelihood, theta, data, first, rng)
    precision, prior = previous.add_curvature(increment), np.array(previous.prior)
    effective_count = float(precision.compute_log_determinant(prior).effective_counts.sum())
    row_count = posterior.row_count + statistics.row_count
    scales = get_noise_scales(network, likelihood, theta)
    if tune_noise and len(scales):
        previous_count = previous.compute_log_determinant(prior).effective_counts.sum()
        previous_dof = max(posterior.row_count - previous_count / len(scales), 1)
        residual_dof = max(row_count - effective_count / len(scales), previous_dof)
        variance_ratios = (previous_dof + statistics.rss) / residual_dof
        theta = replace_noise_scales(network, likelihood, theta, scales * np.sqrt(variance_ratios))
        precision = precision.with_hyperparameters(prior, float(1 / variance_ratios.mean()))
    diagnostics = posterior.diagnostics | {"effective_parameters": effective_count}
    diagnostics.pop("log_evidence", None)  # It applies to the earlier rows only.
    return replace(
        posterior, theta=theta, precision=precision, row_count=row_count, diagnostics=diagnostics
    )


def _find_updated_mode(posterior: LaplacePosterior, data: Data, rng: np.random.Generator) -> Array:
    """Run L-BFGS in the whitened coordinates in which `posterior` is a standard normal."""
    from scipy.optimize import minimize  # Slow to import, and not needed to predict.

    network, span = posterior.network, posterior.weight_span
    # As in sampling, a long step in a low-curvature direction would degrade the fit to old rows.
    precision = posterior.precision.scale_prior(max(posterior.damping / 4, 1.0))
    compute_gradient = FullBatchGradient(network, posterior.likelihood, data, rng)

    def to_theta(whitened: np.ndarray) -> Array:
        offset = get_namespace(posterior.theta).zeros_like(posterior.theta)
        offset[span] = precision.multiply_root(network.asarray(whitened[None]))[0]
        return posterior.zero_fixed_rows(offset) + posterior.theta

    def compute_loss(whitened: np.ndarray) -> tuple[float, np.ndarray]:
        log_likelihood, gradient = compute_gradient(to_theta(whitened))
        gradient = network.to_numpy(precision.multiply_root_transpose(gradient[None, span])[0])
        return whitened @ whitened / 2 - log_likelihood, whitened - gradient

    start, options = np.zeros(span.stop - span.start), {"maxfun": MAX_EVALUATION_COUNT}
    theta = to_theta(minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options).x)
    require_finite(theta)
    return theta
