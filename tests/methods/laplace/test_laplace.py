import pickle
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm
from sklearn.datasets import load_wine

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.curvature import jacobian
from errbar.errors import ErrbarError
from errbar.likelihoods.bernoulli import Bernoulli
from errbar.likelihoods.categorical import Categorical
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.student_t import StudentT
from errbar.methods.base import ModelConfig
from errbar.methods.laplace import Laplace, replay

CURVATURES = ["kron", "diagonal", "full"]


class PretrainedPerceptron(Perceptron):
    """A pretrained network, so that a test sets the point of linearization."""

    pretrained = True

    def initialize_weights(self, rng, *, reinitialize=False):
        return self.asarray(self.weights)


def build_pretrained(input_count, hidden, output_count, weights=None, activation="tanh", bins=None):
    network = PretrainedPerceptron(input_count, hidden, output_count, activation, bins, "float64")
    random = 0.6 * np.random.default_rng(1).normal(size=network.weight_count)
    object.__setattr__(network, "weights", random if weights is None else weights)
    return network


def fit_laplace(network, likelihood, x, y, weight=None, **settings):
    rows = ArrayData.from_arrays(x, y, weight, network.dtype)
    return Laplace(**settings).fit(network, likelihood, rows, np.random.default_rng(0))


def compute_jacobian(network, x):
    """Return the Jacobian (rows, outputs, weights) by central differences."""
    steps = 1e-6 * np.eye(network.weight_count)
    up, down = (network.compute_outputs(network.weights + sign * steps, x) for sign in (1, -1))
    return ((up - down) / 2e-6).transpose(1, 2, 0)


def compute_covariance(posterior):
    root = posterior.precision.multiply_root(
        np.eye(posterior.weight_span.stop - posterior.weight_span.start)
    )
    return root.T @ root


def compute_fisher(likelihood, outputs):
    if isinstance(likelihood, Categorical):
        return np.array([np.diag(p) - np.outer(p, p) for p in softmax(outputs, axis=1)])
    if isinstance(likelihood, Bernoulli):
        return np.array([np.diag(p * (1 - p)) for p in 1 / (1 + np.exp(-outputs))])
    return np.tile(np.eye(likelihood.output_count) / 0.3**2, (len(outputs), 1, 1))


def make_problem(likelihood, row_count, input_count=3):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(row_count, input_count))
    if isinstance(likelihood, Categorical):
        return x, rng.integers(likelihood.class_count, size=row_count), {}
    if isinstance(likelihood, Bernoulli):
        return x, rng.integers(2, size=(row_count, likelihood.target_count)), {}
    fixed = {"noise": 0.3} if likelihood.noise_parameter_count else {}
    return x, rng.normal(size=(row_count, likelihood.target_count)), fixed


def make_linear_problem(noise=(0.3,), row_count=60):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, 3))
    design = np.column_stack([x, np.ones(row_count)])
    y = design @ rng.normal(size=(4, len(noise))) + noise * rng.normal(size=(row_count, len(noise)))
    return x, design, y


def solve_linear_model(design, y, prior, noise):
    """Return one target's posterior mean and covariance, and the log evidence."""
    covariance = np.linalg.inv(design.T @ design / noise**2 + prior * np.eye(4))
    marginal = design @ design.T / prior + noise**2 * np.eye(len(y))
    return (
        covariance @ design.T @ y / noise**2,
        covariance,
        multivariate_normal(cov=marginal).logpdf(y),
    )


@pytest.mark.parametrize("curvature", ["kron", "full"])
def test_linear_model_matches_the_exact_posterior_prediction_and_evidence(curvature):
    x, design, y = make_linear_problem()
    mean, covariance, evidence = solve_linear_model(design, y[:, 0], 2.0, 0.3)
    network = Perceptron(3, (), 1, dtype="float64")
    settings = {"prior_precision": 2.0, "noise": 0.3, "batch_size": 60, "epochs": 50}
    posterior = fit_laplace(network, Gaussian(), x, y, curvature=curvature, **settings)
    values, _, variance = posterior.compute_outputs(x)

    np.testing.assert_allclose(posterior.weight_mean, mean, atol=1e-6)
    np.testing.assert_allclose(compute_covariance(posterior), covariance, atol=1e-10)
    np.testing.assert_allclose(posterior.weight_std**2, np.diag(covariance))
    np.testing.assert_allclose(values[0, :, 0], design @ mean, atol=1e-5)
    np.testing.assert_allclose(variance[:, 0], np.sum(design @ covariance * design, axis=1))
    assert posterior.diagnostics["log_evidence"] == pytest.approx(evidence, abs=1e-6)
    sampled = posterior.draw_samples(20_000, np.random.default_rng(0)).thetas[:, :4]
    np.testing.assert_allclose(np.cov(sampled.T), covariance, atol=0.03 * covariance.max())


