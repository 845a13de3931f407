"""The results of a comparison, as tidy tables."""

import json
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from errbar.predictive.censored_scores import UNDEFINED_SCORES
from errbar.utils.files import PathLike, write_atomically

SCORE_TITLES = {
    "rmse": "RMSE",
    "accuracy": "Accuracy",
    "nll": "NLL",
    "crps": "CRPS",
    "calibration_error": "Calibration error",
    "coverage": "90% coverage",
    "brier": "Brier score",
    "seconds": "Seconds",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    """The tables of a comparison. Its subclass `errbar.Comparison` documents each of them."""

    methods: tuple[str, ...]
    settings: dict[str, Any]
    splits: pd.DataFrame = field(default_factory=pd.DataFrame)
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    timing: pd.DataFrame = field(default_factory=pd.DataFrame)
    calibration: pd.DataFrame = field(default_factory=pd.DataFrame)
    pit: pd.DataFrame = field(default_factory=pd.DataFrame)
    predictions: pd.DataFrame = field(default_factory=pd.DataFrame)
    reliability: pd.DataFrame = field(default_factory=pd.DataFrame)
    ensemble_size: pd.DataFrame = field(default_factory=pd.DataFrame)
    shift: pd.DataFrame = field(default_factory=pd.DataFrame)
    ood: pd.DataFrame = field(default_factory=pd.DataFrame)
    distance: pd.DataFrame = field(default_factory=pd.DataFrame)
    attack: pd.DataFrame = field(default_factory=pd.DataFrame)
    retention: pd.DataFrame = field(default_factory=pd.DataFrame)
    fidelity: pd.DataFrame = field(default_factory=pd.DataFrame)
    skipped: pd.DataFrame = field(default_factory=pd.DataFrame)
    failures: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def has_classes(self) -> bool:
        """Whether the task is classification."""
        return self.settings["task"] == "classification"

    @property
    def is_binned(self) -> bool:
        """Whether every method is scored by the probability of common bins."""
        return bool(self.settings.get("binned"))

    @property
    def is_censored(self) -> bool:
        """Whether some targets are censored."""
        return bool(self.settings.get("censored_rows"))

    @property
    def error_score(self) -> str:
        """The name of the point prediction's score."""
        return "accuracy" if self.has_classes else "rmse"

    @property
    def score_names(self) -> list[str]:
        """The names of the task's scores, in display order."""
        excluded: tuple[str, ...] = ("rmse", "crps") if self.has_classes else ("accuracy",)
        excluded += UNDEFINED_SCORES if self.is_censored else ()
        return [name for name in SCORE_TITLES if name not in excluded]

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the non-empty tables by name."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {k: v for k, v in values.items() if isinstance(v, pd.DataFrame) and len(v)}

    def to_json(self, path: PathLike) -> None:
        """Write the tables to `path` as one object of lists of rows. NaN and ±∞ become null."""
        document = {name: _to_json_records(table) for name, table in self.tables().items()}
        document["settings"] = [{"setting": k, "value": v} for k, v in self.settings.items()]
        text = json.dumps(document, ensure_ascii=False, allow_nan=False)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")


def _to_json_records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    is_finite = table.notna() & ~table.isin([np.inf, -np.inf])
    return table.astype(object).where(is_finite, None).to_dict("records")
