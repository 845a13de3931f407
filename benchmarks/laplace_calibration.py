"""Post hoc Laplace on trained networks, against laplace-torch: coverage and test NLL.

    python benchmarks/laplace_calibration.py
    python benchmarks/laplace_calibration.py --tasks classification --method laplace:preset=paper

The peer is in the dependency group `peers`. Each network is trained once with Adam, without weight
decay, and is cached together with the peer's scores. Figures are means over random 70/30 splits.
"""

import single_thread  # noqa: F401

# isort: split
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import torch
from platformdirs import user_cache_path
from sklearn import datasets
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, nll_loss
from torch.utils.data import DataLoader, TensorDataset
from uci_data import ensure_data, load_table

import errbar.torch as ebt
from errbar import scores

REGRESSION_SETS = ["concrete", "energy", "yacht", "wine"]
CLASSIFICATION_SETS = ["digits", "breast-cancer", "cultivars", "moons", "diabetes", "noisy-digits"]
HIDDEN_LAYER_SIZES = [(50,), (256, 256)]
STEP_COUNTS = {"early": 300, "converged": 3000}
COVERAGE_RANGE, NLL_TOLERANCE = (0.85, 0.96), 0.02
CACHE_DIRECTORY = Path(os.environ.get("ERRBAR_CACHE") or user_cache_path("errbar"), "networks")


class Case(NamedTuple):
    dataset: str
    hidden_layer_sizes: tuple[int, ...]
    training: str


class TrainedNetwork(NamedTuple):
    net: nn.Module
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    peer_scores: list[float]


