"""A vocabulary in `state_dict`s: the model's has its keys beside the weights, and the optimizer's beside the slots.

Rows are saved in storage order. They are loaded by key, so either may be loaded first, on any capacity and sharding.
"""

import contextvars
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed._core.store import Fields
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._core.vocabulary.state import InvalidState, KeyState, Reload, export
from torch_tpu_embed._inputs.key_batch import query_of
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.table import Table

NAMES = tuple(f"vocabulary_{name}" for name in KeyState._fields)
KEYS, LAST_SEEN = NAMES[:2]  # The optimizer's state has only these two.

_are_keys_left_out = contextvars.ContextVar("are_keys_left_out", default=False)


def live_state_without_keys(model: nn.Module) -> dict[str, Any]:
    """`state_dict(keep_vars=True)` without vocabularies, for a checkpoint, which writes them shard by shard."""
    context = contextvars.copy_context()
    context.run(_are_keys_left_out.set, True)
    return context.run(model.state_dict, keep_vars=True)


def key_entries(table: Table) -> dict[str, Tensor]:
    """What a table's vocabulary, if it has one, adds to a state dict. Every rank must call."""
    if table.key_map is None or _are_keys_left_out.get():
        return {}
    return {name: torch.from_numpy(array) for name, array in zip(NAMES, export(table.key_map))}


def slot_keys(table: StoredTable) -> dict[str, Tensor]:
    """What says whose slots an optimizer's state holds. Every rank must call."""
    if table.key_map is None or not table.formula.slots:
        return {}
    return dict(zip((KEYS, LAST_SEEN), map(torch.from_numpy, export(table.key_map))))


def refuse_load_in_mid_step(ref: TableRef) -> None:
    """A load gives rows to other keys, so nothing may be on its way to them."""
    lookups, table = ref.collection.lookups, ref.table
    if isinstance(table, StoredTable) and table.has_gradient:
        raise RuntimeError(
            f"Table {table.name!r} has gradients, whose rows a load would give to other keys. Call step() or "
            "zero_grad() first."
        )
    if lookups.enqueued or lookups.dequeued:
        raise RuntimeError(
            f"Table {table.name!r} has queued batches, whose rows a load would give to other keys. Finish them with "
            "dequeue() and apply_gradients() first."
        )


class KeyLoad:
    """The load of a model's state dict into a table with a vocabulary. Making it checks all, and changes nothing."""

    def __init__(self, ref: TableRef, entries: Mapping[str, Any]) -> None:
        """`entries` are without their prefix. It raises ValueError or RuntimeError."""
        self._table = table = ref.table
        assert table.key_map is not None
        if missing := [name for name in (WEIGHT, *NAMES) if name not in entries]:
            raise ValueError(
                f"table {table.name!r} has a Vocabulary, whose rows mean nothing without their keys, but the state "
                f"dict lacks {missing}. To give it rows from another table, use write_rows."
            )
        refuse_load_in_mid_step(ref)
        self._weight = entries[WEIGHT]
        count = _row_count(table, entries[KEYS])
        _check_tensor(table, WEIGHT, self._weight, (count, table.shape[1]))
        shapes = (count,), (count,), (None, 3), (), ()
        state = KeyState(*(_integers(table, name, entries[name], shape) for name, shape in zip(NAMES, shapes)))
        try:
            self.reload = Reload.of(table.key_map, state)
        except InvalidState as problem:
            raise ValueError(f"the vocabulary of table {table.name!r} is damaged: {problem}.") from None

    def apply(self, parameter: Tensor) -> None:
        """Call it inside a `LOAD`.

        Slots stay with the keys that the table already had, since loading a model leaves its optimizer alone.
        """
        table, key_map = self._table, self.reload.key_map
        weight = _take(self._weight.cpu(), self.reload.sources, 0.0)
        if isinstance(table, StoredTable):
            self._set_slots_aside(table)
        table.begin_load(table.shapes())
        self.reload.apply()
        if isinstance(table, StoredTable):
            slots = table.rows.initial_slots(len(weight))
            if key_map.early_slots:
                slots = _by_key(key_map, *key_map.early_slots, slots)
            write_own_rows(table.rows, {WEIGHT: weight, **slots})
            table.copies.note_load([WEIGHT])
            table.note_write()
        else:
            with torch.no_grad():
                parameter.copy_(weight)
        table.end_load(table.shapes())
        key_map.early_slots = None

    def _set_slots_aside(self, table: StoredTable) -> None:
        """They join the early slots, where a second attempt finds them if this one is cut short."""
        key_map = self.reload.key_map
        if table.has_partly_loaded_slots:
            if not key_map.early_slots:
                table.rate.restore_steps(None)
        elif own := _own_slots(table.rows, key_map):
            keys, slots = own
            if key_map.early_slots:
                early_keys, early = key_map.early_slots
                stays = ~np.isin(keys, early_keys)
                keys = np.concatenate([keys[stays], early_keys])
                slots = {name: torch.cat([one[torch.from_numpy(stays)], early[name]]) for name, one in slots.items()}
            key_map.early_slots = keys, slots


