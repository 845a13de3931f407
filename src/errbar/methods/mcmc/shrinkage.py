"""Shrinkage of the samples' outputs towards their mean."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from errbar.core.posterior import Samples
from errbar.predictive.chunks import Outputs
from errbar.serialization.registry import stored


def shrink_outputs(values: np.ndarray, mean: np.ndarray, spread: float) -> np.ndarray:
    """Return `values` with their deviations from `mean` multiplied by `spread`."""
    return spread * values + (1 - spread) * mean


@stored("shrunk-samples")
@dataclass(frozen=True, eq=False)
class ShrunkSamples(Samples[np.ndarray]):
    """Samples whose prediction lies between averaging their probabilities and their logits.

    Attributes:
        spread: Multiplies each sample's deviation from the mean outputs. 1 is the plain mixture.
    """

    spread: float

    def compute_outputs(self, x: Any) -> Outputs:
        values, noise, _ = super().compute_outputs(x)
        return Outputs(shrink_outputs(values, values.mean(axis=0), self.spread), noise)

    def compute_mean_gradient(self, x: Any, cotangents: np.ndarray) -> np.ndarray:
        outputs = self.compute_outputs(x).values
        gradient = self.likelihood.backpropagate_mean(outputs, cotangents / len(self.thetas))
        gradient = shrink_outputs(gradient, gradient.mean(axis=0), self.spread)  # It is symmetric.
        return self.network.compute_input_gradient(self.thetas, x, gradient)
