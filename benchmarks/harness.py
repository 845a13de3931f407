"""What the benchmark scripts share: argument parsing, timing, subprocesses and Markdown output."""

import os
import platform
import sys
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import llvmlite.binding

from errbar.errors import ErrbarError

INSTALL_PEERS = "pip install --group peers"


def create_parser(description: str, *, uses_uci_data: bool = False) -> ArgumentParser:
    """Return a parser for a script; `uses_uci_data` adds the option `--data`."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    if uses_uci_data:
        help_text = "a directory with uci/ and uci-gap/ (default: ERRBAR_UCI, else download)"
        parser.add_argument("--data", type=Path, help=help_text)
    return parser


def run_main(main: Callable[[], None]) -> None:
    """Call `main`; on an `ErrbarError`, exit with its message instead of a traceback."""
    try:
        main()
    except ErrbarError as error:
        sys.exit(f"error: {error}")


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the result of `function(*arguments)` and its CPU time in seconds."""
    start_time = time.process_time()
    return function(*arguments), time.process_time() - start_time


def run_in_subprocess(start_method: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, evaluated in a new process created by `start_method`."""
    with ProcessPoolExecutor(1, get_context(start_method)) as pool:
        return pool.submit(function, *arguments).result()


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing after each of `rows` so that a long run shows progress."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_environment(*packages: str) -> None:
    """Print the processor and the versions of Python, errbar, numba and `packages`."""
    processor = f"{platform.machine()} ({llvmlite.binding.get_host_cpu_name()})"
    try:
        versions = ", ".join(f"{name} {version(name)}" for name in ("errbar", "numba", *packages))
    except PackageNotFoundError as error:
        raise SystemExit(f"This benchmark requires {error.name}: {INSTALL_PEERS}") from None
    print(f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
