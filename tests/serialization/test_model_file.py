import errno
import json
import pickle
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from errbar.errors import ErrbarError
from errbar.predictive.calibration import ConformalCalibration
from errbar.serialization.model_file import read_model_file, serialize_file, write_model_file


@pytest.fixture
def path(tmp_path):
    write_model_file(
        tmp_path / "model", ConformalCalibration(np.ones(1), np.ones((40, 1))), {"kind": "test"}
    )
    return tmp_path / "model"


def test_supported_values_round_trip(path):
    values = {
        "values": (None, True, 10**30, 0.1, -np.inf, "é\n", [1, (2,)], {"type": {"array": 1}}),
        "scalars": (np.float32(0.5), np.int64(3), np.True_),
    }
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = [matrix, matrix.T, matrix[:, ::2], np.array(2.5), np.zeros((0, 3)), matrix > 2]
    arrays += [np.array(["a", "bc"]), np.array(["a", 1], object)]
    write_model_file(path, (values, arrays), {"kind": "test"})
    file = read_model_file(path)
    actual_values, actual_arrays = file.deserialize_model()
    assert (file.about, actual_values) == ({"kind": "test"}, values)
    for actual, array in zip(actual_arrays, arrays, strict=True):
        np.testing.assert_array_equal(actual, array, strict=True)
    assert actual_arrays[1].flags.f_contiguous


def test_supplied_objects_and_tensors_round_trip(path):
    module, other, tensor = object(), object(), memoryview(b"abc")
    write_model_file(path, (module, tensor), {}, supplied={"net": module}, to_numpy=np.asarray)
    assert read_model_file(path).deserialize_model(supplied={"net": other}, from_numpy=bytes) == (
        other,
        b"abc",
    )


@pytest.mark.parametrize("value", [print, {1: 2}, namedtuple("Pair", "a b")(1, 2), np.ones(1) * 1j])
def test_unsupported_values_raise_and_preserve_the_file(path, value):
    original = path.read_bytes()
    with pytest.raises(ErrbarError, match="cannot save"):
        write_model_file(path, value, {})
    assert path.read_bytes() == original


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_interrupted_write_preserves_the_existing_file(path, monkeypatch, error):
    def write_half(self, data):
        with self.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise error

    original = path.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(type(error)):
        write_model_file(path, np.zeros(9), {})
    assert path.read_bytes() == original
    assert list(path.parent.iterdir()) == [path]


def test_invalid_files_raise_with_the_cause(path):
    original, weights = path.read_bytes(), {"w": np.ones(2)}
    for content, message in [
        (b"", "not an errbar model"),
        (original[:-8], "cut short"),
        (pickle.dumps(weights), "not an errbar model"),
        (safetensors.numpy.save(weights), "a safetensors file, but not"),
        (original.replace(b'"version":"2"', b'"version":"3"'), "version 3, newer"),
        (original[:-1] + b"\x01", "damaged: its checksum"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ErrbarError, match=message):
            read_model_file(path)
    with pytest.raises(ErrbarError, match="no such file"):
        read_model_file(path.with_name("absent"))


def test_unregistered_type_raises(path):
    tree = {"type": "pathlib.Path", "fields": {}}
    path.write_bytes(serialize_file(json.dumps({"about": {}, "model": tree}), {}))
    with pytest.raises(ErrbarError, match=r"unknown node, pathlib\.Path"):
        read_model_file(path).deserialize_model()


def test_bit_flips_give_the_same_model_or_errbar_error(path):
    original, rng = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for _ in range(400):
        changed = original.copy()
        changed[rng.integers(len(original))] ^= 1 << rng.integers(8)
        path.write_bytes(changed.tobytes())
        try:
            model = read_model_file(path).deserialize_model()
        except ErrbarError:
            continue
        np.testing.assert_array_equal(model.scores, np.ones((40, 1)), strict=True)


def test_text_above_the_safetensors_header_limit_round_trips(path):
    levels = (*(f"{index} " + "ж" * 1000 for index in range(20_000)), "\udc80")  # 120 MB as JSON.
    write_model_file(path, (levels, np.arange(3)), {"kind": "test"})
    file = read_model_file(path)
    actual_levels, actual_array = file.deserialize_model()
    assert (file.about, actual_levels) == ({"kind": "test"}, levels)
    np.testing.assert_array_equal(actual_array, np.arange(3))
