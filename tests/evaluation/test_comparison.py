import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats
from sklearn import metrics

import errbar
from errbar.evaluation import candidates, experiments, trial
from errbar.tabular.model import TableModel

METHODS = ["pbp:epochs=10", "laplace:epochs=60", "pvi:epochs=60"]
REGRESSION_SCORES = ["rmse", "nll", "crps", "calibration_error", "coverage", "brier", "seconds"]
CLASSIFICATION_SCORES = ["accuracy", "nll", "calibration_error", "coverage", "brier", "seconds"]


def make_table(row_count=150):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((row_count, 3)), columns=["weak", "strong", "irrelevant"])
    X["site"] = rng.choice(["north", "south"], row_count)
    y = 100 + 10 * X["strong"] + 4 * X["weak"] + 2 * rng.standard_normal(row_count)
    return X, y.rename("yield")


def compare(X, y, methods=METHODS, **options):
    return errbar.compare(X, y, methods, **{"splits": 2, "hidden_layer_sizes": 16} | options)


def drop_timing(frame):
    return frame.drop(columns=[name for name in frame if name.endswith("seconds")])


@pytest.fixture(scope="module")
def study():
    return compare(*make_table(), n_jobs=1)


@pytest.fixture
def fits(monkeypatch):
    """The training rows and the model of each fit."""
    recorded, fit = [], TableModel.fit

    def record_fit(X, y, **options):
        recorded.append((X.index, fit(X, y, **options)))
        return recorded[-1][1]

    monkeypatch.setattr(TableModel, "fit", record_fit)
    return recorded


def test_tables_have_documented_columns(study):
    for name, columns in {
        "scores": REGRESSION_SCORES,
        "ensemble_size": ["members", *REGRESSION_SCORES, "epistemic"],
        "shift": ["severity", *REGRESSION_SCORES, "epistemic"],
        "ood": ["kind", "auroc", "epistemic_ratio", "coverage", "seen_coverage", "feature"],
        "attack": ["attack", "epsilon", *REGRESSION_SCORES, "epistemic"],
    }.items():
        frame = getattr(study, name)
        assert list(frame) == ["method", "split", *columns]
        assert list(frame["method"].unique()) == METHODS
        assert frame.notna().all().all()
    assert list(study.shift["severity"].unique()) == [0, 1, 3, 5, 10]
    assert list(study.attack["attack"].unique()) == ["transfer", "fgsm", "pgd"]
    assert list(study.ensemble_size["members"].agg(["min", "max"])) == [1, 100]
    assert study.failures.empty


def test_unperturbed_scores_equal_test_scores(study):
    expected = drop_timing(study.scores)
    for frame in (study.shift.query("severity == 0"), study.attack.query("epsilon == 0")):
        actual = frame[expected.columns].drop_duplicates().reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, expected)


def test_study_detects_shift_attacks_ood_rows_and_ensemble_gain(study):
    for frame, by in ((study.shift, "severity"), (study.attack, "epsilon")):
        means = frame.groupby(["method", by])["rmse"].mean().unstack()
        assert (means.diff(axis=1).iloc[:, 1:] > 0).all().all()
    assert list(study.ood["feature"].unique()) == ["strong", "weak"]
    laplace = study.ood.query("kind == 'tail' and method == @METHODS[1]")
    assert laplace["auroc"].mean() > 0.7
    assert laplace["epistemic_ratio"].min() > 1
    nll = study.ensemble_size.groupby("members")["nll"].mean()
    assert nll[100] < nll[1]


def test_results_depend_neither_on_the_workers_nor_on_the_other_methods(study):
    alone = compare(*make_table(), METHODS[2:], n_jobs=2)
    for name, frame in alone.tables().items():
        if "method" in frame:
            expected = getattr(study, name).query("method == @METHODS[2]").reset_index(drop=True)
            pd.testing.assert_frame_equal(
                drop_timing(frame), drop_timing(expected), check_exact=True
            )


def test_transfer_attack_is_fgsm_against_deterministic_baseline():
    attack = drop_timing(compare(*make_table(60), ["map", METHODS[1]], splits=1).attack)
    by = {key: rows["rmse"].tolist() for key, rows in attack.groupby(["method", "attack"])}
    assert by["map", "transfer"] == by["map", "fgsm"]
    assert by[METHODS[1], "transfer"] != by[METHODS[1], "fgsm"]


def test_regression_scores_match_independent_implementation(fits):
    X, y = make_table()
    actual = compare(X, y, METHODS[1], splits=1, study=False).scores.iloc[0]
    ((train, model),) = fits
    dist, true = model.predict_dist(X.drop(train)), y.drop(train).to_numpy()
    normal, median = stats.norm(dist.mean, dist.std), y[train].median()
    levels = np.arange(1, 20) / 20
    covered = [np.mean(abs(true - dist.mean) < normal.interval(p)[1] - dist.mean) for p in levels]
    assert actual[REGRESSION_SCORES[:-1]].to_dict() == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(true, dist.mean),
            "nll": -normal.logpdf(true).mean(),
            "crps": scoringrules.crps_normal(true, dist.mean, dist.std).mean(),
            "calibration_error": np.abs(covered - levels).mean(),
            "coverage": covered[17],
            "brier": metrics.brier_score_loss(true > median, normal.sf(median)),
        },
        rel=1e-5,
    )


