"""The default method with few rows: against LassoCV on wide tables, and a Gaussian process.

    python benchmarks/few_rows.py --seeds 3

Ratios are geometric means over the seeds of errbar's test RMSE over the peer's.
"""

import warnings
from collections.abc import Callable

import numpy as np
from harness import create_parser, print_environment, print_table
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import LassoCV
from sklearn.metrics import root_mean_squared_error

import errbar

TEST_ROW_COUNT = 500
FIRST_SEED = 100
FUNCTIONS: dict[str, tuple[int, Callable[..., np.ndarray]]] = {
    "sin(6a) cos(2b)": (2, lambda a, b: np.sin(6 * a) * np.cos(2 * b)),
    "exp(ab) + sin(4c)": (3, lambda a, b, c: np.exp(a * b) + np.sin(4 * c)),
    "tanh(3a − 3b) + cd": (4, lambda a, b, c, d: np.tanh(3 * a - 3 * b) + c * d),
    "sin(3a + 2b) + c², of six": (6, lambda a, b, c, *_: np.sin(3 * a + 2 * b) + c**2),
}


def score_wide_table(noise: float, seed: int) -> float:
    """Return the RMSE ratio on 100 rows by 500 columns, of which five are relevant."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(100 + TEST_ROW_COUNT, 500))
    y = x[:, :5] @ (rng.uniform(1, 3, 5) * rng.choice([-1, 1], 5)) + rng.normal(0, noise, len(x))
    ours, theirs = (
        root_mean_squared_error(y[100:], model.fit(x[:100], y[:100]).predict(x[100:]))
        for model in (errbar.BayesianRegressor(random_state=seed), LassoCV())
    )
    return ours / theirs


def score_function(name: str, noise: float, seed: int) -> tuple[float, float]:
    """Return the RMSE ratio and the gain in log-likelihood from 30 rows of the function `name`."""
    rng, (input_count, function) = np.random.default_rng(seed), FUNCTIONS[name]
    x = rng.random((30 + TEST_ROW_COUNT, input_count))
    signal = function(*x.T)
    y = signal / signal.std() + rng.normal(0, noise, len(x))
    kernel = 1.0 * RBF(np.ones(input_count)) + WhiteKernel(0.01)
    peer = GaussianProcessRegressor(
        kernel, normalize_y=True, n_restarts_optimizer=5, random_state=0
    )
    mean, std = peer.fit(x[:30], y[:30]).predict(x[30:], return_std=True)
    dist = errbar.BayesianRegressor(random_state=seed).fit(x[:30], y[:30]).predict_dist(x[30:])
    ratio = root_mean_squared_error(y[30:], dist.mean) / root_mean_squared_error(y[30:], mean)
    return ratio, np.mean(dist.log_prob(y[30:]) - stats.norm.logpdf(y[30:], mean, std))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds)
    warnings.simplefilter("ignore")  # The peers' convergence warnings.
    print_environment("scikit-learn")
    rows = (
        [noise, f"{stats.gmean([score_wide_table(noise, seed) for seed in seeds]):.2f}"]
        for noise in (1, 3)
    )
    print_table("100 rows by 500 columns, against LassoCV", ["Noise", "RMSE ratio"], rows)

    def summarize_function(name: str, noise: float) -> list[object]:
        ratios, gains = zip(*(score_function(name, noise, seed) for seed in seeds), strict=True)
        return [name, noise, f"{stats.gmean(ratios):.2f}", f"{np.mean(gains):+.2f}"]

    header = ["Function", "Noise", "RMSE ratio", "Log-likelihood gain"]
    rows = (summarize_function(name, noise) for name in FUNCTIONS for noise in (0.03, 0.2))
    print_table("30 rows, against a Gaussian process", header, rows)


if __name__ == "__main__":
    main()
