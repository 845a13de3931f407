"""Exact targets that stand in for censored ones, so that the closed-form members can be fitted."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from errbar.core.data import ArrayData
from errbar.training.tobit import fit_tobit

MAX_COLUMN_COUNT, MIN_ROWS_PER_COLUMN = 100, 5


class Censoring(NamedTuple):
    """How the observed targets differ from those that a member was fitted on.

    Attributes:
        offsets: The observed limit minus the fitted value, (rows, targets).
        codes: The censoring codes, (rows, targets).
    """

    offsets: np.ndarray
    codes: np.ndarray


def complete_rows(
    rows: ArrayData, validation_rows: np.ndarray, is_linear: bool, rng: np.random.Generator
) -> tuple[ArrayData, Censoring]:
    """Return `rows` with exact targets and no codes, and the `Censoring` of `validation_rows`.

    A censored target is drawn from a linear Tobit model. For a member that is not linear, a limit
    that all such rows share stays as it is: the function is then flat there, and linear draws
    would only add noise. Stacking scores every member by the censored likelihood.
    """
    limits, codes = np.hsplit(rows.y.astype(float), 2)
    y = limits.copy()
    for values, column_codes in zip(y.T, codes.T, strict=True):
        is_shared = all(len(np.unique(values[column_codes == code])) < 2 for code in (-1, 1))
        if column_codes.any() and (is_linear or not is_shared):
            values[:] = _impute_targets(rows, values, column_codes, rng)
    censoring = Censoring((limits - y)[validation_rows], codes[validation_rows])
    return replace(rows, y=y.astype(rows.y.dtype)), censoring


def _impute_targets(
    rows: ArrayData, y: np.ndarray, codes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `y` with its censored values drawn from a linear Tobit model."""
    from scipy.special import log_ndtr, ndtri_exp  # Slow to import, and seldom needed.

    count = min(len(y) // MIN_ROWS_PER_COLUMN, MAX_COLUMN_COUNT)
    columns = np.argsort(-abs((y - y.mean() + codes - codes.mean()) @ rows.x))[:count]
    mean, std = fit_tobit(rows.x[:, columns], y, codes, rows.weight)
    tails = log_ndtr(codes * (mean - y) / std) + np.log1p(-rng.random(len(y)))
    return np.where(codes == 0, y, mean - codes * std * ndtri_exp(np.minimum(tails, -1e-12)))
