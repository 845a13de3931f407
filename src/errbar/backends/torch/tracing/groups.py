"""A layer's parameters in the flat weight vector, and the two factors of their Jacobian."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from errbar.backends.torch.interception import LayerCall
from errbar.backends.torch.tracing.probe import Records
from errbar.core.network import Block
from errbar.serialization.registry import stored


@stored("module-parameter-group")
@dataclass(frozen=True)
class ParameterGroup:
    """A weight, flattened to a matrix, with its bias as an extra column. It maps to one `Block`.

    Attributes:
        weight_name: The weight's qualified name.
        shape: The weight's shape.
        bias_name: The bias's qualified name; None by default.
        operation: The operation in `LAYER_FUNCTIONS` that accounts for the weight's entire
            gradient. The default, "other", means that the Jacobian is not factored.
        padding_index: The embedding row that keeps the module's value; None by default.
        row_axis: The axis of the layer's input that indexes rows; 0 by default.
        interleaved: Whether rows vary fastest along a `row_axis` that also indexes positions.
        is_local: Whether each row uses the weight once, so that local reparameterization is exact.
        is_output: Whether the layer's result is the module's output.
        is_transposed: Whether the weight is stored as (inputs, units), as in GPT-2.
    """

    weight_name: str
    shape: tuple[int, ...]
    bias_name: str | None = None
    operation: str = "other"
    padding_index: int | None = None
    row_axis: int = 0
    interleaved: bool = False
    is_local: bool = False
    is_output: bool = False
    is_transposed: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.weight_name, self.bias_name) if self.bias_name else (self.weight_name,)

    @property
    def is_factored(self) -> bool:
        return self.operation != "other"

    @property
    def kind(self) -> str:
        """The `Block.kind`."""
        kinds = {"linear": "dense", "convolution": "dense", "embedding": "embedding"}
        return kinds.get(self.operation, "direct")

    @property
    def matrix_shape(self) -> tuple[int, int]:
        row_count = (
            math.prod(self.shape) if self.kind == "direct" else self.shape[self.is_transposed]
        )
        return row_count, math.prod(self.shape) // row_count + (self.bias_name is not None)

    def to_block(self, start: int) -> Block:
        """Return the block that begins at index `start` of the flat vector."""
        name = self.weight_name.removesuffix(".weight")
        if self.kind == "direct":
            return Block(name, start, math.prod(self.matrix_shape), 1, "direct")
        fixed_rows = () if self.padding_index is None else (self.padding_index,)
        return Block(name, start, *self.matrix_shape, self.kind, fixed_rows, self.is_output)

    def unflatten_weights(self, flat: Tensor) -> dict[str, Tensor]:
        """Return a view for each of `names` into `flat`, the group's slice of the flat vector."""
        if self.is_transposed:
            matrix, input_count = flat.view(self.matrix_shape), self.shape[0]
            return dict(zip(self.names, (matrix[:, :input_count].T, matrix[:, -1]), strict=False))
        if self.bias_name is None:
            return {self.weight_name: flat.view(self.shape)}
        matrix = flat.view(self.matrix_shape)
        bias = matrix[:, -1].view(self.shape if self.kind == "direct" else -1)
        return {self.weight_name: matrix[:, :-1].view(self.shape), self.bias_name: bias}

    def is_valid_for(self, records: Mapping[str, Records], row_count: int) -> bool:
        """Return False if the group is factored but its calls did not get all `row_count` rows."""
        results = [record.result for record in records.get(self.weight_name, ())]
        remainders = {result.shape[self.row_axis] % row_count for result in results}
        return not self.is_factored or remainders == {0}

    def compute_input_factor(self, records: Records, row_count: int) -> Tensor:
        """Return this dense or embedding group's entry of `Linearisation.inputs`."""
        if self.operation == "convolution":
            patches = [_extract_patches(record.call, bool(self.bias_name)) for record in records]
            return self._group_by_row(patches, row_count)
        values = [record.call.arguments["input"] for record in records]
        if self.kind == "embedding":
            return self._group_by_row([v[..., None].long() for v in values], row_count)[..., 0]
        factor = self._group_by_row(values, row_count)
        return factor if self.bias_name is None else F.pad(factor, (0, 1), value=1.0)

    def compute_vjp_factor(
        self, records: Records, gradients: Sequence[Tensor], row_count: int
    ) -> Tensor:
        """Return the (rows, positions, units) VJP, from the `gradients` of the records' results."""
        factor = self._group_by_row(map(self._move_units_last, gradients), row_count)
        if self.kind == "direct":
            normalized = (self._move_units_last(_run_without_affine(r.call)) for r in records)
            grad_weight = factor * self._group_by_row(normalized, row_count)
            columns = [grad_weight.sum(1), factor.sum(1)][: len(self.names)]
            return torch.stack(columns, -1).reshape(row_count, 1, -1)
        if self.padding_index is None:
            return factor
        indices = self.compute_input_factor(records, row_count)
        return factor * (indices != self.padding_index)[..., None]

    def _move_units_last(self, values: Tensor) -> Tensor:
        if self.operation in ("convolution", "channel norm"):
            return values.movedim(1, -1)
        return values.flatten(-len(self.shape)) if self.kind == "direct" else values

    def _group_by_row(self, tensors: Iterable[Tensor], row_count: int) -> Tensor:
        """Reshape `tensors`, one per call, to (rows, positions, last axis) and join positions."""
        reshaped = []
        for tensor in tensors:
            tensor = tensor.movedim(self.row_axis, 0)
            if self.interleaved:
                tensor = tensor.unflatten(0, (-1, row_count)).transpose(0, 1)
            reshaped.append(tensor.reshape(row_count, -1, tensor.shape[-1]))
        return reshaped[0] if len(reshaped) == 1 else torch.cat(reshaped, 1)


