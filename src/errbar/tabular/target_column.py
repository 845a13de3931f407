"""Parsing the target columns of a table, and inferring the task from them."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.conversion import get_column_kind, parse_cells
from errbar.io.inference import infer_parse_options, parse_column
from errbar.io.parse_options import ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.likelihoods.base import Task
from errbar.predictive.base import squeeze_targets
from errbar.tabular import censored_cells
from errbar.tabular.class_order import find_classes, get_declared_order
from errbar.tabular.identifiers import infer_text_role
from errbar.tabular.labels import LITERAL, LabelColumn, LabelRule, LevelIndex
from errbar.utils.limits import check_limit

logger = logging.getLogger(__name__)

MAX_SUGGESTED_CLASS_COUNT = 10
MIN_ROWS_PER_CLASS = 3
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal")
MAX_RARE_CENSORED_FRACTION = 0.1


class ParsedTarget(NamedTuple):
    """The target of a file's rows.

    Attributes:
        values: The targets of the rows that have them, in the shape of `Dataset.target`.
        has_target: The mask of those rows.
        censoring: The codes of `values`, or None if none is censored.
    """

    values: np.ndarray
    has_target: np.ndarray
    censoring: np.ndarray | None


def infer_task(target: pd.DataFrame) -> Task:
    """Return "classification" for text, booleans, a categorical dtype or two integer values."""
    if any(is_censored_measurement(column, ParseOptions()) for _, column in target.items()):
        return "regression"
    if any(pd.api.types.infer_dtype(column) not in _NUMERIC_TYPES for _, column in target.items()):
        return "classification"
    distinct = target.iloc[:, 0].dropna().unique() if target.shape[1] == 1 else ()
    count = len(distinct)
    is_few = 2 <= count <= MAX_SUGGESTED_CLASS_COUNT and len(target) > MIN_ROWS_PER_CLASS * count
    if is_few and all(float(value).is_integer() for value in distinct):
        if count == 2:
            return "classification"
        logger.warning(
            f"The target {quote_value(target.columns[0])} has only {count} values, and the task is "
            'regression. If they are classes, pass `task="classification"`.'
        )
    return "regression"


def infer_file_task(columns: Sequence[pd.Series], options: ParseOptions) -> Task:
    """Parse the cells of a file's target `columns`, and apply `infer_task` to them."""
    if len(columns) > 1 or is_censored_measurement(columns[0], options):
        return "regression"
    parsed, name = parse_column(columns[0], options), quote_value(columns[0].name)
    if (kind := get_column_kind(parsed)) not in ("number", "label"):
        raise ErrbarError(f"The target {name} holds {kind}s; it must hold numbers or classes.")
    if kind == "label" and (role := infer_text_role(parsed, options)):
        raise ErrbarError(
            f"The target {name} looks like {role}, not numbers or classes. "
            "If it is the right column, pass `task`."
        )
    return infer_task(parsed.to_frame())


def is_censored_measurement(column: pd.Series, options: ParseOptions) -> bool:
    """Return whether `column` is numbers and censored cells, and not classes such as 1, 2, >2."""
    limits, codes = censored_cells.split_censored_cells(column, options)
    is_censored = (codes != 0) | censored_cells.find_non_detects(column, options)
    if not is_censored.any() or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    options = infer_parse_options(options, [limits])
    values, is_unparseable = parse_cells(limits[~is_censored], "number", options)
    distinct = np.unique(values[np.isfinite(values)])
    if len(distinct) <= limits[~is_censored][is_unparseable].nunique():
        return False
    has_few_integers = (
        len(distinct) <= MAX_SUGGESTED_CLASS_COUNT
        and len(values) > MIN_ROWS_PER_CLASS * len(distinct)
        and (distinct % 1 == 0).all()
    )
    return not has_few_integers or bool(is_censored.mean() <= MAX_RARE_CENSORED_FRACTION)


def parse_target(
    columns: Sequence[pd.Series],
    task: Task,
    options: ParseOptions,
    rule: LabelRule | None = None,
    classes: np.ndarray | None = None,
    event: pd.Series | None = None,
) -> ParsedTarget:
    """Parse the target `columns` of a file.

    Args:
        columns: One column, or several for regression.
        task: "regression" or "classification".
        options: How text cells are parsed.
        rule: How cells map to classes. The default, None, infers it.
        classes: A fitted model's classes, to which the labels are converted. Default None.
        event: The column that is 0 where a single numeric target is right-censored. Default None.
    """
    if event is not None and (task != "regression" or len(columns) > 1):
        raise ErrbarError("`event` needs one numeric target.")
    censoring = None
    if task == "regression":
        pairs = [censored_cells.parse_censored_column(column, options) for column in columns]
        values, codes = map(np.column_stack, zip(*pairs, strict=True))
        for row, index in np.argwhere(np.isinf(values))[:1]:
            name = quote_value(columns[index].name)
            raise ErrbarError(f"The target {name} is infinite in row {columns[0].index[row]}.")
        has_target = ~np.isnan(values).any(axis=1)
        target, codes = squeeze_targets(values), squeeze_targets(codes[has_target])
        if event is not None:
            codes = censored_cells.apply_events(event[has_target], codes, options)
        censoring = codes if codes.any() else None
    elif len(columns) > 1:
        raise ErrbarError("Classification takes one target column.")
    elif classes is None:
        target = _parse_labels(columns[0], options, rule)
        has_target = target != ""
    else:
        target, has_target = _match_classes(columns[0], options, classes)
    if not has_target.any():
        raise ErrbarError(f"No row has a value for {quote_values([c.name for c in columns])}.")
    return ParsedTarget(target[has_target], has_target, censoring)


def find_file_classes(column: pd.Series, labels: np.ndarray) -> np.ndarray:
    """Return the distinct `labels`, which were parsed from `column`, in its declared order."""
    if get_declared_order(column) is None:
        return find_classes(labels)
    return pd.unique(labels[np.argsort(column.array.codes, kind="stable")])


def _parse_labels(column: pd.Series, options: ParseOptions, rule: LabelRule | None) -> np.ndarray:
    """Return each row's class label; "" is the missing value."""
    name = quote_value(column.name)
    labels = LabelColumn.from_series(column, options, rule, logger.warning)
    check_limit("classes", labels.level_count, f"the target {name}")
    target = np.array(labels.levels, object)[labels.codes]
    codes, markers = LITERAL.factorize_labels(column[target == ""], options)
    if len(codes := codes[codes != markers.index("")]):
        text = quote_values([markers[code] for code in np.unique(codes)])
        logger.warning(
            f"Skipped {len(codes):,} row(s) whose target is {text}, a missing value. "
            f"To keep them as a class, list {name} in `categorical`."
        )
    return target


def _match_classes(
    column: pd.Series, options: ParseOptions, classes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's member of `classes`, and the mask of the rows that have a label."""
    class_names = tuple(map(str, classes))
    level_index = LevelIndex(class_names, LabelRule("standard-case", na_labels=class_names))
    codes, labels = level_index.rule.factorize_labels(column, options)
    indices = np.array([level_index.find_level(label) for label in labels])[codes]
    has_label = codes != labels.index("")
    if unknown := [labels[code] for code in np.unique(codes[has_label & (indices < 0)])]:
        expected = quote_values(class_names)
        raise ErrbarError(f"The model has no class {quote_values(unknown)}, only {expected}.")
    return classes[indices], has_label
