import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.random import default_rng
from scipy import integrate, stats
from sklearn.datasets import load_diabetes

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.jit.cache import kernel
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.methods.base import ModelConfig
from errbar.methods.pbp import PBP, PropagatedGaussian
from errbar.methods.pbp.filtering import _write_relu_moments
from errbar.methods.pbp.moments import compute_relu_moments
from errbar.methods.pbp.precisions import match_gamma, refine_prior
from errbar.methods.pbp.scaler import Scaler
from errbar.serialization.model_file import write_model_file


def create_random_posterior(hidden, n_inputs=3, n_targets=2, dtype="float64", variance_scale=0.05):
    network, rng = Perceptron(n_inputs, hidden, n_targets, dtype=dtype), default_rng(0)
    variance = network.asarray(rng.uniform(0.2, 1, network.weight_count) * variance_scale)
    gamma = np.tile([7.0, 3.0], (n_targets, 1))
    mean = network.initialize_weights(rng)
    return PropagatedGaussian(network, Gaussian(n_targets), mean, variance, gamma, 1.2)


def sample_curve_rows(n_rows, seed=0, weight=None):
    rng = default_rng(seed)
    x = rng.uniform(-1.7, 1.7, (n_rows, 2))
    return ArrayData.from_arrays(
        x, np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + 0.2 * rng.normal(size=n_rows), weight
    )


def compute_log_likelihood(posterior, rows):
    values, noise, variance = posterior.compute_outputs(rows.x)
    std = np.sqrt(variance + posterior.likelihood.to_scale(noise) ** 2)
    return stats.norm.logpdf(rows.y, values[0], std).mean()


def integrate_relu_moments(mean, std):
    def integrate_moment(function):
        end = max(mean, 0) + 12 * std
        density = stats.norm(mean, std).pdf
        return integrate.fixed_quad(lambda z: function(z) * density(z), 0, end, n=400)[0]

    first = integrate_moment(lambda z: z)
    return first, integrate_moment(lambda z: (z - first) ** 2) + first**2 * stats.norm.cdf(
        -mean / std
    )


@pytest.mark.parametrize("ratio", [-35, -20, -8, -3, -0.5, 0, 0.5, 3, 8, 20])
def test_relu_moments_match_quadrature_in_the_tails(ratio):
    unit = compute_relu_moments(np.array([0.7 * ratio]), np.array([0.49]))
    expected = (*integrate_relu_moments(0.7 * ratio, 0.7), stats.norm.cdf(ratio))
    np.testing.assert_allclose(np.ravel(unit[:3]), expected, rtol=2e-6)


@kernel
def run_compiled_relu_moments(out, mean, variance):
    _write_relu_moments(out[0], out[1], out[2], out[3], mean, variance)


def test_compiled_relu_moments_keep_their_relative_accuracy_in_float32():
    mean, variance = np.linspace(-12, 12, 385, dtype=np.float32), np.ones(385, np.float32)
    out = np.empty((4, 385), np.float32)
    run_compiled_relu_moments(out, mean, variance)
    np.testing.assert_allclose(
        out, compute_relu_moments(mean.astype(float), variance.astype(float)), rtol=2e-5
    )


def test_propagated_moments_match_posterior_samples():
    posterior, x = create_random_posterior((20,)), default_rng(1).normal(size=(5, 3))
    sampled = posterior.draw_samples(40_000, default_rng(2)).compute_outputs(x)
    propagated = posterior.compute_outputs(x)
    np.testing.assert_allclose(sampled.values.mean(0), propagated.values[0], atol=0.02)
    np.testing.assert_allclose(sampled.values.var(0), propagated.variance, rtol=0.04)
    scale = posterior.likelihood.to_scale
    np.testing.assert_allclose(
        (scale(sampled.noise) ** 2).mean(0), scale(propagated.noise[0]) ** 2, 0.02
    )


