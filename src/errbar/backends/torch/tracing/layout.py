"""Inferring a module's parameter groups, cost and capabilities from a few rows."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from errbar.backends.torch.gradients import compute_row_vjps_by_loop, compute_row_vjps_by_vmap
from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.interception import DropoutSampler, LayerCall, apply_transposed_linear
from errbar.backends.torch.output_format import OutputFormat
from errbar.backends.torch.runner import ModuleRunner
from errbar.backends.torch.tracing import partition
from errbar.backends.torch.tracing.partition import Groups, Subset
from errbar.backends.torch.tracing.probe import CallRecorder, is_close, take_probe_rows
from errbar.errors import ErrbarError
from errbar.serialization.registry import stored
from errbar.utils.batching import count_rows, take_rows

CONVOLUTION_OVERHEAD = 100
"""A convolution's cost per output value beyond its products, in multiplications."""
MAX_ROUTING_ACTIVATIONS = 2**26
"""The check for routing ends with the batch that exceeds this number of activations."""
MAX_VMAP_ROW_ACTIVATIONS = 2**22
"""With more activations in one row, batching networks saves no time."""


@stored("module-layout")
@dataclass(frozen=True)
class ModuleLayout:
    """The result of tracing a module.

    Attributes:
        groups: The parameter groups, in their order in the flat weight vector.
        output_count: The number of outputs per observation.
        activations_per_row: The number of values that the layers produce for one row.
        multiplications_per_row: The estimated cost of one row's forward pass.
        has_dropout: Whether the module applies dropout at a nonzero rate.
        supports_vmap: Whether `vmap` gives the same results as a loop.
        mlp_activation: "relu", "tanh" or "silu" if the module is only linear layers with biases
            and that function between them; otherwise None.
        output_format: The mapping of outputs and targets to observations; by default one for each
            row.
        is_full_precision: Whether every layer computes in float32 or float64; True by default.
    """

    groups: Groups
    output_count: int
    activations_per_row: int
    multiplications_per_row: int
    has_dropout: bool
    supports_vmap: bool
    mlp_activation: str | None
    output_format: OutputFormat = field(default_factory=OutputFormat)
    is_full_precision: bool = True


