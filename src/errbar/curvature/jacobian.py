"""The Jacobian of a network's outputs with respect to its weights, in factored form.

For a block with inputs a and backpropagated output gradients g, it is Σ g aᵀ over the positions.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from errbar.core.network import Block, Linearization, Network
from errbar.curvature.linalg import cast_like, promote_ndarray
from errbar.utils.arrays import Array, get_namespace
from errbar.utils.batching import take_rows

MAX_CHUNK_ELEMENTS = 2**23
"""The approximate number of array elements that one chunk of rows may allocate."""
MAX_CHUNK_SIZE = 1024
DIRECTION_CHUNK_SIZE = 16
"""The number of output directions that are backpropagated together."""
MAX_FULL_OUTPUT_COUNT = 1000
"""An output layer with more units has a diagonal Kronecker factor for them."""
MIN_SHARED_DIRECT_SIZE = 4096
"""From this size, an unfactored block's Jacobian costs as much as that of shared weights."""
NO_GRADIENT = cast(Array, None)
"""The gradient with respect to an embedding's indices, which are not differentiable."""


class BlockJacobian(NamedTuple):
    """The two factors of one block's Jacobian, or the gradients with respect to them.

    Attributes:
        inputs: (rows, positions, columns). In a gradient it may be `NO_GRADIENT`.
        output_grads: (directions, rows, positions, units).
    """

    inputs: Array
    output_grads: Array

    def to_dense(self) -> Array:
        """Return the product of the factors: (directions, rows, units, columns)."""
        if self.inputs.shape[1] == 1:
            return self.output_grads.mT * self.inputs
        return self.output_grads.mT @ self.inputs

    def backpropagate_dense(self, grad_dense: Array) -> "BlockJacobian":
        """Return the gradients of both factors, given the gradient `grad_dense` of `to_dense()`."""
        grad_inputs = get_namespace(grad_dense).sum(self.output_grads @ grad_dense, axis=0)
        return BlockJacobian(grad_inputs, self.inputs @ grad_dense.mT)

    def deduplicate_rows(self, is_output: bool) -> "BlockJacobian":
        """Keep one row of `output_grads` if all its rows are equal, as in an output layer."""
        first_row = self.output_grads[:, :1]
        if isinstance(first_row, np.ndarray):  # For a tensor, the test would wait for the device.
            is_output = bool((self.output_grads == first_row).all())
        return BlockJacobian(self.inputs, first_row) if is_output else self

    def promote_factors(self) -> "BlockJacobian":
        """Apply `promote_ndarray` to both factors."""
        return BlockJacobian(*map(promote_ndarray, self))

    def to_one_hot(self, index_count: int) -> Array:
        """Return an embedding's indices as one-hot vectors of length `index_count`."""
        indices = get_namespace(self.output_grads).arange(
            index_count, device=self.output_grads.device
        )
        return cast_like(self.inputs[..., None] == indices, self.output_grads)

    def sum_lookup_grads(self) -> Array:
        """Return, at each position, the total gradient of the embedding row looked up there."""
        is_same_index = self.inputs[:, :, None] == self.inputs[:, None, :]
        return cast_like(is_same_index, self.output_grads) @ self.output_grads


def build_block_jacobians(
    linearization: Linearization, cotangents: Array, first_block: int
) -> list[BlockJacobian]:
    """Backpropagate `cotangents` (directions, rows, outputs) to blocks `first_block` onward."""
    pairs = zip(linearization.inputs, linearization.backpropagate(cotangents), strict=True)
    return [BlockJacobian(*pair) for pair in pairs][first_block:]


def build_dense_jacobian(blocks: Sequence[Block], jacobians: Sequence[BlockJacobian]) -> Array:
    """Concatenate the `jacobians` of `blocks` to an array (directions, rows, weights)."""
    products = [
        jacobian.to_one_hot(block.row_count).mT @ jacobian.output_grads
        if block.kind == "embedding"
        else jacobian.to_dense()
        for block, jacobian in zip(blocks, jacobians, strict=True)
    ]
    flattened = [product.reshape((*product.shape[:2], -1)) for product in products]
    return get_namespace(flattened[0]).concat(flattened, axis=-1)


