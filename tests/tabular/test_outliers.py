import numpy as np
import pandas as pd
import pytest

import errbar
from errbar.cli import main
from errbar.tabular.encoding import Encoding
from errbar.tabular.ensemble import Ensemble
from errbar.tabular.model import TableModel
from errbar.tabular.outliers import find_outlier_rows


def make_table(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 2)), 2 + np.arange(row_count), ["a", "b"])
    return X, 2 * X["a"].to_numpy() + rng.normal(0, 0.5, row_count)


def fit_model(X, y, **options):
    return TableModel.fit(X, y, method="pbp:epochs=10", **options)


@pytest.mark.parametrize("outliers", [[1e6], [-99999, 99999], [1e4, 1e6, 1e200], [99999] * 3])
def test_outliers_are_found_among_missing_values(outliers):
    values = np.random.default_rng(0).normal(40, 5, 300)
    values[:50], values[100 : 100 + len(outliers)] = np.nan, outliers
    assert find_outlier_rows(values).tolist() == list(range(100, 100 + len(outliers)))


INLIER_SAMPLERS = {
    "log-normal": lambda rng, n: rng.lognormal(0, 2, n),
    "counts": lambda rng, n: rng.negative_binomial(0.3, 0.05, n),
    "rare flag": lambda rng, n: np.arange(n) < 2,
    "mostly zero": lambda rng, n: (rng.random(n) < 0.03) * rng.lognormal(8, 1.5, n),
    "student": lambda rng, n: rng.standard_t(3, n),
    "two clusters": lambda rng, n: rng.normal(size=n) + 1e4 * (np.arange(n) % 10 == 0),
}


@pytest.mark.parametrize("kind", INLIER_SAMPLERS)
@pytest.mark.parametrize("row_count", [100, 1000, 20_000])
def test_heavy_tails_have_no_outliers(kind, row_count):
    rng = np.random.default_rng(0)
    assert not any(len(find_outlier_rows(INLIER_SAMPLERS[kind](rng, row_count))) for _ in range(10))


def test_outlier_input_is_clipped_and_reported(caplog):
    (X, y), (new_X, new_y) = make_table(), make_table(seed=1)
    inliers = X["a"].drop(9)
    X.loc[9, "a"] = 1e6
    encoding, features = Encoding.fit_transform(X)
    actual = encoding.offset[0], encoding.scale[0], encoding.high[0]
    assert actual == pytest.approx((inliers.mean(), inliers.std(ddof=0), inliers.max()))
    assert features[7, 0] == pytest.approx((inliers.max() - inliers.mean()) / inliers.std(ddof=0))
    model = fit_model(X, y)
    assert np.flatnonzero(model.format_ood_columns(model.encode_rows(X))).tolist() == [7]
    assert model.score(new_X, new_y)["rmse"] < 0.65
    assert "1e+06 in 'a' (row 9)" in caplog.text


def test_exported_module_agrees_on_an_outlier_input():
    torch = pytest.importorskip("torch")
    X, y = make_table()
    X.loc[9, "a"] = 99999
    network = Ensemble.from_model(fit_model(X, y), 1)[0]
    exported = network.to_torch()(torch.tensor(X.to_numpy(np.float32))).detach()[:, 0]
    np.testing.assert_allclose(exported, network.predict(X), rtol=1e-3, atol=1e-3)


def test_outlier_target_is_kept_and_reported_by_default(caplog):
    X, y = make_table(400)
    y[7] = 2e6
    model = fit_model(X, y)
    assert model.row_count == 400
    assert model.predict_dist(X).mean.mean() == pytest.approx(y.mean(), rel=0.5)
    for text in ("2e+06 in 'y' (row 9)", "mean by +5000", 'outliers="drop"'):
        assert text in caplog.text


