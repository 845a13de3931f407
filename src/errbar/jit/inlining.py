"""A numba pipeline for functions that are only ever inlined into kernels.

numba optimizes every function that it compiles and generates machine code for it, then does both
again in each caller. This pipeline stops at LLVM IR, so only the kernel pays for those stages.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _UnoptimizedLibrary(JITCodeLibrary):
    """LLVM IR that other libraries link, and that is never executed itself."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class InlineCompiler(Compiler):
    """The `pipeline_class` of a function without a Python entry point."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        context = self.state.targetctx
        self.state.library = _UnoptimizedLibrary(context.codegen(), "inlined")
        # The entry point is only a dictionary key, but it must be a unique builtin method.
        self.state.targetctx = context.subtarget(get_executable=lambda *_: object().__sizeof__)
