"""Stochastic weight averaging with a Gaussian, or SWAG (Maddox et al., 2019).

From a trained network, SGD with momentum runs at a constant rate. The iterates θ_i give

    q(θ) = N(θ̄, ½·(Σ_diagonal + D Dᵀ/(K − 1))),

where θ̄ and Σ_diagonal are their mean and variance, and the K columns of D are the deviations of
the latest iterates from the running mean.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.core.posterior import Samples
from errbar.curvature.kronecker import BlockDiagonalPrecision
from errbar.errors import DivergedError
from errbar.likelihoods.base import Likelihood
from errbar.methods.map_based import MAPBasedMethod
from errbar.methods.swag.moments import (
    DEFAULT_DRAW_COUNT,
    DEFAULT_RANK,
    DEFAULT_SCALE,
    IterateMoments,
    LowRankGaussian,
)
from errbar.serialization.registry import stored
from errbar.training.marginal_likelihood import MAPEstimate
from errbar.training.noise import replace_noise_scales, subtract_sample_variance
from errbar.training.schedules import TrainingPlan, limit_sample_count, plan_training
from errbar.training.sgd import MOMENTUM, SGDOptimizer
from errbar.utils.arrays import get_namespace
from errbar.utils.limits import check_limit
from errbar.utils.validation import is_integer, is_positive_number

MAX_ITERATE_COUNT = 199
MAX_LEVERAGE = 0.25
"""The limit on γ/N in the default rate. SGD is unstable as γ/N approaches 1."""
MAX_EXCESS_LOSS, MAX_RETRY_COUNT = 1.0, 8
"""The default rate is reduced while it raises the loss by more than this, in nats per target."""


@stored("swag")
@dataclass(frozen=True, kw_only=True)
class SWAG(MAPBasedMethod):
    """A Gaussian fitted to the iterates of SGD, which starts from the network that `MAP` trains.

    Attributes:
        epochs: The epochs of both phases together; each has at least one. Default None: derived
            from the row count and the network.
        batch_size: The rows per step. Default None: 32, rising to 256 with the row count.
        learning_rate: Adam's peak rate in the first phase. Default None: as for `MAP`.
        collection_fraction: The fraction of the epochs in which SGD runs. Default 0.25.
        collection_rate: SGD's learning rate for the mean loss, with momentum 0.9. Default None:
            derived from the curvature at the mode.
        rank: K, the number of deviations in the low-rank covariance. Default 20.
        scale: Multiplies the sum of the two covariances. Default 0.5.
        draws: The networks in a prediction. Default None: 30, fewer for a very large network.
        prior_precision: The prior precision of every weight. Default None: tuned for each layer.
        prior_std: The prior std of every weight, in place of `prior_precision`. Default None.
        max_memory: The memory limit of the curvature, in GiB. Default 4.
    """

    name = "swag"
    title = "Gaussian stochastic weight averaging"

    collection_fraction: float = 0.25
    collection_rate: float | None = None
    rank: int = DEFAULT_RANK
    scale: float = DEFAULT_SCALE
    draws: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("draws")
        self.validate_positive("collection_rate", "scale")
        self.validate_setting("rank", is_integer(self.rank, 2), "an integer of at least 2")
        is_valid = is_positive_number(self.collection_fraction) and self.collection_fraction < 1
        self.validate_setting("collection_fraction", is_valid, "between 0 and 1")

    def count_draws(self, network: Network) -> int:
        """Return the number of networks in a prediction."""
        check_limit("model bytes", 4 * (self.draws or 1) * network.weight_count, "the set of draws")
        return int(self.draws or limit_sample_count(network, DEFAULT_DRAW_COUNT))

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> LowRankGaussian:
        check_limit("model bytes", 4 * self.rank * network.weight_count, "the low-rank factor")
        draw_count = self.count_draws(network)
        batch_size, epochs = plan_training(network, data.row_count, self.epochs, self.batch_size)
        plan = TrainingPlan(batch_size, max(round(self.collection_fraction * epochs), 1))
        training = replace(self, epochs=max(epochs - plan.epochs, 1))
        mode = training._find_mode(network, likelihood, data, rng)
        moments, history, rate = self._run_collection(mode, data, plan, rng)
        std, factor = moments.compute_factors(self.scale)
        diagnostics = {"epochs": int(epochs), "iterates": moments.count, "collection_rate": rate}
        history["epoch"] = history["epoch"] + mode.history["epoch"][-1]
        posterior = LowRankGaussian(
            network,
            mode.likelihood,
            moments.mean,
            std,
            draw_count,
            seed=int(rng.integers(2**31)),
            factor=factor,
            diagnostics=mode.diagnostics | diagnostics,
            history={key: np.append(mode.history[key], history[key]) for key in history},
        )
        if not likelihood.noise_scale_count:
            return posterior
        thetas = posterior.draw_fixed_samples().thetas
        extended, thetas = network.attach_statistics(thetas, data, rng, 0)
        samples = Samples(extended, mode.likelihood, thetas)
        network.update_statistics(mode.theta, data, rng, 0)
        noise = subtract_sample_variance(self._estimate_error(mode, data, rng), samples, data, rng)
        mean = replace_noise_scales(network, mode.likelihood, moments.mean, noise)
        return replace(posterior, mean=mean)

    def _run_collection(
        self, mode: MAPEstimate, data: Data, plan: TrainingPlan, rng: np.random.Generator
    ) -> tuple[IterateMoments, dict[str, np.ndarray], float]:
        """Return the result of `_collect_iterates` and its rate. An unstable default is reduced."""
        rate = float(self.collection_rate or _choose_rate(mode, plan.batch_size, data.row_count))
        targets_per_row = mode.likelihood.target_count * mode.statistics.row_count / data.row_count
        max_loss = mode.history["loss"][-1] + MAX_EXCESS_LOSS * targets_per_row
        for _ in range(0 if self.collection_rate else MAX_RETRY_COUNT):
            with suppress(DivergedError):
                moments, history = self._collect_iterates(mode, data, plan, rate, rng)
                if history["loss"].mean() < max_loss:
                    return moments, history, rate
            rate /= 4
        try:
            return *self._collect_iterates(mode, data, plan, rate, rng), rate
        except DivergedError:
            raise DivergedError(f"swag: SGD diverged; lower collection_rate={rate:g}.") from None

    def _collect_iterates(
        self,
        mode: MAPEstimate,
        data: Data,
        plan: TrainingPlan,
        rate: float,
        rng: np.random.Generator,
    ) -> tuple[IterateMoments, dict[str, np.ndarray]]:
        """Run SGD from `mode` at the constant `rate`; return the moments and the loss history."""
        network, theta = mode.network, mode.network.asarray(mode.theta)
        objective = network.create_objective(mode.likelihood, data, plan.batch_size, rng)
        step_count = max(plan.count_steps(objective), 2)
        optimizer = SGDOptimizer(network, objective, theta, step_count, 0.0, rate / data.row_count)
        for block, precision in zip(network.blocks, mode.precision.prior, strict=True):
            optimizer.prior_precision[block.span] = precision
        # About one iterate per epoch, but enough to fill the low-rank factor. They do not coincide
        # with the ends of epochs, where the noise of sampling without replacement cancels.
        count = min(max(plan.epochs, self.rank) + 1, MAX_ITERATE_COUNT, step_count)
        moments = IterateMoments(theta, self.rank)
        for index in range(1, count + 1):
            optimizer.run_until(index * step_count // count)
            moments.add_iterate(theta)
            if optimizer.run.is_stopped and moments.count > 1:
                break
        return moments, optimizer.compute_loss_history(data.row_count)


def _choose_rate(mode: MAPEstimate, batch_size: int, row_count: int) -> float:
    """Return the rate at which SGD's excess loss is half of the posterior's, which is γ/(2N).

    For the Hessian H of the mean loss, SGD's is rate·tr(H)/(4·`batch_size`·(1 − momentum)) (Mandt,
    Hoffman and Blei, 2017). The rate is at most the inverse of H's largest eigenvalue.
    """
    precision, xp = cast(BlockDiagonalPrecision, mode.precision), get_namespace(mode.theta)
    spectra = [curvature.eigenvalues for curvature in precision.curvatures]
    trace = sum(float(spectrum.sum()) for spectrum in spectra) + 1e-30
    max_eigenvalue = max(float(xp.max(spectrum)) for spectrum in spectra) + max(precision.prior)
    effective_count = min(mode.effective_count, MAX_LEVERAGE * mode.statistics.row_count)
    return min((1 - MOMENTUM) * batch_size * effective_count / trace, row_count / max_eigenvalue)
