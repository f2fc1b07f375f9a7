"""A vocabulary with Adagrad as plain dictionaries, one for each shard, written from the manual."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

RATE, ACCUMULATOR, DIM = 0.5, 0.25, 3


def splitmix64(z):
    z = (z + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


class NoRoom(Exception):
    pass


@dataclass(eq=False)
class Row:
    weight: np.ndarray = None
    accumulators: np.ndarray = None
    key: int | None = None
    seen: int = 0

    def start(self, key, weight, seen):
        self.key, self.weight, self.accumulators, self.seen = key, weight, np.full(DIM, ACCUMULATOR), seen


class Lookup:
    """Each bag's rows, with None for a key that has none."""

    def __init__(self, bags):
        self.bags = bags

    def read(self):
        sums = [sum((row.weight for row in bag if row), np.zeros(DIM)) for bag in self.bags]
        return np.array([total / max(len(bag), 1) for total, bag in zip(sums, self.bags)])


class Model:
    def __init__(self, capacity, shards, min_count, evict, first_weight):
        self.min_count, self.evict, self.first_weight = min_count, evict, first_weight
        self.rows = [[Row() for _ in range(shard, capacity, shards)] for shard in range(shards)]
        self.by_key = [{} for _ in range(shards)]
        self.counts, self.clock = Counter(), 0
        self.open = []  # the lookups that are queued, or can still run backward
        self.used, self.gradients, self.has_trained = set(), {}, False  # since the last step
        self.admitted = self.evicted = 0
        self.has_refused = False

    def shard(self, key):
        return splitmix64(key % 2**64) % len(self.rows)

    def row(self, key):
        return self.by_key[self.shard(key)].get(key)

    def keys(self):
        return sorted(key for shard in self.by_key for key in shard)

    def read(self, keys, field):
        def value(row):
            return self.gradients.get(row, np.zeros(DIM)) if field == "gradient" else getattr(row, field)

        return np.array([value(row) if (row := self.row(key)) else np.zeros(DIM) for key in keys]).reshape(-1, DIM)

    def _room(self, shard, needed):
        """The rows that new keys could have, in the order in which they would be taken."""
        held = self.used | needed | {row for lookup in self.open for bag in lookup.bags for row in bag}
        rows = [row for row in self.rows[shard] if row not in held]
        oldest = sorted((row for row in rows if row.key is not None), key=lambda row: (row.seen, row.key))
        return [row for row in rows if row.key is None] + (oldest if self.evict else [])

    def _admit(self, key, row):
        by_key = self.by_key[self.shard(key)]
        if row.key is not None:
            del by_key[row.key]
            self.evicted += 1
        by_key[key] = row
        row.start(key, self.first_weight(key), self.clock)
        self.counts.pop(key, None)
        self.admitted += 1

    def look_up(self, bags, training):
        keys = [key for bag in bags for key in bag]
        if training:
            self.clock, self.has_trained = self.clock + 1, True
            for row in filter(None, map(self.row, keys)):
                row.seen = self.clock
                self.used.add(row)
            self.counts.update(key for key in keys if not self.row(key))
            for key in sorted({key for key in keys if self.counts[key] >= self.min_count}):
                if room := self._room(self.shard(key), set()):
                    self._admit(key, room[0])
                    self.used.add(room[0])
                else:
                    self.has_refused = True
        return Lookup([[self.row(key) for key in bag] for bag in bags])

    def backward(self, lookup, gradients):
        for bag, gradient in zip(lookup.bags, gradients):
            for row in filter(None, bag):
                if row.key is not None:  # A key that was reset takes its gradients with it.
                    self.gradients[row] = self.gradients.get(row, 0) + gradient / len(bag)
                self.used.add(row)

    def step(self):
        for row, gradient in self.gradients.items():
            row.accumulators = row.accumulators + gradient**2
            row.weight = row.weight - RATE * gradient / np.sqrt(row.accumulators)
        self.zero()

    def zero(self):
        self.used, self.gradients, self.has_trained = set(), {}, False

    def write(self, keys, values, field):
        needed = set(map(self.row, keys))
        rooms = [self._room(shard, needed) for shard in range(len(self.rows))]
        new = sorted(key for key in keys if not self.row(key))
        if any(count > len(rooms[shard]) for shard, count in Counter(map(self.shard, new)).items()):
            raise NoRoom
        self.clock += 1
        for key in new:
            self._admit(key, rooms[self.shard(key)].pop(0))
            if self.has_trained:
                self.used.add(self.row(key))
        for key, value in zip(keys, values):
            setattr(self.row(key), field, value)

    def reset(self, keys):
        for key in keys:
            self.counts.pop(key, None)
            if row := self.by_key[self.shard(key)].pop(key, None):
                row.start(None, np.zeros(DIM), 0)
                self.gradients.pop(row, None)

    def loaded(self, capacity):
        """What a new table of that capacity holds after loading this one, and how many keys did not fit."""
        new = Model(capacity, len(self.rows), self.min_count, self.evict, self.first_weight)
        new.counts, new.clock = Counter(self.counts), self.clock
        for old, by_key, rows in zip(self.by_key, new.by_key, new.rows):
            newest = sorted(old.values(), key=lambda row: (row.seen, row.key), reverse=True)
            for row, source in zip(rows, newest):
                vars(row).update(vars(source))
                by_key[row.key] = row
        lost = len(self.keys()) - len(new.keys())
        if lost and not self.evict:
            raise NoRoom
        return new, lost
