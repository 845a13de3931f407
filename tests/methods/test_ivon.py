"""IVON against the closed-form posterior of a linear model."""

import numpy as np
import pytest

from errbar import IVON
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.likelihoods.gaussian import Gaussian

NOISE, PRIOR_STD = 0.5, 0.1


def fit_linear_model(**settings):
    """Return the posterior of correlated inputs, and the exact mean and precision matrix."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3)) @ [[1, 0.8, 0], [0, 0.6, 0], [0, 0, 3]]
    y = x @ [0.6, -0.3, 0.1] + 0.2 + NOISE * rng.normal(size=60)
    design = np.column_stack([x, np.ones(60)])
    precision = design.T @ design / NOISE**2 + np.eye(4) / PRIOR_STD**2
    method = IVON(epochs=40_000, hessian_decay=0.9997, noise=NOISE, prior_std=PRIOR_STD, **settings)
    posterior = method.fit(Perceptron(3, (), 1), Gaussian(), ArrayData.from_arrays(x, y), rng)
    return posterior, np.linalg.solve(precision, design.T @ y / NOISE**2), precision


@pytest.mark.parametrize("batch_size", [60, 20])
@pytest.mark.parametrize("factor", [1, 4])
def test_linear_model_converges_to_the_mean_field_optimum(batch_size, factor):
    posterior, mean, precision = fit_linear_model(
        batch_size=batch_size, effective_sample_size=factor * 60
    )
    std = (factor * precision.diagonal()) ** -0.5
    assert posterior.weight_std == pytest.approx(std, rel=0.05)
    assert np.all(abs(posterior.weight_mean - mean) < 0.15 * std)
    assert posterior.noise_scale == pytest.approx([NOISE])


@pytest.mark.parametrize(
    "setting", ["hessian_decay", "clip_radius", "initial_hessian", "effective_sample_size"]
)
def test_invalid_setting_is_named(setting):
    with pytest.raises(ErrbarError, match=f"ivon: {setting} must be"):
        IVON(**{setting: -1.0})
