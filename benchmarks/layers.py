"""A training step of errbar's Bayesian layers, compared with bensemble's and bayesian-torch's.

    python benchmarks/layers.py

A step is a forward pass, the KL term, the backward pass and a fused Adam update, on one core, in
CPU time. Each pair samples the same variables: activations for bensemble, and weights for
bayesian-torch's reparameterization layers. The peers are in the dependency group `peers`.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from bayesian_torch.layers import Conv2dReparameterization, LinearReparameterization
from bayesian_torch.models.dnn_to_bnn import get_kl_loss
from bensemble.layers.conv import BayesianConv2d
from bensemble.layers.linear import BayesianLinear
from bensemble.utils import get_total_kl
from harness import print_environment, print_table
from torch import nn

import errbar.torch as ebt

ROUND_COUNT, SECONDS_PER_ROUND = 7, 0.15


class Library(NamedTuple):
    linear: Callable[..., nn.Module]
    conv: Callable[..., nn.Module]
    kl: Callable[[nn.Module], torch.Tensor]


def create_errbar_library(sampling: str) -> Library:
    layer_types = ebt.BayesianLinear, ebt.BayesianConv2d
    return Library(*(partial(cls, sampling=sampling) for cls in layer_types), ebt.kl_divergence)


def create_layer_without_kl(layer_type: type[nn.Module], *args, **kwargs) -> nn.Module:
    """Set the flag that bayesian-torch's own conversion sets, so that the KL is computed once."""
    layer = layer_type(*args, **kwargs)
    layer.dnn_to_bnn_flag = True
    return layer


PEERS_BY_SAMPLING = {
    "activations": ("bensemble", Library(BayesianLinear, BayesianConv2d, get_total_kl)),
    "weights": (
        "bayesian-torch",
        Library(
            partial(create_layer_without_kl, LinearReparameterization),
            partial(create_layer_without_kl, Conv2dReparameterization),
            get_kl_loss,
        ),
    ),
}


def build_mlp(widths: tuple[int, ...], library: Library) -> nn.Module:
    layers = [library.linear(widths[0], widths[1])]
    for fan_in, fan_out in pairwise(widths[1:]):
        layers += [nn.ReLU(), library.linear(fan_in, fan_out)]
    return nn.Sequential(*layers)


def build_cnn(library: Library) -> nn.Module:
    return nn.Sequential(
        library.conv(1, 16, 3, padding=1),
        nn.ReLU(),
        library.conv(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        library.linear(32 * 14 * 14, 10),
    )


NETWORKS = {
    "8-50-10, batch 32": (partial(build_mlp, (8, 50, 10)), (32, 8)),
    "784-256-256-10, batch 128": (partial(build_mlp, (784, 256, 256, 10)), (128, 784)),
    "two convolutions on 28x28, batch 32": (build_cnn, (32, 1, 28, 28)),
}


def build_training_step(network: str, library: Library) -> Callable[[], None]:
    build_model, shape = NETWORKS[network]
    model = build_model(library)
    x, y = torch.randn(shape), torch.randint(10, shape[:1])
    # The learning rate is tiny so that every library is timed at its initial weights.
    optimizer = torch.optim.Adam(model.parameters(), 1e-7, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        (F.cross_entropy(model(x), y) + library.kl(model) / 10_000).backward()
        optimizer.step()

    return step


def time_step_ms(step: Callable[[], None]) -> float:
    start_time, step_count = time.process_time(), 0
    while (elapsed := time.process_time() - start_time) < SECONDS_PER_ROUND:
        step()
        step_count += 1
    return 1e3 * elapsed / step_count


def measure_networks():
    for name in NETWORKS:
        for sampling, (peer_name, peer) in PEERS_BY_SAMPLING.items():
            libraries = create_errbar_library(sampling), peer
            steps = [build_training_step(name, library) for library in libraries]
            # Interleave the two libraries, so that background load affects both equally.
            rounds = [[time_step_ms(step) for step in steps] for _ in range(ROUND_COUNT)]
            errbar_time, peer_time = map(min, zip(*rounds, strict=True))
            speedup = f"{peer_time / errbar_time:.1f}"
            yield name, sampling, f"{errbar_time:.2f}", peer_name, f"{peer_time:.2f}", speedup


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_environment("torch", "bensemble", "bayesian-torch")
    header = "network", "sampling", "errbar (ms)", "peer", "peer (ms)", "speedup"
    print_table("A training step of the Bayesian layers", header, measure_networks())
