import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scoringrules
from predictive_cases import (
    build_dist,
)
from scipy import integrate, special, stats

from errbar.errors import ErrbarError
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.heteroscedastic import Heteroscedastic
from errbar.likelihoods.registry import get_likelihood_class
from errbar.likelihoods.student_t import StudentT
from errbar.predictive import chunks
from errbar.predictive.calibration import ConformalCalibration
from errbar.predictive.chunks import OutputChunks, Outputs
from errbar.predictive.inflation import OodInflation
from errbar.predictive.transform import Bound, TargetTransform

LIKELIHOOD_NAMES = ["gaussian", "student-t", "heteroscedastic", "mixture"]
CASES = [(name, False) for name in LIKELIHOOD_NAMES] + [
    (name, True) for name in LIKELIHOOD_NAMES if name != "student-t"
]
OFFSET, SCALE = np.array([2.0, -1.0]), np.array([0.4, 0.7])


def build_log_transform(offset, scale, log_knot, shift=0.0):
    """Return the transform with log(y + shift) = offset + scale·x for the first target."""
    width, offsets, scales = np.exp(log_knot), np.array(offset, float), np.array(scale, float)
    offsets[0], scales[0] = width * (1 + offset[0] - log_knot) - shift, width * scale[0]
    return TargetTransform(offsets, scales, (Bound(0, 1, -shift, width),))


def build_random_case(name, is_log=False, sample_count=7, row_count=3):
    """Return a distribution of two targets, and a function for one mixture's scipy components."""
    rng = np.random.default_rng(0)
    likelihood = get_likelihood_class(name)(2)
    values = 0.4 * rng.standard_normal((sample_count, row_count, likelihood.output_count)) - 0.6
    noise = rng.uniform(-2, 0.3, (sample_count, likelihood.noise_parameter_count))
    shift = np.array([0.7 * is_log, 0])
    transform = (
        build_log_transform(OFFSET, SCALE, 12, 0.7) if is_log else TargetTransform(OFFSET, SCALE)
    )
    dist = build_dist(likelihood, Outputs(values, noise), transform=transform)
    components = likelihood.compute_components(values, noise)

    def get_components(row, target):
        location, scale, log_weight, degrees = (
            None if array is None else np.broadcast_to(array, components[0].shape)[:, row, target]
            for array in components
        )
        weight = np.ones(location.shape) if log_weight is None else np.exp(log_weight)
        location, scale = OFFSET[target] + SCALE[target] * location, SCALE[target] * scale
        if is_log and target == 0:
            return stats.lognorm(
                scale, -shift[target], scale=np.exp(location)
            ), weight / sample_count
        components_dist = (
            stats.norm(location, scale) if degrees is None else stats.t(degrees, location, scale)
        )
        return components_dist, weight / sample_count

    return dist, get_components


def build_gaussians(means, stds):
    """Return a one-target Gaussian mixture. Both arguments have the shape (samples, rows)."""
    likelihood = Heteroscedastic(min_noise_std=1e-12)
    values = np.stack([means, likelihood.to_raw_scale(np.asarray(stds, float))], axis=-1)
    return build_dist(likelihood, Outputs(values, np.zeros((len(values), 0))))


def test_variance_decomposes_into_aleatoric_and_epistemic():
    dist = build_gaussians([[0.0], [2.0]], [[1.0], [3.0]])
    actual = dist.mean, dist.std**2, dist.aleatoric_std**2, dist.epistemic_std**2
    np.testing.assert_allclose(np.ravel(actual), [1, 6, 5, 1])


