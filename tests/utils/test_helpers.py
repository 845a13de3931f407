"""Argument validation, seeds and row helpers."""

import numpy as np
import pytest

from errbar.errors import ErrbarError
from errbar.utils.batching import count_rows, split_into_chunks, take_rows
from errbar.utils.random import as_seed
from errbar.utils.validation import is_positive_number, validate_integer


@pytest.mark.parametrize("value", [0, -1, 1.0, True, "3", None])
def test_validate_integer_names_parameter_and_value(value):
    with pytest.raises(ErrbarError, match=f"count must be a positive integer, not {value!r}"):
        validate_integer("count", value)


def test_validate_integer_accepts_numpy_integer_at_minimum():
    assert type(validate_integer("count", np.int32(0), minimum=0)) is int


def test_positive_number_is_finite_and_not_bool():
    values = [1e-9, 2, 0, np.inf, np.nan, True, "1"]
    assert [value for value in values if is_positive_number(value)] == [1e-9, 2]


def test_as_seed_returns_integer_unchanged_and_draws_from_generator():
    assert as_seed(7) == 7
    assert as_seed(np.random.default_rng(1)) == as_seed(np.random.default_rng(1)) != 1
    with pytest.raises(ErrbarError, match="random_state"):
        as_seed(-1)


def test_chunks_partition_rows():
    assert split_into_chunks(5, 2) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert split_into_chunks(0, 2) == []


def test_take_rows_indexes_nested_arrays_and_keeps_other_values():
    selected = take_rows({"mode": "sum", "pair": ([np.arange(3)], None)}, np.array([2, 0]))
    assert count_rows(selected) == 2
    np.testing.assert_equal(selected, {"mode": "sum", "pair": ([[2, 0]], None)})
