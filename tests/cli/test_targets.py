"""Censored cells, --event, --bounds and --exposure, from the file to the command's output."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import errbar
from errbar.cli import main
from errbar.cli.options import FileOptions, TableOptions, parse_bounds
from errbar.errors import ErrbarError

FAST_OPTIONS = ["--method", "map:epochs=150", "--hidden", "0", "--jobs", "1"]
X = np.linspace(0, 1, 300).round(3)
Y = np.exp(2 * X - 1.2 + np.random.default_rng(0).normal(0, 0.5, 300)).round(2)
CELLS = [f"{y}" if y >= 0.5 else "<0.5" for y in Y]


@pytest.fixture
def load(tmp_path):
    def load_dataset(y, options=None, **columns):
        pd.DataFrame({"x": X[: len(y)], "y": y, **columns}).to_csv(tmp_path / "t.csv", index=False)
        return TableOptions(target=["y"], **options or {}).load(tmp_path / "t.csv")

    return load_dataset


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_fit(columns, *flags):
        pd.DataFrame({"x": X, **columns}).to_csv("t.csv", index=False)
        return main(["fit", "t.csv", "--target", "y", "--out", "model", *FAST_OPTIONS, *flags])

    return run_fit


def predict_table(*flags):
    assert main(["predict", "model", "t.csv", "--out", "p.csv", *flags]) == 0
    return pd.read_csv("p.csv")


def score_table(*flags):
    assert main(["score", "model", "t.csv", "--json", "s.json", *flags]) == 0
    return json.loads(Path("s.json").read_text())["scores"][0]


@pytest.mark.parametrize("suffix", ["csv", "semicolons.csv", "xlsx", "parquet"])
def test_censored_cells_are_read_from_every_format(tmp_path, suffix):
    frame, path = pd.DataFrame({"y": [*CELLS[:-1], "> 9"], "x": X}), tmp_path / f"t.{suffix}"
    if suffix == "xlsx":
        frame["y"] = [cell if cell[0] in "<>" else float(cell) for cell in frame["y"]]
        frame.to_excel(path, index=False)
    elif suffix == "parquet":
        frame.to_parquet(path)
    elif suffix == "csv":
        frame.to_csv(path, index=False)
    else:
        path.write_text(frame.to_csv(index=False, sep=";").replace(".", ","))
    data = TableOptions(target=["y"]).load(path)
    assert data.task == "regression"
    assert data.target.tolist() == [*Y[:-1].clip(0.5), 9]
    assert data.censoring.tolist() == [*-(Y[:-1] < 0.5).astype(int), 1]


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (["<=50K", ">50K"] * 20, "classification"),
        (["<5", ">5"] * 20, "classification"),
        (["<25", "25-29", "30-35", ">35"] * 10, "classification"),
        (["1", "2", "3", ">3"] * 10, "classification"),
        (["ND", "SD", "MN"] * 10, "classification"),
        (["0.5", "1", "2", ">2"] * 10, "regression"),
        ([f"{'>' * (day % 4 > 0)}{day}" for day in range(60)], "regression"),
        ([f"{y} mg" for y in CELLS], "regression"),
    ],
)
def test_ranges_are_classes_and_limits_are_numbers(load, y, expected):
    assert load(y).task == expected


@pytest.mark.parametrize("marker", ["ND", "n.d.", "BDL", "<LOD"])
@pytest.mark.parametrize("limit", [0.15, 2])
def test_a_non_detect_is_an_error_unless_declared_missing(load, marker, limit):
    y = [f"{y}" if y >= limit else marker for y in Y]
    with pytest.raises(ErrbarError, match="without a limit"):
        load(y)
    data = load(y, {"file": FileOptions(na=[marker])})
    assert data.target.tolist() == Y[limit <= Y].tolist()
    assert data.censoring is None


@pytest.mark.parametrize("codes", [(1, 0), (1.0, 0.0), (True, False), ("Yes", " no")])
def test_the_event_column_sets_the_codes_and_is_no_input(load, codes):
    data = load([5, None, 7, "<2"] * 5, {"event": "Dead"}, dead=[codes[0], None, *codes[::-1]] * 5)
    assert data.censoring.tolist() == [0, 1, -1] * 5
    assert list(data.features) == ["x"]


@pytest.mark.parametrize(
    ("y", "events", "message"),
    [
        ([5, 7], [1, 2], "coded 1 and 2"),
        ([5, 7], ["dead", "alive"], "'alive', 'dead'; row 2 has 'dead'"),
        ([5, 7], [1, None], "missing in row 3"),
        ([5, ">7"], [1, 1], "contradicts.*row 3"),
    ],
)
def test_an_ambiguous_event_column_raises(load, y, events, message):
    with pytest.raises(ErrbarError, match=message):
        load(y * 10, {"event": "status"}, status=events * 10)


def test_an_event_column_named_censored_warns(load, caplog):
    load(Y, {"event": "censored"}, censored=Y > 1)
    assert "invert the column" in caplog.text


@pytest.mark.parametrize("role", ["event", "exposure"])
def test_the_target_cannot_have_a_second_role(load, role):
    with pytest.raises(ErrbarError, match="another role"):
        load(Y, {role: "y"})


def test_bounds_may_be_negative_or_one_sided():
    texts = ["0,100", "-5, -0.5", "0,", ",1e2", "0,inf"]
    expected = [(0, 100), (-5, -0.5), (0, None), (None, 100), (0, None)]
    assert list(map(parse_bounds, texts)) == expected
    for text in ("0", "100,0", "0,5,1,5", "a,b", "nan,1"):
        with pytest.raises(ErrbarError, match="--bounds takes"):
            parse_bounds(text)


def test_censored_cells_give_the_true_exceedance_probability(fit, capsys):
    assert fit({"y": CELLS}, "--likelihood", "lognormal") == 0
    assert f"{np.sum(Y < 0.5)} left-censored" in capsys.readouterr().err
    expected = stats.norm.sf(np.log(0.5), 2 * X - 1.2, 0.5)
    assert predict_table("--above", "0.5")["p_above_0.5"].to_numpy() == pytest.approx(
        expected, abs=0.08
    )

    model = errbar.load("model")
    features = pd.DataFrame({"x": X})
    in_python = errbar.BayesianRegressor(**model.get_params(deep=False)).fit(
        features, pd.Series(CELLS)
    )
    assert in_python.predict(features) == pytest.approx(model.predict(features))
    with pytest.raises(ErrbarError, match="Cannot calibrate on censored"):
        model.calibrate(features, CELLS)
    assert fit({"y": CELLS}, "--calibrate") == 1
    assert "Cannot calibrate on censored" in capsys.readouterr().err


def test_score_uses_the_event_column_of_training(fit, capsys):
    y, is_observed = np.minimum(Y, 1.2), Y <= 1.2
    assert fit({"y": y, "dead": is_observed}, "--event", "dead", "--likelihood", "lognormal") == 0
    dist = errbar.load("model").predict_dist(pd.DataFrame({"x": X}))
    expected = -np.where(is_observed, dist.log_prob(y), np.log(dist.sf(y))).mean()
    actual = score_table()
    assert actual["nll"] == pytest.approx(expected)
    assert actual["rmse"] is None

    pd.DataFrame({"x": X, "y": y, "status": is_observed}).to_csv("t.csv", index=False)
    assert score_table("--event", "status") == actual
    assert score_table()["rmse"] > 0
    assert "lacks the event column 'dead'" in capsys.readouterr().err


def test_counts_with_exposure_get_integer_intervals_and_exact_tails(fit, capsys):
    rng = np.random.default_rng(1)
    years = rng.choice([0.5, 5], len(X))
    columns = {"years": years, "y": rng.poisson(years * np.exp(X))}
    assert fit(columns, "--exposure", "years", "--likelihood", "poisson") == 0
    assert errbar.load("model").model_.describe_likelihood() in capsys.readouterr().err
    table = predict_table("--above", "0", "--above", "2.7")
    assert table["mean"].to_numpy() == pytest.approx(years * np.exp(X), rel=0.15)
    poisson = stats.poisson(table["mean"])
    assert table["p_above_0"].to_numpy() == pytest.approx(poisson.sf(0), abs=1e-4)
    assert table["p_above_2.7"].to_numpy() == pytest.approx(poisson.sf(2), abs=1e-4)
    assert np.array_equal(table[["lower", "upper"]].T, poisson.interval(0.9))
    assert score_table()["nll"] == pytest.approx(-poisson.logpmf(columns["y"]).mean(), rel=1e-4)


def test_predictions_stay_within_negative_bounds(fit):
    y = (Y - 2).clip(-1.5, 0)
    assert fit({"y": y}, "--bounds", "-1.5,0") == 0
    table = predict_table("--above", "0", "--above", "-1.5")
    assert (table["lower"].min(), table["upper"].max()) == (-1.5, 0)
    assert (table["p_above_0"] == 0).all()
    assert table["p_above_-1.5"].mean() == pytest.approx(np.mean(y > -1.5), abs=0.05)
