"""The fidelity experiment: each candidate's predictions against those of the reference sampler.

One fit serves all regions, because its training rows exclude both the tail and the gap.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from errbar.errors import ErrbarError
from errbar.evaluation.diagnostics import Record
from errbar.evaluation.distances import Discretization, compute_wasserstein, discretize_predictive
from errbar.evaluation.ood_regions import OodRegion
from errbar.evaluation.predictors import Predictor
from errbar.methods.mcmc.convergence import compute_prediction_r_hat
from errbar.predictive.base import Predictive
from errbar.predictive.regression import RegressionPredictive
from errbar.tabular.splits import Split

MAX_SPLIT_COUNT = 3
"""The number of splits, and so of reference fits, that the experiment uses at most."""
MIN_TRAIN_ROW_COUNT = 10
MAX_REGION_ROW_COUNT = 200


@dataclass(frozen=True, eq=False)
class RegionSummary:
    """One fit's predictions of the rows of one region.

    Attributes:
        discretization: The predictive distribution.
        epistemic_std: The mean over the rows, (targets,); NaN for an external estimator.
        r_hat: The median R-hat of the predictions; NaN except for the reference.
    """

    discretization: Discretization
    epistemic_std: np.ndarray
    r_hat: float


def partition_rows(
    split: Split, regions: Sequence[OodRegion]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the training rows outside `regions`, and the evaluated rows by region name.

    A region is omitted if holding it out would leave too few training rows, or no test row inside.
    """
    (train, inside), held_out = split, {}
    for region in regions:
        other_train, other_test = train[~region.mask[train]], inside[~region.mask[inside]]
        if len(other_train) >= MIN_TRAIN_ROW_COUNT and len(other_test):
            train, inside = other_train, other_test
            held_out[region.kind] = np.flatnonzero(region.mask)
    return train, {"inside": inside} | held_out


def summarize_region(predictor: Predictor, X: object, *, is_reference: bool) -> RegionSummary:
    """Predict `X` without OOD inflation. Only the reference's summary has an R-hat."""
    inputs, r_hat = predictor.encode_inputs(X)._replace(ood=None), np.nan
    if is_reference:
        with suppress(ErrbarError):  # With too few samples for R-hat, it stays NaN.
            r_hat = float(np.median(compute_prediction_r_hat(predictor.model.posterior, inputs.x)))
    dist = predictor.predict(inputs)
    epistemic_std = _compute_epistemic_std(predictor, inputs.x, dist).mean(axis=0)
    return RegionSummary(discretize_predictive(dist), epistemic_std, r_hat)


def compare_summaries(summary: RegionSummary, reference: RegionSummary) -> Record:
    """Return the measured columns of a row of the `fidelity` table."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = float(np.mean(summary.epistemic_std / reference.epistemic_std))
    return {
        "wasserstein": compute_wasserstein(summary.discretization, reference.discretization),
        "epistemic_std_ratio": ratio,
        "reference_r_hat": reference.r_hat,
    }


def _compute_epistemic_std(predictor: Predictor, x: np.ndarray, dist: Predictive) -> np.ndarray:
    """Return each row's std between posterior samples: of the mean, or the probability vector."""
    if not predictor.has_posterior:
        return np.full(len(dist), np.nan)
    if isinstance(dist, RegressionPredictive):
        return dist.epistemic_std
    posterior = predictor.model.posterior
    probs = posterior.likelihood.compute_mean(posterior.compute_outputs(x).values.astype(float))
    return np.sqrt(probs.var(axis=0).sum(axis=-1))
