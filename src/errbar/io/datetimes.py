"""Parsing of dates, times and durations from trimmed Arrow text. An unparseable cell is NaN.

pandas parses ISO 8601 dates. Other formats are rewritten to ISO 8601 first: pandas' own format
inference lacks non-English months, has no fixed two-digit-year pivot, and is ten times slower.
"""

import re
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from errbar.io.numbers import SPACE, cast_floats
from errbar.io.text import apply_rewrites, match_regex

SECONDS_PER_DAY = 86_400.0
MINUTES_SECONDS, HOURS_MINUTES = "mm:ss", "h:mm"
"""The units of a duration column, which determine how 45:10 is parsed."""

_TIME_OF_DAY = (
    r"(?P<hour>[01]?\d|2[0-4])[:.](?P<minute>[0-5]\d)(?:[:.](?P<second>[0-5]\d(?:[.,]\d+)?))?"
    rf"{SPACE}?(?P<meridiem>[ap]?)(?:\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?P<zone_hour>[+-]\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_DURATION = (
    r"^(?:(?P<days>-?\d+) days?,? )?(?P<sign>[-+]?)"
    r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>[0-5]\d(?:[.,]\d+)?)$"
)
_FRACTIONAL_MINUTES_SECONDS = r"^([-+]?)(\d+:[0-5]\d[.,]\d+)$"
_TWO_FIELDS = r"^([-+]?)(\d+:[0-5]\d)$"
_OVER_24_HOURS = r"^[-+]?(2[5-9]|[3-9]\d|[1-9]\d{2,}):[0-5]\d"
_YEAR_FIRST = re.compile(r"[12]\d{3}(([-/.])\d\d?\2\d\d?|[-/]\d\d)|(19|20)\d{6}")
_YEAR_LAST = r"^(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)[-/.] ?(?P<year>\d{4}|\d\d)\b"
_WEEKDAY_OR_ORDINAL = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b( of)?"
_MONTHS = (
    "january february march april may june july august september october november december "
    "januar februar märz april mai juni juli august september oktober november dezember "
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre "
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre"
)
_DURATION_REWRITES = (
    (r"^(\d+) ?h ?(\d+) ?m(?:in)?$", r"\1h\2m0s"),
    (r"^(\d+) ?m(?:in)? ?(\d+) ?s$", r"0h\1m\2s"),
    (r"^(\d+) ?h ?(\d+) ?m(?:in)? ?(\d) ?s$", r"\1:\2:0\3"),
    (r"^(\d+) ?h ?(\d+) ?m(?:in)? ?(\d\d) ?s$", r"\1:\2:\3"),
)
_DATE_REWRITES = (
    (r"^(\d{4}) ?[年년 ] ?(\d\d?) ?[月월 ] ?(\d\d?)[日일]?", r"\1-\2-\3"),
    (r"^(\w+ +\w+ +\d\d?) ([\d:]{8})(?: [a-z]+)? (\d{4})$", r"\1 \3 \2"),  # C's ctime
    (r"^(\d{8})[t_](\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4"),
    (r"^(\d{8}):(\d\d)(\d\d)(\d\d)$", r"\1 \2:\3:\4"),
    (r"^(\d{8})[t_:](\d\d)(\d\d)(z?)$", r"\1 \2:\3\4"),
    (r"^(\d\d[a-z]{3}\d+):", r"\1 "),  # SAS
    (r"(:\d\d(?: ?[ap]m)?) [a-z]{2,4}t$", r"\1"),  # A zone name such as CET or PDT is ignored.
    (r" (\d\d?) ?([ap]m)$", r" \1:00\2"),
    (r"(\d{4})\.( |$)", r"\1\2"),
    (r"^(\d\d?)/([12]\d{3})$", r"\2-\1-1"),
    (r"^(\pL{3})-(\d\d)$", r"1-\1-\2"),  # A spreadsheet's Mar-24 is March 2024.
)


