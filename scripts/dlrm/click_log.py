"""Streams Criteo click logs from delimited text, compressed or not, and from Parquet."""

import csv
import functools
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from training.errors import UserError
from training.ranks import ALONE, Ranks
from training.rows import Block, Rows

from dlrm import columns

BLOCK_CHARACTERS = 1 << 21
BLOCK_ROWS = 1 << 13
MAX_LINE = 100_000  # characters
MAX_TITLE_LINES = 100

_SEPARATORS = "\t,;|"
_BLANK = _SEPARATORS + ' "'
_LABEL = re.compile(r"[01](\.0*)?(e\+?0+)?|true|false", re.IGNORECASE)
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}

_Line = tuple[int, str]  # with its number in the file


class _Layout(NamedTuple):
    separator: str
    fields: int
    places: list[int]  # of `columns.NAMES` among the fields


def check(paths: Sequence[str]) -> None:
    """Reads the start of every file, so that a wrong last one does not wait for its turn to fail."""
    for path in paths:
        next(_blocks(Path(path)))()


def read(paths: Sequence[str], ranks: Ranks = ALONE) -> Iterator[Rows]:
    """The samples of all files in order: a `label`, 13 `counts` and 26 `categories` each."""
    return ranks.read(chain.from_iterable(_blocks(Path(path)) for path in paths))


def _blocks(path: Path) -> Iterator[Block]:
    try:
        if not path.is_file():
            problem = "this is not a regular file" if path.exists() else "there is no such file"
            raise UserError(f"{path}: {problem}. Name each file of the click log.")
        with path.open("rb") as file:
            is_parquet = file.peek(4).startswith(b"PAR1")
            blocks = (_parquet_blocks if is_parquet else _text_blocks)(file, path)
            if (first := next(blocks, None)) is None:
                raise UserError(f"{path}: the file has no rows of data.")
            yield first
            yield from blocks
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path}: the file cannot be read: {error}") from error


def _parquet_blocks(file: io.BufferedReader, path: Path) -> Iterator[Block]:
    # Unbuffered, it would hold a whole row group, which may be the whole file.
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)
    header = parquet.schema_arrow.names
    if (places := columns.locate(header, str(path))) is None:
        raise UserError(f"{path}: the columns start with {header[:5]}, but a click log has {columns.EXPECTED}.")
    names, start = [header[place] for place in places], 1
    for batch in parquet.iter_batches(BLOCK_ROWS, columns=names, use_threads=False):
        yield functools.partial(_parse_batch, batch.select(names), start, path)
        start += len(batch)


def _parse_batch(batch: pa.RecordBatch, start: int, path: Path) -> Rows:
    return columns.convert(batch.columns, lambda row: f"{path}, row {start + row}")


def _text_blocks(file: io.BufferedReader, path: Path) -> Iterator[Block]:
    stream = pa.input_stream(file, compression=_COMPRESSIONS.get(path.suffix.lower()))
    # A byte that is not UTF-8 matters only in a column that is used, where it is reported with its line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
        layout = None
        for lines in _lines(text, path):
            if layout is None:
                layout, lines = _find_layout(lines, path)
            if lines:
                yield functools.partial(_parse_lines, lines, layout, path)


def _lines(text: io.TextIOWrapper, path: Path) -> Iterator[list[_Line]]:
    """Blocks of the lines that are not blank. pyarrow's own streaming reader loses their numbers."""
    start = 1
    while block := text.read(BLOCK_CHARACTERS) + text.readline(MAX_LINE + 1):
        lines = block.removesuffix("\n").split("\n")
        if len(longest := max(lines, key=len)) > MAX_LINE:
            raise UserError(f"{path}, line {start + lines.index(longest)}: it is over {MAX_LINE:,} characters long.")
        if filled := [(number, line) for number, line in enumerate(lines, start) if line.strip(_BLANK)]:
            yield filled
        start += len(lines)


def _fields(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "\ufffd")], delimiter=separator, skipinitialspace=True))


def _find_layout(lines: list[_Line], path: Path) -> tuple[_Layout, list[_Line]]:
    """The layout of a file that starts with `lines`, and those of them that are data."""
    width = len(columns.NAMES)
    for index, (number, line) in enumerate(lines[: MAX_TITLE_LINES + 1]):
        separator = max(_SEPARATORS, key=line.count)
        fields = _fields(line, separator)
        if places := columns.locate(fields, f"{path}, line {number}"):
            return _Layout(separator, len(fields), places), lines[index + 1 :]
        if _LABEL.fullmatch(fields[0].strip()) and len(fields) >= width and not "".join(fields[width:]).strip():
            if index == 0:
                return _Layout(separator, len(fields), list(range(width))), lines
            break  # With no header, a title cannot be told from a damaged row.
    number, line = lines[0]
    raise UserError(
        f"{path}, line {number}: {line[:40]!r} starts neither a header that names {columns.EXPECTED}, nor a row of "
        f"those {width} fields. It has {len(_fields(line, max(_SEPARATORS, key=line.count)))}. The file must be "
        f"Parquet, or UTF-8 text, which may be compressed if its name ends in {' or '.join(_COMPRESSIONS)}."
    )


def _parse_lines(lines: list[_Line], layout: _Layout, path: Path) -> Rows:
    try:
        table = _split(lines, layout)
    except pa.ArrowInvalid:
        table = None
    if table is None or len(table) != len(lines):
        raise _ragged(lines, layout, path)
    return columns.convert(table.columns, lambda row: f"{path}, line {lines[row][0]}")


def _split(lines: list[_Line], layout: _Layout) -> pa.Table:
    data = "\n".join(line for _, line in lines).encode() + b"\n"
    names = [str(place) for place in range(layout.fields)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=layout.separator),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), include_columns=[names[place] for place in layout.places]
        ),
    )


def _ragged(lines: list[_Line], layout: _Layout, path: Path) -> UserError:
    """The error for the first of `lines` that is not one whole row."""
    for number, line in lines:
        fields = next(csv.reader([line.replace("\0", "\ufffd") + "\n"], delimiter=layout.separator))
        if fields[-1].endswith("\n"):
            return UserError(f"{path}, line {number}: a quote is not closed. Each row must be on one line.")
        if len(fields) != layout.fields:
            return UserError(
                f"{path}, line {number}: expected {layout.fields} fields separated by {layout.separator!r}, "
                f"but found {len(fields)}."
            )
    return UserError(f"{path}, lines {lines[0][0]} to {lines[-1][0]}: not every line is one row.")
