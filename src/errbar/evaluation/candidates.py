"""The candidates of a comparison, and their construction from the `methods` argument."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from errbar.errors import ErrbarError
from errbar.estimators import BayesianClassifier, BayesianRegressor
from errbar.evaluation.external import (
    EstimatorPredictor,
    append_exposure,
    drop_columns,
    is_estimator,
)
from errbar.evaluation.predictors import ModulePredictor, Predictor, TablePredictor
from errbar.evaluation.problem import Problem, select_rows
from errbar.io.frames import find_columns, get_column_names
from errbar.methods.base import Method
from errbar.methods.registry import format_method_label, resolve_method
from errbar.tabular.encoding import Encoding
from errbar.tabular.model import TableModel
from errbar.utils.blas import limit_blas_threads

BASELINE_METHOD = "map"
"""The deterministic network, against which the transfer attack is computed."""
TARGET_OPTIONS = ("bounds", "exposure")
"""The options that describe the data, and so apply to every table model."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Candidate(ABC):
    """One entry of a comparison. It is pickled to the workers.

    Attributes:
        label: The value in the `method` column of the results.
        method: The method's settings, or None if they are unknown before fitting.
    """

    label: str
    method: Method | None

    @abstractmethod
    def fit(self, problem: Problem, rows: np.ndarray, seed: int) -> Predictor:
        """Return a predictor that is trained on the row indices `rows` of `problem`."""

    @property
    def has_own_architecture(self) -> bool:
        """Whether it ignores the comparison's layer sizes, activation and likelihood."""
        return False

    def limit_threads(self) -> AbstractContextManager[None]:
        """Return the context in which this candidate is fitted and evaluated."""
        return nullcontext()

    def format_settings(self) -> str:
        """Return the method's settings as `key=value`, with defaults but without None values."""
        settings = asdict(self.method) if self.method else {}
        return ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)


@dataclass(frozen=True, eq=False)
class TableCandidate(Candidate):
    """A method that is fitted with the keyword arguments `options` of `TableModel.fit`.

    `is_estimator` is True if those come from an errbar estimator, and not from the comparison.
    """

    method: Method
    options: dict[str, Any]
    is_estimator: bool = False

    @property
    def has_own_architecture(self) -> bool:
        return self.is_estimator or self.method.selects_architecture

    def fit(self, problem: Problem, rows: np.ndarray, seed: int) -> Predictor:
        X, y = select_rows(problem.X, rows), problem.y[rows]
        # A split by group or time, or an OOD region, can remove a whole class from `y`.
        options: dict[str, Any] = {"task": problem.task, "classes": problem.classes, **self.options}
        options["censoring"] = problem.get_censoring(rows)
        model = TableModel.fit(X, y, method=self.method, quiet=True, random_state=seed, **options)
        return TablePredictor(model)

    def limit_threads(self) -> AbstractContextManager[None]:
        return limit_blas_threads()


@dataclass(frozen=True, eq=False)
class EstimatorCandidate(Candidate):
    """An estimator from another library, which is cloned for each fit.

    Attributes:
        estimator: The user's instance, which is never modified.
        roles: The `categorical`, `numeric` and `drop` columns.
        table_error: Why `estimator` rejects the table, in which case it gets the encoded features.
            Default None: it gets the table.
    """

    estimator: Any
    roles: dict[str, Any]
    table_error: str | None = None

    @property
    def has_own_architecture(self) -> bool:
        return True

    def fit(self, problem: Problem, rows: np.ndarray, seed: int) -> Predictor:
        X, y = select_rows(problem.X, rows), problem.y[rows]
        classes, codes = (None, y) if problem.labels is None else np.unique_inverse(y)
        class_count = None if classes is None else len(classes)
        encoding, features = Encoding.fit_transform(
            X,
            **self.roles,
            target=codes,
            class_count=class_count,
            exposure=problem.exposure,
            quiet=True,
        )
        censoring = problem.get_censoring(rows)
        if self.table_error is None:
            indices = tuple(find_columns(self.roles["drop"], get_column_names(X)))
            model = self._fit_clone(drop_columns(X, indices), y, censoring, seed)
            return EstimatorPredictor(model, problem, encoding, dropped_indices=indices)
        try:
            model = self._fit_clone(append_exposure(features, encoding, X), y, censoring, seed)
        except (TypeError, ValueError) as error:
            raise ErrbarError(
                f"Fitting failed on the table ({self.table_error}) and on its encoded features "
                f"({error})."
            ) from error
        return EstimatorPredictor(model, problem, encoding, uses_features=True)

    def select_inputs(self, problem: Problem, seed: int) -> "EstimatorCandidate":
        """Return a copy that takes encoded features if a fit rejects the table's cells.

        Estimator tags do not describe a pipeline, so a table with text, dates or missing cells
        takes one fit on all rows. Every split then gets the same kind of input.
        """
        indices = find_columns(self.roles["drop"], get_column_names(problem.X))
        table = drop_columns(problem.X, tuple(indices))
        values = np.asarray(table)
        if values.dtype.kind in "biuf" and np.isfinite(values).all():
            return self
        try:
            self._fit_clone(table, problem.y, problem.censoring, seed)
        except Exception as error:
            logger.info("%s does not accept the table, so it gets encoded features.", self.label)
            return replace(self, table_error=str(error).strip().partition("\n")[0])
        return self

    def limit_threads(self) -> AbstractContextManager[None]:
        return limit_blas_threads()

    def format_settings(self) -> str:
        return " ".join(repr(self.estimator).split())

    def _fit_clone(self, X: Any, y: np.ndarray, censoring: np.ndarray | None, seed: int) -> Any:
        """Fit a clone, with `seed` for each `random_state` parameter that is None."""
        estimator = clone(self.estimator, safe=False)
        parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
        for name, value in parameters.items():
            if name.rpartition("__")[2] == "random_state" and value is None:
                estimator.set_params(**{name: seed})
        estimator.fit(X, y, **({} if censoring is None else {"censoring": censoring}))
        return estimator


