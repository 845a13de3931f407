import numpy as np

from errbar.predictive.transform import Bound
from errbar.tabular.bound_selection import select_warp


def test_small_table_is_warped_for_multiplicative_noise_but_not_for_curvature():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(-1.7, 1.7, (40, 2)), rng.normal(size=40)
    valley = 0.5 + 4 * (x[:, 1] - x[:, 0] ** 2 + 1) ** 2
    assert select_warp(x, valley + 0.1 * noise, Bound(0, 1, 0.0)) is None
    assert select_warp(x, np.exp(x[:, 0] + 0.5 * noise), Bound(0, 1, 0.0)) is not None
