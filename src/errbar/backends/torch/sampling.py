"""Sampling a module's outputs under independent Gaussian weights."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from errbar.backends.torch.flat import FlatModule
from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.interception import LayerCall, LayerHook
from errbar.backends.torch.runner import Parameters


def create_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """Return a generator on `device`, seeded from `rng`."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


def sample_local_outputs(
    network: FlatModule, rng: torch.Generator, x: Inputs, means: Parameters, variances: Parameters
) -> Tensor:
    """Sample (rows, outputs) for `x` under independent Gaussian weights: `means`, `variances`.

    Local groups use the local reparameterization trick (Kingma et al., 2015). In other groups that
    would lose the correlation between positions, so their weights are sampled.
    """
    groups = network.layout.groups
    names = [name for group in groups if not group.is_local for name in group.names]
    samples = {name: _sample_normal(means[name], variances[name], rng) for name in names}
    parameters = network.adapt_views({**means, **samples})
    return network.run(parameters, x, create_local_hook(network, rng, parameters, variances))


def create_local_hook(
    network: FlatModule,
    rng: torch.Generator,
    means: Parameters,
    variances: Parameters,
    fallback: LayerHook = LayerCall.run,
) -> LayerHook:
    """Return a hook that samples local groups' activations, and runs others by `fallback`."""
    groups = network.layout.groups
    names_by_weight = {id(means[g.weight_name]): g.names for g in groups if g.is_local}

    def sample_activations(call: LayerCall) -> Tensor:
        names = names_by_weight.get(id(call.arguments.get("weight")))
        if names is None:
            return fallback(call)
        with torch.autocast(network.device.type, enabled=False):  # Variances underflow in float16.
            squares = call.arguments["input"].to(network.dtype).square()
            variance = F.linear(squares, *(variances[name] for name in names))
        return _sample_normal(call.run(), variance, rng)

    return sample_activations


def _sample_normal(mean: Tensor, variance: Tensor, rng: torch.Generator) -> Tensor:
    noise = torch.randn(mean.shape, generator=rng, dtype=mean.dtype, device=mean.device)
    return torch.addcmul(mean, noise, (variance + 1e-30).sqrt().to(mean.dtype))
