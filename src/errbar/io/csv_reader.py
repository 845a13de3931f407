"""Reading of delimited text files, with detection of their encoding and dialect."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import IO, Any, Self

import chardet
import clevercsv
import pandas as pd
import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from errbar.errors import ErrbarError
from errbar.io.cell_types import is_blank
from errbar.utils.limits import LIMITS, check_limit

ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1250 cp1251 cp932 gb18030"
SAMPLE_BYTE_COUNT = 1 << 16
BLOCK_CHARACTER_COUNT = 1 << 22
BLOCK_CELL_COUNT = 1 << 21

_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ALIGNED_NUMBERS = re.compile(r"[\d.?] {2,}[-+\d.?]")
# Dialect detection takes quadratic time in a cell's length, so its sample has truncated cells.
_LONG_RUN = re.compile(r"""([^,;\t|"' ]{40})[^,;\t|"' ]+|(  ) +""")
# A word with a non-ASCII byte; GB 18030's four-byte characters contain digits.
_NON_ASCII_WORD = rb"(?<![A-Za-z])[A-Za-z]*+(?=[\x80-\xff])(?:(?:[\x81-\xfe]\d){2}|[@-\xff])+"
_TOKEN = re.compile(r'(?:"[^"]*"|\S)+')


@dataclass(frozen=True)
class CsvFile:
    """A delimited text file and its dialect. Implements `data_rows.Source`.

    Attributes:
        path: The file, which may be compressed.
        encoding: The name of its text encoding.
        separator: The character between cells; " " means any run of whitespace. Default: ",".
        quote: The quote character. Default: the double quote.
        escape: The escape character. Default: None.
        skip_initial_space: Whether a space precedes an opening quote. Default: False.
    """

    path: Path
    encoding: str
    separator: str = ","
    quote: str = '"'
    escape: str | None = None
    skip_initial_space: bool = False

    @classmethod
    def from_path(cls, path: Path, encoding: str | None, separator: str | None) -> Self:
        """Detect the dialect of `path`, and its `encoding` and `separator` if they are None."""
        encoding = encoding or _detect_encoding(path)
        with _open_text(path, encoding) as file:
            lines = _sample_lines(file)
        # In space-aligned columns, a run of any length is one separator.
        if 2 * sum(bool(_ALIGNED_NUMBERS.search(line)) for line in lines) > len(lines):
            lines = [" ".join(line.split()) for line in lines]
        sample = "\n".join(lines).replace("\0", "")
        candidates = [separator] if separator else [",", ";", "\t", "|", " "]
        dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
        if not separator:
            separator = (dialect.delimiter or ",") if dialect else _resolve_tie(lines, candidates)
        has_apostrophes = dialect and dialect.quotechar == "'" and '"' not in sample
        quote = "'" if has_apostrophes and not any(line.count("'") % 2 for line in lines) else '"'
        escape = "\\" if dialect and dialect.escapechar == "\\" and f"\\{quote}" in sample else None
        quoted_cell = rf"(?m)(?:^|(?<={re.escape(separator)})){quote}(?:[^{quote}]|{quote * 2})*+."
        skip_initial_space = f"{separator} {quote}" in re.sub(quoted_cell, "_", sample)
        return cls(path, encoding, separator, quote, escape, skip_initial_space)

    def read_head(self, row_count: int) -> list[list[str]]:
        """Return the first `row_count` rows, or as few as 20 if they exceed 50,000 cells."""
        records, cell_count = [], 0
        with _open_text(self.path, self.encoding) as file:
            lines = self._normalize_spaces(_read_lines(file))
            for record in islice(self._parse_records(lines), row_count):
                check_limit("columns", len(record), "it")
                records.append(record)
                cell_count += len(record)
                if cell_count > 50_000 and len(records) >= 20:
                    break
        return records

    def read_grids(self, start: int, width: int) -> Generator[pd.DataFrame]:
        """Yield blocks of text from row index `start`. The absent cells of a short row are null."""
        block_size = max(BLOCK_CHARACTER_COUNT, width << 14)
        with _open_text(self.path, self.encoding) as file:
            remainder = self._normalize_spaces(_read_lines(file))
            row = 1 + sum(1 for _ in islice(self._parse_records(remainder), start))
            while lines := list(self._normalize_spaces(_read_block(file, block_size))):
                ragged_tables = self._parse_ragged(lines, remainder, row, width)
                for table in self._parse_uniform(lines) or ragged_tables:
                    grid = table.to_pandas().set_axis(range(table.num_columns), axis=1)
                    yield grid.set_axis(range(row, row + len(grid)))
                    row += len(grid)

    def _normalize_spaces(self, lines: Iterable[str]) -> Iterable[str]:
        if self.separator != " ":
            return lines
        return (" ".join(_TOKEN.findall(x) if '"' in x else x.split()) + "\n" for x in lines)

    def _parse_records(self, lines: Iterable[str], row: int = 1) -> Iterator[list[str]]:
        """Yield the records of `lines`. `row` is the number of the first, for error messages."""
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            escapechar=self.escape,
            skipinitialspace=self.skip_initial_space,
        )
        line_count = 0
        try:
            for record in reader:
                if reader.line_num > line_count + 1 and self._has_unclosed_quote(record):
                    raise ErrbarError(f"row {row} opens a quote that it does not close.")
                line_count, row = reader.line_num, row + 1
                yield record
        except csv.Error:
            raise ErrbarError(
                f"row {row} opens a quote that it does not close, or has a cell of over "
                f"{csv.field_size_limit():,} characters."
            ) from None

    def _has_unclosed_quote(self, record: list[str]) -> bool:
        """Return whether a cell of `record` contains lines with a full row's separator count."""
        for cell in record:
            counts = [line.count(self.separator) for line in cell.strip().splitlines()[1:]]
            if counts and min(counts[:-1] or counts) >= max(len(record) - 1, 1):
                return True
        return False

    def _parse_uniform(self, lines: list[str]) -> list[pa.Table]:
        """Return one table if each line is a full row, else none. Arrow is ten times faster."""
        if self.skip_initial_space or lines[-1].count(self.quote) % 2:
            return []
        width = len(next(self._parse_records(lines[:1])))
        check_limit("columns", width, "it")
        if width <= 1 and not all(map(str.strip, lines)):
            return []  # Arrow does not distinguish an empty line from a quoted empty cell.
        block, names = "".join(lines).encode(), [str(index) for index in range(width or 1)]
        read = ReadOptions(use_threads=False, block_size=len(block) + 16, column_names=names)
        parse = ParseOptions(delimiter=self.separator, quote_char=self.quote)
        parse.escape_char, parse.ignore_empty_lines = self.escape or False, False
        types = dict.fromkeys(names, pa.large_string())
        convert = ConvertOptions(check_utf8=False, column_types=types)
        with suppress(pa.ArrowInvalid):
            table = read_csv(pa.BufferReader(block), read, parse, convert)
            return [table] if table.num_rows == len(lines) else []
        return []

    def _parse_ragged(
        self, lines: list[str], remainder: Iterable[str], row: int, width: int
    ) -> Iterator[pa.Table]:
        """Parse rows of any length and multi-line cells; the last may continue in `remainder`."""
        lines.reverse()
        unread_lines, records = (lines.pop() for _ in range(len(lines))), []
        for record in self._parse_records(chain(unread_lines, remainder), row):
            if len(record) > width:  # One surplus cell suffices to reject the row.
                record[width:] = islice(filterfalse(is_blank, record[width:]), 1)
            records.append(record)
            if not lines or width * len(records) > BLOCK_CELL_COUNT:
                lists = pa.array(records, pa.list_(pa.large_string()))
                starts, ends = lists.offsets.to_numpy()[:-1], lists.offsets.to_numpy()[1:]
                indices = (pa.array(starts + j, mask=starts + j >= ends) for j in range(width + 1))
                yield pa.table({str(j): lists.values.take(i) for j, i in enumerate(indices)})
                records = []
            if not lines:
                return


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ErrbarError(f"it is corrupt ({error}).") from None


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding, newline="")
    except UnicodeError:
        raise ErrbarError(f"it is not {encoding}. Save it as UTF-8, or set `encoding`.") from None


