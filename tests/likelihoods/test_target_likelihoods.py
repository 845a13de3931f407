"""The likelihoods of counts, positive, ordinal and censored targets, against scipy and autograd."""

import numpy as np
import pytest
from scipy import special, stats

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.likelihoods.gamma import Gamma
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.hurdle import Hurdle
from errbar.likelihoods.lognormal import LogNormal
from errbar.likelihoods.mixture import Mixture
from errbar.likelihoods.negative_binomial import NegativeBinomial
from errbar.likelihoods.ordinal import Ordinal
from errbar.likelihoods.poisson import Poisson
from errbar.likelihoods.student_t import StudentT
from errbar.training.gradient import FullBatchGradient

ROW_COUNT = 37
RNG = np.random.default_rng(0)
REAL, POSITIVE = RNG.normal(size=(ROW_COUNT, 2)), RNG.gamma(1.0, size=(ROW_COUNT, 2))
COUNTS, CODES = RNG.poisson(3, (ROW_COUNT, 2)), RNG.integers(-1, 2, (ROW_COUNT, 2))
IS_POSITIVE = RNG.random((ROW_COUNT, 1)) < 0.6
LINK = {"offsets": (0.3, -0.2), "knots": (0.2, 5.0)}
CASES = {
    "poisson": (Poisson(2, **LINK), COUNTS),
    "poisson-exposure": (Poisson(2, **LINK), np.hstack([COUNTS, REAL[:, :1]])),
    "negative-binomial": (NegativeBinomial(2, **LINK), np.hstack([COUNTS, REAL[:, :1]])),
    "gamma": (Gamma(2, **LINK), POSITIVE),
    "lognormal": (LogNormal(2, (0.3, -0.2), (0.5, 2.0)), POSITIVE),
    "ordinal": (
        Ordinal((0.0, 1.0, 3.0, 4.0), (5, 9, 3, 4)),
        RNG.choice([0, 1, 3, 4], (ROW_COUNT, 1)),
    ),
    "gamma-hurdle": (Hurdle(offset=0.4), POSITIVE[:, :1] * IS_POSITIVE),
    "count-hurdle": (Hurdle(NegativeBinomial(minimum=1)), COUNTS[:, :1]),
    "censored-hurdle": (
        Hurdle(Mixture()),
        np.hstack([np.where(IS_POSITIVE, REAL[:, :1], -1e30), abs(CODES[:, :1])]),
    ),
    "censored-gaussian": (Gaussian(2), np.hstack([REAL, CODES])),
    "censored-heteroscedastic": (Heteroscedastic(2), np.hstack([REAL, CODES])),
    "censored-mixture": (Mixture(2), np.hstack([REAL, CODES])),
    "censored-student-t": (StudentT(2), np.hstack([REAL, CODES])),
    "censored-gamma": (Gamma(2, **LINK), np.hstack([POSITIVE, CODES])),
    "censored-lognormal": (LogNormal(2, (0.3, -0.2), (0.5, 2.0)), np.hstack([POSITIVE, CODES])),
}


@pytest.mark.parametrize("name", CASES)
def test_compiled_log_likelihood_and_gradient_match_autograd(name):
    torch = pytest.importorskip("torch")
    (likelihood, y), rng = CASES[name], np.random.default_rng(0)
    network = Perceptron(3, (), likelihood.output_count)
    rows = ArrayData.from_arrays(rng.normal(size=(ROW_COUNT, 3)), y, rng.uniform(0.5, 2, ROW_COUNT))
    theta = np.r_[0.3 * rng.normal(size=network.weight_count), likelihood.initial_noise]
    value, gradient = FullBatchGradient(network, likelihood, rows, rng)(network.asarray(theta))

    leaf = torch.tensor(theta, requires_grad=True)
    x, y, weight = (torch.tensor(array).double() for array in (rows.x, rows.y, rows.weight))
    matrix = network.blocks[0].get_matrix(leaf)
    outputs = x @ matrix[:, :-1].T + matrix[:, -1]
    expected = weight @ likelihood.log_prob(outputs, y, leaf[network.weight_count :])
    expected.backward()
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=2e-4, atol=5e-4)


