"""Partitioning the selected parameters into groups.

A layer gets a factored Jacobian only if the factors reproduce autograd's gradient. Any other
parameter, such as a weight tied to another kind of layer, is differentiated row by row. So is a
layer that receives only some rows of a batch.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.interception import LayerCall, apply_transposed_linear
from errbar.backends.torch.runner import ModuleRunner, Parameters
from errbar.backends.torch.tracing.groups import ParameterGroup
from errbar.backends.torch.tracing.probe import CallRecorder, Records, is_close
from errbar.errors import ErrbarError
from errbar.utils.batching import count_rows

Subset = str | Iterable[str]
Groups = tuple[ParameterGroup, ...]
LAST_LAYER_NAMES = ("last-layer", "last_layer")
VIEW_OPERATIONS = (
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Permute",
    "Transpose",
    "Alias",
    "Clone",
    "ToCopy",
)
"""The prefixes of the autograd nodes that only rearrange values."""


def untie_heads(runner: ModuleRunner, subset: Subset) -> None:
    """Give a layer in `subset` its own weight if it shares one with an embedding outside it."""
    prefixes = [subset] if isinstance(subset, str) else list(subset)

    def is_selected(alias: str) -> bool:
        if subset in LAST_LAYER_NAMES:
            return not is_embedding(alias)
        return any(f"{alias}.".startswith(f"{prefix}.") for prefix in prefixes)

    def is_embedding(alias: str) -> bool:
        return isinstance(runner.module.get_submodule(alias.rpartition(".")[0]), nn.Embedding)

    for name in list(runner.trainable_names):
        aliases = runner.aliases[name]
        embeddings = list(filter(is_embedding, aliases))
        if embeddings and not any(map(is_selected, embeddings)):
            runner.untie_parameters(list(filter(is_selected, aliases)))


def select_parameters(runner: ModuleRunner, x: Inputs, subset: Subset) -> list[str]:
    """Return the names of the trainable parameters in `subset`, tracing on the probe rows `x`."""
    if subset == "all":
        return runner.trainable_names
    if subset in LAST_LAYER_NAMES and runner.differentiates_inputs:
        # Detached inputs would break the module's own gradient, so the order of calls decides.
        recorder = CallRecorder({name: runner.parameters[name] for name in runner.trainable_names})
        runner({}, x, recorder)
        return list(recorder.records)[-1:]
    if subset in LAST_LAYER_NAMES:
        # With every dense layer's input detached, only the last layers receive a gradient.
        def detach_input(call: LayerCall) -> Tensor:
            is_dense = call.operation in ("linear", "convolution")
            return call.run(input=call.arguments["input"].detach()) if is_dense else call.run()

        leaves = runner.create_leaves(runner.trainable_names)
        return _list_used_names(leaves, runner(leaves, x, detach_input))
    selected: set[str] = set()
    for prefix in [subset] if isinstance(subset, str) else subset:
        matches = [
            name
            for name, aliases in runner.aliases.items()
            if any(f"{alias}.".startswith(f"{prefix}.") for alias in aliases)
        ]
        if not matches:
            raise ErrbarError(f"subset: the module has no layer or parameter named {prefix!r}.")
        selected.update(matches)
    return [name for name in runner.trainable_names if name in selected]


def partition_parameters(runner: ModuleRunner, x: Inputs, names: list[str]) -> Groups:
    """Group the parameters in `names` that affect the outputs for the probe rows `x`."""
    leaves = runner.create_leaves(names)
    recorder = CallRecorder(leaves)
    outputs = runner(leaves, x, recorder)
    if not outputs.requires_grad:
        raise ErrbarError(
            "No parameter in subset requires a gradient and affects the outputs. Call "
            "requires_grad_() on them, or load PEFT adapters with is_trainable=True."
        )
    perturbations = [r.perturbation for records in recorder.records.values() for r in records]
    sources, row_gradients = [*leaves.values(), *perturbations], []
    row_count = count_rows(x)
    by_row = outputs.unflatten(0, (row_count, -1))
    direction = torch.cos(torch.arange(1, by_row[0].numel() + 1)).to(outputs).view_as(by_row[0])
    for row in by_row[:2]:
        total = (row * direction).sum()
        grads = torch.autograd.grad(total, sources, retain_graph=True, allow_unused=True)
        row_gradients.append(dict(zip(map(id, sources), grads, strict=True)))
    pending = {key: leaf for key, leaf in leaves.items() if row_gradients[0][id(leaf)] is not None}
    groups: list[ParameterGroup] = []
    for name, records in recorder.records.items():
        if name not in pending:
            continue
        unfactored = _create_unfactored_group(runner, name)
        for group in _iter_candidates(unfactored, records, pending, row_count):
            if _is_factorization_exact(group, records, pending, row_gradients, row_count):
                is_output = (
                    group.kind == "dense"
                    and not group.is_transposed
                    and _is_view_of(outputs, records)
                )
                if is_output:  # The view must also keep the order of positions and units.
                    gradient = [row_gradients[0][id(records[0].perturbation)]]
                    factor = group.compute_vjp_factor(records, gradient, row_count)[0]
                    is_output = factor.shape == direction.shape and is_close(factor, direction)
                groups.append(replace(group, is_output=is_output))
                pending = {key: leaf for key, leaf in pending.items() if key not in group.names}
                break
    return (*(_create_unfactored_group(runner, name) for name in pending), *groups)


def refine_partition(runner: ModuleRunner, x: Inputs, names: list[str], groups: Groups) -> Groups:
    """Update `groups` for data-dependent routing in the batch `x`.

    Parameters in `names` that `x` is the first to use are added, and groups that receive only some
    of its rows become unfactored.
    """
    grouped_names = {name for group in groups for name in group.names}
    leaves = runner.create_leaves(name for name in names if name not in grouped_names)
    new_names = _list_used_names(leaves, runner(leaves, x)) if leaves else []
    recorder = CallRecorder(runner.parameters)
    with torch.no_grad():
        runner({}, x, recorder)
    valid = [group for group in groups if group.is_valid_for(recorder.records, count_rows(x))]
    routed_names = [name for group in groups if group not in valid for name in group.names]
    return (*(_create_unfactored_group(runner, name) for name in routed_names + new_names), *valid)


def _list_used_names(leaves: Parameters, outputs: Tensor) -> list[str]:
    """Return the names of the `leaves` that receive a gradient from `outputs`."""
    if outputs.requires_grad:
        outputs.sum().backward()
    return [name for name, leaf in leaves.items() if leaf.grad is not None]


def _create_unfactored_group(runner: ModuleRunner, name: str) -> ParameterGroup:
    weight = runner.parameters[name]
    for layer in runner.module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.weight is weight:
            return ParameterGroup(name, tuple(weight.shape), padding_index=layer.padding_idx)
    return ParameterGroup(name, tuple(weight.shape))


def _is_view_of(outputs: Tensor, records: Records) -> bool:
    """Return whether `outputs` is the result of a layer's only call, up to its shape and dtype."""
    if len(records) > 1:
        return False
    node, result = outputs.grad_fn, records[0].result
    while node is not None and node.name().startswith(VIEW_OPERATIONS):
        node = node.next_functions[0][0]
    return node is not None and any(parent is result.grad_fn for parent, _ in node.next_functions)


