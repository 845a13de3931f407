import importlib
import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import errbar
from errbar.backends.numba.perceptron import Perceptron
from errbar.export.torch import to_sequential

RNG = np.random.default_rng(0)
X = RNG.normal([5, -300, 0], [2, 40, 0.01], (80, 3))


@pytest.mark.parametrize("activation", ["relu", "tanh", "silu", "sin"])
def test_sequential_matches_mlp_with_piecewise_linear_bins(activation):
    bins = np.array([[0, -1.0, 0.5], [2, 0.0, 2.0]])
    network, x = Perceptron(3, (5, 4), 2, activation, bins), RNG.standard_normal((20, 3))
    weights, rng_state = network.initialize_weights(RNG), torch.get_rng_state()
    layers = [block.get_matrix(weights) for block in network.blocks]
    module = to_sequential(layers, activation, bins, None)
    actual = module(torch.tensor(x).float()).detach()
    np.testing.assert_allclose(actual, network.compute_outputs(weights[None], x)[0], atol=1e-5)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("likelihood", ["gaussian", "heteroscedastic", "mixture"])
def test_exported_regressor_predicts_in_original_units(likelihood):
    model = errbar.BayesianRegressor("pvi:epochs=20", likelihood=likelihood, random_state=0)
    sample = model.fit(X, 1000 + X @ [3, 0.1, 200]).sample_networks(1)[0]
    module = sample.to_torch()
    assert isinstance(module, torch.nn.Sequential)
    actual = module(torch.tensor(X).float()).detach()
    np.testing.assert_allclose(actual[:, 0], sample.predict(X), rtol=1e-5)


def test_exported_classifier_returns_logits():
    model = errbar.BayesianClassifier("pvi:epochs=20", random_state=0).fit(X, X[:, 0] > 5)
    sample = model.sample_networks(1)[0]
    actual = sample.to_torch()(torch.tensor(X).float()).softmax(1).detach()
    np.testing.assert_allclose(actual, sample.predict_proba(X), atol=1e-4)


def test_import_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "errbar.export.torch")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[torch\]"'):
        importlib.import_module("errbar.export.torch")  # noqa: TID251
