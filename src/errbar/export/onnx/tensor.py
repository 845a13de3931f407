"""A symbolic array that records numpy operations as graph nodes.

numpy dispatches its ufuncs and functions to `Tensor`, and `__array_namespace__` is numpy itself. So
code that neither converts its arguments to arrays nor branches on their values runs unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from errbar.export.onnx.graph import ROWS, Node, get_element_type

Shape = tuple[int, ...]

IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The traced version of each supported numpy function and ufunc."""


class TracingError(Exception):
    """The traced code uses an operation that has no ONNX form. The message names it."""


class Tensor(NDArrayOperatorsMixin):
    """The value `node`, in a graph whose row count is the int64 vector `row_count` of length 1."""

    def __init__(self, node: Node, row_count: Node) -> None:
        self.node, self.row_count = node, row_count

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    device = "cpu"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TracingError("a branch on the values of a row")

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TracingError("a computation outside numpy")

    def __array_namespace__(self, api_version: str | None = None) -> ModuleType:
        return np

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in IMPLEMENTATIONS:
            raise TracingError(f"numpy.{function.__name__}")
        return IMPLEMENTATIONS[function](*arguments, **options)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        # An augmented assignment rebinds its name, so the result need not be written to an array.
        if method != "__call__" or options or not (out is None or out is operands[0]):
            raise TracingError(f"numpy.{ufunc.__name__} with a method or options")
        result = self.__array_function__(ufunc, (), operands, {})
        if isinstance(out, Tensor):
            out.node = result.astype(out.dtype).node
            return out
        return result

    def __getitem__(self, key: Any) -> Tensor:
        items = self._expand_key(key)
        is_array = [not (i is None or isinstance(i, slice)) and np.ndim(i) > 0 for i in items]
        if sum(is_array) > 1:
            raise TracingError("an index with several arrays")
        result, shape, axis = self, list[int](), 0
        for item in items:
            if item is None:
                shape.append(1)
                continue
            size = self.shape[axis]
            if not (isinstance(item, slice) and item.indices(size) == (0, size, 1)):
                if is_dynamic(size):
                    raise TracingError("a selection of rows")
                indices = np.arange(size)[item]
                result = take_indices(result, np.ravel(indices), axis)
                shape += np.shape(indices)
            else:
                shape.append(size)
            axis += 1
        return result.reshape(shape)

    def __setitem__(self, key: Any, values: Any) -> None:
        *leading, last = self._expand_key(key)
        if not isinstance(last, slice) or any(item != slice(None) for item in leading):
            raise TracingError("an assignment to anything but a slice of the last axis")
        start, stop, _ = last.indices(self.shape[-1])
        values = convert_operand(values, self.dtype, self)
        middle = broadcast_to(values, (*self.shape[:-1], stop - start))
        self.node = concatenate([self[..., :start], middle, self[..., stop:]], -1).node

    def _expand_key(self, key: Any) -> list[Any]:
        """Return the items of `key`, with a slice for each axis that it omits."""
        items = list(key) if isinstance(key, tuple) else [key]
        position = next((i for i, item in enumerate(items) if item is ...), len(items))
        omitted_count = self.ndim - sum(item is not None and item is not ... for item in items)
        return [*items[:position], *[slice(None)] * omitted_count, *items[position + 1 :]]

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Tensor:
        if np.dtype(dtype) == self.dtype:
            return self.copy()
        return apply_operator("Cast", [self], self.shape, dtype, to=get_element_type(dtype))

    def copy(self) -> Tensor:
        return Tensor(self.node, self.row_count)

    def reshape(self, *sizes: Any) -> Tensor:
        requested = np.ravel(sizes).astype(int).tolist()
        remainder = math.prod(self.shape) // max(abs(math.prod(requested)), 1)
        shape = tuple(remainder if size == -1 else size for size in requested)
        node = self.node.inputs[0] if self.node.operator == "Reshape" else self.node
        if shape == node.shape:
            return Tensor(node, self.row_count)
        target = np.array([-1 if is_dynamic(size) else size for size in shape], np.int64)
        return apply_operator(
            "Reshape", [Tensor(node, self.row_count), target], shape, allowzero=int(0 in shape)
        )

    def transpose(self, *axes: Any) -> Tensor:
        order = np.ravel(axes).astype(int) % self.ndim if axes else np.arange(self.ndim)[::-1]
        shape, node = tuple(self.shape[axis] for axis in order), self.node
        if node.operator == "Transpose":
            node, order = node.inputs[0], np.array(node.attributes["perm"])[order]
        source, moved = Tensor(node, self.row_count), [a for a in order if node.shape[a] != 1]
        if moved == sorted(moved):
            return source.reshape(shape)
        return apply_operator("Transpose", [source], shape, perm=order.tolist())

    def swapaxes(self, first: int, second: int) -> Tensor:
        order = np.arange(self.ndim)
        order[[first, second]] = order[[second, first]]
        return self.transpose(order)

    def _call_function(
        self, function: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        return function(self, *arguments, **options)

    any = partialmethod(_call_function, np.any)
    clip = partialmethod(_call_function, np.clip)
    cumsum = partialmethod(_call_function, np.cumsum)
    max = partialmethod(_call_function, np.max)
    mean = partialmethod(_call_function, np.mean)
    squeeze = partialmethod(_call_function, np.squeeze)
    sum = partialmethod(_call_function, np.sum)
    var = partialmethod(_call_function, np.var)


def is_dynamic(size: int) -> bool:
    """Return whether the axis length `size` depends on the row count."""
    return size > 0 and size % ROWS == 0


def find_tensor(operands: Sequence[Any]) -> Tensor:
    return next(operand for operand in operands if isinstance(operand, Tensor))


def apply_operator(
    operator: str, operands: Sequence[Any], shape: Shape, dtype: Any = None, **attributes: Any
) -> Tensor:
    """Record `operator` on tensors and constants. `dtype` defaults to that of the first tensor."""
    first = find_tensor(operands)
    nodes = (
        each.node if isinstance(each, Tensor) else Node.create_constant(each) for each in operands
    )
    dtype = first.dtype if dtype is None else np.dtype(dtype)
    return Tensor(Node(operator, tuple(nodes), attributes, tuple(shape), dtype), first.row_count)


def convert_operand(operand: Any, dtype: Any, other: Tensor) -> Tensor:
    """Return the tensor or constant `operand` as a tensor of `dtype` in the graph of `other`."""
    if isinstance(operand, Tensor):
        return operand.astype(dtype)
    array = np.asarray(operand, dtype)
    row = array[tuple(slice(1 if is_dynamic(size) else None) for size in array.shape)]
    if row.shape != array.shape and (row != array).any():
        raise TracingError("a constant that depends on the row's index")
    return broadcast_to(Tensor(Node.create_constant(row), other.row_count), array.shape)


def promote_operands(operands: Sequence[Any]) -> list[Tensor]:
    """Return `operands` as tensors of their common dtype, by numpy's rules."""
    dtypes = (each if np.isscalar(each) else getattr(each, "dtype", float) for each in operands)
    dtype, other = np.result_type(*dtypes), find_tensor(operands)
    return [convert_operand(each, dtype, other) for each in operands]


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    row_count = Tensor(x.row_count, x.row_count)
    sizes = [row_count * (n // ROWS) if is_dynamic(n) else np.array([n]) for n in shape]
    target = concatenate(sizes) if any(map(is_dynamic, shape)) else np.array(shape, np.int64)
    return apply_operator("Expand", [x, target], tuple(shape))


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    tensors = promote_operands(arrays)
    tensors = [each for each in tensors if each.shape[axis]] or tensors[:1]
    shape = list(tensors[0].shape)
    shape[axis] = sum(each.shape[axis] for each in tensors)
    if len(tensors) == 1:
        return tensors[0]
    return apply_operator("Concat", tensors, tuple(shape), axis=axis)


def take_indices(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """Trace `np.take`; either `x` or `indices` may be constant."""
    axis %= x.ndim
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, np.ndarray) and indices.ndim == 1:
        if np.array_equal(indices, np.arange(x.shape[axis])):
            return x
        if len(indices) and indices[0] >= 0 and (np.diff(indices) == 1).all():
            return apply_operator("Slice", [x, indices[:1], indices[-1:] + 1, [axis]], shape)
    return apply_operator("Gather", [x, indices], shape, x.dtype, axis=axis)


def expand_rows(x: Tensor) -> Tensor:
    """Return the optional input `x` as (rows,), although its default has one element."""
    return apply_operator("Expand", [x, Tensor(x.row_count, x.row_count)], x.shape)