@pytest.mark.parametrize(("name", "is_log"), CASES)
def test_every_quantity_matches_scipy(name, is_log):
    dist, get_components = build_random_case(name, is_log)
    y = dist.sample(1, 0)[0]
    probabilities = [1e-9, 0.05, 0.5, 0.95, 1 - 1e-9]
    quantiles = dist.quantile(probabilities)
    joint = np.ones((7, 3))
    for index in np.ndindex(dist.shape):
        components_dist, weight = get_components(*index)
        mean = np.sum(weight * components_dist.mean())
        sample_means = 7 * np.sum(weight * components_dist.mean(), axis=1)
        variance = np.sum(weight * (components_dist.var() + (components_dist.mean() - mean) ** 2))
        assert dist.mean[index] == pytest.approx(mean)
        assert dist.std[index] ** 2 == pytest.approx(variance)
        assert dist.epistemic_std[index] == pytest.approx(sample_means.std())
        assert dist.cdf(y)[index] == pytest.approx(
            np.sum(weight * components_dist.cdf(y[index])), rel=1e-8
        )
        assert dist.sf(y)[index] == pytest.approx(
            np.sum(weight * components_dist.sf(y[index])), rel=1e-8
        )
        density = weight * components_dist.pdf(y[index])
        assert dist.log_prob(y)[index] == pytest.approx(np.log(density.sum()), abs=1e-7)
        joint[:, index[0]] *= 7 * density.sum(axis=1)
        for probability, quantile in zip(probabilities, quantiles[:, *index], strict=True):
            tail = (
                components_dist.cdf(quantile)
                if probability <= 0.5
                else components_dist.sf(quantile)
            )
            assert np.sum(weight * tail) == pytest.approx(min(probability, 1 - probability), 1e-6)
    np.testing.assert_allclose(dist.joint_log_prob(y), np.log(joint.mean(axis=0)), atol=1e-7)


@pytest.mark.parametrize(("name", "is_log"), CASES)
def test_crps_matches_its_defining_integral(name, is_log):
    dist, get_components = build_random_case(name, is_log, row_count=1)
    y = dist.sample(1, 1)[0]
    components_dist, weight = get_components(0, 0)

    def build_integrand(tail):
        return lambda x: np.sum(weight * tail(x[..., None, None]), axis=(-2, -1)) ** 2

    lower_integral = integrate.tanhsinh(
        build_integrand(components_dist.cdf), -0.7 if is_log else -np.inf, y[0, 0]
    )
    upper_integral = integrate.tanhsinh(build_integrand(components_dist.sf), y[0, 0], np.inf)
    assert dist.crps(y)[0, 0] == pytest.approx(
        lower_integral.integral + upper_integral.integral, rel=1e-5 if is_log else 1e-6
    )


@pytest.mark.parametrize("sample_count", [1, 5, 100, 400])
@pytest.mark.parametrize("separation", [0.3, 3, 1000])
def test_multimodal_gaussian_mixtures_match_scoringrules(sample_count, separation):
    rng = np.random.default_rng(sample_count)
    means, stds = (
        separation * rng.standard_normal((sample_count, 6)),
        rng.lognormal(0, 0.5, (sample_count, 6)),
    )
    dist, y = build_gaussians(means, stds), separation * rng.standard_normal(6)
    expected = scoringrules.crps_mixnorm(y, means.T, stds.T, backend="numpy")
    np.testing.assert_allclose(dist.crps(y), expected, rtol=1e-6)
    for probability in (1e-30, 0.013, 0.2, 0.5, 0.977):
        np.testing.assert_allclose(dist.cdf(dist.quantile(probability)), probability, rtol=1e-7)


def test_far_tail_probabilities_have_small_relative_error():
    dist, z = build_gaussians([[0.0]], [[1.0]]), np.linspace(-34, 0, 500)
    np.testing.assert_allclose(dist.cdf(z)[:, 0], special.ndtr(z), rtol=1e-10)
    np.testing.assert_allclose(dist.sf(-z)[:, 0], special.ndtr(z), rtol=1e-10)
    assert dist.log_prob(400.0) == pytest.approx(stats.norm.logpdf(400))


@pytest.mark.parametrize("raw", [-9.0, 0.0, 5.0, 1e4])
def test_student_t_cdf_matches_scipy_for_any_degrees_of_freedom(raw):
    likelihood, noise = StudentT(min_noise_std=0), np.array([[0.0, raw]])
    values, z = np.zeros((1, 1, 1)), -np.geomspace(1e-3, 30, 200)
    degrees = likelihood.compute_components(values, noise).degrees.item()
    dist = build_dist(likelihood, Outputs(values, noise))
    np.testing.assert_allclose(dist.cdf(z)[:, 0], special.stdtr(degrees, z), rtol=1e-7)


@pytest.mark.parametrize(("name", "is_log"), CASES)
def test_samples_follow_the_distribution(name, is_log):
    dist, _ = build_random_case(name, is_log)
    samples = dist.sample(3000, random_state=0)
    assert samples.shape == (3000, 3, 2)
    assert stats.kstest(dist.cdf(samples).ravel(), "uniform").statistic < 0.015
    np.testing.assert_array_equal(samples, dist.sample(3000, random_state=0))


