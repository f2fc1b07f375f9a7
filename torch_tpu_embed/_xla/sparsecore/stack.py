"""`SparseCoreStack`: one op looks up and pools, and another sums gradients and applies the rule.

The update op takes gradients of bags, not of rows, and one learning rate. So what it cannot do is done to its
input, on the host. Backwards merge by joining their batches, and a table that does not step loses its entries.
Each rate, and each piece of a batch that is over the hardware's limits, gets a *pass*: a call of its own, on rows
that no other pass has.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._core.capacity import Sizes
from torch_tpu_embed._core.changes import LocalRows
from torch_tpu_embed._core.kernels import RowGradient
from torch_tpu_embed._core.stack import Contribution, Stack
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._inputs.entries import StackBatch
from torch_tpu_embed._plan import NO_ROW, StackPlan, ceil_div
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.adapter import Op
from torch_tpu_embed._xla.ops import after
from torch_tpu_embed._xla.sparsecore import csr
from torch_tpu_embed._xla.sparsecore.csr import ALIGNMENT, Coo, Grid, Limits, round_up
from torch_tpu_embed._xla.sparsecore.emulation import Emulation
from torch_tpu_embed._xla.sparsecore.generations import MAX_FIELD_BYTES, MAX_IDS, MAX_SAMPLES, Generation
from torch_tpu_embed._xla.sparsecore.ops import CoreOps
from torch_tpu_embed._xla.sparsecore.store import CoreStore

MAX_PASSES = 32

# A capacity's headroom suits a whole batch. A partition is far smaller, so its needs are given in eighths.
_EIGHTHS = 8


class _Bags(NamedTuple):
    """A batch as the cores see it."""

    entries: Coo
    samples: int  # on each core
    capacity: Limits  # holds the entries, though perhaps not on the hardware


class _SavedLookup(NamedTuple):
    bags: _Bags
    counts: list[int]  # of each feature's bags on a chip


class CoreGradient(NamedTuple):
    bags: _Bags
    values: Tensor  # [cores * samples, width] for each chip


class _Pass(NamedTuple):
    entries: Coo
    rate: float


class SparseCoreStack(Stack):
    """The ops fuse the exchange with the lookup and with the update, so this is no `RowStack`."""

    store: CoreStore

    def __init__(self, plan: StackPlan, exchange: Exchange, generation: Generation, core_ops: type[CoreOps]) -> None:
        """The stack has no memory until its store is allocated."""
        super().__init__(plan, exchange, CoreStore(plan, exchange, generation.cores))
        assert plan.formula is not None
        self._generation, self._grid = generation, Grid(exchange.shards, generation.cores)
        self._ops = core_ops(exchange, self._grid, self.store.width, plan.formula)
        self._emulation = Emulation(exchange, self._grid, self.store.width, plan.formula)
        self._pass_counts: dict[Limits, int] = {}
        self._last_routed: tuple[StackBatch, Coo] | None = None
        if self.store.field_bytes > MAX_FIELD_BYTES and self.device.type != "meta":
            raise ValueError(
                f"backend='sparsecore' holds at most {MAX_FIELD_BYTES >> 30} GiB of stacked tables on a chip, but "
                f"those of dim {plan.dim} need {self.store.field_bytes / 2**30:.1f} GiB on each of "
                f"{exchange.shards}. Shard them over more chips, or use backend='auto'."
            )

    @property
    def kernels_name(self) -> str:
        return "emulated sparsecore" if isinstance(self._ops, Emulation) else "sparsecore"

    # Sizes

    def id_capacity(self, sizes: Sizes) -> int:
        return sizes[2] * self._grid.cores

    def needs(self, batch: StackBatch | None) -> Sizes:
        """`Limits`, the first two in eighths. A batch that the hardware cannot take is refused here."""
        if batch is None:
            return 0, 0, 0
        entries = self._route(batch)
        needs = csr.measure(entries, self._grid)
        self._check_samples(self._samples(batch))
        if needs.ids > MAX_IDS or needs.distinct > self._max_distinct:
            self._split(entries, self._on_hardware(needs), MAX_PASSES)
        return needs.ids * _EIGHTHS, needs.distinct * _EIGHTHS, needs.segment

    def worst_needs(self, counts: Sequence[int]) -> Sizes:
        """All of a core's ids may belong to one other core."""
        ids, rows = ceil_div(sum(counts), self._grid.cores), ceil_div(self.plan.row_map.rows, self._grid.cores)
        return ids * _EIGHTHS, min(ids, rows) * _EIGHTHS, ids + ALIGNMENT * self._grid.size

    def _route(self, batch: StackBatch) -> Coo:
        if self._last_routed is None or self._last_routed[0] is not batch:
            self._last_routed = batch, csr.route(batch.parts, self.plan.row_map, self._grid)
        return self._last_routed[1]

    def _samples(self, batch: StackBatch) -> int:
        return round_up(max(ceil_div(sum(batch.bag_counts()), self._grid.cores), 1), ALIGNMENT)

    def _check_samples(self, samples: int) -> None:
        if samples > MAX_SAMPLES:
            raise ValueError(
                f"backend='sparsecore' takes at most {MAX_SAMPLES * self._grid.cores:,} output vectors on a "
                f"{self._generation.name} chip in one lookup or step, but the tables of dim {self.plan.dim} have "
                f"{samples * self._grid.cores:,}. Use a smaller batch, fewer backwards in a step, or more chips."
            )

    @property
    def _max_distinct(self) -> int:
        return self._generation.max_distinct(self.store.width)

    def _on_hardware(self, capacity: Limits) -> Limits:
        ids = min(round_up(capacity.ids, ALIGNMENT), MAX_IDS)
        segment = min(round_up(capacity.segment, ALIGNMENT * self._grid.size), ids * self._grid.size)
        return Limits(ids, min(capacity.distinct, self._max_distinct, ids), segment)

    def _split(self, entries: Coo, limits: Limits, most: int) -> list[Coo]:
        pieces = csr.split(entries, self._grid, limits, most) if most else None
        if pieces is None:
            needs = csr.measure(entries, self._grid)
            raise ValueError(
                f"backend='sparsecore' cannot fit this batch into {MAX_PASSES} passes, with at least one for each "
                f"learning rate. In the tables of dim {self.plan.dim}, one core asks another for {needs.ids:,} ids "
                f"of {needs.distinct:,} distinct rows, and a {self._generation.name} pass takes {MAX_IDS:,} of "
                f"{self._max_distinct:,}. Use a smaller batch, fewer distinct rates, or more chips."
            )
        return pieces

    def _padded(self, limits: Limits, pieces: list[Coo]) -> list[Coo]:
        """Adds empty passes to a lookup, so that their number only grows."""
        count = self._pass_counts[limits] = max(self._pass_counts.get(limits, 0), len(pieces))
        return pieces + [pieces[0].select(np.arange(0))] * (count - len(pieces))

    def _upload(self, entries: Coo, limits: Limits) -> list[Tensor]:
        return self.exchange.upload(csr.pack(entries, self._grid, limits.segment))

    # Lookup

    def lookup(self, batch: StackBatch, sizes: Sizes) -> tuple[list[Tensor], _SavedLookup]:
        ids, distinct, segment = sizes
        bags = _Bags(self._route(batch), self._samples(batch), Limits(ids // _EIGHTHS, distinct // _EIGHTHS, segment))
        limits, weights = self._on_hardware(bags.capacity), self.store.buffers[WEIGHT]
        first, *rest = (
            self._ops.lookup(self._upload(piece, limits), limits, weights.local(), bags.samples)
            for piece in self._padded(limits, self._split(bags.entries, limits, MAX_PASSES))
        )
        counts, cores = batch.bag_counts(), self._grid.cores
        *pieces, token = _by_feature(
            sum(rest, first), weights.blank_token(), cores=cores, dim=self.plan.dim, counts=tuple(counts)
        )
        weights.note_read(token)
        return self._activations(pieces, batch.shapes), _SavedLookup(bags, counts)

    # Update

    def gradient(self, saved: _SavedLookup, gradients: Sequence[Tensor | None]) -> CoreGradient:
        (bags, counts), cores, width = saved, self._grid.cores, self.store.width
        pieces = self._bag_gradients([*gradients, None], [*counts, cores * bags.samples - sum(counts)])
        by_bag = torch.nn.functional.pad(torch.cat(pieces), (0, width - self.plan.dim))
        by_core = by_bag.reshape(bags.samples, cores, width).transpose(0, 1).reshape(-1, width)
        return CoreGradient(bags, self.exchange.to_global(by_core))

    def check_whole_gradient(self, table: str) -> None:
        raise RuntimeError(
            f"A gradient reached .weight of table {table!r}, but backend='sparsecore' updates only rows that were "
            "looked up. Look up the rows that the loss needs, use .weight.detach(), or use backend='auto'."
        )

    def merge(self, contributions: Sequence[Contribution]) -> list[CoreGradient]:
        if len(contributions) == 1:
            return [CoreGradient(self._join(contributions), contributions[0].gradient.values)]
        cores, width = self._grid.cores, self.store.width
        by_core = [self.exchange.to_local(one.gradient.values).reshape(cores, -1, width) for one in contributions]
        values = self.exchange.to_global(torch.cat(by_core, 1).reshape(-1, width))
        return [CoreGradient(self._join(contributions), values)]

    def _join(self, contributions: Sequence[Contribution]) -> _Bags:
        batches = [one.gradient.bags for one in contributions]
        entries = [self._of_members(bags.entries, one.members) for bags, one in zip(batches, contributions)]
        samples = [bags.samples for bags in batches]
        capacity = Limits(*map(sum, zip(*(bags.capacity for bags in batches))))
        return _Bags(csr.join(entries, samples), sum(samples), capacity)

    def _of_members(self, entries: Coo, members: frozenset[int]) -> Coo:
        if len(members) == len(self.plan.tables):
            return entries
        member = np.searchsorted(self.plan.row_map.splits, csr.local_rows(entries, self._grid), "right") - 1
        return entries.select(np.isin(member, list(members)))

    def _chip_row_gradients(self, merged: Sequence[CoreGradient]) -> list[Tensor]:
        """The real op never shows its row gradients, so on any device these come from ordinary ops."""
        ((bags, values),) = merged
        operands = self._upload(bags.entries, bags.capacity), bags.capacity, self.exchange.to_local(values)
        return self._emulation.row_gradients(*operands, self.store.buffers[WEIGHT].local())

    def by_row(self, merged: Sequence[CoreGradient]) -> list[RowGradient]:
        chip_rows, sums = self._chip_row_gradients(merged)
        rows = self.store.local_rows(chip_rows)
        return [RowGradient(self.exchange.to_global(rows), self.exchange.to_global(sums[:, : self.plan.dim]), False)]

    def squared_norm(self, merged: Sequence[CoreGradient]) -> Tensor:
        rows, sums = self._chip_row_gradients(merged)
        squares = (sums * sums).sum(1).masked_fill(rows == NO_ROW, 0)
        return self.exchange.total(self.exchange.to_global(squares))

    def check_update(self, contributions: Sequence[Contribution], rates: np.ndarray) -> None:
        passes = len(self._plan_update(self._join(contributions), rates))
        if passes > 1 and not adapter.may_sync():
            raise RuntimeError(
                f"backend='sparsecore' needs {passes} passes for this update, each a graph of its own, which "
                "full_graph=True forbids. Leave that out, or use one learning rate and a smaller batch."
            )

    def _plan_update(self, bags: _Bags, rates: np.ndarray) -> list[_Pass]:
        self._check_samples(bags.samples)
        limits, passes = self._on_hardware(bags.capacity), list[_Pass]()
        for rate in np.unique(rates):
            entries = self._of_members(bags.entries, frozenset(np.flatnonzero(rates == rate).tolist()))
            passes += [_Pass(piece, rate) for piece in self._split(entries, limits, MAX_PASSES - len(passes))]
        return passes

    def update(self, merged: Sequence[CoreGradient], rates: np.ndarray) -> None:
        """Each pass after the first is a graph of its own: given two updates in one, the compiler copies the table."""
        ((bags, values),) = merged
        limits, (first, *rest) = self._on_hardware(bags.capacity), self._plan_update(bags, rates)
        self._update_pass(first, limits, values)
        if not self.runtime.holds_values:  # Placeholders cannot run, and the first graph is the largest.
            return
        for one in rest:
            adapter.sync()
            self._update_pass(one, limits, values)

    def updated_rows(self, merged: Sequence[CoreGradient]) -> list[LocalRows]:
        ((bags, _),) = merged
        rows, chips = csr.local_rows(bags.entries, self._grid), csr.owning_chips(bags.entries, self._grid)
        by_chip = [np.unique(rows[chips == chip]) for chip in range(self._grid.chips)]
        longest = max(map(len, by_chip))
        return [np.stack([np.pad(own, (0, longest - len(own)), constant_values=NO_ROW) for own in by_chip])]

    def _update_pass(self, one: _Pass, limits: Limits, gradient: Tensor) -> None:
        pointers, *entries = self._upload(one.entries, limits)
        (rate,) = self.exchange.upload([np.full((self.exchange.parts, 1), one.rate, np.float32)])
        # The token orders this write after every read. Without it, XLA may copy the table to keep them apart.
        operands = [pointers | self.store.buffers[WEIGHT].take_token(), *entries]
        tables = [buffer.local() for buffer in self.store.buffers.values()]
        updated = self._ops.update(operands, limits, self.exchange.to_local(gradient), rate, tables)
        for buffer, table in zip(self.store.buffers.values(), updated):
            buffer.replace(table)


@adapter.kernel
def _by_feature(pooled: Op, token: Op, *, cores: int, dim: int, counts: tuple[int, ...]) -> list[Op]:
    """Each feature's bags, without padding, and then a token: a zero that XLA cannot know without `pooled`."""
    bags, width = pooled.shape().sizes
    by_bag = pooled.reshape((cores, bags // cores, width)).transpose((1, 0, 2)).reshape((bags, width))
    runs = itertools.pairwise([0, *itertools.accumulate(counts)])
    pieces = [by_bag.slice((start, 0), (stop, dim)) for start, stop in runs]
    return [*pieces, after(token, pooled)]
