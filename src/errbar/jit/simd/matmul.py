"""Matrix multiplication for matrices of a few dozen to a few hundred rows.

At that size a BLAS call spends longer on dispatch and packing than on arithmetic. The result is
computed in *tiles*, whose accumulators fit in registers; a *panel* is a column of tiles. At an edge
of the result, a tile's row and column indices are clamped, so it computes some elements twice.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from errbar.jit.simd import vector
from errbar.jit.simd.codegen import call_routine, emit_minimum, get_address, intrinsic
from errbar.jit.simd.matrices import unpack_arrays
from errbar.jit.simd.vector import INT64, REGISTER_BYTES, SimdVector

TILE_HEIGHTS = (8, 8, 4, 4) if REGISTER_BYTES == 64 else (8, 4, 4)
"""The height of a tile that is 1, 2, ... vectors wide."""
ROW_TILE_WIDTH = 4
"""The width in vectors of the one-row tile, which computes a single remaining row."""
L1_CACHE_BYTES = 2**15
CONFLICT_STRIDE_BYTES = 256
"""Rows whose stride is a multiple of this map to at most half of the L1 cache's sets."""
MAX_PACKED_DEPTH = 512
MIN_PACKED_ROW_COUNT = 32


class _Operands(NamedTuple):
    """The addresses, sizes and strides of out = left @ right, counted in elements."""

    out: ir.Value
    left: ir.Value
    right: ir.Value
    row_count: ir.Value
    column_count: ir.Value
    depth: ir.Value
    out_stride: ir.Value
    left_row_stride: ir.Value
    left_column_stride: ir.Value
    right_stride: ir.Value


