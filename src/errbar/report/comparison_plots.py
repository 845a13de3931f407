"""The plots of a comparison.

Lines are means over the splits; bands extend one standard error on each side. Each function raises
`ErrbarError` if `results` lacks the table, column or value that it is asked to plot.
"""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from pandas.api.typing import SeriesGroupBy

from errbar.errors import ErrbarError
from errbar.evaluation.ranking import rank_methods
from errbar.evaluation.results import SCORE_TITLES, Results
from errbar.report.fidelity_table import MISMATCH_MARKER, average_fidelity, get_mismatches
from errbar.report.ranking_table import NOMINAL_COVERAGE
from errbar.report.style import DASHED, assign_styles, escape_mathtext, prepare_axes, select_scale

TITLES = SCORE_TITLES | {
    "auroc": "AUROC",
    "epistemic_ratio": "Epistemic ratio, OOD ÷ in-distribution",
    "width": "Mean interval width",
    "epistemic_std_ratio": "Epistemic std, method ÷ reference",
}
REFERENCE_VALUES = {"coverage": NOMINAL_COVERAGE, "auroc": 0.5, "epistemic_ratio": 1.0}
PERCENTAGE_COLUMNS = ("coverage", "accuracy", "level", "kept", "confidence")
MAX_POINT_COUNT = 150


def ranking(results: Results, *, ax: Axes | None = None) -> Axes:
    """Plot each method's NLL minus the best method's, with corrected paired standard errors.

    Args:
        results: The result of `errbar.compare`.
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.
    """
    table = rank_methods(results).dropna(subset="nll_gap")
    ax = prepare_axes(ax, "NLL above the best method", "")
    ax.axvline(0, **DASHED)
    _draw_dot_plot(ax, results, table["nll_gap"], table["nll_gap_se"])
    return ax


def calibration(results: Results, *, ax: Axes | None = None, legend: bool = True) -> Axes:
    """Plot the observed against the nominal coverage of central intervals.

    Args:
        results: The result of `errbar.compare` on a regression task, with `study=True`.
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend of the methods. Default: True.

    Returns:
        The Axes.
    """
    ax = prepare_axes(ax, "Nominal coverage", "Observed coverage")
    _draw_curves(ax, results, _select_rows(results, "calibration"), "level", "coverage", legend)
    return _draw_diagonal(ax)


def interval_width(results: Results, *, ax: Axes | None = None, legend: bool = True) -> Axes:
    """Plot the mean width of central intervals against their nominal coverage.

    Args:
        results: The result of `errbar.compare` on a regression task, with `study=True`.
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend of the methods. Default: True.

    Returns:
        The Axes.
    """
    ax = prepare_axes(ax, "Nominal coverage", get_title(results, "width"))
    _draw_curves(ax, results, _select_rows(results, "calibration"), "level", "width", legend)
    ax.set_ylim(bottom=0)
    return ax


def pit(results: Results, method: str, *, ax: Axes | None = None) -> Axes:
    """Plot a probability integral transform histogram, which is uniform if calibrated.

    Args:
        results: The result of `errbar.compare` on a regression task, with `study=True`.
        method: A label in `results.methods`.
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.
    """
    density = _select_rows(results, "pit", method=method).groupby("pit")["density"].mean()
    max_density = results.pit.groupby(["method", "pit"])["density"].mean().max()
    is_randomized = results.is_binned or results.is_censored
    label = "Randomised PIT" if is_randomized else "Predictive CDF at the true value"
    ax = prepare_axes(ax, label, "Density")
    color = assign_styles(results.methods)[method].color
    ax.bar(density.index, density, 0.92 / len(density), color=color, alpha=0.85)
    ax.axhline(1, **DASHED)
    ax.set(xlim=(0, 1), ylim=(0, max(2, 1.05 * max_density)), xticks=[0, 0.5, 1])
    return ax