def _iter_candidates(
    group: ParameterGroup, records: Records, leaves: Parameters, row_count: int
) -> Iterator[ParameterGroup]:
    """Yield a factored version of `group` for each possible row layout of the layer's input."""
    call, result, _ = records[0]
    if call.arguments.get("groups", 1) > 1 or call.arguments.get("max_norm") is not None:
        return
    if any(record.call.operation != call.operation for record in records):
        return
    bias = next((name for name, leaf in leaves.items() if leaf is call.arguments.get("bias")), None)
    has_one_position = result.numel() == row_count * result.shape[-1]
    is_local = call.operation == "linear" and len(records) == 1 and has_one_position
    group = replace(
        group,
        bias_name=bias,
        operation=call.operation,
        is_transposed=call.function is apply_transposed_linear,
    )
    group = replace(group, is_local=is_local and not call.is_internal)
    unit_ndim = len(group.shape) if group.kind == "direct" else 1
    axis_count = 1 if call.operation in ("convolution", "channel norm") else result.ndim - unit_ndim
    shapes = [record.result.shape for record in records]
    for axis in range(axis_count):
        if all(len(shape) > axis + 1 and shape[axis] % row_count == 0 for shape in shapes):
            yield replace(group, row_axis=axis)
            yield replace(group, row_axis=axis, interleaved=True)


@torch.no_grad()
def _is_factorization_exact(
    group: ParameterGroup,
    records: Records,
    leaves: Parameters,
    gradients: list[dict[int, Tensor]],
    row_count: int,
) -> bool:
    """Compare the factors' product with autograd's `gradients[row][id(leaf)]` for each row."""
    shape = group.matrix_shape
    for row, gradient in enumerate(gradients):
        grad_results = [gradient[id(record.perturbation)] for record in records]
        if any(grad_result is None for grad_result in grad_results):
            return False
        actual = group.compute_vjp_factor(records, grad_results, row_count)[row]
        if group.kind == "embedding":
            indices = group.compute_input_factor(records, row_count)[row]
            actual = actual.new_zeros(shape).index_add_(0, indices, actual)
        elif group.kind == "dense":
            actual = actual.T @ group.compute_input_factor(records, row_count)[row]
        expected = actual.new_empty(shape)
        for name, view in group.unflatten_weights(expected.view(-1)).items():
            view.copy_(gradient[id(leaves[name])])
        if not is_close(actual.reshape(shape), expected):
            return False
    return True
