"""Schema inference: whether each column of a training table is numeric, categorical or dropped."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.conversion import get_column_kind, to_floats, to_numeric_column
from errbar.io.frames import Table, find_columns, get_column, get_column_names
from errbar.io.inference import infer_parse_options, parse_column
from errbar.io.parse_options import ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.io.text import is_text
from errbar.tabular.identifiers import infer_numeric_role, infer_text_role
from errbar.tabular.labels import LITERAL, LabelColumn, LabelRule
from errbar.utils.limits import check_limit

Columns = Iterable[str | int]
"""Columns by name or by index."""

MAX_ABSOLUTE_VALUE = 1e300  # Differences of larger numbers overflow.
_DROP_HINTS = {
    "an id": " To keep one, list it in `categorical` or `numeric`.",
    "free text": " To keep one, list it in `categorical`.",
    "constant": "",
    "empty": "",
}


@dataclass
class Schema:
    """The role of each column that has been added, with its parsed values.

    Attributes:
        parse_options: How text cells are parsed.
        numeric: The columns that the user declared numeric.
        keep_constant: Whether constant and empty columns are kept. Default False.
        kinds: "number", "date" or "time" for each numeric column.
        values: Shape (rows,) for each numeric column; seconds for dates and times.
        labels: The levels of each categorical column.
        dropped_columns: The reason for each dropped column.
        warnings: Messages for the caller to log.
    """

    parse_options: ParseOptions
    numeric: Collection[str]
    keep_constant: bool = False
    exposure: str | None = None
    kinds: dict[str, str] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)
    labels: dict[str, LabelColumn] = field(default_factory=dict)
    dropped_columns: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add_column(self, column: pd.Series, rule: LabelRule | None) -> pd.Series:
        """Record the role of `column` and return it parsed. A `rule` makes it categorical."""
        name, options = str(column.name), self.parse_options
        if name not in self.numeric:
            parsed = column if rule else parse_column(column, options, self.warnings.append)
        elif rule:
            raise ErrbarError(f"Column {quote_value(name)} cannot be both numeric and categorical.")
        else:
            parsed = to_numeric_column(column, options)
        if not rule and (kind := get_column_kind(parsed)) != "label":
            is_float = isinstance(parsed.dtype, np.dtype) and parsed.dtype.kind == "f"
            values = parsed.to_numpy() if is_float else to_floats(parsed, kind, options)
            self._add_numeric(column, kind, values)
        elif not rule and is_text(parsed) and (reason := infer_text_role(parsed, options)):
            self.dropped_columns[name] = reason
        else:
            self._add_categorical(parsed, rule)
        return parsed

    def _add_numeric(self, column: pd.Series, kind: str, values: np.ndarray) -> None:
        name, floats = str(column.name), np.ascontiguousarray(values, np.float64)
        low, high = np.fmin.reduce(floats), np.fmax.reduce(floats)
        if max(-low, high) > MAX_ABSOLUTE_VALUE:
            row = np.argmax(np.abs(floats) > MAX_ABSOLUTE_VALUE)
            fault = "an infinite value" if np.isinf(floats[row]) else "too large a value"
            raise ErrbarError(f"Column {quote_value(name)} has {fault} in row {column.index[row]}.")
        is_constant = np.isnan(low) or (low == high and not np.isnan(floats).any())
        is_inferred_number = kind == "number" and name not in self.numeric
        if is_constant and not self.keep_constant and name != self.exposure:
            self.dropped_columns[name] = "empty" if np.isnan(low) else "constant"
        elif not is_inferred_number or (role := infer_numeric_role(name, values)) == "number":
            self.kinds[name], self.values[name] = kind, values
        elif role == "code":
            self._add_categorical(column, None)
        else:
            self.dropped_columns[name] = "an id"

    def _add_categorical(self, column: pd.Series, rule: LabelRule | None) -> None:
        name = str(column.name)
        labels = LabelColumn.from_series(column, self.parse_options, rule, self.warnings.append)
        check_limit("categories", labels.level_count, f"column {quote_value(name)}")
        if len(labels.levels) == 1 and not self.keep_constant:
            self.dropped_columns[name] = "constant" if labels.level_count else "empty"
        else:
            self.labels[name] = labels


def infer_schema(
    table: Table,
    categorical: Columns,
    numeric: Columns,
    drop: Columns,
    keep_constant: bool,
    exposure: str | None = None,
) -> Schema:
    """Return the schema of `table`; `Encoding.fit_transform` describes the parameters.

    Constant columns are also kept if there is no other column.
    """
    check_limit("rows", len(table))
    check_limit("columns", table.shape[1])
    if 0 in table.shape:
        raise ErrbarError(f"The table is empty: its shape is {table.shape}.")
    names = get_column_names(table)
    rules = {names[index]: LITERAL for index in find_columns(categorical, names)}
    rules |= get_label_rules(categorical)
    reasons = {names[index]: "dropped" for index in sorted(find_columns(drop, names))}
    numbers = {names[index] for index in find_columns(numeric, names)}
    numbers |= set() if exposure is None else {exposure}
    reasons.pop(exposure or "", None)
    columns = [get_column(table, i, name) for i, name in enumerate(names) if name not in reasons]
    schema = Schema(infer_parse_options(ParseOptions(), columns), numbers, keep_constant, exposure)
    schema.dropped_columns = reasons
    for column in columns:
        schema.add_column(column, rules.get(str(column.name)))
    if not schema.kinds and not schema.labels:
        if "constant" in reasons.values() and not keep_constant:
            return infer_schema(table, categorical, numeric, drop, True, exposure)
        raise ErrbarError(f"No column is left to learn from. {format_summary({}, [], reasons)}")
    schema.warnings += [
        f"Dropped {len(group):,} column(s) ({reason}): {quote_values(group, 50)}.{hint}"
        for reason, hint in _DROP_HINTS.items()
        if (group := [name for name in reasons if reasons[name] == reason])
    ]
    return schema


def get_label_rules(categorical: Columns) -> dict[str, LabelRule]:
    """Return the rules in `categorical`: it has them if it is a `Dataset.label_rules`."""
    items = categorical.items() if isinstance(categorical, dict) else ()
    return {name: rule for name, rule in items if isinstance(rule, LabelRule)}


def format_summary(kinds: dict[str, str], categorical: list[str], dropped: dict[str, str]) -> str:
    """Return one line of column names for each kind, and for each reason in `dropped`."""
    groups: dict[str, list[str]] = {}
    for name, kind in kinds.items():
        groups.setdefault(f"{kind.capitalize()}s", []).append(name)
    groups |= {"Categories": categorical} if categorical else {}
    for name, reason in dropped.items():
        groups.setdefault(f"Left out ({reason})", []).append(name)
    return "\n".join(f"{title}: {quote_values(names, 50)}." for title, names in groups.items())
