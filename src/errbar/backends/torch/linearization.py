"""The PyTorch backend's `Linearisation`."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from errbar.backends.torch import gradients
from errbar.backends.torch.flat import FlatModule
from errbar.backends.torch.inputs import Inputs, list_tensors
from errbar.backends.torch.tracing.groups import ParameterGroup, sample_patches
from errbar.backends.torch.tracing.probe import CallRecorder
from errbar.errors import ErrbarError
from errbar.utils.batching import count_rows

Gradients = Sequence[Tensor | None]


class ModuleLinearization:
    """One recorded forward pass of `network` with the flat vector `weights` on the inputs `x`.

    If `x` requires a gradient, every result is differentiable with respect to it.
    """

    def __init__(self, network: FlatModule, weights: Tensor, x: Inputs) -> None:
        self._network, self._weights, self._x = network, weights, x
        self._row_count, self._groups = count_rows(x), network.layout.groups
        requires_grad = any(tensor.requires_grad for tensor in list_tensors(x))
        self._requires_grad = requires_grad and torch.is_grad_enabled()
        self._parameters = network.to_parameters(weights)
        factored_names = [group.weight_name for group in self._groups if group.is_factored]
        recorder = CallRecorder({name: self._parameters[name] for name in factored_names})
        # The fused attention kernels have no second derivative.
        kernel = sdpa_kernel(SDPBackend.MATH) if self._requires_grad else nullcontext()
        with torch.enable_grad(), kernel:
            self._outputs = network.run(self._parameters, x, recorder)
        self._records = recorder.records
        for group in self._groups:
            if not group.is_valid_for(self._records, self._row_count):
                problem = f"The module uses {group.weight_name} for some inputs only"
                raise ErrbarError(f"{problem}; exclude it from subset.")
        self.outputs = self._outputs if self._requires_grad else self._outputs.detach()
        is_head_only = len(self._groups) == 1 and self._groups[0].is_output
        self._factor_row_count = len(self.outputs) if is_head_only else self._row_count

    @cached_property
    def inputs(self) -> Sequence[Tensor]:
        with torch.set_grad_enabled(self._requires_grad):
            return self._cast_factors(map(self._compute_input_factor, self._groups))

    @torch.no_grad()
    def sample_inputs(self, index: int, max_stride: int) -> tuple[Tensor, int]:
        """Stride only convolutions: their patches overlap, and their Gram matrix is expensive."""
        group = self._groups[index]
        records = self._records[group.weight_name]
        if group.operation != "convolution" or len(records) > 1 or group.interleaved:
            return self._cast_factors([self._compute_input_factor(group).flatten(0, 1)])[0], 1
        # A stride that is coprime to the position count visits every position equally often.
        position_count = records[0].result[0, 0].numel()
        stride = max(n for n in range(1, max_stride + 1) if math.gcd(n, position_count) == 1)
        patches = sample_patches(records[0].call, bool(group.bias_name), stride)
        return patches.to(self._network.dtype), stride

    def _compute_input_factor(self, group: ParameterGroup) -> Tensor:
        if group.kind == "direct":
            return self.outputs.new_ones(self._row_count, 1, 1)
        factor = group.compute_input_factor(self._records[group.weight_name], self._row_count)
        return factor.reshape(self._factor_row_count, -1, *factor.shape[2:])

    def backpropagate(self, cotangents: Tensor) -> Sequence[Tensor]:
        scaling = self._network.output_scaling
        with torch.set_grad_enabled(self._requires_grad):
            vjps = self._compute_hidden_vjps(cotangents) | self._compute_row_vjps(cotangents)
            for group in self._groups:
                if group.is_output:
                    grad_result = cotangents if scaling is None else cotangents / scaling[1]
                    vjps[group.weight_name] = grad_result.unflatten(1, (self._factor_row_count, -1))
        return self._cast_factors(vjps[group.weight_name] for group in self._groups)

    @torch.enable_grad()
    def compute_input_gradient(
        self,
        grad_outputs: Tensor,
        grad_inputs: Gradients,
        cotangents: Tensor,
        grad_deltas: Gradients,
    ) -> Tensor:
        x = gradients.as_differentiable_leaf(self._x)
        linearization = ModuleLinearization(self._network, self._weights, x)
        values = [
            linearization.outputs,
            *linearization.inputs,
            *linearization.backpropagate(cotangents),
        ]
        pairs = zip(values, [grad_outputs, *grad_inputs, *grad_deltas], strict=True)
        terms = [(value * gradient).sum() for value, gradient in pairs if gradient is not None]
        return torch.autograd.grad(torch.stack(terms).sum(), x)[0]

    def _compute_hidden_vjps(self, cotangents: Tensor) -> dict[str, Tensor]:
        """Return (directions, rows, positions, units) for each factored group before the output."""
        groups = {g.weight_name: g for g in self._groups if g.is_factored and not g.is_output}
        if not groups:
            return {}
        leaves = [record.perturbation for name in groups for record in self._records[name]]
        vjps: dict[str, list[Tensor]] = {name: [] for name in groups}
        root, directions = self._find_backward_root(cotangents)
        for direction in directions:
            remaining = iter(gradients.compute_vjp(root, leaves, direction))
            for name, group in groups.items():
                records = self._records[name]
                grad_results = [next(remaining) for _ in records]
                vjps[name].append(group.compute_vjp_factor(records, grad_results, self._row_count))
        return {name: f[0][None] if len(f) == 1 else torch.stack(f) for name, f in vjps.items()}

    def _find_backward_root(self, cotangents: Tensor) -> tuple[Tensor, Iterable[Tensor]]:
        """Return the tensor at which autograd starts, and its cotangent for each direction.

        If all rows share `cotangents`, they are multiplied through a linear output layer only once.
        """
        head = next((group for group in self._groups if group.is_output), None)
        if head is None or not head.is_local or cotangents.stride(1):
            return self._outputs, cotangents
        arguments = self._records[head.weight_name][0].call.arguments
        features, weight = arguments["input"], arguments["weight"]
        scaling = self._network.output_scaling
        shared = cotangents[:, 0] if scaling is None else cotangents[:, 0] / scaling[1]
        return features, [row.expand_as(features) for row in shared.to(weight.dtype) @ weight]

    def _compute_row_vjps(self, cotangents: Tensor) -> dict[str, Tensor]:
        """Return (directions, rows, 1, size) for each unfactored group."""
        groups = {group.weight_name: group for group in self._groups if not group.is_factored}
        if not groups:
            return {}
        compute = gradients.compute_row_vjps_by_loop
        if self._network.layout.supports_vmap:
            compute = gradients.compute_row_vjps_by_vmap
        with sdpa_kernel(SDPBackend.MATH):
            vjps = compute(self._network.run, self._parameters, list(groups), self._x, cotangents)
        for name, group in groups.items():
            if group.padding_index is not None:
                vjps[name][:, :, group.padding_index] = 0
        return {name: vjp.reshape(*vjp.shape[:2], 1, -1) for name, vjp in vjps.items()}

    def _cast_factors(self, factors: Iterable[Tensor]) -> list[Tensor]:
        """Cast floats to the flat vector's dtype, and detach unless `x` requires a gradient."""
        factors = (f.to(self._network.dtype) if f.is_floating_point() else f for f in factors)
        return [factor if self._requires_grad else factor.detach() for factor in factors]
