"""The compiled loops behind `Entries`: a radix sort by address, and moves between its two orders."""

from typing import Annotated

import numpy as np

from torch_tpu_embed._compiled import jit, memory, threads
from torch_tpu_embed._compiled.jit import Int32s, OutInt32s, OutInt64s
from torch_tpu_embed._compiled.parallel import in_task, parallel, stack_int32s, task_count, unsigned

_DIGIT_BITS = 11  # The counts of one digit then stay in the first cache.
_DIGITS = 1 << _DIGIT_BITS
_LEAST_SORTED, _LEAST_MOVED = 1 << 12, 1 << 15  # entries that are worth a thread
_SAMPLE = 256

# A task's row names the run of entries `START:STOP`, whose addresses it sorts if they are in `LOW:HIGH`. It puts
# them at `FIRST` in the order, and finds `DISTINCT` rows among those `COUNT`.
_START, _STOP, _LOW, _HIGH, _FIRST, _COUNT, _DISTINCT = range(7)
_Tasks = Annotated[np.ndarray, jit.array(np.int64, 2, written=True)]

Run = tuple[int, int, int, int]  # entries `start:stop`, whose addresses are in `low:high`


def deduplicate(addresses: np.ndarray, runs: list[Run]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The last three fields of `Entries`. The `runs` cover the entries, and their ranges of addresses ascend."""
    count = len(addresses)
    share = max(count // threads.count(), _LEAST_SORTED)
    tasks = np.array([(*part, 0, 0, 0) for run in runs for part in _divide(addresses, run, share)], np.int64)
    scratch = memory.empty((2 * count,), np.int64)
    distinct, order, order_splits = memory.empty((3, count + 1), np.int32)
    _sort(len(tasks) if count >= 2 * _LEAST_SORTED else 1, tasks, addresses, scratch, distinct, order, order_splits)
    rows = _close_gaps(tasks, count, distinct, order_splits)
    return distinct[:rows], order[:count], order_splits[: rows + 1]


def _divide(addresses: np.ndarray, run: Run, share: int) -> list[Run]:
    """Cuts the range of a run that is too long for one thread, where a sample divides evenly."""
    start, stop, low, high = run
    parts = min(round((stop - start) / share), _SAMPLE // 8)
    if parts < 2:
        return [run]
    sample = np.sort(addresses[start : stop : (stop - start) // _SAMPLE]).tolist()
    cuts = [low, *(sample[len(sample) * part // parts] for part in range(1, parts)), high]
    return [(start, stop, cuts[part], cuts[part + 1]) for part in range(parts)]


@in_task
def _sort_task(task: np.ndarray, addresses: np.ndarray, scratch: np.ndarray, counts: np.ndarray) -> int:
    """Sets `FIRST` and `COUNT`, and returns where in `scratch` the sorted items are.

    An item has an address less `LOW` in its high half, and its entry in the low half.
    """
    low, span, first, count = task[_LOW], task[_HIGH] - task[_LOW], task[_START], 0
    run = addresses[task[_START] : task[_STOP]]
    for address in run:
        first += address < low
        count += (low <= address) & (address < low + span)
    source, target = scratch[2 * first : 2 * first + count], scratch[2 * first + count : 2 * (first + count)]
    taken = 0
    for entry in range(len(run)):
        if taken < count:  # The next entry overwrites one that is not this task's, which saves a branch.
            key = run[entry] - low
            source[unsigned(taken)] = key << 32 | (task[_START] + entry)
            taken += unsigned(key) < unsigned(span)

    key_bits = 0
    while (span - 1) >> key_bits > 0:
        key_bits += 1
    passes = (key_bits + _DIGIT_BITS - 1) // _DIGIT_BITS
    for number in range(passes):
        bits = (key_bits + passes - 1) // passes
        shift, mask = 32 + number * bits, (1 << bits) - 1
        counts[: mask + 1] = 0
        for item in source:
            counts[unsigned(item >> shift & mask)] += 1
        before = 0
        for digit in range(mask + 1):
            counts[digit], before = before, before + counts[digit]
        for item in source:
            place = unsigned(item >> shift & mask)
            target[np.uint32(counts[place])] = item
            counts[place] += 1
        source, target = target, source
    task[_FIRST], task[_COUNT] = first, count
    return 2 * first + passes % 2 * count


@parallel
def _sort(
    number: int,
    count: int,
    tasks: _Tasks,
    addresses: Int32s,
    scratch: OutInt64s,
    distinct: OutInt32s,
    order: OutInt32s,
    order_splits: OutInt32s,
) -> None:
    """Leaves each task's distinct rows, and where they begin, at its `FIRST`."""
    counts = stack_int32s(_DIGITS)
    for index in range(number, len(tasks), count):
        task = tasks[index]
        items, first = scratch[_sort_task(task, addresses, scratch, counts) :][: task[_COUNT]], task[_FIRST]
        row, previous, low = first, -1, task[_LOW]
        for position in range(len(items)):
            key = items[position] >> 32
            order[unsigned(first + position)] = items[position] & 0xFFFFFFFF
            distinct[unsigned(row)], order_splits[unsigned(row)] = key + low, first + position
            row += key != previous
            previous = key
        task[_DISTINCT] = row - first


@jit.kernel
def _close_gaps(tasks: _Tasks, count: int, distinct: OutInt32s, order_splits: OutInt32s) -> int:
    rows = entries = 0
    for task in tasks:
        first, entries = unsigned(task[_FIRST]), entries + task[_COUNT]
        for row in range(unsigned(task[_DISTINCT])):
            distinct[unsigned(rows) + row] = distinct[first + row]
            order_splits[unsigned(rows) + row] = order_splits[first + row]
        rows += task[_DISTINCT]
    if entries != count:
        raise IndexError("An id left its table after it was checked. Do not change ids during a lookup.")
    order_splits[rows] = count
    return rows


def repeat(values: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """`np.repeat(values, np.diff(splits))`, for int32 arrays."""
    repeated = memory.empty((int(splits[-1]),), np.int32)
    _repeat(task_count(len(repeated), _LEAST_MOVED), values, splits, repeated)
    return repeated


@parallel
def _repeat(number: int, count: int, values: Int32s, splits: Int32s, repeated: OutInt32s) -> None:
    first, last = len(values) * number // count, len(values) * (number + 1) // count
    end = splits[last]
    for run in range(first, last):
        entry, value = splits[run], values[run]
        if entry + 8 <= end:  # Most runs are short. Later ones overwrite the excess, which saves a branch.
            for lane in range(8):
                repeated[unsigned(entry + lane)] = value
            entry += 8
        for rest in range(entry, splits[run + 1]):
            repeated[unsigned(rest)] = value


def sorted_bags(splits: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The bag of each entry of `order`."""
    if len(splits) == len(order) + 1 and _has_one_in_each(splits):
        return order
    return permute(repeat(np.arange(len(splits) - 1, dtype=np.int32), splits), order, back=False)


@jit.kernel
def _has_one_in_each(splits: Int32s) -> bool:
    others = 0
    for bag in range(len(splits)):
        others += splits[bag] != bag
    return others == 0


def permute(values: np.ndarray, order: np.ndarray, *, back: bool) -> np.ndarray:
    """`values[order]`, or with `back` the array of which `values` is that. The values have four bytes each."""
    moved = memory.empty(values.shape, np.int32)
    _permute(task_count(len(order), _LEAST_MOVED), values.view(np.int32), order, back, moved)
    return moved.view(values.dtype)


@parallel
def _permute(number: int, count: int, values: Int32s, order: Int32s, back: bool, moved: OutInt32s) -> None:
    for position in range(unsigned(len(order) * number // count), unsigned(len(order) * (number + 1) // count)):
        if back:
            moved[np.uint32(order[position])] = values[position]
        else:
            moved[position] = values[np.uint32(order[position])]
