"""`partial_fit`: an online update, or a refit when the rows have grown or shifted.

Refits are geometrically spaced in the row count, so the total time is linear in it.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from errbar.core.data import ArrayData
from errbar.methods.pbp.posterior import PropagatedGaussian
from errbar.methods.pbp.replay import ReplayBuffer, concatenate_rows
from errbar.methods.pbp.scaler import Scaler, compute_moments

REFIT_GROWTH_FACTOR = 1.1
SHIFT_REFIT_GROWTH_FACTOR = 1.02
"""The growth that permits a refit when the online update does not fit the rows."""
MIN_RECENT_ROW_COUNT = 16
PROBE_ROW_COUNT = 128
MAX_SQUARED_Z_SCORE = 9.0


def record_rows(posterior: PropagatedGaussian, rows: ArrayData) -> PropagatedGaussian:
    """Return `posterior` with what `update_posterior` needs of its training `rows`."""
    return replace(
        posterior,
        row_count=rows.row_count,
        refit_row_count=rows.row_count,
        input_moments=compute_moments(rows.x),
        replay_buffer=ReplayBuffer.create(rows),
    )


def update_posterior(
    posterior: PropagatedGaussian,
    batch: ArrayData,
    fit: Callable[[ArrayData], PropagatedGaussian],
    update_online: Callable[[PropagatedGaussian, ArrayData], PropagatedGaussian],
    rng: np.random.Generator,
) -> PropagatedGaussian:
    """Return the posterior of the earlier rows and `batch`.

    Earlier rows that are not in the replay buffer are replaced by synthetic ones. That loses
    accuracy, so it is done only when the online update fails.
    """
    if posterior.input_moments is None:  # Synthetic rows cannot be sampled.
        return update_online(posterior, batch)
    buffer = posterior.replay_buffer
    base = posterior if buffer.rows is None else buffer.base_posterior
    rows, row_count = concatenate_rows(buffer.rows, batch), posterior.row_count + batch.row_count
    growth = row_count / posterior.refit_row_count

    if base is not None or growth < REFIT_GROWTH_FACTOR:
        updated = update_online(posterior, batch)
        if growth < SHIFT_REFIT_GROWTH_FACTOR or not any(
            _is_underfitted(updated, probe)
            for probe in _select_probes(rows, batch.row_count, base, rng)
        ):
            buffer = ReplayBuffer.create(rows, base)
            return replace(updated, row_count=row_count, replay_buffer=buffer)

    synthetic_rows = _sample_synthetic_rows(base, base.row_count, rng) if base else None
    all_rows = concatenate_rows(synthetic_rows, rows)
    scaler = Scaler.fit(all_rows)
    refitted = record_rows(replace(fit(scaler.transform_rows(all_rows)), scaler=scaler), all_rows)
    return replace(refitted, replay_buffer=ReplayBuffer.create(rows, base))


def _select_probes(
    rows: ArrayData, batch_size: int, base: PropagatedGaussian | None, rng: np.random.Generator
) -> list[ArrayData]:
    """Return the row sets that an update must fit: the latest, a sample, and synthetic ones."""
    probes = [
        rows.take_rows(slice(-max(batch_size, MIN_RECENT_ROW_COUNT), None)),
        rows.take_rows(slice(None, None, math.ceil(rows.row_count / PROBE_ROW_COUNT))),
    ]
    return probes if base is None else [*probes, _sample_synthetic_rows(base, PROBE_ROW_COUNT, rng)]


def _is_underfitted(posterior: PropagatedGaussian, rows: ArrayData) -> bool:
    """Return whether a target's mean squared z-score is four standard errors above 1.

    The z-scores are clipped, so that a few outliers do not count as a shift.
    """
    mean, variance = posterior.predict_moments(rows.x)
    squared_z_scores = (rows.y - mean) ** 2 / (variance + posterior.noise_variance)
    statistic = np.minimum(squared_z_scores, MAX_SQUARED_Z_SCORE).mean(axis=0).max()
    return bool(statistic > 1 + max(4 * math.sqrt(2 / rows.row_count), 0.3))


def _sample_synthetic_rows(
    posterior: PropagatedGaussian, row_count: int, rng: np.random.Generator
) -> ArrayData:
    """Sample uniform inputs with the training moments, and targets from the predictive noise."""
    assert posterior.input_moments is not None
    x_mean, x_std = posterior.input_moments
    x = x_mean + math.sqrt(3) * x_std * rng.uniform(-1, 1, (row_count, len(x_mean)))
    y = rng.normal(posterior.predict_moments(x)[0], np.sqrt(posterior.noise_variance))
    return ArrayData.from_arrays(x, y, dtype=x_mean.dtype)
