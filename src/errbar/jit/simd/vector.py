"""A SIMD register as a Python value: arithmetic on a `SimdVector` emits vector instructions.

This module is also the array namespace of `SimdVector`, so a formula written with `xp.exp` or
`xp.where` for numpy and PyTorch compiles unchanged. Unlike numba's auto-vectorizer, it keeps
float32 arithmetic with Python constants in float32, and it vectorizes `exp` and `log`.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

INT32, INT64 = ir.IntType(32), ir.IntType(64)
# The sum is log(2). The first term has so few bits that its product with an exponent is exact.
COARSE_LOG_TWO, LOG_TWO_REMAINDER = 0.693359375, -2.1219444005469057e-4
TRIGONOMETRIC_COEFFICIENTS = [(-1) ** (n // 2) / math.factorial(n) for n in range(13)]
"""The Taylor coefficients of cos (even) and sin (odd), with float32 accuracy within ±π/2."""


def _detect_register_bytes() -> int:
    """Return `ERRBAR_SIMD_BYTES` if it is 32 or 64; otherwise 64 with AVX-512, and 32 without.

    LLVM splits a vector that is wider than the registers, so both widths run on any processor.
    """
    if (override := os.environ.get("ERRBAR_SIMD_BYTES")) in ("32", "64"):
        return int(override)
    settings: Any = numba.config
    features = settings.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return 64 if "+avx512f" in features else 32


REGISTER_BYTES = _detect_register_bytes()


def get_vector_type(element: ir.Type) -> ir.VectorType:
    """Return the vector type of `REGISTER_BYTES` bytes whose `element` is float or double."""
    return ir.VectorType(element, REGISTER_BYTES // (4 if element == ir.FloatType() else 8))


def create_constant(vector_type: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector_type, [value] * vector_type.count)


def broadcast_scalar(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, create_constant(ir.VectorType(INT32, count), 0))


def create_prefix_mask(builder: ir.IRBuilder, active_count: ir.Value, count: int) -> ir.Value:
    """Return a mask of `count` elements whose first `active_count` are true."""
    limit = broadcast_scalar(builder, builder.trunc(active_count, INT32), count)
    indices = ir.Constant(ir.VectorType(INT32, count), list(range(count)))
    return builder.icmp_signed("<", indices, limit)


def call_llvm(
    builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]
) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _format_type_suffix(vector_type: ir.VectorType) -> str:
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def load_vector(
    builder: ir.IRBuilder,
    vector_type: ir.VectorType,
    address: ir.Value,
    mask: ir.Value | None = None,
) -> ir.Value:
    address = builder.bitcast(address, vector_type.as_pointer())
    if mask is None:
        return builder.load(address, align=4, typ=vector_type)
    arguments = [address, INT32(4), mask, create_constant(vector_type, 0)]
    name = f"llvm.masked.load.{_format_type_suffix(vector_type)}.p0"
    return call_llvm(builder, name, vector_type, arguments)


def store_vector(
    builder: ir.IRBuilder, value: ir.Value, address: ir.Value, mask: ir.Value | None = None
) -> None:
    address = builder.bitcast(address, value.type.as_pointer())
    if mask is None:
        builder.store(value, address, align=4)
    else:
        name = f"llvm.masked.store.{_format_type_suffix(value.type)}.p0"
        call_llvm(builder, name, ir.VoidType(), [value, address, INT32(4), mask])


def _define_arithmetic(instruction: str, *, reflected: bool = False) -> Callable[..., SimdVector]:
    def emit_arithmetic(self: SimdVector, other: SimdVector | float) -> SimdVector:
        operands = [self.value, self.to_vector(other).value][:: -1 if reflected else 1]
        return self.wrap_value(getattr(self.builder, instruction)(*operands, flags=("contract",)))

    return emit_arithmetic


def _define_comparison(symbol: str) -> Callable[..., SimdVector]:
    def emit_comparison(self: SimdVector, other: SimdVector | float) -> SimdVector:
        operands = self.value, self.to_vector(other).value
        return self.wrap_value(self.builder.fcmp_ordered(symbol, *operands))

    return emit_comparison


class SimdVector:
    """A vector of floats or booleans in the LLVM function that `builder` is generating."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    def __array_namespace__(self) -> ModuleType:
        return sys.modules[__name__]

    def wrap_value(self, value: ir.Value) -> SimdVector:
        return SimdVector(self.builder, value)

    def to_vector(self, other: SimdVector | float) -> SimdVector:
        if isinstance(other, SimdVector):
            return other
        return self.wrap_value(create_constant(self.value.type, float(other)))

    def call_intrinsic(self, name: str) -> SimdVector:
        symbol = f"llvm.{name}.{_format_type_suffix(self.value.type)}"
        return self.wrap_value(call_llvm(self.builder, symbol, self.value.type, [self.value]))

    __add__ = __radd__ = _define_arithmetic("fadd")
    __mul__ = __rmul__ = _define_arithmetic("fmul")
    __sub__, __rsub__ = _define_arithmetic("fsub"), _define_arithmetic("fsub", reflected=True)
    __truediv__ = _define_arithmetic("fdiv")
    __rtruediv__ = _define_arithmetic("fdiv", reflected=True)
    __lt__, __le__ = _define_comparison("<"), _define_comparison("<=")
    __gt__, __ge__ = _define_comparison(">"), _define_comparison(">=")

    def __and__(self, other: SimdVector) -> SimdVector:
        return self.wrap_value(self.builder.and_(self.value, other.value))

    def __neg__(self) -> SimdVector:
        return self.wrap_value(self.builder.fneg(self.value))

    def __abs__(self) -> SimdVector:
        return self.call_intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("A fused rule cannot branch on an array; use xp.where.")


