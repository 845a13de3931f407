"""errbar's Laplace against laplace-torch: single-thread CPU time, peak memory, log-likelihood.

    python benchmarks/laplace_peer.py
    python benchmarks/laplace_peer.py --cases concrete --splits 20

The peer is in the dependency group `peers`. Each library runs in its own process, after a warm-up
fit that excludes imports and compilation from the timings.
"""

import single_thread  # noqa: F401

# isort: split
import logging
import resource
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import torch
from harness import print_table, time_call
from scipy.stats import norm
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset
from uci_data import ensure_data, load_split

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)  # The warm-up networks are intentionally untrained.

PEER_ROW_COUNT = 64
"""The peer materializes each row's Jacobian, so it predicts only one batch of this size."""

# A forkserver's children do not inherit this process's memory, so their peak is their own.
run_isolated = partial(harness.run_in_subprocess, "forkserver")


class ClassificationTask(NamedTuple):
    net: nn.Module
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor


def create_loader(x: Tensor, y: Tensor, size: int = 256, *, shuffle: bool = False) -> DataLoader:
    return DataLoader(TensorDataset(x, y), batch_size=size, shuffle=shuffle)


def predict_errbar(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, epochs: int | None) -> Any:
    import errbar

    method = errbar.Laplace(epochs=epochs, batch_size=epochs and 64)
    model = errbar.BayesianRegressor(method, hidden_layer_sizes=(50,), random_state=0, n_jobs=1)
    return model.fit(x, y).predict(x_test, return_std=True)


def predict_peer(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, epochs: int) -> Any:
    from laplace import marglik_training

    torch.manual_seed(0)
    inputs, test = (torch.tensor((array - x.mean(0)) / x.std(0)).float() for array in (x, x_test))
    targets = torch.tensor((y - y.mean()) / y.std()).float()[:, None]
    fitted = marglik_training(
        nn.Sequential(nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 1)),
        create_loader(inputs, targets, 64, shuffle=True),
        likelihood="regression",
        optimizer_kwargs={"lr": 1e-2},
        n_epochs=epochs,
        n_hypersteps=20,
        marglik_frequency=10,
    )[0]
    mean, variance = (array.detach().numpy().ravel() for array in fitted(test))
    return mean * y.std() + y.mean(), np.sqrt(variance + fitted.sigma_noise.item() ** 2) * y.std()


def score_on_concrete(
    fit_and_predict: Callable[..., Any], epochs: int | None, root: Path, splits: int
) -> Any:
    results = []
    for split in range(splits):
        x, y, x_test, y_test = load_split(root, "concrete", split)
        if split == 0:
            fit_and_predict(x, y, x_test, 10)
        (mean, std), seconds = time_call(fit_and_predict, x, y, x_test, epochs)
        results.append((seconds, norm.logpdf(y_test, mean, std).mean()))
    return np.mean(results, axis=0)


def benchmark_concrete(root: Path, splits: int) -> Iterator[list[str]]:
    configurations = {
        "laplace-torch `marglik_training`, 300 epochs, batch 64": (predict_peer, 300),
        "errbar, 300 epochs, batch 64": (predict_errbar, 300),
        "errbar, defaults": (predict_errbar, None),
    }
    results = [run_isolated(score_on_concrete, *c, root, splits) for c in configurations.values()]
    for name, (seconds, score) in zip(configurations, results, strict=True):
        yield [name, f"{seconds:.3f}", f"{results[0][0] / seconds:.0f}", f"{score:.3f}"]


def build_digits_task(name: str) -> ClassificationTask:
    """Train the network `name` on scikit-learn's digits, upsampled and noisy for "perceptron"."""
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    order = torch.randperm(len(y))
    train, test = order[:1400], order[1400:]
    if name == "cnn":
        convolutions = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1)
        layers = *convolutions, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)
    else:
        x = interpolate(x, size=28, mode="bilinear").flatten(1)
        train, test = train.repeat(8)[:10_000], test.repeat(3)[:1000]
        layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    noise = 0.0 if name == "cnn" else 0.5
    x_train, x_test = (x[rows] + noise * torch.randn_like(x[rows]) for rows in (train, test))
    net = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(net.parameters(), 2e-3, weight_decay=5e-4)
    for _ in range(20 if name == "cnn" else 5):
        for inputs, labels in create_loader(x_train, y[train], 128, shuffle=True):
            optimizer.zero_grad()
            cross_entropy(net(inputs), labels).backward()
            optimizer.step()
    optimizer.zero_grad()
    return ClassificationTask(net.eval(), x_train, y[train], x_test, y[test])


def fit_errbar_classifier(net: nn.Module, x: Tensor, y: Tensor) -> Callable[[Tensor], Any]:
    import errbar.torch as ebt

    posterior = ebt.fit(net, create_loader(x, y), "laplace", "categorical", random_state=0)
    return lambda rows: posterior.predict_dist(rows).probs


