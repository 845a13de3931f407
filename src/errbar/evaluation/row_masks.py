"""The rows of a table that a comparison trains on and scores: no duplicates or dropped outliers."""

import logging

import numpy as np
import pandas as pd

from errbar.evaluation.problem import Problem
from errbar.io.frames import get_row_labels
from errbar.tabular import training_rows
from errbar.tabular.duplicates import drop_duplicate_rows
from errbar.tabular.encoding import Encoding
from errbar.tabular.outliers import CLIPPING_NOTE, ColumnOutliers, mask_inliers, warn_input_outliers
from errbar.tabular.targets import get_target_names

MAX_DUPLICATE_CHECK_ROW_COUNT = 50_000

logger = logging.getLogger(__name__)


def build_row_masks(
    problem: Problem,
    encoding: Encoding,
    clipped: list[ColumnOutliers],
    outliers: str,
    weight_type: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the rows to train on and to score, given the `clipped` outlier inputs.

    Duplicates are removed from every split, or a test row could be a copy of a training row.
    """
    training_rows.validate_choice("weight_type", weight_type, training_rows.WEIGHT_TYPES)
    X, y, names = problem.X, problem.y, get_target_names(problem.original_y)
    rows = training_rows.select_training_rows(
        X, y, None, problem.task, names, outliers, censoring=problem.censoring
    )
    rows = drop_duplicate_rows(rows, weight_type, lambda: encoding)
    if problem.split_by == "random":
        _warn_of_duplicates(rows)
    labels = get_row_labels(X)
    warn_input_outliers(clipped, labels, f"{CLIPPING_NOTE}, and its row is not scored")
    is_trained = np.isin(np.arange(len(labels)), rows.indices)
    return is_trained, is_trained & mask_inliers(clipped, len(labels))


def _warn_of_duplicates(rows: training_rows.TrainingRows) -> None:
    """Warn if over 10% of the retained `rows` are duplicates although a column is continuous."""
    sample = pd.DataFrame(rows.X).head(MAX_DUPLICATE_CHECK_ROW_COUNT).reset_index(drop=True)
    sample = pd.concat([sample, pd.DataFrame(rows.y[: len(sample)])], axis=1, ignore_index=True)
    is_copy = sample.astype(dict.fromkeys(sample.select_dtypes(object, "str"), str)).duplicated()
    originals = sample[~is_copy].select_dtypes("float")
    if is_copy.mean() > 0.1 and (originals.nunique() > len(originals) / 2).any():
        logger.warning(
            "%.0f%% of the rows repeat another row. A random split then tests on copies of its "
            "training rows, which makes the scores optimistic; remove them, or pass groups.",
            100 * is_copy.mean(),
        )