@pytest.mark.parametrize("curvature", ["kron", "full"])
@pytest.mark.parametrize("noise", [(0.3,), (0.05, 2.0)])
def test_tuning_maximizes_the_exact_evidence(curvature, noise):
    x, design, y = make_linear_problem(noise, row_count=20)

    def compute_loss(logs):
        prior, *scales = np.exp(logs)
        pairs = zip(y.T, scales, strict=True)
        return -sum(solve_linear_model(design, item, prior, scale)[2] for item, scale in pairs)

    best = minimize(compute_loss, np.log([1, *noise]))
    network = Perceptron(3, (), len(noise), dtype="float64")
    posterior = fit_laplace(network, Gaussian(len(noise)), x, y, curvature=curvature)

    assert posterior.precision.prior[0] == pytest.approx(np.exp(best.x[0]), rel=0.05)
    np.testing.assert_allclose(
        np.exp(posterior.theta[network.weight_count :]), np.exp(best.x[1:]), 0.01
    )
    assert posterior.diagnostics["log_evidence"] == pytest.approx(-best.fun, abs=0.02)


@pytest.mark.parametrize("likelihood", [Gaussian(2), Categorical(3), Bernoulli(2)], ids=str)
@pytest.mark.parametrize(("curvature", "row_count"), [("kron", 1), ("diagonal", 9), ("full", 9)])
def test_curvature_equals_the_dense_ggn_matrix(likelihood, curvature, row_count):
    network = build_pretrained(3, (4, 3), likelihood.output_count)
    x, y, fixed = make_problem(likelihood, row_count)
    posterior = fit_laplace(
        network, likelihood, x, y, curvature=curvature, prior_precision=0.7, **fixed
    )
    j, outputs = compute_jacobian(network, x), network.compute_outputs(network.weights[None], x)[0]
    dense = np.einsum("rkp,rkl,rlq->pq", j, compute_fisher(likelihood, outputs), j)
    layers = np.repeat(range(3), [block.row_count * block.column_count for block in network.blocks])
    mask = {"kron": layers[:, None] == layers, "diagonal": np.eye(network.weight_count), "full": 1}

    expected = dense * mask[curvature] + 0.7 * np.eye(network.weight_count)
    np.testing.assert_allclose(np.linalg.inv(compute_covariance(posterior)), expected, atol=1e-6)


@pytest.mark.parametrize("weights", ["all", "last-layer"])
@pytest.mark.parametrize("curvature", CURVATURES)
def test_chunked_output_covariance_equals_the_dense_product(curvature, weights, monkeypatch):
    monkeypatch.setattr(jacobian, "MAX_CHUNK_ELEMENTS", 1500)
    network = build_pretrained(3, (4, 3), 20)
    x, y, _ = make_problem(Categorical(20), 11)
    posterior = fit_laplace(network, Categorical(20), x, y, curvature=curvature, weights=weights)
    j = compute_jacobian(network, x)[..., posterior.weight_span]
    dense = j @ compute_covariance(posterior) @ j.mT

    joint, marginal = (
        posterior.linearized_network.compute_output_moments(x, joint=item)[1]
        for item in (True, False)
    )
    np.testing.assert_allclose(joint, dense, atol=1e-7)
    np.testing.assert_allclose(marginal, dense.diagonal(0, 1, 2), atol=1e-7)
    assert (posterior.weight_std[: posterior.weight_span.start] == 0).all()


@pytest.mark.parametrize("curvature", CURVATURES)
def test_each_layer_prior_maximizes_the_evidence(curvature):
    network, (x, y, _) = build_pretrained(3, (8,), 1), make_problem(Gaussian(), 80)
    y = network.compute_outputs(network.weights[None], x)[0] + 0.1 * y
    precision = fit_laplace(network, Gaussian(), x, y, curvature=curvature, noise=0.1).precision
    norms = np.array([np.sum(network.weights[block.span] ** 2) for block in network.blocks])

    def compute_loss(logs):
        return np.exp(logs) @ norms + precision.compute_log_determinant(np.exp(logs)).value

    np.testing.assert_allclose(precision.prior, np.exp(minimize(compute_loss, [0, 0]).x), rtol=0.03)


