import copy
import json
import subprocess
import sys

import numpy as np
import pytest
from format_1 import cases

from errbar.errors import ErrbarError
from errbar.serialization.model_file import read_model_file, serialize_file
from errbar.tabular.model import TableModel

QUERY = cases.make_query_table()
QUERY.loc[2, "size"], QUERY.loc[3, "town"] = 9.0, "Cork"
INVALID_VALUES = [
    None,
    -1,
    0,
    2,
    10**12,
    0.5,
    "x",
    True,
    [],
    [10**9],
    {"float": "nan"},
    {"dict": {}},
]


def test_new_process_predicts_identically_without_importing_scikit_learn(tmp_path):
    X = np.random.default_rng(0).standard_normal((60, 3))
    model = TableModel.fit(X, X[:, 0], method="laplace:epochs=50")
    model.save(tmp_path / "model")
    code = (
        "import sys, numpy; from errbar.tabular.model import TableModel;"
        "dist = TableModel.load('model').predict_dist(numpy.eye(3));"
        "numpy.save('bounds', dist.interval()); sys.exit('sklearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    expected = model.predict_dist(np.eye(3)).interval()
    np.testing.assert_array_equal(np.load(tmp_path / "bounds.npy"), expected)


def iterate_entries(node):
    """Yield every (container, key) of a JSON tree."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from iterate_entries(node[key])


def make_corrupted_file(file, rng):
    """Return the file's bytes with one value or array changed, under a valid checksum."""
    header, arrays = copy.deepcopy({"about": file.about, "model": file.tree}), dict(file.arrays)
    if rng.random() < 0.5:
        entries = list(iterate_entries(header))
        node, key = entries[rng.integers(len(entries))]
        node[key] = INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
    else:
        name = sorted(arrays)[rng.integers(len(arrays))]
        array = np.atleast_1d(arrays[name])
        variants = [array[:-1], array[..., :-1], array[None], array.ravel(), array.repeat(2, -1)]
        variants += [array * np.nan, array * -1.0, array * 0, array > 0]
        arrays[name] = np.ascontiguousarray(variants[rng.integers(len(variants))])
    return serialize_file(json.dumps(header), arrays)


@pytest.mark.parametrize(
    "name", ["pbp", "laplace", "laplace-full-classes", "pvi", "dropout-classes", "auto-log"]
)
def test_corrupted_file_predicts_numbers_or_raises_errbar_error(name, tmp_path):
    file = read_model_file(cases.DIRECTORY / f"table-{name}.safetensors")
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(60):
        (tmp_path / "model").write_bytes(make_corrupted_file(file, rng))
        try:
            with np.errstate(all="ignore"):
                dist = TableModel.load(tmp_path / "model").predict_dist(QUERY)
                predictions = cases.summarize_predictions(dist)
        except ErrbarError:
            error_count += 1
        else:
            assert not np.isnan(predictions).any()
    assert error_count > 10
