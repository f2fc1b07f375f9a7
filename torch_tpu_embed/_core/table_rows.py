"""`TableRows`: reads and writes one table by id, whatever its layout and sharding."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._core import transfer
from torch_tpu_embed._core.initial import InitialValues
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.store import Fields
from torch_tpu_embed._plan import Field, ceil_div
from torch_tpu_embed._rules import WEIGHT


class TableRows(NamedTuple):
    """One table of a stack. Fields are `[rows, width]` on the host, and a rowwise slot has a width of 1."""

    stack: Stack
    member: int

    @property
    def size(self) -> int:
        return self.stack.plan.row_map.sizes[self.member]

    @property
    def fields(self) -> dict[str, Field]:
        return self.stack.plan.fields

    @property
    def is_sharded(self) -> bool:
        return self.stack.exchange.shards > 1

    @property
    def is_on_several_ranks(self) -> bool:
        """Whether other processes hold some of the rows, so that reading them all is collective."""
        return self.stack.exchange.parts < self.stack.exchange.shards

    def has_layout_of(self, other: "TableRows") -> bool:
        """Whether a lookup or a gradient that was made for one also serves the other."""
        return self.member == other.member and (
            self.stack is other.stack or _layout(self.stack) == _layout(other.stack)
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that users see of the weights and of each slot."""
        return {name: (self.size,) if one.rowwise else (self.size, one.width) for name, one in self.fields.items()}

    def view(self, name: str) -> Tensor | None:
        """A whole field that shares the table's memory, if it is stored in that form."""
        return None if self.is_sharded else self.stack.store.view(self.member, name)

    def adopt(self, name: str, whole: Tensor | None) -> bool:
        """Keeps a field in the memory of `whole` from now on, if it can. It returns whether it does."""
        view = self.view(name)
        if view is None or whole is None or type(whole) is not Tensor or not whole.is_contiguous():
            return False
        if (view.device, view.dtype) != (whole.device, whole.dtype) or whole.is_inference() or whole.is_neg():
            return False
        self.stack.store.replace_memory(self.member, name, whole if whole.ndim == 2 else whole.view(view.shape))
        return True

    # Blocks

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Ranges of ids that cover the table, each of which `read_own` and `write` take at once."""
        step = transfer.block_rows(self.stack) * self.stack.exchange.shards
        return ((start, min(start + step, self.size)) for start in range(0, self.size, step))

    def own_ids(self, start: int, stop: int) -> range:
        """The ids of a block that this process holds: all, unless a process group shards the table."""
        exchange = self.stack.exchange
        return range(start + exchange.first_shard, stop, exchange.shards // exchange.parts)

    def read_own(self, start: int, stop: int, names: Sequence[str]) -> Fields:
        """The rows of `own_ids`. On a mesh that spans hosts, every process must call."""
        count = len(self.own_ids(start, stop))
        return {name: _by_id(parts)[:count] for name, parts in self._read_parts(start, stop, names).items()}

    def write_own(self, start: int, values: Mapping[str, Tensor]) -> None:
        """The inverse of `read_own`. Fields that are not named keep their values."""
        if any(len(rows) for rows in values.values()):
            parts = self.stack.exchange.parts
            self._write_parts(start, {name: _by_shard(rows, parts) for name, rows in values.items()})

    def write(self, start: int, values: Mapping[str, Tensor]) -> None:
        """Takes all rows of the block that begins at `start`, and keeps those of `own_ids`."""
        exchange = self.stack.exchange
        own = slice(exchange.first_shard, exchange.first_shard + exchange.parts)
        self._write_parts(start, {name: _by_shard(rows, exchange.shards)[own] for name, rows in values.items()})

    def _first_row(self, start: int) -> int:
        return self.stack.plan.row_map.splits[self.member] + start // self.stack.exchange.shards

    def _read_parts(self, start: int, stop: int, names: Sequence[str]) -> Fields:
        first, count = self._first_row(start), ceil_div(stop - start, self.stack.exchange.shards)
        return transfer.read_rows(self.stack, transfer.row_block(self.stack, first, first + count), names)

    def _write_parts(self, start: int, parts: Mapping[str, Tensor]) -> None:
        first, count = self._first_row(start), next(iter(parts.values())).shape[1]
        transfer.write_rows(self.stack, transfer.row_block(self.stack, first, first + count), parts)

    # The whole table

    def read_all(self, names: Sequence[str]) -> Fields:
        """Whole fields: views where there are any, and else copies on the host. Every rank must call."""
        views = {name: view for name in names if (view := self.view(name)) is not None}
        if len(views) == len(names):
            return views
        device = "cpu" if self.stack.runtime.holds_values else "meta"
        fields = [self.fields[name] for name in names]
        whole = {one.name: torch.empty(self.size, one.width, dtype=one.dtype, device=device) for one in fields}
        if self.stack.runtime.holds_values:
            for start, stop in self.blocks():
                for name, parts in self._read_parts(start, stop, names).items():
                    shards = torch.cat(self.stack.exchange.ranks.gather_tensors(parts))
                    whole[name][start:stop] = _by_id(shards)[: stop - start]
        return whole

    def write_all(self, values: Mapping[str, Tensor]) -> None:
        if not values or not self.stack.runtime.holds_values:
            return
        on_host = {name: whole.detach().cpu() for name, whole in values.items()}
        for start, stop in self.blocks():
            self.write(start, {name: whole[start:stop] for name, whole in on_host.items()})

    def write_first_ranks(self, name: str, whole: Tensor | None) -> None:
        """Writes the field that the first rank passes. Every rank must call, and the others' values are not read."""
        exchange, width = self.stack.exchange, self.fields[name].width
        if not self.is_on_several_ranks:
            assert whole is not None
            self.write_all({name: whole})
            return
        on_host = whole.detach().cpu() if whole is not None and exchange.ranks.rank == 0 else None
        nothing = torch.empty(exchange.shards, 0, width, dtype=torch.float32, device="cpu")
        for start, stop in self.blocks() if self.stack.runtime.holds_values else ():
            sent = nothing if on_host is None else _by_shard(on_host[start:stop].float(), exchange.shards)
            self._write_parts(start, {name: exchange.ranks.all_to_all(list(sent))[0][None]})

    def read_on_device(self, name: str) -> Tensor:
        """A whole field, on the table's device. Unless other ranks hold some of it, no graph runs."""
        stack = self.stack
        if self.is_on_several_ranks or self.view(name) is not None or not stack.runtime.holds_values:
            return self.read_all([name])[name].to(stack.device)
        with stack.runtime.tracing():
            return self.in_order_of_ids(stack.exchange.to_global(stack.store.read(self._local_rows(), [name])[name]))

    def write_on_device(self, name: str, whole: Tensor) -> None:
        """The inverse of `read_on_device`, for a field that has no `view`."""
        stack = self.stack
        if self.is_on_several_ranks or not stack.runtime.holds_values:
            self.write_first_ranks(name, whole)
            return
        with stack.runtime.tracing(), self.writing(range(self.size if name == WEIGHT else 0)):
            values = self.in_order_of_shards(whole).flatten(0, 1) if self.is_sharded else whole.float()
            stack.store.write(self._local_rows(), {name: stack.exchange.to_local(values)})

    def in_order_of_shards(self, whole: Tensor) -> Tensor:
        """`[shards, local rows, width]` float32 values, from a whole field. Zeros fill the shorter shards."""
        shards = self.stack.exchange.shards
        return F.pad(whole.float(), (0, 0, 0, -len(whole) % shards)).view(-1, shards, whole.shape[1]).transpose(0, 1)

    def in_order_of_ids(self, joined: Tensor) -> Tensor:
        """A whole field, from the local rows of one shard after another."""
        if not self.is_sharded:
            return joined
        return _by_id(joined.view(self.stack.exchange.shards, -1, joined.shape[1]))[: self.size]

    def writing(self, ids: range) -> contextlib.AbstractContextManager[None]:
        """Tells trackers of a write to the weights of some rows, which this process all holds."""
        first, shards = self.stack.plan.row_map.splits[self.member], self.stack.exchange.shards
        rows = first + ids.start // shards, first + ceil_div(ids.stop, shards)
        return self.stack.changes.writing([self.member], lambda: [transfer.row_block(self.stack, *rows)])

    def _local_rows(self) -> Tensor:
        return self.stack.runtime.row_range(*self.stack.plan.row_map.member_rows(self.member))

    # Initial values

    def initialize(self, weights: InitialValues, *, keeps_slots: bool = False) -> None:
        for start, stop in self.blocks():
            self.write(
                start, {WEIGHT: weights(start, stop), **({} if keeps_slots else self.initial_slots(stop - start))}
            )

    def initial_slots(self, count: int) -> Fields:
        slots = (field for field in self.fields.values() if field.name != WEIGHT)
        return {
            slot.name: torch.tensor(slot.initial, dtype=slot.dtype, device="cpu").expand(count, slot.width)
            for slot in slots
        }

    def reset_slots(self, names: Sequence[str]) -> None:
        for start, stop in self.blocks() if names else ():
            self.write(start, {name: slot for name, slot in self.initial_slots(stop - start).items() if name in names})

    def zero_row(self, row_id: int) -> None:
        start = row_id - row_id % self.stack.exchange.shards
        parts = self._read_parts(start, start + 1, [WEIGHT])[WEIGHT].clone()
        if row_id in (own := self.own_ids(start, row_id + 1)):
            parts[own.index(row_id)] = 0
        self._write_parts(start, {WEIGHT: parts})


def _layout(stack: Stack) -> tuple[object, ...]:
    return type(stack), stack.device, stack.exchange.ranks, stack.plan.tables, stack.plan.row_map, stack.plan.dim


def _by_id(shards: Tensor) -> Tensor:
    """Interleaves `[shards, rows, width]` values, so that they are in the order of their ids."""
    return shards.transpose(0, 1).reshape(-1, shards.shape[2])


def _by_shard(rows: Tensor, shards: int) -> Tensor:
    """The inverse of `_by_id`. Shards that come up short repeat the first row."""
    if missing := -len(rows) % shards:
        rows = torch.cat([rows, rows[:1].expand(missing, -1)])
    return rows.reshape(-1, shards, rows.shape[1]).transpose(0, 1)
