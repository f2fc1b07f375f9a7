"""What is saved of a vocabulary, and how that is laid out again for any capacity and sharding."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._inputs.key_batch import query_of
from torch_tpu_embed._keys.hashing import shard_of


class KeyState(NamedTuple):
    """All of a vocabulary, as int64 arrays. It does not say how it was sharded."""

    keys: np.ndarray  # [capacity] by row, with 0 in a free row
    last_seen: np.ndarray  # [capacity] the clock when training last saw each key, or 0 in a free row
    waiting: np.ndarray  # [n, 3] ascending keys with no row, their counts, and 1 for those that would be forgotten last
    seed: np.ndarray  # []
    clock: np.ndarray  # []


class Block(NamedTuple):
    """Some rows of a saved vocabulary."""

    rows: range
    keys: np.ndarray
    last_seen: np.ndarray


class InvalidState(ValueError):
    """No vocabulary can have had this state."""


def own_waiting(key_map: KeyMap) -> np.ndarray:
    return _by_key(np.concatenate([shard.waiting.export() for shard in key_map.shards]))


def _by_key(waiting: np.ndarray) -> np.ndarray:
    ordered = np.empty_like(waiting)
    ordered[query_of(waiting[:, 0])[1]] = waiting
    return ordered


def export(key_map: KeyMap) -> KeyState:
    """A copy of the whole state. Every rank must call."""
    by_rank = key_map.gather(np.stack(key_map.own_keys(), 1))
    waiting = _by_key(np.concatenate(key_map.gather(own_waiting(key_map))))
    seed, clock = np.array(key_map.seed, np.int64), np.array(key_map.clock, np.int64)
    keys, last_seen = np.empty(key_map.capacity, np.int64), np.empty(key_map.capacity, np.int64)
    for rank, own in enumerate(by_rank):
        keys[rank :: len(by_rank)], last_seen[rank :: len(by_rank)] = own.T
    return KeyState(keys, last_seen, waiting, seed, clock)


class Reload:
    """A saved vocabulary, checked and laid out for the shards of `key_map`, which only `apply` changes.

    Attributes:
        in_place: Whether every key keeps the row that it was saved in.
        sources: For each of `key_map.own_rows`, the saved row that its values come from, or -1 if it is free.
            Within a shard they ascend.
        evicted_count: How many keys do not fit, over all shards.
    """

    def __init__(
        self,
        key_map: KeyMap,
        blocks: Iterable[Block],
        waiting: Iterable[np.ndarray],
        seed: int,
        clock: int,
        *,
        in_place: bool,
    ) -> None:
        """`blocks` ascend, and cover all saved rows, or if `in_place` at least `key_map.own_rows`."""
        from torch_tpu_embed._keys.shard import Shard

        _require(0 <= seed < 2**63 and 0 <= clock < 2**62, "its seed or its clock is out of range")
        self.key_map, self.in_place, self._seed, self._clock = key_map, in_place, seed, clock
        self._counts = np.zeros(key_map.sharding.shards, np.int64)
        own = np.concatenate([np.empty((0, 4), np.int64), *map(self._own_keys, blocks)])
        counted = np.concatenate([np.empty((0, 3), np.int64), *map(self._own_waiting, waiting)])
        _require_distinct(np.concatenate([own[:, 0], counted[:, 0]]))
        self.evicted_count = self._count_overflow()
        self.sources, self._shards = np.full(len(key_map.own_rows), -1, np.int64), []
        counted_by = shard_of(np.ascontiguousarray(counted[:, 0]), key_map.sharding.shards)
        for part, shard in enumerate(key_map.sharding.own):
            keys, seen, sources = self._lay_out(own[own[:, 3] == shard], key_map.shard_capacity(shard))
            self.sources[part :: len(key_map.sharding.own)] = sources
            self._shards.append(Shard.holding(keys, seen, counted[counted_by == shard]))

    @classmethod
    def of(cls, key_map: KeyMap, state: KeyState) -> "Reload":
        """From a whole state, in which every rank finds the same faults."""
        used, shards = np.flatnonzero(state.last_seen), key_map.sharding.shards
        if key_map.sharding.ranks.size > 1:
            _require_distinct(np.concatenate([state.keys[used], state.waiting[:, 0]]))
        in_place = len(state.keys) == key_map.capacity and (shard_of(state.keys[used], shards) == used % shards).all()
        block = Block(range(len(state.keys)), state.keys, state.last_seen)
        return cls(key_map, [block], [state.waiting], int(state.seed), int(state.clock), in_place=bool(in_place))

    def _own_keys(self, block: Block) -> np.ndarray:
        """`[n, 4]`: the key, the last sighting, the saved row and the shard of those that this process will hold."""
        sharding, used = self.key_map.sharding, np.flatnonzero(block.last_seen)
        keys, seen, rows = block.keys[used], block.last_seen[used], block.rows.start + used * block.rows.step
        _require(((seen > 0) & (seen <= self._clock)).all(), "a key was last seen at a time that has not been")
        owners = shard_of(keys, sharding.shards)
        _require(
            not self.in_place or (owners == rows % sharding.shards).all(), "a key is on another shard than its own"
        )
        self._counts += np.bincount(owners, minlength=sharding.shards)
        return np.stack([keys, seen, rows, owners], 1)[self.key_map.is_own(keys)]

    def _own_waiting(self, waiting: np.ndarray) -> np.ndarray:
        keys, counts, is_recent = np.ascontiguousarray(waiting.T)
        _require(((counts > 0) & (counts < 2**62)).all(), "a waiting key's count is out of range")
        _require(np.isin(is_recent, (0, 1)).all(), "a waiting key is of no generation")
        return waiting[self.key_map.is_own(keys) & (self.key_map.policy.min_count > 1)]

    def _count_overflow(self) -> int:
        key_map, shards = self.key_map, np.arange(len(self._counts))
        capacities = np.array([key_map.shard_capacity(shard) for shard in shards.tolist()])
        overflow = int((self._counts - capacities).clip(0).sum())
        if overflow and not key_map.policy.evict:
            needed = int(((self._counts - 1) * len(shards) + shards + 1).max())
            raise ValueError(
                f"Table {key_map.name!r} has no room for {overflow:,} of the {self._counts.sum():,} saved keys, and "
                f"has evict=False. With {len(shards)} shard(s), they fit in a vocabulary_size of {needed}."
            )
        return overflow

    def _lay_out(self, own: np.ndarray, capacity: int) -> np.ndarray:
        """`[3, capacity]`: the key, the last sighting and the saved row of each local row of one shard."""
        if len(own) > capacity:
            own = own[np.sort(np.lexsort((own[:, 0], own[:, 1]))[len(own) - capacity :])]
        columns = np.zeros((3, capacity), np.int64)
        columns[2] = -1
        local_rows = own[:, 2] // self.key_map.sharding.shards if self.in_place else np.arange(len(own))
        columns[:, local_rows] = own[:, :3].T
        return columns

    def warn(self) -> None:
        """Call it before anything changes, since a warning may have been made an error."""
        if self.evicted_count:
            warn(
                f"Table {self.key_map.name!r} has no room for {self.evicted_count:,} of the {self._counts.sum():,} "
                "saved keys, so it evicts the oldest. Raise vocabulary_size to keep them."
            )

    def apply(self) -> None:
        """Gives the vocabulary its keys. The caller writes their rows."""
        self.key_map.replace(self._shards, self._seed, self._clock)


def _require(is_true: object, problem: str) -> None:
    if not is_true:
        raise InvalidState(problem)


def _require_distinct(keys: np.ndarray) -> None:
    distinct, counts = query_of(keys)[0]
    if len(distinct) < len(keys):
        raise InvalidState(f"it has the key {distinct[counts.argmax()]} twice")