@dataclass(frozen=True, eq=False)
class ModuleCandidate(Candidate):
    """A `source` that is a posterior from `errbar.torch`, or a function `fit(X, y)`.

    The function returns such a posterior, or a fitted estimator.
    """

    source: Any

    def fit(self, problem: Problem, rows: np.ndarray, seed: int) -> Predictor:
        if is_fitted(self.source):
            return ModulePredictor(self.source)
        X = select_rows(problem.X, rows)
        fitted = self.source(X, select_rows(problem.original_y, rows))
        if is_estimator(fitted):
            return EstimatorPredictor(fitted, problem, Encoding.fit(X, quiet=True))
        if not is_fitted(fitted):
            raise ErrbarError(
                "The function must return what errbar.torch.fit does, or a fitted estimator, not "
                f"{type(fitted).__name__}."
            )
        return ModulePredictor(fitted)


def is_fitted(source: object) -> bool:
    """Return whether `source` is a posterior from `errbar.torch`, without importing PyTorch."""
    return hasattr(source, "posterior") and hasattr(source, "predict_dist")


def is_table_source(source: object) -> bool:
    """Return whether `source` is a `Method` or an estimator, which a comparison can mix."""
    return isinstance(source, Method) or is_estimator(source)


def parse_methods(methods: Any) -> dict[str, Any]:
    """Return `methods` by label: `Method`s and estimators, or posteriors, or functions."""
    if isinstance(methods, Mapping):
        pairs = [(str(label), source) for label, source in methods.items()]
    else:
        items = methods.split(",") if isinstance(methods, str) else methods
        items = items if isinstance(items, Sequence | np.ndarray) else [items]
        pairs = [(_format_label(source), source) for source in items]
    if not pairs:
        raise ErrbarError("Name at least one method to compare.")
    label, count = Counter(label for label, _ in pairs).most_common(1)[0]
    if count > 1:
        raise ErrbarError(f"The method {label!r} is listed twice; a dict gives each its own label.")
    sources = {label: _resolve_source(source) for label, source in pairs}
    if len({(is_table_source(source), is_fitted(source)) for source in sources.values()}) > 1:
        raise ErrbarError(
            "Compare table methods and estimators, fitted posteriors, or functions, but not a mix."
        )
    return sources


def _resolve_source(source: Any) -> Any:
    if isinstance(source, type) and hasattr(source, "fit"):
        raise ErrbarError(f"Pass an instance, {source.__name__}(), instead of the class.")
    is_custom = is_fitted(source) or is_estimator(source) or callable(source)
    return source if is_custom else resolve_method(source)


def _format_label(source: Any) -> str:
    if is_estimator(source):
        return type(source[-1] if isinstance(source, Pipeline) else source).__name__
    if is_fitted(source):
        return format_method_label(source.method)
    if callable(source):
        return getattr(source, "__name__", repr(source))
    return format_method_label(source if isinstance(source, str) else resolve_method(source))


def create_candidate(
    label: str,
    source: Any,
    problem: Problem,
    options: dict[str, Any],
    architecture: dict[str, Any],
    seed: int,
) -> Candidate:
    """Wrap `source`. A method gets `options`, and `architecture` unless it selects its own."""
    if isinstance(source, Method):
        shared = {} if source.selects_architecture else architecture
        return TableCandidate(label, source, options | shared)
    roles = {name: options[name] for name in ("categorical", "numeric", "drop")}
    if type(source) is (BayesianRegressor if problem.task == "regression" else BayesianClassifier):
        # Its parameters are those of `TableModel.fit`, so it can take part in every experiment.
        own = source.get_params(deep=False)
        method = resolve_method(own.pop("method"))
        del own["random_state"], own["n_jobs"]
        own |= {name: _list_columns(own[name]) + _list_columns(roles[name]) for name in roles}
        own |= {name: options[name] for name in TARGET_OPTIONS if own.get(name) is None}
        return TableCandidate(label, method, own, is_estimator=True)
    if is_estimator(source):
        if problem.censoring is not None and not has_fit_parameter(source, "censoring"):
            raise ErrbarError(
                f"{label} would take censored targets for exact ones: its fit method has no "
                "parameter censoring."
            )
        roles["drop"] = _list_columns(roles["drop"])
        return EstimatorCandidate(label, None, source, roles).select_inputs(problem, seed)
    return ModuleCandidate(label, source.method if is_fitted(source) else None, source)


def _list_columns(columns: Any) -> list[str | int]:
    return [] if columns is None else np.array(columns, object, ndmin=1).tolist()


def choose_baseline(candidates: Sequence[Candidate], options: dict[str, Any]) -> Candidate:
    """Return the candidate labeled "map"; else the first module, or a new one with `options`."""
    method = resolve_method(BASELINE_METHOD)
    is_module = isinstance(candidates[0], ModuleCandidate)
    for candidate in candidates:
        is_same_method = is_module or (
            candidate.method == method and not candidate.has_own_architecture
        )
        if candidate.label == BASELINE_METHOD and is_same_method:
            return candidate
    return candidates[0] if is_module else TableCandidate("deterministic baseline", method, options)
