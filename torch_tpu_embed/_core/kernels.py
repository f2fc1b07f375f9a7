"""The interface to the arithmetic of a step, and the forms in which rows travel through it."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_tpu_embed._core.store import Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._inputs.entries import Entries, StackBatch
from torch_tpu_embed._plan import NO_ROW, RowMap, StackPlan


class Request(NamedTuple):
    """The distinct rows that each part of a batch asks for, in one run of equal length for each shard."""

    rows: np.ndarray  # [parts, shards * run] local rows, padded with NO_ROW
    positions: list[np.ndarray]  # where each of a part's distinct addresses stands in its `rows`


def shard_splits(row_map: RowMap, entries: Entries) -> np.ndarray:
    """Divides the distinct addresses among the shards that own them."""
    return np.searchsorted(entries.distinct, np.arange(row_map.shards + 1, dtype=np.int32) * row_map.rows)


def request_rows(row_map: RowMap, batch: StackBatch, run: int) -> Request:
    rows = np.full((len(batch.parts), row_map.shards * run), NO_ROW, np.int32)
    positions = []
    for own_rows, entries in zip(rows, batch.parts):
        position = np.arange(len(entries.distinct), dtype=np.int32)
        if row_map.shards == 1:
            own_rows[: len(position)] = entries.distinct
        else:
            owner, row = np.divmod(entries.distinct, row_map.rows)
            position += owner * run - shard_splits(row_map, entries)[owner]
            own_rows[position] = row
        positions.append(position)
    return Request(rows, positions)


class RowGradient(NamedTuple):
    """Float32 gradients of local rows. `NO_ROW` marks padding."""

    rows: Tensor
    values: Tensor
    distinct: bool  # whether the rows ascend and do not repeat, padding aside
    live: Tensor | None = None  # False where a row must stay as it is
    member: int | None = None  # the table, if these are all of its rows and came as a `WholeGradient`

    def live_rows(self) -> Tensor:
        """`rows`, with `NO_ROW` for those that must stay as they are."""
        return self.rows if self.live is None else self.rows.masked_fill(~self.live, NO_ROW)


class BagGradient(NamedTuple):
    """The gradient of one lookup in a lone shard, not yet summed by row."""

    rows: Tensor  # the distinct ones, ascending
    saved: Any  # what `unpool` needs
    features: Sequence[Tensor]  # what `keep_by_bag` returned


class Pooled(NamedTuple):
    """The result of pooling."""

    features: Sequence[Tensor]  # each feature's local `[bags, dim]` vectors, in the stack's dtype
    saved: Any  # what `unpool` needs


class Kernels(abc.ABC):
    """The arithmetic of one stack. Tensors are local, and `NO_ROW` is padding in any `rows`."""

    def __init__(self, plan: StackPlan, exchange: Exchange) -> None:
        self.plan, self.exchange = plan, exchange

    @property
    def name(self) -> str:
        """What `summary` calls these kernels."""
        return type(self).__name__.removesuffix("Kernels").lower()

    # Ids on the host

    @abc.abstractmethod
    def pool(self, values: Tensor, batch: StackBatch, request: Request, entry_capacity: int) -> Pooled:
        """Sums each bag's rows times their gains. `values` are those of the rows of `request`."""

    def pool_in_store(self, store: Store, batch: StackBatch) -> Pooled | None:
        """`pool` straight from a store that holds every row, or None if these kernels have no such shortcut."""
        return None

    @abc.abstractmethod
    def unpool(self, saved: Any, gradients: Sequence[Tensor]) -> Tensor:
        """The gradient of the rows that were pooled, from that of each feature's bags. It shares no memory with them.

        The rows are those of the request, or after `pool_in_store` the batch's distinct ones.
        """

    def keep_by_bag(self, saved: Any, gradients: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """A copy of what `unpool` takes, if that and `update_by_bag` cost less than `unpool` and `update`."""
        return None

    def update_by_bag(self, store: Store, gradient: BagGradient, rates: np.ndarray) -> None:
        """As `update`. It sums each row's gradient just before it steps that row."""
        raise NotImplementedError(f"{type(self).__name__} keeps no gradients by bag.")

    # Ids on the device, which only a lazy device keeps there

    def route_ids(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A request with room for every id on every shard, and each id's position in it. -1 asks for nothing."""
        raise NotImplementedError(f"{type(self).__name__} takes only ids that are on the host.")

    def take(self, values: Tensor, positions: Tensor) -> Tensor:
        return values.index_select(0, positions)

    # Gradients and updates

    @abc.abstractmethod
    def sum_by_row(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows, ascending, and the sum of each one's values."""

    @abc.abstractmethod
    def add_rows(self, dense: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """`dense` plus `values` at `rows`, as a new tensor."""

    @abc.abstractmethod
    def extreme_by_row(self, dense: Tensor, rows: Tensor, values: Tensor, *, largest: bool) -> Tensor:
        """As `add_rows` with no padding, keeping the largest or the smallest value in place of the sum."""

    @abc.abstractmethod
    def per_row(self, rows: Tensor, by_member: np.ndarray) -> Tensor:
        """For each local row, the entry of `by_member` for its table."""

    @abc.abstractmethod
    def update(self, store: Store, gradient: RowGradient, rates: np.ndarray) -> None:
        """Applies the rule in place to a gradient whose rows are distinct, at each table's rate."""
