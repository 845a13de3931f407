import copy
import math
import pickle

import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence

import errbar.torch as ebt
from errbar.errors import ErrbarError
from errbar.torch.nn.weights import GaussianWeights

LAYERS = {
    "linear": (lambda **options: ebt.BayesianLinear(3, 2, **options), (3,)),
    "conv1d": (lambda **options: ebt.BayesianConv1d(2, 2, 2, groups=2, **options), (2, 3)),
    "conv2d": (
        lambda **options: ebt.BayesianConv2d(1, 2, 3, padding=1, bias=False, **options),
        (1, 2, 2),
    ),
    "conv3d": (lambda **options: ebt.BayesianConv3d(1, 1, (2, 1, 1), **options), (1, 3, 1, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_activation_sampling_matches_weight_sampling_moments(name):
    build_layer, shape = LAYERS[name]
    layer, x = build_layer(initial_std=0.5).eval(), torch.randn(1, *shape)
    with torch.no_grad():
        activation_samples = layer(x.expand(20_000, *shape))
        layer.sampling = "weights"
        weight_samples = torch.cat([layer(x) for _ in range(1500)])
    std = activation_samples.std(0)
    torch.testing.assert_close(weight_samples.std(0), std, rtol=0.08, atol=0)
    assert ((weight_samples.mean(0) - activation_samples.mean(0)).abs() < 0.1 * std).all()


def test_activation_sampling_gradients_are_correct_and_finite():
    layer = ebt.BayesianLinear(3, 2, bias=False, initial_std=0.3).double()
    names, values = zip(*layer.named_parameters(), strict=True)

    def compute_outputs(x, *parameters):
        torch.manual_seed(1)
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    assert torch.autograd.gradcheck(
        compute_outputs, (torch.randn(4, 3).double().requires_grad_(), *values)
    )
    zero_inputs = torch.zeros(1, 3).double().requires_grad_()
    layer(zero_inputs).sum().backward()
    assert all(leaf.grad.isfinite().all() for leaf in (zero_inputs, *values))


@pytest.mark.parametrize("embedding_count", [4, 100])
def test_embedding_samples_one_vector_per_index(embedding_count):
    layer = ebt.BayesianEmbedding(embedding_count, 2000, padding_idx=0, initial_std=0.5)
    indices = torch.tensor([2, 0, 3, 2])
    vectors = layer(indices)
    assert torch.equal(vectors[0], vectors[3])
    assert (vectors[2] - layer.weight_posterior.mean[3]).std().item() == pytest.approx(0.5, rel=0.1)
    (vectors.sum() + ebt.kl_divergence(layer)).backward()
    assert not any(parameter.grad[0].any() for parameter in layer.parameters())


@pytest.mark.parametrize("centre_prior", [False, True])
def test_kl_divergence_and_gradient_match_torch_distributions(centre_prior):
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(4, 2)).double()
    model = ebt.bayesianize(net, prior_std=0.7, centre_prior=centre_prior)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    gaussians = [module for module in model.modules() if isinstance(module, GaussianWeights)]
    expected = sum(
        kl_divergence(Normal(q.mean, q.std), Normal(start.detach() * centre_prior, 0.7)).sum()
        for q, start in zip(gaussians, net.parameters(), strict=True)
    )
    actual = ebt.kl_divergence(model)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * value, [*model.parameters()]) for value in (actual, expected))
    )


@pytest.mark.parametrize("alpha", [-math.inf, 0, 0.5, 1, math.inf])
def test_renyi_bound_equals_log_marginal_likelihood_at_exact_posterior(alpha):
    x, y = torch.randn(10, 1).double(), torch.randn(10, 1).double()
    precision = 1 + x.square().sum().item()
    layer = ebt.BayesianLinear(1, 1, bias=False, initial_std=precision**-0.5, dtype=x.dtype)
    nn.init.constant_(layer.weight_posterior.mean, (x * y).sum().item() / precision)
    marginal = torch.distributions.MultivariateNormal(0 * y[:, 0], x @ x.T + torch.eye(10))

    loss = ebt.renyi_loss(layer, lambda: -Normal(layer(x), 1).log_prob(y).mean(), 10, alpha=alpha)
    torch.testing.assert_close(loss, -marginal.log_prob(y[:, 0]) / 10)


