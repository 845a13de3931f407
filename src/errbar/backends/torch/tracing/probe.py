"""Running a module on a few probe rows, and recording its layer calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.interception import LayerCall, WeightHook
from errbar.backends.torch.runner import Parameters
from errbar.utils.batching import count_rows, take_rows

PROBE_SIZE = 3


class CallRecord(NamedTuple):
    """One layer call in a forward pass.

    Attributes:
        call: The function and its arguments.
        result: The layer's output.
        perturbation: A zero leaf added to `result`. Its gradient is that of `result`.
    """

    call: LayerCall
    result: Tensor
    perturbation: Tensor


Records = list[CallRecord]


class CallRecorder(WeightHook):
    """A layer hook that stores in `records`, by name, the calls whose weight is in `weights`."""

    def __init__(self, weights: Parameters) -> None:
        self._names = {id(weight): name for name, weight in weights.items()}
        self.records: dict[str, Records] = {}

    def tracks_weight(self, weight: object) -> bool:
        return id(weight) in self._names

    def __call__(self, call: LayerCall) -> Tensor:
        result, name = call.run(), self._names.get(id(call.arguments.get("weight")))
        if name is None:
            return result
        # The sum is a new tensor, so an in-place activation cannot overwrite `result`.
        perturbation = result.new_zeros(()).expand(result.shape).requires_grad_()
        self.records.setdefault(name, []).append(CallRecord(call, result, perturbation))
        return result + perturbation


def take_probe_rows(x: Inputs) -> Inputs:
    """Return the first `PROBE_SIZE` rows of `x`, repeating rows if it has fewer."""
    return take_rows(x, torch.arange(PROBE_SIZE) % count_rows(x))


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare in norm, with a looser tolerance for half precision and for TF32 on a GPU."""
    dtype = expected.dtype
    is_precise = dtype == torch.float64 or (dtype == torch.float32 and expected.is_cpu)
    return bool((actual - expected).norm() <= (2e-4 if is_precise else 5e-2) * expected.norm())
