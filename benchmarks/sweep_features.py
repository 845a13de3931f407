"""Measurements of each feature in each interface, with a peer or a FLOP bound as the baseline."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler
from speed_errbar import measure_peak_flops
from sweep_measurement import Cost, measure_call, measure_command, measure_cost, measure_cpu_seconds

import errbar
from errbar.cli.options import TableOptions
from errbar.core.posterior import Posterior
from errbar.tabular.encoding import Encoding

SAMPLE_COUNT = 20
QUANTILES = [0.05, 0.5, 0.95]
MAX_SCORED_ROW_COUNT = 100_000
MAX_STUDY_ROW_COUNT = 50_000
PEER_EPOCH_COUNT = 100

get_peak_flops = cache(measure_peak_flops)


class Measurement(NamedTuple):
    feature: str
    cost: Cost
    baseline: str = ""
    baseline_seconds: float | None = None


@dataclass(frozen=True)
class Case:
    """A synthetic table whose target is a smooth function of at most 8 columns, plus noise."""

    directory: Path
    row_count: int
    column_count: int
    class_count: int | None = None
    hidden: tuple[int, ...] | None = None

    @cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.row_count, self.column_count), np.float32)
        informative_count = min(self.column_count, 8)
        projection = rng.normal(0, informative_count**-0.5, (informative_count, 3))
        y = np.sin(x[:, :8] @ projection).sum(axis=1) + rng.normal(0, 0.2, self.row_count)
        if self.class_count:
            y = y.argsort().argsort() * self.class_count // self.row_count
        return x, y

    @cached_property
    def csv(self) -> Path:
        frame = pd.DataFrame(self.table[0]).add_prefix("x").assign(y=self.table[1])
        path = self.directory / f"{self.row_count}x{self.column_count}-{self.class_count}.csv"
        frame.to_csv(path, index=False)
        return path

    @property
    def task(self) -> str:
        return "classification" if self.class_count else "regression"

    @cached_property
    def fit_baseline(self) -> tuple[str, float]:
        """The label and CPU time of an equal MLPRegressor, extrapolated from one partial epoch."""
        x = self.table[0][:20_000]
        y = np.zeros((len(x), self.class_count) if self.class_count else len(x), np.float32)
        peer = MLPRegressor(hidden_layer_sizes=self.hidden or (50,))
        epoch_seconds = measure_cpu_seconds(lambda: peer.partial_fit(x, y))
        seconds = PEER_EPOCH_COUNT * epoch_seconds * self.row_count / len(x)
        return f"{PEER_EPOCH_COUNT} epochs of MLPRegressor", seconds

    def create_estimator(self, method: str, n_jobs: int = 1) -> Any:
        estimator_type = errbar.BayesianClassifier if self.class_count else errbar.BayesianRegressor
        return estimator_type(method, hidden_layer_sizes=self.hidden, n_jobs=n_jobs)


def measure_reading_features(case: Case, method: str) -> Iterator[Measurement]:
    path, options = case.csv, TableOptions(target=["y"], task=case.task)
    cost, data = measure_call(lambda: options.load(path))
    pandas_seconds = measure_cpu_seconds(lambda: pd.read_csv(path))
    yield Measurement("read", cost, "pandas.read_csv", pandas_seconds)
    cost = measure_cost(lambda: Encoding.fit_transform(data.features))
    scaler_seconds = measure_cpu_seconds(lambda: StandardScaler().fit_transform(data.features))
    yield Measurement("encode", cost, "StandardScaler", scaler_seconds)


def measure_estimator_features(case: Case, method: str) -> Iterator[Measurement]:
    x, y = case.table
    cost, model = measure_call(lambda: case.create_estimator(method).fit(x, y))
    yield Measurement("fit", cost, *case.fit_baseline)
    features = model.model_.encoding.transform(x[:MAX_SCORED_ROW_COUNT])
    yield from _measure_model(case, model, model.posterior_, features, errbar.load)
    one_row = min(measure_cost(lambda: model.predict(x[:1])) for _ in range(20))
    yield Measurement("one row", one_row, "a millisecond", 1e-3)


def measure_module_features(case: Case, method: str) -> Iterator[Measurement]:
    """A normalization layer forces the PyTorch backend; pbp does not support it, so omits it."""
    import torch
    from torch import nn

    import errbar.torch as ebt

    torch.manual_seed(0)
    torch.set_num_threads(1)
    widths = (case.column_count, *(case.hidden or (50,)))
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    layers += [] if method.startswith("pbp") else [nn.LayerNorm(widths[-1]), nn.Dropout(0.05)]
    net = nn.Sequential(*layers, nn.Linear(widths[-1], case.class_count or 1))
    x, y = map(torch.from_numpy, case.table)
    y = y if case.class_count else y.float()[:, None]
    loss = nn.CrossEntropyLoss() if case.class_count else nn.MSELoss()
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for rows in torch.randint(case.row_count, (300, 64)):
        optimizer.zero_grad()
        loss(net(x[rows]), y[rows]).backward()
        optimizer.step()
    cost, fitted = measure_call(lambda: ebt.fit(net, (x, y), method, random_state=0))
    yield Measurement("fit", cost, *case.fit_baseline)
    inputs = x[:MAX_SCORED_ROW_COUNT]
    load = partial(ebt.load, net=net)
    yield from _measure_model(case, fitted, fitted.posterior, inputs, load)


def measure_command_features(case: Case, method: str) -> Iterator[Measurement]:
    model, output_path = case.directory / "model.safetensors", case.directory / "out.csv"
    options = [case.csv, "--target=y", f"--task={case.task}", "--jobs=1"]
    options += [f"--hidden={','.join(map(str, case.hidden))}"] if case.hidden else []
    fit = measure_command("fit", *options, f"--method={method}", f"--out={model}")
    yield Measurement("fit", fit, *case.fit_baseline)
    predict = measure_command("predict", model, case.csv, f"--out={output_path}", "--jobs=1")
    copy_cost = measure_cost(lambda: pd.read_csv(case.csv, dtype=str).to_csv(output_path))
    copy_seconds = copy_cost.cpu_seconds
    yield Measurement("predict", predict, "a second, and pandas copying the file", 1 + copy_seconds)
    if case.row_count <= MAX_STUDY_ROW_COUNT:
        options += [f"--methods={method}", "--splits=1"]
        scores = measure_command("compare", *options)
        yield Measurement("scores", scores, "the fit", fit.cpu_seconds)
        report = measure_command("compare", *options, f"--out={case.directory / 'report.html'}")
        yield Measurement("report", report, "the scores", scores.cpu_seconds)


def measure_parallel_speedup(case: Case, method: str) -> Iterator[Measurement]:
    """Measure `n_jobs` 1 and 2; their wall-clock times are comparable on an idle machine."""
    x, y = case.table
    log_probs = []
    for n_jobs in (1, 2):
        model = case.create_estimator(method, n_jobs)
        yield Measurement(f"fit, n_jobs={n_jobs}", measure_cost(partial(model.fit, x, y)))
        cost, log_prob = measure_call(lambda model=model: model.predict_dist(x).log_prob(y))
        yield Measurement(f"predict, n_jobs={n_jobs}", cost)
        log_probs.append(log_prob)
    if not np.array_equal(*log_probs):
        raise RuntimeError("n_jobs=1 and n_jobs=2 give different results")


def measure_cold_start(case: Case, method: str) -> Iterator[Measurement]:
    options = "fit", case.csv, "--target=y", f"--task={case.task}", f"--method={method}"
    with tempfile.TemporaryDirectory() as empty_cache:
        env = {**os.environ, "ERRBAR_CACHE": empty_cache}
        options += (f"--out={empty_cache}/model",)
        cold, warm = (measure_command(*options, env=env) for _ in range(2))
    yield Measurement("fit with an empty cache", cold, "the next fit", warm.cpu_seconds)


def _measure_model(
    case: Case, model: Any, posterior: Posterior, features: Any, load: Callable[[Path], Any]
) -> Iterator[Measurement]:
    """Measure operations on `model`; all but prediction use at most `MAX_SCORED_ROW_COUNT` rows."""
    x, y = (array[:MAX_SCORED_ROW_COUNT] for array in case.table)
    component_count = len(posterior.compute_outputs(features[:1]).values)
    size, rng = posterior.network.weight_count, np.random.default_rng(0)
    forward_seconds = 2 * size * component_count * case.row_count / get_peak_flops()

    def predict_moments() -> Any:
        dist = model.predict_dist(case.table[0])
        return (dist.probs, dist.epistemic) if case.class_count else (dist.std, dist.mean)

    predict = measure_cost(predict_moments)
    yield Measurement("predict", predict, "its matrix products at peak FLOP/s", forward_seconds)
    predict_seconds = predict.cpu_seconds * len(x) / case.row_count
    if not case.class_count:
        z_values = rng.standard_normal(100_000)
        seconds_per_cdf = measure_cpu_seconds(lambda: special.ndtr(z_values)) / len(z_values)
        baseline_seconds = predict_seconds + seconds_per_cdf * len(x) * component_count
        baseline = "predicting, and one scipy CDF per mixture component", baseline_seconds
        cost = measure_cost(lambda: model.predict_dist(x).quantile(QUANTILES))
        yield Measurement("quantiles", cost, *baseline)
        yield Measurement("CRPS", measure_cost(lambda: model.predict_dist(x).crps(y)), *baseline)
    cost = measure_cost(lambda: model.sample_networks(SAMPLE_COUNT))
    rng_seconds = SAMPLE_COUNT * measure_cpu_seconds(lambda: rng.standard_normal(size, np.float32))
    yield Measurement(f"sample {SAMPLE_COUNT} networks", cost, "numpy's normals", rng_seconds)
    cost = measure_cost(lambda: copy.copy(model).calibrate(x, y))
    yield Measurement("calibrate", cost, "predicting", predict_seconds)
    attack_inputs = features[:2000]
    grad_outputs = posterior.network.asarray(np.ones((len(attack_inputs), case.class_count or 1)))
    cost = measure_cost(lambda: posterior.compute_mean_gradient(attack_inputs, grad_outputs))
    baseline_seconds = 3 * predict_seconds * len(attack_inputs) / len(x)
    yield Measurement("attack step", cost, "three predictions", baseline_seconds)
    path, copy_path = case.directory / "model.safetensors", case.directory / "copy"
    save_cost, load_cost = measure_cost(lambda: model.save(path)), measure_cost(lambda: load(path))
    copy_seconds = measure_cpu_seconds(lambda: copy_path.write_bytes(path.read_bytes()))
    yield Measurement("save", save_cost, "copying the file", copy_seconds)
    yield Measurement("load", load_cost, "copying the file", copy_seconds)


INTERFACES = {
    "reading": measure_reading_features,
    "estimator": measure_estimator_features,
    "torch": measure_module_features,
    "command": measure_command_features,
    "cores": measure_parallel_speedup,
    "first-run": measure_cold_start,
}
