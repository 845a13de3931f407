"""The traced versions of numpy's functions, and control flow. Importing this registers them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from errbar.export.onnx.graph import ROWS, Node, Subgraph
from errbar.export.onnx.tensor import (
    IMPLEMENTATIONS,
    Tensor,
    TracingError,
    apply_operator,
    broadcast_to,
    concatenate,
    convert_operand,
    find_tensor,
    promote_operands,
    take_indices,
)

ARITHMETIC_OPERATORS = {
    np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.negative: "Neg", np.absolute: "Abs",
    np.maximum: "Max", np.minimum: "Min", np.floor: "Floor", np.ceil: "Ceil", np.sign: "Sign",
    np.bitwise_and: "And", np.bitwise_or: "Or", np.invert: "Not",
}  # fmt: skip
FLOAT_OPERATORS = {
    np.divide: "Div", np.sqrt: "Sqrt", np.exp: "Exp", np.log: "Log", np.tanh: "Tanh",
    np.sin: "Sin", np.cos: "Cos",
}  # fmt: skip
PREDICATE_OPERATORS = {
    np.less: "Less", np.less_equal: "LessOrEqual", np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual", np.equal: "Equal", np.isnan: "IsNaN", np.isinf: "IsInf",
}  # fmt: skip


def create_inputs(dtypes: Sequence[Any]) -> list[Any]:
    """Return a tensor (rows,) for each of `dtypes`. The first one gives the row count."""
    nodes = [Node.create_parameter((ROWS,), dtype) for dtype in dtypes]
    row_count = Node("Shape", (nodes[0],), {}, (1,), np.dtype(np.int64))
    return [Tensor(node, row_count) for node in nodes]


def apply_elementwise(operator: str, *operands: Any, dtype: Any = None) -> Any:
    """Record the ONNX `operator` on broadcast `operands`, whose common dtype is the default."""
    tensors = promote_operands(operands)
    return apply_operator(
        operator, tensors, np.broadcast_shapes(*(t.shape for t in tensors)), dtype
    )


def look_up_labels(labels: Any, codes: dict[str, int], default: int) -> Any:
    """Return the int64 code of each string in `labels`, or `default` if it is not in `codes`."""
    table = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
    operator = "ai.onnx.ml.LabelEncoder"
    return apply_operator(
        operator, [labels], labels.shape, np.int64, default_int64=default, **table
    )


def select_branch(
    condition: Any, if_true: Callable[[], Sequence[Any]], if_false: Callable[[], Sequence[Any]]
) -> list[Any]:
    """Return the results of one function, chosen by the scalar `condition` when the graph runs."""
    branches = {}
    for name, function in {"then_branch": if_true, "else_branch": if_false}.items():
        start = Node.create_constant(0)
        branches[name] = Subgraph(start, (), [result.node for result in function()])
    node = apply_operator("If", [condition], (), **branches)
    return _get_results(node, branches["then_branch"].results)


def iterate_while(
    step: Callable[..., tuple[Any, ...]], state: Sequence[Any], max_count: int
) -> list[Any]:
    """Repeat `condition, *state = step(*state)` while `condition`, at most `max_count` times."""
    counters = [Node.create_parameter((), dtype) for dtype in (np.int64, bool)]
    variables = [Node.create_parameter(each.shape, each.dtype) for each in state]
    results = step(*(Tensor(node, state[0].row_count) for node in variables))
    body = Subgraph(counters[0], [*counters, *variables], [each.node for each in results])
    node = apply_operator("Loop", [np.int64(max_count), np.True_, *state], (), body=body)
    return _get_results(node, variables)


def _get_results(node: Tensor, templates: Sequence[Node]) -> list[Tensor]:
    return [
        apply_operator("Result", [node], template.shape, template.dtype, index=index)
        for index, template in enumerate(templates)
    ]


def _convert_to_float(x: Any) -> Any:
    return x.astype(float) if isinstance(x, Tensor) and x.dtype.kind != "f" else x


def _apply_float_operator(operator: str, *operands: Any) -> Tensor:
    return apply_elementwise(operator, *map(_convert_to_float, operands))


def _raise_to_power(base: Any, exponent: Any) -> Tensor:
    if np.isscalar(exponent) and exponent in (2, 0.5):
        return base * base if exponent == 2 else np.sqrt(base)
    return _apply_float_operator("Pow", base, exponent)


def _compute_log1p(x: Any) -> Tensor:
    """Correct log(1 + x) to first order for the rounding error of the sum."""
    total = 1 + x
    return np.log(total) - (total - 1 - x) / total


def _compute_expm1(x: Any) -> Tensor:
    return _select_values(abs(x) < 1e-5, x * (1 + 0.5 * x), np.exp(x) - 1)


def _add_exponentials(first: Any, second: Any) -> Tensor:
    return np.maximum(first, second) + np.log(1 + np.exp(-abs(first - second)))


def _select_values(condition: Any, first: Any, second: Any) -> Any:
    if not isinstance(condition, Tensor) and np.size(condition) == 1:
        chosen, other = promote_operands([first, second])[:: 1 if np.all(condition) else -1]
        return broadcast_to(
            chosen, np.broadcast_shapes(chosen.shape, other.shape, np.shape(condition))
        )
    other = find_tensor([condition, first, second])
    dtype = np.result_type(*(getattr(each, "dtype", each) for each in (first, second)))
    operands = [convert_operand(condition, bool, other)]
    operands += [convert_operand(each, dtype, other) for each in (first, second)]
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return apply_operator("Where", operands, shape, dtype)


def _clip_values(x: Any, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _reduce_axes(
    operator: str, x: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    x = x.astype(dtype or (np.int64 if x.dtype == bool else x.dtype))
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    shape = tuple(1 if index in axes else size for index, size in enumerate(x.shape))
    if shape != x.shape:
        x = apply_operator(operator, [x, np.array(axes, np.int64)], shape)
    return x if keepdims else x.reshape([n for index, n in enumerate(shape) if index not in axes])


def _compute_variance(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return np.mean((x - np.mean(x, axis=axis, keepdims=True)) ** 2, axis=axis, keepdims=keepdims)


def _accumulate_sum(x: Tensor, axis: int) -> Tensor:
    return apply_operator("CumSum", [x, np.int64(axis)], x.shape)


def _multiply_matrices(first: Any, second: Any) -> Tensor:
    left, right = promote_operands([first, second])
    if right.ndim == 1:
        return _multiply_matrices(left, second[:, None])[..., 0]
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return apply_operator("MatMul", [left, right], (*batch, *left.shape[-2:-1], right.shape[-1]))


def _contract_last_axes(subscripts: str, first: Any, second: Any) -> Tensor:
    """Trace an `einsum` of the form "...ab,...ab->..."."""
    labels = subscripts.partition(",")[0]
    if subscripts != f"{labels},{labels}->..." or not labels.startswith("..."):
        raise TracingError(f"numpy.einsum({subscripts!r})")
    return np.sum(first * second, axis=tuple(range(3 - len(labels), 0)))


def _factorize_cholesky(matrices: Any) -> Tensor:
    columns, size = [], matrices.shape[-1]
    for index in range(size):
        column = matrices[..., index] * (np.arange(size) >= index)
        columns.append(column := column / np.sqrt(column[..., index, None]))
        matrices = matrices - column[..., None] * column[..., None, :]
    return _stack_arrays(columns, axis=-1)


def _insert_axis(x: Any, axis: int) -> Any:
    return x.reshape(np.insert(x.shape, axis % (x.ndim + 1), 1))


def _stack_arrays(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    return concatenate([_insert_axis(each, axis) for each in promote_operands(arrays)], axis)


def _unstack_array(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(x[(slice(None),) * (axis % x.ndim) + (i,)] for i in range(x.shape[axis]))


def _move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    others = np.delete(np.arange(x.ndim), source)
    return x.transpose(np.insert(others, destination % x.ndim, source))


def _fill_like(x: Tensor, value: float) -> Tensor:
    return broadcast_to(convert_operand(value, x.dtype, x), x.shape)


for _ufunc, _operator in ARITHMETIC_OPERATORS.items():
    IMPLEMENTATIONS[_ufunc] = partial(apply_elementwise, _operator)
for _ufunc, _operator in FLOAT_OPERATORS.items():
    IMPLEMENTATIONS[_ufunc] = partial(_apply_float_operator, _operator)
for _ufunc, _operator in PREDICATE_OPERATORS.items():
    IMPLEMENTATIONS[_ufunc] = partial(apply_elementwise, _operator, dtype=bool)
IMPLEMENTATIONS |= {
    np.not_equal: lambda a, b: ~np.equal(a, b),
    np.power: _raise_to_power,
    np.square: lambda x: x * x,
    np.log1p: _compute_log1p,
    np.expm1: _compute_expm1,
    np.logaddexp: _add_exponentials,
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.arcsinh: lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)),
    np.remainder: lambda a, b: a - np.floor(a / b) * b,
    np.matmul: _multiply_matrices,
    np.where: _select_values,
    np.clip: _clip_values,
    np.sum: partial(_reduce_axes, "ReduceSum"),
    np.mean: partial(_reduce_axes, "ReduceMean"),
    np.max: partial(_reduce_axes, "ReduceMax"),
    np.any: lambda x, axis=None: np.sum(x != 0 if x.dtype != bool else x, axis=axis) > 0,
    np.var: _compute_variance,
    np.cumsum: _accumulate_sum,
    np.cumulative_sum: _accumulate_sum,
    np.einsum: _contract_last_axes,
    np.linalg.cholesky: _factorize_cholesky,
    np.concatenate: concatenate,
    np.stack: _stack_arrays,
    np.unstack: _unstack_array,
    np.moveaxis: _move_axis,
    np.transpose: Tensor.transpose,
    np.squeeze: lambda x, axis: x.reshape(np.delete(x.shape, axis)),
    np.reshape: Tensor.reshape,
    np.astype: Tensor.astype,
    np.broadcast_to: broadcast_to,
    np.take: take_indices,
    np.zeros_like: partial(_fill_like, value=0),
    np.ones_like: partial(_fill_like, value=1),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
}
