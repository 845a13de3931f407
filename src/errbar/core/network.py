"""The interface between methods and backends.

A network's trainable *weights* are one flat vector of length `weight_count`. A method works on
*theta*: the weights followed by the likelihood's noise parameters. A *stack* of either is a matrix
with one vector per row.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from errbar.core.data import Data
from errbar.likelihoods.base import Likelihood
from errbar.utils.arrays import Array, ArrayT

InputArrayT = TypeVar("InputArrayT", bound=Array, contravariant=True)


class Block(NamedTuple):
    """One layer's weights: a row-major matrix inside the flat weight vector.

    Attributes:
        name: The layer's name.
        start: The index of the block's first weight.
        row_count: The matrix's rows.
        column_count: The matrix's columns.
        kind: "dense" (linear or convolutional; the default) has a row per output unit, and any
            bias as its last column. "embedding" has a row per index. "direct" (a normalization
            layer, for example) is one column, whose gradient the backend does not factorize.
        fixed_rows: Indices of rows that the network ignores, such as an embedding's padding.
        is_output: Whether the layer's result is known to be the network's outputs.
    """

    name: str
    start: int
    row_count: int
    column_count: int
    kind: str = "dense"
    fixed_rows: tuple[int, ...] = ()
    is_output: bool = False

    @property
    def span(self) -> slice:
        """The block's slice of the flat vector."""
        return slice(self.start, self.start + self.row_count * self.column_count)

    def get_matrix(self, weights: ArrayT) -> ArrayT:
        """Return the block as a view (..., row_count, column_count) of a flat vector or a stack."""
        shape = (*weights.shape[:-1], self.row_count, self.column_count)
        return weights[..., self.span].reshape(shape)


class Objective(Protocol[InputArrayT]):
    """The log-likelihood of a network on a stream of minibatches, as a training loop uses it.

    A loop is a `jitable` function `loop(objective, start, stop, *state)` that runs the steps from
    `start` to `stop`, using only these methods, `fused` rules, slices and scalar arithmetic.

    On the PyTorch backend a log-likelihood or a sum is a scalar tensor. A loop adds it to a numpy
    array in `state`, which `run` keeps on the device, so that no step waits for the device.
    """

    @property
    def batches_per_epoch(self) -> int: ...

    def run(self, loop: Callable[..., None], start: int, stop: int, *state: Any) -> None:
        """Call `loop`, compiled on the numba backend, in chunks short enough to handle Ctrl-C."""

    def load_next_batch(self) -> None:
        """Make the next minibatch the current one."""

    def forward(self, theta: InputArrayT) -> float:
        """Return the batch's log-likelihood, scaled so that an epoch's mean is that of all rows."""

    def backward(self, theta: InputArrayT, gradient: InputArrayT) -> None:
        """Write the gradient of the last `forward` to `gradient`, which has theta's shape."""

    def forward_local(self, mean: InputArrayT, variance: InputArrayT) -> float:
        """Run `forward` with the local reparameterization of independent Gaussian weights.

        `mean` and `variance` have theta's shape. The noise parameters are fixed at their mean.
        """

    def backward_local(
        self,
        mean: InputArrayT,
        variance: InputArrayT,
        mean_gradient: InputArrayT,
        variance_gradient: InputArrayT,
    ) -> None:
        """Write the gradients of the last `forward_local` with respect to `mean` and `variance`."""

    def fill_normal(self, out: InputArrayT) -> None:
        """Fill `out` with standard normal samples."""

    def sample_uniform(self) -> float:
        """Return one uniform sample in [0, 1)."""


class Linearization(Protocol[ArrayT]):
    """One forward pass, stored so that many cotangents can be backpropagated through it.

    A row has one observation, or several, such as pixels, whose Jacobians are summed. If the only
    block is the output layer, each observation counts as a row of the factors.
    """

    @property
    def outputs(self) -> ArrayT:
        """The network's outputs, (observations, outputs)."""

    @property
    def inputs(self) -> Sequence[ArrayT]:
        """Each block's inputs, (rows, positions, column_count); the bias has the input 1.

        A direct block has ones (rows, 1, 1), and an embedding its indices (rows, positions).
        """

    def backpropagate(self, cotangents: ArrayT) -> Sequence[ArrayT]:
        """Map `cotangents` to each block's (directions, rows, positions, units).

        `cotangents` are (directions, observations, outputs). The units are the block's rows, or an
        embedding's columns.
        """

    def compute_input_gradient(
        self,
        grad_outputs: ArrayT,
        grad_inputs: Sequence[ArrayT | None],
        cotangents: ArrayT,
        grad_deltas: Sequence[ArrayT | None],
    ) -> ArrayT:
        """Return a scalar's gradient with respect to `x`, by the chain rule.

        Args:
            grad_outputs: Its gradient with respect to `outputs`.
            grad_inputs: Its gradient with respect to each of `inputs`; None for zero.
            cotangents: (directions, observations, outputs).
            grad_deltas: Its gradient with respect to each of `backpropagate(cotangents)`; None
                for zero.
        """


class SharedLinearization(Linearization[ArrayT], Protocol):
    """The linearization of a network that applies some blocks at several positions."""

    def sample_inputs(self, index: int, max_stride: int) -> tuple[ArrayT, int]:
        """Return every stride-th of the input vectors of block `index`, and that stride.

        The vectors are (rows × positions, column_count) before striding.
        """


