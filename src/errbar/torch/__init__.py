"""Posteriors over your own PyTorch module, and Bayesian layers for your own training loop."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    message = 'errbar.torch needs PyTorch; in a clone of errbar, run: pip install ".[torch]"'
    raise ModuleNotFoundError(message, name="torch") from error

from errbar.backends.torch.graphs import GraphInputs
from errbar.torch.ensembles import ensemble
from errbar.torch.fitting import fit
from errbar.torch.nn.layers import (
    BayesianConv1d,
    BayesianConv2d,
    BayesianConv3d,
    BayesianEmbedding,
    BayesianLayer,
    BayesianLinear,
)
from errbar.torch.nn.models import (
    bayesianize,
    deterministic_layers,
    kl_divergence,
    mean_weights,
    prune,
    renyi_loss,
    sample_networks,
)
from errbar.torch.posterior import ModulePosterior, load
from errbar.torch.swag import SWAGCollector
from errbar.training.monitor import EpochReport

__all__ = [
    "BayesianConv1d",
    "BayesianConv2d",
    "BayesianConv3d",
    "BayesianEmbedding",
    "BayesianLayer",
    "BayesianLinear",
    "EpochReport",
    "GraphInputs",
    "ModulePosterior",
    "SWAGCollector",
    "bayesianize",
    "deterministic_layers",
    "ensemble",
    "fit",
    "kl_divergence",
    "load",
    "mean_weights",
    "prune",
    "renyi_loss",
    "sample_networks",
]
