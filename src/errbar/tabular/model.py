"""The fitted table model that the estimators, the command and `compare` share."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from errbar import scores
from errbar.core.data import ArrayData
from errbar.core.posterior import Posterior
from errbar.errors import ErrbarError
from errbar.io.frames import TableLike, count_rows
from errbar.likelihoods.base import Task
from errbar.likelihoods.registry import get_likelihood_class
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.methods.base import Method, ModelConfig
from errbar.methods.registry import DEFAULT_METHOD, METHODS, load_method_class, resolve_method
from errbar.predictive.base import Predictive, RandomState, fit_calibration
from errbar.predictive.calibration import Calibration
from errbar.predictive.chunks import OutputChunks, Outputs, take_output_rows
from errbar.predictive.inflation import OodInflation
from errbar.serialization.model_file import read_model_file, wrap_load_errors, write_model_file
from errbar.serialization.registry import stored
from errbar.tabular.class_order import find_classes, get_declared_order
from errbar.tabular.duplicates import drop_duplicate_rows
from errbar.tabular.encoding import Encoding
from errbar.tabular.exposure import find_exposure_name, read_exposure
from errbar.tabular.fitting import TableFitter
from errbar.tabular.imputation import Imputer
from errbar.tabular.likelihood_selection import Limits, validate_bounds
from errbar.tabular.means import compute_mean_gradient
from errbar.tabular.ood import OodDetector, OodScores, compute_importance
from errbar.tabular.outliers import mask_inliers, warn_input_outliers
from errbar.tabular.schema import Columns, get_label_rules
from errbar.tabular.target_description import describe_target_model
from errbar.tabular.targets import ClassTargets, RegressionTargets, get_target_names
from errbar.tabular.training_rows import (
    MIN_ROW_COUNT,
    WEIGHT_TYPES,
    TrainingRows,
    combine_weight_sums,
    compute_weight_sums,
    normalize_weights,
    select_training_rows,
    validate_choice,
    validate_target,
)
from errbar.utils.files import PathLike
from errbar.utils.random import as_seed
from errbar.utils.validation import is_integer

logger = logging.getLogger(__name__)


class EncodedRows(NamedTuple):
    """Rows as the network reads them. Without `ood`, the method's own predictive is unmodified."""

    features: np.ndarray
    ood: OodScores | None = None
    exposure: np.ndarray | None = None


