"""The interface to the arithmetic that scores queries against every local row of a table, a block at a time."""

import abc
from typing import NamedTuple

from torch import Tensor


class Eligible(NamedTuple):
    """The rows that a search may return, as int32 tensors. The last two ascend, and may end with `NO_ROW`."""

    size: Tensor  # [1] Rows from this one on hold nothing.
    hidden: Tensor  # [n] rows that no query may have
    excluded: Tensor  # [n, 2] pairs of a query, and a row that it may not have


class Softmax(NamedTuple):
    """The softmax of query `i` at a score `s` is `exp(s - peak[i]) / total[i]`. Each field is `[queries]`.

    One log-sum-exp in place of the two would round away the precision of large scores.
    """

    peak: Tensor  # the largest score, or -inf if there is none
    total: Tensor


class Scan(abc.ABC):
    """One shard's rows of one table, numbered from 0. No method holds the scores of more than one block.

    Tensors are local. `queries` are `[n, dim]` with `n >= 1`, in the stack's precision, and so are all scores.
    `targets` are `[n]` int32 rows, with `NO_ROW` where this shard has none. `count` is the `size` of `Eligible`.
    """

    @property
    @abc.abstractmethod
    def memory(self) -> Tensor:
        """The global tensor that is read. It counts the writes to it."""

    @abc.abstractmethod
    def top_k(self, queries: Tensor, k: int, eligible: Eligible) -> tuple[Tensor, Tensor]:
        """The `[n, k]` best scores and their int32 rows, the lower row first in a tie. `k` is at most all rows.

        Where no score above -inf is left, they are -inf and -1. NaN is above nothing.
        """

    @abc.abstractmethod
    def merge(self, scores: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `[n, k]` best of every shard's `[shards, n, m]` results, with ids in place of rows."""

    @abc.abstractmethod
    def softmax(self, queries: Tensor, targets: Tensor, count: Tensor) -> tuple[Softmax, Tensor]:
        """The softmax over this shard's rows, and each target's score, or 0."""

    @abc.abstractmethod
    def gradients(
        self,
        queries: Tensor,
        targets: Tensor,
        count: Tensor,
        softmax: Softmax,
        upstream: Tensor,
        *,
        for_queries: bool,
        row_scale: float | None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the cross-entropies, given their own in `upstream` and the `softmax` over all shards.

        The first is this shard's share of the queries', or None unless `for_queries`. The second is that of every
        local row times `row_scale`, or None if that is None.
        """
