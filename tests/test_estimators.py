import logging
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import errbar
from errbar import BayesianClassifier, BayesianRegressor, ErrbarError
from errbar.methods.registry import METHODS, load_method_class

QUICK = "laplace:epochs=150"
STOCHASTIC = {
    f"check_sample_weight_equivalence_on_{kind}_data": "minibatches differ; tested statistically"
    for kind in ("dense", "sparse")
}


def make_linear_data(row_count=300, seed=0, noise=0.3):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 2))
    return X, 2 * X[:, 0] - X[:, 1] + noise * rng.standard_normal(row_count)


def make_shop_data(row_count=300, seed=0):
    X, y = make_linear_data(row_count, seed)
    town = np.random.default_rng(seed).choice(["Ayr", "Bath", "Cork"], row_count)
    frame = pd.DataFrame({"size": X[:, 0], "age": X[:, 1], "town": town})
    return frame, y + 3 * (town == "Bath")


@pytest.mark.parametrize(
    "estimator",
    [
        BayesianRegressor(QUICK),
        BayesianRegressor("pbp:epochs=10:cross_validation=true"),
        BayesianRegressor("auto:effort=0.02"),
        BayesianClassifier(QUICK),
        BayesianClassifier("auto:effort=0.02"),
    ],
    ids=repr,
)
@pytest.mark.usefixtures("short_training")
def test_scikit_learn_estimator_checks(estimator):
    check_estimator(estimator, expected_failed_checks=STOCHASTIC, on_skip=None)


def test_a_row_of_frequency_weight_three_counts_as_three_rows():
    X, y = make_linear_data(200)
    y[:100] += 2
    weight = np.repeat([3, 1], 100)
    model = BayesianRegressor("laplace", weight_type="frequency")
    weighted = model.fit(X, y, sample_weight=weight).predict_dist(X)
    repeated = model.fit(X.repeat(weight, 0), y.repeat(weight))
    expected = repeated.predict_dist(X)
    assert np.mean(weighted.mean - 2 * X[:, 0] + X[:, 1]) == pytest.approx(1.5, abs=0.15)
    assert np.mean(abs(weighted.mean - expected.mean)) < 0.15
    assert weighted.std.mean() == pytest.approx(expected.std.mean(), rel=0.1)


def test_weights_that_sum_to_one_are_rescaled():
    X, y = make_linear_data(256)
    shares = BayesianRegressor(QUICK).fit(X, y, sample_weight=np.full(256, 1 / 256))
    np.testing.assert_array_equal(shares.predict(X), BayesianRegressor(QUICK).fit(X, y).predict(X))


def test_weights_move_class_probabilities():
    X, y = make_linear_data(400)[0], np.arange(400) % 2
    model = BayesianClassifier(QUICK).fit(X, y, sample_weight=1 + 3 * y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.8, abs=0.05)


def test_rows_of_weight_zero_do_not_affect_the_fit():
    X, y = make_linear_data()
    more = np.vstack([X, [[1e6, 1e6]]]), np.append(y, 1e9), np.append(np.ones(len(y)), 0)
    found = BayesianRegressor(QUICK).fit(*more).predict(X)
    np.testing.assert_array_equal(found, BayesianRegressor(QUICK).fit(X, y).predict(X))


def test_second_fit_is_independent_of_the_first():
    X, y = make_linear_data()
    reused = (
        BayesianRegressor(QUICK).fit(*make_shop_data()).calibrate(*make_shop_data(seed=1)).fit(X, y)
    )
    fresh = BayesianRegressor(QUICK).fit(X, y)
    np.testing.assert_array_equal(*(each.predict_dist(X).interval() for each in (reused, fresh)))
    assert not hasattr(reused, "feature_names_in_")


def test_a_failed_fit_keeps_the_model():
    X, y = make_linear_data()
    model = BayesianRegressor(QUICK).fit(X, y)
    before = model.predict(X)
    with pytest.raises(ErrbarError):
        model.fit(X, y * np.nan)
    np.testing.assert_array_equal(model.predict(X), before)


def test_clone_keeps_every_setting():
    settings = {
        "method": errbar.Renyi(alpha=-1.0, epochs=7, batch_size=5),
        "hidden_layer_sizes": (3, 4),
        "activation": "tanh",
        "likelihood": "student-t",
        "bounds": (0, None),
        "exposure": "years",
        "categorical": ["town"],
        "numeric": [],
        "drop": ["age"],
        "outliers": "drop",
        "weight_type": "frequency",
        "ood_inflation": False,
        "random_state": 5,
        "n_jobs": 2,
    }
    model = clone(BayesianRegressor(**settings))
    assert model.get_params(deep=False) == settings
    assert model.get_params()["method__epochs"] == 7
    network = model.set_params(bounds=None, exposure=None).fit(*make_shop_data()).posterior_.network
    assert (network.input_count, network.hidden_sizes, network.activation) == (4, (3, 4), "tanh")
    assert model.posterior_.likelihood.name == "student-t"


