import logging

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.inspection import partial_dependence, permutation_importance

import errbar
from errbar.decisions import effects


def test_importance_matches_known_variances(regressor, mixed_table):
    table = regressor.compute_importance(*mixed_table)
    assert list(table) == ["feature", "importance", "lower", "upper"]
    assert set(table["feature"][:2]) == {"dose", "town"}
    assert list(table["feature"][2:]) == ["day", "shift"]
    # Permuting an additive term adds twice its variance to the squared error.
    X = mixed_table[0]
    terms = {"dose": 3 * X["dose"], "town": 4 * (X["town"] == "York")}
    for name, term in (terms | {"day": 0.01 * X["day"].dt.day_of_year}).items():
        row = table.set_index("feature").loc[name]
        assert row["lower"] < 2 * term.var() < row["upper"] < 1.8 * row["lower"]


def test_importance_and_effect_agree_with_scikit_learn(regressor, mixed_table):
    X, y = mixed_table
    expected = permutation_importance(
        regressor, X, y, scoring="neg_mean_squared_error", n_repeats=3, random_state=0
    )
    actual = regressor.compute_importance(X, y).set_index("feature")["importance"]
    assert actual[X.columns[:4]].tolist() == pytest.approx(expected.importances_mean[:4], 0.15, 0.1)
    curve = partial_dependence(regressor, X, "dose", grid_resolution=4, method="brute")
    effect = regressor.compute_effect(X, "dose", values=curve["grid_values"][0])
    assert effect["mean"].tolist() == pytest.approx(curve["average"][0], abs=0.01)


def test_effects_have_the_columns_own_values(regressor, mixed_table):
    X = mixed_table[0]
    town, day = (regressor.compute_effect(X, name) for name in ("town", 2))
    assert list(town) == ["value", "mean", "lower", "upper"]
    assert list(town["value"]) == ["Ayr", "Bath", "York"]
    assert np.diff(town["mean"]) == pytest.approx([0, 4], abs=0.2)
    days = (day["value"] - day["value"][0]).dt.days
    assert np.polyfit(days, day["mean"], 1)[0] == pytest.approx(0.01, rel=0.15)
    assert day["value"].dt.day_of_week.nunique() == 1
    assert list(regressor.compute_effect(X, "shift")["value"]) == [1, 2, 3, 4]
    text = pl.from_pandas(X.astype({"day": str}).iloc[:, ::-1])
    pd.testing.assert_frame_equal(regressor.compute_effect(text, "day"), day)


def test_stratified_background_is_more_accurate_than_the_band(regressor, mixed_table, monkeypatch):
    X = mixed_table[0]
    exact = regressor.compute_effect(X, "dose", values=[0.2, 1.8])
    monkeypatch.setattr(effects, "BACKGROUND_ROW_COUNT", 40)
    error = regressor.compute_effect(X, "dose", values=[0.2, 1.8])["mean"] - exact["mean"]
    assert (abs(error) > 0).all()
    assert (abs(error) < (exact["upper"] - exact["lower"]) / 4).all()


def test_effect_band_matches_the_linear_regression_posterior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    y = x @ [2, 1, 0] + rng.normal(size=200)
    model = errbar.BayesianRegressor("laplace", hidden_layer_sizes=(), n_jobs=1).fit(x, y)
    effect = model.compute_effect(x, 0, values=[-2.0, 0.0, 2.0], level=0.8)
    design = np.c_[x, np.ones(200)]
    weights, (residual,), *_ = np.linalg.lstsq(design, y)
    points = np.c_[effect["value"], np.tile(design.mean(axis=0)[1:], (3, 1))]
    std = np.sqrt(np.diag(points @ np.linalg.inv(design.T @ design) @ points.T) * residual / 196)
    assert effect["mean"].tolist() == pytest.approx(points @ weights, abs=0.06)
    assert (effect["upper"] - effect["lower"]).tolist() == pytest.approx(2.563 * std, rel=0.25)


def test_classifier_and_several_targets(classifier, two_target_regressor, mixed_table):
    X, (model, labels) = mixed_table[0], classifier
    assert model.compute_importance(X, labels)["feature"].iloc[-1] == "shift"
    probs = model.compute_effect(X, "dose").pivot(index="value", columns="class", values="mean")
    assert probs.sum(axis=1).tolist() == pytest.approx([1] * len(probs))
    assert probs["top"].iloc[-1] > 0.5 > probs["top"].iloc[0]

    model, targets = two_target_regressor
    importance = model.compute_importance(X, targets).groupby("target")["feature"]
    assert (importance.first()["cost"], importance.last()["response"]) == ("shift", "shift")
    cost = model.compute_effect(X, "shift").query("target == 'cost'")
    assert cost["mean"].tolist() == pytest.approx([100, 200, 300, 400], abs=10)


def test_point_estimate_warns_of_missing_uncertainty(mixed_table, caplog):
    model = errbar.BayesianRegressor("map:epochs=5", n_jobs=1).fit(*mixed_table)
    with caplog.at_level(logging.WARNING, "errbar"):
        effect = model.compute_effect(mixed_table[0], "town")
    assert "single network" in caplog.text
    assert effect["lower"].equals(effect["upper"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, X, y: m.compute_effect(X, "doze"), "no column 'doze'"),
        (lambda m, X, y: m.compute_effect(X, "lab"), "does not use the column 'lab'"),
        (lambda m, X, y: m.compute_effect(X, "dose", values=[]), "non-empty"),
        (lambda m, X, y: m.compute_effect(X, "dose", values=["high"]), "should hold numbers"),
        (lambda m, X, y: m.compute_effect(X.assign(dose=np.nan), "dose"), "has no value"),
        (lambda m, X, y: m.compute_effect(X.assign(dose=np.inf), "dose"), "infinite"),
        (lambda m, X, y: m.compute_effect(X[:0], "dose"), "no rows"),
        (lambda m, X, y: m.compute_effect(X, "dose", level=90), "level"),
        (lambda m, X, y: m.compute_importance(X, y[:5]), "shape"),
        (lambda m, X, y: m.compute_importance(X, np.c_[y, y]), "2 columns"),
        (lambda m, X, y: m.compute_importance(X[:1], y[:1]), "at least 2 rows"),
    ],
)
def test_invalid_arguments_raise(regressor, mixed_table, call, message):
    with pytest.raises(errbar.ErrbarError, match=message):
        call(regressor, *mixed_table)
