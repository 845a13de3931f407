"""SIMD code generation for numba, independent of networks and likelihoods."""
