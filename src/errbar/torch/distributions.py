"""Conversion of a posterior's outputs to `torch.distributions` objects in the user's units."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, distributions

from errbar.curvature.linalg import compute_cholesky
from errbar.likelihoods.base import Likelihood
from errbar.predictive.calibration import Calibration, ConformalCalibration, TemperatureCalibration
from errbar.predictive.chunks import Outputs
from errbar.predictive.components import ComponentModel
from errbar.predictive.transform import TargetTransform


class ObservationAxes(NamedTuple):
    """The user's axes of a batch of observations.

    Attributes:
        positions: (rows, *positions).
        target_axis: The negative index of the axis that holds several targets.
    """

    positions: tuple[int, ...]
    target_axis: int

    def restore_targets(self, values: Tensor) -> Tensor:
        """Reshape (observations, targets, components); one target gets no axis."""
        values = values.unflatten(0, self.positions)
        if values.shape[-2] == 1:
            return values.squeeze(-2)
        return values.movedim(-2, self.target_axis - 1)


class CorrelatedNormal(distributions.Normal):
    """Normal marginals, of batch shape (rows, targets), whose targets are sampled jointly.

    Args:
        loc: The means, (rows, targets).
        scale: The standard deviations, (rows, targets).
        correlation: The correlation between the targets, (rows, targets, targets).
        target_axis: The axis of the targets, if `loc` also has position axes; -1 by default.
    """

    def __init__(
        self, loc: Tensor, scale: Tensor, correlation: Tensor, target_axis: int = -1
    ) -> None:
        super().__init__(loc, scale)
        self.correlation, self.target_axis = correlation, target_axis

    @property
    def joint(self) -> distributions.MultivariateNormal:
        """The joint distribution of each row's targets, of batch shape (rows,)."""
        loc, scale = (values.movedim(self.target_axis, -1) for values in (self.loc, self.scale))
        root = scale[..., None] * compute_cholesky(self.correlation).to(scale.dtype)
        return distributions.MultivariateNormal(loc, scale_tril=root)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.joint.rsample(torch.Size(sample_shape)).movedim(-1, self.target_axis)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        loc, scale = self.loc.expand(batch_shape), self.scale.expand(batch_shape)
        return type(self)(loc, scale, self.correlation, self.target_axis)


def to_class_distribution(
    likelihood: Likelihood, logits: Tensor, calibration: Calibration | None, axes: ObservationAxes
) -> distributions.Distribution:
    """Average the probabilities of (samples, rows, outputs) `logits`, and apply `calibration`."""
    temperature = calibration.value if isinstance(calibration, TemperatureCalibration) else 1.0
    if likelihood.has_softmax_link:
        log_probs = logits.log_softmax(-1).logsumexp(0).unflatten(0, axes.positions)
        return distributions.Categorical(logits=log_probs / temperature)
    log_odds = F.logsigmoid(logits).logsumexp(0) - F.logsigmoid(-logits).logsumexp(0)
    return distributions.Bernoulli(
        logits=axes.restore_targets(log_odds[..., None])[..., 0] / temperature
    )


def to_regression_distribution(
    likelihood: ComponentModel,
    outputs: Outputs,
    units: TargetTransform,
    calibration: Calibration | None,
    axes: ObservationAxes,
) -> distributions.Distribution:
    """Return a mixture for each row and target, or a `Normal` if there is only one component.

    The standardized `outputs` are rescaled by `calibration`, then converted to `units`.
    """
    location, scale, log_weight, degrees = likelihood.compute_components(
        outputs.values, outputs.noise
    )
    if outputs.marginal_variance is not None:
        scale = (scale.square() + outputs.marginal_variance[..., None]).sqrt()
    standardized_std = scale[0, ..., 0]
    log_weight = torch.zeros_like(location) if log_weight is None else log_weight
    log_weight = log_weight - math.log(len(location))
    if isinstance(calibration, ConformalCalibration):
        factor = location.new_tensor(calibration.scale_factor)[:, None]
        mean = (log_weight.exp() * location).sum((0, -1), keepdim=True)
        location, scale = mean + factor * (location - mean), factor * scale
    offset, target_scale = (location.new_tensor(v)[:, None] for v in (units.offset, units.scale))

    def flatten_components(values: Tensor) -> Tensor:
        """Merge the first and last axes of (samples, rows, targets, components)."""
        return axes.restore_targets(values.expand(location.shape).movedim(0, -1).flatten(-2))

    loc, scale = map(flatten_components, (offset + target_scale * location, target_scale * scale))
    components: distributions.Distribution
    if degrees is not None:
        components = distributions.StudentT(flatten_components(degrees), loc, scale)
    elif loc.shape[-1] == 1 and outputs.covariance is not None:
        correlation = outputs.covariance[0] / (
            standardized_std[:, None] * standardized_std[..., None]
        )
        is_diagonal = torch.eye(location.shape[2], dtype=torch.bool, device=loc.device)
        correlation = correlation.masked_fill(is_diagonal, 1).unflatten(0, axes.positions)
        return CorrelatedNormal(loc[..., 0], scale[..., 0], correlation, axes.target_axis)
    elif loc.shape[-1] == 1:
        return distributions.Normal(loc[..., 0], scale[..., 0])
    else:
        components = distributions.Normal(loc, scale)
    weights = distributions.Categorical(logits=flatten_components(log_weight))
    return distributions.MixtureSameFamily(weights, components)
