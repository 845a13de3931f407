"""The color and marker of each method, and the axes styling that all plots share."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D

from errbar.methods.registry import METHODS

TEXT_COLOR = "#3d4650"
GRID_COLOR = "#e4e7eb"
AXIS_COLOR = "#8b949e"
DASHED: dict[str, Any] = {"color": AXIS_COLOR, "linewidth": 0.8, "linestyle": "--", "zorder": 1.5}
"""The line properties of reference lines, which are drawn below the data."""


class MethodStyle(NamedTuple):
    """A method's color and marker. The marker is a redundant encoding for color-blind readers."""

    color: str
    marker: str


# Okabe and Ito's palette, then Paul Tol's: both are safe for color-blind readers.
_COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#7f7f7f", "#e69f00", "#56b4e9"),
    *("#882255", "#999933", "#332288", "#000000", "#44aa99", "#aa4499"),
)
SERIES_STYLES = [MethodStyle(*pair) for pair in zip(_COLORS, "osD^XvP<>ph*d", strict=True)]
_DEFAULT_STYLES = dict(zip(METHODS, cycle(SERIES_STYLES)))


def assign_styles(labels: Sequence[str]) -> dict[str, MethodStyle]:
    """Map `labels` to styles: a method's first variant gets its default, others get unused ones."""
    assigned: dict[str, MethodStyle] = {}
    for label in labels:
        default = _DEFAULT_STYLES.get(label.partition(":")[0])
        if default is not None and default not in assigned.values():
            assigned[label] = default
    unused = [style for style in reversed(SERIES_STYLES) if style not in assigned.values()]
    fallbacks = cycle([*unused, *(MethodStyle(color, "*") for color in _COLORS)])
    return {label: assigned.get(label) or next(fallbacks) for label in labels}


def build_marker_path(style: MethodStyle) -> str:
    """Return the outline of `style.marker` as SVG path data, about one unit wide."""
    marker = MarkerStyle(style.marker)
    # to_polygons approximates curves to a tolerance of one unit, so scale up first.
    transform = marker.get_transform() + Affine2D().scale(20, -20)
    vertices = np.asarray(marker.get_path().transformed(transform).to_polygons()[0]) / 20
    return "M" + " ".join(f"{x:.2f},{y:.2f}" for x, y in vertices) + "z"


def escape_mathtext(text: str) -> str:
    """Escape `$` in `text`, which matplotlib would parse as a mathtext delimiter."""
    return text.replace("$", r"\$")


def prepare_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Label, style and return `ax`; if it is None, create a figure first."""
    if ax is None:
        from matplotlib import pyplot  # Selects a GUI backend, which HTML rendering must avoid.

        ax = pyplot.subplots(figsize=(5.2, 3.6), layout="constrained")[1]
    ax.set_xlabel(escape_mathtext(xlabel), color=TEXT_COLOR)
    ax.set_ylabel(escape_mathtext(ylabel), color=TEXT_COLOR)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(AXIS_COLOR)
    ax.tick_params(color=AXIS_COLOR, labelcolor=TEXT_COLOR, length=2.5)
    ax.grid(color=GRID_COLOR, linewidth=0.6)
    ax.set_axisbelow(True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    return ax


def select_scale(ax: Axes, axis_name: str, values: np.ndarray, linthresh: float = 1.0) -> None:
    """Use a log scale on `axis_name` ("x" or "y") if `values` span a factor above 20.

    Values that include zero or less get a symlog scale, linear up to about `linthresh`.
    """
    values = values[np.isfinite(values)]
    if not len(values):
        return
    low, high = values.min(), values.max()
    axis, set_scale = getattr(ax, f"{axis_name}axis"), getattr(ax, f"set_{axis_name}scale")
    if low > 0 and high > 20 * low:
        set_scale("log")
        multiples = (1,) if high > 300 * low else (1, 3)
        axis.set_major_locator(ticker.LogLocator(subs=multiples, numticks=7))
    elif low <= 0 and high > 20 * (linear := max(linthresh, -low)):
        set_scale("symlog", linthresh=10 ** np.ceil(np.log10(linear)))
        axis.get_major_locator().set_params(numticks=7)
    else:
        return
    axis.set_major_formatter(_format_tick)
    axis.set_minor_locator(ticker.NullLocator())


def _format_tick(value: float, _position: int) -> str:
    return f"{value:g}".replace("e+0", "e").replace("e+", "e").replace("-", "−")
