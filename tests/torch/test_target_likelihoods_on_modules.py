"""The likelihoods of counts, positive and ordinal targets, on the PyTorch backend."""

import numpy as np
import pytest
from scipy import stats

import errbar

torch = pytest.importorskip("torch")
ebt = pytest.importorskip("errbar.torch")

CASES = {
    "poisson": (1, lambda mean: stats.poisson(mean)),
    "negative-binomial": (1, lambda mean: stats.nbinom(2, 2 / (2 + mean))),
    "gamma": (1, lambda mean: stats.gamma(2, scale=mean / 4)),
    "lognormal": (1, lambda mean: stats.lognorm(0.4, scale=mean)),
    "hurdle": (2, lambda mean: stats.gamma(2, scale=mean / 4)),
    "ordinal": (3, lambda mean: stats.binom(3, mean / (3 + mean), loc=1)),
}


def build_module(output_count):
    """The numba backend has no softplus, so this module runs on the PyTorch backend."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(2, 4), torch.nn.Softplus(), torch.nn.Linear(4, output_count)
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("name", CASES)
def test_module_matches_the_true_log_likelihood_after_saving(name, tmp_path):
    (output_count, simulate), rng = CASES[name], np.random.default_rng(0)
    x = rng.normal(size=(400, 2)).astype(np.float32)
    truth = simulate(np.exp(1 + 0.6 * x[:, 0]))
    y = truth.rvs(random_state=rng)
    is_discrete = y.dtype.kind == "i"
    expected = (truth.logpmf if is_discrete else truth.logpdf)(y)
    if name == "hurdle":
        y[::2], expected[::2] = 0, 0
        expected += np.log(0.5)
    net = build_module(output_count)
    ebt.fit(net, (x, y), "laplace:epochs=40", name, random_state=0).save(tmp_path / "posterior")
    dist = ebt.load(tmp_path / "posterior", net).predict_dist(x)
    assert dist.is_discrete == is_discrete
    assert dist.log_prob(y).mean() > expected.mean() - 0.08
    with pytest.raises(errbar.ErrbarError, match=f"The {name} likelihood needs"):
        ebt.fit(net, (x, y - 5.5), "map", name)


def test_trained_module_gets_its_maximum_likelihood_dispersion():
    net, rng = torch.nn.Linear(1, 1), np.random.default_rng(0)
    net.load_state_dict({"weight": torch.full((1, 1), 0.6), "bias": torch.ones(1)})
    x = rng.normal(size=(1000, 1)).astype(np.float32)
    y = rng.gamma(25, np.exp(1 + 0.6 * x[:, 0]) / 25)
    dist = ebt.fit(net, (x, y), "laplace", "gamma").predict_dist(x[:5])
    np.testing.assert_allclose(dist.aleatoric_std / dist.mean, 0.2, rtol=0.06)


def test_module_targets_have_correlated_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2)).astype(np.float32)
    y = x + rng.multivariate_normal([0, 0], [[1, -0.9], [-0.9, 1]], 400)
    torch.manual_seed(0)
    dist = ebt.fit(torch.nn.Linear(2, 2), (x, y), "laplace:epochs=30").predict_dist(x[:1])
    assert np.corrcoef(dist.sample(2000, 0)[:, 0].T)[0, 1] == pytest.approx(-0.9, abs=0.04)
