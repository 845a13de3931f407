"""Modules that are not a fixed sequence of standard layers."""

import threading

import numpy as np
import pytest

from errbar import ErrbarError, Laplace

torch = pytest.importorskip("torch")
ebt = pytest.importorskip("errbar.torch")
nn, F = torch.nn, torch.nn.functional


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 1) for _ in range(2))

    def forward(self, x):
        outputs = x.new_zeros(len(x), 1)
        for expert, rows in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if rows.any():
                outputs[rows] = expert(x[rows])
        return outputs


@pytest.mark.parametrize("subset", ["all", "experts.0"])
def test_routed_experts_match_exact_posterior(subset):
    x = torch.randn(30, 2)
    x[:5, 0] = x[:5, 0].abs()
    method = Laplace(curvature="full", noise=1.0, prior_precision=1.0)
    posterior = ebt.fit(Experts(), (x, x[:, 1]), method, subset=subset)
    masks = [x[:, :1] > 0, x[:, :1] <= 0][: 2 if subset == "all" else 1]
    jacobian = torch.cat([F.pad(x, (0, 1), value=1.0) * mask for mask in masks], 1)
    covariance = torch.linalg.inv(jacobian.T @ jacobian + torch.eye(jacobian.shape[1]))
    expected = (jacobian @ covariance * jacobian).sum(1).sqrt()
    np.testing.assert_allclose(posterior.predict_dist(x).epistemic_std, expected, atol=1e-4)


def test_routing_absent_from_training_data_raises():
    x = torch.rand(30, 2)
    posterior = ebt.fit(Experts(), (x, x[:, 1]))
    with pytest.raises(ErrbarError, match="some inputs only"):
        posterior.predict_dist(x - 0.5)


def test_ensemble_members_do_not_inherit_batch_norm_statistics(train_module):
    x = 200 + 50 * torch.randn(200, 2)
    y = (x[:, :1] - 200).abs() / 50
    net = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    train_module(net, x, y, F.mse_loss, step_count=60)
    method = "ensemble:members=1:epochs=40:learning_rate=0.03"
    posterior = ebt.fit(net, (x, y), method, random_state=0)
    assert np.std(posterior.predict_dist(x).mean - y[:, 0].numpy()) < 0.4 * y.std()

    head_only = ebt.fit(net, (x, y), "ensemble:members=1:epochs=1", subset="last-layer")
    assert torch.equal(head_only.sample_networks(1)[0][1].running_var, net[1].running_var)


def test_compiled_module_is_unwrapped():
    class Compiled(nn.Module):  # A stub for torch.compile, which takes seconds to import.
        def __init__(self, module):
            super().__init__()
            self._orig_mod = module

    x = torch.randn(20, 2)
    posterior = ebt.fit(Compiled(nn.Linear(2, 1)), (x, x[:, 0]))
    assert list(posterior.moments()) == ["weight", "bias"]


def test_cached_tensors_are_copied_and_uncopyable_attributes_raise():
    x, net = torch.randn(20, 2), nn.Linear(2, 1)
    net.activations = {"last": [net(x)]}
    assert ebt.fit(net, (x, x[:, 0])).predict_dist(x).std.shape == (20,)
    net.lock = threading.Lock()
    with pytest.raises(ErrbarError, match=r"cannot be copied.*lock"):
        ebt.fit(net, (x, x[:, 0]))


@pytest.mark.parametrize("subset", ["all", "last-layer"])
def test_chunked_laplace_matches_unchunked(subset, monkeypatch):
    net = nn.Sequential(nn.Conv1d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(24, 3)).double()
    x, y, batch_sizes = torch.randn(40, 1, 8).double(), torch.arange(40) % 3, []
    net.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))

    def compute_results():
        posterior = ebt.fit(net, (x, y), subset=subset, random_state=0)
        return posterior.predict_dist(x).probs, posterior.compute_mean_gradient(x, np.eye(3)[y])

    unchunked = compute_results()
    batch_sizes.clear()
    monkeypatch.setattr("errbar.backends.torch.flat.FlatModule.chunk_size", 7)
    for actual, expected in zip(compute_results(), unchunked, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-8)
    assert max(batch_sizes) < 20
