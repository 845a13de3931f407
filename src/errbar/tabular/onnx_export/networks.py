"""Networks whose forward pass can be traced, in place of the compiled ones."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from errbar.backends.mixed.network import MixedNetwork
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.network import Network
from errbar.export.onnx.functions import apply_elementwise
from errbar.export.onnx.tensor import TracingError

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": partial(apply_elementwise, "Relu"),
    "tanh": np.tanh,
    "silu": lambda z: z * apply_elementwise("Sigmoid", z),
    "sin": np.sin,
}
"""Each activation with ONNX's own operators, which runtimes fuse."""
DERIVATIVES: dict[str, Callable[[Any], Any]] = {
    "relu": lambda z: (z > 0).astype(z.dtype),
    "tanh": lambda z: 1 - np.tanh(z) ** 2,
    "silu": lambda z: (s := apply_elementwise("Sigmoid", z)) * (1 + z * (1 - s)),
    "sin": np.cos,
}


def convert_network(network: Network) -> Network:
    """Return a copy of `network` whose `compute_outputs` accepts a traced `x`."""
    classes: dict[Any, Any] = {Perceptron: TracedPerceptron, MixedNetwork: TracedMixedNetwork}
    if (traced := classes.get(type(network))) is None:
        raise TracingError(f"the network {type(network).__name__}")
    return traced(**{each.name: getattr(network, each.name) for each in fields(traced)})


@dataclass(frozen=True, eq=False)
class TracedPerceptron(Perceptron):
    """A `Perceptron` whose forward pass and linearization are numpy operations."""

    def compute_outputs(self, weights: np.ndarray, x: Any) -> Any:
        matrices = [block.get_matrix(weights).astype(self.dtype) for block in self.blocks]
        x = self._append_bins(x)
        # All networks share their inputs, so the first layer is one matrix product.
        first = matrices[0].reshape(-1, matrices[0].shape[-1])
        z = x @ first[:, :-1].T + first[:, -1]
        z = z.reshape(len(x), len(weights), -1).swapaxes(0, 1)
        for matrix in matrices[1:]:
            z = ACTIVATIONS[self.activation](z) @ matrix[..., :-1].mT + matrix[:, None, :, -1]
        return z

    def linearize(self, weights: np.ndarray, x: Any) -> Any:
        matrices = [block.get_matrix(weights).astype(self.dtype) for block in self.blocks]
        z, inputs, derivatives = self._append_bins(x), [], []
        for layer, matrix in enumerate(matrices):
            if layer:
                derivatives.append(DERIVATIVES[self.activation](z))
                z = ACTIVATIONS[self.activation](z)
            inputs.append(np.concatenate([z, np.ones_like(z[:, :1])], axis=1)[:, None])
            z = inputs[-1][:, 0] @ matrix.T
        return TracedLinearization(z, inputs, derivatives, matrices)

    def _append_bins(self, x: Any) -> Any:
        if self.bins is None:
            return x
        columns, low, inverse_width = self._bin_table.T
        bins = np.clip((x[:, columns.astype(int)] - low) * inverse_width, 0, 1) - 0.5
        return np.concatenate([x, bins], axis=1)


class TracedLinearization(NamedTuple):
    """The part of `Linearization` that prediction uses, given each layer's `matrices`."""

    outputs: Any
    inputs: list[Any]
    derivatives: list[Any]
    matrices: list[np.ndarray]

    def backpropagate(self, cotangents: Any) -> list[Any]:
        deltas = [cotangents]
        for matrix, derivative in zip(self.matrices[:0:-1], self.derivatives[::-1], strict=True):
            deltas.append(deltas[-1] @ matrix[:, :-1] * derivative)
        return [delta[:, :, None] for delta in reversed(deltas)]


@dataclass(frozen=True, eq=False)
class TracedMixedNetwork(MixedNetwork):
    """A `MixedNetwork` that concatenates its features and outputs instead of filling buffers."""

    def compute_outputs(self, weights: np.ndarray, x: Any) -> Any:
        for layer in self.layers:
            features = layer.compute_features(x[:, layer.columns].astype(float))
            x = np.concatenate([x, features.astype(x.dtype)], axis=1)
        outputs, order = [], []
        for index, samples in self.iter_members(weights):
            member, inputs = convert_network(self.members[index]), x[:, self.member_columns[index]]
            outputs.append(member.compute_outputs(weights[samples], inputs))
            order.append(np.arange(len(weights))[samples])
        return np.concatenate(outputs)[np.concatenate(order).argsort()]
