import numpy as np
import pytest
from predictive_cases import build_classifier, build_gaussian_mixture, build_miscalibrated
from scipy import stats

from errbar import ErrbarError, scores


def censor_targets(y, seed=1):
    """Censor about a third of `y` on each side, at random limits."""
    low, high = np.sort(np.random.default_rng(seed).normal(0, 5, (2, *y.shape)), axis=0)
    return y.clip(low, high), (y > high).astype(int) - (y < low)


def test_nll_matches_scipy():
    rng = np.random.default_rng(0)
    means, stds = rng.normal(0, 3, (3, 50)), rng.uniform(1, 3, (3, 50))
    dist = build_gaussian_mixture(means[..., None], stds[..., None])
    y, codes = censor_targets(rng.normal(0, 5, 50))
    normal = stats.norm(means, stds)
    terms = np.select([codes > 0, codes < 0], [normal.sf(y), normal.cdf(y)], normal.pdf(y))
    expected = -np.log(terms.mean(axis=0)).mean()
    assert scores.nll(dist, y, censoring=codes) == pytest.approx(expected, rel=1e-5)
    assert scores.score(dist, y[:, None], censoring=codes)["nll"] == pytest.approx(expected, 1e-5)


def test_nll_of_several_targets_sums_their_terms():
    dist = build_gaussian_mixture(np.zeros((1, 2, 2)), np.ones((1, 2, 2)))
    expected = -(stats.norm.logpdf([1, 3, 0]).sum() + stats.norm.logsf(2)) / 2
    actual = scores.nll(dist, [[1, 2], [3, 0]], censoring=[[0, 1], [0, 0]])
    assert actual == pytest.approx(expected, rel=1e-5)


def test_nll_is_finite_where_the_tail_probability_underflows():
    dist = build_gaussian_mixture(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))
    assert scores.nll(dist, [100], censoring=[1]) == pytest.approx(-stats.norm.logsf(100), rel=0.01)


def test_a_correct_model_is_calibrated_on_censored_targets():
    dist, y = build_miscalibrated(4000, 1.0)
    y, codes = censor_targets(y)
    actual = scores.score(dist, y, censoring=codes)
    assert actual["coverage"] == pytest.approx(0.9, abs=0.01)
    assert actual["calibration_error"] < 0.015
    assert np.isnan([actual["rmse"], actual["crps"], actual["brier"]]).all()
    assert scores.score(dist, y)["coverage"] < 0.6  # The limits are not the true values.


def test_an_overconfident_model_is_detected_on_censored_targets():
    dist, y = build_miscalibrated(4000, 0.4)
    y, codes = censor_targets(y)
    assert scores.score(dist, y, censoring=codes)["coverage"] < 0.75


def test_codes_without_a_censored_value_change_nothing():
    dist, y = build_miscalibrated(20, 1.0)
    assert scores.score(dist, y, censoring=np.zeros(20)) == scores.score(dist, y)


@pytest.mark.parametrize(
    ("codes", "message"),
    [([0, 1], "shape of y"), ([0, 1, 2], "not 2"), ([0, np.nan, 1], "not nan"), (["1"] * 3, "'1'")],
)
def test_invalid_codes_raise(codes, message):
    with pytest.raises(ErrbarError, match=message):
        scores.nll(*build_miscalibrated(3, 1.0), censoring=codes)


def test_classes_cannot_be_censored():
    with pytest.raises(ErrbarError, match="for regression"):
        scores.score(*build_classifier(3, 2), censoring=[0, 1, 0])