@intrinsic
def matmul(typing_context: Any, out: Any, left: Any, right: Any) -> Any:
    """Write left @ right to `out`. `left` has any strides; `right` is padded and may be larger."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        arrays = unpack_arrays(context, builder, signature, values)
        (c, c_shape, c_strides), (a, a_shape, a_strides), (b, _, b_strides) = arrays
        arguments = [c, a, b, *c_shape, a_shape[1], c_strides[0], *a_strides, b_strides[0]]
        call_routine(builder, _emit_matmul, context.get_value_type(out.dtype), arguments)
        return context.get_dummy_value()

    return types.none(out, left, right), codegen


def _emit_matmul(builder: ir.IRBuilder, element: ir.Type, *parameters: ir.Value) -> None:
    """Split the columns into panels of nearly equal width, because a narrow panel is slow."""
    operands, vector_type = _Operands(*parameters), vector.get_vector_type(element)

    def divide_up(numerator: ir.Value, denominator: ir.Value) -> ir.Value:
        return builder.udiv(builder.add(numerator, builder.sub(denominator, INT64(1))), denominator)

    vector_count = divide_up(operands.column_count, INT64(vector_type.count))
    is_row_left = builder.and_(
        builder.icmp_signed("==", builder.and_(operands.row_count, INT64(3)), INT64(1)),
        builder.icmp_signed(">", vector_count, INT64(1)),
    )
    with builder.if_then(is_row_left):
        last_row, step = builder.sub(operands.row_count, INT64(1)), INT64(ROW_TILE_WIDTH)
        with cgutils.for_range_slice(builder, INT64(0), vector_count, step) as (first, _):
            columns = _get_columns(builder, vector_type, operands, first, ROW_TILE_WIDTH)
            _emit_tile(builder, vector_type, operands, [last_row], columns, columns)
    row_count = builder.sub(operands.row_count, builder.zext(is_row_left, INT64))
    operands = operands._replace(row_count=row_count)

    buffer = cgutils.alloca_once(builder, vector_type, MAX_PACKED_DEPTH * len(TILE_HEIGHTS))
    buffer.align = 64
    panel_count = divide_up(vector_count, INT64(len(TILE_HEIGHTS)))
    next_vector = cgutils.alloca_once_value(builder, INT64(0))
    with cgutils.for_range(builder, panel_count) as panel:
        first = builder.load(next_vector)
        width = divide_up(builder.sub(vector_count, first), builder.sub(panel_count, panel.index))
        builder.store(builder.add(first, width), next_vector)
        for vectors in range(1, len(TILE_HEIGHTS) + 1):
            with builder.if_then(builder.icmp_signed("==", width, INT64(vectors))):
                columns = _get_columns(builder, vector_type, operands, first, vectors)
                _emit_panel(builder, vector_type, operands, columns, buffer)


def _get_columns(
    builder: ir.IRBuilder,
    vector_type: ir.VectorType,
    operands: _Operands,
    first_vector: ir.Value,
    width: int,
) -> list[ir.Value]:
    """Return the first column of `width` vectors. Overlapping the last two avoids masked stores."""
    count = INT64(vector_type.count)
    last = builder.sub(operands.column_count, emit_minimum(builder, operands.column_count, count))
    starts = (builder.mul(builder.add(first_vector, INT64(j)), count) for j in range(width))
    return [emit_minimum(builder, start, last) for start in starts]


def _emit_panel(
    builder: ir.IRBuilder,
    vector_type: ir.VectorType,
    operands: _Operands,
    columns: Sequence[ir.Value],
    buffer: ir.Value,
) -> None:
    right_columns = columns
    if len(columns) > 1:
        operands, right_columns = _pack_panel(builder, vector_type, operands, columns, buffer)
    height, last = TILE_HEIGHTS[len(columns) - 1], builder.sub(operands.row_count, INT64(1))
    with cgutils.for_range_slice(builder, INT64(0), operands.row_count, INT64(height)) as (top, _):
        rows = [emit_minimum(builder, builder.add(top, INT64(i)), last) for i in range(height)]
        _emit_tile(builder, vector_type, operands, rows, columns, right_columns)


def _pack_panel(
    builder: ir.IRBuilder,
    vector_type: ir.VectorType,
    operands: _Operands,
    columns: Sequence[ir.Value],
    buffer: ir.Value,
) -> tuple[_Operands, list[ir.Value]]:
    """Copy the `columns` of `right` to `buffer` if their rows would conflict in the L1 cache.

    Returns:
        `operands` and `columns`, which refer to the copy if one is made.
    """
    right, stride, depth = operands.right, operands.right_stride, operands.depth
    stride_bytes = builder.mul(stride, INT64(REGISTER_BYTES // vector_type.count))
    conditions = (
        builder.icmp_signed(
            "==", builder.urem(stride_bytes, INT64(CONFLICT_STRIDE_BYTES)), INT64(0)
        ),
        builder.icmp_signed(">", builder.mul(depth, stride_bytes), INT64(L1_CACHE_BYTES)),
        builder.icmp_signed("<=", depth, INT64(MAX_PACKED_DEPTH)),
        builder.icmp_signed(">=", operands.row_count, INT64(MIN_PACKED_ROW_COUNT)),
    )
    is_packed = reduce(builder.and_, conditions)
    packed = builder.bitcast(buffer, right.type)
    packed_stride = INT64(len(columns) * vector_type.count)
    offsets = [INT64(j * vector_type.count) for j in range(len(columns))]
    with builder.if_then(is_packed), cgutils.for_range(builder, depth) as loop:
        for column, offset in zip(columns, offsets, strict=True):
            source = get_address(builder, right, loop.index, stride, column)
            target = get_address(builder, packed, loop.index, packed_stride, offset)
            vector.store_vector(builder, vector.load_vector(builder, vector_type, source), target)
    select = partial(builder.select, is_packed)
    operands = operands._replace(
        right=select(packed, right), right_stride=select(packed_stride, stride)
    )
    return operands, list(map(select, offsets, columns))


def _emit_tile(
    builder: ir.IRBuilder,
    vector_type: ir.VectorType,
    operands: _Operands,
    rows: Sequence[ir.Value],
    columns: Sequence[ir.Value],
    right_columns: Sequence[ir.Value],
) -> None:
    """Compute the vectors of `out` at `rows` and `columns`, from `right_columns` of `right`."""
    out, left, right, _, column_count, depth, out_stride, row_stride, step, right_stride = operands
    zero = vector.create_constant(vector_type, 0)
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
    with cgutils.for_range(builder, depth) as loop:
        addresses = (
            get_address(builder, right, loop.index, right_stride, j) for j in right_columns
        )
        rights = [vector.load_vector(builder, vector_type, address) for address in addresses]
        for row, row_sums in zip(rows, sums, strict=True):
            address = get_address(builder, left, row, row_stride, builder.mul(loop.index, step))
            value = vector.broadcast_scalar(builder, builder.load(address), vector_type.count)
            factor = SimdVector(builder, value)
            for term, total in zip(rights, row_sums, strict=True):
                updated = factor * factor.wrap_value(term) + factor.wrap_value(builder.load(total))
                builder.store(updated.value, total)

    def store_tile(mask: ir.Value | None) -> None:
        for row, row_sums in zip(rows, sums, strict=True):
            for column, total in zip(columns, row_sums, strict=True):
                address = get_address(builder, out, row, out_stride, column)
                vector.store_vector(builder, builder.load(total), address, mask)

    if len(columns) > 1:
        store_tile(None)
        return
    is_full = builder.icmp_signed(">=", column_count, INT64(vector_type.count))
    with builder.if_else(is_full) as (full, masked):
        with full:
            store_tile(None)
        with masked:
            store_tile(vector.create_prefix_mask(builder, column_count, vector_type.count))
