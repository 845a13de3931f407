"""The encoding of a table as standardized features, fitted on the training rows alone.

The features are, in order: one for each numeric column (a number, date or time); an indicator for
each of those that had missing values; the cyclic features; and those of the categorical columns.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io import frames
from errbar.io.conversion import to_floats
from errbar.io.frames import Table, TableLike, find_columns, get_column, to_table
from errbar.io.parse_options import ParseOptions
from errbar.io.quoting import quote_value
from errbar.serialization.registry import stored
from errbar.tabular.column_encoders import CategoryEncoder, CyclicEncoder, standardize_targets
from errbar.tabular.outliers import ColumnOutliers, find_input_outliers
from errbar.tabular.schema import Columns, format_summary, infer_schema
from errbar.tabular.standardization import compute_mean_and_std
from errbar.utils.batching import split_into_chunks
from errbar.utils.limits import check_limit

logger = logging.getLogger(__name__)

CHUNK_CELL_COUNT = 1 << 17
MAX_FAST_PATH_ROW_COUNT = 100
EXPOSURE_SCALE = 1e100
MAX_Z_SCORE = 1e6  # Larger features would overflow a network's float32 arithmetic.


@dataclass(frozen=True)
class ParsedTable:
    """The columns of `table` that an `Encoding` reads.

    Attributes:
        table: The unparsed input.
        values: Shape (numeric columns, rows), as an array or a list; NaN is missing.
        codes: Shape (rows,) for each categorical column: level indices, or -1 if unseen.
    """

    table: Table
    values: np.ndarray | list[np.ndarray]
    codes: list[np.ndarray]

    def iter_chunks(self, width: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield row slices and their float64 (rows, numeric columns), sized for `width` columns."""
        for rows in split_into_chunks(len(self.table), max(512, CHUNK_CELL_COUNT // width)):
            if isinstance(self.values, np.ndarray):
                yield rows, self.values.T[rows].astype(np.float64, copy=False)
            else:
                chunk = np.array([column[rows] for column in self.values], np.float64)
                yield rows, chunk.reshape(-1, rows.stop - rows.start).T


@stored("encoding")
@dataclass(frozen=True, eq=False)
class Encoding:
    """The map from a table to features. A number becomes (value - offset) / scale, or 0 if missing.

    Attributes:
        names: Every column of the training table.
        has_names: False if `names` were generated, so that columns are matched by index.
        numeric_kinds: "number", "date" or "time" for each numeric column.
        low: Shape (numeric columns,): the training minimum, without outliers.
        high: Shape (numeric columns,): the training maximum, without outliers.
        missing_fractions: Shape (numeric columns,), in training.
        offset: Shape (features,).
        scale: Shape (features,).
        cyclic_encoders: One for each date or time column that has a period.
        category_encoders: One for each categorical column.
        dropped_columns: The reason for each column that has no feature.
        parse_options: How text cells are parsed.
        exposure: The numeric column that multiplies the mean of a count. Its scale makes its
            feature 0, so the network does not see it. Default None.
    """

    names: tuple[str, ...]
    has_names: bool
    numeric_kinds: dict[str, str]
    low: np.ndarray
    high: np.ndarray
    missing_fractions: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    cyclic_encoders: tuple[CyclicEncoder, ...]
    category_encoders: tuple[CategoryEncoder, ...]
    dropped_columns: dict[str, str]
    parse_options: ParseOptions
    exposure: str | None = None

    @classmethod
    def fit(cls, X: TableLike, **options: Any) -> Self:
        """Return the encoding of `fit_transform`, which takes the same `options`."""
        return cls.fit_transform(X, **options)[0]

    @classmethod
    def fit_transform(
        cls,
        X: TableLike,
        *,
        categorical: Columns = (),
        numeric: Columns = (),
        drop: Columns = (),
        weight: np.ndarray | None = None,
        target: np.ndarray | None = None,
        class_count: int | None = None,
        exposure: str | None = None,
        keep_constant: bool = False,
        quiet: bool = False,
        on_outliers: Callable[[list[ColumnOutliers]], None] = lambda _: None,
    ) -> tuple[Self, np.ndarray]:
        """Fit an encoding to `X`, and encode `X` for training.

        Args:
            X: An array or a data frame of shape (rows, columns).
            categorical: Columns whose cells are literal labels, or a `Dataset.label_rules`.
                Default none.
            numeric: Columns that are numbers although they resemble ids or codes. Default none.
            drop: Columns to drop. Default none.
            weight: Shape (rows,). Default 1 for each row.
            target: Shape (rows,) or (rows, targets), for target encoding and to tell real extreme
                inputs from outliers. Default None.
            class_count: The number of classes if `target` holds class indices. Default None.
            exposure: The name of the exposure column. Default None.
            keep_constant: Whether to keep constant columns, for `partial_fit`. Default False.
            quiet: Whether to omit the warnings on dropped columns and labels. Default False.
            on_outliers: Called with the outliers, which set no offset, scale or range.

        Returns:
            The encoding, and float32 features of shape (rows, feature_count). Unlike those of
            `transform`, they have outliers clipped, and out-of-fold target encodings.
        """
        table = to_table(X)
        schema = infer_schema(table, categorical, numeric, drop, keep_constant, exposure)
        for warning in () if quiet else schema.warnings:
            logger.warning(warning)
        weight = np.ones(len(table)) if weight is None else np.asarray(weight, float)
        targets = () if target is None else standardize_targets(target, class_count, weight)
        fits = [CategoryEncoder.fit(*item, weight, targets) for item in schema.labels.items()]
        encoders, codes, out_of_fold = zip(*fits, strict=True) if fits else ((), (), ())
        cyclic, statistics, outliers, y = [], [], [], None if class_count else target
        for name, kind in schema.kinds.items():
            values, detected = find_input_outliers(name, kind, schema.values[name], y)
            statistics.append(_compute_statistics(values, weight, detected.rows))
            if name == exposure:
                statistics[-1] = (*statistics[-1][:3], 0.0, EXPOSURE_SCALE)
            elif len(detected.rows):
                outliers.append(detected)
            if kind != "number":
                cyclic.append(CyclicEncoder.fit(name, kind, schema.values[name]))
        on_outliers(outliers)
        low, high, missing_fractions, offset, scale = np.reshape(statistics, (-1, 5)).T.copy()
        other_count = int(np.count_nonzero(missing_fractions))
        other_count += sum(encoder.feature_count for encoder in (*cyclic, *encoders))
        check_limit("cells", len(table) * (len(offset) + other_count), "the encoded table")
        encoding = cls(
            names=frames.get_column_names(table),
            has_names=frames.has_column_names(table),
            numeric_kinds=schema.kinds,
            low=low,
            high=high,
            missing_fractions=missing_fractions,
            offset=np.append(offset, np.zeros(other_count)),
            scale=np.append(scale, np.ones(other_count)),
            cyclic_encoders=tuple(encoder for encoder in cyclic if encoder.periods),
            category_encoders=encoders,
            dropped_columns=schema.dropped_columns,
            parse_options=schema.parse_options,
            exposure=exposure,
        )
        is_matrix = isinstance(table, np.ndarray) and len(offset) == table.shape[1]
        parsed = ParsedTable(table, table.T if is_matrix else [*schema.values.values()], [*codes])
        features = encoding.compute_features(parsed, out_of_fold)
        return encoding, encoding._clip_outliers(features, outliers)

    @property
    def feature_count(self) -> int:
        return len(self.offset)

    @cached_property
    def number_features(self) -> dict[str, int]:
        """The feature index of each column of the kind "number"."""
        kinds = enumerate(self.numeric_kinds.items())
        return {name: index for index, (name, kind) in kinds if kind == "number"}

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that prediction requires: the numeric ones, then the categorical ones."""
        return (*self.numeric_kinds, *(encoder.name for encoder in self.category_encoders))

    @cached_property
    def feature_columns(self) -> np.ndarray:
        """For each feature, the index in `columns` of the column that it encodes."""
        encoders = self.cyclic_encoders + self.category_encoders
        indices = np.array(find_columns([encoder.name for encoder in encoders], self.columns), int)
        repeated = indices.repeat([encoder.feature_count for encoder in encoders])
        return np.r_[: len(self.numeric_kinds), np.flatnonzero(self.missing_fractions), repeated]

    @property
    def summary(self) -> str:
        """The column names, in one line for each inferred type and each reason for a drop."""
        categorical = [encoder.name for encoder in self.category_encoders]
        return format_summary(self.numeric_kinds, categorical, self.dropped_columns)

    def transform(self, X: TableLike) -> np.ndarray:
        """Return standardized float32 features of shape (rows, feature_count)."""
        return self.compute_features(self.parse_table(X))

    def find_unseen_levels(self, X: TableLike) -> dict[str, list[str]]:
        """Return the labels in `X` that are not training levels, by column; "" is missing."""
        table, options, levels = to_table(X), self.parse_options, {}
        indices = self.locate_columns(table)[len(self.numeric_kinds) :]
        for encoder, index in zip(self.category_encoders, indices, strict=True):
            column = get_column(table, index, encoder.name)
            unseen = column[encoder.find_codes(column, options) < 0]
            codes, labels = encoder.rule.factorize_labels(unseen, options)
            if len(codes):
                levels[encoder.name] = [labels[code] for code in np.unique(codes)]
        return levels

    def find_outliers(self, X: TableLike) -> list[ColumnOutliers]:
        """Return the values that are outliers within `X` and outside the training range."""
        return self._extend_range(self.parse_table(X), None)[1]

    def partial_fit_transform(
        self, X: TableLike, y: np.ndarray | None = None
    ) -> tuple[Self, np.ndarray, list[ColumnOutliers]]:
        """Return a copy whose range covers further rows `X`, their features, and their outliers.

        `y` holds their regression targets, as for `find_input_outliers`.
        """
        features = self.compute_features(parsed := self.parse_table(X))
        encoding, outliers = self._extend_range(parsed, y)
        return encoding, encoding._clip_outliers(features, outliers), outliers

    def _extend_range(
        self, parsed: ParsedTable, y: np.ndarray | None
    ) -> tuple[Self, list[ColumnOutliers]]:
        """Return a copy whose range includes the inliers of `parsed`, and the outliers."""
        low, high, outliers = self.low.copy(), self.high.copy(), []
        for i, (name, kind) in enumerate(self.numeric_kinds.items()):
            values, detected = find_input_outliers(name, kind, parsed.values[i], y, low[i], high[i])
            inliers = np.append(np.delete(values, detected.rows), [low[i], high[i]])
            low[i], high[i] = np.nanmin(inliers), np.nanmax(inliers)
            outliers += [detected] if len(detected.rows) else []
        return replace(self, low=low, high=high), outliers

    def _clip_outliers(self, features: np.ndarray, outliers: list[ColumnOutliers]) -> np.ndarray:
        """Clip the features of the columns that have `outliers` to the training range, in place."""
        for index in find_columns([each.name for each in outliers], self.columns):
            bounds = np.array([self.low[index], self.high[index]]) - self.offset[index]
            features[:, index] = features[:, index].clip(*bounds / self.scale[index])
        return features

    @cached_property
    def _fit_indices(self) -> list[int]:
        return find_columns(self.columns, self.names)

    def locate_columns(self, table: Table) -> list[int]:
        """Return the index in `table` of each of `columns`."""
        if self.has_names and frames.has_column_names(table):
            names = frames.get_column_names(table)
            return self._fit_indices if names == self.names else find_columns(self.columns, names)
        # The default labels 0, 1, 2, ... on one side are matched if the other side has them too.
        labels = frames.get_column_labels(table)
        expected = self.names if self.has_names else tuple(map(str, range(len(self.names))))
        if labels and labels != expected and sorted(labels) == sorted(expected):
            return find_columns([expected[index] for index in self._fit_indices], labels)
        if table.shape[1] != len(self.names):
            raise ErrbarError(
                f"X has {table.shape[1]} columns, but the model was fitted on {len(self.names)}."
            )
        return self._fit_indices

    def parse_table(self, X: TableLike) -> ParsedTable:
        """Return the numeric values and the level indices of `columns` in `X`."""
        table, options, count = to_table(X), self.parse_options, len(self.numeric_kinds)
        indices, codes = self.locate_columns(table), []
        # With few rows, the overhead of extracting each column of a frame dominates.
        array = np.asarray(table) if len(table) <= MAX_FAST_PATH_ROW_COUNT else None
        for encoder, index in zip(self.category_encoders, indices[count:], strict=True):
            column_codes = None if array is None else encoder.find_exact_codes(array[:, index])
            if column_codes is None:
                column_codes = encoder.find_codes(get_column(table, index, encoder.name), options)
            codes.append(column_codes)
        if len(self.number_features) == count and not options.na_values:
            matrix = _extract_matrix(table if array is None else array, indices[:count])
            if matrix is not None:
                return ParsedTable(table, matrix.T, codes)
        values = [
            to_floats(get_column(table, index, name), kind, options)
            for (name, kind), index in zip(self.numeric_kinds.items(), indices, strict=False)
        ]
        return ParsedTable(table, values, codes)

    def compute_features(
        self, parsed: ParsedTable, out_of_fold: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """Return the features of `parsed`; `out_of_fold` overrides the target encodings."""
        features = np.empty((len(parsed.table), self.feature_count), np.float32)
        for rows, values in parsed.iter_chunks(self.feature_count):
            if (is_infinite := np.isinf(values)).any():
                row, column = np.argwhere(is_infinite)[0]
                name = quote_value(self.columns[column])
                label = frames.get_row_labels(parsed.table)[rows][row]
                raise ErrbarError(f"Column {name} has an infinite value in row {label}.")
            chunk, start = features[rows], 0
            for block in self.compute_numeric_features(values):
                chunk[:, start : start + block.shape[1]] = block
                start += block.shape[1]
            for index, encoder in enumerate(self.category_encoders):
                stop = start + encoder.feature_count
                encoder.write_features(parsed.codes[index][rows], chunk[:, start:stop])
                if out_of_fold:
                    chunk[:, start + len(encoder.frequencies) : stop] = out_of_fold[index][rows]
                start = stop
        return features

    def compute_numeric_features(self, values: np.ndarray) -> list[np.ndarray]:
        """Return the leading blocks of features for `values`, shaped (rows, numeric columns)."""
        count, fractions = len(self.numeric_kinds), self.missing_fractions
        bound, incomplete = MAX_Z_SCORE * self.scale[:count], np.flatnonzero(fractions)
        standardized = np.clip(values - self.offset[:count], -bound, bound) / self.scale[:count]
        is_missing = np.isnan(values)
        return [
            np.where(is_missing, 0, standardized),
            2 * (is_missing[:, incomplete] - fractions[incomplete]),
            *(
                e.compute_features(values[:, self.columns.index(e.name)])
                for e in self.cyclic_encoders
            ),
        ]


def _compute_statistics(values: np.ndarray, weight: np.ndarray, excluded: np.ndarray) -> tuple:
    """Return the minimum, maximum, missing fraction, offset and scale without rows `excluded`."""
    if len(excluded):
        values, weight = np.delete(values, excluded), np.delete(weight, excluded)
    if (is_missing := np.isnan(values)).all():
        return 0.0, 0.0, 1.0, 0.0, 1.0
    if is_missing.any():
        values, weight = values[~is_missing], weight[~is_missing]
    mean, std, extent = compute_mean_and_std(values, weight if weight.any() else weight + 1)
    scale = std if std > 1e-9 * extent else extent
    return values.min(), values.max(), is_missing.mean(), mean, scale


def _extract_matrix(table: Table, indices: list[int]) -> np.ndarray | None:
    """Return the columns at `indices` as one matrix, or None if any needs parsing."""
    dtypes = set(table.dtypes.tolist()) if isinstance(table, pd.DataFrame) else ()
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        return None
    matrix = np.asarray(table)
    if indices != list(range(table.shape[1])):
        matrix = matrix[:, indices]
    if matrix.dtype == object and set(map(type, matrix.flat)) <= {int, float}:
        return matrix.astype(float)
    return matrix if matrix.dtype.kind in "biuf" else None
