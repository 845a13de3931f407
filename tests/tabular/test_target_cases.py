"""Targets that one density on the whole line does not fit, through the estimator."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import errbar
from errbar.methods.registry import METHODS

QUICK = errbar.Auto(effort=0.1)


def fit(X, y, method=QUICK, censoring=None, **options):
    return errbar.BayesianRegressor(method, n_jobs=1, **options).fit(X, y, censoring=censoring)


def make_inputs(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(row_count, 3))


def assert_matches_training_mean(model, X, y):
    assert abs(model.predict(X).mean() - y.mean()) < max(0.05 * y.mean(), 2 * stats.sem(y))


def test_zero_inflated_cost_has_its_mean_and_no_negative_value(tmp_path):
    rng, X = make_inputs(2000)
    y = (rng.random(2000) < 1 / (1 + np.exp(2.7 - 0.5 * X[:, 0]))) * rng.lognormal(7, 1.2, 2000)
    fit(X, y).save(tmp_path / "model")
    model = errbar.load(tmp_path / "model")
    assert model.likelihood_.startswith("hurdle")
    assert_matches_training_mean(model, X, y)
    dist = model.predict_dist(X[:300])
    assert dist.sf(1).mean() == pytest.approx(np.mean(y > 1), abs=0.015)
    assert dist.interval()[0].min() == dist.sample(10, random_state=0).min() == 0


def test_count_is_proportional_to_its_exposure(tmp_path):
    rng, X = make_inputs(2000)
    frame = pd.DataFrame(X, columns=list("abc")).assign(years=rng.uniform(0.02, 1, 2000))
    mean = 0.14 * np.exp(0.4 * frame.a) * frame.years
    fit(frame, rng.poisson(mean), exposure="years").save(tmp_path / "model")
    model, frame = errbar.load(tmp_path / "model"), frame[:300]
    assert model.predict_dist(frame).sf(0).mean() == pytest.approx(0.073, abs=0.015)
    longer = frame.assign(years=10 * frame.years)
    np.testing.assert_allclose(model.predict(longer), 10 * model.predict(frame), rtol=1e-6)
    assert not model.unfamiliar(longer).any()
    means = model.sample_networks(60).predict(longer).mean(axis=0)
    assert means.mean() == pytest.approx(model.predict(longer).mean(), rel=0.1)
    with pytest.raises(errbar.ErrbarError, match="'years' must be positive, but it is missing"):
        model.predict(frame.assign(years=np.nan))


def test_rare_large_losses_keep_the_mean_and_their_probability():
    rng, X = make_inputs(600)
    y = np.r_[rng.uniform(2e5, 6e5, 6), rng.gamma(4, 250, 594)]
    dist = fit(X, y).predict_dist(X[:100])
    assert dist.mean.mean() == pytest.approx(y.mean(), rel=0.05)
    assert dist.sf(1e5).mean() == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_pareto_tail_is_within_a_factor_of_three(seed):
    rng, X = make_inputs(800, seed)
    y = 1000 * (1 + rng.pareto(1.5, 500))
    dist = fit(X[:500], y).predict_dist(X[500:])
    assert 1e-3 / 3 < dist.sf(1e5).mean() < 3e-3
    assert dist.mean.mean() == pytest.approx(y.mean(), rel=0.3)


@pytest.mark.parametrize("shape", [0.3, 1.0])
def test_skewed_target_has_its_mean_and_stays_positive(shape):
    rng, X = make_inputs(400)
    y = np.exp(0.5 * X[:, 0]) * rng.gamma(shape, size=400)
    model = fit(X, y, "auto" if shape < 1 else QUICK)
    assert_matches_training_mean(model, X, y)
    dist = model.predict_dist(np.vstack([X[:50], 30 * X[:50]]))
    assert np.isfinite(dist.std).all()
    assert dist.quantile(0.001).min() >= 0


def test_exponential_target_has_a_relative_interval():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (200, 1))
    lower, upper = (
        fit(x, np.exp(x[:, 0] + rng.normal(0, 0.1, 200))).predict_dist([[9.0]]).interval()
    )
    assert 0.65 < lower / np.exp(9) < 1 < upper / np.exp(9) < 1.5


@pytest.mark.parametrize("method", [QUICK, "laplace:epochs=100"])
def test_bounded_yield_stays_within_its_bounds_and_piles_up_on_them(method):
    rng, X = make_inputs(300)
    y = np.clip(50 + 45 * X[:, 0] + rng.normal(0, 5, 300), 0, 100)
    model = fit(X, y, method, bounds=(0, 100))
    dist = model.predict_dist(np.vstack([X, 10 * X]))
    for values in (dist.mean, *dist.interval(0.999), dist.sample(5, random_state=0)):
        assert 0 <= values.min() <= values.max() <= 100
    assert model.predict_dist(X).point_mass(100).mean() == pytest.approx(
        np.mean(y == 100), abs=0.02
    )


def test_small_table_with_rows_on_a_bound_is_learned():
    rng, X = make_inputs(330)
    y = np.clip(50 + 45 * X[:, 0] + rng.normal(0, 3, 330), 0, 100)
    errors = fit(X[:30], y[:30], bounds=(0, 100)).predict(X[30:]) - y[30:]
    assert np.sqrt(np.mean(errors**2)) < 6


def test_values_below_a_detection_limit_are_censored():
    rng = np.random.default_rng(0)
    dose = rng.random((300, 1))
    y = np.exp(2 * dose[:, 0] - 1.2 + rng.normal(0, 0.5, 300))
    cells = pd.Series(["<0.5" if value < 0.5 else f"{value:.3f}" for value in y])
    assert fit(dose, cells).predict_dist([[0.15]]).sf(0.5) == pytest.approx(0.34, abs=0.1)


@pytest.mark.parametrize(
    ("method", "likelihood"), [(QUICK, "auto"), ("laplace:epochs=100", "lognormal")]
)
def test_survival_matches_kaplan_meier(method, likelihood):
    rng, X = make_inputs(600)
    times, limits = 7 * np.exp(0.5 * X[:, 0]) * rng.weibull(1.2, 600), rng.uniform(0, 10, 600)
    y, is_censored = np.minimum(times, limits), times > limits
    expected = stats.ecdf(stats.CensoredData.right_censored(y, is_censored)).sf.evaluate(5)
    model = fit(X, y, method, is_censored.astype(int), likelihood=likelihood)
    assert model.predict_dist(X).sf(5).mean() == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("method", [QUICK, "laplace:epochs=100", "pbp"])
def test_correlated_noise_covers_the_sum_of_two_targets(method):
    rng, X = make_inputs(700)
    noise = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 700)
    y = np.column_stack([2 * X[:, 0], X[:, 1] - X[:, 0]]) + noise
    dist = fit(X[:400], y[:400], method, hidden_layer_sizes=6).predict_dist(X[400:])
    samples = dist.sample(100, random_state=0)
    assert np.corrcoef((samples - dist.mean).reshape(-1, 2).T)[0, 1] == pytest.approx(0.9, abs=0.07)
    lower, upper = np.quantile(samples.sum(axis=2), [0.05, 0.95], axis=0)
    assert 0.84 < np.mean((lower < y[400:].sum(axis=1)) & (y[400:].sum(axis=1) < upper)) < 0.95
    assert dist.joint_log_prob(y[400:]).mean() > dist.log_prob(y[400:]).sum(axis=1).mean() + 0.6


@pytest.mark.parametrize("kind", ["real", "count"])
def test_one_mistyped_target_leaves_the_quartiles(kind):
    rng, X = make_inputs(300)
    y = (
        20 + 3 * X[:, 0] + rng.normal(size=300)
        if kind == "real"
        else rng.poisson(np.exp(1 + X[:, 0] / 2))
    )
    clean = fit(X, y).predict_dist(X)
    for value in (300, 1e6, -9999):
        quartiles = fit(X, np.r_[value, y[1:]]).predict_dist(X).quantile([0.25, 0.5, 0.75])
        assert (
            np.mean(abs(quartiles - clean.quantile([0.25, 0.5, 0.75])) / clean.aleatoric_std) < 0.25
        )


@pytest.mark.parametrize("kind", ["count", "cost", "rating"])
def test_small_table_with_a_link_is_not_fitted_by_a_constant(kind):
    rng, X = make_inputs(50)
    y = {
        "count": rng.poisson(np.exp(1.5 + 0.7 * X[:, 0])),
        "cost": (X[:, 0] + 0.5 * rng.logistic(size=50) > 0) * rng.lognormal(5, 0.5, 50),
        "rating": np.digitize(X[:, 0] + 0.4 * rng.normal(size=50), [-0.7, 0.7]) + 1,
    }[kind]
    dist = fit(X, y, errbar.Auto(effort=0.3)).predict_dist([[-1.5, 0, 0], [1.5, 0, 0]])
    assert dist.is_discrete == (kind != "cost")
    assert -np.diff(dist.cdf(np.quantile(y, 0.3, method="lower"))) > 0.5


def test_rating_gives_unseen_neighbors_a_small_probability():
    rng, X = make_inputs(300)
    y = np.array([1, 2, 4, 5])[np.digitize(X[:, 0] + 0.3 * rng.normal(size=300), [-1, 0, 1])]
    model = fit(X, y)
    assert model.likelihood_ == "ordinal (4 values from 1 to 5)"
    dist = model.predict_dist(X)
    assert np.mean(dist.quantile(0.5) == y) > 0.7
    for value in (0, 3, 6):
        assert 0 < dist.point_mass(value).min() <= dist.point_mass(value).max() < 0.01
    assert not dist.point_mass(-1).any()


@pytest.mark.parametrize(
    ("likelihood", "simulate"),
    [
        ("poisson", lambda mean: stats.poisson(mean)),
        ("negative-binomial", lambda mean: stats.nbinom(2, 2 / (2 + mean))),
        ("gamma", lambda mean: stats.gamma(4, scale=1000 * mean)),
        ("lognormal", lambda mean: stats.lognorm(0.4, scale=mean / 1000)),
        ("hurdle", lambda mean: stats.poisson(mean)),
        ("ordinal", lambda mean: stats.binom(3, mean / (3 + mean))),
    ],
)
@pytest.mark.parametrize("method", sorted(set(METHODS) - {"pbp", "auto"}))
def test_every_method_fits_every_likelihood(method, likelihood, simulate):
    rng, X = make_inputs(600)
    truth = simulate(np.exp(1 + 0.6 * X[:, 0]))
    y = truth.rvs(random_state=rng)
    settings = ":warmup=30:draws=20:chains=1" if method.startswith("hmc") else ":epochs=60"
    sizes = None if method == "hmc-linear" else 6
    model = fit(
        X[:300], y[:300], method + settings, likelihood=likelihood, hidden_layer_sizes=sizes
    )
    dist = model.predict_dist(X[300:])
    expected = (truth.logpmf if dist.is_discrete else truth.logpdf)(y)[300:].mean()
    assert dist.log_prob(y[300:]).mean() > expected - 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "poisson"}, "integers from 0"),
        ({"likelihood": "gamma"}, "positive numbers"),
        ({"likelihood": "hurdle"}, "numbers from 0"),
        ({"likelihood": "gaussian", "exposure": 3}, "does not support exposure"),
        ({"likelihood": "poisson", "censoring": np.arange(40) % 2}, "does not support censoring"),
        ({"likelihood": "gamma", "bounds": (-9, 9)}, "lower bound 0 and no upper bound"),
        ({"bounds": (0, None)}, "lie outside bounds"),
        ({"bounds": (9, -9)}, "must be below the upper"),
        ({"bounds": 3}, r"must be \(low, high\)"),
        ({"exposure": 0}, "must be positive"),
        ({"exposure": np.ones(40)}, "name or index of a column"),
        ({"method": "pbp", "censoring": np.arange(40) % 2}, "pbp does not support censored"),
    ],
)
def test_invalid_target_settings_raise(options, message):
    rng, X = make_inputs(40)
    with pytest.raises(errbar.ErrbarError, match=message):
        fit(np.column_stack([X, rng.uniform(1, 2, 40)]), rng.normal(size=40), **options)
