import numpy as np
import pandas as pd
import pytest

from errbar.errors import ErrbarError
from errbar.tabular.splits import make_splits


def make_rng(seed=0):
    return np.random.default_rng(seed)


def test_random_splits_test_every_row_once_before_any_twice():
    splits = make_splits(103, 7, make_rng())
    assert sorted(np.concatenate([split.test for split in splits[:5]])) == list(range(103))
    for train, test in splits:
        assert sorted([*train, *test]) == list(range(103))
        assert len(test) in (20, 21)
    assert not np.array_equal(splits[0].test, splits[5].test)


def test_splits_do_not_depend_on_split_count():
    assert np.array_equal(
        make_splits(50, 2, make_rng())[1].test, make_splits(50, 9, make_rng())[1].test
    )


def test_stratified_splits_train_on_every_class():
    classes = np.repeat(["common", "rare", "pair", "single"], [90, 10, 2, 1])
    for train, test in make_splits(len(classes), 10, make_rng(), classes=classes):
        assert set(classes[train]) == set(classes)
        assert (classes[test] == "rare").sum() == 2


@pytest.mark.parametrize("seed", range(10))
def test_groups_are_disjoint_between_train_and_test(seed):
    groups = make_rng(seed).zipf(1.6, 200).clip(max=2 + 3 * seed).astype(float)
    groups[:7] = np.nan
    group_ids = np.nan_to_num(groups, nan=-1)
    for train, test in make_splits(200, 7, make_rng(seed), groups=groups):
        assert len(train) > 0 < len(test)
        assert len(train) + len(test) == 200
        assert not set(group_ids[train]) & set(group_ids[test])


@pytest.mark.parametrize("seed", range(10))
def test_time_splits_never_train_on_the_future(seed):
    times = make_rng(seed).permutation(
        np.r_[np.arange(5), make_rng(seed).integers(0, 1 + 9 * seed, 150)]
    )
    splits = make_splits(len(times), 4, make_rng(), times=times)
    for train, test in splits:
        assert times[train].max() < times[test].min()
        assert len(train) == (times < times[test].min()).sum()
    tested = np.concatenate([split.test for split in splits])
    assert len(set(tested)) == len(tested)
    assert times[splits[-1].test].max() == times.max()


@pytest.mark.parametrize("convert", [lambda t: t, np.asarray, lambda t: list(t.astype(str))])
def test_single_time_split_tests_on_the_latest_rows(convert):
    times = pd.date_range("2020-01-01", periods=100, freq="h")[::-1]
    assert list(make_splits(100, 1, make_rng(), times=convert(times))[0].test) == list(range(20))


@pytest.mark.parametrize(
    ("row_count", "count", "options", "message"),
    [
        (5, 1, {}, "Too few rows"),
        (20, 0, {}, "positive integer"),
        (20, 1, {"groups": [1] * 20}, "one group"),
        (20, 1, {"groups": [1, 2]}, "one value for each"),
        (20, 1, {"classes": range(20)}, "single row"),
        (20, 3, {"times": [1, 2] * 10}, "4 different times"),
        (20, 1, {"times": [1, np.nan] * 10}, "10 of the rows have no time"),
        (20, 1, {"times": ["soon", "later"] * 10}, "numbers or dates"),
        (20, 1, {"times": range(20), "groups": range(20)}, "not by both"),
    ],
)
def test_invalid_arguments_raise(row_count, count, options, message):
    with pytest.raises(ErrbarError, match=message):
        make_splits(row_count, count, make_rng(), **options)


def test_fewer_groups_than_folds_give_distinct_splits():
    groups = np.arange(30) % 3
    tested = [groups[test[0]] for _, test in make_splits(30, 5, make_rng(), groups=groups)]
    assert sorted(tested) == [0, 1, 2]
