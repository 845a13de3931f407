import logging

import numpy as np
import pandas as pd
import pytest

from errbar.cli.options import FileOptions, TableOptions
from errbar.errors import ErrbarError

ROWS = [
    f"{i % 4},{i},{i * 1.5 + 2},{'ab'[i % 2]},{i % 2},2024-01-{i + 1:02},{23 - i}:00\n"
    for i in range(20)
]
TEXT = 'site,x,"mass, kg",kind,flag,day,hour\n' + "".join(ROWS)


@pytest.fixture
def load(tmp_path):
    def load_dataset(*target, text=TEXT, **options):
        (tmp_path / "t.csv").write_text(text)
        return TableOptions(target=list(target), **options).load(tmp_path / "t.csv")

    return load_dataset


def test_task_is_inferred_from_the_target_unless_provided(load):
    tasks = {name: load(name).task for name in ("x", "site", "kind", "flag")}
    assert list(tasks.values()) == ["regression"] * 2 + ["classification"] * 2
    assert load("site", task="classification").target[:3].tolist() == ["0", "1", "2"]
    assert load("flag", task="regression").target[:2].tolist() == [0, 1]


def test_role_names_are_split_at_commas_outside_column_names(load):
    data = load("x,mass, kg", drop=["DAY,hour"], categorical=["site"])
    assert data.target_names == ("x", "mass, kg")
    assert data.target[2].tolist() == [2, 5]
    assert data.features.dtypes.astype(str).to_dict() == {
        "site": "category",
        "kind": "category",
        "flag": "float64",
    }


def test_rows_with_no_target_are_skipped_and_counted(load, caplog):
    caplog.set_level(logging.INFO)
    text = TEXT + "1,,2,a,0,,\n1,NA,2,a,0,,\n1,-200,2,a,0,,\n1,20,2,a,0,,\n"
    data = load("x", text=text, file=FileOptions(na=["-200,-999"]))
    assert data.features.index[-2:].tolist() == [21, 25]
    assert "21 rows, after skipping 3 with no target" in caplog.text


def test_group_and_time_columns_are_parsed(load):
    data = load("x", group="site", time="day,hour")
    assert "site" not in data.features
    assert data.groups.tolist() == [0, 1, 2, 3] * 5
    assert set(np.diff(data.times)) == {23 * 3600}


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ((), {}, "`target`"),
        (("mas, kg",), {}, "no column"),
        (("x",), {"drop": ["x"]}, "cannot be dropped"),
        (("day",), {}, "holds dates"),
        (("kind",), {"task": "regression"}, "row 2 has 'a'"),
        (("kind,flag",), {"task": "classification"}, "one target"),
        (("x",), {"time": "kind"}, "`time` takes"),
        (("x",), {"time": "day", "text": TEXT + "1,2,3,a,0,,1:00\n"}, "Row 22 has no 'day'"),
        (("x",), {"text": TEXT + "1,inf,3,a,0,,1:00\n"}, "infinite in row 22"),
        (("y",), {"text": "x,y\n1,NaN\n2,\n"}, "No row has a value"),
        (("y",), {"text": "y,x,y\n1,2,1\n3,5,3\n"}, "Two columns are named 'y'"),
        (("y",), {"text": "y\n1\n2\n"}, "no column to learn from"),
    ],
)
def test_invalid_roles_and_values_raise(load, target, options, message):
    with pytest.raises(ErrbarError, match=message):
        load(*target, **options)


def make_table(**overrides):
    rng = np.random.default_rng(0)
    columns = {
        "site": np.repeat(["Ayr", "Bath", "Cork"], 10),
        "x": rng.uniform(1, 9, 30).round(2),
        "y": rng.uniform(10, 90, 30).round(1),
    }
    return pd.DataFrame(columns).assign(**overrides)


def to_csv(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def format_total_row(label, rows):
    return f"{label},{rows.x.sum():.2f},{rows.y.sum():.1f}\n"


HEADER, BODY = to_csv(make_table()).split("\n", 1)
AGGREGATE_LAYOUTS = {
    "unnamed total": BODY + format_total_row("", make_table()),
    "total in another language": BODY + format_total_row("Yhteensä", make_table()),
    "total first": format_total_row("All", make_table()) + BODY,
    "subtotals": "".join(
        to_csv(rows, header=False) + format_total_row(f"{site} Total", rows)
        for site, rows in make_table().groupby("site")
    )
    + format_total_row("Grand Total", make_table()),
    "statistics": BODY + "Min,1,10\nMean,5,50\nStd. dev.,2,20\nN,30,30\n",
    "two rows of units": "-,m,kg\nSmp,Avg,Tot\n" + BODY,
}


@pytest.mark.parametrize("layout", AGGREGATE_LAYOUTS)
def test_aggregate_rows_are_skipped(load, layout):
    data = load("y", text=f"{HEADER}\n{AGGREGATE_LAYOUTS[layout]}")
    assert data.target.tolist() == make_table().y.tolist()
    assert data.features.x.tolist() == make_table().x.tolist()


def test_rows_that_only_resemble_totals_are_kept(load):
    doubling = 2.0 ** np.arange(30)
    assert len(load("y", text=to_csv(make_table(x=doubling, y=doubling))).target) == 30
    measurements = make_table(site=["free", "bound", "total"] * 10, y=[1, 2, 3] + [1, 2, 4] * 9)
    assert len(load("y", text=to_csv(measurements)).target) == 30
    assert len(load("y", text=f"{HEADER}\n{BODY}SD,2,20\nSE,3,30\n").target) == 32


@pytest.mark.parametrize("unit", [" kg", "°C", " mg/L", " m²", " m.s-1"])
def test_unit_suffixes_are_stripped(load, unit):
    formatted = make_table(x=make_table().x.astype(str) + unit, y=make_table().y.astype(str) + unit)
    data = load("y", text=to_csv(formatted))
    assert data.features.x.tolist() == make_table().x.tolist()
    assert data.target.tolist() == make_table().y.tolist()


@pytest.mark.parametrize(
    ("format_value", "message"),
    [
        (lambda x: f"{x} g" if x > 3 else f"{x} kg", "should hold numbers.* kg"),
        (lambda x: f"{x}%" if x > 3 else x, "all with % or all without"),
        (lambda x: x if x > 4 else f"<{x}", "should hold numbers.*<"),
        (lambda x: x if x > 6.3 else "<LOD", "should hold numbers.*<LOD"),
    ],
)
def test_inconsistently_formatted_numbers_raise(load, format_value, message):
    with pytest.raises(ErrbarError, match=message):
        load("y", text=to_csv(make_table(x=make_table().x.map(format_value))))


def test_undeclared_sentinel_value_is_reported(load, caplog):
    load("y", text=f"{HEADER}\n{BODY}")
    assert not caplog.messages
    load("y", text=f"{HEADER}\n{BODY}" + "Ayr,-999,50\n" * 4)
    assert "-999 in 'x' (row 32)" in caplog.text


def test_vertically_merged_cell_fills_its_rows(tmp_path):
    make_table().set_index(["site", "x"]).to_excel(tmp_path / "t.xlsx", engine="xlsxwriter")
    data = TableOptions(target=["y"]).load(tmp_path / "t.xlsx")
    assert data.features.site.tolist() == make_table().site.tolist()
