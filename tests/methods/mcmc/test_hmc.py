import numpy as np
import pytest
from scipy import signal, stats
from scipy.special import log_expit

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.gaussian import Gaussian
from errbar.methods.base import ModelConfig
from errbar.methods.mcmc.adaptation import DualAveraging, pool_hidden_units
from errbar.methods.mcmc.convergence import (
    compute_effective_sample_size,
    compute_prediction_r_hat,
    compute_r_hat,
    summarize_chains,
)
from errbar.methods.mcmc.hmc import HMC, LinearHMC
from errbar.methods.registry import resolve_method
from errbar.tabular.model import TableModel
from errbar.training.priors import HierarchicalPrior


def assert_within_monte_carlo_error(draws, mean, std, chains=4):
    sample_size = compute_effective_sample_size(draws.reshape(chains, -1, draws.shape[1]))
    assert sample_size.min() > 300
    assert np.all(abs(draws.mean(axis=0) - mean) < 4 * std / np.sqrt(sample_size))
    assert draws.std(axis=0) == pytest.approx(std, rel=0.08)


@pytest.mark.parametrize(
    ("method_class", "row_count"), [(HMC, 15), (LinearHMC, 15), (LinearHMC, 600)]
)
def test_linear_model_matches_the_exact_posterior_with_marginalized_noise(method_class, row_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 2)) @ [[1, 0.9], [0, 0.4]]
    y = x @ [0.8, -0.3] + 0.2 + 0.4 * rng.normal(size=row_count)
    method = method_class(samples=800, draws=3200, prior_std=0.5)
    posterior = method.fit_table(
        ArrayData.from_arrays(x, y), ModelConfig(hidden_layer_sizes=()), rng
    )

    design, log_mass, first_moments, second_moments = (
        np.column_stack([x, np.ones(row_count)]),
        [],
        [],
        [],
    )
    for raw in np.linspace(-2.5, 0.9, 400):
        variance = np.exp(2 * raw)
        covariance = np.linalg.inv(design.T @ design / variance + 4 * np.eye(3))
        projection = design.T @ y / variance
        mean = covariance @ projection
        log_evidence = np.linalg.slogdet(covariance)[1] + projection @ mean - y @ y / variance
        log_mass.append(0.5 * log_evidence - row_count * raw + stats.norm.logpdf(raw, 0, 10))
        first_moments.append([*mean, raw])
        second_moments.append([*(mean**2 + np.diag(covariance)), raw**2])
    mass = np.exp(log_mass - np.max(log_mass))
    mean, square = (
        np.average(values, axis=0, weights=mass) for values in (first_moments, second_moments)
    )
    assert_within_monte_carlo_error(posterior.thetas, mean, np.sqrt(square - mean**2))
    assert posterior.diagnostics["r_hat"] < 1.02
    assert posterior.diagnostics["divergences"] <= 3


def test_inferred_prior_scales_and_row_weights_match_quadrature():
    """A Gamma prior on the precision makes a single weight's prior a Student's t."""
    rng = np.random.default_rng(1)
    x, weight = rng.normal(size=(25, 1)), rng.integers(1, 3, 25)
    y = (x[:, 0] + rng.logistic(size=25) > 0.5).astype(float)
    network = Perceptron(1, (), 1)
    method = HMC(samples=1000, draws=4000, leapfrog_steps=5)
    posterior = method.fit(network, Bernoulli(), ArrayData.from_arrays(x, y, weight), rng)

    grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 241)] * 2), axis=-1).reshape(-1, 2)
    logits = grid[:, :1] * x.T + grid[:, 1:]
    prior = HierarchicalPrior.from_network(network)
    log_prior = stats.t.logpdf(grid, 2 * prior.shape, scale=np.sqrt(prior.variances))
    log_mass = log_expit((2 * y - 1) * logits) @ weight + log_prior.sum(axis=1)
    mass = np.exp(log_mass - log_mass.max())
    mean, square = (np.average(values, axis=0, weights=mass) for values in (grid, grid**2))
    assert_within_monte_carlo_error(posterior.thetas, mean, np.sqrt(square - mean**2))


