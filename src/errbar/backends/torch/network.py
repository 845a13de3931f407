"""The PyTorch backend's `Network`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from errbar.backends.numba.perceptron import Perceptron
from errbar.backends.torch.batch_norm import estimate_statistics
from errbar.backends.torch.data import ModuleData, TensorData
from errbar.backends.torch.flat import FlatModule
from errbar.backends.torch.gradients import as_differentiable_leaf, compute_vjp
from errbar.backends.torch.initialization import reinitialize_parameters
from errbar.backends.torch.inputs import Inputs, iter_chunks
from errbar.backends.torch.interception import DropoutSampler
from errbar.backends.torch.jvp import compute_jvps
from errbar.backends.torch.linearization import ModuleLinearization
from errbar.backends.torch.objective import ModuleObjective, NumbaObjectiveAdapter
from errbar.backends.torch.runner import seed_global_generators
from errbar.backends.torch.sampling import create_generator, sample_local_outputs
from errbar.backends.torch.tracing.groups import ParameterGroup
from errbar.core.data import ArrayData, Data
from errbar.core.network import Linearization, Network, Objective
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.serialization.registry import stored
from errbar.utils.batching import count_rows

MAX_VMAP_ACTIVATIONS = 2**19
"""The number of activations, over all networks in one `vmap` chunk, that fits the CPU cache."""
MIN_DEEP_MULTIPLICATIONS = 10**5
"""The cost of one row above which a module is deep."""
STATISTICS_ROW_FRACTION, MAX_STATISTICS_ROW_COUNT = 0.1, 8192
"""The rows that refresh batch norm: as a fraction of all trained rows, and at most per sample."""
MAX_PORTABLE_SAMPLE_SIZE = 2**20
"""Up to this many normal samples come from NumPy, and so are the same on every device."""


@stored("module")
@dataclass(frozen=True, eq=False)
class ModuleNetwork(FlatModule):
    """A user's module as a `Network`. `FlatModule` lists the first attributes.

    Attributes:
        pretrained: Whether the module's weights are already trained; False by default.
        use_numba: Whether training runs on the numba backend, which requires `is_mlp`; False by
            default.
        distributed: Whether the rows are sharded over `torch.distributed` ranks; False by default.
        initial_noise_scales: The noise scales from which training starts; None by default.
    """

    supports_jvps = True

    pretrained: bool = False
    use_numba: bool = False
    distributed: bool = False
    initial_noise_scales: np.ndarray | None = None

    @property
    def step_overhead_seconds(self) -> float:  # type: ignore[override]
        return (
            Perceptron.step_overhead_seconds if self.use_numba else 3e-4 + 1e-4 * len(self.blocks)
        )

    @property
    def is_deep(self) -> bool:  # type: ignore[override]
        return not self.use_numba and self.multiplications_per_row > MIN_DEEP_MULTIPLICATIONS

    @property
    def is_accelerated(self) -> bool:  # type: ignore[override]
        return self.device.type != "cpu"

    @property
    def multiplications_per_row(self) -> int:
        return self.weight_count if self.use_numba else self.layout.multiplications_per_row

    @property
    def fixed_parameters(self) -> list[str]:
        """The names of the module's parameters that are not in the flat vector."""
        free_names = {name for group in self.layout.groups for name in group.names}
        return [name for name in self.runner.parameters if name not in free_names]

    @property
    def is_mlp(self) -> bool:
        """Whether a `Perceptron` gives the same outputs for the same flat vector."""
        return self.layout.mlp_activation is not None and self.output_scaling is None

    def update_statistics(
        self,
        theta: Tensor,
        data: Data,
        rng: np.random.Generator,
        epoch_count: float,
        *,
        dropout: bool = False,
    ) -> None:
        if self.batch_norm_buffers:
            sampler = DropoutSampler(create_generator(rng, self.device)) if dropout else None
            self.estimate_statistics(theta[None], data, rng, epoch_count, sampler)

    def attach_statistics(
        self, thetas: Tensor, data: Data, rng: np.random.Generator, epoch_count: float
    ) -> tuple[Network, Tensor]:
        if not self.batch_norm_buffers:
            return self, thetas
        statistics = self.estimate_statistics(thetas, data, rng, epoch_count)
        return self.prepend_statistics(statistics, thetas)

    def estimate_statistics(
        self,
        thetas: Tensor,
        data: Data,
        rng: np.random.Generator,
        epoch_count: float,
        dropout: DropoutSampler | None = None,
    ) -> Tensor:
        """Return the `batch_norm_buffers` of each of `thetas`, at a fraction of `epoch_count`."""
        assert isinstance(data, ModuleData)
        row_count = int(STATISTICS_ROW_FRACTION * epoch_count * data.row_count / len(thetas))
        row_count = min(max(row_count, 32 if self.is_deep else 2048), MAX_STATISTICS_ROW_COUNT)
        return estimate_statistics(self, thetas, data, row_count, rng, dropout)

    def prepend_statistics(self, statistics: Tensor, thetas: Tensor) -> tuple[Network, Tensor]:
        """Return a network whose flat vector starts with `batch_norm_buffers`, and its stack."""
        shapes = self.runner.shapes
        groups = [ParameterGroup(name, tuple(shapes[name])) for name in self.batch_norm_buffers]
        layout = replace(self.layout, groups=(*groups, *self.layout.groups))
        network = replace(self, layout=layout, batch_norm_buffers=())
        return network, torch.cat([statistics, thetas], 1)

    def sum_over_ranks(self, array: Tensor) -> Tensor:
        if not self.distributed:
            return array
        total = array.to(self.device, memory_format=torch.contiguous_format, copy=True)
        torch.distributed.all_reduce(total)
        return total.to(array.device)

    def gather_over_ranks(self, array: Tensor) -> Tensor:
        if not self.distributed:
            return array
        counts = torch.zeros(torch.distributed.get_world_size(), dtype=torch.long)
        rank = torch.distributed.get_rank()
        counts[rank] = len(array)
        lengths = self.sum_over_ranks(counts).tolist()
        joined = array.new_zeros(sum(lengths), *array.shape[1:])
        joined.split(lengths)[rank].copy_(array)
        return self.sum_over_ranks(joined)

    def initialize_weights(self, rng: np.random.Generator, *, reinitialize: bool = False) -> Tensor:
        if not reinitialize:
            return self.flatten_parameters(self.runner.parameters)
        with seed_global_generators(int(rng.integers(2**63)), self.device):
            return self.flatten_parameters(reinitialize_parameters(self.runner))

    def compute_outputs(self, weights: Tensor, x: Inputs) -> Tensor:
        if (row_count := count_rows(x)) > self.chunk_size:
            return torch.cat(
                [self.compute_outputs(weights, c) for c in iter_chunks(x, self.chunk_size)], 1
            )

        def run_network(theta: Tensor) -> Tensor:
            seed = self.get_mask_seed(theta)
            dropout = DropoutSampler.from_seed(seed, row_count) if seed else None
            return self.run(self.to_parameters(theta), x, dropout=dropout)

        activation_count = row_count * self.layout.activations_per_row + self.weight_count // 8
        vmap_size = MAX_VMAP_ACTIVATIONS // activation_count
        if self.is_accelerated:
            vmap_size = self.chunk_size * self.layout.activations_per_row // activation_count
        if min(vmap_size, len(weights)) < 4 or not self.layout.supports_vmap or self.mask_seed:
            return torch.stack([run_network(theta) for theta in weights])
        with sdpa_kernel(SDPBackend.MATH):
            return torch.vmap(run_network, chunk_size=vmap_size)(weights)

    def get_mask_seed(self, theta: Tensor) -> int | None:
        """Return the seed of the frozen dropout mask of `theta`, or None if it has none."""
        return self.mask_seed and self.mask_seed + int(theta[self.weight_count - 1])

    def sample_local_outputs(
        self, mean: Tensor, variance: Tensor, x: Inputs, count: int, rng: np.random.Generator
    ) -> Tensor:
        moments = self.unflatten_weights(mean), self.unflatten_weights(variance)
        generator = create_generator(rng, self.device)
        samples = [sample_local_outputs(self, generator, x, *moments) for _ in range(count)]
        return torch.stack(samples)

    @torch.enable_grad()
    def compute_input_gradient(self, weights: Tensor, x: Inputs, cotangents: Tensor) -> Tensor:
        x = as_differentiable_leaf(x)
        cotangents = cotangents.expand(len(weights), -1, self.output_count)
        total, network_count = torch.zeros_like(x), max(self.chunk_size // len(x), 1)
        for thetas, grad_outputs in iter_chunks((weights, cotangents), network_count):
            total += torch.autograd.grad(self.compute_outputs(thetas, x), x, grad_outputs)[0]
        return total

    def linearize(self, weights: Tensor, x: Inputs) -> Linearization:
        return ModuleLinearization(self, weights, x)

    def sample_normals(self, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if math.prod(shape) <= MAX_PORTABLE_SAMPLE_SIZE:
            return super().sample_normals(shape, rng)
        generator = create_generator(rng, self.device)
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)

    def compute_jvps(
        self, weights: Tensor, tangents: Iterable[Tensor], x: Inputs
    ) -> tuple[Tensor, Tensor]:
        return compute_jvps(self, weights, tangents, x)

    @torch.enable_grad()
    def backpropagate_jvps(
        self,
        weights: Tensor,
        tangents: Iterable[Tensor],
        x: Inputs,
        grad_outputs: Tensor,
        grad_jvps: Tensor,
    ) -> Tensor:
        total, x = (
            self.compute_input_gradient(weights[None], x, grad_outputs),
            as_differentiable_leaf(x),
        )
        for tangent, cotangent in zip(tangents, grad_jvps, strict=True):
            total += compute_vjp(compute_jvps(self, weights, [tangent], x)[1], [x], cotangent)[
                0
            ].detach()
        return total

    def create_objective(
        self,
        likelihood: Likelihood,
        data: Data,
        batch_size: int,
        rng: np.random.Generator,
        *,
        dropout: float = 0.0,
        shuffle: bool = True,
    ) -> Objective:
        assert isinstance(data, ModuleData)
        if dropout > 0:
            self._require_dropout()
        if not self.use_numba or dropout > 0:
            return ModuleObjective(self, likelihood, data, batch_size, rng, dropout > 0, shuffle)
        assert isinstance(data, TensorData)
        x, y, weight = map(self.to_numpy, next(data.iter_batches(data.row_count)))
        *widths, output_count = (block.row_count for block in self.blocks)
        activation, dtype = str(self.layout.mlp_activation), x.dtype.name
        mlp = Perceptron(x.shape[1], tuple(widths), output_count, activation, dtype=dtype)
        rows = ArrayData.from_arrays(x, y, weight, dtype)
        numba_objective = mlp.create_objective(likelihood, rows, batch_size, rng, shuffle=shuffle)
        return cast(Objective, NumbaObjectiveAdapter(numba_objective, likelihood, data.row_count))

    def freeze_dropout(
        self, weights: Tensor, rate: float, count: int, rng: np.random.Generator
    ) -> tuple[Network, Tensor]:
        """Use the module's own dropout rates; `rate` is ignored."""
        self._require_dropout()
        network, own_weights = self, self.flatten_parameters(self.runner.parameters)
        if torch.equal(weights, own_weights):
            # The module has these weights, so each mask needs only the groups that are rescaled.
            scaling, groups = self.scaling, self.layout.groups
            names = {*scaling.heads, scaling.input_scaling and scaling.input_scaling.weight_name}
            smallest = min(groups, key=lambda group: math.prod(group.shape))
            groups = tuple(g for g in groups if g.weight_name in names) or (smallest,)
            network = replace(self, layout=replace(self.layout, groups=groups))
            weights = network.flatten_parameters(self.runner.parameters)
        thetas = torch.cat([weights.expand(count, -1), self.asarray(np.arange(count))[:, None]], 1)
        return replace(network, mask_seed=int(rng.integers(1, 2**31))), thetas

    def _require_dropout(self) -> None:
        if not self.layout.has_dropout:
            raise ErrbarError(
                "dropout: the module applies no dropout, so all samples would be identical; "
                "add nn.Dropout layers or choose another method."
            )
