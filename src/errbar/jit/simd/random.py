"""Vectorized SplitMix64 random numbers. The generator's `state` is an int64 array of length 1."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from errbar.jit.simd import vector
from errbar.jit.simd.codegen import call_routine, intrinsic
from errbar.jit.simd.vector import (
    INT32,
    INT64,
    SimdVector,
    create_constant,
    create_prefix_mask,
    evaluate_polynomial,
)

INCREMENT = 0x9E3779B97F4A7C15


def create_rng_state(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**63, size=1, dtype=np.int64)


def _mix_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    def create_integer(value: int) -> ir.Constant:
        is_vector = isinstance(bits.type, ir.VectorType)
        return create_constant(bits.type, value) if is_vector else INT64(value)

    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = builder.xor(bits, builder.lshr(bits, create_integer(shift)))
        bits = builder.mul(bits, create_integer(multiplier))
    return builder.xor(bits, builder.lshr(bits, create_integer(31)))


@intrinsic
def sample_uniform(typing_context: Any, state: Any) -> Any:
    """Return one uniform float64 in [0, 1), and advance `state`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        address = context.make_array(state)(context, builder, values[0]).data
        counter = builder.add(builder.load(address), INT64(INCREMENT))
        builder.store(counter, address)
        bits = builder.lshr(_mix_bits(builder, counter), INT64(11))
        return builder.fmul(builder.sitofp(bits, ir.DoubleType()), ir.DoubleType()(2.0**-53))

    return types.float64(state), codegen


def _emit_fill(
    builder: ir.IRBuilder,
    vector_type: ir.VectorType,
    transform: Callable[[SimdVector, SimdVector], tuple[SimdVector, SimdVector]],
    out: ir.Value,
    length: ir.Value,
    state: ir.Value,
) -> None:
    """Emit a loop that fills `out` with `transform(u, v)` of uniform vectors in (0, 1]."""
    count = vector_type.count
    int64_type, int32_type = ir.VectorType(INT64, count), ir.VectorType(INT32, count)
    offsets = ir.Constant(int64_type, [(i + 1) * INCREMENT % 2**64 for i in range(count)])
    current = cgutils.alloca_once_value(builder, builder.load(state))
    with cgutils.for_range_slice(builder, INT64(0), length, INT64(2 * count)) as (index, _):
        base = builder.load(current)
        builder.store(builder.add(base, INT64(count * INCREMENT % 2**64)), current)
        counters = builder.add(vector.broadcast_scalar(builder, base, count), offsets)
        bits = _mix_bits(builder, counters)
        uniforms = []
        for half in (bits, builder.lshr(bits, create_constant(int64_type, 32))):
            low = builder.trunc(half, int32_type)
            floats = builder.sitofp(builder.lshr(low, create_constant(int32_type, 1)), vector_type)
            uniforms.append(SimdVector(builder, floats) * 2.0**-31 + 2.0**-32)
        starts = [index, builder.add(index, INT64(count))]
        pairs = list(zip(starts, transform(*uniforms), strict=True))
        fits = builder.icmp_signed("<=", builder.add(index, INT64(2 * count)), length)
        with builder.if_else(fits, likely=True) as branches:
            for branch, masked in zip(branches, (False, True), strict=True):
                with branch:
                    for start, result in pairs:
                        remaining = builder.sub(length, start)
                        mask = create_prefix_mask(builder, remaining, count) if masked else None
                        vector.store_vector(builder, result.value, builder.gep(out, [start]), mask)
    builder.store(builder.load(current), state)


def _apply_box_muller(u: SimdVector, v: SimdVector) -> tuple[SimdVector, SimdVector]:
    radius = vector.sqrt(abs(-2 * vector.log(u)))
    half_angle = (v - 0.5) * math.pi
    square = half_angle * half_angle
    coefficients = vector.TRIGONOMETRIC_COEFFICIENTS[:12]
    sine = half_angle * evaluate_polynomial(square, coefficients[1::2])
    cosine = evaluate_polynomial(square, coefficients[::2])
    return radius * (1 - 2 * sine * sine), radius * 2 * sine * cosine


def _emit_normal(builder: ir.IRBuilder, element: ir.Type, *parameters: ir.Value) -> None:
    _emit_fill(builder, vector.get_vector_type(element), _apply_box_muller, *parameters)


def _emit_uniform(builder: ir.IRBuilder, element: ir.Type, *parameters: ir.Value) -> None:
    _emit_fill(builder, vector.get_vector_type(element), lambda u, v: (u, v), *parameters)


def _define_fill(emit_body: Callable[..., None], out: Any, state: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        array = context.make_array(out)(context, builder, values[0])
        state_array = context.make_array(state)(context, builder, values[1])
        element = context.get_value_type(out.dtype)
        call_routine(builder, emit_body, element, [array.data, array.nitems, state_array.data])
        return context.get_dummy_value()

    return (types.none(out, state), codegen) if out.layout == "C" else None


@intrinsic
def fill_normal(typing_context: Any, out: Any, state: Any) -> Any:
    """Fill the contiguous array `out` with standard normal samples."""
    return _define_fill(_emit_normal, out, state)


@intrinsic
def fill_uniform(typing_context: Any, out: Any, state: Any) -> Any:
    """Fill the contiguous array `out` with uniform samples in (0, 1]."""
    return _define_fill(_emit_uniform, out, state)
