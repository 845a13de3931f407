import numpy as np
import pytest
import scoringrules
from predictive_cases import (
    build_classifier,
    build_gaussian_mixture,
    build_miscalibrated,
)
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from errbar import scores


def test_regression_scores_match_other_libraries():
    rng = np.random.default_rng(0)
    means, stds = rng.normal(size=(50, 4)), rng.uniform(0.5, 2, (50, 4))
    y, dist = rng.normal(size=50), build_gaussian_mixture(means.T[..., None], stds.T[..., None])
    pit = stats.norm.cdf(y[:, None], means, stds).mean(axis=1)
    exceedance = stats.norm.sf(0.3, means, stds).mean(axis=1)
    levels = np.linspace(0.05, 0.95, 19)
    inside = [np.mean((pit > (1 - level) / 2) & (pit < (1 + level) / 2)) for level in levels]
    lower, upper = dist.interval(0.9)
    assert scores.score(dist, y, threshold=0.3) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y, means.mean(axis=1)),
            "nll": scoringrules.logs_mixnorm(y, means, stds, backend="numpy").mean(),
            "crps": scoringrules.crps_mixnorm(y, means, stds, backend="numpy").mean(),
            "calibration_error": np.mean(abs(inside - levels)),
            "coverage": np.mean((lower <= y) & (y <= upper)),
            "brier": metrics.brier_score_loss(y > 0.3, exceedance),
        }
    )
    assert scores.score(dist, y[:, None]) == scores.score(dist, y)


@pytest.mark.parametrize("class_count", [2, 5])
def test_classification_scores_match_scikit_learn(class_count):
    dist, y = build_classifier(400, class_count)
    actual, confidence = scores.score(dist, y), dist.probs.max(axis=1)
    assert actual["accuracy"] == metrics.accuracy_score(y, dist.label)
    assert actual["nll"] == pytest.approx(metrics.log_loss(y, dist.probs))
    assert actual["brier"] == pytest.approx(metrics.brier_score_loss(y, dist.probs))
    accuracies, confidences = calibration_curve(dist.label == y, confidence, n_bins=10)
    counts = np.histogram(confidence, np.linspace(0, 1, 11))[0]
    expected = np.average(abs(accuracies - confidences), weights=counts[counts > 0])
    assert actual["calibration_error"] == pytest.approx(expected)
    order = np.argsort(-dist.probs, axis=1)
    sizes = 1 + np.sum(np.take_along_axis(dist.probs, order, 1).cumsum(axis=1) < 0.9, axis=1)
    is_covered = [label in row[:size] for label, row, size in zip(y, order, sizes, strict=True)]
    assert actual["coverage"] == np.mean(is_covered)


def test_chunked_scores_equal_individual_scores():
    dist, y = build_miscalibrated(1000, np.array([0.5, 2.0]))
    actual = scores.score(dist, y)
    for metric in (
        scores.rmse,
        scores.nll,
        scores.calibration_error,
        scores.coverage,
        scores.brier,
    ):
        assert actual[metric.__name__] == pytest.approx(metric(dist, y))


def test_overconfidence_increases_calibration_error():
    assert scores.calibration_error(*build_miscalibrated(3000, 1.0)) < 0.02
    assert scores.calibration_error(*build_miscalibrated(3000, 0.1)) > 0.4
    assert scores.calibration_error(*build_classifier(3000, 5)) < 0.03
    assert scores.calibration_error(*build_classifier(3000, 5, logit_scale=10)) > 0.2


@pytest.mark.parametrize(
    ("spacing", "threshold", "boundary"),
    [(1, 2, 2.5), (1, 2.9, 2.5), (1, None, 2.5), (0.5, 1.5, 1.75), (0.25, None, 0.625)],
)
def test_brier_threshold_does_not_split_a_discrete_value(spacing, threshold, boundary):
    rng = np.random.default_rng(0)
    means = rng.normal(2, 1, 3000)
    y = spacing * np.round(rng.normal(means, 0.3))
    dist = build_gaussian_mixture(
        spacing * means[None, :, None], np.full((1, 3000, 1), 0.3 * spacing)
    )
    probabilities = stats.norm.sf(boundary, spacing * means, 0.3 * spacing)
    expected = pytest.approx(metrics.brier_score_loss(y > boundary, probabilities), rel=1e-4)
    assert scores.brier(dist, y, threshold) == expected
    assert scores.score(dist, y, threshold=threshold)["brier"] == expected


def test_brier_continuity_correction_is_per_target():
    y = np.array([[0, 0.1, 0.5], [1, 0.7, 1.5], [1, 0.9, 1.5], [2, 1.3, 1.5]])
    dist = build_gaussian_mixture(np.ones((1, 4, 3)), np.ones((1, 4, 3)))
    thresholds = [1, 0.7, 1.5]
    expected = np.mean((stats.norm.sf([1.5, 0.7, 2.0], 1) - (y > thresholds)) ** 2)
    assert scores.brier(dist, y, thresholds) == pytest.approx(expected, rel=1e-4)


def test_reliability_matches_scikit_learn():
    dist, y = build_classifier(400, 3)
    expected = calibration_curve(dist.label == y, dist.probs.max(axis=1), n_bins=5)
    bins = scores.reliability(dist, y, 5)
    np.testing.assert_allclose([bins.accuracy, bins.confidence], expected)
    assert bins.row_count.sum() == 400
