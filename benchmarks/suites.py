"""Losses on ScoringBench and on the mixed suite, relative to the best reference.

    python benchmarks/suites.py scoringbench DIRECTORY --splits 1,2
    python benchmarks/suites.py mixed DIRECTORY --splits 1 --peers catboost,realmlp

The files are in or below DIRECTORY; docs/benchmarks.md describes them. The reference is the best
of --peers, or without them the published loss. Each finished fit is cached, so an interrupted run
resumes. A change to errbar's source invalidates the cache, except for the peers.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import create_parser, print_environment, print_table, run_main, time_call
from result_cache import Scores, collect_scores
from suite_data import TableSplit, load_split, read_manifest, read_reference_losses
from suite_peers import PACKAGES, PEERS

import errbar
from errbar.errors import ErrbarError

QUANTILE_LEVELS = np.linspace(0.05, 0.95, 19)
COVERAGE_LEVELS = 50, 90, 99
MIN_RATIO = 0.8
"""The floor of a table's ratio in the geometric mean, so that one table cannot dominate it."""
MIN_CONTINUOUS_VALUE_COUNT, MAX_TIED_FRACTION = 100, 0.1
"""Coverage is reported for continuous targets: with many values, and no large point mass."""


class RunConfig(NamedTuple):
    """Everything that one fit's scores depend on, except the source code and the data."""

    method: str
    suite: str
    table: str
    split: int


def compute_loss(split: TableSplit, predictions: np.ndarray, levels: np.ndarray) -> float:
    """Return the log loss of probabilities, or twice the mean pinball loss of quantiles."""
    if split.task == "classification":
        is_true = split.y_test.to_numpy()[:, None] == np.unique(split.y_train)
        return float(-np.log(np.maximum(np.sum(predictions * is_true, axis=1), 1e-9)).mean())
    excess = np.sort(predictions, axis=0) - split.y_test.to_numpy()
    return float(2 * np.mean(excess * ((excess > 0) - levels[:, None])))


def score_run(run: RunConfig, directory: Path) -> Scores:
    split = load_split(directory, run.suite, run.table, run.split)
    # On a fine grid of midpoints, the pinball loss converges to ScoringBench's CRPS.
    levels = QUANTILE_LEVELS if run.suite == "mixed" else np.arange(0.005, 1, 0.01)
    if run.method in PEERS:
        predictions, seconds = time_call(PEERS[run.method], split, levels, run.split)
        return {"loss": compute_loss(split, predictions, levels), "cpu": seconds}
    is_regression = split.task == "regression"
    estimator = errbar.BayesianRegressor if is_regression else errbar.BayesianClassifier
    model = estimator(run.method, random_state=run.split, n_jobs=1)
    scores = {"cpu": time_call(model.fit, split.x_train, split.y_train)[1]}
    dist, y = model.predict_dist(split.x_test), split.y_test.to_numpy()
    if run.suite == "scoringbench":
        scores["loss"] = float(dist.crps(y).mean())
    else:
        predictions = dist.quantile(levels) if is_regression else dist.probs
        scores["loss"] = compute_loss(split, predictions, levels)
    frequencies = split.y_train.value_counts(normalize=True)
    has_many_values = len(frequencies) >= MIN_CONTINUOUS_VALUE_COUNT
    if is_regression and has_many_values and frequencies.max() <= MAX_TIED_FRACTION:
        smallest_levels = 100 * dist.level_of(y)
        scores |= {f"{each}%": float(np.mean(smallest_levels <= each)) for each in COVERAGE_LEVELS}
    return scores


def print_summary(title: str, results: pd.DataFrame) -> None:
    """Print `results`, which has a row for each fit with its "table", "ratio" and scores."""
    coverage_columns = [name for name in results if name.endswith("%")]
    by_table = results.groupby("table", sort=False)
    ratios = by_table["ratio"].agg(lambda values: np.exp(np.log(values).mean()))
    means = by_table[["loss", "cpu", *coverage_columns]].mean()
    rows = [
        [
            table,
            f"{ratios[table]:.3f}",
            f"{loss:.5g}",
            f"{seconds:.1f}",
            *map(_format_percent, rest),
        ]
        for table, loss, seconds, *rest in means.itertuples()
    ]
    print_table(title, ["Table", "Ratio", "Loss", "CPU seconds", *coverage_columns], rows)
    print(
        f"\nGeometric mean {np.exp(np.log(ratios.clip(lower=MIN_RATIO)).mean()):.3f} with a floor "
        f"of {MIN_RATIO}; median {ratios.median():.3f}; worst {ratios.max():.3f}."
    )
    for name in coverage_columns:
        print(f"Mean coverage of the {name} intervals: {means[name].mean():.1%}")


def main(arguments: list[str] | None = None) -> None:
    options = _build_parser().parse_args(arguments)
    directory, suite = options.directory, options.suite
    manifest = read_manifest(directory, suite)
    tables = options.tables or list(manifest.index)
    splits = [*map(int, options.splits or (range(5) if suite == "scoringbench" else [0]))]
    for values, choices in ((tables, manifest.index), (options.peers, PEERS)):
        for name in set(values) - set(choices):
            raise ErrbarError(f"Unknown name {name!r}; choose from {', '.join(choices)}.")
    if suite == "scoringbench" and not set(splits) <= set(range(5)):
        raise ErrbarError("ScoringBench has the splits 0 to 4.")
    cases = [(table, split) for split in splits for table in tables]
    references = {} if options.peers else read_reference_losses(directory, suite)
    if not options.peers and not set(cases) <= set(references):
        raise ErrbarError("There is no published loss for these splits; pass --peers.")
    print_environment(*(PACKAGES[peer] for peer in options.peers))
    methods = [*options.methods, *options.peers]
    scores = collect_scores(
        [RunConfig(method, suite, *case) for case in cases for method in methods],
        partial(score_run, directory=directory),
        options.results,
        peers=PEERS,
        jobs=options.jobs,
        ignore_cache=options.ignore_cache,
    )
    results = pd.DataFrame([run._asdict() | values for run, values in scores.items()])
    if options.peers:
        peer_results = results[results["method"].isin(options.peers)]
        references = peer_results.groupby(["table", "split"])["loss"].min().to_dict()
    results["ratio"] = [
        each["loss"] / references[run.table, run.split] for run, each in scores.items()
    ]
    results["task"] = results["table"].map(manifest["task"]) if suite == "mixed" else "regression"
    for (method, task), group in results.groupby(["method", "task"], sort=False):
        print_summary(f"`{method}`, {task}, splits {splits}", group.dropna(axis=1, how="all"))


def _format_percent(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.1%}"


def _build_parser() -> argparse.ArgumentParser:
    parser = create_parser(__doc__)
    add, split_list = parser.add_argument, partial(str.split, sep=",")
    add("suite", choices=["scoringbench", "mixed"])
    add("directory", type=Path, help="contains the suite's files, at any depth")
    add("--methods", type=split_list, default=["auto"], help="errbar's methods (default: auto)")
    add("--peers", type=split_list, default=[], help=f"any of {', '.join(PEERS)} (default: none)")
    add("--tables", type=split_list, help="names, separated by commas (default: all)")
    add("--splits", type=split_list, help="ScoringBench's folds (default: all), or seeds (0)")
    add("--jobs", type=int, default=-1, help="concurrent fits (default: one for each core)")
    add("--results", type=Path, default=Path("results/suites"), help="the cache of finished fits")
    add("--fresh", action="store_true", dest="ignore_cache", help="repeat cached fits")
    return parser


if __name__ == "__main__":
    try:
        run_main(main)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes from the cached fits.")
