"""`Index`: finds the record that holds a key, by linear probing."""

import secrets
from typing import Annotated

import numpy as np

from torch_tpu_embed._compiled.jit import Int64s, OutInt64s, array, kernel
from torch_tpu_embed._compiled.memory import zeros
from torch_tpu_embed._compiled.parallel import in_task, parallel, stack_int32s, task_count, unsigned
from torch_tpu_embed._compiled.prefetch import prefetch
from torch_tpu_embed._keys.hashing import splitmix64

KEY = 0  # the column of a record that holds its key
LEAST_KEYS = 2048  # that are worth a thread
AHEAD = 16  # Loops ask for the memory that they will need this many turns later.

Records = Annotated[np.ndarray, array(np.int64, 2, written=True)]
Buckets = Annotated[np.ndarray, array(np.uint64, written=True)]

_BUCKETS_PER_RECORD = 3
_ROUND = 256  # keys that are added at a time
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)
_mix = in_task(splitmix64)


class Index:
    """A bucket is 0, or holds 32 bits of a key's hash above its record's number plus 1.

    So no key is reserved, and a probe reads a record only when it is almost surely the right one. A removal closes
    its gap, and leaves no tombstone. The hash is salted at random, so that nobody can choose keys that collide.

    Ctrl-C cannot stop compiled code, so every probe ends after one lap, whatever the buckets hold.
    """

    def __init__(self, records: np.ndarray) -> None:
        """`records` is `[n, columns]` int64, and none of them is indexed yet."""
        self.records, self.salt = records, secrets.randbits(63)
        self.buckets = zeros((min(_BUCKETS_PER_RECORD * len(records) + 1, 2**32),), np.uint64)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each key's record, or -1."""
        numbers = np.empty(len(keys), np.int64)
        _find(
            task_count(len(keys), LEAST_KEYS),
            self.buckets,
            self.salt,
            self.records,
            np.ascontiguousarray(keys),
            numbers,
        )
        return numbers

    def add(self, keys: np.ndarray, numbers: np.ndarray) -> None:
        """Gives distinct keys that have no record those that have no key."""
        _add(self.buckets, self.salt, self.records, np.ascontiguousarray(keys), numbers)

    def remove(self, keys: np.ndarray, numbers: np.ndarray) -> None:
        """The inverse of `add`. The records keep their contents."""
        _remove(self.buckets, self.salt, keys, numbers)


@in_task
def _tag(key: int, salt: int) -> np.uint64:
    return _mix(np.uint64(key ^ salt)) >> _HALF


@in_task
def _home(buckets: np.ndarray, tag: np.uint64) -> np.uint64:
    return (tag * np.uint64(len(buckets))) >> _HALF


@in_task
def _following(buckets: np.ndarray, at: np.uint64) -> np.uint64:
    at += np.uint64(1)
    return np.uint64(0) if at == np.uint64(len(buckets)) else at


@in_task
def _prefetch_home(buckets: np.ndarray, salt: int, keys: np.ndarray, turn: int) -> None:
    prefetch(buckets, _home(buckets, _tag(keys[min(turn + AHEAD, len(keys) - 1)], salt)))


@in_task
def _number(bucket: np.uint64) -> np.int64:
    return np.int64(bucket & _LOW_HALF) - 1


@parallel
def _find(
    task: int, tasks: int, buckets: Buckets, salt: int, records: Records, keys: Int64s, numbers: OutInt64s
) -> None:
    """The first loop trusts the tags, so that the second knows in advance which records it will read."""
    start, stop = len(keys) * task // tasks, len(keys) * (task + 1) // tasks
    keys, numbers = keys[start:stop], numbers[start:stop]
    for turn in range(len(keys)):
        _prefetch_home(buckets, salt, keys, turn)
        tag = _tag(keys[turn], salt)
        at = _home(buckets, tag)
        for _ in range(len(buckets)):
            if not buckets[at] or buckets[at] >> _HALF == tag:
                break
            at = _following(buckets, at)
        numbers[turn] = _number(buckets[at])
    for turn in range(len(keys)):
        prefetch(records, max(numbers[min(turn + 2 * AHEAD, len(keys) - 1)], 0))
        if (numbers[turn] >= 0) & (records[max(numbers[turn], 0), KEY] != keys[turn]):
            at, numbers[turn] = _home(buckets, _tag(keys[turn], salt)), -1
            for _ in range(len(buckets)):
                if not buckets[at] or records[_number(buckets[at]), KEY] == keys[turn]:
                    numbers[turn] = _number(buckets[at])
                    break
                at = _following(buckets, at)


@in_task
def add_keys(buckets: np.ndarray, salt: int, keys: np.ndarray, numbers: np.ndarray) -> None:
    """The caller writes the keys into their records.

    Each key tries one bucket, and those that found theirs taken try the next. That needs no branch to be guessed.
    """
    tags, places, owners = stack_int32s(_ROUND), stack_int32s(_ROUND), stack_int32s(_ROUND)
    for start in range(0, len(keys), _ROUND):
        count = min(_ROUND, len(keys) - start)
        for turn in range(count):
            hashed = _tag(keys[start + turn], salt)
            tags[turn], places[turn], owners[turn] = hashed, _home(buckets, hashed), numbers[start + turn] + 1
            prefetch(buckets, _home(buckets, hashed))
        for _ in range(len(buckets)):
            if not count:
                break
            left = 0
            for turn in range(count):
                tag, at = unsigned(np.uint32(tags[turn])), unsigned(np.uint32(places[turn]))
                owner = np.uint32(owners[turn])
                is_taken = buckets[at] != 0
                buckets[at] |= (tag << _HALF | unsigned(owner)) * unsigned(not is_taken)
                tags[unsigned(left)], places[unsigned(left)], owners[unsigned(left)] = (
                    tag,
                    _following(buckets, at),
                    owner,
                )
                left += is_taken
            count = left


@in_task
def remove_keys(buckets: np.ndarray, salt: int, keys: np.ndarray, numbers: np.ndarray) -> None:
    for turn in range(len(keys)):
        _prefetch_home(buckets, salt, keys, turn)
        gap = _home(buckets, _tag(keys[turn], salt))
        for _ in range(len(buckets)):
            if _number(buckets[gap]) == numbers[turn]:
                break
            gap = _following(buckets, gap)
        else:
            continue
        at = _following(buckets, gap)
        for _ in range(len(buckets) - 1):
            if not buckets[at]:
                break
            # A bucket may move back to the gap unless its home lies between the two. The differences wrap around.
            if at - _home(buckets, buckets[at] >> _HALF) >= at - gap:
                buckets[gap], gap = buckets[at], at
            at = _following(buckets, at)
        buckets[gap] = 0


@kernel
def _add(buckets: Buckets, salt: int, records: Records, keys: Int64s, numbers: Int64s) -> None:
    add_keys(buckets, salt, keys, numbers)
    for turn in range(len(keys)):
        records[numbers[turn], KEY] = keys[turn]


@kernel
def _remove(buckets: Buckets, salt: int, keys: Int64s, numbers: Int64s) -> None:
    remove_keys(buckets, salt, keys, numbers)
