"""`ModuleNetwork` on many module types, compared with autograd."""

import copy

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn

import errbar.torch as ebt
from errbar.backends.torch import flat
from errbar.backends.torch.data import TensorData
from errbar.curvature.jacobian import build_block_jacobians, build_dense_jacobian
from errbar.likelihoods.gaussian import Gaussian
from errbar.utils.batching import take_rows


class LambdaModule(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def append_head(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(2))


def build_tied_language_model():
    model = LambdaModule(
        lambda m, x: m.head(m.embed(x).mean(1).tanh()),
        embed=nn.Embedding(7, 3),
        head=nn.Linear(3, 7),
    )
    model.head.weight = model.embed.weight
    return model


def build_tied_linears():
    first, second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    return append_head(first, nn.Tanh(), second)


def build_bias_only_model():
    model = append_head(nn.Linear(3, 3))
    model[0].weight.requires_grad_(False)
    return model


DENSE, EMBEDDING, DIRECT = "dense", "embedding", "direct"
MODULES = {
    "conv1d": (
        lambda: append_head(nn.Conv1d(2, 3, 3, 2, 2, 2, bias=False)),
        (2, 9),
        [DENSE, DENSE],
    ),
    "conv2d": (
        lambda: append_head(nn.Conv2d(2, 3, (4, 1), (2, 1), (1, 0))),
        (2, 7, 3),
        [DENSE, DENSE],
    ),
    "same": (
        lambda: append_head(nn.Conv2d(1, 2, 3, padding="same", dilation=(1, 2))),
        (1, 4, 5),
        [DENSE, DENSE],
    ),
    "reflect": (
        lambda: append_head(nn.Conv1d(1, 2, 3, padding=1, padding_mode="reflect")),
        (1, 5),
        [DENSE, DENSE],
    ),
    "conv3d": (
        lambda: append_head(nn.Conv3d(2, 2, (2, 1, 3), padding=1)),
        (2, 3, 2, 3),
        [DENSE, DENSE],
    ),
    "grouped": (lambda: append_head(nn.Conv1d(4, 4, 2, groups=2)), (4, 3), [DIRECT, DIRECT, DENSE]),
    "transposed": (
        lambda: append_head(nn.ConvTranspose1d(2, 3, 2)),
        (2, 3),
        [DIRECT, DIRECT, DENSE],
    ),
    "prelu": (lambda: append_head(nn.Linear(3, 4), nn.PReLU()), (3,), [DIRECT, DENSE, DENSE]),
    "in place": (
        lambda: append_head(nn.Linear(3, 4), nn.ReLU(inplace=True)),
        (5, 3),
        [DENSE, DENSE],
    ),
    "norms": (
        lambda: append_head(
            nn.BatchNorm1d(4),
            nn.Tanh(),
            nn.InstanceNorm1d(4, affine=True),
            nn.GroupNorm(2, 4),
            nn.LayerNorm((4, 3)),
            nn.RMSNorm(3),
        ),
        (4, 3),
        [DIRECT, DIRECT, DIRECT, DIRECT, DIRECT, DENSE],
    ),
    "embedding": (lambda: append_head(nn.Embedding(7, 3, padding_idx=0)), None, [EMBEDDING, DENSE]),
    "positions": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: m.words(x) + m.positions(torch.arange(6, device=x.device)),
                words=nn.Embedding(7, 3, sparse=True),
                positions=nn.Embedding(6, 3),
            )
        ),
        None,
        [DIRECT, EMBEDDING, DENSE],
    ),
    "time first": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: m.layer(x.transpose(0, 1)).cumsum(0)[-1], layer=nn.Linear(2, 3)
            )
        ),
        (3, 2),
        [DENSE, DENSE],
    ),
    "time first, flattened": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: m.layer(x.transpose(0, 1).flatten(0, 1)).view(3, -1, 3).prod(0),
                layer=nn.Linear(2, 3),
            )
        ),
        (3, 2),
        [DENSE, DENSE],
    ),
    "called twice": (
        lambda: append_head(
            LambdaModule(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.Linear(3, 3))
        ),
        (3,),
        [DENSE, DENSE],
    ),
    "functional": (
        lambda: LambdaModule(lambda m, x: F.linear(x, m.w), w=nn.Parameter(torch.randn(2, 3))),
        (3,),
        [DENSE],
    ),
    "unused": (
        lambda: LambdaModule(lambda m, x: m.a(x), a=nn.Linear(3, 2), b=nn.Linear(3, 2)),
        (3,),
        [DENSE],
    ),
    "tied linears": (build_tied_linears, (3,), [DENSE, DENSE]),
    "tied to an embedding": (build_tied_language_model, None, [DIRECT, DIRECT]),
    "bias only": (build_bias_only_model, (3,), [DIRECT, DENSE]),
    "weight norm": (
        lambda: append_head(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))),
        (3,),
        [DIRECT, DIRECT, DIRECT, DENSE],
    ),
    "lstm": (
        lambda: append_head(
            LambdaModule(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(2, 3, batch_first=True))
        ),
        (3, 2),
        [DENSE] * 3,
    ),
    "deep lstm": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: m.rnn(x.transpose(0, 1))[1][0].transpose(0, 1),
                rnn=nn.LSTM(2, 3, 2, bidirectional=True, proj_size=2),
            )
        ),
        (4, 2),
        [DENSE] * 13,
    ),
    "gru and rnn": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: m.rnn(m.gru(x)[0])[0],
                gru=nn.GRU(2, 3, batch_first=True),
                rnn=nn.RNN(3, 2, bias=False, batch_first=True),
            )
        ),
        (4, 2),
        [DENSE] * 5,
    ),
    "cells": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: m.gru(x, m.lstm(x, m.lstm(x))[1]),
                lstm=nn.LSTMCell(2, 3),
                gru=nn.GRUCell(2, 3),
            )
        ),
        (2,),
        [DENSE] * 5,
    ),
    "cross-attention": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: m.attention(x[:, :2], x, x, key_padding_mask=x[..., 0])[0],
                attention=nn.MultiheadAttention(4, 2, batch_first=True),
            )
        ),
        (5, 4),
        [DENSE] * 3,
    ),
    "transposed weight": (
        lambda: append_head(
            LambdaModule(
                lambda m, x: torch.addmm(m.bias, x.flatten(0, 1), m.weight).view(len(x), -1),
                weight=nn.Parameter(torch.randn(3, 4)),
                bias=nn.Parameter(torch.randn(4)),
            )
        ),
        (2, 3),
        [DENSE] * 2,
    ),
    "transformer": (
        lambda: append_head(nn.TransformerEncoderLayer(4, 2, 5, batch_first=True)),
        (3, 4),
        [DENSE, DENSE, DIRECT, DENSE, DENSE, DIRECT, DENSE],
    ),
}