@stored("table-model")
@dataclass(frozen=True, eq=False)
class TableModel:
    """An encoding, a posterior and a calibration. It is immutable; its methods return new models.

    The fields from `outliers` on are the estimators' parameters of the same names.

    Attributes:
        encoding: The map from columns to features. Its `summary` lists the inferred types.
        targets: The target transform, or the class labels.
        posterior: The posterior, in standardized units.
        method: The method's settings.
        config: The requested architecture and likelihood.
        seed: The seed of the fit.
        row_count: The number of rows fitted so far.
        imputer: The stored values that replace unseen cells.
        ood_detector: The margins and importance of the columns.
        weight_sums: `compute_weight_sums` of all the weights provided so far.
        calibration: The result of `calibrate`; None by default.
        event_column: The column that marked censored rows in `errbar fit`; None by default.
    """

    encoding: Encoding
    targets: RegressionTargets | ClassTargets
    posterior: Posterior
    method: Method
    config: ModelConfig
    seed: int
    row_count: int
    imputer: Imputer
    ood_detector: OodDetector
    weight_sums: tuple[float, float]
    calibration: Calibration | None = None
    event_column: str | None = None
    outliers: str = "keep"
    weight_type: str = "importance"
    ood_inflation: bool | None = None
    categorical: Columns = ()
    drop: tuple[str | int, ...] = ()
    numeric: tuple[str | int, ...] = ()
    bounds: Limits | None = None
    exposure: str | int | None = None

    @classmethod
    def fit(
        cls,
        X: TableLike,
        y: ArrayLike,
        *,
        task: Task = "regression",
        method: str | Method = DEFAULT_METHOD,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        activation: str | None = None,
        likelihood: str = "auto",
        bounds: Limits | None = None,
        exposure: str | int | None = None,
        censoring: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        weight_type: str = "importance",
        outliers: str = "keep",
        ood_inflation: bool | None = None,
        classes: ArrayLike | None = None,
        categorical: Columns = (),
        numeric: Columns = (),
        drop: Columns = (),
        target_names: Sequence[str] | None = None,
        is_partial: bool = False,
        quiet: bool = False,
        random_state: RandomState = 0,
    ) -> TableModel:
        """Fit to `X` and `y` with the workers of `use_workers`.

        The estimators document their parameters. `classes` lists the distinct labels in order,
        and `target_names` replaces the names of `y`. `is_partial` keeps constant columns for
        `partial_fit`. `quiet` omits the warnings, for a caller that has logged them itself.
        """
        method, seed = resolve_method(method), as_seed(random_state)
        categorical = get_label_rules(categorical) or _to_tuple(categorical)
        numeric, drop = _to_tuple(numeric), _to_tuple(drop)
        names = get_target_names(y) if target_names is None else tuple(target_names)
        class_order = get_declared_order(y)
        validate_choice("weight_type", weight_type, WEIGHT_TYPES)
        get_likelihood_class(likelihood, task)
        for name, value in {"bounds": bounds, "exposure": exposure, "censoring": censoring}.items():
            if task == "classification" and value is not None:
                raise ErrbarError(f"`{name}` is for regression, not classification.")
        data = select_training_rows(X, y, sample_weight, task, names, outliers, quiet, censoring)
        if len(data.y) < MIN_ROW_COUNT:
            raise ErrbarError(
                f"Too few rows: fitting needs at least {MIN_ROW_COUNT}, and has {len(data.y)} "
                "sample(s)."
            )
        roles: dict[str, Any] = {"categorical": categorical, "numeric": numeric, "drop": drop}
        fit_encoding = partial(Encoding.fit, data.X, **roles, quiet=True)
        data = drop_duplicate_rows(data, weight_type, fit_encoding, quiet)
        weight_sums = compute_weight_sums(data.weight)
        data = normalize_weights(data, weight_type, weight_sums[1], is_partial)
        if weight_type == "importance" and data.weight.sum() < min(MIN_ROW_COUNT, len(data.y) / 4):
            raise ErrbarError(
                f"sample_weight leaves an effective sample size of {data.weight.sum():.2g}, and "
                f"fitting needs at least {MIN_ROW_COUNT}. Cap the largest weights."
            )
        config = ModelConfig(
            None, likelihood, _validate_layer_sizes(hidden_layer_sizes), activation
        )
        limits = validate_bounds(bounds, data.y) if task == "regression" else (None, None)
        exposure_name = find_exposure_name(data.X, exposure)
        fitter = TableFitter(
            method, config, seed, names, roles, limits, exposure_name, is_partial, quiet
        )
        if task == "classification":
            classes = find_classes(data.y, class_order) if classes is None else np.asarray(classes)
            fitted = fitter.fit_classes(data, classes)
            config = replace(config, class_count=len(classes))
        else:
            fitted = fitter.fit_numbers(data)
        model = cls(
            **fitted._asdict(),
            method=method,
            config=config,
            seed=seed,
            row_count=len(data.y),
            weight_sums=weight_sums,
            outliers=outliers,
            weight_type=weight_type,
            ood_inflation=None if ood_inflation is None else bool(ood_inflation),
            bounds=None if bounds is None else limits,
            exposure=exposure,
            **roles,
        )
        if task == "regression" and not quiet:
            logger.info("Likelihood: %s.", model.describe_likelihood())
        return model

    @property
    def task(self) -> Task:
        return self.targets.task

    @property
    def parameters(self) -> dict[str, Any]:
        """The arguments of the fit, under the names of the estimators' parameters."""
        names = (
            "method",
            "outliers",
            "weight_type",
            "ood_inflation",
            "categorical",
            "numeric",
            "drop",
            *(("bounds", "exposure") if self.task == "regression" else ()),
        )
        config_names = "hidden_layer_sizes", "activation", "likelihood"
        parameters = {name: getattr(self.config, name) for name in config_names}
        return (
            parameters | {name: getattr(self, name) for name in names} | {"random_state": self.seed}
        )

    def describe_likelihood(self) -> str:
        """Return one line that names the likelihood, its support and any extreme targets."""
        if isinstance(self.targets, ClassTargets):
            return self.posterior.likelihood.name
        likelihood = cast(RegressionLikelihood, self.posterior.likelihood)
        return describe_target_model(likelihood, self.targets, self.encoding.exposure)

    def partial_fit(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> TableModel:
        """Condition on more rows. The encoding's scales stay, and the calibration is dropped."""
        if not self.method.supports_partial_fit:
            raise ErrbarError(f"{self.method.name} does not support partial_fit.")
        data = self._select_rows(X, y, sample_weight)
        batch_sums = compute_weight_sums(data.weight)
        weight_sums = combine_weight_sums(self.weight_sums, batch_sums)
        X, y, weight, _, labels, _ = normalize_weights(data, self.weight_type, weight_sums[1], True)
        regression_y = y if self.task == "regression" else None
        encoding, x, clipped = self.encoding.partial_fit_transform(X, regression_y)
        warn_input_outliers(clipped, labels)
        rng = np.random.default_rng([self.seed, self.row_count])
        targets, fraction = self.targets, batch_sums[0] / weight_sums[0]
        if isinstance(targets, ClassTargets):
            encoded, targets = (
                targets.encode_values(y),
                targets.update_frequencies(y, weight, fraction),
            )
        else:
            exposure = (
                read_exposure(encoding, encoding.parse_table(X)) if encoding.exposure else None
            )
            encoded = targets.encode_values(y, self.posterior.likelihood, exposure=exposure)
        posterior = self.method.update(
            self.posterior, ArrayData.from_arrays(x, encoded, weight), rng
        )
        importance = compute_importance(posterior, encoding, x, targets.transform, rng)
        return replace(
            self,
            encoding=encoding,
            targets=targets,
            posterior=posterior,
            row_count=self.row_count + len(y),
            ood_detector=self.ood_detector.update_importance(importance, fraction),
            weight_sums=weight_sums,
            calibration=None,
        )

    def fit_copy(
        self, X: TableLike, y: ArrayLike, censoring: ArrayLike | None = None
    ) -> TableModel:
        """Return a model with the same settings and classes, fitted on other rows."""
        classes = self.targets.classes
        return TableModel.fit(
            X,
            y,
            task=self.task,
            classes=classes,
            censoring=censoring,
            quiet=True,
            **self.parameters,
        )

    def _select_rows(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> TrainingRows:
        """Apply the `outliers` and `weight_type` policies of the fit to further rows."""
        if count_rows(X) == 0:
            raise ErrbarError("There are no rows to learn from.")
        names = self.targets.names
        data = select_training_rows(X, y, sample_weight, self.task, names, self.outliers)
        return drop_duplicate_rows(data, self.weight_type, lambda: self.encoding)

    def encode_rows(self, X: TableLike) -> EncodedRows:
        """Parse `X` once, and return its features and out-of-distribution scores."""
        parsed = self.encoding.parse_table(X)
        ood = self.ood_detector.score_rows(self.encoding, parsed)
        return EncodedRows(
            self.encoding.compute_features(parsed),
            ood if ood.is_ood.any() else None,
            read_exposure(self.encoding, parsed),
        )

    def format_ood_columns(self, rows: EncodedRows) -> np.ndarray:
        """Return, for each row, the names of its out-of-distribution columns joined by "; "."""
        names = np.array([*self.encoding.columns, *self.ood_detector.constant_columns], object)
        joined = np.full(len(rows.features), "", object)
        if rows.ood is not None:
            for row in np.flatnonzero(rows.ood.is_ood.any(axis=1)):
                joined[row] = "; ".join(names[rows.ood.is_ood[row]])
        return joined

    def predict_dist(self, X: TableLike, n_jobs: int | None = 1) -> Predictive:
        """Return each row's distribution, inflated where the row is out of distribution."""
        return self.predict_encoded(*self.encode_rows(X), n_jobs=n_jobs)

    def predict_encoded(
        self,
        features: np.ndarray,
        ood: OodScores | None = None,
        exposure: np.ndarray | None = None,
        n_jobs: int | None = 1,
    ) -> Predictive:
        """As `predict_dist`, from the fields of `EncodedRows`."""
        inflation = None if ood is None else self.build_inflation(ood.variance)
        dist = self.posterior.likelihood.build_predictive(
            self.compute_outputs(EncodedRows(features, ood), n_jobs),
            transform=self.targets.transform,
            classes=self.targets.classes,
            inflation=inflation,
            exposure=exposure,
        )
        return dist.with_calibration(self.calibration)

    def build_inflation(self, variance: np.ndarray) -> OodInflation | None:
        """Return the inflation for `OodScores.variance`, or None if it is turned off."""
        is_default = self.ood_inflation is None
        is_enabled = self.method.uses_ood_inflation if is_default else self.ood_inflation
        return OodInflation(variance, self.targets.frequencies) if is_enabled else None

    def compute_outputs(
        self, rows: EncodedRows, n_jobs: int | None = 1, *, stratify: bool = True
    ) -> OutputChunks:
        """Return the posterior's outputs, mixed over imputations if any row has an unseen cell."""
        features, ood, _ = rows
        has_unseen_cells = ood is not None and ood.is_unseen.any()

        def compute_chunk(chunk: slice) -> Outputs:
            x = features[chunk]
            if len(x) == 0:  # A method need not accept zero rows; one imputed row gives the shapes.
                outputs = self.posterior.compute_outputs(self.imputer.features[:1])
                return take_output_rows(outputs, chunk)
            if ood is None or not has_unseen_cells:
                return self.posterior.compute_outputs(x)
            is_imputed = ood.is_unseen[chunk][:, self.encoding.feature_columns]
            return self.imputer.compute_outputs(self.posterior, x, is_imputed, stratify=stratify)

        return OutputChunks(len(features), compute_chunk, n_jobs)

    def compute_mean_gradient(self, features: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        """Return the gradient with respect to `features` of Σ `cotangents` · uncalibrated mean."""
        return compute_mean_gradient(self.posterior, self.targets.transform, features, cotangents)

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        level: float = 0.9,
        censoring: ArrayLike | None = None,
    ) -> dict[str, float]:
        """Return every score of `errbar.scores`, with the coverage at `level`."""
        y = validate_target(y, count_rows(X), self.task)
        dist, threshold = self.predict_dist(X), self.targets.median
        return scores.score(dist, y, threshold=threshold, level=level, censoring=censoring)

    def calibrate(self, X: TableLike, y: ArrayLike, class_conditional: bool = False) -> TableModel:
        """Return a copy with a calibration fitted to the held-out rows `X` and `y`."""
        data = self._select_rows(X, y)
        if self.outliers == "drop" and (detected := self.encoding.find_outliers(data.X)):
            warn_input_outliers(detected, data.labels, "Calibration leaves out such a row")
            data = data.filter_rows(mask_inliers(detected, len(data.y)))
        calibration = fit_calibration(self.predict_dist(data.X), data.y, class_conditional)
        return replace(self, calibration=calibration)

    def save(self, path: PathLike) -> None:
        """Write a model file to `path`, atomically."""
        about = {"kind": "table", "method": self.method.name, "errbar": version("errbar")}
        write_model_file(path, self, about)

    @classmethod
    def load(cls, path: PathLike) -> TableModel:
        """Read and validate the model file at `path`."""
        file = read_model_file(path)
        if file.about.get("kind") != "table":
            raise ErrbarError(f"{path} is not a table model; read it with errbar.torch.load")
        if (name := str(file.about.get("method"))) in METHODS:
            load_method_class(name)  # Importing a method makes its stored types known.
        model = file.deserialize_model()
        with wrap_load_errors(path), np.errstate(all="ignore"):
            if any(np.isnan(array).any() for array in file.arrays.values()):
                raise ValueError("one of its arrays holds NaN")
            _validate_loaded_model(model)
        return model


def _validate_loaded_model(model: Any) -> None:
    """Predict one row of missing cells, so that inconsistent fields fail at load time."""
    types = {"encoding": Encoding, "method": Method, "config": ModelConfig, "seed": int}
    if not all(isinstance(getattr(model, k), v) for k, v in (types | {"row_count": int}).items()):
        raise ValueError("it holds no table model")
    if any(len(e.target_encoding) != len(e.levels) for e in model.encoding.category_encoders):
        raise ValueError("its categories do not fit their levels")
    row = [1.0 if name == model.encoding.exposure else np.nan for name in model.encoding.names]
    dist = model.predict_dist(np.array([row]))
    if model.task == "classification":
        shape, results = model.targets.classes.shape, [dist.probs, dist.probs + dist.entropy]
    else:
        shape, results = model.targets.median.shape, [dist.std, dist.mean, *dist.interval(0.5)]
    if not all(result.ravel().shape == shape and np.isfinite(result).all() for result in results):
        raise ValueError("its predictions are not finite, or not of the right shape")


def _to_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if np.iterable(value) and not isinstance(value, str) else (value,)


def _validate_layer_sizes(sizes: Any) -> tuple[int, ...] | None:
    if not all(map(is_integer, _to_tuple(sizes))):
        raise ErrbarError(f"Layer sizes must be positive integers, not {sizes!r}.")
    return None if sizes is None else tuple(map(int, _to_tuple(sizes)))
