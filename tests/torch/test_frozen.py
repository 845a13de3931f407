"""Frozen parameters are shared between samples, and omitted from files."""

import copy

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import errbar.torch as ebt
from errbar.errors import ErrbarError

BASE_BYTES = 4 * 200 * 200


class LowRankAdapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(200, 200).requires_grad_(False), nn.Linear(200, 2)
        self.down, self.up = nn.Linear(200, 1, bias=False), nn.Linear(1, 200, bias=False)
        self.register_buffer("gain", torch.rand(200))

    def forward(self, x):
        return self.head(self.gain * torch.tanh(self.base(x) + self.up(self.down(x))))


@pytest.fixture
def fitted():
    net, x = LowRankAdapted(), torch.randn(20, 200)
    method = "ivon:epochs=1:draws=4"
    return net, x, ebt.fit(net, (x, (x[:, 0] > 0).long()), method, subset=["down", "up"])


def test_samples_share_frozen_parameters_only(fitted):
    net, _, posterior = fitted
    samples = posterior.sample_networks(3)
    assert len({sample.base.weight.data_ptr() for sample in [*samples, net]}) == 2
    assert len({sample.head.weight.data_ptr() for sample in samples}) == 3
    samples[0].double()
    assert samples[1].base.weight.dtype == torch.float32


def test_merging_an_adapter_into_a_sample_does_not_change_the_posterior(fitted):
    _, x, posterior = fitted
    expected = posterior.predict_dist(x).probs
    sample = posterior.sample_networks(1)[0]
    sample.base.weight.data += (sample.up.weight @ sample.down.weight).detach()
    np.testing.assert_array_equal(posterior.predict_dist(x).probs, expected)


def test_samples_of_bayesian_layers_share_frozen_parameters():
    bnn = ebt.bayesianize(LowRankAdapted())
    models = [*ebt.sample_networks(bnn, 3), bnn]
    assert len({model.base.weight.data_ptr() for model in models}) == 2


def test_file_omits_frozen_parameters_and_stores_all_others(fitted, tmp_path):
    net, x, posterior = fitted
    posterior.save(tmp_path / "first")
    assert (tmp_path / "first").stat().st_size < BASE_BYTES / 8
    other = LowRankAdapted().double().requires_grad_(False)
    other.base.load_state_dict(net.base.state_dict())
    ebt.load(tmp_path / "first", other).save(tmp_path / "second")
    actual = ebt.load(tmp_path / "second", other).predict_dist(x).probs
    np.testing.assert_allclose(actual, posterior.predict_dist(x).probs, atol=1e-5)


def test_changed_frozen_parameter_is_rejected_unless_it_is_included(fitted, tmp_path):
    net, x, posterior = fitted
    posterior.save(tmp_path / "small")
    posterior.save(tmp_path / "complete", include_frozen=True)
    net.base.weight[3, 4] += 1e-6
    with pytest.raises(ErrbarError, match=r"base\.weight in net differs.*include_frozen=True"):
        ebt.load(tmp_path / "small", net)
    actual = ebt.load(tmp_path / "complete", LowRankAdapted()).predict_dist(x).probs
    np.testing.assert_array_equal(actual, posterior.predict_dist(x).probs)


def test_ensemble_shares_only_equal_frozen_parameters(fitted):
    net, x, _ = fitted
    other = copy.deepcopy(net)
    other.base.bias += 1
    posterior = ebt.ensemble([net, other], (x, (x[:, 0] > 0).long()))
    assert posterior.fixed_parameters == ["base.weight"]
    expected = (net(x).softmax(1) + other(x).softmax(1)).detach() / 2
    np.testing.assert_allclose(posterior.predict_dist(x).probs, expected, atol=1e-6)
