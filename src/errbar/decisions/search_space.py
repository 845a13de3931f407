"""The rows within bounds, as a map from the unit cube to a table of inputs."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from errbar.decisions.columns import convert_from_floats, convert_from_levels, find_input_column
from errbar.errors import ErrbarError
from errbar.io.conversion import parse_cells, to_floats
from errbar.io.datetimes import SECONDS_PER_DAY as DAY
from errbar.io.quoting import quote_value, quote_values
from errbar.tabular.column_encoders import CategoryEncoder
from errbar.tabular.encoding import Encoding
from errbar.tabular.model import TableModel

Bounds = Mapping[Any, Any] | Sequence[Any] | np.ndarray
RESOLUTIONS: dict[str, list[float]] = {"number": [1], "date": [DAY, 3600, 60], "time": [3600, 60]}
"""The steps that are kept if the training values of a column are their multiples."""
SIGNIFICANT_DIGIT_COUNT = 4
"""A continuous column is rounded to about this many digits of its range."""


@dataclass(frozen=True)
class Range:
    """The values from `low` to `high` that are multiples of `step`, in the units of `to_floats`."""

    low: float
    high: float
    step: float
    kind: str

    def decode(self, coordinates: np.ndarray) -> pd.Series:
        """Map `coordinates` in [0, 1] to values, each of which is equally likely."""
        values = self.low - self.step / 2 + coordinates * (self.high - self.low + self.step)
        digits = max(-math.floor(math.log10(self.step)), 0)
        values = ((values / self.step).round() * self.step).round(digits).clip(self.low, self.high)
        is_integer = self.step == 1 and not (self.low % 1 or self.high % 1)
        return convert_from_floats(values.astype(np.int64) if is_integer else values, self.kind)


@dataclass(frozen=True)
class Choices:
    """A finite set of `values`."""

    values: pd.Series

    def decode(self, coordinates: np.ndarray) -> pd.Series:
        """Map `coordinates` in [0, 1] to values, each of which is equally likely."""
        indices = np.minimum((coordinates * len(self.values)).astype(int), len(self.values) - 1)
        return self.values.iloc[indices]


@dataclass(frozen=True)
class SearchSpace:
    """A `Range` or `Choices` for each training column, by name. An unused column has one value."""

    dimensions: dict[str, Range | Choices]

    @classmethod
    def from_bounds(cls, model: TableModel, bounds: Bounds | None) -> Self:
        """Apply the `bounds` of `suggest_experiments` to the training ranges and levels."""
        encoding = model.encoding
        dimensions: dict[str, Range | Choices] = {
            name: Choices(pd.Series([np.nan])) for name in encoding.names
        }
        if (constants := model.ood_detector.constants) is not None:
            dimensions |= _get_training_dimensions(constants, np.zeros((0, len(constants.low))))
        count = len(encoding.numeric_kinds)
        dimensions |= _get_training_dimensions(encoding, model.imputer.features[:, :count])
        encoders = {encoder.name: encoder for encoder in encoding.category_encoders}
        for key, bound in _to_mapping(bounds, encoding).items():
            name = find_input_column(encoding, key)
            is_collection = isinstance(bound, Set) or np.ndim(np.array(bound, object)) > 0
            cells = pd.Series(list(bound) if is_collection else [bound], name=name)
            if cells.empty:
                raise ErrbarError(f"`bounds` has no value for {quote_value(name)}.")
            if name in encoders:
                dimensions[name] = _parse_levels(encoding, encoders[name], cells)
            else:
                is_range = len(cells) == 2 and not isinstance(bound, Set)
                dimensions[name] = _parse_values(encoding, dimensions[name], cells, is_range)
        return cls(dimensions)

    def decode(self, coordinates: np.ndarray) -> pd.DataFrame:
        """Return the rows at `coordinates`, shaped (rows, dimensions)."""
        columns = zip(self.dimensions.items(), coordinates.T, strict=True)
        return pd.DataFrame({name: each.decode(u).array for (name, each), u in columns}, copy=False)


def _get_training_dimensions(
    encoding: Encoding, quantiles: np.ndarray
) -> dict[str, Range | Choices]:
    """Return the training range or levels of each column, given its standardized `quantiles`."""
    dimensions: dict[str, Range | Choices] = {}
    for index, (name, kind) in enumerate(encoding.numeric_kinds.items()):
        low, high, scale = encoding.low[index], encoding.high[index], encoding.scale[index]
        z = quantiles[:, index][quantiles[:, index] != 0]  # A missing cell is encoded as 0.
        values = np.r_[low, high, encoding.offset[index] + scale * z.astype(float)]
        tolerance = 2e-7 * scale * np.r_[0, 0, abs(z)]  # The features are rounded to float32.
        steps = [
            step
            for step in RESOLUTIONS[kind]
            if (abs(values - (values / step).round() * step) <= tolerance).all()
        ]
        step = steps[0] if steps else _choose_step(high - low) if kind == "number" else 1
        dimensions[name] = Range(low, high, step, kind)
    for encoder in encoding.category_encoders:
        levels = [level for level in encoder.levels if level] or [""]
        dimensions[encoder.name] = Choices(convert_from_levels(levels))
    return dimensions


def _choose_step(width: float) -> float:
    return 10.0 ** (math.ceil(math.log10(width or 1)) - SIGNIFICANT_DIGIT_COUNT)


def _to_mapping(bounds: Bounds | None, encoding: Encoding) -> Mapping[Any, Any]:
    if bounds is None or isinstance(bounds, Mapping):
        return bounds or {}
    if not isinstance(bounds, list | tuple | np.ndarray) or not (
        len(bounds) == len(encoding.names) and all(np.iterable(each) for each in bounds)
    ):
        raise ErrbarError(
            "`bounds` must map columns to (low, high), or list such a pair for each of the "
            f"{len(encoding.names)} column(s), not {quote_value(bounds)}."
        )
    pairs = zip(encoding.names, bounds, strict=True)
    return {name: bound for name, bound in pairs if name in encoding.columns}


def _parse_levels(encoding: Encoding, encoder: CategoryEncoder, cells: pd.Series) -> Choices:
    codes = encoder.find_codes(cells, encoding.parse_options)
    if (codes < 0).any():
        raise ErrbarError(
            f"`bounds` has {quote_values(cells[codes < 0].tolist())} for "
            f"{quote_value(encoder.name)}, whose levels are {quote_values(encoder.levels)}."
        )
    return Choices(convert_from_levels([encoder.levels[code] for code in np.unique(codes)]))


def _parse_values(
    encoding: Encoding, trained: Range | Choices, cells: pd.Series, is_range: bool
) -> Range | Choices:
    """Return the range or the values in `cells`, for a column with the range `trained`."""
    assert isinstance(trained, Range)
    kind, name, options = trained.kind, quote_value(cells.name), encoding.parse_options
    is_text = cells.dtype.kind == "O"
    values = parse_cells(cells, kind, options)[0] if is_text else to_floats(cells, kind, options)
    if not np.isfinite(values).all():
        raise ErrbarError(f"`bounds` needs {kind}s for {name}, not {quote_values(cells.tolist())}.")
    if not is_range:
        is_integer = kind == "number" and cells.dtype.kind != "f" and not (values % 1).any()
        return Choices(
            convert_from_floats(np.unique(values.astype(int if is_integer else float)), kind)
        )
    low, high = values
    if low > high:
        raise ErrbarError(f"`bounds` for {name} has low {cells[0]} above high {cells[1]}.")
    if kind != "number":
        return Range(low, high, 1 if (values % trained.step).any() else trained.step, kind)
    has_float_bound = any(not str(cell).strip().lstrip("+-").isdecimal() for cell in cells)
    is_integer = trained.step == 1 and not has_float_bound
    return Range(low, high, 1 if is_integer else _choose_step(high - low), kind)
