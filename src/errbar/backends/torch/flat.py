"""A module as a function of one flat weight vector."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from errbar.backends.torch.inputs import Inputs, as_tensor
from errbar.backends.torch.interception import DropoutSampler, LayerHook
from errbar.backends.torch.memory import compute_chunk_multiplier
from errbar.backends.torch.runner import ModuleRunner, Parameters
from errbar.backends.torch.scaling import ModuleScaling
from errbar.backends.torch.tracing.layout import ModuleLayout
from errbar.core.network import Block, Network

MAX_CHUNK_ACTIVATIONS = 2**23
"""The approximate maximum number of activations in one forward pass on a CPU."""
MIN_TRAINING_ACTIVATIONS = 2**27
"""The activations up to which a minibatch is never split, because batch norm needs its rows."""


@dataclass(frozen=True, eq=False)
class FlatModule(Network):
    """The base of `ModuleNetwork`, on which objectives and linearizations depend.

    Attributes:
        runner: The private copy of the module, which supplies the parameters outside `layout`.
        layout: The parameter groups that the flat vector supplies.
        scaling: The standardization of outputs and inputs.
        mask_seed: The base seed of frozen dropout masks; None by default. If it is set, one extra
            weight holds each network's mask index.
        batch_norm_buffers: The names of the running statistics that training updates; none by
            default.
    """

    runner: ModuleRunner
    layout: ModuleLayout
    scaling: ModuleScaling
    mask_seed: int | None = None
    batch_norm_buffers: tuple[str, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.runner.device

    @property
    def output_count(self) -> int:
        """The number of outputs per observation."""
        return self.layout.output_count

    @cached_property
    def dtype(self) -> torch.dtype:
        """The flat vector's type: the module's, promoted to at least float32."""
        return torch.promote_types(self.runner.dtype, torch.float32)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        blocks: list[Block] = []
        for group in self.layout.groups:
            blocks.append(group.to_block(blocks[-1].span.stop if blocks else 0))
        if self.mask_seed is not None:
            blocks.append(Block("dropout mask", blocks[-1].span.stop, 1, 1, "direct"))
        return tuple(blocks)

    @cached_property
    def chunk_multiplier(self) -> int:
        return compute_chunk_multiplier(self.device)

    @property
    def chunk_size(self) -> int:
        """The maximum number of rows in one forward pass."""
        activation_count = MAX_CHUNK_ACTIVATIONS * self.chunk_multiplier
        return max(activation_count // self.layout.activations_per_row, 1)

    @property
    def training_chunk_size(self) -> int:
        """The maximum number of rows in one forward pass of a training step."""
        return max(self.chunk_size, MIN_TRAINING_ACTIVATIONS // self.layout.activations_per_row)

    @cached_property
    def output_scaling(self) -> Tensor | None:
        """(2, outputs): the offset and scale that no head has folded in; None for the identity."""
        offset, scale = self.scaling.compute_residual_scaling(self.runner.parameters)
        return self.asarray([offset, scale]) if offset.any() or (scale != 1).any() else None

    def asarray(self, values: Tensor | ArrayLike) -> Tensor:
        tensor = as_tensor(values, "values")
        # The cast comes first, because the device may have no float64.
        return tensor.to(self.dtype, copy=tensor.device == self.device).to(self.device)

    def create_zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def unflatten_weights(self, weights: Tensor) -> dict[str, Tensor]:
        """Return each parameter's view into the flat vector `weights`, by name."""
        views: dict[str, Tensor] = {}
        for group, block in zip(self.layout.groups, self.blocks, strict=False):
            views |= group.unflatten_weights(weights[block.span])
        return views

    def adapt_views(self, views: Parameters) -> Parameters:
        """Cast `views` to the module's dtypes, and restore its embedding padding rows."""
        tensors = self.runner.tensors
        adapted = {name: view.to(tensors[name].dtype) for name, view in views.items()}
        for group in self.layout.groups:
            if group.kind == "direct":
                # Batch norm misreads a strided weight, and an embedding's max_norm works in place.
                adapted |= {name: adapted[name].clone() for name in group.names}
            elif group.bias_name:  # A strided bias slows a linear layer by a sixth.
                adapted[group.bias_name] = adapted[group.bias_name].contiguous()
        return self.restore_padding(adapted)

    def restore_padding(self, parameters: Parameters) -> Parameters:
        """Return `parameters` with the module's own embedding padding rows."""
        restored = dict(parameters)
        for group in self.layout.groups:
            if group.padding_index is not None:
                name, own = group.weight_name, self.runner.tensors[group.weight_name]
                is_padding = torch.arange(group.shape[0], device=self.device) == group.padding_index
                restored[name] = torch.where(is_padding[:, None], own, parameters[name])
        return restored

    def to_parameters(self, weights: Tensor) -> Parameters:
        """Convert the flat vector `weights` to the parameters that `run` takes."""
        return self.adapt_views(self.unflatten_weights(weights))

    def flatten_parameters(self, parameters: Parameters) -> Tensor:
        """Copy `parameters` into a new flat vector of shape (size,)."""
        weights = self.create_zeros(self.weight_count)
        for name, view in self.unflatten_weights(weights).items():
            view.copy_(parameters[name].detach())
        return weights

    def run(
        self,
        parameters: Parameters,
        x: Inputs,
        hook: LayerHook | None = None,
        dropout: DropoutSampler | None = None,
        *,
        autocast: bool = False,
    ) -> Tensor:
        """Call `runner` with these arguments, and standardize its (observations, outputs)."""
        outputs = self.runner(parameters, x, hook, dropout, autocast=autocast).to(self.dtype)
        scaling = self.output_scaling
        return outputs if scaling is None else (outputs - scaling[0]) / scaling[1]
