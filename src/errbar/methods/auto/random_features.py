"""A Gaussian process for few rows, whose samples are networks of random Fourier features.

Metropolis steps sample the length scales, the noise and the smoothness under the exact kernel. Each
network draws its hidden layer from that kernel's spectral density (Rahimi and Recht, 2007), and its
output layer from the exact conditional posterior.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.likelihoods.base import Likelihood
from errbar.methods.auto.censored_rows import Censoring
from errbar.methods.auto.closed_form import build_gaussian_theta, compute_held_out_log_densities
from errbar.methods.auto.gaussian_process import (
    GaussianProcess,
    ParameterPrior,
    invert_covariance,
)

MIN_WIDTH, MAX_WIDTH = 256, 512
MAX_ROW_COUNT = 200
"""More rows would need more features than a prediction can afford."""
MAX_INPUT_COUNT = 12
"""With more length scales, the Metropolis chain mixes too slowly to score itself reliably."""
MAX_LOG_PARAMETER = 25
SMOOTHNESS_VALUES = (1.5, 2.5, math.inf)


@dataclass(frozen=True, eq=False)
class RandomFeatureMember:
    """A `ClosedFormMember` with one hidden layer of sine units.

    Attributes:
        rows: The training rows, in float64.
        processes: Posterior samples of the kernel.
    """

    name = "gaussian-process"

    network: Perceptron
    columns: np.ndarray
    log_densities: np.ndarray
    likelihood: Likelihood
    rows: ArrayData
    processes: list[GaussianProcess]

    @classmethod
    def fit(
        cls,
        rows: ArrayData,
        likelihood: Likelihood,
        validation_rows: np.ndarray,
        state_count: int,
        rng: np.random.Generator,
        censoring: Censoring | None = None,
    ) -> Self:
        """Draw `state_count` kernels given `rows`, and score the indices `validation_rows`."""
        rows = ArrayData.from_arrays(rows.x, rows.y, rows.weight, float)
        processes, residuals, variances = _sample_processes(rows, state_count, rng), [], []
        for process in processes:
            precision = invert_covariance(process.compute_covariance(rows))
            coefficients, diagonal = precision @ rows.y, precision.diagonal()[:, None]
            signal_variance = np.mean(coefficients * rows.y, axis=0)
            # A row's weight is its multiplicity; the prediction is for one observation.
            excess = process.noise_ratio * (1 - 1 / rows.weight[:, None])
            ratios = np.maximum(1 / diagonal + excess, process.noise_ratio)
            residuals.append((coefficients / diagonal)[validation_rows])
            variances.append((signal_variance * ratios)[validation_rows])
        log_densities = compute_held_out_log_densities(residuals, variances, likelihood, censoring)
        input_count, width = rows.x.shape[1], int(np.clip(4 * rows.row_count, MIN_WIDTH, MAX_WIDTH))
        network = Perceptron(input_count, (width,), likelihood.output_count, "sin")
        return cls(network, np.arange(input_count), log_densities, likelihood, rows, processes)

    def draw_thetas(self, count: int, rng: np.random.Generator) -> np.ndarray:
        counts = np.bincount(np.resize(rng.permutation(len(self.processes)), count))
        pairs = zip(self.processes, counts, strict=False)
        return np.concatenate([self._draw_networks(*pair, rng) for pair in pairs if pair[1]])

    def _draw_networks(
        self, process: GaussianProcess, count: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Condition `count` prior samples on the rows by Matheron's rule (Wilson et al., 2020)."""
        rows, (width,) = self.rows, self.network.hidden_sizes
        frequencies, amplitude = _draw_frequencies(process, width, rng)
        phases = rng.uniform(-math.pi, math.pi, width)
        units = amplitude * np.sin(rows.x @ frequencies.T + phases, dtype=np.float32)
        features = np.column_stack([units, np.ones(rows.row_count)])
        noise_ratios = process.compute_noise_ratios(rows)
        precision = invert_covariance(features @ features.T + np.diag(noise_ratios))
        squares = np.sum(precision @ rows.y * rows.y, axis=0)
        thetas = []
        for _ in range(count):
            std = np.sqrt(squares / rng.chisquare(rows.row_count, len(squares)))
            weights = std * rng.standard_normal((width + 1, len(std)))
            noise = std * np.sqrt(noise_ratios)[:, None] * rng.standard_normal(rows.y.shape)
            weights += features.T @ (precision @ (rows.y - features @ weights - noise))
            weights[:-1] *= amplitude[:, None]
            matrices = np.column_stack([frequencies, phases]), weights.T
            noise_stds = std * math.sqrt(process.noise_ratio)
            thetas.append(build_gaussian_theta(self.network, self.likelihood, matrices, noise_stds))
        return thetas


