"""Conversion of a multilayer perceptron's weights to an `nn.Sequential`."""

from collections.abc import Callable, Sequence

import numpy as np

try:
    import torch
    from torch import Tensor, nn
except ModuleNotFoundError as error:
    message = 'to_torch needs PyTorch; in a clone of errbar, run: pip install ".[torch]"'
    raise ModuleNotFoundError(message, name="torch") from error

TensorFunction = Callable[[Tensor], Tensor]


class Sine(nn.Module):
    """The activation function sin(x)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU, "sin": Sine}


def to_sequential(
    layers: Sequence[np.ndarray],
    activation: str,
    bins: np.ndarray,
    head: TensorFunction | None,
    stem: TensorFunction | None = None,
) -> nn.Sequential:
    """Build a float32 multilayer perceptron in evaluation mode.

    Args:
        layers: One matrix (outputs, inputs + 1) per layer, with the bias as its last column.
        activation: The key in `ACTIVATIONS` of the function between layers.
        bins: (bins, 3). The input column, lower edge and upper edge of each piecewise-linear bin.
        head: A function to apply to the last layer's outputs, or None.
        stem: A function from the inputs to the perceptron's features. Default None.
    """
    modules: list[nn.Module] = [] if stem is None else [FixedFunction(stem)]
    modules += [PiecewiseLinearBins(bins)] if len(bins) else []
    for matrix in layers:
        linear = nn.Linear(matrix.shape[1] - 1, len(matrix), device="meta")
        linear.weight = nn.Parameter(torch.tensor(matrix[:, :-1], dtype=torch.float32))
        linear.bias = nn.Parameter(torch.tensor(matrix[:, -1], dtype=torch.float32))
        modules += [linear, ACTIVATIONS[activation]()]
    return nn.Sequential(*modules[:-1], *([] if head is None else [FixedFunction(head)])).eval()


class PiecewiseLinearBins(nn.Module):
    """Appends one feature per bin, rising linearly from −½ at its lower edge to ½ at its upper."""

    columns: Tensor
    low: Tensor
    length: Tensor

    def __init__(self, bins: np.ndarray) -> None:
        super().__init__()
        columns, low, high = torch.tensor(bins).T
        self.register_buffer("columns", columns.long())
        self.register_buffer("low", low.float())
        self.register_buffer("length", (high - low).float())

    def forward(self, x: Tensor) -> Tensor:
        fractions = (x[..., self.columns] - self.low) / self.length
        return torch.cat([x, fractions.clamp(0, 1) - 0.5], -1)


class FixedFunction(nn.Module):
    """Applies `function`, which has no trainable parameters."""

    def __init__(self, function: TensorFunction) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: Tensor) -> Tensor:
        return self.function(values)
