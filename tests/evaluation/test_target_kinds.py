"""Comparisons on counts, point masses, ratings, bounds, exposure and censored targets."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.linear_model import BayesianRidge

import errbar
from errbar.cli import main
from errbar.errors import ErrbarError
from errbar.report.html_page import render_page

RNG = np.random.default_rng(0)
X = pd.DataFrame({"x": RNG.normal(size=300), "years": RNG.uniform(0.5, 2, 300)})
COUNTS = RNG.poisson(X["years"] * np.exp(X["x"] / 2 - 1))
LATENT = X["x"].to_numpy() + RNG.normal(size=300)
METHOD = "map:epochs=60"
OPTIONS = {"hidden_layer_sizes": 4, "splits": 1, "n_jobs": 1, "task": "regression"}


class TrueModel(BaseEstimator):
    """The distribution of `COUNTS`."""

    def fit(self, X, y):
        return self

    def predict_dist(self, X):
        return stats.poisson(np.asarray(X["years"] * np.exp(X["x"] / 2 - 1)))


class SpikeModel(TrueModel):
    """A density whose mean log-density on `COUNTS` is above any distribution's log-mass."""

    def predict_dist(self, X):
        return stats.gamma(0.1, np.full(len(X), -1e-12))


def test_one_discrete_estimator_bins_every_method():
    methods = {"spike": SpikeModel(), "map": METHOD}
    densities = errbar.compare(X, COUNTS, methods, study=False, **OPTIONS)
    assert densities.ranking.loc["spike", "nll"] < 0
    assert not densities.settings["binned"]

    binned = errbar.compare(X, COUNTS, methods | {"true": TrueModel()}, study=False, **OPTIONS)
    assert binned.ranking.index.tolist() == ["true", "map", "spike"]
    assert list(binned.scores) == list(densities.scores)
    assert "the same bins" in binned.verdict
    assert binned.ranking.loc["true", "calibration"] == "good"


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (COUNTS, {"likelihood": "poisson", "exposure": "years"}),
        (RNG.poisson(3 * np.exp(LATENT / 2)) * (LATENT > 0), {"likelihood": "hurdle"}),
        (LATENT.round().clip(-2, 2) / 10, {"likelihood": "ordinal"}),
        (LATENT.clip(-1, 1), {"bounds": (-1, 1)}),
    ],
    ids=["poisson", "hurdle", "ordinal", "bounded"],
)
def test_every_experiment_runs_with_point_masses(y, options):
    methods = {"laplace": "laplace:epochs=60", "ridge": BayesianRidge()}
    reference = "hmc:warmup=10:samples=10:draws=20:leapfrog_steps=4"
    result = errbar.compare(X, y, methods, reference=reference, **OPTIONS | options)
    assert result.failures.empty
    assert result.settings["binned"]
    assert (result.shift["nll"] > 0).all()
    assert np.isfinite(result.fidelity["wasserstein"]).all()
    assert np.isfinite(result.ood.query("method == 'laplace'")["auroc"]).all()
    assert result.pit.query("method == 'laplace'")["density"].max() < 2.6
    rmse = result.attack.query("method == 'laplace' and attack == 'pgd'")["rmse"]
    assert rmse.iloc[-1] > 1.1 * rmse.iloc[0]
    assert "transfer" in set(result.attack.query("method == 'ridge'")["attack"])


def test_a_censored_comparison_omits_the_undefined_scores():
    cells = pd.Series([f"{y:.3f}" if y < 0.5 else ">0.5" for y in LATENT], name="days")
    result = errbar.compare(X, cells, [METHOD], **OPTIONS | {"task": None})
    assert result.failures.empty
    assert result.ranking["coverage"].item() == pytest.approx(0.9, abs=0.1)
    assert f"{np.sum(LATENT >= 0.5)} of 300 rows are censored" in result.verdict
    assert "rmse" not in result.ranking
    assert "<b>RMSE" not in render_page(result)
    with pytest.raises(ErrbarError, match="BayesianRidge would take censored targets"):
        errbar.compare(X, cells, [BayesianRidge()])


def test_the_command_reports_bins_and_reproduces_its_flags(tmp_path, capsys):
    X.assign(y=COUNTS).to_csv(tmp_path / "t.csv", index=False)
    flags = ["--exposure", "years", "--likelihood", "poisson", "--methods", METHOD, "--jobs", "1"]
    flags += ["--splits", "1", "--json", str(tmp_path / "t.json")]
    assert main(["compare", str(tmp_path / "t.csv"), "--target", "y", *flags]) == 0
    assert "the same bins" in capsys.readouterr().out
    assert "--exposure years" in (tmp_path / "t.json").read_text()


def test_the_band_plot_shows_rates_at_unit_exposure():
    settings = {"likelihood": "poisson", "exposure": "years", "n_jobs": 1}
    model = errbar.BayesianRegressor(METHOD, **settings).fit(X, COUNTS)
    grid, mean = errbar.plots.band(model, networks=2).lines[-1].get_data()
    assert mean == pytest.approx(model.predict(pd.DataFrame({"x": grid, "years": 1.0})))
