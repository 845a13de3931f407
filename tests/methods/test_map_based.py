"""MAP-based methods stay calibrated where training residuals underestimate the test error."""

import numpy as np
import pytest

from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.methods.base import ModelConfig
from errbar.methods.dropout import Dropout
from errbar.methods.registry import resolve_method
from errbar.training.optimizer import AdamOptimizer


def make_noisy_split(seed, noise=0.5):
    """Return 150 training rows, which a 64-64 network can interpolate, and 2,000 test rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2150, 10))
    rows = ArrayData.from_arrays(
        x, np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + noise * rng.normal(size=len(x))
    )
    return rows.take_rows(slice(150)), rows.take_rows(slice(150, None))


def fit_posterior(method, rows, **config):
    return resolve_method(method).fit_table(rows, ModelConfig(**config), np.random.default_rng(0))


@pytest.mark.parametrize("method", ["map", "dropout", "dropout:epochs=600"])
def test_predictive_std_matches_test_error(method):
    ratios = []
    for seed in range(3):
        train, test = make_noisy_split(seed)
        values, noise, _ = fit_posterior(
            method, train, hidden_layer_sizes=(64, 64)
        ).compute_outputs(test.x)
        variance = values.var(axis=0).mean() + np.exp(2 * noise[0, 0])
        ratios.append(np.sqrt(variance / np.mean((values.mean(axis=0) - test.y) ** 2)))
    assert 0.75 < np.mean(ratios) < 1.33


@pytest.mark.parametrize("likelihood", ["heteroscedastic", "mixture"])
@pytest.mark.parametrize("method", ["map", "dropout", "laplace"])
def test_input_dependent_noise_does_not_collapse(method, likelihood):
    train, test = make_noisy_split(0)
    posterior = fit_posterior(method, train, likelihood=likelihood).draw_samples(
        50, np.random.default_rng(0)
    )
    baseline = -0.5 * np.log(2 * np.pi * np.e * test.y.var())
    assert posterior.compute_log_density(test.x, test.y).mean() > baseline - 0.2


@pytest.mark.parametrize("method", ["map", "dropout", "laplace"])
def test_explicit_epochs_give_one_run_on_all_rows(method, monkeypatch):
    runs, run_until = set(), AdamOptimizer.run_until

    def record_run(run, step):
        runs.add(run)
        run_until(run, step)

    monkeypatch.setattr(AdamOptimizer, "run_until", record_run)
    fit_posterior(f"{method}:epochs=7:batch_size=50", make_noisy_split(0)[0])
    assert [(run.current_step, len(run.objective.x)) for run in runs] == [(21, 150)]


def test_validation_selects_a_low_dropout_rate_for_noiseless_targets():
    x = np.linspace(-2, 2, 300)[:, None]
    clean = ArrayData.from_arrays(x, np.sin(2 * x))
    assert fit_posterior("dropout", clean).diagnostics["rate"] == 0.01
    explicit = fit_posterior("dropout:rate=0.3:samples=7", clean)
    assert (explicit.diagnostics["rate"], len(explicit.thetas)) == (0.3, 7)


@pytest.mark.parametrize("method", ["map", "dropout", "laplace"])
@pytest.mark.parametrize("row_count", [2, 30])
def test_constant_target_gives_finite_samples(method, row_count):
    x = np.random.default_rng(0).normal(size=(row_count, 2))
    posterior = fit_posterior(method, ArrayData.from_arrays(x, np.zeros(row_count)))
    assert np.isfinite(posterior.draw_samples(5, np.random.default_rng(0)).thetas).all()


@pytest.mark.parametrize("rate", [0, 1, "high"])
def test_invalid_dropout_rate_raises(rate):
    with pytest.raises(ErrbarError, match="rate must be between 0 and 1"):
        Dropout(rate=rate)


@pytest.mark.parametrize("method", ["map", "laplace"])
@pytest.mark.parametrize(("epochs", "length"), [(60, 60), (450, 200)])
def test_history_records_the_loss_and_the_evidence(method, epochs, length):
    rows = make_noisy_split(0)[0]
    posterior = fit_posterior(f"{method}:epochs={epochs}", rows)
    history = posterior.history
    assert {len(values) for values in history.values()} == {length}
    assert history["epoch"][-1] == epochs
    assert history["loss"][0] > history["loss"][-1]
    assert history["log_marginal_likelihood"][-1] == posterior.diagnostics["log_evidence"]


def test_final_loss_is_the_negative_log_likelihood_per_row():
    rows = make_noisy_split(0)[0]
    posterior = fit_posterior("laplace:epochs=310:noise=0.5:prior_std=1", rows)
    residuals = (posterior.compute_outputs(rows.x).values[0] - rows.y) / 0.5
    expected = np.mean(residuals**2) / 2 + np.log(0.5 * np.sqrt(2 * np.pi))
    assert list(posterior.history) == ["epoch", "loss"]
    assert posterior.history["loss"][-1] == pytest.approx(expected, abs=1e-3)
