"""One run of the row loop, starting from the prior or from a posterior."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from errbar.core.data import ArrayData
from errbar.core.network import Network
from errbar.errors import DivergedError
from errbar.jit.simd.random import create_rng_state
from errbar.jit.subnormals import flush_subnormals
from errbar.likelihoods.base import Likelihood
from errbar.methods.pbp.filtering import FilterState, filter_rows
from errbar.methods.pbp.layout import Layout
from errbar.methods.pbp.posterior import PropagatedGaussian
from errbar.training.optimizer import MAX_HISTORY_LENGTH
from errbar.utils.parallel import iter_interruptible_chunks

INITIAL_GAMMA = (6.0, 6.0)
"""The paper's shape and rate, for the precisions of the noise and of the weights."""

NOISE_PRIOR = (2.0, 0.05)
"""The noise precision's prior under stochastic EP. With N rows, `INITIAL_GAMMA` would
bound the noise variance below by 12/N."""

WARMUP_FRACTION = 0.4
"""The fraction of epochs that run assumed density filtering (ADF) before stochastic EP, which
would otherwise prune untrained units."""

CAVITY_COUNT_PER_EPOCH = 256
MAX_SMALL_ROW_COUNT = 299


class Schedule(NamedTuple):
    """The number of epochs, and the maximum multiplicity of a row's likelihood."""

    epoch_count: int
    max_multiplicity: float = math.inf
    """1 is stochastic EP; infinity is ADF, in which each epoch adds the likelihood again."""


class FilterOptions(NamedTuple):
    """The settings of `PBP` that one run reads, with the preset resolved."""

    refine_prior: bool
    skip_weak_weights: bool
    cap_prior_variance: bool
    initialize_from_rows: bool
    adf_warmup: bool
    weak_noise_prior: bool
    leverage_correction: bool


def fit_rows(
    network: Network,
    likelihood: Likelihood,
    rows: ArrayData,
    schedule: Schedule,
    options: FilterOptions,
    rng: np.random.Generator,
) -> PropagatedGaussian:
    fan_in = _compute_fan_in(network)
    prior_variance = INITIAL_GAMMA[1] / (INITIAL_GAMMA[0] - 1)
    means = rng.standard_normal(network.weight_count)
    if options.initialize_from_rows and rows.row_count <= MAX_SMALL_ROW_COUNT and rows.x.size:
        _initialize_from_rows(network.blocks[0].get_matrix(means), rows, rng)
    start = PropagatedGaussian(
        network,
        likelihood,
        network.asarray(means / fan_in),
        network.asarray(prior_variance / fan_in),
        np.tile(INITIAL_GAMMA, (likelihood.output_count, 1)),
        prior_variance,
    )
    layout = Layout(network.blocks, rows.x.dtype)
    state = _create_filter_state(start, layout, rows.row_count, schedule, options, rng)
    state.prior_precision_mean[:] = 0  # The random means only break the symmetry between units.
    if options.weak_noise_prior:
        state.noise_gamma[:, 2:] = NOISE_PRIOR
    if options.refine_prior:
        state = state._replace(sites=np.zeros((layout.size, 3)))
        state.sites[layout.indices, 2] = fan_in
    fitted = _run_filter(start, layout, state, rows, options.adf_warmup)
    if options.leverage_correction and math.isfinite(schedule.max_multiplicity):
        fitted = _correct_noise_for_leverage(fitted, rows)
    shape, rate = state.weight_gamma.tolist()
    multiplicity = int(min(schedule))
    return replace(
        fitted,
        prior_variance=min(rate / (shape - 1), state.max_prior_variance),
        row_multiplicity=multiplicity,
        diagnostics={"epochs": schedule.epoch_count, "times_counted": multiplicity},
    )


def update_online(
    posterior: PropagatedGaussian,
    rows: ArrayData,
    epoch_count: int,
    options: FilterOptions,
    rng: np.random.Generator,
) -> PropagatedGaussian:
    """Add `rows` with multiplicity 1: by ADF if `epoch_count` is 1, else by stochastic EP."""
    prior, layout = (
        _normalize_multiplicity(posterior),
        Layout(posterior.network.blocks, rows.x.dtype),
    )
    schedule = Schedule(epoch_count, 1 if epoch_count > 1 else math.inf)
    state = _create_filter_state(prior, layout, rows.row_count, schedule, options, rng)
    scaled_rows = posterior.scaler.transform_rows(rows) if posterior.scaler else rows
    fitted = _run_filter(prior, layout, state, scaled_rows, options.adf_warmup)
    return replace(fitted, diagnostics={"epochs": epoch_count})


