"""Tells those who watch a table which of its rows have changed. A stack that nobody watches does nothing."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.store import Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import RowMap
from torch_tpu_embed._rules import WEIGHT

# The rows of so many steps stay on a lazy device. Fetching the latest would wait for its graph, or even run it.
_STEPS_ON_DEVICE = 4

LocalRows = np.ndarray | Tensor  # an equal run for each part, padded with NO_ROW
FindRows = Callable[[], Sequence[LocalRows]]


class IdSet:
    """A set of int64 numbers. Adding to it costs what is added, on average, and it takes about 16 bytes for each."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._distinct_count = self._count = 0

    def add(self, ids: np.ndarray) -> None:
        if len(ids):
            self._arrays.append(ids.astype(np.int64))
            self._count += len(ids)
        if self._count > 2 * self._distinct_count + 4096:
            self._arrays = [self.ascending()]
            self._distinct_count = self._count = len(self._arrays[0])

    def ascending(self) -> np.ndarray:
        return ascending(self._arrays)

    def clear(self) -> None:
        self._arrays, self._distinct_count, self._count = [], 0, 0


class Watcher(IdSet):
    """The changed rows of one table of a stack, as far as this process holds them."""

    def __init__(self, member: int) -> None:
        super().__init__()
        self.member = member
        self.write_count: int | None = None  # torch's count for the weights, as the library's last write left it


def ascending(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The distinct numbers of int64 arrays. Most ascend already, and a stable sort merges such runs."""
    ids = np.concatenate([np.empty(0, np.int64), *arrays])
    ids.sort(kind="stable")
    return ids[np.concatenate([[True], ids[1:] != ids[:-1]])] if len(ids) else ids


class Changes:
    """The watchers of one stack's tables. Use it under the module's `TableLock`."""

    def __init__(self, row_map: RowMap, exchange: Exchange, store: Store) -> None:
        self._row_map, self._exchange, self._store = row_map, exchange, store
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._on_device: deque[Tensor] = deque()
        self.write_counts = [0] * len(row_map.sizes)  # how often the library has written to each table

    def watch(self, watcher: Watcher) -> None:
        self._fetch_from_device()
        watcher.write_count = self._write_count(watcher.member)
        self._watchers.add(watcher)

    def writing(self, members: Collection[int], find_rows: FindRows) -> contextlib.AbstractContextManager[None]:
        """Wraps each of the library's writes to some tables. The rows count as changed even if it is cut short."""
        for member in members:
            self.write_counts[member] += 1
        if self._watchers:
            return self._watched_write([one for one in self._watchers if one.member in members], find_rows())
        self._on_device.clear()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _watched_write(self, watchers: Sequence[Watcher], written: Sequence[LocalRows]) -> Iterator[None]:
        for watcher in watchers:
            self._note_other_writes(watcher)
        for rows in written:
            if isinstance(rows, Tensor) and not rows.is_cpu:
                self._on_device.append(rows)
            else:
                self._note(rows, watchers)
        while len(self._on_device) > _STEPS_ON_DEVICE and not self._exchange.runtime.is_pending(self._on_device[0]):
            self._fetch_oldest()
        yield
        for watcher in watchers:
            watcher.write_count = self._write_count(watcher.member)

    def catch_up(self, watcher: Watcher) -> None:
        """Tells a watcher all that has happened. It runs a step that is pending."""
        self._note_other_writes(watcher)
        self._fetch_from_device()

    def hand_over(self, other: "Changes", *, keeps_values: bool) -> None:
        """Passes the watchers to the stack that the tables have moved to."""
        for watcher in self._watchers:
            self.catch_up(watcher)
            other.watch(watcher)
            if not keeps_values:
                watcher.add(self._own_ids(watcher.member))

    def _own_ids(self, member: int) -> np.ndarray:
        ranks = self._exchange.ranks
        return np.arange(ranks.rank, self._row_map.sizes[member], ranks.size)

    def _fetch_from_device(self) -> None:
        self._exchange.runtime.sync_if_pending(self._on_device)
        while self._on_device:
            self._fetch_oldest()

    def _fetch_oldest(self) -> None:
        self._note(self._on_device[0], list(self._watchers))
        self._on_device.popleft()  # only now, so that an interruption loses nothing

    def _note(self, rows: LocalRows, watchers: Sequence[Watcher]) -> None:
        exchange, array = self._exchange, rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        for part, unsorted in enumerate(array.reshape(exchange.parts, array.size // exchange.parts)):
            own = np.sort(unsorted.astype(np.int64), kind="stable")
            for watcher in watchers:
                start, stop = self._row_map.member_rows(watcher.member)
                in_table = own[slice(*own.searchsorted([start, stop]))] - start
                ids = in_table * exchange.shards + exchange.first_shard + part
                watcher.add(ids[ids < self._row_map.sizes[watcher.member]])

    def _write_count(self, member: int) -> int | None:
        view = self._store.view(member, WEIGHT)
        return None if view is None else _torch_compat.write_count(view)

    def _note_other_writes(self, watcher: Watcher) -> None:
        """Users can write to a table that is an ordinary tensor. torch counts such writes, but not their rows."""
        if (count := self._write_count(watcher.member)) != watcher.write_count:
            watcher.add(self._own_ids(watcher.member))
            watcher.write_count = count
