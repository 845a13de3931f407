import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.spatial.distance import pdist

import errbar
from errbar.decisions import experiments
from errbar.decisions.acquisition import JITTER, Acquisition, Points, compute_log_improvement


def test_log_improvement_matches_quadrature():
    for z in (-2000.0, -30.0, -2.0, 0.0, 1.5):
        # Substituting u = z + ε and factoring out the density at z avoids underflow.
        limit = 40 / max(-z, 1)
        scaled = integrate.quad(lambda u, z=z: u * np.exp(u * z - u * u / 2), 0, limit)[0]
        expected = np.log(scaled) + stats.norm.logpdf(z)
        assert compute_log_improvement(np.array(z)) == pytest.approx(expected, abs=1e-5)


def test_conditioning_matches_the_gaussian_formula():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(6, 4)) @ rng.normal(size=(4, 50))
    points = Points(np.arange(6), np.eye(6), samples[:, None])
    acquisition, known = Acquisition.from_points(points, None, 2), [0, 3]
    for index in known:
        acquisition.add_point(points.take([index]))
    covariance = np.cov(samples, bias=True)
    observed = covariance[np.ix_(known, known)] * (1 + JITTER * np.eye(2))
    expected = covariance - covariance[:, known] @ np.linalg.solve(observed, covariance[known])
    log_std = np.sinh(acquisition.score_points(points.take([1, 2, 4, 5])))
    assert np.exp(2 * log_std) == pytest.approx(np.diag(expected)[[1, 2, 4, 5]], rel=1e-6)


@pytest.mark.parametrize(("objective", "is_york"), [("maximize", True), ("minimize", False)])
def test_batch_approaches_the_optimum_within_training_ranges(
    regressor, mixed_table, objective, is_york
):
    X, batch = mixed_table[0], regressor.suggest_experiments(3, objective)
    assert list(batch)[:9] == [*X.columns, "mean", "std", "lower", "upper"]
    assert list(batch["town"] == "York") == [is_york] * 3
    assert abs(batch["dose"] - 2 * is_york).max() < 0.3
    for name in ("dose", "day", "shift"):
        assert batch[name].between(X[name].min(), X[name].max()).all()
    assert batch["shift"].dtype.kind == "i"
    assert batch["day"].equals(batch["day"].dt.normalize())
    assert not batch.duplicated(list(X)).any()
    expected = regressor.predict_dist(batch).interval()
    np.testing.assert_allclose(batch[["lower", "upper"]].T, expected)


def test_bounds_fix_and_restrict_columns(regressor):
    bounds = {"dose": (0.5, 1), "town": ["Ayr", "bath"], "day": "2024-03-01", "shift": {2, 4}}
    batch = regressor.suggest_experiments(6, bounds=bounds)
    assert batch["dose"].between(0.5, 1).all()
    assert batch["dose"].max() == 1
    assert set(batch["town"]) <= {"Ayr", "Bath"}
    assert set(batch["day"]) == {pd.Timestamp("2024-03-01")}
    assert set(batch["shift"]) <= {2, 4}
    pd.testing.assert_frame_equal(batch, regressor.suggest_experiments(6, bounds=bounds))
    continuous = regressor.suggest_experiments(2, bounds={"shift": (1.2, 1.8)})["shift"]
    assert continuous.between(1.2, 1.8).all()


def test_exploration_covers_both_gaps():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-5, -4, 20), rng.uniform(-0.5, 0.5, 20), rng.uniform(4, 5, 20)][:, None]
    y = np.sin(3 * x[:, 0]) + rng.normal(0, 0.05, 60)
    model = errbar.BayesianRegressor("langevin", n_jobs=1).fit(x, y)
    batch = model.suggest_experiments(2, "explore", bounds=[(-5, 5)])["x0"]
    assert sorted(np.sign(batch)) == [-1, 1]
    assert abs(batch).between(0.8, 3.7).all()
    assert pdist(model.suggest_experiments(5)[["x0"]]).min() > 0.4


def test_candidates_keep_their_index_and_columns(regressor, mixed_table, monkeypatch):
    X, y = mixed_table
    candidates = X.assign(mean="note").set_axis(X.index + 1000)
    batch = regressor.suggest_experiments(3, candidates=candidates)
    pd.testing.assert_frame_equal(batch[candidates.columns], candidates.loc[batch.index])
    assert set(batch.index - 1000) <= set(y.nlargest(12).index)
    assert batch["errbar_mean"].tolist() == pytest.approx(regressor.predict(batch))
    monkeypatch.setattr(experiments, "CANDIDATE_CHUNK_SIZE", 100)
    monkeypatch.setattr(experiments, "SHORTLIST_SIZE", 20)
    assert regressor.suggest_experiments(3, candidates=candidates).index.equals(batch.index)
    repeated = X.iloc[[0, 0, 1]].reset_index(drop=True)
    assert sorted(regressor.suggest_experiments(3, candidates=repeated).index) == [0, 1, 2]


def test_target_selects_a_class_or_a_target(classifier, two_target_regressor):
    assert set(classifier[0].suggest_experiments(2, target="low")["label"]) == {"low"}
    model = two_target_regressor[0]
    assert set(model.suggest_experiments(2, "minimize", target="cost")["shift"]) == {1}
    assert "upper_cost" in model.suggest_experiments(1, "explore")
    with pytest.raises(errbar.ErrbarError, match="Give `target`"):
        model.suggest_experiments()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "count"),
        ({"objective": "best"}, "objective"),
        ({"target": "yield"}, "one of 'response'"),
        ({"bounds": {"doze": (0, 1)}}, "no column 'doze'"),
        ({"bounds": {"dose": (1, 0)}}, "low 1 above high 0"),
        ({"bounds": {"dose": (0, np.inf)}}, "needs numbers"),
        ({"bounds": {"dose": (0, None)}}, "needs numbers"),
        ({"bounds": {"day": "soon"}}, "needs dates"),
        ({"bounds": {"town": ["Cork"]}}, "'Cork'"),
        ({"bounds": {"town": []}}, "no value"),
        ({"bounds": (0, 1)}, "must map columns"),
        ({"bounds": {"dose": 1, "day": "2024-02-01", "shift": 1}}, "only 3 different"),
        ({"bounds": {}, "candidates": np.zeros((9, 5))}, "not both"),
        ({"candidates": np.zeros((3, 5))}, "3 candidate"),
    ],
)
def test_invalid_arguments_raise(regressor, arguments, message):
    with pytest.raises(errbar.ErrbarError, match=message):
        regressor.suggest_experiments(**arguments)


def test_minimizing_a_skewed_target_ignores_its_upper_tail():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 1, 40), 3, 4][:, None]
    y = np.exp(2 * x[:, 0] + rng.normal(0, 0.3, 42))
    model = errbar.BayesianRegressor("langevin", likelihood="gamma", n_jobs=1).fit(x, y)
    assert model.suggest_experiments(1, "minimize")["x0"].item() < 0.2
