"""The commands fit, predict and score, and what all commands share."""

import csv
import io
import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from errbar.cli import main
from errbar.io import csv_reader
from errbar.tabular import file_prediction
from errbar.tabular.model import TableModel

FAST_OPTIONS = ["--method", "map:epochs=60", "--hidden", "8", "--jobs", "1"]
PREDICTION_COLUMNS = [
    "mean",
    "std",
    "lower",
    "upper",
    "epistemic_std",
    "aleatoric_std",
    "unfamiliar",
]
ERRBAR = [sys.executable, "-m", "errbar"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """train.csv, and a model of its y."""
    directory, rng, n = tmp_path_factory.mktemp("command"), np.random.default_rng(0), 300
    frame = pd.DataFrame({"id": [f"{i:03}" for i in range(n)], "x": rng.normal(size=n).round(2)})
    frame["town"] = rng.choice(["Leeds", "York"], n)
    frame["day"] = pd.date_range("2024-01-01", periods=n).strftime("%d/%m/%Y")
    frame["y"] = (3 * frame["x"] + (frame["town"] == "York") + rng.normal(0, 0.5, n)).round(2)
    frame.to_csv(directory / "train.csv", index=False)
    fit = [
        "fit",
        f"{directory}/train.csv",
        "--target",
        "y",
        "--na",
        "-200",
        "--out",
        f"{directory}/m",
    ]
    assert main([*fit, "--method", "pbp:epochs=10"]) == 0
    return directory


@pytest.fixture
def run(directory, tmp_path, monkeypatch, capsys):
    """Run a command line in a copy of `directory`, where `new` is the text of new.csv."""
    monkeypatch.chdir(tmp_path)
    for name in ("train.csv", "m"):
        Path(name).write_bytes((directory / name).read_bytes())

    def run_command(line, *arguments, new=None, status=0):
        if new is not None:
            Path("new.csv").write_text(new)
        capsys.readouterr()
        assert main([*line.split(), *arguments]) == status
        return capsys.readouterr()

    return run_command


def parse_output(output):
    return pd.read_csv(io.StringIO(output.out), keep_default_na=False)


def test_predictions_match_model(run):
    out = parse_output(run("predict m train.csv --level 0.8 --quantiles 0.1,0.5 --above -1"))
    assert list(out) == [
        "id",
        "x",
        "town",
        "day",
        "y",
        *PREDICTION_COLUMNS,
        "q0.1",
        "q0.5",
        "p_above_-1",
    ]
    dist = TableModel.load("m").predict_dist(pd.read_csv("train.csv"))
    expected = [dist.mean, dist.std, dist.interval(0.8)[1], dist.quantile(0.1), dist.sf(-1.0)]
    actual = out[["mean", "std", "upper", "q0.1", "p_above_-1"]].T
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
    assert 0.7 < out["y"].between(out["lower"], out["upper"]).mean() < 0.92


def test_predict_preserves_input_cells(run):
    rows = [
        ["mean", "TOWN", "", "x", "day"],
        ["007", "york ", "NA", "0.50", "01/02/2024"],
        ["a,b", "Bath", "", "0.5", "01/02/2024"],
        ["1e3", "York", "x", "-200", "01/02/2024"],
        ["", "York", "x", "99", "01/02/2024"],
    ]
    with Path("new.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    output = run("predict m new.csv")
    assert [row[:5] for row in csv.reader(io.StringIO(output.out))] == rows
    out = parse_output(output)
    assert out["unfamiliar"].tolist() == ["", "town", "x", "x"]
    assert (out["std"][1:] > 1.5 * out["std"][0]).all()
    parsed = pd.DataFrame({"x": [0.5], "town": "York", "day": pd.Timestamp("2024-02-01")})
    assert out["errbar_mean"][0] == pytest.approx(TableModel.load("m").predict_dist(parsed).mean[0])
    assert "never saw 'Bath' in 'town'" in output.err


@pytest.mark.parametrize(
    "new",
    [
        "x;town;day;price\n0,5;York;1.2.2024;1.234,50\n\n;;;\n",
        "Title\n\nday\ttown\tx\n2024-02-01\tYORK\t.5\n",
        "900,0.5,York,01/02/2024\n",
    ],
)
def test_predict_accepts_another_dialect(run, new):
    clean = parse_output(run("predict m new.csv", new="x,town,day\n0.5,York,01/02/2024\n"))
    out = parse_output(run("predict m new.csv", new=new))
    assert out[PREDICTION_COLUMNS].equals(clean[PREDICTION_COLUMNS])
    assert out.get("price", [1234.5])[0] == 1234.5


def test_headerless_file_is_matched_by_column_index(run):
    frame = pd.read_csv("train.csv")[["y", "x", "town"]]
    run("fit new.csv --target 1", *FAST_OPTIONS, new=frame.to_csv(header=False, index=False))
    with_target = parse_output(run("predict model.safetensors new.csv"))
    without_target = frame[["x", "town"]].to_csv(header=False, index=False)
    assert list(with_target)[:3] == ["1", "2", "3"]
    assert parse_output(run("predict model.safetensors new.csv", new=without_target))[
        "mean"
    ].equals(with_target["mean"])


@pytest.mark.parametrize("rows", ["1.5\n2\n", "1,5\n2\n", "1,5\n2,0\n"])
def test_single_column_file_accepts_decimal_comma(run, rows):
    text = pd.read_csv("train.csv")[["x", "y"]].to_csv(index=False, header=["dose in mg", "y"])
    run("fit new.csv --target y", *FAST_OPTIONS, new=text)
    out = parse_output(run("predict model.safetensors new.csv", new="dose in mg\n" + rows))
    assert out["dose in mg"].tolist() == [1.5, 2]


def test_predict_streams_chunks(run, monkeypatch):
    header, body = Path("train.csv").read_text().split("\n", 1)
    once = parse_output(run("predict m train.csv"))
    monkeypatch.setattr(csv_reader, "BLOCK_CHARACTER_COUNT", 1)
    monkeypatch.setattr(file_prediction, "MAX_CHUNK_ROW_COUNT", 1000)
    out = parse_output(run("predict m new.csv", new=f"{header}\n{body * 30}"))
    pd.testing.assert_frame_equal(out, pd.concat([once] * 30, ignore_index=True), atol=1e-5)
    # Standard output is streamed before the input ends, but a file is written atomically.
    invalid = f"{header}\n{body * 30}1,oops,York,,\n"
    assert run("predict m new.csv", new=invalid, status=1).out.count("\n") > 3000
    Path("p.csv").write_text("old")
    assert "row 9002 has 'oops'" in run("predict m new.csv --out p.csv", status=1).err
    assert Path("p.csv").read_text() == "old"


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "tsv"])
def test_prediction_file_round_trips(run, suffix):
    run(f"predict m train.csv --out p.{suffix}")
    run(f"predict m p.{suffix} --out again.{suffix}")
    out = pd.read_csv(io.StringIO(run(f"predict m again.{suffix}").out), dtype={"id": str})
    assert out["id"][7] == "007"
    np.testing.assert_allclose(out["errbar_errbar_mean"], out["mean"])


