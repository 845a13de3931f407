"""The width of a trained regression module's intervals."""

from functools import cache

import numpy as np
import pytest

from errbar.training import error_cap, leave_one_out

torch = pytest.importorskip("torch")
ebt = pytest.importorskip("errbar.torch")
nn = torch.nn


@cache
def train_overfitted_module(input_count=4):
    """Return the module, 200 training rows and 1,000 test rows."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x = torch.randn(1200, input_count)
        y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3] / 2 + 0.2 * torch.randn(1200, 1)
        layers = nn.Linear(input_count, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
        net = nn.Sequential(*layers, nn.Linear(64, 1))
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x[:200]), y[:200]).backward()
        optimizer.step()
    return net, (x[:200], y[:200]), (x[200:], y[200:])


def compute_coverage(posterior, x, y):
    actual = posterior(x)
    return float(((y[:, 0] - actual.mean).abs() < 1.645 * actual.stddev).float().mean())


def test_left_out_predictions_match_explicit_refits_without_the_duplicates():
    rng, counts = np.random.default_rng(0), 1 + np.arange(12) % 3
    features = rng.normal(size=(12, 30))
    y = features[:, :2] + 0.5 * rng.normal(size=(12, 2))
    repeated = features.repeat(counts, 0)
    actual = leave_one_out.KernelRidge(repeated @ repeated.T).predict_left_out(y.repeat(counts, 0))

    def predict_row(penalty, row):
        inputs, targets = (np.delete(array, row, 0) for array in (features, y))
        gram = inputs.T @ inputs + penalty * np.eye(30)
        return features[row] @ np.linalg.solve(gram, inputs.T @ targets)

    penalties = leave_one_out.RIDGE_PENALTIES * np.sum(features**2) / 12
    candidates = [np.array([predict_row(each, row) for row in range(12)]) for each in penalties]
    expected = min(candidates, key=lambda candidate: np.sum((candidate - y) ** 2))
    np.testing.assert_allclose(actual, expected.repeat(counts, 0), atol=1e-6)


def test_ntk_matrix_matches_the_dense_jacobian(monkeypatch):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Embedding(4, 3), nn.Conv1d(5, 2, 2), nn.LayerNorm(2), nn.Flatten()
        net = nn.Sequential(*layers, nn.Linear(4, 2)).double()
        x = torch.randint(4, (12, 5))
        y = net(x).detach() + 0.05 * torch.randn(12, 2)
    grams, ridge_class = [], leave_one_out.KernelRidge
    monkeypatch.setattr(
        error_cap, "KernelRidge", lambda gram: grams.append(gram) or ridge_class(gram)
    )
    batches = list(zip(x.split(5), y.split(5), strict=True))
    posterior = ebt.fit(net, batches, random_state=0).posterior

    network = posterior.network
    theta = network.initialize_weights(np.random.default_rng(0), reinitialize=True)
    steps = 1e-6 * torch.eye(len(theta), dtype=torch.float64)
    j = (
        (network.compute_outputs(theta + steps, x) - network.compute_outputs(theta - steps, x))
        / 2e-6
    ).numpy()
    np.testing.assert_allclose(grams[0], np.einsum("prk,psk->rs", j, j), atol=1e-6)


@pytest.mark.parametrize(
    "settings", ["", ":curvature=diagonal", ":linear_norms=false", ":weights=last-layer"]
)
def test_overfitted_module_intervals_cover_test_rows(settings):
    net, rows, test_rows = train_overfitted_module()
    assert (
        0.8
        < compute_coverage(ebt.fit(net, rows, "laplace" + settings, random_state=0), *test_rows)
        < 0.985
    )


@pytest.mark.parametrize("weights", ["all", "last-layer"])
def test_interpolating_module_intervals_cover_test_rows(weights):
    net, rows, test_rows = train_overfitted_module(input_count=40)
    assert (
        compute_coverage(
            ebt.fit(net, rows, f"laplace:weights={weights}", random_state=0), *test_rows
        )
        > 0.8
    )


def test_cap_uses_a_row_sample_and_is_skipped_below_the_minimum(monkeypatch):
    net, rows, test_rows = train_overfitted_module()
    monkeypatch.setattr(error_cap, "DEFAULT_ROW_COUNT", 150)
    assert 0.8 < compute_coverage(ebt.fit(net, rows, random_state=0), *test_rows) < 0.985
    monkeypatch.setattr(error_cap, "MAX_JACOBIAN_ELEMENTS", 5000)
    assert "error_scale" not in ebt.fit(net, rows, random_state=0).diagnostics


@pytest.mark.parametrize("weights", ["all", "last-layer"])
@pytest.mark.parametrize("setting", ["noise=0.2", "prior_precision=3", "preset=paper"])
def test_explicit_noise_or_prior_or_paper_preset_is_not_rescaled(setting, weights):
    net, rows, _ = train_overfitted_module()
    assert (
        "error_scale" not in ebt.fit(net, rows, f"laplace:{setting}:weights={weights}").diagnostics
    )
