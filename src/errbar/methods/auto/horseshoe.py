"""Linear regression under the horseshoe prior (Carvalho, Polson and Scott, 2010).

Coefficient j is N(0, σ² τ² λⱼ²), with half-Cauchy scales τ and λⱼ. The prior finds a few relevant
inputs among many, and leaves large coefficients of collinear inputs unshrunk. The sampler updates τ
with the coefficients and σ integrated out (Johndrow, Orenstein and Bhattacharya, 2020).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.likelihoods.base import Likelihood
from errbar.methods.auto.censored_rows import Censoring
from errbar.methods.auto.closed_form import build_gaussian_theta, compute_held_out_log_densities
from errbar.utils.batching import split_into_chunks

MAX_STEP_COST = 2e8
"""The multiplications of one step. Above it, only the inputs most correlated with y are used."""
MAX_SIGNAL_RATIO = 1e11
"""Bounds a coefficient's prior variance over its sampling variance, for a stable factorization."""
MIN_NOISE_VARIANCE = 1e-10


class LinearProblem(NamedTuple):
    """Centered, weighted least squares for one target, with at most as many rows as inputs + 1.

    Attributes:
        x: The design matrix, or the triangular factor of its QR decomposition.
        y: The target, under the same rotation.
        gram: xᵀx if `x` has more rows than columns, else None.
        row_count: The degrees of freedom of the original rows.
    """

    x: np.ndarray
    y: np.ndarray
    gram: np.ndarray | None
    row_count: float


