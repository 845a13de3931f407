"""Plot functions that take and return a matplotlib Axes.

`band` and `history` plot a model, and `importance` and `effect` its explanation. The others plot
the result of `errbar.compare`. A method has the same color in every plot.
"""

from errbar.report.band_plot import band
from errbar.report.comparison_plots import (
    attack,
    calibration,
    distance,
    ensemble_size,
    fidelity,
    interval_width,
    ood,
    pit,
    predictions,
    ranking,
    reliability,
    retention,
    shift,
    timing,
)
from errbar.report.explanation_plots import effect, importance
from errbar.report.history_plot import history

__all__ = [
    "attack",
    "band",
    "calibration",
    "distance",
    "effect",
    "ensemble_size",
    "fidelity",
    "history",
    "importance",
    "interval_width",
    "ood",
    "pit",
    "predictions",
    "ranking",
    "reliability",
    "retention",
    "shift",
    "timing",
]
