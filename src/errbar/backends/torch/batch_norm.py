"""Batch norm in training, and the running statistics of trained weights.

The module stays in evaluation mode. A layer hook switches the selected layers to batch statistics.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from errbar.backends.torch.data import Minibatches, ModuleData
from errbar.backends.torch.flat import FlatModule
from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.interception import DropoutSampler, LayerCall
from errbar.backends.torch.runner import ModuleRunner

MIN_MOMENTUM = 0.1
"""PyTorch's default weight of the latest batch in the running statistics."""
MAX_BATCH_SIZE = 256


class BatchStatisticsHook:
    """A layer hook: batch norm normalizes by the batch, and updates its buffers in place.

    Args:
        runner: The module whose buffers are updated.
        buffer_names: The running means and variances of the layers to switch.
        min_momentum: The minimum weight of the latest batch. Above it the buffers are the plain
            mean over this hook's batches, so their initial values have no effect.
    """

    def __init__(
        self, runner: ModuleRunner, buffer_names: Sequence[str], min_momentum: float
    ) -> None:
        self._call_counts = {id(runner.tensors[name]): 0 for name in buffer_names}
        self._min_momentum = min_momentum
        for name in buffer_names:  # A run that diverged may have left NaN, which no update removes.
            runner.tensors[name].nan_to_num_(1.0, 1.0, 1.0)

    def __call__(self, call: LayerCall) -> Tensor:
        key, values = id(call.arguments.get("running_mean")), call.arguments["input"]
        # One value per channel has no variance.
        if key not in self._call_counts or values.numel() <= values.shape[1]:
            return call.run()
        self._call_counts[key] += 1
        momentum = max(1 / self._call_counts[key], self._min_momentum)
        return call.function(**call.arguments | {"training": True, "momentum": momentum})


def find_batch_norm_buffers(network: FlatModule, x: Inputs) -> tuple[str, ...]:
    """Return the names of the running statistics of the batch norm layers that train.

    A layer trains if its weight is in the flat vector; without a weight, if its input depends on
    that vector. `x` are any inputs.
    """
    runner, found = network.runner, {}
    if len(runner.tensors) == len(runner.parameters):
        return ()
    names = {id(tensor): name for name, tensor in runner.tensors.items()}

    def record_buffers(call: LayerCall) -> Tensor:
        buffers = [call.arguments.get(key) for key in ("running_mean", "running_var")]
        if call.function is F.batch_norm and all(id(buffer) in names for buffer in buffers):
            weight = call.arguments.get("weight")
            if (call.arguments["input"] if weight is None else weight).requires_grad:
                found.update({names[id(buffer)]: buffer for buffer in buffers})
        return call.run()

    free_names = (name for group in network.layout.groups for name in group.names)
    with torch.enable_grad():
        runner(runner.create_leaves(free_names), x, record_buffers)
    return tuple(found)


@torch.no_grad()
def estimate_statistics(
    network: FlatModule,
    thetas: Tensor,
    data: ModuleData,
    row_count: int,
    rng: np.random.Generator,
    dropout: DropoutSampler | None = None,
) -> Tensor:
    """Return the concatenated buffers (samples, values) that suit each of `thetas`.

    Each theta runs on about `row_count` random rows of `data`, with `dropout` if given. The
    module's own buffers are left at the mean over the thetas.
    """
    buffer_names = network.batch_norm_buffers
    buffers = [network.runner.tensors[name] for name in buffer_names]
    batch_size = min(row_count, MAX_BATCH_SIZE)
    batch_count = min(math.ceil(row_count / batch_size), data.count_minibatches(batch_size))
    epochs: Iterator[Minibatches] = (
        data.iter_minibatches(batch_size, network.training_chunk_size, rng) for _ in repeat(None)
    )
    minibatches, rows = chain.from_iterable(epochs), []
    for theta in thetas:
        parameters = network.to_parameters(theta)
        hook = BatchStatisticsHook(network.runner, buffer_names, 0.0)
        for x, _, _ in chain.from_iterable(islice(minibatches, batch_count)):
            network.run(parameters, x, hook, dropout)
        rows.append(torch.cat([buffer.to(network.dtype) for buffer in buffers]))
    statistics = torch.stack(rows)
    means = statistics.mean(0).split([len(buffer) for buffer in buffers])
    network.runner.assign_tensors(dict(zip(buffer_names, means, strict=True)))
    return statistics
