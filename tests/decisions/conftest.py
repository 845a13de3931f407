import numpy as np
import pandas as pd
import pytest

import errbar

FAST_OPTIONS = {"hidden_layer_sizes": 16, "n_jobs": 1}


@pytest.fixture(scope="session")
def mixed_table():
    """Every kind of column, and y = 3·dose + 4·(town is York) + 0.01·days + noise of std 0.3."""
    rng, n = np.random.default_rng(0), 240
    days = rng.integers(0, 300, n)
    X = pd.DataFrame(
        {
            "dose": rng.uniform(0, 2, n),
            "town": rng.choice(["Ayr", "Bath", "York"], n),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "shift": rng.integers(1, 5, n),
            "lab": "north",
        }
    )
    y = 3 * X["dose"] + 4 * (X["town"] == "York") + 0.01 * days + rng.normal(0, 0.3, n)
    return X, y.rename("response")


@pytest.fixture(scope="session")
def regressor(mixed_table):
    return errbar.BayesianRegressor("langevin:epochs=300", **FAST_OPTIONS).fit(*mixed_table)


@pytest.fixture(scope="session")
def classifier(mixed_table):
    X, y = mixed_table
    labels = pd.cut(y, [-99, 4, 7, 99], labels=["low", "middle", "top"]).astype(str)
    return errbar.BayesianClassifier("langevin:epochs=100", **FAST_OPTIONS).fit(X, labels), labels


@pytest.fixture(scope="session")
def two_target_regressor(mixed_table):
    X, y = mixed_table
    targets = pd.DataFrame({"response": y, "cost": 100.0 * X["shift"] + 10 * np.sin(X.index)})
    return errbar.BayesianRegressor("langevin:epochs=100", **FAST_OPTIONS).fit(X, targets), targets
