"""Loading a labeled table from a file: its features, its target, and its groups or times."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.aggregates import find_total_rows
from errbar.io.conversion import get_column_kind, to_floats
from errbar.io.frames import find_columns
from errbar.io.inference import parse_column
from errbar.io.parse_options import ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.io.reader import TableReader
from errbar.likelihoods.base import Task
from errbar.tabular.censored_cells import describe_censoring
from errbar.tabular.labels import LITERAL, LabelColumn, LabelRule
from errbar.tabular.outliers import find_sentinel_value
from errbar.tabular.schema import Schema, format_summary
from errbar.tabular.target_column import find_file_classes, infer_file_task, parse_target

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that the user named. Each string may hold several names, joined by commas.

    Attributes:
        target: The columns to predict.
        drop: The columns to drop.
        categorical: The columns whose cells are literal labels.
        group: Rows with equal values in these columns stay in one partition of a split.
        time: The columns that order the rows for a split by time.
        task: "regression" or "classification". The default, None, infers it.
        numeric: The columns that are numbers although they resemble ids or codes.
        event: The column that is 0 where the target is right-censored. It is no input.
        exposure: The column to which the target's mean is proportional.
    """

    target: Sequence[str]
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    group: str | None = None
    time: str | None = None
    task: Task | None = None
    numeric: Sequence[str] = ()
    event: str | None = None
    exposure: str | None = None


@dataclass(frozen=True)
class Dataset:
    """The rows of a file that have a target, parsed.

    How cells are read is inferred here, once, so that every split reads a column the same way.
    `Encoding.fit` takes that result as the dtypes of `features`, `numeric=numeric` and
    `categorical=label_rules`. It still selects the levels and the columns to drop, because those
    must depend on the training rows alone.

    Attributes:
        features: The inputs, indexed by row number in the file.
        target: Floats of shape (rows,) or (rows, targets), or class labels of shape (rows,).
        target_names: The names of the target columns.
        task: "regression" or "classification".
        groups: Shape (rows,): group indices, or None.
        times: Shape (rows,): numbers or seconds, or None.
        name: The table's name in messages.
        parse_options: How the text cells were parsed.
        numeric: The columns of `features` that the user declared numeric.
        label_rules: The rule of each categorical column of `features`.
        classes: The distinct labels of `target` in order; None for regression.
        censoring: The codes of `target`, or None if no value is censored.
        event: The name of the column of event indicators, or None.
        exposure: The name of the column of `features` that is the exposure, or None.
    """

    features: pd.DataFrame
    target: np.ndarray
    target_names: tuple[str, ...]
    task: Task
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    name: str = "the table"
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    numeric: tuple[str, ...] = ()
    label_rules: dict[str, LabelRule] = field(default_factory=dict)
    classes: np.ndarray | None = None
    censoring: np.ndarray | None = None
    event: str | None = None
    exposure: str | None = None

    @classmethod
    def from_table(cls, table: TableReader, roles: ColumnRoles, options: ParseOptions) -> Self:
        """Read `table`, parse its columns according to `roles` and `options`, and log a summary."""
        names, name = list(table.names), table.name
        source = name if table.header else f"{name}, which seems to have no header"

        def resolve_names(texts: Sequence[str | None]) -> tuple[str, ...]:
            keys = split_names([text for text in texts if text is not None], names)
            return tuple(dict.fromkeys(names[index] for index in find_columns(keys, names, source)))

        targets, drop, declared = map(resolve_names, (roles.target, roles.drop, roles.categorical))
        group, time, numeric = map(resolve_names, ([roles.group], [roles.time], roles.numeric))
        event, exposure = (
            None if key is None else names[find_columns([key], names, source)[0]]
            for key in (roles.event, roles.exposure)
        )
        _validate_targets(targets, [*drop, *group, *time], names)
        _validate_single_role("event", event, [*targets, *time, exposure])
        _validate_single_role("exposure", exposure, [*targets, *drop, *declared, *group])
        verbatim = [*targets, *drop, *declared, *group, *filter(None, [event])]
        columns = table.read_columns(options, verbatim)
        options = table.infer_parse_options(options, (columns[k] for k in names if k not in drop))

        rules = dict.fromkeys(declared, LITERAL)
        y, rule = [columns.pop(key) for key in targets], rules.get(targets[0])
        task = roles.task or ("classification" if rule else infer_file_task(y, options))
        events = None if event is None else columns[event]
        target, has_target, censoring = parse_target(y, task, options, rule, event=events)
        if skipped_count := np.count_nonzero(~has_target):
            for key in columns:
                columns[key] = columns[key][has_target]
        groups = _parse_groups([columns[key] for key in group], options, rules) if group else None
        times = _parse_times([columns[key] for key in time], options) if time else None
        dropped = dict.fromkeys(drop, "dropped") | dict.fromkeys(group, "the group")
        dropped |= {} if event is None else {event: "the event"}
        for key in dropped:
            del columns[key]
        target_text = quote_values(targets)
        if not columns:
            raise ErrbarError(f"{name} has no column to learn from besides {target_text}.")
        numeric = tuple(key for key in numeric if key in columns)
        schema = Schema(options, {*numeric, *filter(None, [exposure])})
        features, rules = _parse_features(columns, schema, rules)
        if task == "regression" and (is_total := find_total_rows(features, target)).any():
            features, target = features[~is_total], target[~is_total]
            groups, times, censoring = (
                None if each is None else each[~is_total] for each in (groups, times, censoring)
            )
        _warn_sentinel_values(features, target, targets)
        if task == "regression" and len(target) > 1 and (target == target[0]).all():
            logger.warning("Every row has the same %s: there is nothing to learn.", target_text)
        skipped = f", after skipping {skipped_count:,} with no target" if skipped_count else ""
        summary = _summarize_columns(schema, list(rules), dropped, exposure)
        subject = f"{task} of {target_text}{describe_censoring(censoring)}"
        logger.info(f"{name}: {len(target):,} rows{skipped}; {subject}.\n{summary}")
        classes = find_file_classes(y[0][has_target], target) if task == "classification" else None
        return cls(
            features,
            target,
            targets,
            task,
            groups,
            times,
            name,
            options,
            numeric,
            rules,
            classes,
            censoring,
            event,
            exposure,
        )