class Network(ABC, Generic[ArrayT]):
    """An architecture and the backend that runs it. Weights are passed as arguments.

    Attributes:
        pretrained: Whether `initialize_weights` returns trained weights.
        supports_jvps: Whether `compute_jvps` and `backpropagate_jvps` are implemented.
        initial_noise_scales: Each target's noise scale at the trained weights, from which
            training starts; None for the likelihood's default.
        step_overhead_seconds: The approximate fixed cost of one training step.
        is_deep: Whether training is so costly that tuning gets only a fraction of its time.
        is_accelerated: Whether it runs on an accelerator, such as a GPU.
    """

    pretrained = False
    supports_jvps = False
    initial_noise_scales: np.ndarray | None = None
    step_overhead_seconds = 2.5e-4
    is_deep = False
    is_accelerated = False

    @property
    @abstractmethod
    def blocks(self) -> tuple[Block, ...]:
        """The layers in order, which partition the flat weight vector."""

    @property
    def weight_count(self) -> int:
        return self.blocks[-1].span.stop

    @property
    def multiplications_per_row(self) -> int:
        """The cost of one row's forward pass; above `weight_count` with convolutions."""
        return self.weight_count

    @property
    def chunk_multiplier(self) -> int:
        """The factor on chunk sizes that suit a CPU; above 1 on an accelerator with free memory."""
        return 1

    @property
    def chunk_size(self) -> int:
        """The maximum number of rows for `linearize`."""
        return sys.maxsize

    def sample_normals(self, shape: tuple[int, ...], rng: np.random.Generator) -> ArrayT:
        """Return standard normal samples of this `shape`."""
        return self.asarray(rng.standard_normal(shape, np.float32))

    def compute_jvps(
        self, weights: ArrayT, tangents: Iterable[ArrayT], x: Any
    ) -> tuple[ArrayT, ArrayT]:
        """Return the outputs for `x`, and their derivatives along each of `tangents`, stacked."""
        raise NotImplementedError

    def backpropagate_jvps(
        self,
        weights: ArrayT,
        tangents: Iterable[ArrayT],
        x: Any,
        grad_outputs: ArrayT,
        grad_jvps: ArrayT,
    ) -> ArrayT:
        """Return the gradient of `x`, given those of the two results of `compute_jvps`."""
        raise NotImplementedError

    def select_last_layer(self, weights: ArrayT) -> tuple[Network[ArrayT], ArrayT]:
        """Return a network with the same last block, and its weights. It may fix other blocks."""
        return self, weights

    def update_statistics(
        self,
        theta: ArrayT,
        data: Data,
        rng: np.random.Generator,
        epoch_count: float,
        *,
        dropout: bool = False,
    ) -> None:
        """Set any running statistics, in place, to those of `theta` on `data`.

        The cost is a fraction of `epoch_count` epochs. `dropout` enables the network's dropout.
        """

    def attach_statistics(
        self, thetas: ArrayT, data: Data, rng: np.random.Generator, epoch_count: float
    ) -> tuple[Network[ArrayT], ArrayT]:
        """Return a network and a stack in which each of `thetas` has its own running statistics."""
        return self, thetas

    def create_zeros(self, *shape: int) -> ArrayT:
        """Return zeros with the backend's array type, dtype and device."""
        return self.asarray(np.zeros(shape, np.float32))

    def sum_over_ranks(self, array: ArrayT) -> ArrayT:
        """Return the sum of `array` over the processes of a distributed fit."""
        return array

    def gather_over_ranks(self, array: ArrayT) -> ArrayT:
        """Return the rows of `array` from all processes of a distributed fit."""
        return array

    @abstractmethod
    def asarray(self, values: Any) -> ArrayT:
        """Return a copy of `values` with the backend's array type, dtype and device."""

    @abstractmethod
    def to_numpy(self, array: ArrayT) -> np.ndarray:
        """Convert a backend array to numpy. The result may share its memory."""

    @abstractmethod
    def initialize_weights(self, rng: np.random.Generator, *, reinitialize: bool = False) -> ArrayT:
        """Return random weights, or the trained ones if `pretrained` and not `reinitialize`."""

    @abstractmethod
    def compute_outputs(self, weights: ArrayT, x: Any) -> ArrayT:
        """Return (samples, observations, outputs) for a stack of weights or thetas."""

    @abstractmethod
    def sample_local_outputs(
        self, mean: ArrayT, variance: ArrayT, x: Any, count: int, rng: np.random.Generator
    ) -> ArrayT:
        """Return outputs (count, rows, outputs), sampled as in `Objective.forward_local`."""

    @abstractmethod
    def compute_input_gradient(self, weights: ArrayT, x: Any, cotangents: ArrayT) -> ArrayT:
        """Return the gradient with respect to `x` of Σ compute_outputs(weights, x) · cotangents."""

    @abstractmethod
    def linearize(self, weights: ArrayT, x: Any) -> Linearization[ArrayT]:
        """Run one weight vector on `x` (hundreds of rows), storing the Jacobian's factors."""

    @abstractmethod
    def create_objective(
        self,
        likelihood: Likelihood,
        data: Data,
        batch_size: int,
        rng: np.random.Generator,
        *,
        dropout: float = 0.0,
        shuffle: bool = True,
    ) -> Objective[ArrayT]:
        """Create the state of one training loop.

        Args:
            likelihood: The likelihood of the targets.
            data: The training rows.
            batch_size: The maximum number of rows in a minibatch.
            rng: The source of the batch order and of all other random numbers.
            dropout: The dropout rate. Above 0, a module with dropout layers uses its own rates.
            shuffle: Whether each epoch visits the rows in a new order.
        """

    @abstractmethod
    def freeze_dropout(
        self, weights: ArrayT, rate: float, count: int, rng: np.random.Generator
    ) -> tuple[Network[ArrayT], ArrayT]:
        """Sample `count` dropout masks at `rate`; return a network and a stack of its weights."""
