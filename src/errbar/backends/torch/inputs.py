"""Module inputs: a tensor, or a tuple or dict of tensors, with rows along the first axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from errbar.backends.torch.graphs import GraphInputs, has_graph_structure, is_graph_object
from errbar.errors import ErrbarError
from errbar.utils.batching import count_rows, split_into_chunks, take_rows

Inputs: TypeAlias = Tensor | tuple[Any, ...] | dict[str, Any] | GraphInputs
InputsLike: TypeAlias = Tensor | ArrayLike | Sequence[Any] | Mapping[str, Any] | GraphInputs
"""What `as_inputs` converts to `Inputs`."""

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor in `tree`. A bare tensor skips pytree's 15 µs overhead."""
    return function(tree) if isinstance(tree, Tensor) else tree_map_only(Tensor, function, tree)


def list_tensors(x: Inputs) -> list[Tensor]:
    """Return the tensor leaves of `x`, in order."""
    return [leaf for leaf in tree_leaves(x) if isinstance(leaf, Tensor)]


def iter_chunks(tree: Any, chunk_size: int) -> Iterator[Any]:
    """Yield views of consecutive rows of `tree`, at most `chunk_size` in each."""
    return (take_rows(tree, rows) for rows in split_into_chunks(count_rows(tree), chunk_size))


def as_tensor(values: Tensor | ArrayLike, name: str) -> Tensor:
    """Convert `values`, sharing memory if possible. `name` identifies them in the error message."""
    if isinstance(values, Tensor):
        # Autograd cannot save a tensor that was created in inference mode.
        return values.clone() if values.is_inference() else values
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError):
        raise ErrbarError(f"The {name} must be a numeric tensor or array.") from None


def as_inputs(x: InputsLike, dtype: torch.dtype) -> Inputs:
    """Convert the arrays in `x` to tensors, cast floats to `dtype`, and check the row counts."""
    if isinstance(x, GraphInputs):
        return GraphInputs(_convert_leaves(x.values, dtype), x.template)
    if is_graph_object(x):
        attributes = cast(Any, x).to_dict().items()
        tensors = {name: value for name, value in attributes if isinstance(value, Tensor)}
        return GraphInputs(_convert_leaves(tensors, dtype), x)
    inputs = _convert_leaves(x, dtype)
    if has_graph_structure(inputs):
        return GraphInputs(inputs)
    shapes = [tuple(tensor.shape) for tensor in list_tensors(inputs)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ErrbarError(f"Every input needs one entry per row, but the shapes are {shapes}.")
    return inputs


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Return the inputs of `batch`, and its targets or None, both unconverted."""
    if is_graph_object(batch):
        return batch, getattr(batch, "y", None)
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if not (isinstance(batch, tuple | list) and batch):
        return batch, None
    return batch[0] if len(batch) <= 2 else tuple(batch[:-1]), batch[-1] if batch[1:] else None


def unpack_batch(batch: object, dtype: torch.dtype) -> tuple[Inputs, Tensor]:
    """Return the inputs of `batch` in `dtype`, and its float64 CPU targets, (rows, ...)."""
    x, y = split_batch(batch)
    if y is None:
        keys = ", ".join(TARGET_KEYS)
        raise ErrbarError(f"Each batch must be (inputs, targets), or a dict with a key in: {keys}.")
    x, y = map_tensors(Tensor.detach, as_inputs(x, dtype)), as_tensor(y, "targets")
    is_graph = isinstance(x, GraphInputs)
    if y.ndim == 0 or not (is_graph or len(y) == count_rows(x)):
        raise ErrbarError(f"The targets have shape {tuple(y.shape)} for {count_rows(x):,} rows.")
    y = (y if y.ndim > 1 else y[:, None]).detach().cpu().double()
    return x, y[None] if is_graph else y


def _convert_leaves(x: Any, dtype: torch.dtype) -> Any:
    """Unlike `tree_map`, traverse any `Mapping`, and treat a list of numbers as one array."""
    if isinstance(x, Mapping):
        return {key: _convert_leaves(value, dtype) for key, value in x.items()}
    if isinstance(x, tuple) or (isinstance(x, list) and x and isinstance(x[0], Tensor)):
        return tuple(_convert_leaves(value, dtype) for value in x)
    if x is None or isinstance(x, bool | int | float | str):
        return x
    tensor = as_tensor(x, "inputs")
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