def predictions(results: Results, method: str, *, ax: Axes | None = None) -> Axes:
    """Plot predicted against true values, with 90% intervals, for at most 150 test rows.

    A marker is hollow if its interval excludes the true value.

    Args:
        results: The result of `errbar.compare` on a regression task, with `study=True`.
        method: A label in `results.methods`.
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.
    """
    table = _select_rows(results, "predictions", method=method)
    table = table.iloc[:: -(-len(table) // MAX_POINT_COUNT)]
    target = results.settings["target"][0]
    ax = prepare_axes(ax, f"True {target}", f"Predicted {target}")
    color = assign_styles(results.methods)[method].color
    # One NaN-separated line gives far smaller SVG than one line per interval.
    segments = table[["lower", "upper"]].assign(gap=np.nan).to_numpy().ravel()
    ax.plot(table["true"].to_numpy().repeat(3), segments, color=color, alpha=0.25, linewidth=0.7)
    is_covered = table["true"].between(table["lower"], table["upper"])
    for rows, face_color in ((table[is_covered], color), (table[~is_covered], "white")):
        ax.plot(rows["true"], rows["mean"], "o", ms=2.6, color=color, mfc=face_color, mew=0.7)
    low, high = results.predictions["true"].agg(["min", "max"])
    ax.axline((low, low), slope=1, **DASHED)
    span = (high - low) or 1
    ax.set(xlim=(low - span / 25, high + span / 25), ylim=(low - span / 4, high + span / 4))
    ax.locator_params(axis="x", nbins=4)
    return ax


def reliability(results: Results, method: str, *, ax: Axes | None = None) -> Axes:
    """Plot accuracy against binned confidence; marker area increases with the bin's row count.

    Args:
        results: The result of `errbar.compare` on a classification task, with `study=True`.
        method: A label in `results.methods`.
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.
    """
    table = _select_rows(results, "reliability", method=method)
    sums = table[["confidence", "accuracy"]].mul(table["rows"], axis=0).groupby(table["bin"]).sum()
    rows = table.groupby("bin")["rows"].sum()
    confidence, accuracy = (sums[name] / rows for name in sums)
    ax = prepare_axes(ax, "Confidence", "Accuracy")
    color = assign_styles(results.methods)[method].color
    ax.plot(confidence, accuracy, color=color, linewidth=1, alpha=0.5)
    ax.scatter(confidence, accuracy, 8 + 110 * rows / rows.sum(), color, clip_on=False, zorder=3)
    return _draw_diagonal(ax)


def ensemble_size(
    results: Results, score: str = "nll", *, ax: Axes | None = None, legend: bool = True
) -> Axes:
    """Plot a score against the number of posterior samples in the ensemble.

    Args:
        results: The result of `errbar.compare`, with `study=True`.
        score: A column of `results.ensemble_size`, such as "nll", "coverage" or "epistemic".
            Default: "nll".
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend of the methods. Default: True.

    Returns:
        The Axes.
    """
    table = _select_rows(results, "ensemble_size")
    ax = prepare_axes(ax, "Posterior samples", get_title(results, score))
    _set_y_scale(ax, results, score, _draw_curves(ax, results, table, "members", score, legend))
    sizes = table["members"].unique()
    ax.set_xscale("log")
    ax.set_xticks(sizes, [str(size) for size in sizes])
    ax.set_xticks([], minor=True)
    return ax


def shift(
    results: Results, score: str = "nll", *, ax: Axes | None = None, legend: bool = True
) -> Axes:
    """Plot a score against the standard deviation of Gaussian noise added to the inputs.

    Args:
        results: The result of `errbar.compare`, with `study=True`.
        score: A column of `results.shift`, such as "nll", "coverage" or "epistemic".
            Default: "nll".
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend of the methods. Default: True.

    Returns:
        The Axes.
    """
    table = _select_rows(results, "shift")
    ax = prepare_axes(ax, "Noise (standard deviations)", get_title(results, score))
    values = _draw_curves(ax, results, table, "severity", score, legend)
    if score in REFERENCE_VALUES:
        ax.axhline(REFERENCE_VALUES[score], **DASHED)
        values = np.append(values, REFERENCE_VALUES[score])
    ax.set_xticks(table["severity"].unique())
    return _set_y_scale(ax, results, score, values)


def ood(
    results: Results, measure: str = "auroc", kind: str = "tail", *, ax: Axes | None = None
) -> Axes:
    """Plot each method's performance on out-of-distribution (OOD) rows.

    Args:
        results: The result of `errbar.compare`, with `study=True`.
        measure: "auroc", "epistemic_ratio" or "coverage". Default: "auroc".
        kind: The OOD region: "tail", "gap", or "given" for the `unseen` inputs. Default: "tail".
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.
    """
    values = _group_finite(_select_rows(results, "ood", kind=kind), measure, "method")
    means = values.mean().dropna()
    means = means[[method for method in rank_methods(results).index if method in means.index]]
    ax = prepare_axes(ax, get_title(results, measure), "")
    ax.axvline(REFERENCE_VALUES.get(measure, 0), **DASHED)
    if measure == "epistemic_ratio":
        select_scale(ax, "x", means.to_numpy())
    else:
        ax.set(xlim=(-0.03, 1.03), xticks=np.linspace(0, 1, 5))
    if measure in PERCENTAGE_COLUMNS:
        ax.xaxis.set_major_formatter(_format_percent)
    _draw_dot_plot(ax, results, means, values.sem()[means.index])
    return ax


def fidelity(
    results: Results,
    measure: str = "wasserstein",
    region: str = "inside",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot each method's agreement with the reference sampler; the dashed line is exact agreement.

    A dagger marks a method that approximates another posterior than the reference does.

    Args:
        results: The result of `errbar.compare`, with `reference=True`.
        measure: "wasserstein" or "epistemic_std_ratio". Default: "wasserstein".
        region: "inside", "tail" or "gap". Default: "inside".
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.
    """
    values = _group_finite(_select_rows(results, "fidelity", region=region), measure, "method")
    means = values.mean().reindex(average_fidelity(results, measure).index).dropna()
    ax, exact = prepare_axes(ax, get_title(results, measure), ""), float(measure != "wasserstein")
    ax.axvline(exact, **DASHED)
    suffixes = dict.fromkeys(get_mismatches(results), MISMATCH_MARKER)
    _draw_dot_plot(ax, results, means, values.sem()[means.index], suffixes)
    # The x range comes from all regions, so that their plots are comparable.
    summary = _group_finite(results.fidelity, measure, "method", "region").agg(["mean", "sem"])
    limits = np.append((summary["mean"] + summary["sem"].fillna(0)).dropna(), [0, exact])
    select_scale(ax, "x", limits)
    high = 1.06 * limits.max() or 1
    ax.set_xlim(-0.04 * (high if ax.get_xscale() == "linear" else 1), high)
    return ax


def distance(results: Results, *, ax: Axes | None = None, legend: bool = True) -> Axes:
    """Plot epistemic uncertainty against the distance to the nearest training row.

    Args:
        results: The result of `errbar.compare`, with `study=True`.
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend of the methods. Default: True.

    Returns:
        The Axes.
    """
    table = _select_rows(results, "distance")
    table = table.assign(distance=table.groupby("bin")["distance"].transform("mean"))
    ax = prepare_axes(ax, "Distance to the nearest training row", get_title(results, "epistemic"))
    means = _draw_curves(ax, results, table, "distance", "epistemic", legend)
    return _set_y_scale(ax, results, "epistemic", means)


def attack(
    results: Results,
    score: str = "nll",
    attack: str = "pgd",
    *,
    ax: Axes | None = None,
    legend: bool = True,
) -> Axes:
    """Plot a score against the perturbation bound epsilon of an adversarial attack.

    Args:
        results: The result of `errbar.compare`, with `study=True`.
        score: A column of `results.attack`, such as "nll", "coverage" or "epistemic".
            Default: "nll".
        attack: "transfer", "fgsm" or "pgd". Default: "pgd".
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend of the methods. Default: True.

    Returns:
        The Axes.
    """
    table = _select_rows(results, "attack", attack=attack)
    ax = prepare_axes(ax, "Epsilon (standard deviations)", get_title(results, score))
    _draw_curves(ax, results, table, "epsilon", score, legend)
    # The y scale comes from all attacks, so that their plots are comparable.
    means = _group_finite(results.attack, score, "method", "attack", "epsilon").mean()
    return _set_y_scale(ax, results, score, means.to_numpy())


def retention(results: Results, *, ax: Axes | None = None, legend: bool = True) -> Axes:
    """Plot RMSE or accuracy against the fraction of rows retained, most certain first.

    Args:
        results: The result of `errbar.compare`, with `study=True`.
        ax: The Axes to draw on. Default: those of a new figure.
        legend: Whether to add a legend of the methods. Default: True.

    Returns:
        The Axes.
    """
    table, score = _select_rows(results, "retention"), results.error_score
    ax = prepare_axes(ax, "Fraction of rows retained", get_title(results, score))
    return _set_y_scale(ax, results, score, _draw_curves(ax, results, table, "kept", score, legend))


def timing(results: Results, stage: str = "fit", *, ax: Axes | None = None) -> Axes:
    """Plot each method's mean run time per split.

    Args:
        results: The result of `errbar.compare`.
        stage: "fit" or "predict". Default: "fit".
        ax: The Axes to draw on. Default: those of a new figure.

    Returns:
        The Axes.
    """
    values = _group_finite(_select_rows(results, "timing"), f"{stage}_seconds", "method")
    unit, factor = ("Seconds", 1) if values.mean().max() > 0.1 else ("Milliseconds", 1000)
    means = factor * values.mean().sort_values()
    ax = prepare_axes(ax, f"{unit} to {stage}", "")
    select_scale(ax, "x", means.to_numpy())
    _draw_dot_plot(ax, results, means, factor * values.sem()[means.index])
    if ax.get_xscale() == "linear":
        ax.set_xlim(left=0)
        ax.locator_params(axis="x", nbins=4)
    return ax


def _select_rows(results: Results, name: str, **filters: str) -> pd.DataFrame:
    """Return the rows of the table `name` that match every `column=value` in `filters`."""
    table = getattr(results, name)
    if table.empty:
        raise ErrbarError(f"`results` has no {name} table; it has {', '.join(results.tables())}")
    for column, value in filters.items():
        if value not in (available := table[column].unique()):
            raise ErrbarError(f"the {name} table has no {column} {value!r}, only {list(available)}")
        table = table[table[column] == value]
    return table


def _group_finite(table: pd.DataFrame, column: str, *keys: str) -> SeriesGroupBy:
    """Group `column` of `table` by the columns `keys`, with infinite values replaced by NaN."""
    if column not in table:
        raise ErrbarError(f"the table has no column {column!r}, only {list(table)}")
    return table[column].where(np.isfinite).groupby([table[key] for key in keys])


def get_title(results: Results, name: str) -> str:
    """Return the display title of the column `name` for the task of `results`."""
    if name == "epistemic":
        return "Mutual information" if results.has_classes else "Epistemic standard deviation"
    if name == "wasserstein":
        return "Total variation" if results.has_classes else "Wasserstein-1 ÷ reference std"
    return TITLES.get(name, name)


def _draw_curves(
    ax: Axes, results: Results, table: pd.DataFrame, x: str, y: str, legend: bool
) -> np.ndarray:
    """Draw each method's mean and standard error of column `y` against `x`; return the means."""
    summary = _group_finite(table, y, "method", x).agg(["mean", "sem"])
    for method_index, (method, style) in enumerate(assign_styles(results.methods).items()):
        if method not in summary.index or summary.loc[method]["mean"].isna().all():
            continue
        x_values, (mean, sem) = summary.loc[method].index, summary.loc[method].to_numpy().T
        gid, label = f"method-{method_index}", escape_mathtext(method)
        ax.plot(x_values, mean, **style._asdict(), ms=3.4, mew=0.4, lw=1.3, label=label, gid=gid)
        ax.fill_between(x_values, mean - sem, mean + sem, fc=style.color, alpha=0.07, lw=0, gid=gid)
    for name, axis in ((x, ax.xaxis), (y, ax.yaxis)):
        if name in PERCENTAGE_COLUMNS:
            axis.set_major_formatter(_format_percent)
    if legend:
        ax.legend(frameon=False, fontsize="small")
    return summary["mean"].to_numpy()


def _set_y_scale(ax: Axes, results: Results, name: str, values: np.ndarray) -> Axes:
    """Fit the y axis of column `name` to the mean `values`, ignoring the error bands."""
    values = values[np.isfinite(values)]
    if name == "epistemic" and values.any():
        # A deterministic network has zero epistemic uncertainty, which needs a symlog scale.
        median = np.median(values[values > 0])
        if values.max() > 30 * median and not results.has_classes:
            select_scale(ax, "y", values, linthresh=median)
    elif name not in PERCENTAGE_COLUMNS:
        select_scale(ax, "y", values)
    if len(values) and values.min() < values.max():
        scale = ax.yaxis.get_transform()
        low, high = scale.transform(np.array([values.min(), values.max()]))
        margin = 0.08 * (high - low)
        ax.set_ylim(*scale.inverted().transform(np.array([low - margin, high + margin])))
    return ax


def _draw_dot_plot(
    ax: Axes,
    results: Results,
    means: pd.Series,
    errors: pd.Series,
    suffixes: dict[str, str] | None = None,
) -> None:
    """Draw `means` with error bars of `errors`, one row per method from top to bottom."""
    method_styles = assign_styles(results.methods)
    for row, (method, mean, error) in enumerate(zip(means.index, means, errors, strict=True)):
        gid, style = f"method-{results.methods.index(method)}", method_styles[method]
        ax.plot([mean - error, mean + error], [row, row], color=style.color, lw=1.3, gid=gid)
        ax.plot(mean, row, **style._asdict(), ms=5.5, mew=0.4, gid=gid)
    labels = (
        fill(method, 21, max_lines=2, placeholder="…") + (suffixes or {}).get(method, "")
        for method in means.index
    )
    ax.set_yticks(range(len(means)), [escape_mathtext(label) for label in labels])
    ax.set_ylim(max(len(means), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def _format_percent(fraction: float, _: float) -> str:
    return f"{100 * fraction:g}%"


def _draw_diagonal(ax: Axes) -> Axes:
    ax.plot([0, 1], [0, 1], **DASHED)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(np.linspace(0, 1, 5))
        axis.set_major_formatter(_format_percent)
    return ax
