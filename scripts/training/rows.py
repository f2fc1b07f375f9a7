"""Streams of samples on the host."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

# Columns by name, with one sample per row. Integer columns are ids, and stay on the host. The others are float32.
Rows = dict[str, np.ndarray]
Block = Callable[[], Rows]  # samples that are read, but not yet parsed

ABSENT = -1  # the id that pads a bag or a batch
THREADS = min(os.cpu_count() or 1, 8)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_END: Any = object()


def count(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def take(rows: Rows, which: slice | np.ndarray) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def join(blocks: list[Rows]) -> Rows:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def pad(rows: Rows, size: int) -> Rows:
    """`rows`, filled up to `size` with samples that have no ids."""
    missing = size - count(rows)
    filler = {
        name: np.full((missing, *column.shape[1:]), ABSENT if column.dtype.kind == "i" else 0, column.dtype)
        for name, column in rows.items()
    }
    return join([rows, filler])


def in_batches(blocks: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same samples, `size` at a time however they were cut before. The last batch may be short."""
    held: list[Rows] = []
    for block in blocks:
        held.append(block)
        total = sum(map(count, held))
        if total >= size:
            rows, whole = join(held), total - total % size
            yield from (take(rows, slice(start, start + size)) for start in range(0, whole, size))
            held = [take(rows, slice(whole, None))]
    if sum(map(count, held)):
        yield join(held)


def split(blocks: Iterable[Rows], *, held_out: bool) -> Iterator[Rows]:
    """Every tenth sample, starting with the first, if `held_out`, and otherwise the other nine."""
    start = 0
    for block in blocks:
        stop = start + count(block)
        yield take(block, (np.arange(start, stop) % 10 == 0) == held_out)
        start = stop


def map_ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, working a few items ahead on other threads.

    An error in `items` or `function` is raised here, in its turn. `MpDeviceLoader` would end the epoch in silence.
    """

    def work(reading: Future[_Item]) -> Any:
        item = reading.result()
        return _END if item is _END else function(item)

    iterator = iter(items)
    reader, workers = ThreadPoolExecutor(1), ThreadPoolExecutor(THREADS)
    pending: deque[Future[_Result]] = deque()
    try:
        while True:
            while len(pending) <= THREADS:
                pending.append(workers.submit(work, reader.submit(next, iterator, _END)))
            if (result := pending.popleft().result()) is _END:
                return
            yield result
    finally:
        workers.shutdown(wait=False, cancel_futures=True)
        reader.shutdown(wait=False, cancel_futures=True)
