"""`TableMethods`: what users can ask of any table, be it a drop-in or one of `embedding.tables`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._config import Hashed, Keys
from torch_tpu_embed._core.locking import CHANGE, COPY
from torch_tpu_embed._inputs.errors import HASH_STRINGS, InvalidIdError, check_size, holds_text
from torch_tpu_embed._inputs.ragged import as_array
from torch_tpu_embed._keys.hashing import as_key, as_keys, hashed_rows
from torch_tpu_embed._modules.key_access import KeyAccess, refuse_shared_rows
from torch_tpu_embed._modules.row_access import RowAccess, row_access
from torch_tpu_embed._modules.table_module import TableModule, follow_resize, lock_of, table_ref
from torch_tpu_embed._modules.tracker import ChangeTracker, check_can_track
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import outside_inference_mode, runtime_of
from torch_tpu_embed._tables.tracers import refuse_recording
from torch_tpu_embed._torch_compat import never_compiled

GRADIENT = "gradient"


class TableMethods(TableModule):
    """With a process group, every rank calls each method, with arguments of its own that may be empty.

    In a table with `keys`, ids are keys.
    """

    @never_compiled
    @COPY.method(lock_of)
    def keys(self) -> Tensor:
        """The keys that have rows in this table's `Vocabulary`, ascending, as an int64 tensor on the host.

        Example:
            >>> users = te.Embedding(1000, 2, keys=te.Vocabulary(), optimizer=te.SGD(0.1))
            >>> _ = users(torch.tensor([2**40, -1, 2**40]))
            >>> users.keys().tolist()
            [-1, 1099511627776]
        """
        table = table_ref(self).table
        with calling_together(self, "listing the keys"):
            if table.key_map is None:
                raise ValueError(
                    f"Table {table.name!r} has keys={table.config.keys}, so it keeps no list of keys. Only a table "
                    "with keys=Vocabulary() does."
                )
        return torch.from_numpy(table.key_map.sorted_keys())

    @never_compiled
    @outside_inference_mode
    @COPY.method(lock_of)
    def read_rows(self, ids: Any, field: str = "weight") -> Tensor:
        """A copy of some rows, on the host: `[len(ids), dim]`, or `[len(ids)]` for a row-wise slot.

        Args:
            ids: `[n]` integers in a tensor, an array or a list. They may repeat. A key with no row gives zeros.
            field: "weight", the name of a slot, or "gradient" for the merged gradient that the next step would
                apply, which is zeros where there is none.

        Example:
            >>> items = te.Embedding(1000, 2, optimizer=te.Adagrad(0.1, initial_accumulator_value=0.5))
            >>> items.read_rows([3, 14], "accumulators").tolist()
            [[0.5, 0.5], [0.5, 0.5]]
        """
        table = table_ref(self).table
        with calling_together(self, f"reading {_checks.show(field)} from rows"):
            _checks.choice("field", field, (*table.shapes(), GRADIENT))
            rows, access = rows_of(table.name, table.shape[0], table.config.keys, ids), _access(self)
        if field == GRADIENT:
            return access.gradient(rows)
        return access.read(rows, field).view(len(rows), *table.shapes()[field][1:])

    @never_compiled
    @outside_inference_mode
    @CHANGE.method(lock_of)
    def write_rows(self, ids: Any, values: Any, field: str = "weight") -> None:
        """Sets some rows. Their other fields, and gradients that wait for a step, stay as they are.

        A vocabulary gives each new key a row, whatever its count, and raises if it cannot.

        Args:
            ids: `[n]` integers in a tensor, an array or a list. None may repeat, on this rank or on another.
            values: `[n, dim]` numbers, or `[n]` for a row-wise slot.
            field: "weight", or the name of a slot.

        Example:
            >>> items = te.Embedding(1000, 2, optimizer=te.SGD(0.1))
            >>> items.write_rows([3, 14], [[1.0, 2.0], [3.0, 4.0]])
            >>> items(torch.tensor([14])).tolist()
            [[3.0, 4.0]]
        """
        table = table_ref(self).table
        with calling_together(self, f"writing {_checks.show(field)} to rows"):
            _checks.choice("field", field, tuple(table.shapes()))
            rows, access = rows_of(table.name, table.shape[0], table.config.keys, ids), _access(self)
            if isinstance(table.config.keys, Hashed):
                refuse_shared_rows(table.name, host_keys(ids, f"Table {table.name!r}"), rows)
            new = host_values(values, (len(rows), *table.shapes()[field][1:]), f"{field} of table {table.name!r}")
        access.write(rows, {field: new})

    @never_compiled
    @outside_inference_mode
    @CHANGE.method(lock_of)
    def reset_rows(self, ids: Any) -> None:
        """Draws the weights of some rows again, and gives their slots their initial values.

        A table that started from given values draws as if it had been given none. A padding row becomes zeros.
        A vocabulary forgets the keys instead, with their counts and any gradients that wait for a step.

        Args:
            ids: `[n]` integers in a tensor, an array or a list. They may repeat.

        Example:
            >>> table = te.TableConfig(1000, 2, torch.nn.init.ones_, name="items")
            >>> items = te.TPUEmbedding(te.FeatureConfig(table), te.SGD(0.1)).tables["items"]
            >>> items.write_rows([3, 14], torch.zeros(2, 2))
            >>> items.reset_rows([14])
            >>> items.read_rows([3, 14]).tolist()
            [[0.0, 0.0], [1.0, 1.0]]
        """
        ref = table_ref(self)
        table, ranks = ref.table, ref.collection.placement.exchange.ranks
        with calling_together(self, "resetting rows"):
            table.check_draws_by_row()
            own_rows, access = rows_of(table.name, table.shape[0], table.config.keys, ids), _access(self)
        if isinstance(access, KeyAccess):
            access.forget(own_rows)
            return
        # Every rank draws all rows, so that the same seed gives the same values on any sharding.
        rows = np.unique(torch.cat(ranks.gather_uneven(torch.from_numpy(own_rows))).numpy())
        weights = table.initial_values()(0, len(rows))
        weights[torch.from_numpy(np.isin(rows, list(table.padding_ids)))] = 0
        share = slice(ranks.rank, None, ranks.size)
        access.write(rows[share].copy(), {WEIGHT: weights[share], **access.initial_slots(len(rows[share]))})

    @never_compiled
    @COPY.method(lock_of)
    def track_changes(self) -> ChangeTracker:
        """An object whose `take()` returns the ids whose weights may have changed since it was made or last taken.

        It sees steps, loads, evictions and every write by a torch op. An evicted key is reported, and is then missing
        from `keys()`. Each tracker is independent. The table must have a rule or be sparse, and must not be `Hashed`.

        Example:
            >>> items = te.Embedding(1000, 2, optimizer=te.SGD(0.1))
            >>> tracker = items.track_changes()
            >>> items(torch.tensor([14, 3, 14])).sum().backward()
            >>> te.EmbeddingOptimizer(items).step()
            >>> tracker.take().tolist(), tracker.take().tolist()
            ([3, 14], [])
        """
        with calling_together(self, "tracking the changes"):
            check_can_track(self)
        return ChangeTracker(self)


@contextlib.contextmanager
def calling_together(module: TableModule, verb: str) -> Iterator[None]:
    """Wraps a method's checks. If they fail on one rank, or a rank is in another call, all ranks raise."""
    ref = follow_resize(module)
    with ref.collection.placement.exchange.ranks.together():
        refuse_recording(ref.table)
        if not runtime_of(module.weight.device).holds_values:
            raise RuntimeError(f"Table {ref.table.name!r} is on the meta device. Call to_empty(device=...) first.")
        yield
    ref.collection.lookups.raise_device_errors()
    ref.collection.lookups.agree_before(f"{verb} of {ref.table.name!r} in")
    if ref.is_stored:
        ref.stored_table.land_writes()


