import json
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

from errbar.cli import main
from errbar.cli.compare import _load_diabetes
from errbar.cli.options import TableOptions
from errbar.report import svg

FAST_OPTIONS = "--methods pbp:epochs=5 --hidden 8 --splits 2"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"dose": rng.random(80), "day": np.arange(80), "ward": np.arange(80) % 8})
    frame["response"] = 3 * frame["dose"] + 0.2 * rng.standard_normal(80)
    frame["outcome"] = np.where(frame["response"] > 1.5, "[red]well", "ill")
    frame.to_csv(tmp_path / "trial.csv", index=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_compare(line):
    return main(["compare", *shlex.split(line)])


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_default_data_is_diabetes(directory, capsys):
    assert run_compare("--methods renyi:alpha=0:epochs=5,pbp --splits 2 --json s.json") == 0
    output, tables = capsys.readouterr(), read_json(directory / "s.json")
    assert [line.split()[:2] for line in output.out.splitlines()[2:4]] == [
        ["1", "pbp"],
        ["2", "renyi:alpha=0:epochs=5"],
    ]
    assert output.out.splitlines()[2].count("±") == 7
    assert "Fitted 4 of 4" in output.err
    assert set(tables) == {"scores", "timing", "splits", "settings"}
    assert 45 < tables["scores"][-1]["rmse"] < 70


def test_embedded_data_matches_scikit_learn():
    data, (X, y) = _load_diabetes(TableOptions()), load_diabetes(return_X_y=True, scaled=False)
    assert data.features.to_numpy() == pytest.approx(X)
    assert data.target == pytest.approx(y)


def test_recorded_command_reproduces_study(directory):
    options = "--target response --drop outcome --na -200 --group ward --seed 3 --study"
    assert run_compare(f"{directory / 'trial.csv'} {options} {FAST_OPTIONS} --json first.json") == 0
    first = read_json(directory / "first.json")
    settings = {row["setting"]: row["value"] for row in first["settings"]}
    assert settings["split_by"] == "group"
    assert str(directory) not in json.dumps(first)
    assert main([*shlex.split(settings["command"])[1:], "--json", "second.json"]) == 0
    assert read_json(directory / "second.json")["ood"] == first["ood"]
    assert {"scores", "ensemble_size", "shift", "ood", "attack"} < set(first)


def test_time_splits_train_on_the_past(directory):
    assert run_compare(f"trial.csv --target response --time day {FAST_OPTIONS} --json s.json") == 0
    assert [row["train_rows"] for row in read_json(directory / "s.json")["splits"]] == [48, 64]


def test_failed_method_sets_exit_status_and_others_finish(capsys):
    assert run_compare("trial.csv --target outcome --methods pbp,map --splits 2") == 1
    lines = capsys.readouterr().out.splitlines()
    assert "Accuracy" in lines[0]
    assert lines[2].split()[:2] == ["1", "map"]
    assert lines[3].split()[1:] == ["pbp", "failed"]


def test_interrupt_preserves_existing_report(directory, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    (directory / "report.html").write_text("the old report")
    monkeypatch.setattr(svg, "render_svg", raise_interrupt)
    assert run_compare(f"trial.csv --target response {FAST_OPTIONS} --out report.html") == 130
    assert (directory / "report.html").read_text() == "the old report"
    assert {path.name for path in directory.iterdir()} == {"trial.csv", "report.html"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.csv --target response", "absent.csv"),
        ("trial.csv --target strength", "strength"),
        ("--methods oracle", "oracle"),
        ("--methods renyi:beta=1", "beta"),
        ("--splits 0", "splits"),
        ("--activation cube", "cube"),
        ("--ood-feature bmi", "--study"),
        ("--out absent/report.html", "does not exist"),
        ("--out same --json same", "both"),
        ("trial.csv --target response --json trial.csv", "same file"),
    ],
)
def test_invalid_input_prints_one_error_line(line, cause, capsys):
    assert run_compare(line) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.splitlines()[-1].startswith("errbar: ")
    assert cause in output.err.splitlines()[-1]
    assert "Fitted" not in output.err


def test_reference_prints_fidelity_table_and_records_the_shared_prior(directory, capsys):
    options = "trial.csv --target response --drop outcome --ood-feature dose --json s.json"
    sampler = "hmc:warmup=20:samples=20"
    assert run_compare(f"{options} {FAST_OPTIONS} --reference-sampler {sampler}") == 0
    output, tables = capsys.readouterr(), read_json(directory / "s.json")
    assert [row["region"] for row in tables["fidelity"]] == ["inside", "tail", "gap"] * 2
    distance = np.mean([row["wasserstein"] for row in tables["fidelity"][::3]])
    assert ["pbp:epochs=5†", f"{distance:.3f}"] in [
        row.split()[:2] for row in output.out.split("\n")
    ]
    assert output.err.count("(reference sampler)") == 2
    command = {row["setting"]: row["value"] for row in tables["settings"]}["command"]
    assert "--reference-sampler hmc:prior_std=0.69:warmup=20:samples=20:draws=1000 " in command

    assert run_compare(f"{options} --reference-sampler laplace") != 0
    assert "The sampler of --reference must be hmc" in capsys.readouterr().err
