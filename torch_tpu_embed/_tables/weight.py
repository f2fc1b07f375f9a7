"""`TableTensor`: a stored table's `weight`, or one of its slots, as a tensor of the true shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.locking import WRITE
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.pickled_tables import is_copied_with_table
from torch_tpu_embed._tensors.gradient import Constant
from torch_tpu_embed._tensors.wrapper import Cell, Wrapper


class FieldCell(Cell):
    """One field of a table, wherever the table is laid out, until `keep_old_values`."""

    def __init__(self, ref: TableRef, name: str) -> None:
        self.ref, self.table, self.name = ref, ref.stored_table, name
        rows = self.table.rows
        field = rows.fields[name]
        self.shape, self.dtype, self.device = (rows.size, field.width), field.dtype, rows.stack.device
        self.old_rows: TableRows | None = None

    @staticmethod
    def of(ref: TableRef, name: str) -> "FieldCell":
        cells = ref.stored_table.cells
        return cells.get(name) or cells.setdefault(name, FieldCell(ref, name))

    def keep_old_values(self, rows: TableRows) -> None:
        """Stays with `rows`, which the table has left. So in torch a tensor keeps its values when `.data` is set."""
        self.old_rows = rows
        if self.table.cells.get(self.name) is self:
            del self.table.cells[self.name]

    @property
    def rows(self) -> TableRows:
        return self.old_rows or self.table.rows

    @property
    def is_sharded(self) -> bool:
        return self.rows.is_sharded

    def memory(self) -> Tensor | None:
        return self.rows.view(self.name) if self.device.type == "cpu" else None

    def read(self, op: str, *, to_write: bool = False) -> Tensor:
        table = self.table
        if self.old_rows is None:
            table.lock.require_loaded()
            if to_write and table.has_gradient:  # This is an update by hand.
                table.table_set.placement.check_replicas()
        table.agree_before(f"running {op}() on")
        table.land_writes()
        if (memory := self.memory()) is not None:
            return memory.data  # `write` tells trackers which rows have changed, so torch need not count.
        with table.lock.lookup_lock:  # A sharded table is gathered a block at a time.
            return self.rows.read_on_device(self.name)

    def note_gradient_through(self, op: str) -> None:
        self.table.densifying_op = op

    def write(self, op: str, whole: Tensor, rows: range) -> None:
        if whole.shape != self.shape:
            raise RuntimeError(
                f"{op}() cannot resize table {self.table.name!r} to {list(whole.shape)}. Assign to .data."
            )
        with _torch_compat.counting_writes():
            WRITE.run([self.table.lock], self._write, whole, rows)

    def _write(self, whole: Tensor, ids: range) -> None:
        rows = self.rows
        self.table.written_by_ops += self.name == WEIGHT
        if (view := rows.view(self.name)) is None:
            rows.write_on_device(self.name, whole)
            return
        with rows.writing(ids if self.name == WEIGHT else range(0)):  # It was changed in place.
            torch.autograd.graph.increment_version(view)


class TableTensor(Wrapper):
    """Lookups in it cost only their rows. Any other op costs what the table costs."""

    @classmethod
    def cheap_form(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and (ref := table_of(args[0])):
            return Constant.like(ref.stored_table, ref.stored_table.rows, op.overloadpacket.__name__, args, kwargs)
        return NotImplemented

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._empty()) if is_copied_with_table(self) else super().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._empty().__reduce_ex__(protocol) if is_copied_with_table(self) else super().__reduce_ex__(protocol)

    def _empty(self) -> Tensor:
        """It is made on the CPU. Made on XLA, it would be an output of the next step's graph, and cost a compile."""
        return self._as_ordinary(torch.empty(0, dtype=self.dtype, device="cpu").to(self.device))


def table_of(value: object) -> TableRef | None:
    """The table, if `value` is all of its current weights: its Parameter, or an alias such as `.data`."""
    if type(value) is TableTensor and not value.views and isinstance(cell := value.cell, FieldCell):
        return cell.ref if cell.name == WEIGHT and cell.old_rows is None else None
    return None


def table_of_parameter(value: object) -> TableRef | None:
    """The table, if `value` is its own Parameter."""
    ref = table_of(value)
    return ref if ref and ref.table.parameter is value else None


def stored_tables_in(model: nn.Module) -> list[TableRef]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected the model, an nn.Module. Received: {type(model)}")
    return [ref for parameter in model.parameters() if (ref := table_of_parameter(parameter))]
