"""Modules on a CUDA device. Without one these tests are skipped."""

import copy

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import errbar
import errbar.torch as ebt
from errbar.backends.torch.objective import ModuleObjective

SHORT_METHODS = [
    "laplace",
    "laplace:epochs=5",
    "laplace:curvature=diagonal",
    "laplace:curvature=full",
    "laplace:weights=last-layer",
    "map:epochs=5",
    "dropout:epochs=5",
    "pvi:epochs=5",
    "renyi:epochs=5",
    "swag:epochs=8",
    "ivon:epochs=5",
    "dropout:epochs=0",
    "ensemble:epochs=5:members=2",
    "langevin:epochs=20:chains=2",
    "hmc:chains=2:samples=5:warmup=10:leapfrog_steps=2",
]
OUTPUT_COUNTS = {
    "gaussian": 1,
    "student-t": 1,
    "heteroscedastic": 2,
    "mixture": 5,
    "categorical": 2,
    "bernoulli": 1,
}


def build_mlp(output_count):
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, output_count))


def build_conv_net():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 2))


@pytest.mark.parametrize("likelihood", OUTPUT_COUNTS)
@pytest.mark.parametrize("method", SHORT_METHODS)
def test_gpu_posterior_loads_on_cpu(gpu, tmp_path, method, likelihood):
    x = torch.randn(60, 3)
    y = (x[:, 0] > 0).long() if likelihood in ("categorical", "bernoulli") else 50 + 9 * x[:, 0]
    net = build_mlp(OUTPUT_COUNTS[likelihood]).to(gpu)
    state, generator = copy.deepcopy(net.state_dict()), torch.cuda.get_rng_state()
    posterior = ebt.fit(net, (x.to(gpu), y.to(gpu)), method, likelihood, random_state=0)
    posterior = posterior.calibrate(x.to(gpu), y.to(gpu))
    assert posterior(x).log_prob(y.to(gpu, x.dtype)).device == gpu
    assert posterior.sample_networks(2)[0](x.to(gpu)).device == gpu
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), generator)

    posterior.save(tmp_path / "posterior")
    expected = posterior.predict_dist(x).log_prob(y.numpy())
    for device in (gpu, "cpu"):
        actual = ebt.load(tmp_path / "posterior", net.to(device)).predict_dist(x)
        np.testing.assert_allclose(actual.log_prob(y.numpy()), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "method",
    [
        "pbp",
        "laplace:epochs=300",
        "pvi:epochs=600:learning_rate=0.05",
        "renyi:epochs=300:samples=2:learning_rate=0.05",
        "ensemble:epochs=60:members=2:learning_rate=0.05",
        "langevin:epochs=400:batch_size=25:chains=1",
        "hmc:chains=2:samples=30:warmup=40:leapfrog_steps=4",
    ],
)
def test_methods_recover_least_squares_solution(gpu, method):
    x = torch.randn(100, 2)
    y = x @ torch.tensor([30.0, -10.0]) + 5 * torch.randn(100)
    net = nn.Linear(2, 1)
    if method == "pbp":
        net = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
    dist = ebt.fit(net.to(gpu), (x, y), method, random_state=0).predict_dist(x)
    design = F.pad(x, (0, 1), value=1.0)
    line = design @ torch.linalg.lstsq(design, y[:, None]).solution[:, 0]
    assert abs(dist.mean - line.numpy()).mean() < 1.5
    assert dist.aleatoric_std.mean() == pytest.approx(5, rel=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tuned_laplace_from_loader_matches_cpu(gpu, train_module, dtype, generate_images):
    x, y = generate_images(200)
    net = train_module(build_conv_net(), x, y, F.cross_entropy, 20)
    loader = DataLoader(list(zip(x, y, strict=True)), 32, shuffle=True)
    on_cpu = ebt.fit(net, loader, random_state=0).predict_dist(x)
    on_gpu = ebt.fit(net.to(gpu, dtype), loader, random_state=0).predict_dist(x)
    np.testing.assert_allclose(on_gpu.probs, on_cpu.probs, atol=0.03)


def test_seeded_fit_is_reproducible(gpu):
    net, x = build_mlp(1).to(gpu), torch.randn(40, 3)
    for method in ("pvi:epochs=3", "dropout:epochs=3", "ensemble:epochs=3:members=2"):
        first, second = (ebt.fit(net, (x, x[:, 0]), method, random_state=0) for _ in range(2))
        np.testing.assert_array_equal(first.predict_dist(x).mean, second.predict_dist(x).mean)


@pytest.mark.parametrize("sampling", ["activations", "weights"])
def test_bayesian_layers_train_to_high_accuracy(gpu, sampling, generate_images):
    x, y = (tensor.to(gpu) for tensor in generate_images(200))
    bnn = ebt.bayesianize(build_conv_net().to(gpu), sampling=sampling)
    optimizer = torch.optim.Adam(bnn.parameters(), 0.02)

    def compute_nll():
        return F.cross_entropy(bnn(x), y)

    for step in range(60):
        optimizer.zero_grad()
        if step % 2:
            ebt.renyi_loss(bnn, compute_nll, len(x), samples=2).backward()
        else:
            (compute_nll() + ebt.kl_divergence(bnn) / len(x)).backward()
        optimizer.step()
    assert 0 < ebt.prune(bnn) < 1
    probs = ebt.ensemble(ebt.sample_networks(bnn, 8), (x, y)).predict_dist(x).probs
    assert (probs.argmax(1) == y.numpy(force=True)).mean() > 0.9


def test_compare_matches_cpu(gpu, train_module, generate_images):
    x, y = generate_images(120)
    net = train_module(build_conv_net(), x, y, F.cross_entropy, 20).double()
    results = []
    for device in ("cpu", gpu):
        x, y = x.to(device), y.to(device)
        posterior = ebt.fit(net.to(device), (x, y), random_state=0)
        results.append(errbar.compare(x, y, [posterior], splits=2, unseen=9 * x[:20]))
    on_cpu, on_gpu = results
    assert on_gpu.failures.empty
    np.testing.assert_allclose(on_gpu.scores["nll"], on_cpu.scores["nll"], atol=0.01)
    # The transfer attack targets a posterior sample, which differs between devices.
    actual, expected = (study.attack.query("attack != 'transfer'") for study in (on_gpu, on_cpu))
    assert len(expected) < len(on_gpu.attack) == len(on_cpu.attack)
    np.testing.assert_allclose(actual["accuracy"], expected["accuracy"], atol=0.02)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("use_loader", [False, True])
@pytest.mark.parametrize("method", ["map", "pvi", "langevin:chains=1", "swag", "ivon"])
def test_training_steps_never_wait_for_the_device(
    gpu, monkeypatch, generate_images, method, use_loader
):
    run = ModuleObjective.run

    def run_strictly(objective, loop, *arguments):
        def strict_loop(*loop_arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                loop(*loop_arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        run(objective, strict_loop, *arguments)

    monkeypatch.setattr(ModuleObjective, "run", run_strictly)
    x, y = generate_images(200)
    data = DataLoader(list(zip(x, y, strict=True)), 25) if use_loader else (x, y)
    with torch.autocast("cuda", torch.bfloat16):
        method += ":epochs=40:batch_size=25"
        posterior = ebt.fit(build_conv_net().to(gpu), data, method, random_state=0)
    assert (posterior.predict_dist(x).probs.argmax(1) == y.numpy()).mean() > 0.85
