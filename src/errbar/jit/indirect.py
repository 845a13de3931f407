"""Calling a kernel through its address, so that the caller is compiled once for all callees.

numba compiles a caller again, and misses its disk cache, for each function that it receives as an
argument. An address is a plain integer.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types

from errbar.jit.cache import kernel
from errbar.jit.simd.codegen import intrinsic


def get_kernel_address(function: Callable[[Any], float], argument: Any) -> int:
    """Compile `function` for the type of `argument`, or load it, and return its address."""
    dispatcher: Any = kernel(function)
    result = dispatcher.get_compile_result(types.float64(numba.typeof(argument)))
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


@intrinsic
def call_kernel(typing_context: Any, address: Any, argument: Any) -> Any:
    """Call `address`, which `get_kernel_address` returned for an argument of the same type."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function_type = convention.get_function_type(types.float64, [argument])
        function = builder.inttoptr(values[0], function_type.as_pointer())
        status, result = convention.call_function(
            builder, function, types.float64, [argument], values[1:]
        )
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return result

    return types.float64(address, argument), codegen