def host_ids(ids: Any, subject: str) -> np.ndarray:
    """A user's list of ids as an array of integers, which may share its memory."""
    if isinstance(ids, Tensor):
        check_size(ids.numel(), "ids", subject)
        array = ids.detach().cpu().float().numpy() if ids.is_floating_point() else ids.cpu().numpy()
    else:
        array = as_array(ids, subject)
    if holds_text(array):
        raise ValueError(f"{subject}: ids must be integers. Received {_checks.show(ids)}; {HASH_STRINGS}.")
    if array.ndim != 1:
        raise ValueError(f"{subject}: ids must be a list, or have one axis. Received: {_checks.show(ids)}")
    if array.dtype.kind not in "iu" and len(array):
        raise ValueError(f"{subject}: ids must be integers. Received {array.dtype}: {_checks.show(ids)}")
    return array if len(array) else np.empty(0, np.int64)


def host_keys(ids: Any, subject: str) -> np.ndarray:
    """As `host_ids`, for int64 keys. A list may mix signed and unsigned ones."""
    if isinstance(ids, list | tuple) and all(type(one) is int for one in ids):
        ids = [as_key(_checks.key(f"{subject}: each key", one)) for one in ids]
    return np.ascontiguousarray(as_keys(host_ids(ids, subject)))


def _access(module: TableModule) -> RowAccess | KeyAccess:
    ref, access = table_ref(module), row_access(module)
    return access if ref.table.key_map is None else KeyAccess(ref, access)


def rows_of(table: str, size: int, kind: Keys, ids: Any) -> np.ndarray:
    """The int64 row that each of a user's ids means, or for a vocabulary its key."""
    if kind:
        keys = host_keys(ids, f"Table {table!r}")
        return hashed_rows(keys, kind.seed, size) if isinstance(kind, Hashed) else keys
    array = host_ids(ids, f"Table {table!r}")
    rows = array.astype(np.int64)
    if (invalid := (rows < 0) | (rows >= size)).any():
        at = int(invalid.argmax())
        raise InvalidIdError(f"ids[{at}] is {array[at]}, which is not in [0, {size}), the rows of table {table!r}.")
    return rows


def host_values(values: Any, shape: tuple[int, ...], subject: str) -> Tensor:
    """A user's values of `shape`, as a `[rows, width]` tensor on the host."""
    if not isinstance(values, Tensor):
        array = as_array(values, f"The values for {subject}")
        if array.dtype.kind not in "fiu":
            raise ValueError(f"The values for {subject} must be real numbers. Received: {_checks.show(values)}")
        values = torch.from_numpy(array.astype(np.float32 if array.dtype == np.float32 else np.float64))
    if values.is_complex() or values.is_meta or values.layout != torch.strided:
        raise ValueError(
            f"The values for {subject} must be real numbers in a dense tensor. Received {values.layout} "
            f"{values.dtype} on {values.device}."
        )
    if tuple(values.shape) != shape and (shape[0] or values.numel()):
        raise ValueError(
            f"The values for {shape[0]} rows of {subject} must have shape {list(shape)}. Received: {list(values.shape)}"
        )
    return values.detach().cpu().reshape(shape[0], shape[1] if len(shape) > 1 else 1)
