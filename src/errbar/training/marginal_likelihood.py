"""Tuning of the prior precisions and the noise by the marginal likelihood (MacKay, 1992).

The Laplace approximation of the log marginal likelihood, or log evidence, is

    log p(D) ≈ log p(D | θ) − ½ Σ τ_l ‖θ_l‖² − ½ log det(I + H/τ).

At fixed weights it is concave in the logarithms of the τ_l and of the noise precision, so Newton's
method finds its maximum in a few steps.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.curvature.ggn import CurvatureStructure, FitStatistics, compute_ggn
from errbar.curvature.output_covariance import LinearizedNetwork
from errbar.curvature.precision import Precision
from errbar.curvature.sampled import SampledNetwork, is_sampling_cheaper
from errbar.likelihoods.base import Likelihood
from errbar.training.noise import get_noise_scales, replace_noise_scales
from errbar.training.selection import sample_probe_inputs
from errbar.utils.arrays import Array, get_namespace

# A weak Gamma hyperprior on each τ, which keeps τ finite for a layer that the data do not use.
PSEUDO_WEIGHT_COUNT, PSEUDO_SQUARED_NORM = 0.1, 1e-3
MAX_PASS_COUNT = 6
MAX_REFIT_COUNT = 8


class MAPEstimate(NamedTuple):
    """A mode with tuned hyperparameters, and the Gaussian approximation around it.

    Attributes:
        network: The network.
        likelihood: The likelihood, with the minimum noise that training chose.
        theta: The weights followed by the tuned noise parameters.
        precision: The posterior precision at the tuned prior.
        statistics: The fit statistics on the training rows.
        effective_count: γ, the effective number of parameters.
        log_evidence: The log marginal likelihood, maximized over the tuned hyperparameters.
        history: The training history, as in `Posterior.history`; empty without training.
    """

    network: Network
    likelihood: Likelihood
    theta: Array
    precision: Precision
    statistics: FitStatistics
    effective_count: float
    log_evidence: float
    history: dict[str, np.ndarray]

    @property
    def leverage(self) -> float:
        """γ/N, where N counts the target values; at most 0.99."""
        value_count = self.statistics.row_count * max(len(self.statistics.rss), 1)
        return min(self.effective_count / value_count, 0.99)

    @property
    def noise_scales(self) -> np.ndarray:
        """σ for each target; empty unless the noise is constant."""
        return get_noise_scales(self.network, self.likelihood, self.theta)

    @property
    def expected_error(self) -> np.ndarray:
        """σ·√(1 + γ/N) for each target: the expected RMSE of this one network on new rows."""
        return self.noise_scales * np.sqrt(1 + self.leverage)

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The log evidence, γ and each layer's prior precision, as JSON values."""
        names = [block.name for block in self.network.blocks[-len(self.precision.prior) :]]
        return {
            "log_evidence": self.log_evidence,
            "effective_parameters": self.effective_count,
            "prior_precision": dict(zip(names, self.precision.prior, strict=True)),
        }

    def build_theta(self, noise_scales: np.ndarray) -> Array:
        """Return `theta` with the noise scales `noise_scales`."""
        return replace_noise_scales(self.network, self.likelihood, self.theta, noise_scales)


