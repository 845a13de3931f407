"""A small convolutional network on scikit-learn's digits, with the digits 7, 8 and 9 held out.

    python examples/digits_cnn.py [METHOD ...]

Each method is scored on test images of the digits that it was trained on, and on how well its
predictive entropy detects the held-out digits as out-of-distribution (OOD). The images are from the
UCI data set Optical Recognition of Handwritten Digits.
"""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import errbar.torch as ebt
from errbar import scores
from errbar.likelihoods.categorical import Categorical
from errbar.predictive.chunks import OutputChunks, Outputs

CLASS_COUNT = 7
METHODS = (
    "laplace",
    "laplace:weights=last-layer",
    "map",
    "dropout",
    "pvi",
    "renyi",
    "ensemble",
    "langevin",
    "hmc",
)


def build_network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(16 * 4 * 4, CLASS_COUNT),
    )


def train_network(net: nn.Module, loader: DataLoader) -> nn.Module:
    optimizer = torch.optim.AdamW(net.parameters(), 5e-3)
    for _ in range(40):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
    return net.eval()


def print_scores(name: str, predict_dist, test, x_ood, seconds: float) -> None:
    (x, y), ood_dist = test, predict_dist(x_ood)
    test_dist, y = predict_dist(x), y.numpy()
    is_ood = np.repeat([False, True], [len(x), len(x_ood)])
    values = [
        scores.accuracy(test_dist, y),
        scores.nll(test_dist, y),
        scores.calibration_error(test_dist, y),
        roc_auc_score(is_ood, np.append(test_dist.entropy, ood_dist.entropy)),
    ]
    cells = [name, *(f"{value:.3f}" for value in values), f"{seconds:.1f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(methods) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    is_in_distribution = labels < CLASS_COUNT
    x, x_test, y, y_test = train_test_split(
        images[is_in_distribution],
        labels[is_in_distribution],
        test_size=0.5,
        stratify=labels[is_in_distribution],
        random_state=0,
    )
    loader = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)
    test, x_ood = (x_test, y_test), images[~is_in_distribution]

    start_time = time.process_time()
    net = train_network(build_network(), loader)

    def predict_deterministic(x: torch.Tensor):
        logits = net(x).detach().numpy()
        outputs = Outputs(logits[None], np.zeros((1, 0)))
        return Categorical(CLASS_COUNT).build_predictive(OutputChunks.from_outputs(outputs))

    print("| method | accuracy | NLL | calibration error | OOD AUROC | CPU seconds |")
    print("|---|---|---|---|---|---|")
    print_scores(
        "deterministic network",
        predict_deterministic,
        test,
        x_ood,
        time.process_time() - start_time,
    )
    for method in methods:
        start_time = time.process_time()
        posterior = ebt.fit(net, loader, method, "categorical", random_state=0)
        print_scores(method, posterior.predict_dist, test, x_ood, time.process_time() - start_time)


if __name__ == "__main__":
    main(sys.argv[1:] or METHODS)
