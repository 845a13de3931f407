"""The likelihood and support that the default method infers, without fitting a network."""

import numpy as np
import pytest

from errbar.tabular.extreme_targets import find_extreme_values
from errbar.tabular.levels import find_unseen_levels
from errbar.tabular.likelihood_selection import LikelihoodSelector

ROW_COUNT = 400
TARGETS = {
    "real": (lambda rng, z: z + rng.normal(size=ROW_COUNT), "mixture", False),
    "far-above-zero": (lambda rng, z: 100 + z, "mixture", False),
    "positive-by-chance": (lambda rng, z: z - z.min() + 0.1, "mixture", False),
    "skewed": (lambda rng, z: np.exp(z / 2 + rng.normal(size=ROW_COUNT)), "heteroscedastic", True),
    "waiting-time": (lambda rng, z: rng.exponential(np.exp(z / 2)), "mixture", True),
    "cost": (lambda rng, z: (z > 1) * rng.lognormal(size=ROW_COUNT), "hurdle", True),
    "clipped": (lambda rng, z: np.maximum(0.7 + z, 0), "mixture", True),
    "rare-count": (lambda rng, z: rng.poisson(0.3 * np.exp(z / 2)), "negative-binomial", False),
    "count": (
        lambda rng, z: rng.poisson(rng.gamma(1, 6 * np.exp(z / 2))),
        "negative-binomial",
        False,
    ),
    "large-count": (
        lambda rng, z: rng.poisson(300 * np.exp(z / 2)),
        "mixture heteroscedastic",
        True,
    ),
    "rating": (lambda rng, z: np.round(3 + z).clip(1, 5), "ordinal", False),
    "binary": (lambda rng, z: z > 1.5, "ordinal", False),
    "percent-steps": (lambda rng, z: 10 * np.round(5 * z).clip(0, 10), "ordinal", False),
}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("seed", range(3))
def test_inferred_family_and_bound(name, seed):
    simulate, expected_names, is_bounded = TARGETS[name]
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROW_COUNT, 3))
    y = simulate(rng, x[:, 0]).astype(float)
    selector = LikelihoodSelector(x, y[:, None], np.ones(ROW_COUNT), (None, None), None, None, True)
    likelihood, transform = selector.select_model("auto")
    assert likelihood.name in expected_names.split()
    assert [bound.value for bound in transform.bounds] == [0.0] * is_bounded
    assert not find_extreme_values(y).any()


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([1, 2, 4], [0, 3, 5]),
        ([0.5, 1, 2.5, 4.5], [0, 1.5, 2, 3, 3.5, 4, 5]),
        ([0, 4 / 3, 8 / 3], [4]),
        (np.log([1, 2, 3]), []),
    ],
)
def test_unseen_levels_complete_the_lattice(levels, expected):
    np.testing.assert_allclose(find_unseen_levels(np.array(levels, float), 0, 5), expected)