def test_rare_indicator_that_explains_outlier_targets_is_fitted():
    X, y = make_table(400)
    X["promotion"] = np.isin(np.arange(400), [50, 170, 290]).astype(int)
    model = errbar.BayesianRegressor(n_jobs=1).fit(X, 100 + 3 * y + 2000 * X["promotion"])
    dist = model.predict_dist(pd.DataFrame({"a": 0.0, "b": 0.0, "promotion": [0, 1]}))
    np.testing.assert_allclose(dist.interval(0.9), [[100, 2100]] * 2, rtol=0.1)


def test_extreme_input_with_an_extreme_target_is_not_clipped(caplog):
    rng = np.random.default_rng(0)
    quantity = np.append(rng.integers(1, 20, 300), [800, 1000])[:, None]
    y = 10 * quantity[:, 0] + rng.normal(0, 5, 302)
    model = errbar.BayesianRegressor("laplace", n_jobs=1).fit(quantity, y)
    mean, std = model.predict([[10], [800]], return_std=True)
    np.testing.assert_allclose(mean, [100, 8000], rtol=0.05)
    assert std[0] < 15
    assert "Outlier input" not in caplog.text


def test_calibration_keeps_outliers_so_that_a_99_percent_interval_covers_them():
    model, coverages = fit_model(*make_table()), []
    for seed in range(1, 21):
        X, y = make_table(2200, seed)
        is_outlier = np.random.default_rng(seed).random(2200) < 0.015
        y[is_outlier] += np.random.default_rng(seed).normal(0, 1e4, is_outlier.sum())
        lower, upper = model.calibrate(X[:200], y[:200]).predict_dist(X[200:]).interval(0.99)
        coverages.append(np.mean((lower <= y[200:]) & (y[200:] <= upper)))
    assert np.mean(coverages) >= 0.988


def test_outlier_target_is_dropped_on_request(caplog):
    X, y = make_table()
    X, y[7], weight = X.to_numpy(), 1e6, np.arange(300) > 0
    inlier_rows = np.flatnonzero(weight & (y < 1e6))
    model = fit_model(X, y, sample_weight=weight, outliers="drop")
    assert "1e+06 in 'y' (row 7)" in caplog.text
    assert np.array_equal(
        model.predict_dist(X).std, fit_model(X[inlier_rows], y[inlier_rows]).predict_dist(X).std
    )


def test_partial_fit_and_calibrate_apply_the_outlier_policy():
    (X, y), (new_X, new_y) = make_table(), make_table(seed=1)
    new_X.loc[9, "a"], new_y[20] = 1e6, -1e6
    model = fit_model(X, y, outliers="drop").partial_fit(new_X, new_y)
    assert model.encoding.high[0] < 5
    assert model.score(X, y)["rmse"] < 0.65
    assert model.calibrate(new_X, new_y).predict_dist(X).std.mean() < 0.65


def test_compare_reports_outliers_once_and_does_not_score_them(caplog):
    X, y = make_table()
    X.loc[9, "a"], y[20] = 1e6, 1e6
    result = errbar.compare(X, y, ["pbp:epochs=10"], outliers="drop", n_jobs=1)
    assert result.failures.empty
    assert result.scores["rmse"].max() < 0.8
    assert result.splits["test_rows"].sum() == 298
    assert caplog.text.count("(row 9)") == caplog.text.count("(row 22)") == 1
    result = errbar.compare(X, y, ["pbp:epochs=10"], study=False, n_jobs=1)
    assert result.splits["test_rows"].sum() == 299


def test_command_reports_each_outlier_once_by_its_file_row(tmp_path, capsys):
    X, y = make_table()
    X.loc[9, "a"], y[20] = 99999, 1e6
    X.assign(price=y).to_csv(tmp_path / "t.csv", index=False)
    arguments = ["--target", "price", "--method", "pbp:epochs=2", "--out", str(tmp_path / "m")]
    assert main(["fit", str(tmp_path / "t.csv"), *arguments]) == 0
    messages = capsys.readouterr().err
    assert (
        messages.count("99999 in 'a' (row 9)") == messages.count("1e+06 in 'price' (row 22)") == 1
    )
