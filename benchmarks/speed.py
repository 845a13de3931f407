"""Training speed of errbar and its peers: same network, batch size and steps; one core, CPU time.

    python benchmarks/speed.py
    python benchmarks/speed.py --methods pvi,pbp --networks 1x50

The peers are in the dependency group `peers`; one that is not installed is reported and skipped.
The data are the first split of the UCI concrete set.
"""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from typing import NamedTuple

import single_thread  # noqa: F401

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import harness
import numpy as np
import speed_errbar
from speed_jobs import RENYI_SAMPLE_COUNT, Job, Timing
from uci_data import ensure_data, load_split

GRADIENT_METHODS = ("map", "dropout", "pvi", "renyi")
METHODS = (*GRADIENT_METHODS, "pbp")
PEER_PACKAGES = {
    "JAX": ("jax", "optax"),
    "PyTorch": ("torch",),
    "bensemble": ("torch", "bensemble"),
}
ROW_COUNT = 896  # Divisible by every batch size.
MAX_TORCH_EPOCH_COUNT = 8
# Hidden layer sizes, batch size and epoch count.
NETWORKS = {
    "1x50": ((50,), 32, 400),
    "1x100": ((100,), 32, 400),
    "2x30": ((30, 30), 32, 400),
    "2x50": ((50, 50), 64, 400),
    "2x64": ((64, 64), 64, 400),
    "3x256": ((256, 256, 256), 128, 20),
    "2x512": ((512, 512), 128, 10),
}


class JobResult(NamedTuple):
    """`peer_step_seconds` maps each installed peer to its step time; `jax` is None without JAX."""

    network: str
    job: Job
    errbar: Timing
    jax: Timing | None
    peer_step_seconds: dict[str, float]


def find_installed_peers() -> list[str]:
    """Return the names in `PEER_PACKAGES` that are installed, and report the others."""
    installed = []
    for peer, packages in PEER_PACKAGES.items():
        if missing := ", ".join(name for name in packages if find_spec(name) is None):
            print(f"Skipping {peer}: {missing} not installed ({harness.INSTALL_PEERS}).")
        else:
            installed.append(peer)
    return installed


def count_flops(job: Job) -> float:
    """Count the FLOPs in one step's matrix products. Rényi may need only one backward pass."""
    products = [2 * job.batch_size * n * m for n, m in pairwise(job.widths)]
    forward, backward = sum(products), 2 * sum(products) - products[0]
    pass_counts = {"pvi": (2, 2), "renyi": (RENYI_SAMPLE_COUNT, 1)}.get(job.method, (1, 1))
    return pass_counts[0] * forward + pass_counts[1] * backward


def measure_job(network: str, job: Job, peers: list[str]) -> JobResult:
    speed_errbar.fit(job._replace(epochs=1))  # Fills the compilation cache.
    timing = harness.run_in_subprocess("spawn", speed_errbar.time_job, job)
    jax_timing, step_seconds = None, {}
    if "JAX" in peers:
        import speed_jax

        jax_timing = speed_jax.time_job(job)
        step_seconds["JAX"] = jax_timing.step_seconds
    if "PyTorch" in peers:
        import speed_torch

        short_job = job._replace(epochs=min(job.epochs, MAX_TORCH_EPOCH_COUNT))
        step_seconds["PyTorch"] = speed_torch.time_step(short_job)
    return JobResult(network, job, timing, jax_timing, step_seconds)


def print_step_times(results: list[JobResult]) -> None:
    peak, peers = speed_errbar.measure_peak_flops(), list(results[0].peer_step_seconds)
    harness.print_table(
        f"Microseconds per step, in steady state. The core's peak is {peak / 1e9:.0f} GFLOP/s.",
        ["Network", "Batch", "Method", "errbar", *peers, *(f"× {p}" for p in peers), "Of peak"],
        (
            [
                *(network, job.batch_size, f"`{job.method}`"),
                *(f"{1e6 * step:,.1f}" for step in (timing.step_seconds, *peer_steps.values())),
                *(f"{step / timing.step_seconds:.1f}" for step in peer_steps.values()),
                f"{count_flops(job) / timing.step_seconds / peak:.0%}",
            ]
            for network, job, timing, _, peer_steps in results
        ),
    )


