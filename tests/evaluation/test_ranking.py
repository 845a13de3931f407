import numpy as np
import pandas as pd
import pytest
from scipy import stats

from errbar import Comparison
from errbar.evaluation.ranking import compare_with_first
from errbar.tabular.splits import make_splits

SPLIT_EFFECTS = np.array([0.0, 0.9, -0.6, 0.4, -0.7])  # Common to all methods.
RESIDUALS = np.array([0.1, -0.1, 0.05, -0.05, 0.0])


def build_comparison(nll, coverage=0.9, calibration_error=0.02, rows=200, split_by="random"):
    records = [
        {"method": method, "split": split, "nll": value}
        for method, values in nll.items()
        for split, value in enumerate(values)
    ]
    scores = pd.DataFrame(records).assign(
        rmse=1.0, crps=0.5, calibration_error=calibration_error, coverage=coverage, brier=0.1
    )
    splits = pd.DataFrame(
        {"split": scores["split"].unique(), "train_rows": 4 * rows, "test_rows": rows}
    )
    settings = {"task": "regression", "own_architecture": [], "split_by": split_by}
    return Comparison(methods=tuple(nll), settings=settings, scores=scores, splits=splits)


def test_paired_standard_error_excludes_split_effects():
    nll = {"worse": SPLIT_EFFECTS + 0.2 + RESIDUALS, "better": SPLIT_EFFECTS}
    result = build_comparison(nll, split_by="held-out")
    worse = result.ranking.loc["worse"]
    assert list(result.ranking.index) == ["better", "worse"]
    assert worse["nll_se"] == pytest.approx(stats.sem(nll["worse"]))
    assert worse["nll_gap"] / worse["nll_gap_se"] == pytest.approx(
        stats.ttest_rel(*nll.values())[0]
    )
    assert worse["nll_se"] > worse["nll_gap"]
    assert result.verdict.startswith("better predicts best")


@pytest.mark.parametrize(("gap", "is_tied"), [(0.03, True), (0.14, True), (0.15, False)])
def test_tied_matches_corrected_t_test(gap, is_tied):
    # s = 0.0791, so the critical gap is 2.776 · s · √(1/5 + 1/4) = 0.147; uncorrected, it is 0.098.
    result = build_comparison({"a": SPLIT_EFFECTS, "b": SPLIT_EFFECTS + gap + RESIDUALS})
    assert result.ranking.loc["b", "tied"] == is_tied == ("a and b are tied" in result.verdict)


def simulate_equal_learners(rng, split_count, row_count=50, input_count=10):
    """Return the NLLs of least squares on each of two exchangeable sets of inputs."""
    X = rng.standard_normal((2, row_count, input_count))
    y, nll = X[:, :, 0].sum(axis=0) + rng.standard_normal(row_count), {"a": [], "b": []}
    for train, test in make_splits(row_count, split_count, rng):
        for values, inputs in zip(nll.values(), X, strict=True):
            weights = np.linalg.lstsq(inputs[train], y[train])[0]
            values.append(np.mean((y[test] - inputs[test] @ weights) ** 2) / 2)
    return nll


@pytest.mark.parametrize(("split_count", "min_uncorrected_rate"), [(5, 0.07), (20, 0.3)])
def test_false_winner_rate_is_near_five_percent(split_count, min_uncorrected_rate):
    rng = np.random.default_rng(0)
    runs = [simulate_equal_learners(rng, split_count) for _ in range(200)]
    results = build_comparison(runs[0], rows=10)
    ranked = [pd.DataFrame(np.transpose(sorted(nll.values(), key=np.mean))) for nll in runs]
    rate = np.mean([not compare_with_first(nll, results)[2].all() for nll in ranked])
    uncorrected_rate = np.mean([stats.ttest_rel(*nll.values()).pvalue < 0.05 for nll in runs])
    assert 0.02 <= rate <= 0.09
    assert uncorrected_rate > min_uncorrected_rate


def test_single_split_gives_no_significant_ranking():
    assert "one split cannot show" in build_comparison({"a": [1.0], "b": [2.0]}).verdict


def test_calibration_is_inconclusive_with_few_rows():
    verdict = build_comparison({"a": SPLIT_EFFECTS}, coverage=0.8, rows=4).verdict
    assert "inconclusive" in verdict
    assert "well calibrated" not in verdict


def test_an_infinite_nll_ranks_last():
    result = build_comparison({"infinite": [1.0, np.inf], "finite": [3.0, 3.1]})
    assert list(result.ranking["tied"].items()) == [("finite", True), ("infinite", False)]
    assert "nan" not in result.verdict


@pytest.mark.parametrize(
    ("coverage", "error", "expected"),
    [
        (0.6, 0.2, "a is overconfident"),
        (0.99, 0.1, "a is underconfident"),
        (0.9, 0.1, "a is poorly calibrated"),
        (0.88, 0.03, "a is well calibrated"),
    ],
)
def test_verdict_reports_calibration_rating(coverage, error, expected):
    verdict = build_comparison({"a": SPLIT_EFFECTS}, coverage, error).verdict
    assert expected in verdict
    assert ("No method is well calibrated" in verdict) == ("well" not in expected)
