"""The data and the task of a comparison, validated before any fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from errbar.io.frames import to_table
from errbar.likelihoods.base import Task
from errbar.tabular.class_order import find_classes
from errbar.tabular.target_column import MAX_SUGGESTED_CLASS_COUNT, infer_task
from errbar.tabular.targets import as_labels, as_numbers, get_target_names
from errbar.utils.batching import list_arrays, take_rows


@dataclass(frozen=True, eq=False)
class Problem:
    """The rows on which every candidate is fitted and scored.

    Attributes:
        X: The inputs, from `convert_inputs`.
        y: The validated targets, (rows,) or (rows, targets).
        original_y: The targets in the user's container, for the user's fitting function.
        task: "regression" or "classification".
        split_by: "random", "group" or "time".
        ood_inputs: The user's OOD inputs, from `convert_inputs`, or None.
        censoring: The censoring codes of `y`. Default None: no value is censored.
        exposure: The name of the column of `X` that is the exposure. Default None.
    """

    X: Any
    y: np.ndarray
    original_y: Any
    task: Task
    split_by: str
    ood_inputs: Any
    censoring: np.ndarray | None = None
    exposure: str | None = None

    @property
    def labels(self) -> np.ndarray | None:
        """The class of each row, (rows,); None for regression and multilabel classification."""
        return self.y if self.task == "classification" and self.y.ndim == 1 else None

    @cached_property
    def classes(self) -> np.ndarray | None:
        """The distinct `labels`, sorted."""
        return None if self.labels is None else find_classes(self.labels)

    @property
    def input_count(self) -> int:
        """The number of values in one row of `X`."""
        return sum(math.prod(array.shape[1:]) for array in list_arrays(self.X))

    @cached_property
    def output_count(self) -> int:
        """The number of targets or classes."""
        return self.y[:1].size if self.labels is None else len(pd.unique(self.y))

    def get_censoring(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the censoring codes of the row indices `rows`; None if `y` has none."""
        return None if self.censoring is None else self.censoring[rows]

    def count_censored_rows(self) -> int:
        """Return the number of rows that have a censored target."""
        codes = self.censoring
        return 0 if codes is None else int(codes.reshape(len(codes), -1).any(axis=1).sum())

    def encode_targets(self) -> np.ndarray:
        """Return the targets, or indicators of the 10 most frequent classes, as (rows, columns)."""
        if self.labels is None:
            return self.y.reshape(len(self.y), -1).astype(float)
        _, codes, counts = np.unique(self.y, return_inverse=True, return_counts=True)
        return (codes[:, None] == np.argsort(-counts, kind="stable")[:10]).astype(float)


def convert_inputs(X: Any, *, is_table: bool) -> Any:
    """Return `X` in a container that `select_rows` supports: a table if `is_table`."""
    if is_table:
        return to_table(detach_tensor(X))
    return dict(X) if isinstance(X, Mapping) else np.asarray(X) if isinstance(X, list) else X


def select_rows(values: Any, rows: np.ndarray) -> Any:
    """Return the row indices `rows` of a pandas object, or of nested arrays and tensors."""
    return values.iloc[rows] if hasattr(values, "iloc") else take_rows(values, rows)


def detach_tensor(values: Any) -> Any:
    """Return a tensor as a numpy array, and any other `values` unchanged."""
    return np.asarray(values.detach().cpu()) if hasattr(values, "detach") else values


def infer_target_task(y: Any, *, allows_class_indices: bool = False) -> Task:
    """Infer the task of `y`. With `allows_class_indices`, integers 0, 1, ... are classes."""
    if allows_class_indices and _has_class_indices(np.asarray(detach_tensor(y))):
        return "classification"
    if isinstance(y, pd.DataFrame):
        return infer_task(y)
    if isinstance(y, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return infer_task(pd.Series(y).to_frame(next(iter(get_target_names(y)), "y")))
    values = np.atleast_1d(np.asarray(detach_tensor(y)))
    columns = values.reshape(len(values), math.prod(values.shape[1:]))
    return infer_task(pd.DataFrame(columns).rename(columns={0: "y"}))


def _has_class_indices(y: np.ndarray) -> bool:
    """Return whether `y` holds 0, 1, ... in an integer dtype, as PyTorch's class targets do."""
    if y.dtype.kind not in "iu" or y.shape[1:] not in ((), (1,)):
        return False
    values = np.unique(y).tolist()
    return 2 <= len(values) <= MAX_SUGGESTED_CLASS_COUNT and values == list(range(len(values)))


def validate_targets(y: Any, row_count: int, task: Task, *, is_table: bool) -> np.ndarray:
    """Return `y` as (rows,) or (rows, targets). Only modules support multilabel targets."""
    y = detach_tensor(y)
    is_multilabel = not is_table and np.ndim(y) == 2 and np.shape(y)[1] > 1
    if task == "classification" and not is_multilabel:
        return as_labels(y, row_count)
    values = as_numbers(y, row_count)
    return values[:, 0] if values.shape[1] == 1 else values
