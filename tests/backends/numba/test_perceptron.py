"""The numba backend's passes and likelihood kernels, compared with autograd."""

import numpy as np
import pytest

from errbar.backends.numba import passes
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.errors import ErrbarError
from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.mixture import Mixture
from errbar.likelihoods.student_t import StudentT

torch = pytest.importorskip("torch")

ACTIVATIONS = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "silu": torch.nn.functional.silu,
    "sin": torch.sin,
}
BINS = np.array([[0, -1.0, 0.0], [0, 0.0, 0.7], [2, -0.3, 1.5]])
LIKELIHOODS = [
    Gaussian(2, min_noise_std=0.1),
    Heteroscedastic(2),
    StudentT(2),
    Mixture(2, component_count=3),
    Categorical(4),
    Bernoulli(3),
]


def append_ones(values):
    return torch.cat([values, torch.ones(len(values), 1, dtype=values.dtype)], dim=1)


def compute_reference_outputs(network, theta, x, adjust=lambda layer, inputs, z: z, masks=None):
    values = x
    for column, low, high in [] if network.bins is None else network.bins:
        feature = ((x[:, int(column)] - low) / (high - low)).clamp(0, 1) - 0.5
        values = torch.cat([values, feature[:, None]], dim=1)
    for layer, block in enumerate(network.blocks):
        inputs = append_ones(values)
        values = adjust(layer, inputs, inputs @ block.get_matrix(theta).T)
        if layer < len(network.hidden_sizes):
            values = ACTIVATIONS[network.activation](values) * (masks[layer] if masks else 1)
    return values


def create_problem(likelihood, hidden=(7, 19), activation="silu", row_count=37, dtype="float64"):
    rng = np.random.default_rng(0)
    network = Perceptron(3, hidden, likelihood.output_count, activation, BINS, dtype)
    low, high, _ = likelihood.support
    shape = (row_count, likelihood.target_count)
    y = rng.normal(size=shape) if np.isinf(high) else rng.integers(low, high + 1, size=shape)
    rows = ArrayData.from_arrays(
        rng.normal(size=(row_count, 3)), y, rng.uniform(0.5, 2, row_count), dtype
    )
    theta = np.concatenate([network.initialize_weights(rng), likelihood.initial_noise])
    return network, rows, network.asarray(theta), rng


def compute_log_likelihood(network, likelihood, rows, theta, outputs):
    terms = likelihood.log_prob(outputs, torch.tensor(rows.y), theta[network.weight_count :])
    return (terms * torch.tensor(rows.weight)).sum()


def run_steps(objective, start, stop, theta, gradient, value):
    for step in range(start, stop):
        objective.load_next_batch()
        value[step] = objective.forward(theta)
        objective.backward(theta, gradient)


def run_local_step(objective, start, stop, mean, variance, grad_mean, grad_variance):
    objective.load_next_batch()
    objective.forward_local(mean, variance)
    objective.backward_local(mean, variance, grad_mean, grad_variance)


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=lambda value: value.name)
@pytest.mark.parametrize(
    ("hidden", "activation"),
    [((), "relu"), ((50,), "relu"), ((7, 19), "silu"), ((3, 4, 5), "tanh"), ((6,), "sin")],
)
def test_log_likelihood_and_gradient_match_autograd(likelihood, hidden, activation):
    network, rows, theta, rng = create_problem(likelihood, hidden, activation)
    gradient, value = np.zeros_like(theta), np.zeros(1)
    network.create_objective(likelihood, rows, 100, rng).run(
        run_steps, 0, 1, theta, gradient, value
    )

    leaf = torch.tensor(theta, requires_grad=True)
    outputs = compute_reference_outputs(network, leaf, torch.tensor(rows.x))
    expected = compute_log_likelihood(network, likelihood, rows, leaf, outputs)
    expected.backward()
    assert value[0] == pytest.approx(expected.item(), rel=1e-9)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-6, atol=1e-7)


def test_epoch_mean_of_batches_equals_full_log_likelihood():
    likelihood = LIKELIHOODS[0]
    network, rows, theta, rng = create_problem(likelihood)
    objective = network.create_objective(likelihood, rows, 8, rng)
    values = np.zeros(2 * objective.batches_per_epoch)
    objective.run(run_steps, 0, len(values), theta, np.zeros_like(theta), values)

    leaf = torch.tensor(theta)
    outputs = compute_reference_outputs(network, leaf, torch.tensor(rows.x))
    first, second = values.reshape(2, -1)
    assert first.mean() == pytest.approx(
        compute_log_likelihood(network, likelihood, rows, leaf, outputs)
    )
    assert second.mean() == pytest.approx(first.mean())
    assert not np.allclose(first, second)


