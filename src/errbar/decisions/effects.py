"""Partial dependence (Friedman, 2001) of the mean on one column, for each posterior sample."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from errbar.decisions.columns import (
    convert_from_floats,
    convert_from_levels,
    find_input_column,
    parse_numeric_columns,
)
from errbar.decisions.samples import (
    compute_interval,
    compute_means,
    draw_networks,
    get_output_names,
    replace_column,
    to_frame,
)
from errbar.errors import ErrbarError
from errbar.io.datetimes import SECONDS_PER_DAY as DAY
from errbar.io.frames import TableLike
from errbar.io.quoting import quote_value
from errbar.predictive.base import RandomState, validate_level
from errbar.tabular.encoding import Encoding
from errbar.tabular.ensemble import Ensemble
from errbar.tabular.model import TableModel
from errbar.utils.batching import split_into_chunks
from errbar.utils.parallel import parallel_map
from errbar.utils.random import as_seed

GRID_POINT_COUNT = 30
CYCLIC_GRID_POINT_COUNT = 140
MIN_CYCLE_COUNT = 20
"""From this many weeks or days, the grid of a date has one phase of that cycle."""
GRID_TAIL_PROBABILITY = 0.01
BACKGROUND_ROW_COUNT = 128
POINTS_PER_CHUNK = 15
MAX_RANKED_ROW_COUNT = 20_000
RANKING_NETWORK_COUNT = 4


def compute_effect(
    model: TableModel,
    X: TableLike,
    feature: str | int,
    values: ArrayLike | None = None,
    level: float = 0.9,
    random_state: RandomState = None,
) -> pd.DataFrame:
    """Implement the estimators' `compute_effect`, with the workers of `use_workers`."""
    validate_level(level)
    rng = np.random.default_rng(model.seed if random_state is None else as_seed(random_state))
    encoding, frame = model.encoding, to_frame(X)
    name = find_input_column(encoding, feature)
    index = encoding.locate_columns(frame)[encoding.columns.index(name)]
    if values is not None and (np.ndim(values) != 1 or np.size(values) == 0):
        raise ErrbarError(f"values must be a non-empty list, not {quote_value(values)}.")
    frame, ensemble = parse_numeric_columns(encoding, frame), draw_networks(model, rng)
    grid = _build_grid(encoding, frame, name) if values is None else pd.Series(values)

    def set_values(rows: pd.DataFrame, points: np.ndarray) -> pd.DataFrame:
        """Return a copy of `rows` for each of `points`, with that value of `grid`."""
        repeated = rows.iloc[np.tile(np.arange(len(rows)), len(points))]
        return replace_column(repeated, index, grid.iloc[points.repeat(len(rows))])

    background = _select_background(ensemble, set_values(frame, np.array([len(grid) // 2])), rng)

    def average_rows(points: slice) -> np.ndarray:
        means = compute_means(ensemble, set_values(background, np.arange(len(grid))[points]))
        return means.reshape(len(ensemble), -1, len(background), means.shape[-1]).mean(axis=2)

    chunks = split_into_chunks(len(grid), POINTS_PER_CHUNK)
    curves = np.concatenate(parallel_map(average_rows, chunks), axis=1).swapaxes(1, 2)
    outputs = get_output_names(model)
    result = pd.DataFrame({"value": pd.concat([grid] * len(outputs), ignore_index=True)})
    curves = curves.reshape(len(ensemble), -1)
    result = result.assign(mean=curves.mean(axis=0), **compute_interval(curves, level))
    if len(outputs) > 1:
        key = "target" if model.task == "regression" else "class"
        result[key] = pd.Series(outputs).repeat(len(grid)).array
    is_categorical = name not in encoding.numeric_kinds
    result.attrs = {"feature": name, "is_categorical": is_categorical, "outputs": outputs}
    return result


def _select_background(
    ensemble: Ensemble, frame: pd.DataFrame, rng: np.random.Generator
) -> pd.DataFrame:
    """Return the rows to average over: a sample of `frame`, stratified by its predictions.

    The error of a simple random sample would exceed the credible band of a large table.
    """
    if len(frame) <= 2 * BACKGROUND_ROW_COUNT:
        return frame
    frame = frame.iloc[rng.permutation(len(frame))[:MAX_RANKED_ROW_COUNT]]
    means = compute_means(ensemble[:RANKING_NETWORK_COUNT], frame).mean(axis=0)
    is_regression = ensemble.model.task == "regression"
    order = (
        np.argsort(means[:, 0]) if is_regression else np.lexsort((means.max(1), means.argmax(1)))
    )
    # Each stratum is represented by the row nearest to its mean; its median would ignore a skew.
    scaled = means / (means.std(axis=0) + 1e-300) if is_regression else means
    edges = np.linspace(0, len(order), BACKGROUND_ROW_COUNT + 1)[1:-1].round().astype(int)
    rows = [
        stratum[np.sum((scaled[stratum] - scaled[stratum].mean(axis=0)) ** 2, axis=1).argmin()]
        for stratum in np.split(order, edges)
    ]
    return frame.iloc[rows]


def _build_grid(encoding: Encoding, frame: pd.DataFrame, name: str) -> pd.Series:
    """Return the default `values` for the column `name`, from its cells in `frame`."""
    parsed, position = encoding.parse_table(frame), encoding.columns.index(name)
    if name not in encoding.numeric_kinds:
        encoder_index = position - len(encoding.numeric_kinds)
        codes, first_rows = np.unique(parsed.codes[encoder_index], return_index=True)
        # Levels are numbered by decreasing training frequency.
        codes, first_rows = (each[codes >= 0][:GRID_POINT_COUNT] for each in (codes, first_rows))
        grid = frame.iloc[first_rows, encoding.locate_columns(frame)[position]]
        if pd.api.types.is_object_dtype(grid) or isinstance(grid.dtype, pd.StringDtype):
            levels = encoding.category_encoders[encoder_index].levels
            grid = convert_from_levels([levels[code] for code in codes])
        grid = grid.sort_values()
    else:
        cells = np.asarray(parsed.values[position], float)
        periods = [
            p for each in encoding.cyclic_encoders if each.name == name for p in each.periods
        ]
        points = _space_points(cells[~np.isnan(cells)], periods)
        grid = convert_from_floats(points, encoding.numeric_kinds[name])
    if grid.empty:
        raise ErrbarError(f"Column {quote_value(name)} has no value that the model knows.")
    return grid


def _space_points(cells: np.ndarray, periods: list[float]) -> np.ndarray:
    """Return the distinct `cells` if they are few, or else evenly spaced points among them."""
    count = CYCLIC_GRID_POINT_COUNT if periods else GRID_POINT_COUNT
    if len(distinct := np.unique(cells)) <= count:
        return distinct
    tails = [GRID_TAIL_PROBABILITY, 1 - GRID_TAIL_PROBABILITY]
    low, high = np.quantile(cells, tails, method="nearest")
    if low == high:
        low, high = distinct[[0, -1]]
    for period in (7 * DAY, DAY):  # Any other step would alias the cycle.
        if period in periods and high - low >= MIN_CYCLE_COUNT * period:
            return np.arange(low, high + 1, period * math.ceil((high - low) / period / count))
    points = np.linspace(low, high, count)
    for unit in (DAY, 1):
        if not (distinct % unit).any():
            return np.unique((points / unit).round() * unit)
    return points