@pytest.mark.parametrize("hidden", [(), (5,), (16,), (17, 7), (4, 32, 3)])
@pytest.mark.parametrize("weight", [1.0, 2.5])
def test_row_update_matches_autograd(hidden, weight):
    torch = pytest.importorskip("torch")
    before = create_random_posterior(hidden, dtype="float32")
    rows = ArrayData.from_arrays(
        np.array([[0.3, -1.2, 0.8]]), np.array([[0.5, -1.0]]), np.array([weight])
    )
    after = PBP(stochastic_ep=False).update(before, rows, default_rng(0))

    moments = before.mean, before.variance
    means, variances = (torch.tensor(array, dtype=float, requires_grad=True) for array in moments)
    m, v = torch.tensor(rows.x[0], dtype=float), torch.zeros(3, dtype=float)
    for layer, block in enumerate(before.network.blocks):
        if layer:
            ratio = m / v.sqrt()
            probability, normal_pdf = (
                torch.special.ndtr(ratio),
                torch.exp(-(ratio**2) / 2) / np.sqrt(2 * np.pi),
            )
            first = m * probability + v.sqrt() * normal_pdf
            m, v = first, (m * m + v) * probability + m * v.sqrt() * normal_pdf - first**2
        m, v = torch.cat([m, torch.ones(1)]), torch.cat([v, torch.zeros(1)])
        weight_means, weight_variances = block.get_matrix(means), block.get_matrix(variances)
        m, v = weight_means @ m, weight_means**2 @ v + weight_variances @ (m * m + v)
    evidence = torch.distributions.Normal(m, (v + 3 / 6 / weight).sqrt())
    log_z = evidence.log_prob(torch.tensor(rows.y[0])).sum()
    g, h = (array.numpy() for array in torch.autograd.grad(log_z, [means, variances]))

    np.testing.assert_allclose(after.mean, before.mean + before.variance * g, atol=1e-6)
    expected = before.variance - before.variance**2 * (g * g - 2 * h)
    np.testing.assert_allclose(after.variance, expected, rtol=1e-5)


def test_update_with_negative_variance_is_skipped():
    before = create_random_posterior((5,), dtype="float32", variance_scale=1.0)
    rows = ArrayData.from_arrays(np.array([[0.3, -1.2, 0.8]]), np.array([[60.0, -60.0]]))
    after = PBP(stochastic_ep=False).update(before, rows, default_rng(0))
    is_unchanged = after.variance == before.variance
    assert 0 < is_unchanged.sum() < len(is_unchanged)
    assert (after.variance > 0).all()
    np.testing.assert_array_equal(after.mean[is_unchanged], before.mean[is_unchanged])


@pytest.mark.parametrize(("squared_residual", "variance"), [(0.1, 0.3), (4.0, 0.01), (1.0, 5.0)])
def test_gamma_update_matches_published_formula(squared_residual, variance):
    a, b = 6.0, 4.0
    z, z1, z2 = (
        stats.norm.pdf(squared_residual**0.5, 0, (variance + b / (a + i)) ** 0.5)
        for i in (-1, 0, 1)
    )
    shape = 1 / (z * z2 / z1**2 * (a + 1) / a - 1)
    rate = 1 / (z2 / z1 * (a + 1) / b - z1 / z * a / b)
    assert match_gamma(a, b, squared_residual, variance) == pytest.approx((shape, rate), rel=1e-10)


def test_gamma_update_is_conjugate_for_large_shape():
    shape, rate = match_gamma(5e7, 2e7, 3.0, 0.0)
    assert (shape - 5e7, rate - 2e7) == pytest.approx((0.5, 1.5), rel=1e-4)


def test_refinement_recovers_prior_variance_from_precise_likelihoods():
    fan_in, estimates = 9, default_rng(0).normal(0, np.sqrt(5 / 9), 2000)
    site_precision = np.full(2000, fan_in / 1.2)
    variance = 1 / (site_precision + 1000)
    mean, sites, gamma = 1000 * estimates * variance, np.zeros((2000, 3)), np.array([6.0, 6.0])
    sites[:, 2] = fan_in
    for _ in range(3):
        refine_prior(mean, variance, site_precision, sites, gamma, 10.0, True)
    assert gamma[1] / (gamma[0] - 1) == pytest.approx(fan_in * np.mean(estimates**2), rel=0.02)
    np.testing.assert_allclose(1 / variance - site_precision, 1000)
    np.testing.assert_allclose(mean / variance, 1000 * estimates)


@pytest.mark.parametrize("stochastic_ep", [False, True])
def test_prior_variance_is_bounded_when_overparameterized(stochastic_ep):
    rng = default_rng(0)
    rows = ArrayData.from_arrays(rng.normal(size=(50, 10)), rng.normal(size=50))
    posterior = PBP(stochastic_ep=stochastic_ep).fit_table(
        rows, ModelConfig(hidden_layer_sizes=(64, 64)), rng
    )
    assert posterior.prior_variance < 10


