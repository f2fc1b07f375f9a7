"""A click log reads the same however it was saved, and a bad one names its file and line."""

import bz2
import gzip
import tracemalloc
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dlrm import click_log
from training.errors import UserError
from training.rows import count, join

from tests.scripts.support import HEADER, cells, clicks, text

ROWS = clicks(60)
CELLS = cells(ROWS)
CSV = text([HEADER, *CELLS])
TSV = text(CELLS, "\t")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(click_log, "BLOCK_CHARACTERS", 5000)
    monkeypatch.setattr(click_log, "BLOCK_ROWS", 25)


def read(*paths):
    return join(list(click_log.read([str(path) for path in paths])))


def assert_right(rows):
    np.testing.assert_array_equal(rows["label"], [row[0] for row in ROWS])
    np.testing.assert_array_equal(rows["counts"], [[value or 0 for value in row[1:14]] for row in ROWS])
    np.testing.assert_array_equal(rows["categories"], [[2**32 if v is None else v for v in row[14:]] for row in ROWS])
    assert [rows[name].dtype for name in ("label", "counts", "categories")] == [np.float32, np.float32, np.int64]


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FORMS = {
    "day_0": TSV,
    "day_0.gz": gzip.compress(TSV.encode()),
    "two members.GZ": gzip.compress(TSV[:999].encode()) + gzip.compress(TSV[999:].encode()),
    "log.csv.bz2": bz2.compress(CSV.encode()),
    "log [1]*.csv": CSV,
    "no header.csv": text(CELLS),
    "semicolons.csv": text([HEADER, *CELLS], ";"),
    "spaces.csv": text([HEADER, *CELLS], ", "),
    "windows.csv": "\ufeff" + text([HEADER, *CELLS], end="\r\n"),
    "windows.tsv": "\ufeff" + text(CELLS, "\t", "\r\n"),
    "no last line end.csv": CSV[:-1],
    "capitals.csv": CSV.upper(),
    "quotes.csv": text([[f'"{cell}"' for cell in row] for row in [HEADER, *CELLS]]),
    "empty rows.csv": "\n" + CSV.replace("\n", "\n\n  \n" + "," * 39 + "\n"),
    "title.csv": "Clics de l'été, export\n\n".encode("latin-1") + CSV.encode(),
    "reversed.csv": text([row[::-1] for row in [HEADER, *CELLS]]),
    "extra columns.csv": text([["", *HEADER, "note"], *([str(i), *row, '"a, b"'] for i, row in enumerate(CELLS))]),
    "trailing separator.tsv": text(CELLS, "\t", "\t\n"),
    "floats.csv": text([HEADER, *cells(ROWS, number="{:.1f}", missing="NaN")]),
    "exponents.tsv": text(cells(ROWS, number="{:.6e}", missing="\\N"), "\t"),
    "no leading zeros.csv": text([HEADER, *cells(ROWS, category="{:x}")]),
    "booleans.csv": text([HEADER, *([str(row[0] == "1"), *row[1:]] for row in CELLS)]),
    "from zero.csv": text([["click", *(f"int_{i}" for i in range(13)), *(f"cat_{i}" for i in range(26))], *CELLS]),
    "numbered.csv": text([[str(i) for i in range(40)], *CELLS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_text_reads_the_same_however_it_was_saved(tmp_path, name):
    assert_right(read(written(tmp_path / name, FORMS[name])))


def hexadecimal(values):
    return pa.array([None if value is None else f"{value:08x}" for value in values])


def floats(values):
    return pa.array([np.nan if value is None else float(value) for value in values])


def signed(values):
    return pa.array(values, pa.uint32()).view(pa.int32())


def decimals(values):
    return pa.array([None if value is None else Decimal(value) for value in values])


def parquet(path, label=pa.array, number=pa.array, category=hexadecimal, rows=ROWS, names=HEADER):
    makers = [label] + [number] * 13 + [category] * 26
    pq.write_table(pa.table([make(list(values)) for make, values in zip(makers, zip(*rows))], names), path)
    return path


@pytest.mark.parametrize(
    "types",
    [
        {},
        {"label": lambda values: pa.array(values).cast(pa.bool_()), "number": floats, "category": pa.array},
        {"label": floats, "number": decimals, "category": floats},
        {"number": lambda values: pa.array(values).cast(pa.string()), "category": signed},
        {"category": lambda values: hexadecimal(values).dictionary_encode()},
        {"category": lambda values: hexadecimal(values).cast(pa.large_binary())},
        {"names": [f"_c{i}" for i in range(40)]},
    ],
)
def test_parquet_reads_the_same_whatever_its_types(tmp_path, types):
    assert_right(read(parquet(tmp_path / "part-0", **types)))


def test_files_of_different_kinds_are_read_in_order(tmp_path):
    first = written(tmp_path / "z.tsv", text(CELLS[:7], "\t"))
    assert_right(read(first, parquet(tmp_path / "a.parquet", rows=ROWS[7:], number=floats)))


def with_cell(column, value):
    """The bad row is on line 44, in a later block, after a title, a header and a blank line."""
    row = [*CELLS[40][:column], value, *CELLS[40][column + 1 :]]
    return text([["Title"], HEADER, *CELLS[:3], [], *CELLS[3:40], row, *CELLS[41:]])


BAD = [
    (with_cell(0, "2"), "line 44: label is '2', but must be 0 or 1"),
    (with_cell(0, ""), "line 44: label is empty"),
    (with_cell(3, "many"), "line 44: I3 is 'many'"),
    (with_cell(3, "1.234"), "line 44: I3 is '1.234'"),
    (with_cell(3, "inf"), "line 44: I3 is 'inf'"),
    (with_cell(39, "5.00E+12"), "line 44: C26 is '5.00E+12'"),
    (with_cell(39, "123456789"), "line 44: C26 is '123456789'"),
    (with_cell(20, "a,b"), "line 44: expected 40 fields separated by ',', but found 41"),
    (with_cell(20, '"ab'), "line 44: a quote is not closed"),
    (with_cell(39, '"ab'), "line 44: a quote is not closed"),
    (with_cell(20, "a" * 200_000), "line 44: it is over 100,000 characters"),
    (with_cell(20, "é").encode("latin-1"), "line 44: C7 is"),
    (TSV[:-100], "line 60: expected 40 fields"),
    (TSV[100:], "line 1: "),
    ("x" + TSV, "line 1: "),
    (CSV + CSV, "line 62: label is 'label'"),
    (CSV.replace("C7,", "other,"), "line 1: there is no column C7"),
    (text([[*row, row[0]] for row in [HEADER, *CELLS]]), "['label', 'label'] all stand for label"),
    (text([row[1:] for row in CELLS], "\t"), "It has 39"),
    (CSV.encode("utf-16"), "UTF-8"),
    (gzip.compress(CSV.encode()), "if its name ends in .gz"),
    (b"PAR1 and no more", "cannot be read"),
    (text([HEADER]), "no rows of data"),
    ("", "no rows of data"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_file_names_the_place_and_the_cause(tmp_path, content, message):
    path = written(tmp_path / "log.csv", content)
    with pytest.raises(UserError) as error:
        read(path)
    assert str(error.value).startswith(str(path)) and message in str(error.value)


def test_a_cut_off_download_is_an_error(tmp_path):
    with pytest.raises(UserError, match="day_0.gz: the file cannot be read"):
        read(written(tmp_path / "day_0.gz", FORMS["day_0.gz"][:-500]))


@pytest.mark.parametrize(("column", "value"), [(0, 3), (5, 0.5), (39, 2**32)])
def test_a_bad_parquet_value_names_its_row(tmp_path, column, value):
    rows = [list(row) for row in ROWS]
    rows[52][column] = value
    with pytest.raises(UserError, match=f"log.parquet, row 53: {HEADER[column]} is {value},"):
        read(parquet(tmp_path / "log.parquet", category=pa.array, rows=rows))


def test_a_path_is_not_a_pattern_and_every_file_is_checked_first(tmp_path):
    good = written(tmp_path / "day_0", TSV)
    with pytest.raises(UserError, match="no such file"):
        click_log.check([str(good), str(tmp_path / "day_*")])
    with pytest.raises(UserError, match="not a regular file"):
        click_log.check([str(tmp_path)])


@pytest.mark.parametrize("kind", ["text", "parquet"])
def test_memory_holds_a_few_blocks_and_not_the_file(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(click_log, "BLOCK_CHARACTERS", 1 << 16)
    monkeypatch.setattr(click_log, "BLOCK_ROWS", 256)
    monkeypatch.setattr("training.rows.THREADS", 2)
    rows, path = clicks(4000), tmp_path / "log"
    if kind == "text":
        written(path, text(cells(rows), "\t") * 15)
    else:  # one row group, in small pages
        table = pa.concat_tables([pq.read_table(parquet(path, rows=rows))] * 15)
        pq.write_table(table, path, data_page_size=1 << 15, use_dictionary=False, compression="none")
    before, samples, peak = pa.total_allocated_bytes(), 0, 0
    tracemalloc.start()
    try:
        for block in click_log.read([str(path)]):
            samples += count(block)
            peak = max(peak, pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert samples == 60_000 and peak < path.stat().st_size / 3
