"""Scheduling every trial of a comparison on joblib's backend, and collecting the tables."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.evaluation import binning, fidelity
from errbar.evaluation.candidates import Candidate, TableCandidate
from errbar.evaluation.experiments import run_trial
from errbar.evaluation.ood_regions import OodRegion
from errbar.evaluation.problem import Problem
from errbar.evaluation.reference import share_prior
from errbar.evaluation.trial import Trial, TrialResult
from errbar.tabular.splits import Split
from errbar.utils.parallel import parallel_map

ProgressCallback = Callable[[int, int, str], None]
"""Receives the number of completed fits, their total, and the label of the latest one."""


@dataclass(frozen=True)
class Plan:
    """The specification of all trials.

    Attributes:
        problem: The data and the task.
        candidates: What is compared, in the order of the results.
        splits: The training and test rows of each split.
        seed: The seed from which each split's seed is derived.
        member_count: The number of posterior samples to score; None scores the posterior itself.
        baseline: The target of the transfer attack; None computes only the scores.
        regions: The OOD regions of each split; empty for none.
        reference: The sampler of the fidelity experiment; None omits that experiment.
    """

    problem: Problem
    candidates: Sequence[Candidate]
    splits: Sequence[Split]
    seed: int
    member_count: int | None
    baseline: Candidate | None
    regions: Sequence[Sequence[OodRegion]]
    reference: TableCandidate | None

    def create_trials(self, candidate: Candidate) -> list[Trial]:
        """Return a trial per split. A baseline that is no candidate runs no experiments."""
        seeds = np.random.SeedSequence(self.seed).generate_state(len(self.splits)).tolist()
        is_study = self.baseline is not None and candidate in self.candidates
        settings = self.member_count, is_study, candidate is self.baseline
        return [
            Trial(self.problem, candidate, index, split, seeds[index], *settings)
            for index, split in enumerate(self.splits)
        ]

    def create_fidelity_trials(self) -> list[Trial]:
        """Return the trials of the reference, then those of each candidate with its prior."""
        if self.reference is None:
            return []
        trials = []
        for source in (self.reference, *self.candidates):
            candidate, _ = share_prior(source, self.reference)
            for trial in self.create_trials(candidate)[: fidelity.MAX_SPLIT_COUNT]:
                regions = self.regions[trial.split_index] if self.regions else ()
                is_reference = source is self.reference
                trials.append(replace(trial, fidelity_regions=regions, is_reference=is_reference))
        return trials


def run_plan(plan: Plan, progress: ProgressCallback) -> tuple[dict[str, pd.DataFrame], bool]:
    """Return the tables of `Results`, and whether their scores are binned.

    They are binned if any candidate has point masses. Otherwise a candidate's rows depend neither
    on the other candidates nor on the workers.
    """
    baselines = [] if plan.baseline is None else plan.create_trials(plan.baseline)
    # Ordering by split reports progress on every candidate early, and distributes the long fits.
    by_split = list(zip(*map(plan.create_trials, plan.candidates), strict=True))
    trials = [trial for row in by_split for trial in row if not trial.is_baseline]
    for row, regions in zip(by_split, plan.regions if baselines else (), strict=False):
        trials += [replace(trial, region=region) for region in regions for trial in row]
    fidelity_trials = plan.create_fidelity_trials()
    total_count = len(baselines) + len(trials) + len(fidelity_trials)
    counter = itertools.count(1)

    def report_progress(result: TrialResult) -> None:
        progress(next(counter), total_count, result.label)

    progress(0, total_count, "")
    results = parallel_map(run_trial, baselines, on_done=report_progress)
    for index, trial in enumerate(trials):
        if results and trial.region is None:
            direction = results[trial.split_index].transfer_direction
            trials[index] = replace(trial, transfer_direction=direction)
    # The reference's fits are the longest, so they start first.
    later = parallel_map(run_trial, fidelity_trials + trials, on_done=report_progress)
    fidelity_results = later[: len(fidelity_trials)]
    if plan.reference is not None:
        _add_fidelity_records(plan, plan.reference, fidelity_results)
    results += later[len(fidelity_trials) :] + fidelity_results
    labels = {candidate.label for candidate in plan.candidates}
    is_binned = any(result.has_atoms for result in results if result.label in labels)
    tables = _collect_tables(plan, results)
    return {k: binning.select_scores(table, is_binned) for k, table in tables.items()}, is_binned


def _add_fidelity_records(
    plan: Plan, reference: TableCandidate, results: list[TrialResult]
) -> None:
    """Compare each of `results` with the reference's result of its split, which precedes it."""
    mismatches = {each.label: share_prior(each, reference)[1] for each in plan.candidates}
    split_count = len(results) // (1 + len(plan.candidates))
    for result in results[split_count:]:
        expected = results[result.split_index].summaries
        for region in filter(expected.__contains__, result.summaries):
            record = fidelity.compare_summaries(result.summaries[region], expected[region])
            record |= {"mismatch": mismatches[result.label]}
            result.add_records("fidelity", {"region": region} | record)


def _collect_tables(plan: Plan, results: list[TrialResult]) -> dict[str, pd.DataFrame]:
    """Concatenate the records of `results`. Raise if every fit failed with the same error."""
    order = {candidate.label: index for index, candidate in enumerate(plan.candidates)}
    records: dict[str, list[dict]] = {}
    for result in sorted(results, key=lambda each: (order.get(each.label, -1), each.split_index)):
        for name, rows in result.tables.items():
            if result.label in order or name == "failures":
                records.setdefault(name, []).extend(rows)

    fits = [row for row in records.get("failures", ()) if row["stage"] == "fit"]
    errors = {(row["method"], row["split"]): row["error"] for row in fits if row["method"] in order}
    if "scores" not in records and len(messages := set(errors.values())) == 1:
        raise ErrbarError(messages.pop())
    tables = {name: pd.DataFrame(rows) for name, rows in records.items()}
    if "skipped" in tables:  # The trials of the tail and the gap skip the same stage.
        tables["skipped"] = tables["skipped"].drop_duplicates(ignore_index=True)
    if errors:
        keys = ["method", "split"]
        pairs = pd.MultiIndex.from_product([list(order), range(len(plan.splits))], names=keys)
        scores = tables.get("scores", pd.DataFrame(columns=keys)).set_index(keys).reindex(pairs)
        tables["scores"] = scores.assign(error=[errors.get(pair) for pair in pairs]).reset_index()
    sizes = [(index, len(train), len(test)) for index, (train, test) in enumerate(plan.splits)]
    return tables | {"splits": pd.DataFrame(sizes, columns=["split", "train_rows", "test_rows"])}
