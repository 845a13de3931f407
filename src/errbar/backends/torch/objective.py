"""The PyTorch backend's `Objective`: minibatches, gradients and random numbers for training."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from errbar.backends.torch.batch_norm import MIN_MOMENTUM, BatchStatisticsHook
from errbar.backends.torch.data import Minibatches, ModuleData
from errbar.backends.torch.flat import FlatModule
from errbar.backends.torch.inputs import map_tensors
from errbar.backends.torch.interception import DropoutSampler, LayerCall, LayerHook
from errbar.backends.torch.sampling import create_generator, create_local_hook
from errbar.core.data import Batch
from errbar.core.network import Objective
from errbar.likelihoods.base import Likelihood
from errbar.utils.arrays import get_widest_float
from errbar.utils.parallel import iter_interruptible_chunks


class ModuleObjective:
    """The log-likelihood of minibatches under a module, differentiated by autograd.

    No method but `run` waits for the device. A large minibatch runs in chunks, and only the last
    chunk's gradient is deferred to `backward`. The arguments are those of
    `Network.create_objective`.
    """

    def __init__(
        self,
        network: FlatModule,
        likelihood: Likelihood,
        data: ModuleData,
        batch_size: int,
        rng: np.random.Generator,
        dropout: bool,
        shuffle: bool,
    ) -> None:
        self.likelihood, self.row_count = likelihood, data.row_count
        self.batches_per_epoch = data.count_minibatches(batch_size)
        self._network, self._data, self._rng = network, data, rng.spawn(1)[0]
        self._generator = create_generator(self._rng, network.device)
        self._dropout = DropoutSampler(self._generator) if dropout else None
        self._hook: LayerHook | None = None
        if buffer_names := network.batch_norm_buffers:
            self._hook = BatchStatisticsHook(network.runner, buffer_names, MIN_MOMENTUM)
        self._minibatches = self._repeat_epochs(data, batch_size, shuffle)
        self._chunks: list[Batch] = []
        self._theta_size = network.weight_count + likelihood.noise_parameter_count
        tensors = network.runner.tensors
        names = [name for group in network.layout.groups for name in group.names]
        self._weights = _Leaves(network, self._theta_size, {name: tensors[name] for name in names})
        self._pending: tuple[Tensor, list[_Leaves]] | None = None
        self._variance_derivative: Tensor | float = 0.0

    def run(self, loop: Callable[..., None], start: int, stop: int, *state: Any) -> None:
        reference, arguments = self._weights.theta, list(state)
        accumulators = {i: array for i, array in enumerate(state) if isinstance(array, np.ndarray)}
        for index, array in accumulators.items():
            values = torch.from_numpy(array).to(get_widest_float(reference))
            arguments[index] = values.to(reference.device)
        for first, last in iter_interruptible_chunks(start, stop):
            loop(self, first, last, *arguments)
        for index, array in accumulators.items():
            array[...] = arguments[index].numpy(force=True)

    def load_next_batch(self) -> None:
        self._chunks = next(self._minibatches)

    def forward(self, theta: Tensor) -> Any:
        self._weights.load_values(theta)
        return self._evaluate_minibatch(self._hook, [self._weights])

    def forward_local(self, mean: Tensor, variance: Tensor) -> Any:
        """Sample the activations of local groups, and the weights of all others at once."""
        if self._sampled_mask is not None:
            std = (variance + 1e-30).sqrt_()
            normal = torch.empty_like(std).normal_(generator=self._generator)
            mean = torch.addcmul(mean, normal.mul_(self._sampled_mask), std)
            self._variance_derivative = normal.div_(std).mul_(0.5)
        self._weights.load_values(mean)
        self._variances.load_values(variance)
        moments = self._weights.parameters, self._variances.parameters
        fallback = self._hook or LayerCall.run
        hook = create_local_hook(self._network, self._generator, *moments, fallback)
        return self._evaluate_minibatch(hook, [self._weights, self._variances])

    def backward(self, theta: Tensor, gradient: Tensor) -> None:
        self._accumulate_gradient()
        gradient.copy_(self._weights.gradient)

    def backward_local(
        self, mean: Tensor, variance: Tensor, mean_gradient: Tensor, variance_gradient: Tensor
    ) -> None:
        self.backward(mean, mean_gradient)
        sampled_gradient = mean_gradient * self._variance_derivative
        torch.add(self._variances.gradient, sampled_gradient, out=variance_gradient)

    def fill_normal(self, out: Tensor) -> None:
        out.normal_(generator=self._generator)

    def sample_uniform(self) -> float:
        return self._rng.random()

    @cached_property
    def _variances(self) -> "_Leaves":
        """The variances of the local groups."""
        network = self._network
        groups = [group for group in network.layout.groups if group.is_local]
        shapes = {name: network.runner.shapes[name] for group in groups for name in group.names}
        templates = {name: network.create_zeros(*shape) for name, shape in shapes.items()}
        return _Leaves(network, self._theta_size, templates)

    @cached_property
    def _sampled_mask(self) -> Tensor | None:
        """1 for the entries of theta in groups that are not local, else 0; None if all are."""
        groups, mask = self._network.layout.groups, self._network.create_zeros(self._theta_size)
        for group, block in zip(groups, self._network.blocks, strict=False):
            mask[block.span].fill_(not group.is_local)
        return None if all(group.is_local for group in groups) else mask

    def _repeat_epochs(self, data: ModuleData, size: int, shuffle: bool) -> Minibatches:
        chunk_size = self._network.training_chunk_size

        def create_order_rng() -> np.random.Generator | None:
            if shuffle:
                return self._rng
            # Batch statistics need mixed rows, so every epoch has the same random order.
            return np.random.default_rng(0) if self._hook else None

        if self.batches_per_epoch == 1:
            rng = create_order_rng() if self._hook else None
            yield from repeat(next(data.iter_minibatches(size, chunk_size, rng)))
        while True:
            yield from data.iter_minibatches(size, chunk_size, create_order_rng())

    def _evaluate_minibatch(self, hook: LayerHook | None, leaves: list["_Leaves"]) -> Tensor:
        """Return the scaled log-likelihood, and prepare its gradient for `leaves`."""
        network, values, self._pending = self._network, [], None
        for x, y, weight in self._chunks:
            self._accumulate_gradient()
            with torch.enable_grad():
                parameters = network.restore_padding(self._weights.parameters)
                outputs = network.run(parameters, x, hook, self._dropout, autocast=True)
                noise = self._weights.noise
                value = self._data.sum_log_likelihood(self.likelihood, outputs, y, weight, noise)
            self._pending = (value, leaves) if value.requires_grad else None
            values.append(value.detach().to(get_widest_float(value)))
        return sum(values[1:], values[0]) * self.batches_per_epoch

    def _accumulate_gradient(self) -> None:
        if self._pending is None:
            return
        (value, leaves), self._pending = self._pending, None
        tensors = [tensor for each in leaves for tensor in each.tensors]
        gradients = torch.autograd.grad(value, tensors, allow_unused=True)
        views = (view for each in leaves for view in each.gradient_views)
        pairs = [pair for pair in zip(views, gradients, strict=True) if pair[1] is not None]
        if pairs:
            torch._foreach_add_(*map(list, zip(*pairs, strict=True)), alpha=self.batches_per_epoch)


class _Leaves:
    """Autograd leaves that are loaded from a flat vector, and their flat gradient.

    A leaf has its own memory: a view with a bias column would slow down the layer's kernel.

    Args:
        network: The layout of the flat vector.
        size: The length of theta.
        templates: For each parameter to load, a tensor with its shape, dtype and memory format.
    """

    def __init__(self, network: FlatModule, size: int, templates: dict[str, Tensor]) -> None:
        self.theta, self.gradient = network.create_zeros(size), network.create_zeros(size)

        def list_views(flat: Tensor, names: Iterable[str]) -> list[Tensor]:
            views = network.unflatten_weights(flat)
            return [*(views[name] for name in names), flat[network.weight_count :]]

        self._value_views = list_views(self.theta, templates)
        self.gradient_views = list_views(self.gradient, templates)
        self.parameters = {
            name: torch.empty_like(template, requires_grad=True)
            for name, template in templates.items()
        }
        self.noise = torch.empty_like(self._value_views[-1], requires_grad=True)
        self.tensors = [*self.parameters.values(), self.noise]

    @torch.no_grad()
    def load_values(self, theta: Tensor) -> None:
        """Copy `theta` to the leaves, and zero the gradient."""
        self.theta.copy_(theta)
        self.gradient.zero_()
        torch._foreach_copy_(self.tensors, self._value_views)


class NumbaObjectiveAdapter:
    """Runs the numba backend's `objective`, for `likelihood`, on NumPy views of CPU tensors."""

    def __init__(self, objective: Objective, likelihood: Likelihood, row_count: int) -> None:
        self._objective, self.batches_per_epoch = objective, objective.batches_per_epoch
        self.likelihood, self.row_count = likelihood, row_count

    def run(self, loop: Callable[..., None], start: int, stop: int, *state: Any) -> None:
        self._objective.run(loop, start, stop, *map_tensors(Tensor.numpy, state))