def fit_peer_classifier(net: nn.Module, x: Tensor, y: Tensor) -> Callable[[Tensor], Any]:
    from laplace import Laplace

    fitted = Laplace(net, "classification", "all", "kron")
    fitted.fit(create_loader(x, y))
    fitted.optimize_prior_precision(method="marglik", prior_structure="layerwise")
    return lambda rows: fitted(rows, pred_type="glm", link_approx="mc").detach().numpy()


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_classifier(
    fit_classifier: Callable[..., Any], task: ClassificationTask, row_count: int
) -> tuple[float, ...]:
    """Return fit seconds, ms per predicted row, peak MB, its increase, and log-likelihood."""
    warmup_x = torch.randn(16, 4)
    warmup_net = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    fit_classifier(warmup_net, warmup_x, torch.arange(16) % 3)(warmup_x)
    baseline_megabytes = get_peak_megabytes()
    predict, fit_seconds = time_call(fit_classifier, task.net, task.x, task.y)
    probabilities, predict_seconds = time_call(predict, task.x_test[:row_count])
    score = np.log(probabilities[np.arange(PEER_ROW_COUNT), task.y_test[:PEER_ROW_COUNT]]).mean()
    peak = get_peak_megabytes()
    return fit_seconds, 1000 * predict_seconds / row_count, peak, peak - baseline_megabytes, score


def benchmark_digits(name: str) -> Iterator[list[str]]:
    task = build_digits_task(name)
    peer = run_isolated(measure_classifier, fit_peer_classifier, task, PEER_ROW_COUNT)
    errbar_result = run_isolated(measure_classifier, fit_errbar_classifier, task, len(task.y_test))
    for library, values in (("laplace-torch", peer), ("errbar", errbar_result)):
        yield [library, *map(format, values, (".2f", ".3f", ".0f", ".0f", ".3f"))]
    ratios = np.divide(peer[:4], np.maximum(errbar_result[:4], 1e-3))
    yield ["ratio", *(f"{ratio:.1f}" for ratio in ratios), ""]


def compare_diagonal_variances() -> Iterator[list[str]]:
    from laplace import Laplace

    import errbar
    import errbar.torch as ebt

    torch.manual_seed(0)
    x, labels = torch.randn(200, 6, dtype=torch.float64), torch.randint(3, (200,))
    for likelihood, y in (("gaussian", x[:, :3].sin()), ("categorical", labels)):
        net = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 3)).double()
        noise = 0.3 if likelihood == "gaussian" else None
        method = errbar.Laplace(
            preset="paper", curvature="diagonal", prior_precision=2.0, noise=noise
        )
        posterior = ebt.fit(net, (x, y), method, likelihood).posterior
        task = "regression" if noise else "classification"
        peer = Laplace(net, task, "all", "diag", prior_precision=2.0, sigma_noise=noise or 1.0)
        peer.fit(create_loader(x, y))
        weights = np.sort(posterior.weight_std**2) / peer.posterior_variance.sort().values.numpy()
        expected = peer.functional_variance(peer.backend.jacobians(x)[0]).diagonal(0, 1, 2)
        outputs = posterior.linearized_network.compute_output_moments(x, joint=False)[1] / expected
        yield [likelihood, *(f"{abs(ratio - 1).max():.1e}" for ratio in (weights, outputs))]


def main() -> None:
    parser = harness.create_parser(__doc__, uses_uci_data=True)
    parser.add_argument("--cases", default="concrete,perceptron,cnn,diagonal")
    parser.add_argument("--splits", type=int, default=3, help="the number of concrete splits")
    options = parser.parse_args()
    cases = options.cases.split(",")
    root = ensure_data(["concrete"], options.data) if "concrete" in cases else None
    harness.print_environment("torch", "laplace-torch")
    if root:
        title = f"Concrete, 1x50, training with tuning, mean of {options.splits} splits"
        header = ["", "seconds", "speedup", "log-likelihood"]
        print_table(title, header, benchmark_concrete(root, options.splits))
    header = ["", "fit and tuning, s", "prediction, ms per row", "peak MB", "MB above baseline"]
    header.append(f"log-likelihood of {PEER_ROW_COUNT} rows")
    for name, title in (
        ("perceptron", "784-256-256-10 on 10,000 rows"),
        ("cnn", "Two convolutions and a linear layer on 1,400 digits"),
    ):
        if name in cases:
            print_table(f"{title}, all weights, Kronecker", header, benchmark_digits(name))
    if "diagonal" in cases:
        title = "Diagonal posterior: the maximum relative difference from laplace-torch"
        header = ["likelihood", "weight variances", "output variances"]
        print_table(title, header, compare_diagonal_variances())


if __name__ == "__main__":
    harness.run_main(main)
