"""The verdict: a comparison's conclusions as sentences, shared by the terminal and the report."""

import math
from collections.abc import Iterable

import pandas as pd

from errbar.evaluation.ranking import rank_methods
from errbar.evaluation.results import Results
from errbar.report.fidelity_table import average_fidelity, describe_convergence, get_mismatches

MIN_DETECTION_AUROC = 0.7
"""The AUROC from which a method is reported to detect out-of-distribution rows."""
REPORTED_EPSILON = 0.25
MIN_NLL_LEAD = 0.1  # nats per row
CALIBRATION_LABELS = {
    "good": "well calibrated",
    "overconfident": "overconfident",
    "underconfident": "underconfident",
    "poor": "poorly calibrated",
    "unclear": "inconclusive on so few test rows",
}
BINNING_NOTE = (
    "At least one method is discrete or has point masses, so every method's NLL and calibration "
    "error come from the probability of the same bins, which each split's training rows define."
)
OOD_REGION_LABELS = {
    "tail": "Beyond the training range",
    "gap": "In a gap in the training data",
    "given": "On the provided inputs",
}


def build_verdict(results: Results) -> dict[str, str]:
    """Return a paragraph for each topic that `results` has data on, with "Ranking" first."""
    ranking = rank_methods(results)
    ranking = ranking[ranking["error"].isna()]
    if ranking.empty:
        return {"Ranking": "No method finished.", "Failures": _describe_failures(results)}
    topics = {
        "Ranking": _describe_ranking(ranking, len(results.splits)),
        "Bins": BINNING_NOTE if results.is_binned else "",
        "Censoring": _describe_censoring(results),
        "Calibration": _describe_calibration(ranking, results.has_classes or results.is_binned),
        "Fidelity": _describe_fidelity(results),
        "Out-of-distribution": _describe_ood_detection(results),
        "Adversarial attack": _describe_attack(results),
        "Skipped": _describe_skipped_stages(results),
        "Failures": _describe_failures(results),
    }
    return {topic: text for topic, text in topics.items() if text}


def _describe_ranking(ranking: pd.DataFrame, split_count: int) -> str:
    best, tied = ranking.index[0], ranking.index[ranking["tied"]]
    if len(ranking) == 1:
        return f"{best} is the only method scored, with an NLL of {ranking['nll'].iloc[0]:.3f}."
    if split_count == 1:
        return f"{best} has the lowest NLL, but one split cannot show whether that is significant."
    if len(tied) > 1:
        subject = f"All {len(tied)} methods" if len(tied) == len(ranking) > 2 else _join_names(tied)
        reason = f"{best} has the lowest NLL, but {split_count} splits do not show a clear lead"
        return f"{subject} are tied: {reason}."
    gap, error = ranking[["nll_gap", "nll_gap_se"]].iloc[1]
    reason = f"its NLL is {gap:.3f} ± {error:.3f} below that of {ranking.index[1]}"
    if not math.isfinite(error):
        reason = "every other method gave zero probability to an observed value"
    return f"{best} predicts best: {reason}."


def _describe_censoring(results: Results) -> str:
    if not results.is_censored:
        return ""
    return (
        f"{results.settings['censored_rows']:,} of {results.settings['rows']:,} rows are censored, "
        "and are scored by the probability beyond their limit. RMSE, CRPS and the Brier score "
        "need every true value, and are omitted."
    )


def _describe_calibration(ranking: pd.DataFrame, is_discrete: bool) -> str:
    groups = dict(list(ranking.groupby("calibration")))
    sentences = [] if groups.keys() & {"good", "unclear"} else ["No method is well calibrated."]
    for status, label in CALIBRATION_LABELS.items():
        if (rows := groups.get(status)) is None:
            continue
        subject = _format_subject(rows.index, ranking.index, "is", "are")
        if is_discrete or status == "poor":
            detail = f"the calibration error is {_format_range(rows['calibration_error'])}"
        else:
            detail = f"90% intervals cover {_format_range(rows['coverage'])} of the test rows"
        if status == "poor" and len(rows) == len(ranking) > 1:
            return f"No method is well calibrated: {detail}."
        sentences.append(f"{subject.replace('every method', 'Every method')} {label}: {detail}.")
    return " ".join(sentences)


