"""Method strings, capabilities, and a method that is defined outside the package."""

from dataclasses import dataclass, fields

import numpy as np
import pytest

import errbar
from errbar.core.posterior import Samples
from errbar.errors import ErrbarError
from errbar.methods.base import Method
from errbar.methods.registry import METHODS, format_method_label, load_method_class, resolve_method
from errbar.serialization.registry import stored
from errbar.training.optimizer import AdamOptimizer, initialize_theta


@stored("test-snapshots")
@dataclass(frozen=True, kw_only=True)
class SnapshotEnsemble(Method):
    name = "snapshots"
    title = "checkpoints from the second half of one Adam run"

    step_count: int = 400

    def __post_init__(self):
        self.validate_counts("step_count")

    def fit(self, network, likelihood, data, rng):
        theta = initialize_theta(network, likelihood, rng)
        objective = network.create_objective(likelihood, data, 32, rng)
        optimizer = AdamOptimizer(network, objective, theta, self.step_count, 1.0, 0.05)
        thetas = network.asarray(np.zeros((5, len(theta))))
        for index, step in enumerate(np.linspace(self.step_count / 2, self.step_count, 5)):
            optimizer.run_until(step)
            thetas[index] = theta
        return Samples(network, likelihood, thetas)


@pytest.fixture
def registered_method(monkeypatch):
    monkeypatch.setitem(METHODS, SnapshotEnsemble.name, f"{__name__}:SnapshotEnsemble")


def make_linear_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)).astype(np.float32)
    return x, (3 * x[:, 0] - x[:, 1] + 0.3 * rng.normal(size=200)).astype(np.float32)


@pytest.mark.usefixtures("registered_method")
def test_registered_method_fits_saves_and_loads_through_an_estimator(tmp_path):
    x, y = make_linear_data()
    model = errbar.BayesianRegressor("snapshots:step_count=600", random_state=0).fit(x, y)
    assert np.std(model.predict(x) - y) < 0.4
    assert model.predict_dist(x).epistemic_std.min() > 0

    model.save(tmp_path / "model.safetensors")
    loaded = errbar.load(tmp_path / "model.safetensors")
    assert loaded.method == SnapshotEnsemble(step_count=600)
    assert np.array_equal(loaded.predict(x, return_std=True), model.predict(x, return_std=True))


@pytest.mark.usefixtures("registered_method")
def test_registered_method_fits_saves_and_loads_a_module(tmp_path):
    torch, ebt = pytest.importorskip("torch"), pytest.importorskip("errbar.torch")
    x, y = map(torch.from_numpy, make_linear_data())
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(2, 8), torch.nn.GELU(), torch.nn.Linear(8, 1)
    net = torch.nn.Sequential(*layers)
    posterior = ebt.fit(net, (x, y), "snapshots", random_state=0)
    mean = posterior.predict_dist(x).mean
    assert np.std(mean - y.numpy()) < 0.4

    posterior.save(tmp_path / "module.safetensors")
    assert np.array_equal(ebt.load(tmp_path / "module.safetensors", net).predict_dist(x).mean, mean)


def test_registry_keys_equal_method_names():
    assert [load_method_class(name).name for name in METHODS] == list(METHODS)


def test_label_lists_non_default_settings_and_parses_to_equal_settings():
    method = errbar.Renyi(alpha=0, epochs=5, preset="default")
    assert format_method_label(method) == "renyi:epochs=5:alpha=0"
    assert resolve_method(format_method_label(method)) == method


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bayes", "Unknown method 'bayes'; choose from pbp"),
        ("map:epochs", "key=value"),
        ("map:epochs=1,batch_size=2", "with colons"),
        ("map:steps=1", "map has no setting 'steps'"),
        ("map:epochs=true", "epochs must be a positive integer"),
        ("laplace:samples=none", "samples must be a positive integer"),
    ],
)
def test_invalid_method_string_raises(text, message):
    with pytest.raises(ErrbarError, match=message):
        resolve_method(text)


@pytest.mark.parametrize("method_class", [load_method_class(name) for name in METHODS])
def test_supports_partial_fit_agrees_with_the_update_implementation(method_class):
    assert method_class.supports_partial_fit == (method_class.update is not Method.update)


@pytest.mark.parametrize("method_class", [load_method_class(name) for name in METHODS])
def test_docstring_names_every_setting(method_class):
    assert [f.name for f in fields(method_class) if f"{f.name}:" not in method_class.__doc__] == []
