"""Elementwise rules that run on numpy arrays and tensors, and compile to one SIMD loop."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from errbar.jit.simd import vector
from errbar.jit.simd.vector import INT32, INT64, SimdVector

Rule = Callable[..., Any]


def fused(*, writes: int = 0, updates: int = 0, interleave: int = 1) -> Callable[[Rule], Rule]:
    """Return a decorator that converts a pure elementwise formula to an in-place function.

    The function takes the output arrays, then the updated arrays, then other arrays and scalars.
    The formula receives all but the outputs. It returns the outputs, then the updated values; any
    further results are summed and returned as scalars, on the arrays' device. Arrays are
    contiguous, have one float dtype, and are at least as long as the first argument.

    Args:
        writes: The number of arrays that are only written; 0 by default.
        updates: The number of arrays that are read and overwritten; 0 by default.
        interleave: The registers per operand in one iteration, a power of two; 1 by default. More
            hide the latency of a long chain of dependent instructions, and lengthen the code.
    """
    stored_count = writes + updates

    def decorator(rule: Rule) -> Rule:
        def evaluate_rule(arguments: Sequence[Any]) -> tuple[Any, ...]:
            results = rule(*arguments[writes:])
            return results if isinstance(results, tuple) else (results,)

        @wraps(rule)
        def apply_rule(*arguments: Any) -> Any:
            results = evaluate_rule(arguments)
            sums = [result.sum() for result in results[stored_count:]]
            for array, result in zip(arguments[:stored_count], results, strict=False):
                array[...] = result
            return sums[0] if len(sums) == 1 else tuple(sums) or None

        @type_callable(apply_rule)
        def create_typer(context: Any) -> Callable[..., Any]:
            def infer_result_type(*arguments: Any) -> Any:
                arrays = [array for array in arguments if isinstance(array, types.Array)]
                dtype = arguments[0].dtype
                if any(array.dtype != dtype or array.layout != "C" for array in arrays):
                    return None
                sum_count = _count_results(evaluate_rule, len(arguments)) - stored_count
                if sum_count > 1:
                    return types.UniTuple(types.float64, sum_count)
                return types.float64 if sum_count else types.none

            # numba would pack `*arguments` into one tuple, so declare each parameter.
            names = [f"out{i}" for i in range(writes)] + list(inspect.signature(rule).parameters)
            parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
            setattr(infer_result_type, "__signature__", inspect.Signature(parameters))  # noqa: B010
            return infer_result_type

        @lower_builtin(apply_rule, types.VarArg(types.Any))
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            settings = evaluate_rule, stored_count, interleave
            sums = _emit_loop(context, builder, signature.args, values, *settings)
            if len(sums) > 1:
                return context.make_tuple(builder, signature.return_type, sums)
            return sums[0] if sums else context.get_dummy_value()

        return apply_rule

    return decorator


def _count_results(evaluate_rule: Rule, argument_count: int) -> int:
    """Count the results of `evaluate_rule` by tracing it into a discarded LLVM function."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "probe")
    builder = ir.IRBuilder(function.append_basic_block())
    one = SimdVector(builder, vector.create_constant(vector.get_vector_type(ir.DoubleType()), 1.0))
    return len(evaluate_rule([one] * argument_count))


def _emit_loop(
    context: Any,
    builder: ir.IRBuilder,
    argument_types: Any,
    values: Any,
    evaluate_rule: Rule,
    stored_count: int,
    interleave: int,
) -> list[ir.Value]:
    """Emit a loop over full vectors and one masked remainder, and return the sums."""
    dtype = argument_types[0].dtype
    element = context.get_value_type(dtype)
    width = interleave * vector.get_vector_type(element).count
    vector_type = ir.VectorType(element, width)

    def create_operand(value_type: Any, value: ir.Value) -> Any:
        if isinstance(value_type, types.Array):
            return context.make_array(value_type)(context, builder, value)
        scalar = context.cast(builder, value, value_type, dtype)
        return SimdVector(builder, vector.broadcast_scalar(builder, scalar, width))

    operands = list(map(create_operand, argument_types, values))
    zero = vector.create_constant(vector_type, 0)
    sum_count = _count_results(evaluate_rule, len(operands)) - stored_count
    totals = [cgutils.alloca_once_value(builder, zero) for _ in range(sum_count)]

    def load_operand(operand: Any, index: ir.Value, mask: ir.Value | None) -> SimdVector:
        if isinstance(operand, SimdVector):
            return operand
        address = builder.gep(operand.data, [index])
        return SimdVector(builder, vector.load_vector(builder, vector_type, address, mask))

    def emit_body(index: ir.Value, mask: ir.Value | None) -> None:
        results = evaluate_rule([load_operand(operand, index, mask) for operand in operands])
        results = [SimdVector(builder, zero).to_vector(result).value for result in results]
        for array, result in zip(operands[:stored_count], results, strict=False):
            vector.store_vector(builder, result, builder.gep(array.data, [index]), mask)
        for total, result in zip(totals, results[stored_count:], strict=True):
            term = result if mask is None else builder.select(mask, result, zero)
            builder.store(builder.fadd(builder.load(total), term), total)

    length = operands[0].nitems
    full_length = builder.and_(length, INT64(-width))
    with cgutils.for_range_slice(builder, INT64(0), full_length, INT64(width)) as (index, _):
        emit_body(index, None)
    with builder.if_then(builder.icmp_signed("<", full_length, length)):
        remainder = builder.sub(length, full_length)
        emit_body(full_length, vector.create_prefix_mask(builder, remainder, width))
    sums = [_sum_elements(builder, builder.load(total)) for total in totals]
    return [context.cast(builder, value, dtype, types.float64) for value in sums]


def _sum_elements(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    count = value.type.count
    for level in range(count.bit_length() - 1):
        partners = [index ^ (1 << level) for index in range(count)]
        permutation = ir.Constant(ir.VectorType(INT32, count), partners)
        value = builder.fadd(value, builder.shuffle_vector(value, value, permutation))
    return builder.extract_element(value, INT32(0))


@fused(writes=1)
def copy_values(value: Any) -> Any:
    """Copy the second array to the first. numba's slice assignment would allocate."""
    return value


@fused(updates=1)
def add_values(total: Any, value: Any) -> Any:
    """Add `value`, an array or a scalar, to the array `total`."""
    return total + value