def test_linear_hmc_mixes_on_collinear_columns_and_ignores_hidden_layers():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(500, 1)) + 0.003 * rng.normal(size=(500, 6))
    rows = ArrayData.from_arrays(x, x[:, 0] + 0.01 * rng.normal(size=500))
    posterior = LinearHMC().fit_table(rows, ModelConfig(hidden_layer_sizes=(64, 64)), rng)
    assert posterior.network.hidden_sizes == ()
    assert posterior.diagnostics["r_hat"] < 1.1
    assert Gaussian().to_scale(posterior.thetas[:, -1]).mean() == pytest.approx(0.01, rel=0.15)


def test_convergence_failure_is_detected_and_logged(caplog):
    rng = np.random.default_rng(3)
    x = rng.uniform(-2, 2, (200, 2))
    rows = ArrayData.from_arrays(x, np.sin(3 * x[:, 0]) * x[:, 1] + 0.01 * rng.normal(size=200))
    method = resolve_method("hmc:warmup=20:samples=40:leapfrog_steps=2:draws=12")
    posterior = method.fit_table(rows, ModelConfig(hidden_layer_sizes=(10,)), rng)
    assert len(posterior.thetas) == 12
    assert posterior.diagnostics["r_hat"] > 1.5
    assert posterior.diagnostics["effective_sample_size"] < 20
    assert "Raise warmup=20, samples=40 and leapfrog_steps=2" in caplog.text
    with pytest.raises(ErrbarError, match="raise draws"):
        compute_prediction_r_hat(posterior, x)


@pytest.mark.parametrize("prior_std", [None, 1.0])
def test_chains_of_a_relu_network_agree_on_new_inputs(prior_std, caplog):
    rng = np.random.default_rng(4)
    x, x_test = rng.normal(size=(2, 60, 2))
    rows = ArrayData.from_arrays(x, np.tanh(2 * x[:, 0]) + 0.4 * rng.normal(size=60))
    method = HMC(warmup=100, samples=300, leapfrog_steps=60, prior_std=prior_std)
    posterior = method.fit(Perceptron(2, (10,), 1), Gaussian(), rows, rng)
    r_hat = compute_prediction_r_hat(posterior, x_test)
    assert r_hat.shape == (60, 1)
    assert np.median(r_hat) < 1.05
    assert posterior.diagnostics["median_r_hat"] < 1.05
    assert posterior.diagnostics["median_effective_sample_size"] > 200
    assert "converged" not in caplog.text

    posterior.thetas[:50, -2] += 1  # The output bias of the first chain.
    assert compute_prediction_r_hat(posterior, x_test).min() > 1.1


def test_tuned_trajectory_length_is_proportional_to_the_slowest_period():
    """Correlated inputs leave a direction whose period under a diagonal mass is far longer."""
    rng = np.random.default_rng(5)
    lengths = []
    for independent_std in (1.0, 0.05):
        x = rng.normal(size=(100, 1)) + independent_std * rng.normal(size=(100, 4))
        rows = ArrayData.from_arrays(x, x[:, 0] + rng.normal(size=100))
        method = HMC(chains=2, warmup=150, samples=4, prior_std=10.0, noise=1.0)
        posterior = method.fit(Perceptron(4, (), 1), Gaussian(), rows, rng)
        lengths.append(posterior.diagnostics["leapfrog_steps"])
    assert lengths[0] <= 8
    assert lengths[1] >= 12


@pytest.mark.parametrize("initial_step_size", [1e-3, 0.5])
def test_dual_averaging_finds_the_step_size_of_the_target_acceptance(initial_step_size):
    adapter = DualAveraging(initial_step_size, target_acceptance=0.8)
    for _ in range(500):
        adapter.update_step_size(np.exp(-((adapter.step_size / 0.1) ** 2)))
    assert adapter.averaged_step_size == pytest.approx(0.1 * np.sqrt(-np.log(0.8)), rel=0.15)


