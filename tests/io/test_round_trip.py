"""`errbar predict` returns every row and value, for each input and output format."""

import csv
import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import product

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from errbar.cli import main
from errbar.io import csv_reader, excel_reader, parquet_reader
from errbar.tabular import file_prediction

FORMATS = ["csv", "tsv", "xlsx", "parquet"]
FIT_OPTIONS = ["--target", "y", "--method", "laplace:epochs=5", "--jobs", "1"]
START = datetime(2024, 10, 27)  # Central European clocks repeat an hour on this day.

# Each column's Arrow type, and an injective function from a small integer to a value.
SHEET_COLUMNS = {
    "float": (pa.float64(), lambda n: 0.1 + (n + 2) / 10),
    "integer": (pa.int64(), lambda n: n - 5),
    "flag": (pa.bool_(), lambda n: n % 2 == 0),
    "text": (pa.string(), lambda n: f'é "{n}", \t;\n.'),
    "code": (pa.string(), lambda n: f"00{n}"),
    "date": (pa.date32(), lambda n: date(1900, 1, 1) + timedelta(days=n**3)),
    "timestamp": (pa.timestamp("ms"), lambda n: START + timedelta(seconds=n + 1.25)),
    "time": (pa.time64("us"), lambda n: time(n, 30, 15)),
    "duration": (pa.duration("s"), lambda n: timedelta(hours=7 * n - 9, seconds=1)),
}
ARROW_COLUMNS = {
    **SHEET_COLUMNS,
    "float32": (pa.float32(), lambda n: n / 3),
    "special": (pa.float64(), lambda n: [np.nan, np.inf, -np.inf, 1e-300][n % 4]),
    "int64": (pa.int64(), lambda n: 2**62 + n),
    "uint64": (pa.uint64(), lambda n: 2**64 - 1 - n),
    "decimal": (pa.decimal128(30, 20), lambda n: 1 + Decimal(n).scaleb(-20)),
    "binary": (pa.binary(), lambda n: [bytes([128 + n]), b"\\x80", b"\0", b"\x80"][n % 4]),
    "key": (pa.binary(2), lambda n: bytes([200, 128 + n])),
    "zoned": (pa.timestamp("s", "Europe/Berlin"), lambda n: 1_729_987_200 + 1800 * n),
    "nanoseconds": (pa.timestamp("ns"), lambda n: 1_700_000_000 * 10**9 + n),
    "nanosecond time": (pa.time64("ns"), lambda n: n),
    "nanosecond duration": (pa.duration("ns"), lambda n: n - 5),
    "early date": (pa.date32(), lambda n: date(1850, 1, 1 + n)),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), lambda n: f"level {n}"),
    "list": (pa.list_(pa.int64()), lambda n: [*range(n), None]),
    "struct": (pa.struct({"a": pa.binary()}), lambda n: {"a": bytes([128 + n])}),
    "map": (pa.map_(pa.string(), pa.date32()), lambda n: [("k", date(2020, 1, 1 + n))]),
    "view": (pa.string_view(), lambda n: f"view {n}"),
    "null": (pa.null(), lambda n: None),
}


def generate_table(columns, row_count, seed):
    """Return the model's inputs and `columns`. Nulls are in the second half only."""
    rng = np.random.default_rng(seed)
    arrays = {
        "x": rng.uniform(-1, 1, row_count).round(4),
        "site": rng.choice(["north", "south"], row_count),
    }
    for name, (arrow_type, make_value) in columns.items():
        is_null = (rng.random(row_count) < 0.2) & (np.arange(row_count) > row_count / 2)
        values = [make_value(n) for n in rng.integers(24, size=row_count).tolist()]
        nullable = [None if null else value for null, value in zip(is_null, values, strict=True)]
        arrays[name] = pa.array(nullable, arrow_type)
    return pa.table(arrays)


def write_table(table, path):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=300)
        return
    rows = [table.column_names, *zip(*table.to_pydict().values(), strict=True)]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
        return
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(rows)


