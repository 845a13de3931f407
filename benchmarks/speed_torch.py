"""The training jobs as eager PyTorch loops, on in-memory tensors and with fused Adam."""

import math
import time
from itertools import pairwise

import speed_jobs as jobs
import torch
from harness import time_call
from torch import nn
from torch.nn import functional


class DeterministicLayer(nn.Module):
    """In every layer here, `forward` returns the outputs and the layer's penalty term."""

    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(fan_out, fan_in) / math.sqrt(fan_in + 1))
        self.bias = nn.Parameter(torch.zeros(fan_out))

    def forward(self, x):
        return functional.linear(x, self.weight, self.bias), 0.0  # The prior is weight_decay.


class MeanFieldLayer(nn.Module):
    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.mean = nn.Parameter(torch.randn(fan_in + 1, fan_out) / math.sqrt(fan_in + 1))
        self.log_std = nn.Parameter(torch.full_like(self.mean, jobs.INITIAL_LOG_STD))


class LocalReparameterizationLayer(MeanFieldLayer):
    def forward(self, x):
        variance = torch.exp(2 * self.log_std)
        mean = torch.addmm(self.mean[-1], x, self.mean[:-1])
        std = torch.addmm(variance[-1], x * x, variance[:-1]).sqrt()
        divergence = (0.5 * (self.mean**2 + variance) - self.log_std).sum()
        return mean + std * torch.randn_like(mean), divergence


class WeightSamplingLayer(MeanFieldLayer):
    def forward(self, x):
        normal = torch.randn(jobs.RENYI_SAMPLE_COUNT, *self.mean.shape)
        theta = self.mean + self.log_std.exp() * normal
        log_ratio = 0.5 * (theta**2 - normal**2).sum(dim=(1, 2)) - self.log_std.sum()
        return x @ theta[:, :-1] + theta[:, -1:], log_ratio


LAYERS = {
    "map": DeterministicLayer,
    "dropout": DeterministicLayer,
    "pvi": LocalReparameterizationLayer,
    "renyi": WeightSamplingLayer,
}


def time_step(job: jobs.Job) -> float:
    """Return the CPU seconds per step of `job`, in its fastest epoch."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    layer_type = LAYERS[job.method]
    layers = nn.ModuleList(layer_type(*sizes) for sizes in pairwise(job.widths))
    log_noise = nn.Parameter(torch.tensor(math.log(0.5)))
    parameters, decay = [*layers.parameters(), log_noise], layer_type is DeterministicLayer
    optimizer = torch.optim.Adam(parameters, jobs.LEARNING_RATE, weight_decay=decay, fused=True)
    inputs, targets = torch.from_numpy(job.x), torch.from_numpy(job.y)
    batch_count, epoch_seconds = len(inputs) // job.batch_size, []
    for _ in range(job.epochs):
        start_time = time.process_time()
        for rows in torch.randperm(len(inputs)).view(batch_count, -1):
            x, penalty = layers[0](inputs[rows])
            for layer in layers[1:]:
                x = x.relu()
                if job.method == "dropout":
                    x = functional.dropout(x, jobs.DROPOUT_RATE)
                x, layer_penalty = layer(x)
                penalty = penalty + layer_penalty
            z = (targets[rows] - x[..., 0]) * torch.exp(-log_noise)
            loss = batch_count * (0.5 * z * z + log_noise).sum(dim=-1) + penalty
            if job.method == "renyi":
                loss = torch.logsumexp((jobs.RENYI_ALPHA - 1) * loss, 0) / (jobs.RENYI_ALPHA - 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        epoch_seconds.append(time.process_time() - start_time)
    return min(epoch_seconds) / batch_count


def time_bensemble_update(job: jobs.Job) -> float:
    """Return the CPU seconds of one row update in bensemble's PBP."""
    from bensemble.methods.probabilistic_backpropagation import PBPEngine
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(1)
    engine = PBPEngine(layer_sizes=list(job.widths))
    rows = TensorDataset(torch.from_numpy(job.x), torch.from_numpy(job.y[:, None]))
    engine.fit(DataLoader(TensorDataset(*rows[:20]), batch_size=20), num_epochs=1)
    loader = DataLoader(rows, batch_size=len(rows))
    _, seconds = time_call(lambda: engine.fit(loader, num_epochs=job.epochs))
    return seconds / (job.epochs * len(rows))
