"""The coverage of `compute_effect` and the ranking of `compute_importance`, on simulated tables.

python benchmarks/effects.py --seeds 10
"""

import single_thread  # noqa: F401

# isort: split
import argparse

import numpy as np
import pandas as pd

import errbar

LEVEL_EFFECTS = {"a": 0.0, "b": 1.0, "c": -0.7}


def evaluate_friedman(X: pd.DataFrame) -> pd.Series:
    interaction = 10 * np.sin(np.pi * X["x0"] * X["x1"])
    return interaction + 20 * (X["x2"] - 0.5) ** 2 + 10 * X["x3"] + 5 * X["x4"]


def evaluate_additive(X: pd.DataFrame) -> pd.Series:
    curves = np.sin(2 * np.pi * X["x0"]) + 6 * (X["x1"] - 0.5) ** 2 + 1.5 * X["x2"]
    return curves + X["group"].map(LEVEL_EFFECTS)


PROBLEMS = {  # The mean function, the noise std and the relevant columns.
    "friedman": (evaluate_friedman, 1.0, ["x0", "x1", "x2", "x3", "x4"]),
    "additive": (evaluate_additive, 0.5, ["x0", "x1", "x2", "group"]),
}


def run_trial(problem: str, row_count: int, seed: int) -> dict:
    """Return the coverage of the 90% bands, and whether the relevant columns rank first."""
    evaluate, noise_std, relevant = PROBLEMS[problem]
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.random((row_count, 7))).add_prefix("x")
    X["group"] = rng.choice(list(LEVEL_EFFECTS), row_count)
    y = evaluate(X) + rng.normal(0, noise_std, row_count)
    model = errbar.BayesianRegressor(random_state=seed, n_jobs=1).fit(X, y)
    coverage = {}
    for name in [*relevant, "x6"]:
        effect = model.compute_effect(
            X, name, values=None if name == "group" else np.r_[0.02:1:0.12]
        )
        truth = pd.Series([evaluate(X.assign(**{name: value})).mean() for value in effect["value"]])
        coverage[name] = truth.between(effect["lower"], effect["upper"]).mean()
    ranking = model.compute_importance(X, y)["feature"]
    return {
        "problem": problem,
        "rows": row_count,
        "relevant_coverage": np.mean([coverage[name] for name in relevant]),
        "irrelevant_coverage": coverage["x6"],
        "is_ranking_correct": set(ranking[: len(relevant)]) == set(relevant),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 1000])
    arguments = parser.parse_args()
    trials = pd.DataFrame(
        run_trial(problem, row_count, seed)
        for problem in PROBLEMS
        for row_count in arguments.rows
        for seed in range(arguments.seeds)
    )
    print(trials.groupby(["problem", "rows"]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
