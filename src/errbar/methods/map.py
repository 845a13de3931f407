"""Maximum a posteriori (MAP) estimation: one deterministic network.

    θ* = argmax log p(D | θ) − ½ Σ τ_l ‖θ_l‖²

The marginal likelihood tunes each layer's τ during training (MacKay, 1992). Training residuals
underestimate the error on new rows, so the noise variance is RSS/(N − γ) · (1 + γ/N), where γ is
the effective number of parameters.
"""

from dataclasses import dataclass

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.core.posterior import Samples
from errbar.likelihoods.base import Likelihood
from errbar.methods.map_based import MAPBasedMethod
from errbar.serialization.registry import stored


@stored("map")
@dataclass(frozen=True, kw_only=True)
class MAP(MAPBasedMethod):
    """The baseline without epistemic uncertainty: all of its expected error is reported as noise.

    Attributes:
        epochs: The number of epochs. Default None: derived from the row count and the network.
        batch_size: The rows per step. Default None: 32, rising to 256 with the row count.
        learning_rate: Adam's peak rate. Default None: 0.01, less for wide or pretrained networks.
        prior_precision: The prior precision of every weight. Default None: tuned for each layer.
        prior_std: The prior std of every weight, in place of `prior_precision`. Default None.
        max_memory: The memory limit of the curvature, in GiB. Default 4.
    """

    name = "map"
    title = "one deterministic network"

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Samples:
        mode = self._find_mode(network, likelihood, data, rng)
        theta = mode.build_theta(self._estimate_error(mode, data, rng))
        return Samples(
            network,
            mode.likelihood,
            theta[None],
            diagnostics=mode.diagnostics,
            history=mode.history,
        )
