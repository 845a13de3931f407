"""Matching the columns of a file to those on which a table model was fitted."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from errbar.errors import ErrbarError
from errbar.io.frames import find_columns
from errbar.io.parse_options import ParseOptions
from errbar.io.quoting import quote_value, quote_values
from errbar.io.reader import TableReader
from errbar.tabular.model import TableModel

logger = logging.getLogger(__name__)

MAX_CHECKED_ROW_COUNT = 1000


def match_columns(
    model: TableModel, table: TableReader, rows: pd.DataFrame, options: ParseOptions
) -> tuple[TableModel, list[int]]:
    """Return `model` adapted to `table`, and the index in `table` of each of `encoding.names`.

    `rows` are the file's first rows, and `options` are the user's.
    """
    trained, required, constants = (
        model.encoding,
        model.encoding.columns,
        model.ood_detector.constants,
    )
    options = table.infer_parse_options(options, (column for _, column in rows.items()))
    # The decimal mark is not taken from training, because it depends on the program that saves.
    options = ParseOptions(
        (*trained.parse_options.na_values, *options.na_values),
        options.decimal,
        trained.parse_options.day_first if options.day_first is None else options.day_first,
        trained.parse_options.units,
    )
    encoding = replace(trained, names=required, has_names=True, parse_options=options)
    detector = replace(model.ood_detector, constants=None)
    has_required_names = set(required) <= set(table.names)
    if table.header is not None and (trained.has_names or has_required_names):
        for name in required:
            if f"{name} (2)" in table.names and f"{name} (2)" not in trained.names:
                logger.warning("Two columns are named %s; the first is used.", quote_value(name))
        if constants:
            present = [name for name in constants.columns if name in table.names]
            encoding = replace(encoding, names=(*required, *present))
            detector = replace(detector, constants=replace(constants, has_names=True))
        indices = find_columns(encoding.names, table.names, table.name)
        return replace(model, encoding=encoding, ood_detector=detector), indices

    def is_plausible(indices: Sequence[int]) -> bool:
        """Return whether most rows are within one std of range, with at most one unseen cell."""
        lenient = replace(detector, margins=np.ones_like(detector.margins))
        inputs = rows.iloc[:MAX_CHECKED_ROW_COUNT, list(indices)].set_axis(required, axis=1)
        try:
            is_unseen, is_ood, _ = lenient.score_rows(encoding, encoding.parse_table(inputs))
        except ErrbarError:
            return False
        return np.mean((is_ood & ~is_unseen).any(axis=1) | (is_unseen.sum(axis=1) > 1)) < 0.5

    # Without a header, the file has the training columns, either with or without the target.
    layouts = set()
    if has_required_names:
        layouts.add(tuple(find_columns(required, table.names)))
    if len(table.names) == len(trained.names):
        layouts.add(tuple(find_columns(required, trained.names)))
    if len(layouts) > 1 or (trained.has_names and not has_required_names):
        layouts = set(filter(is_plausible, layouts))
    if len(layouts) != 1:
        raise ErrbarError(
            f"Cannot tell which of the {len(table.names)} columns of {table.name} is which. "
            f"Give it a header that names {quote_values(required, 12)}."
        )
    logger.info("The columns of %s are matched by their position.", table.name)
    return replace(model, encoding=encoding, ood_detector=detector), list(layouts.pop())
