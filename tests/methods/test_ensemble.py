import numpy as np
import pytest

from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.methods.base import ModelConfig
from errbar.methods.registry import resolve_method
from errbar.tabular.model import TableModel


def fit_posterior(method, x, y, **config):
    return resolve_method(method).fit_table(
        ArrayData.from_arrays(x, y), ModelConfig(**config), np.random.default_rng(0)
    )


def test_anchoring_increases_std_only_outside_the_training_data():
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (120, 1)) * rng.uniform(0.4, 1.5, (120, 1))
    y = np.sin(3.5 * x) + 0.7 * x + 0.15 * rng.normal(size=x.shape)
    grid = np.array([[0.9], [0.0], [2.6]])
    unanchored, anchored = (
        fit_posterior(method, x, y).compute_outputs(grid).values.std(axis=0)[:, 0]
        for method in ("ensemble:anchored=0", "ensemble")
    )
    assert anchored[0] < 0.05
    assert np.all(anchored[1:] > 2 * unanchored[1:])


def test_anchored_members_of_a_linear_model_match_the_closed_form():
    """Each is the ridge solution about its anchor, so their covariance is τ·(H + τ)⁻²."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(12, 2))
    y = x @ [0.3, -0.2] + 0.5 * rng.normal(size=12)
    method = "ensemble:members=201:anchored=200:prior_precision=30:epochs=600"
    posterior = fit_posterior(method, x, y, hidden_layer_sizes=())
    variance = posterior.likelihood.to_scale(posterior.thetas[0, -1:]) ** 2
    design = np.column_stack([x, np.ones(12)])
    inverse = np.linalg.inv(design.T @ design / variance + 30 * np.eye(3))
    assert posterior.weight_mean == pytest.approx(inverse @ design.T @ y / variance, abs=0.025)
    assert posterior.weight_std == pytest.approx(np.diag(30 * inverse @ inverse) ** 0.5, rel=0.15)


@pytest.mark.parametrize(
    "setting", ["members=0", "vary_prior=2", "anchored=6", "anchored=5:preset=paper", "anchored=-1"]
)
def test_invalid_setting_raises_with_its_name(setting):
    with pytest.raises(ErrbarError, match=setting.split("=")[0]):
        resolve_method(f"ensemble:{setting}")


def make_linear_rows():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(30, 2))
    return x, x @ [0.6, -0.4] + 0.5 * rng.normal(size=30)


def test_paper_members_of_a_linear_model_are_the_maximum_likelihood_fit():
    x, y = make_linear_rows()
    method = "ensemble:preset=paper:epochs=500:learning_rate=0.1"
    posterior = fit_posterior(method, x, y, hidden_layer_sizes=(), likelihood="gaussian")
    weights, (rss,), *_ = np.linalg.lstsq(np.column_stack([x, np.ones(30)]), y)
    noise = np.sqrt(rss / 30)
    np.testing.assert_allclose(posterior.thetas, [[*weights, np.log(noise)]] * 5, atol=1e-3)
    expected_loss = np.log(2 * np.pi * np.e * noise**2) / 2
    assert posterior.history["loss"][-1] == pytest.approx(expected_loss, abs=1e-3)


def test_paper_preset_is_heteroscedastic_only_for_regression():
    x, y = make_linear_rows()
    regressor = TableModel.fit(x, y, method="ensemble:preset=paper")
    assert regressor.posterior.likelihood.name == "heteroscedastic"
    classifier = TableModel.fit(x, y > 0, task="classification", method="ensemble:preset=paper")
    assert classifier.posterior.likelihood.name == "categorical"


def test_explicit_settings_override_the_paper_preset():
    method = "ensemble:preset=paper:members=3:anchored=1:epochs=7"
    posterior = fit_posterior(method, *make_linear_rows())
    assert (len(posterior.thetas), posterior.diagnostics["anchored"]) == (3, 1)
    assert posterior.history["epoch"].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_vary_prior_weakens_the_weight_decay_of_later_members():
    x, y = make_linear_rows()
    fixed, varied = (
        np.linalg.norm(fit_posterior(method, x, y).thetas[:, :-1], axis=1)
        for method in ("ensemble:anchored=0:vary_prior=false", "ensemble:anchored=0")
    )
    assert varied[0] == fixed[0]
    assert varied[-1] > 1.05 * fixed[-1]


def test_history_is_the_mean_loss_of_all_members():
    x, y = make_linear_rows()
    posterior = fit_posterior("ensemble:prior_std=0.3", x, y, likelihood="heteroscedastic")
    values, noise, _ = posterior.compute_outputs(x)
    losses = -posterior.likelihood.log_prob(values, y[:, None], noise).mean(axis=1)
    assert list(posterior.history) == ["epoch", "loss"]
    assert posterior.history["loss"][-1] == pytest.approx(losses.mean(), abs=0.01)
