"""Writes arrays to safetensors files a chunk at a time, and reads any rows of them back."""

import bisect
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from torch_tpu_embed._checkpoint import manifest
from torch_tpu_embed._checkpoint.folder import Folder
from torch_tpu_embed._checkpoint.manifest import DTYPES, NATIVE_DTYPES, Array, Chunk, File, Manifest, damaged

# A file is closed when the next chunk would take it past this size.
FILE_BYTES = 32 << 20
_MAX_CHUNKS_PER_FILE = 4096  # safetensors limits the size of its header

Progress = Callable[[int], object]  # takes a number of bytes done


class ChunkWriter:
    """The files of one rank."""

    def __init__(self, folder: Folder, data_folder: str, rank: int, progress: Progress) -> None:
        self._folder, self._data_folder, self._rank, self._progress = folder, data_folder, rank, progress
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self.files: dict[str, File] = {}
        self.chunks: list[tuple[int, Chunk]] = []  # with the numbers of their arrays

    @property
    def _name(self) -> str:
        return manifest.data_file(self._rank, len(self.files))

    def add(self, array: int, first: int, rows: Tensor) -> None:
        if not len(rows):
            return
        if self._waiting_bytes + rows.nbytes > FILE_BYTES or len(self._waiting) == _MAX_CHUNKS_PER_FILE:
            self.flush()
        own = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)  # safetensors refuses views
        is_native = manifest.dtype_name(rows.dtype) in NATIVE_DTYPES
        self._waiting[manifest.chunk_key(array, first)] = own if is_native else own.view(torch.uint8)
        self._waiting_bytes += rows.nbytes
        self.chunks.append((array, Chunk(self._name, first, len(rows))))

    def flush(self) -> None:
        if not self._waiting:
            return
        data = safetensors.torch.save(self._waiting)
        self._waiting = {}
        self._folder.write(f"{self._data_folder}/{self._name}", data)
        self.files[self._name] = File(len(data), hashlib.sha256(data).hexdigest())
        self._progress(self._waiting_bytes)
        self._waiting_bytes = 0


class _Piece(NamedTuple):
    """Rows `source` of a chunk, which are rows `target` of what was asked for."""

    chunk: Chunk
    source: range
    target: range


