import math

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.gaussian_process.kernels import Matern

from errbar.core.data import ArrayData
from errbar.core.posterior import Samples
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.mixture import Mixture
from errbar.methods.auto.gaussian_process import GaussianProcess
from errbar.methods.auto.horseshoe import ConditionalPosterior, HorseshoeMember, LinearProblem
from errbar.methods.auto.kernel_features import fit_kernel_features
from errbar.methods.auto.random_features import RandomFeatureMember
from errbar.methods.auto.warping import fit_warp_layer


def create_rows(row_count, rng, weight=None):
    x = rng.normal(size=(row_count, 2))
    y = np.sin(2 * x[:, 0]) + 0.3 * x[:, 1] + 0.1 * rng.normal(size=row_count)
    return ArrayData.from_arrays(x, y, weight, float)


def compute_reference_kernel(process, first, second):
    return Matern(1 / process.input_scale, nu=process.smoothness)(first, second) + 1


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5, math.inf])
def test_evidence_and_its_gradient_match_a_dense_gaussian(smoothness):
    rng = np.random.default_rng(0)
    rows, parameters = create_rows(12, rng, rng.uniform(0.5, 2, 12)), rng.normal(size=4) - 0.5

    def compute_profile_density(parameters):
        process = GaussianProcess(parameters, smoothness)
        covariance = compute_reference_kernel(process, rows.x, rows.x)
        covariance += np.diag(process.noise_ratio / rows.weight)
        variance = np.mean(rows.y * np.linalg.solve(covariance, rows.y))
        return stats.multivariate_normal.logpdf(rows.y[:, 0], cov=variance * covariance)

    first, second = (GaussianProcess(each, smoothness) for each in (parameters, 0 * parameters))
    assert first.compute_log_evidence(rows) - second.compute_log_evidence(rows) == pytest.approx(
        compute_profile_density(parameters) - compute_profile_density(0 * parameters), abs=1e-3
    )
    expected = optimize.approx_fprime(parameters, compute_profile_density, 1e-6)
    assert first.compute_evidence_gradient(rows, False) == pytest.approx(expected, abs=2e-3)


def test_kernel_features_omit_their_own_target_and_those_of_the_fold(monkeypatch):
    rng = np.random.default_rng(0)
    rows, fold = create_rows(20, rng), np.array([3, 7, 8])
    process = GaussianProcess(np.array([0.3, -0.4, 0, -3]), 1.5)
    monkeypatch.setattr(
        "errbar.methods.auto.kernel_features.optimize_process", lambda *_, **__: process
    )
    layer, values, (fold_values,) = fit_kernel_features(rows, np.arange(2), [fold], 1.5, rng)

    def predict_without(x, removed):
        kept = rows.take_rows(np.setdiff1d(np.arange(20), removed))
        covariance = compute_reference_kernel(process, kept.x, kept.x)
        covariance += process.noise_ratio * np.eye(kept.row_count)
        return compute_reference_kernel(process, x, kept.x) @ np.linalg.solve(covariance, kept.y)

    new_x = rng.normal(size=(4, 2))
    offsets = predict_without(new_x, []) - layer.compute_features(new_x)
    assert np.ptp(offsets) < 1e-5
    for row in range(20):
        x = rows.x[[row]]
        assert values[row] + offsets[0] == pytest.approx(predict_without(x, [row])[0], abs=1e-4)
        expected = predict_without(x, [row, *fold])[0]
        assert fold_values[row] + offsets[0] == pytest.approx(expected, abs=1e-4)


def test_random_feature_networks_have_the_moments_of_the_exact_process():
    rng = np.random.default_rng(0)
    rows, x = create_rows(25, rng), np.array([[0, 0], [1, -1], [6, 6.0]])
    member = RandomFeatureMember.fit(rows, Mixture(), np.arange(25), 8, rng)
    process = member.processes[0]
    member.processes[:] = [process] * 60
    dist = Samples(member.network, Mixture(), member.draw_thetas(300, rng)).predict_dist(x)
    covariance = compute_reference_kernel(process, rows.x, rows.x)
    precision = np.linalg.inv(covariance + process.noise_ratio * np.eye(25))
    cross, y = compute_reference_kernel(process, x, rows.x), rows.y[:, 0]
    variance = y @ precision @ y / 23
    std = np.sqrt(variance * (2 - np.sum(cross @ precision * cross, axis=1)))
    assert abs((dist.mean - cross @ precision @ y) / std).max() < 0.5  # A finite-width bias.
    assert dist.epistemic_std == pytest.approx(std, rel=0.2)
    assert dist.aleatoric_std == pytest.approx(math.sqrt(variance * process.noise_ratio), rel=0.05)


@pytest.mark.parametrize("shape", [(12, 3), (6, 9)])
def test_conditional_linear_posterior_matches_dense_formulas(shape):
    rng = np.random.default_rng(0)
    x, y, variances = rng.normal(size=shape), rng.normal(size=shape[0]), rng.gamma(2, 1, shape[1])
    problem = LinearProblem(x, y, x.T @ x if shape[0] > shape[1] else None, 30)
    posterior = ConditionalPosterior(problem, variances)
    covariance = np.linalg.inv(x.T @ x + np.diag(1 / variances))
    assert posterior.mean == pytest.approx(covariance @ x.T @ y)
    assert posterior.compute_variances(x) == pytest.approx(np.diag(x @ covariance @ x.T))
    marginal = np.eye(len(y)) + x * variances @ x.T
    squares = y @ np.linalg.solve(marginal, y)
    expected = -0.5 * np.linalg.slogdet(marginal)[1] - 15 * math.log(squares)
    assert posterior.log_evidence == pytest.approx(expected, abs=1e-4)
    samples = np.array([posterior.draw_sample(rng)[0] for _ in range(2000)])
    assert samples.var(axis=0) == pytest.approx(squares / 28 * covariance.diagonal(), rel=0.15)


def test_horseshoe_finds_few_relevant_inputs_and_estimates_its_log_score():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1060, 120))
    y = x[:, :3] @ [2, -1.5, 1] + 5 + 0.5 * rng.normal(size=1060)
    rows = ArrayData.from_arrays(x[:60], y[:60])
    member = HorseshoeMember.fit(rows, Gaussian(), np.arange(60), 40, rng)
    dist = Samples(member.network, Gaussian(), member.draw_thetas(60, rng)).predict_dist(x[60:])
    assert np.sqrt(np.mean((dist.mean - y[60:]) ** 2)) < 0.7
    assert member.log_densities.mean() == pytest.approx(dist.log_prob(y[60:]).mean(), abs=0.4)


def test_warp_normalizes_a_lognormal_input_and_skips_normal_and_binary_ones():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(500, 2))
    x = np.column_stack([normal[:, 0], rng.random(500) < 0.05, np.exp(1.5 * normal[:, 1])])
    layer = fit_warp_layer(x, rng)
    assert layer.columns.tolist() == [2]
    assert np.corrcoef(layer.compute_features(x[:, 2:])[:, 0], normal[:, 1])[0, 1] > 0.97
    assert fit_warp_layer(x[:, :2], rng) is None
