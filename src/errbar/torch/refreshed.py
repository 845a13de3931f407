"""A posterior whose samples each have their own batch norm statistics."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from errbar.backends.torch.data import ModuleData
from errbar.backends.torch.network import ModuleNetwork
from errbar.core.posterior import Posterior, Samples
from errbar.methods.variational.posterior import MeanFieldGaussian
from errbar.predictive.chunks import Outputs
from errbar.serialization.registry import stored
from errbar.training.noise import measure_rmse


@stored("refreshed-posterior")
@dataclass(frozen=True, eq=False)
class RefreshedPosterior(Posterior[Tensor]):
    """The samples with which `base` predicts, and their running statistics.

    The statistics of a new sample would need the training rows, so only these samples are drawn.

    Attributes:
        base: The distribution of theta.
        statistics: Each sample's `batch_norm_buffers`, (samples, values).
        noise: Each sample's noise parameters, (samples, noise parameters).
    """

    base: Samples | MeanFieldGaussian
    statistics: Tensor
    noise: Tensor

    @cached_property
    def _samples(self) -> Samples:
        network, thetas = cast(ModuleNetwork, self.network), _get_thetas(self.base)
        extended, thetas = network.prepend_statistics(self.statistics, thetas)
        thetas[:, extended.weight_count :] = self.noise
        return Samples(extended, self.likelihood, thetas)

    def compute_outputs(self, x: Any) -> Outputs:
        return self._samples.compute_outputs(x)

    def draw_samples(self, count: int, rng: np.random.Generator) -> Samples:
        return self._samples.draw_samples(count, rng)

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        mean, std = cast(Posterior[Tensor], self.base).compute_moments()
        return torch.cat([mean[: self.network.weight_count], self.noise.mean(0)]), std

    def compute_mean_gradient(self, x: Any, cotangents: Tensor) -> Tensor:
        return self._samples.compute_mean_gradient(x, cotangents)


def refresh_statistics(
    posterior: Posterior,
    data: ModuleData,
    rng: np.random.Generator,
    epoch_count: float,
    limits_noise: bool,
) -> Posterior:
    """Give each sample of `posterior` its own batch norm statistics, if it needs them.

    Args:
        posterior: The result of training.
        data: The training rows.
        rng: Selects the rows.
        epoch_count: The epochs that training took, of which the refresh costs a fraction.
        limits_noise: Whether to limit a noise scale to the samples' RMSE. A scale that was learned
            in training includes the variation of the batch statistics, which predictions lack.
    """
    network, likelihood = cast(ModuleNetwork, posterior.network), posterior.likelihood
    if not (network.batch_norm_buffers and isinstance(posterior, Samples | MeanFieldGaussian)):
        return posterior
    # A single network, with or without dropout masks, got its statistics at the end of training.
    if isinstance(posterior, Samples) and (len(posterior.thetas) == 1 or network.mask_seed):
        return posterior
    thetas = _get_thetas(posterior)
    statistics = network.estimate_statistics(thetas, data, rng, epoch_count)
    if isinstance(posterior, MeanFieldGaussian) and posterior.sample_activations:
        return posterior  # It predicts with the mean statistics, which are in the module.
    noise, count = thetas[:, network.weight_count :].clone(), likelihood.noise_scale_count
    if limits_noise and count:
        stride = slice(None, None, max(len(thetas) // 8, 1))
        extended, subset = network.prepend_statistics(statistics[stride], thetas[stride])
        rmse = measure_rmse(Samples(extended, likelihood, subset), data, rng)
        noise[:, :count] = noise[:, :count].minimum(network.asarray(likelihood.to_raw_scale(rmse)))
    refreshed = RefreshedPosterior(network, likelihood, posterior, statistics, noise)
    return replace(refreshed, diagnostics=posterior.diagnostics, history=posterior.history)


def _get_thetas(posterior: Samples | MeanFieldGaussian) -> Tensor:
    if isinstance(posterior, MeanFieldGaussian):
        return posterior.draw_fixed_samples().thetas
    return posterior.thetas
