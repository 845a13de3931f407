"""Bugs that users report in similar libraries."""

import copy
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from sklearn.datasets import load_iris
from torch import nn

import errbar.torch as ebt
from errbar.errors import ErrbarError

SHORT_METHODS = ["laplace", "map:epochs=2", "pvi:epochs=2", "renyi:epochs=2", "dropout:epochs=2"]


def build_conv_net():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(64, 2))


def test_laplace_samples_batch_norm_weights_and_preserves_buffers(train_module, generate_images):
    x, y = generate_images(60)
    net = train_module(build_conv_net(), x, y, F.cross_entropy, 20)
    net[1].bias.requires_grad_(False)
    posterior = ebt.fit(net, (x, y), random_state=0)

    assert posterior.fixed_parameters == ["1.bias"]
    assert (posterior.predict_dist(x).epistemic > 0).all()
    sampled = posterior.sample_networks(1)[0]
    assert not torch.equal(sampled[1].weight, net[1].weight)
    for name in ("running_mean", "running_var", "bias"):
        assert torch.equal(getattr(sampled[1], name), getattr(net[1], name))


def test_bayesianize_preserves_non_square_convolution():
    conv, x = nn.Conv2d(2, 3, (32, 1), stride=(16, 1)), torch.randn(2, 2, 80, 3)
    with ebt.mean_weights(ebt.bayesianize(conv)) as bayesian:
        assert torch.equal(bayesian(x), conv(x))


@pytest.mark.parametrize("method", ["laplace", "pvi:epochs=3", "ensemble:epochs=2:members=2", None])
def test_embedding_padding_row_stays_zero(method):
    net = nn.Sequential(nn.Embedding(50, 8, padding_idx=0), nn.Flatten(), nn.Linear(32, 2))
    x, y = torch.randint(10, (40, 4)), torch.randint(2, (40,))
    if method is None:
        bayesian = ebt.bayesianize(net, initial_std=1.0)
        assert not bayesian[0](x[:4])[x[:4] == 0].any()
        sampled = ebt.sample_networks(bayesian, 2)
    else:
        sampled = ebt.fit(net, (x.numpy(), y), method, random_state=0).sample_networks(2)
    assert not any(sample[0].weight[0].any() for sample in sampled)
    assert not torch.equal(sampled[0](x), sampled[1](x))


class FunctionalDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.second(F.dropout(self.first(x).relu(), 0.2, training=self.training)).squeeze()


def test_dropout_uses_functional_calls_and_raises_without_any():
    x, y = torch.randn(40, 3), torch.randn(40)
    posterior = ebt.fit(FunctionalDropout().eval(), (x, y), "dropout:epochs=3", random_state=0)
    assert (posterior.predict_dist(x).epistemic_std > 1e-3).all()
    for net in (nn.Linear(3, 1), nn.Sequential(nn.Dropout(0.0), nn.Linear(3, 1))):
        with pytest.raises(ErrbarError, match="applies no dropout"):
            ebt.fit(net, (x, y), "dropout")


def test_laplace_samples_preserve_iris_accuracy(train_module):
    x, y = map(torch.tensor, load_iris(return_X_y=True))
    layers = nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)
    net = train_module(nn.Sequential(*layers).double(), x, y, F.cross_entropy)
    sampled = ebt.fit(net, (x, y), random_state=0).sample_networks(100)

    def compute_accuracy(scores):
        return (scores.argmax(-1) == y).float().mean()

    mean_probs = torch.stack([sample(x).softmax(1) for sample in sampled]).mean(0)
    assert compute_accuracy(mean_probs) >= compute_accuracy(net(x)) - 0.03


@pytest.mark.parametrize("label_count", [1, 3])
def test_binary_labels_select_bernoulli_likelihood(train_module, label_count):
    x = torch.randn(200, 3)
    y = (x[:, :label_count] + 0.3 * torch.randn(200, label_count) > 0).float()
    net = train_module(
        nn.Linear(3, label_count), x, y, F.binary_cross_entropy_with_logits, learning_rate=0.1
    )
    posterior = ebt.fit(net, (x, y.squeeze().bool()), random_state=0)
    dist = posterior.predict_dist(x)
    assert posterior.posterior.likelihood.name == "bernoulli"
    assert ((dist.probs > 0.5) == y.numpy()).mean() > 0.85
    np.testing.assert_allclose(posterior(x).probs, dist.probs.squeeze(), atol=1e-5)


