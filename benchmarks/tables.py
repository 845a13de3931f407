"""Held-out log-likelihood on raw and small tables, compared with common alternative models.

    python benchmarks/tables.py DIRECTORY

DIRECTORY contains the files named in FILES. The peers receive errbar's encoding of the same
training rows. Their scores are cached under results/, since the Gaussian process is slow.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from harness import create_parser, print_environment, print_table
from joblib import Memory
from scipy import stats
from sklearn import datasets
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, WhiteKernel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from uci_peers import NGBoost

import errbar
from errbar.io.frames import take_rows
from errbar.io.parse_options import ParseOptions
from errbar.io.reader import open_table
from errbar.tabular.dataset import ColumnRoles, Dataset
from errbar.tabular.encoding import Encoding

FILES = {
    "air quality": ("AirQualityUCI.csv", "CO(GT)", ("-200",)),
    "Ames": ("ames_housing.csv", "SalePrice", ()),
    "auto mpg": ("auto-mpg.data", "1", ()),
    "insurance": ("insurance.csv", "charges", ()),
    "penguin mass": ("penguins_raw.csv", "Body Mass (g)", ()),
    "penguin species": ("penguins_raw.csv", "Species", ()),
    "real estate": ("real_estate_valuation.xlsx", "Y house price of unit area", ()),
}
BUNDLED = {"diabetes": "regression", "wine": "classification", "breast_cancer": "classification"}
PEERS = {
    "regression": ("NGBoost", "Gaussian process"),
    "classification": ("logistic regression", "gradient boosting"),
}
MAX_KERNEL_TUNING_ROW_COUNT = 1000


def load_dataset(name: str, directory: Path) -> Dataset:
    if name in BUNDLED:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
        return Dataset(x, y.to_numpy(), ("target",), BUNDLED[name])
    file, target, missing = FILES[name]
    with open_table(directory / file, expected={target}) as table:
        return Dataset.from_table(table, ColumnRoles([target]), ParseOptions(missing))


def score_peer(peer: str, x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray):
    warnings.simplefilter("ignore")
    if peer == "NGBoost":
        return NGBoost(0).fit(x, y).predict_dist(x_test).log_prob(y_test).mean()
    if peer == "Gaussian process":
        kernel = 1.0 * RBF(np.sqrt(x.shape[1])) + 0.01 * DotProduct() + WhiteKernel(0.1)
        subset = np.random.default_rng(0).permutation(len(x))[:MAX_KERNEL_TUNING_ROW_COUNT]
        tuned = GaussianProcessRegressor(kernel, normalize_y=True).fit(x[subset], y[subset])
        process = tuned.set_params(kernel=tuned.kernel_, optimizer=None).fit(x, y)
        return stats.norm.logpdf(y_test, *process.predict(x_test, return_std=True)).mean()
    is_linear = peer == "logistic regression"
    model = LogisticRegression() if is_linear else GradientBoostingClassifier(random_state=0)
    log_probs = model.fit(x, y).predict_log_proba(x_test)
    return log_probs[y_test[:, None] == model.classes_].mean()


def benchmark_table(name: str, options: argparse.Namespace) -> list[str]:
    data = load_dataset(name, options.directory)
    is_regression = data.task == "regression"
    estimator = errbar.BayesianRegressor if is_regression else errbar.BayesianClassifier
    score_peer_cached = Memory("results/tables", verbose=0).cache(score_peer)
    scores, coverage = [], []
    folds = list(KFold(5, shuffle=True, random_state=0).split(data.target))[: options.folds]
    for fold, (train, test) in enumerate(folds):
        x, x_test = take_rows(data.features, train), take_rows(data.features, test)
        y, y_test = data.target[train], data.target[test]
        dist = (
            estimator(options.method, categorical=data.label_rules, random_state=fold)
            .fit(x, y)
            .predict_dist(x_test)
        )
        if is_regression:
            coverage.append(np.mean(abs(dist.cdf(y_test) - 0.5) <= 0.45))
        labels = y if is_regression else np.unique(y, return_inverse=True)[1]
        class_count = None if is_regression else labels.max() + 1
        target = ((y - y.mean()) / y.std())[:, None] if is_regression else labels
        encoding, encoded = Encoding.fit_transform(
            x, categorical=data.label_rules, target=target, class_count=class_count
        )
        arrays = encoded.astype(float), y, encoding.transform(x_test).astype(float), y_test
        peers = [score_peer_cached(peer, *arrays) for peer in PEERS[data.task]]
        scores.append([dist.log_prob(y_test).mean(), *peers])
    errbar_scores, *peer_scores = np.transpose(scores)
    best = int(np.argmax(np.mean(peer_scores, axis=1)))
    differences = errbar_scores - peer_scores[best]
    return [
        name,
        f"{errbar_scores.mean():.3f}",
        f"{peer_scores[best].mean():.3f} ({PEERS[data.task][best]})",
        f"{differences.mean():+.3f} ± {stats.sem(differences):.3f}",
        f"{np.mean(coverage):.1%}" if is_regression else "",
    ]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--tables", default=",".join([*FILES, *BUNDLED]))
    parser.add_argument("--folds", type=int, default=5, choices=range(2, 6))
    options = parser.parse_args()
    print_environment("ngboost", "scikit-learn")
    header = ["Table", f"`{options.method}`", "Better peer", "Difference", "90% coverage"]
    rows = (benchmark_table(name, options) for name in options.tables.split(","))
    print_table("Log-likelihood over cross-validation folds", header, rows)


if __name__ == "__main__":
    main()
