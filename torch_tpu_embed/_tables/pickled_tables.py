"""One table as the plain values that a copy or a pickle of its module holds."""

import dataclasses
import operator
import threading
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from torch_tpu_embed._core.vocabulary.state import KeyState, Reload, export
from torch_tpu_embed._rules import SGD, WEIGHT
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.table import Table

_thread = threading.local()


class _Switch:
    """When it is pickled or copied, it names the Parameter that this thread is copying together with its table."""

    def __init__(self, parameter: object) -> None:
        self.parameter = parameter

    def __reduce__(self) -> Any:
        _thread.switch = weakref.ref(self)
        return bool, ()


class _WithoutValues:
    """It is pickled as a stored table's Parameter itself, so that ties to that survive, but without its values."""

    def __init__(self, parameter: object) -> None:
        self._items = _Switch(parameter), parameter, _Switch(None)

    def __reduce__(self) -> Any:
        return operator.getitem, (self._items, 1)


def is_copied_with_table(parameter: object) -> bool:
    switch = getattr(_thread, "switch", lambda: None)()
    return switch is not None and switch.parameter is parameter


def pickled_table(table: Table, *, shares_rows: bool) -> dict[str, Any]:
    """Call it inside a `COPY`. A pickler reads tensors later, so they are copies, unless it `shares_rows`.

    The rows of a vocabulary are never shared, since they go on to other keys.
    """
    saved: dict[str, Any] = {
        "config": table.config,
        "parameter": table.parameter,
        "padding_ids": sorted(table.padding_ids),
    }
    if table.key_map and not table.parameter.is_meta:
        saved["vocabulary"] = [torch.from_numpy(array) for array in export(table.key_map)]
        if early := table.key_map.early_slots:
            saved["early_slots"] = torch.from_numpy(early[0]), early[1]
        if not isinstance(table, StoredTable):  # The Parameter is copied at another moment than the keys.
            saved["rows"] = table.copy_of(table.parameter).cpu()
    if isinstance(table, StoredTable):
        table.land_writes()
        saved["parameter"] = _WithoutValues(table.parameter)
        if table.is_sparse:  # Its slots are its optimizer's state.
            saved["config"] = dataclasses.replace(table.config, optimizer=SGD())
        fields = saved["fields"] = table.rows.read_all([WEIGHT] if table.is_sparse else list(table.rows.fields))
        if table.key_map or not shares_rows:
            fields.update({name: whole.clone() for name, whole in fields.items() if table.rows.view(name) is not None})
        if table.key_map and get_spawning_popen():
            saved["is_unshared_copy"] = True
        saved["group"], saved["last_called_rate"] = table.rate.saved(), table.rate.last_called
        if table.rate.steps is not None:
            saved["steps"] = table.rate.steps
    return saved


def restore_table(table: Table, saved: dict[str, Any]) -> None:
    table.padding_ids.update(saved["padding_ids"])
    if not isinstance(table, StoredTable):
        table.set_parameter(saved["parameter"])
    if table.key_map and "vocabulary" in saved and not saved["parameter"].is_meta:
        Reload.of(table.key_map, KeyState(*(tensor.cpu().numpy() for tensor in saved["vocabulary"]))).apply()
        if "early_slots" in saved:
            keys, slots = saved["early_slots"]
            table.key_map.early_slots = keys.cpu().numpy(), {name: slot.cpu() for name, slot in slots.items()}
        if "rows" in saved:  # The Parameter may have arrived in memory that it shares with the sender.
            table.parameter.data = saved["rows"].to(table.parameter.device)
    if isinstance(table, StoredTable):
        table.is_unshared_copy = saved.get("is_unshared_copy", False)
        table.rate.group.update(saved["group"])
        table.rate.last_called = saved["last_called_rate"]
        table.rate.restore_steps(saved.get("steps"))
        # Shared memory, as torch.multiprocessing sends it, must stay the same memory.
        fields = saved["fields"]
        adopted = [name for name, whole in fields.items() if whole.is_shared() and table.rows.adopt(name, whole)]
        table.rows.write_all({name: whole for name, whole in fields.items() if name not in adopted})
