"""Monte Carlo dropout (Gal and Ghahramani, 2016).

    p(y | x) ≈ (1/M) Σ p(y | x, θ, mask_m)

The network is trained with dropout, and predicts with M masks that are drawn once. Validation rows
select the noise, and the network is then retrained on all rows. By default they also select the
rate, and the marginal likelihood sets each layer's weight decay.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData, Data
from errbar.core.network import Network
from errbar.core.posterior import Posterior, Samples
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.missing import compute_observed_log_prob, zero_missing
from errbar.methods.base import ModelConfig
from errbar.methods.input_dropout import InputDropoutPerceptron
from errbar.methods.map_based import MAPBasedMethod
from errbar.methods.presets import PublishedMethod
from errbar.serialization.registry import stored
from errbar.training.fixed_prior import FixedPriorTrainer
from errbar.training.monitor import get_validation_data
from errbar.training.noise import get_noise_scales, replace_noise_scales, subtract_sample_variance
from errbar.training.optimizer import initialize_theta
from errbar.training.schedules import limit_sample_count
from errbar.training.selection import VALIDATION_BATCH_SIZE, split_validation
from errbar.utils.arrays import get_namespace, log_sum_exp
from errbar.utils.validation import is_positive_number

DEFAULT_RATE = 0.05
CANDIDATES = ((0.01, 0.3), (0.1, 0.5))
"""(dropout rate, decay factor). The evidence ignores dropout, so its weight decay is reduced."""
PRIOR_LENGTH_SCALE = 0.01
"""The paper's l. Without `evidence_tuning`, the prior precision is l² · (1 − rate)."""
DEFAULT_MASK_COUNT, VALIDATION_MASK_COUNT = 100, 32
VALIDATION_ROW_COUNT = 300
MAX_SPLIT_COUNT = 3
MIN_ROWS_FOR_VALIDATION = 20

logger = logging.getLogger(__name__)


