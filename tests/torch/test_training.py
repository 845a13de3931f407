"""Training a module: batch norm, monitors, autocast and host synchronization."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import errbar.torch as ebt
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.objective import ModuleObjective
from errbar.errors import ErrbarError
from errbar.utils import arrays

OPTIMIZERS = ["map", "pvi:draws=4", "ivon:draws=4", "swag:draws=4"]


def build_batch_norm_mlp(output_count=2, dropout=0.0):
    layers = nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(16, output_count))


def generate_offset_sequences(count):
    """Return inputs whose large offset saturates a network unless batch norm removes it."""
    x = torch.randn(count, 3)
    return (40 + 5 * x)[:, None], (x[:, 0] > x[:, 1]).long()


@pytest.mark.parametrize(
    "method",
    [*OPTIMIZERS, "laplace", "dropout", "ensemble:members=2", "langevin:chains=1:draws=4"],
)
def test_untrained_batch_norm_network_trains(method):
    x, y = generate_offset_sequences(256)
    x, y = x[y.argsort()], y.sort().values
    net = build_batch_norm_mlp(dropout=0.1).insert(0, nn.Flatten())
    settings = ":epochs=12:batch_size=64" + ":learning_rate=0.03" * ("langevin" not in method)
    settings = settings.replace("0.03", "0.3") if "ivon" in method else settings
    posterior = ebt.fit(net, (x, y), method + settings, random_state=0)
    assert (posterior.predict_dist(x).probs.argmax(1) == y.numpy()).mean() > 0.9
    assert not net[2].running_mean.any()


@pytest.mark.parametrize("method", ["map", "pvi:draws=3", "langevin:chains=1:draws=3"])
def test_each_sample_has_its_own_batch_norm_statistics(method, tmp_path):
    x, y = generate_offset_sequences(100)
    net = build_batch_norm_mlp().insert(0, nn.Flatten())
    posterior = ebt.fit(net, (x, y), f"{method}:epochs=6", random_state=0)
    samples = posterior.sample_networks(3)
    for sample in samples:
        variance, mean = torch.var_mean(sample[:2](x), 0)
        torch.testing.assert_close(sample[2].running_mean, mean)
        torch.testing.assert_close(sample[2].running_var, variance)
    expected = torch.stack([sample(x).softmax(1) for sample in samples]).mean(0).detach()
    posterior.save(tmp_path / "posterior")
    loaded = ebt.load(tmp_path / "posterior", net)
    np.testing.assert_allclose(loaded.predict_dist(x).probs, expected, atol=1e-5)
    assert loaded.moments().keys() == dict(net.named_parameters()).keys()


def test_batch_norm_outside_the_posterior_keeps_its_statistics():
    x, y, net = torch.randn(41, 3), torch.randint(2, (41,)), build_batch_norm_mlp()
    frozen = copy.deepcopy(net)
    frozen[1].requires_grad_(False)
    for module, subset in ((net, "last-layer"), (frozen, "all")):
        posterior = ebt.fit(module, (x, y), "ivon:epochs=1", subset=subset, random_state=0)
        assert not posterior.sample_networks(1)[0][1].running_mean.any()


def test_batch_norm_accepts_batches_of_one_row():
    x, y = torch.randn(5, 3), torch.tensor([0, 1, 0, 1, 0])
    posterior = ebt.fit(build_batch_norm_mlp(), (x, y), "pvi:epochs=1:batch_size=2")
    assert np.isfinite(posterior.predict_dist(x).probs).all()


def test_noise_scale_excludes_the_variation_of_batch_statistics():
    x = torch.randn(256, 3)
    y = x[:, 0] + 0.05 * torch.randn(256)
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    nn.init.zeros_(net[1].weight)
    method = "pvi:epochs=10:batch_size=16:learning_rate=0.05:draws=8"
    dist = ebt.fit(net, (x, y), method, random_state=0).predict_dist(x)
    assert dist.aleatoric_std.mean() < 0.15  # The mean of 16 rows varies by 0.25.


@pytest.fixture
def deep_problem(generate_images):
    """A convolutional network that is just deep, and its rows."""
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 28, 3)
    net = nn.Sequential(*layers, nn.BatchNorm2d(28), nn.ReLU(), nn.Flatten(), nn.Linear(448, 2))
    return net, generate_images(256)


def test_deep_module_is_tuned_on_a_fraction_of_the_trained_rows(deep_problem, monkeypatch):
    linearize, row_counts = ModuleNetwork.linearize, []

    def count_rows(network, weights, x, *arguments, **options):
        row_counts.append(len(x))
        return linearize(network, weights, x, *arguments, **options)

    monkeypatch.setattr(ModuleNetwork, "linearize", count_rows)
    posterior = ebt.fit(*deep_problem, "map:epochs=8:batch_size=64", random_state=0)
    assert posterior.network.is_deep
    assert 0 < sum(row_counts) < 0.1 * 8 * 256
    assert np.isfinite(posterior.diagnostics["log_evidence"])


def test_short_langevin_chain_keeps_the_fit_of_a_deep_module(deep_problem):
    net, (x, y) = deep_problem
    method = "langevin:epochs=16:batch_size=64:chains=1:draws=4"
    assert ebt.fit(net, (x, y), method, random_state=0).history["log_likelihood"][-1] > -0.2


@pytest.fixture
def noisy_labels():
    """A network that can memorize its random training labels, and validation rows."""
    net = nn.Sequential(nn.Linear(20, 40), nn.GELU(), nn.Linear(40, 2))
    return net, *((torch.randn(40, 20), torch.randint(2, (40,))) for _ in range(2))


@pytest.mark.parametrize("method", ["map:prior_std=10", "pvi", "ivon"])
def test_early_stopping_restores_the_best_epoch(noisy_labels, method):
    net, data, (x, y) = noisy_labels
    options = {"validation_data": (x, y), "early_stopping_epochs": 4, "random_state": 0}
    posterior = ebt.fit(net, data, f"{method}:epochs=150", **options)
    losses = posterior.history["validation_loss"]
    assert len(losses) == len(posterior.history["epoch"]) == losses.argmin() + 5 < 150
    net.load_state_dict({name: mean for name, (mean, _) in posterior.moments().items()})
    assert F.cross_entropy(net(x), y).item() == pytest.approx(losses.min(), rel=1e-5)


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU], ids=["torch", "numba"])
def test_monitors_see_each_epoch_and_do_not_change_the_fit(noisy_labels, activation, capsys):
    net, data, _ = noisy_labels
    net[1], reports = activation(), []
    plain = ebt.fit(net, data, "map:epochs=5", random_state=0)
    assert not capsys.readouterr().err
    options = {"callbacks": [reports.append], "progress": True, "random_state": 0}
    monitored = ebt.fit(net, data, "map:epochs=5", **options)
    assert "100%" in capsys.readouterr().err
    assert [report[:3] for report in reports] == [(0, epoch, 5) for epoch in range(1, 6)]
    assert [report.loss for report in reports] == pytest.approx(plain.history["loss"])
    assert torch.equal(monitored.posterior.thetas, plain.posterior.thetas)


@pytest.mark.parametrize("method", [*OPTIMIZERS[:3], "ensemble:members=2"])
def test_callback_that_returns_true_ends_the_run(noisy_labels, method):
    net, data, _ = noisy_labels
    callbacks = [lambda report: np.equal(report.epoch, 3)]
    posterior = ebt.fit(net, data, f"{method}:epochs=50", callbacks=callbacks)
    assert posterior.history["epoch"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "method",
    [
        "swag:epochs=8",
        "langevin:epochs=8:chains=1:draws=2",
        "hmc:chains=1:warmup=10:samples=4:leapfrog_steps=2",
    ],
)
def test_second_phase_is_reported_as_its_own_run(noisy_labels, method):
    (net, data, validation), reports = noisy_labels, []
    ebt.fit(net, data, method, callbacks=[reports.append], validation_data=validation)
    assert reports[0].validation_loss is not None
    assert reports[-1].run > 0
    assert reports[-1].epoch == reports[-1].epoch_count


@pytest.mark.parametrize("options", [{"callbacks": print}, {"early_stopping_epochs": 3}])
def test_invalid_monitor_argument_is_named(noisy_labels, options):
    with pytest.raises(ErrbarError, match=f"{next(iter(options))} must be"):
        ebt.fit(*noisy_labels[:2], "map", **options)


def test_dropout_without_training_matches_the_modules_own_dropout(train_module):
    x = torch.randn(60, 3)
    net = train_module(
        build_batch_norm_mlp(dropout=0.5), x, (x[:, 0] > 0).long(), F.cross_entropy, 9
    )
    posterior = ebt.fit(net, (x, (x[:, 0] > 0).long()), "dropout:epochs=0:samples=300")
    torch.testing.assert_close(
        posterior.sample_networks(1)[0].module.state_dict(), net.state_dict(), rtol=0, atol=0
    )
    net.eval()[3].train()
    expected = net(x.repeat(300, 1)).softmax(1).view(300, 60, 2).mean(0).detach()
    np.testing.assert_allclose(posterior.predict_dist(x).probs, expected, atol=0.06)
    assert posterior.network.weight_count < 40  # The masks do not copy the weights.


@pytest.mark.parametrize("has_validation", [False, True])
def test_dropout_without_training_fits_the_noise(train_module, has_validation):
    x = torch.randn(600, 3)
    y = 3 * x[:, :1] + torch.randn(600, 1)
    net = train_module(build_batch_norm_mlp(1, 0.02), x[:300], y[:300], F.mse_loss, 50, 0.05)
    validation = (x[300:], y[300:]) if has_validation else None
    posterior = ebt.fit(net, (x[:300], y[:300]), "dropout:epochs=0", validation_data=validation)
    dist = posterior.predict_dist(x[300:])
    assert np.sqrt(np.mean(dist.std**2)) == pytest.approx(1.05, rel=0.2)
    assert np.abs(dist.mean - net.eval()(x[300:]).detach().numpy()[:, 0]).mean() < 0.1


class AutocastClassifier(nn.Module):
    """Records the dtype of each call's hidden layer."""

    dtypes = set()  # noqa: RUF012

    def __init__(self, is_enabled):
        super().__init__()
        self.first, self.second, self.is_enabled = nn.Linear(4, 8), nn.Linear(8, 3), is_enabled

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16) if self.is_enabled else nullcontext():
            hidden = F.gelu(self.first(x))
            self.dtypes.add(hidden.dtype)
            return self.second(hidden).float()