MANY_OUTPUTS_SCRIPT = """
import resource, torch, errbar.torch as ebt
net = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 2048))
x, y = torch.randn(64, 64), torch.randint(2048, (64,))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
dist = ebt.fit(net, (x, y), "laplace").predict_dist(x)
assert dist.probs.shape == (64, 2048) and (dist.epistemic > 0).all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in kilobytes")
def test_memory_is_bounded_with_thousands_of_outputs():
    run = subprocess.run(
        [sys.executable, "-c", MANY_OUTPUTS_SCRIPT], capture_output=True, text=True, check=True
    )
    assert int(run.stdout) < 2**20


def test_kl_divergence_is_summed_over_weights():
    layer = ebt.BayesianLinear(100, 10, initial_std=1.0, prior_std=1.0)
    for weights in (layer.weight_posterior, layer.bias_posterior):
        nn.init.ones_(weights.mean)
    assert ebt.kl_divergence(layer).item() == pytest.approx(505)


@pytest.mark.parametrize("method", SHORT_METHODS)
def test_fit_preserves_module_modes_and_state(method, generate_images):
    (x, y), net = generate_images(60), build_conv_net()
    net[2].eval()
    state, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    posterior = ebt.fit(net, (x, y), method, random_state=0)
    batched, single = posterior.predict_dist(x), posterior.predict_dist(x[7:8])
    posterior.sample_networks(2)[0](x)

    np.testing.assert_allclose(single.probs[0], batched.probs[7], atol=1e-5)
    assert [layer.training for layer in net] == [True, True, False, True, True, True]
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert all(p.requires_grad and p.grad is None for p in net.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("method", ["laplace", "pvi:epochs=2"])
def test_posterior_and_samples_use_module_dtype(method, dtype):
    net = nn.Sequential(nn.Linear(3, 8, bias=False), nn.Tanh(), nn.Linear(8, 1)).to(dtype)
    x, y = torch.randn(30, 3), torch.randn(30)
    posterior = ebt.fit(net, (x, y), method, random_state=0)
    assert [block.kind for block in posterior.network.blocks] == ["dense", "dense"]
    assert posterior(x).mean.dtype == torch.promote_types(dtype, torch.float32)
    assert posterior.sample_networks(1)[0](x.to(dtype)).dtype == dtype


def test_layer_without_bias_changes_dtype_and_device():
    layer = ebt.BayesianLinear(3, 2, bias=False, centre_prior=True).to(torch.float64)
    assert (
        layer(torch.randn(4, 3).double()).dtype == ebt.kl_divergence(layer).dtype == torch.float64
    )
    assert layer.to("meta")(torch.empty(4, 3, device="meta").double()).is_meta


@pytest.mark.parametrize("method", ["laplace", "pvi"])
def test_noise_std_is_estimated_per_target(train_module, method):
    def generate_rows(count):
        x = 4 * torch.rand(count, 1) - 2
        return x, torch.cat([x.sin(), x], 1) + torch.tensor([0.05, 1.0]) * torch.randn(count, 2)

    (x, y), (x_test, y_test) = generate_rows(600), generate_rows(2000)
    net = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 2))
    if method == "laplace":
        train_module(net, x, y, F.mse_loss, 500)
    dist = ebt.fit(net, (x, y), method, random_state=0).predict_dist(x_test)
    low, high = dist.interval(0.9)
    np.testing.assert_allclose(dist.aleatoric_std.mean(0), [0.05, 1.0], rtol=0.25)
    np.testing.assert_allclose(
        ((low < y_test.numpy()) & (y_test.numpy() < high)).mean(0), 0.9, atol=0.05
    )


def test_sampler_with_replacement_does_not_reduce_epistemic_std():
    x, net = torch.randn(100, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    dataset = torch.utils.data.TensorDataset(x, net(x).detach() + 0.05 * torch.randn(100, 1))
    stds = []
    for sampler in (None, torch.utils.data.WeightedRandomSampler(torch.ones(100), 1000)):
        loader = torch.utils.data.DataLoader(dataset, 32, sampler=sampler)
        stds.append(ebt.fit(net, loader, random_state=0).predict_dist(x).epistemic_std)
    np.testing.assert_allclose(*stds, rtol=1e-3)
