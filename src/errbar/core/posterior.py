"""The result of a fit: a distribution over networks."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

import numpy as np

from errbar.core.network import Network
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.missing import compute_observed_log_prob
from errbar.predictive.base import Predictive
from errbar.predictive.chunks import OutputChunks, Outputs
from errbar.serialization.registry import stored
from errbar.utils.arrays import ArrayT, get_namespace, log_sum_exp
from errbar.utils.batching import count_rows, take_rows


@dataclass(frozen=True, eq=False)
class Posterior(ABC, Generic[ArrayT]):
    """A distribution over theta, in standardized units. Subclasses are `stored` dataclasses.

    Attributes:
        network: The architecture and its backend.
        likelihood: The likelihood of the targets.
        diagnostics: Statistics of the fit, as JSON values.
        history: The objective during training. The key "epoch" gives the x values, and each other
            key, such as "elbo", one finite value for each. Empty if the method is not iterative.
    """

    network: Network[ArrayT]
    likelihood: Likelihood
    diagnostics: dict[str, Any] = field(default_factory=dict, kw_only=True)
    history: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def compute_outputs(self, x: Any) -> Outputs[ArrayT]:
        """Return the method's prediction for the inputs `x`, at most some thousands of rows."""

    @abstractmethod
    def draw_samples(self, count: int, rng: np.random.Generator) -> Samples[ArrayT]:
        """Return `count` posterior samples of theta."""

    @abstractmethod
    def compute_moments(self) -> tuple[ArrayT, ArrayT]:
        """Return the mean and the standard deviation of each entry of theta."""

    @abstractmethod
    def compute_mean_gradient(self, x: Any, cotangents: ArrayT) -> ArrayT:
        """Return the gradient with respect to `x` of Σ cotangents · predictive mean.

        For classification, the mean is the vector of probabilities.
        """

    def compute_numpy_outputs(self, x: Any, rows: slice | None = None) -> Outputs[np.ndarray]:
        """Return the outputs for `rows` of the inputs `x` (all by default), as numpy arrays."""
        values, noise, variance = self.compute_outputs(x if rows is None else take_rows(x, rows))
        to_numpy = self.network.to_numpy
        return Outputs(
            to_numpy(values), to_numpy(noise), None if variance is None else to_numpy(variance)
        )

    def predict_dist(self, x: Any) -> Predictive:
        """Return the unadjusted distribution at the inputs `x`, in standardized units."""
        chunks = OutputChunks(count_rows(x), partial(self.compute_numpy_outputs, x))
        return self.likelihood.build_predictive(chunks)

    @property
    def weight_mean(self) -> np.ndarray:
        """The posterior mean of each weight, (weights,)."""
        return self.network.to_numpy(self.compute_moments()[0][: self.network.weight_count])

    @property
    def weight_std(self) -> np.ndarray:
        """The posterior standard deviation of each weight, (weights,)."""
        return self.network.to_numpy(self.compute_moments()[1][: self.network.weight_count])

    @property
    def noise_scale(self) -> np.ndarray | None:
        """Each target's noise scale, (targets,); None if the likelihood has no constant scale."""
        if not self.likelihood.noise_scale_count:
            return None
        noise = self.network.to_numpy(self.compute_moments()[0][self.network.weight_count :])
        return self.likelihood.to_scale(noise[: self.likelihood.noise_scale_count])


@stored("samples")
@dataclass(frozen=True, eq=False)
class Samples(Posterior[ArrayT]):
    """Equally weighted networks: ensemble members, chain states or samples of another posterior.

    Attributes:
        thetas: One theta per network, (samples, weights + noise parameters).
    """

    thetas: ArrayT

    def compute_outputs(self, x: Any) -> Outputs[ArrayT]:
        noise = self.thetas[:, self.network.weight_count :]
        return Outputs(self.network.compute_outputs(self.thetas, x), noise)

    def compute_log_density(self, x: Any, y: ArrayT) -> ArrayT:
        """Return the log-density (rows,) of the targets `y` under the mixture of the networks."""
        values, noise, _ = self.compute_outputs(x)
        log_probs = compute_observed_log_prob(self.likelihood, values, y, noise)
        log_sum = log_sum_exp(log_probs, axis=0)[0]
        return log_sum - math.log(len(values))

    def draw_samples(self, count: int, rng: np.random.Generator) -> Samples[ArrayT]:
        # Every network is used once before any is repeated.
        indices = np.resize(rng.permutation(len(self.thetas)), count)
        return Samples(self.network, self.likelihood, self.thetas[indices.tolist()])

    def compute_moments(self) -> tuple[ArrayT, ArrayT]:
        xp = get_namespace(self.thetas)
        return xp.mean(self.thetas, axis=0), xp.std(self.thetas, axis=0)

    def compute_mean_gradient(self, x: Any, cotangents: ArrayT) -> ArrayT:
        outputs = self.compute_outputs(x).values
        grad_outputs = self.likelihood.backpropagate_mean(outputs, cotangents / len(self.thetas))
        return self.network.compute_input_gradient(self.thetas, x, grad_outputs)