def parse_dates(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the Unix times of the cells with the day first, and with the month first."""
    text = apply_rewrites(pc.utf8_lower(text), _DATE_REWRITES)
    fields = pc.extract_regex(text, r"^(?P<date>.{5,30}?\d)(?:t|,? +|,? at |_)" + _TIME_OF_DAY)
    dates = pc.if_else(fields.is_valid(), fields.field("date"), text)
    dates = pc.if_else(match_regex(dates, r"^.{2,30}\d\d?$"), dates, "").dictionary_encode()
    iso_dates = [iso for date in dates.dictionary.to_pylist() for iso in _to_iso_dates(date)]
    timestamps = pd.to_datetime(iso_dates, format="ISO8601", errors="coerce").to_numpy("M8[s]")
    seconds = (timestamps - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    seconds = seconds.reshape(-1, 2)[dates.indices.to_numpy()]
    seconds += np.nan_to_num(_to_seconds(fields))[:, None]
    return seconds[:, 0], seconds[:, 1]


def detect_day_first(text: pa.Array) -> set[bool]:
    """Return a set with True if some date requires the day first, and False if the month first."""
    fields = pc.extract_regex(text, _YEAR_LAST).drop_null()
    first, second = _parse_fields(fields, "first", "second")
    masks = {True: (first > 12) & (second <= 12), False: (second > 12) & (first <= 12)}
    is_valid = (np.minimum(first, second) >= 1) & (np.maximum(first, second) <= 31)
    orders = {day_first for day_first, mask in masks.items() if (mask & is_valid).any()}
    has_dots = is_valid.any() and (is_valid & match_regex(fields.field("mark"), r"\.")).all()
    return orders or ({True} if has_dots else set())


def parse_times_of_day(text: pa.Array) -> np.ndarray:
    """Return times of day in seconds after midnight."""
    return _to_seconds(pc.extract_regex(pc.utf8_lower(text), "^" + _TIME_OF_DAY))


def parse_times(text: pa.Array, unit: str | None) -> np.ndarray:
    """Return durations in seconds, and times of day in seconds after midnight.

    A cell with two fields is h:mm, unless `unit` is `MINUTES_SECONDS` or it has a fraction.
    """
    rewrites = [(r"^(-?\d+ days?)$", r"\1 0:00:00"), (_FRACTIONAL_MINUTES_SECONDS, r"\10:\2")]
    rewrites += _DURATION_REWRITES
    if unit == MINUTES_SECONDS:
        rewrites += [(_TWO_FIELDS, r"\10:\2"), (r"^([0-5]\d([.,]\d+)?)$", r"0:0:\1")]
    text = apply_rewrites(pc.utf8_lower(text), [*rewrites, (_TWO_FIELDS, r"\1\2:00")])
    values = parse_times_of_day(text)
    fields = pc.extract_regex(text, _DURATION).drop_null()
    days, hours, minutes, seconds = _parse_fields(fields, "days", "hours", "minutes", "seconds")
    sign = np.where(match_regex(fields.field("sign"), "-"), -1, 1)
    seconds = sign * (60 * (60 * hours + minutes) + seconds)
    values[match_regex(text, _DURATION)] = SECONDS_PER_DAY * days + seconds
    return values


def detect_times(text: pa.Array, unit: str | None) -> np.ndarray:
    """Return which cells indicate a time column. Without a `unit`, 70:30 and "3 days" do not."""
    is_time = ~np.isnan(parse_times(text, unit))
    return is_time if unit else is_time & ~match_regex(text, f"(?i)days?$|{_OVER_24_HOURS}$")


def infer_duration_unit(text: pa.Array) -> str | None:
    """Return the unit of two-field cells that cannot be times of day, such as 45:10."""
    if match_regex(text, _FRACTIONAL_MINUTES_SECONDS).any():
        return MINUTES_SECONDS
    # A few repeated values, such as 50:50 and 70:30, are ratios.
    has_many_values = len(text.unique()) > min(10, len(text) - 1)
    if not has_many_values or not match_regex(text, _OVER_24_HOURS + "$").any():
        return None
    return HOURS_MINUTES if match_regex(text, _OVER_24_HOURS + ":").any() else MINUTES_SECONDS


def _parse_fields(fields: pa.StructArray, *names: str) -> list[np.ndarray]:
    """Return the regex groups `names` as floats; 0 where a group is empty."""
    groups = (pc.replace_substring(fields.field(name), ",", ".") for name in names)
    return [cast_floats(pc.if_else(pc.equal(group, ""), "0", group)) for group in groups]


def _to_seconds(fields: pa.StructArray) -> np.ndarray:
    """Convert the groups of `_TIME_OF_DAY` to seconds after midnight UTC; NaN without a match."""
    hour, minute, second = _parse_fields(fields, "hour", "minute", "second")
    zone_hour, zone_minute = _parse_fields(fields, "zone_hour", "zone_minute")
    is_am, is_pm = (match_regex(fields.field("meridiem"), letter) for letter in "ap")
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    seconds = 3600 * (hour - zone_hour) + 60 * (minute - np.copysign(zone_minute, zone_hour))
    return np.where(fields.is_valid(), seconds + second, np.nan)


def _to_iso_dates(text: str) -> tuple[str, ...]:
    """Return `text` in ISO 8601 with the day first and with the month first; "" if not a date."""
    if _YEAR_FIRST.fullmatch(text):
        return text, text
    if week := re.fullmatch(r"([12]\d{3})-?w(0[1-9]|[1-4]\d|5[0-3])", text):  # Its Monday.
        first_monday = datetime.fromisocalendar(int(week[1]), 1, 1)
        return (str(first_monday + timedelta(weeks=int(week[2]) - 1)),) * 2
    if re.fullmatch(r"[2-5][0-9]{4}([.,][0-9]+)?", text):  # A spreadsheet's serial date.
        seconds = round((float(text.replace(",", ".")) - 25_569) * SECONDS_PER_DAY)
        return (str(datetime(1970, 1, 1) + timedelta(seconds=seconds)),) * 2
    if match := re.fullmatch(_YEAR_LAST, text):
        first, mark, second, year = match.groups()
        if mark == "." and len(first + second + year) < 6:  # 1.2.10 is a version number.
            return "", ""
        return _format_iso_date(year, second, first), _format_iso_date(year, first, second)
    return (_convert_month_name_date(text),) * 2


def _convert_month_name_date(text: str) -> str:
    """Return a date such as "march 25th, 2024" in ISO 8601, or ""."""
    text = re.sub(_WEEKDAY_OR_ORDINAL, "", text)
    words, numbers = re.findall(r"[^\W\d]+", text), re.findall(r"[0-9]+", text)
    if len(numbers) == 1 and len(numbers[0]) == 4:
        numbers.append("1")
    if len(words) != 1 or len(words[0]) < 3 or len(numbers) != 2:
        return ""
    year, day = numbers if len(numbers[0]) == 4 else numbers[::-1]
    months = (i % 12 + 1 for i, name in enumerate(_MONTHS.split()) if name.startswith(words[0]))
    return _format_iso_date(year, str(next(months, 0)), day)


def _format_iso_date(year: str, month: str, day: str) -> str:
    """Two-digit years are 1940 to 2039. The result may be an invalid date; year 0 gives ""."""
    full_year = int(year) + (0 if len(year) > 2 else 2000 if int(year) < 40 else 1900)
    return f"{full_year:04}-{month}-{int(day)}" if full_year else ""