def test_row_multiplicity_is_one_for_sep_and_epoch_count_for_adf():
    rng = default_rng(0)
    x = rng.normal(size=(2000, 3))
    rows = ArrayData.from_arrays(x, x @ [0.5, -0.3, 0.0] + 0.5 * rng.normal(size=2000))
    exact = np.linalg.lstsq(np.column_stack([x, np.ones(2000)]), rows.y[:, 0])[0]
    for stochastic_ep, multiplicity in ((True, 1), (False, 40)):
        posterior = PBP(stochastic_ep=stochastic_ep).fit_table(
            rows, ModelConfig(hidden_layer_sizes=()), rng
        )
        np.testing.assert_allclose(posterior.mean, exact, atol=0.015)
        np.testing.assert_allclose(posterior.variance, 0.25 / (2000 * multiplicity), rtol=0.15)


def test_default_outperforms_adf_and_sep_on_small_low_noise_table():
    rows, test_rows = sample_curve_rows(100), sample_curve_rows(2000, seed=1)
    default, adf, sep = (
        PBP(stochastic_ep=setting).fit_table(rows, ModelConfig(), default_rng(0))
        for setting in (None, False, True)
    )
    score = compute_log_likelihood(default, test_rows)
    assert score > 0.1 + max(
        compute_log_likelihood(adf, test_rows), compute_log_likelihood(sep, test_rows)
    )
    assert default.compute_log_density(test_rows.x, test_rows.y).mean() == pytest.approx(
        score, abs=1e-4
    )


def test_row_weight_is_equivalent_to_repetition():
    rows = sample_curve_rows(400)
    fit = lambda rows: PBP().fit_table(rows, ModelConfig(hidden_layer_sizes=()), default_rng(0))  # noqa: E731
    weighted = fit(replace(rows, weight=3 * rows.weight))
    repeated = fit(rows.take_rows(np.repeat(np.arange(400), 3)))
    np.testing.assert_allclose(weighted.variance, repeated.variance, rtol=0.1)
    np.testing.assert_allclose(weighted.noise_gamma, repeated.noise_gamma, rtol=0.1)

    rows.weight[300:], rows.y[300:] = 0, 1e6
    np.testing.assert_array_equal(fit(rows).mean, fit(rows.take_rows(slice(300))).mean)


@pytest.mark.parametrize("batch", [1, 150])
def test_update_improves_log_likelihood_without_mutating_its_input(batch):
    rows, test_rows = sample_curve_rows(900), sample_curve_rows(2000, seed=1)
    first = posterior = PBP().fit_table(rows.take_rows(slice(150)), ModelConfig(), default_rng(0))
    score = compute_log_likelihood(first, test_rows)
    for start in range(150, 900, batch):
        posterior = PBP().update(
            posterior, rows.take_rows(slice(start, start + batch)), default_rng(start)
        )
    assert compute_log_likelihood(posterior, test_rows) > score + 0.01
    assert compute_log_likelihood(first, test_rows) == score


