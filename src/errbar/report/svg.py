"""Rendering of a plot as compact SVG that can be inlined in HTML beside other plots."""

import io
import re
import warnings
from collections.abc import Callable
from unicodedata import east_asian_width

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

FONT_SIZE = 8.5
POINTS_PER_INCH = 72
CHARACTER_WIDTH = 0.6 * FONT_SIZE

RC_PARAMS = {
    "font.size": FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",  # Emit text elements: smaller than paths, and searchable.
    "axes.formatter.limits": (-4, 6),
    "axes.linewidth": 0.7,
}


def render_svg(draw: Callable[[Axes], object], figure_id: str, size: tuple[float, float]) -> str:
    """Call `draw` on a new figure of `size` points. `figure_id` must be unique within the page."""
    with matplotlib.style.context(["default", RC_PARAMS | {"svg.hashsalt": figure_id}]):
        figure = Figure(figsize=(size[0] / POINTS_PER_INCH, size[1] / POINTS_PER_INCH))
        ax = figure.add_subplot()
        draw(ax)
        _set_margins(ax, *size)
        buffer = io.StringIO()
        with warnings.catch_warnings():
            # The browser's fonts supply the missing glyphs.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(buffer, format="svg", transparent=True, metadata=empty_metadata)
    return _convert_to_inline(buffer.getvalue(), size)


def _set_margins(ax: Axes, width: float, height: float) -> None:
    """Derive the margins of `ax` from label lengths; a layout engine doubles the render time."""
    left = 11 + CHARACTER_WIDTH * _get_max_label_length(ax.yaxis) + 15 * bool(ax.get_ylabel())
    right = 3 + CHARACTER_WIDTH * _get_max_label_length(ax.xaxis) / 2
    top = 16 if ax.yaxis.get_major_formatter().get_offset() else 7
    bottom = 41 if ax.xaxis.get_major_formatter().get_offset() else 31
    axes_size = (width - left - right, height - top - bottom)
    ax.set_position((left / width, bottom / height, axes_size[0] / width, axes_size[1] / height))
    # Explicit label coordinates stop matplotlib from measuring every tick label.
    ax.yaxis.set_label_coords((13 - left) / axes_size[0], 0.5)
    label_x = min(0.5, (width - left - CHARACTER_WIDTH * len(ax.get_xlabel()) / 2) / axes_size[0])
    ax.xaxis.set_label_coords(label_x, (12 - bottom) / axes_size[1])
    ax.set_title("", y=1)
    _thin_overlapping_ticks(ax, axes_size[0])


def _thin_overlapping_ticks(ax: Axes, width: float) -> None:
    """Drop every second x tick if the labels overlap on an axis of `width` points."""
    low, high = ax.get_xlim()
    ticks = [tick for tick in ax.xaxis.get_majorticklocs() if low <= tick <= high]
    lengths = np.array([len(text) for text in ax.xaxis.get_major_formatter().format_ticks(ticks)])
    start, *positions, end = ax.xaxis.get_transform().transform(np.array([low, *ticks, high]))
    min_spacing = 2 + CHARACTER_WIDTH * (lengths[1:] + lengths[:-1]) / 2
    if (width * np.diff(positions) / (end - start) < min_spacing).any():
        ax.xaxis.set_major_locator(FixedLocator(ticks[::2]))


def estimate_text_width(text: str) -> float:
    """Return the width of `text` in units of `CHARACTER_WIDTH`."""
    return sum(
        1.7 if c in "MW…" or east_asian_width(c) in "WF" else 1.2 if c.isupper() else 1
        for c in text
    )


def _get_max_label_length(axis: Axis) -> float:
    labels = axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
    return max(
        (estimate_text_width(line) for each in labels for line in each.splitlines()), default=0
    )


def _convert_to_inline(svg: str, size: tuple[float, float]) -> str:
    """Strip the XML prolog and non-unique ids from `svg`; turn method ids into CSS classes."""
    svg = svg[svg.index(">", svg.index("<svg")) + 1 :]
    svg = re.sub(r'<g id="(method-\d+)"', r'<g class="method \1"', svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r' d="[^"<]*"| [xy]="[-\d.]+"', _truncate_coordinates, svg)
    svg = re.sub(r">\s*\n\s*<", "><", svg)
    return f'<svg viewBox="0 0 {size[0]:g} {size[1]:g}">{svg.strip()}'


def _truncate_coordinates(coordinates: re.Match[str]) -> str:
    return re.sub(r"(\.\d\d)\d+", r"\1", coordinates[0]).replace("\n", "")
