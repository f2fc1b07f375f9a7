"""`ChangeTracker`: what `table.track_changes()` returns."""

from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._config import Hashed
from torch_tpu_embed._core.changes import IdSet, Watcher, ascending
from torch_tpu_embed._core.locking import COPY
from torch_tpu_embed._modules.table_module import TableModule, table_ref
from torch_tpu_embed._torch_compat import never_compiled, not_compiled_alone


class ChangeTracker:
    """Collects the ids of a table whose weights may have changed. The table does not keep it alive."""

    def __init__(self, module: TableModule) -> None:
        self._module = module
        self._table = table = table_ref(module).stored_table
        self._rows, self._keys = Watcher(table.member), IdSet()  # The keys have gained or lost a row.
        self._collected: list[np.ndarray] = []  # the ids that `take` has yet to return
        table.rows.stack.changes.watch(self._rows)
        if table.key_map is not None:
            table.key_map.watchers.add(self._keys)

    @not_compiled_alone
    def take(self) -> Tensor:
        """The ids that have changed since the tracker was made or last taken: ascending, int64 and on the host.

        With a process group every rank must call, and each gets the ids of all.
        """
        ids = self._collect()
        self._collected = []  # No call follows this, so an interruption loses nothing.
        return ids

    @never_compiled
    @COPY.method(lambda tracker: [tracker._table.lock])
    def _collect(self) -> Tensor:
        ref, table = table_ref(self._module), self._table
        if ref.table is not table:
            raise RuntimeError(
                f"The module of table {table.name!r} has been tied to another table since track_changes(). Send all of "
                "that one's rows, and call track_changes() again."
            )
        ref.collection.lookups.agree_before(f"taking the changes of {table.name!r} in")
        table.land_writes()
        table.rows.stack.changes.catch_up(self._rows)
        ids = self._rows.ascending()
        if table.key_map is not None:  # A row that has since lost its key was reported with that key.
            keys, is_used = table.key_map.keys_of(ids)
            ids = np.concatenate([keys[is_used], self._keys.ascending()])
        by_rank = ref.collection.placement.exchange.ranks.gather_uneven(torch.from_numpy(ids))
        self._collected = [ascending([*self._collected, *(own.numpy() for own in by_rank)])]
        self._rows.clear()
        self._keys.clear()
        return torch.from_numpy(self._collected[0])

    def __reduce__(self) -> NoReturn:
        raise TypeError("A tracker watches one live table, and cannot be copied or pickled. Keep it outside the model.")


def check_can_track(module: TableModule) -> None:
    table = table_ref(module).table
    if not table_ref(module).is_stored:
        raise ValueError(
            f"Table {table.name!r} has no rule, so a torch optimizer steps it out of this library's sight. Give it "
            "sparse=True, or an optimizer such as torch_tpu_embed.SGD(0.1), to track its changes."
        )
    if isinstance(table.config.keys, Hashed):
        raise ValueError(
            f"Table {table.name!r} is Hashed, so it cannot say which keys a changed row belongs to. Use "
            "keys=Vocabulary(), or hash the ids yourself into a table without keys."
        )