def test_grid_search_sets_nested_method_settings():
    pipeline = make_pipeline(StandardScaler(), BayesianRegressor("renyi:epochs=20"))
    grid = {"bayesianregressor__method__alpha": [0.0, 1.0]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(*make_linear_data())
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    (alpha,) = search.best_params_.values()
    assert search.best_estimator_[-1].method == errbar.Renyi(alpha=alpha, epochs=20)
    with pytest.raises(ErrbarError, match="has no setting 'alpha'"):
        BayesianRegressor("pbp").set_params(method__alpha=0)


def test_cross_validation_on_a_raw_frame():
    assert cross_val_score(BayesianRegressor(QUICK), *make_shop_data(), cv=3).min() > 0.95


def test_mapie_wraps_both_estimators():
    (X, y), (held_X, held_y), (new_X, new_y) = (make_linear_data(400, seed) for seed in range(3))
    wrapper = SplitConformalRegressor(BayesianRegressor(QUICK), prefit=False).fit(X, y)
    bounds = wrapper.conformalize(held_X, held_y).predict_interval(new_X)[1][..., 0]
    assert 0.85 < np.mean((bounds[:, 0] <= new_y) & (new_y <= bounds[:, 1])) < 0.95
    y, held_y, new_y = (np.digitize(each, [-0.3, 0.3]) for each in (y, held_y, new_y))
    wrapper = SplitConformalClassifier(BayesianClassifier(QUICK), prefit=False).fit(X, y)
    sets = wrapper.conformalize(held_X, held_y).predict_set(new_X)[1][..., 0]
    assert 0.85 < sets[np.arange(400), new_y].mean() < 0.95


@pytest.mark.parametrize("labels", [["yes", "no"], [11, 3, 7], [True, False]], ids=str)
def test_predictions_use_the_original_labels(labels, tmp_path):
    X, _ = make_linear_data()
    y = np.array(labels)[((X[:, 0] + 2) / 4 * len(labels)).astype(int)]
    BayesianClassifier(QUICK).fit(X, pd.Series(y)).save(tmp_path / "model")
    model = errbar.load(tmp_path / "model")
    assert model.classes_.tolist() == sorted(labels)
    assert np.mean(model.predict(X) == y) > 0.95
    np.testing.assert_array_equal(
        model.classes_[model.predict_proba(X).argmax(1)], model.predict(X)
    )
    assert model.predict_dist(X).log_prob(y).mean() > -0.3


def test_columns_are_matched_by_name_and_a_new_level_is_named(caplog):
    frame, y = make_shop_data()
    model = BayesianRegressor(QUICK).fit(frame, y)
    new = frame[:2].assign(town=["Ayr", "Derby"])
    with caplog.at_level(logging.WARNING):
        mean, std = model.predict(new[["town", "age", "size"]].assign(note="x"), return_std=True)
    assert "'town'" in caplog.text
    assert "'Derby'" in caplog.text
    np.testing.assert_array_equal(mean, model.predict(pl.from_pandas(new)))
    assert std[1] > 4 * std[0]
    assert model.unfamiliar(new).tolist() == ["", "town"]
    with pytest.raises(ErrbarError, match="no column 'age'"):
        model.predict(new.drop(columns="age"))


def test_almost_no_complete_row():
    rng = np.random.default_rng(0)
    y = rng.standard_normal(600)
    X = y[:, None] + 0.2 * rng.standard_normal((600, 12))
    X[rng.random(X.shape) < 0.4] = np.nan
    model = BayesianRegressor(QUICK).fit(X[:400], y[:400])
    assert model.model_.row_count == 400
    assert model.score(X[400:], y[400:]) > 0.9
    # Were gaps filled from the new rows, the company that a row keeps would matter.
    beside_giants = model.predict(np.vstack([X[400], X[401:] + 100]))[0]
    assert beside_giants == pytest.approx(model.predict(X[400:401])[0], abs=1e-5)


def test_calibration_corrects_an_underestimated_std():
    model = BayesianRegressor("laplace").fit(*make_linear_data(noise=0.1))
    (noise,) = model.posterior_.noise_scale * model.model_.targets.transform.scale
    assert noise == pytest.approx(0.1, rel=0.15)
    X, y = make_linear_data(2000, seed=1)
    before = model.predict_dist(X)
    after = model.calibrate(*make_linear_data(1000, seed=2)).predict_dist(X)
    assert after.std.mean() == pytest.approx(0.3, rel=0.1)
    assert after.log_prob(y).mean() > before.log_prob(y).mean() + 1
    assert after.crps(y).mean() < before.crps(y).mean()
    lower, upper = after.interval(0.9)
    assert 0.87 < np.mean((lower <= y) & (y <= upper)) < 0.93
    assert np.corrcoef(upper - lower, before.std)[0, 1] > 0.99
    with pytest.raises(ErrbarError, match="at least 19 calibration rows"):
        model.calibrate(*make_linear_data(12, seed=3)).predict_dist(X).interval(0.95)


def test_several_targets_keep_their_own_units():
    (X, y), (new_X, new_y) = make_linear_data(600), make_linear_data(600, seed=1)
    rng = np.random.default_rng(5)
    Y, new_Y = (np.column_stack([t, 1e4 + 100 * rng.normal(t, 1)]) for t in (y, new_y))
    dist = BayesianRegressor("laplace").fit(X, Y).predict_dist(new_X)
    lower, upper = dist.interval(0.9)
    np.testing.assert_allclose(dist.aleatoric_std.mean(axis=0), [0.3, 104], rtol=0.15)
    np.testing.assert_allclose(np.mean((lower < new_Y) & (new_Y < upper), axis=0), 0.9, atol=0.05)


@pytest.mark.parametrize("method", ["pbp", "laplace"])
def test_partial_fit_fits_a_new_range_and_retains_the_old(method, tmp_path):
    X, y = make_linear_data(900)
    order = np.argsort(X[:, 0] > 1, kind="stable")
    first, later = order[:600], order[600:]
    BayesianRegressor(method).partial_fit(X[first], y[first]).save(tmp_path / "model")
    model = errbar.load(tmp_path / "model")
    before = model.predict_dist([[1.9, 0.0]]).epistemic_std
    model.partial_fit(X[later], y[later])
    assert model.predict_dist([[1.9, 0.0]]).epistemic_std < before / 2
    assert model.score(*make_linear_data(seed=1)) > 0.97
    assert not hasattr(BayesianRegressor("pvi"), "partial_fit")


def test_partial_fit_of_classes_that_arrive_late():
    X, y = make_linear_data(600)
    labels = np.array(["low", "mid", "top"])[np.digitize(y, [-1, 1])]
    early = (labels != "top") & (np.arange(600) < 200)
    model = BayesianClassifier("laplace").partial_fit(X[early], labels[early], np.unique(labels))
    assert model.partial_fit(X[~early], labels[~early]).score(X, labels) > 0.85
    with pytest.raises(ErrbarError, match="'odd' is not one of"):
        model.partial_fit(X[:1], ["odd"])


def test_pickles_and_files_keep_the_calibration(tmp_path):
    frame, y = make_shop_data()
    model = BayesianRegressor(QUICK, drop=["age"], random_state=3).fit(frame, y)
    model.calibrate(*make_shop_data(seed=1)).save(tmp_path / "model")
    expected = model.predict_dist(frame).interval()
    for copy in (pickle.loads(pickle.dumps(model)), errbar.load(tmp_path / "model")):
        np.testing.assert_array_equal(copy.predict_dist(frame).interval(), expected)
        np.testing.assert_array_equal(
            clone(copy).fit(frame, y).predict(frame), model.predict(frame)
        )


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"method": "magic"}, {}, "Unknown method 'magic'"),
        ({"likelihood": "cauchy"}, {}, "Unknown likelihood"),
        ({"activation": "step"}, {}, "Unknown activation"),
        ({"hidden_layer_sizes": (4, 0)}, {}, "Layer sizes"),
        ({"hidden_layer_sizes": (10**5, 10**5)}, {}, "weights; the limit"),
        ({"random_state": -1}, {}, "random_state must be"),
        ({"n_jobs": 0}, {}, "n_jobs"),
        ({}, {"y": [1.0] * 7 + [np.nan]}, r"missing \(NaN\) in row 7"),
        ({}, {"y": np.ma.masked_equal(range(8), 3)}, "missing .* in row 3"),
        ({}, {"sample_weight": np.full(8, 1e40)}, "above 1e"),
        ({}, {"y": [np.inf] * 8}, "infinite in row 0 and 7 more"),
        ({}, {"y": list("abcdefgh")}, "must hold numbers"),
        ({}, {"y": np.ones(7)}, r"shape \(7,\), but X has 8 rows"),
        ({}, {"X": np.eye(2), "y": [0, 1]}, "Too few rows"),
        ({}, {"sample_weight": -np.ones(8)}, "negative"),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(settings, change, message):
    X, y = make_linear_data(8)
    with pytest.raises(ErrbarError, match=message):
        BayesianRegressor(**{"method": QUICK, **settings}).fit(**{"X": X, "y": y, **change})


def test_unfitted_estimator_raises(tmp_path):
    with pytest.raises(NotFittedError):
        BayesianRegressor().save(tmp_path / "model")


def test_importing_the_package_loads_nothing_numerical():
    code = "import sys, errbar; errbar.__version__; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_exists():
    assert all(getattr(errbar, name) for name in dir(errbar))
    assert {load_method_class(name).__name__ for name in METHODS} <= set(errbar.__all__)
