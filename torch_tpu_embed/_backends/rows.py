"""What the plain and XLA backends share: a step as rows fetched, pooled, summed back and rewritten.

lookup:    distinct rows -> all-to-all -> gather -> all-to-all -> pool
gradient:  sum per distinct row -> all-to-all
update:    merge -> gather -> rule -> scatter
"""

import abc
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._backends.base import Backend, Contribution
from torch_tpu_embed._backends.capacity import Sizes
from torch_tpu_embed._inputs.entries import Entries, StackBatch
from torch_tpu_embed._plan import NO_ROW, WEIGHT, RowMap, ceil_div


class RowGradient(NamedTuple):
    """Float32 gradients of local rows. `NO_ROW` marks padding."""

    rows: Tensor
    values: Tensor
    distinct: bool  # rows ascend and do not repeat, padding aside
    live: Tensor | None = None  # False where a row must stay as it is


class Request(NamedTuple):
    """The distinct rows of each part, in equal runs by owner."""

    rows: np.ndarray  # [parts, shards * run] local rows
    places: list[np.ndarray]  # where each of a part's distinct keys stands in its `rows`


def _owner_edges(row_map: RowMap, entries: Entries) -> np.ndarray:
    return np.searchsorted(entries.distinct, np.arange(row_map.shards + 1, dtype=np.int32) * row_map.rows)


def request_rows(row_map: RowMap, batch: StackBatch, run: int) -> Request:
    rows = np.full((len(batch.parts), row_map.shards * run), NO_ROW, np.int32)
    places = []
    for part, entries in zip(rows, batch.parts):
        place = np.arange(len(entries.distinct), dtype=np.int32)
        if row_map.shards == 1:
            part[: len(place)] = entries.distinct
        else:
            owner, row = np.divmod(entries.distinct, row_map.rows)
            place += owner * run - _owner_edges(row_map, entries)[owner]
            part[place] = row
        places.append(place)
    return Request(rows, places)


