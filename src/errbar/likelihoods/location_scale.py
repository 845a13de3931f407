"""The base class of likelihoods for real-valued targets with additive noise."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np

from errbar.likelihoods.regression import RegressionLikelihood
from errbar.predictive.chunks import Outputs
from errbar.predictive.components import Components, evaluate_components
from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.families.continuous import ContinuousDistributions, compute_component_moments
from errbar.predictive.mixtures import Mixtures
from errbar.predictive.transform import TargetTransform
from errbar.utils.arrays import ArrayT, convert_like, get_namespace, log_sum_exp

MIN_TABLE_NOISE_STD = 1e-4
"""The default `min_noise_std` on a table, unless one scale serves all rows: float32 resolves it."""


@dataclass(frozen=True)
class LocationScaleLikelihood(RegressionLikelihood):
    """A mixture of Gaussian or Student's t components, whose mean is the first outputs.

    Attributes:
        min_noise_std: The minimum noise scale; 1e-6 by default.
        is_censored: Whether the training targets include censoring codes; False by default.
        noise_correlation: The correlation matrix of the Gaussian copula that joins the targets'
            noise, as rows. It affects only joint predictions. Default empty: independent noise.
    """

    standardizes_targets = True
    supports_censoring = True

    min_noise_std: float = 1e-6
    is_censored: bool = field(default=False, kw_only=True)
    noise_correlation: tuple[tuple[float, ...], ...] = field(default=(), kw_only=True)

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        if cls.is_homoscedastic_gaussian:
            return cls(y.shape[1])
        return cls(y.shape[1], MIN_TABLE_NOISE_STD)

    @property
    def has_identity_link(self) -> bool:  # type: ignore[override]
        return not self.is_censored

    @property
    def kernel_constants(self) -> tuple[float, ...]:
        return (self.min_noise_std, self.target_count)

    @property
    def noise_scale_count(self) -> int:
        return 0 if self.has_input_dependent_noise else self.target_count

    def with_min_noise_std(self, min_noise_std: float) -> Self:
        if not self.has_input_dependent_noise:
            return self
        return replace(self, min_noise_std=max(self.min_noise_std, min_noise_std))

    @abstractmethod
    def compute_components(self, outputs: ArrayT, noise: ArrayT) -> Components[ArrayT]:
        """Return each target's mixture components, given `outputs` and `noise`."""

    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        components, (y, codes) = self.compute_components(outputs, noise), self.split_censoring(y)
        terms = evaluate_components(components, y, codes)[0]
        if components.log_weight is not None:
            terms = log_sum_exp(terms + components.log_weight)
        return get_namespace(terms).sum(terms[..., 0], axis=-1)

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        return outputs[..., : self.target_count]

    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        grad_outputs = get_namespace(outputs).zeros_like(outputs)
        grad_outputs[..., : self.target_count] = cotangents
        return grad_outputs

    def compute_squared_residuals(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        """Return squared residuals, relative to the noise scale if that is constant.

        They are the expectations of an EM step: of a censored value, and of Student's precision.
        """
        y, codes = self.split_censoring(y)
        if self.has_input_dependent_noise:
            residuals = y - self.compute_mean(outputs)
            if codes is None:
                return residuals**2
            return get_namespace(y).where(residuals * codes < 0, 0.0, residuals**2)
        components = self.compute_components(outputs, noise)
        if codes is None and components.degrees is None:
            return ((y[..., None] - components.location) / components.scale)[..., 0] ** 2
        grad_scale = evaluate_components(components, y, codes)[1]
        return cast(ArrayT, abs(1 + components.scale * grad_scale)[..., 0])

    def compute_body_means(
        self, outputs: ArrayT, noise: ArrayT, transform: TargetTransform
    ) -> ArrayT:
        if transform.bounds:
            location, scale, log_weight, degrees = self.compute_components(outputs, noise)
            xp, axis = get_namespace(outputs), location.ndim - 2
            means = compute_component_moments(transform, location, scale, degrees, axis)[0]
            means = xp.sum(means if log_weight is None else means * xp.exp(log_weight), axis=-1)
        else:
            means = self.compute_mean(outputs) * convert_like(transform.scale, outputs)
            means = means + convert_like(transform.offset, outputs)
        return cast(ArrayT, means)

    def build_body(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        mixtures = Mixtures.from_outputs(self, outputs)
        if self.noise_correlation:
            mixtures = replace(mixtures, noise_correlation=np.array(self.noise_correlation))
        return ContinuousDistributions.from_mixtures(mixtures, adjustments, self.outliers)
