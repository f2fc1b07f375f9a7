"""`Shard`: the keys of one shard of a vocabulary, their rows, and the order in which they would leave."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from torch_tpu_embed._compiled.jit import Int32s, Int64s, OutInt64s, array, kernel
from torch_tpu_embed._compiled.memory import zeros
from torch_tpu_embed._compiled.parallel import in_task, parallel, task_count
from torch_tpu_embed._compiled.prefetch import prefetch
from torch_tpu_embed._keys.index import AHEAD, KEY, LEAST_KEYS, Buckets, Index, Records, add_keys, remove_keys
from torch_tpu_embed._keys.waiting import Waiting

# With KEY, these are the columns of a row's record. SEEN is when training last saw its key, or 0 if the row is free.
# The other two link the rows that have keys into a ring, ordered by SEEN and then by key. The last record closes it.
SEEN, OLDER, NEWER = 1, 2, 3
# Above these bits, OLDER may name a row that was a little newer, which a walk along the ring then loads ahead.
_LINK_BITS = 32
_LINK = (1 << _LINK_BITS) - 1

Flags = Annotated[np.ndarray, array(np.bool_, written=True)]


class Room(NamedTuple):
    """The rows that new keys can have."""

    free: np.ndarray
    victims: np.ndarray  # rows whose keys must leave

    @property
    def size(self) -> int:
        return len(self.free) + len(self.victims)


class Shard:
    """It takes 57 bytes for each row. Keys are distinct, ascending int64 arrays, and a missing row is -1.

    After a change that was cut short, only `keys_by_row` and `seen_by_row` can be trusted. `rebuild` derives the rest.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size, self.waiting = capacity, 0, Waiting()
        self._records = zeros((capacity + 1, 4), np.int64)
        self._records[capacity, OLDER:] = capacity
        self._index = Index(self._records)
        self._is_spared = np.zeros(capacity + 1, bool)  # all False, except inside `_find_room`
        # The free rows are the holes, which ascend, and all from `_first_unused` on. The lowest is used first.
        self._holes, self._first_unused = np.empty(0, np.int32), 0

    @classmethod
    def holding(cls, keys: np.ndarray, seen: np.ndarray, waiting: np.ndarray) -> "Shard":
        """The inverse of `keys_by_row`, `seen_by_row` and `waiting.export`."""
        shard, rows = cls(len(keys)), np.flatnonzero(seen)
        shard.keys_by_row[rows], shard.seen_by_row[rows] = keys[rows], seen[rows]
        shard._first_unused, shard.waiting = int(rows[-1]) + 1 if len(rows) else 0, Waiting(waiting)
        shard._link()
        return shard

    def rebuild(self, freed_rows: np.ndarray) -> None:
        """Frees some rows, and mends whatever a change has left half done. It scans the shard, and can be repeated."""
        self.seen_by_row[freed_rows] = 0
        self._index, self.waiting = Index(self._records), Waiting(self.waiting.export())
        self._link()

    def _link(self) -> None:
        """Fills an empty index, the ring and the list of holes from the rows that have keys."""
        records, rows = self._records, np.flatnonzero(self.seen_by_row)
        keys, seen = self.keys_by_row[rows], self.seen_by_row[rows]
        self.size, self._holes = len(rows), np.flatnonzero(self.seen_by_row[: self._first_unused] == 0).astype(np.int32)
        self._index.add(keys, rows)
        ring = np.append(rows[np.lexsort((keys, seen))], self.capacity)
        records[ring, OLDER], records[ring, NEWER] = np.roll(ring, 1), np.roll(ring, -1)

    @property
    def keys_by_row(self) -> np.ndarray:
        """A view. A free row has 0, or the key that it last had."""
        return self._records[:-1, KEY]

    @property
    def seen_by_row(self) -> np.ndarray:
        """A view. A free row has 0."""
        return self._records[:-1, SEEN]

    def free_rows(self) -> tuple[int, np.ndarray]:
        """The row from which on all are free, and a view of the free rows below it."""
        return self._first_unused, self._holes

    def find(self, keys: np.ndarray) -> np.ndarray:
        return self._index.find(keys)

    def find_room(self, wanted: int, spared: Sequence[np.ndarray], seen_until: int) -> Room:
        """Up to `wanted` rows: free ones, and then the oldest of those last seen at `seen_until` or earlier.

        It passes over the rows in `spared`, and changes nothing.
        """
        if not wanted or (not len(self._holes) and self._first_unused + wanted <= self.capacity):
            spared = []  # No row that was ever used is needed.
        rows = np.empty(wanted, np.int64)
        free, count = _find_room(
            self._records,
            self._holes,
            self._first_unused,
            self._is_spared,
            np.concatenate([rows[:0], *spared]),
            seen_until,
            rows,
        )
        return Room(rows[:free], rows[free:count])

    def admit(self, keys: np.ndarray, room: Room, seen_rows: np.ndarray, now: int) -> None:
        """Gives new keys the rows of `room`, in order.

        `seen_rows` become the newest, in their order. They include the new keys' rows.
        """
        evicted, index = np.empty(len(room.victims), np.int64), self._index
        _read_keys(self._records, room.victims, evicted)
        rows = np.concatenate(room)
        assert len(rows) == len(keys)
        if reused := int(np.searchsorted(room.free, self._first_unused)):
            passed = int(np.searchsorted(self._holes, np.int32(room.free[reused - 1]), "right"))
            skipped = np.setdiff1d(self._holes[:passed], room.free[:reused], assume_unique=True)
            self._holes = self._holes[reused:]
            self._holes[: len(skipped)] = skipped
        self._first_unused += len(room.free) - reused
        self.size += len(room.free)
        tasks = min(task_count(len(keys), LEAST_KEYS), 2)
        _admit(tasks, index.buckets, index.salt, self._records, evicted, room.victims, keys, rows, seen_rows, now)

    def forget(self, rows: np.ndarray) -> None:
        """Frees distinct rows that have keys."""
        self._index.remove(self.keys_by_row[rows], rows)
        _free(self._records, rows)
        self.size -= len(rows)
        holes = np.sort(rows).astype(np.int32)
        self._holes = np.insert(self._holes, np.searchsorted(self._holes, holes), holes)


