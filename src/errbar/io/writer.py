"""Block-wise writing of a table, in the format that the file's suffix selects."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from errbar.errors import ErrbarError
from errbar.io.csv_writer import CsvWriter
from errbar.io.formatting import Writer
from errbar.utils.files import write_atomically

_UNSUPPORTED = (".xls", ".xlsm", ".xlsb", ".ods", ".json", ".html", ".gz", ".zip", ".safetensors")


@contextmanager
def open_table_writer(output: Path | BinaryIO, schema: pa.Schema | None = None) -> Iterator[Writer]:
    """Yield a function that appends rows to `output`.

    Args:
        output: A path, which is created only on success, or a stream, which receives CSV.
        schema: The schema of a Parquet input, which Parquet output preserves. Default: None.
    """
    if not isinstance(output, Path):
        yield CsvWriter(output, ",").write_rows
        return
    suffix = output.suffix.lower()
    if suffix in _UNSUPPORTED:
        raise ErrbarError(f"Cannot write {output}: use .csv, .tsv, .xlsx or .parquet.")
    with write_atomically(output) as path, path.open("wb") as file, ExitStack() as stack:
        if suffix == ".xlsx":
            from errbar.io.excel_writer import open_excel_writer

            yield stack.enter_context(open_excel_writer(file))
        elif suffix in (".parquet", ".pq"):
            from errbar.io.parquet_writer import open_parquet_writer

            yield stack.enter_context(open_parquet_writer(file, schema or pa.schema([])))
        else:
            yield CsvWriter(file, "\t" if suffix in (".tsv", ".tab") else ",").write_rows
