"""The mapping of a module's outputs and targets to observations.

An *observation* is what the likelihood scores once: a row, or one pixel, token or time step of a
row. Below `errbar.torch`, outputs are (observations, outputs) and targets (observations, targets).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from errbar.errors import ErrbarError
from errbar.serialization.registry import stored


@stored("module-output-format")
@dataclass(frozen=True)
class OutputFormat:
    """The axes of a module's outputs, and the conventions of its targets.

    Attributes:
        position_ndim: The number of axes that index the positions within a row; 0 by default.
        output_axis: The negative index of the axis of classes or targets, -1 by default; None if
            there is one value for each position and no such axis.
        ignore_index: The label of observations that have no target; None by default.
        shifts_labels: Whether each position predicts the next one's label; False by default.
        decodes_one_hot: Whether one-hot labels become class indices; False by default.
        has_missing_targets: Whether the training targets had missing values; False by default.
    """

    position_ndim: int = 0
    output_axis: int | None = -1
    ignore_index: int | None = None
    shifts_labels: bool = False
    decodes_one_hot: bool = False
    has_missing_targets: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether each row is one observation, whose targets a `Predictive` reads as they are."""
        return not (self.position_ndim or self.decodes_one_hot or self.has_missing_targets)

    def arrange_outputs(self, outputs: Tensor, row_count: int) -> Tensor:
        """Return a module's `outputs` for `row_count` rows as (rows, *positions, outputs)."""
        shape = tuple(outputs.shape)  # With one row, `squeeze()` may have removed the row axis.
        if row_count > 1 and shape[:1] != (row_count,):
            raise ErrbarError(
                f"For {row_count} rows the module returns shape {shape}; its first axis must "
                "index the rows."
            )
        if not self.position_ndim:
            return outputs.reshape(row_count, -1)
        if self.output_axis is None:
            outputs = outputs[..., None]
        outputs = outputs.movedim(self.output_axis or -1, -1)
        return outputs.reshape(row_count, *outputs.shape[-1 - self.position_ndim :])

    def arrange_targets(self, y: Tensor) -> Tensor:
        """Return the floats `y` as (rows, *positions, targets), with NaN where one is missing."""
        if y.ndim == self.position_ndim + 1:
            y = y[..., None]
        elif y.ndim == self.position_ndim + 2:
            y = y.movedim(self.output_axis or -1, -1)
        else:
            raise ErrbarError(
                f"The targets have shape {tuple(y.shape)}, but the module's outputs have "
                f"{self.position_ndim} position axes after the row axis."
            )
        if self.ignore_index is not None:
            y = y.masked_fill(y == self.ignore_index, torch.nan)
        if self.decodes_one_hot and y.shape[-1] > 1:
            y = (y * torch.arange(y.shape[-1], device=y.device)).sum(-1, keepdim=True)
        if self.shifts_labels:
            y = F.pad(y[:, 1:], (0, 0, 0, 1), value=torch.nan)
        return y
