"""Row counting, row selection and chunking, for arrays and tensors in nested containers."""

from typing import Any


def list_arrays(x: Any) -> list[Any]:
    """Return the arrays and tensors in `x`, in order."""
    if isinstance(x, dict | list | tuple):
        values = x.values() if isinstance(x, dict) else x
        return [array for value in values for array in list_arrays(value)]
    return [x] if hasattr(x, "shape") else []


def count_rows(x: Any) -> int:
    """Return the length of the first array or tensor in `x`."""
    return len(list_arrays(x)[0])


def take_rows(x: Any, rows: Any) -> Any:
    """Return `x` with each array or tensor indexed by `rows`. Other values are unchanged."""
    if isinstance(x, dict):
        return {key: take_rows(value, rows) for key, value in x.items()}
    if isinstance(x, list | tuple):
        values = [take_rows(value, rows) for value in x]
        return values if isinstance(x, list) else tuple(values)
    return x[rows] if hasattr(x, "shape") else x


def scale_slice(rows: slice, position_count: int) -> slice:
    """Return the slice of the observations of `rows`, which have `position_count` each."""
    return slice(rows.start * position_count, rows.stop * position_count)


def split_into_chunks(row_count: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of at most `chunk_size` rows that cover `row_count` rows."""
    starts = range(0, row_count, chunk_size)
    return [slice(start, min(start + chunk_size, row_count)) for start in starts]
