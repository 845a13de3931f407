"""Categorical columns: which cells are missing, and which labels are one level.

No rule here consults the target. The rule that is inferred in training is stored with the column
and applied again at prediction.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from errbar.io.parse_options import NA_VALUES, ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.io.text import fold_label, normalize_label, to_arrow_text, to_text
from errbar.serialization.registry import stored

MIN_MERGED_LETTER_COUNT = 3
MIN_MIXED_CASE_ROW_FRACTION = 0.01
"""Mixed-case variants in fewer rows are typing errors, not evidence that case is significant."""
MIN_CODE_FRACTION = 0.8
MAX_GROUP_COUNT = 6  # in one warning

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_BOOLEANS = {"true": 1, "false": 0}
_CODE_LIKE_NA = re.compile(r"(?!NO|ON|OK|UP)[A-Z]{2}|AMER|ANZ|APAC|APJ|EMEA|LATAM|MEA|MENA")


@stored("label-rule")
@dataclass(frozen=True)
class LabelRule:
    """How the cells of one categorical column map to levels.

    Attributes:
        matching: "literal" compares the text as it is. The others ignore spacing, Unicode form,
            a final period and the zero padding of integers. "standard-case" also ignores the
            difference between lower, upper and title case in labels of three or more letters;
            "case-insensitive" ignores case in every label.
        na_labels: Missing-value markers, such as "NA", that are levels in this column. With
            "literal" matching every marker is a level.
    """

    matching: Literal["literal", "case-sensitive", "standard-case", "case-insensitive"]
    na_labels: tuple[str, ...] = ()

    def compute_key(self, label: str) -> str:
        """Return the text that all variants of `label` have in common."""
        if self.matching == "literal":
            return label
        if self.matching == "case-insensitive":
            return fold_label(label)
        key = normalize_label(label)
        is_long = sum(map(str.isalpha, key)) >= MIN_MERGED_LETTER_COUNT
        is_merged = self.matching == "standard-case" and is_long and _has_standard_case(key)
        return key.casefold() if is_merged else key

    def factorize_labels(
        self, column: pd.Series, options: ParseOptions
    ) -> tuple[np.ndarray, list[str]]:
        """Return each cell's index into the distinct unmerged labels; "" is the missing value."""
        if isinstance(column.dtype, pd.CategoricalDtype):
            codes, distinct = column.array.codes.astype(np.int64), column.dtype.categories
        else:
            codes, distinct = pd.factorize(to_text(column) if column.dtype == object else column)
        text = to_arrow_text(pd.Series(distinct)).fill_null("")
        trimmed = pc.utf8_trim_whitespace(text)
        lowered = pc.utf8_lower(trimmed)
        user_markers = ["", *(marker.strip().lower() for marker in options.na_values)]
        is_missing = pc.is_in(lowered, pa.array(user_markers, text.type))
        if self.matching != "literal":
            is_marker = pc.is_in(lowered, pa.array(NA_VALUES, text.type))
            is_level = pc.is_in(trimmed, pa.array(self.na_labels, text.type))
            is_missing = pc.or_(is_missing, pc.and_not(is_marker, is_level))
        text = pa.concat_arrays([pc.if_else(is_missing, "", text), pa.array([""], text.type)])
        encoded = text.dictionary_encode()
        return encoded.indices.to_numpy()[codes], encoded.dictionary.to_pylist()


LITERAL = LabelRule("literal")
Warn = Callable[[str], None]


@dataclass(frozen=True)
class LevelIndex:
    """Lookup of a label in `levels`: by text, then by its key under `rule`, then by value."""

    levels: Sequence[str]
    rule: LabelRule

    def find_level(self, label: str) -> int:
        """Return the index in `levels` of `label`, or -1 if it matches none."""
        for text in (label, label.strip()):
            if text in self.by_text:
                return self.by_text[text]
        index = self._by_key.get(self.rule.compute_key(label))
        return self._by_value.get(_parse_value(label), -1) if index is None else index

    @cached_property
    def by_text(self) -> dict[str, int]:
        return {level: index for index, level in enumerate(self.levels)}

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return {self.rule.compute_key(level): self.by_text[level] for level in self.levels[::-1]}

    @cached_property
    def _by_value(self) -> dict[Hashable, int]:
        """A value that several levels denote, such as 7 for "7" and "007", matches none."""
        values = [_parse_value(level) for level in self.levels]
        counts = Counter(value for value in values if value is not None)
        return {value: index for index, value in enumerate(values) if counts[value] == 1}


