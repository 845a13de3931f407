"""Conversion of a sampled network to a PyTorch module, with the table's scaling folded in."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from errbar.backends.mixed.features import FeatureLayer
from errbar.backends.mixed.network import MixedNetwork
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.network import Network
from errbar.io.frames import TableLike, find_columns
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.transform import TargetTransform
from errbar.tabular.encoding import Encoding
from errbar.tabular.model import TableModel
from errbar.utils.arrays import ArrayT, convert_like, get_namespace


def build_module(model: TableModel, theta: np.ndarray) -> Any:
    """Return the `nn.Sequential` for the parameters `theta` of `model`'s network."""
    from errbar.export.torch import to_sequential  # PyTorch is optional.

    network, transform = model.posterior.network, model.targets.transform
    member, columns, feature_layers = _select_member(network, theta, model.encoding.feature_count)
    layers = [block.get_matrix(theta.astype(float)) for block in member.blocks]
    bins = np.zeros((0, 3)) if member.bins is None else member.bins.astype(float)
    stem = None
    if feature_layers:
        scaling = _locate_features(model.encoding)[0], model.encoding.offset, model.encoding.scale
        stem = FeatureFunction(*scaling, feature_layers, columns)
    else:
        layers[0], bins = _fold_input_scaling(model.encoding, columns, layers[0], bins)

    head, likelihood = None, cast(RegressionLikelihood, model.posterior.likelihood)
    if transform and (transform.bounds or likelihood.outliers or not likelihood.has_identity_link):
        head = TargetMean(likelihood, theta[network.weight_count :].copy(), transform)
    elif transform:
        layers[-1] = layers[-1][: len(transform.scale)] * transform.scale[:, None]
        layers[-1][:, -1] += transform.offset
    return to_sequential(layers, member.activation, bins, head, stem)


def compute_module_inputs(encoding: Encoding, X: TableLike) -> np.ndarray:
    """Return the unstandardized features of `X`, in the order that `build_module` expects."""
    input_indices, input_count = _locate_features(encoding)
    features = encoding.transform(X)
    inputs = np.zeros((len(features), input_count), np.float32)
    inputs[:, input_indices] = encoding.offset + encoding.scale * features
    return inputs


@dataclass(frozen=True, eq=False)
class TargetMean:
    """The output layer for targets whose means are not linear in the outputs."""

    likelihood: RegressionLikelihood
    noise: np.ndarray
    transform: TargetTransform

    def __call__(self, outputs: ArrayT) -> ArrayT:
        xp = get_namespace(outputs)
        values = xp.astype(outputs, xp.float64)  # The moments near a bound cancel in float32.
        noise = convert_like(self.noise, values)
        means = self.likelihood.compute_target_means(values, noise, self.transform)
        return xp.astype(means, outputs.dtype)


def _locate_features(encoding: Encoding) -> tuple[np.ndarray, int]:
    """Return the index of each feature among the module's inputs, and the input count."""
    if len(encoding.number_features) == encoding.feature_count:
        return np.array(find_columns(encoding.columns, encoding.names)), len(encoding.names)
    return np.arange(encoding.feature_count), encoding.feature_count


@dataclass(frozen=True, eq=False)
class FeatureFunction:
    """The input layer of a mixed network's member: standardization, then fixed feature layers."""

    input_indices: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    layers: tuple[FeatureLayer, ...]
    columns: np.ndarray

    def __call__(self, inputs: ArrayT) -> ArrayT:
        xp = get_namespace(inputs)
        x = xp.astype(inputs[..., self.input_indices.tolist()], xp.float64)
        x = (x - convert_like(self.offset, x)) / convert_like(self.scale, x)
        for layer in self.layers:
            x = xp.concat([x, layer.compute_features(x[..., layer.columns.tolist()])], axis=-1)
        return xp.astype(x[..., self.columns.tolist()], inputs.dtype)


def _select_member(
    network: Network, theta: np.ndarray, input_count: int
) -> tuple[Perceptron, np.ndarray, tuple[FeatureLayer, ...]]:
    """Return the perceptron of `theta`, its features' indices, and the layers that they need."""
    if not isinstance(network, MixedNetwork):
        return cast(Perceptron, network), np.arange(input_count), ()
    index, _ = next(network.iter_members(theta[None]))
    columns = network.member_columns[index]
    return network.members[index], columns, network.layers if columns.max() >= input_count else ()


def _fold_input_scaling(
    encoding: Encoding, columns: np.ndarray, matrix: np.ndarray, bins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first layer `matrix` and `bins` of the features `columns`, for unscaled inputs."""
    input_indices, input_count = _locate_features(encoding)
    indices, offset, scale = (
        input_indices[columns],
        encoding.offset[columns],
        encoding.scale[columns],
    )
    weights = matrix[:, : len(scale)] / scale
    input_weights = np.zeros((len(weights), input_count))
    input_weights[:, indices] = weights
    matrix = np.hstack([input_weights, matrix[:, len(scale) :]])
    matrix[:, -1] -= weights @ offset
    features = bins[:, 0].astype(int)
    edges = offset[features, None] + scale[features, None] * bins[:, 1:]
    return matrix, np.column_stack([indices[features], edges])
