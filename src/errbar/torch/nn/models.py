"""Operations on a model with Bayesian layers: conversion, losses, sampling and pruning."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from errbar.backends.torch.runner import alias_parameters, copy_module, copy_with_replacements
from errbar.errors import ErrbarError
from errbar.methods.variational.bounds import PRUNING_SIGNAL_TO_NOISE, compute_renyi_bound
from errbar.torch.nn.layers import LAYER_TYPES, BayesianLayer
from errbar.torch.nn.weights import GaussianWeights, sum_kl_divergences

logger = logging.getLogger(__name__)


def bayesianize(net: nn.Module, **options: Any) -> nn.Module:
    """Convert the linear, convolutional and embedding layers of a module to Bayesian layers.

    Other layers stay deterministic, as do those with frozen, tied or computed weights, hooks or a
    custom `forward`. Their names are logged, and `deterministic_layers` lists them.

    Args:
        net: The module to convert. It is not modified.
        **options: Keyword arguments of `BayesianLayer`.

    Returns:
        A copy of `net` whose posterior means are its current weights.
    """
    net = copy_module(net)
    use_counts = Counter(id(p) for layer in net.modules() for p in layer.parameters(False))
    replacements = {
        id(layer): layer_type(_source=layer, **options)
        for layer in net.modules()
        for layer_type in LAYER_TYPES
        if _is_standard_layer(layer, layer_type.deterministic_type)
        and all(p.requires_grad and use_counts[id(p)] == 1 for p in layer.parameters())
    }
    if not replacements:
        raise ErrbarError("net has no trainable linear, convolutional or embedding layer.")
    converted = copy_with_replacements(net, replacements)
    if names := deterministic_layers(converted):
        logger.warning("These layers stay deterministic: %s", ", ".join(names))
    return converted


def _is_standard_layer(layer: nn.Module, layer_type: type[nn.Module]) -> bool:
    return (
        isinstance(layer, layer_type)
        and type(layer).forward is layer_type.forward
        and {name for name, _ in layer.named_parameters()} in ({"weight"}, {"weight", "bias"})
        and getattr(layer, "max_norm", None) is None
        and not (layer._forward_hooks or layer._forward_pre_hooks)
    )


def deterministic_layers(model: nn.Module) -> list[str]:
    """List the layers that have parameters but no posterior.

    Args:
        model: Any module.

    Returns:
        The qualified names of the layers, or the class name for `model` itself.
    """
    return [
        name or type(layer).__name__
        for name, layer in model.named_modules()
        if not isinstance(layer, GaussianWeights) and list(layer.parameters(recurse=False))
    ]


def _list_posteriors(model: nn.Module) -> list[GaussianWeights]:
    posteriors = [module for module in model.modules() if isinstance(module, GaussianWeights)]
    if not posteriors:
        raise ErrbarError("model has no Bayesian layers; convert it with bayesianize.")
    return posteriors


@contextmanager
def _freeze_weights(posteriors: list[GaussianWeights], values: Sequence[Tensor]) -> Iterator[None]:
    """Make each of `posteriors` return its entry of `values` inside the context."""
    previous_values = [posterior.frozen_value for posterior in posteriors]
    try:
        for posterior, value in zip(posteriors, values, strict=True):
            vars(posterior)["frozen_value"] = value  # setattr would register a parameter.
        yield
    finally:
        for posterior, previous_value in zip(posteriors, previous_values, strict=True):
            vars(posterior)["frozen_value"] = previous_value


@contextmanager
def mean_weights(model: nn.Module) -> Iterator[nn.Module]:
    """Make the Bayesian layers use their posterior means inside a `with` block.

    Args:
        model: A module with Bayesian layers.

    Yields:
        `model`.
    """
    posteriors = _list_posteriors(model)
    with _freeze_weights(posteriors, [posterior.masked_mean for posterior in posteriors]):
        yield model


def kl_divergence(model: nn.Module) -> Tensor:
    """Compute KL(q ‖ prior), summed over all weights.

    Args:
        model: A module with Bayesian layers.

    Returns:
        A scalar. Divide it by the number of training rows before adding it to a mean loss.
    """
    return sum_kl_divergences(_list_posteriors(model))


def renyi_loss(
    model: nn.Module,
    nll: Callable[[], Tensor],
    row_count: int,
    *,
    alpha: float = 0.5,
    samples: int = 10,
) -> Tensor:
    """Estimate the negative Rényi bound (Li and Turner, 2016) per training row.

    Args:
        model: A module with Bayesian layers.
        nll: Runs `model` on the batch and returns its mean negative log-likelihood.
        row_count: The number of rows in the training set.
        alpha: The order of the Rényi divergence; 0.5 by default. 1 gives the ELBO.
        samples: The number of weight samples, each with one call of `nll`; 10 by default.

    Returns:
        A scalar loss.
    """
    if samples < 1 or row_count < 1 or math.isnan(alpha):
        raise ErrbarError("samples and row_count must be at least 1, and alpha must not be NaN.")
    posteriors, log_weights = _list_posteriors(model), []
    for _ in range(samples):
        weights = [posterior.sample() for posterior in posteriors]
        with _freeze_weights(posteriors, weights):
            log_likelihood = -row_count * nll().mean()
        log_ratios = map(GaussianWeights.compute_log_ratio, posteriors, weights)
        log_weights.append(sum(log_ratios, log_likelihood))
    return -compute_renyi_bound(torch.stack(log_weights), alpha) / row_count


def sample_networks(model: nn.Module, count: int) -> list[nn.Module]:
    """Sample deterministic networks, using PyTorch's global generator.

    Args:
        model: A module with Bayesian layers. It is not modified.
        count: The number of networks.

    Returns:
        `count` copies of `model` in evaluation mode, with standard layers and sampled weights.
        They share one copy of the parameters with `requires_grad=False`.
    """
    _list_posteriors(model)
    model = copy_module(model).eval()
    layers = [layer for layer in model.modules() if isinstance(layer, BayesianLayer)]
    samples = ({id(layer): layer.sample_layer() for layer in layers} for _ in range(count))
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    return [copy_with_replacements(model, sample | alias_parameters(frozen)) for sample in samples]


@torch.no_grad()
def prune(model: nn.Module, threshold: float = PRUNING_SIGNAL_TO_NOISE) -> float:
    """Fix at zero the weights with a low signal-to-noise ratio (Graves, 2011).

    Args:
        model: A module with Bayesian layers. It is modified in place.
        threshold: Weights with |mean| / std below this are pruned; 0.83 by default.

    Returns:
        The fraction of all weights that are now pruned.
    """
    pruned_count = total_count = 0
    for posterior in _list_posteriors(model):
        mask = posterior.mean.abs() >= threshold * posterior.std
        posterior.kept = mask if posterior.kept is None else mask & posterior.kept
        pruned_count += int((~posterior.kept).sum())
        total_count += mask.numel()
    return pruned_count / total_count
