"""The OOD detection experiment: how well epistemic uncertainty separates OOD from test rows."""

from typing import Any

import numpy as np

from errbar.evaluation import diagnostics
from errbar.evaluation.ood_regions import OodRegion
from errbar.evaluation.predictors import Predictor
from errbar.evaluation.problem import select_rows
from errbar.evaluation.trial import MAX_EVALUATED_ROW_COUNT, Trial, TrialResult
from errbar.tabular.splits import Split
from errbar.utils.batching import count_rows

MIN_REGION_ROW_COUNT = 3


def evaluate_ood_inputs(trial: Trial, predictor: Predictor, result: TrialResult) -> None:
    """Measure the detection of a subset of the user's OOD inputs, which have no targets."""
    X = trial.problem.ood_inputs
    rows = trial.sample_rows(np.arange(count_rows(X)), MAX_EVALUATED_ROW_COUNT)
    split = Split(trial.split.train, trial.evaluated_rows)
    _evaluate_ood(trial, predictor, split, select_rows(X, rows), None, result)


def evaluate_ood_region(trial: Trial, region: OodRegion, result: TrialResult) -> None:
    """Fit without the rows of `region`, and measure how well they are detected."""
    train, test = (rows[~region.mask[rows]] for rows in trial.split)
    ood_rows = trial.split.test[region.mask[trial.split.test]]
    # No row of the region is trained on, but only test rows respect a split by group or time.
    if trial.problem.split_by == "random" or len(ood_rows) < MIN_REGION_ROW_COUNT:
        ood_rows = np.flatnonzero(region.mask)
    if min(len(test), len(ood_rows), len(train) // 2) < MIN_REGION_ROW_COUNT:
        return
    predictor = trial.draw_members(trial.candidate.fit(trial.problem, train, trial.seed))
    test, ood_rows = (trial.sample_rows(rows, MAX_EVALUATED_ROW_COUNT) for rows in (test, ood_rows))
    ood_x = select_rows(trial.problem.X, ood_rows)
    _evaluate_ood(trial, predictor, Split(train, test), ood_x, ood_rows, result)


def _evaluate_ood(
    trial: Trial,
    predictor: Predictor,
    split: Split,
    ood_x: Any,
    ood_rows: np.ndarray | None,
    result: TrialResult,
) -> None:
    """Compare the uncertainty of `ood_x`, the table's `ood_rows` if any, with `split.test`'s."""
    # OOD inflation is omitted: it would flag rows outside the training range for every method.
    inputs = trial.encode_rows(predictor, split.test), predictor.encode_inputs(ood_x)
    test_dist, ood_dist = (predictor.predict(each._replace(ood=None)) for each in inputs)
    kind = {"kind": trial.region.kind if trial.region else "given"}
    record = {
        "coverage": np.nan if ood_rows is None else trial.compute_coverage(ood_dist, ood_rows),
        "seen_coverage": trial.compute_coverage(test_dist, split.test),
        "feature": trial.region and trial.region.feature,
    }
    if not predictor.has_posterior:
        result.add_records("ood", kind | {"auroc": np.nan, "epistemic_ratio": np.nan} | record)
        result.record_skip("OOD detection")
        return
    epistemic = [diagnostics.compute_epistemic_uncertainty(dist) for dist in (test_dist, ood_dist)]
    result.add_records("ood", kind | diagnostics.score_ood_detection(*epistemic) | record)

    train_x = trial.encode_train_subset(predictor, split.train).x
    if (stds := predictor.compute_input_stds(train_x)) is not None:
        scale = np.where(stds > 0, stds, 1)
        x, train_x = np.concatenate([each.x for each in inputs]) / scale, train_x / scale
        records = diagnostics.build_distance_records(x, train_x, np.hstack(epistemic))
        result.add_records("distance", *(kind | record for record in records))