def print_fit_times(results: list[JobResult], y_test: np.ndarray, y_std: float) -> None:
    """`y_test` is standardized; `y_std` converts the RMSE back to the target's units."""

    def format_rmse(timing: Timing) -> str:
        return f"{y_std * np.sqrt(np.mean((timing.predictions - y_test) ** 2)):.2f}"

    harness.print_table(
        "Seconds for a process's first fit: JAX compiles, and errbar loads its cached code. "
        "`map` and `dropout` also tune the noise.",
        ["Network", "Steps", "Method", "errbar", "JAX", "× JAX", "errbar's RMSE", "JAX's RMSE"],
        (
            [
                *(network, f"{job.step_count:,}", f"`{job.method}`"),
                *(f"{timing.fit_seconds:.2f}", f"{jax.fit_seconds:.2f}"),
                f"{jax.fit_seconds / timing.fit_seconds:.1f}",
                *map(format_rmse, (timing, jax)),
            ]
            for network, job, timing, jax, _ in results
        ),
    )


def measure_pbp(jobs: dict[str, Job], has_bensemble: bool) -> Iterator[list[str]]:
    """Yield a table row for each of `jobs`, with and without stochastic EP."""
    for network, job in jobs.items():
        if has_bensemble:
            import speed_torch

            peer_seconds = speed_torch.time_bensemble_update(job._replace(epochs=1))
        for method in ("pbp", "pbp with stochastic EP"):
            pbp_job = job._replace(method=method, epochs=job.epochs // 10)
            fit_seconds = min(speed_errbar.fit(pbp_job)[0] for _ in range(4))
            seconds = fit_seconds / (pbp_job.epochs * ROW_COUNT)
            row = [network, method, f"{1e6 * seconds:.2f}"]
            if has_bensemble:
                row += [f"{1e6 * peer_seconds:,.0f}", f"{peer_seconds / seconds:,.0f}"]
            yield row


def main() -> None:
    parser = harness.create_parser(__doc__, uses_uci_data=True)
    parser.add_argument("--methods", default=",".join(METHODS), help="%(default)s")
    parser.add_argument("--networks", default="1x50,2x64,3x256", help=", ".join(NETWORKS))
    options = parser.parse_args()
    methods, networks = options.methods.split(","), options.networks.split(",")
    for unknown in {*methods} - {*METHODS} | {*networks} - {*NETWORKS}:
        parser.error(f"unknown method or network {unknown!r}; --help lists them")

    x, y, x_test, y_test = load_split(ensure_data(["concrete"], options.data), "concrete", 0)
    arrays = [
        ((values - reference.mean(axis=0)) / reference.std(axis=0)).astype(np.float32)
        for values, reference in ((x[:ROW_COUNT], x), (y[:ROW_COUNT], y), (x_test, x))
    ]
    jobs = {network: Job("", *NETWORKS[network], *arrays) for network in networks}
    peers = find_installed_peers()
    harness.print_environment(*sorted({name for peer in peers for name in PEER_PACKAGES[peer]}))

    results = [
        measure_job(network, job._replace(method=method), peers)
        for network, job in jobs.items()
        for method in methods
        if method != "pbp"
    ]
    if results:
        print_step_times(results)
    if results and "JAX" in peers:
        print_fit_times(results, (y_test - y.mean()) / y.std(), y.std())
    if "pbp" in methods:
        has_bensemble = "bensemble" in peers
        header = ["Network", "Method", "errbar", *["bensemble", "× bensemble"] * has_bensemble]
        title = "Microseconds per row update, over a complete fit."
        harness.print_table(title, header, measure_pbp(jobs, has_bensemble))


if __name__ == "__main__":
    harness.run_main(main)
