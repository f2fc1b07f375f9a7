"""`KeyMap`: the state of one table's `Vocabulary`, for the shards that this process holds."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from torch_tpu_embed._callers import warn
from torch_tpu_embed._config import TableConfig, Vocabulary
from torch_tpu_embed._core.changes import IdSet
from torch_tpu_embed._core.locking import TableLock
from torch_tpu_embed._core.store import Fields
from torch_tpu_embed._core.vocabulary.owners import Requests, Sharding
from torch_tpu_embed._core.vocabulary.pins import Pin, Pins
from torch_tpu_embed._inputs.key_batch import Query, query_of
from torch_tpu_embed._keys.distributions import distribution_of
from torch_tpu_embed._keys.hashing import shard_of

if TYPE_CHECKING:
    from torch_tpu_embed._keys.shard import Room, Shard

LEAST_WAITING = 65_536  # So many waiting keys keep their counts, however small the table.
_NO_ROWS = np.empty(0, np.int64)


class Admitted(NamedTuple):
    """The keys that one shard has just given rows, whose values are yet to be written."""

    keys: np.ndarray
    local_rows: np.ndarray


class KeyMap:
    """Keys and rows are int64 arrays, and -1 is the row of a key that has none.

    The methods that take `asked` want a query for each own shard, as `Requests` delivers them. Use it under the
    module's `TableLock`.
    """

    def __init__(self, config: TableConfig, sharding: Sharding, lock: TableLock, *, is_replicated: bool) -> None:
        """`is_replicated` says that other processes have the same shards, and make the same changes to them."""
        assert isinstance(config.keys, Vocabulary)
        self.name, self.policy, self.capacity = str(config.name), config.keys, config.vocabulary_size
        self.sharding, self.distribution = sharding, distribution_of(config.initializer, config.dim)
        self.watchers: weakref.WeakSet[IdSet] = weakref.WeakSet()  # Each gets the keys that gain or lose a row.
        self.unknown_count = self.admitted_count = self.evicted_count = 0  # in this process
        self.has_refused_keys = self.has_warned = self.has_warned_of_mode = False
        # An optimizer that was loaded before its model leaves here the keys that were missing, and their slots.
        self.early_slots: tuple[np.ndarray, Fields] | None = None
        self.shards: list[Shard] = []
        self._repairs = lock.repairs
        self._uncommitted: list[np.ndarray] = []  # the keys that must leave if the running change is cut short
        self._unerased: list[np.ndarray] = []  # by own shard, local rows that were freed and may still have values
        self.pins, self._removals = Pins(is_replicated=is_replicated), 0
        self.replace(self._empty_shards(), 0, 0)

    def shard_capacity(self, shard: int) -> int:
        return len(range(shard, self.capacity, self.sharding.shards))

    def _empty_shards(self) -> "list[Shard]":
        from torch_tpu_embed._keys.shard import Shard

        return [Shard(self.shard_capacity(shard)) for shard in self.sharding.own]

    def restart(self) -> None:
        """Forgets every key, and draws a new seed from torch's generator. Every rank must call, and takes rank 0's."""
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        self.replace(self._empty_shards(), self.sharding.ranks.gather(seed)[0], 0)

    def replace(self, shards: "list[Shard]", seed: int, clock: int) -> None:
        """Takes another state. `clock` counts the training lookups, and the writes that brought new keys."""
        if self.watchers:
            self._tell(np.concatenate([_held_keys(shard) for shard in (*self.shards, *shards)]))
        self._removals += 1
        self.pins.note_reset()
        self.pins.settle(0)  # Until the last line no key can be evicted, whichever state an interruption leaves.
        self.shards, self.seed, self.clock, self._unerased = shards, seed, clock, [_NO_ROWS] * len(shards)
        self.pins.settle(clock)

    def _tell(self, keys: np.ndarray) -> None:
        for watcher in self.watchers:
            watcher.add(keys)

    # Questions

    @property
    def own_rows(self) -> range:
        """The rows of the shards that this process holds."""
        return range(self.sharding.ranks.rank, self.capacity, self.sharding.ranks.size)

    @property
    def own_size(self) -> int:
        """How many of `own_rows` have keys."""
        return sum(shard.size for shard in self.shards)

    def own_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of `own_rows`, its key and when training last saw it. A free row has 0 for both."""
        keys, seen = (np.empty(len(self.own_rows), np.int64) for _ in range(2))
        for part, shard in enumerate(self.shards):
            keys[part :: len(self.shards)], seen[part :: len(self.shards)] = shard.keys_by_row, shard.seen_by_row
        keys[seen == 0] = 0
        return keys, seen

    def keys_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The key of each of some of `own_rows`, and whether it has one."""
        keys, is_used = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        local_rows, owners = np.divmod(rows, self.sharding.shards)
        for number, shard in zip(self.sharding.own, self.shards):
            own = np.flatnonzero(owners == number)
            keys[own], is_used[own] = shard.keys_by_row[local_rows[own]], shard.seen_by_row[local_rows[own]] > 0
        return keys, is_used

    def is_own(self, keys: np.ndarray) -> np.ndarray:
        """Whether each key belongs to a shard that this process holds."""
        return shard_of(keys, self.sharding.shards) % self.sharding.ranks.size == self.sharding.ranks.rank

    def own_places(self, keys: np.ndarray) -> np.ndarray:
        """Where the row of each key stands among `own_rows`, or -1."""
        places, owners = np.full(len(keys), -1, np.int64), shard_of(keys, self.sharding.shards)
        for part, (number, shard) in enumerate(zip(self.sharding.own, self.shards)):
            local_rows = shard.find(keys[owners == number])
            places[owners == number] = np.where(local_rows < 0, -1, local_rows * len(self.shards) + part)
        return places

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, which may repeat. Every rank must call, with keys of its own."""
        query, places = query_of(keys)
        requests = Requests([self.sharding], [query])
        return requests.answer([self.find(requests.received[0])])[0][places]

    def keys_in(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `rows_of`, for rows that have keys. Every rank must call, with rows of its own."""
        ranks, keys = self.sharding.ranks, np.empty(len(rows), np.int64)
        picks = [rows % ranks.size == rank for rank in range(ranks.size)]
        asked = ranks.all_to_all([torch.from_numpy(rows[pick]) for pick in picks])
        answers = ranks.all_to_all([torch.from_numpy(self.keys_of(one.numpy())[0]) for one in asked])
        for pick, answer in zip(picks, answers):
            keys[pick] = answer.numpy()
        return keys

    def sorted_keys(self) -> np.ndarray:
        """All keys, ascending. Every rank must call."""
        own = np.concatenate([_held_keys(shard) for shard in self.shards])
        return query_of(np.concatenate(self.gather(own)))[0].keys

    def gather(self, array: np.ndarray) -> list[np.ndarray]:
        """Every rank's array, by rank. They may differ in length."""
        return [one.numpy() for one in self.sharding.ranks.gather_uneven(torch.from_numpy(array))]

    def find(self, asked: Sequence[Query]) -> list[np.ndarray]:
        """The local rows of the keys."""
        return [shard.find(query.keys) for shard, query in zip(self.shards, asked)]

    def free_among(self, local_rows: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each own shard, those of its `local_rows` that have no key."""
        known = (rows[rows >= 0] for rows in local_rows)
        return [rows[shard.seen_by_row[rows] == 0] for shard, rows in zip(self.shards, known)]

    # Changes

    def _begin(self, leaving: Sequence[np.ndarray] = ()) -> None:
        self._uncommitted = list(leaving)
        self._repairs[self.name] = self._repair

    def commit(self) -> None:
        """Ends `learn` or `insert`. Call it once the rows of the new keys are written."""
        del self._repairs[self.name]

    def _repair(self) -> None:
        """Mends a change that was cut short. Its new keys leave, since their rows may hold other keys' values."""
        keys = np.concatenate([_NO_ROWS, *self._uncommitted])
        self._removals += 1
        for part, shard in enumerate(self.shards):
            rows = np.flatnonzero(np.isin(shard.keys_by_row, keys) & (shard.seen_by_row > 0))
            self._unerased[part] = np.union1d(self._unerased[part], rows)
            shard.rebuild(rows)

    def learn(self, asked: Sequence[Query]) -> tuple[list[np.ndarray], list[Admitted]]:
        """A training lookup: it counts the keys and admits some. It returns the local rows, as `find` then would."""
        self._begin()
        self.clock, self.early_slots = self.clock + 1, None
        local_rows, admitted = self.find(asked), []
        for part, (shard, (keys, counts), rows) in enumerate(zip(self.shards, asked, local_rows)):
            ready = unknown = np.flatnonzero(rows < 0)
            if self.policy.min_count > 1:
                totals = counts[unknown] + shard.waiting.take(keys[unknown])
                ready = unknown[totals >= self.policy.min_count]
            room = self._find_room(part, len(ready), rows)
            self.has_refused_keys |= room.size < len(ready)
            rows[ready[: room.size]] = np.concatenate(room)
            admitted.append(self._admit(shard, keys[ready[: room.size]], room, rows))
            if self.policy.min_count > 1:
                waits = rows[unknown] < 0
                shard.waiting.put(keys[unknown[waits]], totals[waits])
        return local_rows, admitted

    @property
    def recently_waiting(self) -> int:
        return sum(shard.waiting.recent_count for shard in self.shards)

    def age_waiting(self, recently_waiting: int) -> None:
        """Takes that count summed over all ranks, so that every sharding forgets the same counts at the same time."""
        if recently_waiting >= max(LEAST_WAITING, self.capacity):
            for shard in self.shards:
                shard.waiting.age()

    def insert(self, asked: Sequence[Query]) -> tuple[list[np.ndarray], list[Admitted]]:
        """Gives every key a row, whatever its count, or raises on every rank. Keys that have one keep their age."""
        local_rows = self.find(asked)
        unknown = [np.flatnonzero(rows < 0) for rows in local_rows]
        rooms = [self._find_room(part, len(unknown[part]), rows) for part, rows in enumerate(local_rows)]
        error = None
        if short := sum(len(wanted) - room.size for wanted, room in zip(unknown, rooms)):
            error = ValueError(f"Table {self.name!r} has no row for {short} of these keys. {self.why_full()}")
        (has_new_keys,) = self.sharding.ranks.agree([int(any(map(len, unknown)))], error)
        if has_new_keys:
            if self.pins.settled_at == self.clock:  # No step needs these rows, so none has to come before they leave.
                self.pins.settled_at += 1
            self.clock += 1
        self._begin()
        admitted = []
        for shard, query, rows, new, room in zip(self.shards, asked, local_rows, unknown, rooms):
            rows[new] = np.concatenate(room)
            admitted.append(self._admit(shard, query.keys[new], room, rows[new]))
            shard.waiting.take(query.keys[new])
        return local_rows, admitted

    def forget(self, asked: Sequence[Query]) -> list[np.ndarray]:
        """Frees the rows of keys, and drops the counts of those that wait.

        It returns the local rows to erase, with any that an interrupted call has left. Then call `note_erased`.
        """
        found = self.find(asked)
        known = [rows[rows >= 0] for rows in found]
        self._tell(np.concatenate([query.keys[rows >= 0] for query, rows in zip(asked, found)]))
        recent = [rows[shard.seen_by_row[rows] > self.pins.settled_at] for shard, rows in zip(self.shards, known)]
        if any(map(len, recent)):  # A gradient may be on its way to these rows, and must not reach another key.
            self.pins.keep_until_step(Pin([], recent, 0, self._removals))
        self.pins.note_forget()
        self._removals += 1
        self._unerased = list(map(np.union1d, self._unerased, known))
        self._begin([query.keys for query in asked])
        for shard, query, rows in zip(self.shards, asked, known):
            shard.forget(rows)
            shard.waiting.take(query.keys)
        self.commit()
        return self.free_among(self._unerased)

    def note_erased(self) -> None:
        self._unerased = [_NO_ROWS] * len(self.shards)

    def _find_room(self, part: int, wanted: int, found: np.ndarray) -> "Room":
        seen_until = self.pins.settled_at if self.policy.evict else 0
        return self.shards[part].find_room(wanted, [found, *self.pins.rows(part)], seen_until)

    def _admit(self, shard: "Shard", keys: np.ndarray, room: "Room", seen_rows: np.ndarray) -> Admitted:
        self._uncommitted.append(keys)
        self._removals += bool(len(room.victims))
        if self.watchers:
            self._tell(np.concatenate([keys, shard.keys_by_row[room.victims]]))
        shard.admit(keys, room, seen_rows, self.clock)
        self.admitted_count += len(keys)
        self.evicted_count += len(room.victims)
        return Admitted(keys, np.concatenate(room))

    def why_full(self) -> str:
        shards = self.sharding.shards
        full = f"All {self.capacity:,} of its rows" if shards == 1 else f"All rows of one of its {shards} shards"
        if not self.policy.evict:
            return f"{full} have keys, and it has evict=False. Raise vocabulary_size, or let it evict."
        return (
            f"{full} are needed by this call, or have been used since the last step() or zero_grad(), by a queued "
            "batch or by a forward that can still run backward. Raise vocabulary_size."
        )

    # Pins

    def pin(self, asked: Sequence[Query], local_rows: Sequence[np.ndarray], *, has_learned: bool) -> Pin:
        pin = Pin([query.keys for query in asked], local_rows, self.clock * has_learned, self._removals)
        self.pins.add(pin)
        return pin

    def has_lost_rows(self, pin: Pin) -> bool:
        """Whether any rows of a lookup have since gone to other keys."""
        if pin.removals == self._removals:
            return False
        for shard, keys, rows in zip(self.shards, pin.served_keys, pin.served_rows):
            # A row that was never used looks like key 0's, and no pin keeps it from the next new key.
            is_unused = rows.max(initial=-1) >= shard.free_rows()[0]
            if is_unused or (shard.keys_by_row[rows[rows >= 0]] != keys[rows >= 0]).any():
                return True
        return False

    def note_step(self) -> None:
        """The table has stepped or been zeroed."""
        self.pins.settle(self.clock)


class Claim(NamedTuple):
    """A lookup's pin, with the vocabulary that it is in."""

    key_map: KeyMap
    pin: Pin

    @property
    def predates_reset(self) -> bool:
        """Whether the vocabulary has taken another state since the lookup. All ranks find the same."""
        return self.pin.predates_reset

    def has_lost_rows(self) -> bool:
        return self.key_map.has_lost_rows(self.pin)

    def check(self) -> None:
        """Refuses a gradient that would reach other keys."""
        if self.has_lost_rows():
            raise RuntimeError(
                f"Rows of table {self.key_map.name!r} have gone to other keys since this lookup, as after a load, or "
                "after a backward without retain_graph=True. Repeat the lookup before using its gradients."
            )

    def freed_rows(self) -> list[np.ndarray] | None:
        """For each own shard, the lookup's local rows whose keys `reset_rows` has since forgotten, if it was called."""
        return self.key_map.free_among(self.pin.served_rows) if self.pin.predates_forget else None

    def note_backward(self, *, awaits_step: bool, is_last: bool) -> None:
        """A gradient that `awaits_step` keeps the rows until then. After its last backward, the lookup lets go."""
        if awaits_step:
            self.key_map.pins.keep_until_step(self.pin)
        if is_last:
            self.key_map.pins.release(self.pin)

    def warn_if_not_learning(self) -> None:
        """For the backward of a lookup in evaluation mode, in a table that could learn."""
        key_map, rows = self.key_map, self.pin.rows
        if not key_map.has_warned_of_mode and rows is not None and rows.min(initial=0) < 0:
            key_map.has_warned_of_mode = True
            warn(
                f"backward reached table {key_map.name!r} through a lookup in evaluation mode, in which its Vocabulary "
                "admits no keys. Keys with no row read zeros and learn nothing. Call model.train() before training."
            )


def _held_keys(shard: "Shard") -> np.ndarray:
    return shard.keys_by_row[shard.seen_by_row > 0]