def _draw_frequencies(
    process: GaussianProcess, width: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the units' frequencies (units, inputs) and amplitudes, by importance sampling.

    Interpolation with little noise depends on the spectral density's tail, so that is oversampled.
    """
    scale = process.input_scale
    normals, factors = rng.standard_normal((width, len(scale))), 1 + 1.5 * scale / scale.max()
    normals[::2] *= factors
    log_ratios = 0.5 * normals**2 @ (1 - factors**-2) - np.log(factors).sum()
    importance = np.exp(-np.logaddexp(0, log_ratios))
    if (shape := process.smoothness) < math.inf:
        # A Matérn kernel's spectral density is a Gaussian whose precision is Gamma(ν) / ν.
        gammas = np.maximum(rng.standard_gamma(shape / 2, width), 1e-4)
        normals *= np.sqrt(shape / gammas)[:, None]
        importance *= gammas ** (shape / 2)
    return normals * scale, np.sqrt(2 * importance / importance.sum())


def _sample_processes(
    rows: ArrayData, state_count: int, rng: np.random.Generator
) -> list[GaussianProcess]:
    """Run a Metropolis chain from the posterior mode, and return `state_count` of its states."""
    from scipy.optimize import minimize  # Slow to import, and not needed for prediction.

    prior = ParameterPrior.from_rows(rows)

    def compute_log_posterior(process: GaussianProcess) -> float:
        if abs(process.parameters).max() > MAX_LOG_PARAMETER:
            return -math.inf
        return process.compute_log_evidence(rows) + prior.evaluate(process.parameters)[0]

    def find_mode(smoothness: float) -> GaussianProcess:
        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            process = GaussianProcess(parameters, smoothness)
            if (log_posterior := compute_log_posterior(process)) == -math.inf:
                return 1e10, np.zeros(len(parameters))
            gradient = process.compute_evidence_gradient(rows, shares_variance=False)
            return -log_posterior, -gradient - prior.evaluate(parameters)[1]

        options = {"maxfun": int(np.clip(4000 // rows.row_count, 20, 60)), "ftol": 1e-4}
        result = minimize(
            compute_loss, prior.location, jac=True, method="L-BFGS-B", options=options
        )
        return GaussianProcess(result.x, smoothness)

    # The smoothness seldom changes once the noise is low, so the chain starts at the better mode.
    current = max(map(find_mode, SMOOTHNESS_VALUES[1:]), key=compute_log_posterior)
    log_posterior, states = compute_log_posterior(current), []
    thinning = int(np.clip(600 // rows.row_count, 6, 15))
    for _ in range(state_count + state_count // 4):
        for step in range(thinning):
            parameters, smoothness = current.parameters.copy(), current.smoothness
            step_size = rng.choice([0.15, 0.5])
            if step % 3 == 0:  # The smoothness, the shared scale and the noise are correlated.
                parameters[-2:] += step_size * prior.scale[-2:] * rng.standard_normal(2)
                smoothness = float(rng.choice(SMOOTHNESS_VALUES))
            else:
                indices = rng.integers(len(parameters), size=1 + len(parameters) // 8)
                steps = step_size * rng.standard_normal(len(indices))
                parameters[indices] += prior.scale[indices] * steps
            proposal = GaussianProcess(parameters, smoothness)
            proposed = compute_log_posterior(proposal)
            if proposed - log_posterior > -rng.exponential():
                current, log_posterior = proposal, proposed
        states.append(current)
    return states[-state_count:]
