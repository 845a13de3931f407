"""Batched linear algebra and dtype conversions, for NumPy arrays and tensors."""

import numpy as np

from errbar.utils.arrays import Array, ArrayT, get_namespace, get_widest_float


def flatten_leading_axes(array: Array) -> Array:
    """Reshape `array` to 2-D, keeping its last axis, so that a product is one BLAS call."""
    return array.reshape((-1, array.shape[-1]))


def multiply_basis(array: Array, basis: Array | None) -> Array:
    """Return `array @ basis`. A `basis` of None is the identity."""
    if basis is None:
        return array
    return (flatten_leading_axes(array) @ basis).reshape((*array.shape[:-1], basis.shape[1]))


def transpose_basis(basis: Array | None) -> Array | None:
    """Return `basis.mT`. A `basis` of None is the identity."""
    return None if basis is None else basis.mT


def compute_gram(array: Array) -> Array:
    """Return Σ v vᵀ, in float64, over the vectors v along the last axis of `array`."""
    matrix = flatten_leading_axes(array)
    return to_float64(matrix.mT @ matrix)


def to_float64(array: Array) -> Array:
    """Return `array` as float64, or float32 on a device without it, copying only if needed."""
    return get_namespace(array).astype(array, get_widest_float(array), copy=False)


def promote_ndarray(array: Array) -> Array:
    """Convert a NumPy `array` to float64 and return a tensor unchanged.

    In float32, the rounding of BLAS would make a row's prediction depend on its batch.
    """
    return np.ascontiguousarray(array, np.float64) if isinstance(array, np.ndarray) else array


def cast_like(array: Array, reference: Array) -> Array:
    """Return `array` in the dtype of `reference`."""
    return get_namespace(array).astype(array, reference.dtype, copy=False)


def compute_cholesky(covariance: ArrayT) -> ArrayT:
    """Factorize `covariance` with jitter: it is singular when outputs share all their weights."""
    xp, output_count = get_namespace(covariance), covariance.shape[-1]
    jitter = (16 + 4 * output_count) * xp.finfo(covariance.dtype).eps
    identity = xp.eye(output_count, dtype=get_widest_float(covariance), device=covariance.device)
    return xp.linalg.cholesky(to_float64(covariance) * (1 + jitter * identity) + 1e-30 * identity)