class ConditionalPosterior:
    """The posterior of the coefficients and σ, given the prior variances `variances` over σ².

    It factorizes a matrix over the inputs or over the rows, whichever is smaller.

    Attributes:
        log_evidence: The log marginal likelihood, up to a constant.
        mean: The posterior mean of the coefficients.
        squares: The posterior scale of σ², times `problem.row_count`.
    """

    def __init__(self, problem: LinearProblem, variances: np.ndarray) -> None:
        self.problem, self.stds = problem, np.sqrt(variances)
        x, y, gram, row_count = problem
        if gram is None:
            scaled = x * self.stds
            matrix = scaled @ scaled.T
        else:
            matrix = gram * self.stds * self.stds[:, None]
        matrix.flat[:: len(matrix) + 1] += 1
        self._root = np.linalg.cholesky(matrix)
        self.mean = self._solve_ridge(y)
        squares = np.sum((y - x @ self.mean) ** 2) + np.sum((self.mean / self.stds) ** 2)
        self.squares = squares + MIN_NOISE_VARIANCE * row_count
        log_determinant = np.log(self._root.diagonal()).sum()
        self.log_evidence = -log_determinant - 0.5 * row_count * math.log(self.squares)

    def draw_sample(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return a sample of the coefficients and of σ (Bhattacharya et al., 2016)."""
        x, y, _, row_count = self.problem
        noise_std = math.sqrt(self.squares / rng.chisquare(row_count))
        prior_sample = self.stds * rng.standard_normal(len(self.stds))
        correction = self._solve_ridge(x @ prior_sample + rng.standard_normal(len(y)))
        return self.mean + noise_std * (prior_sample - correction), noise_std

    def compute_variances(self, x: np.ndarray) -> np.ndarray:
        """Return the posterior variance over σ² of the prediction at each row of `x`."""
        from scipy.linalg import lapack  # Slow to import, and not needed for prediction.

        scaled = (x * self.stds).T
        if self.problem.gram is not None:
            return np.sum(lapack.dtrtrs(self._root, scaled, lower=True)[0] ** 2, axis=0)
        explained = lapack.dtrtrs(self._root, self.problem.x * self.stds @ scaled, lower=True)[0]
        return np.maximum(np.sum(scaled**2, axis=0) - np.sum(explained**2, axis=0), 0)

    def _solve_ridge(self, y: np.ndarray) -> np.ndarray:
        from scipy.linalg import lapack

        x, upper = self.problem.x, self._root.T
        if self.problem.gram is None:
            return self.stds**2 * (lapack.dpotrs(upper, y)[0] @ x)
        return self.stds * lapack.dpotrs(upper, self.stds * (y @ x))[0]


@dataclass(frozen=True, eq=False)
class HorseshoeMember:
    """A `ClosedFormMember` without hidden layers. Each target has its own scales.

    Attributes:
        posteriors: For each target, the conditional posterior at each sample of the scales.
        means: The weighted means of the inputs and then of the targets.
        total_weight: The sum of the row weights.
    """

    name = "linear"

    network: Perceptron
    columns: np.ndarray
    log_densities: np.ndarray
    likelihood: Likelihood
    posteriors: list[list[ConditionalPosterior]]
    means: np.ndarray
    total_weight: float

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
        """Draw `state_count` scales given `rows`, and score the indices `validation_rows`."""
        columns = _screen_inputs(rows, validation_rows)
        count, total_weight = len(columns), float(rows.weight.sum(dtype=float))
        means, matrix = _compress_rows(rows, columns)
        x, degrees = matrix[:, :count], max(total_weight - 1, 1)
        gram = x.T @ x if len(x) > count else None
        posteriors = [
            _sample_scales(LinearProblem(x, y, gram, degrees), state_count, rng)
            for y in matrix[:, count:].T
        ]
        validation = rows.take_rows(validation_rows)
        inputs, targets = validation.x[:, columns] - means[:count], validation.y - means[count:]
        residuals, variances = np.empty((2, state_count, *targets.shape))
        for state, target in np.ndindex(state_count, len(posteriors)):
            posterior = posteriors[target][state]
            variance = posterior.compute_variances(inputs) + 1 / total_weight
            factor = 1 / np.maximum(1 - validation.weight * variance, 1e-12)
            residuals[state, :, target] = factor * (targets[:, target] - inputs @ posterior.mean)
            variances[state, :, target] = posterior.squares / degrees * (1 + factor * variance)
        log_densities = compute_held_out_log_densities(
            [*residuals], [*variances], likelihood, censoring
        )
        network = Perceptron(count, (), likelihood.output_count)
        return cls(network, columns, log_densities, likelihood, posteriors, means, total_weight)

    def draw_thetas(self, count: int, rng: np.random.Generator) -> np.ndarray:
        thetas, (input_means, target_means) = [], np.split(self.means, [len(self.columns)])
        for state in np.resize(rng.permutation(len(self.posteriors[0])), count):
            samples = [posteriors[state].draw_sample(rng) for posteriors in self.posteriors]
            weights, noise_stds = map(np.array, zip(*samples, strict=True))
            errors = rng.normal(0, noise_stds / math.sqrt(self.total_weight))
            matrix = np.column_stack([weights, target_means + errors - weights @ input_means])
            thetas.append(build_gaussian_theta(self.network, self.likelihood, [matrix], noise_stds))
        return np.array(thetas)


def _screen_inputs(rows: ArrayData, validation_rows: np.ndarray) -> np.ndarray:
    """Return the indices of the inputs that `MAX_STEP_COST` allows (Fan and Lv, 2008)."""
    count = int(max(MAX_STEP_COST / rows.row_count**2, MAX_STEP_COST ** (1 / 3)))
    if rows.x.shape[1] <= count:
        return np.arange(rows.x.shape[1])
    weight = rows.weight.copy()
    if 2 * len(validation_rows) < rows.row_count:
        weight[validation_rows] = 0
    covariances = (weight[:, None] * (rows.y - np.average(rows.y, 0, weight))).T @ rows.x
    return np.sort(np.argsort(-abs(covariances).max(axis=0))[:count])


def _compress_rows(rows: ArrayData, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of [x, y], and a matrix with the Gram matrix of the centered [x, y]."""
    chunks = split_into_chunks(rows.row_count, 8192)

    def get_values(chunk: slice) -> np.ndarray:
        return np.hstack([rows.x[chunk, columns], rows.y[chunk]], dtype=float)

    means = sum(rows.weight[chunk] @ get_values(chunk) for chunk in chunks)
    means /= rows.weight.sum(dtype=float)
    matrix = np.zeros((0, len(means)))
    for chunk in chunks:
        centered = (get_values(chunk) - means) * np.sqrt(rows.weight[chunk, None], dtype=float)
        matrix = np.asarray(np.linalg.qr(np.vstack([matrix, centered]), mode="r"))
    return means, matrix


def _sample_scales(
    problem: LinearProblem, state_count: int, rng: np.random.Generator
) -> list[ConditionalPosterior]:
    """Run a Markov chain on the scales, and return `state_count` of its states."""
    input_count = problem.x.shape[1]
    thinning = int(np.clip(2e7 / (min(problem.x.shape) ** 2 * input_count), 2, 4))
    if problem.row_count > 3 * input_count:  # The scales of identified coefficients mix quickly.
        thinning = 1
    # Half-Cauchy scales that expect about one relevant input (Piironen and Vehtari, 2017).
    log_prior_variance = -math.log(problem.row_count * input_count)
    log_variance, local_variances = -math.log(input_count), np.ones(input_count)
    max_variance = MAX_SIGNAL_RATIO / max(np.sum(problem.x**2, axis=0).max(), 1)

    def evaluate_state(log_variance: float) -> tuple[ConditionalPosterior, float]:
        variances = np.clip(math.exp(log_variance) * local_variances, 1e-30, max_variance)
        posterior = ConditionalPosterior(problem, variances)
        excess = log_variance - log_prior_variance
        return posterior, posterior.log_evidence + excess / 2 - np.logaddexp(0, excess)

    states = []
    for step in range(2 * state_count * thinning):
        posterior, log_density = evaluate_state(log_variance)
        proposal = log_variance + rng.normal(0, 0.8)
        proposed_posterior, proposed_density = evaluate_state(proposal)
        if proposed_density - log_density > -rng.exponential():
            posterior, log_variance = proposed_posterior, proposal
        if step >= state_count * thinning and step % thinning == 0:
            states.append(posterior)
        weights, noise_std = posterior.draw_sample(rng)
        # A half-Cauchy scale is a mixture of inverse gammas (Makalic and Schmidt, 2016).
        rates = rng.exponential(size=input_count) / (1 + 1 / local_variances)
        rates += 0.5 * (weights / noise_std) ** 2 / math.exp(log_variance)
        local_variances = rates / rng.exponential(size=input_count)
    return states
