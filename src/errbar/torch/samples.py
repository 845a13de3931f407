"""Conversion of a posterior sample to a standalone module."""

from typing import Any

from torch import Tensor, nn

from errbar.backends.torch.interception import DropoutSampler, LayerInterceptor
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.runner import copy_module, extract_outputs, get_named_tensors
from errbar.torch.frozen import list_frozen_names
from errbar.utils.batching import count_rows


def to_modules(network: ModuleNetwork, thetas: Tensor) -> list[nn.Module]:
    """Return a copy of the module of `network` for each of `thetas`, in original units.

    They share one copy of the frozen parameters. Those of `network` stay private, because merging
    an adapter modifies them in place.
    """
    template = copy_module(network.runner.module)
    frozen = [template.get_parameter(name) for name in list_frozen_names(network)]
    return [_load_sample(copy_module(template, frozen), network, theta) for theta in thetas]


def _load_sample(module: nn.Module, network: ModuleNetwork, theta: Tensor) -> nn.Module:
    """Write the weights in `theta` to `module`, and apply its dropout masks, if any."""
    tensors = get_named_tensors(module)
    for name, value in network.scaling.restore_parameters(network.to_parameters(theta)).items():
        tensors[name].copy_(value)
    for name in network.runner.trainable_names:
        tensors[name].requires_grad_()
    seed = network.get_mask_seed(theta)
    module = module if seed is None else FrozenDropout(module, seed)
    if network.scaling.is_appended:
        offset, scale = map(network.asarray, (network.scaling.offset, network.scaling.scale))
        module = ScaledOutputs(module, offset, scale, network.layout.output_format.output_axis)
    return module.eval()


class ScaledOutputs(nn.Module):
    """Returns `offset + scale * outputs` for the outputs of `module`, along their `axis`."""

    offset: Tensor
    scale: Tensor

    def __init__(self, module: nn.Module, offset: Tensor, scale: Tensor, axis: int | None) -> None:
        super().__init__()
        self.module, shape = module, (-1, *[1] * (-1 - (axis or -1)))
        self.register_buffer("offset", offset.view(shape))
        self.register_buffer("scale", scale.view(shape))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.offset + self.scale * extract_outputs(self.module(*args, **kwargs))


class FrozenDropout(nn.Module):
    """Runs `module` with the dropout masks that `seed` gives, for every row and on every call."""

    def __init__(self, module: nn.Module, seed: int) -> None:
        super().__init__()
        self.module, self.seed = module, seed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dropout = DropoutSampler.from_seed(self.seed, count_rows((args, kwargs)))
        with LayerInterceptor(None, dropout):
            return self.module(*args, **kwargs)