def test_classification_writes_labels_and_probabilities(run):
    run("fit train.csv --target town --calibrate", *FAST_OPTIONS)
    out = parse_output(run("predict model.safetensors train.csv"))
    assert list(out)[5:] == ["label", "p_Leeds", "p_York", "epistemic", "aleatoric", "unfamiliar"]
    assert ((out["p_York"] > out["p_Leeds"]) == (out["label"] == "York")).all()
    run("score model.safetensors new.csv --json s.json", new=Path("train.csv").read_text().upper())
    scores = json.loads(Path("s.json").read_text())["scores"][0]
    assert scores["accuracy"] == pytest.approx((out["label"] == out["town"]).mean())
    assert "for numbers" in run("predict model.safetensors train.csv --above 1", status=1).err


def test_exceedance_of_integer_target_starts_at_next_integer(run):
    rng = np.random.default_rng(0)
    counts = pd.DataFrame({"x": rng.normal(size=400), "y": rng.poisson(1.0, 400)})
    counts.to_csv("counts.csv", index=False)
    run("fit counts.csv --target y", *FAST_OPTIONS)
    out = parse_output(run("predict model.safetensors counts.csv --above 0 --above 0.9"))
    assert out["p_above_0"].equals(out["p_above_0.9"])
    assert out["p_above_0"].mean() == pytest.approx(np.mean(counts["y"] > 0), abs=0.08)


