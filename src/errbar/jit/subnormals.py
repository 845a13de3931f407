"""Flushing subnormal numbers to zero.

The weights and optimizer state of unused units decay into the subnormal range, where x86
processors are many times slower.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from errbar.jit.cache import kernel
from errbar.jit.simd.codegen import intrinsic
from errbar.jit.simd.vector import INT32, call_llvm

FLUSH_BITS = 0x8040  # The flush-to-zero and denormals-are-zero flags of the MXCSR register.
IS_X86 = platform.machine().lower() in {"x86_64", "amd64"}


@intrinsic
def _swap_flush_bits(typing_context: Any, bits: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        if not IS_X86:
            return values[0]
        slot = cgutils.alloca_once(builder, INT32)
        address = builder.bitcast(slot, cgutils.voidptr_t)
        call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [address])
        control = builder.load(slot)
        builder.store(builder.or_(builder.and_(control, INT32(~FLUSH_BITS)), values[0]), slot)
        call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [address])
        return builder.and_(control, INT32(FLUSH_BITS))

    return types.int32(types.int32), codegen


@kernel
def _set_flush_bits(bits: int) -> int:
    return _swap_flush_bits(bits)


@contextmanager
def flush_subnormals() -> Iterator[None]:
    """Treat subnormal numbers as zero on this thread, until the context exits."""
    previous_bits = _set_flush_bits(FLUSH_BITS)
    try:
        yield
    finally:
        _set_flush_bits(previous_bits)
