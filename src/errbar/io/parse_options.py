"""The options and missing-value markers that determine how text is parsed into values."""

from dataclasses import dataclass

from errbar.serialization.registry import stored

AMBIGUOUS_DECIMAL = "either"
"""The initial decimal mark of a semicolon-separated file, in which even 1.234 is ambiguous."""

NA_VALUES = ("", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "#n/a", "#na", "?", "\\n")
# In a categorical column these may be levels: "none" is a veneer type, "-" a test result.
NUMERIC_NA_VALUES = (
    *NA_VALUES,
    *("none", "nil", "missing", "unknown", "not available", "(blank)", "(null)", "-nan", "n.a"),
    *("-", "--", "---", "–", "—", ".", "..", "...", "nd", "n.d.", "n/d", "k.a.", "#nv"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)


@stored("parse-options")
@dataclass(frozen=True)
class ParseOptions:
    """Settings that resolve ambiguous cells, such as 1,234 and 01/02/2024.

    Attributes:
        na_values: Additional missing-value markers. Default: none.
        decimal: ".", "," or `AMBIGUOUS_DECIMAL`. With the default, None, 1.234 has a decimal point
            and 1,234 is ambiguous.
        day_first: Whether the day precedes the month. Default: None, unknown.
        units: (column name, unit) pairs, with units such as "kg", "$" and "mm:ss". Default: none.
    """

    na_values: tuple[str, ...] = ()
    decimal: str | None = None
    day_first: bool | None = None
    units: tuple[tuple[str, str], ...] = ()

    def get_unit(self, column_name: object) -> str | None:
        """Return the unit of the column `column_name`, if it has one."""
        return dict(self.units).get(str(column_name))
