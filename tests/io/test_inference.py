from datetime import UTC, datetime, time, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from errbar.errors import ErrbarError
from errbar.io.conversion import to_floats
from errbar.io.inference import infer_parse_options, parse_column
from errbar.io.parse_options import AMBIGUOUS_DECIMAL, ParseOptions
from errbar.io.text import is_text
from errbar.tabular.encoding import Encoding


def parse_texts(texts, name="x", **options):
    return parse_column(pd.Series(texts, name=name, dtype="str"), ParseOptions(**options))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1.5", " 2 ", "3504.", ".5", "1e-3", "+4"], [1.5, 2, 3504, 0.5, 0.001, 4]),
        (["1,5", "1.234,5", "2.000", "1,5E+2"], [1.5, 1234.5, 2000, 150]),
        (["1,234.5", "2,000", "12,34,567"], [1234.5, 2000, 1234567]),
        (["1 234,5", "1\xa0234\xa0567", "1'234"], [1234.5, 1234567, 1234]),
        (["$1,200.50", "-$3", "4 $", "(5.5)", "6-", "−7"], [1200.5, -3, 4, -5.5, -6, -7]),
        (["1.5D+02", "2.0D-01"], [150, 0.2]),
        (["12%", "0.5 %"], [0.12, 0.005]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1", "NA", "?", "-", "None", "#DIV/0!", ""], [1, *[np.nan] * 6]),
    ],
)
def test_number_formats_are_parsed(texts, expected):
    np.testing.assert_allclose(parse_texts(texts), expected)


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-25 14:30",
        "2024-03-25T15:30:00+01:00",
        "2024-03-25T11:00:00.000-0330",
        "2024/3/25 14:30:00Z",
        "25/03/2024 14.30.00",
        "3/25/24 2:30 PM",
        "25.03.2024 14:30",
        "25-Mar-24 14:30",
        "Monday, March 25th, 2024 at 2:30 p.m.",
        "2024年3月25日 14:30",
        "Mon Mar 25 14:30:00 CET 2024",
        "2024-03-25 14:30 PDT",
        "20240325T143000",
        "20240325T1430Z",
        "20240325:1430",
        "25MAR2024:14:30:00",
        "25. März 2024 14:30",
        "25.03.2024. 14:30",
    ],
)
def test_date_formats_are_parsed(text):
    assert parse_texts([text])[0] == pd.Timestamp("2024-03-25 14:30")


def test_partial_dates_and_two_digit_years_are_parsed():
    actual = parse_texts(["Mar-24", "03/2024", "2024-03-01 3 AM", "25/03/57", "2020-W53"])
    expected = ["2024-03-01", "2024-03-01", "2024-03-01 03:00", "1957-03-25", "2020-12-28"]
    assert actual.tolist() == [*map(pd.Timestamp, expected)]


@pytest.mark.parametrize(
    "text", ["2023-02-29", "31/04/2024", "01/01/0000", "5 foo 2024", "4512-10-11"]
)
def test_invalid_date_raises(text):
    with pytest.raises(ErrbarError, match="should hold dates, but row 1"):
        parse_texts(["2024-02-29", text])


def test_numeric_dates_require_date_column_name():
    assert (parse_texts(["20240325", "45376"], "Sale date") == pd.Timestamp("2024-03-25")).all()
    assert parse_texts(["20240325", "45376"], "price").tolist() == [20240325, 45376]


def test_times_of_day_are_parsed():
    hours = parse_texts(["18.00.00", "0:30", "12:00 AM", "12:00 pm"]).dt.total_seconds() / 3600
    assert hours.tolist() == [18, 0.5, 0, 12]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["1,234", "2,500"], {}, "row 0 has '1,234'.*decimal="),
        (["7", "1.234"], {"decimal": AMBIGUOUS_DECIMAL}, "row 1 has '1.234'.*decimal="),
        (["1.5", "2,5", "1,234"], {}, "mixes two"),
        (["01/01/2024", "01/02/2024"], {}, "row 1 has '01/02/2024'.*dates="),
        (["13/01/2024", "01/13/2024", "01/02/2024"], {"day_first": True}, "mixes two"),
    ],
)
def test_ambiguous_format_raises(texts, options, message):
    with pytest.raises(ErrbarError, match=message):
        parse_texts(texts, **options)


def test_ambiguity_is_resolved_by_options_or_other_cells():
    assert parse_texts(["1,234"], decimal=",")[0] == 1.234
    assert parse_texts(["1,234"], decimal=".")[0] == 1234
    assert parse_texts(["01/02/2024"], day_first=True)[0].month == 2
    assert parse_texts(["01/02/2024", "01/13/2024"])[0].month == 1
    other_columns = [pd.Series(["2,5"]), pd.Series(["13/01/2024"])]
    assert infer_parse_options(ParseOptions(), other_columns) == ParseOptions((), ",", True)
    assert infer_parse_options(ParseOptions((), ".", False), other_columns) == ParseOptions(
        (), ".", False
    )


