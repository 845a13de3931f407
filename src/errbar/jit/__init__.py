"""Compilation with numba: the kernel cache and SIMD code generation."""