class ChunkReader:
    """Reads rows from the files that it has verified."""

    def __init__(self, folder: Folder, saved: Manifest, progress: Progress) -> None:
        self._folder, self._saved, self._progress = folder, saved, progress
        self._by_remainder: dict[tuple[int, int], list[Chunk]] = defaultdict(list)
        self._by_file: dict[str, list[tuple[int, Chunk]]] = defaultdict(list)
        self._offsets: dict[tuple[int, Chunk], int] = {}
        self._verified: set[str] = set()
        for number, array in enumerate(saved.arrays):
            for chunk in sorted(array.chunks, key=lambda chunk: chunk.first):
                self._by_remainder[number, chunk.first % array.stride].append(chunk)
                self._by_file[chunk.file].append((number, chunk))

    def _path(self, name: str) -> str:
        return f"{self._saved.folder}/{name}"

    def files_of(self, number: int, rows: range) -> set[str]:
        return {piece.chunk.file for piece in self._pieces(number, rows)}

    def verify(self, name: str) -> None:
        """Checks a file against the manifest, once, and notes where its chunks lie."""
        if name in self._verified:
            return
        where, expected = self._folder.describe(self._path(name)), self._saved.files[name]
        try:
            data = self._folder.read(self._path(name), expected.bytes)
        except FileNotFoundError as error:
            raise _removed(where) from error
        if hashlib.sha256(data).hexdigest() != expected.sha256:
            raise damaged(f"{where} does not match its checksum")
        body = 8 + int.from_bytes(data[:8], "little")
        try:
            header = json.loads(data[8:body])
            for number, chunk in self._by_file[name]:
                entry = header[manifest.chunk_key(number, chunk.first)]
                self._offsets[number, chunk] = body + _offset(
                    entry, self._saved.arrays[number], chunk, len(data) - body
                )
        except manifest.MALFORMED as error:
            raise damaged(f"{where} does not hold the chunks that the manifest lists") from error
        self._verified.add(name)
        self._progress(len(data))

    def _pieces(self, number: int, rows: range) -> Iterator[_Piece]:
        stride = self._saved.arrays[number].stride
        period = stride // math.gcd(stride, rows.step)  # after so many rows, their remainders repeat
        for phase in range(min(period, len(rows))):
            wanted, target = rows[phase::period], range(phase, len(rows), period)
            chunks = self._by_remainder[number, wanted[0] % stride]
            while wanted:
                chunk = chunks[bisect.bisect_right(chunks, wanted[0], key=lambda chunk: chunk.first) - 1]
                source = range((wanted[0] - chunk.first) // stride, chunk.rows, wanted.step // stride)[: len(wanted)]
                yield _Piece(chunk, source, target[: len(source)])
                wanted, target = wanted[len(source) :], target[len(source) :]

    def read(self, number: int, rows: range) -> Tensor:
        """Rows of an array as `[len(rows), width]`, whatever the stride that it was saved with."""
        array = self._saved.arrays[number]
        result = torch.empty(len(rows), array.width, dtype=DTYPES[array.dtype], device="cpu")
        for batch in _batches(self._pieces(number, rows), array.row_bytes):
            ranges = [self._byte_range(number, piece) for piece in batch]
            for piece, (name, start, stop), data in zip(batch, ranges, self._folder.read_ranges(ranges)):
                if isinstance(data, FileNotFoundError):
                    raise _removed(self._folder.describe(name)) from data
                if isinstance(data, Exception) or len(data) != stop - start:
                    cause = data if isinstance(data, Exception) else None
                    problem = repr(cause) if cause else "it has become shorter"
                    raise OSError(
                        f"{self._folder.describe(name)} could not be read a second time: {problem}"
                    ) from cause
                values = np.frombuffer(data, np.uint8).reshape(-1, array.row_bytes)[:: piece.source.step]
                result.view(torch.uint8).numpy()[piece.target.start :: piece.target.step][: len(values)] = values
        self._progress(result.nbytes)
        return result

    def _byte_range(self, number: int, piece: _Piece) -> tuple[str, int, int]:
        offset, size = self._offsets[number, piece.chunk], self._saved.arrays[number].row_bytes
        return self._path(piece.chunk.file), offset + piece.source[0] * size, offset + (piece.source[-1] + 1) * size


def _removed(where: str) -> OSError:
    return OSError(f"{where} was removed during the load, as by another save. Load again.")


def _offset(entry: dict, array: Array, chunk: Chunk, limit: int) -> int:
    """Where a chunk begins, from its entry in a safetensors header."""
    code, width = (NATIVE_DTYPES[array.dtype], array.width) if array.dtype in NATIVE_DTYPES else ("U8", array.row_bytes)
    start, stop = entry["data_offsets"]
    fits = manifest.is_count(start, stop) and stop <= limit and stop - start == chunk.rows * array.row_bytes
    if not fits or entry["dtype"] != code or entry["shape"] != [chunk.rows, width]:
        raise ValueError(f"Unexpected entry: {entry}")
    return start


def _batches(pieces: Iterator[_Piece], row_bytes: int) -> Iterator[list[_Piece]]:
    """Runs of pieces that are small enough to fetch at once."""
    batch: list[_Piece] = []
    total = 0
    for piece in pieces:
        size = (piece.source[-1] + 1 - piece.source[0]) * row_bytes
        if batch and total + size > FILE_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(piece)
        total += size
    if batch:
        yield batch


def size_problems(folder: Folder, saved: Manifest) -> dict[str, str]:
    """What is wrong with each file that is missing or has the wrong size, by its name."""
    found, problems = {name: entry.bytes for name, entry in folder.listing(saved.folder).items()}, {}
    for name, file in saved.files.items():
        if found.get(name) != file.bytes:
            problem = f"has {found[name]} bytes instead of {file.bytes}" if name in found else "is missing"
            problems[name] = f"{folder.describe(f'{saved.folder}/{name}')} {problem}"
    return problems


def size_problem(folder: Folder, saved: Manifest) -> str | None:
    """The first of `size_problems`, if there is any."""
    return next(iter(size_problems(folder, saved).values()), None)