def trace_layout(runner: ModuleRunner, batches: Sequence[Inputs], subset: Subset) -> ModuleLayout:
    """Trace the parameters in `subset` on rows of `batches[0]`, and check routing on `batches`."""
    subset = subset if isinstance(subset, str) else list(subset)
    partition.untie_heads(runner, subset)
    x, recorder = take_probe_rows(batches[0]), CallRecorder(runner.parameters)
    with torch.no_grad():
        outputs, records, row_count = runner({}, x, recorder), recorder.records, count_rows(x)
    if not outputs.isfinite().all():
        raise ErrbarError("The module's outputs are not finite; check inputs and weights for NaN.")
    dropout, by_row = DropoutSampler(torch.Generator()), outputs.unflatten(0, (row_count, -1))
    runner({}, take_rows(x, slice(2)), dropout=dropout)
    if not is_close(runner({}, take_rows(x, slice(2))), by_row[:2].flatten(0, 1)):
        raise ErrbarError(
            "In evaluation mode the module's outputs are random or depend on the other rows of "
            "the batch, as with Bayesian layers or BatchNorm with track_running_stats=False. "
            "Wrap the inputs of a graph in GraphInputs."
        )
    sizes = {name: sum(record.result.numel() for record in records[name]) for name in records}
    traced_cost = sum(sizes[name] * _count_multiplications(records[name][0].call) for name in sizes)
    untraced_cost = sum(p.numel() for name, p in runner.parameters.items() if name not in records)
    output_count, output_size = outputs.shape[1], by_row[0].numel()
    dtypes = {runner.dtype, *(calls[0].result.dtype for calls in records.values())}
    del outputs, by_row, recorder, records  # A language model's logits are large.
    saved_count = _count_saved_values(runner, take_rows(x, slice(2)))
    saved_count -= _count_saved_values(runner, take_rows(x, slice(1)))
    activation_count = max(sum(sizes.values()) // row_count, saved_count // 2) + output_size

    names = partition.select_parameters(runner, x, subset)
    groups = partition.partition_parameters(runner, x, names)
    remaining_rows = MAX_ROUTING_ACTIVATIONS // activation_count
    is_head_only = groups[0].is_output and set(names) == set(groups[0].names)
    for batch in () if is_head_only else batches:  # Every row reaches the output layer.
        rows = take_rows(batch, slice(max(remaining_rows, 2)))
        groups = partition.refine_partition(runner, rows, names, groups)
        if (remaining_rows := remaining_rows - count_rows(rows)) <= 0:
            break
    may_vmap = row_count > 1 and activation_count <= MAX_VMAP_ROW_ACTIVATIONS
    return ModuleLayout(
        groups,
        output_count,
        activation_count,
        traced_cost // row_count + untraced_cost,
        dropout.call_count > 0,
        may_vmap and _supports_vmap(runner, x, groups),
        _detect_mlp_activation(runner, x, groups) if len(sizes) == len(groups) else None,
        runner.output_format,
        dtypes <= {torch.float32, torch.float64},
    )


def _count_saved_values(runner: ModuleRunner, x: Inputs) -> int:
    """Count the values that autograd saves for `x`, including attention and recurrent states."""
    sizes: list[int] = []

    def record_size(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor.detach()

    with saved_tensors_hooks(record_size, lambda packed: packed), sdpa_kernel(SDPBackend.MATH):
        runner(runner.create_leaves(runner.trainable_names), x)
    return sum(sizes)


def _count_multiplications(call: LayerCall) -> int:
    """Return the cost of one value of the result of `call`."""
    if call.function is apply_transposed_linear:
        return len(call.arguments["weight"])
    fan_in = 0 if call.operation == "embedding" else call.arguments["weight"].shape[1:].numel()
    return fan_in + CONVOLUTION_OVERHEAD * (call.operation == "convolution")


def _supports_vmap(runner: ModuleRunner, x: Inputs, groups: Groups) -> bool:
    """Compare `vmap` with a loop: it raises for some layers, and is incorrect for PReLU."""
    parameters = {name: runner.parameters[name] for group in groups for name in group.names}
    unfactored_names = [group.weight_name for group in groups if not group.is_factored]
    halved = {name: value / 2 for name, value in parameters.items()}
    expected = torch.stack([runner(parameters, x), runner(halved, x)])
    try:
        # vmap warns when it falls back to a loop.
        with warnings.catch_warnings(action="error"), sdpa_kernel(SDPBackend.MATH):
            stacked = {name: torch.stack([parameters[name], halved[name]]) for name in parameters}
            is_equal = is_close(torch.vmap(lambda values: runner(values, x))(stacked), expected)
            if not (is_equal and unfactored_names):
                return is_equal
            results = (
                compute_vjps(runner, parameters, unfactored_names, x, expected.cos()).values()
                for compute_vjps in (compute_row_vjps_by_vmap, compute_row_vjps_by_loop)
            )
            return is_close(*(torch.cat([vjp.flatten() for vjp in vjps]) for vjps in results))
    except (RuntimeError, Warning):
        return False


def _detect_mlp_activation(runner: ModuleRunner, x: Inputs, groups: Groups) -> str | None:
    is_linear = all(group.is_local and group.bias_name for group in groups)
    is_linear = is_linear and not runner.output_format.position_ndim
    if not (isinstance(x, Tensor) and x.ndim == 2 and is_linear):
        return None
    # Large inputs reveal a clamp, and small ones distinguish the activations.
    x, recorder = torch.cat([x, 1e3 * x.cos(), x.sin()]), CallRecorder(runner.parameters)
    outputs = runner({}, x.clone(), recorder)
    if list(recorder.records) != [group.weight_name for group in groups]:
        return None
    records = [calls[0] for calls in recorder.records.values()]
    actual = [*(record.call.arguments["input"] for record in records), outputs]
    for name in ("relu", "tanh", "silu"):
        hidden = [getattr(F, name)(record.result) for record in records[:-1]]
        if all(map(torch.equal, actual, [x, *hidden, records[-1].result])):
            return name
    return None
