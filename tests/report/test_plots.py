from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import errbar
from errbar import plots
from errbar.methods.registry import METHODS
from errbar.report.style import assign_styles


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_curve_is_mean_over_splits_in_method_color(edge_case_results, ax):
    assert plots.attack(edge_case_results, "rmse", "fgsm", ax=ax) is ax
    rows = edge_case_results.attack.query("method == 'map' and attack == 'fgsm'")
    means = rows.groupby("epsilon")["rmse"].mean()
    assert ax.lines[0].get_xydata() == pytest.approx(np.column_stack([means.index, means]))
    assert ax.lines[0].get_color() == assign_styles(list(METHODS))["map"].color
    assert len(ax.get_legend().get_texts()) == 3


def test_dollar_signs_are_not_parsed_as_mathtext(edge_case_results, ax):
    plots.predictions(edge_case_results, "map", ax=ax)
    literal_width = ax.text(0, 0, "True $a_b$", parse_math=False).get_window_extent().width
    assert ax.xaxis.label.get_window_extent().width == pytest.approx(literal_width)


def test_methods_and_variants_have_distinct_colors():
    assert len({style.color for style in assign_styles(list(METHODS)).values()}) == len(METHODS)
    sweep = assign_styles(["renyi:alpha=0", "renyi:alpha=1", "renyi:alpha=2", "auto"])
    assert len({style.color for style in sweep.values()}) == 4
    assert sweep["auto"] == assign_styles(["auto"])["auto"]


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (plots.reliability, ["map"], "no reliability table"),
        (plots.pit, ["oracle"], "no method 'oracle'"),
        (plots.shift, ["unknown"], "no column 'unknown'"),
    ],
)
def test_error_names_missing_table_method_or_column(
    edge_case_results, ax, plot, arguments, message
):
    with pytest.raises(errbar.ErrbarError, match=message):
        plot(edge_case_results, *arguments, ax=ax)


def test_fidelity_plot_shows_means_of_the_region(edge_case_results, ax):
    plots.fidelity(edge_case_results, "wasserstein", "gap", ax=ax)
    means = edge_case_results.fidelity.query("region == 'gap'").groupby("method")["wasserstein"]
    labels = [label.get_text() for label in ax.get_yticklabels()]
    points = dict(zip(labels, ax.lines[2::2], strict=True))
    assert points["map"].get_xdata() == pytest.approx([means.mean()["map"]])
    assert points["ridge†"].get_xdata() == pytest.approx([means.mean()["ridge"]])


def test_history_plots_the_selected_objective_and_rejects_an_empty_history(ax):
    X = np.linspace(0, 4, 40)[:, None]
    model = errbar.BayesianRegressor("map:epochs=5")
    with pytest.raises(errbar.ErrbarError, match="must be a fitted"):
        plots.history(model, ax=ax)
    fitted = model.fit(X, np.sin(X[:, 0])).model_

    history = {"epoch": np.array([1, 3]), "elbo": np.array([-5, -2]), "loss": np.array([4, 1])}
    model.model_ = replace(fitted, posterior=replace(fitted.posterior, history=history))
    assert plots.history(model, ax=ax).get_ylabel() == "ELBO"
    plots.history(model, "loss", ax=ax)
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[1, -5], [3, -2]],
        [[1, 4], [3, 1]],
    ]
    with pytest.raises(errbar.ErrbarError, match="no objective 'epoch'"):
        plots.history(model, "epoch", ax=ax)

    model.model_ = replace(fitted, posterior=replace(fitted.posterior, history={}))
    with pytest.raises(errbar.ErrbarError, match="history of this map model is empty"):
        plots.history(model, ax=ax)


def test_history_plots_the_training_of_a_module_posterior(ax):
    torch, ebt = pytest.importorskip("torch"), pytest.importorskip("errbar.torch")
    X = torch.linspace(0, 4, 40)[:, None]
    fitted = ebt.fit(torch.nn.Linear(1, 1), (X, X.sin()), "map:epochs=5", random_state=0)
    (line,) = plots.history(fitted, "loss", ax=ax).lines
    assert len(line.get_xdata()) > 1
    assert line.get_ydata() == pytest.approx(fitted.posterior.history["loss"])


def test_band_shows_mean_interval_and_posterior_samples(ax):
    X = np.linspace(0, 4, 40)[:, None]
    model = errbar.BayesianRegressor("pbp:epochs=5", random_state=0).fit(X, np.sin(X[:, 0]))
    assert plots.band(model, X, np.sin(X), networks=3, ax=ax) is ax
    *sample_lines, mean, _ = ax.lines
    grid = mean.get_xdata()[:, None]
    lower, upper = model.predict_dist(grid).interval(0.9)
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert len(sample_lines) == 3
    assert grid[[0, -1], 0] == pytest.approx([-1, 5])
    assert mean.get_ydata() == pytest.approx(model.predict(grid))
    assert (heights.min(), heights.max()) == pytest.approx((lower.min(), upper.max()))
    with pytest.raises(errbar.ErrbarError, match="one numeric input"):
        plots.band(model.fit(np.hstack([X, X**2]), X[:, 0]), ax=ax)