def test_training_converges_to_exact_posterior():
    x = torch.randn(100, 1)
    y = 2 * x + torch.randn(100, 1)
    layer = ebt.BayesianLinear(1, 1, bias=False)
    optimizer = torch.optim.Adam(layer.parameters())
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 0.15 * (1 - step / 400) ** 2
        optimizer.zero_grad()
        (F.mse_loss(layer(x), y) / 2 + ebt.kl_divergence(layer) / 100).backward()
        optimizer.step()
    precision, q = 1 + x.square().sum().item(), layer.weight_posterior
    assert q.mean.item() == pytest.approx((x * y).sum().item() / precision, abs=0.02)
    assert q.std.item() == pytest.approx(precision**-0.5, rel=0.2)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_bayesianize_logs_unconverted_layers(caplog):
    net = nn.Sequential(
        nn.Embedding(5, 4),
        nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
        DoubledLinear(4, 4),
        nn.Linear(4, 4).requires_grad_(False),
        nn.Linear(4, 4),
        nn.Linear(4, 4),
    ).eval()
    net[5].weight = net[4].weight
    x, rng_state = torch.randint(5, (2, 3)), torch.get_rng_state()
    model = ebt.bayesianize(net)

    expected_names = ["1.self_attn", "1.norm1", "1.norm2", "2", "3", "4", "5"]
    assert ebt.deterministic_layers(model) == expected_names
    assert ", ".join(expected_names) in caplog.text
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert type(net[0]) is nn.Embedding
    with ebt.mean_weights(model):
        torch.testing.assert_close(model(x), net(x))
    with torch.no_grad():
        assert not torch.equal(model(x), model(x))
    sampled = ebt.sample_networks(pickle.loads(pickle.dumps(model)), 1)[0]
    assert [type(m) for m in sampled.modules()] == [type(m) for m in net.modules()]
    assert torch.equal(sampled(x), sampled(x))


def test_pruned_weights_stay_zero_through_training_and_saving():
    layer, x = ebt.BayesianLinear(4, 1, bias=False, initial_std=1.0), torch.randn(8, 4)
    layer.weight_posterior.mean.data = torch.tensor([[0.5, -0.8, 0.9, -3.0]])
    restored, optimizer = copy.deepcopy(layer), torch.optim.Adam(layer.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        (layer(x).sum() + ebt.kl_divergence(layer)).backward()
        if step == 0:
            assert ebt.prune(layer) == 0.5
        optimizer.step()
    restored.load_state_dict(layer.state_dict())
    assert (restored.weight != 0).tolist() == [[False, False, True, True]]
    assert restored(torch.tensor([[5.0, 5.0, 0.0, 0.0]])).abs() < 1e-12


def test_invalid_models_and_prior_std_raise():
    with pytest.raises(ErrbarError, match="no Bayesian layers"):
        ebt.kl_divergence(nn.Linear(2, 2))
    with pytest.raises(ErrbarError, match="no trainable"):
        ebt.bayesianize(nn.LayerNorm(2))
    with pytest.raises(ErrbarError, match="positive"):
        ebt.BayesianLinear(2, 2, prior_std=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_small_std_does_not_underflow_in_half_precision(autocast):
    layer, x = ebt.BayesianLinear(3, 1, bias=False, initial_std=1e-4), torch.ones(4000, 3)
    nn.init.zeros_(layer.weight_posterior.mean)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        sampled = layer(x) if autocast else layer.half()(x.half())
    assert sampled.dtype == torch.float16
    assert sampled.float().std().item() == pytest.approx(3**0.5 * 1e-4, rel=0.05)
    sampled.sum().backward()
    assert layer.weight_posterior.log_std.grad.isfinite().all()