def read_columns(path):
    """Return lists of cells by column name, without errbar's readers."""
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        return {
            field.name: (
                table[field.name].cast(pa.int64())
                if getattr(field.type, "unit", "") == "ns"
                else table[field.name]
            ).to_pylist()
            for field in table.schema
        }
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
    else:
        with path.open(newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t")
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def factorize_cells(cells):
    """Return codes that are equal where the cells are equal; a missing value is -1."""
    keys = [None if cell is None or cell == "" else repr(cell) for cell in cells]
    return pd.factorize(np.array(keys, object))[0].tolist()


@pytest.fixture(scope="module")
def predict_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("round_trip")
    table = generate_table({}, 60, seed=0)
    write_table(table.append_column("y", table["x"]), directory / "train.csv")
    assert main(["fit", f"{directory}/train.csv", "--out", f"{directory}/m", *FIT_OPTIONS]) == 0

    def predict_file(path, output_format):
        output_path = path.with_name(f"output.{output_format}")
        arguments = ["predict", f"{directory}/m", str(path), "--out", str(output_path)]
        assert main([*arguments, "--jobs", "1"]) == 0
        return output_path

    return predict_file


def set_small_blocks(monkeypatch):
    monkeypatch.setattr(csv_reader, "BLOCK_CHARACTER_COUNT", 1)
    monkeypatch.setattr(parquet_reader, "BLOCK_CELL_COUNT", 1)
    monkeypatch.setattr(excel_reader, "BLOCK_ROW_COUNT", 110)
    monkeypatch.setattr(file_prediction, "MAX_CHUNK_ROW_COUNT", 97)


@pytest.mark.parametrize(("input_format", "output_format"), list(product(FORMATS, FORMATS)))
def test_rows_and_values_are_preserved(predict_file, tmp_path, input_format, output_format):
    columns = ARROW_COLUMNS if input_format == "parquet" else SHEET_COLUMNS
    input_path = tmp_path / f"input.{input_format}"
    write_table(generate_table(columns, 60, seed=FORMATS.index(output_format)), input_path)
    expected = read_columns(input_path)
    actual = read_columns(predict_file(input_path, output_format))
    assert list(actual)[: len(expected)] == list(expected)
    assert np.isfinite(np.array(actual["mean"], float)).all()
    for name, cells in expected.items():
        assert factorize_cells(actual[name]) == factorize_cells(cells), name
        if input_format == output_format or {input_format, output_format} == {"csv", "tsv"}:
            assert repr(actual[name]) == repr(cells), name
    for name in ("x", "float", "integer"):
        actual_numbers, expected_numbers = (
            [float(cell) for cell in table[name] if cell not in (None, "")]
            for table in (actual, expected)
        )
        assert actual_numbers == expected_numbers


@pytest.mark.parametrize("input_format", FORMATS)
def test_output_is_independent_of_block_size(predict_file, tmp_path, monkeypatch, input_format):
    columns = ARROW_COLUMNS if input_format == "parquet" else SHEET_COLUMNS
    input_path = tmp_path / f"input.{input_format}"
    write_table(generate_table(columns, 2500 if "sv" in input_format else 600, 5), input_path)
    expected = read_columns(predict_file(input_path, "parquet"))
    set_small_blocks(monkeypatch)
    actual = read_columns(predict_file(input_path, "parquet"))
    for name in ("mean", "std", "lower", "upper", "epistemic_std", "aleatoric_std"):
        np.testing.assert_allclose(actual.pop(name), expected.pop(name), atol=1e-5)
    assert [name for name in expected if repr(actual[name]) != repr(expected[name])] == []


def test_parquet_schema_is_preserved(predict_file, tmp_path, monkeypatch):
    set_small_blocks(monkeypatch)
    table = generate_table(ARROW_COLUMNS, 600, seed=6)
    field = pa.field(" padded  name", pa.int8(), nullable=False, metadata={"unit": "m"})
    write_table(table.append_column(field, pa.array([1] * 600, pa.int8())), tmp_path / "t.parquet")
    expected = pq.read_schema(tmp_path / "t.parquet")
    actual = pq.read_schema(predict_file(tmp_path / "t.parquet", "parquet"))
    assert list(actual)[: len(expected)] == list(expected)
    assert actual.field(field.name).metadata == field.metadata


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 3, 5]),
        pd.RangeIndex(10, 16, 2),
        pd.Index(["a", "b", "c"], name="key"),
        pd.MultiIndex.from_arrays([[1, 1, 2], ["a", "b", "a"]]),
    ],
)
def test_pandas_index_and_null_row_are_preserved(predict_file, tmp_path, index):
    site = pd.Categorical(["north", None, "south"], ["south", "east", "north"], ordered=True)
    expected = pd.DataFrame({"x": pd.array([1, None, 0], "Int64"), "site": site}, index)
    expected.to_parquet(tmp_path / "t.parquet")
    actual = pd.read_parquet(predict_file(tmp_path / "t.parquet", "parquet"))
    pd.testing.assert_frame_equal(actual[["x", "site"]], expected)
    assert actual["mean"].notna().all()


def test_typed_values_are_formatted_as_text(predict_file, tmp_path):
    values = {
        "duration": timedelta(hours=49, seconds=1.5),
        "timestamp": pd.Timestamp("2024-07-01 12:00", tz="Europe/Berlin"),
        "binary": b"id\xff",
        "list": [1, None],
    }
    write_table(
        pa.Table.from_pylist([{"x": 0.5, "site": "north", **values}]), tmp_path / "t.parquet"
    )
    actual = read_columns(predict_file(tmp_path / "t.parquet", "csv"))
    expected = ["49:00:01.5", "2024-07-01 12:00:00+02:00", "id\\xff", json.dumps([1, None])]
    assert [actual[name][0] for name in values] == expected


@pytest.mark.parametrize("number_format", ["[h]:mm", "h:mm"])
def test_excel_durations_of_a_day_or_more(tmp_path, number_format):
    hours = list(range(1, 73))
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet, cell_format = book.add_worksheet(), book.add_format({"num_format": number_format})
        sheet.write_row(0, 0, ["duration", "y"])
        sheet.write_column(1, 0, [hour / 24 for hour in hours], cell_format)
        sheet.write_column(1, 1, hours)
    paths = [str(tmp_path / name) for name in ("model", "t.xlsx", "output.xlsx")]
    assert main(["fit", paths[1], "--out", paths[0], *FIT_OPTIONS]) == 0
    assert main(["predict", *paths[:2], "--out", paths[2], "--jobs", "1"]) == 0
    actual = read_columns(tmp_path / "output.xlsx")
    assert actual["duration"] == [timedelta(hours=hour) for hour in hours]
    assert not any(actual["unfamiliar"])
