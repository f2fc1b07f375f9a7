"""`FusedKernels`: a step on the CPU in compiled loops."""

import functools
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._compiled import memory
from torch_tpu_embed._core.kernels import BagGradient, Pooled, RowGradient
from torch_tpu_embed._core.store import Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._fused.rule_cache import CompiledRule, RuleCache
from torch_tpu_embed._fused.runs import Runs
from torch_tpu_embed._inputs.entries import Entries, StackBatch, deduplicated
from torch_tpu_embed._plain.kernels import Saved, TorchKernels
from torch_tpu_embed._plain.store import DenseStore
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._rules import WEIGHT


class FusedKernels(TorchKernels):
    """Torch ops remain for what no ordinary step does, and for a rule that cannot be compiled."""

    def __init__(self, plan: StackPlan, exchange: Exchange) -> None:
        super().__init__(plan, exchange)
        self._rule = RuleCache(plan)

    @property
    def name(self) -> str:
        return "fused" if self._rule.compiled() else f"fused, but the rule runs as torch ops: it {self._rule.obstacle}"

    def _sums(self, runs: Runs, counts: Sequence[int]) -> list[Tensor]:
        """The sums, divided among new tensors of `counts` rows each."""
        dim, dtype = self.plan.dim, runs.source[0].dtype
        if dtype == torch.float32:
            sums = [torch.from_numpy(memory.empty((count, dim), np.float32)) for count in counts]
        else:
            sums = [torch.from_numpy(memory.empty((count, dim), np.int16)).view(dtype) for count in counts]
        _loops().sum_runs(runs, sums)
        return sums

    def _sum_runs(
        self, pieces: Sequence[Tensor], index: np.ndarray, splits: np.ndarray | None, gains: np.ndarray | None
    ) -> Tensor:
        runs = Runs(self._readable(pieces), index, splits, gains)
        return self._sums(runs, [runs.run_count])[0]

    def _readable(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Float32 matrices in a form whose memory compiled code can read, as they usually are already."""
        readable = []
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_neg():
                tensor = tensor.to_dense().resolve_neg()
            if tensor.dtype != torch.float32 or tensor.shape[1:] != (self.plan.dim,) or not tensor.is_cpu:
                raise ValueError(f"Expected float32 rows of width {self.plan.dim} on the CPU. Received: {tensor!r}")
            if type(tensor) is not Tensor or tensor.stride(1) != 1 or not tensor.data_ptr():
                tensor = torch.from_numpy(memory.empty(tensor.shape, np.float32)).copy_(tensor)
            readable.append(tensor)
        return readable

    def pool_in_store(self, store: Store, batch: StackBatch) -> Pooled:
        assert isinstance(store, DenseStore)
        (entries,) = batch.parts
        runs = Runs(store.tables(WEIGHT), entries.addresses, entries.splits, entries.gains)
        return Pooled(self._sums(runs, batch.bag_counts()), Saved(entries, None))

    def keep_by_bag(self, saved: Saved, gradients: Sequence[Tensor]) -> list[Tensor] | None:
        """It keeps whichever are fewer, the bags or the rows."""
        (entries, request), bags = saved, sum(gradient.shape[0] for gradient in gradients)
        if request is not None or bags >= len(entries.distinct):
            return None
        return [self._sum_runs(gradients, np.arange(bags, dtype=np.int32), None, None)]

    def sum_by_row(self, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        limit = self.plan.row_map.rows  # Padding becomes this row, which sorts last.
        entries = deduplicated(np.minimum(rows.numpy(), limit), None, None, limit + 1)
        count = int(np.searchsorted(entries.distinct, limit))
        sums = self._sum_runs([values], entries.order, entries.order_splits[: count + 1], None)
        return torch.from_numpy(entries.distinct[:count]), sums

    def update(self, store: Store, gradient: RowGradient, rates: np.ndarray) -> None:
        if (rule := self._rule.compiled()) is None:
            super().update(store, gradient, rates)
            return
        rows = gradient.live_rows()
        runs = Runs(self._readable([gradient.values]), np.arange(len(rows), dtype=np.int32))
        self._step(store, runs, rows.numpy(), rates, rule)

    def update_by_bag(self, store: Store, gradient: BagGradient, rates: np.ndarray) -> None:
        rows, saved, features = gradient
        if (rule := self._rule.compiled()) is None:
            super().update(store, RowGradient(rows, self.unpool(saved, features), distinct=True), rates)
            return
        entries: Entries = saved.entries
        runs = Runs(features, entries.sorted_bags(), entries.order_splits, entries.sorted_gains())
        self._step(store, runs, entries.distinct, rates, rule)

    def _step(self, store: Store, runs: Runs, rows: np.ndarray, rates: np.ndarray, rule: CompiledRule) -> None:
        assert isinstance(store, DenseStore)
        # Autograd must refuse a backward that saved the old values.
        torch.autograd.graph.increment_version(list(store.tensors()))
        _loops().step_rows(runs, rows, [store.tables(name) for name in self.plan.fields], rates, rule)


@functools.cache
def _loops() -> ModuleType:
    """It imports Numba, so the first lookup imports it."""
    from torch_tpu_embed._fused import loops

    return loops
