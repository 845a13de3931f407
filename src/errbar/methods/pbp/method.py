"""PBP's settings, input validation and choice of training schedule."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData, Data
from errbar.core.network import Network
from errbar.core.posterior import Posterior
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.methods.pbp.fitting import (
    MAX_SMALL_ROW_COUNT,
    FilterOptions,
    Schedule,
    fit_rows,
    update_online,
)
from errbar.methods.pbp.incremental import record_rows, update_posterior
from errbar.methods.pbp.posterior import PropagatedGaussian
from errbar.methods.pbp.selection import cross_validate
from errbar.methods.presets import PublishedMethod
from errbar.serialization.registry import stored

ADF_SCHEDULE, SEP_SCHEDULE = Schedule(40), Schedule(100, 1)
MIN_SEP_ROW_COUNT = 200
"""With fewer rows, stochastic EP prunes the network to a nearly constant function."""

# On a small table no single schedule suits both high-noise and low-noise targets.
INTERMEDIATE_SCHEDULES = (Schedule(300, 2), Schedule(300, 4))
MIN_CROSS_VALIDATION_ROW_COUNT = 8
MAX_SCHEDULE_SEARCH_COST = 2e6

CORRECTIONS = (
    "skip_weak_weights",
    "cap_prior_variance",
    "initialize_from_rows",
    "adf_warmup",
    "weak_noise_prior",
    "leverage_correction",
)
"""The switches that the default preset turns on for every table."""


@stored("pbp")
@dataclass(frozen=True, kw_only=True)
class PBP(PublishedMethod):
    """Probabilistic backpropagation, for regression with Gaussian noise and ReLU networks.

    Args:
        preset: "default", or "paper": 40 epochs, with every switch but `refine_prior` False.
        epochs: The number of passes over the rows. Default None: 100, or 40 without stochastic
            EP, and fewer for large tables and networks.
        stochastic_ep: Whether to use stochastic expectation propagation, which counts each row
            once regardless of `epochs`. Default None: from 200 rows.
        refine_prior: Whether to infer the weights' prior precision after each epoch. Default True.
        cross_validation: Whether out-of-fold errors of 8 or more rows set the noise variance, and
            the schedule unless `epochs` or `stochastic_ep` is given. Default None: below 300 rows,
            if neither is given.
        skip_weak_weights: Whether `refine_prior` ignores weights that the rows inform less than
            the prior does. Default None: True.
        cap_prior_variance: Whether the prior variance is at most max(2, √rows / 5). Default None:
            True.
        initialize_from_rows: Whether, below 300 rows, the first layer starts from random
            combinations of the rows. Default None: True.
        adf_warmup: Whether stochastic EP starts after 40% of the epochs. Default None: True.
        weak_noise_prior: Whether stochastic EP gives the noise precision the prior Gamma(2, 0.05)
            instead of Gamma(6, 6). Default None: True.
        leverage_correction: Whether the noise variance of stochastic EP is multiplied by 1 + the
            mean leverage. Default None: True.
    """

    name = "pbp"
    title = "probabilistic backpropagation"
    supports_partial_fit = True
    supports_censoring = False
    requires_relu_stack = True
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": dict.fromkeys(CORRECTIONS, True),
        "paper": {
            "epochs": ADF_SCHEDULE.epoch_count,
            **dict.fromkeys(("stochastic_ep", "cross_validation", *CORRECTIONS), False),
        },
    }

    epochs: int | None = None
    stochastic_ep: bool | None = None
    refine_prior: bool = True
    cross_validation: bool | None = None
    skip_weak_weights: bool | None = None
    cap_prior_variance: bool | None = None
    initialize_from_rows: bool | None = None
    adf_warmup: bool | None = None
    weak_noise_prior: bool | None = None
    leverage_correction: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_counts("epochs")
        self.validate_switches("stochastic_ep", "cross_validation", *CORRECTIONS)
        self.validate_setting("refine_prior", self.refine_prior in (True, False), "true or false")

    @classmethod
    def supports_likelihood(cls, likelihood: type[Likelihood]) -> bool:
        return likelihood.is_homoscedastic_gaussian

    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> PropagatedGaussian:
        """`network` must be dense layers with biases and a ReLU between each two."""
        _require_supported(network, likelihood)
        rows = _collect_rows(network, data)
        return record_rows(self.resolve_preset()._fit_rows(network, likelihood, rows, rng), rows)

    def update(
        self, posterior: Posterior, data: Data, rng: np.random.Generator
    ) -> PropagatedGaussian:
        """Return the posterior of the earlier rows and `data`; see `incremental`."""
        if not isinstance(posterior, PropagatedGaussian):
            raise ErrbarError("pbp can only update a posterior that was fitted with pbp.")
        network, batch = posterior.network, _collect_rows(posterior.network, data)
        settings = self.resolve_preset()
        epoch_count = (
            settings._get_epoch_count(SEP_SCHEDULE, network, batch)
            if settings.stochastic_ep in (True, None)
            else 1
        )
        return update_posterior(
            posterior,
            batch,
            lambda rows: settings._fit_rows(network, posterior.likelihood, rows, rng),
            lambda prior, rows: update_online(
                prior, rows, epoch_count, settings._filter_options, rng
            ),
            rng,
        )

    @property
    def _filter_options(self) -> FilterOptions:
        return FilterOptions._make(bool(getattr(self, name)) for name in FilterOptions._fields)

    def _fit_rows(
        self, network: Network, likelihood: Likelihood, rows: ArrayData, rng: np.random.Generator
    ) -> PropagatedGaussian:
        is_large = rows.row_count >= MIN_SEP_ROW_COUNT
        use_sep = is_large if self.stochastic_ep is None else self.stochastic_ep
        default, alternative = (
            (SEP_SCHEDULE, ADF_SCHEDULE) if use_sep else (ADF_SCHEDULE, SEP_SCHEDULE)
        )
        default = default._replace(epoch_count=self._get_epoch_count(default, network, rows))
        is_schedule_free = self.epochs is None and self.stochastic_ep is None
        options, use_cross_validation = self._filter_options, self.cross_validation
        if use_cross_validation is None:
            use_cross_validation = is_schedule_free and rows.row_count <= MAX_SMALL_ROW_COUNT
        if not use_cross_validation or rows.row_count < MIN_CROSS_VALIDATION_ROW_COUNT:
            return fit_rows(network, likelihood, rows, default, options, rng)

        *hidden, n_outputs = (block.row_count for block in network.blocks)
        compiled_network = Perceptron(
            rows.x.shape[1], tuple(hidden), n_outputs, dtype=rows.x.dtype.name
        )
        is_cheap = _estimate_epoch_cost(network, rows) <= MAX_SCHEDULE_SEARCH_COST
        can_search = is_schedule_free and is_cheap
        schedule, noise_correction = cross_validate(
            [default, alternative, *INTERMEDIATE_SCHEDULES] if can_search else [default],
            lambda train_rows, schedule: fit_rows(
                compiled_network, likelihood, train_rows, schedule, options, rng
            ),
            rows,
            rng,
        )
        posterior = fit_rows(network, likelihood, rows, schedule, options, rng)
        shape, rate = posterior.noise_gamma.T
        rate = rate + noise_correction * (shape - 1)
        return replace(posterior, noise_gamma=np.column_stack([shape, rate]))

    def _get_epoch_count(self, schedule: Schedule, network: Network, rows: ArrayData) -> int:
        """Return `epochs`, or the default scaled by 1/√cost above an epoch cost of 5e7."""
        fraction = min(1.0, math.sqrt(5e7 / _estimate_epoch_cost(network, rows)))
        return int(self.epochs or max(3, round(fraction * schedule.epoch_count)))


def _estimate_epoch_cost(network: Network, rows: ArrayData) -> int:
    """Return the cost of an epoch, in weight updates."""
    return rows.row_count * (network.weight_count + 500)


def _require_supported(network: Network, likelihood: Likelihood) -> None:
    if likelihood.task != "regression":
        raise ErrbarError(
            "pbp supports regression, not classes; for classification use laplace or pvi."
        )
    if not likelihood.is_homoscedastic_gaussian:
        raise ErrbarError(f"pbp needs the gaussian likelihood, not {likelihood.name}.")
    if not likelihood.has_identity_link:
        raise ErrbarError("pbp does not support censored targets, or point masses on bounds.")
    if isinstance(network, Perceptron):
        if network.hidden_sizes and network.activation != "relu":
            raise ErrbarError(f"pbp needs the relu activation, not {network.activation}.")
        if network.bins is not None:
            raise ErrbarError("pbp does not take piecewise-linear input encodings.")
    blocks = network.blocks
    if any(block.kind != "dense" for block in blocks) or any(
        next_layer.column_count != layer.row_count + 1 for layer, next_layer in pairwise(blocks)
    ):
        raise ErrbarError("pbp needs a stack of linear layers with biases and ReLUs between them.")
    if blocks[-1].row_count != likelihood.output_count:
        raise ErrbarError(
            f"The network has {blocks[-1].row_count} outputs for {likelihood.output_count} targets."
        )


def _collect_rows(network: Network, data: Data) -> ArrayData:
    """Load the rows with positive weight into memory; the row loop needs random access."""
    if isinstance(data, ArrayData):
        arrays = [data.x, data.y, data.weight]
    else:
        batches = [
            [network.to_numpy(array) for array in batch] for batch in data.iter_batches(4096)
        ]
        arrays = [np.concatenate(columns) for columns in zip(*batches, strict=True)]
    dtype = np.promote_types(network.to_numpy(network.asarray(np.zeros(1))).dtype, np.float32)
    rows = ArrayData.from_arrays(arrays[0], arrays[1], arrays[2], dtype)
    expected = (network.blocks[0].column_count - 1,), (network.blocks[-1].row_count,)
    if (rows.x.shape[1:], rows.y.shape[1:]) != expected:  # The row loop has no bounds checks.
        raise ErrbarError(
            f"pbp expected rows of {expected[0][0]} inputs and {expected[1][0]} targets, "
            f"for layers with biases, not the shapes {rows.x.shape} and {rows.y.shape}."
        )
    if np.isnan(rows.y).any():
        raise ErrbarError("pbp needs all targets of a row or none; use laplace or pvi.")
    has_weight = rows.weight > 0
    if not has_weight.any():
        raise ErrbarError("pbp needs at least one row with sample_weight > 0.")
    return rows if has_weight.all() else rows.take_rows(has_weight)
