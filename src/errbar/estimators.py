"""The scikit-learn estimators, which wrap `TableModel`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from numbers import Integral
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import column_or_1d

from errbar.core.posterior import Posterior
from errbar.decisions.effects import compute_effect
from errbar.decisions.experiments import suggest_experiments
from errbar.decisions.importance import compute_importance
from errbar.decisions.search_space import Bounds
from errbar.errors import ErrbarError
from errbar.io.frames import TableLike, count_rows, to_table
from errbar.io.quoting import quote_value, quote_values
from errbar.likelihoods.base import Task
from errbar.methods.base import Method
from errbar.methods.registry import DEFAULT_METHOD, replace_settings, resolve_method
from errbar.predictive.base import Predictive, RandomState
from errbar.predictive.classification import ClassificationPredictive
from errbar.predictive.regression import RegressionPredictive
from errbar.tabular.censored_cells import parse_censored_targets
from errbar.tabular.class_order import find_classes, get_declared_order
from errbar.tabular.ensemble import Ensemble
from errbar.tabular.holdout import calibrate_by_time, reject_censoring
from errbar.tabular.model import TableModel
from errbar.tabular.targets import ClassTargets, as_labels
from errbar.utils.files import PathLike
from errbar.utils.parallel import use_workers

logger = logging.getLogger(__name__)


class _BayesianEstimator(BaseEstimator):
    _task: ClassVar[Task]
    model_: TableModel

    def __init__(
        self,
        method: str | Method = DEFAULT_METHOD,
        *,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        activation: str | None = None,
        likelihood: str = "auto",
        categorical: Sequence[str | int] = (),
        numeric: Sequence[str | int] = (),
        drop: Sequence[str | int] = (),
        outliers: str = "keep",
        weight_type: str = "importance",
        ood_inflation: bool | None = None,
        random_state: RandomState = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.method = method
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.likelihood = likelihood
        self.categorical = categorical
        self.numeric = numeric
        self.drop = drop
        self.outliers = outliers
        self.weight_type = weight_type
        self.ood_inflation = ood_inflation
        self.random_state = random_state
        self.n_jobs = n_jobs

    def set_params(self, **params: Any) -> Self:
        """Set parameters as in scikit-learn; `method__alpha=0` replaces a setting of `method`."""
        nested = [key for key in params if key.startswith("method__")]
        settings = {key.removeprefix("method__"): params.pop(key) for key in nested}
        if settings:
            method = resolve_method(params.get("method", self.method))
            params["method"] = replace_settings(method, settings)
        return super().set_params(**params)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with `deep` (the default), also a settings object's fields."""
        params = super().get_params(deep)
        if deep and isinstance(self.method, Method):
            params |= {f"method__{key}": value for key, value in asdict(self.method).items()}
        return params

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit from scratch, and return the estimator.

        Args:
            X: An array, sparse matrix, or pandas or Polars frame, of shape (rows, columns).
            y: The labels, (rows,).
            sample_weight: Shape (rows,), as `weight_type` defines it. Default None: equal weights.
        """
        return self._fit(X, y, sample_weight)

    def calibrate(
        self,
        X: TableLike,
        y: ArrayLike,
        *,
        times: ArrayLike | None = None,
        class_conditional: bool = False,
    ) -> Self:
        """Calibrate the predictive distribution, and return the estimator.

        Args:
            X: Shape (rows, columns): held-out rows, or the training rows if `times` is given.
            y: Their targets, shaped as for `fit`.
            times: Shape (rows,): numbers or dates. The latest fifth of the rows is then forecast
                by models fitted on earlier rows. Default None.
            class_conditional: Whether a classifier's prediction sets cover each class at the
                requested level, and not only all rows together. Default False.
        """
        model = self._get_model_for(X)
        if model.task == "regression":
            reject_censoring(parse_censored_targets(y)[1])
        if times is None:
            self.model_ = model.calibrate(X, y, class_conditional)
        else:
            with use_workers(self.n_jobs):
                self.model_ = calibrate_by_time(model, X, y, times, class_conditional)
        return self

    def sample_networks(self, n_networks: int, random_state: RandomState = None) -> Ensemble:
        """Return deterministic networks sampled from the posterior.

        Args:
            n_networks: The number of networks.
            random_state: A seed or a generator. Default None: the seed of the fit.
        """
        return Ensemble.from_model(self._model, n_networks, random_state)

    def unfamiliar(self, X: TableLike) -> np.ndarray:
        """Return (rows,): the out-of-distribution columns in each row of `X`, or "" for none."""
        model = self._get_model_for(X)
        return model.format_ood_columns(model.encode_rows(X))

    def compute_importance(
        self, X: TableLike, y: ArrayLike, *, level: float = 0.9, random_state: RandomState = None
    ) -> pd.DataFrame:
        """Return the rise in mean squared error or log loss when each column is permuted.

        Args:
            X: Shape (rows, columns), ideally held-out rows. At most 2,000 are used.
            y: Their targets, shaped as for `fit`.
            level: The probability inside the credible intervals. Default 0.9.
            random_state: A seed or a generator. Default None: the seed of the fit.

        Returns:
            The columns feature, importance, lower and upper, by decreasing importance. Several
            targets add the column target.
        """
        with use_workers(self.n_jobs):
            return compute_importance(self._get_model_for(X), X, y, level, random_state)

    def compute_effect(
        self,
        X: TableLike,
        feature: str | int,
        *,
        values: ArrayLike | None = None,
        level: float = 0.9,
        random_state: RandomState = None,
    ) -> pd.DataFrame:
        """Return the partial dependence of the mean, or of each class probability, on a column.

        Args:
            X: Shape (rows, columns): the rows to average over.
            feature: The column's name, or its index in the training table.
            values: The values to give the column. Default None: a grid over its values in `X`.
            level: The probability inside the credible band. Default 0.9.
            random_state: A seed or a generator. Default None: the seed of the fit.

        Returns:
            The columns value, mean, lower and upper. Several targets add the column target, and a
            classifier the column class.
        """
        with use_workers(self.n_jobs):
            return compute_effect(self._get_model_for(X), X, feature, values, level, random_state)

    def suggest_experiments(
        self,
        count: int = 4,
        objective: str = "maximize",
        candidates: TableLike | None = None,
        bounds: Bounds | None = None,
        *,
        target: Any = None,
        level: float = 0.9,
        random_state: RandomState = None,
    ) -> pd.DataFrame:
        """Return a diverse batch of rows to try next, with the columns of `errbar predict`.

        Args:
            count: The number of rows. Default 4.
            objective: "maximize" (the default) or "minimize" the mean, or "explore" where it is
                least certain.
            candidates: Untried rows to select from; the result keeps their index. Default None.
            bounds: Without `candidates`, a dict from a column to `(low, high)`, a fixed value, a
                set of values or a list of levels. Default None: the training ranges and levels.
            target: The target, or the class whose probability is the objective. Default None: the
                only target, or the second of two classes; "explore" uses all.
            level: The probability inside each row's predicted interval. Default 0.9.
            random_state: A seed or a generator. Default None: the seed of the fit.
        """
        return suggest_experiments(
            self._model, count, objective, candidates, bounds, target, level, random_state
        )

    def save(self, path: PathLike) -> None:
        """Write a safetensors file to `path`, which `errbar.load` and the command read."""
        self._model.save(path)

    def export_onnx(self, path: PathLike, quantiles: Sequence[float] | None = None) -> None:
        """Write one ONNX graph from the columns to mean, std and quantiles, or to probs.

        Args:
            path: The file to write.
            quantiles: The levels of a regressor's quantiles. Default None: (0.05, 0.95).
        """
        from errbar.tabular.onnx_export.model import export_onnx  # It needs the extra `onnx`.

        export_onnx(self._model, path, quantiles)

    @property
    def posterior_(self) -> Posterior:
        """The fitted posterior, in standardized units."""
        return self._model.posterior

    @property
    def n_features_in_(self) -> int:
        return len(self._model.encoding.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self._model.encoding.has_names:
            raise AttributeError("The model was fitted on columns without names.")
        return np.array(self._model.encoding.names, object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._task == "regression"
        return tags

    @property
    def _model(self) -> TableModel:
        if not hasattr(self, "model_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first.")
        if self.ood_inflation == self.model_.ood_inflation:
            return self.model_
        return replace(self.model_, ood_inflation=self.ood_inflation)

    def _get_model_for(self, X: TableLike) -> TableModel:
        """Return the fitted model, after checking the width of `X` in scikit-learn's wording."""
        expected = self.n_features_in_
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] != expected:
            raise ErrbarError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{expected} features as input."
            )
        return self._model

    def _predict_dist(self, X: TableLike) -> Predictive:
        model = self._get_model_for(X)
        features, ood, exposure = model.encode_rows(X)
        if ood is not None and ood.is_unseen[:, len(model.encoding.numeric_kinds) :].any():
            for column, levels in model.encoding.find_unseen_levels(X).items():
                message = "Training never saw %s in column %s; known levels are averaged."
                logger.warning(message, quote_values(levels), quote_value(column))
        return model.predict_encoded(features, ood, exposure, self.n_jobs)

    def _fit(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None, **options: Any
    ) -> Self:
        if self.n_jobs == 0 or not isinstance(self.n_jobs, Integral | None):
            raise ErrbarError(f"n_jobs is a number of cores, or -1 for all, not {self.n_jobs!r}.")
        X, y = self._validate_training_data(X, y)
        options |= self.get_params(deep=False)
        with use_workers(options.pop("n_jobs")):
            self.model_ = TableModel.fit(
                X, y, task=self._task, sample_weight=sample_weight, **options
            )
        return self

    def _validate_training_data(self, X: TableLike, y: ArrayLike) -> tuple[Any, Any]:
        X = to_table(X)
        if y is None:
            raise ErrbarError("Fitting requires y to be passed, but the target y is None.")
        if X.shape[1] == 0:
            raise ErrbarError(
                f"X has 0 feature(s) (shape={X.shape}) while a minimum of 1 is required."
            )
        return X, y

    def _check_partial_fit_support(self) -> bool:
        if not resolve_method(self.method).supports_partial_fit:
            raise AttributeError(f"The method {self.method!r} does not support partial_fit.")
        return True

    def _partial_fit(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None, **options: Any
    ) -> Self:
        if not hasattr(self, "model_"):
            return self._fit(X, y, sample_weight, is_partial=True, **options)
        X, y = self._validate_training_data(X, y)
        with use_workers(self.n_jobs):
            self.model_ = self._get_model_for(X).partial_fit(X, y, sample_weight)
        return self