def test_curvature_is_pooled_over_hidden_units_only():
    hidden_layer, output_layer, noise = [1, 10, 3, 20], [4, 8, 7], [9]
    values = np.array(hidden_layer + output_layer + noise, float)
    assert pool_hidden_units(Perceptron(1, (2,), 1), values).tolist() == [2, 15, 2, 15, 6, 6, 7, 9]


def test_default_run_is_shorter_where_gradients_are_costly():
    network = Perceptron(13, (50,), 1)
    small, large = (HMC().choose_lengths(network, row_count) for row_count in (500, 500_000))
    assert small.samples > 500
    assert small.leapfrog_steps > 300
    assert (large.warmup + large.samples) * large.leapfrog_steps < 10_000


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.5, 0.9])
def test_effective_sample_size_matches_ar1_theory(correlation):
    noise = np.random.default_rng(0).normal(size=(4, 3000, 6))
    draws = signal.lfilter([1], [1, -correlation], noise, axis=1)
    expected = 12_000 * (1 - correlation) / (1 + correlation)
    assert compute_effective_sample_size(draws).mean() == pytest.approx(expected, rel=0.1)
    assert compute_r_hat(draws).max() < 1.02


def test_r_hat_detects_location_scale_and_trend_differences():
    draws = np.random.default_rng(0).normal(size=(4, 500, 3))
    draws[0, :, 0] += 2
    draws[0, :, 1] *= 5
    draws[:, :, 2] += np.linspace(0, 3, 500)
    assert compute_r_hat(draws).min() > 1.1
    assert summarize_chains(np.ones((2, 10, 1)))["r_hat"] == pytest.approx(1)
    assert summarize_chains(draws[:, :3]) == {}


@pytest.mark.parametrize(
    "setting",
    [
        "chains=0",
        "chains=none",
        "warmup=1.5",
        "prior_std=-1",
        "noise=0",
        "target_acceptance=1",
        "smoothing=yes",
    ],
)
def test_invalid_setting_raises_with_its_name(setting):
    with pytest.raises(ErrbarError, match=setting.split("=")[0]):
        resolve_method(f"hmc:{setting}")


def test_low_noise_density_has_no_gaps_between_samples():
    x = np.linspace(-1, 1, 30)[:, None]
    method = "hmc:warmup=150:samples=150:leapfrog_steps=500"
    model = TableModel.fit(x, np.sin(3 * x[:, 0]), method=method, hidden_layer_sizes=(10,))
    dist = model.predict_dist([[1.3]])
    assert dist.epistemic_std > 5 * dist.aleatoric_std
    grid = np.linspace(*np.ravel(dist.interval(0.98)), 200)
    log_probs = np.ravel([dist.log_prob(value) for value in grid])
    assert np.ptp(log_probs) < 5


@pytest.mark.parametrize(
    ("settings", "is_smoothed"),
    [
        ({}, True),
        ({"smoothing": False}, False),
        ({"prior_std": 1.0}, False),
        ({"prior_std": 1.0, "smoothing": True}, True),
    ],
)
def test_smoothing_is_off_by_default_with_a_fixed_prior(settings, is_smoothed):
    rng = np.random.default_rng(6)
    x = rng.normal(size=(30, 1))
    method = HMC(chains=2, warmup=20, samples=10, leapfrog_steps=4, **settings)
    config = ModelConfig(hidden_layer_sizes=(5,))
    posterior = method.fit_table(ArrayData.from_arrays(x, np.sin(x)), config, rng)
    plain = posterior.network.compute_outputs(posterior.thetas, x)
    assert np.array_equal(posterior.compute_outputs(x).values, plain) != is_smoothed
    assert len(posterior.history["epoch"]) == 30
