"""Applying a table model to a file: writing predictions beside its rows, or scoring them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.aggregates import find_total_rows
from errbar.io.conversion import to_numeric_column
from errbar.io.footer import ModelInputs
from errbar.io.formatting import Writer
from errbar.io.frames import find_columns
from errbar.io.inference import has_decimal_commas
from errbar.io.numbers import convert_decimal_commas
from errbar.io.parse_options import ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.io.reader import TableReader
from errbar.io.text import to_arrow_text
from errbar.tabular.censored_cells import describe_censoring
from errbar.tabular.column_matching import match_columns
from errbar.tabular.dataset import split_names
from errbar.tabular.encoding import Encoding
from errbar.tabular.model import TableModel
from errbar.tabular.target_column import parse_target
from errbar.tabular.targets import ClassTargets
from errbar.utils.batching import split_into_chunks

logger = logging.getLogger(__name__)

MAX_CHUNK_ROW_COUNT = 1 << 15  # A row's distribution can be a mixture of hundreds of components.
MAX_CHUNK_CELL_COUNT = 1 << 23
MAX_LISTED_LEVEL_COUNT = 6


@dataclass(frozen=True)
class OutputConfig:
    """The `level` of intervals or sets, extra `quantiles` and exceedance thresholds (`above`)."""

    level: float | None = None
    quantiles: tuple[float, ...] = ()
    above: tuple[float, ...] = ()


def write_predictions(
    model: TableModel,
    table: TableReader,
    options: ParseOptions,
    config: OutputConfig,
    write: Writer,
    n_jobs: int = 1,
) -> tuple[int, int]:
    """Write each row of `table` with its predictions; return the counts of rows and of OOD rows."""
    if model.task == "classification" and (config.quantiles or config.above):
        raise ErrbarError("`quantiles` and `above` are for numbers; this model predicts classes.")
    blocks = table.read_raw_blocks(_get_model_inputs(model.encoding, table))
    first = next(blocks)
    model, indices = match_columns(model, table, table.convert_columns(first, table.names), options)
    encoding, input_names = model.encoding, [table.names[index] for index in indices]
    input_header = table.schema.names if table.schema else table.header or table.names
    comma_columns = _find_decimal_comma_columns(first, encoding)
    chunk_size = max(1, min(MAX_CHUNK_ROW_COUNT, MAX_CHUNK_CELL_COUNT // encoding.feature_count))
    row_count = ood_count = 0
    unseen_levels: dict[str, list[str]] = {}
    for block in chain([first], blocks):
        for chunk in (block.iloc[rows] for rows in split_into_chunks(len(block), chunk_size)):
            inputs = table.convert_columns(chunk, input_names).set_axis(encoding.names, axis=1)
            encoded = model.encode_rows(inputs)
            unfamiliar = model.format_ood_columns(encoded)
            if (is_ood := unfamiliar != "").any():
                for name, levels in encoding.find_unseen_levels(inputs[is_ood]).items():
                    distinct = list(dict.fromkeys(unseen_levels.get(name, []) + levels))
                    unseen_levels[name] = distinct[: MAX_LISTED_LEVEL_COUNT + 1]
            dist = model.predict_encoded(*encoded, n_jobs=n_jobs)
            added = build_prediction_columns(model, dist, config, unfamiliar)
            columns = dict(chunk.items())
            for name in comma_columns:
                text = convert_decimal_commas(to_arrow_text(columns[name]))
                columns[name] = pd.Series(text, dtype="str")
            header = [*input_header, *make_unique_names(added, table.names)]
            write(header, [*columns.values(), *map(pd.Series, added.values())])
            row_count, ood_count = row_count + len(chunk), ood_count + int(is_ood.sum())
    for name, levels in unseen_levels.items():
        listed = quote_values(levels[:MAX_LISTED_LEVEL_COUNT])
        suffix = " and more" * (len(levels) > MAX_LISTED_LEVEL_COUNT)
        logger.warning("Training never saw %s%s in %s.", listed, suffix, quote_value(name))
    return row_count, ood_count


def score_table(
    model: TableModel,
    table: TableReader,
    options: ParseOptions,
    target: Sequence[str],
    level: float,
    event: str | None = None,
) -> tuple[int, dict[str, float]]:
    """Return the number of rows of `table` that have a `target`, and the scores on them."""
    model, inputs, y, censoring = read_labeled_rows(model, table, options, target, event)
    if censoring is not None:
        logger.info(
            f"Scoring {len(y):,} rows{describe_censoring(censoring)}. "
            "RMSE, CRPS and the Brier score need every true value, and are undefined."
        )
    return len(y), model.score(inputs, y, level, censoring)


def read_labeled_rows(
    model: TableModel,
    table: TableReader,
    options: ParseOptions,
    target: Sequence[str],
    event: str | None = None,
) -> tuple[TableModel, pd.DataFrame, np.ndarray, np.ndarray | None]:
    """Return `model` adapted to `table`, and the inputs, targets and censoring codes of its rows.

    Rows without a `target` are skipped. `event` defaults to the event column of training.
    """
    target_names = split_names(target, table.names) or model.targets.names
    if not target_names:
        raise ErrbarError("The model does not record its target's name; give it with `target`.")
    target_indices = find_columns(target_names, table.names, table.name)
    frame = pd.DataFrame(table.read_columns(options, verbatim=table.names), copy=False)
    model, indices = match_columns(model, table, frame, options)
    columns, options = [frame.iloc[:, i] for i in target_indices], model.encoding.parse_options
    events = _find_events(frame, event, model.event_column, table.name)
    y, has_target, censoring = parse_target(
        columns, model.task, options, classes=model.targets.classes, event=events
    )
    if not has_target.all():
        logger.info("Skipped %s row(s) with no target.", f"{np.count_nonzero(~has_target):,}")
    inputs = frame.iloc[has_target, indices].set_axis(model.encoding.names, axis=1)
    if model.task == "regression":
        for name in model.encoding.number_features:
            inputs[name] = to_numeric_column(inputs[name], options)
        is_total = find_total_rows(inputs, y)
        inputs, y = inputs[~is_total], y[~is_total]
        censoring = None if censoring is None else censoring[~is_total]
    return model, inputs, y, censoring


def _find_events(
    frame: pd.DataFrame, event: str | None, default: str | None, table_name: str
) -> pd.Series | None:
    """Return the column `event` of `frame`, or else any column named `default`."""
    if (name := event or default) is None:
        return None
    try:
        return frame.iloc[:, find_columns([name], list(frame), table_name)[0]]
    except ErrbarError:
        if event:
            raise
    logger.warning(
        f"{table_name} lacks the event column {quote_value(name)}, so its targets count as "
        "observed. If some are right-censored, name the column with `event`."
    )
    return None


def _get_model_inputs(encoding: Encoding, table: TableReader) -> ModelInputs:
    levels = [level for encoder in encoding.category_encoders for level in encoder.levels]
    try:
        indices = find_columns(encoding.numeric_kinds, table.names)
    except ErrbarError:  # Columns are matched by position, so each has a training column's type.
        is_same_width = len(encoding.names) == len(table.names)
        indices = find_columns(encoding.numeric_kinds, encoding.names) if is_same_width else []
    return ModelInputs(levels, [table.names[index] for index in indices])


def build_prediction_columns(
    model: TableModel, dist: Any, config: OutputConfig, unfamiliar: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the columns to append. With several targets, each name ends in its target's."""
    if isinstance(targets := model.targets, ClassTargets):
        columns = {
            "label": dist.label,
            **{f"p_{label}": dist.probs[:, index] for index, label in enumerate(targets.classes)},
            "epistemic": dist.epistemic,
            "aleatoric": dist.aleatoric,
            "unfamiliar": unfamiliar,
        }
        if config.level is not None:
            masks, inverse = np.unique(dist.predict_set(config.level), axis=0, return_inverse=True)
            label_sets = ["; ".join(map(str, targets.classes[mask])) for mask in masks]
            columns["label_set"] = np.array(label_sets, object)[inverse]
        return columns
    std = dist.std  # This pass over the rows also computes the mean.
    lower, upper = dist.interval(config.level or 0.9)
    standard = {"mean": dist.mean, "std": std, "lower": lower, "upper": upper}
    standard |= {"epistemic_std": dist.epistemic_std, "aleatoric_std": dist.aleatoric_std}
    requested = {f"q{level:.12g}": dist.quantile(level) for level in config.quantiles}
    for value in config.above:
        boundary = np.broadcast_to(targets.get_exceedance_boundary(value), dist.mean.shape)
        exceedance = dist.compute_exceedance(np.full(boundary.shape, value), boundary)
        requested[f"p_above_{value:.12g}"] = exceedance

    def split_by_target(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        count = dist.mean.size // len(dist)
        return {
            f"{key}_{name}" if count > 1 else key: values.reshape(-1, count)[:, index]
            for index, name in enumerate(targets.names or range(1, count + 1))
            for key, values in columns.items()
        }

    return {**split_by_target(standard), "unfamiliar": unfamiliar, **split_by_target(requested)}


def make_unique_names(new_names: Iterable[str], existing_names: Sequence[str]) -> list[str]:
    used, names = set(existing_names), []
    for name in new_names:
        while name in used:
            name = f"errbar_{name}"
        used.add(name)
        names.append(name)
    return names


def _find_decimal_comma_columns(rows: pd.DataFrame, encoding: Encoding) -> list[Any]:
    if encoding.parse_options.decimal != ",":
        return []
    names = rows.columns.difference([encoder.name for encoder in encoding.category_encoders])
    return [name for name in names if has_decimal_commas(rows[name], encoding.parse_options)]
