"""Prediction time of the default model: one core, CPU time, the minimum of several rounds.

    python benchmarks/speed_predict.py
    python benchmarks/speed_predict.py --baseline OTHER_CHECKOUT/src

Each version fits its own models to 1,000 rows of Friedman's problem with 8 inputs, in its own
process. The two processes take turns, so that both meet the same load on the machine.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import single_thread  # noqa: F401

# isort: split
import harness
import pandas as pd
from sklearn.datasets import make_friedman1

import errbar

TRAINING_ROW_COUNT, TEST_ROW_COUNT = 1000, 10_000
CALLS = {
    "`predict`": lambda model, x, y: model.predict(x),
    "`std`": lambda model, x, y: model.predict_dist(x).std,
    "`interval`": lambda model, x, y: model.predict_dist(x).interval(0.9),
    "`quantile`, 9 levels": lambda model, x, y: model.predict_dist(x).quantile(DECILES),
    "`crps`": lambda model, x, y: model.predict_dist(x).crps(y),
    "`log_prob`": lambda model, x, y: model.predict_dist(x).log_prob(y),
    "`predict_proba`": lambda model, x, y: model.predict_proba(x),
}
DECILES = [level / 10 for level in range(1, 10)]
COMMAND = "`errbar predict`"
JOBS = [(name, TEST_ROW_COUNT) for name in (*CALLS, COMMAND)] + [("`interval`", 1)]


@cache
def fit_model(is_classifier: bool):
    x, y = make_friedman1(TRAINING_ROW_COUNT, 8, noise=1, random_state=0)
    if is_classifier:
        return errbar.BayesianClassifier(n_jobs=1).fit(x, y > y.mean())
    return errbar.BayesianRegressor(n_jobs=1).fit(x, y)


def time_command(model, x) -> float:
    """Return the CPU seconds of `errbar predict` on `x`, from the start of its process."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model"))
        pd.DataFrame(x).add_prefix("x").to_csv(Path(directory, "rows.csv"), index=False)
        arguments = ["-m", "errbar", "predict", "model", "rows.csv", "--out", "out.csv"]
        start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments], cwd=directory, check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds


def time_job(name: str, row_count: int) -> float:
    """Return the CPU seconds of the job `name` on `row_count` rows."""
    model = fit_model(name == "`predict_proba`")
    x, y = make_friedman1(row_count, 8, noise=1, random_state=1)
    if name == COMMAND:
        return time_command(model, x)
    CALLS[name](model, x[:1], y[:1])  # Loads the compiled code.
    repeat_count, start_time = 100 if row_count == 1 else 1, time.process_time()
    for _ in range(repeat_count):
        CALLS[name](model, x, y)
    return (time.process_time() - start_time) / repeat_count


def start_worker(source_directory: Path) -> ProcessPoolExecutor:
    """Return a one-process pool that imports errbar from `source_directory`."""
    path = str(source_directory.resolve())
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    with (
        mock.patch.dict(os.environ, PYTHONPATH=path),
        mock.patch.object(sys, "path", [path, *sys.path]),
    ):
        pool.submit(int).result()
    return pool


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--baseline", type=Path, help="the directory that holds another errbar")
    parser.add_argument("--rounds", type=int, default=3, help="%(default)s")
    options = parser.parse_args()
    directories = [Path(errbar.__file__).parents[1], *filter(None, [options.baseline])]
    harness.print_environment()

    def measure_row(name: str, row_count: int) -> list[str]:
        rounds = [
            [worker.submit(time_job, name, row_count).result() for worker in workers]
            for _ in range(options.rounds)
        ]
        seconds = list(map(min, zip(*rounds, strict=True)))
        ratios = [f"{baseline / seconds[0]:.1f}" for baseline in seconds[1:]]
        return [name, f"{row_count:,}", *(f"{1e3 * value:,.1f}" for value in seconds), *ratios]

    with ExitStack() as stack:
        workers = [stack.enter_context(start_worker(directory)) for directory in directories]
        header = ["Job", "Rows", "errbar", *["Baseline", "Speedup"] * (len(workers) - 1)]
        harness.print_table("Milliseconds.", header, (measure_row(*job) for job in JOBS))


if __name__ == "__main__":
    harness.run_main(main)
