import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from errbar.backends.torch.data import as_data

X, Y = torch.arange(50.0)[:, None], torch.arange(50.0)
PAIRS = list(zip(X, Y, strict=True))


class ShuffledDataset(IterableDataset):
    def __iter__(self):
        return (PAIRS[row] for row in torch.randperm(50))


DATA_FORMS = {
    "tensors": (X, Y),
    "arrays": [X.numpy(), Y.tolist()],
    "tensor loader": DataLoader(TensorDataset(X, Y), 8, shuffle=True, drop_last=True),
    "loader": DataLoader(PAIRS, 8, shuffle=True, drop_last=True),
    "sampler": DataLoader(PAIRS * 2, 8, sampler=SubsetRandomSampler(range(25, 75))),
    "weighted sampler": DataLoader(
        TensorDataset(X, Y), 8, sampler=WeightedRandomSampler(Y + 1, 500)
    ),
    "short weighted sampler": DataLoader(
        PAIRS * 2, 8, sampler=WeightedRandomSampler([1] * 50 + [0] * 50, 20)
    ),
    "replacement": DataLoader(PAIRS, 8, sampler=RandomSampler(PAIRS, True, 500)),
    "repeated indices": DataLoader(PAIRS, 8, sampler=[*range(50)] * 3),
    "batch sampler": DataLoader(
        PAIRS, batch_sampler=BatchSampler(WeightedRandomSampler(Y + 1, 500), 8, False)
    ),
    "overlapping batches": DataLoader(PAIRS, batch_sampler=[[0, 0], range(30), [1], range(20, 50)]),
    "iterable": DataLoader(ShuffledDataset(), 8),
    "two batches": [(X[:30], Y[:30]), (X[30:], Y[30:])],
}


def list_rows(batches):
    batches = list(batches)
    assert all(torch.equal(x, y) for x, y, _ in batches)
    return sorted(row for x, _, _ in batches for row in x[:, 0].tolist())


@pytest.fixture(params=DATA_FORMS)
def data(request):
    return as_data(DATA_FORMS[request.param], torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("size", [1, 16, 50])
def test_epoch_contains_every_row_once(data, size):
    minibatches = list(data.iter_minibatches(size, 5, np.random.default_rng(0)))
    chunks = [chunk for minibatch in minibatches for chunk in minibatch]
    assert len(minibatches) == data.count_minibatches(size)
    assert max(len(y) for _, y, _ in chunks) <= 5
    assert list_rows(chunks) == list_rows(data.iter_batches(size)) == list(range(50))


def test_split_is_disjoint_in_every_epoch(data):
    training, validation = data.split(10, np.random.default_rng(0))
    assert (training.row_count, validation.row_count) == (40, 10)
    for _ in range(2):
        assert sorted(
            list_rows(training.iter_batches(7)) + list_rows(validation.iter_batches(7))
        ) == list(range(50))
