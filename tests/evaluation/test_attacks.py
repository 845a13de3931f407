import numpy as np
import pandas as pd
import pytest

from errbar.evaluation import attacks
from errbar.evaluation.predictors import EncodedInputs, TablePredictor
from errbar.methods.registry import METHODS
from errbar.tabular.model import TableModel

FAST_METHODS = {
    "auto": "auto:effort=0.05",
    "hmc": "hmc:chains=2:samples=20:warmup=20:leapfrog_steps=8",
    "hmc-linear": "hmc-linear",
}


def fit_predictor(method, task="regression", hidden=8):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((60, 3)), columns=["a", "b", "c"])
    X["color"] = rng.choice(["red", "blue"], 60)
    y = 5 * (X["a"] - X["b"] ** 2 + 0.2 * rng.standard_normal(60)).to_numpy()
    y = y if task == "regression" else np.digitize(y, [-6, 0])
    options = {} if method == "auto" else {"hidden_layer_sizes": hidden}
    method = FAST_METHODS.get(method, f"{method}:epochs=40")
    predictor = TablePredictor(TableModel.fit(X, y, task=task, method=method, **options))
    return predictor, predictor.encode_inputs(X).x, y


@pytest.mark.parametrize(
    ("method", "task"),
    [(name, "regression") for name in METHODS]
    + [(name, "classification") for name in METHODS if name != "pbp"],
)
def test_input_gradients_match_finite_differences(method, task):
    predictor, x, y = fit_predictor(method, task)
    grad = attacks.compute_loss_gradient(predictor.predict(EncodedInputs(x)), y)

    def compute_loss(x):
        return (predictor.predict(EncodedInputs(x)).mean.reshape(len(x), -1) * grad).sum(axis=1)

    step = 2e-3
    offsets = step * np.eye(x.shape[1], dtype=x.dtype)
    expected = np.transpose([compute_loss(x + n) - compute_loss(x - n) for n in offsets]) / (
        2 * step
    )
    errors = np.abs(predictor.compute_mean_gradient(x, grad) - expected) / np.abs(expected).mean()
    # A few steps cross a ReLU's breakpoint, where a finite difference is not the derivative.
    assert np.quantile(errors, 0.9) < 0.02


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_attacks_are_bounded_perturb_only_numeric_inputs_and_increase_nll(task):
    predictor, x, y = fit_predictor("map", task, hidden=(16, 16))
    radius = 0.5 * predictor.compute_input_stds(x)
    grad = attacks.compute_loss_gradient(predictor.predict(EncodedInputs(x)), y)
    direction = attacks.compute_fgsm_direction(predictor, x, grad)
    fgsm_x = x + radius * direction
    pgd_x = x + radius * attacks.compute_pgd_direction(predictor, x, grad, radius, direction)
    for perturbed in (fgsm_x, pgd_x):
        assert np.abs(perturbed - x)[:, :3].max() == pytest.approx(0.5, rel=1e-5)
        assert np.array_equal(perturbed[:, 3:], x[:, 3:])
    clean, fgsm, pgd = (
        -predictor.predict(EncodedInputs(each)).log_prob(y).mean() for each in (x, fgsm_x, pgd_x)
    )
    assert clean + 0.05 < fgsm < pgd
