import csv
import gzip
import io
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st

from errbar.cli.options import FileOptions, TableOptions
from errbar.errors import ErrbarError
from errbar.io import csv_reader
from errbar.io.reader import ReadOptions, open_table
from errbar.utils import limits

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "day": pd.date_range("2024-01-05", periods=30, freq="3D"),
        "town": rng.choice(["Málaga", "Zürich", "New York"], 30),
        "size": rng.normal(0, 900, 30).round(2),
        "price": rng.uniform(1, 9, 30).round(1),
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
LINES = CLEAN.splitlines()


def format_csv(**options):
    return FRAME.to_csv(**{"index": False, "lineterminator": "\n", **options})


@pytest.fixture
def load_dataset(tmp_path):
    def load_dataset(content, target="price", name="t.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return TableOptions(target=[target], file=FileOptions(**options)).load(tmp_path / name)

    return load_dataset


def assert_equals_frame(data):
    day, town, size = (column for _, column in data.features.iloc[:, -3:].items())
    assert day.tolist() == FRAME["day"].tolist()
    assert town.str.title().tolist() == FRAME["town"].tolist()
    assert size.tolist() == FRAME["size"].tolist()
    assert data.target.tolist() == FRAME["price"].tolist()


CSV_VARIANTS = {
    "clean": CLEAN,
    "semicolons": format_csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "quoted decimal commas": format_csv(decimal=",", date_format="%m/%d/%y"),
    "tabs": format_csv(sep="\t"),
    "pipes": format_csv(sep="|"),
    "whitespace": format_csv(sep="\t", quoting=csv.QUOTE_NONNUMERIC).replace("\t", "   "),
    "spaces after commas": format_csv(quoting=csv.QUOTE_NONNUMERIC).replace(",", ", "),
    "single quotes": format_csv(quoting=csv.QUOTE_NONNUMERIC, quotechar="'"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "title": "Sales, first quarter\nExported:,2024-05-01,,\n\n" + CLEAN,
    "comments": "# made by a logger, v2\n# second line\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "separator hint": "sep=;\n" + format_csv(sep=";"),
    "units": f"{HEADER}\n,,m²,EUR\n{BODY}",
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "leading blank lines": "\n" * 500 + CLEAN,
    "empty columns": "".join(f",{line},,\n" for line in LINES),
    "padding with another separator": format_csv(sep=";").replace("\n", ";;,,\n") + ";;;;;,,\n",
    "totals": CLEAN + "Total,,12.5,150\n\nSource: the land registry\n",
    "concatenated files": "\n".join([*LINES[:10], HEADER, *LINES[10:]]),
    "concatenated files with BOMs": "\ufeff"
    + "\n".join([*LINES[:10], "\ufeff" + HEADER, *LINES[10:]]),
    "pandas index": format_csv(index=True),
    "R row names": "\n".join([HEADER, *(f"{i},{line}" for i, line in enumerate(LINES[1:], 1))]),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")},
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_yields_same_table(load_dataset, variant):
    assert_equals_frame(load_dataset(CSV_VARIANTS[variant]))


def test_gzip_parquet_and_excel_yield_same_table(load_dataset, tmp_path):
    assert_equals_frame(load_dataset(gzip.compress(CLEAN.encode()), name="t.csv.gz"))
    assert_equals_frame(load_dataset(FRAME.to_parquet(), name="t.parquet"))
    FRAME.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    assert_equals_frame(load_dataset(None, name="t.xlsx"))


def test_headerless_file_has_numbered_columns(load_dataset):
    assert_equals_frame(load_dataset("A title\n" + BODY, "4"))
    assert list(load_dataset(BODY, "4").features) == ["1", "2", "3"]
    assert len(load_dataset("a,,,4\n" + "b,1,2,5\nc,2,1,7\n" * 3, "4").target) == 7
    assert len(load_dataset("red,yes\nblue,no\nred,no\nblue,yes\n", "2").target) == 4
    with pytest.raises(ErrbarError, match="seems to have no header"):
        load_dataset(BODY)


def test_numeric_header_is_detected(load_dataset):
    rows = "0.5,7,3\n0.1,2,9\n0.7,4,4\n"
    assert list(load_dataset("0,1,2\n" + rows, "2").features) == ["0", "1"]
    assert list(load_dataset("410,520,fat\n" + rows, "fat").features) == ["410", "520"]
    assert list(load_dataset("410,520,9\n" + rows, "9", header=1).features) == ["410", "520"]


def test_sheet_is_selected_by_column_name_or_number(load_dataset, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"about": ["a", "b"], "by": "c"}).to_excel(workbook, sheet_name="Notes")
        FRAME.to_excel(workbook, sheet_name="2023", index=False)
        FRAME.rename(columns={"price": "cost"}).to_excel(workbook, sheet_name="2024", index=False)
    assert_equals_frame(load_dataset(None, name="t.xlsx"))
    assert_equals_frame(load_dataset(None, "cost", "t.xlsx", sheet="3"))
    with pytest.raises(ErrbarError, match=r"sheets '2023', '2024'. Select one with `sheet`"):
        load_dataset(None, "size", "t.xlsx")
    with pytest.raises(ErrbarError, match="no sheet 'x', only 'Notes'"):
        load_dataset(None, name="t.xlsx", sheet="x")


def test_sheet_cell_limit_is_checked_before_loading(load_dataset, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "price")
        sheet.write(20_000, 16_000, 1)
    with pytest.raises(ErrbarError, match="320,036,001 sheet cells"):
        load_dataset(None, name="t.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        ("\n \n", "empty"),
        (HEADER, "header but no rows"),
        (CLEAN + "2024-06-01,Paris, Texas,1,2\n", "row 32 has more cells"),
        (CLEAN.replace("Zürich", '"Zürich', 1), r"row \d+ opens a quote"),
        ('x,price,note\n1,2,"5 inch\n2,3,a\n3,4,b\n', "row 2 opens a quote"),
        ("x  y  price\n1  2  3\n4  6\n7  8  9\n", "row 3 has 2 cells for 3 columns"),
        (
            "Title\n\n" + CLEAN + "2024-06-01,Paris,big,2\n",
            "'size' should hold numbers, but row 34",
        ),
        ("x;price\n1.234;2\n987;3\n", "'1.234'.*decimal="),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a text table"),
        (b"PK\x03\x04 and no more", "not a workbook, or is corrupt"),
    ],
)
def test_invalid_file_raises_specific_error(load_dataset, content, message):
    with pytest.raises(ErrbarError, match=message):
        load_dataset(content)


def test_data_rows_are_not_classified_as_header_units_or_total(load_dataset):
    assert len(load_dataset("1,2,3\n4,7,6\n9,8,1\n", "3").target) == 3
    assert len(load_dataset("grade,price\nGood,1\nPoor,2\nGood,3\nAverage,4\n").target) == 4
    with pytest.raises(ErrbarError, match="row 2 has 'oops'"):
        load_dataset("town,price\nYork,oops\nHull,1\nYork,2\nHull,3\n")


def test_short_rows_are_padded_and_counted(load_dataset, caplog):
    data = load_dataset("price,x,note\n1,5,a\n2,6\n3\n4,8,b\n5,9,a\n")
    assert data.features["x"].isna().tolist() == [False, False, True, False, False]
    assert "2 row(s) end early" in caplog.text


def test_trailing_separators_do_not_add_columns(load_dataset):
    rows = "1,2\n3,4\n" * 5000
    assert load_dataset(f"x,price\n{rows}5,6{',' * 40_000}\n{rows}").features.shape == (20_001, 1)


def test_encoding_is_detected_after_long_ascii_prefix(load_dataset):
    text = "price,town\n" + "1,Leeds\n2,York\n" * 6000 + "3,Köln am Rhein\n4,München\n"
    assert load_dataset(text.encode("cp1252")).features["town"].iloc[-1] == "München"


def test_table_is_independent_of_block_size(load_dataset, monkeypatch):
    monkeypatch.setattr(csv_reader, "BLOCK_CHARACTER_COUNT", 1)
    x = rng.normal(size=(9000, 2)).round(12)
    text = pd.DataFrame(x, columns=["x", "price"]).to_csv(index=False, sep=";", decimal=",")
    data = load_dataset(text)
    np.testing.assert_array_equal(np.column_stack([data.features["x"], data.target]), x)
    with pytest.raises(ErrbarError, match="row 9002 has 'oops'"):
        load_dataset(text + "oops;1\n")


@pytest.mark.parametrize("limit_name", ["rows", "columns", "cells", "characters"])
def test_exceeded_limit_raises(load_dataset, monkeypatch, limit_name):
    monkeypatch.setitem(limits.LIMITS, limit_name, 3)
    with pytest.raises(ErrbarError, match=limit_name):
        load_dataset(CLEAN)


CELL = st.text(st.sampled_from("ab1é \"',;\t\n=.-"), max_size=6)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=8), st.sampled_from(",;\t"))
@example([(" ", ", ")], ",")
@example([(" '\"\t'", ",==")], ";")
def test_arbitrary_cells_are_read_verbatim(tmp_path_factory, texts, separator):
    rows = [[str(7 * i), first, second, "0.5"] for i, (first, second) in enumerate(texts)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["n", "p", "q", "y"], *rows])
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(text.getvalue().encode())
    with open_table(path, ReadOptions(encoding="utf-8"), ["y"]) as table:
        assert pd.concat(table.read_blocks()).to_numpy().tolist() == rows


