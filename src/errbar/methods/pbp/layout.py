"""Conversion between a network's flat weight vector and the row loop's padded one."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from errbar.core.network import Block
from errbar.jit.simd.matrices import allocate_aligned, pad_length
from errbar.methods.pbp.filtering import (
    GRAD_VARIANCE,
    MEAN,
    PADDED_WIDTH,
    UNIT_OFFSET,
    WIDTH,
    Z_MEAN,
)


class Layout:
    """The indices of the weights and units of a stack of dense blocks; see `filtering`."""

    def __init__(self, blocks: Sequence[Block], dtype: np.dtype) -> None:
        self.dtype = dtype
        widths = [blocks[0].column_count - 1, *(block.row_count for block in blocks)]
        padded_widths = [pad_length(width + 1, dtype) for width in widths]
        indices, weight_offsets = [], [0, 0]
        for layer, block in enumerate(blocks):
            unit_index, input_index = np.ogrid[: block.row_count, : block.column_count]
            if layer == 0 and len(blocks) > 1:
                offsets, size = (
                    input_index * padded_widths[1] + unit_index,
                    block.column_count * padded_widths[1],
                )
            else:
                offsets, size = (
                    unit_index * padded_widths[layer] + input_index,
                    block.row_count * padded_widths[layer],
                )
            indices.append(weight_offsets[-1] + offsets.ravel())
            weight_offsets.append(weight_offsets[-1] + size)
        self.indices = np.concatenate(indices)
        self.size = weight_offsets.pop()
        unit_offsets = [0, *accumulate(padded_widths[:-1])]
        self.layers = np.column_stack([weight_offsets, unit_offsets, widths, padded_widths])

    def pack_weights(self, values: np.ndarray) -> np.ndarray:
        packed = allocate_aligned((self.size,), self.dtype)
        packed[self.indices] = values
        return packed

    def pack_means(self, means: np.ndarray) -> np.ndarray:
        packed = self.pack_weights(means)
        if len(self.layers) > 2:  # The bias that makes the first hidden layer's constant unit.
            packed[self.layers[0, WIDTH] * self.layers[1, PADDED_WIDTH] + self.layers[1, WIDTH]] = 1
        return packed

    def allocate_unit_buffer(self) -> np.ndarray:
        unit_buffer = allocate_aligned(
            (GRAD_VARIANCE + 1, int(self.layers[:, PADDED_WIDTH].sum())), self.dtype
        )
        constant_indices = self.layers[:, UNIT_OFFSET] + self.layers[:, WIDTH]
        unit_buffer[Z_MEAN, constant_indices] = unit_buffer[MEAN, constant_indices] = 1
        return unit_buffer
