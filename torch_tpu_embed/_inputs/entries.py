"""Joins the bags of a stack's features, and finds their distinct rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu_embed._inputs.bags import Bags, bag_of_entries
from torch_tpu_embed._inputs.kinds import check_size
from torch_tpu_embed._plan import RowMap, ceil_div


class Entries(NamedTuple):
    """One device's lookups in one stack, in arrays of their own."""

    keys: np.ndarray  # [entries] int32: the row that each entry reads, as a key of the RowMap
    splits: np.ndarray | None  # [bags + 1] int32, as in Bags
    gains: np.ndarray | None  # [entries] as in Bags
    distinct: np.ndarray  # [rows] int32: the keys without repeats, ascending
    order: np.ndarray  # [entries] the entries, sorted by key
    starts: np.ndarray  # [rows + 1] where each distinct key begins in `order`

    def bags(self) -> np.ndarray:
        """The bag of each entry."""
        return np.arange(len(self.keys), dtype=np.int32) if self.splits is None else bag_of_entries(self.splits)


class StackBatch(NamedTuple):
    """A batch's lookups in one stack. On a mesh each device has a part: an equal run of every feature's
    samples, filled up with empty bags."""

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
    bounds = bags.bounds()
    bounds = np.pad(bounds, (0, size * parts + 1 - len(bounds)), "edge")
    pieces = []
    for part in range(parts):
        splits = bounds[part * size : (part + 1) * size + 1]
        run = slice(splits[0], splits[-1])
        gains = None if bags.gains is None else bags.gains[run]
        pieces.append(Bags(bags.ids[run], splits - splits[0], gains, (size,)))
    return pieces


def _join(row_map: RowMap, members: Sequence[int], bags: Sequence[Bags]) -> Entries:
    edges = np.cumsum([0, *(len(feature.ids) for feature in bags)]).tolist()
    keys = np.empty(edges[-1], np.int32)
    for member, feature, start, stop in zip(members, bags, edges, edges[1:]):
        row_map.write_keys(member, feature.ids, keys[start:stop])

    splits = gains = None
    if any(feature.splits is not None for feature in bags):
        ends = [feature.bounds()[1:] + start for feature, start in zip(bags, edges)]
        splits = np.concatenate([[0], *ends], dtype=np.int32, casting="unsafe")
    if any(feature.gains is not None for feature in bags):
        gains = np.concatenate([np.ones(len(f.ids), np.float32) if f.gains is None else f.gains for f in bags])
    return Entries(keys, splits, gains, *_deduplicate(keys, row_map.shards * row_map.rows))


def _deduplicate(keys: np.ndarray, key_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """NumPy sorts integers of at most 16 bits by radix, so two such digits sort in linear time. That also
    avoids its AVX-512 quicksort, which is several times slower on some AMD processors."""
    high = (keys >> 16).astype(np.uint8 if key_count <= 1 << 24 else np.uint16)
    order = np.lexsort((keys.astype(np.uint16), high))
    ascending = keys.take(order)
    begins = np.ones(len(keys) + 1, bool)
    np.not_equal(ascending[1:], ascending[:-1], out=begins[1:-1])
    starts = np.flatnonzero(begins)
    return ascending.take(starts[:-1]), order, starts
