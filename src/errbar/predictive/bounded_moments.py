"""The moments of a Gaussian variable after one side of `TargetTransform`'s warp."""

import numpy as np

from errbar.jit.cache import kernel
from errbar.jit.simd.fusion import fused
from errbar.predictive.densities import HALF_LOG_TWO_PI
from errbar.predictive.special import compute_mills_ratio
from errbar.utils.arrays import Array, ArrayT, get_namespace

MAX_KNOT_DISTANCE = 8.5
"""The warp does not affect a Gaussian whose mean is this many stds above the knot."""


def compute_bounded_moments(distance: ArrayT, std: ArrayT, width: float) -> tuple[ArrayT, ArrayT]:
    """Return the mean and variance of g(Z), for Z with the mean `distance` and the given `std`.

    g(z) is z above the knot z = `width`, and width·exp(z / width − 1) below it. At `width` 0, it
    is max(z, 0).
    """
    if not isinstance(distance, np.ndarray):
        return _evaluate_moments(distance, std, width)  # type: ignore[return-value]
    # The results keep the memory order of `distance`, so later numpy loops stay contiguous.
    shape = np.broadcast_shapes(distance.shape, std.shape)
    mean, variance = (np.empty_like(distance, float, shape=shape, subok=False) for _ in range(2))
    mean[...], variance[...] = distance, std
    _convert_to_moments(mean.ravel("K"), variance.ravel("K"), float(width))
    return mean, variance  # type: ignore[return-value]


def _evaluate_moments(distance: Array, std: Array, width: Array | float) -> tuple[Array, Array]:
    xp = get_namespace(distance)
    t = (width - distance) / std
    density = xp.exp(-0.5 * t * t - HALF_LOG_TWO_PI)
    tail = density * compute_mills_ratio(abs(t))
    above = xp.where(t > 0, tail, 1 - tail)

    def compute_partial_moment(rate: Array) -> Array:
        """Return E[exp(rate·(U − t)); U < t] for a standard normal U."""
        excess, is_inside = density * compute_mills_ratio(abs(t - rate)), t > rate
        total = xp.exp(xp.where(is_inside, rate * (0.5 * rate - t), 0.0))
        return xp.where(is_inside, total - excess, excess)

    rate = std / (width + 1e-15 * std)
    mean = distance * above + std * density + width * compute_partial_moment(rate)
    square = (distance * distance + std * std) * above + std * density * (distance + width)
    variance = square + width * width * compute_partial_moment(2 * rate) - mean * mean
    is_linear = t < -MAX_KNOT_DISTANCE
    return (
        xp.where(is_linear, distance, xp.where(mean > 0, mean, 0.0)),
        xp.where(is_linear, std * std, xp.where(variance > 0, variance, 0.0)),
    )


_update_elementwise = fused(updates=2)(_evaluate_moments)


@kernel
def _convert_to_moments(distance: np.ndarray, std: np.ndarray, width: float) -> None:
    """Overwrite `distance` with the mean and `std` with the variance."""
    _update_elementwise(distance, std, width)