@pytest.mark.parametrize("curvature", CURVATURES)
def test_row_weights_equal_repeated_rows(curvature):
    network, (x, y, _) = build_pretrained(3, (4,), 1), make_problem(Gaussian(), 30)
    counts = np.arange(30) % 3
    weighted = fit_laplace(network, Gaussian(), x, y, counts, curvature=curvature)
    repeated = fit_laplace(
        network, Gaussian(), x.repeat(counts, 0), y.repeat(counts, 0), curvature=curvature
    )

    np.testing.assert_allclose(weighted.theta, repeated.theta)
    np.testing.assert_allclose(
        compute_covariance(weighted), compute_covariance(repeated), atol=1e-9
    )
    np.testing.assert_array_equal(weighted.weight_mean, network.weights)


def test_residual_initialization_does_not_inflate_the_noise():
    rng, (x, noise, _) = np.random.default_rng(0), make_problem(Gaussian(), 300, input_count=8)
    network = build_pretrained(
        8, (128, 128), 1, Perceptron(8, (128, 128), 1).initialize_weights(rng), "relu"
    )
    y = network.compute_outputs(network.weights[None], x)[0] + 0.3 * noise
    scale = np.exp(fit_laplace(network, Gaussian(), x, y).theta[-1])
    assert 0.25 < scale < 0.6


def test_dense_covariance_inverts_the_precision_blockwise():
    posterior = fit_laplace(
        build_pretrained(3, (15, 15), 1),
        Gaussian(),
        *make_problem(Gaussian(), 40)[:2],
        curvature="full",
    )
    root, sizes = posterior.precision.cholesky, posterior.precision.block_sizes
    precision = root @ root.T + np.diag(np.repeat(posterior.precision.prior, sizes))
    np.testing.assert_allclose(
        compute_covariance(posterior) @ precision, np.eye(len(root)), atol=1e-8
    )


def test_student_t_scale_ignores_outliers():
    network, (x, noise, _) = build_pretrained(3, (4,), 1), make_problem(Gaussian(), 2000)
    y = network.compute_outputs(network.weights[None], x)[0] + 0.1 * noise
    y[:20] += 50
    assert np.exp(
        fit_laplace(network, StudentT(), x, y).theta[network.weight_count]
    ) == pytest.approx(0.09, 0.15)


def test_probabilities_average_over_the_joint_logit_covariance():
    network, (x, y, _) = build_pretrained(3, (5,), 3), make_problem(Categorical(3), 30)
    posterior = fit_laplace(network, Categorical(3), x, y, prior_precision=1.0)
    rng, moments = (
        np.random.default_rng(0),
        posterior.linearized_network.compute_output_moments(x, joint=True),
    )
    logits = np.array(
        [rng.multivariate_normal(*item, 20_000) for item in zip(*moments, strict=True)]
    )

    actual = softmax(posterior.compute_outputs(x).values, axis=-1).mean(axis=0)
    np.testing.assert_allclose(actual, softmax(logits, axis=-1).mean(axis=1), atol=0.015)


def test_many_classes_use_the_probit_with_nonzero_epistemic_variance():
    network, (x, y, _) = build_pretrained(3, (2,), 130), make_problem(Categorical(130), 400)
    posterior = fit_laplace(network, Categorical(130), x, y, prior_precision=5.0)
    mean, variance = posterior.linearized_network.compute_output_moments(x[:5], joint=False)
    draws = softmax(posterior.compute_outputs(x[:5]).values, axis=-1)

    np.testing.assert_allclose(draws.mean(0), softmax(mean / np.sqrt(1 + np.pi / 8 * variance), 1))
    assert (draws.std(axis=0) > 0).all()


@pytest.mark.parametrize("likelihood", [Gaussian(2), Categorical(3)], ids=str)
def test_paper_preset_matches_the_dense_computation(likelihood):
    network = build_pretrained(3, (4,), likelihood.output_count)
    x, y, fixed = make_problem(likelihood, 25)
    settings = {"preset": "paper", "curvature": "full", "prior_std": 2.0, **fixed}
    posterior = fit_laplace(network, likelihood, x, y, **settings)
    j, mean = compute_jacobian(network, x), network.compute_outputs(network.weights[None], x)[0]
    ggn = np.einsum("rkp,rkl,rlq->pq", j, compute_fisher(likelihood, mean), j)
    covariance = np.linalg.inv(ggn + np.eye(network.weight_count) / 4)
    output_covariance, rng = j @ covariance @ j.mT, np.random.default_rng(0)

    dist = posterior.predict_dist(x)
    if fixed:
        rows = zip(y, mean, output_covariance + 0.09 * np.eye(2), strict=True)
        expected = [multivariate_normal.logpdf(*row) for row in rows]
        np.testing.assert_allclose(dist.joint_log_prob(y), expected, rtol=1e-6)
    else:
        rows = zip(mean, output_covariance, strict=True)
        logits = np.array([rng.multivariate_normal(*row, 20_000) for row in rows])
        np.testing.assert_allclose(dist.probs, softmax(logits, axis=-1).mean(axis=1), atol=0.025)
    sampled = posterior.draw_samples(40_000, rng).thetas[:, : network.weight_count]
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (sampled - network.weights).T)
    np.testing.assert_allclose(whitened @ whitened.T / 40_000, np.eye(len(whitened)), atol=0.03)