def where(
    condition: SimdVector, if_true: SimdVector | float, if_false: SimdVector | float
) -> SimdVector:
    """Select elementwise. At least one of `if_true` and `if_false` must be a `SimdVector`."""
    template: Any = if_true if isinstance(if_true, SimdVector) else if_false
    branches = (template.to_vector(branch).value for branch in (if_true, if_false))
    return template.wrap_value(template.builder.select(condition.value, *branches))


def maximum(x: SimdVector, bound: SimdVector | float) -> SimdVector:
    return where(x < bound, bound, x)


def minimum(x: SimdVector, bound: SimdVector | float) -> SimdVector:
    return where(x > bound, bound, x)


def clip(x: SimdVector, low: SimdVector | float, high: SimdVector | float) -> SimdVector:
    return minimum(maximum(x, low), high)


def sqrt(x: SimdVector) -> SimdVector:
    return x.call_intrinsic("sqrt")


def evaluate_polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate by Horner's rule. `coefficients` starts with the constant term."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _fit_exp_polynomial(degree: int) -> list[float]:
    """Return a near-minimax polynomial for exp on ±log(2) / 2 whose constant term is exactly 1."""
    nodes = 0.5 * math.log(2) * np.cos(np.pi * (np.arange(degree) + 0.5) / degree)
    return [1.0, *np.linalg.solve(np.vander(nodes, increasing=True), np.expm1(nodes) / nodes)]


def exp(x: SimdVector) -> SimdVector:
    """Return exp(x) to rounding error. In float32, `x` is clipped to ±87."""
    if x.value.type.element == ir.FloatType():
        return _compute_bounded_exp(clip(x, -87.0, 87.0), np.finfo(np.float32), degree=5)
    value = _compute_bounded_exp(x, np.finfo(np.float64), degree=11)
    return where(x < -708.0, 0.0, where(x > 709.0, math.inf, value))


