"""Translation of the option names in library messages to command-line flags."""

import re

_OPTION_NAMES = (
    "above|categorical|class_conditional|dates|decimal|drop|encoding|group|header|likelihood|na|numeric|outliers"
    "|quantiles|reference|separator|sheet|target|task|time|weight_type"
    "|bounds|candidates|count|event|exposure"
)
# The `repr` of a string, which is how messages quote cells and column names.
_QUOTED_TEXT = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""
_TOKEN = re.compile(
    rf"""(?<![\w/])(?:
        {_QUOTED_TEXT}
        | `(?P<name>{_OPTION_NAMES})`(?![./]?\w)
        | (?P<backtick>`)?(?P<keyword>{_OPTION_NAMES})=
          (?:"(?P<literal>[\w.,-]+)"|(?P<quoted>{_QUOTED_TEXT}))(?(backtick)`)
    )""",
    re.VERBOSE,
)


def convert_option_names(message: str) -> str:
    """Rewrite `na` as --na and decimal="," as --decimal , in `message`, outside quoted text."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match["name"] or match["keyword"], match["literal"] or match["quoted"]
        if name is None:
            return match[0]
        return f"--{name.replace('_', '-')}" + (f" {value}" if value else "")

    return _TOKEN.sub(format_flag, message)