def _run_without_affine(call: LayerCall) -> Tensor:
    """Run a normalization layer's `call` with no weight and no bias."""
    return call.run(**dict.fromkeys(call.arguments.keys() & {"weight", "bias"}))


def _unfold_windows(call: LayerCall) -> Tensor:
    """Return a view (images, channels, *positions, *kernel) of a convolution's padded input."""
    values, kernel = call.arguments["input"], call.arguments["weight"].shape[2:]
    ndim = len(kernel)

    def expand_to_axes(setting: int | Sequence[int]) -> list[int]:
        settings = [setting] if isinstance(setting, int) else list(setting)
        return settings * (ndim // len(settings))

    strides, dilations = (expand_to_axes(call.arguments.get(k, 1)) for k in ("stride", "dilation"))
    extents = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, kernel, strict=True)]
    padding = call.arguments.get("padding", 0)
    if padding == "same":
        sides = [((extent - 1) // 2, extent // 2) for extent in extents]
    else:
        sides = [(size, size) for size in expand_to_axes(0 if padding == "valid" else padding)]
    values = F.pad(values, [side for pair in reversed(sides) for side in pair])
    for axis in range(ndim):
        values = values.unfold(2 + axis, extents[axis], strides[axis])[..., :: dilations[axis]]
    return values


def sample_patches(call: LayerCall, has_bias: bool, stride: int) -> Tensor:
    """Return every `stride`-th of a convolution's patches, as (patches, columns)."""
    if stride == 1:
        return _extract_patches(call, has_bias).flatten(0, -2)
    windows = _unfold_windows(call).movedim(1, call.arguments["weight"].ndim - 1)
    sizes = windows.shape[: windows.ndim // 2]
    remainders, indices = torch.arange(0, sizes.numel(), stride, device=windows.device), []
    for size in reversed(sizes):
        indices.append(remainders % size)
        remainders = remainders // size
    patches = windows[tuple(reversed(indices))].flatten(1)
    return F.pad(patches, (0, 1), value=1.0) if has_bias else patches


def _extract_patches(call: LayerCall, has_bias: bool) -> Tensor:
    """Return a convolution's input patches: (images, *positions, channels × kernel + has_bias)."""
    values, ndim = _unfold_windows(call), call.arguments["weight"].ndim - 2
    # Positions stay last in memory, so that the copy moves contiguous image rows.
    windows = values.movedim(tuple(range(-ndim, 0)), tuple(range(2, 2 + ndim))).movedim(0, 1 + ndim)
    width = math.prod(windows.shape[: 1 + ndim])
    patches = values.new_empty((width + has_bias, *windows.shape[1 + ndim :]))
    patches[width:] = 1
    patches[:width].view(windows.shape).copy_(windows)
    return patches.movedim(0, -1)
