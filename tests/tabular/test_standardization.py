import numpy as np
import pytest

from errbar.tabular.standardization import compute_mean_and_std


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_integer_weights_equal_repeated_rows_at_any_scale(scale):
    rng = np.random.default_rng(0)
    values, weight = rng.normal(3, 2, (50, 2)), rng.integers(0, 4, 50)
    repeated = values.repeat(weight, axis=0)
    expected = repeated.mean(axis=0), repeated.std(axis=0), np.ptp(values, axis=0)
    actual = compute_mean_and_std(values * scale, weight)
    np.testing.assert_allclose(np.divide(actual, scale), expected)


def test_constant_columns_have_zero_std_and_a_positive_extent():
    actual = compute_mean_and_std(np.tile([0.0, -0.1], (7, 1)), np.ones(7))
    np.testing.assert_array_equal(actual, [[0, -0.1], [0, 0], [1, 0.1]])
