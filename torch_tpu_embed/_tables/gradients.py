"""`RowGradients`: keeps a stack's ledger in step with the `.grad` of its tables' handles."""

from collections.abc import Iterable, Sequence

import numpy as np

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.ledger import MAX_BACKWARDS, Ledger
from torch_tpu_embed._core.locking import TableLock
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.stack import Contribution, Gradient, Stack
from torch_tpu_embed._core.table_gradient import read_pieces, write_pieces
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._tables.gradient_tensor import Unanswerable, Values, zero_background
from torch_tpu_embed._tables.handle import Handle

_CLIP = (
    "Only zeroing works on it. To clip or to measure, call te.clip_grad_norm_(model, max_norm) on every rank, or pass "
    "max_grad_norm= to the EmbeddingOptimizer and turn off the trainer's own clipping."
)


class RowGradients:
    """A `zero_grad` only unmarks a handle, so each use of the ledger starts with `drop_zeroed`."""

    def __init__(self, ledger: Ledger, handles: Sequence[Handle], lock: TableLock) -> None:
        """`handles` are by member."""
        self.ledger, self.handles, self._lock = ledger, handles, lock
        self.key_maps: dict[int, KeyMap] = {}  # by member
        self._merge: object | None = None  # names the merge whose result the ledger holds, if it holds just that

    def drop_zeroed(self) -> None:
        """Discards the gradients of the tables that some `zero_grad` has reached."""
        with self._lock.lookup_lock:
            if zeroed := [member for member in self.ledger.members if not self.handles[member].is_marked]:
                self._discard(zeroed)
                for member in zeroed:
                    self.handles[member].note_zeroed()

    def drop_zeroed_and_frozen(self) -> None:
        """Leaves only what a step applies."""
        with self._lock.lookup_lock:
            self.drop_zeroed()
            if frozen := [m for m in self.ledger.members if not self.handles[m].parameter.requires_grad]:
                self._discard(frozen)

    def _discard(self, members: Sequence[int]) -> None:
        if not self.ledger.members.isdisjoint(members):
            self.ledger.discard(members)
            self._merge = None
        self._release_rows(members)

    def _release_rows(self, members: Iterable[int]) -> None:
        """Lets vocabularies evict the rows that gradients were holding."""
        for member in self.key_maps.keys() & members:
            self.key_maps[member].note_step()

    def check_backward(self, members: frozenset[int]) -> None:
        """Refuses gradients from autograd that nothing will apply."""
        self.drop_zeroed()
        for handle in (self.handles[member] for member in sorted(members)):
            if not handle.has_optimizer:
                raise RuntimeError(
                    f"backward reached table {handle.table_name!r}, whose rule no optimizer applies. Create "
                    "torch_tpu_embed.EmbeddingOptimizer(model, dense=...) and call its step(), or freeze "
                    "the table with requires_grad_(False)."
                )
            if not self.ledger.has_room_for(_torch_compat.current_backward()):
                raise RuntimeError(
                    f"Table {handle.table_name!r} holds the gradients of {MAX_BACKWARDS} backwards, which is the "
                    "limit. Call the EmbeddingOptimizer's step() or zero_grad()."
                )

    def add(self, contribution: Contribution) -> None:
        with self._lock.lookup_lock:
            self.drop_zeroed()
            for member in contribution.members:
                self.handles[member].mark()
            self.ledger.add(contribution, _torch_compat.current_backward())
            self._merge = None

    def discard(self, member: int) -> None:
        with self._lock.lookup_lock:
            self._discard([member])
            self.handles[member].unmark()

    def clear(self) -> None:
        with self._lock.lookup_lock:
            self.ledger.clear()
            self._merge = None
            for handle in self.handles:
                handle.unmark()
            self._release_rows(self.key_maps)

    # Merged gradients

    def merged(self, stack: Stack) -> list[Gradient]:
        """Merges the ledger, unless that has been done. Call it under the lock, and keep the rows in their order."""
        if self._merge is None:
            self.ledger.replace(stack.merge(self.ledger.contributions))
            self._merge = object()
        return [contribution.gradient for contribution in self.ledger.contributions]

    def drop_rows(self, table: TableRows, local_rows: Sequence[np.ndarray]) -> None:
        """Takes some rows of one table, which are by part, out of the gradients that wait. Call it under the lock."""
        self.drop_zeroed()
        if table.member in self.ledger.members:
            assert isinstance(table.stack, RowStack)
            with table.stack.runtime.tracing():
                self.ledger.replace(table.stack.without_rows(self.merged(table.stack), table.member, local_rows))

    def read(self, table: TableRows) -> Values:
        """One table's gradient, for its handle's `.grad`. It starts no collective."""
        with self._lock.lookup_lock, table.stack.runtime.tracing():
            pieces = read_pieces(table, self._merged_for(table))
            return Values(pieces, self._layout(table), zero_background())

    def write(self, table: TableRows, values: Values) -> None:
        """Takes an elementwise function of what `read` gave."""
        with self._lock.lookup_lock, table.stack.runtime.tracing():
            merged = self._merged_for(table)
            if values.layout != self._layout(table) or values.background is None or values.background != 0:
                raise Unanswerable
            if merged:
                self.ledger.replace(write_pieces(table, merged, values.pieces))

    def _layout(self, table: TableRows) -> object:
        return (self._merge, table.member) if table.member in self.ledger.members else id(self.handles[table.member])

    def _merged_for(self, table: TableRows) -> list[Gradient]:
        stack = table.stack
        if stack.exchange.parts < stack.exchange.shards:
            raise Unanswerable("Its rows are spread over a process group, and one rank alone may read .grad. " + _CLIP)
        if not isinstance(stack, RowStack):
            raise Unanswerable("backend='sparsecore' never shows its row gradients. " + _CLIP)
        self.drop_zeroed()
        return self.merged(stack) if table.member in self.ledger.members else []
