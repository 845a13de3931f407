"""The ranking table as formatted strings, shared by the terminal and the HTML report."""

import math
from typing import NamedTuple

import pandas as pd

from errbar.evaluation.ranking import rank_methods
from errbar.evaluation.results import Results

NOMINAL_COVERAGE = 0.9
MAX_DIGIT_COUNT = 8


class RankingCell(NamedTuple):
    """A formatted mean score. `standard_error` is empty where it is undefined."""

    value: str
    standard_error: str
    is_best: bool


class RankingRow(NamedTuple):
    """One method. `cells` holds the scores and "nll_gap"; `failure` is an error message or ""."""

    rank: str
    method: str
    cells: dict[str, RankingCell]
    is_tied: bool
    has_own_architecture: bool
    failure: str


def format_ranking_rows(results: Results) -> list[RankingRow]:
    """Return one row per method in `results`, in order of increasing NLL."""
    ranking = rank_methods(results)
    columns = {name: _format_column(ranking, name) for name in [*results.score_names, "nll_gap"]}
    return [
        RankingRow(
            rank=str(index + 1) if pd.isna(failure) else "–",
            method=method,
            cells={name: cells[index] for name, cells in columns.items()},
            is_tied=bool(ranking["tied"].iloc[index]),
            has_own_architecture=method in results.settings["own_architecture"],
            failure="" if pd.isna(failure) else failure,
        )
        for index, (method, failure) in enumerate(ranking["error"].items())
    ]


def _format_column(ranking: pd.DataFrame, score: str) -> list[RankingCell]:
    """Format `score` to a common precision; coverage and accuracy become percentages."""
    means, errors = ranking[score], ranking[f"{score}_se"]
    loss = {"accuracy": -means, "coverage": (means - NOMINAL_COVERAGE).abs()}.get(score, means)
    unit, decimals = "", 3
    if score in ("coverage", "accuracy"):
        means, errors, unit, decimals = 100 * means, 100 * errors, "%", 1
    elif score == "seconds":
        decimals = 2
    elif score in ("rmse", "crps") and 0 < means.min() < math.inf:
        decimals = max(0, 2 - math.floor(math.log10(means.min())))
    texts = means.map(lambda mean: format_number(mean, decimals) + unit)
    best = set(texts[loss == loss.min()])
    return [
        RankingCell(text, "" if pd.isna(error) else format_number(error, decimals), text in best)
        for text, error in zip(texts, errors, strict=True)
    ]


def format_number(value: float, decimals: int) -> str:
    """Use scientific notation where fixed point would exceed `MAX_DIGIT_COUNT` digits."""
    if decimals >= MAX_DIGIT_COUNT or abs(value) >= 10 ** (MAX_DIGIT_COUNT - decimals):
        return f"{value:.2e}"
    return f"{value:,.{decimals}f}"
