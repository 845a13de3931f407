"""The base class of likelihoods whose outputs are the logarithms of positive means."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from errbar.likelihoods.base import apply_lower_bound
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.chunks import Outputs
from errbar.predictive.families.base import Adjustments
from errbar.utils.arrays import Array, ArrayT, convert_like, get_namespace

MIN_DISPERSION = 1e-6
DEFAULT_KNOT = 30.0
KNOT_FACTOR = 4.0
"""The mean is exponential in the output up to this multiple of the largest training target."""
MIN_LOG_MEAN = -600.0


@dataclass(frozen=True)
class LogLinkLikelihood(RegressionLikelihood):
    """The mean is exp(offset + output) up to a knot, and linear in the output above it.

    The linear continuation keeps an extrapolation finite. The dispersion, if there is one, is the
    coefficient of mean² in the variance, and its raw value is the noise parameter of each target.

    Attributes:
        offsets: Each target's log mean at the output 0. Default empty: 0.
        knots: Each target's output at the knot. Default empty: `DEFAULT_KNOT`.
        inflation_scales: Each target's variance over its squared mean, at most 1: the variance of
            the factor on the mean of a row that is fully out of distribution. Default empty: 1.
    """

    offsets: tuple[float, ...] = ()
    knots: tuple[float, ...] = ()
    inflation_scales: tuple[float, ...] = ()

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        maximum = np.where(y.max(axis=0) > 0, y.max(axis=0), 1.0).astype(float)
        mean = np.maximum(y.mean(axis=0, dtype=float) / maximum, 0.5 / len(y))
        scales = np.minimum((y / maximum).var(axis=0) / mean**2, 1)
        fields = np.log(mean * maximum), np.log(KNOT_FACTOR / mean), scales
        return cls(y.shape[1], *(tuple(field.tolist()) for field in fields))

    @property
    def kernel_constants(self) -> tuple[float, ...]:
        """Each target's offset, then each target's knot."""
        count = self.target_count
        return (*(self.offsets or [0.0] * count), *(self.knots or [DEFAULT_KNOT] * count))

    @abstractmethod
    def compute_information(self, mean: ArrayT, noise: ArrayT) -> ArrayT:
        """Return the Fisher information of the log mean."""

    def compute_log_mean(self, outputs: ArrayT) -> tuple[ArrayT, ArrayT]:
        """Return the log mean at exposure 1, and its derivative for `outputs`."""
        count, constants = self.target_count, convert_like(self.kernel_constants, outputs)
        return apply_log_link(outputs, constants[:count], constants[count : 2 * count])

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        return get_namespace(outputs).exp(self.compute_log_mean(outputs)[0])

    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        log_mean, derivative = self.compute_log_mean(outputs)
        return get_namespace(outputs).exp(log_mean) * derivative * cotangents

    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        xp, (log_mean, derivative) = get_namespace(outputs), self.compute_log_mean(outputs)
        return directions * derivative * xp.sqrt(self.compute_information(xp.exp(log_mean), noise))

    def compute_parameters(
        self, outputs: Outputs, adjustments: Adjustments
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the fields of `DispersedDistributions`."""
        log_means = self.compute_log_mean(outputs.values.astype(float))[0]
        if adjustments.exposure is not None:
            log_means = log_means + np.log(adjustments.exposure)[:, None]
        dispersions, inflation = np.zeros(1), np.zeros(1)
        if self.noise_parameter_count:
            dispersions = compute_dispersion(outputs.noise.astype(float))[0][:, None]
        if adjustments.inflation is not None:
            scales = np.array(self.inflation_scales or 1.0)
            inflation = adjustments.inflation.compute_factor_variance(scales)
        return np.exp(np.maximum(log_means, MIN_LOG_MEAN)), dispersions, inflation


def apply_log_link(outputs: ArrayT, offset: Array, knot: Array) -> tuple[ArrayT, ArrayT]:
    """Return the log mean and its derivative for `outputs`."""
    xp = get_namespace(outputs)
    excess = xp.where(outputs > knot, outputs - knot, 0.0)
    return xp.where(outputs > knot, knot + xp.log(1 + excess), outputs) + offset, 1 / (1 + excess)


def compute_dispersion(raw: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Return the dispersion and its derivative for the noise parameter `raw`."""
    return apply_lower_bound(raw, MIN_DISPERSION)
