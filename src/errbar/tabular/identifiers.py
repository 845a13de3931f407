"""Detection of columns that identify rows instead of describing them: keys and free text."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from errbar.io.parse_options import ParseOptions
from errbar.tabular.labels import LabelRule

MIN_ROW_COUNT = 5
MAX_DUPLICATE_FRACTION = 0.02
MIN_ADJACENT_PAIR_COUNT = 14
"""Independent measurements with this many adjacent pairs have no duplicate with probability e⁻⁷."""
MIN_COUNTER_DENSITY = 0.2
MIN_LONG_KEY = 100_000

MAX_SMALL_LEVEL_COUNT = 10
MIN_REPEATED_ROW_FRACTION = 0.5
MIN_FREQUENT_ROW_FRACTION = 0.1
MIN_FREQUENT_LABEL_COUNT = 5

# Column names, as lower-case words joined by spaces, from the least ambiguous to the most.
_ENTITY = "row|record|obs|observation|serial|case|sample|order|subject|participant|respondent"
_QUALIFIED_ID_NAME = re.compile(r".+ (id|uid|uuid|guid|key)")
_ID_NAME = re.compile(r"(.+ )?pid|uid|uuid|guid|id( .+)?")
_COUNTER_NAME = re.compile(
    r"(unnamed [\d ]+|column \d+|rowid|row|record"
    rf"|({_ENTITY}|s|sr|sl|account|customer|patient|invoice|item) (no|nr|num|number))?"
)
_AMBIGUOUS_NAME = re.compile(rf"index|idx|key|no|nr|num|number|{_ENTITY}")
_UNIT_SUFFIX = re.compile(r"[(\[].+[)\]]\s*$|[\W_](mm|cm|m|[uµμ]m|nm|in|inch|pp[mb])\W*$", re.I)


def infer_numeric_role(name: str, values: np.ndarray) -> Literal["id", "code", "number"]:
    """Return "id" for a row counter or key, "code" for a key that repeats, else "number".

    Both the name and the values must indicate an id: a sweep over 1, 2, 3, ... has the values of
    a counter, and nitric oxide has the name of one. A more ambiguous name needs more evidence.
    """
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    patterns = _QUALIFIED_ID_NAME, _ID_NAME, _COUNTER_NAME, _AMBIGUOUS_NAME
    is_qualified_id, is_id, is_counter, _ = matches = [each.fullmatch(words) for each in patterns]
    if not any(matches) or _UNIT_SUFFIX.search(name):
        return "number"
    values = values[~np.isnan(values)]
    if len(values) < MIN_ROW_COUNT or (values != np.round(values)).any():
        return "number"
    distinct = np.unique(values)
    duplicate_count = len(values) - len(distinct)
    if duplicate_count > MAX_DUPLICATE_FRACTION * len(values):
        is_code = is_qualified_id or (is_id and 2 * len(distinct) <= len(values))
        return "code" if is_code else "number"
    if is_qualified_id:
        return "id"

    # Independent draws give half as many duplicates as pairs that are one grid step apart.
    # A counter, also shuffled or subsampled, has such pairs and no duplicates.
    steps = np.diff(distinct)
    has_key_name = is_id or is_counter
    pair_count = np.unique_counts(steps).counts.max() if has_key_name else np.sum(steps == 1)
    min_pair_count = max(MIN_ADJACENT_PAIR_COUNT, duplicate_count / MAX_DUPLICATE_FRACTION)
    is_unique_by_design = (steps == 1).all() or pair_count >= min_pair_count
    if has_key_name:
        is_long_key = duplicate_count == 0 and distinct[0] >= MIN_LONG_KEY
        return "id" if is_unique_by_design or is_long_key else "number"
    is_increasing = (np.diff(values) >= 0).all()
    counts_from_one = 0 <= distinct[0] <= 5 * steps.mean() <= 5 / MIN_COUNTER_DENSITY
    return "id" if is_unique_by_design and (is_increasing or counts_from_one) else "number"


def infer_text_role(column: pd.Series, options: ParseOptions) -> str | None:
    """Return "an id" or "free text" if the rows of `column` rarely share a label, else None."""
    codes, labels = LabelRule("case-sensitive").factorize_labels(column, options)
    counts = np.bincount(codes[codes != labels.index("")])
    counts = counts[counts > 0]
    if len(counts) < MIN_ROW_COUNT or (len(counts) <= MAX_SMALL_LEVEL_COUNT and counts.max() > 1):
        return None
    has_repeats = counts[counts > 1].sum() / counts.sum() >= MIN_REPEATED_ROW_FRACTION
    frequent_fraction = counts[counts >= MIN_FREQUENT_LABEL_COUNT].sum() / counts.sum()
    if has_repeats or frequent_fraction >= MIN_FREQUENT_ROW_FRACTION:
        return None
    mean_word_count = np.mean([len(label.split()) for label in labels[:1000] if label])
    return "free text" if mean_word_count > 2.5 else "an id"
