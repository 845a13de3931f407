"""The settings and the training driver that `pvi` and `renyi` share.

The KL term makes a network with hidden layers prune units before they fit anything, and underfit.
So by default its weight λ rises from 0, and validation rows select its final value and whether the
prior is refitted to the weights. They also calibrate σ and the noise. No limit applies to σ unless
`ceiling` is set.
"""

import math
import sys
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.likelihoods.base import Likelihood
from errbar.methods.presets import PublishedMethod
from errbar.methods.variational.posterior import MeanFieldGaussian
from errbar.methods.variational.state import (
    LOG_PRIOR_STD,
    MEAN,
    PRECISION,
    STD,
    LoopConfig,
    initialize_state,
)
from errbar.methods.variational.validation import (
    Candidate,
    Split,
    SpreadFactors,
    fit_noise_factor,
    fit_spread_factors,
    select_on_splits,
)
from errbar.training import schedules
from errbar.training.monitor import MonitoredRun
from errbar.training.noise import replace_noise_scales
from errbar.training.optimizer import initialize_theta, require_finite
from errbar.training.schedules import TrainingPlan
from errbar.training.selection import split_validation
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.limits import check_limit
from errbar.utils.parallel import parallel_map

PRIOR_REFIT_COUNT = 20
MIN_ROWS_FOR_VALIDATION = 25
SELECTION_ROW_COUNT, CALIBRATION_ROW_COUNT = 400, 1400
"""A table with fewer rows is split several times, to compare candidates and to calibrate."""
MAX_HISTORY_LENGTH = 200
DEFAULT_KL_WEIGHT, MIN_KL_WEIGHT = 0.7, 0.01

DEFAULT_PRESET = {"warmup_fraction": 0.5, "learning_rate_decay": True, "calibration": True}
PAPER_PRESET = {
    "calibration": False,
    "warmup_fraction": 0.0,
    "learning_rate_decay": False,
    "kl_weight": 1.0,
    "prior_std": 1.0,
}


