import numpy as np
import pandas as pd
import polars as pl
import pytest

from errbar.errors import ErrbarError
from errbar.tabular.censored_cells import parse_censored_targets


@pytest.mark.parametrize(
    ("cell", "value", "code"),
    [
        ("<0.5", 0.5, -1),
        (" < 0,5", 0.5, -1),
        ("≤0.5", 0.5, -1),
        ("<= .5", 0.5, -1),
        ("<1e-3", 0.001, -1),
        ("< -2", -2, -1),
        (">100", 100, 1),
        ("≥\u00a0100", 100, 1),
        (">1,000.5", 1000.5, 1),
    ],
)
def test_a_censored_cell_gives_its_limit_and_side(cell, value, code):
    y = pd.Series([3, cell, "7"], [10, 20, 30], name="lead")
    values, codes = parse_censored_targets(y)
    assert values["lead"].to_dict() == {10: 3, 20: value, 30: 7}
    assert codes.ravel().tolist() == [0, code, 0]


@pytest.mark.parametrize("container", [list, np.array, pl.Series, pd.Categorical])
def test_any_container_may_have_censored_cells(container):
    values, codes = parse_censored_targets(container(["1.5", "<1", ">9"]))
    assert np.column_stack([values, codes]).tolist() == [[1.5, 0], [1, -1], [9, 1]]


def test_each_target_has_its_own_codes():
    values, codes = parse_censored_targets(pd.DataFrame({"a": [1.0, 2.0], "b": ["<1", "3"]}))
    assert values.to_dict("list") == {"a": [1, 2], "b": [1, 3]}
    assert codes.tolist() == [[0, -1], [0, 0]]


def test_uncensored_targets_are_unchanged():
    for y in (np.arange(3.0), ["1", "2"], pd.Series([1, 2])):
        assert parse_censored_targets(y)[0] is y


@pytest.mark.parametrize(
    "cell", ["ND", "n.d.", "N/D", "BDL", "<LOD", "< LOQ", "BLQ", ">ULOQ", "not detected", "<DL"]
)
def test_a_non_detect_asks_for_its_limit(cell):
    with pytest.raises(ErrbarError, match=r"without a limit: row 1 has .*as in '<0\.5'"):
        parse_censored_targets(pd.Series(["1.5", cell, "2"]))


def test_censored_cells_and_codes_cannot_be_combined():
    with pytest.raises(ErrbarError, match="censoring must be None"):
        parse_censored_targets(["1", "<2"], [1, 0])
