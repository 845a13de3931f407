"""The predictions of an estimator from another library, as errbar's predictive distributions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.pipeline import Pipeline

from errbar.errors import ErrbarError
from errbar.evaluation.predictors import (
    EncodedInputs,
    Predictor,
    build_numeric_mask,
    get_numeric_inputs,
)
from errbar.evaluation.problem import Problem
from errbar.evaluation.scipy_predictive import ScipyPredictive
from errbar.io.frames import Table, find_columns, get_column_names, to_table
from errbar.predictive.base import Predictive, squeeze_targets
from errbar.predictive.classification import ClassificationPredictive
from errbar.tabular.encoding import Encoding
from errbar.tabular.exposure import read_exposure

MIN_PROBABILITY = np.finfo(float).eps
"""The floor of `sklearn.metrics.log_loss`: a label of probability 0 has an NLL of 36."""
MIN_RELATIVE_STD = np.finfo(float).eps
DISTRIBUTION_METHODS = ("predict_dist", "pred_dist")


@dataclass(frozen=True)
class EstimatorPredictor(Predictor):
    """A fitted estimator `model`, which has neither posterior samples nor input gradients.

    Attributes:
        problem: The data and the task.
        encoding: The encoding of the training rows, in whose units inputs are perturbed.
        uses_features: Whether `model` takes the encoded features instead of the table.
        dropped_indices: The columns of the table that `model` does not get.
    """

    has_posterior = False

    problem: Problem
    encoding: Encoding
    uses_features: bool = False
    dropped_indices: tuple[int, ...] = ()

    def encode_inputs(self, X: Any) -> EncodedInputs:
        return EncodedInputs(self.encoding.transform(X), table=to_table(X))

    def predict(self, inputs: EncodedInputs) -> Predictive:
        assert inputs.table is not None
        if self.uses_features:
            X: Table = append_exposure(inputs.x, self.encoding, inputs.table)
        else:
            X = drop_columns(self._perturb_table(inputs.table, inputs.x), self.dropped_indices)
        if self.problem.task == "regression":
            return predict_distribution(self.model, X)
        return predict_classes(self.model, X, np.unique(self.problem.y))

    def compute_input_stds(self, x: Any) -> np.ndarray | None:
        return build_numeric_mask(self.encoding)

    def _perturb_table(self, table: Table, x: np.ndarray) -> Table:
        """Return `table` with the numbers that the features `x` encode; NaN stays NaN."""
        if np.array_equal(x, self.encoding.transform(table)):
            return table
        encoding, frame = self.encoding, pd.DataFrame(table).copy()
        values = encoding.parse_table(table).values
        for name, index in get_numeric_inputs(encoding).items():
            decoded = encoding.offset[index] + encoding.scale[index] * x[:, index].astype(float)
            (column_index,) = find_columns([name], get_column_names(table))
            frame.isetitem(column_index, np.where(np.isnan(values[index]), np.nan, decoded))
        return frame if isinstance(table, pd.DataFrame) else frame.to_numpy()


def is_estimator(source: object) -> bool:
    """Return whether `source` is an instance with a `fit` method and a prediction method."""
    names = ("predict", "predict_proba", *DISTRIBUTION_METHODS)
    can_predict = any(hasattr(source, name) for name in names)
    return hasattr(source, "fit") and can_predict and not isinstance(source, type)


def drop_columns(table: Table, indices: tuple[int, ...]) -> Table:
    """Return a copy of `table` without the columns at `indices`."""
    kept = np.delete(np.arange(table.shape[1]), indices)
    return table.iloc[:, kept] if isinstance(table, pd.DataFrame) else table[:, kept]


def append_exposure(features: np.ndarray, encoding: Encoding, table: Table) -> np.ndarray:
    """Return the `features` of `table` as float64, followed by any exposure in `table`."""
    exposure = read_exposure(encoding, encoding.parse_table(table))
    return features.astype(float) if exposure is None else np.column_stack([features, exposure])


def predict_distribution(estimator: Any, X: Any) -> Predictive:
    """Return the result of `predict_dist` or `pred_dist`, else a Gaussian from `return_std`."""
    estimator, X = _unwrap_estimator(estimator, X, DISTRIBUTION_METHODS)
    if (dist := _call_distribution_method(estimator, X)) is not None:
        return dist if isinstance(dist, Predictive) else ScipyPredictive(dist)
    try:
        mean, std = estimator.predict(X, return_std=True)
    except (TypeError, AttributeError) as error:  # A wrapper may accept the keyword and then fail.
        raise ErrbarError(
            f"{type(estimator).__name__} has no predictive distribution for regression: it needs "
            f"predict(X, return_std=True), pred_dist or predict_dist ({error})."
        ) from error
    mean, std = (np.reshape(values, (X.shape[0], -1)) for values in (mean, std))
    std = np.maximum(std, MIN_RELATIVE_STD * (np.abs(mean).max() or 1))  # scipy rejects a std of 0.
    return ScipyPredictive(stats.norm(squeeze_targets(mean), squeeze_targets(std)))


def predict_classes(estimator: Any, X: Any, classes: np.ndarray) -> ClassificationPredictive:
    """Return the probabilities of all `classes`; one that `estimator` never saw has the floor."""
    estimator, X = _unwrap_estimator(estimator, X, ("predict_proba", *DISTRIBUTION_METHODS))
    if hasattr(estimator, "predict_proba"):
        known_probs = estimator.predict_proba(X)
    elif (known_probs := getattr(_call_distribution_method(estimator, X), "probs", None)) is None:
        raise ErrbarError(
            f"{type(estimator).__name__} has no predict_proba, which classification needs."
        )
    indices = pd.Index(classes).get_indexer(getattr(estimator, "classes_", classes))
    if (indices < 0).any() or np.shape(known_probs)[1:] != indices.shape:
        raise ErrbarError(
            f"The `classes_` of {type(estimator).__name__} must give the label in y of each "
            "column of predict_proba."
        )
    probs = np.full((len(known_probs), 1, len(classes)), MIN_PROBABILITY)
    probs[:, 0, indices] = np.maximum(known_probs, MIN_PROBABILITY)
    return ClassificationPredictive(np.log(probs), np.ones(probs.shape[:2]), classes, False)


def _call_distribution_method(estimator: Any, X: Any) -> Any:
    """Return the result of the first of `DISTRIBUTION_METHODS` that `estimator` has, or None."""
    names = (name for name in DISTRIBUTION_METHODS if hasattr(estimator, name))
    return next((getattr(estimator, name)(X) for name in names), None)


def _unwrap_estimator(estimator: Any, X: Any, methods: tuple[str, ...]) -> tuple[Any, Any]:
    """Return the final estimator of a pipeline or search that lacks `methods`, and its inputs."""
    if any(hasattr(estimator, name) for name in methods):
        return estimator, X
    if isinstance(estimator, Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return _unwrap_estimator(estimator[-1], X, methods)
    if hasattr(estimator, "best_estimator_"):
        return _unwrap_estimator(estimator.best_estimator_, X, methods)
    return estimator, X
