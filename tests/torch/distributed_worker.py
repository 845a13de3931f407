"""Run by test_distributed.py: as one rank of two, or imported for the single-process results."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import errbar.torch as ebt


def compute_results(rank=0, rank_count=1):
    torch.manual_seed(0)
    layers = nn.Embedding(6, 3, padding_idx=0), nn.Conv1d(4, 2, 2), nn.LayerNorm(2), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(4, 3)).double()
    x, labels = torch.randint(6, (41, 4)), torch.randint(3, (41,))
    targets = net(x).detach() + 0.1 * torch.randn(41, 3)
    wrap = DistributedDataParallel if rank_count > 1 else lambda module: module
    results = {}

    for name, y, method in [
        ("classification", labels, "laplace"),
        # The damping is a Monte Carlo estimate, which depends on how the rows are sharded.
        ("regression", targets, "laplace:damping=false"),
        ("diagonal", targets, "laplace:curvature=diagonal"),
        ("full", labels, "laplace:curvature=full"),
    ]:
        rows = TensorDataset(x, y)
        loader = DataLoader(rows, 8, sampler=DistributedSampler(rows) if rank_count > 1 else None)
        posterior = ebt.fit(wrap(net), loader, method, random_state=0)
        results[name] = posterior.moments(), posterior(x).log_prob(y)

    # With weights sampled from one seed, two half batches give the full batch's step.
    shard = slice(rank, 40, rank_count)
    model = wrap(ebt.bayesianize(net, sampling="weights"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def compute_nll():
        return F.cross_entropy(model(x[shard]), labels[shard])

    for step in range(6):
        torch.manual_seed(step)
        optimizer.zero_grad()
        if step % 2:
            ebt.renyi_loss(model, compute_nll, 40, alpha=1, samples=2).backward()
        else:
            (compute_nll() + ebt.kl_divergence(model) / 40).backward()
        optimizer.step()
    results["layers"] = [parameter.detach().clone() for parameter in model.parameters()]

    torch.manual_seed(rank)
    model = wrap(ebt.bayesianize(net))
    (compute_nll() + ebt.kl_divergence(model) / 40).backward()
    results["independent noise"] = [parameter.grad for parameter in model.parameters()]
    return results


if __name__ == "__main__":
    output_directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    store, timeout = (output_directory / "store").as_uri(), timedelta(seconds=120)
    distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    torch.save(compute_results(rank, 2), output_directory / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
