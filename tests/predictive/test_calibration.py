import numpy as np
import pytest
from predictive_cases import (
    build_classifier,
    build_gaussian_mixture,
    build_miscalibrated,
)
from scipy import special

from errbar import scores
from errbar.errors import ErrbarError
from errbar.predictive.base import fit_calibration
from errbar.predictive.calibration import optimize_factors


def test_underestimated_std_is_corrected():
    calibration = fit_calibration(*build_miscalibrated(2000, 1 / 3))
    (overconfident, y), (reference, _) = (
        build_miscalibrated(4000, 1 / 3, seed=1),
        build_miscalibrated(4000, 1.0, seed=1),
    )
    dist = overconfident.with_calibration(calibration)
    np.testing.assert_allclose(dist.std, reference.std, rtol=0.05)
    np.testing.assert_allclose(dist.mean, overconfident.mean)
    assert scores.score(dist, y) == pytest.approx(scores.score(reference, y), abs=0.015)
    lower, upper = dist.interval(0.9)
    assert np.mean((lower <= y) & (y <= upper)) == scores.coverage(dist, y, 0.9)
    np.testing.assert_allclose((upper - lower) / reference.std, 2 * 1.645, rtol=0.05)


def test_scale_factor_is_fitted_per_target():
    calibration = fit_calibration(*build_miscalibrated(9000, np.array([0.01, 5.0])))
    np.testing.assert_allclose(calibration.scale_factor, [100, 0.2], rtol=0.05)


def test_conformal_coverage_is_exact_under_misspecified_noise():
    # With leave-one-out calibration on 20 rows, exactly 16 fall inside their 80% intervals.
    dist, y = build_miscalibrated(20, 0.3, noise=np.random.Generator.standard_cauchy)
    inside = 0
    for row, others in enumerate(~np.eye(20, dtype=bool)):
        held_out = build_gaussian_mixture(
            dist.mean[None, others, None], dist.std[None, others, None]
        )
        lower, upper = dist.with_calibration(fit_calibration(held_out, y[others])).interval(0.8)
        inside += lower[row] <= y[row] <= upper[row]
    assert inside == 16


def test_interval_error_reports_the_minimum_calibration_row_count():
    dist, y = build_miscalibrated(9, 1.0)
    calibrated = dist.with_calibration(fit_calibration(dist, y))
    assert np.isfinite(calibrated.interval(0.9)).all()
    with pytest.raises(ErrbarError, match="99% interval needs at least 99 calibration rows"):
        calibrated.interval(0.99)


def test_temperature_inverts_logit_scaling_and_preserves_labels():
    dist, y = build_classifier(3000, 4, logit_scale=3)
    calibration = fit_calibration(dist, y)
    assert calibration.value == pytest.approx(3, rel=0.07)
    tempered = dist.with_calibration(calibration)
    expected = special.softmax(np.log(dist.probs) / calibration.value, axis=1)
    np.testing.assert_allclose(tempered.probs, expected)
    np.testing.assert_array_equal(tempered.label, dist.label)


def test_prior_bounds_the_temperature_on_few_separable_rows():
    dist, _ = build_classifier(10, 3)
    assert fit_calibration(dist, dist.label).value > 0.2


@pytest.mark.parametrize("true_factor", [1e-3, 0.3, 0.95, 1.1, 40.0, 2000.0])
def test_scale_factor_matches_maximum_likelihood_over_six_orders_of_magnitude(true_factor):
    dist, y = build_miscalibrated(2000, 1 / true_factor)
    expected = np.sqrt(np.mean(((y - dist.mean) / dist.std) ** 2))
    assert fit_calibration(dist, y).scale_factor[0] == pytest.approx(expected, rel=0.02)


def test_optimize_factors_matches_the_closed_form_and_clips_to_its_bounds():
    modes = np.array([-30.0, -2.0, 0.0, 0.01, 5.0, 30.0])
    factors = optimize_factors(lambda factors: -4.5 * (np.log(factors) - modes) ** 2, len(modes))
    np.testing.assert_allclose(factors, np.exp(0.9 * modes).clip(1e-4, 1e4), rtol=2e-3)
