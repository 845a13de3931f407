"""The steps from validated rows to the fitted components of a table model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.core.posterior import Posterior
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.regression import RegressionLikelihood
from errbar.methods.base import Method, ModelConfig
from errbar.predictive.chunks import OutputChunks
from errbar.predictive.regression import RegressionPredictive
from errbar.tabular.encoding import Encoding
from errbar.tabular.exposure import read_exposure
from errbar.tabular.extreme_targets import (
    build_outlier_component,
    find_extreme_values,
    fit_power_law_tail,
)
from errbar.tabular.imputation import Imputer
from errbar.tabular.likelihood_selection import (
    LikelihoodSelector,
    Limits,
    TargetModel,
    fit_transform,
)
from errbar.tabular.noise_selection import select_noise_model
from errbar.tabular.ood import OodDetector, compute_importance
from errbar.tabular.outliers import ColumnOutliers, warn_input_outliers
from errbar.tabular.targets import ClassTargets, RegressionTargets
from errbar.tabular.training_rows import TrainingRows
from errbar.training.noise_correlation import add_noise_correlation
from errbar.utils.limits import check_limit

MAX_CHECKED_ROW_COUNT = 2000
MAX_EXPLAINED_RATIO = 30
"""In ranges of the other targets: a smooth function does not explain a more distant target."""


class FittedComponents(NamedTuple):
    """The fields of `TableModel` that are learned from the rows."""

    encoding: Encoding
    targets: RegressionTargets | ClassTargets
    posterior: Posterior
    imputer: Imputer
    ood_detector: OodDetector


@dataclass(frozen=True, eq=False)
class TableFitter:
    """The settings of one fit. `TableModel.fit` documents them.

    Attributes:
        roles: The arguments `categorical`, `numeric` and `drop` of `Encoding.fit_transform`.
        exposure: The name of the exposure column, or None.
    """

    method: Method
    config: ModelConfig
    seed: int
    target_names: tuple[str, ...]
    roles: dict[str, Any]
    bounds: Limits
    exposure: str | None
    is_partial: bool
    quiet: bool

    def fit_classes(self, data: TrainingRows, classes: np.ndarray) -> FittedComponents:
        """Fit a classifier to `data`, whose labels are among `classes`."""
        targets = ClassTargets.fit(self.target_names, data.y, data.weight, classes)
        indices, count = targets.encode_values(data.y), len(targets.classes)
        encoding, x = self._encode_inputs(data, indices, count)
        rows = ArrayData.from_arrays(x, indices, data.weight)
        config = replace(self.config, class_count=count)
        posterior = self.method.fit_table(rows, config, np.random.default_rng(self.seed))
        return self._assemble_components(data, encoding, rows, targets, posterior)

    def fit_numbers(self, data: TrainingRows) -> FittedComponents:
        """Fit a regression to `data`.

        If the method infers the likelihood, extreme targets get a mixture component of their own,
        unless a fit to the other rows shows that the inputs explain them.
        """
        is_extreme = np.zeros(data.y.shape, bool)
        if self._infers_likelihood:
            is_extreme = np.column_stack([find_extreme_values(column) for column in data.y.T])
            is_extreme &= True if data.censoring is None else data.censoring == 0
        if not is_extreme.any():
            fitted = self._fit_inliers(data)
            return _add_tail(fitted, data) if self._infers_likelihood else fitted
        # Only for the warnings, which must describe all rows.
        self._encode_inputs(data, fit_transform(data.y, data.weight).standardize(data.y))
        fitter = replace(self, quiet=True)
        fitted = fitter._fit_inliers(_drop_extreme_rows(data, is_extreme))
        if (rows := _find_explained_rows(fitted, data, is_extreme)).size:
            is_extreme[rows] = False
            fitted = fitter._fit_inliers(_drop_extreme_rows(data, is_extreme))
        return _add_outliers(fitted, data, is_extreme) if is_extreme.any() else fitted

    @property
    def _infers_likelihood(self) -> bool:
        return self.method.selects_architecture and self.config.likelihood == "auto"

    def _fit_inliers(self, data: TrainingRows) -> FittedComponents:
        encoding, x = self._encode_inputs(
            data, fit_transform(data.y, data.weight).standardize(data.y)
        )
        exposure = read_exposure(encoding, encoding.parse_table(data.X)) if self.exposure else None
        selector = LikelihoodSelector(
            x,
            data.y,
            data.weight,
            self.bounds,
            data.censoring,
            exposure,
            self.method.selects_architecture,
        )

        def fit_model(model: TargetModel) -> tuple[RegressionTargets, ArrayData, Posterior]:
            targets = RegressionTargets.fit(self.target_names, data.y, model.transform)
            y = targets.encode_values(data.y, model.likelihood, data.censoring, exposure)
            rows = ArrayData.from_arrays(x, y, data.weight)
            return targets, rows, self._fit_likelihood(rows, model.likelihood)

        name = str(self.config.likelihood)
        if name == "auto" and exposure is None:
            name = self.method.default_likelihood
        model = selector.select_model(name)
        targets, rows, posterior = fit_model(model)
        if self._infers_likelihood and model.likelihood.supports_exposure and exposure is None:
            subset = np.random.default_rng(self.seed).permutation(len(x))[:MAX_CHECKED_ROW_COUNT]
            dist = cast(RegressionPredictive, posterior.predict_dist(x[subset]))
            if revised := selector.revise_count_model(dist, data.y[subset]):
                targets, rows, posterior = fit_model(revised)
        if self._infers_likelihood and posterior.likelihood.has_identity_link:
            constant = Gaussian.from_targets(rows.y)
            posterior = select_noise_model(
                posterior, lambda: self._fit_likelihood(rows, constant), rows
            )
        posterior = add_noise_correlation(posterior, rows, np.random.default_rng(self.seed))
        return self._assemble_components(data, encoding, rows, targets, posterior)

    def _fit_likelihood(self, rows: ArrayData, likelihood: Likelihood) -> Posterior:
        config = replace(self.config, likelihood=likelihood)
        return self.method.fit_table(rows, config, np.random.default_rng(self.seed))

    def _encode_inputs(
        self, data: TrainingRows, target: np.ndarray, class_count: int | None = None
    ) -> tuple[Encoding, np.ndarray]:
        clipped: list[ColumnOutliers] = []
        encoding, x = Encoding.fit_transform(
            data.X,
            **self.roles,
            weight=data.weight,
            target=target,
            class_count=class_count,
            exposure=self.exposure,
            keep_constant=self.is_partial,
            quiet=self.quiet,
            on_outliers=clipped.extend,
        )
        if not self.quiet:
            warn_input_outliers(clipped, data.labels)
        if sizes := self.config.hidden_layer_sizes:
            network = Perceptron(x.shape[1], sizes, class_count or data.y.shape[1])
            check_limit("weights", network.weight_count, "the network")
        return encoding, x

    def _assemble_components(
        self,
        data: TrainingRows,
        encoding: Encoding,
        rows: ArrayData,
        targets: RegressionTargets | ClassTargets,
        posterior: Posterior,
    ) -> FittedComponents:
        rng, parsed = np.random.default_rng(self.seed), encoding.parse_table(data.X)
        importance = compute_importance(posterior, encoding, rows.x, targets.transform, rng)
        imputer = Imputer.fit(encoding, parsed, rows.x, rows.y[:, 0], rng)
        detector = OodDetector.fit(encoding, parsed, rows.x, importance, self.roles["categorical"])
        return FittedComponents(encoding, targets, posterior, imputer, detector)


def _drop_extreme_rows(data: TrainingRows, is_extreme: np.ndarray) -> TrainingRows:
    return data.filter_rows(is_extreme.sum(axis=1) == 0)


def _predict_rows(fitted: FittedComponents, rows: TrainingRows) -> RegressionPredictive:
    """Return the distribution of `rows`, without imputation or inflation."""
    parsed = fitted.encoding.parse_table(rows.X)
    outputs = partial(
        fitted.posterior.compute_numpy_outputs, fitted.encoding.compute_features(parsed)
    )
    dist = fitted.posterior.likelihood.build_predictive(
        OutputChunks(len(rows.y), outputs),
        transform=fitted.targets.transform,
        exposure=read_exposure(fitted.encoding, parsed),
    )
    return cast(RegressionPredictive, dist)


def _add_tail(fitted: FittedComponents, data: TrainingRows) -> FittedComponents:
    """Add the power-law tail of one positive, exact target, if it has one."""
    likelihood = cast(RegressionLikelihood, fitted.posterior.likelihood)
    if data.y.shape[1] > 1 or not likelihood.has_identity_link:
        return fitted
    tail = fit_power_law_tail(
        data.y[:, 0], lambda mask: _predict_rows(fitted, data.filter_rows(mask))
    )
    if tail is None:
        return fitted
    return fitted._replace(
        posterior=replace(fitted.posterior, likelihood=likelihood.with_outliers(tail))
    )


def _find_explained_rows(
    fitted: FittedComponents, data: TrainingRows, is_extreme: np.ndarray
) -> np.ndarray:
    """Return the extreme rows whose inputs are out of range, or whose prediction is extreme too."""
    is_extreme_row, (encoding, *_, detector) = is_extreme.sum(axis=1) > 0, fitted
    extreme = data.filter_rows(is_extreme_row)
    stride = len(data.y) // MAX_CHECKED_ROW_COUNT + 1
    others = data.filter_rows(~is_extreme_row & (np.arange(len(data.y)) % stride == 0))

    def predict_means(rows: TrainingRows) -> np.ndarray:
        return _predict_rows(fitted, rows).mean.reshape(rows.y.shape)

    means, (low, high) = predict_means(extreme), np.quantile(predict_means(others), [0.01, 0.99], 0)
    distances = extreme.y - np.median(others.y, axis=0)
    is_predicted = np.where(distances > 0, means > high, means < low)
    extent = np.maximum(np.ptp(others.y, axis=0), abs(means - extreme.y + distances))
    is_predicted &= abs(distances) < MAX_EXPLAINED_RATIO * extent
    is_ood = detector.score_rows(encoding, encoding.parse_table(extreme.X)).is_ood.any(axis=1)
    is_explained = is_ood | (is_predicted | ~is_extreme[is_extreme_row]).all(axis=1)
    return np.flatnonzero(is_extreme_row)[is_explained]


def _add_outliers(
    fitted: FittedComponents, data: TrainingRows, is_extreme: np.ndarray
) -> FittedComponents:
    targets = cast(RegressionTargets, fitted.targets)
    likelihood = cast(RegressionLikelihood, fitted.posterior.likelihood)
    transform, (low, high) = targets.transform, targets.transform.limits
    is_outside = ((data.y < low) | (data.y > high)).any(axis=0)
    if (
        len(is_outside) > 1
    ):  # Point masses are for one target, so remove the inferred bound instead.
        bounds = tuple(bound for bound in transform.bounds if not is_outside[bound.target])
        transform, is_outside = replace(transform, bounds=bounds), is_outside[:0]
    is_continuous = likelihood.supports_censoring
    is_discrete = bool(is_outside.any()) or not is_continuous
    outliers = build_outlier_component(data.y, is_extreme, data.weight, is_discrete)
    return fitted._replace(
        targets=RegressionTargets.fit(targets.names, data.y, transform),
        posterior=replace(fitted.posterior, likelihood=likelihood.with_outliers(outliers)),
    )
