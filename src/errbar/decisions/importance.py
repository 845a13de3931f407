"""Permutation importance (Breiman, 2001) of each input column, for each posterior sample."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from errbar.decisions.columns import parse_numeric_columns
from errbar.decisions.samples import (
    NETWORK_COUNT,
    compute_interval,
    compute_means,
    draw_networks,
    get_output_names,
    replace_column,
    to_frame,
)
from errbar.errors import ErrbarError
from errbar.io.frames import TableLike
from errbar.predictive.base import RandomState, validate_level
from errbar.tabular.model import TableModel
from errbar.tabular.targets import ClassTargets
from errbar.tabular.training_rows import validate_target
from errbar.utils.parallel import parallel_map
from errbar.utils.random import as_seed

MAX_ROW_COUNT = 2000
MIN_PERMUTED_ROW_COUNT = 1000
"""A shorter table is permuted several times, to reach this total."""
MIN_PROBABILITY = 1e-15


def compute_importance(
    model: TableModel,
    X: TableLike,
    y: ArrayLike,
    level: float = 0.9,
    random_state: RandomState = None,
    censoring: np.ndarray | None = None,
) -> pd.DataFrame:
    """Implement the estimators' `compute_importance`, with the workers of `use_workers`.

    A value with a `censoring` code has an error only if the mean is on the wrong side of its limit.
    """
    validate_level(level)
    rng = np.random.default_rng(model.seed if random_state is None else as_seed(random_state))
    frame = to_frame(X)
    targets = _encode_targets(model, validate_target(y, len(frame), model.task))
    if len(frame) < 2:
        raise ErrbarError("Permutation importance needs at least 2 rows, but X has 1.")
    ensemble = draw_networks(model, rng)
    selected = rng.permutation(len(frame))[:MAX_ROW_COUNT]
    frame, targets, row_count = frame.iloc[selected], targets[selected], len(selected)
    codes = 0 if censoring is None else censoring[selected].reshape(targets.shape)
    frame = parse_numeric_columns(model.encoding, frame)
    # The rows are in random order, so a cyclic shift is a permutation without a fixed point.
    shift_count = min(-(-MIN_PERMUTED_ROW_COUNT // row_count), row_count - 1)
    rows = np.tile(np.arange(row_count), shift_count)
    donors = (rows + np.arange(1, shift_count + 1).repeat(row_count)) % row_count
    # The Bayesian bootstrap (Rubin, 1981) adds the uncertainty from having only these rows.
    weights = rng.dirichlet(np.ones(row_count), NETWORK_COUNT)[:, None]

    def compute_losses(inputs: pd.DataFrame) -> np.ndarray:
        """Return (networks, rows, targets), averaged over the copies of the rows in `inputs`."""
        means = compute_means(ensemble, inputs)
        means = means.reshape(len(ensemble), -1, row_count, means.shape[-1])
        if model.task == "regression":
            errors = means - targets
            return np.mean(np.where(errors * codes > 0, 0, errors**2), axis=1)
        probs = means[:, :, np.arange(row_count), targets, None]
        return -np.mean(np.log(np.maximum(probs, MIN_PROBABILITY)), axis=1)

    baseline, repeated = compute_losses(frame), frame.iloc[rows]

    def summarize_column(index: int) -> pd.DataFrame:
        permuted = replace_column(repeated, index, frame.iloc[donors, index])
        increases = compute_losses(permuted) - baseline
        interval = compute_interval((weights @ increases)[:, 0], level)
        return pd.DataFrame({"importance": increases.mean(axis=(0, 1)), **interval})

    summaries = parallel_map(summarize_column, model.encoding.locate_columns(frame))
    result = pd.concat(summaries, keys=model.encoding.columns, names=["feature", "target"])
    result = result.reset_index().sort_values(["target", "importance"], ascending=[True, False])
    target_indices = result.pop("target")
    if target_indices.any():
        result["target"] = target_indices.map(get_output_names(model).__getitem__)
    loss = "mean squared error" if model.task == "regression" else "log loss"
    result.attrs = {"loss": loss, "baseline": baseline.mean(axis=(0, 1)).tolist()}
    return result.reset_index(drop=True)


def _encode_targets(model: TableModel, y: np.ndarray) -> np.ndarray:
    """Return the class indices (rows,) of `y`, or its values (rows, targets)."""
    if isinstance(model.targets, ClassTargets):
        return model.targets.encode_values(y)
    if y.shape[1] != (target_count := model.posterior.likelihood.target_count):
        raise ErrbarError(f"y has {y.shape[1]} columns, but the model has {target_count}.")
    return y
