import numpy as np
import pytest
from scipy import stats
from scipy.special import log_expit

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.gaussian import Gaussian
from errbar.methods.mcmc.convergence import compute_effective_sample_size
from errbar.methods.mcmc.langevin import PRIOR_SIGNAL_VARIANCE, Langevin
from errbar.training.priors import HierarchicalPrior


def assert_matches_quadrature(draws, grid, log_mass):
    mass = np.exp(log_mass - log_mass.max())
    mean, square = (np.average(values, axis=0, weights=mass) for values in (grid, grid**2))
    std = np.sqrt(square - mean**2)
    sample_size = compute_effective_sample_size(draws.reshape(4, -1, draws.shape[1]))
    assert sample_size.min() > 300
    assert np.all(abs(draws.mean(axis=0) - mean) < 4 * std / np.sqrt(sample_size))
    assert draws.std(axis=0) == pytest.approx(std, rel=0.1)


def compute_log_prior(network, weights):
    """A Gamma prior on the precision makes a single weight's prior a Student's t."""
    prior = HierarchicalPrior.from_network(network, PRIOR_SIGNAL_VARIANCE)
    return stats.t.logpdf(weights, 2 * prior.shape, scale=np.sqrt(prior.variances)).sum(axis=1)


def build_grid(*axes):
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))


def test_a_linear_model_with_unknown_noise_matches_quadrature():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 1)) + 0.7
    y = 0.8 * x[:, 0] + 0.2 + 0.4 * rng.normal(size=60)
    network = Perceptron(1, (), 1)
    posterior = Langevin(epochs=40_000, draws=300).fit(
        network, Gaussian(), ArrayData.from_arrays(x, y), rng
    )

    grid = build_grid(
        np.linspace(0.4, 1.2, 40), np.linspace(-0.2, 0.7, 40), np.linspace(-1.5, -0.3, 40)
    )
    log_likelihood = stats.norm.logpdf(
        y, grid[:, :1] * x.T + grid[:, 1:2], np.exp(grid[:, 2:])
    ).sum(axis=1)
    assert_matches_quadrature(
        posterior.thetas, grid, log_likelihood + compute_log_prior(network, grid[:, :2])
    )
    assert posterior.diagnostics["r_hat"] < 1.05


def test_weighted_logistic_regression_on_minibatches_matches_quadrature():
    rng = np.random.default_rng(1)
    x, weight = rng.normal(size=(64, 1)), rng.integers(1, 3, 64)
    y = (x[:, 0] + rng.logistic(size=64) > 0.5).astype(float)
    network, method = Perceptron(1, (), 1), Langevin(epochs=30_000, batch_size=32, draws=300)
    posterior = method.fit(network, Bernoulli(), ArrayData.from_arrays(x, y, weight), rng)

    grid = build_grid(*[np.linspace(-4, 4, 161)] * 2)
    log_likelihood = log_expit((2 * y - 1) * (grid[:, :1] * x.T + grid[:, 1:])) @ weight
    assert_matches_quadrature(
        posterior.thetas, grid, log_likelihood + compute_log_prior(network, grid)
    )


def test_chain_recovers_from_an_excessive_step_size_by_restarting():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(300, 2))
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=300)
    method = Langevin(chains=1, epochs=1500, step_size=50)
    posterior = method.fit(Perceptron(2, (30,), 1), Gaussian(), ArrayData.from_arrays(x, y), rng)
    assert posterior.diagnostics["restarts"] > 3
    assert posterior.diagnostics["step_sizes"][0] < 1
    assert np.std(posterior.compute_outputs(x).values.mean(axis=0)[:, 0] - y) < 0.4


@pytest.mark.parametrize("setting", [{"chains": 0}, {"friction": 2}, {"step_size": None}])
def test_invalid_setting_raises_with_its_name(setting):
    with pytest.raises(ErrbarError, match=next(iter(setting))):
        Langevin(**setting)