def test_paper_preset_has_no_correction_unless_a_setting_overrides_it():
    x, y = load_wine(return_X_y=True)
    rows = ArrayData.from_arrays((x - x.mean(0)) / x.std(0), y)
    paper, tempered = (
        Laplace(preset="paper", epochs=100, tempering=tempering).fit_table(
            rows, ModelConfig(class_count=3), np.random.default_rng(0)
        )
        for tempering in (None, True)
    )
    assert paper.temperature == paper.damping == tempered.damping == 1 > tempered.temperature


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_moments_describe_the_sampled_weights(preset):
    network, (x, y, _) = build_pretrained(3, (30,), 1), make_problem(Gaussian(), 100)
    posterior = fit_laplace(network, Gaussian(), x, y, preset=preset, prior_std=1.0, noise=0.1)
    sampled = posterior.draw_samples(4000, np.random.default_rng(0))
    assert (posterior.damping > 2) == (preset == "default")
    np.testing.assert_allclose(sampled.weight_std, posterior.weight_std, rtol=0.06)


@pytest.mark.parametrize("curvature", CURVATURES)
def test_tuned_evidence_is_at_least_that_of_any_fixed_hyperparameters(curvature):
    network, (x, noise, _) = build_pretrained(3, (8,), 1), make_problem(Gaussian(), 200)
    y = network.compute_outputs(network.weights[None], x)[0] + 0.3 * noise + 0.3 * x[:, :1]

    def compute_evidence(**settings):
        posterior = fit_laplace(network, Gaussian(), x, y, curvature=curvature, **settings)
        return posterior.diagnostics["log_evidence"]

    grid = product([1.0, 2.0, 4.0, 8.0], [0.35, 0.42, 0.5])
    best = max(compute_evidence(prior_precision=prior, noise=std) for prior, std in grid)
    assert best - 0.1 < compute_evidence() < best + 5


def test_random_directions_estimate_the_curvature_of_many_outputs():
    network, (x, y, _) = build_pretrained(3, (2,), 40), make_problem(Categorical(40), 2000)
    actual, exact = (
        fit_laplace(network, Categorical(40), x, y, curvature=item, weights="last-layer")
        for item in ("diagonal", "full")
    )
    ratio = actual.precision.curvatures[0].eigenvalues.ravel() / np.sum(
        exact.precision.cholesky**2, axis=1
    )
    assert np.median(abs(ratio - 1)) < 0.05


@pytest.mark.parametrize("activation", ["relu", "tanh", "silu"])
@pytest.mark.parametrize(
    ("likelihood", "settings"),
    [
        (Categorical(3), {}),
        (Categorical(3), {"curvature": "diagonal"}),
        (Categorical(3), {"curvature": "full"}),
        (Categorical(3), {"weights": "last-layer"}),
        (Categorical(130), {}),
        (Bernoulli(1), {}),
        (Heteroscedastic(), {}),
    ],
    ids=str,
)
def test_mean_gradient_includes_the_covariance_term(likelihood, settings, activation):
    network = build_pretrained(
        3, (5, 4), likelihood.output_count, None, activation, np.array([[0, -1, 1.0]])
    )
    x, y, _ = make_problem(likelihood, 20)
    posterior = fit_laplace(network, likelihood, x, y, prior_precision=1.0, **settings)
    posterior = posterior.with_logit_scale(0.7 if likelihood.has_logit_outputs else 1.0)

    def predict_mean(x):
        return likelihood.compute_mean(posterior.compute_outputs(x).values).mean(axis=0)

    rng = np.random.default_rng(3)
    cotangents, step = rng.normal(size=predict_mean(x).shape), 1e-6 * rng.normal(size=x.shape)
    change = np.sum((predict_mean(x + step) - predict_mean(x - step)) * cotangents, axis=1) / 2
    actual = np.sum(posterior.compute_mean_gradient(x, cotangents) * step, axis=1)
    np.testing.assert_allclose(actual, change, rtol=1e-4, atol=1e-13)


