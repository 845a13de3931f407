"""SWAG against the paper's formulas and the stationary distribution of SGD."""

import numpy as np
import pytest

from errbar import SWAG
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import DivergedError, ErrbarError
from errbar.likelihoods.gaussian import Gaussian
from errbar.methods.swag.moments import IterateMoments, LowRankGaussian

ROW_COUNT, NOISE = 4000, 0.5


def fit_linear_model(**settings):
    """Return the posterior, and the least-squares weights."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, 7))
    y = x @ rng.normal(0, 0.3, 7) + NOISE * rng.normal(size=ROW_COUNT)
    data, design = ArrayData.from_arrays(x, y), np.column_stack([x, np.ones(ROW_COUNT)])
    method = SWAG(**{"epochs": 200, "batch_size": 4, "collection_fraction": 0.93} | settings)
    return method.fit(Perceptron(7, (), 1), Gaussian(), data, rng), np.linalg.lstsq(design, y)[0]


def test_samples_have_the_covariance_of_the_paper():
    rng = np.random.default_rng(0)
    iterates = 100 + rng.normal(size=(12, 3)) @ rng.normal(size=(3, 3))
    network = Perceptron(1, (), 1, dtype="float64")
    moments = IterateMoments(iterates[0], rank=5)
    for iterate in iterates:
        moments.add_iterate(iterate)
    std, factor = moments.compute_factors(0.5)
    posterior = LowRankGaussian(network, Gaussian(), moments.mean, std, 30, 0, factor=factor)

    deviations = (iterates - iterates.cumsum(0) / np.arange(1, 13)[:, None])[-5:]
    expected = (np.diag(iterates.var(0)) + deviations.T @ deviations / 4) / 2
    thetas = posterior.draw_samples(100_000, rng).thetas
    assert thetas.mean(0) == pytest.approx(iterates.mean(0))
    assert np.cov(thetas.T) == pytest.approx(expected, abs=0.02 * expected.max())
    assert posterior.compute_moments()[1] == pytest.approx(np.sqrt(expected.diagonal()))


def test_linear_model_has_the_stationary_variance_of_sgd():
    # If the gradient covariance is the Hessian, it is rate / (2 · batch size · (1 − momentum)).
    posterior, solution = fit_linear_model(collection_rate=1e-3, rank=150)
    variance = 1e-3 / (2 * 4 * 0.1)
    assert np.mean(posterior.weight_std**2) == pytest.approx(variance, rel=0.12)
    assert posterior.weight_mean == pytest.approx(solution, abs=0.25 * np.sqrt(variance))


def test_default_rate_gives_a_linear_model_the_order_of_its_posterior_variance():
    posterior, _ = fit_linear_model(batch_size=64)
    ratio = np.mean(posterior.weight_std**2) / (NOISE**2 / ROW_COUNT)
    assert 0.05 < ratio < 1


def test_explicit_rate_that_diverges_raises():
    with pytest.raises(DivergedError, match="collection_rate"):
        fit_linear_model(epochs=8, collection_rate=100.0)


@pytest.mark.parametrize("settings", [{"rank": 1}, {"collection_fraction": 1}, {"scale": 0}])
def test_invalid_setting_is_named(settings):
    with pytest.raises(ErrbarError, match=f"swag: {next(iter(settings))} must be"):
        SWAG(**settings)