def _describe_fidelity(results: Results) -> str:
    if results.fidelity.empty:
        return ""
    distances = average_fidelity(results, "wasserstein").drop(index=list(get_mismatches(results)))
    _, convergence = describe_convergence(results)
    if len(distances := distances.dropna()) < 2:
        return convergence
    regions_by_method: dict[str, list[str]] = {}
    for region, method in distances.idxmin().items():
        label = "inside the data" if region == "inside" else f"in the {region}"
        regions_by_method.setdefault(method, []).append(label)
    findings = (f"{method} {_join_names(labels)}" for method, labels in regions_by_method.items())
    return f"Closest to the HMC reference under its prior: {'; '.join(findings)}. {convergence}"


def _describe_ood_detection(results: Results) -> str:
    if results.ood.empty:
        return ""
    sentences = []
    for kind, rows in results.ood.groupby("kind", sort=False):
        means = rows.groupby("method")[["auroc", "coverage"]].mean()
        auroc, coverage = means["auroc"].sort_values(ascending=False), means["coverage"].dropna()
        label = OOD_REGION_LABELS[str(kind)]
        if auroc.isna().all():
            sentences += [f"{label}, 90% coverage is {_format_range(coverage)}."] * (
                len(coverage) > 0
            )
            continue
        detecting = auroc[auroc >= MIN_DETECTION_AUROC]
        if detecting.empty:
            subject, values = "no method clearly detects", f"at most {auroc.max():.2f}"
        else:
            subject = _format_subject(detecting.index, auroc.dropna().index, "detects", "detect")
            values = _format_range(detecting, ".2f")
        finding = f"{subject} the out-of-distribution rows (AUROC {values})"
        suffix = f"; 90% coverage there is {_format_range(coverage)}" if len(coverage) else ""
        sentences.append(f"{label}, {finding}{suffix}.")
    return " ".join(sentences)


def _describe_attack(results: Results) -> str:
    table = results.attack.reindex(columns=["method", "attack", "epsilon", *results.score_names])
    rows = table[(table["attack"] == "pgd") & (table["epsilon"] == REPORTED_EPSILON)]
    if rows.empty:
        return ""
    score, title = ("accuracy",) * 2 if results.has_classes else ("coverage", "90% coverage")
    means = rows.groupby("method")[["nll", score]].mean().sort_values("nll")
    sentence = (
        f"Under adversarial perturbations of up to {REPORTED_EPSILON} standard deviations,"
        f" {title} is {_format_range(means[score])}"
    )
    has_lead = len(means) > 1 and means["nll"].iloc[1] > means["nll"].iloc[0] + MIN_NLL_LEAD
    return sentence + (f"; {means.index[0]} has the lowest NLL." if has_lead else ".")


def _describe_skipped_stages(results: Results) -> str:
    """Report the skipped stages once for each group of methods that skipped the same ones."""
    if results.skipped.empty:
        return ""
    methods_by_reason: dict[str, list[str]] = {}
    for method, rows in results.skipped.groupby("method", sort=False):
        stages = rows.groupby("requires", sort=False)["stage"].unique()
        reason = "; ".join(f"{_join_names(names)} (no {key})" for key, names in stages.items())
        methods_by_reason.setdefault(reason, []).append(str(method))
    return " ".join(f"{_join_names(v)} skipped {k}." for k, v in methods_by_reason.items())


def _describe_failures(results: Results) -> str:
    """Report each method's first failure."""
    return " ".join(
        f"{row.method} failed on split {row.split} ({row.stage}): {row.error.rstrip('.')}."
        for row in results.failures.drop_duplicates("method").itertuples()
    )


def _join_names(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _format_subject(names: pd.Index, all_names: pd.Index, singular: str, plural: str) -> str:
    """Return `names` followed by the `singular` or `plural` verb, or "every method [but x]"."""
    others = all_names.difference(names, sort=False)
    if len(names) > 2 and len(others) <= 1:
        return f"every method {''.join(f'but {other} ' for other in others)}{singular}"
    return f"{_join_names(names)} {singular if len(names) == 1 else plural}"


def _format_range(values: pd.Series, format_spec: str = ".0%") -> str:
    low, high = (format(value, format_spec) for value in (values.min(), values.max()))
    return low if low == high else f"{low} to {high}"
