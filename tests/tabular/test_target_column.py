from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from errbar.cli.options import TableOptions
from errbar.evaluation.problem import infer_target_task

INDEX = np.arange(80)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (INDEX % 8, "regression"),
        (INDEX % 3, "regression"),
        (INDEX % 2 / 2, "regression"),
        ([Decimal(int(index)) / 4 for index in INDEX], "regression"),
        (INDEX % 2 + 1, "classification"),
        (INDEX % 2 * 1.0, "classification"),
        (INDEX % 2 == 0, "classification"),
        (["low", "high"] * 40, "classification"),
        (pd.Categorical(["1", "2", "3", "4"] * 20), "classification"),
    ],
)
def test_compare_and_the_command_infer_the_same_task(tmp_path, y, expected):
    frame = pd.DataFrame({"x": INDEX, "y": y})
    frame.to_parquet(tmp_path / "table.parquet")
    assert TableOptions(target=["y"]).load(tmp_path / "table.parquet").task == expected
    assert {infer_target_task(each) for each in (y, frame["y"], frame[["y"]])} == {expected}


def test_integer_categories_are_classes():
    assert infer_target_task(pd.Series(INDEX % 8, dtype="category")) == "classification"


def test_integer_targets_of_a_fit_function_are_class_indices():
    assert infer_target_task(INDEX % 8, allows_class_indices=True) == "classification"
    assert infer_target_task(INDEX % 8 * 1.0, allows_class_indices=True) == "regression"
