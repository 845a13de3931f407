import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import stats

import errbar
from errbar.cli import main
from errbar.export.onnx.functions import create_inputs
from errbar.export.onnx.tensor import TracingError
from errbar.tabular.onnx_export import quantiles

LEVELS = (0.05, 0.5, 0.9)
FAST_OPTIONS = {"hidden_layer_sizes": 6, "n_jobs": 1}


def create_table(row_count, seed):
    """Return every kind of column, and a signal with a standard deviation of about 1."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "dose": rng.normal(1e4, 1, row_count),
            "town": rng.choice(["Ayr", "Bath", "York", None], row_count),
            "mean": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.random(row_count) * 500, "D"),
            "smoker": rng.choice(["yes", "no"], row_count),
            "years": rng.uniform(0.5, 2, row_count),
            "lab": "north",
        }
    )
    return X, 0.8 * (X["dose"] - 1e4) + (X["town"] == "York") - 0.3 * X["mean"].fillna(0)


def create_batches():
    """Return a batch for each branch of the graph: plain, inflated and imputed."""
    plain = create_table(200, 0)[0][:12]
    inflated, imputed = plain.copy(), plain.copy()
    inflated.loc[:2, "dose"] += [8, -8, 30]
    inflated.loc[3, "lab"] = "south"
    imputed.loc[:4, "town"] = ["Cork", "YORK", None, "NA", "Cork"]
    imputed.loc[[0, 5], "dose"] = np.nan
    imputed.loc[4, "dose"] += 9
    imputed.loc[6, ["day", "smoker"]] = pd.NaT, None
    return plain, inflated, imputed


def run_graph(session, X):
    feeds = {}
    for name, column in X.items():
        if column.dtype.kind == "M":
            column = (column - pd.Timestamp(0)).dt.total_seconds()
        is_numeric = column.dtype.kind in "fi"
        feeds[name] = column.to_numpy(float) if is_numeric else column.fillna("").to_numpy(object)
    return session.run(None, feeds)


def export_model(model, directory, *arguments):
    model.export_onnx(path := directory / "model.onnx", *arguments)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def assert_regressor_matches(model, directory, levels=LEVELS, batches=None):
    session = export_model(model, directory, levels)
    for X in batches or create_batches():
        dist = model.predict_dist(X)
        mean, std, actual = run_graph(session, X)
        errors = [
            mean - dist.mean,
            std - dist.std,
            *(actual.swapaxes(0, 1) - dist.quantile(levels)),
        ]
        # Far beyond a bound, the std itself is a rounding error.
        assert np.max(np.abs(errors) / (dist.std + 1e-9 * abs(dist.mean))) < 1e-3
        # An outlier component inflates the std, but must not loosen the quantiles.
        assert np.all(np.abs(errors[2:]) <= 1e-3 * (1 + np.ptp(dist.quantile(levels), axis=0)))
    return session


def create_target(kind, signal):
    rng = np.random.default_rng(1)
    noisy = signal + rng.normal(0, 0.4, len(signal))
    return {
        "real": noisy,
        "positive": np.exp(noisy),
        "count": rng.poisson(np.exp(1 + noisy)),
        "large count": rng.poisson(np.exp(9 + 0.3 * noisy)),
        "zeros": np.exp(noisy) * (rng.random(len(signal)) < 0.6),
        "rating": noisy.clip(-2, 2).round() + 3,
        "percent": (50 + 40 * noisy).clip(0, 100),
        "outlier": np.r_[1e9, noisy[1:]],
        "count outlier": np.r_[10**6, rng.poisson(np.exp(1 + noisy[1:]))],
        "pair": np.c_[noisy, np.exp(signal + rng.normal(0, 0.4, len(signal)))],
    }[kind]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("real", {"method": "auto:effort=0.3", "hidden_layer_sizes": None}),
        ("zeros", {}),
        ("rating", {}),
        ("outlier", {}),
        ("count outlier", {}),
        ("pair", {}),
        ("percent", {"bounds": (0, 100), "method": "map:epochs=20"}),
        ("large count", {"likelihood": "negative-binomial", "method": "ensemble:epochs=20"}),
        ("count", {"likelihood": "poisson", "exposure": "years", "method": "dropout:epochs=20"}),
        ("positive", {"likelihood": "gamma", "method": "langevin:epochs=20"}),
        ("positive", {"likelihood": "lognormal", "method": "map:epochs=20"}),
        ("real", {"likelihood": "student-t", "method": "langevin:epochs=20"}),
        ("pair", {"method": "pbp:epochs=3"}),
        ("pair", {"method": "laplace:epochs=20"}),
        ("real", {"method": "pvi:epochs=10", "ood_inflation": False}),
    ],
)
def test_regressor_matches_predict_dist(kind, options, tmp_path):
    X, signal = create_table(200, 0)
    y, options = create_target(kind, signal), {"method": "auto:epochs=10"} | FAST_OPTIONS | options
    model = errbar.BayesianRegressor(**options).fit(X[:150], y[:150]).calibrate(X[150:], y[150:])
    assert_regressor_matches(model, tmp_path)


@pytest.mark.parametrize("method", ["auto:effort=0.05", "laplace:epochs=20"])
def test_classifier_matches_predict_proba(method, tmp_path):
    X, signal = create_table(200, 0)
    y = pd.cut(create_target("real", signal), 3, labels=["low", "middle", "top"]).astype(str)
    model = errbar.BayesianClassifier(method, n_jobs=1).fit(X[:150], y[:150])
    session = export_model(model.calibrate(X[150:], y[150:]), tmp_path)
    for rows in create_batches():
        np.testing.assert_allclose(
            run_graph(session, rows)[0], model.predict_proba(rows), atol=2e-5
        )
    classes = session.get_modelmeta().custom_metadata_map["classes"]
    assert json.loads(classes) == ["low", "middle", "top"]


def test_signature_extreme_levels_and_optional_constant(tmp_path):
    X, signal = create_table(200, 0)
    model = errbar.BayesianRegressor("ensemble:epochs=20", **FAST_OPTIONS).fit(X, signal)
    session = assert_regressor_matches(model, tmp_path, (1e-6, 0.999))
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [
        (name, ["rows"]) for name in X.columns.drop("lab")
    ]
    assert [each.name for each in session.get_outputs()] == ["errbar_mean", "std", "quantiles"]
    np.testing.assert_array_equal(
        run_graph(session, X[:3].drop(columns="lab"))[1], run_graph(session, X[:3])[1]
    )
    assert [each.shape for each in run_graph(session, X[:0])] == [(0,), (0,), (0, 2)]


def test_command_exports_many_levels_and_missing_codes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": [f"s{n}" for n in rng.integers(80, size=400)], "x": rng.random(400)})
    X.loc[:20, "x"] = -200
    X.assign(y=rng.normal(size=400)).to_csv("train.csv", index=False)
    fit = "fit train.csv --target y --na -200 --method map:epochs=5 --jobs 1 --out model"
    assert main(fit.split()) == main(["export", "model", "--quantiles", "0.2"]) == 0
    rows = X[10:30].assign(shop=["new", *X["shop"][:19]])
    actual = run_graph(onnxruntime.InferenceSession("model.onnx"), rows)[2][:, 0]
    np.testing.assert_allclose(
        actual, errbar.load("model").predict_dist(rows).quantile(0.2), atol=1e-3
    )
    capsys.readouterr()
    assert main(["export", "model", "--quantiles", "2"]) == 1
    for name in [name for name in sys.modules if ".onnx" in name and name.startswith("errbar")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["export", "model"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "--quantiles" in first
    assert 'pip install ".[onnx]"' in second


def test_quadrature_cdfs_match_scipy():
    shapes = np.array([0.05, 0.7, 3, 400, 1e9])[:, None]
    for mean in (0.3, 20, 1e5):
        expected = stats.nbinom(shapes, shapes / (shapes + mean))
        counts = expected.ppf(np.linspace(0.001, 0.999, 15))
        actual = quantiles._compute_count_cdf(counts, mean + 0 * shapes, shapes)
        np.testing.assert_allclose(actual, expected.cdf(counts), atol=1e-6)
    levels, shapes = np.linspace(0.01, 0.99, 15) + 0 * shapes[:4], shapes[:4]
    u = np.log(stats.gamma.ppf(levels, shapes) / shapes)
    np.testing.assert_allclose(quantiles._compute_gamma_cdf(u, shapes), levels, atol=1e-6)
    z = stats.t.ppf(levels, 2 + shapes)
    np.testing.assert_allclose(quantiles._compute_student_cdf(z, 2 + shapes), levels, atol=1e-6)


def test_untraceable_code_raises_and_writes_nothing(tmp_path):
    (x,) = create_inputs([float])
    for function, message in [(np.sort, "numpy.sort"), (bool, "branch"), (np.asarray, "numpy")]:
        with pytest.raises(TracingError, match=message):
            function(x)
    method = errbar.PVI(epochs=2, predict_by="activations")
    model = errbar.BayesianRegressor(method, **FAST_OPTIONS).fit(*create_table(50, 0))
    with pytest.raises(errbar.ErrbarError, match=r"pvi.*sampled activations"):
        model.export_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