def test_unparseable_value_error_names_row():
    texts = [str(number) for number in range(5000)]
    texts[4321] = "oops"
    with pytest.raises(ErrbarError, match="'x' should hold numbers, but row 4321 has 'oops'"):
        parse_texts(texts)
    assert np.isnan(parse_texts(texts, na_values=("OOPS",))[4321])


def test_mostly_numeric_labels_stay_text_with_warning(caplog):
    assert is_text(parse_texts(["1", "2", "3", "4+"] * 5))
    assert "row 3 has '4+'" in caplog.text


@pytest.mark.parametrize("texts", [["007", "012", "113"], ["1.2.10", "2.0.11"], ["1Fam", "2Story"]])
def test_codes_stay_text(texts):
    assert parse_texts(texts).tolist() == texts


def test_numeric_na_value_matches_by_value():
    values = parse_texts(["-200", "-200,0", "1,5"], na_values=("-200",))
    assert values.isna().tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        (["20:05", "45:10", "99:59"], [1205, 2710, 5999]),
        (["58:30", "1:02:10", "12:00"], [3510, 3730, 720]),
        (["1:23.45", "59.8", "2:03.5"], [83.45, 59.8, 123.5]),
        (["36:15:20", "100:00:00", "-0:00:30", "2:00:00"], [130_520, 360_000, -30, 7200]),
        (["36:15:20", "48:00", "2:30"], [130_520, 172_800, 9000]),
        (["2h 15m", "26h5min", "3 min 7 s", "1h 2m 30s"], [8100, 93_900, 187, 3750]),
        (["1 day, 2:00:00", "3 days 00:00:01.5", "-1 day, 23:00:00"], [93_600, 259_201.5, -3600]),
        ([time(1, 30), timedelta(hours=26), np.timedelta64(5, "s")], [5400, 93_600, 5]),
    ],
)
def test_durations_are_parsed_identically_in_fit_and_predict(texts, seconds):
    frame = pd.DataFrame({"elapsed": pd.Series(texts, dtype=object)})
    encoding = Encoding.fit(frame)
    assert encoding.numeric_kinds == {"elapsed": "time"}
    assert (encoding.low[0], encoding.high[0]) == (min(seconds), max(seconds))
    features = np.array([encoding.transform(frame[row : row + 1])[0, 0] for row in frame.index])
    np.testing.assert_allclose(features, (seconds - np.mean(seconds)) / np.std(seconds), atol=1e-5)


@pytest.mark.parametrize("texts", [["50:50", "70:30", "30:70"], ["1 day", "2 days", "5+ days"]])
def test_repeated_ratios_and_periods_are_categories(texts):
    assert not Encoding.fit(pd.DataFrame({"x": texts * 10})).numeric_kinds


@pytest.mark.parametrize("template", ["${}", "{} USD", "US$ {}", "{}$"])
@pytest.mark.parametrize("other", ["¥500", "500 €", "EUR 500", "(£500)", "A$500"])
def test_other_currency_is_rejected_at_prediction(template, other):
    amounts = [template.format(amount) for amount in range(100, 900, 50)]
    encoding = Encoding.fit(pd.DataFrame({"amount": amounts}))
    features = encoding.transform(pd.DataFrame({"amount": ["$500", "500", "500 usd"]}))
    np.testing.assert_array_equal(features, encoding.transform([[500]] * 3))
    with pytest.raises(ErrbarError, match=r"should hold numbers in '(\$|USD)', but row 0"):
        encoding.transform(pd.DataFrame({"amount": [other]}))


def test_mixed_currencies_in_training_raise():
    with pytest.raises(ErrbarError, match=r"in '\$', but row 2 has '€7'.*'€', '¥'"):
        Encoding.fit(pd.DataFrame({"amount": ["$5", "$6", "€7", "¥800"]}))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=6),
    st.sampled_from([("", "."), (",", "."), (".", ","), (" ", ","), ("", ","), ("'", ".")]),
)
def test_amounts_round_trip_in_each_locale(cents, marks):
    translation = str.maketrans({",": marks[0], ".": marks[1]})
    texts = [f"{amount / 100:,.2f}".translate(translation) for amount in cents]
    assert parse_texts(texts).tolist() == [amount / 100 for amount in cents]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M:%S", "%b %d, %Y %I:%M:%S %p"]),
)
def test_timestamps_round_trip_in_each_format(timestamps, pattern):
    column = pd.Series([timestamp.strftime(pattern) for timestamp in timestamps])
    seconds = [timestamp.replace(microsecond=0, tzinfo=UTC).timestamp() for timestamp in timestamps]
    assert to_floats(column, "date", ParseOptions(day_first=True)).tolist() == seconds
