"""The settings that `map`, `laplace`, `dropout`, `ensemble` and `swag` share."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.curvature.ggn import CurvatureStructure, estimate_memory_gib
from errbar.likelihoods.base import Likelihood
from errbar.methods.base import Method
from errbar.training.error_cap import compute_error_scale, estimate_test_error
from errbar.training.map import MAPTrainingConfig, train_map
from errbar.training.marginal_likelihood import EvidenceTuner, MAPEstimate
from errbar.training.optimizer import initialize_theta
from errbar.utils.validation import is_integer


@dataclass(frozen=True, kw_only=True)
class MAPBasedMethod(Method):
    """A method that trains networks to a mode of the posterior. `MAP` documents the settings."""

    min_epochs: ClassVar[int] = 1

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    prior_precision: float | None = None
    prior_std: float | None = None
    max_memory: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_integer(self.epochs, self.min_epochs):
            self.validate_counts("epochs")
        self.validate_counts("batch_size")
        self.validate_positive("learning_rate", "prior_precision", "prior_std", "max_memory")
        is_unambiguous = None in (self.prior_precision, self.prior_std)
        self.validate_setting("prior_std", is_unambiguous, "left out if prior_precision is given")

    @property
    def fixed_prior_precision(self) -> float | None:
        """The precision that `prior_precision` or `prior_std` sets; None if the prior is tuned."""
        return self.prior_precision if self.prior_std is None else self.prior_std**-2

    def with_prior_std(self, prior_std: float) -> Self | None:
        return replace(self, prior_precision=None, prior_std=prior_std)

    def _build_config(self, **options: Any) -> MAPTrainingConfig:
        return MAPTrainingConfig(self.epochs, self.batch_size, self.learning_rate, **options)

    def _build_tuner(
        self, network: Network, likelihood: Likelihood, noise: float | None = None
    ) -> EvidenceTuner:
        """Return a tuner with Kronecker curvature, or diagonal if that exceeds `max_memory`."""
        fits_in_memory = estimate_memory_gib("kron", network.blocks) <= self.max_memory
        structure: CurvatureStructure = "kron" if fits_in_memory else "diagonal"
        return EvidenceTuner(network, likelihood, structure, self.fixed_prior_precision, noise)

    def _find_mode(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        rng: np.random.Generator,
        **options: float,
    ) -> MAPEstimate:
        """Train `network` and tune it at the mode. `options` are `MAPTrainingConfig` fields."""
        tuner = self._build_tuner(network, likelihood)
        theta = initialize_theta(network, likelihood, rng, self.reinitializes_weights)
        run = train_map(tuner, theta, data, rng, self._build_config(**options))
        return run.maximize_evidence(data, rng, subsample=network.is_deep)

    def _estimate_error(
        self, mode: MAPEstimate, data: Data, rng: np.random.Generator
    ) -> np.ndarray:
        """Return each target's expected RMSE at `mode`, capped for a trained module."""
        is_tuned = self.fixed_prior_precision is None
        test_error = estimate_test_error(mode, data, rng) if is_tuned else None
        return compute_error_scale(mode, test_error) * mode.expected_error