def load_classification_table(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a scikit-learn set. "diabetes" and "noisy-digits" have label noise."""
    if name == "moons":
        return datasets.make_moons(500, noise=0.1, random_state=0)
    if name == "diabetes":
        x, y = datasets.load_diabetes(return_X_y=True)
        return x, (y > np.median(y)).astype(int)
    loaders = {"breast-cancer": datasets.load_breast_cancer, "cultivars": datasets.load_wine}
    x, y = loaders.get(name, datasets.load_digits)(return_X_y=True)
    rng, noise_rate = np.random.default_rng(0), 0.2 * (name == "noisy-digits")
    return x, np.where(rng.random(len(y)) < noise_rate, rng.permutation(y), y)


def split_table(name: str, seed: int, root: Path | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the standardized training inputs and targets, then the test inputs and targets."""
    is_regression = name not in CLASSIFICATION_SETS
    if is_regression:
        x, y = load_table(ensure_data([name], root), name)
    else:
        x, y = load_classification_table(name)
    train, test = np.split(np.random.default_rng(seed).permutation(len(x)), [int(0.7 * len(x))])

    def standardize_columns(values: np.ndarray) -> Tensor:
        mean, std = values[train].mean(0), values[train].std(0)
        return torch.tensor((values - mean) / np.where(std > 0, std, 1)).float()

    inputs = standardize_columns(x)
    targets = standardize_columns(y.reshape(-1, 1)) if is_regression else torch.tensor(y)
    return inputs[train], targets[train], inputs[test], targets[test]


def build_network(case: Case, x: Tensor, y: Tensor) -> nn.Module:
    sizes = x.shape[1], *case.hidden_layer_sizes, 1 if y.is_floating_point() else int(y.max()) + 1
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def train_network(net: nn.Module, x: Tensor, y: Tensor, step_count: int) -> None:
    optimizer = torch.optim.Adam(net.parameters(), 3e-3, fused=True)
    compute_loss = mse_loss if y.is_floating_point() else cross_entropy
    for rows in torch.randint(len(x), (step_count, 64)):
        compute_loss(net(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()


def score_peer(net: nn.Module, x: Tensor, y: Tensor, x_test: Tensor, y_test: Tensor) -> list[float]:
    """Return the NLL, and for regression the coverage, of laplace-torch tuned by the evidence."""
    from laplace import Laplace

    is_regression = y.is_floating_point()
    peer = Laplace(net, "regression" if is_regression else "classification", "all", "kron")
    peer.fit(DataLoader(TensorDataset(x, y), batch_size=256))
    log_prior, log_noise = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.Adam([log_prior, log_noise], 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        noise = log_noise.exp() if is_regression else None
        (-peer.log_marginal_likelihood(log_prior.exp(), noise)).backward()
        optimizer.step()
    predictions = [peer(batch) for batch in x_test.split(16)]
    if not is_regression:
        return [nll_loss(torch.cat(predictions).log(), y_test).item()]
    mean, variance = (torch.cat(arrays).flatten() for arrays in zip(*predictions, strict=True))
    dist = torch.distributions.Normal(mean, (variance + peer.sigma_noise**2).sqrt())
    is_covered = (dist.cdf(y_test[:, 0]) - 0.5).abs() < 0.45
    return [-dist.log_prob(y_test[:, 0]).mean().item(), is_covered.float().mean().item()]


def load_network(case: Case, seed: int, root: Path | None) -> TrainedNetwork:
    """Read the network of `case` and the peer's scores from the cache, computing them if absent."""
    torch.manual_seed(seed)
    x, y, x_test, y_test = split_table(case.dataset, seed, root)
    net = build_network(case, x, y)
    name = "-".join(map(str, (case.dataset, *case.hidden_layer_sizes, case.training, seed)))
    path = CACHE_DIRECTORY / f"{name}.pt"
    if not path.exists():
        train_network(net, x, y, STEP_COUNTS[case.training])
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save((net.state_dict(), score_peer(net, x, y, x_test, y_test)), path)
    state, peer_scores = torch.load(path)
    net.load_state_dict(state)
    return TrainedNetwork(net.eval(), x, y, x_test, y_test, peer_scores)


def score_network(trained: TrainedNetwork, method: str) -> list[float]:
    """Return errbar's NLL, its coverage or else the plain network's NLL, and the peer's scores."""
    net, x, y, x_test, y_test, peer_scores = trained
    dist = ebt.fit(net, (x, y), method, random_state=0).predict_dist(x_test)
    targets = y_test.flatten().numpy()
    if y.is_floating_point():
        return [scores.nll(dist, targets), scores.coverage(dist, targets), *peer_scores]
    return [scores.nll(dist, targets), cross_entropy(net(x_test), y_test).item(), *peer_scores]


def iter_rows(
    names: list[str], method: str, split_count: int, root: Path | None
) -> Iterator[list[str]]:
    """Yield a table row for each case of the data sets `names`, then a row of means."""
    results, pass_count = [], 0
    for case in map(Case._make, itertools.product(names, HIDDEN_LAYER_SIZES, STEP_COUNTS)):
        networks = (load_network(case, seed, root) for seed in range(split_count))
        values = np.mean([score_network(trained, method) for trained in networks], axis=0)
        if case.dataset in CLASSIFICATION_SETS:
            has_passed = values[0] <= min(values[1:]) + NLL_TOLERANCE
        else:
            has_passed = COVERAGE_RANGE[0] <= values[1] <= COVERAGE_RANGE[1]
        results.append(values)
        pass_count += has_passed
        label = f"{case.dataset}, {'-'.join(map(str, case.hidden_layer_sizes))}, {case.training}"
        yield [label, *(f"{value:.3f}" for value in values), "yes" if has_passed else "no"]
    means = (f"{value:.3f}" for value in np.mean(results, axis=0))
    yield ["mean", *means, f"{pass_count} of {len(results)}"]


def main() -> None:
    parser = harness.create_parser(__doc__, uses_uci_data=True)
    parser.add_argument("--tasks", default="regression,classification")
    parser.add_argument("--method", default="laplace")
    parser.add_argument("--splits", type=int, default=3, help="the number of random splits")
    options = parser.parse_args()
    harness.print_environment("torch", "laplace-torch")
    tables = {
        "regression": (
            REGRESSION_SETS,
            ["90% coverage", "peer's NLL", "peer's coverage", "coverage of 85 to 96%"],
        ),
        "classification": (
            CLASSIFICATION_SETS,
            ["plain network's NLL", "peer's NLL", f"within {NLL_TOLERANCE} of the better"],
        ),
    }
    for task in options.tasks.split(","):
        names, columns = tables[task]
        rows = iter_rows(names, options.method, options.splits, options.data)
        harness.print_table(f"{options.method}, {task}", ["", "NLL", *columns], rows)


if __name__ == "__main__":
    harness.run_main(main)
