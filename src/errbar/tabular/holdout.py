"""Calibrating a table model without a separate calibration set."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.io.frames import TableLike, count_rows, take_rows
from errbar.predictive.base import fit_pooled_calibration
from errbar.tabular.dataset import Dataset
from errbar.tabular.duplicates import drop_duplicate_rows
from errbar.tabular.encoding import Encoding
from errbar.tabular.model import TableModel
from errbar.tabular.splits import TEST_FRACTION, Split, make_splits, make_time_ranks
from errbar.tabular.training_rows import select_training_rows

logger = logging.getLogger(__name__)

MIN_CALIBRATION_ROW_COUNT = 9
"""With fewer rows, no conformal 90% interval is finite."""
TIME_BLOCK_COUNT = 4


def calibrate_by_time(
    model: TableModel, X: TableLike, y: ArrayLike, times: ArrayLike, class_conditional: bool = False
) -> TableModel:
    """Calibrate `model`, which was fitted on all of `X` and `y`, by rolling-origin forecasts.

    The latest fifth of the rows by `times` is cut into blocks. A model is fitted on the rows
    before each block, and the calibration is fitted to the pooled predictions of the blocks.
    """
    ranks = make_time_ranks(times, count_rows(X))
    rows = select_training_rows(X, y, None, model.task, (), model.outliers, quiet=True)
    rows = drop_duplicate_rows(rows, model.weight_type, lambda: model.encoding, quiet=True)
    ranks = ranks[rows.indices]
    block_count = int(np.clip(len(np.unique(ranks)) - 1, 1, TIME_BLOCK_COUNT))
    rng = np.random.default_rng(model.seed)
    splits = make_splits(
        len(ranks), block_count, rng, test_fraction=TEST_FRACTION / block_count, times=ranks
    )
    held_out_count = sum(len(split.test) for split in splits)
    _check_calibration_row_count(held_out_count, len(ranks))
    forecasts = []
    for train, test in splits:
        earlier_model = model.fit_copy(take_rows(rows.X, train), rows.y[train])
        forecasts.append((earlier_model.predict_dist(take_rows(rows.X, test)), rows.y[test]))
    logger.info("Calibrated on forecasts of the latest %s rows.", f"{held_out_count:,}")
    return replace(model, calibration=fit_pooled_calibration(forecasts, class_conditional))


def split_for_calibration(data: Dataset, weight_type: str, seed: int) -> Split:
    """Hold out a fifth of the rows, by group or class, after removing any duplicates."""
    rows = select_training_rows(data.features, data.target, None, data.task, (), "keep", quiet=True)
    roles = {"numeric": data.numeric, "categorical": data.label_rules}
    rows = drop_duplicate_rows(rows, weight_type, lambda: Encoding.fit(rows.X, **roles, quiet=True))
    split = make_splits(
        len(rows.y),
        1,
        np.random.default_rng(seed),
        classes=rows.y if data.task == "classification" else None,
        groups=None if data.groups is None else data.groups[rows.indices],
    )[0]
    _check_calibration_row_count(len(split.test), len(rows.y))
    return Split(rows.indices[split.train], rows.indices[split.test])


def reject_censoring(censoring: ArrayLike | None) -> None:
    """Raise if the calibration rows have `censoring` codes."""
    if censoring is not None:
        raise ErrbarError(
            "Cannot calibrate on censored targets: a conformal interval needs every true value, "
            "and omitting the censored rows would bias it. Use the model without calibration."
        )


def _check_calibration_row_count(held_out_count: int, row_count: int) -> None:
    if held_out_count < MIN_CALIBRATION_ROW_COUNT:
        raise ErrbarError(
            f"Too few rows to calibrate: {held_out_count} of {row_count} would be held "
            f"out, and at least {MIN_CALIBRATION_ROW_COUNT} are needed."
        )
