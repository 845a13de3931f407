import numpy as np
import pandas as pd
import pytest

import errbar
from errbar.cli import main

METHOD = "auto:effort=0.05"


def make_demand(day_count):
    """Return daily demand with a linear trend, a weekly cycle and noise of std 5."""
    X = pd.DataFrame({"date": pd.date_range("2021-01-01", periods=day_count)})
    mean = 100 + 0.1 * np.arange(day_count) + 15 * (X["date"].dt.day_of_week >= 5)
    return X, (mean + np.random.default_rng(0).normal(0, 5, day_count)).to_numpy()


def test_time_ordered_calibration_keeps_the_latest_rows_and_the_forecast_quality(tmp_path):
    X, y = make_demand(730 + 180)
    X[:730].assign(y=y[:730]).sample(frac=1, random_state=0).to_csv(tmp_path / "t.csv", index=False)
    scores = []
    for flags in ([], ["--time", "date", "--calibrate"]):
        options = ["--target", "y", "--method", METHOD, "--jobs", "1", "--out", str(tmp_path / "m")]
        assert main(["fit", str(tmp_path / "t.csv"), *options, *flags]) == 0
        model = errbar.load(tmp_path / "m")
        scores.append(errbar.scores.score(model.predict_dist(X[730:]), y[730:]))
    assert model.model_.row_count == 730
    assert len(model.model_.calibration.scores) == 146
    assert scores[1]["coverage"] >= 0.85
    assert scores[1]["crps"] <= 1.1 * scores[0]["crps"]


def test_time_ordered_calibration_widens_intervals_for_a_random_walk():
    rng = np.random.default_rng(0)
    X, y = np.arange(400.0)[:, None], rng.normal(size=400).cumsum()
    model = errbar.BayesianRegressor("map", ood_inflation=False, n_jobs=1).fit(X, y)
    before = model.predict_dist([[410.0]])
    after = model.calibrate(X, y, times=X[:, 0]).predict_dist([[410.0]])
    assert after.mean == pytest.approx(before.mean)
    assert after.std > 1.3 * before.std


def test_time_ordered_calibration_of_classes_fits_a_temperature():
    X, y = make_demand(300)
    labels = np.where(y - 0.1 * np.arange(300) > 107, "high", "low")
    model = errbar.BayesianClassifier("map:epochs=50", n_jobs=1).fit(X, labels)
    before = model.predict_proba(X)
    after = model.calibrate(X, labels, times=X["date"]).predict_proba(X)
    np.testing.assert_array_equal(before.argmax(axis=1), after.argmax(axis=1))
    assert not np.allclose(before, after)
