import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import errbar.torch as ebt
from errbar.errors import ErrbarError


def build_mlp(output_count=1, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(1, 32), activation(), nn.Linear(32, output_count))


def generate_sine_data(count):
    x = 10 * torch.rand(count, 1)
    return x, 5e5 + 1e3 * (x[:, 0].sin() + 0.3 * torch.randn(count))


@pytest.mark.parametrize(
    ("method", "activation"),
    [
        ("pbp", nn.ReLU),
        ("pvi", nn.ReLU),
        ("langevin", nn.SiLU),
        ("map:epochs=60:learning_rate=0.05", nn.GELU),
    ],
)
def test_fit_handles_unscaled_inputs_and_targets(method, activation):
    net, (x, y) = build_mlp(activation=activation), generate_sine_data(1000)
    posterior = ebt.fit(net, generate_sine_data(500), method, random_state=0)
    dist = posterior.predict_dist(x)
    low, high = dist.interval(0.9)
    assert posterior.network.use_numba == (activation is not nn.GELU)
    assert dist.aleatoric_std.mean() == pytest.approx(300, rel=0.25)
    assert 0.85 < ((low < y.numpy()) & (y.numpy() < high)).mean() < 0.95

    sampled = torch.stack([sample(x)[:, 0] for sample in posterior.sample_networks(30)])
    assert abs(sampled.mean(0).detach().numpy() - dist.mean).mean() < 40


@pytest.mark.parametrize("method", ["hmc", "langevin", "renyi", "ensemble"])
def test_methods_recover_linear_model_on_torch_backend(method):
    x = torch.randn(100, 2)
    y = x @ torch.tensor([30.0, -10.0]) + 5 * torch.randn(100)
    settings = {
        "hmc": "chains=1:samples=50:warmup=40:leapfrog_steps=4",
        "langevin": "epochs=250:batch_size=25:chains=1",
        "renyi": "epochs=200:samples=2:learning_rate=0.05",
        "ensemble": "epochs=60:members=2:learning_rate=0.05",
    }[method]
    posterior = ebt.fit(nn.Linear(2, 1, bias=False), (x, y), f"{method}:{settings}", random_state=0)
    assert not posterior.network.use_numba
    exact = torch.linalg.lstsq(x, y[:, None]).solution.T
    torch.testing.assert_close(posterior.moments()["weight"][0], exact, rtol=0, atol=1.0)
    assert posterior.predict_dist(x).aleatoric_std.mean() == pytest.approx(5, rel=0.3)


def test_explicit_prior_and_noise_are_in_module_units():
    x = 7 * torch.randn(30, 3).double()
    y = 40 + x.sum(1) + 2 * torch.randn(30)
    design = F.pad(x, (0, 1), value=1.0)
    covariance = torch.linalg.inv(design.T @ design / 4 + 0.5 * torch.eye(4))
    posterior = ebt.fit(nn.Linear(3, 1).double(), (x, y), "laplace:noise=2:prior_precision=0.5")
    expected = (design @ covariance * design).sum(1) + 4
    torch.testing.assert_close(posterior(x).variance, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(posterior.moments()["bias"][1][0], covariance[3, 3].sqrt())


def test_laplace_preserves_trained_mean_and_log_std():
    net, x = build_mlp(2).double(), torch.randn(200, 1).double()
    with torch.no_grad():
        net[2].bias += torch.tensor([1e4, 6.0])
        mean, log_std = net(x).T
    y = mean + log_std.exp() * torch.randn(200)
    posterior = ebt.fit(net, (x, y), "laplace", "heteroscedastic", random_state=0)
    dist = posterior.predict_dist(x)
    np.testing.assert_allclose(dist.mean, mean, rtol=1e-6)
    assert np.median(dist.aleatoric_std / log_std.exp().numpy()) == pytest.approx(1, abs=0.1)
    for name, value in net.named_parameters():
        torch.testing.assert_close(posterior.moments()[name][0], value)


def test_input_scaling_preserves_pretrained_weights():
    x = 100 + 20 * torch.randn(50, 2).double()
    net = nn.Sequential(nn.Linear(2, 4), nn.Softplus(), nn.Linear(4, 1)).double()
    y = net(x).detach() + 0.01 * torch.randn(50, 1)
    posterior = ebt.fit(net, (x, y), "map:epochs=1:learning_rate=1e-12", random_state=0)
    assert posterior.network.scaling.input_scaling is not None
    torch.testing.assert_close(posterior.sample_networks(1)[0].state_dict(), net.state_dict())


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, ids, mask, labels=None):
        assert labels is None
        return SimpleNamespace(logits=self.head((self.embed(ids) * mask[..., None]).sum(1)))


def test_dict_tuple_and_loader_inputs_give_equal_posteriors():
    net, ids, mask = TextClassifier(), torch.randint(9, (40, 5)), torch.randint(2, (40, 5))
    y = torch.randint(3, (40,))
    records = [{"ids": i, "mask": m, "labels": c} for i, m, c in zip(ids, mask, y, strict=True)]
    forms = ({"ids": ids, "mask": mask}, y), (ids, mask, y), DataLoader(records, 16, shuffle=True)
    stds = [ebt.fit(net, data, random_state=0).moments()["embed.weight"][1] for data in forms]
    torch.testing.assert_close(stds[1:], stds[:-1], rtol=1e-3, atol=0)
    posterior = ebt.fit(net, forms[2], "pvi:epochs=2", random_state=0)
    assert posterior.predict_dist({"ids": ids, "mask": mask}).probs.shape == (40, 3)