@pytest.mark.parametrize("location", ["forward", "caller"])
@pytest.mark.parametrize("method", ["laplace", "pvi:epochs=10", "map:epochs=10"])
def test_autocast_applies_to_training_steps_only(method, location):
    x, net = torch.randn(60, 4), AutocastClassifier(False)
    data = x, x[:, :3].argmax(1)
    expected = ebt.fit(net, data, method, random_state=0).predict_dist(x).probs
    net.is_enabled = location == "forward"
    net.dtypes.clear()
    with torch.autocast("cpu", torch.bfloat16, enabled=location == "caller"):
        actual = ebt.fit(net, data, method, random_state=0).predict_dist(x).probs
    assert (torch.bfloat16 in net.dtypes) == (method != "laplace")
    np.testing.assert_allclose(actual, expected, atol=1e-5 if method == "laplace" else 0.03)
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


class Force(nn.Module):
    """The gradient of the energy Σ stiffness · x²/2, by autograd or in closed form."""

    def __init__(self, uses_autograd):
        super().__init__()
        self.stiffness, self.uses_autograd = nn.Parameter(torch.tensor([1.0, 2.0])), uses_autograd

    def forward(self, x):
        if not self.uses_autograd:
            return self.stiffness * x
        energy = (self.stiffness * x.requires_grad_() ** 2).sum() / 2
        return torch.autograd.grad(energy, x, create_graph=self.training)[0]


