"""Fixed layers that compute further features from a network's inputs.

`compute_features` uses only array API functions, so the same code runs in an exported module.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from errbar.errors import ErrbarError
from errbar.jit.cache import kernel
from errbar.jit.simd.fusion import add_values, fused
from errbar.jit.simd.matmul import matmul
from errbar.jit.simd.matrices import allocate_aligned, pad_length
from errbar.serialization.registry import stored
from errbar.utils.arrays import ArrayT, convert_like, get_namespace

SQUARED_DISTANCE_OFFSET = 1e-9
"""Keeps a Matérn kernel differentiable at distance 0, and rounding errors out of the root."""
BLOCK_SIZE = 32
"""The units that the compiled kernel layer evaluates at once, which stay in the cache."""


def build_distance_weights(centers: np.ndarray) -> np.ndarray:
    """Return the matrix (inputs + 2, centers) for `compute_squared_distances` to `centers`."""
    return np.vstack([-2 * centers.T, np.ones(len(centers)), np.sum(centers**2, axis=1)])


def compute_squared_distances(x: ArrayT, distance_weights: ArrayT) -> ArrayT:
    """Return the squared distances (rows, centers), as a linear function of (x, ‖x‖², 1)."""
    xp = get_namespace(x)
    norms = xp.sum(x * x, axis=-1, keepdims=True)
    return xp.concat([x, norms, 0 * norms + 1], axis=-1) @ distance_weights


def evaluate_matern(squared_distances: ArrayT, smoothness: float) -> ArrayT:
    """Return the Matérn kernel of `smoothness` 0.5, 1.5, 2.5, or ∞ for the Gaussian kernel."""
    xp = get_namespace(squared_distances)
    if smoothness == math.inf:
        return xp.exp(-0.5 * squared_distances)
    distances = xp.sqrt(2 * smoothness * abs(squared_distances + SQUARED_DISTANCE_OFFSET))
    values = xp.exp(-distances)
    if smoothness == 0.5:
        return values
    factor = distances if smoothness == 1.5 else distances * (1 + distances / 3)
    return values * (1 + factor)


def evaluate_matern_slope(squared_distances: np.ndarray, smoothness: float) -> np.ndarray:
    """Return −2 times the derivative of `evaluate_matern` with respect to `squared_distances`."""
    if smoothness == math.inf:
        return evaluate_matern(squared_distances, smoothness)
    distances = np.sqrt(2 * smoothness * abs(squared_distances + SQUARED_DISTANCE_OFFSET))
    slopes = 2 * smoothness * np.exp(-distances)
    if smoothness == 0.5:
        return slopes / distances
    return slopes if smoothness == 1.5 else slopes * (1 + distances) / 3


_apply_matern_12, _apply_matern_32, _apply_matern_52 = (
    fused(updates=1, interleave=2)(lambda values: evaluate_matern(values, 0.5)),
    fused(updates=1, interleave=2)(lambda values: evaluate_matern(values, 1.5)),
    fused(updates=1, interleave=2)(lambda values: evaluate_matern(values, 2.5)),
)


@kernel
def _add_kernel_features(
    inputs: np.ndarray,
    distance_weights: np.ndarray,
    coefficients: np.ndarray,
    smoothness: float,
    units: np.ndarray,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the features of the augmented `inputs` (inputs + 2, rows) to `out`, (features, rows).

    `units` (`BLOCK_SIZE`, rows) and `terms`, shaped like `out`, are scratch buffers.
    """
    for start in range(0, len(coefficients), len(units)):
        block = coefficients[start : start + len(units)]
        values = units[: len(block)]
        matmul(values, distance_weights[start : start + len(units)], inputs)
        if smoothness == 0.5:
            _apply_matern_12(values)
        elif smoothness == 1.5:
            _apply_matern_32(values)
        else:
            _apply_matern_52(values)
        matmul(terms, block.T, values)
        add_values(out, terms)


