import numpy as np
import pytest
from sklearn.gaussian_process.kernels import Matern

from errbar.backends.mixed.features import KernelLayer, WarpLayer
from errbar.backends.mixed.network import MixedNetwork
from errbar.backends.numba.perceptron import Perceptron
from errbar.errors import ErrbarError


def build_kernel_layer(columns, smoothness, rng):
    shape = len(columns)
    arrays = rng.uniform(0.5, 2, shape), rng.normal(size=(7, shape)), rng.normal(size=(7, 2))
    return KernelLayer(np.array(columns), *arrays, smoothness)


def build_network(smoothness, rng):
    warp = WarpLayer(np.array([1]), *rng.uniform(0.5, 2, (4, 1)))
    members = Perceptron(3, (6,), 2, "silu"), Perceptron(4, (4, 4), 2, "tanh")
    layers = warp, build_kernel_layer([0, 3], smoothness, rng)
    network = MixedNetwork(3, layers, members, (np.arange(3), np.array([2, 3, 4, 5])))
    return network, [rng.normal(size=(3, member.weight_count + 1)) for member in members]


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
def test_kernel_layer_matches_scikit_learn(smoothness):
    rng = np.random.default_rng(0)
    layer, x = build_kernel_layer([0, 1, 2], smoothness, rng), rng.normal(size=(53, 3))
    expected = Matern(1 / layer.input_scale, nu=smoothness)(x, layer.centers) @ layer.coefficients
    np.testing.assert_allclose(layer.compute_features(x), expected, atol=1e-6)


def test_each_theta_runs_its_own_member_in_any_order():
    rng = np.random.default_rng(0)
    network, stacks = build_network(1.5, rng)
    x, order = rng.normal(size=(9, 3)).astype(np.float32), [4, 0, 5, 1, 1]
    warp, kernel = network.layers
    warped = warp.offset + warp.gain * np.arcsinh((x[:, 1:2] - warp.center) / warp.scale)
    inputs = x, np.hstack([x[:, 2:], warped, kernel.compute_features(np.c_[x[:, 0], warped])])
    expected = np.concatenate(
        list(map(Perceptron.compute_outputs, network.members, stacks, inputs))
    )
    thetas = network.pack_thetas(stacks)
    np.testing.assert_allclose(network.compute_outputs(thetas, x), expected, atol=1e-5)
    np.testing.assert_allclose(
        network.compute_outputs(thetas[order], x), expected[order], atol=1e-5
    )
    noise = np.concatenate(stacks[0][:, -1:].tolist() + stacks[1][:, -1:].tolist())
    np.testing.assert_allclose(thetas[:, network.weight_count :].ravel(), noise, rtol=1e-6)


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
def test_input_gradient_matches_finite_differences(smoothness):
    rng = np.random.default_rng(1)
    network, stacks = build_network(smoothness, rng)
    thetas, x = network.pack_thetas(stacks), rng.normal(size=(6, 3)).astype(np.float32)
    cotangents = rng.normal(size=(6, 6, 2))
    differences = [
        network.compute_outputs(thetas, x + step) - network.compute_outputs(thetas, x - step)
        for step in 2e-3 * np.eye(3, dtype=np.float32)
    ]
    expected = np.einsum("isro,sro->ri", differences, cotangents) / 4e-3
    gradient = network.compute_input_gradient(thetas, x, cotangents)
    np.testing.assert_allclose(gradient, expected, rtol=0.01, atol=0.01)


def test_wrong_input_count_and_training_raise():
    rng = np.random.default_rng(0)
    network, stacks = build_network(1.5, rng)
    with pytest.raises(ErrbarError, match="3 inputs"):
        network.compute_outputs(network.pack_thetas(stacks), np.zeros((2, 4), np.float32))
    with pytest.raises(ErrbarError, match="members"):
        network.initialize_weights(rng)