@kernel
def _find_room(
    records: Records,
    holes: Int32s,
    first_unused: int,
    is_spared: Flags,
    spared: Int64s,
    seen_until: int,
    rows: OutInt64s,
) -> tuple[int, int]:
    """Fills `rows` as far as it can. It returns how many of them are free, and how many it has found in all."""
    end, count = len(records) - 1, 0
    for row in spared:
        is_spared[row] = True
    for hole in holes:
        if count == len(rows):
            break
        rows[count] = hole
        count += not is_spared[hole]
    for row in range(first_unused, min(first_unused + len(rows) - count, end)):
        rows[count] = row
        count += 1
    free, row = count, records[end, NEWER]
    for _ in range(end):
        if count == len(rows) or row == end or records[row, SEEN] > seen_until:
            break
        prefetch(records, records[row, OLDER] >> _LINK_BITS)
        rows[count] = row
        count += not is_spared[row]
        row = records[row, NEWER]
    for row in spared:
        is_spared[row] = False
    return free, count


@in_task
def _unlink(records: np.ndarray, rows: np.ndarray) -> None:
    """Takes out of the ring those of the rows that are in it. -1 is the record that closes it, whose SEEN is 0."""
    for turn in range(len(rows)):
        prefetch(records, max(rows[min(turn + 2 * AHEAD, len(rows) - 1)], 0))
        soon = rows[min(turn + AHEAD, len(rows) - 1)]
        prefetch(records, records[soon, OLDER] & _LINK)
        prefetch(records, records[soon, NEWER])
        row = rows[turn]
        if records[row, SEEN]:
            older, newer = records[row, OLDER] & _LINK, records[row, NEWER]
            records[older, NEWER], records[newer, OLDER], records[row, SEEN] = newer, older, 0


@kernel
def _free(records: Records, rows: Int64s) -> None:
    _unlink(records, rows)


@kernel
def _read_keys(records: Records, rows: Int64s, keys: OutInt64s) -> None:
    for turn in range(len(rows)):
        keys[turn] = records[rows[turn], KEY]


@parallel
def _admit(
    task: int,
    tasks: int,
    buckets: Buckets,
    salt: int,
    records: Records,
    evicted: Int64s,
    victims: Int64s,
    keys: Int64s,
    rows: Int64s,
    seen_rows: Int64s,
    now: int,
) -> None:
    """One task changes the index, and another the ring."""
    if task == 0:
        remove_keys(buckets, salt, evicted, victims)
        add_keys(buckets, salt, keys, rows)
    if task != tasks - 1:
        return
    _unlink(records, seen_rows)
    for turn in range(len(keys)):
        records[rows[turn], KEY] = keys[turn]
    end = len(records) - 1
    newest = records[end, OLDER]
    for turn in range(len(seen_rows)):
        row, later = seen_rows[turn], max(seen_rows[min(turn + 2 * AHEAD, len(seen_rows) - 1)], 0)
        if row >= 0:
            prefetch(records, later)
            records[newest, NEWER], records[row, OLDER], records[row, SEEN] = row, newest | later << _LINK_BITS, now
            newest = row
    records[newest, NEWER], records[end, OLDER] = end, newest
