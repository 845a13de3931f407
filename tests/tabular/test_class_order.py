import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import get_scorer

import errbar
from errbar.cli import main

ORDER = ["low", "medium", "high"]
X = np.linspace(-1, 1, 90)[:, None]
LABELS = np.repeat(ORDER, 30)
ORDERED = pd.Series(pd.Categorical(LABELS, ["unused", *ORDER], ordered=True), name="risk")
ENUM = pl.Series("risk", LABELS, pl.Enum(ORDER))


def fit_classifier(y):
    return errbar.BayesianClassifier("map:epochs=40", hidden_layer_sizes=8, n_jobs=1).fit(X, y)


@pytest.mark.parametrize(
    "y",
    [ORDERED, ORDERED.array, ENUM, pd.Series(pd.arrays.ArrowExtensionArray(pa.array(ORDERED)))],
    ids=["series", "categorical", "enum", "arrow"],
)
def test_an_ordered_target_keeps_its_order(y, tmp_path):
    fit_classifier(y).save(tmp_path / "model.safetensors")
    model = errbar.load(tmp_path / "model.safetensors")
    assert model.classes_.tolist() == ORDER
    assert model.predict_proba([[-0.9], [0], [0.9]]).argmax(axis=1).tolist() == [0, 1, 2]


def test_a_copy_for_time_ordered_calibration_keeps_the_order():
    assert fit_classifier(ORDERED).model_.fit_copy(X, LABELS).targets.classes.tolist() == ORDER


def test_an_unordered_categorical_is_sorted(caplog):
    assert fit_classifier(ORDERED.cat.as_unordered()).classes_.tolist() == sorted(ORDER)
    assert not caplog.text


def test_the_warning_about_scorers_has_a_correct_remedy(caplog):
    expected = errbar.scores.nll(fit_classifier(ORDERED).predict_dist(X), ORDERED)
    assert "log_loss" in caplog.text
    assert "y.cat.codes" in caplog.text
    caplog.clear()
    codes = ORDERED.cat.codes
    assert -get_scorer("neg_log_loss")(fit_classifier(codes), X, codes) == pytest.approx(expected)
    assert not caplog.text


@pytest.mark.parametrize(
    "write",
    [
        pd.DataFrame({"x": X[:, 0], "risk": ORDERED}).to_parquet,
        pl.DataFrame({"x": X[:, 0], "risk": ENUM}).write_parquet,
    ],
    ids=["pandas", "polars"],
)
def test_the_command_writes_the_classes_in_order(write, tmp_path):
    data, model, out = (str(tmp_path / name) for name in ("a.parquet", "a.safetensors", "a.csv"))
    write(data)
    assert main(["fit", data, "--target", "risk", "--method", "map:epochs=5", "--out", model]) == 0
    assert main(["predict", model, data, "--out", out]) == 0
    assert pd.read_csv(out).filter(like="p_").columns.tolist() == [f"p_{name}" for name in ORDER]
