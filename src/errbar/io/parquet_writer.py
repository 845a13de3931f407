"""Writing of Parquet files, with the schema of a Parquet input preserved."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date, datetime, time, timedelta
from typing import IO

import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from errbar.io.formatting import Writer, format_column
from errbar.io.frames import deduplicate_names
from errbar.io.text import to_arrow

_NATIVE_TYPE_GROUPS = ({bool}, {int, float}, {date, datetime}, {time}, {timedelta})


@contextmanager
def open_parquet_writer(file: IO[bytes], input_schema: pa.Schema) -> Iterator[Writer]:
    """Yield a function that appends rows to `file`, whose schema extends `input_schema`."""
    writer: ParquetWriter = None
    buffered: list[tuple[Sequence[str], Sequence[pd.Series]]] = []

    def write_table(header: Sequence[str], columns: Sequence[pd.Series]) -> None:
        nonlocal writer
        arrays = [_convert_column(column) for column in columns]
        if writer is None:
            schema = pa.table(arrays, list(deduplicate_names(header))).schema
            writer = stack.enter_context(ParquetWriter(file, _merge_schemas(input_schema, schema)))
        writer.write_table(pa.Table.from_arrays(arrays, schema=writer.schema))

    def write_rows(header: Sequence[str], columns: Sequence[pd.Series]) -> None:
        # The type of a workbook's column depends on all its cells, which are already in memory.
        if any(column.dtype == object for column in columns):
            buffered.append((header, columns))
        else:
            write_table(header, columns)

    with ExitStack() as stack:
        yield write_rows
        if buffered:
            headers, blocks = zip(*buffered, strict=True)
            write_table(headers[0], [pd.concat(chunks) for chunks in zip(*blocks, strict=True)])


def _convert_column(column: pd.Series) -> pa.Array:
    """An object column becomes text, unless its cells are all in one of `_NATIVE_TYPE_GROUPS`."""
    if column.dtype != object:
        return to_arrow(column)
    cells = [None if cell == "" else cell for cell in column.where(column.notna(), None)]
    cell_types = {type(cell) for cell in cells if cell is not None}
    if not cell_types or not any(cell_types <= group for group in _NATIVE_TYPE_GROUPS):
        return format_column(pd.Series(cells, dtype=object))
    if datetime in cell_types:  # A workbook reader returns midnight as a date.
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
    return pa.array(cells)


def _merge_schemas(input_schema: pa.Schema, schema: pa.Schema) -> pa.Schema:
    """Return `schema` with the metadata and the leading fields of `input_schema`."""
    metadata = dict(input_schema.metadata or {})
    if pandas_metadata := input_schema.pandas_metadata:
        # The added columns have string labels, whatever the type of the input's labels.
        column_indexes = pandas_metadata.get("column_indexes", [])
        if [index.get("pandas_type") for index in column_indexes] != ["unicode"]:
            metadata[b"pandas"] = json.dumps(pandas_metadata | {"column_indexes": []}).encode()
    return pa.schema([*input_schema, *list(schema)[len(input_schema) :]], metadata or None)
