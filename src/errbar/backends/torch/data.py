"""Training data for a module: tensors in memory, or a re-iterable stream of batches."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from errbar.backends.torch.graphs import GraphInputs, is_graph_object
from errbar.backends.torch.inputs import (
    Inputs,
    iter_chunks,
    list_tensors,
    map_tensors,
    unpack_batch,
)
from errbar.backends.torch.memory import get_free_bytes
from errbar.backends.torch.output_format import OutputFormat
from errbar.core.data import Batch
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.missing import PLACEHOLDER_TARGET, compute_masked_log_prob
from errbar.utils.batching import take_rows

DataLike: TypeAlias = Iterable[Any] | TensorDataset
"""What `as_data` accepts: an (X, y) pair, a DataLoader, or any re-iterable of batches."""
RawBatches: TypeAlias = Iterator[tuple[Inputs, Tensor]]
"""Inputs and (rows, ...) targets, neither standardized nor moved to the device."""
Minibatches: TypeAlias = Iterator[list[Batch]]
"""Each minibatch as a list of chunks."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ModuleData(ABC):
    """The PyTorch backend's `Data`. Batches are standardized and moved to `device` when read.

    Attributes:
        dtype: The module's floating-point type.
        device: The module's device.
        target_offset: (targets,). Subtracted from the targets; 0 by default.
        target_scale: (targets,). Divides the targets after the offset; 1 by default.
        input_transform: The function that standardizes the inputs; None by default.
        output_format: The mapping of the targets to observations; by default one for each row.
        has_missing_targets: Whether any target is NaN or ignored; False by default.
        position_count: The observations in one row of the first batch; 1 by default.
    """

    dtype: torch.dtype
    device: torch.device
    target_offset: Tensor | float = 0.0
    target_scale: Tensor | float = 1.0
    input_transform: Callable[[Inputs], Tensor] | None = None
    output_format: OutputFormat = field(default_factory=OutputFormat)
    has_missing_targets: bool = False
    position_count: int = 1

    @property
    @abstractmethod
    def row_count(self) -> int: ...

    @abstractmethod
    def _read_source(self, rng: Generator | None = None) -> RawBatches:
        """Yield every row once, in the source's own batches. `rng` shuffles an indexed source."""

    @abstractmethod
    def iter_minibatches(self, size: int, chunk_size: int, rng: Generator | None) -> Minibatches:
        """Yield one epoch, shuffled by `rng`: about `size` rows each, in chunks of `chunk_size`."""

    @abstractmethod
    def split(self, held_out: int, rng: Generator) -> tuple[Self, Self]: ...

    def count_minibatches(self, size: int) -> int:
        """Return the number of minibatches of `size` rows in one epoch."""
        return math.ceil(self.row_count / size)

    def iter_raw_batches(self, size: int) -> RawBatches:
        """Yield every row once, in batches of at most `size` rows."""
        return (chunk for batch in self._read_source() for chunk in iter_chunks(batch, size))

    def iter_batches(self, size: int) -> Iterator[Batch]:
        return (self.prepare_batch(*batch) for batch in self.iter_raw_batches(size))

    def move_to_device(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on `device`. A copy to an accelerator does not wait for queued work."""
        return tensor.to(self.device, non_blocking=self.device.type != "cpu")

    def flatten_targets(self, x: Inputs, y: Tensor) -> Tensor:
        """Return the raw targets `y` of `x` as (observations, targets), with NaN if missing."""
        y = y[0] if isinstance(x, GraphInputs) else y
        return self.output_format.arrange_targets(y).flatten(0, -2)

    def sum_log_likelihood(
        self, likelihood: Likelihood, outputs: Tensor, y: Tensor, weight: Tensor, noise: Tensor
    ) -> Tensor:
        """Return the log-likelihood of a batch's `y` and `weight`, with no host synchronization."""
        if not self.has_missing_targets:
            return likelihood.log_prob(outputs, y, noise).sum()
        # A placeholder target may have a logit of −∞, so a zero weight must not multiply it.
        if likelihood.target_count == 1:
            return likelihood.log_prob(outputs, y, noise).where(weight > 0, 0).sum()
        return compute_masked_log_prob(likelihood, outputs, y, noise).where(weight > 0, 0).sum()

    def prepare_batch(self, x: Inputs, y: Tensor) -> Batch:
        """Standardize `x` and `y`, move them to `device`, and add the observations' weights."""
        dtype, y = torch.promote_types(self.dtype, torch.float32), self.flatten_targets(x, y)
        y = ((y - self.target_offset) / self.target_scale).to(dtype)
        x, y = (map_tensors(self.move_to_device, tree) for tree in (x, y))
        x = x if self.input_transform is None else self.input_transform(x)
        if not self.has_missing_targets:
            return x, y, y.new_ones(len(y))
        is_missing = y.isnan().all(1)
        return x, y.masked_fill(is_missing[:, None], PLACEHOLDER_TARGET), (~is_missing).to(dtype)


@dataclass(frozen=True, eq=False)
class TensorData(ModuleData):
    """Inputs `x` and (rows, ...) targets `y` in memory.

    Training copies them to `device` once if they fit there, and otherwise batch by batch.
    """

    x: Inputs
    y: Tensor

    @property
    def row_count(self) -> int:
        return len(self.y)

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return a copy with only the rows at `indices`."""
        x, y = take_rows((self.x, self.y), torch.from_numpy(indices))
        return replace(self, x=x, y=y)

    def _read_source(self, rng: Generator | None = None) -> RawBatches:
        yield self.x, self.y

    def iter_minibatches(self, size: int, chunk_size: int, rng: Generator | None) -> Minibatches:
        order = torch.from_numpy(
            rng.permutation(self.row_count) if rng else np.arange(self.row_count)
        )
        resident = self._resident_batch
        order = order if resident is None else self.move_to_device(order)
        for start, stop in _divide_range(self.row_count, self.count_minibatches(size)):
            chunks = order[start:stop].tensor_split(math.ceil((stop - start) / chunk_size))
            if resident is None:
                yield [self.prepare_batch(*take_rows((self.x, self.y), rows)) for rows in chunks]
            else:
                batches = (take_rows(resident, rows) for rows in chunks)
                yield [(x, y.flatten(0, 1), weight.flatten()) for x, y, weight in batches]

    @cached_property
    def _resident_batch(self) -> Batch | None:
        """All rows on `device`, with an axis for the observations of each row.

        It is None for a graph, and if the copy would exceed a quarter of the free memory.
        """
        if isinstance(self.x, GraphInputs):
            return None
        tensors = list_tensors((self.x, self.y))
        byte_count = sum(t.nbytes for t in tensors if t.device != self.device)
        if byte_count and 4 * byte_count > get_free_bytes(self.device):
            return None
        x, y, weight = self.prepare_batch(self.x, self.y)
        return x, y.unflatten(0, (self.row_count, -1)), weight.view(self.row_count, -1)

    def split(self, held_out: int, rng: Generator) -> tuple[Self, Self]:
        order = rng.permutation(self.row_count)
        return self.select_rows(order[held_out:]), self.select_rows(order[:held_out])


@dataclass(frozen=True, eq=False)
class StreamData(ModuleData):
    """Batches from an iterable that can be read repeatedly.

    Attributes:
        source: The iterable.
        filters: (seed, bound, is_below) triples, none by default. A row is included if
            `(hash(row, seed) < bound) == is_below` for every triple.
    """

    source: Iterable[Any]
    filters: tuple[tuple[int, float, bool], ...] = ()

    @cached_property
    def _row_and_batch_counts(self) -> tuple[int, int]:
        lengths = [len(y) for _, y in self._read_source()]
        return sum(lengths), len(lengths)

    @property
    def row_count(self) -> int:
        return self._row_and_batch_counts[0]

    def _read_source(self, rng: Generator | None = None) -> RawBatches:
        for batch in self.source:
            x, y = unpack_batch(batch, self.dtype)
            for seed, bound, is_below in self.filters:
                mask = torch.from_numpy((_hash_rows(x, y, seed) < bound) == is_below)
                x, y = take_rows((x, y), mask)
            if len(y):
                yield x, y

    def count_minibatches(self, size: int) -> int:
        return min(super().count_minibatches(size), self._row_and_batch_counts[1])

    def iter_minibatches(self, size: int, chunk_size: int, rng: Generator | None) -> Minibatches:
        """Group consecutive batches of `source` into minibatches of about `size` rows."""
        ranges = _divide_range(self._row_and_batch_counts[1], self.count_minibatches(size))
        batches = self._read_source(rng)
        for start, stop in ranges:
            groups = (iter_chunks(batch, chunk_size) for batch in islice(batches, stop - start))
            if chunks := [self.prepare_batch(*chunk) for group in groups for chunk in group]:
                yield chunks
            elif start == 0:
                raise ErrbarError("data yielded no batches on a later pass; pass a re-iterable.")

    def split(self, held_out: int, rng: Generator) -> tuple[Self, Self]:
        """Split by a hash of each row, because the order of `source` may change between passes."""
        seed = int(rng.integers(2**32))
        hashes = np.sort(np.concatenate([_hash_rows(x, y, seed) for x, y in self._read_source()]))
        if hashes[0] == hashes[-1]:
            raise ErrbarError("No rows of data can be held out: they are all identical.")
        bound = min(hashes[held_out - 1] + 1, hashes[-1])
        training, validation = ((*self.filters, (seed, bound, below)) for below in (False, True))
        return replace(self, filters=training), replace(self, filters=validation)


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedData(StreamData):
    """The rows at `indices` of the map-style data set of `source`, each read once per pass."""

    source: DataLoader[Any]
    indices: np.ndarray
    batch_size: int

    @cached_property
    def _row_and_batch_counts(self) -> tuple[int, int]:
        return len(self.indices), math.ceil(len(self.indices) / self.batch_size)

    def _read_source(self, rng: Generator | None = None) -> RawBatches:
        order = rng.permutation(self.indices) if rng else self.indices
        sampler = [rows.tolist() for rows in np.array_split(order, self._row_and_batch_counts[1])]
        return (unpack_batch(batch, self.dtype) for batch in _replace_batches(self.source, sampler))

    def split(self, held_out: int, rng: Generator) -> tuple[Self, Self]:
        order = rng.permutation(self.indices)
        return replace(self, indices=order[held_out:]), replace(self, indices=order[:held_out])


def as_data(data: DataLike, dtype: torch.dtype, device: torch.device) -> ModuleData:
    """Wrap the user's `data` for a module with this `dtype` and `device`."""
    if isinstance(data, TensorDataset):
        data = data.tensors
    is_batch = isinstance(data, tuple | list) and _is_single_batch(data)
    if is_batch or isinstance(data, Mapping) or is_graph_object(data):
        return TensorData(*unpack_batch(data, dtype), dtype=dtype, device=device)
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        return _wrap_loader(data, dtype, device)
    expected = "a DataLoader or an (X, y) pair"
    if isinstance(data, Iterator):
        raise ErrbarError(f"data is read more than once, so pass {expected}, not an iterator.")
    if isinstance(data, Dataset) or hasattr(data, "shape") or not isinstance(data, Iterable):
        raise ErrbarError(f"data must be {expected}, not a {type(data).__name__}.")
    return StreamData(data, dtype=dtype, device=device)


def _wrap_loader(loader: DataLoader[Any], dtype: torch.dtype, device: torch.device) -> ModuleData:
    """Wrap a `loader` of a map-style data set. A row counts once, however often it is sampled."""
    dataset, batch_sampler = loader.dataset, loader.batch_sampler
    if type(batch_sampler) is not BatchSampler:
        return StreamData(_drop_repeated_rows(loader), dtype=dtype, device=device)
    indices, size = (
        np.unique(_list_sampler_indices(batch_sampler.sampler)),
        batch_sampler.batch_size,
    )
    if type(dataset) is not TensorDataset or loader.collate_fn is not default_collate:
        return IndexedData(
            source=loader, indices=indices, batch_size=size, dtype=dtype, device=device
        )
    tensors = TensorData(*unpack_batch(dataset.tensors, dtype), dtype=dtype, device=device)
    is_complete = np.array_equal(indices, np.arange(len(dataset)))
    return tensors if is_complete else tensors.select_rows(indices)


def _drop_repeated_rows(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return `loader`, or if its batch sampler repeats an index, one epoch without the repeats."""
    batches = [
        batch.tolist() if isinstance(batch, Tensor) else list(batch)
        for batch in loader.batch_sampler or ()
    ]
    seen: set[Any] = set()
    unique_batches = []
    for batch in batches:
        if indices := [index for index in dict.fromkeys(batch) if index not in seen]:
            unique_batches.append(indices)
        seen.update(batch)
    return loader if unique_batches == batches else _replace_batches(loader, unique_batches)


def _replace_batches(loader: DataLoader[Any], batches: list[list[Any]]) -> DataLoader[Any]:
    """Return a copy of `loader` that reads the indices in `batches`."""
    names = "collate_fn num_workers pin_memory worker_init_fn multiprocessing_context"
    options = {name: getattr(loader, name) for name in names.split()}
    return DataLoader(loader.dataset, batch_sampler=batches, **options)


def _list_sampler_indices(sampler: Any) -> np.ndarray:
    """Return the indices that `sampler` can yield; for an unknown type, those of one epoch."""
    if isinstance(sampler, torch.utils.data.RandomSampler | torch.utils.data.SequentialSampler):
        return np.arange(len(sampler.data_source))
    if isinstance(sampler, torch.utils.data.WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.numpy(force=True))
    indices = np.fromiter(sampler, int)
    if isinstance(sampler, torch.utils.data.DistributedSampler):
        # Drop the repeated indices with which the sampler pads all ranks to one length.
        row_count = len(sampler.dataset)  # type: ignore[arg-type]
        return indices[: len(range(sampler.rank, row_count, sampler.num_replicas))]
    return indices


def _is_single_batch(data: tuple[Any, ...] | list[Any]) -> bool:
    """Return whether `data` is one (X, y) batch rather than a sequence of batches."""
    last = data[-1] if data else ()
    is_target_list = isinstance(last, list) and bool(last) and not hasattr(last[0], "shape")
    return is_target_list or not (isinstance(last, Mapping | tuple | list) or is_graph_object(last))


def _divide_range(length: int, count: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) of `count` near-equal subranges of `range(length)`."""
    return pairwise(index * length // count for index in range(count + 1))


def _hash_rows(x: Inputs, y: Tensor, seed: int) -> np.ndarray:
    tensors = (tensor for tensor in list_tensors((x, y)) if tensor.layout == torch.strided)
    columns = [tensor.reshape(len(y), -1).cpu().float() for tensor in tensors]
    checksums = np.array([zlib.crc32(row) for row in torch.cat(columns, 1).numpy()], np.int64)
    return checksums * (seed % 2**31 | 1) % 2**32
