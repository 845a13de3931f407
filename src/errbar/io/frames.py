"""Uniform access to the rows and columns of arrays, pandas frames and Polars frames."""

import difflib
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.io.quoting import quote_values
from errbar.utils.limits import check_limit

Table: TypeAlias = np.ndarray | pd.DataFrame
"""A numeric matrix, or a frame with columns of any dtype."""


class HasShape(Protocol):
    """A container that is not imported here: a Polars frame or a scipy sparse matrix."""

    @property
    def shape(self) -> tuple[int, ...]: ...


TableLike: TypeAlias = ArrayLike | pd.DataFrame | HasShape
"""What `to_table` accepts, with the shape (rows, columns)."""

_POSITIONAL = "errbar.position"
"""The name of the column index of a frame that `to_table` built from an unlabeled array."""


def count_rows(X: Any) -> int:
    """Return the row count of any input that `to_table` accepts."""
    return X.shape[0] if getattr(X, "shape", ()) else len(to_table(X))


def get_row_labels(X: Any) -> pd.Index:
    """Return the row labels for messages: a pandas frame's index, or else 0, 1, 2, ..."""
    return X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(count_rows(X))


def take_rows(X: Any, rows: np.ndarray | slice) -> Any:
    """Return `rows` (indices, a mask or a slice) of `X`, in the container type of `X`."""
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[rows]
    if _is_polars(X):
        return X[rows if isinstance(rows, slice) else np.arange(len(X))[rows]]
    if _is_sparse(X):
        return X.tocsr()[rows]
    return (X if isinstance(X, np.ndarray) else _to_array(X))[rows]


def to_table(X: Any) -> Table:
    """Return `X` as a matrix if it is a numeric array, and otherwise as a pandas frame."""
    if _is_polars(X):
        X = (X.collect() if hasattr(X, "collect") else X).to_pandas()
    elif isinstance(X, np.ndarray) and X.dtype.names:
        X = pd.DataFrame(X)
    if isinstance(X, pd.DataFrame):
        return X
    if _is_sparse(X):
        check_limit("columns", X.shape[-1], "the sparse matrix")
        check_limit("cells", math.prod(X.shape), "the sparse matrix, when dense,")
        X = X.toarray()
    array = _to_array(X)
    if array.ndim != 2:
        raise ErrbarError(
            f"X must have rows and columns, but its shape is {array.shape}. Reshape your data "
            "with X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
        )
    if array.dtype.kind == "c":
        raise ErrbarError("Complex data not supported.")
    if array.dtype.kind in "biuf":
        return array
    return pd.DataFrame(array).rename_axis(columns=_POSITIONAL).infer_objects()


def has_column_names(table: Table) -> bool:
    """Return whether `table` is a frame with column labels other than the default 0, 1, 2, ..."""
    if not isinstance(table, pd.DataFrame):
        return False
    is_numeric = table.columns.inferred_type in ("integer", "floating", "empty")
    return not (is_numeric and np.array_equal(table.columns, np.arange(table.shape[1])))


def get_column_names(table: Table) -> tuple[str, ...]:
    """Return the unique column names of `table`, or x0, x1, ... if it has none."""
    if not has_column_names(table):
        return tuple(f"x{index}" for index in range(table.shape[1]))
    names = get_column_labels(table)
    if len(set(names)) < len(names):
        raise ErrbarError(f"Two columns are named {Counter(names).most_common(1)[0][0]!r}.")
    return names


def get_column_labels(table: Table) -> tuple[str, ...]:
    """Return a frame's column labels as text, including default ones. An array has no labels."""
    if not isinstance(table, pd.DataFrame) or table.columns.name == _POSITIONAL:
        return ()
    return tuple(map(_format_label, table.columns.tolist()))


def deduplicate_names(header: Iterable[str]) -> tuple[str, ...]:
    """Return unique names: a blank third name becomes "column 3", and a second "x" "x (2)"."""
    counts = Counter[str]()
    for number, cell in enumerate(header, 1):
        name = base_name = " ".join(cell.split()) or f"column {number}"
        while name in counts:
            counts[base_name] += 1
            name = f"{base_name} ({counts[base_name]})"
        counts[name] = 1
    return tuple(counts)


def get_column(table: Table, index: int, name: str) -> pd.Series:
    """Return column `index` of `table` as a series named `name`."""
    if isinstance(table, pd.DataFrame):
        return table.iloc[:, index].rename(name)
    return pd.Series(table[:, index], name=name, copy=False)


def find_columns(
    keys: Iterable[str | int], names: Sequence[str], table_name: str = "the table"
) -> list[int]:
    """Return the index in `names` of each of `keys`, which are indices or names.

    A name without an exact match must have exactly one match that ignores case and spacing.
    `table_name` appears in the error message.
    """
    exact_indices = {name: index for index, name in enumerate(names)}
    normalized_indices: dict[str, list[int]] = {}
    indices, unknown = [], []
    for key in [keys] if isinstance(keys, str | int) else keys:
        is_index = isinstance(key, int | np.integer) and not isinstance(key, bool)
        if is_index and -len(names) <= int(key) < len(names):
            indices.append(int(key) % len(names))
        elif (label := _format_label(key)) in exact_indices:
            indices.append(exact_indices[label])
        else:
            if not normalized_indices:
                for index, name in enumerate(names):
                    normalized_indices.setdefault(_normalize_name(name), []).append(index)
            matches = normalized_indices.get(_normalize_name(label), [])
            indices += matches[:1]
            unknown += [label] * (len(matches) != 1)
    if unknown:
        similar = difflib.get_close_matches(unknown[0], names, n=1, cutoff=0.8)
        hint = f"Did you mean {similar[0]!r}? " if similar and len(unknown) == 1 else ""
        problem = f"There is no column {quote_values(unknown)} in {table_name}."
        raise ErrbarError(f"{problem} {hint}It has {quote_values(names, 12)}.")
    return indices


def _format_label(label: Any) -> str:
    if isinstance(label, tuple):  # The repr of a NumPy scalar includes its type.
        return str(tuple(item.item() if isinstance(item, np.generic) else item for item in label))
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _normalize_name(name: str) -> str:
    if name.removesuffix(".0").lstrip("-").isdecimal():  # The labels 400 and 400.0 are equal.
        name = name.removesuffix(".0")
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _is_sparse(X: Any) -> bool:
    return hasattr(X, "toarray")  # `scipy.sparse.issparse` would import scipy.


def _is_polars(X: Any) -> bool:
    return type(X).__module__.startswith("polars.")


def _to_array(X: Any) -> np.ndarray:
    if isinstance(X, np.ma.MaskedArray) and X.dtype.kind in "biuf":
        return np.ma.filled(X.astype(float), np.nan)
    try:
        array = np.asarray(X)
    except ValueError:
        raise ErrbarError("The rows of X differ in length.") from None
    # NumPy would convert the numbers in rows of mixed types to strings.
    return np.asarray(X, object) if array.dtype.kind in "US" else array