def _compute_bounded_exp(x: SimdVector, info: np.finfo, degree: int) -> SimdVector:
    """Return exp(x) where that is a normal number of the float type that `info` describes."""
    builder, vector_type = x.builder, x.value.type
    integer_type = ir.VectorType(ir.IntType(info.bits), vector_type.count)
    # Adding 1.5·2^nmant rounds to an integer in the low mantissa bits; maxexp − 1 is the bias.
    rounding_offset = 1.5 * 2**info.nmant + info.maxexp - 1
    shifted = x * math.log2(math.e) + rounding_offset
    exponent = shifted - rounding_offset
    remainder = x - exponent * COARSE_LOG_TWO - exponent * LOG_TWO_REMAINDER
    bits = builder.bitcast(shifted.value, integer_type)
    power = builder.shl(bits, create_constant(integer_type, info.nmant))
    series = evaluate_polynomial(remainder, _fit_exp_polynomial(degree))
    return series * x.wrap_value(builder.bitcast(power, vector_type))


def log(x: SimdVector) -> SimdVector:
    """Return log(x) to rounding error for normal x > 0. In float32, ∞ and NaN give NaN."""
    if x.value.type.element == ir.FloatType():
        return _compute_normal_log(x, np.finfo(np.float32), term_count=5) + x * 0
    info = np.finfo(np.float64)
    value = where(x <= info.max, _compute_normal_log(x, info, term_count=10), x)
    return where(x < 0, math.nan, where(x < info.smallest_normal, -math.inf, value))


def _compute_normal_log(x: SimdVector, info: np.finfo, term_count: int) -> SimdVector:
    """Return log(x) for a positive normal number of the float type that `info` describes."""
    builder, vector_type = x.builder, x.value.type
    integer_type = ir.VectorType(ir.IntType(info.bits), vector_type.count)
    bits, shift = builder.bitcast(x.value, integer_type), create_constant(integer_type, info.nmant)
    sqrt_half = builder.bitcast(x.to_vector(math.sqrt(0.5)).value, integer_type)
    exponent = builder.ashr(builder.sub(bits, sqrt_half), shift)
    mantissa_bits = builder.sub(bits, builder.shl(exponent, shift))
    mantissa = x.wrap_value(builder.bitcast(mantissa_bits, vector_type))
    ratio = (mantissa - 1) / (mantissa + 1)
    coefficients = [2 / (2 * n + 1) for n in range(term_count)]
    # AVX2 has no conversion of 64-bit integers.
    exponent = builder.trunc(exponent, ir.VectorType(INT32, vector_type.count))
    power = x.wrap_value(builder.sitofp(exponent, vector_type))
    return power * math.log(2) + ratio * evaluate_polynomial(ratio * ratio, coefficients)


def sin(x: SimdVector) -> SimdVector:
    """Return sin(x). In float32 the absolute error is below 1e-6 for |x| up to 10,000."""
    if x.value.type.element != ir.FloatType():
        return x.call_intrinsic("sin")
    angle, sign = _reduce_angle(x)
    return sign * angle * evaluate_polynomial(angle * angle, TRIGONOMETRIC_COEFFICIENTS[1::2])


def cos(x: SimdVector) -> SimdVector:
    """Return cos(x), with the accuracy of `sin`."""
    if x.value.type.element != ir.FloatType():
        return x.call_intrinsic("cos")
    angle, sign = _reduce_angle(x)
    return sign * evaluate_polynomial(angle * angle, TRIGONOMETRIC_COEFFICIENTS[::2])


def _reduce_angle(x: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return x − nπ, within ±π/2, and (−1)ⁿ for a float32 `x`."""
    builder, integer_type = x.builder, ir.VectorType(INT32, x.value.type.count)
    rounding_offset, coarse_pi = 1.5 * 2**23, 3.140625
    shifted = x * (1 / math.pi) + rounding_offset
    count = shifted - rounding_offset
    angle = x - count * coarse_pi - count * (math.pi - coarse_pi)
    parity = builder.shl(
        builder.bitcast(shifted.value, integer_type), create_constant(integer_type, 31)
    )
    sign = builder.or_(parity, builder.bitcast(x.to_vector(1.0).value, integer_type))
    # Beyond 2²³ the reduction fails, and clipping keeps the result within about ±1.
    return clip(angle, -1.6, 1.6), x.wrap_value(builder.bitcast(sign, x.value.type))
