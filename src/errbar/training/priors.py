"""Gaussian priors on the weights, with a fixed precision or with Gamma hyperpriors on groups."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from errbar.core.network import Block, Network
from errbar.curvature.linalg import to_float64
from errbar.utils.arrays import Array, ArrayT, get_namespace


@dataclass(frozen=True)
class FixedPrior:
    """N(0, `std`²) on each of `weight_count` weights, with the methods of `HierarchicalPrior`."""

    weight_count: int
    std: float

    @property
    def mean_precision(self) -> np.ndarray:
        """The precision of each weight, (weights,)."""
        return np.full(self.weight_count, float(self.std) ** -2)

    def sample_precision(self, weights: ArrayT, rng: np.random.Generator) -> ArrayT:
        """Return `mean_precision` as an array like `weights`; it is not random."""
        return get_namespace(weights).full_like(weights, float(self.std) ** -2)


@dataclass(frozen=True)
class HierarchicalPrior:
    """The weights of group g are N(0, 1/τ_g), and τ_g is Gamma with mean 1 / `variances[g]`.

    Attributes:
        groups: The group index of each weight, (weights,).
        variances: The inverse of each group's mean precision, (groups,).
        shape: The shape parameter of the Gamma distributions. Default 1.
    """

    groups: np.ndarray
    variances: np.ndarray
    shape: float = 1.0

    @classmethod
    def from_network(
        cls, network: Network, signal_variance: float = 0.1, output_gain: float = 1.0
    ) -> HierarchicalPrior:
        """Create one group for each layer's biases and one for its other weights.

        With hidden layers, each input, each input's piecewise-linear bins and each output has its
        own group, so the prior can shrink an irrelevant input or the variation of the noise.

        Args:
            network: The network whose weights are grouped.
            signal_variance: The prior variance of a pre-activation. The default, 0.1, is low
                because the Gamma tail admits larger weights far more readily than smaller ones.
            output_gain: Multiplies `signal_variance` in the output layer. Default 1.
        """
        groups = np.zeros(network.weight_count, int)
        variances: list[float] = []
        for block in network.blocks:
            matrix = block.get_matrix(groups)
            matrix[...] = len(variances)
            if block.kind != "dense" or block.column_count == 1:
                variances.append(1.0)
                continue
            group_offsets, fan_ins = _assign_groups(network, block)
            matrix[:, :-1] += group_offsets
            matrix[:, -1] += len(fan_ins)
            gain = output_gain if block == network.blocks[-1] else 1.0
            variances += [*(gain * signal_variance / fan_ins), 1.0]
        return cls(groups, np.array(variances))

    @property
    def mean_precision(self) -> np.ndarray:
        """The prior mean of each weight's precision, (weights,)."""
        return 1 / self.variances[self.groups]

    def sample_precision(self, weights: ArrayT, rng: np.random.Generator) -> ArrayT:
        """Draw each group's precision conditional on `weights`, and return it for each weight.

        Only one sum for each group leaves the device of `weights`.
        """
        xp, device = get_namespace(weights), weights.device
        if device not in self._device_groups:
            self._device_groups[device] = xp.asarray(self.groups, device=device)
        groups = self._device_groups[device]
        squares = xp.bincount(groups, to_float64(weights * weights)).tolist()
        rates = self.shape * self.variances + 0.5 * np.array(squares)
        precisions = rng.standard_gamma(self._posterior_shapes) / rates
        return xp.asarray(precisions, dtype=weights.dtype, device=device)[groups]

    @cached_property
    def _posterior_shapes(self) -> np.ndarray:
        return self.shape + 0.5 * np.bincount(self.groups)

    @cached_property
    def _device_groups(self) -> dict[object, Array]:
        """A cache of `groups` on each device."""
        return {}


GaussianPrior = FixedPrior | HierarchicalPrior


def _assign_groups(network: Network, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return each weight's group index within the dense `block`, and each group's fan-in."""
    fan_in, has_hidden_layers = block.column_count - 1, len(network.blocks) > 1
    if has_hidden_layers and block == network.blocks[-1]:
        return np.arange(block.row_count)[:, None], np.full(block.row_count, fan_in)
    if not (has_hidden_layers and block == network.blocks[0]):
        return np.zeros(1, int), np.array([fan_in])
    bins = getattr(network, "bins", None)
    columns, bin_groups = np.unique([] if bins is None else bins[:, 0], return_inverse=True)
    raw_count = fan_in - len(bin_groups)
    fan_ins = np.repeat([raw_count, len(bin_groups)], [raw_count, len(columns)])
    return np.concatenate([np.arange(raw_count), raw_count + bin_groups]), fan_ins
