"""`DenseStore`: an ordinary tensor for each field of each table."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._compiled import memory
from torch_tpu_embed._core.store import Fields, Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import Field, StackPlan
from torch_tpu_embed._rules import WEIGHT


class _Run(NamedTuple):
    """The ascending rows that belong to one table."""

    member: int
    among_rows: slice
    in_table: Tensor  # int64


class DenseStore(Store):
    """Tables share no memory, so that each can be saved, shared or replaced alone, as a `torch.nn` weight can."""

    def __init__(self, plan: StackPlan, tables: Mapping[str, list[Tensor]]) -> None:
        self._plan, self._tables = plan, tables
        self._splits = np.array(plan.row_map.splits, np.int32)
        # The storages that a user could free or shrink, with the bytes that each needs. The store's own are fixed.
        self._resizable: dict[tuple[int, str], tuple[torch.UntypedStorage, int]] = {}
        for name, tensors in tables.items():
            for member, tensor in enumerate(tensors):
                self._watch(member, name, tensor)

    @classmethod
    def allocate(cls, plan: StackPlan, exchange: Exchange) -> "DenseStore":
        sizes, device = np.diff(plan.row_map.splits).tolist(), exchange.runtime.device
        return cls(plan, {name: [_empty(size, field, device) for size in sizes] for name, field in plan.fields.items()})

    @classmethod
    def over(cls, plan: StackPlan, weight: Tensor) -> "DenseStore":
        return cls(plan, {WEIGHT: [weight]})

    def _watch(self, member: int, name: str, tensor: Tensor) -> None:
        self._resizable.pop((member, name), None)
        if type(tensor) is Tensor and not _torch_compat.is_transformed(tensor):  # Others have no memory of their own.
            storage, (rows, width), (down, across) = tensor.untyped_storage(), tensor.shape, tensor.stride()
            needed = (int(tensor.storage_offset()) + (rows - 1) * down + (width - 1) * across + 1) * tensor.itemsize
            if storage.resizable() or storage.nbytes() < needed:
                self._resizable[member, name] = storage, needed

    def check_memory(self) -> None:
        """Compiled code, and some of torch's ops, would read and write past the end of a storage that has shrunk."""
        for (member, name), (storage, needed) in self._resizable.items():
            if storage.nbytes() < needed:
                raise RuntimeError(
                    f"A table's {name!r} of shape {list(self._tables[name][member].shape)} needs {needed} bytes, but "
                    f"its storage has {storage.nbytes()}, as after untyped_storage().resize_(0). Resize the storage "
                    "back, and copy the values into it."
                )

    def tensors(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(self._tables.values())

    def view(self, member: int, name: str) -> Tensor:
        self.check_memory()
        return self._tables[name][member][:].detach()  # torch.export fails on a constant that is only detached.

    def tables(self, name: str) -> Sequence[Tensor]:
        """A field's own contiguous tensors, by member, each with all of its memory."""
        self.check_memory()
        return self._tables[name]

    def replace_memory(self, member: int, name: str, tensor: Tensor) -> None:
        self._tables[name][member] = tensor = tensor.detach()
        self._watch(member, name, tensor)

    def read(self, rows: Tensor, names: Sequence[str]) -> Fields:
        self.check_memory()
        if len(self._plan.tables) == 1:
            index = rows.clamp(max=self._plan.row_map.rows - 1)
            return {name: self._tables[name][0].index_select(0, index) for name in names}
        if (rows[1:] >= rows[:-1]).all():
            return self._read_runs(self._runs(rows), len(rows), names)
        ascending, positions = rows.unique(return_inverse=True)
        return {name: values.index_select(0, positions) for name, values in self.read(ascending, names).items()}

    def write(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        self.check_memory()
        self._write_runs(self._runs(rows), values)

    def modify(self, rows: Tensor, change: Callable[[Fields], Fields], live: Tensor | None = None) -> None:
        self.check_memory()
        runs = self._runs(rows)
        new = change(self._read_runs(runs, len(rows), list(self._tables)))
        if live is not None:
            runs, new = self._runs(rows[live]), {name: values[live] for name, values in new.items()}
        self._write_runs(runs, new)

    def _runs(self, rows: Tensor) -> list[_Run]:
        """Divides ascending rows among their tables. Padding comes last, and is in no run."""
        splits, wide = np.searchsorted(rows.cpu().numpy(), self._splits).tolist(), rows.long()
        return [
            _Run(member, slice(start, stop), wide[start:stop] - self._plan.row_map.splits[member])
            for member, (start, stop) in enumerate(itertools.pairwise(splits))
            if start < stop
        ]

    def _read_runs(self, runs: Sequence[_Run], count: int, names: Sequence[str]) -> Fields:
        fields = {}
        for name in names:
            tables = self._tables[name]
            values = fields[name] = tables[0].new_empty(count, tables[0].shape[1])
            for member, among_rows, in_table in runs:
                torch.index_select(tables[member], 0, in_table, out=values[among_rows])
            values[runs[-1].among_rows.stop if runs else 0 :] = 0  # Padding may be sent to another rank.
        return fields

    def _write_runs(self, runs: Sequence[_Run], values: Mapping[str, Tensor]) -> None:
        for name, rows in values.items():
            for member, among_rows, in_table in runs:
                _put_rows(self._tables[name][member], in_table, rows[among_rows])


def _empty(rows: int, field: Field, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(rows, field.width, dtype=field.dtype, device=device)
    aligned = memory.aligned(rows * field.width * field.dtype.itemsize)
    return torch.from_numpy(aligned).view(field.dtype).view(rows, field.width).detach()


def _put_rows(table: Tensor, index: Tensor, rows: Tensor) -> None:
    """Writes ascending, distinct rows."""
    if table.is_cpu and (first := int(index[0])) + len(index) - 1 == int(index[-1]):
        table[first : first + len(index)] = rows
        return
    # index_copy_ moves one element at a time, so it gets the widest elements that the rows divide into.
    rows = rows.to(table.dtype).contiguous()
    starts = (rows.storage_offset() * rows.itemsize, table.storage_offset() * table.itemsize)
    divides = table.is_contiguous() and not any(size % 8 for size in (table.shape[1] * table.itemsize, *starts))
    wide = torch.int64 if divides else table.dtype
    table.view(wide).index_copy_(0, index, rows.view(wide))