@pytest.mark.parametrize(
    ("options", "fixed"),
    [
        ({"subset": "last-layer"}, ["0.weight", "0.bias"]),
        ({"method": "laplace:weights=last-layer"}, ["0.weight", "0.bias"]),
        ({"subset": ["0", "2.bias"], "method": "pvi:epochs=2"}, ["2.weight"]),
    ],
)
def test_parameters_outside_subset_stay_fixed(options, fixed):
    net = build_mlp()
    posterior = ebt.fit(net, (torch.randn(30, 1), torch.randn(30)), **options)
    sampled = posterior.sample_networks(1)[0]
    assert posterior.fixed_parameters == fixed
    for name, value in net.named_parameters():
        assert torch.equal(sampled.get_parameter(name), value) == (name in fixed)


def test_seed_makes_shuffled_loader_fit_reproducible():
    net, rows = build_mlp(activation=nn.GELU), list(zip(*generate_sine_data(40), strict=True))
    means = []
    for seed in (1, 1, 2):
        torch.rand(3)
        with torch.inference_mode():
            posterior = ebt.fit(net, DataLoader(rows, 8, True), "pvi:epochs=2", random_state=seed)
            means.append(posterior(torch.ones(1, 1)).mean.item())
    assert means[0] == means[1] != means[2]


def test_laplace_warns_about_untrained_module(caplog):
    with caplog.at_level(logging.WARNING):
        ebt.fit(build_mlp(), generate_sine_data(30))
    assert "laplace:epochs=N" in caplog.text


X, Y, LABELS = torch.linspace(-1, 1, 12)[:, None], torch.linspace(0, 5, 12), torch.arange(12) % 3
INVALID_CASES = [
    (lambda: build_mlp(activation=nn.Tanh), (X, Y), {"method": "pbp"}, "Linear layers with biases"),
    (build_mlp, (X, Y), {"method": "hmc-linear"}, "builds its own network"),
    (build_mlp, (X, Y), {"likelihood": "cauchy"}, "Unknown likelihood"),
    (build_mlp, (X, Y), {"likelihood": "heteroscedastic"}, "needs 2 output"),
    (build_mlp, (X, Y), {"likelihood": "bernoulli"}, "numbers from 0 to 1"),
    (build_mlp, (X, Y), {"subset": "fc"}, "named 'fc'"),
    (build_mlp, (X, Y), {"distributed": True}, "process group"),
    (build_mlp, (X, Y), {"method": "laplace:curvature=full:max_memory=1e-6"}, "GiB"),
    (build_mlp, (X, Y[:5]), {}, "12 rows"),
    (build_mlp, (X[:1], Y[:1]), {}, "at least two rows"),
    (build_mlp, (X, Y.log()), {}, "targets contain infinite"),
    (build_mlp, (X.flip(0).log(), Y), {}, "inputs contain NaN"),
    (build_mlp, (X.repeat(1, 2), Y), {}, "failed on these inputs"),
    (build_mlp, (X, np.array(["a"] * 12)), {}, "must be a numeric"),
    (build_mlp, X, {}, "DataLoader or an"),
    (build_mlp, iter([(X, Y)]), {}, "not an iterator"),
    (lambda: build_mlp(2), (X, Y), {}, "set likelihood"),
    (lambda: build_mlp(2), (X, LABELS), {}, "from 0 to 1"),
    (lambda: build_mlp().requires_grad_(False), (X, Y), {}, "requires a gradient"),
    (lambda: build_mlp(3).append(nn.Softmax(1)), (X, LABELS), {}, "must return logits"),
    (lambda: build_mlp().append(nn.Sigmoid()), (X, LABELS % 2), {}, "must return logits"),
    (lambda: build_mlp(4).append(nn.Unflatten(1, (2, 2))), (X, Y), {}, "Pool or flatten"),
    (
        lambda: build_mlp().append(nn.BatchNorm1d(1, track_running_stats=False)),
        (X, Y),
        {},
        "other rows",
    ),
    (lambda: ebt.bayesianize(build_mlp()), (X, Y), {}, "random"),
    (nn.ReLU, (X, Y), {}, "no parameters"),
]


@pytest.mark.parametrize(
    ("build_module", "data", "options", "message"), INVALID_CASES, ids=[r[3] for r in INVALID_CASES]
)
def test_invalid_input_raises_one_line_error(build_module, data, options, message):
    with pytest.raises(ErrbarError, match=message) as error_info:
        ebt.fit(build_module(), data, **options)
    assert "\n" not in str(error_info.value)


def test_import_error_gives_install_command():
    code = "import sys; sys.modules['torch'] = None; import errbar.torch"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install ".[torch]"' in run.stderr.splitlines()[-1]
