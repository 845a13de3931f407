"""errbar's HMC against NumPyro's NUTS: agreement, and effective samples per CPU-second.

    python benchmarks/hmc_peer.py
    python benchmarks/hmc_peer.py --activations tanh --samples 2000

The peer is in the dependency group `peers`. Both libraries sample the same model in float32 on one
thread, with four chains in sequence. The times include warm-up and exclude compilation. The exit
status is 1 if the predictive distributions differ by more than their Monte Carlo error.
"""

import single_thread  # noqa: F401

# isort: split
import logging
import sys
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import print_table, time_call
from scipy.stats import norm

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.likelihoods.gaussian import Gaussian
from errbar.methods.mcmc.convergence import compute_effective_sample_size, compute_r_hat
from errbar.methods.mcmc.hmc import HMC
from errbar.training.optimizer import NOISE_PRIOR_PRECISION

CHAIN_COUNT, HIDDEN_SIZE, PRIOR_STD = 4, 10, 1.0
ROW_COUNT, TEST_ROW_COUNT, INPUT_COUNT = 100, 50, 3
MAX_Z_SCORE = 4.0
"""The chance that any of 150 standard normal values exceeds this in magnitude is below 1%."""


def generate_rows(row_count: int, scale: float, rng: np.random.Generator) -> ArrayData:
    """Return a nonlinear regression whose inputs have the standard deviation `scale`."""
    x = scale * rng.normal(size=(row_count, INPUT_COUNT))
    y = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + 0.3 * rng.normal(size=row_count)
    return ArrayData.from_arrays(x, y)


def sample_errbar(
    rows: ArrayData, x_test: np.ndarray, activation: str, warmup: int, samples: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the means (chains, samples, rows), noise stds (chains, samples, 1) and CPU time."""
    network, rng = Perceptron(INPUT_COUNT, (HIDDEN_SIZE,), 1, activation), np.random.default_rng(0)
    HMC(warmup=10, samples=10, leapfrog_steps=4).fit(network, Gaussian(), rows, rng)
    draws = CHAIN_COUNT * samples
    method = HMC(
        chains=CHAIN_COUNT, prior_std=PRIOR_STD, warmup=warmup, samples=samples, draws=draws
    )
    posterior, seconds = time_call(method.fit, network, Gaussian(), rows, rng)
    means, raw_noise, _ = posterior.compute_outputs(x_test)
    shape = CHAIN_COUNT, samples, -1
    return means.reshape(shape), Gaussian().to_scale(raw_noise).reshape(shape), seconds


def sample_numpyro(
    rows: ArrayData, x_test: np.ndarray, activation: str, warmup: int, samples: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the results of `sample_errbar` for NUTS with NumPyro's default settings."""
    import jax
    import numpyro
    from numpyro.distributions import Normal
    from numpyro.infer import MCMC, NUTS

    shapes = {
        "w1": (INPUT_COUNT, HIDDEN_SIZE),
        "b1": (HIDDEN_SIZE,),
        "w2": (HIDDEN_SIZE,),
        "b2": (),
    }

    def compute_mean(x: Any, weights: dict[str, Any]) -> Any:
        hidden = getattr(jax.nn, activation)(x @ weights["w1"] + weights["b1"])
        return hidden @ weights["w2"] + weights["b2"]

    def define_model() -> None:
        prior = Normal(0, PRIOR_STD)
        weights = {key: numpyro.sample(key, prior.expand(shape)) for key, shape in shapes.items()}
        log_noise = numpyro.sample("log_noise", Normal(0, NOISE_PRIOR_PRECISION**-0.5))
        mean = compute_mean(rows.x, weights)
        numpyro.sample("y", Normal(mean, jax.numpy.exp(log_noise)), obs=rows.y[:, 0])

    def run_chain(key: Any) -> Any:
        mcmc = MCMC(NUTS(define_model), num_warmup=warmup, num_samples=samples, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    keys = jax.random.split(jax.random.PRNGKey(0), CHAIN_COUNT)
    compiled = jax.jit(partial(jax.lax.map, run_chain)).lower(keys).compile()
    draws, seconds = time_call(lambda: jax.block_until_ready(compiled(keys)))
    means = jax.vmap(jax.vmap(partial(compute_mean, x_test)))(draws)
    return np.asarray(means), np.exp(draws["log_noise"])[..., None], seconds


def compute_z_scores(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the difference of the means of two (chains, samples, rows) in Monte Carlo errors."""
    variance = sum(
        values.var(axis=(0, 1)) / compute_effective_sample_size(values)
        for values in (first, second)
    )
    return (first.mean(axis=(0, 1)) - second.mean(axis=(0, 1))) / np.sqrt(variance)


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--activations", default="tanh,relu", help="%(default)s")
    parser.add_argument("--warmup", type=int, default=200, help="per chain: %(default)s")
    parser.add_argument("--samples", type=int, default=400, help="per chain: %(default)s")
    arguments = parser.parse_args()
    harness.print_environment("numpyro", "jax")
    logging.disable(logging.WARNING)  # The run that triggers compilation does not converge.
    rng = np.random.default_rng(0)
    rows, test = generate_rows(ROW_COUNT, 1.0, rng), generate_rows(TEST_ROW_COUNT, 1.5, rng)
    speeds, agreement, max_z_score = [], [], 0.0
    for activation in arguments.activations.split(","):
        statistics = []
        for library, sample in {"errbar": sample_errbar, "NumPyro": sample_numpyro}.items():
            means, noise, seconds = sample(
                rows, test.x, activation, arguments.warmup, arguments.samples
            )
            sizes = compute_effective_sample_size(means)
            rates = (f"{size / seconds:.0f}" for size in (np.median(sizes), sizes.min()))
            r_hat = f"{compute_r_hat(means).max():.3f}"
            speeds.append(
                (activation, library, f"{seconds:.1f}", r_hat, f"{np.median(sizes):.0f}", *rates)
            )
            squared_deviations = (means - means.mean(axis=(0, 1))) ** 2
            statistics.append((means, squared_deviations, norm.cdf(test.y[:, 0], means, noise)))
        z_scores = list(map(compute_z_scores, *statistics))
        cells = (f"{np.sqrt(np.mean(z**2)):.2f}, {abs(z).max():.2f}" for z in z_scores)
        agreement.append((activation, *cells))
        max_z_score = max(max_z_score, np.abs(z_scores).max())
    header = ["CPU s", "Worst R-hat", "Median ESS", "Median ESS/s", "Worst ESS/s"]
    print_table("Test predictions", ["Activation", "Library", *header], speeds)
    title = "Difference in Monte Carlo standard errors: RMS and maximum over the test rows"
    print_table(title, ["Activation", "Mean", "Epistemic variance", "CDF at the target"], agreement)
    if max_z_score > MAX_Z_SCORE:
        sys.exit(f"error: the samplers differ by {max_z_score:.1f} Monte Carlo standard errors.")


if __name__ == "__main__":
    harness.run_main(main)
