"""Probabilistic backpropagation (Hernández-Lobato and Adams, 2015).

The weights are independent Gaussians, updated one row at a time. Their moments are propagated to
the outputs, giving the marginal likelihood Z = N(y | m_out, v_out + noise variance). With
g = ∂log Z/∂m and h = ∂log Z/∂v, each weight moves to m′ = m + vg and v′ = v − v²(g² − 2h).

Every further epoch counts the rows again. Stochastic expectation propagation (Li, Hernández-Lobato
and Turner, 2015) prevents that: before a row, it removes 1/N of the total likelihood term.
"""

from errbar.methods.pbp.method import PBP
from errbar.methods.pbp.posterior import PropagatedGaussian

__all__ = ["PBP", "PropagatedGaussian"]
