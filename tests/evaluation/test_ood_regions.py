import numpy as np
import pytest

from errbar.errors import ErrbarError
from errbar.evaluation.ood_regions import build_regions, choose_regions


def test_regions_are_the_top_fifth_and_the_middle_third():
    values = np.r_[np.arange(90.0), np.nan]
    tail, gap = build_regions("x", values)
    assert list(values[tail.mask]) == list(range(72, 90))
    assert list(values[gap.mask]) == list(range(30, 60))


def test_inputs_are_ranked_by_nonlinear_predictive_strength():
    rng = np.random.default_rng(0)
    columns = {name: rng.standard_normal(600) for name in ("irrelevant", "linear", "nonlinear")}
    columns["binary"] = rng.integers(0, 2, 600).astype(float)  # It has no middle third.
    y = 3 * columns["binary"] + 2 * np.abs(columns["nonlinear"]) + 0.6 * columns["linear"]
    mask = np.ones(600, bool)
    chosen = choose_regions(columns, y[:, None], 4, rng, None, mask)
    assert [regions[0].feature for regions in chosen] == [
        "nonlinear",
        "linear",
        "irrelevant",
        "nonlinear",
    ]
    named = choose_regions(columns, y[:, None], 2, rng, "irrelevant", mask)
    assert {region.feature for regions in named for region in regions} == {"irrelevant"}
    with pytest.raises(ErrbarError, match="too few distinct values"):
        choose_regions({"constant": np.ones(600)}, y[:, None], 2, rng, "constant", mask)
