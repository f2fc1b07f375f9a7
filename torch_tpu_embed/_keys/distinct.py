"""Sorts keys and finds the distinct ones. NumPy's sort of 64-bit numbers is several times slower on some processors."""

import itertools
from typing import Annotated

import numpy as np

from torch_tpu_embed._compiled import memory, threads
from torch_tpu_embed._compiled.jit import Int64s, OutInt32s, OutInt64s, array, kernel
from torch_tpu_embed._compiled.parallel import in_task, parallel, unsigned

_MOST_BITS = 16  # of a key, in one pass
_SHORT_RUN = 16  # A run of at most this many keys is left to an insertion sort.
_LEAST_KEYS = 1 << 13  # that are worth a thread
_MOST_TASKS, _SAMPLE = 8, 256  # Every task reads all keys.

# A task sorts the keys from `LEAST` to `MOST`. It puts them at `FIRST`, and finds so many `DISTINCT` ones.
_LEAST, _MOST, _FIRST, _DISTINCT = range(4)
_Tasks = Annotated[np.ndarray, array(np.int64, 2, written=True)]
_Scratch = Annotated[np.ndarray, array(np.int32, 2, written=True)]


def distinct_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`np.unique` of fewer than 2**31 int64 keys: the distinct ones ascending, their counts, and each key's place."""
    keys, count, tasks = np.array(keys), len(keys), _divide(keys)  # The kernel needs keys that nobody changes.
    distinct, counts, places = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.int32)
    scratch = memory.empty((3, count), np.int32)
    ends = memory.empty((len(tasks), min(2 * count, 1 << _MOST_BITS) + 1), np.int32)
    _find_distinct(len(tasks), tasks, keys, distinct, counts, places, scratch, ends)
    count = _close_gaps(tasks, distinct, counts, places)
    return distinct[:count], counts[:count], places


def _divide(keys: np.ndarray) -> np.ndarray:
    """A task for each thread, with ranges that divide a sample evenly."""
    parts, cuts = min(len(keys) // _LEAST_KEYS, threads.count(), _MOST_TASKS), {-(2**63), 2**63}
    if parts > 1:
        sample = np.sort(keys[:: len(keys) // _SAMPLE]).tolist()
        cuts.update(sample[len(sample) * part // parts] for part in range(1, parts))
    return np.array([(start, stop - 1, 0, 0) for start, stop in itertools.pairwise(sorted(cuts))], np.int64)


@in_task
def _bit_length(number: np.uint64) -> int:
    length = 0
    while number:
        number, length = number >> np.uint64(1), length + 1
    return length


@in_task
def _scatter(keys: np.ndarray, origins: np.ndarray, spares: tuple, ends: np.ndarray) -> int:
    """Orders keys by the top bits of their own range, whatever their pattern, into buckets that stop at `ends`.

    It returns the number of buckets that may still be out of order within.
    """
    least, most = keys[0], keys[0]
    for at in range(len(keys)):
        least, most = min(least, keys[at]), max(most, keys[at])
    if least == most:
        return 0
    base = np.uint64(least)
    span = np.uint64(most) - base
    shift = np.uint64(max(_bit_length(span) - min(_bit_length(np.uint64(len(keys))), _MOST_BITS), 0))
    buckets = int(np.int64(span >> shift)) + 1
    old_keys, old_origins = spares
    ends[: buckets + 1] = 0
    for at in range(len(keys)):
        old_keys[at], old_origins[at] = keys[at], origins[at]
        ends[((np.uint64(keys[at]) - base) >> shift) + np.uint64(1)] += 1
    for bucket in range(buckets):
        ends[bucket + 1] += ends[bucket]
    for at in range(len(keys)):
        own = (np.uint64(old_keys[at]) - base) >> shift
        place = np.uint32(ends[own])
        keys[place], origins[place], ends[own] = old_keys[at], old_origins[at], place + 1
    return buckets if shift else 0


@in_task
def _sort(keys: np.ndarray, origins: np.ndarray, spares: tuple, ends: np.ndarray, runs: np.ndarray) -> None:
    """`runs` is a stack of the starts and stops of the long runs that are still out of order."""
    depth = 0
    if len(keys) > _SHORT_RUN:
        runs[0], runs[1], depth = 0, len(keys), 2
    while depth:
        depth -= 2
        start, stop = np.int64(runs[depth]), np.int64(runs[depth + 1])
        first = start
        for bucket in range(_scatter(keys[start:stop], origins[start:stop], spares, ends)):
            last = start + ends[bucket]
            if last - first > _SHORT_RUN:
                runs[depth], runs[depth + 1], depth = first, last, depth + 2
            first = last
    for at in range(1, len(keys)):
        key, origin, place = keys[at], origins[at], at
        while place and keys[place - 1] > key:
            keys[place], origins[place] = keys[place - 1], origins[place - 1]
            place -= 1
        keys[place], origins[place] = key, origin


@parallel
def _find_distinct(
    number: int,
    count: int,
    tasks: _Tasks,
    given: Int64s,
    distinct: OutInt64s,
    counts: OutInt64s,
    places: OutInt32s,
    scratch: _Scratch,
    ends: _Scratch,
) -> None:
    """Leaves a task's distinct keys and their counts at its `FIRST`."""
    least, most, first, stop = tasks[number, _LEAST], tasks[number, _MOST], 0, 0
    for at in range(len(given)):
        first, stop = first + (given[at] < least), stop + (given[at] <= most)
    keys, own_counts, origins, taken = distinct[first:stop], counts[first:stop], scratch[0][first:stop], 0
    for at in range(len(given)):
        if taken < len(keys):  # The next key overwrites one that is not this task's, which saves a branch.
            keys[unsigned(taken)], origins[unsigned(taken)] = given[at], at
            taken += unsigned(given[at]) - unsigned(least) <= unsigned(most) - unsigned(least)
    _sort(keys, origins, (own_counts, scratch[1][first:stop]), ends[number], scratch[2][first:stop])
    last, repeats, previous = -1, 0, 0
    for at in range(len(keys)):
        is_new = (keys[at] != previous) | (at == 0)
        previous, last, repeats = keys[at], last + is_new, repeats * (1 - is_new) + 1
        keys[unsigned(last)], own_counts[unsigned(last)] = previous, repeats
        places[np.uint32(origins[at])] = first + last
    tasks[number, _FIRST], tasks[number, _DISTINCT] = first, last + 1


@kernel
def _close_gaps(tasks: _Tasks, distinct: OutInt64s, counts: OutInt64s, places: OutInt32s) -> int:
    """Moves the tasks' results together, and returns their number."""
    total = tasks[0, _DISTINCT]
    for task in tasks[1:]:
        first, stop = task[_FIRST], task[_FIRST] + task[_DISTINCT]
        for at in range(unsigned(task[_DISTINCT])):
            source, target = unsigned(first) + at, unsigned(total) + at
            distinct[target], counts[target] = distinct[source], counts[source]
        for at in range(len(places)):
            places[at] -= (first - total) * ((first <= places[at]) & (places[at] < stop))
        total += task[_DISTINCT]
    return total
