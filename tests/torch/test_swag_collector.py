"""SWAG in the user's own training loop."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel

import errbar.torch as ebt
from errbar.errors import ErrbarError


def test_collector_matches_pytorch_weight_averaging_and_refreshes_batch_norm(tmp_path):
    x = torch.randn(200, 3)
    y = 5 + 2 * x[:, :1] + 0.5 * torch.randn(200, 1)
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    net[0].bias.requires_grad_(False)
    optimizer, average = torch.optim.SGD(net.parameters(), 0.03), AveragedModel(net)
    collector, iterates = ebt.SWAGCollector(net, rank=4), []
    for step in range(100):
        rows = torch.randint(200, (50,))
        optimizer.zero_grad()
        F.mse_loss(net(x[rows]), y[rows]).backward()
        optimizer.step()
        if step >= 70 and step % 3 == 0:
            collector.update()
            average.update_parameters(net)
            iterates.append(net[2].weight.detach().clone())
    collector.build_posterior((x, y), random_state=0).save(tmp_path / "posterior")
    posterior = ebt.load(tmp_path / "posterior", net)

    moments, iterates = posterior.moments(), torch.stack(iterates)
    assert posterior.fixed_parameters == ["0.bias"]
    for name, (mean, _) in moments.items():
        torch.testing.assert_close(mean, average.module.get_parameter(name))
    deviations = iterates - iterates.cumsum(0) / torch.arange(1, 11)[:, None, None]
    variance = (iterates.var(0, correction=0) + deviations[-4:].square().sum(0) / 3) / 2
    torch.testing.assert_close(moments["2.weight"][1], variance.sqrt())
    sample = posterior.sample_networks(1)[0]
    torch.testing.assert_close(sample[1].running_var, sample[0](x).var(0))
    assert np.sqrt(np.mean(posterior.predict_dist(x).std ** 2)) == pytest.approx(0.5, rel=0.15)


def test_collector_needs_two_updates():
    collector = ebt.SWAGCollector(nn.Linear(3, 1))
    collector.update()
    with pytest.raises(ErrbarError, match="two calls of update, not 1"):
        collector.build_posterior((torch.randn(9, 3), torch.randn(9)))
