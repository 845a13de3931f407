import numpy as np
import pandas as pd
import polars as pl
import pytest

from errbar.errors import ErrbarError
from errbar.io.frames import count_rows, take_rows
from errbar.tabular.encoding import Encoding
from errbar.utils import limits


@pytest.fixture
def frame():
    rng, n = np.random.default_rng(0), 200
    return pd.DataFrame(
        {
            "customerID": rng.permutation(n) + 5000,
            "size": rng.normal(50, 10, n),
            "incomplete": np.where(rng.random(n) < 0.3, np.nan, rng.normal(size=n)),
            "town": rng.choice(["Leeds", "York", "Hull"], n),
            "sold": rng.random(n) < 0.5,
            "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
            "store_id": rng.integers(1, 4, n),
            "note": [f"spoke to the owner about item {i}" for i in range(n)],
            "fixed": 3.0,
            "blank": np.nan,
        }
    )


def test_column_roles_are_inferred_and_summarized(frame):
    encoding = Encoding.fit(frame)
    assert encoding.numeric_kinds == {"size": "number", "incomplete": "number", "when": "date"}
    assert encoding.columns[3:] == ("town", "sold", "store_id")
    reasons = {"customerID": "an id", "note": "free text", "fixed": "constant", "blank": "empty"}
    assert encoding.dropped_columns == reasons
    assert all(repr(name) in encoding.summary for name in frame)


def test_drop_and_categorical_override_inference(frame):
    encoding = Encoding.fit(frame, drop=["size", 2], categorical="note")
    assert "note" in encoding.columns
    assert not encoding.number_features
    with pytest.raises(ErrbarError, match=r"no column 'sizes'.*Did you mean 'size'"):
        Encoding.fit(frame, drop=["sizes"])


def test_a_sweep_is_not_an_id():
    encoding = Encoding.fit(
        pd.DataFrame(dict.fromkeys(["day", "Unnamed: 0", "atomic number", "Row No."], range(30)))
    )
    assert encoding.columns == ("day", "atomic number")


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (121.5, 1e-6), (1e200, 1e199), (0, 1e-200)])
def test_numbers_are_standardized_before_the_float32_cast(offset, scale):
    z = np.random.default_rng(0).normal(size=(3000, 70))
    encoding, x = Encoding.fit_transform(offset + scale * z)
    assert x.dtype == np.float32
    np.testing.assert_allclose(x, (z - z.mean(0)) / z.std(0), atol=1e-5)
    np.testing.assert_array_equal(x, encoding.transform(offset + scale * z))


def test_integer_weights_equal_repeated_rows(frame):
    weight = np.arange(len(frame)) % 2 + 1
    columns = frame[["size", "town"]]
    repeated = Encoding.fit(columns.loc[columns.index.repeat(weight)])
    weighted = Encoding.fit(columns, weight=weight)
    np.testing.assert_allclose(weighted.transform(columns), repeated.transform(columns), atol=1e-6)


def test_missing_values_get_the_training_mean_and_an_indicator():
    encoding = Encoding.fit(np.array([[1.0], [3.0], [np.nan], [np.nan]]))
    assert encoding.transform([[np.nan], [100.0]]).tolist() == [[0, 1], [98, -1]]


def test_containers_and_column_order_do_not_matter(frame):
    encoding, x = Encoding.fit_transform(frame)
    as_text = frame.astype(str).rename(columns=str.upper)
    for other in (pl.from_pandas(frame), frame.iloc[:, ::-1], frame.convert_dtypes(), as_text):
        np.testing.assert_array_equal(encoding.transform(other), x)
    np.testing.assert_array_equal(Encoding.fit_transform(pl.from_pandas(frame))[1], x)
    for other in (frame, pl.from_pandas(frame), frame.to_numpy(), frame.to_numpy().tolist()):
        assert count_rows(other) == len(frame)
        np.testing.assert_array_equal(encoding.transform(take_rows(other, np.array([7]))), x[[7]])


