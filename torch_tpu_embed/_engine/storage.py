"""Reads and writes a table by id, a block at a time, whatever its layout and sharding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu_embed._backends.base import Backend
from torch_tpu_embed._config import Initializer
from torch_tpu_embed._engine.autograd import device_work
from torch_tpu_embed._engine.initial import initial_values
from torch_tpu_embed._plan import WEIGHT, Field, ceil_div


class Storage(NamedTuple):
    """One table of a backend. Fields are `[rows, width]` on the host, a rowwise slot of width 1."""

    backend: Backend
    member: int

    @property
    def size(self) -> int:
        return self.backend.stack.row_map.sizes[self.member]

    @property
    def fields(self) -> dict[str, Field]:
        return self.backend.stack.fields

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Ranges of ids that cover the table, each of which `read_own` and `write` take at once."""
        step = self.backend.block_rows * self.backend.exchange.shards
        return ((start, min(start + step, self.size)) for start in range(0, self.size, step))

    def own_ids(self, start: int, stop: int) -> range:
        """The ids of a block that this process holds: all, unless a process group shards the table."""
        exchange = self.backend.exchange
        return range(start + exchange.first_shard, stop, exchange.shards // exchange.parts)

    def _first_row(self, start: int) -> int:
        return self.backend.stack.row_map.starts[self.member] + start // self.backend.exchange.shards

    def _read(self, start: int, stop: int, names: Sequence[str]) -> dict[str, Tensor]:
        first = self._first_row(start)
        with device_work(self.backend.device):
            return self.backend.read(first, first + ceil_div(stop - start, self.backend.exchange.shards), names)

    def read_own(self, start: int, stop: int, names: Sequence[str]) -> dict[str, Tensor]:
        """The rows of `own_ids`. On a mesh that spans hosts, every process must call."""
        count = len(self.own_ids(start, stop))
        return {name: _by_id(parts)[:count] for name, parts in self._read(start, stop, names).items()}

    def write_own(self, start: int, values: Mapping[str, Tensor]) -> None:
        """The inverse of `read_own`. Fields that are not named keep their values."""
        if any(len(rows) for rows in values.values()):
            own = {name: _by_shard(rows, self.backend.exchange.parts) for name, rows in values.items()}
            self._write(start, own)

    def write(self, start: int, values: Mapping[str, Tensor]) -> None:
        """Takes all rows of the block that begins at `start`, and keeps those of `own_ids`."""
        exchange = self.backend.exchange
        own = slice(exchange.first_shard, exchange.first_shard + exchange.parts)
        self._write(start, {name: _by_shard(rows, exchange.shards)[own] for name, rows in values.items()})

    def _write(self, start: int, parts: Mapping[str, Tensor]) -> None:
        with device_work(self.backend.device):
            self.backend.write(self._first_row(start), parts)

    def read_all(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Whole fields: the storage itself where it has that form, else a copy on the host. With a process
        group, every rank must call."""
        views = {name: view for name in names if (view := self.backend.view(self.member, name)) is not None}
        if len(views) == len(names):
            return views
        device = "meta" if self.backend.device.type == "meta" else "cpu"
        fields = [self.fields[name] for name in names]
        whole = {f.name: torch.empty(self.size, f.width, dtype=f.dtype, device=device) for f in fields}
        for start, stop in self.blocks() if device == "cpu" else ():
            for name, parts in self._read(start, stop, names).items():
                shards = torch.cat(self.backend.exchange.gather_on_host(parts))
                whole[name][start:stop] = _by_id(shards)[: stop - start]
        return whole

    def write_all(self, values: Mapping[str, Tensor]) -> None:
        on_host = {name: whole.detach().cpu() for name, whole in values.items()}
        for start, stop in self.blocks() if values else ():
            self.write(start, {name: whole[start:stop] for name, whole in on_host.items()})

    def zero_row(self, row_id: int) -> None:
        start = row_id - row_id % self.backend.exchange.shards
        parts = self._read(start, start + 1, [WEIGHT])[WEIGHT].clone()
        if row_id in (own := self.own_ids(start, row_id + 1)):
            parts[own.index(row_id)] = 0
        self._write(start, {WEIGHT: parts})

    def initialize(self, name: str, initializer: Initializer | None) -> None:
        weights = initial_values(name, initializer, self.size, self.backend.stack.dim)
        for start, stop in self.blocks():
            self.write(start, {WEIGHT: weights(start, stop), **self.initial_slots(stop - start)})

    def initial_slots(self, rows: int) -> dict[str, Tensor]:
        slots = (field for field in self.fields.values() if field.name != WEIGHT)
        return {slot.name: torch.tensor(slot.initial, device="cpu").expand(rows, slot.width) for slot in slots}


def _by_id(shards: Tensor) -> Tensor:
    """`[shards, rows, width]`, interleaved."""
    return shards.transpose(0, 1).reshape(-1, shards.shape[2])


def _by_shard(rows: Tensor, shards: int) -> Tensor:
    """The inverse of `_by_id`. Shards that come up short repeat the first row."""
    if missing := -len(rows) % shards:
        rows = torch.cat([rows, rows[:1].expand(missing, -1)])
    return rows.reshape(-1, shards, rows.shape[1]).transpose(0, 1)


def copy_rows(source: Backend, target: Backend) -> None:
    """Copies every field between two backends of one stack and one sharding."""
    rows, step = source.stack.row_map.rows, min(source.block_rows, target.block_rows)
    for start in range(0, rows, step):
        with device_work(source.device):
            block = source.read(start, min(start + step, rows), list(source.stack.fields))
        with device_work(target.device):
            target.write(start, block)
