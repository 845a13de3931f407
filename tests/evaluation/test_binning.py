import numpy as np
import pytest
from scipy import stats

from errbar import scores
from errbar.evaluation.binning import MAX_BIN_COUNT, BinnedTargets, compute_bin_edges
from errbar.evaluation.scipy_predictive import ScipyPredictive

RNG = np.random.default_rng(0)
RATES = RNG.uniform(0.2, 3, 3000)
COUNTS = RNG.poisson(RATES).astype(float)


def score_bins(frozen, y, train_y, censoring=None):
    edges = [compute_bin_edges(column) for column in train_y.reshape(len(train_y), -1).T]
    return BinnedTargets.from_edges(edges, y, censoring).compute_scores(ScipyPredictive(frozen))


def test_few_values_get_a_bin_each():
    edges = compute_bin_edges(np.array([0, 0, 0.1 + 0.2, 0.3, 1, 5]))
    assert edges == pytest.approx([-np.inf, 0.15, 0.65, 3, np.inf])


def test_point_masses_get_their_own_bins_among_many_values():
    y = np.random.default_rng(0).normal(1, 1, 5000).clip(0, 3)
    y[:200] = 1
    counts = np.histogram(y, compute_bin_edges(y))[0]
    point_mass_counts = [np.sum(y == value) for value in (0, 1, 3)]
    assert counts[counts > 51].tolist() == point_mass_counts
    assert 0.7 * MAX_BIN_COUNT < len(counts) <= MAX_BIN_COUNT


def test_a_count_model_keeps_its_nll_and_is_calibrated():
    actual = score_bins(stats.poisson(RATES), COUNTS, np.arange(30))
    assert actual["nll"] == pytest.approx(-stats.poisson.logpmf(COUNTS, RATES).mean())
    assert actual["calibration_error"] < 0.015


def test_a_density_is_integrated_over_the_bins_even_far_in_its_tail():
    y, normal = np.array([0.0, 1, 2, 9]), stats.norm([0, 0, -20, 0], 1)
    expected = [stats.norm.logcdf(0.5), np.log(np.diff(stats.norm.cdf([0.5, 1.5]))[0])]
    expected += [np.log(stats.norm.sf(21.5) - stats.norm.sf(22.5)), stats.norm.logsf(2.5)]
    assert score_bins(normal, y, np.arange(4))["nll"] == pytest.approx(-np.mean(expected))


def test_each_target_has_its_own_bins_and_a_censored_value_its_tail():
    train_y, y = np.array([[0, 0], [1, 10]]), np.array([[0.0, 10], [0.2, 3]])
    actual = score_bins(stats.norm(np.zeros((2, 2)), 4), y, train_y, np.array([[0, 0], [1, -1]]))
    expected = stats.norm(0, 4).logcdf([0.5, -5, -0.2, 3]).sum() / 2
    assert actual["nll"] == pytest.approx(-expected)


def test_the_coverage_of_a_discrete_estimator_is_that_of_its_intervals():
    dist = ScipyPredictive(stats.poisson(RATES))
    for level in (0.1, 0.5, 0.9):
        lower, upper = dist.interval(level)
        assert scores.coverage(dist, COUNTS, level) == np.mean(
            (lower <= COUNTS) & (upper >= COUNTS)
        )
    assert scores.calibration_error(dist, COUNTS) < 0.015