def test_unseen_levels_are_listed_by_column(frame):
    new = frame.iloc[:5].copy()
    new.loc[0, "town"], new.loc[2, "town"], new.loc[3, "store_id"] = "Bath", " YORK", 9
    assert Encoding.fit(frame).find_unseen_levels(new) == {"town": ["Bath"], "store_id": ["9"]}


def test_cyclic_features_span_annual_weekly_and_daily_signals():
    when = pd.date_range("2021-01-01", periods=3000, freq="7h")
    x = Encoding.fit_transform(pd.DataFrame({"when": when}))[1]
    season = np.cos(2 * np.pi * when.day_of_year / 365)
    for expected in (season, when.day_of_week >= 5, np.sin(2 * np.pi * when.hour / 24)):
        expected = np.asarray(expected, float) - np.mean(np.asarray(expected))
        assert np.linalg.lstsq(x, expected)[1] < 0.2 * (expected @ expected)


@pytest.mark.parametrize("signal", [0, 1])
def test_target_encoding_is_predictive_without_leakage(signal):
    rng = np.random.default_rng(0)
    level = rng.integers(0, 1000, 10_000)
    y = signal * rng.normal(size=1000)[level] + rng.normal(size=len(level))
    X = pd.DataFrame({"zip": [f"z{code}" for code in level]})
    encoding, x = Encoding.fit_transform(X[:5000], target=y[:5000])
    assert encoding.feature_count < 20
    in_training = np.corrcoef(x[:, -1], y[:5000])[0, 1]
    on_new_rows = np.corrcoef(encoding.transform(X[5000:])[:, -1], y[5000:])[0, 1]
    assert on_new_rows == pytest.approx(0.63 * signal, abs=0.05)
    assert in_training == pytest.approx(on_new_rows, abs=0.05)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.zeros(3), "Reshape"),
        (np.zeros((0, 2)), "empty"),
        ([[1, 2], [3]], "differ in length"),
        ([[1.0], [np.inf]], "infinite value in row 1"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "Two columns are named 'a'"),
        (pd.DataFrame({"name": list("abcdefgh")}), "No column is left"),
    ],
)
def test_invalid_training_table_raises(X, message):
    with pytest.raises(ErrbarError, match=message):
        Encoding.fit(X)


def test_invalid_prediction_table_raises(frame):
    encoding = Encoding.fit(frame)
    for X, message in [
        (frame.drop(columns="town"), "no column 'town'"),
        (np.zeros((1, 3)), "3 columns"),
        (frame.assign(size="large"), "'size' should hold numbers, but row 0 has 'large'"),
        (frame.assign(size=np.inf), "'size' has an infinite value"),
    ]:
        with pytest.raises(ErrbarError, match=message):
            encoding.transform(X)


@pytest.mark.parametrize("limit_name", ["rows", "columns", "cells", "categories"])
def test_size_limits_are_enforced(frame, monkeypatch, limit_name):
    monkeypatch.setitem(limits.LIMITS, limit_name, 2)
    with pytest.raises(ErrbarError, match=f"{limit_name}; the limit is 2"):
        Encoding.fit(frame)


def test_columns_named_by_numbers_are_matched_by_name():
    spectra = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 3)), columns=[400, 500, 600])
    encoding = Encoding.fit(spectra, drop=[600])
    expected = encoding.transform(spectra.to_numpy())
    np.testing.assert_array_equal(encoding.transform(spectra[[500, 400]]), expected)


def test_small_batch_fast_path_equals_the_general_path(frame):
    frame = frame[["size", "incomplete", "town", "sold"]]
    encoding = Encoding.fit(frame)
    for batch in (frame[:3], frame[:3].to_records(index=False), pl.from_pandas(frame[:3]).lazy()):
        np.testing.assert_array_equal(encoding.transform(batch), encoding.transform(frame)[:3])


def test_invisible_characters_do_not_make_a_level():
    towns = pd.DataFrame({"town": ["York", "York\u200b", "Hull"] * 4})
    assert len(Encoding.fit(towns).category_encoders[0].levels) == 2
