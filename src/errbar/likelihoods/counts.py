"""The base class of the likelihoods for counts."""

from dataclasses import dataclass

from errbar.likelihoods.base import Support
from errbar.likelihoods.log_link import LogLinkLikelihood
from errbar.predictive.chunks import Outputs
from errbar.predictive.families.base import Adjustments, RowDistributions
from errbar.predictive.families.counts import CountDistributions
from errbar.utils.arrays import ArrayT


@dataclass(frozen=True)
class CountLikelihood(LogLinkLikelihood):
    """Counts whose mean is proportional to an exposure.

    The targets have one more column, the log exposure, if there is an exposure.

    Attributes:
        minimum: The smallest count, which is subtracted from the targets. Default 0.
    """

    supports_exposure = True

    minimum: int = 0

    @property
    def support(self) -> Support:
        return Support(self.minimum, is_integer=True)

    @property
    def kernel_constants(self) -> tuple[float, ...]:
        return (*super().kernel_constants, self.minimum)

    def split_targets(self, outputs: ArrayT, y: ArrayT) -> tuple[ArrayT, ArrayT]:
        """Return the counts above `minimum`, and their log means including the exposure."""
        log_mean, count = self.compute_log_mean(outputs)[0], self.target_count
        if y.shape[-1] > count:
            log_mean = log_mean + y[..., count:]
        return y[..., :count] - self.minimum, log_mean

    def offset_outputs(self, outputs: ArrayT, y: ArrayT) -> ArrayT:
        has_exposure = y.shape[-1] > self.target_count
        return outputs + y[..., self.target_count :] if has_exposure else outputs

    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        return super().compute_mean(outputs) + self.minimum

    def build_body(self, outputs: Outputs, adjustments: Adjustments) -> RowDistributions:
        return CountDistributions(*self.compute_parameters(outputs, adjustments), self.minimum)
