"""The marginal likelihood of a Matérn Gaussian process with one length scale for each input.

The covariance of the targets is σ²(K + 1 + diag(η / weight)). The constant 1 is the prior of the
mean, η is the noise-to-signal ratio, and σ² is integrated out under Jeffreys' prior. The
*parameters* are each input's relative log inverse length scale, then the shared one, then log η.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from errbar.backends.mixed.features import (
    build_distance_weights,
    compute_squared_distances,
    evaluate_matern,
    evaluate_matern_slope,
)
from errbar.core.data import ArrayData
from errbar.utils.batching import split_into_chunks

JITTER = 1e-10
PRIOR_DEGREES = 4
MAX_RELEVANCE_SCALE = 1.2
ROWS_PER_LENGTH_SCALE = 10
"""With fewer rows for each input, the prior pulls the length scales closer together."""
BATCH_SIZE = 256
STEP_COUNT = 50
LEARNING_RATE = 0.3


def invert_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return the inverse of the positive definite `covariance`, which is overwritten."""
    from scipy.linalg import cholesky, lapack  # Slow to import, and not needed for prediction.

    root = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
    lower = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
    inverse = lower + lower.T
    np.fill_diagonal(inverse, lower.diagonal())
    return inverse


@dataclass(frozen=True)
class GaussianProcess:
    """A kernel with given parameters.

    Attributes:
        parameters: The logarithmic parameters, (inputs + 2,).
        smoothness: The parameter ν of the Matérn kernel.
    """

    parameters: np.ndarray
    smoothness: float

    @cached_property
    def input_scale(self) -> np.ndarray:
        """The inverse length scales, (inputs,)."""
        return np.exp(self.parameters[:-2] + self.parameters[-2])

    @property
    def noise_ratio(self) -> float:
        return math.exp(self.parameters[-1]) + JITTER

    def compute_noise_ratios(self, rows: ArrayData) -> np.ndarray:
        """Return η / weight for each of `rows`."""
        return math.exp(self.parameters[-1]) / rows.weight.astype(float) + JITTER

    def compute_covariance(self, rows: ArrayData) -> np.ndarray:
        """Return the covariance (rows, rows) of the targets of `rows`, divided by σ²."""
        scaled, count = rows.x * self.input_scale, rows.row_count
        weights, covariance = build_distance_weights(scaled), np.empty((count, count))
        for chunk in split_into_chunks(count, max(2**15 // count, 16)):
            distances = compute_squared_distances(scaled[chunk], weights)
            np.add(evaluate_matern(distances, self.smoothness), 1, out=covariance[chunk])
        covariance.flat[:: count + 1] += self.compute_noise_ratios(rows)
        return covariance

    def compute_log_evidence(self, rows: ArrayData) -> float:
        """Return the log marginal likelihood of `rows`, up to a constant."""
        from scipy.linalg import lapack

        root, status = lapack.dpotrf(self.compute_covariance(rows).T, lower=True, overwrite_a=True)
        if status:
            return -math.inf
        whitened = lapack.dtrtrs(root, rows.y, lower=True)[0]
        log_squares = np.log(np.sum(whitened**2, axis=0) + 1e-30).sum()
        return -0.5 * rows.row_count * log_squares - rows.y.shape[1] * np.log(root.diagonal()).sum()

    def compute_evidence_gradient(self, rows: ArrayData, shares_variance: bool) -> np.ndarray:
        """Return the gradient of `compute_log_evidence`, or with one σ² if `shares_variance`."""
        precision = invert_covariance(self.compute_covariance(rows))
        coefficients = precision @ rows.y
        variances = np.mean(coefficients * rows.y, axis=None if shares_variance else 0) + 1e-30
        adjoint = coefficients / variances @ coefficients.T - rows.y.shape[1] * precision
        noise_gradient = (
            0.5 * math.exp(self.parameters[-1]) * adjoint.diagonal() @ (1 / rows.weight)
        )
        scaled = rows.x * self.input_scale
        distances = compute_squared_distances(scaled, build_distance_weights(scaled))
        adjoint *= evaluate_matern_slope(distances, self.smoothness)
        np.fill_diagonal(adjoint, 0)
        gradient = np.sum(adjoint @ scaled * scaled, axis=0) - adjoint.sum(axis=1) @ scaled**2
        return np.append(gradient, [gradient.sum(), noise_gradient])


class ParameterPrior(NamedTuple):
    """Independent Student's t priors, whose tails let strong evidence switch an input off.

    Attributes:
        location: The center of each parameter, (inputs + 2,).
        scale: The scale of each parameter, (inputs + 2,).
    """

    location: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_rows(cls, rows: ArrayData) -> Self:
        count = rows.x.shape[1]
        support = min(rows.row_count / (ROWS_PER_LENGTH_SCALE * count), 1)
        location = np.append(np.zeros(count), [-0.5 * math.log(count) - 0.5, -4])
        scale = np.append(np.full(count, MAX_RELEVANCE_SCALE * math.sqrt(support)), [1.5, 4])
        return cls(location, scale)

    def evaluate(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log-density of `parameters`, up to a constant, and its gradient."""
        deviations = parameters - self.location
        terms = PRIOR_DEGREES * self.scale**2 + deviations**2
        factor = -(PRIOR_DEGREES + 1)
        return 0.5 * factor * float(np.log(terms).sum()), factor * deviations / terms


def optimize_process(
    rows: ArrayData, smoothness: float, rng: np.random.Generator
) -> GaussianProcess:
    """Maximize the posterior density of the parameters with Adam, for one σ² on all targets.

    Above `BATCH_SIZE` rows, the batches alternate between random rows, which identify long length
    scales, and the neighbors of a random row, which identify short ones and the noise.
    """
    prior = ParameterPrior.from_rows(rows)
    parameters = np.append(prior.location[:-1], -2)
    first_moment, second_moment = np.zeros((2, len(parameters)))
    for step in range(1, STEP_COUNT + 1):
        process, batch = GaussianProcess(parameters, smoothness), rows
        if rows.row_count > BATCH_SIZE:
            keys = rng.random(rows.row_count)
            if step % 2 == 0:
                keys = np.square(rows.x - rows.x[keys.argmin()]) @ process.input_scale**2
            batch = rows.take_rows(np.argpartition(keys, BATCH_SIZE)[:BATCH_SIZE])
        gradient = process.compute_evidence_gradient(batch, shares_variance=True)
        gradient *= rows.row_count / batch.row_count
        gradient += prior.evaluate(parameters)[1]
        first_moment += 0.3 * (gradient - first_moment)
        second_moment += 0.05 * (gradient**2 - second_moment)
        normalizer = (1 - 0.7**step) * (np.sqrt(second_moment / (1 - 0.95**step)) + 1e-8)
        rate = LEARNING_RATE * (1 - (step - 1) / STEP_COUNT)
        parameters = parameters + rate * first_moment / normalizer
    return GaussianProcess(parameters, smoothness)
