"""A model's importance and effects as one self-contained HTML page, with no scripts."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Self

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes

from errbar.decisions.effects import compute_effect
from errbar.decisions.importance import compute_importance
from errbar.decisions.samples import get_output_names
from errbar.report import explanation_plots, svg
from errbar.report.explanation_plots import MAX_CLASS_COUNT, MAX_FEATURE_COUNT, split_outputs
from errbar.report.style import SERIES_STYLES, build_marker_path
from errbar.report.templating import render_template
from errbar.tabular.model import TableModel

# Figure sizes are in points.
FIGURE_WIDTH, FIGURE_HEIGHT = 246.0, 170.0
IMPORTANCE_WIDTH = 290.0
ROW_HEIGHT, AXIS_HEIGHT = 15.0, 46.0


@dataclass(frozen=True)
class Explanation:
    """What the page shows.

    Attributes:
        model: The explained model.
        row_count: The number of rows on which it is explained.
        level: The probability inside the intervals.
        importance: The result of `compute_importance`.
        effects: The result of `compute_effect` for the most important columns, by name.
    """

    model: TableModel
    row_count: int
    level: float
    importance: pd.DataFrame
    effects: dict[str, pd.DataFrame]

    @classmethod
    def compute(
        cls,
        model: TableModel,
        X: pd.DataFrame,
        y: np.ndarray,
        level: float,
        effect_count: int,
        censoring: np.ndarray | None = None,
    ) -> Self:
        """Explain `model` on `X` and `y`, with `effect_count` effects for each target."""
        importance = compute_importance(model, X, y, level, censoring=censoring)
        tables = [rows for _, rows in _split_targets(importance)]
        names = dict.fromkeys(name for rows in tables for name in rows["feature"][:effect_count])
        effects = {name: compute_effect(model, X, name, level=level) for name in names}
        return cls(model, len(X), level, importance, effects)


def render_page(explanation: Explanation, model_name: str, data_name: str) -> str:
    """Return `explanation` as an HTML document that names the files of its model and data."""
    model, figure_ids, sections = explanation.model, count(), []
    classes = _select_classes(model)
    targets = zip(
        _split_targets(explanation.importance),
        explanation.importance.attrs["baseline"],
        strict=True,
    )
    for (target, rows), baseline in targets:
        tables = {
            name: _select_rows(explanation.effects[name], target, classes)
            for name in rows["feature"]
            if name in explanation.effects
        }
        extent = np.array([[t["lower"].min(), t["upper"].max()] for t in tables.values()])
        size = IMPORTANCE_WIDTH, AXIS_HEIGHT + ROW_HEIGHT * min(len(rows), MAX_FEATURE_COUNT)
        draw_importance = partial(_draw_importance, rows)
        sections.append(
            {
                "target": target,
                "baseline": baseline,
                "rows": rows.to_dict("records"),
                "plot": _render_plot(draw_importance, figure_ids, size),
                "effects": {n: _render_effect(t, extent, figure_ids) for n, t in tables.items()},
            }
        )
    return render_template(
        "explanation.html",
        explanation=explanation,
        model=model,
        model_name=model_name,
        data_name=data_name,
        sections=sections,
        loss=explanation.importance.attrs["loss"],
        classes=dict(zip(classes, SERIES_STYLES, strict=False)),
        max_row_count=MAX_FEATURE_COUNT,
        build_marker_path=build_marker_path,
        format_number=format_number,
    )


def format_number(value: float) -> str:
    """Return `value` with three significant digits, and with an exponent only if it is extreme."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if 1e3 <= abs(rounded) < 1e9 else f"{rounded:.3g}"


def _split_targets(importance: pd.DataFrame) -> list[tuple[Any, pd.DataFrame]]:
    if "target" not in importance:
        return [(None, importance)]
    return list(importance.groupby("target", sort=False))


def _select_classes(model: TableModel) -> list[Any]:
    """Return the classes to plot: the second of two, or the most frequent ones, in order."""
    if (frequencies := model.targets.frequencies) is None:
        return []
    indices = [1] if len(frequencies) == 2 else sorted(np.argsort(-frequencies)[:MAX_CLASS_COUNT])
    return [get_output_names(model)[index] for index in indices]


def _select_rows(effect: pd.DataFrame, target: Any, classes: list[Any]) -> pd.DataFrame:
    if classes:
        return effect[effect["class"].isin(classes)]
    return split_outputs(effect, target)[target]


def _draw_importance(rows: pd.DataFrame, ax: Axes) -> None:
    explanation_plots.importance(rows, ax=ax)


def _render_effect(table: pd.DataFrame, extent: np.ndarray, figure_ids: count) -> Markup:
    """Return the plot of `table`, on a scale that includes the values `extent`."""
    is_categorical, height = table.attrs["is_categorical"], FIGURE_HEIGHT
    if is_categorical:
        level_count = table["value"].nunique(dropna=False)
        height = max(height, AXIS_HEIGHT + ROW_HEIGHT * level_count, 5 * len(table))

    def draw_effect(ax: Axes) -> None:
        explanation_plots.effect(table, ax=ax, legend=False)
        ax.set(xlabel="(hours)" * (table["value"].dtype.kind == "m"), ylabel="")  # See the caption.
        if margin := 0.05 * np.ptp(extent):
            set_limits = ax.set_xlim if is_categorical else ax.set_ylim
            set_limits(extent.min() - margin, extent.max() + margin)

    return _render_plot(draw_effect, figure_ids, (FIGURE_WIDTH, height))


def _render_plot(draw: Any, figure_ids: count, size: tuple[float, float]) -> Markup:
    # Markup is safe here: matplotlib escapes all text that it writes into SVG.
    return Markup(svg.render_svg(draw, f"panel {next(figure_ids)}", size))
