"""The model file: arrays in safetensors, and a JSON header that describes their structure.

Reading builds only `stored` dataclasses, from JSON values and arrays. It executes no code from the
file and imports no module that the file names. docs/model-file.md describes the format.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from errbar.errors import ErrbarError
from errbar.serialization.migrations import migrate_format_1
from errbar.serialization.registry import STORED_TYPES
from errbar.utils.files import PathLike, write_atomically
from errbar.utils.limits import check_limit

FORMAT_VERSION = 2
MAX_INLINE_TREE_BYTES = 2**20
"""A larger JSON tree is stored as a byte array: safetensors limits its header to 100 MB."""
TREE_ARRAY_NAME = "model_json"


def write_model_file(
    path: PathLike,
    model: Any,
    about: Mapping[str, Any],
    *,
    supplied: Mapping[str, Any] | None = None,
    to_numpy: Callable[[Any], np.ndarray] | None = None,
) -> None:
    """Save `model` atomically.

    Args:
        path: The output file.
        model: A tree of the values that `stored` allows.
        about: JSON values that a reader can inspect before it deserializes the model.
        supplied: Objects to omit, by name; none by default. The reader must supply them again.
        to_numpy: Converts another backend's tensors; by default they raise an error.
    """
    packer = _Packer({id(value): name for name, value in (supplied or {}).items()}, to_numpy)
    tree = packer.pack_value(model, "model")
    encoded_tree = json.dumps(tree, ensure_ascii=False).encode(errors="surrogatepass")
    if len(encoded_tree) > MAX_INLINE_TREE_BYTES:
        tree, packer.arrays[TREE_ARRAY_NAME] = None, np.frombuffer(encoded_tree, np.uint8)
    header = json.dumps({"about": dict(about), "model": tree})
    check_limit("model bytes", sum(each.nbytes for each in packer.arrays.values()), "the model")
    with write_atomically(path) as temporary:
        temporary.write_bytes(serialize_file(header, packer.arrays))


def serialize_file(header: str, arrays: dict[str, np.ndarray]) -> bytes:
    """Return the contents of a model file with the JSON `header` and the named `arrays`."""
    metadata = {"format": "errbar", "version": str(FORMAT_VERSION), "header": header}
    metadata["checksum"] = _compute_checksum(header, arrays)
    return safetensors.numpy.save(arrays, metadata)


def read_model_file(path: PathLike) -> "ModelFile":
    """Read the file at `path`, verify its checksum and migrate it to the current format."""
    if not Path(path).is_file():
        cause = "it is not a file" if Path(path).exists() else "there is no such file"
        raise ErrbarError(f"cannot read {path}: {cause}")
    check_limit("model bytes", Path(path).stat().st_size, str(path))
    try:
        file = safetensors.safe_open(Path(path), framework="numpy")
    except safetensors.SafetensorError as error:
        raise ErrbarError(f"{path} is not an errbar model, or it is cut short ({error})") from None
    with file:
        metadata = file.metadata() or {}
        if metadata.get("format") != "errbar":
            raise ErrbarError(f"{path} is a safetensors file, but not an errbar model")
        with wrap_load_errors(path):
            version = int(metadata["version"])
        if version > FORMAT_VERSION:
            reason = f"newer than this errbar reads ({FORMAT_VERSION}); upgrade errbar"
            raise ErrbarError(f"{path} has format version {version}, {reason}")
        with wrap_load_errors(path):
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if version < 1 or metadata["checksum"] != _compute_checksum(metadata["header"], arrays):
                raise ValueError("its checksum does not match")
            header = json.loads(metadata["header"])
            if TREE_ARRAY_NAME in arrays:
                header["model"] = json.loads(arrays.pop(TREE_ARRAY_NAME).tobytes())
            tree = migrate_format_1(header["model"], arrays) if version == 1 else header["model"]
            return ModelFile(path, dict(header["about"]), tree, arrays)


@contextmanager
def wrap_load_errors(path: PathLike) -> Iterator[None]:
    """Convert any exception in the block to an `ErrbarError` that reports `path` as damaged."""
    try:
        yield
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ErrbarError(f"{path} is damaged: {' '.join(cause.split())[:200]}") from error


@dataclass(frozen=True)
class ModelFile:
    """A verified file. Import the modules that define its types before calling `deserialize`.

    Attributes:
        path: The file's path, for error messages.
        about: The JSON values that were saved with the model.
        tree: The model's JSON tree, in the current format.
        arrays: The arrays that `tree` refers to, by name.
    """

    path: PathLike
    about: dict[str, Any]
    tree: Any
    arrays: dict[str, np.ndarray]

    def deserialize_model(
        self,
        *,
        supplied: Mapping[str, Any] | None = None,
        from_numpy: Callable[[np.ndarray], Any] = np.asarray,
    ) -> Any:
        """Return the saved model.

        Args:
            supplied: The objects that `write_model_file` omitted, by name; none by default.
            from_numpy: Converts an array that was saved from a tensor; the identity by default.
        """

        def build_value(node: Any) -> Any:
            match node:
                case list():
                    return tuple(map(build_value, node))
                case {"type": str(name), "fields": dict(values)} if name in STORED_TYPES:
                    return _create_stored_object(STORED_TYPES[name], build_value({"dict": values}))
                case {"array": str(name), "transposed": bool(transposed)}:
                    return self.arrays[name].T if transposed else self.arrays[name]
                case {"tensor": array}:
                    return from_numpy(build_value(array))
                case {"text": list(values)}:
                    return np.array(values, str)
                case {"objects": list(values)}:
                    return np.array(build_value(values), object)
                case {"list": list(values)}:
                    return list(build_value(values))
                case {"dict": dict(values)}:
                    return {key: build_value(value) for key, value in values.items()}
                case {"float": str(text)}:
                    return float(text)
                case {"supplied": str(name)}:
                    return (supplied or {})[name]
                case dict():
                    raise ValueError(f"it has an unknown node, {node.get('type', list(node))}")
            return node

        with wrap_load_errors(self.path):
            return build_value(self.tree)


def _create_stored_object(cls: type, values: dict[str, Any]) -> Any:
    """Return `cls(**values)`. A scalar in an array or string field would not raise later."""
    for spec in fields(cls):
        for expected, annotation in ((np.ndarray, "np.ndarray"), (str, "str")):
            is_checked = spec.name in values and spec.type in (expected, annotation)
            if is_checked and not isinstance(values[spec.name], expected):
                raise ValueError(f"{cls.__name__}.{spec.name} has the wrong type")
    return cls(**values)


@dataclass
class _Packer:
    """Converts values to JSON trees and collects their `arrays`, named by `tree_path`."""

    supplied: dict[int, str]
    to_numpy: Callable[[Any], np.ndarray] | None
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def pack_value(self, value: Any, tree_path: str) -> Any:
        if id(value) in self.supplied:
            return {"supplied": self.supplied[id(value)]}
        match value:
            case np.bool_() | np.number() | np.str_():
                return self.pack_value(value.item(), tree_path)
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case np.ndarray():
                return self._pack_array(value, tree_path)
            case tuple() if type(value) is tuple:
                return [
                    self.pack_value(item, f"{tree_path}.{index}")
                    for index, item in enumerate(value)
                ]
            case list():
                return {"list": self.pack_value(tuple(value), tree_path)}
            case dict() if all(isinstance(key, str) for key in value):
                return {"dict": self._pack_mapping(value, tree_path)}
        for name, cls in STORED_TYPES.items():
            if type(value) is cls:
                values = {spec.name: getattr(value, spec.name) for spec in fields(cls) if spec.init}
                return {"type": name, "fields": self._pack_mapping(values, tree_path)}
        if self.to_numpy and hasattr(value, "shape"):
            return {"tensor": self.pack_value(self.to_numpy(value), tree_path)}
        raise ErrbarError(f"cannot save {tree_path}: unsupported type {type(value).__name__}")

    def _pack_mapping(self, values: dict[str, Any], tree_path: str) -> dict[str, Any]:
        return {key: self.pack_value(value, f"{tree_path}.{key}") for key, value in values.items()}

    def _pack_array(self, array: np.ndarray, tree_path: str) -> dict[str, Any]:
        if array.dtype.kind == "U":
            return {"text": array.tolist()}
        if array.dtype.kind == "O" and array.ndim == 1:
            return {"objects": self.pack_value(tuple(array), tree_path)}
        if array.dtype.kind not in "biuf":
            raise ErrbarError(f"cannot save {tree_path}: unsupported dtype {array.dtype}")
        while tree_path in self.arrays:
            tree_path += "'"
        # The memory order affects the rounding of a matrix product, so it is preserved.
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        self.arrays[tree_path] = np.require(array.T if transposed else array, requirements="C")
        return {"array": tree_path, "transposed": transposed}


def _compute_checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(header.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return f"{checksum:08x}"
