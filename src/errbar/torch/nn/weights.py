"""A factorized Gaussian posterior over one tensor, and its KL divergence from the prior."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from errbar.errors import ErrbarError
from errbar.methods.variational.bounds import compute_gaussian_kl
from errbar.predictive.densities import evaluate_gaussian


class GaussianWeights(nn.Module):
    """q = N(mean, exp(log_std)²) for posterior entry, with the prior N(prior_mean, prior_std²).

    Args:
        values: The initial `mean`. See `BayesianLayer` for the other arguments.

    Attributes:
        mean: The posterior mean, in the shape of `values`.
        log_std: The log of the posterior standard deviation, in the same shape.
        prior_mean: The prior mean, or None for zero.
        kept: The boolean pruning mask, False at pruned entries, or None before pruning. Its name
            is a key in users' `state_dict` checkpoints.
        padding_index: The embedding row that is not sampled, or None.
        frozen_value: If not None, the value that `sample` returns.
    """

    prior_mean: Tensor | None
    kept: Tensor | None

    def __init__(
        self, values: Tensor, initial_std: float | None, prior_std: float, centre_prior: bool
    ) -> None:
        super().__init__()
        if initial_std is None:
            initial_std = 0.05 * float(values.detach().float().square().mean().sqrt()) or 1e-3
        if not (0 < initial_std < math.inf and 0 < prior_std < math.inf):
            raise ErrbarError("initial_std and prior_std must be positive and finite.")
        self.mean = nn.Parameter(values.detach().clone())
        self.log_std = nn.Parameter(torch.full_like(self.mean, math.log(initial_std)))
        self.prior_std = prior_std
        self.register_buffer("prior_mean", values.detach().clone() if centre_prior else None)
        self.register_buffer("kept", None)
        self.padding_index: int | None = None
        self.frozen_value: Tensor | None = None
        self.register_load_state_dict_pre_hook(_allocate_mask)

    @property
    def active_mask(self) -> Tensor | None:
        """True at entries that are neither pruned nor padding; None if that is all entries."""
        if self.padding_index is None:
            return self.kept
        rows = torch.arange(len(self.mean), device=self.mean.device) != self.padding_index
        return rows[:, None].expand_as(self.mean) & (True if self.kept is None else self.kept)

    @property
    def masked_mean(self) -> Tensor:
        """`mean`, with pruned entries at zero."""
        return self.mean if self.kept is None else self.mean * self.kept

    @property
    def std(self) -> Tensor:
        std, active_mask = self.log_std.exp(), self.active_mask
        return std if active_mask is None else std * active_mask

    @property
    def variance(self) -> Tensor:
        log_std = self.log_std.float() if self.log_std.dtype == torch.float16 else self.log_std
        variance, active_mask = (2 * log_std).exp_(), self.active_mask
        return variance if active_mask is None else variance * active_mask

    def sample(self) -> Tensor:
        """Return `frozen_value` if it is set, or else a reparameterized sample."""
        if self.frozen_value is not None:
            return self.frozen_value
        return torch.addcmul(self.masked_mean, self.std, torch.randn_like(self.mean))

    def compute_log_ratio(self, weights: Tensor) -> Tensor:
        """Return log p(weights) − log q(weights), summed over the active entries."""
        prior_mean = 0.0 if self.prior_mean is None else self.prior_mean
        prior = evaluate_gaussian(weights, prior_mean, weights.new_tensor(self.prior_std))[0]
        return self._sum_active(
            prior - evaluate_gaussian(weights, self.mean, self.log_std.exp())[0]
        )

    def compute_kl(self) -> Tensor:
        """Return KL(q ‖ prior), summed over the active entries."""
        prior_mean = 0.0 if self.prior_mean is None else self.prior_mean
        terms = compute_gaussian_kl(self.mean, self.log_std.exp(), prior_mean, self.prior_std)
        return self._sum_active(terms)

    def _sum_active(self, terms: Tensor) -> Tensor:
        terms, active_mask = _cast_half_to_float(terms), self.active_mask
        return (terms if active_mask is None else terms * active_mask).sum()


def _allocate_mask(weights: GaussianWeights, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Allocate or remove the pruning mask of `weights` to match the `state` being loaded."""
    if f"{prefix}mean" in state:
        is_pruned = f"{prefix}kept" in state
        weights.kept = torch.ones_like(weights.mean, dtype=torch.bool) if is_pruned else None


def _cast_half_to_float(values: Tensor) -> Tensor:
    """Cast half-precision `values` to float32, so that their sum does not overflow."""
    return values if values.itemsize >= 4 else values.float()


def sum_kl_divergences(posteriors: Sequence[GaussianWeights]) -> Tensor:
    """Return the sum of KL(q ‖ prior) over `posteriors`."""
    fusable, terms = [], []
    for posterior in posteriors:
        if posterior.prior_mean is None and posterior.active_mask is None:
            fusable.append(posterior)
        else:
            terms.append(posterior.compute_kl())
    if fusable:
        tensors = [_cast_half_to_float(p) for q in fusable for p in (q.mean, q.log_std)]
        terms.append(_ZeroMeanKL.apply([q.prior_std for q in fusable], *tensors))
    return sum(terms[1:], terms[0])


class _ZeroMeanKL(torch.autograd.Function):
    """The sum of `compute_gaussian_kl` for zero-mean priors, fused into one autograd node.

    Unfused, it takes longer than the rest of a training step.
    """

    @staticmethod
    def forward(ctx: Any, prior_stds: list[float], *tensors: Tensor) -> Tensor:
        terms, saved, constant = [], [], 0.0
        for prior_std, mean, log_std in zip(prior_stds, tensors[::2], tensors[1::2], strict=True):
            std, flat = log_std.exp(), mean.flatten()
            squares = flat.dot(flat) + std.flatten().dot(std.flatten())
            terms.append(log_std.sum().sub_(squares, alpha=0.5 / prior_std**2))
            constant += len(flat) * (math.log(prior_std) - 0.5)
            saved += [mean, std]
        ctx.prior_stds = prior_stds
        ctx.save_for_backward(*saved)
        return constant - torch.stack(terms).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients, saved, negated_grad = [], ctx.saved_tensors, -grad_total
        for prior_std, mean, std in zip(ctx.prior_stds, saved[::2], saved[1::2], strict=True):
            factor = grad_total / prior_std**2
            gradients += [mean * factor, (std * factor).mul_(std).add_(negated_grad)]
        return None, *gradients
