"""Layers with independent Gaussian weights, for a user-written training loop.

They sample in both training and evaluation mode, from PyTorch's global generator.
"""

import copy
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from errbar.errors import ErrbarError
from errbar.torch.nn.weights import GaussianWeights

Sampling = Literal["activations", "weights"]


class BayesianLayer(nn.Module):
    """The base class of the Bayesian layers.

    Args:
        *args: Positional arguments of the corresponding `torch.nn` layer.
        prior_std: The standard deviation of the Gaussian prior; 1 by default.
        initial_std: The initial posterior standard deviation. By default, 5% of the root mean
            square of the initial weights.
        centre_prior: Whether the prior mean is the initial weights instead of zero; False by
            default.
        sampling: `"activations"`, the default, samples each row's outputs (Kingma et al., 2015).
            Gradients have lower variance, but the correlation between positions that share a
            weight, as in a convolution, is lost. `"weights"` samples the weights once per call.
        **kwargs: Keyword arguments of the corresponding `torch.nn` layer.

    Attributes:
        weight_posterior: Has the parameters `mean` and `log_std`, each in the weight's shape.
        bias_posterior: The same for the bias, or None if there is no bias.
    """

    deterministic_type: ClassVar[type[nn.Module]]

    def __init__(
        self,
        *args: Any,
        prior_std: float = 1.0,
        initial_std: float | None = None,
        centre_prior: bool = False,
        sampling: Sampling = "activations",
        _source: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if sampling not in ("activations", "weights"):
            raise ErrbarError(f"sampling must be 'activations' or 'weights', not {sampling!r}.")
        source: Any = self.deterministic_type(*args, **kwargs) if _source is None else _source
        bias, settings = getattr(source, "bias", None), (initial_std, prior_std, centre_prior)
        self.weight_posterior = GaussianWeights(source.weight, *settings)
        self.bias_posterior = None if bias is None else GaussianWeights(bias, *settings)
        self.sampling = sampling
        # An unregistered copy of `source` on the meta device stores its configuration.
        placeholders = {id(p): nn.Parameter(p.to("meta")) for p in source.parameters()}
        vars(self)["_template"] = copy.deepcopy(source, placeholders)
        names = [name for name in source.__constants__ if hasattr(source, name)]
        vars(self).update({name: getattr(source, name) for name in names})
        self.train(source.training)

    @property
    def weight(self) -> Tensor:
        """A new sample, for parent modules such as attention that read `weight` directly."""
        return self.weight_posterior.sample()

    @property
    def bias(self) -> Tensor | None:
        return None if self.bias_posterior is None else self.bias_posterior.sample()

    def sample_layer(self) -> nn.Module:
        """Return the corresponding `torch.nn` layer with one sample of the weights."""
        layer = copy.deepcopy(vars(self)["_template"])
        for name, _ in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(getattr(self, name).detach().clone()))
        return layer.train(self.training)

    def extra_repr(self) -> str:
        return f"{vars(self)['_template'].extra_repr()}, sampling={self.sampling}"


class _AffineLayer(BayesianLayer):
    def _apply_weights(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return vars(self)["_template"]._conv_forward(x, weight, bias)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight_posterior, self.bias_posterior
        if self.sampling == "weights" or weight.frozen_value is not None:
            return self._apply_weights(input, self.weight, self.bias)
        bias_mean = None if bias is None else bias.masked_mean
        mean = self._apply_weights(input, weight.masked_mean, bias_mean)
        if mean.dtype != torch.float16:
            return _SampleNormal.apply(mean, self._compute_variance(input))
        # The variance can overflow or underflow float16.
        with torch.autocast(mean.device.type, enabled=False):
            return _SampleNormal.apply(mean.float(), self._compute_variance(input.float())).half()

    def _compute_variance(self, x: Tensor) -> Tensor:
        weight, bias = self.weight_posterior, self.bias_posterior
        return self._apply_weights(x * x, weight.variance, None if bias is None else bias.variance)


class _SampleNormal(torch.autograd.Function):
    """Computes mean + ε·√variance, with a finite gradient where `variance` is zero."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor) -> Tensor:
        std = variance.clamp_min(torch.finfo(variance.dtype).tiny).sqrt_()
        noise = torch.randn_like(mean)
        sample = torch.addcmul(mean, noise, std)
        ctx.save_for_backward(noise.div_(std).mul_(0.5))
        return sample

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_sample: Tensor) -> tuple[Tensor, Tensor]:
        return grad_sample, grad_sample * ctx.saved_tensors[0]


class BayesianLinear(_AffineLayer):
    """`nn.Linear` with Gaussian weights. See `BayesianLayer` for the arguments."""

    deterministic_type = nn.Linear

    def _apply_weights(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)


class BayesianConv1d(_AffineLayer):
    """`nn.Conv1d` with Gaussian weights. See `BayesianLayer` for the arguments."""

    deterministic_type = nn.Conv1d


class BayesianConv2d(_AffineLayer):
    """`nn.Conv2d` with Gaussian weights. See `BayesianLayer` for the arguments."""

    deterministic_type = nn.Conv2d


class BayesianConv3d(_AffineLayer):
    """`nn.Conv3d` with Gaussian weights. See `BayesianLayer` for the arguments."""

    deterministic_type = nn.Conv3d


class BayesianEmbedding(BayesianLayer):
    """`nn.Embedding` with Gaussian rows. It samples weights, except at `padding_idx`."""

    deterministic_type = nn.Embedding
    padding_idx: int | None
    max_norm: float | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "sampling": "weights"})
        if self.max_norm is not None:
            raise ErrbarError("BayesianEmbedding does not support max_norm; use prior_std instead.")
        self.weight_posterior.padding_index = self.padding_idx

    def forward(self, input: Tensor) -> Tensor:
        table = self.weight_posterior
        is_small = input.numel() >= len(table.mean)
        if is_small or table.frozen_value is not None or table.kept is not None:
            return F.embedding(input, self.weight, self.padding_idx)
        # For a large table, sample only the rows that `input` indexes.
        unique_indices, inverse_indices = input.unique(return_inverse=True)
        mean = F.embedding(unique_indices, table.mean, self.padding_idx)
        log_std = F.embedding(unique_indices, table.log_std, self.padding_idx)
        noise = torch.randn_like(mean)
        if self.padding_idx is not None:
            noise *= (unique_indices != self.padding_idx)[:, None]
        return F.embedding(inverse_indices, torch.addcmul(mean, noise, log_std.exp()))


LAYER_TYPES = BayesianLinear, BayesianConv1d, BayesianConv2d, BayesianConv3d, BayesianEmbedding