def test_linearized_variance_is_epistemic():
    outputs = Outputs(np.full((1, 1, 1), 5.0), np.zeros((1, 1)), np.full((1, 1), 3.0))
    dist = build_dist(Gaussian(min_noise_std=0), outputs)
    assert (dist.epistemic_std**2, dist.aleatoric_std) == (pytest.approx(3), pytest.approx(1))
    np.testing.assert_allclose(np.ravel(dist.interval(0.9)), stats.norm(5, 2).interval(0.9))


@pytest.mark.parametrize(("name", "is_log"), CASES)
def test_inflation_increases_variance_and_preserves_mean(name, is_log):
    dist, _ = build_random_case(name, is_log)
    inflated = replace(dist, inflation=OodInflation(np.array([0.0, 0.5, 0.5])))
    np.testing.assert_allclose(inflated.mean, dist.mean)
    np.testing.assert_allclose(inflated.std[0], dist.std[0])
    assert np.all(inflated.epistemic_std[1:] > dist.epistemic_std[1:])
    assert np.all(np.ptp(inflated.interval(), axis=0)[1:] > np.ptp(dist.interval(), axis=0)[1:])
    if name != "student-t":
        np.testing.assert_allclose(inflated.sample(100_000, 0).std(axis=0), inflated.std, rtol=0.04)


def test_log_transformed_targets_are_finite_under_extreme_outputs():
    values = np.array([[[1e7, 1e7], [-1e7, -1e7]], [[-1e7, 1e7], [1e7, 0]]])
    transform = build_log_transform([12.0], [5.0], 52)
    outputs, inflation = Outputs(values, np.zeros((2, 0))), OodInflation(np.full(2, 1e6))
    dist = build_dist(Heteroscedastic(), outputs, transform=transform, inflation=inflation)
    assert np.isfinite([dist.mean, dist.std, *dist.interval(), dist.crps(1.0)]).all()
    assert np.all(dist.log_prob([0.0, -1.0]) == -np.inf)
    assert np.all(dist.cdf([0.0, -1.0]) == 0)


def test_arguments_broadcast_and_invalid_arguments_raise():
    dist = build_gaussians(np.zeros((2, 4)), np.ones((2, 4)))
    assert dist.cdf(0.0).shape == dist.cdf(np.zeros((4, 1))).shape == (4,)
    assert dist.cdf(np.zeros((5, 4))).shape == dist.quantile(np.linspace(0, 1, 5)).shape == (5, 4)
    assert dist.cdf([-np.inf, np.inf, 0, np.nan]) == pytest.approx([0, 1, 0.5, np.nan], nan_ok=True)
    assert dist.quantile([0, 1])[:, 0].tolist() == [-np.inf, np.inf]
    with pytest.raises(ErrbarError, match=r"shaped \(4,\), not \(3,\)"):
        dist.log_prob(np.zeros(3))
    with pytest.raises(ErrbarError, match="between 0 and 1"):
        dist.interval(90)
    with pytest.raises(ErrbarError, match="between 0 and 1"):
        dist.quantile(1.5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dist)).std, dist.std)


def test_memory_is_bounded_and_results_do_not_depend_on_n_jobs(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CACHE_BYTES", 2**20)
    locations, offsets = np.linspace(0, 9, 30_000), np.linspace(-1, 1, 200)[:, None, None]

    def build_chunked(n_jobs):
        def compute_outputs(rows):
            return Outputs(locations[rows, None] + offsets, np.zeros((200, 1)))

        return Gaussian().build_predictive(OutputChunks(len(locations), compute_outputs, n_jobs))

    build_chunked(1).cdf(0.0)
    tracemalloc.start()
    median = build_chunked(1).quantile(0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < locations.nbytes * 200 / 3
    np.testing.assert_allclose(median, locations, atol=1e-9)
    np.testing.assert_array_equal(build_chunked(2).sample(2, 0), build_chunked(1).sample(2, 0))


def test_scale_factor_is_applied_before_inflation():
    transform = build_log_transform([0.0], [1.0], 30)
    outputs = Outputs(np.zeros((1, 1, 1)), np.zeros((1, 1)))
    dist = build_dist(Gaussian(), outputs, transform=transform, inflation=OodInflation(np.ones(1)))
    dist = dist.with_calibration(ConformalCalibration(np.array([1.5]), np.ones((9, 1))))
    expected = stats.lognorm(np.sqrt(1.5**2 + 1), scale=np.exp(-0.5))
    assert dist.quantile(0.8) == pytest.approx(expected.ppf(0.8), rel=1e-5)
