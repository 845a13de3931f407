"""The registry of the dataclasses that a model file can hold."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=type)

STORED_TYPES: dict[str, type] = {}


def stored(name: str) -> Callable[[T], T]:
    """Register a dataclass under `name`. That and its field names become part of the file format.

    Fields hold JSON values, arrays, tuples, dicts with string keys and other stored dataclasses.
    """

    def register_type(cls: T) -> T:
        STORED_TYPES[name] = cls
        return cls

    return register_type
