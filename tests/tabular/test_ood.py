import numpy as np
import pandas as pd
import pytest

from errbar import BayesianClassifier, BayesianRegressor, load
from errbar.tabular.ood import compute_margins

METHOD = "laplace:epochs=150"
AUTO_METHOD = "auto:effort=0.3"

COLUMN_SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(size=shape),
    "log-normal": lambda rng, shape: rng.lognormal(size=shape),
    "student": lambda rng, shape: rng.standard_t(2, shape),
    "counts": lambda rng, shape: rng.poisson(0.5, shape).astype(float),
}


def make_table(row_count=400, seed=0):
    """Return a frame in which `size` and `town` matter, and a target with noise std 0.1."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "noise": rng.normal(size=row_count),
            "town": rng.choice(["Ayr", "Bath"], row_count),
            "agent": rng.choice(["Ann", "Ben", "Cat"], row_count),
            "site": "main",
            "batch": 7,
        }
    )
    return X, X["size"] + 2 * (X["town"] == "Bath") + rng.normal(0, 0.1, row_count)


def make_query(**changes):
    """Return an in-distribution row, and then one row for each change."""
    row = {"size": 0.5, "noise": 0.0, "town": "Ayr", "agent": "Ann", "site": "main", "batch": 7}
    return pd.DataFrame([row, *(row | {name: value} for name, value in changes.items())])


@pytest.fixture(scope="module")
def linear_model():
    return BayesianRegressor(METHOD, n_jobs=1).fit(*make_table())


@pytest.fixture(scope="module")
def log_model():
    X, y = make_table()
    model = BayesianRegressor(AUTO_METHOD, n_jobs=1).fit(X, np.exp(12 + y))
    assert model.model_.targets.transform.bounds[0].width > np.exp(12)
    return model


@pytest.mark.parametrize("kind", COLUMN_SAMPLERS)
@pytest.mark.parametrize("shape", [(20, 1), (60, 4), (100, 1000), (400, 30), (3000, 15)])
def test_margins_flag_under_five_percent_of_rows_from_the_training_distribution(kind, shape):
    rng, rates = np.random.default_rng(0), []
    for _ in range(10):
        x, new = (COLUMN_SAMPLERS[kind](rng, (count, shape[1])) for count in (shape[0], 300))
        scale = np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
        lower, upper = compute_margins(x / scale) * scale
        is_ood = (new < x.min(axis=0) - lower) | (new > x.max(axis=0) + upper)
        rates.append(is_ood.any(axis=1).mean())
    assert np.mean(rates) < 0.05


def test_wide_table_is_not_inflated_but_a_distant_row_is():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1000))
    y = X[:100, 0] + rng.normal(size=100)
    model = BayesianRegressor("map:epochs=5", hidden_layer_sizes=4, n_jobs=1).fit(X[:100], y)
    X[-1, 500] = 100
    is_flagged, std = model.unfamiliar(X[100:]) != "", model.predict_dist(X[100:]).std
    raw_std = model.set_params(ood_inflation=False).predict_dist(X[100:]).std
    assert is_flagged.mean() <= 0.05
    np.testing.assert_array_equal(std > raw_std, is_flagged)
    assert std[-1] > 3 * y.std()


def test_sparse_table_is_not_flagged_for_its_constant_columns():
    X = (np.random.default_rng(0).random((400, 600)) < 0.01).astype(float)
    model = BayesianRegressor("map:epochs=5", hidden_layer_sizes=4, n_jobs=1)
    model.fit(X[:100], X[:100].sum(axis=1) + np.linspace(0, 1, 100))
    assert np.mean(model.unfamiliar(X[100:]) != "") <= 0.05


def test_rare_missing_cells_and_levels_in_a_wide_table_inflate_few_rows():
    rng = np.random.default_rng(0)
    numbers = np.where(rng.random((600, 60)) < 0.005, np.nan, rng.normal(size=(600, 60)))
    labels = {
        f"c{index}": np.char.add("level ", rng.geometric(0.7, 600).astype(str))
        for index in range(20)
    }
    X = pd.DataFrame(numbers).add_prefix("x").assign(**labels)
    model = BayesianRegressor("map:epochs=5", hidden_layer_sizes=4, n_jobs=1)
    model.fit(X[:100], rng.normal(size=100))
    assert np.mean(model.model_.encode_rows(X[100:]).ood.variance > 0) <= 0.05


def test_unfamiliar_names_each_kind_of_new_cell(linear_model, tmp_path):
    query = make_query(size=9.0, noise=np.nan, town="Cork", site="annex", batch=8)
    expected = ["", "size", "noise", "town", "site", "batch"]
    assert linear_model.unfamiliar(query).tolist() == expected
    linear_model.save(tmp_path / "model")
    assert load(tmp_path / "model").unfamiliar(query).tolist() == expected
    assert linear_model.unfamiliar(query.drop(columns="site"))[-2:].tolist() == ["", "batch"]
    std = linear_model.predict_dist(query).std
    assert min(std[-2:]) > 3 * std[0]


@pytest.mark.parametrize("model_name", ["linear_model", "log_model"])
def test_inflation_widens_intervals_and_keeps_the_mean(model_name, request):
    model, query = (
        request.getfixturevalue(model_name),
        make_query(size=-8.0, noise=40.0, town="Cork"),
    )
    inflated = model.predict_dist(query)
    raw = model.set_params(ood_inflation=False).predict_dist(query)
    model.set_params(ood_inflation=True)
    np.testing.assert_allclose(inflated.mean, raw.mean, rtol=1e-4)
    assert inflated.std[0] == pytest.approx(raw.std[0])
    ratios = [np.divide(*dist.quantile([0.75, 0.25])) for dist in (inflated, raw)]
    is_wider = inflated.std > raw.std if model_name == "linear_model" else np.greater(*ratios)
    assert np.all(is_wider[1:])
    lower, upper = inflated.interval(0.9)
    assert np.all(
        (lower < inflated.mean) & (inflated.mean < upper) | (raw.interval(0.9)[1] < raw.mean)
    )


def test_inflation_grows_with_the_importance_of_the_column(linear_model):
    query = make_query(size=8.0, noise=8.0, town="Cork", agent="Dan")
    variance = linear_model.model_.encode_rows(query).ood.variance
    assert variance[1] > 10 * variance[2] > 0
    assert variance[3] > 100 * variance[4]
    std = linear_model.predict_dist(query).std
    assert std[3] > 1 > 1.3 * std[0] > std[4]


def test_new_cell_in_a_column_without_effect_keeps_a_log_transformed_mean(log_model):
    for size in (-2.0, 2.0):
        mean = log_model.predict(make_query(agent="Dan", noise=np.nan).assign(size=size))
        np.testing.assert_allclose(mean[1:], mean[0], rtol=0.1)


@pytest.mark.parametrize("method", [METHOD, "pbp:epochs=20", "ensemble:epochs=30:members=2"])
def test_unseen_level_gives_the_mixture_over_the_known_levels(method):
    X, y = make_table()
    X["town"], y = ["Ayr", "Bath"] * 200, X["size"] + [0, 2] * 200 + y / 20
    model = BayesianRegressor(method, ood_inflation=False, n_jobs=1).fit(X, y)
    unseen, known = make_query(town="Cork")[1:], make_query(town="Bath")
    for value in (0.5, 1.5, 2.5):
        expected = model.predict_dist(known).cdf(value).mean()
        assert model.predict_dist(unseen).cdf(value) == pytest.approx(expected, abs=1e-4)
    networks = model.sample_networks(3)
    expected = networks.predict(known).mean(axis=1)
    np.testing.assert_allclose(networks.predict(unseen)[:, 0], expected, atol=1e-5)


def test_missing_cell_is_averaged_over_its_column_not_set_to_its_mean():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (400, 1))
    model = BayesianRegressor(METHOD, n_jobs=1).fit(X, X[:, 0] ** 2 + rng.normal(0, 0.05, 400))
    assert model.predict([[np.nan]]) == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.parametrize("model_name", ["linear_model", "log_model"])
def test_prediction_does_not_depend_on_the_other_rows_or_the_chunks(model_name, request):
    model, (X, _) = request.getfixturevalue(model_name), make_table(500, seed=1)
    X.loc[[3, 450], "town"], X.loc[[3, 7], "size"], X.loc[9, "noise"] = "Cork", np.nan, 30
    together = model.predict_dist(X)
    for row in (0, 3, 7, 9, 450):
        alone = model.predict_dist(X[row : row + 1])
        actual = [alone.mean[0], alone.std[0], alone.quantile(0.2)[0]]
        expected = [together.mean[row], together.std[row], together.quantile(0.2)[row]]
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_forecast_of_constant_sales_stays_at_their_level():
    rng = np.random.default_rng(0)
    levels = dict(zip("ABCDEFGHIJ", [*rng.lognormal(6, 1, 9), 20_000], strict=True))
    dates = pd.date_range("2023-01-02", periods=52, freq="7D")
    X = pd.DataFrame(
        [(date, store) for date in dates for store in levels], columns=["day", "store"]
    )
    y = X["store"].map(levels) * rng.lognormal(0, 0.1, len(X))
    model = BayesianRegressor(n_jobs=1).fit(X, y)
    future = pd.DataFrame({"day": [dates[-1] + pd.Timedelta(weeks=26)], "store": "J"})
    assert model.predict(future) == pytest.approx(20_000, rel=0.2)


def test_rare_class_keeps_its_rate_on_unseen_levels_and_distant_inputs():
    rng = np.random.default_rng(0)
    employers = [f"e{index}" for index in rng.zipf(1.3, 4000)]
    X = pd.DataFrame({"score": rng.normal(size=4000), "employer": employers})
    y = rng.random(4000) < 1 / (1 + np.exp(4.3 - X["score"]))
    model = BayesianClassifier(AUTO_METHOD, n_jobs=1).fit(X[:3000], y[:3000])
    rate, unseen = y[:3000].mean(), X[3000:][~X["employer"][3000:].isin(X["employer"][:3000])]
    assert model.predict_proba(unseen)[:, 1].mean() == pytest.approx(rate, abs=0.01)
    assert not model.model_.encode_rows(unseen).ood.variance.mean() > 1e-3
    probabilities = model.predict_proba(pd.DataFrame({"score": [-6, -1e3], "employer": "e1"}))[:, 1]
    assert probabilities[0] < rate
    assert probabilities[1] == pytest.approx(rate, rel=0.01)
