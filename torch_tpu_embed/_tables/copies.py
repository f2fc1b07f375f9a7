"""`Copies`: passes a write to a copy of a table on to the table, since in torch a state dict shares its memory."""

import threading
import weakref
from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.table_rows import TableRows

Moment = tuple[object, int]


def _moment(rows: TableRows) -> Moment:
    """A value that changes with every write to the table."""
    changes = rows.stack.changes
    return weakref.ref(changes), changes.write_counts[rows.member]


class _Copy:
    """One field that was given out. Its memory is freed when the caller lets go of it, unless it has been written."""

    def __init__(self, field: str, memory: np.ndarray, tensor: Tensor, moment: Moment | None) -> None:
        """`moment` is when the table had these values, or None if they can never be written back."""
        self.field, self.moment, self.dtype = field, moment, tensor.dtype
        self.memory: np.ndarray | None = memory
        self._counter, self._is_held = _torch_compat.write_counter(tensor), True
        self.forget_writes()

    @property
    def is_written(self) -> bool:
        return _torch_compat.write_count(self._counter) != self._writes

    def forget_writes(self) -> None:
        self._writes = _torch_compat.write_count(self._counter)
        if not self._is_held:
            self.memory = None

    def release(self) -> None:
        self._is_held = False
        if not self.is_written:
            self.memory = None


class Copies:
    """It watches torch's count of the writes to each copy that `state_dict` or `slots` has given out."""

    def __init__(self, table_name: str) -> None:
        self._table_name, self._lock = table_name, threading.RLock()
        self._copies: list[_Copy] = []
        self._shared_moment: Moment | None = None  # Until the table changes, any rank may have a copy to write back.
        self.may_land = False  # whether `land` has anything to look at

    def watch(self, field: str, copy: Tensor, rows: TableRows, *, can_land: bool) -> Tensor:
        """The tensor to give out in place of `copy`, whose memory it shares."""
        if not copy.is_cpu:
            return copy
        memory = copy.view(torch.uint8).numpy()
        tensor = torch.from_numpy(exported := memory.view()).view(copy.dtype)
        watched = _Copy(field, memory, tensor, _moment(rows) if can_land else None)
        weakref.finalize(exported, watched.release).atexit = False
        with self._lock:
            self._copies.append(watched)
            self.may_land = True
            self._shared_moment = watched.moment if rows.is_on_several_ranks else None
        return tensor

    def note_load(self, fields: Container[str]) -> None:
        """A load supersedes earlier writes to the copies of its fields."""
        with self._lock:
            for copy in self._copies:
                if copy.field in fields:
                    copy.forget_writes()

    def land(self, rows: TableRows, *, may_raise: bool) -> None:
        """Writes back each copy that has changed, if the table has not. If both have, it raises once."""
        with self._lock:
            now, self._copies = _moment(rows), [copy for copy in self._copies if copy.memory is not None]
            written = {copy.field: copy for copy in self._copies if copy.is_written and copy.moment == now}
            if self._shared_moment == now:
                self._require_same_on_all_ranks(rows, sorted(written))
            else:
                self._shared_moment = None
            if written:
                rows.write_all({name: torch.from_numpy(one.memory).view(one.dtype) for name, one in written.items()})
                for copy in self._copies:
                    if copy.moment == now and written.get(copy.field, copy) is copy:
                        copy.moment = _moment(rows)
                        copy.forget_writes()
                self._shared_moment = self._shared_moment and _moment(rows)
            self.may_land = bool(self._copies or self._shared_moment)
            if may_raise and (lost := [copy.field for copy in self._copies if copy.is_written]):
                raise self._refusal(lost, "The table has changed since, or has a Vocabulary")

    def _require_same_on_all_ranks(self, rows: TableRows, fields: list[str]) -> None:
        mask = sum(1 << number for number, name in enumerate(rows.fields) if name in fields)
        action = f"using table {self._table_name!r}"
        highest, negated_lowest = rows.stack.exchange.ranks.agree([mask, -mask], None, action)
        if highest != -negated_lowest:
            raise self._refusal(fields, "The table is sharded, and only some ranks made that write")

    def _refusal(self, fields: list[str], reason: str) -> RuntimeError:
        self.note_load(fields)
        return RuntimeError(
            f"An in-place write to a tensor from state_dict() or slots() cannot reach table {self._table_name!r}, of "
            f"which it is a copy. {reason}. Pass the changed dict to load_state_dict(), or clone() before you write."
        )