class SlotLoad:
    """The load of an optimizer's state into a table with a vocabulary. Making it checks all, and changes nothing."""

    def __init__(self, table: StoredTable, entries: Mapping[str, Any]) -> None:
        """`entries` are the slots, `KEYS` and `LAST_SEEN`."""
        self._table, count = table, _row_count(table, entries[KEYS])
        keys, seen = (_integers(table, name, entries[name], (count,)) for name in (KEYS, LAST_SEEN))
        self._rows, self._keys = np.flatnonzero(seen), keys[seen != 0]
        if len(query_of(self._keys)[0].keys) < len(self._keys):
            raise ValueError(f"The optimizer's state of table {table.name!r} is damaged: it has a key twice.")
        self._slots = {}
        for name, shape in table.shapes().items():
            if name != WEIGHT:
                _check_tensor(table, name, entries[name], (count, *shape[1:]))
                self._slots[name] = entries[name].detach().cpu().reshape(count, -1)

    def apply(self) -> None:
        """The slots of keys that the table lacks are kept until it next trains, in case its model is loaded next."""
        rows, key_map = self._table.rows, self._table.key_map
        assert key_map is not None
        is_own = key_map.is_own(self._keys)
        keys = self._keys[is_own]
        values = {name: whole[torch.from_numpy(self._rows[is_own])] for name, whole in self._slots.items()}
        is_early = key_map.own_places(keys) < 0
        early = {name: own[torch.from_numpy(is_early)] for name, own in values.items()}
        key_map.early_slots = (keys[is_early], early) if is_early.any() else None
        write_own_rows(rows, _by_key(key_map, keys, values, rows.initial_slots(len(key_map.own_rows))))
        self._table.copies.note_load(self._slots)


def _row_count(table: Table, keys: object) -> int:
    _check_tensor(table, KEYS, keys, (None,))
    return len(keys)  # type: ignore[arg-type]


def _check_tensor(table: Table, name: str, values: object, shape: tuple[int | None, ...]) -> None:
    """None in `shape` stands for any size."""
    if isinstance(values, Tensor) and not values.is_meta and values.layout == torch.strided:
        fits = all(size in (None, found) for size, found in zip(shape, values.shape))
        if fits and values.ndim == len(shape):
            return
    found = f"{list(values.shape)} on {values.device}" if isinstance(values, Tensor) else type(values)
    expected = ", ".join("n" if size is None else str(size) for size in shape)
    raise ValueError(
        f"size mismatch for {name} of table {table.name!r}: expected a tensor of shape [{expected}], but received "
        f"{found}."
    )


def _integers(table: Table, name: str, values: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    _check_tensor(table, name, values, shape)
    if values.dtype != torch.int64:
        raise ValueError(
            f"{name} of table {table.name!r} is {values.dtype}, but must stay int64. When you convert a state dict, "
            "convert only its floating-point tensors."
        )
    return values.cpu().numpy()


def _take(whole: Tensor, sources: np.ndarray, fill: float) -> Tensor:
    """A copy of the rows `sources`, in which -1 gives `fill`."""
    if not len(whole):
        return whole.new_full((len(sources), whole.shape[1]), fill)
    rows = whole.detach().index_select(0, torch.from_numpy(sources.clip(0)))
    return rows.index_fill_(0, torch.from_numpy(np.flatnonzero(sources < 0)), fill)


def _by_key(key_map: KeyMap, keys: np.ndarray, values: Fields, others: Fields) -> Fields:
    """Fields of all own rows: `values` for those of some distinct own `keys`, and `others` for the rest."""
    places = torch.from_numpy(key_map.own_places(keys))
    found = places >= 0
    return {
        name: rest.index_copy(0, places[found], values[name][found].to(rest.dtype)) for name, rest in others.items()
    }


def _own_slots(rows: TableRows, key_map: KeyMap) -> tuple[np.ndarray, Fields] | None:
    """The keys that this process holds, and their slots."""
    names = [name for name in rows.fields if name != WEIGHT]
    if not names or not key_map.own_size:
        return None
    keys, seen = key_map.own_keys()
    blocks, used = [rows.read_own(start, stop, names) for start, stop in rows.blocks()], torch.from_numpy(seen > 0)
    return keys[seen > 0], {name: torch.cat([block[name] for block in blocks])[used] for name in names}


def write_own_rows(rows: TableRows, values: Fields) -> None:
    """Sets fields of all rows that this process holds."""
    first = 0
    for start, stop in rows.blocks():
        count = len(rows.own_ids(start, stop))
        rows.write_own(start, {name: own[first : first + count] for name, own in values.items()})
        first += count
