"""`RowStack`: a step put together from a store, its kernels and an exchange.

lookup:    distinct rows -> all-to-all -> read -> all-to-all -> pool
gradient:  sum for each distinct row -> all-to-all
update:    merge -> read -> rule -> write
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._config import quantize
from torch_tpu_embed._core.capacity import Sizes
from torch_tpu_embed._core.changes import LocalRows
from torch_tpu_embed._core.kernels import BagGradient, Kernels, RowGradient, request_rows, shard_splits
from torch_tpu_embed._core.stack import Contribution, Stack, WholeGradient
from torch_tpu_embed._core.store import Fields, Store
from torch_tpu_embed._inputs.entries import StackBatch
from torch_tpu_embed._plan import NO_ROW, ceil_div
from torch_tpu_embed._rules import WEIGHT

# The step of a whole table is cut into a bounded number of pieces, so that its program stops growing.
_MOST_PIECES, _FEWEST_IN_A_PIECE = 16, 1 << 14


class _SavedBags(NamedTuple):
    """A lookup of host ids."""

    served_rows: Tensor  # the local rows that all shards asked of this one
    bag_counts: list[int]
    pooling: Any


class _SavedIds(NamedTuple):
    """A lookup of device ids."""

    served_rows: Tensor
    id_count: int


class RowStack(Stack):
    def __init__(self, store: Store, kernels: Kernels) -> None:
        super().__init__(kernels.plan, kernels.exchange, store)
        self.kernels = kernels

    @property
    def kernels_name(self) -> str:
        return self.kernels.name

    def needs(self, batch: StackBatch | None) -> Sizes:
        """The most entries of a part, and the most distinct rows that a part asks of one shard."""
        if batch is None:
            return 0, 0
        row_map = self.plan.row_map
        if row_map.shards == 1:
            run = len(batch.parts[0].distinct)
        else:
            run = max(int(np.diff(shard_splits(row_map, entries)).max()) for entries in batch.parts)
        return max(len(entries.addresses) for entries in batch.parts), run

    def worst_needs(self, counts: Sequence[int]) -> Sizes:
        distinct = sum(map(min, counts, self.plan.row_map.sizes))
        return sum(counts), ceil_div(distinct, self.plan.row_map.shards)

    # Lookups

    def lookup(self, batch: StackBatch, sizes: Sizes) -> tuple[list[Tensor], _SavedBags]:
        (entry_capacity, run), row_map = sizes, self.plan.row_map
        is_direct = row_map.shards == 1 and not self.plan.quantization
        if is_direct and (pooled := self.kernels.pool_in_store(self.store, batch)):
            (served_rows,) = self.runtime.upload([batch.parts[0].distinct])
        else:
            request = request_rows(row_map, batch, min(run, row_map.rows))
            served_rows, values = self._fetch(*self.exchange.upload([request.rows]))
            pooled = self.kernels.pool(values, batch, request, entry_capacity)
        saved = _SavedBags(self.exchange.to_global(served_rows), batch.bag_counts(), pooled.saved)
        return self._activations(pooled.features, batch.shapes), saved

    def lookup_ids(self, ids: Tensor) -> tuple[list[Tensor], _SavedIds]:
        """As `lookup`, for one row for each int32 id on the device. An id of -1 reads zeros.

        Ids are the first table's. Those of a later one are offset by `RowMap.first_id`.

        Device ids cannot be counted in advance, so each shard is sent room for every id.
        """
        exchange, count = self.exchange, ids.shape[0]
        if exchange.parts > 1 or not count:
            missing = self._ids_in_a_part(count) * exchange.parts - count
            ids = exchange.to_local(torch.nn.functional.pad(ids, (0, missing), value=-1))
        requested_rows, positions = self.kernels.route_ids(ids)
        served_rows, values = self._fetch(requested_rows)
        if exchange.shards > 1:
            values = self.kernels.take(values, positions)
        values = values.masked_fill(ids[:, None] < 0, 0).to(self.plan.dtype)
        return self._activations([values], [(count,)]), _SavedIds(exchange.to_global(served_rows), count)

    def _ids_in_a_part(self, count: int) -> int:
        return max(ceil_div(count, self.exchange.parts), 1)

    def _fetch(self, requested_rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that this shard serves to all, and the values of those that it requests, in full precision."""
        served_rows = self.exchange.all_to_all(requested_rows)
        values = self.exchange.all_to_all(self.store.read(served_rows, [WEIGHT])[WEIGHT]).to(self.plan.precision)
        return served_rows, quantize(values, self.plan.quantization) if self.plan.quantization else values

    def renormalize(self, saved: _SavedBags | _SavedIds, max_norm: float, norm_type: float) -> None:
        """Scales the rows that a lookup has read down to a norm of at most `max_norm`, in place."""
        rows = self.exchange.to_local(saved.served_rows)
        if not rows.shape[0]:
            return
        if isinstance(saved, _SavedIds) or self.exchange.shards > 1:  # Rows may repeat.
            zeros = torch.zeros(rows.shape[0], self.plan.dim, dtype=torch.float32, device=self.device)
            rows, _ = self.kernels.sum_by_row(rows, zeros)
        with self.changes.writing(range(len(self.plan.tables)), lambda: [self.exchange.replicate(rows)]):
            self.store.modify(rows, functools.partial(_renormalized, max_norm, norm_type, self.plan.precision))

    # Gradients

    def gradient(self, saved: _SavedBags | _SavedIds, gradients: Sequence[Tensor | None]) -> RowGradient | BagGradient:
        exchange = self.exchange
        if isinstance(saved, _SavedBags):
            by_bag = self._bag_gradients(gradients, saved.bag_counts)
            if exchange.shards == 1 and (kept := self.kernels.keep_by_bag(saved.pooling, by_bag)):
                return BagGradient(saved.served_rows, saved.pooling, kept)
            values = self.kernels.unpool(saved.pooling, by_bag)
        else:
            given = gradients if saved.id_count else [None]
            (values,) = self._bag_gradients(given, [self._ids_in_a_part(saved.id_count)])
            values = values.repeat(exchange.shards, 1)  # This copies even for one, since the caller may reuse its own.
        if exchange.gradient_scale != 1:
            values = values * exchange.gradient_scale
        distinct = isinstance(saved, _SavedBags) and exchange.shards == 1
        return RowGradient(saved.served_rows, exchange.to_global(exchange.all_to_all(values)), distinct)

    def merge(self, contributions: Sequence[Contribution]) -> list[RowGradient]:
        """One gradient for each table in which every row steps, and one for all other rows.

        A shard that has none of those rows gets an empty one, so that all ranks go on to make the same calls.
        """
        whole: dict[int, Tensor | None] = {0: None} if self.plan.has_dense_gradient else {}
        by_row = []
        for contribution in contributions:
            gradient, members = contribution.gradient, contribution.members
            if isinstance(gradient, BagGradient):
                summed = RowGradient(gradient.rows, self.kernels.unpool(gradient.saved, gradient.features), True)
                by_row.append(contribution._replace(gradient=summed))
            elif isinstance(gradient, WholeGradient) or gradient.member is not None:
                for member in members if isinstance(gradient, WholeGradient) else members & {gradient.member}:
                    values, earlier = self.exchange.to_local(gradient.values), whole.get(member)
                    whole[member] = values if earlier is None else earlier + values
            else:
                by_row.append(contribution)
        merged = [
            self._whole_table(member, dense, self._restrict(by_row, frozenset([member])))
            for member, dense in whole.items()
        ]
        rest = self._restrict(by_row, frozenset(range(len(self.plan.tables))).difference(whole))
        if len(rest) == 1 and rest[0].distinct:
            merged.append(rest[0])
        elif rest:
            rows, values = torch.cat([one.live_rows() for one in rest]), torch.cat([one.values for one in rest])
            merged.append(RowGradient(*self.kernels.sum_by_row(rows, values), distinct=True))
        return [_convert(gradient, self.exchange.to_global) for gradient in merged]

    def whole_gradient(self, member: int, contributions: Sequence[Contribution]) -> Tensor:
        """The gradient of every local row of one table, as a global tensor."""
        start, stop = self.plan.row_map.member_rows(member)
        members = frozenset([member])
        zeros = torch.zeros(
            self.exchange.parts * (stop - start), self.plan.dim, dtype=self.plan.precision, device=self.device
        )
        own = [one._replace(members=members) for one in contributions]
        return self.merge([Contribution(WholeGradient(zeros), members), *own])[0].values

    def merge_for_update(self, contributions: Sequence[Contribution]) -> list[Any]:
        """The gradient of a lone lookup in tables that all train needs no merge."""
        if len(contributions) == 1 and not self.plan.has_dense_gradient:
            gradient, members, fixed_id = contributions[0]
            if isinstance(gradient, BagGradient) and len(members) == len(self.plan.tables) and fixed_id is None:
                return [gradient]
        return self.merge(contributions)

    def _restrict(self, contributions: Sequence[Contribution], members: frozenset[int]) -> list[RowGradient]:
        """The local gradients that count for any of `members`, live only in the rows where they do."""
        gradients, count = [], len(self.plan.tables)
        for gradient, counted, fixed_id in contributions:
            if not (counted := counted & members):
                continue
            gradient = _convert(gradient, self.exchange.to_local)
            masks = [] if gradient.live is None else [gradient.live]
            if len(counted) < count:
                masks.append(self.kernels.per_row(gradient.rows, np.isin(np.arange(count), list(counted))))
            if fixed_id is not None:
                masks.append(gradient.rows != self._local_row(fixed_id))
            gradients.append(gradient._replace(live=functools.reduce(operator.and_, masks) if masks else None))
        return gradients

    def _local_row(self, row_id: int) -> Tensor:
        """Where this shard keeps an id of the first table, or -1. It is data, so all shards run one program."""
        owner, row = self.plan.row_map.locate(0, np.array([row_id]))
        shards = self.exchange.first_shard + np.arange(self.exchange.parts)[:, None]
        return self.exchange.upload([np.where(shards == owner, row, -1).astype(np.int32)])[0]

    def _whole_table(self, member: int, dense: Tensor | None, gradients: Sequence[RowGradient]) -> RowGradient:
        start, stop = self.plan.row_map.member_rows(member)
        came_whole = dense is not None
        if dense is None:
            dense = torch.zeros(stop - start, self.plan.dim, dtype=self.plan.precision, device=self.device)
        for gradient in gradients:
            rows = gradient.live_rows()
            dense = self.kernels.add_rows(dense, torch.where(rows == NO_ROW, rows, rows - start), gradient.values)
        return RowGradient(self.runtime.row_range(start, stop), dense, True, member=member if came_whole else None)

    def without_rows(
        self, merged: Sequence[RowGradient], member: int, local_rows: Sequence[np.ndarray]
    ) -> list[RowGradient]:
        """Merged gradients without some rows of one table, which are by part. It runs a pending graph."""
        dropped, kept = [rows + self.plan.row_map.splits[member] for rows in local_rows], []
        for gradient in merged:
            on_device = self.live_rows(gradient)
            self.runtime.sync()
            rows = on_device.cpu().numpy().reshape(len(dropped), on_device.numel() // len(dropped))
            live = (rows != NO_ROW) & ~np.stack(list(map(np.isin, rows, dropped)))
            kept.append(self._masked(gradient, live))
        return kept

    def _masked(self, gradient: RowGradient, live: np.ndarray) -> RowGradient:
        """The values become zeros too, since a gradient of the whole table steps every row."""
        local, (mask,) = _convert(gradient, self.exchange.to_local), self.exchange.upload([live])
        values = local.values.masked_fill(~mask[:, None], 0)
        return _convert(local._replace(values=values, live=mask), self.exchange.to_global)

    def squared_norm(self, merged: Sequence[RowGradient]) -> Tensor:
        squares = [
            torch.where(gradient.live_rows() == NO_ROW, 0.0, (gradient.values * gradient.values).sum(1)).sum()
            for gradient in merged
        ]
        return self.exchange.total(torch.stack([torch.zeros((), dtype=torch.float32, device=self.device), *squares]))

    def check_update(self, contributions: Sequence[Contribution], rates: np.ndarray) -> None:
        self.store.check_memory()

    def update(self, merged: Sequence[RowGradient | BagGradient], rates: np.ndarray) -> None:
        for gradient in merged:
            if isinstance(gradient, BagGradient):
                self.kernels.update_by_bag(self.store, gradient, rates)
            else:
                for piece in self._local_pieces(gradient):
                    self.kernels.update(self.store, piece, rates)

    def updated_rows(self, merged: Sequence[RowGradient | BagGradient]) -> list[LocalRows]:
        return [one.rows if isinstance(one, BagGradient) else self.live_rows(one) for one in merged]

    def decay(self, merged: Sequence[RowGradient], shares: np.ndarray) -> None:
        """Takes each table's float32 share of their weights from the rows that `update` would step."""
        for piece in (piece for gradient in merged for piece in self._local_pieces(gradient)):
            change = functools.partial(_decayed, self.kernels.per_row(piece.rows, shares)[:, None])
            self.store.modify(piece.rows, change, piece.live)

    def _local_pieces(self, gradient: RowGradient) -> list[RowGradient]:
        """A whole table steps a piece at a time, since an update holds several copies of the lines that it reads."""
        local = _convert(gradient, self.exchange.to_local)
        count = local.rows.shape[0]
        if gradient.member is None or count <= _FEWEST_IN_A_PIECE:
            return [local]
        size = max(ceil_div(count, _MOST_PIECES), _FEWEST_IN_A_PIECE)
        return [_convert(local, operator.itemgetter(slice(at, at + size))) for at in range(0, count, size)]


def _decayed(shares: Tensor, fields: Fields) -> Fields:
    weights = fields[WEIGHT].float()
    return fields | {WEIGHT: weights - weights * shares}


def _renormalized(max_norm: float, norm_type: float, precision: torch.dtype, fields: Fields) -> Fields:
    weights = fields[WEIGHT].to(precision)
    sizes = weights.abs()
    norms = sizes.amax(1) if norm_type == math.inf else sizes.pow(norm_type).sum(1).pow(1 / norm_type)
    return fields | {WEIGHT: weights * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1.0)[:, None]}


def _convert(gradient: RowGradient, convert: Callable[[Tensor], Tensor]) -> RowGradient:
    rows, values, distinct, live, member = gradient
    return RowGradient(convert(rows), convert(values), distinct, None if live is None else convert(live), member)