def test_multiple_targets_get_suffixed_columns(run):
    run("fit train.csv --target y,x", *FAST_OPTIONS)
    out = parse_output(run("predict model.safetensors train.csv --above 0"))
    assert {"mean_y", "upper_x", "p_above_0_x"} < set(out)
    assert out["std_y"].mean() > 2 * out["std_x"].mean()
    assert "rmse" in run("score model.safetensors train.csv").out


def test_score_matches_predictions_and_skips_missing_targets(run):
    output = run("score m new.csv", new=Path("train.csv").read_text() + "1,0,York,,\n")
    scores = {line.split()[0]: float(line.split()[1]) for line in output.out.splitlines()}
    out = parse_output(run("predict m train.csv"))
    assert scores["rows"] == 300
    assert scores["rmse"] == pytest.approx(np.mean((out["y"] - out["mean"]) ** 2) ** 0.5, 1e-5)
    assert "1 row(s) with no target" in output.err


@pytest.mark.parametrize(
    ("line", "cause", "status"),
    [
        ("fit absent.csv --target y", "absent.csv: there is no such file", 1),
        ("fit train.csv --target z", "no column 'z'", 1),
        ("fit train.csv --target y --method bayes", "Unknown method 'bayes'", 1),
        ("fit train.csv --target y --hidden 8x8", "--hidden", 1),
        ("fit train.csv --target y --hidden 99999,99999", "weights; the limit", 1),
        ("fit train.csv --target y --likelihood odd", "odd", 1),
        ("fit train.csv --target y --out train.csv", "same file", 1),
        ("fit train.csv --target y --out no/m", "does not exist", 1),
        ("fit train.csv --target y --seed x", "--seed", 2),
        ("fit train.csv --target y --jobs 0", "--jobs", 1),
        ("fit train.csv --target y --encoding odd", "--encoding", 1),
        ("fit new.csv --target y", "Too few rows", 1),
        ("predict m new.csv", "no column 'day', 'town'", 1),
        ("predict m train.csv --out m", "same file", 1),
        ("predict m train.csv --level 90", "--level", 1),
        ("predict m train.csv --quantiles 5,95", "--quantiles", 1),
        ("predict train.csv train.csv", "train.csv", 1),
        ("predict absent train.csv", "absent", 1),
        ("score m new.csv --target z", "no column 'z'", 1),
        ("fti", "fit", 2),
    ],
)
def test_failure_prints_one_error_line(run, line, cause, status):
    flags = ["--method", "map"] * (line.startswith("fit") and "--method" not in line)
    output = run(line, *flags, new="x,y\n1,2\n3,5\n", status=status)
    last = output.err.splitlines()[-1]
    assert last.startswith("errbar: ")
    assert cause in last
    assert not output.out
    assert {path.name for path in Path().iterdir()} == {"train.csv", "new.csv", "m"}


def list_imported_modules(*lines):
    code = f"import sys, errbar.cli\nfor line in {lines}: assert not errbar.cli.main(line.split())"
    process = subprocess.run(
        [sys.executable, "-c", code + "\nprint(*sys.modules)"], capture_output=True, check=True
    )
    return set(process.stdout.decode().splitlines()[-1].split())


def test_help_imports_no_numerical_library():
    modules = list_imported_modules(
        *(f"{name} --help" for name in ("", "compare", "fit", "predict", "score"))
    )
    assert not modules & {"numpy", "pandas", "pyarrow", "scipy", "numba", "torch"}


def test_predict_imports_no_slow_library(run):
    assert not list_imported_modules("predict m train.csv") & {
        "sklearn",
        "torch",
        "matplotlib",
        "scipy.stats",
    }


