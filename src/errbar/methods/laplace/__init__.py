"""The Laplace approximation (Ritter et al., 2018; Immer et al., 2021).

    q(θ) = N(mode, (H + τ)⁻¹),   H = Σ JᵀΛJ ≈ N·E[aaᵀ] ⊗ E[ggᵀ] for each layer

Λ is the likelihood's Fisher information, a is a layer's input and g a square root of Λ
backpropagated to the layer's outputs. The prior precisions τ and the noise maximize the marginal
likelihood. Predictions use the network linearized at the mode, with covariance J(H + τ)⁻¹Jᵀ.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.core.posterior import Posterior
from errbar.curvature.ggn import (
    CURVATURE_STRUCTURES,
    CurvatureStructure,
    estimate_memory_gib,
    has_diagonal_units,
)
from errbar.curvature.sampled import DEFAULT_JVP_COUNT, is_sampling_cheaper
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.methods.laplace.corrections import apply_corrections
from errbar.methods.laplace.links import (
    MAX_JOINT_OUTPUT_COUNT,
    generate_mixing_samples,
    generate_normal_samples,
)
from errbar.methods.laplace.logit_scale import estimate_logit_scale
from errbar.methods.laplace.online import update_posterior
from errbar.methods.laplace.posterior import LaplacePosterior
from errbar.methods.laplace.replay import LaplaceReplayBuffer
from errbar.methods.laplace.validation import tune_on_validation
from errbar.methods.map_based import MAPBasedMethod
from errbar.methods.presets import PublishedMethod
from errbar.serialization.registry import stored
from errbar.training.error_cap import compute_error_scale, estimate_test_error
from errbar.training.map import TrainingRun, train_map
from errbar.training.marginal_likelihood import MAPEstimate
from errbar.training.noise import fit_shape_parameters
from errbar.training.optimizer import initialize_theta
from errbar.utils.arrays import get_namespace
from errbar.utils.batching import count_rows

CORRECTIONS = (
    "tempering",
    "logit_scaling",
    "damping",
    "error_cap",
    "linear_norms",
    "last_layer_widening",
    "noise_floor",
)
MIN_ROWS_FOR_CORRECTIONS = 32
MAX_POSITION_SAMPLE_COUNT = 32
"""The limit on `samples` where each row has outputs for many positions."""
REFIT_GROWTH_FACTOR = 1.1
"""Refitting only after the row count has grown by this factor keeps the total time linear."""


@stored("laplace")
@dataclass(frozen=True, kw_only=True)
class Laplace(PublishedMethod, MAPBasedMethod):
    """A Gaussian posterior around a mode. A PyTorch module is not trained unless `epochs` is set.

    Attributes:
        curvature: "kron" (default), "diagonal" or "full".
        weights: The weights that the posterior covers: "all" (default) or "last-layer".
        noise: The noise std, in the units of the network's outputs. Default None: tuned.
        samples: The output samples per prediction, for a non-Gaussian likelihood. Default 128.
        prediction: How a module's output covariance is computed: "exact", "sampled" from
            Jacobian-vector products, or "auto" (default), which samples where that is cheaper.
        jvp_count: The number of Jacobian-vector products of a sampled prediction. Default 12.
        epochs: The number of epochs. Default None: derived from the row count and the network.
        batch_size: The rows per step. Default None: 32, rising to 256 with the row count.
        learning_rate: Adam's peak rate. Default None: 0.01, less for wide or pretrained networks.
        prior_precision: The prior precision of every weight. Default None: tuned for each layer.
        prior_std: Sets `prior_precision` to its inverse square. Default None.
        max_memory: The memory limit of the curvature, in GiB. Default 4.
        preset: "default", or "paper", which turns off each correction below that is None.
        tempering: Whether a classifier's covariance is scaled down, if the prior is tuned.
        logit_scaling: Whether an overconfident module's logits are scaled, if the prior is tuned.
        damping: Whether sampled networks use a larger prior precision.
        error_cap: Whether a regression module's error is capped by a leave-one-out estimate.
        linear_norms: Whether a regression module's prior is tuned on the linearized weights.
        last_layer_widening: Whether a last-layer regression takes the error of a full fit.
        noise_floor: Whether input-dependent noise has a tuned lower bound.
    """

    name = "laplace"
    title = "Kronecker-factored Laplace approximation"
    supports_partial_fit = True
    presets: ClassVar = {
        "default": dict.fromkeys(CORRECTIONS, True),
        "paper": dict.fromkeys(CORRECTIONS, False),
    }

    curvature: CurvatureStructure = "kron"
    weights: Literal["all", "last-layer"] = "all"
    noise: float | None = None
    samples: int = 128
    prediction: Literal["auto", "exact", "sampled"] = "auto"
    jvp_count: int = DEFAULT_JVP_COUNT
    tempering: bool | None = None
    logit_scaling: bool | None = None
    damping: bool | None = None
    error_cap: bool | None = None
    linear_norms: bool | None = None
    last_layer_widening: bool | None = None
    noise_floor: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_choice("curvature", *CURVATURE_STRUCTURES)
        self.validate_choice("weights", "all", "last-layer")
        self.validate_choice("prediction", "auto", "exact", "sampled")
        self.validate_counts("samples", "jvp_count")
        self.validate_positive("noise")
        self.validate_switches(*CORRECTIONS)

    @property
    def has_explicit_noise(self) -> bool:
        return self.noise is not None

    @property
    def uses_pretrained_weights(self) -> bool:
        return self.epochs is None

    @property
    def tunes_all_hyperparameters(self) -> bool:
        """Whether neither `noise` nor `prior_precision` is given."""
        return not (self.has_explicit_noise or self.has_explicit_prior)

    def with_all_weights(self) -> Self:
        return replace(self, weights="all")

    def fit(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        rng: np.random.Generator,
        validation: Data | None = None,
    ) -> LaplacePosterior:
        """Fit as `Method.fit` does. The rows `validation`, if given, tune the prior and noise."""
        is_valid = self.noise is None or likelihood.noise_scale_count > 0
        self.validate_setting("noise", is_valid, f"None with the {likelihood.name} likelihood")
        is_supported = self.prediction != "sampled" or network.supports_jvps
        self.validate_setting("prediction", is_supported, "'auto' or 'exact' on a table")
        self._check_memory(network)
        settings, tune_prior = self.resolve_preset(), not self.has_explicit_prior
        mode = settings._estimate_mode(network, likelihood, data, rng)
        normal_samples, jvp_seed, uses_probit = self._plan_prediction(mode, data, rng)
        posterior = LaplacePosterior(
            mode.network,
            mode.likelihood,
            mode.theta,
            mode.precision,
            network.asarray(normal_samples),
            mode.statistics.row_count,
            replay_buffer=LaplaceReplayBuffer.from_datasets([data], likelihood, data.row_count),
            jvp_seed=jvp_seed,
            uses_probit=uses_probit,
            diagnostics=mode.diagnostics,
            history=mode.history,
        )
        if validation is not None:
            posterior = tune_on_validation(
                posterior,
                validation,
                rng,
                tune_prior=tune_prior,
                tune_noise=self.noise is None,
                scale_logits=bool(settings.logit_scaling),
            )
        elif self.tunes_all_hyperparameters and self.weights == "all":
            posterior = settings._correct_overfitting(posterior, mode, data, rng)
        return settings._apply_corrections(posterior, data, rng, can_temper=validation is None)

    def _plan_prediction(
        self, mode: MAPEstimate, data: Data, rng: np.random.Generator
    ) -> tuple[np.ndarray, int | None, bool]:
        """Return the `normal_samples`, `jvp_seed` and `uses_probit` of the posterior at `mode`."""
        network, output_count = mode.network, mode.likelihood.output_count
        x, y, _ = next(data.iter_batches(1))
        position_count, count = len(y) // count_rows(x), self.samples
        is_sampled = self.prediction == "sampled"
        if self.prediction == "auto" and self.curvature != "full" and self.preset != "paper":
            is_sampled = is_sampling_cheaper(network, mode.theta[: network.weight_count], x)
        if position_count > 1 and position_count * output_count > MAX_JOINT_OUTPUT_COUNT:
            count = min(count, MAX_POSITION_SAMPLE_COUNT)
        if is_sampled:
            count = count if output_count <= MAX_JOINT_OUTPUT_COUNT else 0
            mixing = generate_mixing_samples(count, self.jvp_count, rng)
            return mixing, int(rng.integers(2**31)), False
        # The logits of a layer with a diagonal factor are independent, so sampling them is exact.
        uses_probit = position_count == 1 and not has_diagonal_units(network.blocks[-1])
        return generate_normal_samples(count, output_count, rng), None, uses_probit

    def _estimate_mode(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> MAPEstimate:
        """Train `network` unless it is used as it is, and maximize the evidence at the mode."""
        tuner = self._build_tuner(network, likelihood, self.noise)
        theta = initialize_theta(network, likelihood, rng)
        if self.uses_pretrained_weights and network.pretrained:
            tuner = replace(tuner, uses_linear_norms=bool(self.linear_norms))
            theta = fit_shape_parameters(network, likelihood, theta, data, rng)
            run = TrainingRun(tuner, theta, None, {}, {})
        else:
            config = self._build_config(noise_floor=bool(self.noise_floor))
            run = train_map(tuner, theta, data, rng, config)
        tuner = replace(run.tuner, structure=self.curvature)
        if self.weights == "last-layer":
            head, weights = network.select_last_layer(run.theta[: network.weight_count])
            theta = get_namespace(theta).concat([weights, run.theta[network.weight_count :]])
            tuner = replace(tuner, network=head, first_block=len(head.blocks) - 1)
            run = run._replace(theta=theta, prior=None, log_evidences={})
        return run._replace(tuner=tuner).maximize_evidence(data, rng)

    def _correct_overfitting(
        self, posterior: LaplacePosterior, mode: MAPEstimate, data: Data, rng: np.random.Generator
    ) -> LaplacePosterior:
        """Apply the corrections that rest on leave-one-out estimates for a trained module."""
        if self.logit_scaling:
            posterior = posterior.with_logit_scale(estimate_logit_scale(mode, data, rng))
        if self.error_cap and (error := estimate_test_error(mode, data, rng)) is not None:
            diagnostics = {"leave_one_out_error": float(np.sqrt(np.mean(error**2)))}
            posterior = replace(posterior, diagnostics=posterior.diagnostics | diagnostics)
            return posterior.scale_error(compute_error_scale(mode, error))
        return posterior

    def _apply_corrections(
        self,
        posterior: LaplacePosterior,
        data: Data,
        rng: np.random.Generator,
        can_temper: bool = True,
    ) -> LaplacePosterior:
        temper = bool(self.tempering) and can_temper and not self.has_explicit_prior
        return apply_corrections(posterior, data, rng, temper=temper, damp=bool(self.damping))

    def update(
        self, posterior: Posterior, data: Data, rng: np.random.Generator
    ) -> LaplacePosterior:
        """Condition on `data`: by a refit on the replay buffer if one is due, else online."""
        if not isinstance(posterior, LaplacePosterior):
            raise ErrbarError("laplace can only update a model that it fitted itself.")
        buffer = posterior.replay_buffer.append_rows(data)
        refit_row_count = REFIT_GROWTH_FACTOR * buffer.fitted_row_count
        if buffer.rows and buffer.likelihood and buffer.rows.row_count >= refit_row_count:
            return self.fit(posterior.network, buffer.likelihood, buffer.rows, rng)
        untempered = replace(posterior.with_temperature(1.0), replay_buffer=buffer)
        updated = update_posterior(untempered, data, self.curvature, self.noise is None, rng)
        if data.row_count < MIN_ROWS_FOR_CORRECTIONS:
            return updated.with_temperature(posterior.temperature)
        return self.resolve_preset()._apply_corrections(updated, data, rng)

    def _check_memory(self, network: Network) -> None:
        """Raise, naming settings that would fit, if the curvature exceeds `max_memory`."""
        blocks = network.blocks[-1:] if self.weights == "last-layer" else network.blocks
        required_gib = estimate_memory_gib(self.curvature, blocks)
        if required_gib <= self.max_memory:
            return
        alternatives = (
            f"use laplace:curvature={structure}{suffix}, or "
            for subset, suffix in ((blocks, ""), (blocks[-1:], ":weights=last-layer"))
            for structure in CURVATURE_STRUCTURES
            if estimate_memory_gib(structure, subset) <= self.max_memory
        )
        size = sum(block.row_count * block.column_count for block in blocks)
        raise ErrbarError(
            f"laplace: {self.curvature} curvature for {size:,} weights needs {required_gib:,.1f} "
            f"GiB, more than max_memory={self.max_memory:g}; {next(alternatives, '')}raise "
            "max_memory."
        )
