"""Helpers for numba intrinsics, including routines that are emitted once per LLVM module."""

from collections.abc import Callable, Sequence
from typing import Any

import numba.extending
from llvmlite import ir

# numba's annotation includes the typing context parameter, which callers do not pass.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic


def call_routine(
    builder: ir.IRBuilder,
    emit_body: Callable[..., None],
    element: ir.Type,
    arguments: Sequence[Any],
) -> None:
    """Emit a call to a function whose body `emit_body(builder, element, *parameters)` emits."""
    name = f"errbar{emit_body.__name__}_{element.intrinsic_name}"
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        body = ir.IRBuilder(function.append_basic_block())
        emit_body(body, element, *function.args)
        body.ret_void()
    builder.call(function, arguments)


def emit_minimum(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", first, second), first, second)


def get_address(
    builder: ir.IRBuilder, base: ir.Value, row: ir.Value, stride: ir.Value, column: ir.Value
) -> ir.Value:
    """Return the address of a matrix element; `stride` is counted in elements."""
    return builder.gep(base, [builder.add(builder.mul(row, stride), column)])
