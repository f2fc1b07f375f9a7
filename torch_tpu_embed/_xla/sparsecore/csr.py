"""The input of the SparseCore ops, built on the host.

A chip's bags are dealt to its cores in turn, and so are its local rows. The entries that one core asks of
another form a *partition*. Cores are numbered across chips, as `chip * cores + core`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu_embed._inputs.entries import Entries
from torch_tpu_embed._plan import NO_ROW, RowMap, ceil_div

ALIGNMENT = 8


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


class Grid(NamedTuple):
    chips: int
    cores: int  # on each chip

    @property
    def size(self) -> int:
        return self.chips * self.cores


class Limits(NamedTuple):
    """The static sizes of one call of an op."""

    ids: int  # entries in a partition
    distinct: int  # rows in a partition
    segment: int  # entries that one core asks for, with the gaps between partitions

    def holds(self, needs: "Limits") -> bool:
        return all(need <= limit for need, limit in zip(needs, self))


class Coo(NamedTuple):
    """Entries in ascending order of partition, row and sample, with no two alike in all three."""

    partitions: np.ndarray  # asking core * all cores + owning core
    rows: np.ndarray  # on the owning core
    samples: np.ndarray  # on the asking core
    gains: np.ndarray

    def select(self, which: np.ndarray) -> "Coo":
        return Coo(*(column[which] for column in self))


def route(parts: Sequence[Entries], row_map: RowMap, grid: Grid) -> Coo:
    """The entries of every chip. Repeats of an id in a bag become one entry, with their gains added."""
    chips = [_route_chip(chip, entries, row_map, grid) for chip, entries in enumerate(parts)]
    coo = Coo(*map(np.concatenate, zip(*chips)))
    firsts = np.flatnonzero(_begins_run(coo.partitions, coo.rows, coo.samples))
    if len(firsts) == len(coo.rows):
        return coo
    return coo.select(firsts)._replace(gains=np.add.reduceat(coo.gains, firsts))


def _route_chip(chip: int, entries: Entries, row_map: RowMap, grid: Grid) -> Coo:
    owning_chip, local_row = np.divmod(entries.addresses[entries.order], row_map.rows)
    rows, owning_core = np.divmod(local_row, grid.cores)
    samples, asking_core = np.divmod(entries.bags()[entries.order], grid.cores)
    partitions = asking_core * grid.size + owning_chip * grid.cores + owning_core
    gains = np.ones(len(rows), np.float32) if entries.gains is None else entries.gains[entries.order]
    # The entries already ascend by row and bag, and NumPy sorts narrow integers in linear time.
    order = np.argsort(partitions.astype(np.min_scalar_type(grid.cores * grid.size)), kind="stable")
    first = np.int64(chip * grid.cores * grid.size)
    return Coo(partitions.astype(np.int64) + first, rows, samples, gains.astype(np.float32)).select(order)


def _begins_run(*columns: np.ndarray) -> np.ndarray:
    begins = np.ones(len(columns[0]), bool)
    begins[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return begins


def join(coos: Sequence[Coo], samples: Sequence[int]) -> Coo:
    """Several batches as one. Each core's samples are the `samples[0]` of the first, then those of the next."""
    if len(coos) == 1:
        return coos[0]
    shifted = [coo._replace(samples=coo.samples + sum(samples[:index])) for index, coo in enumerate(coos)]
    coo = Coo(*map(np.concatenate, zip(*shifted)))
    return coo.select(np.argsort(coo.partitions << 32 | coo.rows, kind="stable"))


def local_rows(coo: Coo, grid: Grid) -> np.ndarray:
    """Each entry's row on its chip, as `RowMap` numbers them."""
    return coo.rows * grid.cores + coo.partitions % grid.cores


def owning_chips(coo: Coo, grid: Grid) -> np.ndarray:
    return coo.partitions % grid.size // grid.cores


def _counts(partitions: np.ndarray, grid: Grid) -> np.ndarray:
    return np.bincount(partitions, minlength=grid.size**2).reshape(grid.size, grid.size)


def _aligned(counts: np.ndarray) -> np.ndarray:
    return counts + -counts % ALIGNMENT


def measure(coo: Coo, grid: Grid) -> Limits:
    """The least limits that hold the entries."""
    counts = _counts(coo.partitions, grid)
    distinct = _counts(coo.partitions[_begins_run(coo.partitions, coo.rows)], grid)
    return Limits(int(counts.max()), int(distinct.max()), int(_aligned(counts).sum(1).max()))


def split(coo: Coo, grid: Grid, limits: Limits, most: int) -> list[Coo] | None:
    """At most `most` batches within `limits`, or None. All entries of a row stay in one, so it steps once."""
    needs = measure(coo, grid)
    if limits.holds(needs):
        return [coo]
    _, ranks = np.unique(coo.partitions % grid.size << 32 | coo.rows, return_inverse=True)
    for count in range(max(map(ceil_div, needs, limits)), most + 1):
        pieces = [coo.select(ranks % count == piece) for piece in range(count)]
        if all(limits.holds(measure(piece, grid)) for piece in pieces):
            return pieces
    return None


def pack(coo: Coo, grid: Grid, segment: int) -> list[np.ndarray]:
    """The ops' four buffers, each `[chips, ...]`: pointers, rows, samples and gains.

    Each core has a segment of the last three, in which every partition starts at a multiple of 8. A pointer
    is the end of a partition within its segment. A core has at least 8; the spare ones end empty partitions.
    """
    counts = _counts(coo.partitions, grid)
    aligned_ends = _aligned(counts).cumsum(1)
    starts = aligned_ends - _aligned(counts)
    spare = np.repeat(aligned_ends[:, -1:], max(ALIGNMENT - grid.size, 0), 1)
    buffers = [np.concatenate([starts + counts, spare], 1).astype(np.int32)]

    shifts = (starts + np.arange(grid.size)[:, None] * segment).ravel() - (counts.cumsum() - counts.ravel())
    positions = np.arange(len(coo.rows)) + shifts[coo.partitions]
    for column, gap in ((coo.rows, np.int32(NO_ROW)), (coo.samples, np.int32(NO_ROW)), (coo.gains, np.float32("nan"))):
        buffers.append(np.full(grid.size * segment, gap))
        buffers[-1][positions] = column
    return [buffer.reshape(grid.chips, -1) for buffer in buffers]
