from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import BayesianRidge

import errbar
from errbar.evaluation.distances import compute_wasserstein, discretize_predictive
from errbar.evaluation.reference import choose_prior_std
from errbar.evaluation.scipy_predictive import ScipyPredictive
from errbar.predictive.classification import ClassificationPredictive
from errbar.tabular.model import TableModel

SHORT_SAMPLER = "hmc:warmup=20:samples=20"
LINEAR_SAMPLER = "hmc:warmup=200:samples=400:draws=1600"


def measure_distance(approximation, reference):
    return compute_wasserstein(*map(discretize_predictive, (approximation, reference)))


def make_linear_data(row_count=200):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, 3))
    return X, 50 + X @ [10, 5, 0] + 8 * rng.standard_normal(row_count)


def compare(X, y, methods, **options):
    defaults = {"splits": 1, "study": False, "hidden_layer_sizes": (), "reference": SHORT_SAMPLER}
    return errbar.compare(X, y, methods, n_jobs=1, **defaults | options)


@pytest.mark.parametrize(("shift", "scale"), [(0, 2), (0.7, 2), (0, 0.5), (-1, 5)])
def test_wasserstein_between_gaussians_is_mean_of_folded_normal(shift, scale):
    approximation, reference = stats.norm([3 + shift], scale), stats.norm([3], 2)
    spread = abs(scale - 2)
    expected = stats.foldnorm(abs(shift) / spread, scale=spread).mean() if spread else abs(shift)
    actual = measure_distance(ScipyPredictive(approximation), ScipyPredictive(reference))
    assert actual == pytest.approx(expected / 2, rel=2e-3, abs=1e-12)


def test_wasserstein_between_exponentials_is_averaged_in_units_of_each_reference_std():
    # W₁ = |difference of the scales|, and the std is the scale.
    approximation, reference = stats.expon(scale=[[3, 10]]), stats.expon(scale=[[1, 20]])
    actual = measure_distance(ScipyPredictive(approximation), ScipyPredictive(reference))
    assert actual == pytest.approx((2 / 1 + 10 / 20) / 2, rel=2e-3)


def test_distance_between_classes_is_probability_mass_that_must_move():
    def build_dist(probs):
        return ClassificationPredictive(
            np.log(probs)[:, None], np.ones((2, 1)), np.arange(3), False
        )

    p, q = [[0.7, 0.2, 0.1], [0.2, 0.3, 0.5]], [[0.1, 0.5, 0.4], [0.2, 0.3, 0.5]]
    assert measure_distance(build_dist(p), build_dist(q)) == pytest.approx(0.6 / 2)


@pytest.mark.parametrize("sizes", [(), (50,), (16, 16)])
def test_default_prior_gives_simulated_outputs_a_std_of_two(sizes):
    rng, prior_std = np.random.default_rng(0), choose_prior_std(6, sizes)
    values = rng.standard_normal((8000, 1, 6))
    for index, size in enumerate([*sizes, 1]):
        values = values.clip(min=0) if index else values
        weights = prior_std * rng.standard_normal((8000, values.shape[2] + 1, size))
        values = values @ weights[:, 1:] + weights[:, :1]
    assert values.std() == pytest.approx(2, rel=0.07)


def test_laplace_matches_reference_on_linear_regression():
    methods = {"laplace": "laplace:curvature=full", "map": "map", "hmc": LINEAR_SAMPLER}
    result = compare(*make_linear_data(), methods, reference=LINEAR_SAMPLER)
    table = result.fidelity.set_index("method")
    assert list(result.fidelity)[:6] == [
        *("method", "split", "region"),
        *("wasserstein", "epistemic_std_ratio", "reference_r_hat"),
    ]
    assert list(table.loc["laplace", "region"]) == ["inside", "tail", "gap"]
    assert table.loc["laplace", "wasserstein"].max() < 0.05
    assert list(table.loc["laplace", "epistemic_std_ratio"]) == pytest.approx([1] * 3, abs=0.1)
    assert list(table.loc["map", "epistemic_std_ratio"]) == pytest.approx([0] * 3, abs=1e-6)
    assert table.loc["hmc", "wasserstein"].between(1e-4, 0.03).all()  # Monte Carlo error only.
    assert table["reference_r_hat"].max() < 1.02
    assert "The reference has converged" in result.verdict


