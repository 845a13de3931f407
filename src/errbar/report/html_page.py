"""The comparison as one self-contained HTML page, with no scripts and no network requests."""

from functools import partial
from itertools import count

from markupsafe import Markup
from matplotlib.axes import Axes

from errbar.evaluation.results import Results
from errbar.methods.registry import METHODS, load_method_class
from errbar.report import comparison_plots, svg
from errbar.report.fidelity_table import (
    describe_convergence,
    format_fidelity_note,
    format_fidelity_rows,
)
from errbar.report.ranking_table import format_ranking_rows
from errbar.report.style import assign_styles, build_marker_path
from errbar.report.templating import render_template
from errbar.report.verdict import build_verdict

# Figure sizes are in points.
LARGE_SIZE = (246.0, 186.0)
SMALL_SIZE = (166.0, 146.0)
DOT_PLOT_ROW_HEIGHT = 20.0
DOT_PLOTS = ("ranking", "ood", "fidelity", "timing")
SMALL_PLOTS = ("ensemble_size", "shift", "pit", "predictions", "reliability")
PLOTS_WITH_Y_LABEL_IN_CAPTION = ("ensemble_size", "shift", "attack", "distance", "retention")
PLOTS_WITH_LEGEND = ("calibration", "interval_width", *PLOTS_WITH_Y_LABEL_IN_CAPTION)


def render_page(results: Results) -> str:
    """Return the complete report on `results` as an HTML document."""
    return _render_template("page.html", results)


def render_summary(results: Results) -> str:
    """Return the ranking table and the verdict of `results` as an HTML fragment for notebooks."""
    return _render_template("summary.html", results)


def _render_plot(results: Results, figure_ids: count, name: str, *arguments: str) -> Markup:
    """Return the plot function `name`, called with `arguments`, as inline SVG."""
    size = SMALL_SIZE if name in SMALL_PLOTS else LARGE_SIZE
    if name in DOT_PLOTS:
        size = size[0], max(size[1], 46 + DOT_PLOT_ROW_HEIGHT * len(results.methods))
    options = {"legend": False} if name in PLOTS_WITH_LEGEND else {}

    def draw_plot(ax: Axes) -> None:
        getattr(comparison_plots, name)(results, *arguments, ax=ax, **options)
        if name == "predictions":  # The target name may be long, and the heading shows it.
            ax.set(xlabel="True", ylabel="Predicted")
        elif name in PLOTS_WITH_Y_LABEL_IN_CAPTION:
            ax.set_ylabel("")

    # Markup is safe here: matplotlib escapes all text that it writes into SVG.
    return Markup(svg.render_svg(draw_plot, f"panel {next(figure_ids)}", size))


def _render_template(template_name: str, results: Results) -> str:
    return render_template(
        template_name,
        results=results,
        settings=results.settings,
        tables=results.tables(),
        rows=format_ranking_rows(results),
        fidelity_rows=format_fidelity_rows(results),
        fidelity_note=format_fidelity_note(results),
        describe_convergence=partial(describe_convergence, results),
        verdict=build_verdict(results),
        styles=assign_styles(results.methods),
        build_marker_path=build_marker_path,
        get_title=partial(comparison_plots.get_title, results),
        render_plot=partial(_render_plot, results, count()),
        method_titles={name: load_method_class(name).title for name in METHODS},
    )
