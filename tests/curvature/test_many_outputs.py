"""Curvature and prediction for many outputs, against dense Jacobians from autograd."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import errbar.torch as ebt
from errbar.backends.torch.linearization import ModuleLinearization
from errbar.curvature import directions, ggn
from errbar.curvature import jacobian as jacobian_module

PAPER = "laplace:preset=paper:prior_precision=2"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def backward_counts(monkeypatch):
    """The number of directions in each call that backpropagates more than one row."""
    counts, backpropagate = [], ModuleLinearization.backpropagate

    def count_directions(self, cotangents):
        counts.extend([len(cotangents)] * (self._row_count > 1))
        return backpropagate(self, cotangents)

    monkeypatch.setattr(ModuleLinearization, "backpropagate", count_directions)
    return counts


def build_dense_model(activation=nn.Tanh):
    net = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), activation(), nn.Conv1d(3, 2, 1)).double()
    return net, torch.randn(10, 2, 4, dtype=torch.float64)


def compute_jacobian(net, x):
    """Return (rows, positions, outputs, weights), in the order of `net.parameters()`."""
    parameters = dict(net.named_parameters())
    parts = torch.func.jacrev(lambda p: torch.func.functional_call(net, p, x))(parameters)
    return torch.cat([part.flatten(3) for part in parts.values()], -1).transpose(1, 2).detach()


@pytest.mark.parametrize("curvature", ["full", "diagonal"])
@pytest.mark.parametrize("subset", ["all", "last-layer"])
def test_position_variances_match_the_dense_jacobian(curvature, subset):
    net, x = build_dense_model()
    y = torch.randn_like(x).masked_fill(torch.rand_like(x) < 0.3, torch.nan)
    posterior = ebt.fit(net, (x, y), f"{PAPER}:noise=0.5:curvature={curvature}", subset=subset)
    jacobian = compute_jacobian(net, x)[..., -8 if subset == "last-layer" else 0 :]
    observed = jacobian[~y.isnan().mT]
    hessian, identity = observed.T @ observed / 0.25, torch.eye(jacobian.shape[-1])
    hessian = hessian if curvature == "full" else hessian * identity
    expected = (jacobian @ torch.linalg.inv(hessian + 2 * identity) * jacobian).sum(-1).mT
    np.testing.assert_allclose(posterior.predict_dist(x).epistemic_std ** 2, expected, rtol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampled_variances_converge_to_the_exact_ones(dtype):
    net, x = build_dense_model(nn.ReLU)
    exact, sampled = (
        ebt.fit(net.to(dtype), (x, x), f"{PAPER}:noise=1:{setting}", random_state=0).predict_dist(x)
        for setting in ("prediction=exact", "prediction=sampled:jvp_count=150")
    )
    np.testing.assert_allclose(sampled.epistemic_std, exact.epistemic_std, rtol=0.2)
    np.testing.assert_allclose(sampled.mean, exact.mean, atol=1e-6)


def test_sampled_prediction_is_stable_and_differentiable(tmp_path):
    net, x = build_dense_model()
    posterior = ebt.fit(net, (x, x.argmax(1)), f"{PAPER}:prediction=sampled")
    posterior.save(tmp_path / "posterior.safetensors")
    loaded, dist = ebt.load(tmp_path / "posterior.safetensors", net), posterior.predict_dist(x)
    np.testing.assert_allclose(loaded.predict_dist(x[3:5]).epistemic, dist.epistemic[3:5], 1e-5)
    probs = posterior(x.requires_grad_()).probs
    np.testing.assert_allclose(probs.detach().mT, dist.probs, atol=1e-6)
    cotangents = torch.randn_like(probs)
    actual = posterior.compute_mean_gradient(x, cotangents.flatten(0, 1).numpy())
    np.testing.assert_allclose(actual, torch.autograd.grad(probs, x, cotangents)[0], atol=1e-6)


def test_random_directions_and_strided_patches_estimate_the_exact_factors(monkeypatch):
    net = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 4, 1))
    x = torch.randn(600, 1, 4, 4)
    data, method = (x, net(x).argmax(1)), f"{PAPER}:prediction=exact"
    monkeypatch.setattr(directions, "NEGLIGIBLE_COST", 0)
    estimated = ebt.fit(net, data, method, random_state=0).predict_dist(x[:4]).epistemic
    monkeypatch.setattr(directions, "NEGLIGIBLE_COST", np.inf)
    monkeypatch.setattr(ggn, "MAX_INPUT_STRIDE", 1)
    exact = ebt.fit(net, data, method, random_state=0).predict_dist(x[:4]).epistemic
    assert not np.allclose(estimated, exact, rtol=1e-3)
    np.testing.assert_allclose(estimated, exact, rtol=0.15)


def test_segmentation_needs_one_backward_pass(backward_counts):
    net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 5, 1))
    x = torch.randn(8, 1, 24, 24)
    dist = ebt.fit(net, (x, net(x).argmax(1)), random_state=0).predict_dist(x)
    assert backward_counts == [1]
    assert (dist.epistemic > 0).all()


@pytest.mark.parametrize("subset", ["last-layer", "all"])
def test_4000_classes_need_few_directions(backward_counts, subset):
    net, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4000)), torch.randn(32, 16)
    posterior = ebt.fit(net, (x, net(x).argmax(1)), subset=subset, random_state=0)
    assert posterior.predict_dist(x).probs.shape == (32, 4000)
    assert sum(backward_counts) < 64


def test_large_head_has_the_exact_diagonal_of_the_output_factor():
    net, x = nn.Linear(3, 1200).double(), torch.randn(2000, 3, dtype=torch.float64)
    posterior = ebt.fit(net, (x, net(x).argmax(1)), PAPER, random_state=0)
    probs, features = net(x).detach().softmax(1), F.pad(x, (0, 1), value=1.0)
    hessians = (probs * (1 - probs)).sum(0)[:, None, None] * (features.T @ features / len(x))
    covariances = torch.linalg.inv(hessians + 2 * torch.eye(4))
    expected = torch.einsum("ri,cij,rj->rc", features[:5], covariances, features[:5])
    actual = posterior.posterior.linearized_network.compute_output_moments(x[:5], joint=False)[1]
    np.testing.assert_allclose(actual, expected, rtol=0.02)
    stds = covariances.diagonal(0, 1, 2).sqrt()
    np.testing.assert_allclose(posterior.moments()["weight"][1], stds[:, :3], rtol=0.02)


def test_lstm_runs_once_for_all_rows(backward_counts):
    class Forecaster(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(2, 32, batch_first=True), nn.Linear(32, 1)

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    x = torch.randn(300, 12, 2)
    posterior = ebt.fit(Forecaster(), (x, x[:, -1, 0]), PAPER, random_state=0)
    assert [block.kind for block in posterior.network.blocks] == ["dense"] * 3
    assert sum(backward_counts) <= 2


class HostReadCounter(TorchFunctionMode):
    """Counts the calls that make the host wait for an accelerator."""

    NAMES = frozenset(["item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__"])
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("curvature", ["kron", "diagonal"])
def test_host_reads_do_not_grow_with_the_chunk_count(monkeypatch, backward_counts, curvature):
    layers = nn.Embedding(5, 4), nn.Conv1d(3, 3, 3, padding=1), nn.LayerNorm(4), nn.Linear(4, 2)
    data = torch.randint(5, (24, 3)), torch.randn(24, 3, 2).log()  # Half of the targets are NaN.
    counts, method = [], f"{PAPER}:noise=1:curvature={curvature}"
    for chunk_size in (24, 2):
        monkeypatch.setattr(jacobian_module, "MAX_CHUNK_SIZE", chunk_size)
        with HostReadCounter() as counter:
            ebt.fit(nn.Sequential(*layers), data, method)
        counts.append(counter.count)
    assert backward_counts.count(6) == 1 + 12  # A chunk has 3 positions of 2 outputs.
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("subset", ["last-layer", "all"])
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_sampled_prediction_on_gpu_matches_cpu(gpu, likelihood, subset):
    net = nn.Sequential(nn.Conv2d(8, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 8, 1))
    x = torch.randn(16, 8, 12, 12)
    y = (x.argmax(1) if likelihood == "categorical" else x).clone()
    y[:, 0] = -100 if likelihood == "categorical" else torch.nan
    allows_tf32, results = torch.backends.cudnn.allow_tf32, []
    for device in ("cpu", gpu):
        posterior = ebt.fit(net.to(device), (x, y), subset=subset, random_state=0)
        dist = posterior.predict_dist(x)
        results.append((dist.epistemic if likelihood == "categorical" else dist.std).mean())
    assert results[1] == pytest.approx(results[0], rel=0.3)
    assert torch.backends.cudnn.allow_tf32 == allows_tf32
    trained = ebt.fit(net, (x, y), "map:epochs=3:batch_size=4", subset=subset, random_state=0)
    assert np.isfinite(trained.predict_dist(x).mean).all()
