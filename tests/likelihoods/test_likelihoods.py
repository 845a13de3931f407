"""Each likelihood's formulas, compared with scipy, quadrature and finite differences."""

import numpy as np
import pytest
from scipy import special, stats

from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.mixture import Mixture
from errbar.likelihoods.student_t import StudentT

RNG = np.random.default_rng(0)
Y = RNG.normal(size=(6, 1))
LIKELIHOODS = [
    Gaussian(2),
    Heteroscedastic(2),
    StudentT(2),
    Mixture(2),
    Categorical(3),
    Bernoulli(2),
]


@pytest.mark.parametrize("raw_degrees", [-5.0, 0.5, 40.0])
def test_student_t_log_prob_matches_scipy(raw_degrees):
    likelihood, noise = StudentT(), np.array([-0.3, raw_degrees])
    outputs = RNG.normal(size=(6, 1))
    _, scale, _, degrees = likelihood.compute_components(outputs, noise)
    expected = stats.t.logpdf(Y, degrees.item(), outputs, scale.item())[:, 0]
    np.testing.assert_allclose(likelihood.log_prob(outputs, Y, noise), expected, atol=1e-7)


def test_mixture_density_integrates_to_one_with_expected_mean():
    likelihood, outputs = Mixture(min_noise_std=0.2), RNG.uniform(-1, 1, size=(1, 11))
    grid = np.arange(-60, 60, 0.01)
    masses = 0.01 * np.exp(likelihood.log_prob(outputs, grid[:, None], np.zeros(0)))
    assert masses.sum() == pytest.approx(1)
    assert masses @ grid == pytest.approx(likelihood.compute_mean(outputs).item())


def test_mixture_fisher_root_matches_joint_information_of_target_and_component():
    likelihood, outputs = Mixture(min_noise_std=0.2), RNG.uniform(-1, 1, size=(1, 11))
    grid, directions = np.arange(-60, 60, 0.01)[:, None, None], np.eye(11)[:, None]

    def compute_log_joint(point):
        location, scale, log_weight, _ = likelihood.compute_components(point, np.zeros(0))
        return (stats.norm.logpdf(grid, location, scale) + log_weight).reshape(len(point), -1)

    scores = (
        compute_log_joint(outputs + 1e-6 * directions)
        - compute_log_joint(outputs - 1e-6 * directions)
    ) / 2e-6
    root = likelihood.multiply_fisher_root(outputs, np.zeros(0), directions)[:, 0]
    expected = scores * np.exp(compute_log_joint(outputs)) * 0.01 @ scores.T
    np.testing.assert_allclose(root.T @ root, expected, atol=1e-4)


def test_classification_log_prob_matches_scipy():
    logits, labels = 30 * RNG.normal(size=(6, 3)), RNG.integers(3, size=(6, 1))
    expected = np.take_along_axis(special.log_softmax(logits, axis=1), labels, axis=1)[:, 0]
    actual = Categorical(3).log_prob(logits, labels, np.zeros(0))
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    actual = Bernoulli(3).log_prob(logits, np.ones((6, 3)), np.zeros(0))
    np.testing.assert_allclose(actual, special.log_expit(logits).sum(axis=1), atol=1e-12)


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=lambda value: value.name)
def test_backpropagate_mean_matches_finite_differences(likelihood):
    outputs, direction = RNG.normal(size=(2, 6, likelihood.output_count))
    cotangents = RNG.normal(size=likelihood.compute_mean(outputs).shape)
    derivative = (
        likelihood.compute_mean(outputs + 1e-6 * direction)
        - likelihood.compute_mean(outputs - 1e-6 * direction)
    ) / 2e-6
    grad_outputs = likelihood.backpropagate_mean(outputs, cotangents)
    assert (grad_outputs * direction).sum() == pytest.approx(
        (derivative * cotangents).sum(), abs=1e-6
    )


@pytest.mark.parametrize(
    ("likelihood", "targets", "step"),
    [
        (Gaussian(), np.arange(-8, 8, 0.01), 0.01),
        (Heteroscedastic(), np.arange(-20, 20, 0.01), 0.01),
        (StudentT(), np.arange(-60, 60, 0.01), 0.01),
        (Categorical(3), np.arange(3), 1),
        (Bernoulli(), np.arange(2), 1),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_fisher_root_matches_quadrature(likelihood, targets, step):
    outputs, noise = RNG.uniform(-1, 0.5, (1, likelihood.output_count)), likelihood.initial_noise
    directions = np.eye(likelihood.output_count)[:, None]

    def log_prob(point):
        return likelihood.log_prob(point, targets[:, None], noise)

    scores = (log_prob(outputs + 1e-6 * directions) - log_prob(outputs - 1e-6 * directions)) / 2e-6
    root = likelihood.multiply_fisher_root(outputs, noise, directions)[:, 0]
    expected = scores * np.exp(log_prob(outputs)) * step @ scores.T
    np.testing.assert_allclose(root.T @ root, expected, atol=1e-4)
