"""Reads, writes and forgets the rows of a vocabulary by their keys."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._core.vocabulary.key_map import Admitted
from torch_tpu_embed._core.vocabulary.owners import Requests
from torch_tpu_embed._inputs.key_batch import query_of
from torch_tpu_embed._modules.row_access import RowAccess
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables.collection import TableRef


class KeyAccess:
    """It reads and writes as a table's `RowAccess` does, with keys in place of rows."""

    def __init__(self, ref: TableRef, access: RowAccess) -> None:
        assert ref.table.key_map is not None
        self._key_map, self._access, self._dim = ref.table.key_map, access, ref.table.shape[1]
        self._has_no_rule = ref.table.config.optimizer is None
        if ref.is_stored:
            ref.stored_table.notice_zeroing()
        self._ranks = ref.collection.placement.exchange.ranks
        # With no rule, each rank has a copy of the whole vocabulary, and makes every rank's changes.
        self._is_copied = self._ranks.size > self._key_map.sharding.ranks.size

    def read(self, keys: np.ndarray, name: str) -> Tensor:
        rows = self._key_map.rows_of(keys)
        return _with_zeros(self._access.read(rows[rows >= 0], name), rows)

    def gradient(self, keys: np.ndarray) -> Tensor:
        rows = self._key_map.rows_of(keys)
        return _with_zeros(self._access.gradient(rows[rows >= 0]), rows)

    def write(self, keys: np.ndarray, values: Mapping[str, Tensor]) -> None:
        self._access.check_writable()
        requests, places = self._send(keys)
        with self._ranks.together():
            for asked, counts in requests.received[0]:
                if len(repeated := asked[counts > 1]):
                    raise _written_twice(self._key_map.name, repeated[0], self._ranks.size)
        local_rows, admitted = self._key_map.insert(requests.received[0])
        rows, new_rows = requests.answer([local_rows])[0][places], [one.local_rows for one in admitted]
        if self._has_no_rule:  # No step says when its rows are settled, so an evicted key's gradient may still wait.
            self._access.drop_gradients(new_rows)
        if slots := self._access.initial_slots(sum(map(len, new_rows))):
            self._access.write(self._rows(new_rows), {WEIGHT: self._first_weights(admitted), **slots})
        self._access.write(rows, values)
        self._key_map.commit()

    def forget(self, keys: np.ndarray) -> None:
        """It also erases the rows and their gradients, so that nothing that the keys learned stays in a checkpoint."""
        self._access.check_writable()
        local_rows = self._key_map.forget(self._send(keys)[0].received[0])
        self._access.drop_gradients(local_rows)
        rows = self._rows(local_rows)
        if self._is_copied:
            rows = rows[rows % self._ranks.size == self._ranks.rank]
        zeros = torch.zeros(len(rows), self._dim, dtype=torch.float32, device="cpu")
        self._access.write(rows, {WEIGHT: zeros, **self._access.initial_slots(len(rows))})
        self._key_map.note_erased()

    def _send(self, keys: np.ndarray) -> tuple[Requests, np.ndarray]:
        """Takes keys to all who hold them. It also returns the place of each in the answer."""
        own = torch.from_numpy(np.array(keys))
        by_rank = self._ranks.gather_uneven(own) if self._is_copied else [own]
        query, places = query_of(torch.cat(by_rank).numpy())
        first = sum(map(len, by_rank[: self._ranks.rank])) if self._is_copied else 0
        return Requests([self._key_map.sharding], [query]), places[first : first + len(keys)]

    def _rows(self, local_rows: Sequence[np.ndarray]) -> np.ndarray:
        sharding = self._key_map.sharding
        return np.concatenate([own * sharding.shards + shard for shard, own in zip(sharding.own, local_rows)])

    def _first_weights(self, admitted: Sequence[Admitted]) -> Tensor:
        from torch_tpu_embed._keys.draw import draw_rows

        keys = np.concatenate([one.keys for one in admitted])
        weights = np.empty((len(keys), self._dim), np.float32)
        draw_rows(self._key_map.distribution, self._key_map.seed, keys, weights, np.arange(len(keys)))
        return torch.from_numpy(weights)


def _with_zeros(known: Tensor, rows: np.ndarray) -> Tensor:
    values = known.new_zeros(len(rows), known.shape[1])
    values[torch.from_numpy(rows >= 0)] = known
    return values


def _written_twice(table: str, key: int, rank_count: int = 1) -> ValueError:
    by_ranks = ", and on only one rank" if rank_count > 1 else ""
    return ValueError(f"Key {key} of table {table!r} is written twice. Give each id once{by_ranks}.")


def refuse_shared_rows(table: str, keys: np.ndarray, rows: np.ndarray) -> None:
    """Refuses a write to a `Hashed` table in which one key would overwrite another."""
    order = np.argsort(rows, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(rows[order]) == 0)):
        first, second = order[repeats[0] : repeats[0] + 2]
        if keys[first] == keys[second]:
            raise _written_twice(table, keys[first])
        raise ValueError(
            f"The keys {keys[first]} and {keys[second]} share row {rows[first]} of the hashed table {table!r}, so "
            "one would overwrite the other. Write one of them, or use keys=Vocabulary()."
        )
