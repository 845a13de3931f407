"""The settings that `hmc`, `hmc-linear` and `langevin` share."""

from dataclasses import dataclass

from errbar.likelihoods.base import Likelihood
from errbar.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class MCMCMethod(Method):
    """A sampler with several chains. Its posterior has equally many samples of each, in order.

    Attributes:
        chains: The number of independent chains, which run in parallel. Default 4.
        prior_std: The prior std of every weight. Default None: inferred for each group of weights.
        noise: The noise std, in the units of the network's outputs. Default None: inferred.
    """

    chains: int = 4
    prior_std: float | None = None
    noise: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("chains")
        self.validate_positive("prior_std", "noise")

    @property
    def has_explicit_noise(self) -> bool:
        return self.noise is not None

    def validate_noise(self, likelihood: Likelihood) -> None:
        """Require `noise` to be None unless `likelihood` has a constant noise scale."""
        is_valid = self.noise is None or likelihood.noise_scale_count > 0
        self.validate_setting("noise", is_valid, f"None with the {likelihood.name} likelihood")
