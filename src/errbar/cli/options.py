"""Options that several commands share."""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from errbar.errors import ErrbarError
from errbar.utils.files import PathLike

if TYPE_CHECKING:
    from errbar.io.parse_options import ParseOptions
    from errbar.io.reader import TableReader
    from errbar.tabular.dataset import Dataset

TextList = Annotated[list[str], Parameter(show_default=False)]
Hidden = Annotated[str | None, Parameter(help="Widths of the hidden layers, such as 64,64.")]
Likelihood = Annotated[
    str,
    Parameter(
        help="The likelihood: auto, gaussian, heteroscedastic, student-t, mixture, poisson, "
        "negative-binomial, gamma, lognormal, hurdle or ordinal."
    ),
]
Outliers = Annotated[
    Literal["keep", "drop"],
    Parameter(help="Whether to keep or drop the rows whose target is an isolated outlier."),
]
WeightType = Annotated[
    Literal["importance", "frequency"],
    Parameter(help="importance counts duplicate rows once; frequency counts every copy."),
]
Seed = Annotated[int, Parameter(help="The random seed. The same seed gives the same result.")]
Jobs = Annotated[int, Parameter(help="Cores to use; -1 means all. Results do not depend on it.")]
Level = Annotated[float, Parameter(help="The nominal coverage of the intervals.")]


@Parameter(name="*", group="Reading the file")
@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Overrides of the detected file format.

    Attributes:
        na: Additional missing-value markers, such as -200.
        sheet: The workbook's sheet, by name or number.
        header: The row that holds the column names; 0 if none does.
        separator: The field separator: a character, or tab.
        decimal: The decimal mark, where numbers such as 1,234 are ambiguous.
        dates: Day or month first, where dates such as 01/02/2024 are ambiguous.
        encoding: The text encoding, such as cp1252.
    """

    na: Annotated[TextList, Parameter(allow_leading_hyphen=True)] = field(default_factory=list)
    sheet: str | None = None
    header: int | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy"] | None = None
    encoding: str | None = None

    def open(
        self, path: PathLike, expected: Collection[str]
    ) -> "AbstractContextManager[TableReader]":
        from errbar.io.reader import ReadOptions, open_table

        separator = "\t" if self.separator in ("tab", "\\t") else self.separator
        return open_table(
            path, ReadOptions(self.sheet, self.header, separator, self.encoding), expected
        )

    def to_parse_options(self) -> "ParseOptions":
        from errbar.io.parse_options import ParseOptions

        # -200,0 is one number with a decimal comma; -200,-999 is two.
        codes = [[t] if re.fullmatch(r"-?\d+,\d\d?", t) else t.split(",") for t in self.na]
        missing = tuple(code for group in codes for code in group)
        return ParseOptions(missing, self.decimal, self.dates and self.dates == "dmy")


@Parameter(name="*", group="Columns")
@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The roles of a labeled table's columns.

    Attributes:
        target: The column to predict; for multi-target regression, several joined by commas.
        drop: Columns to exclude.
        categorical: Columns to treat as categories, whatever their inferred type.
        numeric: Columns to treat as numbers, although they look like ids or codes.
        task: By default text and two-valued targets are classification, and others regression.
        group: Rows that share this column's value are held out together.
        time: The latest rows by this column are held out.
        event: A column that is 1, true or yes where the target was observed, and 0, false or no
            where it is right-censored.
        exposure: A column, such as years insured, to which the target's mean is proportional.
        bounds: The target's range, such as 0,100. Leave a side empty for no bound, as in 0,
    """

    target: TextList = field(default_factory=list)
    drop: TextList = field(default_factory=list)
    categorical: TextList = field(default_factory=list)
    numeric: TextList = field(default_factory=list)
    task: Literal["regression", "classification"] | None = None
    group: str | None = None
    time: str | None = None
    event: str | None = None
    exposure: str | None = None
    bounds: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    file: FileOptions = field(default_factory=FileOptions)

    def load(self, path: PathLike) -> "Dataset":
        """Read the table at `path`, infer its schema, and log a summary."""
        from errbar.tabular.dataset import ColumnRoles, Dataset

        is_numeric = any(each is not None for each in (self.event, self.exposure, self.bounds))
        roles = ColumnRoles(
            target=self.target,
            drop=self.drop,
            categorical=self.categorical,
            group=self.group,
            time=self.time,
            task=self.task or ("regression" if is_numeric else None),
            numeric=self.numeric,
            event=self.event,
            exposure=self.exposure,
        )
        with self.file.open(path, {*self.target, *split_list(self.target)}) as table:
            return Dataset.from_table(table, roles, self.file.to_parse_options())


def split_list(texts: Iterable[str]) -> list[str]:
    """Return the non-empty comma-separated items of `texts`, stripped."""
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def parse_hidden(text: str | None) -> tuple[int, ...] | None:
    """Parse `text` such as "64,64" into layer widths; "0" means no hidden layer."""
    if text is None:
        return None
    if text.strip() == "0":
        return ()
    widths = split_list([text])
    if not widths or not all(re.fullmatch(r"[1-9][0-9]{0,17}", width) for width in widths):
        raise ErrbarError(f"--hidden takes layer widths such as 64,64, not {text!r}.")
    return tuple(map(int, widths))


def parse_quantiles(text: str) -> tuple[float, ...]:
    """Parse `text` such as "0.05,0.5" into probabilities."""
    try:
        levels = tuple(map(float, split_list([text])))
    except ValueError:
        levels = (math.nan,)
    if not all(0 < level < 1 for level in levels):
        raise ErrbarError(f"--quantiles takes levels in (0, 1), such as 0.05,0.5, not {text!r}.")
    return levels


def parse_bounds(text: str | None) -> tuple[float | None, float | None] | None:
    """Parse `text` such as "0,100" or ",100" into (low, high); an empty side is None."""
    if text is None:
        return None
    try:
        low_text, high_text = (side.strip() for side in text.split(","))
        low, high = float(low_text or "-inf"), float(high_text or "inf")
    except ValueError:
        low = high = math.nan
    if not low < high:
        raise ErrbarError(
            f"--bounds takes a lower and a higher number, such as 0,100 or -0.5,0.5, not {text!r}. "
            "Leave a side empty for no bound, as in 0,"
        )
    return (low if math.isfinite(low) else None, high if math.isfinite(high) else None)


def validate_level(level: float) -> None:
    """Raise unless 0 < `level` < 1."""
    if not 0 < level < 1:
        raise ErrbarError(f"--level must lie between 0 and 1, such as 0.9, not {level:g}.")


def validate_run_options(seed: int = 0, jobs: int = 1) -> None:
    """Raise if `seed` is negative or `jobs` is 0."""
    if seed < 0:
        raise ErrbarError(f"--seed must be 0 or more, not {seed}.")
    if jobs == 0:
        raise ErrbarError("--jobs must be 1 or more, or -1 for all cores.")