def test_broken_pipe_prints_nothing(run):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*ERRBAR, "predict", "m", "-"], **pipes) as process:
        process.stdout.close()
        process.stdin.write(Path("train.csv").read_bytes())
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("out", ["p.csv", "p.xlsx", "p.parquet"])
def test_write_error_preserves_existing_file(run, out):
    Path(out).write_text("old")
    original_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, original_limit[1]))
    try:
        output = run(f"predict m train.csv --out {out}", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limit)
    assert output.err == f"errbar: {out}: File too large\n"
    assert Path(out).read_text() == "old"
    assert len(list(Path().iterdir())) == 3


def test_sigint_stops_fit_and_writes_no_file(run):
    fit = [*ERRBAR, "fit", "train.csv", "--target", "y", "--method", "pbp:epochs=9999999"]
    with subprocess.Popen(fit, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.stderr.readline()
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
        assert process.stderr.read().endswith("\nerrbar: Interrupted.\n")
    assert len(list(Path().iterdir())) == 2


def test_model_stores_column_unit(run):
    rows = "".join(f"{i / 2} kg,{i}\n" for i in range(30))
    run("fit new.csv --target y --out units --method pbp", new="mass,y\n" + rows)
    means = parse_output(run("predict units new.csv", new="mass\n5 kg\n5\n"))["mean"]
    assert means[0] == means[1] == pytest.approx(10, abs=1)
    assert "'5 g'" in run("predict units new.csv", new="mass\n5 g\n", status=1).err


def test_numeric_keeps_a_column_that_looks_like_an_id(run):
    rows = "order,code,y\n" + "".join(f"{i},{i % 7:03},{2 * i}\n" for i in range(30))
    assert "(an id): 'order'" in run("fit new.csv --target y", *FAST_OPTIONS, new=rows).err
    run("fit new.csv --target y --numeric order,code", *FAST_OPTIONS)
    assert list(TableModel.load("model.safetensors").encoding.number_features) == ["order", "code"]
    run("compare new.csv --target y --numeric order --methods hmc-linear --splits 1 --json s")
    assert json.loads(Path("s").read_text())["scores"][0]["rmse"] < 3


def test_score_skips_a_row_of_totals(run):
    rows = pd.read_csv("train.csv").query("x > 0")
    expected = run("score m new.csv", new=rows.to_csv(index=False))
    actual = run(
        "score m new.csv", new=rows.to_csv(index=False) + f",{rows.x.sum()},,,{rows.y.sum()}"
    )
    assert actual.out == expected.out
    assert "sums of other rows" in actual.err


def test_duplicates_and_constant_target_are_reported(run):
    rows, flags = pd.read_csv("train.csv")[:40], "--target y --methods hmc-linear --splits 1"
    assert "repeat" not in run(f"compare new.csv {flags}", new=rows.to_csv(index=False)).err
    twice = pd.concat([rows, rows]).to_csv(index=False)
    assert "40 row(s) repeat" in run(f"compare new.csv {flags}", new=twice).err
    assert "50% of the rows repeat" in run(f"compare new.csv {flags} --weight-type frequency").err
    constant = rows.assign(y=2.5).to_csv(index=False)
    assert "nothing to learn" in run("fit new.csv --target y", *FAST_OPTIONS, new=constant).err
    doubled = "x,x,town,day\n1,2,York,25/03/2024\n"
    assert "Two columns are named 'x'" in run("predict m new.csv", new=doubled).err


def test_predict_flags_a_new_value_in_a_constant_column(run):
    train = pd.read_csv("train.csv").assign(site="main", batch=7)
    run("fit new.csv --target y", *FAST_OPTIONS, new=train.to_csv(index=False))
    rows = train[:3].assign(site=["main", "annex", "main"], batch=[7, 7, 8])
    output = parse_output(run("predict model.safetensors new.csv", new=rows.to_csv(index=False)))
    assert output["unfamiliar"].fillna("").tolist() == ["", "site", "batch"]