@dataclass(frozen=True)
class EvidenceTuner:
    """Maximizes the log evidence over the hyperparameters that are not fixed.

    Attributes:
        network: The network.
        likelihood: The likelihood.
        structure: The curvature structure: "kron", "diagonal" or "full".
        fixed_prior: The prior precision of every weight. Default None: tuned for each block.
        fixed_noise: The noise scale of every target. Default None: tuned for each target.
        first_block: The index of the first block that the posterior covers. Default 0.
        uses_linear_norms: Whether to tune the prior on the linearized model's weights, for a
            network that was trained under an unknown prior. Default False.
        direction_count: The `direction_count` of `compute_ggn`. Default None.
    """

    network: Network
    likelihood: Likelihood
    structure: CurvatureStructure
    fixed_prior: float | None = None
    fixed_noise: float | None = None
    first_block: int = 0
    uses_linear_norms: bool = False
    direction_count: int | None = None

    @property
    def tunes_noise(self) -> bool:
        """Whether the likelihood has constant noise scales that are not fixed."""
        return self.likelihood.noise_scale_count > 0 and self.fixed_noise is None

    def apply_fixed_noise(self, theta: Array) -> Array:
        """Return `theta` with every noise scale at `fixed_noise`, if that is set."""
        if self.fixed_noise is None:
            return theta
        scales = np.full(self.likelihood.noise_scale_count, self.fixed_noise)
        return replace_noise_scales(self.network, self.likelihood, theta, scales)

    def maximize_evidence(
        self,
        theta: Array,
        data: Data,
        rng: np.random.Generator,
        prior: tuple[float, ...] | None,
        row_multiplier: float = 1.0,
    ) -> MAPEstimate:
        """Repeat `tune_hyperparameters` at `theta`, from `prior`, until the noise converges.

        A common factor on Gaussian noise only rescales the curvature, so it needs one pass over
        `data`. Any other change of the noise needs a new curvature.
        """
        theta = self.apply_fixed_noise(theta)
        for _ in range(MAX_PASS_COUNT):
            estimate = self.tune_hyperparameters(theta, data, rng, prior, row_multiplier)
            if not self.tunes_noise:
                break
            scales = self.estimate_noise_scales(estimate, data, rng)
            change = np.log(scales / get_noise_scales(self.network, self.likelihood, theta))
            residual = (
                np.ptp(change) if self.likelihood.is_homoscedastic_gaussian else max(abs(change))
            )
            if residual < 0.01:
                break
            theta, prior = estimate.build_theta(scales), estimate.precision.prior
        return estimate

    def tune_hyperparameters(
        self,
        theta: Array,
        data: Data,
        rng: np.random.Generator,
        initial_prior: tuple[float, ...] | None,
        row_multiplier: float = 1.0,
    ) -> MAPEstimate:
        """Tune the prior precisions and one factor on all noise scales, in one pass over `data`.

        Args:
            theta: The weights followed by the noise parameters.
            data: The training rows, or a sample of them.
            rng: The generator for `compute_ggn`.
            initial_prior: Each block's initial prior precision; None for `fixed_prior` or 1.
            row_multiplier: The number of training rows that each row represents. Default 1.
        """
        network, likelihood = self.network, self.likelihood
        norms = self._compute_squared_norms(theta)
        prior = np.array(initial_prior or [self.fixed_prior or 1.0] * len(norms), float)
        precision, statistics = compute_ggn(
            self.structure,
            network,
            likelihood,
            theta,
            data,
            self.first_block,
            rng,
            self.direction_count,
        )
        if row_multiplier != 1:
            precision = precision.with_hyperparameters(prior, row_multiplier)
            statistics = FitStatistics._make(row_multiplier * total for total in statistics)
        row_count, log_likelihood, rss = statistics
        scales = get_noise_scales(network, likelihood, theta)
        value_count, total_rss = row_count * len(scales), self._clip_rss(statistics, scales).sum()
        prior, gain = self._run_newton(precision, prior, norms, value_count, total_rss)

        def compute_log_likelihood(gain: float) -> float:
            return log_likelihood + (value_count * np.log(gain) - (gain - 1) * rss.sum()) / 2

        log_determinant = precision.compute_log_determinant(prior / gain)
        evidence = float(compute_log_likelihood(gain) - (prior @ norms + log_determinant.value) / 2)
        for _ in range(MAX_REFIT_COUNT if self._needs_linear_model_norms else 0):
            previous, tuned = prior, precision.with_hyperparameters(prior, gain)
            linear_norms = self._compute_linear_model_norms(theta, tuned)
            prior, gain = self._run_newton(precision, prior, linear_norms, value_count, total_rss)
            log_determinant = precision.compute_log_determinant(prior / gain)
            if np.abs(np.log(prior / previous)).max() < 0.2:
                break
        precision = precision.with_hyperparameters(prior, gain)
        if self.tunes_noise:
            theta = replace_noise_scales(network, likelihood, theta, scales / np.sqrt(gain))
            statistics = FitStatistics(row_count, compute_log_likelihood(gain), rss * gain)
        count = float(log_determinant.effective_counts.sum())
        return MAPEstimate(network, likelihood, theta, precision, statistics, count, evidence, {})

    def estimate_noise_scales(
        self, estimate: MAPEstimate, data: Data, rng: np.random.Generator
    ) -> np.ndarray:
        """Return each target's σ from σ² = RSS / (N − its effective parameter count)."""
        network, scales = self.network, estimate.noise_scales
        if len(scales) < 2 or not self.tunes_noise:
            return scales
        # γ = tr(Λ⁻¹H) is the sum of output variance / σ² over the rows and the targets.
        x, weights = sample_probe_inputs(network, data, rng), estimate.theta[: network.weight_count]
        is_sampled = is_sampling_cheaper(network, weights, x)
        linearized_class = SampledNetwork if is_sampled else LinearizedNetwork
        linearized = linearized_class(network, estimate.theta, estimate.precision)
        variance = linearized.compute_output_moments(x, joint=False)[1]
        total_variance = network.sum_over_ranks(get_namespace(variance).sum(variance, axis=0))
        ratios = network.to_numpy(total_variance) / scales**2 + 1e-30
        row_count = estimate.statistics.row_count
        residual_dof = row_count - estimate.effective_count * ratios / ratios.sum()
        residual_dof = np.maximum(residual_dof, row_count * (1 - estimate.leverage) / 2)
        return scales * np.sqrt(self._clip_rss(estimate.statistics, scales) / residual_dof)

    @property
    def _needs_linear_model_norms(self) -> bool:
        """Whether `uses_linear_norms` applies: to hidden layers, with prior and noise both tuned.

        With full curvature the iteration diverges to an infinite prior precision.
        """
        has_hidden = len(self.network.blocks) - self.first_block > 1
        is_tuned = self.tunes_noise and self.fixed_prior is None
        return self.uses_linear_norms and has_hidden and is_tuned and self.structure != "full"

    def _compute_linear_model_norms(self, theta: Array, precision: Precision) -> np.ndarray:
        """Return each block's ‖Λ⁻¹Hθ‖², the squared norm of the linearized model's weights.

        Without weight decay, `theta` keeps its initialization in the null space of H, which the
        evidence would explain by a wide prior and a large noise.
        """
        xp, blocks = get_namespace(theta), self.network.blocks[self.first_block :]
        pairs = zip(blocks, precision.prior, strict=True)
        decay = xp.concat([theta[block.span] * prior for block, prior in pairs])
        shrinkage = precision.multiply_root(precision.multiply_root_transpose(decay[None]))[0]
        weights, span = xp.zeros_like(theta), slice(blocks[0].start, self.network.weight_count)
        weights[span] = theta[span] - shrinkage
        return self._compute_squared_norms(weights)

    def _compute_squared_norms(self, theta: Array) -> np.ndarray:
        blocks = self.network.blocks[self.first_block :]
        return np.array([float((theta[block.span] ** 2).sum()) for block in blocks])

    def _clip_rss(self, statistics: FitStatistics, scales: np.ndarray) -> np.ndarray:
        """Bound the RSS below, so that the tuned noise exceeds the likelihood's minimum."""
        min_std = 1.01 * self.likelihood.min_noise_std
        min_rss = statistics.row_count * (min_std / scales) ** 2
        return np.maximum(statistics.rss[: len(scales)], min_rss)

    def _run_newton(
        self, precision: Precision, prior: np.ndarray, norms: np.ndarray, count: float, rss: float
    ) -> tuple[np.ndarray, float]:
        """Return the optimal prior and the gain on the noise precision, for `count` residuals."""
        is_free = np.append(np.full(len(prior), self.fixed_prior is None), self.tunes_noise)
        logs = np.append(np.log(prior), np.log(count / rss) if self.tunes_noise else 0.0)
        # The determinant depends on log τ − log gain for each block.
        difference = np.column_stack([np.eye(len(prior)), -np.ones(len(prior))])
        counts = np.append(np.full(len(prior), PSEUDO_WEIGHT_COUNT), count)
        squares = np.append(norms + PSEUDO_SQUARED_NORM, rss)
        for _ in range(100 if is_free.any() else 0):
            log_determinant = precision.compute_log_determinant(np.exp(difference @ logs))
            penalties = np.exp(logs) * squares
            gradient = counts - penalties + log_determinant.effective_counts @ difference
            hessian = np.diag(penalties) + difference.T @ log_determinant.hessian @ difference
            step = np.linalg.solve(hessian[np.ix_(is_free, is_free)], gradient[is_free])
            logs[is_free] += step * min(1.0, 1.5 / max(np.abs(step).max(), 1e-12))
            if np.abs(step).max() < 0.02:  # Convergence is quadratic: the error is now about 1e-4.
                break
        return np.where(is_free[:-1], np.exp(logs[:-1]), prior), float(np.exp(logs[-1]))
