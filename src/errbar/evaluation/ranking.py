"""Ranking candidates by NLL, with corrected resampled t tests and a calibration rating."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from errbar.evaluation.results import Results

CONFIDENCE_LEVEL = 0.95
NEGLIGIBLE_NLL_GAP = 0.02  # nats per row
COVERAGE_TOLERANCE = 0.05
CALIBRATION_TOLERANCE = 0.03
MIN_TEST_ROW_COUNT = 50
# Mean |observed − nominal| of a perfect predictor on n rows is √(π/32n): that of a Brownian bridge.
CALIBRATION_NOISE = np.sqrt(np.pi / 32)


def rank_methods(results: Results) -> pd.DataFrame:
    """Return a row per method, by increasing NLL. One that failed on any split is last, unscored.

    Each score has its mean over splits and a standard error, `<score>_se`. `nll_gap` is the
    difference from the best method and `nll_gap_se` its corrected standard error. `tied` is True if
    that difference is not significant in a paired t test, or is at most `NEGLIGIBLE_NLL_GAP`.
    """
    scores = results.scores.reindex(columns=["method", "split", *results.score_names, "error"])
    errors = scores.groupby("method")["error"].first().dropna()
    scores = scores[~scores["method"].isin(errors.index)]
    table = pd.DataFrame(index=pd.Index(results.methods, name="method"))
    by_method = scores.groupby("method")
    for name in results.score_names:
        table[name], table[f"{name}_se"] = by_method[name].mean(), by_method[name].sem()
    table["error"] = errors.astype(object)
    table = table.sort_values("nll", kind="stable")

    nll = scores.pivot(index="split", columns="method", values="nll").reindex(columns=table.index)
    table["nll_gap"], table["nll_gap_se"], table["tied"] = compare_with_first(nll, results)
    table["calibration"] = _classify_calibration(table, results).where(table["error"].isna())
    return table


def compare_with_first(nll: pd.DataFrame, results: Results) -> tuple[pd.Series, ...]:
    """Return `nll_gap`, `nll_gap_se` and `tied` for `nll` (splits, methods), best method first."""
    gaps = nll.sub(nll.iloc[:, 0], axis=0)
    with np.errstate(invalid="ignore"):  # An infinite NLL has no standard error.
        mean, error = gaps.mean(), _compute_gap_errors(gaps, results)
    margin = stdtrit(len(gaps) - 1, (1 + CONFIDENCE_LEVEL) / 2) * error
    return mean, error, mean <= margin.fillna(0).clip(lower=NEGLIGIBLE_NLL_GAP)


def _compute_gap_errors(gaps: pd.DataFrame, results: Results) -> pd.Series:
    """Return the standard error of each column's mean over the J splits that are its rows.

    Overlapping training rows correlate the splits, so the variance of the mean is not s²/J but
    about s²·(1/J + test rows / training rows) (Nadeau and Bengio, 2003). The folds of a held-out
    evaluation involve no training, and are independent.
    """
    is_held_out, sizes = results.settings["split_by"] == "held-out", results.splits
    ratio = 0.0 if is_held_out else sizes["test_rows"].sum() / sizes["train_rows"].sum()
    return gaps.sem() * np.sqrt(1 + len(gaps) * ratio)


def _classify_calibration(table: pd.DataFrame, results: Results) -> pd.Series:
    """Return good, overconfident, underconfident or poor; unclear if test rows are too few."""
    row_counts = results.splits["test_rows"]
    noise = CALIBRATION_NOISE * (row_counts**-0.5).mean()
    tolerance = max(COVERAGE_TOLERANCE, 2 * np.sqrt(0.9 * 0.1 / row_counts.sum()))
    excess = table["coverage"] - 0.9
    # A set of classes or point masses cannot have exactly 90%, so overcoverage is accepted.
    is_discrete = results.has_classes or results.is_binned
    is_wide = (excess > tolerance) & (not is_discrete)
    is_poor = table["calibration_error"] > noise + CALIBRATION_TOLERANCE
    deviation = -excess if is_discrete else excess.abs()
    is_unclear = (deviation > COVERAGE_TOLERANCE) | (row_counts.sum() < MIN_TEST_ROW_COUNT)
    conditions = [excess < -tolerance, is_wide, is_poor, is_unclear]
    ratings = np.select(conditions, ["overconfident", "underconfident", "poor", "unclear"], "good")
    return pd.Series(ratings, table.index)