class BayesianRegressor(RegressorMixin, _BayesianEstimator):
    """A Bayesian neural network for regression.

    Args:
        method: A name such as "laplace" or "renyi:alpha=0", or settings such as `errbar.Renyi()`.
            Default "auto".
        hidden_layer_sizes: The width of each hidden layer. Default None: (50,), except that "auto"
            selects them.
        activation: "relu", "tanh", "silu" or "sin". Default None: the method's choice.
        likelihood: "gaussian", "heteroscedastic", "student-t", "mixture", "poisson",
            "negative-binomial", "gamma", "lognormal", "hurdle" or "ordinal". Default "auto":
            Gaussian, except that the method "auto" infers the support and the family.
        bounds: The lower and upper bound of the target; either may be None. Default None.
        exposure: The column of `X`, by name or index, to which the mean of a count is
            proportional. Default None.
        categorical: Columns, by name or index, whose cells are literal labels. Default none.
        numeric: Columns that are numbers although they resemble ids or codes. Default none.
        drop: Columns to ignore. Default none.
        outliers: "keep" or "drop" the rows whose target is an outlier. Default "keep".
        weight_type: "importance" scales `sample_weight` to its effective sample size and counts
            duplicate rows once. "frequency" counts a row of weight 2, or a duplicate, as two rows.
            Default "importance".
        ood_inflation: Whether to widen the predictions of out-of-distribution rows. Default None:
            yes, unless the method has `preset="paper"`.
        random_state: A seed or a generator; None draws a new seed for every fit. Default 0.
        n_jobs: The number of cores; results do not depend on it. Default -1: all.
    """

    _task = "regression"

    def __init__(
        self,
        method: str | Method = DEFAULT_METHOD,
        *,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        activation: str | None = None,
        likelihood: str = "auto",
        bounds: tuple[float | None, float | None] | None = None,
        exposure: str | int | None = None,
        categorical: Sequence[str | int] = (),
        numeric: Sequence[str | int] = (),
        drop: Sequence[str | int] = (),
        outliers: str = "keep",
        weight_type: str = "importance",
        ood_inflation: bool | None = None,
        random_state: RandomState = 0,
        n_jobs: int | None = -1,
    ) -> None:
        super().__init__(
            method,
            hidden_layer_sizes=hidden_layer_sizes,
            activation=activation,
            likelihood=likelihood,
            categorical=categorical,
            numeric=numeric,
            drop=drop,
            outliers=outliers,
            weight_type=weight_type,
            ood_inflation=ood_inflation,
            random_state=random_state,
            n_jobs=n_jobs,
        )
        self.bounds = bounds
        self.exposure = exposure

    @property
    def likelihood_(self) -> str:
        """One line that describes the fitted likelihood and the support of the target."""
        return self._model.describe_likelihood()

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        censoring: ArrayLike | None = None,
    ) -> Self:
        """Fit from scratch, and return the estimator.

        Args:
            X: An array, sparse matrix, or pandas or Polars frame, of shape (rows, columns).
            y: Shape (rows,) or (rows, targets). Text such as "<0.5" is a censored value.
            sample_weight: Shape (rows,), as `weight_type` defines it. Default None: equal weights.
            censoring: Shaped like `y`: 0 for an exact value, 1 if the true value is above `y`, and
                -1 if it is below. Default None: all are exact.
        """
        y, codes = parse_censored_targets(y, censoring)
        return self._fit(X, y, sample_weight, censoring=codes)

    @available_if(_BayesianEstimator._check_partial_fit_support)
    def partial_fit(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Condition on more rows, given as for `fit`. The first call fixes the encoding."""
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: TableLike, return_std: bool = False) -> Any:
        """Return the predictive mean, (rows,) or (rows, targets).

        Args:
            X: Shape (rows, columns), with the training columns.
            return_std: Whether to return (mean, std); the std includes the noise. Default False.
        """
        dist = self.predict_dist(X)
        if return_std:
            std = dist.std  # This pass over the rows also computes the mean.
            return dist.mean, std
        return dist.mean

    def predict_dist(self, X: TableLike) -> RegressionPredictive:
        """Return the predictive distribution of each row of `X`, shaped (rows, columns)."""
        return cast(RegressionPredictive, self._predict_dist(X))


class BayesianClassifier(ClassifierMixin, _BayesianEstimator):
    """A Bayesian neural network for classification.

    It has the parameters and defaults of `BayesianRegressor`. `likelihood` is "auto" or
    "categorical", and `outliers` affects only `calibrate`. `X` has the shape (rows, columns).
    """

    _task = "classification"

    @property
    def classes_(self) -> np.ndarray:
        """The labels, (classes,): sorted, or in the order of an ordered categorical target."""
        return cast(ClassTargets, self._model.targets).classes

    @available_if(_BayesianEstimator._check_partial_fit_support)
    def partial_fit(
        self,
        X: TableLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Condition on more rows, given as for `fit`.

        `classes` lists every label, for the first call. Default None: the labels in `y`.
        """
        if (
            classes is not None
            and hasattr(self, "model_")
            and set(np.ravel(classes)) != set(self.classes_)
        ):
            raise ErrbarError("`classes` is not the same as at the first call of partial_fit.")
        if classes is not None:
            classes = find_classes(classes, get_declared_order(y))
        return self._partial_fit(X, y, sample_weight, classes=classes)

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the most probable label of each row of `X`, (rows,)."""
        return self.predict_dist(X).label

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Return the probabilities (rows, classes) for `X`, in the order of `classes_`."""
        return self.predict_dist(X).probs

    def predict_log_proba(self, X: TableLike) -> np.ndarray:
        """Return the logarithm of `predict_proba(X)`, without underflow."""
        return self.predict_dist(X).log_probs[:, 0]

    def predict_dist(self, X: TableLike) -> ClassificationPredictive:
        """Return the probabilities for `X`, with their aleatoric and epistemic uncertainty."""
        return cast(ClassificationPredictive, self._predict_dist(X))

    def _validate_training_data(self, X: TableLike, y: ArrayLike) -> tuple[Any, Any]:
        X, y = super()._validate_training_data(X, y)
        labels = as_labels(y, count_rows(X))
        if labels.dtype.kind == "f" and np.any(np.isinf(labels) | (labels != labels.round())):
            raise ErrbarError("The target is continuous, not class labels; use BayesianRegressor.")
        if np.asarray(y).ndim == 2:
            column_or_1d(labels[:, None], warn=True)
        if (order := get_declared_order(y)) is not None and not order.is_monotonic_increasing:
            logger.warning(
                f"classes_ and predict_proba have the target's order: {quote_values(order)}. "
                "scikit-learn's log_loss, roc_auc_score, brier_score_loss and their scorers assume "
                "sorted labels, and would be wrong. To use them, fit on the category codes "
                "(y.cat.codes); errbar.scores needs no change."
            )
        return X, y


def load(path: PathLike) -> BayesianRegressor | BayesianClassifier:
    """Return the fitted estimator in the file `path`, written by `save` or by `errbar fit`."""
    model = TableModel.load(path)
    estimator_class = BayesianClassifier if model.task == "classification" else BayesianRegressor
    estimator = estimator_class(**model.parameters).set_params(categorical=tuple(model.categorical))
    estimator.model_ = model
    return estimator
