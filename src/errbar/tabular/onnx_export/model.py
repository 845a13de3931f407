"""The graph from a table's columns to its predictive distribution's summaries."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from errbar.errors import ErrbarError
from errbar.export.onnx.functions import iterate_while, select_branch
from errbar.export.onnx.graph import build_model
from errbar.export.onnx.tensor import TracingError, convert_operand, take_indices
from errbar.predictive.base import squeeze_targets
from errbar.predictive.chunks import Outputs
from errbar.predictive.classification import ClassificationPredictive
from errbar.predictive.families.base import Adjustments, RegressionModel
from errbar.predictive.inflation import OodInflation
from errbar.tabular.file_prediction import make_unique_names
from errbar.tabular.model import TableModel
from errbar.tabular.onnx_export.inputs import TracedRows, trace_rows
from errbar.tabular.onnx_export.posteriors import trace_outputs
from errbar.tabular.onnx_export.quantiles import trace_quantiles
from errbar.utils.arrays import log_sum_exp
from errbar.utils.files import PathLike, write_atomically
from errbar.utils.validation import is_positive_number

DEFAULT_QUANTILES = (0.05, 0.95)


def export_onnx(
    model: TableModel, path: PathLike, quantiles: Sequence[float] | None = None
) -> None:
    """Implement the estimators' `export_onnx`. `quantiles` defaults to `DEFAULT_QUANTILES`."""
    levels = _validate_quantiles(DEFAULT_QUANTILES if quantiles is None else quantiles)
    if "" in model.encoding.columns:
        raise ErrbarError("Cannot export a column with an empty name; name it, and refit.")
    try:
        with np.errstate(all="ignore"):
            rows = trace_rows(model)
            results = _trace_prediction(model, rows, levels)
    except TracingError as error:
        raise ErrbarError(
            f"Cannot export this {model.method.name} model with the "
            f"{model.posterior.likelihood.name} likelihood: ONNX has no form for {error}."
        ) from None
    metadata: dict[str, Any] = {"targets": model.targets.names}
    if model.targets.classes is None:
        names, metadata["quantiles"] = ["mean", "std", "quantiles"][: len(results)], levels.tolist()
    else:
        names, metadata["classes"] = ["probs"], model.targets.classes.tolist()
    outputs = zip(make_unique_names(names, list(rows.inputs)), results, strict=True)
    proto = build_model(
        {name: tensor.node for name, tensor in rows.inputs.items()},
        {name: tensor.node for name, tensor in outputs},
        rows.defaults,
        {key: json.dumps(value, default=str) for key, value in metadata.items()},
    )
    with write_atomically(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def _validate_quantiles(quantiles: Any) -> np.ndarray:
    levels = list(quantiles) if np.iterable(quantiles) else [quantiles]
    if not all(is_positive_number(level) and level < 1 for level in levels):
        raise ErrbarError(f"`quantiles` must lie between 0 and 1, not {quantiles!r}.")
    return np.array(levels, float)


def _trace_prediction(model: TableModel, rows: TracedRows, levels: np.ndarray) -> list[Any]:
    """Trace `predict_dist`. Imputation and inflation run only for a batch that needs them."""
    outputs = trace_outputs(model.posterior, rows.features)
    summarize = partial(_trace_summaries, model, rows, levels)
    if model.task == "classification":
        summarize = partial(_trace_probabilities, model)
    inflation = model.build_inflation(rows.variance)

    def trace_complete_rows() -> list[Any]:
        plain = partial(summarize, outputs, None)
        if inflation is None:
            return plain()
        return select_branch(
            np.any(rows.variance > 0), partial(summarize, outputs, inflation), plain
        )

    return select_branch(
        np.any(rows.is_unseen),
        lambda: summarize(_trace_imputation(model, rows, outputs), inflation),
        trace_complete_rows,
    )


def _trace_imputation(model: TableModel, rows: TracedRows, outputs: Outputs) -> Outputs:
    """Trace `Imputer.compute_outputs`, as a loop that holds one imputation in memory at a time."""
    imputations, sources = model.imputer.features, model.imputer.list_sources(len(outputs.values))
    is_imputed = rows.is_unseen[:, model.encoding.feature_columns]
    imputation_indices = np.arange(len(sources))[:, None, None] % len(imputations)

    def select_sources(outputs: Outputs) -> list[Any]:
        arrays = [each for each in (outputs.values, outputs.marginal_variance) if each is not None]
        return [np.broadcast_to(a, (len(outputs.values), *a.shape[-2:]))[sources] for a in arrays]

    def apply_imputation(index: Any, *previous: Any) -> tuple[Any, ...]:
        x = np.where(is_imputed, take_indices(imputations, index), rows.features)
        pairs = zip(select_sources(trace_outputs(model.posterior, x)), previous, strict=True)
        arrays = [np.where(index == imputation_indices, *pair) for pair in pairs]
        return index + 1 < len(imputations), index + 1, *arrays

    state = [convert_operand(0, np.int64, rows.features), *select_sources(outputs)]
    _, values, *variance = iterate_while(apply_imputation, state, len(imputations))
    return Outputs(values, outputs.noise[sources], *variance)


def _trace_probabilities(
    model: TableModel, outputs: Outputs, inflation: OodInflation | None
) -> list[Any]:
    """Return the class probabilities, (rows, classes)."""
    logits = outputs.values.astype(float)
    log_total = log_sum_exp(logits - log_sum_exp(logits), axis=0).swapaxes(0, 1)
    dist = ClassificationPredictive(
        log_total - np.log(len(logits)),
        aleatoric_fraction=np.empty(0),
        classes=np.empty(0),
        is_multilabel=False,
        inflation=inflation,
    )
    return [dist.with_calibration(model.calibration).probs]


def _trace_summaries(
    model: TableModel,
    rows: TracedRows,
    levels: np.ndarray,
    outputs: Outputs,
    inflation: OodInflation | None,
) -> list[Any]:
    """Return the mean, the std and any quantiles, (rows, levels) or (rows, levels, targets)."""
    exposure = rows.inputs.get(model.encoding.exposure or "")
    if exposure is not None:
        exposure = np.where(exposure > 0, exposure, np.nan)
    transform, calibration = cast(Any, model.targets.transform), cast(Any, model.calibration)
    adjustments = Adjustments(transform, calibration, inflation, exposure)
    likelihood = cast(RegressionModel, model.posterior.likelihood)
    distributions = likelihood.build_distributions(outputs, adjustments)
    mean, epistemic_std, aleatoric_std = distributions.compute_moments()
    results = [mean, np.hypot(epistemic_std, aleatoric_std)]
    if len(levels):
        results.append(trace_quantiles(distributions, levels).mT)
    return [squeeze_targets(result) for result in results]
