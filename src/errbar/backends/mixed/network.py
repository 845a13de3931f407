"""One network interface over perceptrons of different architectures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from errbar.backends.mixed.features import FeatureLayer
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.network import Block, Network
from errbar.errors import ErrbarError
from errbar.serialization.registry import stored
from errbar.utils.batching import split_into_chunks


@stored("mixed-network")
@dataclass(frozen=True, eq=False)
class MixedNetwork(Network[np.ndarray]):
    """Trained perceptrons that share fixed feature layers. Each weight vector selects one of them.

    A weight vector holds the weights of its member, zeros up to the size of the largest member,
    and then the member's index. The members are trained separately, so only evaluation is defined.

    Attributes:
        input_count: The number of inputs, which are the first features.
        layers: Each layer reads earlier features and appends its own.
        members: The perceptrons, which have the same outputs.
        member_columns: For each member, the indices of the features that are its inputs.
    """

    input_count: int
    layers: tuple[FeatureLayer, ...]
    members: tuple[Perceptron, ...]
    member_columns: tuple[np.ndarray, ...]

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        size = max(member.weight_count for member in self.members)
        return Block("member", 0, size, 1, "direct"), Block("member index", size, 1, 1, "direct")

    @property
    def output_count(self) -> int:
        return self.members[0].output_count

    def asarray(self, values: Any) -> np.ndarray:
        return self.members[0].asarray(values)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def pack_thetas(self, stacks: Sequence[np.ndarray]) -> np.ndarray:
        """Return one stack of thetas, given the stack of each member in `stacks`."""
        packed = []
        for index, (member, thetas) in enumerate(zip(self.members, stacks, strict=True)):
            padding = np.zeros((len(thetas), self.weight_count - member.weight_count), thetas.dtype)
            padding[:, -1] = index
            weights, noise = np.hsplit(thetas, [member.weight_count])
            packed.append(np.hstack([weights, padding, noise]))
        return self.asarray(np.concatenate(packed))

    def iter_members(self, weights: np.ndarray) -> Iterator[tuple[int, slice | np.ndarray]]:
        """Yield the index of each member in the stack `weights`, and its samples' indices."""
        indices = weights[:, self.weight_count - 1].astype(int)
        for index in sorted(set(indices.tolist())):
            samples = np.flatnonzero(indices == index)
            is_contiguous = samples[-1] - samples[0] < len(samples)  # A slice avoids a copy.
            yield index, slice(samples[0], samples[-1] + 1) if is_contiguous else samples

    def compute_features(self, x: np.ndarray) -> np.ndarray:
        """Return `x` followed by the features of all layers."""
        if x.ndim != 2 or x.shape[1] != self.input_count:
            raise ErrbarError(f"x must have {self.input_count} inputs, not the shape {x.shape}.")
        return append_features(self.layers, x)

    def compute_outputs(self, weights: np.ndarray, x: np.ndarray) -> np.ndarray:
        features = self.compute_features(x)
        out = np.empty((len(weights), self.output_count, len(x)), self.members[0].dtype)
        outputs = out.transpose(0, 2, 1)
        for index, samples in self.iter_members(weights):
            inputs = features.take(self.member_columns[index], axis=1)
            outputs[samples] = self.members[index].compute_outputs(weights[samples], inputs)
        return outputs

    def compute_input_gradient(
        self, weights: np.ndarray, x: np.ndarray, cotangents: np.ndarray
    ) -> np.ndarray:
        features = self.compute_features(x)
        cotangents = np.broadcast_to(cotangents, (len(weights), len(x), self.output_count))
        gradient, stop = np.zeros(features.shape), features.shape[1]
        for index, samples in self.iter_members(weights):
            columns = self.member_columns[index]
            gradient[:, columns] += self.members[index].compute_input_gradient(
                weights[samples], features[:, columns], cotangents[samples]
            )
        for layer in reversed(self.layers):
            outputs = slice(stop - layer.feature_count, stop)
            for rows in split_into_chunks(len(x), layer.chunk_size):
                inputs = features[rows, layer.columns].astype(float)
                gradient[rows, layer.columns] += layer.backpropagate(
                    inputs, gradient[rows, outputs]
                )
            stop = outputs.start
        return gradient[:, :stop].astype(self.members[0].dtype)

    def _reject_training(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ErrbarError(
            "A mixed network cannot be trained or linearized; use one of its members."
        )

    initialize_weights = sample_local_outputs = linearize = _reject_training
    create_objective = freeze_dropout = _reject_training


def append_features(layers: Sequence[FeatureLayer], x: np.ndarray) -> np.ndarray:
    """Return `x` (rows, inputs) followed by the features of `layers`, in the dtype of `x`."""
    for layer in layers:
        features = np.empty((len(x), layer.feature_count), x.dtype)
        for rows in split_into_chunks(len(x), layer.chunk_size):
            features[rows] = layer.compute_features(x[rows, layer.columns].astype(float))
        x = np.hstack([x, features])
    return x