def corrupt_bytes(content, rng):
    content = bytearray(content)
    tokens = [b'"', b",", b";", b"\n", b"\r", b"\0", b"\xff", b" ", b"#", b"1e999", b"/", b"-"]
    for _ in range(rng.integers(1, 6)):
        offset, length = rng.integers(len(content) + 1), rng.choice([0, 1, 9, 300, 10**6])
        content[offset : offset + length] = tokens[rng.integers(len(tokens))] * rng.choice(
            [0, 1, 1, 40]
        )
    return bytes(content)


def run_fuzzer(load_dataset, seed, count):
    rng, workbook = np.random.default_rng(seed), io.BytesIO()
    FRAME.to_excel(workbook, index=False)
    texts = [text if isinstance(text, bytes) else text.encode() for text in CSV_VARIANTS.values()]
    samples = [*(("t.csv", text) for text in texts), ("t.xlsx", workbook.getvalue())]
    samples += [("t.parquet", FRAME.to_parquet()), ("t.gz", gzip.compress(CLEAN.encode()))]
    outcomes = []
    for _ in range(count):
        name, content = samples[rng.integers(len(samples))]
        try:
            data = load_dataset(
                corrupt_bytes(content, rng), rng.choice(["price", "price", "1"]), name
            )
            outcomes.append(len(data.features) == len(data.target) > 0)
        except ErrbarError as error:
            outcomes.append(re.search(r"\w", str(error)) and "rejected")
    return outcomes


def test_corrupt_file_yields_table_or_errbar_error(load_dataset):
    assert set(run_fuzzer(load_dataset, 0, 150)) == {True, "rejected"}


def test_opendocument_sheet_yields_same_table(load_dataset, tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = ("".join(map(cell.format, line.split(","))) for line in LINES)
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="S">{sheet}</table:table>')
    assert_equals_frame(load_dataset(None, name="t.ods"))