def build_case(name):
    build_module, shape, kinds = MODULES[name]
    x = torch.randint(7, (5, 6)) if shape is None else torch.randn(5, *shape).double()
    module = build_module().double()
    module(x)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module.eval(), x, kinds


@pytest.mark.parametrize("name", MODULES)
def test_factors_reproduce_jacobian(build_network, name):
    module, x, kinds = build_case(name)
    network = build_network(module, x)
    assert [block.kind for block in network.blocks] == kinds

    run = network.linearize(network.initialize_weights(np.random.default_rng(0)), x)
    directions = torch.randn(2, *run.outputs.shape).double()
    actual = build_dense_jacobian(network.blocks, build_block_jacobians(run, directions, 0))

    torch.testing.assert_close(run.outputs, module(x))
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    for direction, row in np.ndindex(2, len(x)):
        value = module(x[row : row + 1])[0] @ directions[direction, row]
        gradients = torch.autograd.grad(value, [*parameters.values()], materialize_grads=True)
        expected = network.flatten_parameters(
            dict(zip(parameters, map(torch.Tensor.to_dense, gradients), strict=True))
        )
        torch.testing.assert_close(actual[direction, row], expected)


@pytest.mark.parametrize("name", ["conv2d", "norms", "embedding", "lstm", "transformer"])
def test_batched_outputs_match_individual_networks(build_network, monkeypatch, name):
    module, x, _ = build_case(name)
    network = build_network(module, x)
    weights = torch.randn(6, network.weight_count).double()
    expected = torch.stack([network.run(network.to_parameters(theta), x) for theta in weights])
    assert network.layout.supports_vmap == (name != "lstm")
    torch.testing.assert_close(network.compute_outputs(weights, x), expected)
    monkeypatch.setattr(flat, "MAX_CHUNK_ACTIVATIONS", 2 * network.layout.activations_per_row)
    torch.testing.assert_close(network.compute_outputs(weights, x), expected)


