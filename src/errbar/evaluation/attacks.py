"""Adversarial attacks on the predictive mean, within an L∞ ball.

FGSM (Goodfellow et al., 2015) takes one step to the ball's boundary, along the gradient's sign.
PGD (Madry et al., 2018) continues from there with decreasing steps, projected onto the ball.
"""

import numpy as np

from errbar.evaluation.predictors import Predictor
from errbar.predictive.base import Predictive
from errbar.predictive.classification import ClassificationPredictive
from errbar.predictive.regression import RegressionPredictive

PGD_STEP_SIZES = (1.0, 0.6, 0.4, 0.25, 0.15)
"""In units of epsilon."""


def compute_loss_gradient(
    dist: Predictive, y: np.ndarray, censoring: np.ndarray | None = None
) -> np.ndarray:
    """Return the gradient of the attack's loss with respect to `dist.mean`, (rows, outputs).

    The loss of a value with a `censoring` code grows as the mean moves away from its tail.
    """
    if isinstance(dist, RegressionPredictive):
        errors = (dist.mean - y.reshape(dist.shape)).reshape(len(dist), -1)
        # Dividing by the mean absolute error weights the targets equally, whatever their units.
        scale = np.abs(errors).mean(axis=0)
        codes = 0 if censoring is None else censoring.reshape(errors.shape)
        signs = np.where(codes == 0, np.where(errors < 0, -1.0, 1.0), -codes)
        return signs / np.where(scale > 0, scale, 1)
    assert isinstance(dist, ClassificationPredictive)
    if dist.is_multilabel:
        return 1.0 - 2 * dist.encode_labels(y)
    # Raising the other classes avoids the cancellation in lowering a probability near 1.
    return (dist.encode_labels(y) != np.arange(len(dist.classes))).astype(float)


def compute_fgsm_direction(predictor: Predictor, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """Return the sign of the loss's gradient at `x`, given `grad` from `compute_loss_gradient`."""
    return np.sign(np.nan_to_num(predictor.compute_mean_gradient(x, grad))).astype(x.dtype)


def compute_pgd_direction(
    predictor: Predictor, x: np.ndarray, grad: np.ndarray, radius: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """Return PGD's perturbation of `x` in units of `radius`, from the initial `offset`."""
    for step_size in PGD_STEP_SIZES:
        direction = compute_fgsm_direction(predictor, x + radius * offset, grad)
        offset = np.clip(offset + step_size * direction, -1, 1)
    return offset
