"""`XlaKernels`: a step at static shapes, with no op that falls back to the host."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._compiled import memory
from torch_tpu_embed._core.kernels import Kernels, Pooled, Request, RowGradient
from torch_tpu_embed._core.store import Store
from torch_tpu_embed._inputs.entries import Entries, StackBatch
from torch_tpu_embed._plan import NO_ROW
from torch_tpu_embed._xla import ops


class _Saved(NamedTuple):
    """The lists have an array for each part."""

    batch: StackBatch
    sorted_positions: Sequence[np.ndarray]  # of each entry's row in the request, with the entries sorted by address
    bags: list[np.ndarray]  # of each entry, in the order of the input
    entry_count: int
    row_count: int


class XlaKernels(Kernels):
    def pool(self, values: Tensor, batch: StackBatch, request: Request, entry_capacity: int) -> Pooled:
        first, counts = batch.parts[0], batch.bag_counts()
        length = max(len(first.addresses) if first.splits is None else entry_capacity, 1)
        positions, sorted_positions = zip(*map(Entries.spread, batch.parts, request.positions))
        bags = [entries.bags() for entries in batch.parts]
        if first.splits is None:
            (pooled,) = ops.take(values, *self.exchange.upload([_padded(positions, length, 0)]))
        else:
            gains = [entries.gains for entries in batch.parts if entries.gains is not None]
            pooled = self._sum_runs(values, positions, bags, gains, length, max(sum(counts), 1))
        features = ops.split(pooled.to(self.plan.dtype), counts=tuple(counts))
        return Pooled(features, _Saved(batch, sorted_positions, bags, length, request.rows.shape[1]))

    def unpool(self, saved: _Saved, gradients: Sequence[Tensor]) -> Tensor:
        parts = saved.batch.parts
        bags = [entries.by_address(bag) for bag, entries in zip(saved.bags, parts)]
        gains = [entries.by_address(entries.gains) for entries in parts if entries.gains is not None]
        if not any(gradient.shape[0] for gradient in gradients):  # XLA cannot gather from an empty array.
            gradients = [torch.zeros(1, self.plan.dim, dtype=self.plan.precision, device=gradients[0].device)]
        by_bag = torch.cat(list(gradients))
        return self._sum_runs(by_bag, bags, saved.sorted_positions, gains, saved.entry_count, saved.row_count)

    def _sum_runs(
        self,
        source: Tensor,
        index: Sequence[np.ndarray],
        runs: Sequence[np.ndarray],
        gains: Sequence[np.ndarray],
        length: int,
        count: int,
    ) -> Tensor:
        """`ops.pool` on host arrays, one for each part, which are padded to `length`. `gains` may be empty."""
        arrays = [_padded(index, length, 0), _padded(runs, length, NO_ROW)]
        if gains:
            arrays.append(_padded(gains, length, 0))
        operands = [one.to(source.dtype) if one.is_floating_point() else one for one in self.exchange.upload(arrays)]
        return ops.pool(source, *operands, count=count)[0]

    def route_ids(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        requested_rows, positions = ops.route_ids(ids, shards=self.exchange.shards)
        return requested_rows, positions

    def take(self, values: Tensor, positions: Tensor) -> Tensor:
        return ops.take(values, positions)[0]

    def sum_by_row(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        distinct, sums = ops.sum_by_row(rows, values, count=min(rows.shape[0], self.plan.row_map.rows))
        return distinct, sums

    def add_rows(self, dense: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return ops.add_rows(dense, rows, values)[0]

    def extreme_by_row(self, dense: Tensor, rows: Tensor, values: Tensor, *, largest: bool) -> Tensor:
        return ops.reduce_rows(dense, rows, values, largest=largest)[0]

    def per_row(self, rows: Tensor, by_member: np.ndarray) -> Tensor:
        # The values are uploaded as data, since a Python number would be compiled in whenever it is 0 or 1.
        (values,) = self.exchange.upload([np.tile(by_member, (self.exchange.parts, 1))])
        return ops.look_up_by_range(rows, values, inner_splits=self.plan.row_map.splits[1:-1])[0]

    def update(self, store: Store, gradient: RowGradient, rates: np.ndarray) -> None:
        assert self.plan.formula is not None
        rate = self.per_row(gradient.rows, rates).unsqueeze(1)
        step = functools.partial(self.plan.formula.step_fields, gradient=gradient.values, rate=rate)
        store.modify(gradient.rows, step, gradient.live)


def _padded(arrays: Sequence[np.ndarray], length: int, fill: int) -> np.ndarray:
    padded = memory.empty((len(arrays), length), arrays[0].dtype)
    for row, array in zip(padded, arrays):
        row[: len(array)], row[len(array) :] = array, fill
    return padded
