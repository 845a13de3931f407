"""Scoring and calibration of short variational runs on the rows that they left out.

The noise scale is fitted to training residuals, which are smaller than those of new rows, and a KL
weight below 1 narrows q. Validation rows therefore select one factor for each.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from errbar.core.data import Data
from errbar.core.posterior import Samples
from errbar.methods.variational.posterior import MeanFieldGaussian
from errbar.training.noise import get_noise_scales, replace_noise_scales
from errbar.training.schedules import limit_sample_count
from errbar.training.selection import select_candidate

SAMPLE_COUNT = 32
# Each factor, and the standard errors by which it must score better than 1.
STD_FACTOR_MARGINS = {1.0: 0.0, 1.2: 0.5, 1.45: 1.0}
NOISE_FACTOR_MARGINS = {1.0: 0.0, 0.7: 1.0, 0.85: 1.0} | dict.fromkeys(
    (1.2, 1.45, 1.8, 2.3, 3), 0.0
)


class Split(NamedTuple):
    """Training and validation rows, and the seed that every candidate uses on them."""

    training: Data
    validation: Data
    seed: int


class SpreadFactors(NamedTuple):
    """The factors on every weight's σ and on the noise scales."""

    std: float = 1.0
    noise: float = 1.0

    def scale_posterior(self, posterior: MeanFieldGaussian) -> MeanFieldGaussian:
        """Return a copy of `posterior` with these factors applied."""
        network, likelihood, mean = posterior.network, posterior.likelihood, posterior.mean
        if self.noise != 1:
            scales = self.noise * get_noise_scales(network, likelihood, mean)
            mean = replace_noise_scales(network, likelihood, mean, scales)
        return replace(posterior, mean=mean, std=self.std * posterior.std)


Candidate = tuple[Sequence[MeanFieldGaussian], SpreadFactors]
"""One posterior for each split, and the factors with which they are scored."""


def select_on_splits(
    candidates: Sequence[Candidate], splits: Sequence[Split], margins: Sequence[float]
) -> int:
    """Return the index of the best of `candidates`; `margins` is as in `select_candidate`."""

    def draw_samples(posterior: MeanFieldGaussian, split: Split) -> Samples:
        network, rng = posterior.network, np.random.default_rng(split.seed)
        thetas = posterior.draw_samples(limit_sample_count(network, SAMPLE_COUNT), rng).thetas
        network, thetas = network.attach_statistics(thetas, split.training, rng, 0)
        return Samples(network, posterior.likelihood, thetas)

    folds = [
        (
            [draw_samples(factors.scale_posterior(fits[i]), split) for fits, factors in candidates],
            split.validation,
        )
        for i, split in enumerate(splits)
    ]
    return select_candidate(folds, margins)


def fit_noise_factor(
    posteriors: Sequence[MeanFieldGaussian], splits: Sequence[Split], std_factor: float = 1.0
) -> SpreadFactors:
    """Return `std_factor` with the noise factor that scores best on the validation rows."""
    options = [SpreadFactors(std_factor, noise) for noise in NOISE_FACTOR_MARGINS]
    candidates = [(posteriors, factors) for factors in options]
    return options[select_on_splits(candidates, splits, list(NOISE_FACTOR_MARGINS.values()))]


def fit_spread_factors(
    posteriors: Sequence[MeanFieldGaussian], splits: Sequence[Split]
) -> SpreadFactors:
    """Return the two factors with which `posteriors`, one for each of `splits`, score best."""
    options = [fit_noise_factor(posteriors, splits, std) for std in STD_FACTOR_MARGINS]
    candidates = [(posteriors, factors) for factors in options]
    return options[select_on_splits(candidates, splits, list(STD_FACTOR_MARGINS.values()))]
