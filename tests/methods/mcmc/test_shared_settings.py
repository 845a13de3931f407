import numpy as np
import pytest
from scipy import stats

import errbar
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.methods.base import ModelConfig
from errbar.methods.mcmc.convergence import compute_effective_sample_size
from errbar.methods.mcmc.history import build_history
from errbar.methods.registry import resolve_method

LINEAR = ModelConfig(hidden_layer_sizes=())


@pytest.mark.parametrize(
    "method",
    [
        "hmc:samples=400:draws=1600",
        "hmc-linear:samples=400:draws=1600",
        "langevin:epochs=60000:draws=400",
    ],
)
def test_fixed_prior_and_noise_give_the_exact_linear_posterior(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 2)) @ [[1, 0.9], [0, 0.4]]
    y = x @ [0.8, -0.3] + 0.6 + 0.4 * rng.normal(size=20)
    settings = resolve_method(f"{method}:noise=0.7").with_prior_std(0.2)
    posterior = settings.fit_table(ArrayData.from_arrays(x, y), LINEAR, rng)

    design = np.column_stack([x, np.ones(20)])
    covariance = np.linalg.inv(design.T @ design / 0.7**2 + np.eye(3) / 0.2**2)
    mean, std = covariance @ design.T @ y / 0.7**2, np.sqrt(np.diag(covariance))
    weights, raw_noise = posterior.thetas[:, :3], posterior.thetas[:, 3]
    chains = weights.reshape(posterior.diagnostics["chains"], -1, 3)
    sample_size = compute_effective_sample_size(chains)
    assert sample_size.min() > 500
    assert np.all(abs(weights.mean(axis=0) - mean) < 4 * std / np.sqrt(sample_size))
    assert np.cov(weights.T) == pytest.approx(covariance, abs=0.15 * covariance.max())
    assert posterior.likelihood.to_scale(raw_noise) == pytest.approx(0.7, rel=1e-5)

    # The expected log-likelihood under a Gaussian posterior has a closed form.
    variances = np.einsum("ij,jk,ik->i", design, covariance, design)
    expected = np.mean(stats.norm.logpdf(y, design @ mean, 0.7) - variances / (2 * 0.7**2))
    assert posterior.history["log_likelihood"][100:].mean() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["hmc", "hmc-linear", "langevin"])
def test_noise_is_rejected_without_a_constant_noise_scale(name):
    x = np.linspace(-1, 1, 20)[:, None]
    with pytest.raises(ErrbarError, match="noise must be None with the heteroscedastic"):
        errbar.BayesianRegressor(f"{name}:noise=0.5", likelihood="heteroscedastic").fit(x, x[:, 0])


@pytest.mark.parametrize(
    ("method", "last_epoch"),
    [
        ("hmc:chains=2:warmup=20:samples=10:leapfrog_steps=4", 30),
        ("langevin:chains=2:epochs=300", 300),
        ("auto:epochs=300", 300),
    ],
)
def test_history_covers_the_run_and_survives_a_model_file(method, last_epoch, tmp_path):
    x = np.random.default_rng(1).normal(size=(40, 2))
    model = errbar.BayesianRegressor(method, n_jobs=1).fit(x, np.sin(x[:, 0]))
    model.save(tmp_path / "model")
    history = errbar.load(tmp_path / "model").posterior_.history
    assert history["epoch"][-1] == last_epoch
    assert np.all(np.diff(history["epoch"]) > 0)
    assert np.isfinite(history["log_likelihood"]).all()
    assert np.array_equal(history["log_likelihood"], model.posterior_.history["log_likelihood"])


def test_history_averages_equal_fractions_of_chains_that_differ_in_length():
    short, long = np.array([[1, 2], [2, 4]]), np.array([[1, 0], [2, 4], [3, 8], [4, 16]])
    history = build_history([short, long], row_count=2)
    assert history["epoch"].tolist() == [1.5, 3]
    assert history["log_likelihood"].tolist() == [1, 4]


@pytest.mark.parametrize(
    "method",
    ["langevin:chains=1:epochs=1500", "hmc:chains=1:warmup=30:samples=20:leapfrog_steps=8"],
)
def test_noise_of_a_residual_module_is_independent_of_the_skipped_input(method):
    torch = pytest.importorskip("torch")
    import errbar.torch as ebt

    class Residual(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def forward(self, x):
            return x[:, 1:] + self.layer(x[:, :1])

    torch.manual_seed(0)
    x = torch.randn(400, 2) * torch.tensor([1, 100.0])
    y = x.sum(dim=1, keepdim=True) + 0.3 * torch.randn(400, 1)
    net = Residual()
    net.layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    posterior = ebt.fit(net, (x[:100], y[:100]), method, random_state=0)
    assert posterior.predict_dist(x[100:]).std.mean() == pytest.approx(0.3, rel=0.25)
