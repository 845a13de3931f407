"""The time and peak memory of every feature, over shapes of table and network. Needs Linux.

    python benchmarks/sweep.py
    python benchmarks/sweep.py --shapes all --methods all --faces all
    python benchmarks/sweep.py --shapes 100k,1m --methods auto --faces command

Each measurement has a baseline: the nearest peer or a FLOP bound. The largest ratios to the
baseline, and the scaling with the row count, are printed last. `--faces` selects the interfaces.
"""

import single_thread  # noqa: F401

# isort: split
import argparse
import logging
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from harness import create_parser, print_environment, print_table
from sweep_features import INTERFACES, Case, Measurement
from sweep_measurement import raise_on_timeout

from errbar.methods.registry import METHODS, load_method_class, resolve_method

SHAPES: dict[str, dict[str, Any]] = {
    "50": {"row_count": 50, "column_count": 1},
    "1k": {"row_count": 1_000, "column_count": 20},
    "10k": {"row_count": 10_000, "column_count": 20},
    "100k": {"row_count": 100_000, "column_count": 20},
    "1m": {"row_count": 1_000_000, "column_count": 20},
    "2000-columns": {"row_count": 1_500, "column_count": 2_000},
    "2-classes": {"row_count": 3_000, "column_count": 30, "class_count": 2},
    "100-classes": {"row_count": 5_000, "column_count": 30, "class_count": 100},
    "512-wide": {"row_count": 2_000, "column_count": 30, "hidden": (512, 512)},
}
SCALING_SHAPES = ("1k", "10k", "100k", "1m")
MIN_REPORTED_SECONDS = 0.1
SLOWEST_ENTRY_COUNT = 12
KEY_COLUMNS = ["Interface", "Method", "Feature"]
HEADER = ["Shape", *KEY_COLUMNS, "Seconds", "CPU seconds", "MB", "Baseline", "Ratio"]


class Entry(NamedTuple):
    shape: str
    interface: str
    method: str
    measurement: Measurement

    @property
    def ratio(self) -> float:
        """CPU time divided by the baseline's; 0 without a baseline."""
        baseline_seconds = self.measurement.baseline_seconds
        return self.measurement.cost.cpu_seconds / baseline_seconds if baseline_seconds else 0.0

    def format_cells(self) -> list[str]:
        feature, (seconds, cpu_seconds, megabytes), baseline, _ = self.measurement
        values = f"{seconds:.3g}", f"{cpu_seconds:.3g}", f"{megabytes:.0f}"
        return [*self[:3], feature, *values, baseline, f"{self.ratio:.1f}" if baseline else ""]


def is_applicable(case: Case, interface: str, method: str) -> bool:
    if not method:
        return True
    method_class = load_method_class(method.partition(":")[0])
    has_own_architecture = method_class.selects_architecture or not method_class.supports_modules
    if case.class_count and not method_class.supports_likelihood("categorical"):
        return False
    if has_own_architecture and case.hidden:
        return False
    return not (interface == "torch" and has_own_architecture)


def run_sweep(
    options: argparse.Namespace, directory: Path, entries: list[Entry], failures: list[str]
) -> Iterator[list[str]]:
    """Yield table rows as they are measured, appending to `entries` and `failures`."""
    warmed_up = set()
    for shape in options.shapes:
        case = Case(directory, **SHAPES[shape])
        for interface in options.faces:
            for method in [""] if interface == "reading" else options.methods:
                if not is_applicable(case, interface, method):
                    continue
                try:
                    if interface != "first-run" and (interface, method, case.task) not in warmed_up:
                        warmed_up.add((interface, method, case.task))
                        _run_warmup(case, interface, method)
                    with raise_on_timeout(options.timeout):
                        for measurement in INTERFACES[interface](case, method):
                            entries.append(Entry(shape, interface, method, measurement))
                            yield entries[-1].format_cells()
                except Exception as error:
                    failures.append(f"{shape} {interface} {method}: {error!r}")
                    empty_cells = [""] * (len(HEADER) - 4)
                    yield [shape, interface, method, f"FAILED: {error!r}", *empty_cells]


def compute_scaling(entries: list[Entry]) -> Iterator[list[str]]:
    costs = {(*entry[:3], entry.measurement.feature): entry.measurement.cost for entry in entries}
    for smaller, larger in pairwise(SCALING_SHAPES):
        for (shape, *key), after in costs.items():
            before = costs.get((smaller, *key))
            if shape == larger and before and after.cpu_seconds > MIN_REPORTED_SECONDS:
                time_ratio = f"{after.cpu_seconds / before.cpu_seconds:.1f}"
                memory = f"{before.megabytes:.0f} to {after.megabytes:.0f}"
                yield [f"{smaller} to {larger}", *key, time_ratio, memory]


def main() -> None:
    parser = create_parser(__doc__)
    choices = {"shapes": SHAPES, "methods": METHODS, "faces": INTERFACES}
    defaults = "1k,10k,2-classes", "auto,laplace,pbp,pvi", "reading,estimator"
    for (name, allowed), default in zip(choices.items(), defaults, strict=True):
        parser.add_argument(
            f"--{name}",
            type=lambda text, allowed=allowed: list(allowed) if text == "all" else text.split(","),
            default=default,
            help=f"all, or some of {', '.join(allowed)} (default: {default})",
        )
    parser.add_argument("--timeout", type=float, default=1800, help="seconds per method")
    options = parser.parse_args()
    for name, allowed in choices.items():
        for unknown in {value.partition(":")[0] for value in getattr(options, name)} - {*allowed}:
            parser.error(f"unknown choice {unknown!r} for --{name}")

    logging.disable(logging.WARNING)
    print_environment("pandas", "scikit-learn")
    entries: list[Entry] = []
    failures: list[str] = []
    with tempfile.TemporaryDirectory() as directory:
        title = "MB: a command's peak; otherwise the peak above what was already in use."
        print_table(title, HEADER, run_sweep(options, Path(directory), entries, failures))
    reported = [e for e in entries if e.measurement.cost.cpu_seconds > MIN_REPORTED_SECONDS]
    slowest = sorted(reported, key=lambda entry: -entry.ratio)[:SLOWEST_ENTRY_COUNT]
    print_table("The largest ratios to the baseline.", HEADER, map(Entry.format_cells, slowest))
    header = ["Rows", *KEY_COLUMNS, "CPU time ratio", "MB"]
    if scaling_rows := list(compute_scaling(entries)):
        print_table("Scaling with ten times the rows.", header, scaling_rows)
    if failures:
        sys.exit("\n".join(failures))


def _run_warmup(case: Case, interface: str, method: str) -> None:
    """Trigger the imports and compilation for `interface` and `method` on a 40-row table."""
    small = Case(case.directory, row_count=40, column_count=2, class_count=case.class_count and 3)
    if method and hasattr(resolve_method(method), "epochs"):
        method += ":epochs=2"
    list(INTERFACES["estimator" if interface in ("command", "cores") else interface](small, method))


if __name__ == "__main__":
    main()
