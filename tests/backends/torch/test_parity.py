"""The numba and PyTorch backends give the same results in float64."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn

from errbar.backends.numba.perceptron import Perceptron
from errbar.backends.torch.data import TensorData
from errbar.core.data import ArrayData
from errbar.core.network import Objective
from errbar.jit.cache import jitable
from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.mixture import Mixture
from errbar.likelihoods.student_t import StudentT
from errbar.methods.registry import resolve_method

RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 4))
REGRESSION_Y, CLASS_Y = RNG.standard_normal((24, 2)), RNG.integers(3, size=(24, 1)).astype(float)
TASKS = [
    (Gaussian(2), REGRESSION_Y),
    (Heteroscedastic(2), REGRESSION_Y),
    (StudentT(2), REGRESSION_Y),
    (Mixture(2), REGRESSION_Y),
    (Categorical(3), CLASS_Y),
    (Bernoulli(2), (REGRESSION_Y > 0).astype(float)),
]


@pytest.fixture
def build_networks(build_network):
    def build_networks(n_outputs, activation="tanh"):
        cls = {"tanh": nn.Tanh, "relu": nn.ReLU, "silu": nn.SiLU}[activation]
        layers = nn.Linear(4, 6), cls(), nn.Linear(6, 5), cls(), nn.Linear(5, n_outputs)
        module = build_network(nn.Sequential(*layers).double(), torch.tensor(X))
        assert module.layout.mlp_activation == activation
        return Perceptron(4, (6, 5), n_outputs, activation, dtype="float64"), module

    return build_networks


def build_data(network, y):
    if isinstance(network, Perceptron):
        return ArrayData.from_arrays(X, y, dtype=np.float64)
    return TensorData(torch.tensor(X), torch.tensor(y), dtype=torch.float64, device=network.device)


def assert_backends_agree(networks, compute_results, rtol=1e-9):
    first, second = ([net.to_numpy(a) for a in compute_results(net)] for net in networks)
    for actual, expected in zip(first, second, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("activation", ["relu", "tanh", "silu"])
def test_outputs_gradients_and_linearization_match(build_networks, activation):
    networks = build_networks(3, activation)

    def compute_results(network):
        rng = np.random.default_rng(1)

        def sample_normal(shape):
            return network.asarray(rng.standard_normal(shape))

        weights, x, cotangents = (
            sample_normal((5, network.weight_count)),
            network.asarray(X),
            sample_normal((5, 24, 3)),
        )
        run = network.linearize(weights[0], x)
        vjps = run.backpropagate(cotangents)
        grad_inputs, grad_vjps = (
            [sample_normal(a.shape) for a in factors] for factors in (run.inputs, vjps)
        )
        return [
            network.compute_outputs(weights, x),
            network.compute_input_gradient(weights, x, cotangents),
            run.outputs,
            *run.inputs,
            *vjps,
            run.compute_input_gradient(cotangents[0], grad_inputs, cotangents, grad_vjps),
        ]

    assert [b[1:6] for b in networks[0].blocks] == [b[1:6] for b in networks[1].blocks]
    assert_backends_agree(networks, compute_results)


@jitable
def _run_gradient_steps(objective: Objective, start, stop, theta, variance, gradients, values):
    for step in range(start, stop):
        objective.load_next_batch()
        values[step, 0] = objective.forward(theta)
        objective.backward(theta, gradients[step, 0])
        values[step, 1] = objective.forward_local(theta, variance)
        objective.backward_local(theta, variance, gradients[step, 1], gradients[step, 2])


def compute_gradients(network, likelihood, y, variance, step_count):
    rng = np.random.default_rng(1)
    theta = network.asarray(
        0.5 * rng.standard_normal(network.weight_count + likelihood.noise_parameter_count)
    )
    shapes = (step_count, 3, len(theta)), (step_count, 2)
    gradients, values = (network.asarray(np.zeros(shape)) for shape in shapes)
    objective = network.create_objective(likelihood, build_data(network, y), 8, rng, shuffle=False)
    objective.run(
        _run_gradient_steps, 0, step_count, theta, 0 * theta + variance, gradients, values
    )
    return gradients, values


@pytest.mark.parametrize(("likelihood", "y"), TASKS, ids=[task[0].name for task in TASKS])
def test_minibatch_log_likelihoods_and_gradients_match(build_networks, likelihood, y):
    def compute_results(network):
        gradients, values = compute_gradients(network, likelihood, y, 0.0, 3)
        return gradients[:, :2], values

    assert_backends_agree(build_networks(likelihood.output_count), compute_results)


def test_local_reparameterization_gradients_match_in_expectation(build_networks):
    samples = []
    for network in build_networks(2):
        gradients, _ = compute_gradients(network, *TASKS[0], 0.02, 450)
        epoch_gradients = network.to_numpy(gradients)[:, 1:, : network.weight_count].reshape(
            150, 3, -1
        )
        samples.append(epoch_gradients.sum(1))
    error = np.sqrt((samples[0].var(0) + samples[1].var(0)) / 150)
    assert np.all(abs(samples[0].mean(0) - samples[1].mean(0)) < 4.5 * error)
    assert np.median(samples[0].std(0) / samples[1].std(0)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("likelihood", "y"), [TASKS[0], TASKS[4]], ids=["regression", "classification"]
)
def test_laplace_posteriors_match(build_networks, monkeypatch, likelihood, y):
    compiled, module = build_networks(likelihood.output_count)
    weights = module.to_numpy(module.initialize_weights(RNG)) * 3
    for cls in (Perceptron, type(module)):
        monkeypatch.setattr(cls, "initialize_weights", lambda self, *_, **__: self.asarray(weights))
    for network in (compiled, module):
        object.__setattr__(network, "pretrained", True)

    def compute_results(network):
        data, rng = build_data(network, y), np.random.default_rng(2)
        # Damping is estimated from samples, which depend on the signs of the eigenvectors.
        posterior = resolve_method("laplace:damping=false").fit(network, likelihood, data, rng)
        outputs = posterior.compute_outputs(network.asarray(X))
        return [*posterior.compute_moments(), *(array for array in outputs if array is not None)]

    assert_backends_agree((compiled, module), compute_results, rtol=1e-6)