def split_names(texts: Sequence[str], names: Sequence[str]) -> list[str]:
    """Split each of `texts` at commas, except within one of the column `names`."""
    keys: list[str] = []
    for text in texts:
        tokens = text.split(",")
        while tokens:
            sizes = (n for n in range(len(tokens), 1, -1) if ",".join(tokens[:n]).strip() in names)
            size = next(sizes, 1)
            keys.append(",".join(tokens[:size]).strip())
            del tokens[:size]
    return keys


def _validate_targets(targets: Sequence[str], excluded: list[str], names: list[str]) -> None:
    if not targets:
        raise ErrbarError(f"Name the column to predict with `target`: {quote_values(names, 12)}.")
    for target in targets:
        if target in excluded:
            raise ErrbarError(f"The target {quote_value(target)} cannot be dropped or split by.")
        if (duplicate := f"{target} (2)") in names and duplicate not in (*excluded, *targets):
            advice = f"Rename one, or list {quote_value(duplicate)} in `drop`."
            raise ErrbarError(f"Two columns are named {quote_value(target)}. {advice}")


def _validate_single_role(role: str, name: str | None, others: list[str | None]) -> None:
    if name is not None and name in others:
        raise ErrbarError(f"The `{role}` column {quote_value(name)} already has another role.")


def _summarize_columns(
    schema: Schema, categorical: list[str], dropped: dict[str, str], exposure: str | None
) -> str:
    kinds, dropped = (
        {name: role for name, role in roles.items() if name != exposure}
        for roles in (schema.kinds, schema.dropped_columns | dropped)
    )
    summary = format_summary(kinds, categorical, dropped)
    return summary if exposure is None else f"{summary}\nExposure: {quote_value(exposure)}."


def _parse_features(
    columns: dict[str, pd.Series], schema: Schema, declared: dict[str, LabelRule]
) -> tuple[pd.DataFrame, dict[str, LabelRule]]:
    """Return `Dataset.features` and `label_rules`. `columns` is emptied, to limit peak memory."""
    index, arrays, rules = next(iter(columns.values())).index, {}, {}
    for name in list(columns):
        arrays[name] = schema.add_column(columns.pop(name), declared.get(name)).array
        schema.values.clear()
        if labels := schema.labels.pop(name, None):
            arrays[name] = pd.Categorical.from_codes(labels.codes, pd.Index(labels.levels))
            rules[name] = labels.rule
    for warning in schema.warnings:  # Dropped columns are reported when a model is fitted.
        logger.warning(warning)
    return pd.DataFrame(arrays, index, copy=False), rules


def _warn_sentinel_values(features: pd.DataFrame, y: np.ndarray, targets: Sequence[str]) -> None:
    matches = []
    for name, column in [*zip(targets, np.atleast_2d(y.T), strict=True), *features.items()]:
        if column.dtype.kind in "iuf":
            values = np.asarray(column, float)
            if (sentinel := find_sentinel_value(values, name in targets)) is not None:
                row = features.index[np.argmax(values == sentinel)]
                matches.append(f"{sentinel:g} in {quote_value(name)} (row {row})")
    if text := ", ".join(matches[:3]) + " and more" * (len(matches) > 3):
        logger.warning("Far from all other values: %s. If it is missing, add it to `na`.", text)


def _parse_groups(columns: list[pd.Series], options: ParseOptions, rules: dict) -> np.ndarray:
    """Return an index for each distinct combination of the labels in `columns`."""
    warn = logger.warning
    groups = [LabelColumn.from_series(c, options, rules.get(c.name), warn) for c in columns]
    codes = np.column_stack([group.codes for group in groups])
    return np.unique(codes, axis=0, return_inverse=True)[1].ravel()


def _parse_times(columns: list[pd.Series], options: ParseOptions) -> np.ndarray:
    """Return one column of dates or numbers, or the sum of a date and a time of day."""
    parsed = [parse_column(column, options) for column in columns]
    kinds = [get_column_kind(column) for column in parsed]
    if "label" in kinds or (len(kinds) > 1 and sorted(kinds) != ["date", "time"]):
        raise ErrbarError(
            "`time` takes a column of dates or numbers, or a date and a time of day, "
            f"not {quote_values([column.name for column in columns])}."
        )
    values = [to_floats(*pair, options) for pair in zip(parsed, kinds, strict=True)]
    times = np.sum(values, axis=0)
    for row in columns[0].index[~np.isfinite(times)][:1]:
        raise ErrbarError(f"Row {row} has no {quote_value(columns[0].name)}, which `time` needs.")
    return times
