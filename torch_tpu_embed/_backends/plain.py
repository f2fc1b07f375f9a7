"""The backend for CPU and CUDA: one ordinary tensor per field, and no padding beyond the exchange's."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._backends.capacity import Sizes
from torch_tpu_embed._backends.rows import RowBackend, RowGradient, request_rows
from torch_tpu_embed._distributed.exchange import Exchange
from torch_tpu_embed._inputs.entries import Entries, StackBatch
from torch_tpu_embed._plan import NO_ROW, WEIGHT, Field, Stack

# On a CPU the rule runs on blocks of this many elements, whose temporaries stay in the cache.
_CPU_BLOCK = 1 << 17
_CACHE_LINE = 64


class _Saved(NamedTuple):
    entries: Entries
    counts: list[int]
    asked: Tensor
    places: Tensor | None  # of the distinct rows among those fetched, if they were padded for an exchange


class PlainBackend(RowBackend):
    def __init__(self, stack: Stack, exchange: Exchange, fields: dict[str, Tensor]) -> None:
        super().__init__(stack, exchange, fields[WEIGHT].device)
        self._fields = fields

    @classmethod
    def allocate(cls, stack: Stack, exchange: Exchange, device: torch.device) -> "PlainBackend":
        fields = {name: _empty(stack.row_map.rows, field, device) for name, field in stack.fields.items()}
        return cls(stack, exchange, fields)

    def read(self, start: int, stop: int, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: self._fields[name][None, start:stop].to("cpu", copy=True) for name in names}

    def write(self, start: int, values: Mapping[str, Tensor]) -> None:
        for name, block in values.items():
            self._fields[name][start : start + block.shape[1]] = block[0]

    def view(self, member: int, name: str) -> Tensor | None:
        start, stop = self.stack.row_map.starts[member : member + 2]
        return self._fields[name][start:stop].detach() if self.exchange.shards == 1 else None

    def replace_memory(self, convert: Callable[[Tensor], Tensor], names: Sequence[str]) -> None:
        self._fields.update({name: convert(self._fields[name]) for name in names})

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _pool(self, source: Tensor, picks: np.ndarray, splits: np.ndarray | None, gains: np.ndarray | None) -> Tensor:
        """Sums runs of `source[picks] * gains`."""
        if splits is None:
            return source.index_select(0, self._tensor(picks))
        if not len(picks):
            return source.new_zeros(len(splits) - 1, source.shape[1])
        return F.embedding_bag(
            self._tensor(picks),
            source,
            self._tensor(splits),
            mode="sum",
            per_sample_weights=None if gains is None else self._tensor(gains).to(source.dtype),
            include_last_offset=True,
        )

    def lookup(self, batch: StackBatch, needs: Sizes, capacity: Sizes) -> tuple[list[Tensor], _Saved]:
        (entries,), stack = batch.parts, self.stack
        if self.exchange.shards == 1 and stack.dtype == self._precision and not stack.quantization:
            asked, places = self._tensor(entries.distinct), None
            source, picks = self._fields[WEIGHT], entries.keys
        else:
            wanted, (place,) = request_rows(stack.row_map, batch, needs[1])
            asked, source = self._fetch(self._tensor(wanted[0]))
            places, picks = self._tensor(place).long(), np.empty_like(entries.keys)
            picks[entries.order] = np.repeat(place, np.diff(entries.starts))
        pooled = self._pool(source, picks, entries.splits, entries.gains).to(stack.dtype)
        counts = batch.bag_counts()
        # Detached, and with version counters of their own, the outputs can each be changed in place.
        outputs = self._activations(pooled.unsafe_split_with_sizes(counts), batch.shapes)
        return [output.detach() for output in outputs], _Saved(entries, counts, asked, places)

    def gradient(self, saved: _Saved, gradients: Sequence[Tensor | None]) -> RowGradient:
        entries, counts, asked, places = saved
        pieces = self._bag_gradients(gradients, counts)
        source = pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces)
        bags = entries.order if entries.splits is None else entries.bags().take(entries.order)
        gains = None if entries.gains is None else entries.gains.take(entries.order)
        values = self._pool(source, bags, entries.starts, gains)
        if places is not None:
            values = values.new_zeros(len(asked), self.stack.dim).index_copy_(0, places, values)
        return self._send_back(asked, values, distinct=True)

    def _row_range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self.device)

    def _gather(self, rows: Tensor) -> Tensor:
        return self._fields[WEIGHT].index_select(0, rows.clamp(max=self.stack.row_map.rows - 1))

    def _sum_by_row(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ascending, order = rows.sort(stable=True)
        count = int((ascending != NO_ROW).sum())
        distinct, repeats = ascending[:count].unique_consecutive(return_counts=True)
        return distinct, F.embedding_bag(order[:count], values, repeats.cumsum(0) - repeats, mode="sum")

    def _add_rows(self, dense: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        real = rows != NO_ROW
        return dense.index_add(0, rows[real], values[real])

    def _per_row(self, rows: Tensor, by_member: np.ndarray) -> Tensor:
        edges = self._tensor(np.array(self.stack.row_map.starts[1:-1], np.int32))
        return self._tensor(by_member)[torch.bucketize(rows, edges, right=True)]

    def _update_rows(self, gradient: RowGradient, rates: np.ndarray) -> None:
        rows, values, _, live = gradient
        if live is not None:
            rows, values = rows[live], values[live]
        row_rates = None if (rates == rates[0]).all() else self._per_row(rows, rates)[:, None]
        rows = rows.long()
        size = max(_CPU_BLOCK // self.stack.dim if self.device.type == "cpu" else len(rows), 1)
        for start in range(0, len(rows), size):
            block = slice(start, start + size)
            index, rate = rows[block], float(rates[0]) if row_rates is None else row_rates[block]
            old = {name: field.index_select(0, index) for name, field in self._fields.items()}
            for name, new in self._apply_rule(old, values[block], rate).items():
                _put_rows(self._fields[name], index, new)


def _empty(rows: int, field: Field, device: torch.device) -> Tensor:
    """On a CPU the memory is NumPy's, which asks for huge pages: random rows then miss the TLB far less."""
    if device.type != "cpu":
        return torch.empty(rows, field.width, dtype=field.dtype, device=device)
    size = rows * field.width * field.dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(field.dtype).view(rows, field.width).detach()


def _put_rows(field: Tensor, index: Tensor, rows: Tensor) -> None:
    """`index_copy_` moves one element at a time, so it gets the widest elements that the rows divide into."""
    rows = rows.to(field.dtype).contiguous()
    wide = torch.int64 if field.shape[1] * field.itemsize % 8 == 0 else field.dtype
    field.view(wide).index_copy_(0, index, rows.view(wide))