def _detect_encoding(path: Path) -> str:
    """Run chardet on the distinct non-ASCII words of the first block that has any.

    chardet's models are of prose, so a table's digits and repeated cells would outweigh its text.
    A block with NUL bytes (UTF-16, UTF-32 or binary) has no byte-level words, and is used whole.
    """
    with _open_bytes(path) as file:
        blocks = iter(lambda: file.read(SAMPLE_BYTE_COUNT) + file.readline(SAMPLE_BYTE_COUNT), b"")
        sample = next((block for block in blocks if b"\0" in block or not block.isascii()), b"")
    if b"\0" not in sample:
        sample = b" ".join(dict.fromkeys(re.findall(_NON_ASCII_WORD, sample)))
        # chardet takes the unit m³ for Polish "mł", which ends no word; m² has no such reading.
        sample = re.sub(rb"(?<=m)\xb3(?![a-z\x80-\xff])", b"\xb2", sample)
    if encoding := chardet.detect(sample, include_encodings=ENCODINGS.split())["encoding"]:
        return encoding
    raise ErrbarError("it is not a text table, a workbook or a Parquet file.")


def _resolve_tie(lines: list[str], candidates: list[str]) -> str:
    """Return the only separator in `candidates` that splits `lines` into rows of equal length."""
    consistent = []
    for separator in candidates:
        with suppress(csv.Error):
            lengths = set(map(len, csv.reader(lines, delimiter=separator)))
            if len(lengths) == 1 and lengths != {1}:
                consistent.append(separator)
    if len(consistent) != 1:
        raise ErrbarError("its separator is ambiguous. Set `separator`.")
    return consistent[0]


def _read_lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(LIMITS["characters"] + 1):
        if len(line) > LIMITS["characters"]:
            raise ErrbarError(f"a line exceeds the limit of {LIMITS['characters']:,} characters.")
        yield line.lstrip("\ufeff").rstrip("\x1a")


def _read_block(file: IO[str], character_count: int) -> list[str]:
    # Concatenated files each have a byte order mark.
    text = file.read(character_count).replace("\ufeff", "") + next(_read_lines(file), "")
    return io.StringIO(text.rstrip("\x1a"), newline="").readlines()


def _sample_lines(file: IO[str]) -> list[str]:
    """Return up to 100 truncated lines that are neither blank nor comments."""
    lines, character_count = [], 0
    for line in islice(_read_lines(file), 10_000):
        if line.strip() and not line.startswith("# "):
            lines.append(_LONG_RUN.sub(r"\1\2", line.strip("\r\n")))
            character_count += len(line)
        if len(lines) == 100 or (character_count > SAMPLE_BYTE_COUNT and len(lines) > 4):
            break
    if not lines:
        raise ErrbarError("it is empty.")
    # Long lines are truncated after the same number of separators, so that they stay comparable.
    prefix = re.compile(r"(?:[^;\t|,]{0,200}[;\t|,]){200}|.{0,20000}")
    return [prefix.match(line)[0] for line in lines]  # type: ignore[index]