def _correct_noise_for_leverage(fitted: PropagatedGaussian, rows: ArrayData) -> PropagatedGaussian:
    """Scale the noise variance by 1 + mean leverage: the cavity retains a row's own influence."""
    network, x_sample = fitted.network, rows.x[:: -(-rows.row_count // 2000)]
    variance = network.to_numpy(fitted.compute_outputs(network.asarray(x_sample)).variance)
    shape, rate = fitted.noise_gamma.T
    leverage = np.mean(variance / (variance + rate / (shape - 1)), axis=0)
    return replace(fitted, noise_gamma=np.column_stack([shape, rate * (1 + leverage)]))


def _initialize_from_rows(layer: np.ndarray, rows: ArrayData, rng: np.random.Generator) -> None:
    """Overwrite the weights of the first `layer` with random combinations of the whitened rows.

    They permute with the columns, so cross-validation compares the same fits for any column order.
    """
    left, singular_values, right = np.linalg.svd(rows.x.astype(float), full_matrices=False)
    is_nonzero = singular_values > 1e-5 * singular_values[0]
    coefficients = rng.standard_normal((len(layer), rows.row_count))
    layer[:, :-1] = coefficients @ left[:, is_nonzero] @ right[is_nonzero]


def _compute_max_prior_variance(row_count: int) -> float:
    """Return the cap on the inferred prior variance: 2 up to 100 rows, then √row_count / 5."""
    return max(2.0, math.sqrt(row_count) / 5)


def _compute_fan_in(network: Network) -> np.ndarray:
    """Return each weight's number of layer inputs, including the bias input."""
    blocks = network.blocks
    return np.repeat(
        [block.column_count for block in blocks],
        [block.row_count * block.column_count for block in blocks],
    )


def _normalize_multiplicity(posterior: PropagatedGaussian) -> PropagatedGaussian:
    """Temper the likelihood to multiplicity 1, so that earlier rows do not outweigh new ones."""
    network, multiplicity = posterior.network, posterior.row_multiplicity
    prior_precision = network.asarray(_compute_fan_in(network) / posterior.prior_variance)
    precision = 1 / (multiplicity * posterior.variance) + (1 - 1 / multiplicity) * prior_precision
    shape, rate = posterior.noise_gamma.T
    gamma = np.column_stack([1 + (shape - 1) / multiplicity, rate / multiplicity])
    return replace(posterior, variance=1 / precision, noise_gamma=gamma, row_multiplicity=1)


def _create_filter_state(
    prior: PropagatedGaussian,
    layout: Layout,
    n_rows: int,
    schedule: Schedule,
    options: FilterOptions,
    rng: np.random.Generator,
) -> FilterState:
    mean, variance = map(prior.network.to_numpy, (prior.mean, prior.variance))
    # With many rows, a cavity step of 1/n_rows would be lost in float32 rounding.
    cavity_interval = max(1, n_rows // CAVITY_COUNT_PER_EPOCH)
    return FilterState(
        mean=layout.pack_means(mean),
        variance=layout.pack_weights(variance),
        prior_precision=layout.pack_weights(1 / variance),
        prior_precision_mean=layout.pack_weights(mean / variance),
        sites=np.zeros((0, 3)),
        weight_gamma=np.array(INITIAL_GAMMA),
        max_prior_variance=_compute_max_prior_variance(n_rows)
        if options.cap_prior_variance
        else math.inf,
        skip_weak_weights=options.skip_weak_weights,
        noise_gamma=np.tile(prior.noise_gamma, 2),
        layers=layout.layers,
        unit_buffer=layout.allocate_unit_buffer(),
        order=np.arange(n_rows),
        rng_state=create_rng_state(rng),
        cavity_interval=cavity_interval,
        retained_fraction=1 - cavity_interval / (n_rows * schedule.max_multiplicity),
        log_z_terms=np.tile([0.0, 1.0], (schedule.epoch_count, 1)),
    )


def _run_filter(
    prior: PropagatedGaussian, layout: Layout, state: FilterState, rows: ArrayData, adf_warmup: bool
) -> PropagatedGaussian:
    epoch_count = len(state.log_z_terms)
    warmup_step_count = int(WARMUP_FRACTION * epoch_count) * rows.row_count if adf_warmup else 0
    step_count = epoch_count * rows.row_count
    for phase, first_step, last_step in (
        (state._replace(retained_fraction=1.0), 0, warmup_step_count),
        (state, warmup_step_count, step_count),
    ):
        for start, stop in iter_interruptible_chunks(first_step, last_step):
            with flush_subnormals():
                filter_rows(phase, rows.x, rows.y, rows.weight, start, stop)
    mean, variance = state.mean[layout.indices], state.variance[layout.indices]
    if not (np.isfinite(mean).all() and np.isfinite(variance).all()):
        raise DivergedError("pbp diverged to non-finite weights; standardize inputs and targets.")
    asarray, gamma = prior.network.asarray, state.noise_gamma[:, :2].copy()
    history = _compute_history(state, rows)
    return replace(
        prior, mean=asarray(mean), variance=asarray(variance), noise_gamma=gamma, history=history
    )


def _compute_history(state: FilterState, rows: ArrayData) -> dict[str, np.ndarray]:
    """Return the mean log Z per row, for at most `MAX_HISTORY_LENGTH` evenly spaced epochs."""
    sums, products = state.log_z_terms.T
    constant = rows.y.shape[1] * math.log(2 * math.pi)
    log_z = ((sums + np.log(products)) / rows.row_count - constant) / 2
    epochs = np.linspace(1, len(log_z), min(len(log_z), MAX_HISTORY_LENGTH)).round()
    return {"epoch": epochs, "log_likelihood": log_z[epochs.astype(int) - 1]}
