import csv
from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest

from errbar.errors import ErrbarError
from errbar.io import excel_writer
from errbar.io.writer import open_table_writer

FORMULAS = ["=1+1", '=HYPERLINK("x")', "+1+1", "-2+3|cmd", "@SUM(A1)", "{=A1}", "-A1"]
LITERALS = ["007", "1.50", "-5", "-1e+5", "+44 20 7946", "@name", "a,b", 'say "hi"', "x\ny", " é "]


def write_blocks(path, header, *blocks):
    with open_table_writer(path) as write:
        for block in blocks:
            write(header, [pd.Series(column) for column in block])
    return path


@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("tsv", "\t")])
def test_csv_preserves_cells_and_escapes_formulas(tmp_path, suffix, separator):
    blocks = [[texts, [0.1] * len(texts)] for texts in (LITERALS, FORMULAS)]
    with write_blocks(tmp_path / f"t.{suffix}", ["=A1", ""], *blocks).open(
        encoding="utf-8"
    ) as file:
        header, *rows = csv.reader(file, delimiter=separator)
    escaped = [text if text[0] == "{" else "'" + text for text in FORMULAS]
    assert header == ["'=A1", ""]
    assert rows == [[text, "0.1"] for text in LITERALS + escaped]


def test_workbook_stores_formulas_as_text(tmp_path):
    texts = [*FORMULAS, "007", "http://a.example", "<r>a</r></is><f>1</f><is><r>b</r>", "9" * 20]
    sheet = openpyxl.load_workbook(write_blocks(tmp_path / "t.xlsx", ["=A1"], [texts])).active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [
        (text, "s") for text in ["=A1", *texts]
    ]


def test_workbook_preserves_cell_types(tmp_path):
    mixed_cells = pd.Series(["12", 1.5, True, date(2024, 1, 2), None], dtype=object)
    path = write_blocks(tmp_path / "t.xlsx", ["a", "b"], [mixed_cells, ["1.50"] * 5])
    sheet = openpyxl.load_workbook(path).active
    assert [cell.value for cell in sheet["A"][1:]] == ["12", 1.5, True, datetime(2024, 1, 2), None]
    assert (sheet["B2"].value, sheet["B2"].number_format) == (1.5, "0.00")


def test_parquet_preserves_text_and_deduplicates_names(tmp_path):
    path = write_blocks(tmp_path / "t.parquet", ["a", "a"], [["007"], [1.5]], [["=1"], [2.5]])
    assert pd.read_parquet(path).to_dict("list") == {"a": ["007", "=1"], "a (2)": [1.5, 2.5]}


@pytest.mark.parametrize(
    ("name", "cells"), [("t.xlsx", ["a"] * 9), ("t.xlsx", ["a" * 40_000]), ("t.xls", ["a"])]
)
def test_exceeded_sheet_limit_or_unsupported_suffix_raises(tmp_path, monkeypatch, name, cells):
    monkeypatch.setattr(excel_writer, "MAX_ROW_COUNT", 9)
    with pytest.raises(ErrbarError, match=r"\.csv"):
        write_blocks(tmp_path / name, ["a"], [cells])
    assert not list(tmp_path.iterdir())
