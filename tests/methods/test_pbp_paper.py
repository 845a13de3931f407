"""`pbp:preset=paper` against a direct transcription of the paper's equations."""

import numpy as np
import pytest
from numpy.random import default_rng
from scipy.stats import norm

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.likelihoods.gaussian import Gaussian
from errbar.methods.base import ModelConfig
from errbar.methods.pbp import PBP
from errbar.methods.pbp.method import CORRECTIONS


def match_gamma(a, b, residual, variance):
    z, z1, z2 = (norm.pdf(residual, 0, np.sqrt(variance + b / (a + i))) for i in (-1, 0, 1))
    return 1 / (z * z2 / z1**2 * (a + 1) / a - 1), 1 / (z2 / z1 * (a + 1) / b - z1 / z * a / b)


def run_linear_pbp(mean, x, y, row_count):
    """Run 40 passes over `row_count` copies of the row (`x`, `y`), whose order cannot matter."""
    inputs, size = np.append(x, 1) / np.sqrt(len(mean)), len(mean)
    variance, site_precision, site_gamma = (
        np.full(size, 1.2),
        np.full(size, 1 / 1.2),
        np.zeros((size, 2)),
    )
    noise_gamma, weight_gamma, log_zs = (6.0, 6.0), np.array([6.0, 6.0]), []
    for _ in range(40):
        for _ in range(row_count):
            residual, output_variance = y - mean @ inputs, variance @ inputs**2
            total = output_variance + noise_gamma[1] / (noise_gamma[0] - 1)
            log_zs.append(norm.logpdf(residual, 0, np.sqrt(total)))
            g, h = residual / total * inputs, (residual**2 / total - 1) / (2 * total) * inputs**2
            mean, variance = mean + variance * g, variance - variance**2 * (g * g - 2 * h)
            noise_gamma = match_gamma(*noise_gamma, residual, output_variance)
        for i in range(size):
            cavity_variance = 1 / (1 / variance[i] - site_precision[i])
            cavity_mean, (a, b) = (
                cavity_variance * mean[i] / variance[i],
                weight_gamma - site_gamma[i],
            )
            total = cavity_variance + b / (a - 1)
            mean[i] = cavity_mean - cavity_variance * cavity_mean / total
            variance[i] = cavity_variance - cavity_variance**2 / total
            weight_gamma = np.array(match_gamma(a, b, cavity_mean, cavity_variance))
            site_precision[i], site_gamma[i] = (a - 1) / b, weight_gamma - (a, b)
    return mean, variance, noise_gamma, weight_gamma, np.reshape(log_zs, (40, -1)).mean(axis=1)


def test_paper_preset_matches_the_published_equations():
    x, y = np.array([0.4, -1.5]), 2.5
    rows = ArrayData.from_arrays(np.tile(x, (3, 1)), np.full(3, y), dtype="float64")
    network = Perceptron(2, (), 1, dtype="float64")
    posterior = PBP(preset="paper").fit(network, Gaussian(), rows, default_rng(0))
    initial_mean = default_rng(0).standard_normal(3) / np.sqrt(3)
    mean, variance, noise_gamma, (a, b), log_z = run_linear_pbp(initial_mean, x, y, 3)

    np.testing.assert_allclose(posterior.mean * np.sqrt(3), mean, rtol=1e-6)
    np.testing.assert_allclose(posterior.variance * 3, variance, rtol=1e-6)
    np.testing.assert_allclose(posterior.noise_gamma[0], noise_gamma, rtol=1e-6)
    assert posterior.prior_variance == pytest.approx(b / (a - 1), rel=1e-6)
    np.testing.assert_allclose(posterior.history["log_likelihood"], log_z, rtol=1e-6)
    assert posterior.history["epoch"].tolist() == list(range(1, 41))


def make_curve_rows(row_count):
    rng = default_rng(0)
    x = rng.uniform(-1.7, 1.7, (row_count, 2))
    return ArrayData.from_arrays(x, np.sin(3 * x[:, 0]) + 0.05 * rng.normal(size=row_count))


def fit_posterior(row_count, **settings):
    return PBP(**settings).fit_table(make_curve_rows(row_count), ModelConfig(), default_rng(0))


@pytest.mark.parametrize("switch", [*CORRECTIONS, "cross_validation"])
def test_each_switch_changes_the_paper_preset(switch):
    sep_switches = "adf_warmup", "weak_noise_prior", "leverage_correction"
    settings = {"preset": "paper", "epochs": 10, "stochastic_ep": switch in sep_switches}
    plain, corrected = (fit_posterior(60, **settings, **{switch: on}) for on in (False, True))
    assert corrected.noise_variance != pytest.approx(plain.noise_variance, rel=1e-4)
    with pytest.raises(ErrbarError, match=f"{switch} must be true or false"):
        PBP(**{switch: "on"})


def test_presets_differ_only_in_their_settings():
    switches = dict.fromkeys(CORRECTIONS, True)
    explicit = fit_posterior(400, preset="paper", stochastic_ep=True, epochs=100, **switches)
    np.testing.assert_array_equal(explicit.mean, fit_posterior(400).mean)


def test_long_history_is_thinned_and_ends_at_the_predictive_density():
    posterior, rows = fit_posterior(1000, preset="paper", epochs=300), make_curve_rows(1000)
    epochs, log_z = posterior.history.values()
    assert (len(epochs), len(log_z), epochs[0], epochs[-1]) == (200, 200, 1, 300)
    assert log_z[-1] == pytest.approx(
        posterior.compute_log_density(rows.x, rows.y).mean(), abs=0.02
    )
