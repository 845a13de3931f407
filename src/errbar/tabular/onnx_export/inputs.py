"""The graph's inputs, one for each column, and their features and out-of-distribution scores."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from errbar.export.onnx.functions import create_inputs, look_up_labels
from errbar.export.onnx.tensor import expand_rows, take_indices
from errbar.io.conversion import parse_na_values
from errbar.io.parse_options import NA_VALUES, ParseOptions
from errbar.tabular.column_encoders import CategoryEncoder
from errbar.tabular.encoding import Encoding
from errbar.tabular.model import TableModel
from errbar.tabular.ood import OodDetector


class TracedRows(NamedTuple):
    """The inputs of the graph, and what the posterior and the inflation read from them.

    Attributes:
        inputs: A tensor (rows,) for each column: strings for a category, and otherwise float64.
        defaults: The value of each optional input: a column that was constant in training.
        features: Shape (rows, features), float32.
        is_unseen: As `OodScores.is_unseen`.
        variance: As `OodScores.variance`.
    """

    inputs: dict[str, Any]
    defaults: dict[str, np.ndarray]
    features: Any
    is_unseen: Any
    variance: Any


def trace_rows(model: TableModel) -> TracedRows:
    """Trace `TableModel.encode_rows`."""
    encoding, detector, constants = model.encoding, model.ood_detector, model.ood_detector.constants
    dtypes = {
        name: _get_dtype(encoding, name) for name in encoding.names if name in encoding.columns
    }
    defaults = _get_constant_values(constants) if constants else {}
    dtypes |= {name: value.dtype for name, value in defaults.items()}
    inputs = dict(zip(dtypes, create_inputs(list(dtypes.values())), strict=True))
    values, codes = _parse_inputs(encoding, inputs)
    blocks: list[Any] = encoding.compute_numeric_features(values)
    for encoder, column in zip(encoding.category_encoders, codes, strict=True):
        table = np.empty((len(encoder.levels) + 1, encoder.feature_count), np.float32)
        encoder.write_features(np.r_[: len(encoder.levels), -1], table)
        blocks.append(take_indices(table, column))
    features = np.concatenate([block.astype(np.float32) for block in blocks], axis=1)
    cells = detector.find_ood_cells(encoding, values, codes)
    variance = detector.compute_variance(encoding, *cells)
    if constants:
        constants = replace(constants, parse_options=encoding.parse_options)
        # A default has one element, which must first be repeated for every row.
        repeated = {name: expand_rows(inputs[name]) for name in defaults}
        exact = OodDetector.create_exact(constants)
        is_changed = exact.find_ood_cells(constants, *_parse_inputs(constants, repeated))[1]
        variance = variance + detector.compute_constant_variance(is_changed)
    return TracedRows(inputs, defaults, features, cells[0], variance)


def _get_dtype(encoding: Encoding, name: str) -> np.dtype:
    return np.dtype(float if name in encoding.numeric_kinds else object)


def _get_constant_values(constants: Encoding) -> dict[str, np.ndarray]:
    numbers = np.where(constants.missing_fractions == 1, np.nan, constants.low)
    labels = [np.array(encoder.levels[:1], object) for encoder in constants.category_encoders]
    return dict(zip(constants.columns, [*numbers[:, None], *labels], strict=True))


def _parse_inputs(encoding: Encoding, inputs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Return the numeric values (rows, numeric columns), and each category's level indices."""
    options, columns = encoding.parse_options, []
    na_codes = parse_na_values(options) if options.na_values else np.empty(0)
    codes = [
        look_up_labels(inputs[encoder.name], _list_label_codes(encoder, options), -1)
        for encoder in encoding.category_encoders
    ]
    for name in encoding.numeric_kinds:
        column = inputs[name]
        for code in na_codes[~np.isnan(na_codes)] if name in encoding.number_features else ():
            column = np.where(column == code, np.nan, column)
        columns.append(column)
    if not columns:
        return codes[0].astype(float)[:, None][:, :0], codes
    return np.concatenate(columns).reshape(len(columns), -1).T, codes


def _list_label_codes(encoder: CategoryEncoder, options: ParseOptions) -> dict[str, int]:
    """Return the level index of the common spellings of each level and of a missing value."""
    labels = [*encoder.levels, *NA_VALUES, "NaN", "NaT", *options.na_values]
    labels += [f"{level}.0" for level in encoder.levels if level.lstrip("-").isdecimal()]
    labels += [level.removesuffix(".0") for level in encoder.levels]
    spellings = (str, str.strip, str.lower, str.upper, str.title, str.capitalize)
    variants = list(dict.fromkeys(spell(label) for label in labels for spell in spellings))
    codes = encoder.find_codes(pd.Series(variants, dtype="str"), options).tolist()
    return {label: code for label, code in zip(variants, codes, strict=True) if code >= 0}
