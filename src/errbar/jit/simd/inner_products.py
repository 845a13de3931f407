"""The product of a matrix and a transposed matrix, with SIMD vectors along both operands' rows.

This is the gradient of a layer's weights. Unlike `matmul`, it needs no transposed copy, and wastes
few vector elements when a layer's width is not a multiple of the SIMD width.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from errbar.jit.simd import vector
from errbar.jit.simd.codegen import call_routine, emit_minimum, get_address, intrinsic
from errbar.jit.simd.matrices import unpack_arrays
from errbar.jit.simd.vector import INT32, INT64, REGISTER_BYTES, SimdVector

TILE_HEIGHT, TILE_WIDTH = 4 if REGISTER_BYTES == 64 else 3, 4
"""The elements of the result that are accumulated at once, each in one register."""


@intrinsic
def write_inner_products(typing_context: Any, out: Any, left: Any, right: Any) -> Any:
    """Write left @ right.T to `out`. All are contiguous, and `left` and `right` are padded."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        (c, shape, _), (a, (_, depth), _), (b, _, _) = unpack_arrays(
            context, builder, signature, values
        )
        element = context.get_value_type(out.dtype)
        call_routine(builder, _emit_inner_products, element, [c, a, b, *shape, depth])
        return context.get_dummy_value()

    is_contiguous = out.layout == left.layout == right.layout == "C"
    return (types.none(out, left, right), codegen) if is_contiguous else None


def _emit_inner_products(builder: ir.IRBuilder, element: ir.Type, *parameters: ir.Value) -> None:
    out, left, right, row_count, column_count, depth = parameters
    vector_type, width = vector.get_vector_type(element), INT64(TILE_WIDTH)
    tiled_row_count = builder.sub(row_count, builder.urem(row_count, INT64(TILE_HEIGHT)))
    row_ranges = (INT64(0), tiled_row_count, TILE_HEIGHT), (tiled_row_count, row_count, 1)
    last_start = builder.sub(column_count, emit_minimum(builder, column_count, width))
    last_column = builder.sub(column_count, INT64(1))
    is_full = builder.icmp_signed(">=", column_count, width)
    mask = vector.create_prefix_mask(builder, column_count, TILE_WIDTH)

    def get_rows(base: ir.Value, indices: Sequence[ir.Value]) -> list[ir.Value]:
        return [get_address(builder, base, index, depth, INT64(0)) for index in indices]

    def store_rows(sums: Sequence[ir.Value], rows: Sequence[ir.Value], mask: ir.Value) -> None:
        for row, value in zip(rows, sums, strict=True):
            address = get_address(builder, out, row, column_count, first)
            vector.store_vector(builder, value, address, mask)

    with cgutils.for_range_slice(builder, INT64(0), column_count, width) as (column, _):
        first = emit_minimum(builder, column, last_start)  # The last tile overlaps its neighbor.
        columns = [builder.add(first, INT64(j)) for j in range(TILE_WIDTH)]
        rights = get_rows(right, [emit_minimum(builder, j, last_column) for j in columns])
        for start, stop, height in row_ranges:
            with cgutils.for_range_slice(builder, start, stop, INT64(height)) as (top, _):
                rows = [builder.add(top, INT64(i)) for i in range(height)]
                sums = _emit_tile(builder, vector_type, get_rows(left, rows), rights, depth)
                with builder.if_else(is_full, likely=True) as (full, masked):
                    with full:
                        store_rows(sums, rows, None)
                    with masked:
                        store_rows(sums, rows, mask)


def _emit_tile(
    builder: ir.IRBuilder,
    vector_type: ir.VectorType,
    lefts: Sequence[ir.Value],
    rights: Sequence[ir.Value],
    depth: ir.Value,
) -> list[ir.Value]:
    """Return, for each row address in `lefts`, the vector of its inner products with `rights`."""
    zero, step = vector.create_constant(vector_type, 0), INT64(vector_type.count)
    totals = [[cgutils.alloca_once_value(builder, zero) for _ in rights] for _ in lefts]
    with cgutils.for_range_slice(builder, INT64(0), depth, step) as (index, _):

        def load_operand(row: ir.Value) -> SimdVector:
            address = builder.gep(row, [index])
            return SimdVector(builder, vector.load_vector(builder, vector_type, address))

        factors = list(map(load_operand, lefts))
        for j, term in enumerate(map(load_operand, rights)):
            for factor, row_totals in zip(factors, totals, strict=True):
                updated = factor * term + term.wrap_value(builder.load(row_totals[j]))
                builder.store(updated.value, row_totals[j])
    return [_sum_each_vector(builder, list(map(builder.load, row))) for row in totals]


def _sum_each_vector(builder: ir.IRBuilder, vectors: Sequence[ir.Value]) -> ir.Value:
    """Return the sums of four `vectors` as one vector of four elements."""
    count = vectors[0].type.count

    def add_shuffles(pair: Sequence[ir.Value], order: list[int], shift: int) -> ir.Value:
        orders = order, [index + shift for index in order]
        masks = (ir.Constant(ir.VectorType(INT32, len(order)), each) for each in orders)
        return builder.fadd(*(builder.shuffle_vector(*pair, mask) for mask in masks))

    def repeat_pattern(*pattern: int) -> list[int]:
        return [start + index for start in range(0, count, 4) for index in pattern]

    # These shuffles stay within groups of four elements, which is the fastest kind on x86.
    interleaved = repeat_pattern(0, count, 1, count + 1)
    pairs = [add_shuffles(vectors[i : i + 2], interleaved, 2) for i in (0, 2)]
    total = add_shuffles(pairs, repeat_pattern(0, 1, count, count + 1), 2)
    while (half := total.type.count // 2) >= TILE_WIDTH:
        total = add_shuffles((total, total), list(range(half)), half)
    return total