def test_sampled_classifiers_are_nearly_as_accurate_as_the_mode():
    x, y = load_wine(return_X_y=True)
    x, rng = ((x - x.mean(0)) / x.std(0)).astype(np.float32), np.random.default_rng(0)
    posterior = Laplace().fit_table(ArrayData.from_arrays(x, y), ModelConfig(class_count=3), rng)
    linearized, sampled = (
        item.compute_outputs(x).values for item in (posterior, posterior.draw_samples(200, rng))
    )

    assert posterior.temperature < 1 < posterior.damping
    assert np.mean(sampled.argmax(axis=-1) == y) > 0.97
    stds = [softmax(item, axis=-1).std(axis=0).mean() for item in (linearized, sampled)]
    assert 0.5 < stds[1] / stds[0] < 2


def test_nearly_gaussian_classifier_is_not_tempered():
    x, _, _ = make_problem(Gaussian(), 2000)
    y = np.random.default_rng(0).random(2000) < norm.cdf(x[:, 0])
    assert fit_laplace(Perceptron(3, (), 1), Bernoulli(), x, y, epochs=20).temperature == 1


@pytest.mark.parametrize("curvature", ["kron", "full"])
def test_online_update_of_a_linear_model_is_exact(curvature, monkeypatch):
    monkeypatch.setattr(replay, "MAX_CELL_COUNT", 0)
    x, design, y = make_linear_problem()
    method = Laplace(curvature=curvature, prior_precision=2.0, noise=0.3)
    network = build_pretrained(3, (), 1, solve_linear_model(design[:10], y[:10, 0], 2.0, 0.3)[0])
    rng, rows = np.random.default_rng(0), ArrayData.from_arrays(x, y, dtype=float)
    posterior = method.fit(network, Gaussian(), rows.take_rows(slice(10)), rng)
    for chunk in (slice(10, 11), slice(11, 60)):
        posterior = method.update(posterior, rows.take_rows(chunk), rng)

    mean, covariance, _ = solve_linear_model(design, y[:, 0], 2.0, 0.3)
    np.testing.assert_allclose(posterior.weight_mean, mean, atol=1e-4)
    np.testing.assert_allclose(compute_covariance(posterior), covariance, atol=1e-9)


def test_updates_track_covariate_shift_and_pickles_exclude_training_rows():
    rng = np.random.default_rng(0)
    x = np.linspace(-2, 2, 600, dtype=np.float32)[:, None]
    rows = ArrayData.from_arrays(x, np.sin(2.5 * x) + 0.2 * rng.normal(size=x.shape))
    posterior = Laplace().fit_table(rows.take_rows(slice(150)), ModelConfig(), rng)
    for start in (150, 300, 450):
        posterior = Laplace().update(posterior, rows.take_rows(slice(start, start + 150)), rng)

    assert np.std(posterior.compute_outputs(x).values[0] - np.sin(2.5 * x)) < 0.06
    assert rows.y[:4].tobytes() not in pickle.dumps(posterior)

    without_buffer = replace(
        posterior, replay_buffer=pickle.loads(pickle.dumps(posterior.replay_buffer))
    )
    noisier = ArrayData.from_arrays(x, np.sin(2.5 * x) + 0.4 * rng.normal(size=x.shape))
    updated = Laplace().update(without_buffer, noisier, rng)
    assert np.std(updated.compute_outputs(x).values[0] - np.sin(2.5 * x)) < 0.06
    assert np.exp(updated.theta[-1]) == pytest.approx(np.sqrt((0.2**2 + 0.4**2) / 2), rel=0.1)


@pytest.mark.parametrize(
    ("widths", "curvature", "message"),
    [
        ((100, 512, 512), "full", r"314,881 weights needs 4,063.0 GiB.*curvature=kron, or raise"),
        ((30_000, 8), "kron", r"needs 36.9 GiB.*curvature=diagonal, or raise"),
    ],
)
def test_curvature_above_max_memory_raises_before_training(widths, curvature, message):
    network = Perceptron(widths[0], widths[1:], 1)
    with pytest.raises(ErrbarError, match=message):
        Laplace(curvature=curvature).fit(network, Gaussian(), None, None)


@pytest.mark.parametrize(
    "setting",
    [
        {"curvature": "x"},
        {"weights": 1},
        {"noise": 0},
        {"samples": None},
        {"max_memory": None},
        {"damping": 2},
    ],
    ids=str,
)
def test_invalid_setting_raises_with_its_name(setting):
    with pytest.raises(ErrbarError, match=f"laplace: {next(iter(setting))} must be"):
        Laplace(**setting)
