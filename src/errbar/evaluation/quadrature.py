"""Quadrature over probability levels, for integrals of quantile functions."""

import numpy as np
from scipy import stats


def build_probability_grid(node_count: int, max_z_score: float) -> tuple[np.ndarray, np.ndarray]:
    """Return levels in (0, 1) and weights for which Σ weight · f(level) ≈ ∫₀¹ f.

    A quantile function diverges at 0 and 1, so the `node_count` levels are uniform in the z-score,
    up to ±`max_z_score`.
    """
    z_scores = np.linspace(-max_z_score, max_z_score, node_count)
    densities = stats.norm.pdf(z_scores)
    return stats.norm.cdf(z_scores), densities / densities.sum()
