"""The plot of a single-input regressor: predictive mean, interval and posterior samples."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.evaluation.predictors import get_numeric_inputs
from errbar.report.style import TEXT_COLOR, assign_styles, prepare_axes
from errbar.tabular.ensemble import Ensemble
from errbar.tabular.exposure import read_exposure
from errbar.tabular.model import TableModel

if TYPE_CHECKING:
    from errbar.estimators import BayesianRegressor

GRID_POINT_COUNT = 300


def band(
    model: "BayesianRegressor",
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    span: tuple[float, float] | None = None,
    level: float = 0.9,
    networks: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot a regressor's predictive mean, central interval and posterior samples.

    Args:
        model: A fitted `BayesianRegressor` with one numeric input and one target. With an
            exposure, the plot is at an exposure of 1, and the points are `y` over their exposure.
        X: Inputs to show as points: of shape `(rows,)` or `(rows, 1)`, or with an exposure the
            training columns. Default: no points.
        y: The targets of `X`, of shape `(rows,)`. Default: no points.
        span: The `(start, stop)` range of the input. Default: the training range, extended by a
            quarter of its width on each side.
        level: The probability inside the interval. Default: 0.9.
        networks: The number of posterior samples to plot; 0 plots none. Default: 20.
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.

    Raises:
        ErrbarError: `model` is not a fitted regressor with one numeric input and one target.
    """
    table_model = getattr(model, "model_", None)
    if not (isinstance(table_model, TableModel) and table_model.task == "regression"):
        raise ErrbarError("`model` must be a fitted BayesianRegressor.")
    encoding = table_model.encoding
    numeric = get_numeric_inputs(encoding)
    if not len(numeric) == (count := len({*encoding.columns} - {encoding.exposure})) == 1:
        raise ErrbarError(f"`model` must have one numeric input, not {count}.")
    ((name, index),) = numeric.items()
    low, high = encoding.low[index], encoding.high[index]
    start, stop = span or (low - (high - low) / 4, high + (high - low) / 4)
    grid = np.linspace(start, stop, GRID_POINT_COUNT)
    rows = np.where([each == encoding.exposure for each in encoding.names], 1, grid[:, None])
    dist: Any = table_model.predict_dist(rows)
    if dist.mean.ndim > 1:
        raise ErrbarError(f"`model` must have one target, not {dist.mean.shape[1]}.")

    ylabel = next(iter(table_model.targets.names), "y")
    ylabel += f" at {encoding.exposure} = 1" if encoding.exposure else ""
    ax = prepare_axes(ax, name if encoding.has_names else "x", ylabel)
    color = assign_styles([table_model.method.name])[table_model.method.name].color
    label = f"{100 * level:g}% interval"
    ax.fill_between(grid, *dist.interval(level), color=color, alpha=0.16, lw=0, label=label)
    if networks:
        sample_outputs = Ensemble.from_model(table_model, networks).predict(rows)
        lines = ax.plot(grid, sample_outputs.T, color=color, alpha=0.3, linewidth=0.6)
        lines[0].set_label("posterior samples")
    ax.plot(grid, dist.mean, color=color, linewidth=1.8, label="mean")
    if X is not None and y is not None:
        inputs, targets = np.ravel(X), np.ravel(y)
        if encoding.exposure:
            parsed = encoding.parse_table(X)
            inputs, targets = parsed.values[index], targets / read_exposure(encoding, parsed)
        ax.plot(inputs, targets, ".", color=TEXT_COLOR, markersize=2.5, label="data")
    ax.set_xlim(grid[0], grid[-1])
    return ax