def test_dropout_gradient_matches_autograd_with_same_masks():
    likelihood = LIKELIHOODS[0]
    network, rows, theta, rng = create_problem(likelihood, (40, 30), "tanh")
    objective = network.create_objective(likelihood, rows, 100, rng, dropout=0.25, shuffle=False)
    gradient = np.zeros_like(theta)
    objective.run(run_steps, 0, 1, theta, gradient, np.zeros(1))

    is_active = [
        passes.get_units(objective.buffers, passes.VALUE, k).T[: rows.row_count] != 0
        for k in (1, 2)
    ]
    assert np.hstack(is_active).mean() == pytest.approx(0.75, abs=0.03)
    leaf = torch.tensor(theta, requires_grad=True)
    masks = [torch.tensor(value / 0.75) for value in is_active]
    outputs = compute_reference_outputs(network, leaf, torch.tensor(rows.x), masks=masks)
    compute_log_likelihood(network, likelihood, rows, leaf, outputs).backward()
    np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-6, atol=1e-7)


def test_local_reparameterization_gradient_matches_autograd_with_same_noise():
    likelihood = LIKELIHOODS[0]
    network, rows, mean, rng = create_problem(likelihood)
    variance = network.asarray(rng.uniform(0.01, 0.05, len(mean)))
    objective = network.create_objective(likelihood, rows, 100, rng, shuffle=False)
    grad_mean, grad_variance = np.zeros_like(mean), np.zeros_like(mean)
    objective.run(run_local_step, 0, 1, mean, variance, grad_mean, grad_variance)

    leaves = [torch.tensor(value, requires_grad=True) for value in (mean, variance)]

    def add_noise(layer, inputs, z):
        std = (inputs**2 @ network.blocks[layer].get_matrix(leaves[1]).T).sqrt()
        variance_delta, delta = (
            torch.tensor(passes.get_units(objective.buffers, buffer, layer + 1).T[: rows.row_count])
            for buffer in (passes.VARIANCE_DELTA, passes.DELTA)
        )
        return z + std * (2 * std * variance_delta / delta).detach()

    outputs = compute_reference_outputs(network, leaves[0], torch.tensor(rows.x), add_noise)
    compute_log_likelihood(network, likelihood, rows, leaves[0], outputs).backward()
    np.testing.assert_allclose(grad_mean, leaves[0].grad, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(grad_variance, leaves[1].grad, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.parametrize("row_count", [1, 150])
def test_outputs_and_input_gradient_match_autograd(dtype, tolerance, row_count):
    network, rows, theta, rng = create_problem(LIKELIHOODS[1], row_count=row_count, dtype=dtype)
    stack = np.stack([theta, -0.5 * theta])
    cotangents = rng.normal(size=(2, row_count, network.output_count))
    x = torch.tensor(rows.x, requires_grad=True)
    expected = torch.stack(
        [compute_reference_outputs(network, torch.tensor(value), x) for value in stack]
    )
    (expected * torch.tensor(cotangents)).sum().backward()

    np.testing.assert_allclose(
        network.compute_outputs(stack, rows.x), expected.detach(), atol=tolerance
    )
    gradient = network.compute_input_gradient(stack, rows.x, cotangents)
    np.testing.assert_allclose(gradient, x.grad, atol=tolerance)


def test_linearization_factors_reconstruct_jacobian():
    network, rows, theta, _ = create_problem(LIKELIHOODS[1], row_count=5)
    linearization = network.linearize(theta, rows.x)
    deltas = linearization.backpropagate(np.tile(np.eye(network.output_count)[:, None], (1, 5, 1)))
    blocks = [
        np.einsum("orpu,rpi->roui", g, a) for g, a in zip(deltas, linearization.inputs, strict=True)
    ]
    jacobian = np.concatenate(
        [block.reshape(5, network.output_count, -1) for block in blocks], axis=-1
    )

    expected = torch.autograd.functional.jacobian(
        lambda leaf: compute_reference_outputs(network, leaf, torch.tensor(rows.x)),
        torch.tensor(theta),
    )
    np.testing.assert_allclose(jacobian, expected, atol=1e-9)


def test_invalid_shapes_raise_before_kernel_runs():
    network, rows, theta, _ = create_problem(LIKELIHOODS[0])
    with pytest.raises(ErrbarError, match="3 inputs"):
        network.compute_outputs(theta[None], rows.x[:, :2])
    with pytest.raises(ErrbarError, match="weights"):
        network.compute_outputs(theta[None, :5], rows.x)
    with pytest.raises(ErrbarError, match="outside the 2 inputs"):
        Perceptron(2, (4,), 1, bins=BINS)


def test_float32_sine_and_its_derivative_match_numpy():
    network, weights = Perceptron(1, (1,), 1, "sin"), np.array([[1, 0, 1, 0]], np.float32)
    x = np.append(np.linspace(-9, 9, 999), np.linspace(-1e4, 1e4, 999)).astype(np.float32)[:, None]
    gradient = network.compute_input_gradient(weights, x, np.ones((1, *x.shape)))
    np.testing.assert_allclose(network.compute_outputs(weights, x)[0], np.sin(x), atol=1e-6)
    np.testing.assert_allclose(gradient, np.cos(x), atol=1e-6)
    assert abs(network.compute_outputs(weights, 1e20 * x)).max() <= 1.001
