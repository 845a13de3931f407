"""The noise of a module whose residuals are far smaller than the targets' std."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn

import errbar.torch as ebt


class LastValueModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, x):
        return x[:, 3:] + self.net(x[:, :3])


def generate_series_rows(count):
    x = torch.randn(count, 4) * torch.tensor([1, 1, 1, 100.0])
    return x, x[:, 3:] + x[:, :1].sin() + x[:, 1:2] + 0.3 * torch.randn(count, 1)


def get_initial_noise_std(net, x, y):
    """Return the noise std after one step of `pvi`, in the units of `y`."""
    posterior = ebt.fit(net, (x, y), f"pvi:epochs=1:batch_size={len(x)}", random_state=0)
    return posterior.predict_dist(x).aleatoric_std.mean()


@pytest.mark.parametrize("method", ["pvi:epochs=30", "langevin:epochs=150:chains=1"])
def test_skip_connection_gives_the_true_noise(train_module, method):
    (x, y), (x_test, _) = generate_series_rows(200), generate_series_rows(200)
    net = train_module(LastValueModel(16), x, y, F.mse_loss)
    dist = ebt.fit(net, (x, y), method, random_state=0).predict_dist(x_test)
    assert dist.aleatoric_std.mean() == pytest.approx(0.3, rel=0.35)
    assert dist.std.mean() < 0.5


@pytest.mark.parametrize("step_count", [0, 400])
def test_skip_connection_bounds_the_noise_of_any_weights(train_module, step_count):
    x, y = generate_series_rows(30)
    net = train_module(LastValueModel(128), x, y, F.mse_loss, step_count)
    assert 0.1 < get_initial_noise_std(net, x, y) < 2


def test_close_fit_starts_at_its_residuals():
    x = torch.randn(200, 2)
    y = x @ torch.tensor([[1.0, 0.5], [-1.0, 0.0]]) + torch.tensor([0.003, 0.1]) * torch.randn(
        200, 2
    )
    net = nn.Linear(2, 2, bias=False)
    net.weight.data = torch.linalg.lstsq(x, y).solution.T
    dist = ebt.fit(net, (x, y), "pvi:epochs=1", random_state=0).predict_dist(x)
    np.testing.assert_allclose(dist.aleatoric_std.mean(0), [0.003, 0.1], rtol=0.2)


def test_interpolating_module_does_not_start_overconfident(train_module):
    x = torch.randn(40, 4)
    y = x[:, :1] + 0.3 * torch.randn(40, 1)
    net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
    train_module(net, x, y, F.mse_loss, 400)
    assert F.mse_loss(net(x), y).sqrt() < 0.05
    assert get_initial_noise_std(net, x, y) > 0.2
