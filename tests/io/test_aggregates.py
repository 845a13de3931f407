import numpy as np
import pandas as pd
import pytest

from errbar.io.aggregates import find_total_rows

X = np.array([2.0, 7.0, 1.0, 8.0, 2.5, 6.0])
Y = np.array([3.0, 1.0, 4.0, 1.5, 5.0, 9.0])


@pytest.mark.parametrize(
    ("label", "last_x", "expected"), [("Total", 1.0, [6]), ("a", X.sum(), [6]), ("a", 1.0, [])]
)
def test_final_sum_requires_label_or_second_column(label, last_x, expected):
    features = pd.DataFrame({"site": [*"ababab", label], "x": [*X, last_x]})
    assert np.flatnonzero(find_total_rows(features, np.append(Y, Y.sum()))).tolist() == expected


def test_labeled_subtotals_are_detected():
    features = pd.DataFrame({"site": ["a", "b", "Total a", "c", "d", "Total c"]})
    target = np.array([1.0, 2.0, 3.0, 4.0, 5.0, 9.0])
    assert np.flatnonzero(find_total_rows(features, target)).tolist() == [2, 5]
