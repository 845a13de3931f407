"""Allocation and transposition. A *padded* matrix's row length is a multiple of the SIMD width."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import DTypeLike

from errbar.jit.simd import vector
from errbar.jit.simd.codegen import call_routine, emit_minimum, intrinsic
from errbar.jit.simd.vector import INT32, INT64, REGISTER_BYTES


def pad_length(length: int, dtype: DTypeLike) -> int:
    """Round `length` up to a multiple of the SIMD width for `dtype`."""
    count = REGISTER_BYTES // np.dtype(dtype).itemsize
    return -(-length // count) * count


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros aligned to 64 bytes, so that no vector load crosses a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def unpack_arrays(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Iterator:
    """Yield each array argument's address, shape and strides, the strides counted in elements."""
    for array_type, value in zip(signature.args, values, strict=True):
        array = context.make_array(array_type)(context, builder, value)
        size = INT64(array_type.dtype.bitwidth // 8)
        shape, strides = (cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides))
        yield array.data, shape, [builder.sdiv(stride, size) for stride in strides]


@intrinsic
def transpose_rows(typing_context: Any, out: Any, source: Any, rows: Any) -> Any:
    """Set out[j, i] = source[rows[i], j]. `out` is padded, with copies of source[rows[-1]]."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        arrays = unpack_arrays(context, builder, signature, values)
        (target, _, to_strides), (source_data, shape, strides), (index, (row_count,), _) = arrays
        arguments = [target, source_data, index, row_count, shape[1], to_strides[0], strides[0]]
        call_routine(builder, _emit_transpose, context.get_value_type(out.dtype), arguments)
        return context.get_dummy_value()

    return types.none(out, source, rows), codegen


def _emit_transpose(builder: ir.IRBuilder, element: ir.Type, *parameters: ir.Value) -> None:
    out, source, index, row_count, column_count, out_stride, source_stride = parameters
    vector_type = vector.get_vector_type(element)
    count, half = vector_type.count, vector_type.count // 2
    orders = [[start + i // 2 + i % 2 * count for i in range(count)] for start in (0, half)]
    shuffle_masks = [ir.Constant(ir.VectorType(INT32, count), order) for order in orders]
    with cgutils.for_range_slice(builder, INT64(0), row_count, INT64(count)) as (top, _):
        last = builder.sub(row_count, INT64(1))
        positions = [emit_minimum(builder, builder.add(top, INT64(i)), last) for i in range(count)]
        rows = [builder.load(builder.gep(index, [i])) for i in positions]
        starts = [builder.mul(row, source_stride) for row in rows]
        with cgutils.for_range_slice(builder, INT64(0), column_count, INT64(count)) as (left, _):
            mask = vector.create_prefix_mask(builder, builder.sub(column_count, left), count)
            addresses = [builder.gep(source, [builder.add(start, left)]) for start in starts]
            block = [vector.load_vector(builder, vector_type, item, mask) for item in addresses]
            # Interleaving the two halves log₂(count) times transposes a square block.
            for _ in range(count.bit_length() - 1):
                block = [
                    builder.shuffle_vector(block[i], block[i + half], order)
                    for i in range(half)
                    for order in shuffle_masks
                ]
            for i, value in enumerate(block):
                column = builder.add(left, INT64(i))
                with builder.if_then(builder.icmp_signed("<", column, column_count), likely=True):
                    offset = builder.add(builder.mul(column, out_stride), top)
                    vector.store_vector(builder, value, builder.gep(out, [offset]))
