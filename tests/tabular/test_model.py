from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

from errbar.backends.numba.perceptron import Perceptron
from errbar.errors import ErrbarError
from errbar.methods.variational.pvi import PVI
from errbar.tabular.ensemble import Ensemble
from errbar.tabular.model import TableModel


@dataclass(frozen=True, kw_only=True)
class BoundedPVI(PVI):
    """Infers the target's support and uses bins, as the default method does."""

    selects_architecture = True

    def fit_table(self, rows, request, rng):
        likelihood, bins = request.build_likelihood(rows), np.array([[0, -1, 0.5], [1, 0, 1]])
        network = Perceptron(rows.x.shape[1], (12,), likelihood.output_count, "silu", bins)
        return self.fit(network, likelihood, rows, rng).draw_samples(20, rng)


def make_table(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack(
        [rng.uniform(10, 20, row_count), np.ones(row_count), rng.normal(0, 9, row_count)]
    )
    return X, np.exp(X[:, 0] / 4 + rng.normal(0, 0.3, row_count))


MODELS = {
    "laplace": {"method": "laplace:epochs=100", "activation": "tanh"},
    "student": {"method": "pvi:epochs=50", "likelihood": "student-t", "activation": "tanh"},
    "mixture": {"method": "pvi:epochs=50", "likelihood": "mixture", "activation": "silu"},
    "bounded": {"method": "ensemble:epochs=50", "bounds": (-500, 500), "activation": "tanh"},
    "log": {"method": BoundedPVI(epochs=300)},
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    X, y = make_table()
    return TableModel.fit(X, np.column_stack([y, -y]), **MODELS[request.param])


def test_log_transformed_target_is_predicted_in_original_units():
    model = TableModel.fit(*make_table(600), **MODELS["log"])
    X, y = make_table(1000, seed=1)
    dist, median = model.predict_dist(X), np.exp(X[:, 0] / 4)
    assert np.mean(dist.quantile(0.5) / median) == pytest.approx(1, abs=0.03)
    assert np.mean(dist.mean / median) == pytest.approx(np.exp(0.045), abs=0.03)
    true_nll = np.mean(np.log(y * 0.3 * np.sqrt(2 * np.pi * np.e)))
    assert model.score(X, y)["nll"] == pytest.approx(true_nll, abs=0.06)


def test_extreme_inputs_give_finite_results_and_empty_input_empty_ones(model):
    dist = model.predict_dist([[1e30, 1, 0], [15, 1, -1e300], [15, 1, 0]])
    assert np.isfinite([dist.mean, dist.std, *dist.interval(), dist.log_prob(5.0)]).all()
    is_unbounded = np.isinf(model.targets.transform.limits).all(axis=0)
    assert np.all((dist.std[:2] > 2 * dist.std[2])[:, is_unbounded])
    empty = model.predict_dist(np.zeros((0, 3)))
    assert empty.std.shape == empty.interval()[0].shape == empty.crps(0.0).shape == (0, 2)


def test_mean_gradient_matches_finite_differences(model):
    x = model.encoding.transform(make_table(5, seed=1)[0])
    cotangents = np.random.default_rng(0).standard_normal((5, 2))
    gradient = model.compute_mean_gradient(x, cotangents)
    for feature, step in enumerate(np.float32(1e-3) * np.eye(x.shape[1], dtype=np.float32)):
        change = model.predict_encoded(x + step).mean - model.predict_encoded(x - step).mean
        expected = np.sum(change * cotangents, axis=1) / 2e-3
        np.testing.assert_allclose(gradient[:, feature], expected, rtol=0.01, atol=0.02)


def test_sampled_networks_predict_the_same_singly_and_jointly(model):
    X, ensemble = make_table(300, seed=1)[0], Ensemble.from_model(model, 6)
    X = X[model.format_ood_columns(model.encode_rows(X)) == ""]
    joint = ensemble.predict(X)
    assert joint.shape == (6, len(X), 2)
    np.testing.assert_allclose([network.predict(X) for network in ensemble], joint)
    np.testing.assert_allclose(ensemble[2:4].predict(X), joint[2:4])
    np.testing.assert_allclose(ensemble.predict_dist(X).mean, joint.mean(axis=0))
    np.testing.assert_allclose(ensemble.predict_dist(X).epistemic_std, joint.std(axis=0))
    np.testing.assert_array_equal(Ensemble.from_model(model, 6).predict(X), joint)
    assert not np.array_equal(Ensemble.from_model(model, 6, random_state=1).predict(X), joint)


def test_the_torch_module_takes_raw_columns(model):
    torch = pytest.importorskip("torch")
    X, network = make_table(20, seed=1)[0], Ensemble.from_model(model, 1)[0]
    module = network.to_torch()
    assert isinstance(module, torch.nn.Sequential)
    actual = module(torch.tensor(X, dtype=torch.float32)).detach()
    np.testing.assert_allclose(actual, network.predict(X), rtol=1e-4, atol=1e-3)


def test_the_torch_module_of_a_classifier_with_categories():
    torch = pytest.importorskip("torch")
    X, y = make_table()
    frame = pd.DataFrame({"a": X[:, 0], "b": np.where(X[:, 2] > 0, "up", "down")})
    model = TableModel.fit(frame, y > 40, task="classification", method="map:epochs=20")
    network = Ensemble.from_model(model, 1)[0]
    logits = network.to_torch()(torch.tensor(network.torch_inputs(frame))).detach()
    np.testing.assert_allclose(logits.softmax(1), network.predict_proba(frame), atol=1e-5)
    assert network.predict(frame).dtype == bool


@pytest.mark.parametrize("method", ["map", "pbp", "pvi:epochs=200"])
def test_only_distant_rows_are_inflated(method):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (300, 1))
    y = X[:, 0] + rng.normal(0, 0.02, 300)
    model, rows = TableModel.fit(X, y, method=method), np.array([[0.5], [1.01], [3.0]])
    alone = model.predict_encoded(model.encoding.transform(rows))
    dist = model.predict_dist(rows)
    np.testing.assert_allclose(dist.std[:2], alone.std[:2], rtol=0.01)
    np.testing.assert_allclose(dist.mean, alone.mean)
    assert dist.epistemic_std[2] > 2 * y.std()


def test_classifier_is_uncertain_far_outside_training_range():
    X = np.random.default_rng(0).uniform(-1, 1, (200, 1))
    model = TableModel.fit(X, X[:, 0] > 0, task="classification", method="map")
    dist = model.predict_dist([[0.9], [10.0]])
    assert dist.probs[0, 1] > 0.95 > 0.6 > dist.probs[1, 1]
    assert dist.epistemic[1] > 0.6


@pytest.mark.parametrize("value", [0.0, 7e5])
def test_a_constant_target_is_predicted(value):
    X = make_table(50)[0]
    dist = TableModel.fit(X, np.full(50, value), method="laplace:epochs=100").predict_dist(X)
    np.testing.assert_allclose(dist.mean, value, rtol=1e-4, atol=1e-4)
    assert np.all(dist.std > 0)


def test_a_prediction_does_not_follow_later_changes_to_its_input(model):
    X = make_table(600)[0].astype(np.float32)
    expected, dist = model.predict_dist(X).mean, model.predict_dist(X)
    X[:] = 0
    np.testing.assert_array_equal(dist.mean, expected)


def test_partial_fit_raises_for_an_unsupported_method(model):
    with pytest.raises(ErrbarError, match="does not support partial_fit"):
        replace(model, method=PVI()).partial_fit(*make_table())
