import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn

import errbar
import errbar.torch as ebt
from errbar.errors import ErrbarError


def build_module(output_count):
    layers = (
        nn.Linear(3, 8),
        nn.BatchNorm1d(8),
        nn.Tanh(),
        nn.Dropout(0.2),
        nn.Linear(8, output_count),
    )
    net = nn.Sequential(*layers).double()
    net(torch.randn(10, 3).double())
    return net.eval()


def generate_rows(likelihood, count=40):
    x = 5 + 3 * torch.randn(count, 3).double()
    if likelihood == "categorical":
        return x, x.argmax(1)
    return x, (x[:, :2] > 5).double() if likelihood == "bernoulli" else 100 + 10 * x[:, :2]


FITS = [
    ("laplace", "gaussian", 2),
    ("laplace", "categorical", 3),
    ("dropout:epochs=2:samples=6", "bernoulli", 2),
    ("pvi:epochs=2", "heteroscedastic", 4),
    ("renyi:epochs=2", "student-t", 2),
    ("map:epochs=2", "mixture", 16),
]


@pytest.fixture(scope="module", params=FITS, ids=lambda fit: f"{fit[0].partition(':')[0]}-{fit[1]}")
def fitted(request):
    method, likelihood, output_count = request.param
    torch.manual_seed(0)
    x, y = generate_rows(likelihood)
    return ebt.fit(build_module(output_count), (x, y), method, likelihood, random_state=0), x, y


@pytest.mark.parametrize("calibrated", [False, True])
def test_torch_distribution_matches_predict_dist(fitted, calibrated):
    posterior, x, y = fitted
    posterior = posterior.calibrate(x, y) if calibrated else posterior
    expected = posterior.predict_dist(x.numpy()).log_prob(y.numpy())
    np.testing.assert_allclose(posterior(x).log_prob(y), expected, rtol=1e-5, atol=1e-6)


def test_input_gradients_match_finite_differences_and_autograd(fitted):
    posterior, x, y = fitted
    x = x[:2].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: posterior(x).log_prob(y[:2]), x, fast_mode=True)
    dist = posterior(x)
    mean = dist.probs if hasattr(dist, "probs") else dist.mean
    cotangents = torch.randn_like(mean)
    expected = torch.autograd.grad(mean, x, cotangents)[0]
    actual = posterior.compute_mean_gradient(x.detach(), cotangents.numpy())
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)


def test_load_needs_only_matching_architecture(fitted, tmp_path):
    posterior, x, y = fitted
    posterior, path = posterior.calibrate((x, y)), tmp_path / "posterior.safetensors"
    posterior.save(path)
    output_count = posterior.network.layout.output_count
    loaded, expected = ebt.load(path, build_module(output_count)), posterior.predict_dist(x).mean

    np.testing.assert_array_equal(loaded.predict_dist(x).mean, expected)
    assert torch.equal(loaded.sample_networks(1)[0](x), posterior.sample_networks(1)[0](x))
    float32_posterior = ebt.load(path, build_module(output_count).float())
    np.testing.assert_allclose(float32_posterior.predict_dist(x).mean, expected, rtol=1e-2)
    with pytest.raises(ErrbarError, match=r"another architecture: 4\.bias"):
        ebt.load(path, build_module(output_count + 1))
    with pytest.raises(ErrbarError, match=r"errbar\.torch\.load"):
        errbar.load(path)


def test_predict_dist_rejects_invalid_inputs(fitted):
    posterior, x, _ = fitted
    for invalid_x in (x[:0], x[:, :2], x * torch.nan, "text"):
        with pytest.raises(ErrbarError):
            posterior.predict_dist(invalid_x)


def test_dropout_samples_average_to_prediction():
    x, y = generate_rows("categorical")
    posterior = ebt.fit(build_module(3), (x, y), "dropout:epochs=2:samples=6", random_state=0)
    mean_probs = torch.stack([net(x).softmax(1) for net in posterior.sample_networks(6)]).mean(0)
    torch.testing.assert_close(mean_probs, posterior(x).probs)