@pytest.mark.parametrize("name", ["conv2d", "norms", "lstm", "transformer"])
def test_laplace_std_is_differentiable_in_inputs(name):
    module, x, _ = build_case(name)
    posterior = ebt.fit(module, (x, torch.randn(5, 2)), random_state=0)
    row = take_rows(x, slice(0, 1)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: posterior(x).stddev, row, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", MODULES)
def test_laplace_on_gpu_matches_cpu(gpu, name, dtype):
    module, x, kinds = build_case(name)
    y = torch.randn(module(x).shape)
    method = "laplace:noise=1:prior_precision=2"
    on_cpu = ebt.fit(module.to(dtype), (x, y), method, random_state=0)
    on_gpu = ebt.fit(copy.deepcopy(module).to(gpu), (x, y), method, random_state=0)
    assert [block.kind for block in on_gpu.network.blocks] == kinds

    tolerance = 1e-6 if dtype == torch.float64 else 1e-2
    actual, expected = on_gpu.predict_dist(x), on_cpu.predict_dist(x)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=tolerance)
    np.testing.assert_allclose(actual.epistemic_std, expected.epistemic_std, rtol=tolerance)
    if x.is_floating_point():
        x.requires_grad_()
        gradients = [
            torch.autograd.grad(fitted(x).stddev.sum(), x)[0] for fitted in (on_gpu, on_cpu)
        ]
        torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("method", ["map:epochs=2", "pvi:epochs=2", "ensemble:epochs=2:members=2"])
@pytest.mark.parametrize("name", MODULES)
def test_every_module_type_trains_on_gpu(gpu, name, method):
    module, x, _ = build_case(name)
    y = torch.randn(module(x).shape)
    posterior = ebt.fit(module.float().to(gpu), (x, y), method, random_state=0)
    assert np.isfinite(posterior.predict_dist(x).log_prob(y.numpy())).all()
    x = x.to(gpu, torch.float32 if x.is_floating_point() else x.dtype)
    assert not torch.equal(posterior.sample_networks(1)[0](x), module(x))
    if x.is_floating_point():
        actual = posterior.compute_mean_gradient(x, np.ones(y.shape))
        expected = torch.autograd.grad(posterior(x.requires_grad_()).mean.sum(), x)[0]
        np.testing.assert_allclose(actual, expected.cpu(), rtol=1e-2, atol=1e-2)


def test_chunked_gradient_matches_full_batch(build_network, monkeypatch):
    module, x, _ = build_case("conv2d")
    network = build_network(module, x)
    data = TensorData(x, torch.randn(5, 2).double(), dtype=x.dtype, device=x.device)
    theta, results = torch.randn(network.weight_count + 2).double(), []
    for chunk_size in (5, 2):
        monkeypatch.setattr(
            flat, "MAX_CHUNK_ACTIVATIONS", chunk_size * network.layout.activations_per_row
        )
        objective = network.create_objective(Gaussian(2), data, 5, np.random.default_rng(0))
        objective.load_next_batch()
        value, gradient = objective.forward(theta), torch.empty_like(theta)
        objective.backward(theta, gradient)
        results.append((value, gradient))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["conv1d", "called twice", "embedding"])
def test_local_outputs_match_weight_sampling_moments(build_network, name):
    module, x, _ = build_case(name)
    network, rng = build_network(module, x), np.random.default_rng(0)
    mean = network.initialize_weights(rng)
    local = network.sample_local_outputs(mean, 0 * mean + 0.04, x, 600, rng)
    sampled = network.compute_outputs(mean + 0.2 * torch.randn(4000, network.weight_count), x)
    torch.testing.assert_close(local.std(0), sampled.std(0), rtol=0.15, atol=0)
    assert ((local.mean(0) - sampled.mean(0)).abs() < 0.2 * sampled.std(0)).all()


def test_last_layer_subset_includes_every_head(build_network):
    module = LambdaModule(
        lambda m, x: torch.cat([head(m.body(x).relu()) for head in (m.mean, m.log_std)], 1),
        mean=nn.Linear(4, 1),
        log_std=nn.Linear(4, 1),
        body=nn.Linear(3, 4),
    )
    network = build_network(module, torch.randn(5, 3), "last-layer")
    assert [block.name for block in network.blocks] == ["mean", "log_std"]


@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.LeakyReLU(), nn.Identity()])
def test_unsupported_activation_is_not_detected_as_mlp(build_network, activation):
    module = nn.Sequential(nn.Linear(3, 8), activation, nn.Linear(8, 1))
    assert build_network(module, torch.randn(5, 3)).layout.mlp_activation is None


def test_weight_normed_layer_is_reinitialized(build_network):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    network = build_network(layer, torch.randn(3, 8))
    weights = network.initialize_weights(np.random.default_rng(0), reinitialize=True)
    name = "parametrizations.weight.original1"
    assert (
        network.unflatten_weights(weights)[name] != layer.get_parameter(name)
    ).float().mean() > 0.8


def test_activation_count_includes_recurrent_states(build_network):
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[1][0]

    network = build_network(Recurrent(1, 16, batch_first=True), torch.randn(3, 50, 1))
    assert 50 * 16 <= network.layout.activations_per_row <= 50 * 16 * 20
