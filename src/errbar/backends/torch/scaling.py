"""Standardization of a module's outputs and inputs, folded into its linear layers.

Where outputs come directly from a linear layer (a head), the target scaling is folded into that
layer of the private copy, so that default learning rates and priors suit it like any other layer.
Unscaled columns that go directly into a linear layer are treated in the same way.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from errbar.backends.torch.data import ModuleData
from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.runner import ModuleRunner, Parameters
from errbar.backends.torch.tracing.partition import Groups
from errbar.backends.torch.tracing.probe import CallRecorder, is_close, take_probe_rows
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.serialization.registry import stored
from errbar.utils.batching import count_rows


@stored("module-input-scaling")
@dataclass(frozen=True, eq=False)
class InputScaling:
    """The transform (x − offset) / scale, and the first linear layer, which compensates for it.

    Attributes:
        weight_name: The qualified name of the layer's weight.
        bias_name: The qualified name of its bias.
        offset: (columns,).
        scale: (columns,).
    """

    weight_name: str
    bias_name: str
    offset: np.ndarray
    scale: np.ndarray

    def __call__(self, x: Inputs) -> Tensor:
        if not (isinstance(x, Tensor) and x.shape[1:] == self.offset.shape):
            raise ErrbarError(f"The inputs must have shape (rows, {len(self.offset)}).")
        x = x if x.is_floating_point() else x.float()
        constants = torch.tensor(np.array([self.offset, self.scale]), dtype=x.dtype)
        offset, scale = constants.to(x.device, non_blocking=True)
        return (x - offset) / scale

    def standardize_layer(self, parameters: Parameters) -> Parameters:
        """Return the weight and bias that give the same results for standardized inputs."""
        weight, bias = parameters[self.weight_name], parameters[self.bias_name]
        bias = bias + weight @ weight.new_tensor(self.offset)
        return {self.weight_name: weight * weight.new_tensor(self.scale), self.bias_name: bias}

    def restore_layer(self, parameters: Parameters, is_std: bool) -> Parameters:
        """Invert `standardize_layer`. With `is_std`, `parameters` are standard deviations."""
        bias = parameters[self.bias_name]
        weight = parameters[self.weight_name] / bias.new_tensor(self.scale)
        shifts = weight * bias.new_tensor(self.offset)
        bias = torch.hypot(bias, shifts.norm(dim=1)) if is_std else bias - shifts.sum(1)
        return {**parameters, self.weight_name: weight, self.bias_name: bias}


@stored("module-scaling")
@dataclass(frozen=True, eq=False)
class ModuleScaling:
    """The original module's outputs are `offset + scale * standardized_outputs`.

    Attributes:
        offset: (outputs,).
        scale: (outputs,).
        heads: For each parameter with the scaling folded in, the index of its first output and
            whether it is a bias. Empty by default.
        input_scaling: The standardization of the inputs; None by default.
        is_appended: Whether the module itself learns standardized outputs, so that its samples
            need the scaling as a further layer; False by default.
    """

    offset: np.ndarray
    scale: np.ndarray
    heads: dict[str, tuple[int, bool]] = field(default_factory=dict)
    input_scaling: InputScaling | None = None
    is_appended: bool = False

    @classmethod
    def from_targets(cls, likelihood: Likelihood, mean: np.ndarray, std: np.ndarray) -> Self:
        """Build from the (targets,) `mean` and `std`. Noise outputs are log standard deviations."""
        offset, scale = np.zeros(likelihood.output_count), np.ones(likelihood.output_count)
        offset[: len(mean)], scale[: len(std)] = mean, std
        if likelihood.has_input_dependent_noise:
            offset[len(std) : 2 * len(std)] = np.log(std)
        return cls(offset, scale)

    def compute_residual_scaling(self, parameters: Parameters) -> tuple[np.ndarray, np.ndarray]:
        """Return the (outputs,) offset and scale that are not folded into a head."""
        if self.is_appended:
            return np.zeros_like(self.offset), np.ones_like(self.scale)
        offset, scale = self.offset.copy(), self.scale.copy()
        for name, (start, is_bias) in self.heads.items():
            span = slice(start, start + len(parameters[name]))
            offset[span], scale[span] = 0.0 if is_bias else offset[span] / scale[span], 1.0
        return offset, scale

    def restore_parameters(self, parameters: Parameters, *, is_std: bool = False) -> Parameters:
        """Convert `parameters`, or with `is_std` their standard deviations, to original units."""
        restored = dict(parameters)
        for name in self.heads:
            offset, scale = self._get_head_scaling(name, parameters[name])
            restored[name] = scale * parameters[name] + (0 if is_std else offset)
        scaling = self.input_scaling
        return restored if scaling is None else scaling.restore_layer(restored, is_std)

    def standardize_heads(self, parameters: Parameters) -> Parameters:
        """Return the heads of `parameters`, changed to give standardized outputs."""
        pairs = {name: self._get_head_scaling(name, parameters[name]) for name in self.heads}
        return {key: (parameters[key] - offset) / scale for key, (offset, scale) in pairs.items()}

    def _get_head_scaling(self, name: str, value: Tensor) -> tuple[Tensor | float, Tensor]:
        start, is_bias = self.heads[name]
        span = slice(start, start + len(value))
        offset, scale = value.new_tensor(self.offset[span]), value.new_tensor(self.scale[span])
        return (offset, scale) if is_bias else (0.0, scale.view(-1, *[1] * (value.ndim - 1)))


def find_heads(runner: ModuleRunner, groups: Groups, x: Inputs) -> dict[str, tuple[int, bool]]:
    """Return `ModuleScaling.heads`: the linear layers whose results are used only as outputs."""
    x, recorder = take_probe_rows(x), CallRecorder(runner.parameters)
    outputs = runner({}, x, recorder).detach()
    heads: dict[str, tuple[int, bool]] = {}
    for group in groups:
        if group.is_output:
            heads |= {name: (0, name == group.bias_name) for name in group.names}
            continue
        has_row_outputs = len(outputs) == count_rows(x)
        if not (
            has_row_outputs and group.is_local and (width := group.shape[0]) <= outputs.shape[1]
        ):
            continue
        result = recorder.records[group.weight_name][0].result.reshape(len(outputs), width)
        matches = (outputs.unfold(1, width, 1) == result[:, None]).all(2).all(0).nonzero()
        if len(matches) != 1:
            continue
        start, expected = int(matches[0]), outputs.clone()
        expected[:, start : start + width] = 2 * result
        if is_close(runner({key: 2 * runner.parameters[key] for key in group.names}, x), expected):
            heads |= {name: (start, name == group.bias_name) for name in group.names}
    return heads


def fit_input_scaling(
    runner: ModuleRunner, groups: Groups, data: ModuleData
) -> InputScaling | None:
    """Return a scaling if the inputs are columns far from unit scale that only one layer reads."""
    x, group = next(data.iter_batches(8))[0], groups[0]
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.shape[1:] == group.shape[1:]):
        return None
    if not (group.is_local and group.bias_name):
        return None
    origin, sums = x[0].cpu().double(), torch.zeros(2, x.shape[1], dtype=torch.float64)
    for rows, _ in data.iter_raw_batches(4096):
        offsets = torch.as_tensor(rows).cpu().double() - origin
        sums += torch.stack([offsets.sum(0), offsets.square().sum(0)])
    mean_offset, mean_square = sums.numpy() / data.row_count
    mean, std = origin.numpy() + mean_offset, np.sqrt(np.maximum(mean_square - mean_offset**2, 0))
    if not (abs(mean).max() > 2 or std.max() > 2 or 0 < std.max() < 0.1):
        return None
    # The lower bound stops a near-constant column, such as a corner pixel, from being amplified.
    scale = np.maximum(std, min(std.max(), 1) or 1)
    scaling = InputScaling(group.weight_name, group.bias_name, mean, scale)
    outputs = runner(scaling.standardize_layer(runner.parameters), scaling(x))
    return scaling if is_close(outputs, runner({}, x)) else None