@dataclass(frozen=True, kw_only=True)
class VariationalMethod(PublishedMethod):
    """Fits a mean-field Gaussian by Adam. `PVI` documents the settings.

    Attributes:
        bound_name: The key of the bound in the posterior's `history`.
    """

    bound_name: ClassVar[str]

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    learning_rate_decay: bool | None = None
    prior: str | None = None
    prior_std: float | None = None
    noise: float | None = None
    kl_weight: float | None = None
    warmup_fraction: float | None = None
    ceiling: float | None = None
    draws: int | None = None
    prune: float | None = None
    calibration: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("epochs", "batch_size", "draws")
        self.validate_positive("learning_rate", "prior_std", "noise", "kl_weight")
        self.validate_positive("ceiling", "prune")
        self.validate_switches("learning_rate_decay", "calibration")
        self._validate_fraction("warmup_fraction")
        if self.prior is not None:
            self.validate_choice("prior", "fixed", "refitted", "ard")

    def _validate_fraction(self, name: str) -> None:
        value = getattr(self, name)
        is_valid = value is None or (isinstance(value, Real) and 0 <= float(value) <= 1)
        self.validate_setting(name, is_valid, "a number from 0 to 1")

    @property
    def has_explicit_noise(self) -> bool:
        return self.noise is not None

    def with_prior_std(self, prior_std: float) -> Self:
        return replace(self, prior_std=prior_std, prior=None)

    @abstractmethod
    def _plan_training(self, network: Network, row_count: int) -> TrainingPlan:
        """Return the plan of the final run, on all `row_count` rows."""

    @abstractmethod
    def _get_loop(self) -> tuple[Any, ...]:
        """Return the training loop and the arguments after its `state`, `config` and `history`."""

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> MeanFieldGaussian:
        check_limit("model bytes", 4 * (self.draws or 1) * network.weight_count, "the set of draws")
        is_valid = self.noise is None or likelihood.noise_scale_count > 0
        self.validate_setting("noise", is_valid, f"None with the {likelihood.name} likelihood")
        settings = self.resolve_preset()
        # `prior_std` defines the model exactly, `ceiling` prevents overpruning by itself, and a
        # linear model has no units to prune.
        is_tuned = not (settings.prior_std or settings.ceiling) and len(network.blocks) > 1
        plan = settings._plan_training(network, data.row_count)
        can_validate = settings.epochs is None and data.row_count >= MIN_ROWS_FOR_VALIDATION
        can_validate = can_validate and not network.is_deep  # Selection doubles the cost.
        factors = SpreadFactors()
        if settings.kl_weight is None and is_tuned and can_validate:
            settings, factors = settings._select_settings(network, likelihood, data, plan, rng)
        elif settings.kl_weight is None and is_tuned:
            settings = replace(settings, kl_weight=DEFAULT_KL_WEIGHT)
        posterior = settings._train_posterior(network, likelihood, data, plan, rng)
        posterior.diagnostics.update(std_factor=factors.std, noise_factor=factors.noise)
        posterior = factors.scale_posterior(posterior)
        return posterior if self.prune is None else posterior.prune_weights(self.prune)

    def _list_variants(self, plan: TrainingPlan, row_count: int) -> list[Self]:
        """Return copies with other values of the subclass's settings, for validation to compare."""
        return []

    def _get_variant_settings(self) -> dict[str, float]:
        """Return the settings that `_list_variants` varies, for the diagnostics."""
        return {}

    def _select_settings(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        plan: TrainingPlan,
        rng: np.random.Generator,
    ) -> tuple[Self, SpreadFactors]:
        """Return the `kl_weight`, `prior` and spread factors that score best on validation rows.

        It compares short complete runs; a score in mid-run would be dominated by gradient noise.
        """
        is_cheap = schedules.estimate_step_seconds(network, plan.batch_size) < 2e-5
        is_calibrated = bool(self.calibration and likelihood.noise_scale_count and not self.noise)

        def count_splits(row_count: int) -> int:
            return min(max(round(row_count / data.row_count), 1), 4) if is_cheap else 1

        selection_count = count_splits(SELECTION_ROW_COUNT)
        splits = [
            Split(*split_validation(data, rng), int(rng.integers(2**63)))
            for _ in range(
                count_splits(CALIBRATION_ROW_COUNT) if is_calibrated else selection_count
            )
        ]
        fraction = 0.4 / math.sqrt(selection_count * max(data.row_count / 20_000, 1))
        plan = TrainingPlan(plan.batch_size, math.ceil(fraction * plan.epochs))
        selection_splits, cache = splits[:selection_count], dict[Self, Candidate]()

        def fit_split(settings: Self, split: Split) -> MeanFieldGaussian:
            rng = np.random.default_rng(split.seed)
            return settings._train_posterior(network, likelihood, split.training, plan, rng)

        def fit_candidate(settings: Self) -> Candidate:
            fits = [fit_split(settings, split) for split in selection_splits]
            return fits, fit_noise_factor(
                fits, selection_splits
            ) if is_calibrated else SpreadFactors()

        def select_best(margins: dict[Self, float]) -> Self:
            missing = [settings for settings in margins if settings not in cache]
            cache.update(zip(missing, parallel_map(fit_candidate, missing), strict=True))
            candidates = [cache[settings] for settings in margins]
            return list(margins)[
                select_on_splits(candidates, selection_splits, [*margins.values()])
            ]

        # A small validation set seldom contains the outliers that penalize overconfidence, so a
        # lower λ needs a larger margin than a higher one.
        kl_weight = DEFAULT_KL_WEIGHT / 2
        default = replace(self, kl_weight=DEFAULT_KL_WEIGHT, prior=self.prior or "ard")
        lowest = replace(default, kl_weight=kl_weight)
        # With few rows or steps a refitted prior can collapse to 0, so one candidate is fixed.
        margins = {default: 0.0, lowest: 2.0, replace(self, kl_weight=1.0): 1.0}
        variants = default._list_variants(plan, data.row_count)
        best = select_best(margins | dict.fromkeys(variants, 2.0))
        while best == lowest and (kl_weight := kl_weight / 3) > MIN_KL_WEIGHT:
            lowest = replace(default, kl_weight=kl_weight)
            best = select_best({best: 0.0, lowest: 2.0})
        if not is_calibrated:
            return best, SpreadFactors()
        further_fits = parallel_map(partial(fit_split, best), splits[selection_count:])
        return best, fit_spread_factors([*cache[best][0], *further_fits], splits)

    def _train_posterior(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        plan: TrainingPlan,
        rng: np.random.Generator,
    ) -> MeanFieldGaussian:
        objective = network.create_objective(likelihood, data, plan.batch_size, rng)
        state = self._create_state(network, likelihood, rng)
        step_count = plan.count_steps(objective)
        parameter_count = int(network.weight_count + likelihood.noise_parameter_count)
        epochs_per_record = math.ceil(plan.epochs / MAX_HISTORY_LENGTH)
        config = LoopConfig(
            weight_count=int(network.weight_count),
            parameter_count=parameter_count,
            step_count=step_count,
            peak_rate=float(self.learning_rate or schedules.get_default_learning_rate(network)),
            decay_step_count=step_count if self.learning_rate_decay else sys.maxsize,
            kl_weight=float(self.kl_weight or 1),
            max_log_ratio=math.log(self.ceiling or math.inf),
            warmup_step_count=max(float(self.warmup_fraction or 0) * step_count, 1.0),
            steps_per_record=int(epochs_per_record * objective.batches_per_epoch),
        )
        epochs = np.append(np.arange(0, plan.epochs, epochs_per_record)[1:], plan.epochs)
        bounds = np.zeros(len(epochs))

        loop, *arguments = self._get_loop()
        results = state[MEAN, :parameter_count], state[STD]
        interval_stops = epochs * objective.batches_per_epoch
        run = MonitoredRun(network, objective, interval_stops, bounds.item, results)
        refits_prior = self.prior in ("refitted", "ard")
        # Refitting starts late: at first, the prior would collapse onto the initial means.
        first_stop = step_count / 4 if refits_prior else step_count
        stops = np.linspace(first_stop, step_count, PRIOR_REFIT_COUNT)
        for stop in np.unique(np.ceil(stops).astype(int)).tolist():
            run.run_until(stop, objective, loop, state, config, bounds, *arguments)
            require_finite(state[: STD + 1, : network.weight_count])
            require_finite(state[MEAN])
            if refits_prior:
                _refit_prior(network, state, is_per_input=self.prior == "ard")

        prior_variances = 1 / state[PRECISION, : network.weight_count]
        diagnostics = {
            "epochs": int(plan.epochs),
            "batch_size": int(plan.batch_size),
            "kl_weight": config.kl_weight,
            "prior": self.prior or "fixed",
            **self._get_variant_settings(),
            "prior_std": [math.sqrt(prior_variances[b.span].mean()) for b in network.blocks],
        }
        sample_count = int(self.draws or schedules.limit_sample_count(network, 100))
        mean, std = (network.asarray(state[row, :parameter_count]) for row in (MEAN, STD))
        return MeanFieldGaussian(
            network,
            likelihood,
            mean,
            std,
            sample_count,
            seed=int(rng.integers(2**31)),
            diagnostics=diagnostics,
            history=run.trim_history({"epoch": epochs, self.bound_name: bounds}),
        )

    def _create_state(
        self, network: Network, likelihood: Likelihood, rng: np.random.Generator
    ) -> Array:
        """Return the initial training state, in which a given `noise` is frozen."""
        theta = initialize_theta(network, likelihood, rng)
        # The default prior std is 1, and less where more than 100 inputs are summed.
        prior_stds = [
            float(self.prior_std or min(1.0, 10 / math.sqrt(block.column_count)))
            for block in network.blocks
        ]
        if self.noise is None:
            return initialize_state(network, theta, prior_stds)
        scales = np.full(likelihood.noise_scale_count, float(self.noise))
        theta = replace_noise_scales(network, likelihood, theta, scales)
        state = initialize_state(network, theta, prior_stds)
        span = slice(network.weight_count, network.weight_count + len(scales))
        # An infinite second moment makes Adam's step zero.
        state[MEAN + 2, span], state[PRECISION, span] = math.inf, 0.0
        return state


def _refit_prior(network: Network, state: Array, is_per_input: bool) -> None:
    """Set each block's prior variance in `state` to the mean of μ² + σ², which minimizes the KL.

    If `is_per_input`, each column of a dense first block has its own variance.
    """
    xp = get_namespace(state)
    for index, block in enumerate(network.blocks):
        squares = block.get_matrix(state[MEAN]) ** 2 + block.get_matrix(state[STD]) ** 2
        is_per_column = is_per_input and index == 0 and block.kind == "dense"
        variance = xp.mean(squares, axis=0) if is_per_column else squares.mean()
        block.get_matrix(state[PRECISION])[...] = 1 / variance
        block.get_matrix(state[LOG_PRIOR_STD])[...] = 0.5 * xp.log(variance)
