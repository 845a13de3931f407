"""The exposure column of a table, to which the mean of a count is proportional."""

import numpy as np

from errbar.errors import ErrbarError
from errbar.io.frames import TableLike, find_columns, get_column_names, get_row_labels, to_table
from errbar.io.quoting import quote_value
from errbar.tabular.encoding import Encoding, ParsedTable


def find_exposure_name(X: TableLike, exposure: str | int | None) -> str | None:
    """Return the name of the column of `X` that has the name or index `exposure`; None for None."""
    if exposure is None:
        return None
    if not isinstance(exposure, str | int):
        raise ErrbarError(
            f"exposure must be the name or index of a column of X, not a {type(exposure).__name__}."
        )
    names = get_column_names(to_table(X))
    return names[find_columns([exposure], names)[0]]


def read_exposure(encoding: Encoding, parsed: ParsedTable) -> np.ndarray | None:
    """Return the positive exposure (rows,) in `parsed`, or None if `encoding` has none."""
    if encoding.exposure is None:
        return None
    exposure = np.asarray(parsed.values[encoding.columns.index(encoding.exposure)], float)
    for row in np.flatnonzero(~((exposure > 0) & np.isfinite(exposure)))[:1]:
        value = "missing" if np.isnan(exposure[row]) else f"{exposure[row]:g}"
        raise ErrbarError(
            f"The exposure {quote_value(encoding.exposure)} must be positive, but it is {value} in "
            f"row {get_row_labels(parsed.table)[row]}."
        )
    return exposure
