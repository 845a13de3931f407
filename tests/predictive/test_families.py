"""Each likelihood's predictive distribution, against mixtures of scipy's distributions."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, special, stats

from errbar.likelihoods.gamma import Gamma
from errbar.likelihoods.gaussian import Gaussian
from errbar.likelihoods.hurdle import Hurdle
from errbar.likelihoods.lognormal import LogNormal
from errbar.likelihoods.mixture import Mixture
from errbar.likelihoods.negative_binomial import NegativeBinomial
from errbar.likelihoods.ordinal import Ordinal
from errbar.likelihoods.poisson import Poisson
from errbar.likelihoods.student_t import StudentT
from errbar.predictive.base import fit_calibration
from errbar.predictive.chunks import OutputChunks, Outputs
from errbar.predictive.families.outliers import OutlierComponent
from errbar.predictive.inflation import OodInflation
from errbar.predictive.transform import Bound, TargetTransform

SAMPLE_COUNT = 4
OUTLIERS = OutlierComponent(np.array([[40.0], [60.0]]), np.full((2, 1), 0.01), is_discrete=False)


def make_transform(*bounds):
    return TargetTransform(np.array([2.0]), np.array([1.5]), bounds)


CASES = {
    "poisson": (Poisson(offsets=(1.0,)), None),
    "negative-binomial": (NegativeBinomial(offsets=(1.5,)), None),
    "count-outliers": (NegativeBinomial(outliers=replace(OUTLIERS, is_discrete=True)), None),
    "count-hurdle": (Hurdle(NegativeBinomial(minimum=1)), None),
    "ordinal": (Ordinal((1.0, 2.0, 4.0, 5.0), (3, 9, 9, 2), (0.0, 3.0, 6.0)), None),
    "gamma": (Gamma(offsets=(1.0,)), None),
    "lognormal": (LogNormal(offsets=(1.0,), scales=(0.7,)), None),
    "gamma-hurdle": (Hurdle(offset=0.5), None),
    "mixture-hurdle": (Hurdle(Mixture()), make_transform(Bound(0, 1, 0.0, 3.0))),
    "positive": (Mixture(), make_transform(Bound(0, 1, 0.0, 2.0))),
    "clipped": (Gaussian(), make_transform(Bound(0, 1, 1.0), Bound(0, -1, 3.0))),
    "open-interval": (Gaussian(), make_transform(Bound(0, 1, 0.0, 1.0), Bound(0, -1, 4.0, 1.5))),
    "clipped-student-t": (StudentT(), make_transform(Bound(0, 1, 1.0), Bound(0, -1, 3.0))),
    "outliers": (Mixture(outliers=OUTLIERS), make_transform(Bound(0, 1, 0.0, 2.0))),
}


def make_outputs(likelihood, row_count=1, seed=0):
    rng = np.random.default_rng(seed)
    values = 0.4 * rng.normal(size=(SAMPLE_COUNT, row_count, likelihood.output_count))
    noise = likelihood.initial_noise + 0.2 * rng.normal(size=(SAMPLE_COUNT, 1))
    return Outputs(values, noise)


def make_dist(name, row_count=1, **options):
    likelihood, transform = CASES[name]
    chunks = OutputChunks.from_outputs(make_outputs(likelihood, row_count))
    return likelihood.build_predictive(chunks, transform=transform, **options)


def integrate_survival(dist, integrand):
    """Return ∫ integrand(t, sf(t)) dt from 0 on, by the midpoint rule; atoms are on cell edges."""
    edges = np.r_[np.arange(0, 8, 2**-9), np.arange(8, 400, 2**-4)]
    t = (edges[1:] + edges[:-1]) / 2
    return np.diff(edges) @ integrand(t, dist.sf(t).ravel())


@pytest.mark.parametrize("offset", [-3.0, 1.5, 7.0, 14.0])
@pytest.mark.parametrize("cls", [Poisson, NegativeBinomial, Gamma, LogNormal])
def test_distribution_functions_match_scipy(cls, offset):
    likelihood = cls(offsets=(offset,))
    outputs = make_outputs(likelihood)
    mean = np.exp(offset + outputs.values[:, 0])
    dispersion = np.exp(outputs.noise) + 1e-6
    expected = {
        Poisson: lambda: stats.poisson(mean),
        NegativeBinomial: lambda: stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean)),
        Gamma: lambda: stats.gamma(1 / dispersion, scale=mean * dispersion),
        LogNormal: lambda: stats.lognorm(dispersion, scale=mean),
    }[cls]()
    dist = likelihood.build_predictive(OutputChunks.from_outputs(outputs))
    y = np.unique(expected.ppf([1e-9, 0.01, 0.3, 0.9, 1 - 1e-10]))
    log_probs = expected.logpmf(y) if dist.is_discrete else expected.logpdf(y)
    expected_log_prob = special.logsumexp(log_probs, axis=0, b=1 / SAMPLE_COUNT)
    tolerance = 0.02 if cls is Poisson and offset > 10 else 2e-5  # Its dispersion is 1e-9.
    np.testing.assert_allclose(dist.log_prob(y).ravel(), expected_log_prob, tolerance, 1e-6)
    np.testing.assert_allclose(dist.cdf(y).ravel(), expected.cdf(y).mean(axis=0), 2e-5)
    np.testing.assert_allclose(dist.sf(y).ravel(), expected.sf(y).mean(axis=0), 2e-5)
    assert dist.mean == pytest.approx(expected.mean().mean(), rel=1e-6)
    assert dist.epistemic_std == pytest.approx(expected.mean().std(), rel=1e-6)
    assert dist.aleatoric_std**2 == pytest.approx(expected.var().mean(), rel=tolerance)
    probabilities = np.array([0.001, 0.4, 0.99])
    quantiles = dist.quantile(probabilities).ravel()
    below = quantiles - 1 if dist.is_discrete else quantiles
    assert np.all(expected.cdf(quantiles).mean(axis=0) > probabilities - 1e-7)
    assert np.all(expected.cdf(below).mean(axis=0) < probabilities + 1e-7)


def test_crps_of_large_counts_matches_the_sum_over_all_counts():
    likelihood = NegativeBinomial(offsets=(7.0,))
    dist = likelihood.build_predictive(OutputChunks.from_outputs(make_outputs(likelihood)))
    counts = np.arange(20_000)
    expected = np.sum((dist.cdf(counts).ravel() - (counts >= 1500)) ** 2)
    assert dist.crps(1500) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_moments_and_crps_are_integrals_of_the_survival_function(name):
    dist = make_dist(name)
    mean = integrate_survival(dist, lambda t, sf: sf)
    assert dist.mean == pytest.approx(mean, rel=1e-4)
    square = integrate_survival(dist, lambda t, sf: 2 * t * sf)
    assert dist.std**2 == pytest.approx(square - mean**2, rel=1e-3)
    for y in (0.0, 1.0, 2.5, 30.0):
        expected = integrate_survival(dist, lambda t, sf, y=y: (sf - (t < y)) ** 2)
        assert dist.crps(y) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_point_masses_and_density_add_up_to_the_cdf(name):
    dist, counts = make_dist(name), np.arange(4.0)
    masses = dist.point_mass(counts).ravel()
    assert (masses > 0).any() == dist.has_atoms
    np.testing.assert_allclose(
        np.exp(dist.log_prob(counts)).ravel()[masses > 0], masses[masses > 0]
    )
    t = (np.arange(3.5 * 2**10) + 0.5) * 2**-10
    total = masses.sum() + np.exp(dist.log_prob(t)).sum() * 2**-10
    assert dist.cdf(3.5) == pytest.approx(total, abs=3e-3)
    assert dist.cdf(3.5) + dist.sf(3.5) == pytest.approx(1)
    assert (dist.cdf(-0.5), dist.sf(-0.5), dist.log_prob(-0.5)) == (0, pytest.approx(1), -np.inf)


@pytest.mark.parametrize("name", CASES)
def test_quantiles_samples_and_pit_agree_with_the_cdf(name):
    dist, probabilities = make_dist(name), np.linspace(0.005, 0.995, 23)
    quantiles = dist.quantile(probabilities).ravel()
    cdf = dist.cdf(quantiles).ravel()
    assert np.all(cdf > probabilities - 1e-7)
    assert np.all(cdf - dist.point_mass(quantiles).ravel() < probabilities + 1e-7)
    samples = dist.sample(3000, random_state=0).ravel()
    assert np.isfinite(dist.log_prob(samples[:200])).all()
    np.testing.assert_allclose(np.mean(samples[:, None] <= quantiles, axis=0), cdf, atol=0.035)
    assert stats.kstest(dist.pit(samples[:400]).ravel(), "uniform").pvalue > 0.002
    assert dist.quantile(0) >= 0


@pytest.mark.parametrize("name", CASES)
def test_conformal_intervals_cover_and_agree_with_level_of(name):
    dist = make_dist(name, 300)
    y = dist.sample(1, random_state=0)[0]
    assert dist.compute_calibration_error(y) < 0.05
    for each in (dist, dist.with_calibration(fit_calibration(dist, y))):
        lower, upper = each.interval(0.8)
        is_inside = (y >= lower - 1e-9) & (y <= upper + 1e-9)
        np.testing.assert_array_equal(is_inside, each.level_of(y) < 0.8)
        assert lower.min() >= 0
    assert is_inside.mean() >= 0.8


@pytest.mark.parametrize("name", [name for name in CASES if name != "ordinal"])
def test_inflation_adds_epistemic_uncertainty_and_keeps_the_mean(name):
    plain, inflated = make_dist(name), make_dist(name, inflation=OodInflation(np.full(1, 0.3)))
    assert inflated.epistemic_std > 1.1 * plain.epistemic_std
    assert inflated.mean == pytest.approx(plain.mean, rel=0.02)


@pytest.mark.parametrize("name", CASES)
def test_mean_is_the_average_of_the_network_means(name):
    likelihood, transform = CASES[name]
    values, noise, _ = make_outputs(likelihood)
    means = likelihood.compute_target_means(values, noise, transform)
    # A hurdle's two parts are averaged separately.
    assert make_dist(name).mean == pytest.approx(
        means.mean(), rel=0.05 if "hurdle" in name else 1e-3
    )


def test_ordinal_can_represent_any_distribution():
    expected = np.array([0.4, 0.01, 0.2, 0.04, 0.35])
    logits = special.logit(1 - expected[:-1] / expected[::-1].cumsum()[::-1][:-1])
    values = np.linalg.solve(np.eye(4) + 0.5, logits)[None, None]
    chunks = OutputChunks.from_outputs(Outputs(values, np.zeros((1, 0))))
    dist = Ordinal((0.0, 1.0, 2.0, 3.0, 4.0)).build_predictive(chunks)
    np.testing.assert_allclose(dist.point_mass(np.arange(5.0)).ravel(), expected)


@pytest.mark.parametrize("cls", [Gaussian, StudentT, Mixture])
def test_noise_copula_has_unit_mass_and_its_rank_correlation(cls):
    likelihood = cls(2, noise_correlation=((1.0, 0.8), (0.8, 1.0)))
    values, noise, _ = make_outputs(likelihood)
    dist = likelihood.build_predictive(OutputChunks.from_outputs(Outputs(values[:1], noise[:1])))
    correlation = stats.spearmanr(dist.sample(3000, random_state=0)[:, 0]).statistic
    assert correlation == pytest.approx(6 / np.pi * np.arcsin(0.4), abs=0.02)
    grid = np.linspace(-12, 12, 241)
    points = np.column_stack([np.full(len(grid), 0.3), grid])
    marginal = integrate.trapezoid(np.exp(dist.joint_log_prob(points)).ravel(), grid)
    assert marginal == pytest.approx(np.exp(dist.log_prob([0.3, 0.0])[0, 0]), rel=2e-3)
