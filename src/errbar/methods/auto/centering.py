"""Correction of the variance of a chain's output biases."""

import math

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData

MAX_ROW_COUNT = 1000


def center_biases(network: Perceptron, thetas: np.ndarray, rows: ArrayData) -> None:
    """Shift the biases of the means in `thetas` in place, to their posterior variance.

    `rows` determine the average prediction to σ/√n. That direction is the stiffest, so minibatch
    noise makes a chain's samples vary several times as much in it. Their mean does not change.
    """
    if len(thetas) < 2:
        return
    stride = rows.row_count // MAX_ROW_COUNT + 1
    x, y, weight = np.ascontiguousarray(rows.x[::stride]), rows.y[::stride], rows.weight[::stride]
    means = network.compute_outputs(thetas, x)[..., : y.shape[1]]
    noise_std = np.sqrt(np.average((means.mean(axis=0) - y) ** 2, axis=0, weights=weight))
    averages = np.average(means, axis=1, weights=weight)
    expected_std = noise_std / math.sqrt(rows.weight.sum())
    excess = np.maximum(1 - expected_std / (averages.std(axis=0) + 1e-30), 0)
    biases = network.blocks[-1].get_matrix(thetas)[:, : y.shape[1], -1]
    biases -= excess * (averages - averages.mean(axis=0))
