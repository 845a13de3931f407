"""Reinitialization of a module's parameters and running statistics, for ensemble members."""

import torch
from torch import Tensor

from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.interception import LayerCall
from errbar.backends.torch.runner import ModuleRunner, Parameters, copy_module


def reinitialize_parameters(runner: ModuleRunner) -> Parameters:
    """Return random initial parameters from the global generator, leaving `runner` unchanged."""
    module = copy_module(runner.module)
    # Children are reset first, so that a parent's initializer overrides theirs.
    for submodule in reversed(list(module.modules())):
        for method in ("reset_parameters", "_reset_parameters"):
            getattr(submodule, method, lambda: None)()
    parameters: dict[str, Tensor] = dict(module.named_parameters())
    for name, values in parameters.items():
        # No initializer resets a bare or weight-normed matrix, so its entries are permuted, unless
        # buffers such as spectral norm's singular vectors may depend on their order.
        has_buffers = any(True for _ in module.get_submodule(name.rpartition(".")[0]).buffers())
        if values.ndim > 1 and not has_buffers and torch.equal(values, runner.parameters[name]):
            parameters[name] = values.flatten()[torch.randperm(values.numel())].view(values.shape)
    return parameters


def reset_running_statistics(runner: ModuleRunner, parameters: Parameters, x: Inputs) -> None:
    """Reset, in place, the normalization layers downstream of the reinitialized `parameters`.

    The running mean becomes 0, and the running variance the mean square of the layer's input for
    `x`. These suit any random initialization.
    """

    def reset_layer(call: LayerCall) -> Tensor:
        values, mean = call.arguments["input"], call.arguments.get("running_mean")
        if mean is not None and values.requires_grad:
            mean.zero_()
            call.arguments["running_var"].fill_(values.detach().float().square().mean())
        return call.run()

    runner({name: p.detach().requires_grad_() for name, p in parameters.items()}, x, reset_layer)
