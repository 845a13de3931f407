"""Time and peak memory of one feature, in this process or in a command. Needs Linux."""

import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

# A child's ru_maxrss starts at its parent's, so the command reports its own peak as it exits.
COMMAND_WRAPPER = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
runpy.run_module("errbar", run_name="__main__")
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """For a call, the peak above the memory in use before it; for a command, its absolute peak."""


def measure_call(function: Callable[[], Any]) -> tuple[Cost, Any]:
    """Return the cost and the result of calling `function`."""
    status = Path("/proc/self/status")
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM to the current resident size.
    baseline = _parse_peak_megabytes(status.read_text())
    start_time, cpu_start_time = time.perf_counter(), time.process_time()
    result = function()
    seconds = time.perf_counter() - start_time, time.process_time() - cpu_start_time
    return Cost(*seconds, _parse_peak_megabytes(status.read_text()) - baseline), result


def measure_cost(function: Callable[[], Any]) -> Cost:
    return measure_call(function)[0]


def measure_command(*arguments: object, env: dict[str, str] | None = None) -> Cost:
    start_time, cpu_start_time = time.perf_counter(), _get_child_cpu_seconds()
    command = [sys.executable, "-c", COMMAND_WRAPPER, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=env)
    if process.returncode:
        raise RuntimeError(process.stderr.partition("Name:\t")[0].strip().rpartition("\n")[2])
    seconds = time.perf_counter() - start_time, _get_child_cpu_seconds() - cpu_start_time
    return Cost(*seconds, _parse_peak_megabytes(process.stderr))


def measure_cpu_seconds(function: Callable[[], Any]) -> float:
    """Return the minimum CPU time of two calls of `function`, which excludes import time."""
    return min(measure_cost(function).cpu_seconds for _ in range(2))


@contextmanager
def raise_on_timeout(seconds: float) -> Iterator[None]:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError(f"exceeded the timeout of {seconds:g} s")

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def _parse_peak_megabytes(status: str) -> float:
    return int(status.rpartition("VmHWM:")[2].split()[0]) / 1024


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
