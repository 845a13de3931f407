"""Opening of a table file in any supported format, and block-wise reading of its rows."""

import codecs
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

import pandas as pd
import pyarrow as pa

from errbar.errors import ErrbarError
from errbar.io.conversion import to_numeric_column
from errbar.io.csv_reader import CsvFile
from errbar.io.data_rows import HEAD_ROW_COUNT, DataRows, Source
from errbar.io.footer import ModelInputs
from errbar.io.frames import deduplicate_names
from errbar.io.inference import infer_parse_options, is_numeric_text
from errbar.io.parquet_reader import is_index_column, open_parquet, to_pandas_dtypes
from errbar.io.parse_options import AMBIGUOUS_DECIMAL, ParseOptions
from errbar.utils.files import PathLike
from errbar.utils.limits import check_limit

MIN_LARGE_FILE_BLOCK_COUNT = 3


@dataclass(frozen=True)
class ReadOptions:
    """The structure of a file. Each field defaults to None, which means that it is detected.

    Attributes:
        sheet: The name or 1-based number of a workbook's sheet.
        header: The 1-based number of the header row; 0 for no header.
        separator: The character between cells.
        encoding: The name of the text encoding.
    """

    sheet: str | None = None
    header: int | None = None
    separator: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and not re.fullmatch(r"[\t !#-~]", self.separator):
            raise ErrbarError(f"`separator` must be one character or tab, not {self.separator!r}.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ErrbarError(f"Unknown `encoding` {self.encoding!r}.") from None


@dataclass(frozen=True)
class TableReader:
    """An open table whose rows can be read once. Row labels are a spreadsheet's row numbers.

    Attributes:
        name: The file's name in messages.
        header: The verbatim header cells, or None without a header.
        names: The unique, non-blank column names.
        block_reader: Yields the blocks of `read_raw_blocks`.
        has_semicolons: Whether the separator is ";". Default: False.
        schema: The schema of a Parquet file, including any pandas index column. Default: None.
    """

    name: str
    header: tuple[str, ...] | None
    names: tuple[str, ...]
    block_reader: Callable[[ModelInputs | None], Iterator[pd.DataFrame]]
    has_semicolons: bool = False
    schema: pa.Schema | None = None

    def read_raw_blocks(self, model_inputs: ModelInputs | None = None) -> Iterator[pd.DataFrame]:
        """Yield every column as stored. A row that `model_inputs` accepts is never a footer."""
        with _wrap_errors(self.name):
            yield from self.block_reader(model_inputs)

    def convert_columns(self, block: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
        """Return the columns `names` of a raw `block`, in the dtypes that a model reads."""
        block = block[list(names)]
        with _wrap_errors(self.name):
            return block if self.schema is None or block.empty else to_pandas_dtypes(block)

    def read_blocks(self) -> Iterator[pd.DataFrame]:
        """Yield the columns `names`, in the dtypes that a model reads."""
        return (self.convert_columns(block, self.names) for block in self.read_raw_blocks())

    def infer_parse_options(
        self, options: ParseOptions, columns: Iterable[pd.Series]
    ) -> ParseOptions:
        """Return `options` with its unset fields inferred from `columns` and the separator."""
        decimal = options.decimal or (AMBIGUOUS_DECIMAL if self.has_semicolons else None)
        return infer_parse_options(replace(options, decimal=decimal), columns)

    def read_columns(self, options: ParseOptions, verbatim: Container[str]) -> dict[str, pd.Series]:
        """Return every column by name; raise if the table exceeds the limits.

        Text takes three times the memory of floats. So in a large file, each numeric column that is
        not in `verbatim` is parsed with `options` block by block.
        """
        chunks: dict[str, list[pd.Series]] = {name: [] for name in self.names}
        numeric_names, indexes, row_count = list[str](), [], 0
        for block in self.read_blocks():
            row_count += len(block)
            check_limit("rows", row_count, f"the start of {self.name} alone")
            check_limit("cells", row_count * len(self.names), f"the start of {self.name} alone")
            indexes.append(block.index)
            for name, column in block.items():
                chunks[name].append(column)
            for name in numeric_names:
                chunks[name][-1] = to_numeric_column(chunks[name][-1], options)
            if len(indexes) == MIN_LARGE_FILE_BLOCK_COUNT:
                first = {name: chunks[name][0] for name in self.names if name not in verbatim}
                options = self.infer_parse_options(options, first.values())
                numeric_names = [name for name in first if is_numeric_text(first[name], options)]
                for name in numeric_names:
                    chunks[name] = [to_numeric_column(chunk, options) for chunk in chunks[name]]
        index, columns = indexes[0].append(indexes[1:]), {}
        for name in self.names:
            series = chunks.pop(name)
            column = series[0] if len(series) == 1 else pd.concat(series, ignore_index=True)
            column.index, columns[name] = index, column
            if numeric_names:
                pa.default_memory_pool().release_unused()
        return columns


@contextmanager
def open_table(
    path: PathLike, options: ReadOptions | None = None, expected: Collection[str] = ()
) -> Iterator[TableReader]:
    """Open a delimited text file, a workbook or a Parquet file.

    Args:
        path: The file; "-" is standard input.
        options: The file's structure. Default: detected.
        expected: Column names that help to identify the header and the sheet. Default: none.
    """
    file, name = Path(path), "standard input" if str(path) == "-" else str(path)
    with ExitStack() as stack:
        if str(path) == "-" or file.is_fifo():  # The first rows are read more than once.
            pipe = sys.stdin.buffer if str(path) == "-" else stack.enter_context(file.open("rb"))
            file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "piped"
            with file.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        with _wrap_errors(name):
            table = _open_file(file, name, options or ReadOptions(), expected, stack)
        yield table


@contextmanager
def _wrap_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except ErrbarError as error:
        raise ErrbarError(f"Cannot read {file_name}: {error}") from None


def _open_file(
    path: Path, name: str, options: ReadOptions, expected: Collection[str], stack: ExitStack
) -> TableReader:
    if not path.is_file():
        raise ErrbarError("it is not a file." if path.exists() else "there is no such file.")
    with path.open("rb") as file:
        signature = file.read(4)
    source: Source
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        from errbar.io.excel_reader import read_sheet

        source = read_sheet(path, options.sheet, expected)
    elif options.sheet is not None:
        raise ErrbarError("it is not a workbook, so `sheet` does not apply.")
    elif signature == b"PAR1" and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        schema, blocks = open_parquet(path, stack)
        header = tuple(filterfalse(is_index_column, schema.names))
        names = tuple(filterfalse(is_index_column, deduplicate_names(schema.names)))
        return TableReader(name, header, names, lambda _: blocks, schema=schema)
    elif signature.lower().startswith((b'[{"', b"<tab", b"<htm", b"<!do", b"<?xm")):
        raise ErrbarError("it contains JSON, HTML or XML. Save it as CSV or as .xlsx.")
    else:
        source = CsvFile.from_path(path, options.encoding, options.separator)
        if options.separator is None and _is_single_column(source, expected):
            source = replace(source, separator="\x1f")
    rows = DataRows(source, expected, options.header, stack)
    names = tuple(rows.names.values())
    return TableReader(name, rows.header, names, rows.read_blocks, source.separator == ";")


def _is_single_column(file: CsvFile, expected: Collection[str]) -> bool:
    """Return whether the detected separator is a space in the only name, or a decimal comma."""
    rows = [row for row in file.read_head(HEAD_ROW_COUNT) if row]
    if len(rows) < 2:
        return False
    if len(expected) == 1 and file.separator.join(rows[0]).strip() in expected:
        return True
    return len(rows[0]) > 1 and all(len(row) == 1 for row in rows[1:]) and file.separator == " "
