import numpy as np
import pytest
from scipy import stats

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.posterior import Samples
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.methods.auto.binning import MAX_BIN_COUNT, build_quantile_bins
from errbar.methods.mcmc.smoothing import SmoothedSamples
from errbar.tabular.model import TableModel


def predict_held_out(x, y, train_count, **options):
    model = TableModel.fit(x[:train_count], y[:train_count], **options)
    return model.predict_dist(x[train_count:]), y[train_count:]


def build_constant_gaussian(mean, scale):
    thetas = np.array([[0, mean, 0, np.log(scale)]], np.float32)
    return Samples(Perceptron(1, (), 2), Heteroscedastic(), thetas)


def test_bins_skip_binary_columns_and_respect_the_maximum_count():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(2, size=500), np.ones(500), rng.normal(size=500)])
    assert set(build_quantile_bins(x, rng)[:, 0]) == {2}
    assert len(build_quantile_bins(rng.normal(size=(5000, 100)), rng)) <= MAX_BIN_COUNT
    assert build_quantile_bins(rng.normal(size=(50, 2000)), rng) is None


def test_smoothing_gives_student_t_for_clusters_and_preserves_agreeing_samples():
    x = np.zeros((1, 1), np.float32)
    clusters = [build_constant_gaussian(mean, 0.001) for mean in (1, 3) for _ in range(200)]
    thetas = np.concatenate([cluster.thetas for cluster in clusters])
    dist = SmoothedSamples(clusters[0].network, Heteroscedastic(), thetas).predict_dist(x)
    for y in (2.0, 3.5, 8.0):
        assert dist.log_prob(y)[0] == pytest.approx(stats.t.logpdf(y, 3, 2), abs=0.03)

    thetas[:, -1] = np.log(10)
    smoothed, unsmoothed = (
        posterior_class(clusters[0].network, Heteroscedastic(), thetas).predict_dist(x)
        for posterior_class in (SmoothedSamples, Samples)
    )
    assert smoothed.log_prob(9.0) == pytest.approx(unsmoothed.log_prob(9.0), abs=1e-4)
    assert smoothed.epistemic_std == pytest.approx(unsmoothed.epistemic_std, rel=1e-3)


def test_small_noisy_linear_data_is_not_overfitted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2300, 10))
    dist, y = predict_held_out(x, x[:, :3].sum(axis=1) + 2 * rng.normal(size=2300), 300)
    assert dist.log_prob(y).mean() > -stats.norm(0, 2).entropy() - 0.08


def test_bimodal_noise_is_fitted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 2))
    y = x[:, 0] + rng.choice([-1, 1], 1600) + 0.25 * rng.normal(size=1600)
    dist, y = predict_held_out(x, y, 600)
    assert dist.log_prob(y).mean() > -stats.norm(0, 0.25).entropy() - np.log(2) - 0.15


def test_predictive_std_matches_the_error_of_a_low_noise_function():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, size=(1400, 2))
    dist, y = predict_held_out(x, np.sin(3 * x[:, 0]) + 0.01 * rng.normal(size=1400), 400)
    assert np.sqrt(np.mean((dist.mean - y) ** 2)) < 0.016
    assert np.median(dist.std) < 0.016


def test_density_does_not_spike_on_integer_targets():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 3))
    dist, y = predict_held_out(x, np.round(0.5 * x[:, 0] + 0.6 * rng.normal(size=1200)), 600)
    rounded = np.log(dist.cdf(y + 0.5) - dist.cdf(y - 0.5)).mean()
    assert dist.log_prob(y).mean() == pytest.approx(rounded, abs=0.15)


def test_skewed_positive_target_is_log_transformed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1400, 3))
    dist, y = predict_held_out(x, np.exp(1.5 * x[:, 0] + 0.5 * rng.normal(size=1400)), 400)
    truth = stats.lognorm(0.5, scale=np.exp(1.5 * x[400:, 0]))
    assert dist.log_prob(y).mean() > truth.logpdf(y).mean() - 0.08
    assert dist.interval(0.99)[0].min() > 0
    assert np.quantile(dist.mean / truth.mean(), [0.02, 0.98]) == pytest.approx(1, abs=0.5)
    assert np.quantile(dist.std / truth.std(), 0.95) < 3


@pytest.mark.parametrize("shape", [0.3, 0.5, 1])
def test_values_near_zero_do_not_inflate_the_mean(shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3))
    scale = np.exp(0.8 * x[:, 0] + 0.3 * x[:, 1])
    dist, _ = predict_held_out(x, rng.gamma(shape, scale), 500)
    truth = stats.gamma(shape, scale=scale[500:])
    assert np.median(dist.mean / truth.mean()) == pytest.approx(1, abs=0.25)
    assert np.median(dist.std / truth.std()) < 2.5


def test_effort_scales_the_epoch_count():
    x = np.random.default_rng(0).normal(size=(1100, 3))
    short, long = (
        TableModel.fit(
            x, x[:, 0], method=f"auto:effort={effort}", hidden_layer_sizes=8
        ).posterior.diagnostics["epochs"]
        for effort in (0.04, 0.08)
    )
    assert np.divide(long, short) == pytest.approx(2, rel=0.01)


def test_small_effects_on_large_counts_are_found_with_few_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(48, 5))
    rate = 100 * np.exp(0.2 * x[:, 0] - 0.15 * x[:, 1])
    options = {"likelihood": "negative-binomial", "method": "auto:effort=0.4"}
    model = TableModel.fit(x, rng.poisson(rate), **options)
    assert np.sqrt(np.mean(np.log(model.predict_dist(x).mean / rate) ** 2)) < 0.08
    # Holding out a fifth of the rows leaves no step in the log-likelihood per row.
    history = model.posterior.history["log_likelihood"]
    assert history[len(history) // 6] == pytest.approx(history[-1], rel=0.1)
