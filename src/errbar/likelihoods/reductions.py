"""Reductions over the first axis of a matrix, vectorized along the second."""

import numpy as np

from errbar.jit.cache import jitable
from errbar.jit.simd.fusion import fused
from errbar.utils.arrays import Array, get_namespace


@fused(writes=2)
def _start_log_sum(term: Array) -> tuple[Array, float]:
    return term, 1.0


@fused(updates=2)
def _accumulate_log_sum(maximum: Array, total: Array, term: Array) -> tuple[Array, Array]:
    """Add exp(term) to a sum that is stored as total·exp(maximum)."""
    xp = get_namespace(term)
    ratio = xp.exp(-abs(term - maximum))
    return xp.maximum(term, maximum), xp.where(term > maximum, total * ratio + 1, total + ratio)


@fused(updates=1)
def _finalize_log_sum(maximum: Array, total: Array) -> Array:
    return maximum + get_namespace(total).log(total)


@jitable
def write_log_sum_exp(out: np.ndarray, terms: np.ndarray, scratch: np.ndarray) -> None:
    """Write log Σₖ exp(terms[k]) to `out`. `scratch` has the shape of `out`."""
    _start_log_sum(out, scratch, terms[0])
    for k in range(1, len(terms)):
        _accumulate_log_sum(out, scratch, terms[k])
    _finalize_log_sum(out, scratch)