def build_unit_directions(outputs: Array, output_slice: slice) -> Array:
    """Return a unit vector for each output in `output_slice`: (directions, rows, outputs)."""
    xp = get_namespace(outputs)
    indices = xp.arange(outputs.shape[1], device=outputs.device)
    unit_vectors = xp.astype(indices[output_slice, None] == indices, outputs.dtype)
    return xp.broadcast_to(unit_vectors[:, None], (len(unit_vectors), *outputs.shape))


class JacobianShape(NamedTuple):
    """The sizes of one row's Jacobian, for the blocks from some index onward.

    Attributes:
        observation_count: The number of observations of the row.
        output_count: The number of outputs in one row of the factors: the exact directions.
        is_head_only: Whether the only block is the output layer.
        has_shared_weights: Whether any block has several positions, or is large and unfactored.
        input_size: The number of elements of the input factors.
        grad_size: The number of elements of the output gradients, for one direction.
        shared_size: The weight count of the dense blocks that have several positions.
        weight_count: The weight count of the blocks.
    """

    observation_count: int
    output_count: int
    is_head_only: bool
    has_shared_weights: bool
    input_size: int
    grad_size: int
    shared_size: int
    weight_count: int

    @classmethod
    def measure(cls, network: Network, weights: Array, x: Any, first_block: int) -> "JacobianShape":
        """Linearize `network` at `weights` on the first row of `x`."""
        linearization = network.linearize(weights, take_rows(x, slice(0, 1)))
        outputs, blocks = linearization.outputs, network.blocks[first_block:]
        grads = linearization.backpropagate(outputs[None])
        sizes = [block.row_count * block.column_count for block in blocks]
        is_shared = [grad.shape[2] > 1 for grad in grads[first_block:]]
        triples = list(zip(blocks, sizes, is_shared, strict=True))
        output_count = math.prod(outputs.shape) // grads[0].shape[1]
        is_large = [b.kind == "direct" and n >= MIN_SHARED_DIRECT_SIZE for b, n, _ in triples]
        return cls(
            len(outputs),
            output_count,
            len(network.blocks) == 1 and blocks[0].is_output,
            any(is_shared) or any(is_large) or output_count > outputs.shape[1],
            sum(math.prod(inputs.shape) for inputs in linearization.inputs),
            sum(math.prod(grad.shape) for grad in grads),
            sum(size for block, size, shared in triples if shared and block.kind == "dense"),
            sum(sizes),
        )

    def compute_chunk_size(
        self, network: Network, direction_count: int, product_size: int | None = None
    ) -> int:
        """Return the number of rows whose Jacobians fit in one chunk.

        Args:
            network: The network that was measured.
            direction_count: The number of output directions that are backpropagated together.
            product_size: The number of weights whose dense Jacobian is formed for each row of the
                factors. By default `shared_size`.
        """
        product_size = self.shared_size if product_size is None else product_size
        product_size *= self.observation_count if self.is_head_only else 1
        direction_size = self.grad_size + product_size
        row_size = self.input_size + min(direction_count, self.output_count) * direction_size
        multiplier = network.chunk_multiplier
        size = min(MAX_CHUNK_ELEMENTS * multiplier // row_size, MAX_CHUNK_SIZE * multiplier)
        return min(max(size, 1), network.chunk_size)


def compute_row_products(left: Array, right: Array, joint: bool) -> Array:
    """Return each row's inner products between the directions of two (directions, rows, ...).

    The shape is (rows, directions, directions) if `joint`, else the diagonal (rows, directions).
    """
    if joint:
        return _to_rows_first(left) @ _to_rows_first(right).mT
    return get_namespace(left).sum(_to_rows_first(left * right), axis=-1)


def mix_directions(matrices: Array, vectors: Array) -> Array:
    """Multiply `vectors` (directions, rows, ...) by `matrices` (rows, directions, directions)."""
    return _to_rows_first(matrices @ _to_rows_first(vectors)).reshape(vectors.shape)


def _to_rows_first(vectors: Array) -> Array:
    return get_namespace(vectors).permute_dims(vectors.reshape((*vectors.shape[:2], -1)), (1, 0, 2))
