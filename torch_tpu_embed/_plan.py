"""Pure data: which tables stack together, where a logical row lives, and which shard owns it."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._config import MAX_ROWS, QuantizationConfig, TableConfig, Vocabulary
from torch_tpu_embed._rules import WEIGHT, Formula

# The index of a padding entry. It sorts last, and is out of range of everything that it could index.
NO_ROW = 2**31 - 1

Ids = TypeVar("Ids", np.ndarray, Tensor)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class RowMap:
    """Where the rows of stacked tables live.

    Id `i` belongs to shard `i % shards`, which spreads popular neighbours. Every shard holds the same number
    of *local rows*, table after table. An *address* numbers rows across shards: `shard * rows + local row`.
    """

    sizes: tuple[int, ...]
    shards: int = 1

    @cached_property
    def splits(self) -> tuple[int, ...]:
        """The first local row of each table, and then the number of local rows."""
        return (0, *itertools.accumulate(ceil_div(size, self.shards) for size in self.sizes))

    @property
    def rows(self) -> int:
        return self.splits[-1]

    def member_rows(self, member: int) -> tuple[int, int]:
        """The first local row of the stack's table number `member`, and the row after its last."""
        return self.splits[member], self.splits[member + 1]

    def members_of(self, rows: np.ndarray) -> range:
        """The tables from that of the lowest of some local rows to that of the highest. Padding is in none."""
        lowest, highest = rows.min(initial=NO_ROW), rows.max(initial=-1, where=rows != NO_ROW)
        return range(bisect.bisect_right(self.splits, lowest) - 1, bisect.bisect_right(self.splits, highest))

    def first_id(self, member: int) -> int:
        """Where a table begins, as an id of the first table that lies past that table's end."""
        return self.splits[member] * self.shards

    def locate(self, member: int, ids: Ids) -> tuple[Ids, Ids]:
        """The shards and local rows of ids of the stack's table number `member`."""
        return ids % self.shards, ids // self.shards + self.splits[member]

    def write_addresses(self, member: int, ids: np.ndarray, out: np.ndarray) -> None:
        if self.shards == 1:
            np.add(ids, self.splits[member], out=out, casting="unsafe")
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
class StackPlan:
    """Tables that are stored, looked up and updated as one. A table's number among them is its *member* number."""

    tables: tuple[int, ...]  # their numbers in their module
    row_map: RowMap
    dim: int
    dtype: torch.dtype
    formula: Formula | None  # With none, the table is one ordinary tensor. It stands alone, and is not sharded.
    quantization: QuantizationConfig | None

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The weights, and then the rule's slots in the rule's order."""
        fields = [Field(WEIGHT, self.dim, self.dtype)]
        for name, initial, rowwise in self.formula.slots if self.formula else ():
            fields.append(Field(name, 1 if rowwise else self.dim, torch.float32, initial, rowwise))
        return {field.name: field for field in fields}

    @cached_property
    def precision(self) -> torch.dtype:
        """The dtype in which rows and gradients are summed."""
        return torch.promote_types(self.dtype, torch.float32)

    @cached_property
    def has_dense_gradient(self) -> bool:
        """Whether every row has a gradient, which is 0 if it was not looked up. Such a table stands alone."""
        return self.formula is None or self.formula.steps_every_row


def plan_stacks(tables: Sequence[TableConfig], shards: int) -> list[StackPlan]:
    """Stacks the tables that differ in nothing but size, combiner, learning rate and the details of their keys."""
    stacks: list[list[int]] = []
    open_stacks: dict[object, list[int]] = {}
    for number, table in enumerate(tables):
        kind: object = number
        if table.optimizer and not (formula := Formula.of(table.optimizer)).steps_every_row:
            has_vocabulary = isinstance(table.keys, Vocabulary)
            kind = (formula, table.dim, table.dtype, table.quantization_config, table.trainable, has_vocabulary)
        stack = open_stacks.get(kind)
        if stack is None or sum(tables[i].vocabulary_size for i in [*stack, number]) > MAX_ROWS:
            stack = open_stacks[kind] = []
            stacks.append(stack)
        stack.append(number)
    return [plan_stack(tables, numbers, shards) for numbers in stacks]


def plan_stack(tables: Sequence[TableConfig], numbers: Sequence[int], shards: int) -> StackPlan:
    """The plan of the stack whose members are `tables[number] for number in numbers`."""
    first = tables[numbers[0]]
    formula = Formula.of(first.optimizer) if first.optimizer else None
    row_map = RowMap(tuple(tables[number].vocabulary_size for number in numbers), shards if formula else 1)
    return StackPlan(tuple(numbers), row_map, first.dim, first.dtype, formula, first.quantization_config)
