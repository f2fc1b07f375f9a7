"""`Copies`: notices a write to a copy of a table, which in torch would have reached the table."""

import threading
import weakref
from collections.abc import Container

import numpy as np
import torch
import xxhash
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._tables.handle import Handle
from torch_tpu_embed._tables.notices import is_inside

_MAX_WATCHED = 16


class _Watched:
    """A copy that was given out. Its memory is freed as soon as the caller lets go of it.

    torch counts most writes, and that count is cheap to read. Those through `.data` or NumPy show only in a digest of
    the memory, which is compared at the table's next lookup and when the caller lets go.
    """

    def __init__(self, field: str, memory: np.ndarray, loan: np.ndarray, tensor: Tensor) -> None:
        """`tensor` holds `loan`, which is a view of `memory`."""
        self.field, self._counter = field, _torch_compat.write_counter(tensor)
        self._memory: np.ndarray | None = memory
        self.forgive()
        weakref.finalize(loan, self._release).atexit = False

    @property
    def is_held(self) -> bool:
        return self._memory is not None

    @property
    def was_written(self) -> bool:
        return self._has_changed or _torch_compat.write_count(self._counter) != self._writes

    def forgive(self) -> None:
        self._writes, self._digest = _torch_compat.write_count(self._counter), self._current_digest()
        self._has_changed = self._was_compared = False

    def compare_once(self) -> None:
        if not self._was_compared:
            self._compare()

    def _compare(self) -> None:
        self._was_compared = True
        if not self.was_written and self._current_digest() not in (None, self._digest):
            self._has_changed = True

    def _current_digest(self) -> int | None:
        return None if (memory := self._memory) is None else xxhash.xxh3_64_intdigest(memory.data)

    def _release(self) -> None:
        self._compare()
        self._memory = None


class Copies:
    """It watches the latest copies that `state_dict` and `slots` have given out, and keeps none of them alive.

    A copy may be changed in order to be loaded, so the warning waits until the table is next used.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle, self._lock = handle, threading.RLock()
        self._watched: list[_Watched] = []

    def watch(self, field: str, copy: Tensor) -> Tensor:
        """The tensor to give out in place of `copy`, whose memory it shares."""
        if not copy.is_cpu:
            return copy
        memory = copy.view(torch.uint8).numpy()
        tensor = torch.from_numpy(loan := memory.view()).view(copy.dtype)
        watched = _Watched(field, memory, loan, tensor)
        with self._lock:
            self._watched = [*self._watched, watched][-_MAX_WATCHED:]
        return tensor

    def forgive(self, fields: Container[str]) -> None:
        """Says that these fields have been loaded, which supersedes earlier writes to their copies."""
        with self._lock:
            for one in self._watched:
                if one.field in fields:
                    one.forgive()

    def warn_if_written(self, *, is_lookup: bool = False) -> None:
        if not self._watched:
            return
        with self._lock:
            if is_lookup:
                for one in self._watched:
                    one.compare_once()
            held = [one for one in self._watched if one.is_held]
            written = [one.field for one in self._watched if one.was_written]
            if written and is_inside("torch.distributed.checkpoint"):  # It reads the state again before it loads.
                return
            self._watched = [one for one in held if one.field not in written]
        if written:
            self._handle.notices.warn(
                "copy",
                f"An in-place write to {written[0]!r} from state_dict() or slots() did not reach table "
                f"{self._handle.table_name!r}: on XLA, and where a table is sharded, they give copies, as does a "
                "Vocabulary's state_dict(). Pass the changed dict to load_state_dict(), or write through .weight or "
                "write_rows().",
            )
