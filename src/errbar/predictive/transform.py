"""Conversion between the targets' units and the standardized units of a network's outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from errbar.predictive.bounded_moments import compute_bounded_moments
from errbar.serialization.registry import stored
from errbar.utils.arrays import ArrayT, get_namespace

MAX_STANDARDIZED_VALUE = 1e100
"""Standardized targets are clipped to this magnitude, so that their squares are finite."""


@stored("target-bound")
@dataclass(frozen=True)
class Bound:
    """One end of a target's support, and how the target approaches it.

    Attributes:
        target: The index of the target.
        sign: 1 for a lower bound and −1 for an upper bound.
        value: The bound.
        width: Within this distance of `value` the target is exponential in the latent variable,
            so the network models the logarithm of that distance. Beyond it the target is linear,
            which keeps every moment finite. At 0, the default, latent values beyond the bound
            form a point mass on it.
    """

    target: int
    sign: int
    value: float
    width: float = 0.0

    def to_latent(self, y: np.ndarray) -> np.ndarray:
        """Invert `to_target`. Values of `y` beyond the bound give an infinite result."""
        distance = self.sign * (y - self.value)
        with np.errstate(divide="ignore", invalid="ignore"):
            near = self.width * (1 + np.log(distance / self.width))
        near = np.where(distance > 0, near, -np.inf)
        return np.where(distance < self.width, self.value + self.sign * near, y)

    def to_target(self, latent: np.ndarray) -> np.ndarray:
        """Map `latent` monotonically into the support."""
        distance, near = self.sign * (latent - self.value), 0.0
        if self.width:
            near = self.width * np.exp(np.minimum(distance / self.width - 1, 0))
        return np.where(distance < self.width, self.value + self.sign * near, latent)

    def compute_log_jacobian(self, y: np.ndarray) -> np.ndarray:
        """Return the log-derivative of `to_latent`; −∞ outside the support."""
        distance = self.sign * (y - self.value)
        with np.errstate(divide="ignore", invalid="ignore"):
            near = np.where(distance > 0, np.log(self.width / distance), -np.inf)
        return np.where(distance < self.width, near, 0.0)


@stored("target-transform")
@dataclass(frozen=True, eq=False)
class TargetTransform:
    """Each target is offset + scale·x for the standardized x, mapped into its `bounds`.

    Attributes:
        offset: The mean of the latent variable, (targets,).
        scale: Its standard deviation, (targets,).
        bounds: At most one lower and one upper bound per target, whose widths do not overlap.
            None by default.
    """

    offset: np.ndarray
    scale: np.ndarray
    bounds: tuple[Bound, ...] = ()

    @classmethod
    def create_identity(cls, target_count: int, bounds: tuple[Bound, ...] = ()) -> Self:
        """Return the transform with offset 0 and scale 1 for each of `target_count` targets."""
        return cls(np.zeros(target_count), np.ones(target_count), bounds)

    @cached_property
    def limits(self) -> np.ndarray:
        """The lower and upper end of each target's support, (2, targets)."""
        limits = np.repeat([[-np.inf], [np.inf]], len(self.scale), axis=1)
        for bound in self.bounds:
            limits[int(bound.sign < 0), bound.target] = bound.value
        return limits

    @property
    def has_atoms(self) -> bool:
        """Whether any bound has a point mass."""
        return any(bound.width == 0 for bound in self.bounds)

    def to_latent(self, y: np.ndarray) -> np.ndarray:
        """Undo the `bounds` of `y` (..., targets)."""
        for bound, is_target in self.iter_bounds():
            y = np.where(is_target, bound.to_latent(y), y)
        return y

    def standardize(self, y: np.ndarray) -> np.ndarray:
        """Convert `y` (..., targets) to standardized units."""
        with np.errstate(over="ignore"):
            standardized = (self.to_latent(y) - self.offset) / self.scale
        return np.clip(standardized, -MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)

    def unstandardize(self, standardized: np.ndarray) -> np.ndarray:
        """Convert `standardized` (..., targets) to the targets' units."""
        values = self.offset + self.scale * standardized
        for bound, is_target in self.iter_bounds():
            values = np.where(is_target, bound.to_target(values), values)
        return values

    def compute_log_jacobian(self, y: np.ndarray) -> np.ndarray:
        """Return log(d standardized / dy) at `y` (..., targets); −∞ outside the support."""
        total = np.where(np.isinf(y), -np.inf, -np.log(self.scale))
        for bound, is_target in self.iter_bounds():
            total = total + np.where(is_target, bound.compute_log_jacobian(y), 0.0)
        return total

    def find_atoms(self, y: np.ndarray) -> np.ndarray:
        """Return censoring codes shaped like `y`: −1 on a lower point mass, 1 on an upper one."""
        codes = np.zeros(y.shape)
        for bound, is_target in self.iter_bounds():
            if bound.width == 0:
                codes[is_target & (y == bound.value)] = -bound.sign
        return codes

    def compute_moments(self, location: ArrayT, std: ArrayT, axis: int) -> tuple[ArrayT, ArrayT]:
        """Return the mean and the variance of the targets, given standardized Gaussians.

        `location` and `std` have one shape, with the targets along `axis`. The variance is in units
        of `scale`².
        """
        xp = get_namespace(location)
        pairs = zip(xp.unstack(location, axis=axis), xp.unstack(std, axis=axis), strict=True)
        moments = [self._compute_target_moments(index, *pair) for index, pair in enumerate(pairs)]
        return tuple(xp.stack(group, axis=axis) for group in zip(*moments, strict=True))

    def iter_bounds(self) -> Iterator[tuple[Bound, np.ndarray]]:
        """Yield each bound, with the mask (targets,) of its target."""
        for bound in self.bounds:
            yield bound, np.arange(len(self.scale)) == bound.target

    def _compute_target_moments(
        self, target: int, location: ArrayT, std: ArrayT
    ) -> tuple[ArrayT, ArrayT]:
        offset, scale = float(self.offset[target]), float(self.scale[target])
        latent, sides = offset + scale * location, []
        for bound in self.bounds:
            if bound.target == target:
                distance = bound.sign * (location + (offset - bound.value) / scale)
                mean, variance = compute_bounded_moments(distance, std, bound.width / scale)
                sides.append((bound.value + bound.sign * scale * mean, variance))
        if len(sides) < 2:
            return sides[0] if sides else (latent, std * std)
        # At most one side moves a latent value, so their effects on any expectation add up.
        xp, (low, high) = get_namespace(location), self.limits[:, target].tolist()
        mean = xp.clip(sides[0][0] + sides[1][0] - latent, low, high)
        variance = -std * std - ((latent - mean) / scale) ** 2
        for side_mean, side_variance in sides:
            variance = variance + side_variance + ((side_mean - mean) / scale) ** 2
        # Where one side has no effect, the other side's variance is free of that cancellation.
        for (_, own), (_, other) in (sides, sides[::-1]):
            variance = xp.where(other >= std * std, own, variance)
        return mean, xp.where(variance > 0, variance, 0.0)
