import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.methods.auto.centering import center_biases


def test_average_prediction_gets_the_variance_of_a_conjugate_intercept():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    rows, network = (
        ArrayData.from_arrays(x, x + 0.5 * rng.normal(size=(400, 1))),
        Perceptron(1, (), 1),
    )
    thetas = network.asarray(np.column_stack([np.ones(200), rng.normal(0, 0.2, 200)]))
    mean = thetas.mean(axis=0)
    center_biases(network, thetas, rows)
    np.testing.assert_allclose(thetas[:, 1].std(), 0.5 / np.sqrt(400), rtol=0.1)
    np.testing.assert_allclose(thetas.mean(axis=0), mean, atol=1e-6)
