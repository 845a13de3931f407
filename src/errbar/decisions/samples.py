"""The posterior samples on which every decision is based, and their credible intervals."""

import logging

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.frames import TableLike, to_table
from errbar.tabular.ensemble import Ensemble
from errbar.tabular.model import TableModel

logger = logging.getLogger(__name__)

NETWORK_COUNT = 120


def draw_networks(model: TableModel, rng: np.random.Generator) -> Ensemble:
    """Return `NETWORK_COUNT` posterior samples, or one if the posterior is a point estimate."""
    ensemble = Ensemble.from_model(model, NETWORK_COUNT, rng)
    if (ensemble.thetas != ensemble.thetas[0]).any():
        return ensemble
    message = "The %s model is a single network, so the result has no epistemic uncertainty."
    logger.warning(message, model.method.name)
    return ensemble[:1]


def compute_means(ensemble: Ensemble, rows: pd.DataFrame) -> np.ndarray:
    """Return each network's means or class probabilities, (networks, rows, outputs)."""
    is_regression = ensemble.model.task == "regression"
    means = ensemble.predict(rows) if is_regression else ensemble.predict_proba(rows)
    return means.reshape(len(ensemble), len(rows), -1)


def get_output_names(model: TableModel) -> list:
    """Return the class labels or the target names; indices for targets without names."""
    if model.targets.classes is not None:
        return model.targets.classes.tolist()
    return list(model.targets.names or range(model.posterior.likelihood.target_count))


def compute_interval(samples: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """Return the "lower" and "upper" bound of the central interval along the first axis."""
    # With Weibull's plotting positions, the expected coverage of a new sample is `level`.
    bounds = np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull")
    return {"lower": bounds[0], "upper": bounds[1]}


def to_frame(X: TableLike, name: str = "X") -> pd.DataFrame:
    """Return the argument `name`, which must have rows, as a pandas frame."""
    table = to_table(X)
    if len(table) == 0:
        raise ErrbarError(f"{name} has no rows.")
    return pd.DataFrame(table)


def replace_column(rows: pd.DataFrame, index: int, values: pd.Series) -> pd.DataFrame:
    """Return `rows` with `values`, taken by position, in the column `index`."""
    rows = rows.copy(deep=False)
    rows.isetitem(index, values.array)
    return rows
