"""Interception of the layer and dropout functions that a module calls.

A layer is identified by the function that it calls, so a subclass, or a bare
`F.linear(x, self.weight)`, is treated like the standard module.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from errbar.backends.torch.decompositions import DECOMPOSITIONS


def apply_transposed_linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `F.linear` for a `weight` of shape (inputs, units), as Hugging Face's GPT-2 does."""
    return torch.addmm(bias, input, weight)


_CONVOLUTION = "convolution", "input weight bias stride padding dilation groups"
_CHANNEL_NORM_ARGUMENTS = "input running_mean running_var weight bias"
LAYER_FUNCTIONS: dict[Any, tuple[str, str]] = {
    **dict.fromkeys((F.linear, apply_transposed_linear), ("linear", "input weight bias")),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONVOLUTION),
    F.embedding: ("embedding", "input weight padding_idx max_norm norm_type"),
    F.layer_norm: ("last-axes norm", "input normalized_shape weight bias eps"),
    F.rms_norm: ("last-axes norm", "input normalized_shape weight eps"),
    F.group_norm: ("channel norm", "input num_groups weight bias eps"),
    F.batch_norm: ("channel norm", f"{_CHANNEL_NORM_ARGUMENTS} training momentum eps"),
    F.instance_norm: ("channel norm", f"{_CHANNEL_NORM_ARGUMENTS} use_input_stats momentum eps"),
}
"""Each function's operation, and the names of its positional arguments."""

_CHANNEL_DROPOUTS = {F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout}
_ALPHA_DROPOUTS = {F.alpha_dropout, F.feature_alpha_dropout}
_DROPOUTS = {F.dropout, torch.dropout, *_CHANNEL_DROPOUTS, *_ALPHA_DROPOUTS}
_SELU_MIN = -1.7580993408473766


class LayerCall(NamedTuple):
    """One call of a `function` in `LAYER_FUNCTIONS`, with all `arguments` by name.

    It `is_internal` if it is part of another function, which only a `WeightHook` sees into.
    """

    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    is_internal: bool = False

    @property
    def operation(self) -> str:
        return LAYER_FUNCTIONS[self.function][0]

    def run(self, **overrides: Tensor | None) -> Tensor:
        """Call `function`, with `overrides` replacing the arguments of the same name."""
        return self.function(**{**self.arguments, **overrides})


LayerHook = Callable[[LayerCall], Tensor]


class WeightHook(ABC):
    """A `LayerHook` that also receives the products inside attention and recurrent functions."""

    @abstractmethod
    def __call__(self, call: LayerCall) -> Tensor: ...

    @abstractmethod
    def tracks_weight(self, weight: object) -> bool:
        """Return whether a fused function that uses `weight` must be decomposed."""

    def run_decomposed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of `function` by calls of this hook; None if that does not apply."""

        def apply_linear(input: Tensor, weight: Tensor, bias: Any, kind: Any = F.linear) -> Tensor:
            return self(LayerCall(kind, {"input": input, "weight": weight, "bias": bias}, True))

        if function is torch.addmm and not kwargs and self.tracks_weight(args[2]):
            return apply_linear(args[1], args[2], args[0], apply_transposed_linear)
        if function in DECOMPOSITIONS and any(map(self.tracks_weight, tree_leaves((args, kwargs)))):
            return DECOMPOSITIONS[function](apply_linear, *args, **kwargs)
        return None


@dataclass
class DropoutSampler:
    """Applies dropout with masks sampled from a private generator.

    Attributes:
        generator: The source of the masks.
        shared_row_count: The batch size if all rows share one mask. By default each has its own.
        call_count: The number of dropout calls so far.
    """

    generator: torch.Generator
    shared_row_count: int | None = None
    call_count: int = 0

    @classmethod
    def from_seed(cls, seed: int, row_count: int) -> Self:
        """Return a sampler whose masks depend only on `seed`, shared by all `row_count` rows."""
        return cls(torch.Generator().manual_seed(seed), row_count)

    def __call__(self, function: Callable[..., Tensor], values: Tensor, rate: float) -> Tensor:
        self.call_count += 1
        shape = list(values.shape)
        if function in _CHANNEL_DROPOUTS:
            shape[2:] = [1] * len(shape[2:])
        if self.shared_row_count is not None:
            shape = shape[1:] if shape[0] == self.shared_row_count else shape[-1:]
        uniform = torch.rand(shape, generator=self.generator, device=self.generator.device)
        mask = (uniform >= rate).to(values.device)
        if function in _ALPHA_DROPOUTS:
            gain = ((1 - rate) * (1 + rate * _SELU_MIN**2)) ** -0.5
            return gain * (torch.where(mask, values, _SELU_MIN) - rate * _SELU_MIN)
        return values * (mask.to(values.dtype) / max(1 - rate, 1e-4))


class InputGradientError(Exception):
    """Raised if a module calls `torch.autograd.grad` where `LayerInterceptor` does not allow it."""


@dataclass(eq=False)
class LayerInterceptor(TorchFunctionMode):
    """A context in which `hook` computes layer calls and `dropout` computes dropout calls.

    With `hook=None` layers run unchanged. With `dropout=None` dropout is off, even in training.

    Attributes:
        precision: A device type, and the dtype that replaces that of autocast on it. By default
            autocast is unchanged.
        allows_grad: Whether `torch.autograd.grad` may be called; True by default. It always
            creates a graph, which a module may request only in training mode.
    """

    hook: LayerHook | None
    dropout: DropoutSampler | None
    precision: tuple[str, torch.dtype] | None = None
    allows_grad: bool = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.precision and torch.is_autocast_enabled(self.precision[0]):
            torch.set_autocast_dtype(*self.precision)  # The autocast context restores it.
        if func is torch.autograd.grad:
            if not self.allows_grad:
                raise InputGradientError
            return func(*args, **kwargs | {"create_graph": True, "retain_graph": True})
        if func in _DROPOUTS:
            arguments = dict(zip(("input", "p"), args, strict=False), **kwargs)
            if self.dropout is None or arguments["p"] == 0:
                return arguments["input"]
            return self.dropout(func, arguments["input"], arguments["p"])
        if self.hook is not None and func in LAYER_FUNCTIONS:
            arguments = dict(zip(LAYER_FUNCTIONS[func][1].split(), args, strict=False), **kwargs)
            return self.hook(LayerCall(func, arguments))
        if isinstance(self.hook, WeightHook):
            result = self.hook.run_decomposed(func, args, kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)
