"""Post hoc Laplace on modules that were trained with Adam, judged on test rows."""

from dataclasses import replace
from functools import cache
from itertools import chain, pairwise, product

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.datasets import load_diabetes, make_moons

import errbar
from errbar import scores
from errbar.errors import ErrbarError

torch = pytest.importorskip("torch")
ebt = pytest.importorskip("errbar.torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def train_module(net, x, y, step_count, loss=None):
    optimizer = torch.optim.Adam(net.parameters(), 0.01, fused=True)
    loss = loss or (functional.mse_loss if y.is_floating_point() else functional.cross_entropy)
    for _ in range(step_count):
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
    return net.eval()


def train_perceptron(sizes, x, y, step_count, loss=None):
    torch.manual_seed(0)
    layers = chain(*((nn.Linear(*pair), nn.ReLU()) for pair in pairwise(sizes)))
    return train_module(nn.Sequential(*layers)[:-1], x, y, step_count, loss)


@cache
def train_memorizing_classifier(output_count=2):
    """Return the module, its training rows and test rows, for labels that are largely noise."""
    x, y = load_diabetes(return_X_y=True)
    x, y = torch.tensor(x / x.std(0)).float(), torch.tensor(y > np.median(y)).long()
    loss = None
    if output_count == 1:
        y, loss = y[:, None].float(), functional.binary_cross_entropy_with_logits
    net = train_perceptron((10, 32, 32, output_count), x[::2], y[::2], 150, loss)
    return net, (x[::2], y[::2]), (x[1::2], y[1::2])


@cache
def train_regressor(hidden_layer_sizes=(50,)):
    """Return a module, its training rows and test rows, for a target with little noise."""
    generator = torch.Generator().manual_seed(0)
    x, noise = (torch.rand(1250, size, generator=generator) * 4 - 2 for size in (3, 1))
    y = x[:, :1].exp() / 2 + x[:, 1:2].sin() * x[:, 2:] / 4 + 0.05 * noise
    net = train_perceptron((3, *hidden_layer_sizes, 1), x[:250], y[:250], 600)
    return net, (x[:250], y[:250]), (x[250:], y[250:])


def compute_nll(posterior, x, y):
    return scores.nll(posterior.predict_dist(x), y.flatten().numpy())


@pytest.mark.parametrize("output_count", [1, 2])
def test_memorized_labels_give_a_better_nll_than_the_uniform_prediction(output_count):
    net, rows, test_rows = train_memorizing_classifier(output_count)
    default, unscaled = (
        compute_nll(ebt.fit(net, rows, method, random_state=0), *test_rows)
        for method in ("laplace", "laplace:logit_scaling=false")
    )
    assert default < 0.63 < 1 < unscaled


def test_separable_classes_stay_as_confident_as_the_plain_network():
    x, y = map(torch.tensor, make_moons(600, noise=0.08, random_state=0))
    net = train_perceptron((2, 32, 32, 2), (x := x.float())[:300], y[:300], 200)
    default, paper = (
        compute_nll(ebt.fit(net, (x[:300], y[:300]), method, random_state=0), x[300:], y[300:])
        for method in ("laplace", "laplace:preset=paper")
    )
    assert default < functional.cross_entropy(net(x[300:]), y[300:]).item() + 0.02 < paper


def test_converged_regressor_has_nominal_coverage():
    net, rows, (x, y) = train_regressor()
    dist = ebt.fit(net, rows, random_state=0).predict_dist(x)
    assert 0.85 <= scores.coverage(dist, y[:, 0].numpy()) <= 0.96


def test_leave_one_out_error_ranks_widths_as_the_test_nll_does():
    errors, nlls = [], []
    for hidden_layer_sizes in [(), (2,), (64, 64)]:
        net, rows, test_rows = train_regressor(hidden_layer_sizes)
        posterior = ebt.fit(net, rows, random_state=0)
        errors.append(posterior.diagnostics["leave_one_out_error"])
        nlls.append(compute_nll(posterior, *test_rows))
    assert np.argsort(errors).tolist() == np.argsort(nlls).tolist()


@pytest.mark.parametrize(
    "setting", ["", ":prior_precision=3", ":noise=0.07", ":weights=last-layer"]
)
def test_validation_rows_select_the_best_prior_and_noise(setting):
    net, rows, (x, y) = train_regressor()
    tuned = ebt.fit(net, rows, "laplace" + setting, validation_data=(x, y), random_state=0)
    nll = compute_nll(tuned, x, y)
    log_scale = np.log(tuned.target_transform.scale[0])
    assert tuned.diagnostics["validation_nll"] + log_scale == pytest.approx(nll, abs=1e-4)
    prior_factors = [1.0] if "prior" in setting else [0.3, 1.0, 3.0]
    noise_factors = [1.0] if "noise" in setting else [0.8, 1.0, 1.25]
    for factors in product(prior_factors, noise_factors):
        neighbor = replace(tuned, posterior=tuned.posterior.scale_hyperparameters(*factors))
        assert compute_nll(neighbor, x, y) > nll - 2e-3
    if "prior" in setting:
        assert set(tuned.posterior.precision.prior) == {3}
    if "noise" in setting:
        assert tuned.posterior.noise_scale == pytest.approx(0.07)


def test_validation_loader_corrects_an_overconfident_classifier():
    net, rows, (x, y) = train_memorizing_classifier()
    dataset = torch.utils.data.TensorDataset(x[:110], y[:110])
    loader = torch.utils.data.DataLoader(dataset, batch_size=32)
    posterior = ebt.fit(net, rows, validation_data=loader, random_state=0)
    validation_nll = compute_nll(posterior, x[:110], y[:110])
    assert posterior.diagnostics["validation_nll"] == pytest.approx(validation_nll, abs=1e-4)
    assert compute_nll(posterior, x[110:], y[110:]) < 0.65


def test_invalid_validation_data_raises():
    net, rows, (x, y) = train_memorizing_classifier()
    for validation in [(x, y + 1), (x[:, :3], y), (x * np.nan, y), (x[:0], y[:0]), x]:
        with pytest.raises(ErrbarError, match="validation_data is invalid"):
            ebt.fit(net, rows, validation_data=validation)
    with pytest.raises(ErrbarError, match="validation_data does not apply to pbp"):
        ebt.fit(net, rows, "pbp", validation_data=(x, y))


class DuplicatedOutput(nn.Linear):
    def forward(self, x):
        return super().forward(x).repeat(1, 2)


@pytest.mark.parametrize("curvature", ["kron", "full"])
def test_identical_outputs_share_their_epistemic_error(curvature):
    x, far = torch.randn(100, 3), torch.full((1, 3), 50.0)
    y = x[:, :1] + 3 * torch.linalg.qr(torch.randn(100, 2)).Q  # Exactly uncorrelated noise.
    net = DuplicatedOutput(3, 1)
    net.load_state_dict({"weight": torch.eye(1, 3), "bias": torch.zeros(1)})
    posterior = ebt.fit(net, (x, y), f"laplace:curvature={curvature}", random_state=0)
    dist, differentiable = posterior.predict_dist(far), posterior(far)
    covariance = np.prod(dist.epistemic_std) + np.diag(dist.aleatoric_std[0] ** 2)
    point = dist.mean + np.array([0.5, -0.2])
    expected = multivariate_normal.logpdf(point[0], dist.mean[0], covariance)

    for samples in (dist.sample(4000, 0), differentiable.sample((4000,)).numpy()):
        correlation = np.corrcoef(samples[:, 0].T)[0, 1]
        assert correlation == pytest.approx(np.prod(dist.epistemic_std / dist.std), abs=0.005)
        np.testing.assert_allclose(samples.std(axis=0), dist.std, rtol=0.05)
    assert dist.joint_log_prob(point) == pytest.approx(expected, abs=1e-3)
    joint = differentiable.joint.log_prob(torch.tensor(point).float())
    assert joint.item() == pytest.approx(expected, abs=5e-3)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=32)
    np.testing.assert_allclose(
        posterior.predict_dist(loader).joint_log_prob(y),
        posterior.predict_dist(x).joint_log_prob(y),
        atol=1e-4,
    )


