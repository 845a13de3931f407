"""Which trailing rows `fit`, `score` and `predict` read as data."""

import io

import numpy as np
import pandas as pd
import pytest

from errbar.cli import main
from errbar.io import csv_reader
from errbar.io.reader import open_table

LEVELS = ["Partial", "Minor", "Total", "Mean", "# 5", "New York", "Note: see the annex"]
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "site": rng.choice(["a", "b", "c"], 30),
        "x": rng.uniform(1, 9, 30).round(2),
        "y": rng.uniform(10, 90, 30).round(1),
    }
)
TEXT = FRAME.to_csv(index=False, lineterminator="\n")


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("footer")
    rows = "".join(f"{LEVELS[i % 7]},{i % 11},{i % 5},{i % 7 + i / 50}\n" for i in range(70))
    (directory / "train.csv").write_text("damage,x,z,y\n" + rows)
    arguments = ["fit", f"{directory}/train.csv", "--target", "y", "--out", f"{directory}/model"]
    assert main([*arguments, "--method", "laplace:epochs=5", "--jobs", "1"]) == 0
    return directory / "model"


@pytest.fixture
def run_command(model_path, tmp_path, capsys):
    def run_command(command, text):
        (tmp_path / "new.csv").write_text(text)
        capsys.readouterr()
        assert main([command, str(model_path), str(tmp_path / "new.csv")]) == 0
        return capsys.readouterr()

    return run_command


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(text):
        (tmp_path / "table.csv").write_text(text)
        with open_table(tmp_path / "table.csv", expected=["y"]) as table:
            return pd.concat(table.read_blocks())

    return read_rows


@pytest.mark.parametrize(
    "last_line",
    [
        *("Total,3,3", "Mean,1.5,1.5", "Sum,3,3", "Grand total,,", "# 5,1,2", "# 6,,", "# 5"),
        *("New York,,", "New York", "\nNew York", "San Jose,,", "\nSan Jose,,", "San Jose,4"),
        "\nNote: see the annex,,",
    ],
)
def test_predict_writes_last_row(run_command, last_line):
    output = run_command("predict", f"damage,x,z\nPartial,1,1\nMinor,2,2\n{last_line}\n")
    actual = pd.read_csv(io.StringIO(output.out))
    assert actual["damage"].tolist() == ["Partial", "Minor", last_line.strip().split(",")[0]]
    assert actual["mean"].notna().all()


def test_predict_writes_total_label_in_unused_column(run_command):
    output = run_command("predict", "n,damage,x,z\n1,Minor,1,1\n2,Minor,2,2\nTotal,Minor,3,3\n")
    assert output.out.splitlines()[-1].startswith("Total,Minor,3,3,")


@pytest.mark.parametrize(
    ("header", "row", "footer"),
    [
        ("x,z,damage", "1,1,Minor", "Total,2,"),
        ("damage,x,z", "Minor,1,1", "Source: the land registry"),
        ("damage,x,z", "Minor,1,1", "\nSource: the land registry,,"),
        ("damage,x,z", "Minor,1,1", "# exported by a logger, version 2"),
    ],
)
def test_predict_skips_and_names_line_that_cannot_be_data(run_command, header, row, footer):
    output = run_command("predict", f"{header}\n{row}\n{row}\n{footer}\n")
    assert len(output.out.splitlines()) == 3
    assert f"reads as a footer: '{footer.strip().split(',')[0]}'" in output.err


def test_score_includes_last_row_with_total_label(run_command):
    output = run_command("score", "damage,x,z,y\nMinor,1,1,1\nMinor,2,2,2\nTotal,7,1,2.5\n")
    assert output.out.split()[:2] == ["rows", "3"]


@pytest.mark.parametrize("labels", ["Total", "Average", "Max", "# 5", "Sum", "Mean|Max"])
def test_label_without_aggregate_values_is_data(read_rows, labels):
    lines = "".join(f"{label},2.5,71.3\n" for label in labels.split("|"))
    assert read_rows(TEXT + lines)["site"].tolist()[30:] == labels.split("|")


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(
    "statistics",
    [{"Total": "sum"}, {"Average": "mean"}, {"Max": "max"}, {"Mean": "mean", "SD": "std"}],
)
def test_aggregate_rows_are_skipped_and_named(read_rows, caplog, statistics, separator):
    text = TEXT + "".join(
        f"{label},{FRAME.x.agg(function):.2f},{FRAME.y.agg(function):.1f}\n"
        for label, function in statistics.items()
    )
    if separator == ";":
        text = text.replace(",", ";").replace(".", ",")
    assert len(read_rows(text)) == 30
    assert all(f"reads as a footer: '{label}'" in caplog.text for label in statistics)


def test_data_row_above_total_is_data(read_rows):
    footer = f"Max,2.5,71.3\nTotal,{FRAME.x.sum() + 2.5:.2f},{FRAME.y.sum() + 71.3:.1f}\n"
    assert read_rows(TEXT + footer)["site"].tolist()[30:] == ["Max"]


def test_total_is_verified_across_blocks(read_rows, monkeypatch):
    monkeypatch.setattr(csv_reader, "BLOCK_CHARACTER_COUNT", 1)
    text = "site,x,y\n" + "a,1,2\nb,3,4\n" * 15_000
    assert len(read_rows(text + "Total,60000,90000\n")) == 30_000
    assert len(read_rows(text + "Total,6000,9000\n")) == 30_001


@pytest.mark.parametrize("first_cell", ["20180101:0100", "2018-01-01", "north"])
@pytest.mark.parametrize(
    "footer",
    [
        "\nT2m: temperature (C)\nWD: direction (0 = N, 90 = E)\n\nSource agency, 2001-2025\n",
        "\nNotes:\nMeasured by hand, twice, at noon, in the shade, by staff\nSource agency, 2024\n",
        "Legend: x is width, y is height\n",
    ],
)
def test_footer_with_separators_is_skipped(read_rows, first_cell, footer):
    rows = "".join(f"{first_cell},{i / 4},{i % 7}\n" for i in range(12))
    assert len(read_rows(f"time,x,y\n{rows}{footer}")) == 12


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y\n1\n\n3\n\n\n", ["1", "", "3"]),
        ('y\n""\n2\n""\n', ["", "2", ""]),
        ("y\nNA\n2\nNA\n", ["NA", "2", "NA"]),
    ],
)
def test_missing_value_in_single_column_is_a_row(read_rows, text, expected):
    assert read_rows(text)["y"].fillna("").tolist() == expected
