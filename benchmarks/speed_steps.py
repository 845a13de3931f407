"""The time of one Adam or Langevin step at many layer widths: one core, minimum CPU time.

    python benchmarks/speed_steps.py
    ERRBAR_SIMD_BYTES=64 python benchmarks/speed_steps.py

"Of peak" counts only the FLOPs of the matrix products.
"""

import math
from itertools import pairwise

import single_thread  # noqa: F401

# isort: split
import harness
import numpy as np
from speed_errbar import measure_peak_flops

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.jit.simd.vector import REGISTER_BYTES
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.mixture import Mixture
from errbar.methods.mcmc.sghmc import SGHMCSampler
from errbar.training.optimizer import AdamOptimizer, initialize_theta
from errbar.training.priors import FixedPrior

ROUND_COUNT, STEP_COUNT, BATCH_COUNT = 10, 100, 7
# The method, the inputs and hidden widths, and the batch size.
JOBS = [
    *(("Adam", (8, width), 32) for width in (37, 50, 100)),
    *(("Adam", (8, width, width), 64) for width in (30, 50, 64, 100)),
    *(("Langevin", (8, width, width), 128) for width in (33, 47, 50, 64)),
    ("Langevin", (104, 47, 47), 128),
    ("Langevin", (104, 31, 31, 31), 128),
]


def measure_step(method: str, widths: tuple[int, ...], batch_size: int) -> tuple[float, float]:
    """Return the seconds and the FLOPs of a step. Langevin uses `auto`'s activation and outputs."""
    rng, is_adam = np.random.default_rng(0), method == "Adam"
    likelihood = Gaussian() if is_adam else Mixture()
    activation = "relu" if is_adam else "silu"
    network = Perceptron(widths[0], widths[1:], likelihood.output_count, activation)
    x = rng.normal(size=(BATCH_COUNT * batch_size, widths[0]))
    rows = ArrayData.from_arrays(x, x[:, 0] + rng.normal(size=len(x)))
    objective = network.create_objective(likelihood, rows, batch_size, rng)
    theta = initialize_theta(network, likelihood, rng)
    optimizer = AdamOptimizer(network, objective, theta, (ROUND_COUNT + 1) * STEP_COUNT, 1.0)
    optimizer.run_until(STEP_COUNT)
    prior = FixedPrior(network.weight_count, 1.0)
    sampler = SGHMCSampler(network, objective, prior, optimizer, 0.01, 0.02, rng)

    def run_round() -> None:
        if is_adam:
            optimizer.run_until(optimizer.current_step + STEP_COUNT)
        else:
            sampler.run_steps(STEP_COUNT)

    seconds = min(harness.time_call(run_round)[1] for _ in range(ROUND_COUNT))
    products = [2 * batch_size * math.prod(pair) for pair in pairwise(network.widths)]
    return seconds / STEP_COUNT, 3 * sum(products) - products[0]


def main() -> None:
    harness.create_parser(__doc__).parse_args()
    harness.print_environment()
    peak = measure_peak_flops()

    def format_row(method: str, widths: tuple[int, ...], batch_size: int) -> list[object]:
        seconds, flops = measure_step(method, widths, batch_size)
        layers = "-".join(map(str, widths))
        return [method, layers, batch_size, f"{1e6 * seconds:.1f}", f"{flops / seconds / peak:.0%}"]

    harness.print_table(
        f"Vectors of {REGISTER_BYTES} bytes. The core's peak is {peak / 1e9:.0f} GFLOP/s.",
        ["Method", "Inputs and hidden units", "Batch", "µs per step", "Of peak"],
        (format_row(*job) for job in JOBS),
    )


if __name__ == "__main__":
    harness.run_main(main)
