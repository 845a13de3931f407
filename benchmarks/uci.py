"""Test log-likelihood on the nine UCI regression sets, compared with the published values.

    python benchmarks/uci.py pbp laplace renyi:alpha=0
    python benchmarks/uci.py auto ngboost --sets concrete,energy --splits 3
    python benchmarks/uci.py auto --protocol gap

Each finished split is cached, so an interrupted run resumes. A change to errbar's source
invalidates the cache.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import create_parser, print_environment, print_table, run_main, time_call
from result_cache import Scores, collect_scores
from sklearn.model_selection import train_test_split
from uci_data import DATASETS, Split, ensure_data, load_split, load_table
from uci_peers import PEERS
from uci_published import get_references

import errbar
from errbar.errors import ErrbarError
from errbar.methods.registry import resolve_method

OWN_ARCHITECTURE = ("auto", "langevin", *PEERS)
BENSEMBLE_SEED_COUNT = 5


class RunConfig(NamedTuple):
    """Everything that one fit's scores and time depend on, except the source code."""

    method: str
    name: str
    protocol: str
    split: int
    hidden: tuple[int, ...] | None
    likelihood: str
    cores: int


def plan_runs(method: str, name: str, options: argparse.Namespace) -> list[RunConfig]:
    """Return the runs of `method` on the set `name`; the architecture defaults to the papers'."""
    method_name, protocol = _get_method_name(method), options.protocol
    hidden: tuple[int, ...] = (100,) if name == "protein" else (50,)
    info = DATASETS[name]
    split_count = info.gap_split_count if protocol == "gap" else info.split_count
    if protocol == "bensemble":
        hidden, split_count = (64, 64), BENSEMBLE_SEED_COUNT
    layers = options.hidden or (None if method_name in OWN_ARCHITECTURE else hidden)
    likelihood = options.likelihood or ("heteroscedastic" if method_name == "ensemble" else "auto")
    splits = range(split_count)[: options.splits]
    return [RunConfig(method, name, protocol, i, layers, likelihood, options.cores) for i in splits]


def score_run(run: RunConfig, root: Path) -> Scores:
    x_train, y_train, x_test, y_test = _load_run_split(run, root)
    if run.method in PEERS:
        model: Any = PEERS[run.method](run.split)
    else:
        model = errbar.BayesianRegressor(
            run.method,
            hidden_layer_sizes=run.hidden,
            likelihood=run.likelihood,
            random_state=run.split,
            n_jobs=run.cores,
        )
    start_time = time.perf_counter()
    _, cpu_seconds = time_call(model.fit, x_train, y_train)
    scores = {"seconds": time.perf_counter() - start_time, "cpu": cpu_seconds}
    dist = model.predict_dist(x_test)
    pit = getattr(dist, "pit", dist.cdf)(y_test)  # Randomized at the point masses of a rating.
    scores["log_likelihood"] = dist.log_prob(y_test).mean()
    scores["rmse"] = np.sqrt(np.mean((dist.mean - y_test) ** 2))
    scores["coverage"] = np.mean(abs(pit - 0.5) <= 0.45)
    if (y_train == y_train.round()).all():
        # Subtract in the nearer tail, where nothing rounds to 1.
        low, high = y_test - 0.5, y_test + 0.5
        mass = np.where(pit < 0.5, dist.cdf(high) - dist.cdf(low), dist.sf(low) - dist.sf(high))
        with np.errstate(divide="ignore"):
            scores["rounded"] = np.log(mass).mean()
    return {key: float(value) for key, value in scores.items()}


