"""Frozen parameters, which samples share and a file replaces by fingerprints."""

import hashlib

import torch
from torch import Tensor, nn

from errbar.backends.torch.flat import FlatModule
from errbar.backends.torch.runner import ModuleRunner
from errbar.errors import ErrbarError
from errbar.utils.files import PathLike


def list_frozen_names(network: FlatModule) -> list[str]:
    """Return the names of the constant parameters that had `requires_grad=False`."""
    runner = network.runner
    variable = {*runner.trainable_names, *(n for g in network.layout.groups for n in g.names)}
    # An embedding with `max_norm` modifies its weight at each call.
    layers = (m for m in runner.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    modified = {id(layer.weight) for layer in layers if layer.max_norm is not None}
    parameters = runner.parameters.items()
    return [
        name for name, value in parameters if name not in variable and id(value) not in modified
    ]


def compute_fingerprint(parameter: Tensor) -> str:
    """Hash the values of `parameter` as float32, so that a wider dtype gives the same result."""
    values = parameter.detach().cpu()
    values = values.to(torch.float32) if values.is_floating_point() else values
    return hashlib.sha256(values.contiguous().numpy().data).hexdigest()[:16]


def verify_fingerprints(runner: ModuleRunner, fingerprints: dict[str, str], path: PathLike) -> None:
    """Raise unless the parameters of `runner` have the `fingerprints` from the file at `path`."""
    for name, expected in fingerprints.items():
        if compute_fingerprint(runner.tensors[name]) != expected:
            raise ErrbarError(
                f"{path} omits frozen parameters, and {name} in net differs from its fingerprint. "
                "Pass net with the frozen weights of the fit, in their dtype or a wider one, or "
                "save with include_frozen=True."
            )
