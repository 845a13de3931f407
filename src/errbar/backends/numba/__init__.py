"""The numba backend: compiled multilayer perceptrons."""
