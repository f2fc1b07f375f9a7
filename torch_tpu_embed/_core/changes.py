"""Tells those who watch a table which of its rows have changed. A stack that nobody watches does nothing."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence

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
        self._lock = threading.Lock()
        self._arrays: list[np.ndarray] = []
        self._distinct_count = self._count = 0

    def add(self, ids: np.ndarray) -> None:
        with self._lock:
            if len(ids):
                self._arrays.append(ids.astype(np.int64))
                self._count += len(ids)
            if self._count > 2 * self._distinct_count + 4096:
                self._arrays = [ascending(self._arrays)]
                self._distinct_count = self._count = len(self._arrays[0])

    def take(self) -> np.ndarray:
        """The numbers, ascending. The set is then empty."""
        with self._lock:
            ids = ascending(self._arrays)
            self._arrays, self._distinct_count, self._count = [], 0, 0
        return ids


def ascending(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The distinct numbers of int64 arrays. Most ascend already, and a stable sort merges such runs."""
    ids = np.concatenate([np.empty(0, np.int64), *arrays])
    ids.sort(kind="stable")
    return ids[np.concatenate([[True], ids[1:] != ids[:-1]])] if len(ids) else ids


class Changes:
    """The watchers of one stack's tables. Each is an `IdSet` that gets the changed rows that this process holds."""

    def __init__(self, row_map: RowMap, exchange: Exchange, store: Store) -> None:
        self._row_map, self._exchange, self._store = row_map, exchange, store
        self._lock = threading.RLock()
        self._members: weakref.WeakKeyDictionary[IdSet, int] = weakref.WeakKeyDictionary()  # by watcher
        self._on_device: deque[Tensor] = deque()
        self._write_counts: dict[int, int] = {}  # by member, as the library's last write left them

    def watch(self, watcher: IdSet, member: int) -> None:
        with self._lock:
            self.catch_up()
            self._members[watcher] = member
            self._write_counts = self._count_writes()

    def writing(self, find_rows: FindRows) -> contextlib.AbstractContextManager[None]:
        """Wraps each of the library's writes. The rows count as changed even if it is cut short."""
        if self._members:
            return self._watched_write(find_rows())
        self._on_device.clear()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _watched_write(self, written: Sequence[LocalRows]) -> Iterator[None]:
        with self._lock:
            self._note_other_writes()
            for rows in written:
                if isinstance(rows, Tensor) and not rows.is_cpu:
                    self._on_device.append(rows)
                else:
                    self._note(rows)
            while len(self._on_device) > _STEPS_ON_DEVICE and not self._exchange.runtime.is_pending(self._on_device[0]):
                self._note(self._on_device.popleft())
            try:
                yield
            finally:
                self._write_counts = self._count_writes()

    def catch_up(self) -> None:
        """Tells the watchers all that has happened. It runs a step that is pending."""
        with self._lock:
            self._note_other_writes()
            self._exchange.runtime.sync_if_pending(self._on_device)
            while self._on_device:
                self._note(self._on_device.popleft())

    def hand_over(self, other: "Changes", *, keeps_values: bool) -> None:
        """Passes the watchers to the stack that the tables have moved to."""
        with self._lock:
            self.catch_up()
            for watcher, member in self._members.items():
                other.watch(watcher, member)
                if not keeps_values:
                    watcher.add(self.own_ids(member))

    def own_ids(self, member: int) -> np.ndarray:
        ranks = self._exchange.ranks
        return np.arange(ranks.rank, self._row_map.sizes[member], ranks.size)

    def _note(self, rows: LocalRows) -> None:
        exchange, array = self._exchange, rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        for part, own in enumerate(array.reshape(exchange.parts, array.size // exchange.parts)):
            for watcher, member in self._members.items():
                start, stop = self._row_map.member_rows(member)
                in_table = own[(own >= start) & (own < stop)].astype(np.int64) - start
                ids = in_table * exchange.shards + exchange.first_shard + part
                watcher.add(ids[ids < self._row_map.sizes[member]])

    def _count_writes(self) -> dict[int, int]:
        views = {member: self._store.view(member, WEIGHT) for member in self._members.values()}
        return {member: _torch_compat.write_count(view) for member, view in views.items() if view is not None}

    def _note_other_writes(self) -> None:
        """Users can write to a table that is an ordinary tensor. torch counts such writes, but not their rows."""
        counts = self._count_writes()
        for watcher, member in self._members.items():
            if counts.get(member) != self._write_counts.get(member):
                watcher.add(self.own_ids(member))
        self._write_counts = counts
