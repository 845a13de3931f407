"""Vector-Jacobian products (VJPs) by autograd, for a batch and for each row separately."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from errbar.backends.torch.inputs import Inputs, iter_chunks, list_tensors, map_tensors
from errbar.backends.torch.runner import Parameters
from errbar.errors import ErrbarError
from errbar.utils.batching import count_rows

Forward = Callable[[Parameters, Inputs], Tensor]


def as_differentiable_leaf(x: Inputs) -> Tensor:
    """Return an autograd leaf that shares memory with `x`, which must be one float tensor."""
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        raise ErrbarError("A gradient with respect to x needs x to be one floating-point tensor.")
    return x.detach().requires_grad_()


def compute_vjp(outputs: Tensor, leaves: Sequence[Tensor], cotangent: Tensor) -> Sequence[Tensor]:
    """Return the gradient of `sum(outputs * cotangent)` for each of `leaves`.

    The gradients are themselves differentiable if grad mode is enabled.
    """
    if not outputs.requires_grad:  # These rows were routed around every leaf.
        return [torch.zeros_like(leaf) for leaf in leaves]
    with torch.enable_grad():  # Passing `cotangent` to autograd would make it import sympy.
        total = (outputs * cotangent).sum()
    create_graph = torch.is_grad_enabled()
    return torch.autograd.grad(
        total, leaves, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )


def compute_row_vjps_by_vmap(
    forward: Forward, parameters: Parameters, names: list[str], x: Inputs, cotangents: Tensor
) -> dict[str, Tensor]:
    """Return each row's VJP for each parameter in `names`, as (directions, rows, *shape).

    Args:
        forward: Maps parameters and inputs to (observations, outputs).
        parameters: The values at which to differentiate.
        names: The parameters to differentiate with respect to.
        x: The inputs.
        cotangents: (directions, observations, outputs).
    """

    def compute_row_vjp(row_tensors: list[Tensor], directions: Tensor) -> dict[str, Tensor]:
        remaining = iter(row_tensors)
        row = map_tensors(lambda _: next(remaining)[None], x)
        primals = {name: parameters[name] for name in names}
        vjp = torch.func.vjp(lambda values: forward({**parameters, **values}, row), primals)[1]
        return torch.vmap(vjp)(directions)[0]

    by_row = cotangents.unflatten(1, (count_rows(x), -1))
    return torch.vmap(compute_row_vjp, in_dims=(0, 1), out_dims=1)(list_tensors(x), by_row)


def compute_row_vjps_by_loop(
    forward: Forward, parameters: Parameters, names: list[str], x: Inputs, cotangents: Tensor
) -> dict[str, Tensor]:
    """Return the result of `compute_row_vjps_by_vmap` for a module that `vmap` cannot run."""
    leaves = {name: parameters[name].detach().requires_grad_() for name in names}
    by_row = cotangents.unflatten(1, (count_rows(x), -1))
    vjps = {name: cotangents.new_empty(by_row.shape[:2] + leaves[name].shape) for name in names}
    for index, row in enumerate(iter_chunks(x, 1)):
        with torch.enable_grad():
            outputs = forward({**parameters, **leaves}, row)
        for direction, cotangent in enumerate(by_row[:, index]):
            gradients = compute_vjp(outputs, list(leaves.values()), cotangent)
            for name, gradient in zip(names, gradients, strict=True):
                vjps[name][direction, index] = gradient
    return vjps
