"""The compiled paths of prediction, compared with their numpy forms and with scipy."""

import numpy as np
import pytest
import scoringrules
from scipy import stats

from errbar.likelihoods.mixture import Mixture
from errbar.predictive.mixtures import Mixtures


def build_mixtures(component_count, row_count):
    """Return mixtures whose components' scales span five orders of magnitude."""
    rng, shape = np.random.default_rng(0), (row_count, 1, component_count, 1)
    weight = rng.dirichlet(np.ones(component_count), row_count).reshape(shape)
    return Mixtures(100 + rng.normal(size=shape), rng.lognormal(-2, 2, shape), weight, None, None)


def test_compiled_mixture_components_match_numpy():
    likelihood = Mixture(target_count=2, component_count=4)
    outputs = np.random.default_rng(0).normal(0, 4, (19, 5, likelihood.output_count))
    compiled = likelihood.compute_components(outputs, np.zeros((19, 0)))
    expected = likelihood.compute_components(outputs[None], np.zeros((19, 0)))  # Four axes: numpy.
    for index in range(3):
        np.testing.assert_allclose(compiled[index], expected[index][0], rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("component_count", [1, 7, 360])
def test_quantile_takes_one_probability_per_mixture(component_count):
    probability = np.array([1e-200, 1e-9, *np.linspace(0.001, 0.999, 200)])[:, None]
    mixtures = build_mixtures(component_count, len(probability))
    quantile = mixtures.compute_quantile(probability)[..., None, None]
    cdf = mixtures.average_components(stats.norm.cdf(quantile, mixtures.location, mixtures.scale))
    np.testing.assert_allclose(cdf, probability, rtol=1e-7)


@pytest.mark.parametrize("component_count", [2, 360, 700])
def test_half_mean_difference_matches_scoringrules(component_count):
    mixtures = build_mixtures(component_count, 3)
    arrays = (each[:, 0, :, 0] for each in (mixtures.location, mixtures.scale, mixtures.weight))
    crps = scoringrules.crps_mixnorm(np.full(3, 100.0), *arrays, backend="numpy")
    distance = mixtures.evaluate(np.full((1, 3, 1), 100.0))[1].ravel()
    difference = mixtures.compute_half_mean_difference().ravel()
    np.testing.assert_allclose(difference, distance - crps, rtol=5e-7)