@pytest.mark.parametrize("hidden", [(), (9,), (9, 6, 4)])
def test_mean_gradient_matches_finite_differences(hidden):
    posterior, rng = create_random_posterior(hidden), default_rng(1)
    x, cotangents, direction = (rng.normal(size=(6, n)) for n in (3, 2, 3))
    upper, lower = (
        posterior.compute_outputs(x + step * direction).values[0] for step in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(
        (posterior.compute_mean_gradient(x, cotangents) * direction).sum(1),
        ((upper - lower) * cotangents).sum(1) / 2e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("network", "likelihood", "message"),
    [
        (Perceptron(2, (4,), 2), Categorical(2), "not classes"),
        (Perceptron(2, (4,), 2), Heteroscedastic(), "gaussian likelihood"),
        (Perceptron(2, (4,), 1, "tanh"), Gaussian(), "relu activation"),
        (Perceptron(5, (4,), 1), Gaussian(), "5 inputs"),
    ],
)
def test_unsupported_model_raises_descriptive_error(network, likelihood, message):
    with pytest.raises(ErrbarError, match=message):
        PBP().fit(network, likelihood, sample_curve_rows(20), default_rng(0))


def standardize(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def compute_std_and_coverage(posterior, rows):
    mean, variance = posterior.predict_moments(rows.x)
    std = np.sqrt(variance + posterior.noise_variance)
    return std.mean(), np.mean(abs(rows.y - mean) < 1.645 * std)


@pytest.mark.parametrize("row_count", [30, 60])
def test_small_tables_are_calibrated_for_every_column_order(row_count):
    x, y = map(standardize, load_diabetes(return_X_y=True))
    results = []
    for columns in (np.arange(10), np.arange(10)[::-1], default_rng(0).permutation(10)):
        rows = ArrayData.from_arrays(x[:, columns], y).take_rows(default_rng(1).permutation(len(y)))
        posterior = PBP().fit_table(rows.take_rows(slice(row_count)), ModelConfig(), default_rng(0))
        results.append(compute_std_and_coverage(posterior, rows.take_rows(slice(row_count, None))))
    stds, coverages = np.transpose(results)
    assert stds.max() < 1.1 * stds.min()
    assert ((coverages > 0.8) & (coverages < 0.98)).all()


@pytest.mark.parametrize("seed", range(3))
def test_prior_refinement_does_not_diverge_on_heavy_tailed_rows(seed):
    rng = default_rng(seed)
    x = rng.lognormal(size=(150, 6))
    rows = ArrayData.from_arrays(
        standardize(x), standardize(x[:, 0] + x[:, 1] * rng.normal(size=150))
    )
    posterior = PBP(stochastic_ep=False).fit_table(rows, ModelConfig(), rng)
    assert abs(posterior.mean).max() < 30


def sample_sine_rows(start, stop, row_count, rng):
    """Sample sin(2x) with noise std 0.1, scaled as for a first batch on [0, 1]."""
    x = rng.uniform(start, stop, (row_count, 1))
    return ArrayData.from_arrays(
        (x - 0.5) / 0.3, np.sin(2 * x[:, 0]) + rng.normal(0, 0.1, row_count)
    )


@pytest.mark.parametrize(("batch_size", "is_pickled"), [(300, False), (30, False), (300, True)])
def test_updates_on_shifting_batches_cover_every_range(batch_size, is_pickled):
    rng, width = default_rng(0), batch_size / 300
    posterior = PBP().fit_table(sample_sine_rows(0, 1, 300, rng), ModelConfig(), rng)
    for start in np.arange(1, 3.99, width):
        posterior = pickle.loads(pickle.dumps(posterior)) if is_pickled else posterior
        batch = sample_sine_rows(start, start + width, batch_size, rng)
        posterior = PBP().update(posterior, batch, rng)
    for start in range(4):
        std, coverage = compute_std_and_coverage(
            posterior, sample_sine_rows(start, start + 1, 500, rng)
        )
        assert coverage > 0.75
        assert std < 0.25


def test_files_and_pickles_hold_no_training_rows(tmp_path):
    rows = sample_curve_rows(300)
    posterior = PBP(epochs=2).fit_table(rows, ModelConfig(), default_rng(0))
    write_model_file(tmp_path / "model", posterior, {})
    assert posterior.replay_buffer.rows.row_count == 300
    for content in ((tmp_path / "model").read_bytes(), pickle.dumps(posterior)):
        assert rows.x[0].tobytes() not in content


def test_scaled_posterior_is_consistent_with_its_samples_and_gradient():
    scaler = Scaler(*map(np.array, ([1, -2, 0.5], [2, 1, 3.0], [4, -1.0], [0.5, 2.0])))
    posterior = replace(create_random_posterior((8,)), scaler=scaler)
    x, samples = default_rng(1).normal(size=(5, 3)), posterior.draw_samples(40_000, default_rng(2))
    (mean, variance), outputs = posterior.predict_moments(x), samples.compute_outputs(x)
    np.testing.assert_allclose(outputs.values.mean(0), mean, atol=0.04)
    np.testing.assert_allclose(outputs.values.var(0), variance, rtol=0.05)
    np.testing.assert_allclose(samples.weight_mean, posterior.weight_mean, atol=0.02)
    np.testing.assert_allclose(samples.weight_std, posterior.weight_std, rtol=0.03)
    np.testing.assert_allclose(samples.noise_scale, posterior.noise_scale, rtol=0.1)
    difference = (posterior.predict_moments(x + 1e-6)[0] - mean).sum(1) / 1e-6
    gradient = posterior.compute_mean_gradient(x, np.ones((5, 2)))
    np.testing.assert_allclose(gradient.sum(1), difference, atol=1e-4)
