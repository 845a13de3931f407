"""The convergence of HMC with 50 hidden units: R-hat of the test predictions, and CPU time.

    python benchmarks/hmc_convergence.py
    python benchmarks/hmc_convergence.py --sets yacht --methods hmc,hmc:smoothing=false

A UCI set uses its first standard split, and diabetes a random split with 10% test rows.
"""

import single_thread  # noqa: F401

# isort: split
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
from sklearn.datasets import load_diabetes
from uci_data import Split, ensure_data, load_split

from errbar.core.data import ArrayData
from errbar.methods.base import ModelConfig
from errbar.methods.mcmc.convergence import compute_prediction_r_hat
from errbar.methods.registry import resolve_method

HEADER = ["Data", "Method", "CPU s", "Median R-hat", "Worst R-hat", "Test log-likelihood"]


def load_dataset(name: str, directory: Path | None) -> Split:
    if name != "diabetes":
        return load_split(ensure_data([name], directory), name, 0)
    x, y = load_diabetes(return_X_y=True)
    test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 10])
    return Split(x[train], y[train], x[test], y[test])


def measure_methods(split: Split, methods: list[str]) -> Iterator[list[str]]:
    """Yield, for each of `methods`, the cells of `HEADER` after the first."""
    x, y, x_test, y_test = split
    rows, test = (
        ArrayData.from_arrays((inputs - x.mean(0)) / x.std(0), (targets - y.mean()) / y.std())
        for inputs, targets in [(x, y), (x_test, y_test)]
    )
    for method in methods:
        fit_table, rng = resolve_method(method).fit_table, np.random.default_rng(0)
        posterior, seconds = harness.time_call(fit_table, rows, ModelConfig(), rng)
        r_hat = compute_prediction_r_hat(posterior, test.x)
        log_likelihood = posterior.predict_dist(test.x).log_prob(test.y[:, 0]).mean() - np.log(
            y.std()
        )
        values = np.median(r_hat), r_hat.max(), log_likelihood
        yield [method, f"{seconds:.0f}", *(f"{value:.3f}" for value in values)]


def main() -> None:
    parser = harness.create_parser(__doc__, uses_uci_data=True)
    parser.add_argument("--sets", default="diabetes,boston", help="%(default)s")
    methods = "hmc,hmc:prior_std=0.3,hmc:prior_std=1"
    parser.add_argument("--methods", default=methods, help="%(default)s")
    arguments = parser.parse_args()
    harness.print_environment()
    rows = (
        [name, *cells]
        for name in arguments.sets.split(",")
        for cells in measure_methods(
            load_dataset(name, arguments.data), arguments.methods.split(",")
        )
    )
    harness.print_table("Test predictions", HEADER, rows)


if __name__ == "__main__":
    harness.run_main(main)
