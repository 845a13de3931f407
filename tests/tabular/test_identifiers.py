import logging

import numpy as np
import pandas as pd
import pytest

import errbar
from errbar.tabular.encoding import Encoding


def get_drop_reason(name, values):
    frame = pd.DataFrame({name: values, "x": np.arange(len(values))})
    return Encoding.fit(frame).dropped_columns.get(name)


@pytest.mark.parametrize("name", ["NO", "ID (mm)", "ID", "index", "sample", "key", "Unnamed: 3"])
@pytest.mark.parametrize("row_count", [20, 200, 2000])
def test_integer_measurements_are_kept(name, row_count):
    rng = np.random.default_rng(row_count)
    for high in (500, 9000, 90_000):
        values = rng.integers(10, high, row_count)
        assert get_drop_reason(name, values) is None
        assert get_drop_reason(name, np.sort(values)) is None


@pytest.mark.parametrize("name", ["No", "index", "Order", "id", "Row No.", "Unnamed: 0", "user_id"])
def test_counters_are_dropped_when_shuffled_or_subsampled(name):
    counter = np.arange(1, 1001)
    shuffled = np.random.default_rng(0).permutation(counter)
    for values in (counter, counter[:6], counter[800:], shuffled, shuffled[:300]):
        assert get_drop_reason(name, values) == "an id"


def test_sparse_keys_need_the_name_of_a_key():
    keys = np.random.default_rng(0).choice(10**8, 300, replace=False) + 5 * 10**8
    reasons = [get_drop_reason(name, keys) for name in ("PID", "orderKey", "index", "ID (nm)")]
    assert reasons == ["an id", "an id", None, None]


@pytest.mark.parametrize(
    ("common_count", "unique_count", "expected"),
    [(200, 3, None), (200, 150, None), (60, 140, None), (6, 200, "free text")],
)
def test_free_text_is_judged_by_the_fraction_of_rows(common_count, unique_count, expected):
    common = [f"finished school at level {index % 3}" for index in range(common_count)]
    unique = [f"wrote another answer, number {index}" for index in range(unique_count)]
    assert get_drop_reason("education", common + unique) == expected


@pytest.mark.parametrize("interface", ["fit", "compare"])
def test_each_drop_and_merge_is_reported_once(interface, caplog):
    y = np.random.default_rng(0).normal(size=60)
    X = pd.DataFrame({"x": y, "id": range(60), "same": 1, "blank": np.nan, "unused": 2})
    X["sex"], X["rooms"] = ["Male", "MALE", "Female"] * 20, ["1", "2", "3+"] * 20
    if interface == "fit":
        errbar.BayesianRegressor("map:epochs=2", drop=["unused"], n_jobs=1).fit(X, y)
    else:
        errbar.compare(X, y, "map:epochs=2", drop=["unused"], splits=2, study=False, n_jobs=1)
    assert {record.levelno for record in caplog.records} == {logging.WARNING}
    counts = {name: caplog.text.count(repr(name)) for name in X}
    assert counts == dict.fromkeys(X, 1) | {"x": 0, "unused": 0}