class RowBackend(Backend):
    def needs(self, batch: StackBatch | None) -> Sizes:
        """The most entries of a part, and the most distinct rows that a part asks of one shard."""
        if batch is None:
            return 0, 0
        run = max(int(np.diff(_owner_edges(self.stack.row_map, entries)).max()) for entries in batch.parts)
        return max(len(entries.keys) for entries in batch.parts), run

    def worst_needs(self, counts: Sequence[int], bags: int) -> Sizes:
        distinct = sum(map(min, counts, self.stack.row_map.sizes))
        return sum(counts), ceil_div(distinct, self.stack.row_map.shards)

    @abc.abstractmethod
    def _row_range(self, start: int, stop: int) -> Tensor:
        """Consecutive int32 local rows."""

    @abc.abstractmethod
    def _gather(self, rows: Tensor) -> Tensor:
        """The weights of local rows. Padding reads anything."""

    @abc.abstractmethod
    def _sum_by_row(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows, ascending, and the sum of each one's values."""

    @abc.abstractmethod
    def _add_rows(self, dense: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """`dense` plus `values` at `rows`, ignoring `NO_ROW`."""

    @abc.abstractmethod
    def _per_row(self, rows: Tensor, by_member: np.ndarray) -> Tensor:
        """For each local row, the entry of `by_member` for its table."""

    @abc.abstractmethod
    def _update_rows(self, gradient: RowGradient, rates: np.ndarray) -> None:
        """Applies the rule to a local gradient whose rows are distinct."""

    def _fetch(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that peers ask of this shard, and the float32 values of those that it asks for."""
        asked = self.exchange.all_to_all(wanted)
        values = self.exchange.all_to_all(self._gather(asked)).to(self._precision)
        return asked, self.stack.quantization._apply(values) if self.stack.quantization else values

    def _send_back(self, asked: Tensor, values: Tensor, *, distinct: bool) -> RowGradient:
        """Takes the gradients of fetched rows to their owners. `asked` is global."""
        exchange = self.exchange
        if exchange.gradient_scale != 1:
            values = values * exchange.gradient_scale
        values = exchange.joined(exchange.all_to_all(values))
        return RowGradient(asked, values, distinct and exchange.shards == 1)

    def merge(self, contributions: Sequence[Contribution], whole: Mapping[int, Tensor | None]) -> list[RowGradient]:
        """One gradient for each whole table, and one for all other rows."""
        merged = [
            self._whole_table(member, dense, self._restrict(contributions, frozenset([member])))
            for member, dense in whole.items()
        ]
        parts = self._restrict(contributions, frozenset(range(len(self.stack.tables))).difference(whole))
        if len(parts) == 1 and parts[0].distinct:
            merged.append(parts[0])
        elif parts:
            rows, values = torch.cat([_live_rows(p) for p in parts]), torch.cat([p.values for p in parts])
            merged.append(RowGradient(*self._sum_by_row(rows, values), distinct=True))
        return [_convert(gradient, self.exchange.joined) for gradient in merged]

    def _restrict(self, contributions: Sequence[Contribution], wanted: frozenset[int]) -> list[RowGradient]:
        """The local gradients that count for the `wanted` tables, live only in the rows where they do."""
        parts, count = [], len(self.stack.tables)
        for gradient, members, fixed_id in contributions:
            if not (members := members & wanted) or not gradient.rows.shape[0]:
                continue
            gradient = _convert(gradient, self.exchange.local)
            masks = [] if gradient.live is None else [gradient.live]
            if len(members) < count:
                masks.append(self._per_row(gradient.rows, np.isin(np.arange(count), list(members))))
            if fixed_id is not None:
                masks.append(gradient.rows != self._local_row(fixed_id))
            parts.append(gradient._replace(live=functools.reduce(operator.and_, masks) if masks else None))
        return parts

    def _local_row(self, row_id: int) -> Tensor:
        """Where this shard keeps an id of the first table, or -1. It is data, so all shards run one program."""
        owner, row = self.stack.row_map.locate(0, np.array([row_id]))
        shards = self.exchange.first_shard + np.arange(self.exchange.parts)[:, None]
        return self.exchange.upload([np.where(shards == owner, row, -1).astype(np.int32)], self.device)[0]

    def _whole_table(self, member: int, dense: Tensor | None, parts: Sequence[RowGradient]) -> RowGradient:
        start, stop = self.stack.row_map.starts[member : member + 2]
        if dense is None:
            dense = torch.zeros(stop - start, self.stack.dim, dtype=self._precision, device=self.device)
        for part in parts:
            rows = _live_rows(part)
            dense = self._add_rows(dense, torch.where(rows == NO_ROW, rows, rows - start), part.values)
        return RowGradient(self._row_range(start, stop), dense, True)

    def squared_norm(self, merged: Sequence[RowGradient]) -> Tensor:
        squares = [
            torch.where(_live_rows(gradient) == NO_ROW, 0.0, (gradient.values * gradient.values).sum(1)).sum()
            for gradient in merged
        ]
        return self.exchange.total(torch.stack([torch.zeros((), device=self.device), *squares]))

    def scaled(self, gradient: RowGradient, factor: Tensor) -> RowGradient:
        return gradient._replace(values=gradient.values * factor.to(self.device))

    def update(self, merged: Sequence[RowGradient], rates: np.ndarray) -> None:
        for gradient in merged:
            self._update_rows(_convert(gradient, self.exchange.local), rates)

    def _apply_rule(self, old: Mapping[str, Tensor], gradient: Tensor, rate: Tensor | float) -> dict[str, Tensor]:
        """The new value of every field, the weights still in float32."""
        assert self.stack.rule is not None
        slots = tuple(values for name, values in old.items() if name != WEIGHT)
        weight, slots = self.stack.rule._apply(old[WEIGHT].float(), slots, gradient, rate)
        return dict(zip(old, (weight, *slots)))


def _live_rows(gradient: RowGradient) -> Tensor:
    return gradient.rows if gradient.live is None else gradient.rows.masked_fill(~gradient.live, NO_ROW)


def _convert(gradient: RowGradient, convert: Callable[[Tensor], Tensor]) -> RowGradient:
    rows, values, distinct, live = gradient
    return RowGradient(convert(rows), convert(values), distinct, None if live is None else convert(live))