@stored("dropout")
@dataclass(frozen=True, kw_only=True)
class Dropout(PublishedMethod, MAPBasedMethod):
    """Monte Carlo dropout. A PyTorch module uses its own layers and rates.

    Attributes:
        preset: "default", or "paper": rate 0.05 on the inputs too, no `evidence_tuning`,
            `validation`, and 400 epochs with batches of 32 at a peak learning rate of 0.002.
        rate: The dropout probability. Default None: selected on validation rows, or else 0.05.
        samples: The number of masks. Default None: 100, fewer for a very large network.
        drop_inputs: Whether a table's inputs are dropped like hidden units. Default None: False.
        evidence_tuning: Whether the marginal likelihood tunes the prior and the noise during
            training. Default None: True.
        validation: Whether validation rows select a constant noise, and the rate and the weight
            decay unless they are fixed. It needs 20 rows. Default None: unless `epochs` is given.
        epochs: The number of epochs; 0 uses a trained module as it is. Default None: derived from
            the row count and the network.
        batch_size: The rows per step. Default None: 32, rising to 256 with the row count.
        learning_rate: Adam's peak rate. Default None: 0.01, less for wide or pretrained networks.
        prior_precision: The weight decay, as a precision of every weight. Default None: tuned for
            each layer, or 0.0001 · (1 − rate) without `evidence_tuning`.
        max_memory: The memory limit of the curvature, in GiB. Default 4.
    """

    name = "dropout"
    title = "Monte Carlo dropout"
    uses_module_dropout = True
    min_epochs = 0
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {"drop_inputs": False, "evidence_tuning": True},
        "paper": {
            "rate": DEFAULT_RATE,
            "drop_inputs": True,
            "evidence_tuning": False,
            "validation": True,
            "epochs": 400,
            "batch_size": 32,
            "learning_rate": 0.002,  # The cosine decay makes its mean the paper's 0.001.
        },
    }
    # Not a setting: the rate, not a Gaussian prior, determines the variance of the weights.
    prior_std: ClassVar[None] = None  # type: ignore[misc]

    rate: float | None = None
    samples: int | None = None
    drop_inputs: bool | None = None
    evidence_tuning: bool | None = None
    validation: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = self.rate is None or (is_positive_number(self.rate) and self.rate < 1)
        self.validate_setting("rate", is_valid, "between 0 and 1")
        self.validate_counts("samples")
        self.validate_switches("drop_inputs", "evidence_tuning", "validation")

    @property
    def uses_pretrained_weights(self) -> bool:
        return self.epochs == 0

    def with_prior_std(self, prior_std: float) -> None:
        return None

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Samples:
        if self.uses_pretrained_weights:
            return self._mask_pretrained(network, likelihood, data, rng)
        settings = self.resolve_preset()
        if settings.drop_inputs and isinstance(network, Perceptron):
            network = InputDropoutPerceptron.from_perceptron(network)
        mask_count = self.samples or limit_sample_count(network, DEFAULT_MASK_COUNT)
        validates = settings.epochs is None if settings.validation is None else settings.validation
        options, noise = {"dropout_rate": settings.rate or DEFAULT_RATE}, None
        validates = validates and not (settings.validation is None and network.is_deep)
        if validates and data.row_count >= MIN_ROWS_FOR_VALIDATION and likelihood.noise_scale_count:
            options, noise = settings._select_options(network, likelihood, data, rng)
        trained, error = settings._train_network(network, likelihood, data, rng, options)
        rate = options["dropout_rate"]
        if noise is None:
            samples = _sample_masks(trained, rate, min(mask_count, VALIDATION_MASK_COUNT), rng)
            noise = subtract_sample_variance(error, samples, data, rng)
        theta = replace_noise_scales(network, trained.likelihood, trained.thetas[0], noise)
        samples = _sample_masks(replace(trained, thetas=theta[None]), rate, mask_count, rng)
        diagnostics = trained.diagnostics | {"rate": rate}
        return replace(samples, diagnostics=diagnostics, history=trained.history)

    def fit_table(
        self, rows: ArrayData, config: ModelConfig, rng: np.random.Generator
    ) -> Posterior:
        if config.hidden_layer_sizes == () and not self.resolve_preset().drop_inputs:
            logger.warning("dropout has no hidden units to drop, so epistemic_std is zero.")
        return super().fit_table(rows, config, rng)

    def _mask_pretrained(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Samples:
        """Apply masks to the weights of `network`. Only a constant noise is fitted."""
        self.validate_setting("epochs", network.pretrained, "positive, except for a trained module")
        theta, validation = initialize_theta(network, likelihood, rng), get_validation_data()
        trained = Samples(network, likelihood, theta[None])
        if likelihood.noise_scale_count:
            samples = _sample_masks(trained, DEFAULT_RATE, VALIDATION_MASK_COUNT, rng)
            if validation is None:
                tuner = replace(self._build_tuner(network, likelihood), uses_linear_norms=True)
                mode = tuner.maximize_evidence(theta, data, rng, None)
                error = self._estimate_error(mode, data, rng)
                noise = subtract_sample_variance(error, samples, data, rng)
            else:
                noise = _select_noise(likelihood, _predict_batches(samples, validation))[1]
            theta = replace_noise_scales(network, likelihood, theta, noise)
        trained = replace(trained, thetas=theta[None])
        return _sample_masks(trained, DEFAULT_RATE, self.samples or DEFAULT_MASK_COUNT, rng)

    def _train_network(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        rng: np.random.Generator,
        options: dict[str, float],
    ) -> tuple[Samples, np.ndarray]:
        """Return one network without masks, and the expected RMSE of a mask for each target."""
        if self.evidence_tuning:
            mode = self._find_mode(network, likelihood, data, rng, **options)
            history = dict(mode.history)
            history.pop("log_marginal_likelihood", None)
            trained = Samples(network, mode.likelihood, mode.theta[None], history=history)
            return replace(trained, diagnostics=mode.diagnostics), mode.expected_error
        config, theta = self._build_config(**options), initialize_theta(network, likelihood, rng)
        precision = self.prior_precision or PRIOR_LENGTH_SCALE**2 * (1 - config.dropout_rate)
        trainer = FixedPriorTrainer(network, likelihood, data, rng, config)
        history = trainer.train_theta(theta, precision)
        trained = Samples(network, likelihood, theta[None], history=history)
        return trained, get_noise_scales(network, likelihood, theta)

    def _select_options(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        rng: np.random.Generator,
    ) -> tuple[dict[str, float], np.ndarray]:
        """Return the training options and noise scales with the best validation log-likelihood."""
        splits = [split_validation(data, rng)]
        split_count = min(math.ceil(VALIDATION_ROW_COUNT / splits[0][1].row_count), MAX_SPLIT_COUNT)
        splits += [split_validation(data, rng) for _ in range(split_count - 1)]
        tunes_prior = self.evidence_tuning and self.prior_precision is None
        candidates = CANDIDATES if tunes_prior or self.rate is None else CANDIDATES[:1]
        effort = 1.5 / (len(candidates) * split_count + 1)
        results = []
        for candidate_rate, decay_factor in candidates:
            rate, batches = self.rate or candidate_rate, list[Sequence[np.ndarray]]()
            options = {"dropout_rate": rate, "decay_factor": decay_factor, "effort": effort}
            for training, validation in splits:
                trained, _ = self._train_network(network, likelihood, training, rng, options)
                samples = _sample_masks(trained, rate, VALIDATION_MASK_COUNT, rng)
                batches += _predict_batches(samples, validation)
            results.append((*_select_noise(likelihood, batches), options))
        _, noise, options = max(results, key=lambda result: result[0])
        return options, noise


def _sample_masks(trained: Samples, rate: float, count: int, rng: np.random.Generator) -> Samples:
    """Return `count` masked copies of the one network in `trained`."""
    network, theta, xp = trained.network, trained.thetas[0], get_namespace(trained.thetas)
    weights, noise = theta[: network.weight_count], theta[network.weight_count :]
    masked, stack = network.freeze_dropout(weights, rate, count, rng)
    thetas = xp.concat([stack, xp.tile(noise, (count, 1))], axis=1)
    return Samples(masked, trained.likelihood, thetas)


def _predict_batches(samples: Samples, data: Data) -> list[Sequence[np.ndarray]]:
    """Return the batches of `data` in the form that `_select_noise` takes."""
    batches: list[Sequence[np.ndarray]] = []
    for x, y, weight in data.iter_batches(VALIDATION_BATCH_SIZE):
        outputs, noise, _ = samples.compute_outputs(x)
        batches.append([*map(samples.network.to_numpy, (outputs, noise[0], y, weight))])
    return batches


def _select_noise(
    likelihood: Likelihood, batches: Sequence[Sequence[np.ndarray]]
) -> tuple[float, np.ndarray]:
    """Return the best log-likelihood of `batches` and its noise scales, 0.2 to 1 times the RMSE.

    Each batch is (outputs, noise parameters, targets, row weights).
    """
    rss = sum(w @ zero_missing(y - outputs.mean(axis=0), y) ** 2 for outputs, _, y, w in batches)
    rmse = np.sqrt(rss / (sum(weight @ ~np.isnan(y) for *_, y, weight in batches) + 1e-30))

    def compute_score(scales: np.ndarray) -> float:
        total = 0.0
        for outputs, noise, y, weight in batches:
            noise = np.append(likelihood.to_raw_scale(scales), noise[len(scales) :]).astype(y.dtype)
            log_probs = compute_observed_log_prob(likelihood, outputs, y, noise)
            total += log_sum_exp(log_probs, axis=0)[0] @ weight
        return total

    grid = np.geomspace(0.2, 1.0, 12)[:, None] * rmse
    return max(((compute_score(scales), scales) for scales in grid), key=lambda pair: pair[0])
