"""Joins the bags of a stack's features, and finds their distinct rows."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from torch_tpu_embed._compiled import memory
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.errors import check_size
from torch_tpu_embed._plan import RowMap, ceil_div


class Entries(NamedTuple):
    """One device's lookups in one stack, in arrays of their own."""

    addresses: np.ndarray  # [entries] int32: the row that each entry reads, as the RowMap numbers it
    splits: np.ndarray | None  # [bags + 1] int32, as in Bags
    gains: np.ndarray | None  # [entries] as in Bags
    distinct: np.ndarray  # [rows] int32: the addresses without repeats, ascending
    order: np.ndarray  # [entries] int32: the entries, sorted by address
    order_splits: np.ndarray  # [rows + 1] int32: divides `order` into one run for each distinct address

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, tuple(self)

    def bags(self) -> np.ndarray:
        """The bag of each entry."""
        if self.splits is None:
            return np.arange(len(self.addresses), dtype=np.int32)
        return _sorting().repeat(np.arange(len(self.splits) - 1, dtype=np.int32), self.splits)

    def by_address(self, values: np.ndarray) -> np.ndarray:
        """An int32 or float32 value for each entry, in `order`."""
        return _sorting().permute(values, self.order, back=False)

    def sorted_bags(self) -> np.ndarray:
        return self.order if self.splits is None else _sorting().sorted_bags(self.splits, self.order)

    def sorted_gains(self) -> np.ndarray | None:
        return None if self.gains is None else self.by_address(self.gains)

    def spread(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives each entry the int32 value of its distinct address: in the order of the input, and in `order`."""
        ascending = _sorting().repeat(values, self.order_splits)
        return _sorting().permute(ascending, self.order, back=True), ascending

    def by_feature(self, bag_counts: Sequence[int]) -> Iterator[tuple[np.ndarray, Any, Any]]:
        """Each feature's own `addresses`, `splits` and `gains`, given how many bags each has."""
        for first, last in itertools.pairwise([0, *itertools.accumulate(bag_counts)]):
            if self.splits is None:
                yield self.addresses[first:last], None, None
                continue
            splits = self.splits[first : last + 1]
            run = slice(splits[0], splits[-1])
            yield self.addresses[run], splits - splits[0], None if self.gains is None else self.gains[run]


def _unpickled(*arrays: Any) -> Entries:
    """Compiled code trusts the runs of `Entries`, so those that come from another process are checked."""
    addresses, splits, gains, distinct, order, order_splits = arrays
    count = len(addresses)
    is_whole = len(order) == count and len(order_splits) == len(distinct) + 1
    is_whole &= (gains is None or len(gains) == count) and (not count or order.view(np.uint32).max() < count)
    for runs in (order_splits, splits):
        is_whole &= runs is None or (runs[0] == 0 and runs[-1] == count and (runs[1:] >= runs[:-1]).all())
    if not is_whole:
        raise ValueError("This pickled Batch is damaged. Make it again with prepare.")
    return Entries(*arrays)


class StackBatch(NamedTuple):
    """A batch's lookups in one stack.

    On a mesh each device has a part: an equal run of every feature's samples, filled up with empty bags.
    """

    parts: tuple[Entries, ...]
    shapes: tuple[tuple[int, ...], ...]  # of each feature's output, without dim

    def bag_counts(self) -> list[int]:
        """The number of bags that each feature has in one part."""
        return [_part_size(shape, len(self.parts)) for shape in self.shapes]


def stack_bags(row_map: RowMap, members: Sequence[int], bags: Sequence[Bags], parts: int) -> StackBatch:
    """`bags[i]` reads the stack's table number `members[i]`."""
    check_size(sum(len(feature.ids) for feature in bags), "ids", "One lookup")
    check_size(sum(math.prod(feature.shape) for feature in bags), "output vectors", "One lookup")
    runs = [bags] if parts == 1 else zip(*(_divide(feature, parts) for feature in bags))
    return StackBatch(tuple(_join(row_map, members, run) for run in runs), tuple(feature.shape for feature in bags))


def _part_size(shape: tuple[int, ...], parts: int) -> int:
    return ceil_div(shape[0], parts) * math.prod(shape[1:])


def _divide(bags: Bags, parts: int) -> list[Bags]:
    size = _part_size(bags.shape, parts)
    if bags.splits is None and size * parts == len(bags.ids):
        return [Bags(ids, None, None, (size,)) for ids in np.split(bags.ids, parts)]
    all_splits = bags.explicit_splits()
    all_splits = np.pad(all_splits, (0, size * parts + 1 - len(all_splits)), "edge")
    pieces = []
    for part in range(parts):
        splits = all_splits[part * size : (part + 1) * size + 1]
        run = slice(splits[0], splits[-1])
        gains = None if bags.gains is None else bags.gains[run]
        pieces.append(Bags(bags.ids[run], splits - splits[0], gains, (size,)))
    return pieces


def _join(row_map: RowMap, members: Sequence[int], bags: Sequence[Bags]) -> Entries:
    feature_splits = [0, *itertools.accumulate([len(feature.ids) for feature in bags])]
    addresses = memory.empty((feature_splits[-1],), np.int32)
    for member, feature, start, stop in zip(members, bags, feature_splits, feature_splits[1:]):
        row_map.write_addresses(member, feature.ids, addresses[start:stop])

    splits = gains = None
    if len(bags) == 1:
        splits = None if bags[0].splits is None else bags[0].splits.astype(np.int32)
    elif any(feature.splits is not None for feature in bags):
        ends = [feature.explicit_splits()[1:] + start for feature, start in zip(bags, feature_splits)]
        splits = np.concatenate([[0], *ends], dtype=np.int32, casting="unsafe")
    if any(feature.gains is not None for feature in bags):
        gains = np.concatenate([np.ones(len(f.ids), np.float32) if f.gains is None else f.gains for f in bags])
    if row_map.shards > 1:
        return deduplicated(addresses, splits, gains, row_map.shards * row_map.rows)
    # The features of a table are neighbours, so each table's entries can be sorted by themselves.
    stops = dict(zip(members, feature_splits[1:]))
    starts = [0, *stops.values()]
    runs = [(start, stop, *row_map.member_rows(member)) for start, (member, stop) in zip(starts, stops.items())]
    return Entries(addresses, splits, gains, *_sorting().deduplicate(addresses, runs))


def deduplicated(addresses: np.ndarray, splits: np.ndarray | None, gains: np.ndarray | None, limit: int) -> Entries:
    """The entries of int32 addresses, all below `limit`."""
    return Entries(addresses, splits, gains, *_sorting().deduplicate(addresses, [(0, len(addresses), 0, limit)]))


@functools.cache
def _sorting() -> ModuleType:
    """It imports Numba, so the first batch imports it."""
    from torch_tpu_embed._inputs import sorting

    return sorting
