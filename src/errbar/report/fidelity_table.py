"""The fidelity table as means and formatted strings, shared by the terminal and the HTML report."""

from functools import partial
from typing import NamedTuple

import pandas as pd

from errbar.evaluation.results import Results
from errbar.methods.mcmc.hmc import MAX_MEDIAN_R_HAT
from errbar.report.ranking_table import format_number

MEASURE_TITLES = {"wasserstein": "Distance", "epistemic_std_ratio": "Std ratio"}
MISMATCH_MARKER = "†"
MISMATCH_LABELS = {
    "prior": "cannot take the shared prior",
    "architecture": "no hidden layer",
    "noise": "another noise model",
    "model": "own model and prior",
}


class FidelityRow(NamedTuple):
    """One method. `cells` holds the means by column title, and `marker` is "" or a dagger."""

    method: str
    marker: str
    cells: dict[str, str]


def average_fidelity(results: Results, measure: str) -> pd.DataFrame:
    """Return the means of `measure` over the splits, (methods, regions), the closest first."""
    table = results.fidelity
    methods = table.groupby("method", sort=False)["wasserstein"].mean().sort_values(kind="stable")
    means = table.groupby(["method", "region"])[measure].mean().unstack()
    return means.reindex(index=methods.index, columns=table["region"].unique())


def get_mismatches(results: Results) -> dict[str, str]:
    """Return the `mismatch` of each method whose model differs from that of the reference."""
    table = results.fidelity
    return {k: v for k, v in zip(table["method"], table["mismatch"], strict=True) if v}


def format_fidelity_rows(results: Results) -> list[FidelityRow]:
    """Return one row per method in `results.fidelity`, in order of increasing distance."""
    if results.fidelity.empty:
        return []
    columns = {
        f"{title} {region}": means.map(
            partial(format_number, decimals=decimals), na_action="ignore"
        )
        for (measure, title), decimals in zip(MEASURE_TITLES.items(), (3, 2), strict=True)
        for region, means in average_fidelity(results, measure).items()
    }
    mismatches = get_mismatches(results)
    return [
        FidelityRow(method, MISMATCH_MARKER * (method in mismatches), cells)
        for method, cells in pd.DataFrame(columns, dtype=object)
        .fillna("–")
        .to_dict("index")
        .items()
    ]


def format_fidelity_note(results: Results) -> str:
    """Return the units of the table, and the reason for each of its markers."""
    if results.fidelity.empty:
        return ""
    distance = "Wasserstein-1, in standard deviations of the reference predictive"
    if results.has_classes:
        distance = "total variation between the probability vectors"
    split_count = results.fidelity["split"].nunique()
    note = (
        f"Distance: {distance}. Std ratio: epistemic standard deviation, method ÷ reference. "
        + (f"Means over {split_count} splits." if split_count > 1 else "One split.")
    )
    mismatches = get_mismatches(results)
    reasons = [
        f"{', '.join(methods)} ({label})"
        for kind, label in MISMATCH_LABELS.items()
        if (methods := [method for method in mismatches if mismatches[method] == kind])
    ]
    if reasons:
        note += f" {MISMATCH_MARKER}Approximates another posterior: {'; '.join(reasons)}."
    return note


def describe_convergence(results: Results) -> tuple[bool, str]:
    """Return whether the reference converged in every split and region, and a sentence on it."""
    r_hat = results.fidelity.groupby("region", sort=False)["reference_r_hat"].max()
    advice = "so the distances are unreliable; raise its warmup and samples"
    if r_hat.isna().any():
        return False, f"The reference has too few samples to check its convergence, {advice}."
    values = ", ".join(f"{region} {value:.2f}" for region, value in r_hat.items())
    if r_hat.max() > MAX_MEDIAN_R_HAT:
        evidence = f"R-hat above {MAX_MEDIAN_R_HAT}: {values}"
        return False, f"The reference has not converged ({evidence}), {advice}."
    return True, f"The reference has converged (median R-hat at most {r_hat.max():.2f})."