@pytest.mark.parametrize("raw", [-4.0, -0.5, 3.0])
@pytest.mark.parametrize("cls", [Gaussian, StudentT, Gamma, LogNormal])
def test_censored_log_likelihood_matches_scipy(cls, raw):
    likelihood, output = cls(), 0.3
    noise = np.full(likelihood.noise_parameter_count, raw)
    scale = likelihood.to_scale(noise)[0] + 1e-6 * (cls is Gamma)
    expected = {
        Gaussian: stats.norm(output, scale),
        StudentT: stats.t(scale - 1e-6 + 2.5, output, scale),
        Gamma: stats.gamma(1 / scale, scale=np.exp(output) * scale),
        LogNormal: stats.lognorm(scale, scale=np.exp(output)),
    }[cls]
    y = expected.ppf([1e-8, 0.02, 0.4, 0.5, 0.7, 0.99, 1 - 1e-8])[:, None]
    for code, function in [(0, expected.logpdf), (1, expected.logsf), (-1, expected.logcdf)]:
        actual = likelihood.log_prob(0 * y + output, np.hstack([y, 0 * y + code]), noise)
        np.testing.assert_allclose(actual, function(y)[:, 0], rtol=1e-5, atol=1e-4)


def test_exposure_multiplies_the_mean_of_a_count():
    outputs, exposure, y = REAL[:, :1], POSITIVE[:, :1], COUNTS[:, :1]
    rows, mean = np.hstack([y, np.log(exposure)]), exposure * np.exp(outputs)
    actual = Poisson().log_prob(outputs, rows, np.zeros(0))
    np.testing.assert_allclose(actual, stats.poisson.logpmf(y, mean)[:, 0], atol=1e-8)
    actual = NegativeBinomial().log_prob(outputs, rows, np.log([0.5 - 1e-6]))
    np.testing.assert_allclose(actual, stats.nbinom.logpmf(y, 2, 2 / (2 + mean))[:, 0], atol=1e-8)


@pytest.mark.parametrize(
    ("likelihood", "y", "widths"),
    [
        (Poisson(knots=(0.0,)), np.arange(60.0), 1),
        (NegativeBinomial(), np.arange(60.0), 1),
        (Hurdle(NegativeBinomial(minimum=1), 0.3), np.arange(60.0), 1),
        (CASES["ordinal"][0], np.array([0.0, 1, 3, 4]), 1),
        (Gamma(), np.exp(np.arange(-15, 5, 0.05)), 0.05 * np.exp(np.arange(-15, 5, 0.05))),
        (LogNormal(), np.exp(np.arange(-15, 5, 0.05)), 0.05 * np.exp(np.arange(-15, 5, 0.05))),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_fisher_root_and_mean_gradient_match_finite_differences(likelihood, y, widths):
    count, noise = likelihood.output_count, likelihood.initial_noise
    outputs, steps = np.linspace(0.4, -0.3, count)[None], 1e-6 * np.eye(count)[:, None]

    def compute_log_probs(point):
        return likelihood.log_prob(point + 0 * y[:, None], y[:, None], noise)

    assert special.logsumexp(compute_log_probs(outputs), b=widths) == pytest.approx(0, abs=1e-6)
    scores = (compute_log_probs(outputs + steps) - compute_log_probs(outputs - steps)) / 2e-6
    expected = scores * np.exp(compute_log_probs(outputs)) * widths @ scores.T
    root = likelihood.multiply_fisher_root(outputs, noise, np.eye(count)[:, None])[:, 0]
    np.testing.assert_allclose(root.T @ root, expected, atol=1e-5)
    changes = likelihood.compute_mean(outputs + steps) - likelihood.compute_mean(outputs - steps)
    actual = likelihood.backpropagate_mean(outputs, np.ones((1, 1)))
    np.testing.assert_allclose(actual.ravel(), changes.ravel() / 2e-6, atol=1e-6)
