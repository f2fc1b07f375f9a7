"""Pure data: which tables stack together, where a logical row lives, and which shard owns it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._config import MAX_ROWS, QuantizationConfig, TableConfig
from torch_tpu_embed._rules import Rule

# The index of a padding entry. It sorts last, and is out of range of everything that it could index.
NO_ROW = 2**31 - 1
WEIGHT = "weight"

Ids = TypeVar("Ids", np.ndarray, Tensor)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class RowMap:
    """Where the rows of stacked tables live.

    Id `i` belongs to shard `i % shards`, which spreads popular neighbours. Every shard holds the same number
    of *local rows*, table after table. A *key* numbers rows across shards: `shard * rows + local row`.
    """

    sizes: tuple[int, ...]
    shards: int = 1

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first local row of each table, and then the number of local rows."""
        return (0, *itertools.accumulate(ceil_div(size, self.shards) for size in self.sizes))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    def locate(self, member: int, ids: Ids) -> tuple[Ids, Ids]:
        """The shards and local rows of ids of the stack's table number `member`."""
        return ids % self.shards, ids // self.shards + self.starts[member]

    def write_keys(self, member: int, ids: np.ndarray, out: np.ndarray) -> None:
        if self.shards == 1:
            np.add(ids, self.starts[member], out=out, casting="unsafe")
        else:
            shard, row = self.locate(member, ids)
            np.add(shard * self.rows, row, out=out, casting="unsafe")


class Field(NamedTuple):
    """The weights, or one slot, of a stack: `[rows, width]` values."""

    name: str
    width: int
    dtype: torch.dtype
    initial: float = 0.0
    rowwise: bool = False


@dataclass(frozen=True)
class Stack:
    """Tables that are stored, looked up and updated as one. A table with no rule stands alone."""

    tables: tuple[int, ...]
    row_map: RowMap
    dim: int
    dtype: torch.dtype
    rule: Rule | None
    quantization: QuantizationConfig | None

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The weights, and then the rule's slots in the rule's order."""
        fields = [Field(WEIGHT, self.dim, self.dtype)]
        for name, initial, rowwise in self.rule._slots() if self.rule else ():
            fields.append(Field(name, 1 if rowwise else self.dim, torch.float32, initial, rowwise))
        return {field.name: field for field in fields}


def plan_stacks(tables: Sequence[TableConfig], shards: int) -> list[Stack]:
    """Stacks the tables that differ in nothing but size, combiner and learning rate."""
    groups: list[list[int]] = []
    open_groups: dict[object, list[int]] = {}
    for index, table in enumerate(tables):
        kind: object = index
        if table.optimizer and not table.optimizer._steps_every_row():
            rule = table.optimizer._without_rate()
            kind = (rule, table.dim, table.dtype, table.quantization_config, table.trainable)
        group = open_groups.get(kind)
        if group is None or sum(tables[i].vocabulary_size for i in [*group, index]) > MAX_ROWS:
            group = open_groups[kind] = []
            groups.append(group)
        group.append(index)

    stacks = []
    for group in groups:
        first = tables[group[0]]
        row_map = RowMap(tuple(tables[i].vocabulary_size for i in group), shards if first.optimizer else 1)
        stacks.append(Stack(tuple(group), row_map, first.dim, first.dtype, first.optimizer, first.quantization_config))
    return stacks
