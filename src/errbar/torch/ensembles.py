"""A posterior from networks that the user has trained."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from errbar.backends.torch.data import DataLike, ModuleData
from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.runner import ModuleRunner, seed_global_generators, suspend_autocast
from errbar.backends.torch.tracing.groups import ParameterGroup
from errbar.backends.torch.tracing.probe import is_close, take_probe_rows
from errbar.core.network import Network
from errbar.core.posterior import Samples
from errbar.errors import ErrbarError
from errbar.likelihoods.missing import zero_missing
from errbar.methods.registry import resolve_method
from errbar.torch.fitting import prepare_fit
from errbar.torch.posterior import ModulePosterior


@torch.inference_mode(False)
@torch.enable_grad()
def ensemble(
    nets: Iterable[nn.Module],
    data: DataLike,
    likelihood: str = "auto",
    *,
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> ModulePosterior:
    """Combine trained networks into an equally weighted mixture.

    Args:
        nets: At least two modules with the same architecture. They are not modified.
        data: A DataLoader or an (X, y) pair, as for `fit`. In regression it also sets the noise
            scale, so pass held-out rows.
        likelihood: As for `fit`; `"auto"` by default.
        class_axis: As for `fit`; inferred by default.
        ignore_index: As for `fit`; -100 by default.

    Returns:
        A posterior whose samples are `nets`.
    """
    nets = list(nets)
    if len(nets) < 2:
        raise ErrbarError(f"nets must have at least two networks, not {len(nets)}.")
    runner = ModuleRunner(nets[0])
    shared_names = _list_shared_names(runner, nets[1:])
    runner.trainable_names = [name for name in runner.parameters if name not in shared_names]
    with seed_global_generators(0, runner.device), suspend_autocast(runner.device):
        network, model, rows = prepare_fit(
            runner, data, likelihood, class_axis=class_axis, ignore_index=ignore_index
        )
        # Buffers go in the flat vector too: each member has its own running statistics.
        names = [name for name, tensor in runner.tensors.items() if tensor.is_floating_point()]
        names = [name for name in names if name not in shared_names]
        groups = tuple(ParameterGroup(name, tuple(runner.shapes[name])) for name in names)
        network = replace(network, layout=replace(network.layout, groups=groups))
        x = take_probe_rows(next(rows.iter_batches(8))[0])
        weights = torch.stack([_flatten_member(network, net, x) for net in nets])
        noise = model.initial_noise
        if model.noise_scale_count:
            noise[: model.target_count] = model.to_raw_scale(
                estimate_noise_std(network, weights, rows)
            )
    thetas = torch.cat([weights, network.asarray(noise).expand(len(nets), -1)], 1)
    method = resolve_method(f"ensemble:members={len(nets)}")
    return ModulePosterior(Samples(network, model, thetas), method)


def _list_shared_names(runner: ModuleRunner, others: list[nn.Module]) -> set[str]:
    """Return the frozen parameters of `runner` that `others` have too, unless those are all."""
    names = runner.parameters.keys() - runner.trainable_names
    for net in others if names else ():
        values = ModuleRunner(net).parameters
        names = {
            name
            for name in names & values.keys()
            if torch.equal(runner.parameters[name], values[name].to(runner.parameters[name]))
        }
    return names if len(names) < len(runner.parameters) else set()


def _flatten_member(network: ModuleNetwork, net: nn.Module, x: Inputs) -> Tensor:
    """Return the flat vector of `net`, checking on `x` that `network` reproduces its outputs."""
    member = ModuleRunner(net)
    member.output_format = network.runner.output_format
    if member.shapes == network.runner.shapes:
        weights = network.flatten_parameters(member.tensors)
        if is_close(network.runner(network.to_parameters(weights), x), member({}, x)):
            return weights
    raise ErrbarError("All networks in nets must have the same architecture.")


def estimate_noise_std(network: Network, weights: Tensor, data: ModuleData) -> np.ndarray:
    """Return √(MSE − variance between members) for each target, but at least half the RMSE."""
    sums = []
    for x, y, weight in data.iter_batches(2048):
        variance, mean = torch.var_mean(network.compute_outputs(weights, x), 0, correction=0)
        terms = torch.stack([(mean - y).square(), variance, torch.ones_like(y)])
        sums.append(network.to_numpy(weight @ zero_missing(terms, y)))
    *totals, counts = np.sum(sums, axis=0)
    mse, mean_variance = totals / counts
    return np.sqrt(np.maximum(mse - mean_variance, mse / 4))
