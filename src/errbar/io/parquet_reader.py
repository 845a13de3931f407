"""Reading of Parquet files, with every Arrow type and value preserved."""

import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa

from errbar.errors import ErrbarError
from errbar.io.frames import deduplicate_names
from errbar.io.text import to_arrow
from errbar.utils.limits import check_limit

BLOCK_CELL_COUNT = 1 << 21


def is_index_column(name: str) -> bool:
    """Return whether `name` is the column in which pandas stores an unnamed index."""
    return bool(re.fullmatch(r"__index_level_\d+__", name))


def open_parquet(path: Path, stack: ExitStack) -> tuple[pa.Schema, Iterator[pd.DataFrame]]:
    """Return the schema, and blocks of `pd.ArrowDtype` columns. `stack` closes the file."""
    from pyarrow.parquet import ParquetFile

    with _wrap_read_errors():
        file = stack.enter_context(ParquetFile(path))
        schema, row_count = file.schema_arrow, file.metadata.num_rows
        names = deduplicate_names(schema.names)
    check_limit("columns", len(names), "it")
    if all(map(is_index_column, names)):
        raise ErrbarError("it is empty.")
    if not row_count:
        raise ErrbarError("it has a header but no rows.")

    def read_blocks() -> Generator[pd.DataFrame]:
        row = 1
        with _wrap_read_errors():
            for batch in file.iter_batches(max(256, BLOCK_CELL_COUNT // len(names))):
                arrays = map(pd.arrays.ArrowExtensionArray, batch.columns)
                index = range(row, row + len(batch))
                yield pd.DataFrame(dict(zip(names, arrays, strict=True)), index, copy=False)
                row += len(batch)

    return schema, stack.enter_context(closing(read_blocks()))


def to_pandas_dtypes(block: pd.DataFrame) -> pd.DataFrame:
    """Return a block of `open_parquet` in pandas' default dtypes."""
    arrays = {name: to_arrow(column) for name, column in block.items()}
    for name, array in arrays.items():
        if pa.types.is_time64(array.type):  # `datetime.time` has a resolution of one microsecond.
            arrays[name] = array.cast(pa.time64("us"), safe=False)
    table = pa.table(arrays)
    # Integers with nulls would otherwise become floats.
    dtypes = {key: pd.ArrowDtype(key) for key in filter(pa.types.is_integer, table.schema.types)}
    with _wrap_read_errors():
        return table.to_pandas(types_mapper=dtypes.get).set_axis(block.index)


@contextmanager
def _wrap_read_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise ErrbarError(f"it is not a readable Parquet file ({error}).") from None