def test_lazy_prediction_ignores_later_mutation():
    net, (x, y) = build_module(2), generate_rows("gaussian", 3000)
    posterior = ebt.fit(net, (x, y), subset="last-layer")
    expected, lazy = net(x).detach(), posterior.predict_dist(x)
    nn.init.zeros_(net[0].weight)
    x.zero_()
    np.testing.assert_allclose(lazy.mean, expected, atol=1e-9)


def test_temperature_scaling_corrects_overconfidence():
    x, net = torch.randn(2000, 3), nn.Linear(3, 3)
    y = torch.distributions.Categorical(logits=x).sample()
    net.load_state_dict({"weight": 4 * torch.eye(3), "bias": torch.zeros(3)})
    posterior = ebt.fit(net, (x, y), "laplace:logit_scaling=false").calibrate(x, y)
    assert posterior.calibration.value == pytest.approx(4, rel=0.2)


def test_ensemble_averages_members_of_one_architecture(tmp_path):
    nets, (x, y) = [build_module(3) for _ in range(5)], generate_rows("categorical")
    nets[0].requires_grad_(False)
    ebt.ensemble(nets, (x, y)).save(tmp_path / "file")
    posterior = ebt.load(tmp_path / "file", build_module(3))
    expected = torch.stack([net(x).softmax(1) for net in nets]).mean(0)
    torch.testing.assert_close(posterior(x).probs, expected)

    nets[1][2] = nn.ReLU()
    for others in (nets, [nets[0], build_module(4)]):
        with pytest.raises(ErrbarError, match="same architecture"):
            ebt.ensemble(others, (x, y))


def test_ensemble_estimates_noise_std(train_module):
    x = torch.randn(400, 3)
    y = x[:, :1] + 0.5 * torch.randn(400, 1)
    nets = [train_module(nn.Linear(3, 1), x, y, F.mse_loss, 60, 0.1) for _ in range(2)]
    assert ebt.ensemble(nets, (x, y)).predict_dist(x).std.mean() == pytest.approx(0.5, rel=0.1)


def test_loader_predictions_preserve_order_and_ignore_targets():
    x, y = torch.randn(20, 3), torch.randn(20)
    posterior = ebt.fit(nn.Linear(3, 1), (x, y)).calibrate(x, y)
    expected, data = posterior.predict_dist(x).interval(0.8), torch.utils.data
    records = [{"input": row, "labels": target} for row, target in zip(x, y, strict=True)]
    for rows in (x, data.TensorDataset(x), data.TensorDataset(x, y), records):
        actual = posterior.predict_dist(data.DataLoader(rows, 7)).interval(0.8)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_mixture_targets_are_scaled_separately():
    x = torch.randn(50, 2)
    y = x * torch.tensor([100, 7]) + torch.tensor([1000, -50])
    posterior = ebt.fit(nn.Linear(2, 16), (x, y), "pvi:epochs=1", "mixture")
    np.testing.assert_allclose(posterior.predict_dist(x).mean.mean(0), [1000, -50], rtol=0.2)


@pytest.mark.parametrize("fit_seed", [None, 0])
def test_sample_networks_repeats_only_with_a_seed(fit_seed, tmp_path):
    (x, y), net, path = generate_rows("categorical"), build_module(3), tmp_path / "posterior"
    fitted = ebt.fit(net, (x, y), "laplace", "categorical", random_state=fit_seed)
    fitted.save(path)

    def sample_outputs(posterior, seed=None):
        return posterior.sample_networks(1, seed)[0](x)

    for other in (fitted, ebt.load(path, net)):
        assert torch.equal(sample_outputs(fitted), sample_outputs(other)) == (fit_seed is not None)
        assert torch.equal(sample_outputs(fitted, 1), sample_outputs(other, 1))