@pytest.mark.parametrize("method", ["laplace", "ivon:epochs=5:draws=4"])
def test_autograd_inside_forward_matches_the_closed_form(method):
    x = torch.randn(40, 2)
    y = x * torch.tensor([1.0, 2.0]) + 0.1 * torch.randn(40, 2)
    actual, expected = (
        ebt.fit(Force(uses_autograd), (x, y), method, random_state=0).predict_dist(x)
        for uses_autograd in (True, False)
    )
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-4)
    np.testing.assert_allclose(actual.epistemic_std, expected.epistemic_std, rtol=0.01)
    assert not x.requires_grad


def test_last_layer_of_a_module_that_differentiates_its_layers():
    class Gradient(nn.Sequential):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    net, x = Gradient(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(30, 2)
    y = net(x.clone().requires_grad_()).detach()
    posterior = ebt.fit(net, (x, y + 0.01 * torch.randn(30, 2)), subset="last-layer")
    assert list(posterior.moments()) == ["2.weight"]
    np.testing.assert_allclose(posterior.predict_dist(x).mean, y, atol=1e-6)


class CallRecorder(TorchFunctionMode):
    """Records each torch function's name, with the dtype of its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls.append((func.__name__, getattr(result, "dtype", None)))
        return result


SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "unique", "equal", "masked_select"),
    *("__bool__", "__float__", "__int__", "__index__", "__array__"),
}


@pytest.mark.parametrize(
    "method",
    [
        *OPTIMIZERS,
        "pvi:train_by=weights",
        "dropout",
        "langevin:chains=1:draws=2",
        "renyi:samples=2",
    ],
)
@pytest.mark.parametrize("likelihood", ["categorical", "student-t"])
def test_training_steps_do_not_synchronize_with_the_host(monkeypatch, method, likelihood):
    recorder, run = CallRecorder(), ModuleObjective.run

    def run_recorded(objective, loop, *arguments):
        def recorded_loop(*loop_arguments):
            with recorder:
                loop(*loop_arguments)

        run(objective, recorded_loop, *arguments)

    monkeypatch.setattr(ModuleObjective, "run", run_recorded)
    net = build_batch_norm_mlp(2 if likelihood == "categorical" else 1, 0.1)
    data = torch.randn(24, 3), torch.randint(2, (24,))
    ebt.fit(net, data, f"{method}:epochs=2:batch_size=8", likelihood, random_state=0)
    names = [name for name, _ in recorder.calls]
    assert names.count("batch_norm") >= 6
    # Rényi branches on each sample's weight, which shows that the count detects a read.
    assert any(name in SYNCHRONIZING_FUNCTIONS for name in names) == method.startswith("renyi")


@pytest.mark.parametrize("method", ["laplace", "laplace:curvature=full", "langevin:epochs=4"])
def test_device_without_float64_computes_in_float32(monkeypatch, method):
    x, net = torch.randn(40, 3), build_batch_norm_mlp()
    data = x, net(x).argmax(1)
    expected = ebt.fit(net, data, method, random_state=0).predict_dist(x).probs
    monkeypatch.setattr(arrays, "FLOAT32_DEVICE_TYPES", {"cpu"})
    with CallRecorder() as recorder:
        actual = ebt.fit(net, data, method, random_state=0).predict_dist(x).probs
    # The targets are prepared on the host, elementwise and in float64.
    kernels = {"matmul", "linalg_eigh", "linalg_cholesky", "bincount", "exp"}
    assert {dtype for name, dtype in recorder.calls if name in kernels} - {None} == {torch.float32}
    np.testing.assert_allclose(actual, expected, atol=0.03)
