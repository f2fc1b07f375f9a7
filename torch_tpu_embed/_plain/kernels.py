"""`TorchKernels`: a step in torch's own ops, with no padding beyond the exchange's."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._core.kernels import Kernels, Pooled, Request, RowGradient
from torch_tpu_embed._core.store import Store
from torch_tpu_embed._inputs.entries import Entries, StackBatch
from torch_tpu_embed._plan import NO_ROW
from torch_tpu_embed._rules import WEIGHT

# On a CPU the rule runs on blocks of this many elements, whose temporaries stay in the cache.
_CPU_BLOCK = 1 << 17


class Saved(NamedTuple):
    entries: Entries
    request: Request | None  # None after `pool_in_store`


class TorchKernels(Kernels):
    def _tensor(self, array: np.ndarray) -> Tensor:
        return self.exchange.runtime.upload([array])[0]

    def _sum_runs(
        self, pieces: Sequence[Tensor], index: np.ndarray, splits: np.ndarray | None, gains: np.ndarray | None
    ) -> Tensor:
        """Sums the runs of `torch.cat(pieces)[index] * gains` that `splits` gives."""
        source = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        if splits is None:
            return source.index_select(0, self._tensor(index))
        if not len(index):
            return source.new_zeros(len(splits) - 1, source.shape[1])
        return F.embedding_bag(
            self._tensor(index),
            source,
            self._tensor(splits),
            mode="sum",
            per_sample_weights=None if gains is None else self._tensor(gains).to(source.dtype),
            include_last_offset=True,
        )

    def pool(self, values: Tensor, batch: StackBatch, request: Request, entry_capacity: int) -> Pooled:
        (entries,), (positions,) = batch.parts, request.positions
        index, _ = entries.spread(positions)
        bags = self._sum_runs([values], index, entries.splits, entries.gains).to(self.plan.dtype)
        # With version counters of their own, the outputs can each be changed in place.
        return Pooled(bags.unsafe_split_with_sizes(batch.bag_counts()), Saved(entries, request))

    def pool_in_store(self, store: Store, batch: StackBatch) -> Pooled | None:
        if self.plan.dtype != self.plan.precision or store.view(0, WEIGHT) is None:
            return None
        (entries,), table_splits = batch.parts, self.plan.row_map.splits
        features = []
        for addresses, splits, gains in entries.by_feature(batch.bag_counts()):
            member = bisect.bisect_right(table_splits, addresses[0]) - 1 if len(addresses) else 0
            table = store.view(member, WEIGHT)
            assert table is not None
            features.append(self._sum_runs([table], addresses - table_splits[member], splits, gains))
        return Pooled(features, Saved(entries, None))

    def unpool(self, saved: Saved, gradients: Sequence[Tensor]) -> Tensor:
        entries, request = saved
        by_row = self._sum_runs(gradients, entries.sorted_bags(), entries.order_splits, entries.sorted_gains())
        if request is None:
            return by_row
        requested = by_row.new_zeros(request.rows.shape[1], self.plan.dim)
        return requested.index_copy_(0, self._tensor(request.positions[0]).long(), by_row)

    def sum_by_row(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ascending, order = rows.sort(stable=True)
        count = int((ascending != NO_ROW).sum())
        distinct, repeats = ascending[:count].unique_consecutive(return_counts=True)
        return distinct, F.embedding_bag(order[:count], values, repeats.cumsum(0) - repeats, mode="sum")

    def add_rows(self, dense: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        real = rows != NO_ROW
        return dense.index_add(0, rows[real], values[real])

    def extreme_by_row(self, dense: Tensor, rows: Tensor, values: Tensor, *, largest: bool) -> Tensor:
        return dense.scatter_reduce(0, rows.long()[:, None].expand_as(values), values, "amax" if largest else "amin")

    def per_row(self, rows: Tensor, by_member: np.ndarray) -> Tensor:
        inner_splits = self._tensor(np.array(self.plan.row_map.splits[1:-1], np.int32))
        return self._tensor(by_member)[torch.bucketize(rows, inner_splits, right=True)]

    def update(self, store: Store, gradient: RowGradient, rates: np.ndarray) -> None:
        assert self.plan.formula is not None
        rows, values, live = gradient.rows, gradient.values, gradient.live
        row_rates = None if (rates == rates[0]).all() else self.per_row(rows, rates)[:, None]
        size = max(_CPU_BLOCK // self.plan.dim if rows.is_cpu else len(rows), 1)
        for start in range(0, len(rows), size):
            block = slice(start, start + size)
            rate = float(rates[0]) if row_rates is None else row_rates[block]
            step = functools.partial(self.plan.formula.step_fields, gradient=values[block], rate=rate)
            store.modify(rows[block], step, None if live is None else live[block])
