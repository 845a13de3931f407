"""The inputs behind the format-1 fixtures, and the predictions that are compared.

The fixtures were written by running this file with commit e82b083 installed. It uses only the
documented interface, so the same functions evaluate the loaded files today.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import errbar
from errbar.cli import main

DIRECTORY = Path(__file__).parent
ROW_COUNT, TRAIN_ROW_COUNT = 240, 200

# name: (method, target, likelihood, is_calibrated)
TABLE_CASES = {
    "pbp": ("pbp", "linear", "auto", False),
    "laplace": ("laplace", "two", "auto", True),
    "laplace-diagonal": ("laplace:curvature=diagonal:samples=16", "linear", "student-t", True),
    "laplace-last-layer": ("laplace:weights=last-layer", "linear", "auto", False),
    "laplace-full-classes": ("laplace:curvature=full:samples=16", "labels", "auto", True),
    "renyi": ("renyi:draws=8", "linear", "auto", False),
    "pvi": ("pvi:draws=8", "linear", "mixture", True),
    "pvi-activations-classes": ("pvi:draws=8:predict_by=activations", "integers", "auto", False),
    "map": ("map", "linear", "heteroscedastic", False),
    "dropout-classes": ("dropout:samples=8", "labels", "auto", True),
    "hmc": ("hmc:warmup=20:samples=20:leapfrog_steps=8:draws=8", "linear", "auto", False),
    "hmc-linear": ("hmc-linear:draws=8", "linear", "auto", False),
    "ensemble": ("ensemble:members=3", "linear", "heteroscedastic", True),
    "langevin-classes": ("langevin:chains=2:draws=4", "integers", "auto", False),
    "auto": ("auto:effort=0.02", "linear", "auto", False),
    "auto-log": ("auto:effort=0.02", "skewed", "auto", True),
    "auto-log-shift": ("auto:effort=0.02", "near-zero", "auto", False),
}
# name: (method, architecture, likelihood, is_calibrated)
MODULE_CASES = {
    "pbp": ("pbp:epochs=5", "stack", "gaussian", False),
    "laplace": ("laplace", "convolution", "gaussian", True),
    "laplace-classes": ("laplace:samples=16", "convolution", "categorical", True),
    "laplace-last-layer": ("laplace:weights=last-layer", "convolution", "bernoulli", False),
    "laplace-embedding": ("laplace:epochs=3", "embedding", "categorical", False),
    "renyi": ("renyi:epochs=3:draws=8", "stack", "student-t", False),
    "pvi": ("pvi:epochs=3:draws=8", "convolution", "categorical", False),
    "map": ("map:epochs=3", "stack", "heteroscedastic", False),
    "dropout": ("dropout:epochs=3:samples=8", "convolution", "categorical", False),
    "hmc": ("hmc:warmup=5:samples=5:leapfrog_steps=3:draws=8", "stack", "gaussian", False),
    "ensemble": ("ensemble:epochs=3:members=3", "convolution", "gaussian", False),
    "langevin": ("langevin:epochs=10:chains=2:draws=4", "stack", "gaussian", True),
}


def make_table():
    """Return a frame with every column type, and a dict of targets."""
    rng = np.random.default_rng(0)
    size, town = rng.uniform(0, 4, ROW_COUNT).round(2), rng.choice(["Ayr", "Bath"], ROW_COUNT)
    X = pd.DataFrame(
        {
            "size": np.where(size < 0.2, np.nan, size),
            "town": town,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(ROW_COUNT) % 50, "D"),
            "shop": [f"shop {index % 70}" for index in range(ROW_COUNT)],
            "site": "main",
        }
    )
    linear = size + (town == "Ayr") + rng.normal(0, 0.2, ROW_COUNT)
    return X, {
        "linear": linear,
        "two": np.column_stack([linear, 10 - 3 * size + rng.normal(size=ROW_COUNT)]),
        "skewed": np.exp(2 * linear),
        "near-zero": np.exp(1.5 * linear) * rng.exponential(size=ROW_COUNT),
        "labels": np.where(linear > 2.5, "dear", "cheap"),
        "integers": np.digitize(linear, [1.5, 3]),
    }


def make_query_table():
    """Return rows inside the training range, one with a level in another letter case."""
    X = make_table()[0][7:50:13].reset_index(drop=True)
    X.loc[0, "size"], X.loc[1, "town"] = np.nan, "BATH"
    return X


def make_text_table():
    """Return a table of text cells with a unit, a currency, day-first dates and a missing code."""
    index = np.arange(60)
    return pd.DataFrame(
        {
            "mass": [f"{value % 23 + 1.5} kg" for value in index],
            "price": [f"${value % 17 * 10 + 5}" for value in index],
            "sold": [f"{value % 28 + 1:02}/03/2024" for value in index],
            "grade": np.where(index % 9 == 4, -99, index % 5),
            "region": np.array(["NA", "EU", "Co", "CO"])[index % 4],
            "y": index % 23 + index % 17 + index % 4,
        }
    )


def make_module_case(architecture, likelihood):
    """Return a seeded module, its inputs and its targets."""
    import torch
    from torch import nn

    rng = np.random.default_rng(0)
    x = torch.tensor(rng.normal(size=(80, 16)), dtype=torch.float32)
    signal = x[:, :4].sum(1) + torch.tensor(rng.normal(0, 0.3, 80), dtype=torch.float32)
    y = {"categorical": (signal > 0).long(), "bernoulli": (signal > 0).float()}.get(
        likelihood, 100 + 20 * signal
    )
    output_count = 2 if likelihood in ("categorical", "heteroscedastic") else 1
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if architecture == "stack":
            x, layers = 50 * x + 7, [nn.Linear(16, 8), nn.ReLU()]
        elif architecture == "embedding":
            x, layers = (x[:, :4] + 2).clip(0, 4).long(), [nn.Embedding(5, 2, 0), nn.Flatten()]
        else:
            x = x.reshape(-1, 1, 4, 4)
            layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Dropout()]
        return nn.Sequential(*layers, nn.Linear(8, output_count)), x, y


def summarize_predictions(dist):
    """Return the class probabilities, or the mean, std and 90% interval, as one array."""
    if hasattr(dist, "probs"):
        return dist.probs
    return np.array([dist.mean, dist.std, *dist.interval()])


def write_fixtures():
    import errbar.torch as ebt

    expected = {}
    (X, targets), train = make_table(), slice(TRAIN_ROW_COUNT)
    for name, (method, target, likelihood, is_calibrated) in TABLE_CASES.items():
        y = targets[target]
        estimator = errbar.BayesianClassifier if "classes" in name else errbar.BayesianRegressor
        hidden = None if method.startswith("hmc-linear") else 2
        model = estimator(method, hidden_layer_sizes=hidden, likelihood=likelihood)
        model.fit(X[train], y[train])
        if is_calibrated:
            model.calibrate(X[TRAIN_ROW_COUNT:], y[TRAIN_ROW_COUNT:])
        model.save(DIRECTORY / f"table-{name}.safetensors")
        expected[f"table-{name}"] = summarize_predictions(model.predict_dist(make_query_table()))

    with tempfile.TemporaryDirectory() as directory:
        make_text_table().to_csv(f"{directory}/text.csv", index=False)
        path = DIRECTORY / "command.safetensors"
        options = ["--target", "y", "--method", "laplace", "--hidden", "2", "--na", "-99", "--out"]
        assert main(["fit", f"{directory}/text.csv", *options, str(path)]) == 0
        dist = errbar.load(path).predict_dist(make_text_table()[:8])
        expected["command"] = summarize_predictions(dist)

    for name, (method, architecture, likelihood, is_calibrated) in MODULE_CASES.items():
        net, x, y = make_module_case(architecture, likelihood)
        posterior = ebt.fit(net, (x[:60], y[:60]), method, likelihood, random_state=0)
        if is_calibrated:
            posterior = posterior.calibrate(x[60:], y[60:])
        posterior.save(DIRECTORY / f"module-{name}.safetensors")
        expected[f"module-{name}"] = summarize_predictions(posterior.predict_dist(x[:4]))

    lines = [
        f"{json.dumps(name)}: {json.dumps(np.round(values.astype(float), 7).tolist())}"
        for name, values in expected.items()
    ]
    (DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures()
