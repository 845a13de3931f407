"""Curvature of weights shared over positions, against dense Jacobians and autograd."""

import numpy as np
import pytest

from errbar.methods.laplace import Laplace

torch = pytest.importorskip("torch")
ebt = pytest.importorskip("errbar.torch")
nn = torch.nn


def build_convolutional():
    layers = nn.Conv1d(2, 3, 2), nn.GroupNorm(1, 3), nn.Tanh(), nn.Conv1d(3, 2, 4), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3)), torch.randn(12, 2, 8, dtype=torch.float64)


def build_sequence_model():
    layers = nn.Embedding(4, 3, padding_idx=0), nn.Linear(3, 2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(10, 3)), torch.randint(4, (12, 5))


def fit_laplace(build, curvature):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net, x = build()
    method = Laplace(curvature=curvature, prior_precision=0.5)
    return ebt.fit(net.double(), (x, torch.arange(12) % 3), method, random_state=0).posterior, x


def compute_jacobian(posterior, x):
    steps = 1e-6 * torch.eye(len(posterior.theta), dtype=torch.float64)
    up, down = (
        posterior.network.compute_outputs(posterior.theta + sign * steps, x) for sign in (1, -1)
    )
    actual = ((up - down) / 2e-6).permute(1, 2, 0)
    return posterior.zero_fixed_rows(actual)


@pytest.mark.parametrize("curvature", ["kron", "diagonal", "full"])
@pytest.mark.parametrize("build", [build_convolutional, build_sequence_model])
def test_curvature_and_covariance_match_the_dense_jacobian(build, curvature):
    posterior, x = fit_laplace(build, curvature)
    j, identity = (
        compute_jacobian(posterior, x),
        torch.eye(len(posterior.theta), dtype=torch.float64),
    )
    root = posterior.precision.multiply_root(identity)
    logits, actual = posterior.linearized_network.compute_output_moments(x, joint=True)
    np.testing.assert_allclose(actual, j @ root.T @ root @ j.mT, atol=1e-7)

    p = logits.softmax(dim=1)
    dense = (j.mT @ (torch.diag_embed(p) - p[:, :, None] * p[:, None]) @ j).sum(dim=0)
    expected = {"full": dense, "diagonal": dense * identity}
    if curvature in expected:
        precision = torch.linalg.inv(root.T @ root)
        np.testing.assert_allclose(precision, expected[curvature] + 0.5 * identity, atol=1e-6)


def test_kronecker_curvature_is_exact_for_independent_positions():
    """Positions count as extra rows, which is exact if their losses are independent and equal."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Flatten()).double()
        x, y = (torch.randn(shape, dtype=torch.float64) for shape in [(12, 2, 6), (12, 8)])
    kron, full = (
        ebt.fit(net, (x, y), Laplace(curvature=curvature, prior_precision=0.5, noise=0.3)).posterior
        for curvature in ("kron", "full")
    )
    np.testing.assert_allclose(kron.compute_outputs(x).variance, full.compute_outputs(x).variance)


@pytest.mark.parametrize("curvature", ["kron", "full"])
def test_mean_gradient_matches_autograd(curvature):
    posterior, x = fit_laplace(build_convolutional, curvature)
    cotangents = x[:, 0, :3].clone()
    mean = posterior.compute_outputs(x.requires_grad_()).values.softmax(dim=-1).mean(dim=0)
    (expected,) = torch.autograd.grad(mean, x, cotangents)
    np.testing.assert_allclose(
        posterior.compute_mean_gradient(x.detach(), cotangents), expected, atol=1e-9
    )
