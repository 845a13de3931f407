"""The plots of a model's permutation importance and partial dependence."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from errbar.errors import ErrbarError
from errbar.io.quoting import quote_value, quote_values
from errbar.report.style import DASHED, SERIES_STYLES, MethodStyle, escape_mathtext, prepare_axes
from errbar.report.svg import estimate_text_width

MAX_LABEL_WIDTH = 22
MAX_FEATURE_COUNT = 20
MAX_CLASS_COUNT = 6
MAX_MARKED_POINT_COUNT = 12


def importance(table: pd.DataFrame, target: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the importance of the 20 most important columns, with their credible intervals.

    Args:
        table: The result of `compute_importance`.
        target: The target to plot, if there are several. Default: the first.
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.

    Raises:
        ErrbarError: `table` is not such a result, or lacks `target`.
    """
    _validate_table(table, "compute_importance", ["feature", "importance", "lower", "upper"])
    rows = next(iter(split_outputs(table, target).values())).head(MAX_FEATURE_COUNT)
    ax = prepare_axes(ax, f"Rise in {table.attrs.get('loss', 'loss')}", "")
    ax.axvline(0, **DASHED)
    _draw_intervals(ax, np.arange(len(rows)), rows["importance"], rows, SERIES_STYLES[0])
    _label_rows(ax, rows["feature"])
    return ax


def effect(
    table: pd.DataFrame, target: Any = None, *, ax: Axes | None = None, legend: bool = True
) -> Axes:
    """Plot a column's effect with its credible band, or with an interval for each level.

    Args:
        table: The result of `compute_effect`.
        target: The target or class to plot. Default: the first target, the second of two classes,
            or the six most probable classes.
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend if there are several classes. Default: True.

    Returns:
        The Axes.

    Raises:
        ErrbarError: `table` is not such a result, or lacks `target`.
    """
    _validate_table(table, "compute_effect", ["value", "mean", "lower", "upper"])
    curves = split_outputs(table, target)
    name, first = next(iter(curves.items()))
    values, feature = first["value"], str(table.attrs.get("feature", "Value"))
    if "class" in table:
        title = "Probability" if len(curves) > 1 else f"Probability of {name}"
    else:
        name = table.attrs.get("outputs", [None])[0] if name is None else name
        title = f"Mean of {name}" if isinstance(name, str) else "Mean"
    is_categorical = table.attrs.get("is_categorical") or values.dtype.kind not in "iufMm"
    if values.dtype.kind == "m" and not is_categorical:
        values, feature = values.dt.total_seconds() / 3600, f"{feature} (hours)"
    ax = prepare_axes(ax, *((title, feature) if is_categorical else (feature, title)))
    for index, ((label, rows), style) in enumerate(
        zip(curves.items(), SERIES_STYLES, strict=False)
    ):
        label = escape_mathtext(str(label))
        if is_categorical:
            positions = np.arange(len(rows)) + 0.6 * ((index + 0.5) / len(curves) - 0.5)
            _draw_intervals(ax, positions, rows["mean"], rows, style, label)
            continue
        ax.fill_between(values, rows["lower"], rows["upper"], color=style.color, alpha=0.18, lw=0)
        marker = style.marker if len(rows) <= MAX_MARKED_POINT_COUNT else ""
        ax.plot(values, rows["mean"], color=style.color, lw=1.6, marker=marker, ms=3.5, label=label)
    if is_categorical:
        _label_rows(ax, values.astype(object).where(values.notna(), "(missing)"))
    elif values.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=2, maxticks=6)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    elif not (values % 1).any():
        ax.locator_params("x", integer=True)
    if legend and len(curves) > 1:
        ax.legend(frameon=False)
    return ax


def split_outputs(table: pd.DataFrame, target: Any = None) -> dict[Any, pd.DataFrame]:
    """Return the rows of `table` for `target`, or for its default in `effect`, by output name."""
    key = "class" if "class" in table else "target"
    if key not in table:
        return {None: table}
    groups = dict(list(table.groupby(key, sort=False)))
    if target is not None:
        if target not in groups:
            message = f"target must be one of {quote_values(list(groups))}"
            raise ErrbarError(f"{message}, not {quote_value(target)}.")
        return {target: groups[target]}
    if key == "target" or len(groups) == 2:
        name = list(groups)[0 if key == "target" else 1]
        return {name: groups[name]}
    shown = sorted(groups, key=lambda name: -groups[name]["mean"].mean())[:MAX_CLASS_COUNT]
    return {name: rows for name, rows in groups.items() if name in shown}


def _validate_table(table: Any, method_name: str, columns: list[str]) -> None:
    if not (isinstance(table, pd.DataFrame) and len(table) and set(columns) <= set(table.columns)):
        raise ErrbarError(f"`table` must be the result of an estimator's {method_name}.")


def _draw_intervals(
    ax: Axes,
    positions: np.ndarray,
    centers: pd.Series,
    rows: pd.DataFrame,
    style: MethodStyle,
    label: str | None = None,
) -> None:
    ax.hlines(positions, rows["lower"], rows["upper"], color=style.color, lw=1.3)
    ax.plot(centers, positions, **style._asdict(), ls="", ms=4.5, mew=0.4, label=label)


def _label_rows(ax: Axes, names: Iterable[Any]) -> None:
    """Label the y axis with `names` from top to bottom."""
    labels = [_shorten_label(" ".join(str(name).split())) for name in names]
    ax.set_yticks(range(len(labels)), map(escape_mathtext, labels))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def _shorten_label(text: str) -> str:
    """Return `text`, without its middle if it is wider than `MAX_LABEL_WIDTH` characters."""
    variants = [text, *(f"{text[:n]}…{text[-n:]}" for n in range(MAX_LABEL_WIDTH // 2, 0, -1))]
    return next(each for each in variants if estimate_text_width(each) <= MAX_LABEL_WIDTH)
