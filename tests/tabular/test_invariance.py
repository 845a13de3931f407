"""Encoded features do not depend on the column order, the dtype or the container of a table."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import errbar
from errbar.errors import ErrbarError
from errbar.io.frames import take_rows
from errbar.tabular.encoding import Encoding
from errbar.utils import limits

ROW_COUNT = 120
COLUMN_LABELS = {
    "default": pd.RangeIndex(3),
    "permuted": pd.Index([2, 0, 1]),
    "object integers": pd.Index([0, 1, 2], dtype=object),
    "floats": pd.Index([0.5, 400.0, 1e-3]),
    "tuples": pd.Index([("a", 1), ("a", 2), ("b", 1)], tupleize_cols=False),
    "multi-index": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "timestamps": pd.date_range("2024", periods=3, unit="ns"),
    "periods": pd.period_range("2024", periods=3, freq="M"),
    "booleans": pd.Index([False, True]),
    "categorical": pd.CategoricalIndex(["u", "v", "w"]),
    "bytes": pd.Index([b"u", b"v", b"\xff"]),
    "mixed": pd.Index(["u", 1, 2.5]),
}


def generate_column(kind, rng, has_nulls):
    codes = rng.integers(0, 12, ROW_COUNT)
    values = {
        "integer": pd.array(codes * 500 - 1000, "Int64"),
        "float": pd.array((codes * 0.125 + 1.1).round(3), "Float64"),
        "boolean": pd.array(codes > 4, "boolean"),
        "binary": pd.array(codes % 2, "Int64"),
        "text": pd.array(np.array(["Hull", "York", "Co", "CO"])[codes % 4], "str"),
        "date": pd.Timestamp("2023-01-01") + pd.to_timedelta(codes * 41, "D"),
        "timestamp": pd.Timestamp("2023-01-01") + pd.to_timedelta(codes * 4001, "min"),
        "duration": pd.to_timedelta(codes * 360, "min"),
    }[kind]
    return pd.Series(values).mask(has_nulls & (rng.random(ROW_COUNT) < 0.1))


def convert_dtypes(column, kind):
    """Return the values of `column` in each dtype that can hold them."""

    def convert_cells(function):
        return pd.Series([None if pd.isna(cell) else function(cell) for cell in column], dtype="O")

    arrow = pa.array(column)
    columns = [column, column.astype(object), column.astype("category"), column.astype("str")]
    columns += [convert_cells(str), pd.Series(pd.arrays.ArrowExtensionArray(arrow))]
    columns += [pd.Series(pd.arrays.ArrowExtensionArray(arrow.dictionary_encode()))]
    if kind in ("integer", "float", "boolean", "binary"):
        floats = column.astype("Float64").astype(float)
        decimals = convert_cells(lambda cell: Decimal(f"{float(cell):.3f}"))
        columns += [floats, floats.astype("float32"), floats.astype("str"), decimals]
        columns += [decimals.astype(pd.ArrowDtype(pa.decimal128(9, 3)))]
    if kind in ("boolean", "binary"):
        booleans = column.astype("boolean")
        columns += [booleans, booleans.astype("str"), booleans.astype("category")]
        columns += [convert_cells(bool), convert_cells(int), column.astype("Int8")]
    if kind in ("date", "timestamp", "duration"):
        columns += [column.dt.as_unit(unit) for unit in ("s", "ms", "ns")]
    if kind in ("date", "timestamp"):
        columns += [convert_cells(pd.Timestamp.isoformat), convert_cells(pd.Timestamp.to_numpy)]
        columns += [column.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")]
    if kind == "date":
        columns += [column.dt.date, column.astype(pd.ArrowDtype(pa.date32()))]
    if kind == "duration":
        columns += [convert_cells(pd.Timedelta.to_pytimedelta)]
    return columns


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize("declared", [(), ("c",)])
@pytest.mark.parametrize(
    "kind", ["integer", "float", "boolean", "binary", "text", "date", "timestamp", "duration"]
)
def test_features_do_not_depend_on_dtype(kind, declared, has_nulls):
    rng = np.random.default_rng([len(kind), has_nulls])
    columns = convert_dtypes(generate_column(kind, rng, has_nulls), kind)
    frames = [pd.DataFrame({"c": column, "x": np.arange(ROW_COUNT)}) for column in columns]
    for training_frame in (frames[0], frames[rng.integers(1, len(frames))]):
        encoding, expected = Encoding.fit_transform(training_frame, categorical=declared)
        assert "c" in encoding.columns
        for frame in [*frames, pl.from_pandas(frames[0])]:
            for row_count in (3, ROW_COUNT):
                actual = encoding.transform(frame[["x", "c"]][:row_count])
                np.testing.assert_allclose(actual, expected[:row_count], atol=1e-5)


@pytest.mark.parametrize("label_type", COLUMN_LABELS)
def test_reordered_columns_are_matched_by_label(label_type):
    rng, labels = np.random.default_rng(0), COLUMN_LABELS[label_type]
    columns = [generate_column(kind, rng, True) for kind in ("float", "text", "integer")]
    frame = pd.concat(columns[: len(labels)], axis=1).set_axis(labels, axis=1)
    encoding, expected = Encoding.fit_transform(frame)
    for shift in range(len(labels)):
        reordered = frame.iloc[:, np.roll(np.arange(len(labels)), shift)]
        np.testing.assert_array_equal(encoding.transform(reordered), expected)
    np.testing.assert_array_equal(encoding.transform(frame.to_numpy()), expected)


def test_sparse_matrices_and_arrays_give_the_dense_features():
    dense = np.random.default_rng(0).poisson(0.5, (40, 6))
    expected = Encoding.fit_transform(dense)[1]
    for sparse_type in (scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_matrix):
        encoding, features = Encoding.fit_transform(sparse_type(dense))
        np.testing.assert_array_equal(features, expected)
        rows = take_rows(sparse_type(dense), np.array([3, 1]))
        np.testing.assert_array_equal(encoding.transform(rows), expected[[3, 1]])


def test_cell_limit_is_checked_before_densifying():
    row_count = limits.LIMITS["cells"]
    with pytest.raises(ErrbarError, match=r"sparse matrix.* cells; the limit"):
        Encoding.fit(scipy.sparse.coo_array((row_count, 10_000)))


def test_one_hot_encoder_in_a_pipeline():
    X = np.random.default_rng(0).integers(0, 8, (200, 2))
    pipeline = make_pipeline(OneHotEncoder(), errbar.BayesianRegressor("map", n_jobs=1))
    assert pipeline.fit(X, X[:, 0] * 1.5).score(X, X[:, 0] * 1.5) > 0.95
