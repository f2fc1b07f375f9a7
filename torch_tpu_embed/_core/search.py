"""`Search`: scores every rank's queries against a table, on the shards where its rows live.

Queries travel to every shard. Only the winners, or three numbers for each query, travel back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._core.capacity import Capacity
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.scan import Eligible, Scan, Softmax
from torch_tpu_embed._plan import NO_ROW, ceil_div


class Candidates(NamedTuple):
    """`Eligible` on the host, for one shard, in any order and with no padding."""

    size: int
    hidden: np.ndarray
    excluded: np.ndarray


class SavedLoss(NamedTuple):
    """What the gradients of `cross_entropy` need, as global tensors."""

    queries: Tensor
    targets: Tensor  # the local rows that all shards asked of this one
    softmax: Softmax


class Search:
    """One call's work. Every process makes it with the same `length`, and then makes the same calls.

    Call its methods inside `runtime.tracing()`. They take and return global tensors with `length` queries.
    """

    def __init__(self, stack: RowStack, member: int, scan: Scan, most_queries: int) -> None:
        self.stack, self.scan, self._exchange = stack, scan, stack.exchange
        self._size = stack.plan.row_map.sizes[member]
        self._in_a_part = max(ceil_div(most_queries, self._exchange.parts), 1)
        self.length = self._in_a_part * self._exchange.parts
        self.own_shards = range(self._exchange.first_shard, self._exchange.first_shard + self._exchange.parts)

    def rows_on(self, shard: int) -> int:
        """How many of the table's ids a shard holds."""
        return len(range(shard, self._size, self._exchange.shards))

    def padded(self, values: Tensor, fill: int = 0) -> Tensor:
        """A new tensor of `length` entries. The caller's own is then neither kept nor marked with a sharding."""
        return F.pad(values, (0, 0) * (values.ndim - 1) + (0, self.length - values.shape[0]), value=fill)

    # Moving between shards

    def _gather(self, own: Tensor) -> Tensor:
        """Every shard's entries of a global tensor, one shard after another, as a local tensor."""
        local, shards = self._exchange.to_local(own), self._exchange.shards
        return local if shards == 1 else self._exchange.all_to_all(torch.cat([local] * shards))

    def _send_back(self, gathered: Tensor) -> Tensor:
        """`[shards, own queries, ...]`: what each shard has computed for this one's queries."""
        return self._exchange.all_to_all(gathered).view(self._exchange.shards, self._in_a_part, *gathered.shape[1:])

    def _upload_counts(self, counts: Sequence[int]) -> Tensor:
        return self._exchange.upload([np.array(counts, np.int32)[:, None]])[0]

    # The best rows

    def send_exclusions(self, queries: np.ndarray, owners: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        """Takes int64 `values` to the shards that own them.

        Each of `own_shards` gets `[n, 2]` pairs of a query's number among those of all ranks, and a value.
        """
        ranks = self._exchange.ranks
        pairs = np.stack([queries + ranks.rank * self.length, values], 1)
        by_shard = [pairs[owners == shard] for shard in range(self._exchange.shards)]
        if ranks.size == 1:
            return by_shard
        return [torch.cat(ranks.all_to_all([torch.from_numpy(one) for one in by_shard])).numpy()]

    def top_k(self, queries: Tensor, k: int, candidates: Sequence[Candidates], capacity: Capacity) -> list[Tensor]:
        """Scores and int64 ids, whole on each device. They have fewer than `k` columns if the table is that short."""
        shards = self._exchange.shards
        own_k = min(k, self.rows_on(0))
        scores, ids = self.scan.top_k(self._gather(queries), own_k, self._eligible(candidates, capacity))
        if shards > 1:
            scores, ids = self.scan.merge(self._send_back(scores), self._send_back(ids), min(k, shards * own_k))
        return [self._exchange.replicate(one).view(self.length, -1) for one in (scores, ids.long())]

    def _eligible(self, candidates: Sequence[Candidates], capacity: Capacity) -> Eligible:
        lengths = [max(len(one.hidden) for one in candidates), max(len(one.excluded) for one in candidates)]
        if self.stack.runtime.static_shapes:
            lengths = list(capacity.grow(self._exchange.ranks.agree(lengths, None), training=False))
        hidden = np.full((len(candidates), lengths[0]), NO_ROW, np.int32)
        excluded = np.full((len(candidates), lengths[1], 2), NO_ROW, np.int32)
        for part, one in enumerate(candidates):
            hidden[part, : len(one.hidden)] = np.sort(one.hidden)
            both = np.sort(one.excluded[:, 0] << 32 | one.excluded[:, 1])
            excluded[part, : len(both)] = np.stack([both >> 32, both & NO_ROW], 1)
        counts = self._upload_counts([one.size for one in candidates])
        return Eligible(counts, *self._exchange.upload([hidden, excluded]))

    # The full softmax

    def cross_entropy(self, queries: Tensor, targets: Tensor) -> tuple[Tensor, SavedLoss]:
        """Each query's loss. `targets` are int32 ids, on the host or the device. At -1 the loss means nothing."""
        exchange = self._exchange
        served = exchange.all_to_all(self._route(targets))
        softmax, picked = self.scan.softmax(self._gather(queries), served, self._counts())
        if exchange.shards > 1:
            peaks, totals, picks = self._send_back(torch.stack([*softmax, picked], 1)).unbind(2)
            peak, picked = peaks.amax(0), picks.sum(0)
            softmax = Softmax(peak, (totals * (peaks - peak).exp()).sum(0))
        losses = (softmax.peak - picked) + softmax.total.log()
        saved = SavedLoss(queries, exchange.to_global(served), Softmax(*map(exchange.to_global, softmax)))
        return exchange.to_global(losses), saved

    def _route(self, targets: Tensor) -> Tensor:
        """A local run for each shard, with the rows of the targets that it owns."""
        exchange = self._exchange
        if self.stack.runtime.is_lazy and not targets.is_cpu:
            return self.stack.kernels.route_ids(exchange.to_local(targets))[0]
        ids = targets.cpu().numpy().reshape(exchange.parts, 1, -1)
        owned = (ids % exchange.shards == np.arange(exchange.shards)[:, None]) & (ids >= 0)
        return exchange.upload([np.where(owned, ids // exchange.shards, NO_ROW).reshape(exchange.parts, -1)])[0]

    def _counts(self) -> Tensor:
        return self._upload_counts([self.rows_on(shard) for shard in self.own_shards])

    def gradients(
        self, saved: SavedLoss, upstream: Tensor, *, for_queries: bool, for_table: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the queries and of every row, where wanted, from those of the losses."""
        exchange = self._exchange
        peak, total, upstream = self._gather(torch.stack([*saved.softmax, upstream], 1)).unbind(1)
        of_queries, of_rows = self.scan.gradients(
            self._gather(saved.queries),
            exchange.to_local(saved.targets),
            self._counts(),
            Softmax(peak, total),
            upstream,
            for_queries=for_queries,
            row_scale=exchange.gradient_scale if for_table else None,
        )
        return (
            None if of_queries is None else exchange.to_global(self._send_back(of_queries).sum(0)),
            None if of_rows is None else exchange.to_global(of_rows),
        )