def test_classification_study_matches_scikit_learn_scores(fits):
    X, y = make_table()
    labels = pd.cut(y, [0, 95, 105, 200], labels=["low", "middle", "top"]).astype(str)
    result = compare(X, labels, METHODS[1], splits=1, n_jobs=1)
    train, model = next(fit for fit in fits if fit[1].method.name == "laplace")
    dist, true = model.predict_dist(X.drop(train)), labels.drop(train)
    assert list(result.scores) == ["method", "split", *CLASSIFICATION_SCORES]
    assert result.scores["nll"][0] == pytest.approx(metrics.log_loss(true, dist.probs))
    assert result.scores["accuracy"][0] == metrics.accuracy_score(true, dist.label)
    assert result.reliability["rows"].sum() == len(true)
    assert result.attack.query("epsilon == 1")["accuracy"].max() < 0.5
    assert set(result.ood["kind"]) == {"tail", "gap"}


def test_ood_regions_are_excluded_from_training(fits):
    X, y = make_table()
    compare(X, y, "map", splits=1, ood_feature="irrelevant", n_jobs=1)
    _, tail, gap = (X["irrelevant"].rank(pct=True)[train] for train, _ in fits)
    assert tail.max() <= 0.8
    assert not gap.between(0.34, 0.66).any()


def test_single_member_has_no_epistemic_uncertainty():
    result = compare(*make_table(), METHODS[1], splits=1, members=1)
    assert (result.shift["epistemic"] < 1e-9).all()
    assert (result.ood["auroc"] == 0.5).all()


def test_splits_respect_groups_and_times(fits):
    X, y = make_table()
    compare(X, y, METHODS[0], study=False, times=-X.index, n_jobs=1)
    assert [train.min() for train, _ in fits] == [60, 30]
    compare(X, y, METHODS[0], study=False, groups=X.index // 10, n_jobs=1)
    assert set((fits[-1][0] // 10).value_counts()) == {10}


def test_multiple_targets_report_predictions_of_first():
    X, y = make_table()
    result = compare(X, pd.DataFrame({"a": y, "b": X["weak"] / 100}), METHODS[1], splits=1)
    assert result.failures.empty
    assert result.predictions["true"].min() > 50


def test_evaluated_subset_size_is_bounded(monkeypatch):
    sizes, score = [], trial.scores.score
    monkeypatch.setattr(
        trial.scores, "score", lambda d, y, **k: sizes.append(len(y)) or score(d, y)
    )
    result = compare(*make_table(4000), "pbp:epochs=1", splits=1, hidden_layer_sizes=2)
    assert set(sizes) == {800, trial.MAX_EVALUATED_ROW_COUNT}
    assert len(result.predictions) == experiments.MAX_PLOTTED_ROW_COUNT


def test_auto_keeps_its_own_architecture_and_is_marked(fits):
    result = compare(*make_table(60), ["map", "auto:effort=0.05"], splits=1, study=False, n_jobs=1)
    assert [model.config.hidden_layer_sizes for _, model in fits] == [(16,), None]
    assert "auto:effort=0.05*" in result._repr_html_()


@dataclass(frozen=True, kw_only=True)
class FailingMethod(errbar.MAP):
    def fit(self, *arguments):
        raise ZeroDivisionError("test failure")


def test_failure_is_recorded_and_other_candidates_finish(tmp_path):
    result = compare(*make_table(), {"broken": FailingMethod(), "working": METHODS[0]}, study=False)
    assert list(result.ranking.index) == ["working", "broken"]
    assert "broken failed on split 0 (fit): ZeroDivisionError: test failure" in result.verdict
    result.to_json(tmp_path / "scores.json")
    broken, _, working, _ = json.loads((tmp_path / "scores.json").read_text())["scores"]
    assert (broken["nll"], broken["error"]) == (None, "ZeroDivisionError: test failure")
    assert working["nll"] > 0
    assert working["error"] is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["oracle"]}, "Unknown method"),
        ({"methods": ["map", "map"]}, "listed twice"),
        ({"methods": []}, "at least one"),
        ({"y": np.arange(7.0)}, "shape"),
        ({"y": np.full(150, np.inf)}, "infinite"),
        ({"y": np.r_[np.nan, np.arange(149)]}, "missing"),
        ({"X": np.eye(4), "y": np.arange(4.0)}, "few rows"),
        ({"splits": 0}, "splits"),
        ({"members": 0}, "members"),
        ({"task": "ranking"}, "task"),
        ({"hidden_layer_sizes": (0,)}, "Layer sizes"),
        ({"likelihood": "cauchy", "methods": ["map", "pvi"]}, "Unknown likelihood"),
        ({"ood_feature": "site"}, "not a numeric input"),
        ({"ood_feature": "absent"}, "no column"),
    ],
)
def test_invalid_argument_raises(options, cause):
    X, y = make_table()
    with pytest.raises(errbar.ErrbarError, match=cause):
        compare(**{"X": X, "y": y} | options)


def test_auto_gets_column_roles_but_not_architecture():
    roles = {
        "categorical": ["site"],
        "numeric": ["store_id"],
        "drop": ["irrelevant"],
        "weight_type": "frequency",
    }
    architecture = {"hidden_layer_sizes": (8,)}
    auto = candidates.create_candidate("auto", errbar.Auto(), None, roles, architecture, 0)
    assert auto.options == roles


def test_unseen_accepts_nested_lists():
    X, y = make_table(60)
    X = X.drop(columns="site").to_numpy()
    result = compare(X, y, METHODS[1], splits=1, unseen=(X + 20).tolist())
    assert result.ood.query("kind == 'given'")["auroc"].item() > 0.9