def test_table_model_keeps_the_output_covariance_of_rows_with_missing_inputs():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))
    y = np.sin(x[:, :1]) + x[:, 1:] + 0.1 * rng.normal(size=(200, 2))
    model = errbar.BayesianRegressor("laplace:epochs=100", random_state=0).fit(x, y)
    mixed = model.predict_dist([[2.5, -2.5], [1.0, np.nan]]).joint_log_prob([[-2, -2], [1, 1]])
    complete = model.predict_dist([[2.5, -2.5]])
    assert mixed[0] == pytest.approx(complete.joint_log_prob([[-2, -2]])[0], abs=1e-5)
    assert abs(mixed[0] - complete.log_prob([[-2, -2]]).sum()) > 1e-3
    assert np.isfinite(mixed[1])


def test_validation_data_keeps_the_epistemic_uncertainty():
    for seed in range(3):
        torch.manual_seed(seed + 1)
        x = torch.randn(300, 10)
        y = x[:, :1] + torch.randn(300, 1)
        net = train_perceptron((10, 50, 1), x[:200], y[:200], 30)
        default, tuned = (
            ebt.fit(net, (x[:200], y[:200]), validation_data=validation, random_state=0)
            .predict_dist(10 * x)
            .epistemic_std.mean()
            for validation in (None, (x[200:], y[200:]))
        )
        assert tuned > 0.2 * default


def test_unused_129th_class_leaves_the_mutual_information_unchanged():
    centers, y = torch.randn(128, 16), torch.arange(512) % 128
    x, x_test = centers[y] + 0.7 * torch.randn(512, 16), centers[:48] + 0.7 * torch.randn(48, 16)
    net, head = train_perceptron((16, 32, 128), x, y, 60), nn.Linear(32, 129)
    head.weight.data = torch.cat([net[2].weight.data, net[2].weight.data.mean(0, keepdim=True)])
    head.bias.data = torch.cat([net[2].bias.data, torch.tensor([-1.0])])
    joint, probit = (
        ebt.fit(module, (x, y), "laplace:damping=false", random_state=0).predict_dist(x_test)
        for module in (net, nn.Sequential(*net[:2], head))
    )
    assert probit.epistemic.mean() == pytest.approx(joint.epistemic.mean(), rel=0.15)
