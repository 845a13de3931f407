import io

import numpy as np
import pandas as pd
import pytest
from scipy import special

import errbar
from errbar.cli import main
from errbar.likelihoods.categorical import Categorical
from errbar.predictive.base import fit_calibration
from errbar.predictive.chunks import OutputChunks, Outputs


def make_predictive(logits):
    outputs = Outputs(np.array(logits, float)[None], np.zeros((1, 0)))
    return Categorical(class_count=len(logits[0])).build_predictive(
        OutputChunks.from_outputs(outputs)
    )


def sample_rows(rng, row_count):
    """Return an overconfident distribution over three classes, the last one rare, and labels."""
    logits = rng.normal(size=(row_count, 3)) + np.array([0, 0, -2.5])
    y = (rng.random((row_count, 1)) > special.softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)
    return make_predictive(3 * logits), y


def test_uncalibrated_set_is_the_smallest_that_reaches_the_level():
    dist = make_predictive(np.log([[0.1, 0.6, 0.3], [0.25, 0.25, 0.5], [0.95, 0.03, 0.02]]))
    assert dist.predict_set(0.7).astype(int).tolist() == [[0, 1, 1], [1, 1, 1], [1, 0, 0]]
    np.testing.assert_allclose(dist.level_of([0, 1, 7]), [0.9, 0.5, 1])


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_conformal_sets_cover_all_rows_or_every_class_over_repeated_splits(level):
    rng, coverages = np.random.default_rng(0), {False: [], True: []}
    for _ in range(30):
        held_out, (dist, y) = sample_rows(rng, 800), sample_rows(rng, 1500)
        for class_conditional, results in coverages.items():
            calibrated = dist.with_calibration(fit_calibration(*held_out, class_conditional))
            is_covered = calibrated.predict_set(level)[np.arange(len(y)), y]
            assert errbar.scores.coverage(calibrated, y, level) == pytest.approx(is_covered.mean())
            results.append([is_covered.mean(), *(is_covered[y == i].mean() for i in range(3))])
    marginal, conditional = np.mean(coverages[False], axis=0), np.mean(coverages[True], axis=0)
    assert marginal[0] == pytest.approx(level, abs=0.01)
    assert marginal[3] < level - 0.2
    assert np.all((conditional > level - 0.015) & (conditional < level + 0.04))


def test_class_with_too_few_calibration_rows_is_in_every_set():
    dist, y = sample_rows(np.random.default_rng(0), 100)
    y[:] = np.append([2] * 8, np.minimum(y[8:], 1))
    sets = dist.with_calibration(fit_calibration(dist, y, True)).predict_set(0.9)
    assert sets.all(axis=0).tolist() == [False, False, True]


def test_command_writes_the_sets_of_the_saved_model(tmp_path, capsys):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400)})
    frame["y"] = np.where(frame["x"] + rng.normal(size=400) > 1.5, "rare", "common")
    table, model = str(tmp_path / "table.csv"), str(tmp_path / "model")
    frame.to_csv(table, index=False)
    options = [
        "--target",
        "y",
        "--method",
        "map:epochs=30",
        "--jobs",
        "1",
        "--class-conditional",
        "--out",
    ]
    assert main(["fit", table, *options, model]) == 0
    assert main(["predict", model, table, "--level", "0.9"]) == 0
    label_sets = pd.read_csv(io.StringIO(capsys.readouterr().out))["label_set"].fillna("")
    expected = errbar.load(model).predict_dist(frame).predict_set(0.9)
    np.testing.assert_array_equal(label_sets.str.contains("rare"), expected[:, 1])
    assert "common; rare" in set(label_sets)
    assert expected[frame["y"] == "rare", 1].mean() > 0.8


def test_regressor_rejects_class_conditional_calibration():
    X = np.random.default_rng(0).normal(size=(30, 1))
    model = errbar.BayesianRegressor("map:epochs=5").fit(X, X[:, 0])
    with pytest.raises(errbar.ErrbarError, match="class_conditional"):
        model.calibrate(X, X[:, 0], class_conditional=True)