def print_scores(method: str, protocol: str, scores: dict[str, list[Scores]]) -> None:
    published = get_references(_get_method_name(method), protocol)
    header = ["Set", "Splits", "Log-likelihood", *published]
    header += ["Rounded", "RMSE", "90% coverage", "Seconds", "CPU seconds"]
    rows = []
    for name, splits in scores.items():
        column = {key: np.array([split[key] for split in splits]) for key in splits[0]}
        published_values = [row.get_log_likelihood(name) for row in published.values()]
        rows.append(
            [
                name,
                len(splits),
                _format_mean_and_error(column["log_likelihood"]),
                *("" if value is None else f"{value:.2f}" for value in published_values),
                f"{column['rounded'].mean():.3f}" if "rounded" in column else "",
                f"{column['rmse'].mean():.3g}",
                f"{column['coverage'].mean():.1%}",
                *(f"{np.median(column[key]):.2f}" for key in ("seconds", "cpu")),
            ]
        )
    print_table(f"`{method}`, {protocol} splits", header, rows)
    print("".join(f"\n- {label}: {row.source}." for label, row in published.items()))


def main(arguments: list[str] | None = None) -> None:
    options = _build_parser().parse_args(arguments)
    available = ["boston"] if options.protocol == "bensemble" else list(DATASETS)
    names = options.sets.split(",") if options.sets else available
    for name in set(names) - set(available):
        raise ErrbarError(f"Unknown set {name!r}; choose from {', '.join(available)}.")
    if options.splits is not None and options.splits < 1:
        raise ErrbarError("--splits must be at least 1.")
    runs_by_method = {
        m: [run for name in names for run in plan_runs(m, name, options)] for m in options.methods
    }
    root = ensure_data(names, options.data, gap=options.protocol == "gap")
    print_environment(*(PEERS[method].package for method in options.methods if method in PEERS))
    print("Rounded: the log-probability of an integer target. Seconds: the median fit.")
    for method, runs in runs_by_method.items():
        scores = collect_scores(
            runs,
            partial(score_run, root=root),
            options.results,
            peers=PEERS,
            jobs=options.jobs,
            ignore_cache=options.ignore_cache,
        )
        by_set = {name: [scores[run] for run in runs if run.name == name] for name in names}
        print_scores(method, options.protocol, by_set)


def _get_method_name(method: str) -> str:
    return method if method in PEERS else resolve_method(method).name


def _load_run_split(run: RunConfig, root: Path) -> Split:
    if run.protocol != "bensemble":
        return load_split(root, run.name, run.split, gap=run.protocol == "gap")
    x, y = load_table(root, run.name)
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, random_state=7)
    return Split(x_train, y_train, x_test, y_test)


def _format_mean_and_error(values: np.ndarray) -> str:
    if len(values) == 1:
        return f"{values[0]:.3f}"
    return f"{values.mean():.3f} ± {values.std(ddof=1) / np.sqrt(len(values)):.3f}"


def _parse_widths(text: str) -> tuple[int, ...]:
    return tuple(int(width) for width in text.split(","))


def _build_parser() -> argparse.ArgumentParser:
    parser = create_parser(__doc__, uses_uci_data=True)
    add = parser.add_argument
    add("methods", nargs="+", help=f"errbar's methods, or the peers {', '.join(PEERS)}")
    add("--sets", help="names, separated by commas (default: all)")
    add(
        "--protocol",
        choices=["standard", "gap", "bensemble"],
        default="standard",
        help="bensemble is its authors' one Boston split, with 64,64 units and five seeds",
    )
    add("--splits", type=int, help="run only this many splits (default: all)")
    add("--hidden", type=_parse_widths, help="default: 50 (protein: 100); auto and langevin choose")
    add("--likelihood", help="default: the method's; heteroscedastic for ensemble, as published")
    add("--jobs", type=int, default=-1, help="concurrent fits (default: one for each core)")
    add("--cores", type=int, default=1, help="cores for each fit (default: 1)")
    add("--results", type=Path, default=Path("results/uci"), help="the cache of finished splits")
    add("--fresh", action="store_true", dest="ignore_cache", help="refit cached splits")
    return parser


if __name__ == "__main__":
    try:
        run_main(main)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes from the cached splits.")
