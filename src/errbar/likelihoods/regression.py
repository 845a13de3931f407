"""The base class of likelihoods for numeric targets."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self, Unpack

from errbar.likelihoods.base import Likelihood, PredictiveOptions
from errbar.predictive.base import Predictive
from errbar.predictive.chunks import OutputChunks, Outputs
from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.families.outliers import OutlierComponent
from errbar.predictive.regression import RegressionPredictive
from errbar.predictive.transform import TargetTransform
from errbar.utils.arrays import ArrayT


@dataclass(frozen=True)
class RegressionLikelihood(Likelihood):
    """A likelihood whose predictive distribution is a `RegressionPredictive`.

    Attributes:
        outliers: A further mixture component for extreme targets, which only predictions use.
            Default None.
    """

    task = "regression"

    outliers: OutlierComponent | None = field(default=None, kw_only=True)

    @property
    def description(self) -> str:
        """The name, with any settings that tell users what is modeled."""
        return self.name

    @abstractmethod
    def build_body(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        """Return `build_distributions` without the point masses of `outliers`."""

    def compute_body_means(
        self, outputs: ArrayT, noise: ArrayT, transform: TargetTransform
    ) -> ArrayT:
        """Return `compute_target_means` without `outliers`."""
        return self.compute_mean(outputs)

    def build_distributions(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        """Return the mixture over the posterior samples in the numpy `outputs`."""
        body = self.build_body(outputs, adjustments)
        if self.outliers is None or not self.outliers.is_discrete:
            return body
        return self.outliers.add_atoms(body, 1 + 0 * outputs.values[:1, :, 0].astype(float))

    def compute_target_means(
        self, outputs: ArrayT, noise: ArrayT, transform: TargetTransform
    ) -> ArrayT:
        """Return each network's mean (..., rows, targets) in the targets' units, at exposure 1."""
        means = self.compute_body_means(outputs, noise, transform)
        return means if self.outliers is None else self.outliers.mix_means(means)

    def with_outliers(self, outliers: OutlierComponent) -> Self:
        """Return a copy whose predictions include `outliers`."""
        return replace(self, outliers=outliers)

    def build_predictive(
        self, chunks: OutputChunks, **options: Unpack[PredictiveOptions]
    ) -> Predictive:
        transform = options.get("transform") or TargetTransform.create_identity(self.target_count)
        return RegressionPredictive(
            self, chunks, transform, options.get("exposure"), inflation=options.get("inflation")
        )
