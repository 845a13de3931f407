"""SWAG for the user's own training loop."""

from dataclasses import replace
from itertools import compress
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from errbar.backends.torch.batch_norm import find_batch_norm_buffers
from errbar.backends.torch.data import DataLike
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.runner import ModuleRunner, seed_global_generators, suspend_autocast
from errbar.errors import ErrbarError
from errbar.methods.swag import SWAG
from errbar.methods.swag.moments import DEFAULT_RANK, DEFAULT_SCALE, IterateMoments, LowRankGaussian
from errbar.torch.ensembles import estimate_noise_std
from errbar.torch.fitting import prepare_fit
from errbar.torch.posterior import ModulePosterior
from errbar.torch.refreshed import refresh_statistics
from errbar.training.noise import replace_noise_scales
from errbar.training.optimizer import require_finite
from errbar.utils.arrays import Array
from errbar.utils.random import as_seed
from errbar.utils.validation import validate_integer

NOISE_SAMPLE_COUNT = 8
STATISTICS_EPOCHS_PER_SAMPLE = 10
"""Stands for the length of the user's run: each sample's statistics then use every row."""


class SWAGCollector:
    """Collects the moments of a module's weights while the caller trains it.

    Args:
        net: The module, on its final device. It is not modified. Its parameters that now have
            `requires_grad=True` are collected.
        rank: The number of latest updates that give the low-rank covariance; 20 by default.
    """

    def __init__(self, net: nn.Module, rank: int = DEFAULT_RANK) -> None:
        if not isinstance(net, nn.Module):
            raise ErrbarError(f"Expected a torch.nn.Module, not {type(net).__name__}.")
        self._net, self._rank = net, validate_integer("rank", rank, minimum=2)
        self._is_collected = [parameter.requires_grad for parameter in net.parameters()]
        if not any(self._is_collected):
            raise ErrbarError("net has no parameter with requires_grad=True.")
        self._moments: IterateMoments | None = None

    @property
    def update_count(self) -> int:
        """The number of calls of `update` so far."""
        return self._moments.count if self._moments else 0

    @torch.inference_mode(False)
    @torch.no_grad()
    def update(self) -> None:
        """Add the current weights, typically after each epoch at a constant learning rate."""
        parameters = compress(self._net.parameters(), self._is_collected)
        weights = torch.cat([parameter.flatten() for parameter in parameters])
        weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        self._moments = self._moments or IterateMoments(weights, self._rank)
        self._moments.add_iterate(weights)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def build_posterior(
        self,
        data: DataLike,
        likelihood: str = "auto",
        *,
        class_axis: int | None = None,
        ignore_index: int | None = -100,
        scale: float = DEFAULT_SCALE,
        draws: int | None = None,
        random_state: int | np.random.Generator | None = None,
    ) -> ModulePosterior:
        """Build the Gaussian of the updates so far. Collection may continue afterwards.

        Args:
            data: Rows as for `fit`. They give each sample's batch norm statistics, and in
                regression the noise scale, for which held-out rows are best.
            likelihood: As for `fit`; `"auto"` by default.
            class_axis: As for `fit`; inferred by default.
            ignore_index: As for `fit`; -100 by default.
            scale: Multiplies the sum of the diagonal and low-rank covariances; 0.5 by default.
            draws: The networks in a prediction. By default 30, or fewer for a very large module.
            random_state: A seed or a NumPy generator. The default, None, is unpredictable.

        Returns:
            The posterior, with its own copy of the module.
        """
        settings = SWAG(rank=self._rank, scale=scale, draws=draws)
        if self._moments is None or self._moments.count < 2:
            raise ErrbarError(f"SWAG needs at least two calls of update, not {self.update_count}.")
        require_finite(self._moments.mean)
        rng, runner = np.random.default_rng(as_seed(random_state)), ModuleRunner(self._net)
        runner.trainable_names = list(compress(runner.parameters, self._is_collected))
        runner.assign_tensors(_split_by_parameter(runner, self._moments.mean))
        with (
            seed_global_generators(int(rng.integers(2**63)), runner.device),
            suspend_autocast(runner.device),
        ):
            network, model, rows = prepare_fit(
                runner, data, likelihood, class_axis=class_axis, ignore_index=ignore_index
            )
            buffer_names = find_batch_norm_buffers(network, next(rows.iter_batches(8))[0])
            network = replace(network, batch_norm_buffers=buffer_names)
            std, factor = self._moments.compute_factors(scale)
            noise = network.asarray(model.initial_noise)
            gaussian = LowRankGaussian(
                network,
                model,
                _to_theta(network, self._moments.mean, noise),
                _to_theta(network, std, 0 * noise),
                settings.count_draws(network),
                seed=int(rng.integers(2**31)),
                factor=torch.stack([_to_theta(network, row, 0 * noise) for row in factor]),
                diagnostics={"iterates": self.update_count},
            )
            epoch_count = STATISTICS_EPOCHS_PER_SAMPLE * gaussian.sample_count
            if model.noise_scale_count:
                thetas = gaussian.draw_samples(NOISE_SAMPLE_COUNT, rng).thetas
                extended, thetas = network.attach_statistics(thetas, rows, rng, epoch_count)
                scales = estimate_noise_std(extended, thetas, rows)
                mean = replace_noise_scales(network, model, gaussian.mean, scales)
                gaussian = replace(gaussian, mean=mean)
            posterior = refresh_statistics(gaussian, rows, rng, epoch_count, limits_noise=False)
        seed = None if random_state is None else int(rng.integers(2**32))
        return ModulePosterior(posterior, settings, seed)


def _split_by_parameter(runner: ModuleRunner, vector: Array) -> dict[str, Tensor]:
    """Return the collected `vector` as a tensor for each trainable parameter of `runner`."""
    shapes = {name: runner.parameters[name].shape for name in runner.trainable_names}
    chunks = cast(Tensor, vector).split([shape.numel() for shape in shapes.values()])
    return {name: chunk.view(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}


def _to_theta(network: ModuleNetwork, vector: Array, noise: Tensor) -> Tensor:
    """Reorder the collected `vector` to the layout of `network`, and append `noise`."""
    weights = network.flatten_parameters(_split_by_parameter(network.runner, vector))
    return torch.cat([weights, noise])