@dataclass(frozen=True)
class LabelColumn:
    """A categorical column after its rule has merged the variants of each label.

    Attributes:
        codes: Shape (rows,): each row's index in `levels`.
        levels: Sorted; "" is the missing value.
        rule: The provided or inferred rule.
    """

    codes: np.ndarray
    levels: list[str]
    rule: LabelRule

    @classmethod
    def from_series(
        cls, column: pd.Series, options: ParseOptions, rule: LabelRule | None, warn: Warn
    ) -> Self:
        """Apply `rule` to `column`. None infers a rule, which is literal for a categorical dtype.

        `warn` is called with a message on what an inferred rule merges or keeps distinct.
        """
        codes, labels = LITERAL.factorize_labels(column, options)
        dtype = getattr(column.dtype, "pyarrow_dtype", column.dtype)
        is_inferred = not rule and not isinstance(dtype, pd.CategoricalDtype | pa.DictionaryType)
        rule = rule or LITERAL
        if is_inferred:
            rule = _infer_rule(labels, np.bincount(codes, minlength=len(labels)))
            label_codes, labels = rule.factorize_labels(pd.Series(labels, dtype="str"), options)
            codes = label_codes[codes]

        counts = np.bincount(codes, minlength=len(labels))
        keys = [rule.compute_key(label) or label for label in labels]
        variants: dict[str, list[str]] = {}  # most frequent first
        for index in np.argsort(counts, kind="stable")[::-1]:
            if counts[index]:
                variants.setdefault(keys[index], []).append(labels[index])
        sorted_keys = sorted(variants, key=lambda key: (key.casefold(), key))
        levels = [variants[key][0] for key in sorted_keys]
        if len({level.strip() for level in levels}) == len(levels):
            levels = [level.strip() for level in levels]
        indices = {key: index for index, key in enumerate(sorted_keys)}
        codes = np.array([indices.get(key, -1) for key in keys])[codes]
        if is_inferred:
            for message in _format_warnings([variants[key] for key in sorted_keys], levels, rule):
                warn(f"Column {quote_value(column.name)}: {message}")
        return cls(codes, levels, rule)

    @property
    def level_count(self) -> int:
        """The number of levels other than the missing value."""
        return len(self.levels) - ("" in self.levels)


def _infer_rule(labels: list[str], counts: np.ndarray) -> LabelRule:
    row_counts = Counter[str]()
    for label, count in zip(labels, counts.tolist(), strict=True):
        row_counts[normalize_label(label)] += count
    variant_counts = Counter(label.casefold() for label in row_counts)
    ambiguous = (label for label in row_counts if variant_counts[label.casefold()] > 1)
    mixed_case_count = sum(row_counts[each] for each in ambiguous if not _has_standard_case(each))
    is_case_sensitive = mixed_case_count >= MIN_MIXED_CASE_ROW_FRACTION * counts.sum()
    na_labels = _infer_na_labels(list(row_counts))
    return LabelRule("case-sensitive" if is_case_sensitive else "standard-case", na_labels)


def _has_standard_case(label: str) -> bool:
    """Return whether `label` is in upper case, or each word is in lower or title case."""
    words = re.findall(r"[^\W\d_]+", label)
    return label == label.upper() or all(word[1:] == word[1:].lower() for word in words)


def _infer_na_labels(labels: list[str]) -> tuple[str, ...]:
    """Return "NA" if it occurs among codes such as EU and APAC, and "Na" among Fe and Cu."""
    others = [label for label in labels if label.lower() not in NA_VALUES]

    def match_pattern(pattern: str) -> bool:
        match_count = sum(re.fullmatch(pattern, label) is not None for label in others)
        return match_count >= max(1, MIN_CODE_FRACTION * len(others))

    # Upper case alone is no evidence: R writes NA among MALE and FEMALE, and among YES and NO.
    if "NA" in labels and match_pattern("[A-Z]{2,5}") and any(map(_CODE_LIKE_NA.fullmatch, others)):
        return ("NA",)
    return ("Na",) if "Na" in labels and match_pattern("[A-Z][A-Za-z]?") else ()


def _parse_value(label: str) -> Hashable:
    """Return the number, timestamp or duration that `label` denotes in any dtype, or None."""
    text = label.strip()
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    with suppress(ValueError, OverflowError):
        if _NUMBER.fullmatch(text):
            number = Decimal(text)
            # A fraction is compared in float32, the narrowest dtype that may have held it.
            return int(number) if number == int(number) else float(np.float32(text))
        if re.match(r"\d{4}-\d\d-\d\d([T ]\d|$)", text):
            return pd.to_datetime(text, format="ISO8601", utc=True)
        if re.fullmatch(r"-?\d+ days?|(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?", text):
            return pd.Timedelta(text)
    return None


def _format_warnings(groups: list[list[str]], levels: list[str], rule: LabelRule) -> Iterator[str]:
    """Describe the merged `groups` of variants, the case-sensitive `levels` and the NA labels."""
    case_groups: dict[str, list[str]] = {}
    for level in levels:
        case_groups.setdefault(level.casefold(), []).append(level)
    if merged := _format_groups(groups):
        yield (
            f"merged the variants of each label: {merged}. "
            "To keep them distinct, list the column in `categorical`."
        )
    if distinct := _format_groups(case_groups.values()):
        yield f"labels that differ only in case stay distinct: {distinct}."
    if rule.na_labels:
        yield (
            f"{quote_values(rule.na_labels)} is a label, because the other labels are similar "
            "codes. If it is missing, replace it with a null or use the command's `na` option."
        )


def _format_groups(groups: Iterable[list[str]]) -> str:
    """Return the groups that have several labels as text, or "" if there are none."""
    texts = [quote_values(group) for group in groups if len(group) > 1]
    text, omitted_count = "; ".join(texts[:MAX_GROUP_COUNT]), len(texts) - MAX_GROUP_COUNT
    return f"{text}; and {omitted_count:,} more" if omitted_count > 0 else text