def test_laplace_is_close_to_reference_on_logistic_regression():
    X, y = make_linear_data(400)
    labels = np.where(y > 50, "high", "low")
    table = compare(X, labels, "laplace:curvature=full", reference=LINEAR_SAMPLER).fidelity
    assert table["wasserstein"].max() < 0.03
    assert list(table["epistemic_std_ratio"]) == pytest.approx([1] * 3, abs=0.2)


def test_fits_share_prior_and_rows_and_exclude_tail_and_gap(monkeypatch):
    fits, fit = [], TableModel.fit

    def record_fit(X, y, **options):
        fits.append((options["method"], X))
        return fit(X, y, **options)

    monkeypatch.setattr(TableModel, "fit", record_fit)
    (X, y), progress = make_linear_data(), []
    options = {"reference": errbar.HMC(warmup=20, samples=20, prior_std=0.05), "splits": 5}
    compare(X, y, "map", ood_feature=1, progress=lambda *call: progress.append(call), **options)
    references = [rows for method, rows in fits if method.name == "hmc"]
    refits = [rows for method, rows in fits if method.name == "map" and method.prior_std == 0.05]
    assert len(references) == 3
    for expected, actual in zip(references, refits, strict=True):
        np.testing.assert_array_equal(actual, expected)
        levels = stats.percentileofscore(X[:, 1], actual[:, 1])
        assert np.all((levels < 34) | ((levels > 66) & (levels <= 80)))
    assert [done for done, _, _ in progress] == list(range(12))
    assert progress[-1][1] == 11


def test_preset_cannot_replace_the_shared_likelihood(monkeypatch):
    likelihoods, fit = {}, TableModel.fit

    def record_fit(X, y, **options):
        model = fit(X, y, **options)
        likelihoods[model.method.name, model.method.prior_std] = model.posterior.likelihood.name
        return model

    monkeypatch.setattr(TableModel, "fit", record_fit)
    compare(*make_linear_data(), "ensemble:preset=paper", reference=f"{SHORT_SAMPLER}:prior_std=1")
    assert likelihoods["ensemble", None] == "heteroscedastic"
    assert likelihoods["ensemble", 1] == likelihoods["hmc", 1] == "gaussian"


def test_distances_exclude_ood_inflation():
    methods = {
        str(flag): errbar.BayesianRegressor("map:epochs=20", ood_inflation=flag)
        for flag in (True, False)
    }
    table = compare(*make_linear_data(), methods).fidelity.set_index("method")
    assert list(table.loc["True", "wasserstein"]) == list(table.loc["False", "wasserstein"])


def test_methods_with_another_model_are_measured_and_marked():
    methods = {
        "": "map:epochs=20",
        "prior": "pbp:epochs=2",
        "architecture": "hmc-linear",
        "noise": "laplace:epochs=20:noise=0.5",
        "model": BayesianRidge(),
    }
    table = compare(*make_linear_data(), methods, hidden_layer_sizes=4).fidelity
    assert list(table["mismatch"]) == list(table["method"]) == list(np.repeat(list(methods), 3))
    assert np.isfinite(table["wasserstein"]).all()
    assert list(table["epistemic_std_ratio"].isna()) == list(table["method"] == "model")


def test_verdict_reports_chains_that_disagree():
    @dataclass(frozen=True, kw_only=True)
    class DisjointChains(errbar.HMC):
        def fit(self, *arguments):
            samples = super().fit(*arguments)
            samples.thetas[: len(samples.thetas) // self.chains] += 3
            return samples

    sampler = DisjointChains(warmup=100, samples=100)
    result = compare(*make_linear_data(), "map:epochs=20", reference=sampler)
    assert result.fidelity["reference_r_hat"].min() > 1.3
    assert "The reference has not converged" in result.verdict


def test_failed_reference_preserves_scores():
    class FailingSampler(errbar.HMC):
        def fit(self, *arguments):
            raise RuntimeError("sampler failed")

    result = compare(*make_linear_data(), "map:epochs=20", reference=FailingSampler())
    assert result.fidelity.empty
    assert np.isfinite(result.scores["nll"]).all()
    assert "reference sampler failed on split 0 (fidelity)" in result.verdict


def test_table_without_numeric_inputs_has_only_inside_region():
    X, y = make_linear_data()
    table = compare(np.where(X > 0, "high", "low"), y, "map:epochs=20").fidelity
    assert list(table["region"]) == ["inside"]


@pytest.mark.parametrize("reference", ["laplace", "hmc-linear", 0.5])
def test_reference_must_be_hmc(reference):
    with pytest.raises(errbar.ErrbarError, match="must be hmc"):
        compare(*make_linear_data(), "map", reference=reference)