@stored("warp-layer")
@dataclass(frozen=True, eq=False)
class WarpLayer:
    """offset + gain · asinh((x − center) / scale): linear near `center`, logarithmic in the tails.

    Attributes:
        columns: The indices of the features that the layer reads, (features,). The other
            attributes have the same shape.
    """

    columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    gain: np.ndarray
    offset: np.ndarray

    chunk_size = 4096

    @property
    def feature_count(self) -> int:
        return len(self.columns)

    def compute_features(self, x: ArrayT) -> ArrayT:
        """Return the features (rows, feature_count) of `x`, which holds only `columns`."""
        arrays = self.center, self.scale, self.gain, self.offset
        center, scale, gain, offset = (convert_like(array, x) for array in arrays)
        return offset + gain * get_namespace(x).asinh((x - center) / scale)

    def backpropagate(self, x: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        """Return the gradient with respect to `x` of Σ compute_features(x) · cotangents."""
        return cotangents * self.gain / np.hypot(x - self.center, self.scale)


@stored("kernel-layer")
@dataclass(frozen=True, eq=False)
class KernelLayer:
    """A radial basis function layer and a linear map: the posterior mean of a Gaussian process.

    Attributes:
        columns: The indices of the features that the layer reads, (inputs,).
        input_scale: The inverse length scale of each input, (inputs,).
        centers: The inputs at which the units are centered, (units, inputs).
        coefficients: The weights of the units, (units, feature_count).
        smoothness: The parameter ν of the Matérn kernel: 0.5, 1.5 or 2.5.
    """

    columns: np.ndarray
    input_scale: np.ndarray
    centers: np.ndarray
    coefficients: np.ndarray
    smoothness: float

    chunk_size = 128

    def __post_init__(self) -> None:
        if self.smoothness not in (0.5, 1.5, 2.5):
            raise ErrbarError(f"smoothness must be 0.5, 1.5 or 2.5, not {self.smoothness!r}.")
        # The compiled kernel checks no bounds, and these fields can come from a file.
        shape = len(self.coefficients), len(self.columns)
        if (self.centers.shape, self.input_scale.shape, self.coefficients.ndim) != (
            shape,
            shape[1:],
            2,
        ):
            raise ErrbarError(
                f"A kernel layer's centers and input_scale must fit the shape {shape}."
            )

    @property
    def feature_count(self) -> int:
        return self.coefficients.shape[1]

    def compute_features(self, x: ArrayT) -> ArrayT:
        """Return the features (rows, feature_count) of `x`, which holds only `columns`.

        `x` should be float64: the coefficients of a low-noise process are large and cancel.
        """
        if type(x) is np.ndarray:
            return self._compute_compiled_features(x)  # type: ignore[arg-type, return-value]
        arrays = self.input_scale, self._distance_weights, self.coefficients
        scale, weights, coefficients = (convert_like(array, x) for array in arrays)
        distances = compute_squared_distances(x * scale, weights)
        return evaluate_matern(distances, self.smoothness) @ coefficients

    def backpropagate(self, x: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        """Return the gradient with respect to `x` of Σ compute_features(x) · cotangents."""
        scaled, centers = x * self.input_scale, -0.5 * self._distance_weights[:-2].T
        distances = compute_squared_distances(scaled, self._distance_weights)
        slopes = evaluate_matern_slope(distances, self.smoothness)
        slopes *= cotangents @ self.coefficients.T
        return (slopes @ centers - slopes.sum(axis=1, keepdims=True) * scaled) * self.input_scale

    def _compute_compiled_features(self, x: np.ndarray) -> np.ndarray:
        sizes = len(self.columns) + 2, BLOCK_SIZE, self.feature_count, self.feature_count
        buffer = allocate_aligned((sum(sizes), pad_length(len(x), float)), float)
        inputs, units, terms, out = np.split(buffer, np.cumsum(sizes[:-1]))
        inputs[:-2, : len(x)] = (x * self.input_scale).T
        inputs[-2], inputs[-1] = np.sum(inputs[:-2] ** 2, axis=0), 1
        coefficients = np.require(self.coefficients, float, ["C", "W"])
        arguments = self._distance_weights.T, coefficients, float(self.smoothness)
        _add_kernel_features(inputs, *arguments, units, terms, out)
        return out.T[: len(x)]

    @cached_property
    def _distance_weights(self) -> np.ndarray:
        return np.asfortranarray(build_distance_weights(self.centers * self.input_scale), float)


FeatureLayer = WarpLayer | KernelLayer
