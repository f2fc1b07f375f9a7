"""The backend for XLA devices: packed rows, static shapes, and no op that falls back to the host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _xla
from torch_tpu_embed._backends import ops
from torch_tpu_embed._backends.buffers import PackedBuffer, settle
from torch_tpu_embed._backends.capacity import Sizes
from torch_tpu_embed._backends.packing import plan_packings
from torch_tpu_embed._backends.rows import RowBackend, RowGradient, request_rows
from torch_tpu_embed._distributed.exchange import Exchange
from torch_tpu_embed._inputs.entries import StackBatch
from torch_tpu_embed._plan import NO_ROW, WEIGHT, Stack, ceil_div


class _Saved(NamedTuple):
    """A lookup of host ids. The lists have an array for each part."""

    asked: Tensor
    batch: StackBatch
    places: list[np.ndarray]  # of each entry's row among those fetched, with the entries sorted by key
    bags: list[np.ndarray]  # of each entry, in the order of the input
    length: int


class _SavedIds(NamedTuple):
    """A lookup of device ids."""

    asked: Tensor
    id_count: int


def _padded(arrays: Sequence[np.ndarray], length: int, fill: int) -> np.ndarray:
    padded = np.empty((len(arrays), length), arrays[0].dtype)
    for row, array in zip(padded, arrays):
        row[: len(array)], row[len(array) :] = array, fill
    return padded


class XlaBackend(RowBackend):
    """Holds packed buffers, or for a table with no rule, reads its ordinary `parameter`."""

    def __init__(
        self,
        stack: Stack,
        exchange: Exchange,
        device: torch.device,
        buffers: Sequence[PackedBuffer] = (),
        parameter: Tensor | None = None,
    ) -> None:
        super().__init__(stack, exchange, device)
        self.buffers, self._parameter = buffers, parameter

    @classmethod
    def allocate(cls, stack: Stack, exchange: Exchange, device: torch.device, *, abstract: bool) -> "XlaBackend":
        packings = plan_packings(list(stack.fields.values()))
        buffers = [PackedBuffer(packing, stack.row_map.rows, exchange, device, abstract) for packing in packings]
        return cls(stack, exchange, device, buffers)

    def _block(self, start: int, stop: int) -> Tensor:
        """Local rows, padded so that every block shares one compiled program."""
        rows = [np.arange(start, stop, dtype=np.int32)] * self.exchange.parts
        return self.exchange.upload([_padded(rows, self.block_rows, NO_ROW)], self.device)[0]

    def read(self, start: int, stop: int, names: Sequence[str]) -> dict[str, Tensor]:
        settle(self.buffers)
        fields = self._trace_read(start, stop, names)
        _xla.sync()
        shape = (self.exchange.parts, self.block_rows, -1)
        return {name: fields[name].cpu().view(shape)[:, : stop - start] for name in names}

    def _trace_read(self, start: int, stop: int, names: Sequence[str]) -> dict[str, Tensor]:
        rows, fields = self._block(start, stop), {}
        for buffer in self.buffers:
            if set(names) & set(buffer.names):
                fields.update(buffer.read(rows))
        return {name: self.exchange.replicate(fields[name]) for name in names}

    def write(self, start: int, values: Mapping[str, Tensor]) -> None:
        settle(self.buffers)
        self._trace_write(start, values)
        _xla.sync()

    def _trace_write(self, start: int, values: Mapping[str, Tensor]) -> None:
        arrays = []
        for block in values.values():
            parts, count, width = block.shape
            arrays.append(np.zeros((parts, self.block_rows, width), np.float32))
            torch.from_numpy(arrays[-1])[:, :count] = block
        uploaded = dict(zip(values, self.exchange.upload(arrays, self.device)))
        rows = self._block(start, start + count)
        for buffer in self.buffers:
            buffer.write(rows, uploaded)

    def weight(self, member: int) -> Tensor:
        start, stop = self.stack.row_map.starts[member : member + 2]
        return self._gather(self._row_range(start, stop))

    def lookup(self, batch: StackBatch, needs: Sizes, capacity: Sizes) -> tuple[list[Tensor], _Saved]:
        first, counts, row_map = batch.parts[0], batch.bag_counts(), self.stack.row_map
        pools = first.splits is not None
        length = capacity[0] if pools else len(first.keys)
        request = request_rows(row_map, batch, min(capacity[1], row_map.rows))
        places, picks = [], []
        for entries, place in zip(batch.parts, request.places):
            places.append(np.repeat(place, np.diff(entries.starts)))
            picks.append(np.empty_like(entries.keys))
            picks[-1][entries.order] = places[-1]
        bags = [entries.bags() for entries in batch.parts]

        arrays = [request.rows, _padded(picks, max(length, 1), 0)]
        if pools:
            arrays.append(_padded(bags, length, NO_ROW))
        if first.gains is not None:
            arrays.append(_padded([entries.gains for entries in batch.parts], length, 0))  # type: ignore[misc]
        wanted, *operands = self.exchange.upload(arrays, self.device)
        asked, rows = self._fetch(wanted)
        if pools:
            (pooled,) = ops.pool(rows, *self._in_precision(operands), count=max(sum(counts), 1))
        else:
            (pooled,) = ops.take(rows, *operands)
        pieces = ops.split(pooled.to(self.stack.dtype), counts=tuple(counts))
        saved = _Saved(self.exchange.joined(asked), batch, places, bags, max(length, 1))
        return self._activations(pieces, batch.shapes), saved

    def _in_precision(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return [one.to(self._precision) if one.is_floating_point() else one for one in operands]

    def lookup_ids(self, ids: Tensor) -> tuple[list[Tensor], _SavedIds]:
        """Device ids cannot be counted in advance, so each shard is sent a slot for every id."""
        exchange, count = self.exchange, ids.shape[0]
        length = max(ceil_div(count, exchange.parts), 1)
        if exchange.parts > 1 or not count:
            ids = exchange.local(torch.nn.functional.pad(ids, (0, length * exchange.parts - count), value=-1))
        wanted, picks = ops.route_ids(ids, shards=exchange.shards)
        asked, rows = self._fetch(wanted)
        if exchange.shards > 1:
            (rows,) = ops.take(rows, picks)
        rows = rows.masked_fill(ids[:, None] < 0, 0).to(self.stack.dtype)
        return self._activations([rows], [(count,)]), _SavedIds(exchange.joined(asked), count)

    def gradient(self, saved: _Saved | _SavedIds, gradients: Sequence[Tensor | None]) -> RowGradient:
        if isinstance(saved, _SavedIds):
            length = max(ceil_div(saved.id_count, self.exchange.parts), 1)
            (values,) = self._bag_gradients(gradients if saved.id_count else [None], [length])
            values = values.repeat(self.exchange.shards, 1)  # a new tensor even for one: the caller may reuse its own
            return self._send_back(saved.asked, values, distinct=False)

        parts, length, counts = saved.batch.parts, saved.length, saved.batch.bag_counts()
        bags = [bag.take(entries.order) for bag, entries in zip(saved.bags, parts)]
        arrays = [_padded(bags, length, 0), _padded(saved.places, length, NO_ROW)]
        if parts[0].gains is not None:
            arrays.append(_padded([e.gains.take(e.order) for e in parts], length, 0))  # type: ignore[union-attr]
        pieces = self._bag_gradients(gradients, counts) if sum(counts) else self._bag_gradients([None], [1])
        operands = self._in_precision(self.exchange.upload(arrays, self.device))
        (values,) = ops.pool(torch.cat(pieces), *operands, count=saved.asked.shape[0] // self.exchange.parts)
        return self._send_back(saved.asked, values, distinct=True)

    def _row_range(self, start: int, stop: int) -> Tensor:
        return ops.row_range(torch.zeros((), device=self.device), start=start, stop=stop)[0]

    def _gather(self, rows: Tensor) -> Tensor:
        if self._parameter is not None:
            return ops.take(self._parameter, rows)[0]
        return self.buffers[0].read(rows)[WEIGHT]

    def _sum_by_row(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        distinct, sums = ops.sum_by_row(rows, values, count=min(rows.shape[0], self.stack.row_map.rows))
        return distinct, sums

    def _add_rows(self, dense: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return ops.add_rows(dense, rows, values)[0]

    def _per_row(self, rows: Tensor, by_member: np.ndarray) -> Tensor:
        # Uploaded as data: a Python number would be compiled in whenever it is 0 or 1.
        (values,) = self.exchange.upload([np.tile(by_member, (self.exchange.parts, 1))], self.device)
        return ops.look_up_by_range(rows, values, edges=self.stack.row_map.starts[1:-1])[0]

    def _update_rows(self, gradient: RowGradient, rates: np.ndarray) -> None:
        rows, values, _, live = gradient
        old = {name: field for buffer in self.buffers for name, field in buffer.read(rows).items()}
        new = self._apply_rule(old, values, self._per_row(rows, rates).unsqueeze(1))
        for buffer in self.buffers:
            buffer.write(rows, new, live)
