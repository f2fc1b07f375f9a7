"""A model's state, as a checkpoint names it, without reading its tables."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.locking import ALL_BUT_SAVE, allowing
from torch_tpu_embed._core.store import refuse_freed
from torch_tpu_embed._modules.named_tables import readers_of_unnamed
from torch_tpu_embed._modules.table_module import TableModule, table_modules, table_ref
from torch_tpu_embed._modules.wrappers import wrapped_child_name
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import sync_devices_of
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.key_state import live_state_without_keys
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.table import Table
from torch_tpu_embed._tables.weight import stored_tables_in, table_of
from torch_tpu_embed._tensors.dtensors import is_dtensor
from torch_tpu_embed._tensors.gradient import Constant


class ModelState:
    """The entries of `model.state_dict()`, under the keys that they have with no DDP or `torch.compile`.

    Make one inside a `COPY` or a `LOAD` of the model. That may take a collective, in which the ranks share the errors
    that their devices have found.

    Attributes:
        tables: The stored tables.
        refs: The same, each with its collection.
        modules: The module of every table, by the key of its weight.
        keyed: The tables that have `keys`, with a rule or without, by the key of their weight.
        tensors: The dense parameters and buffers themselves, which can be filled in place.
        others: The rest, such as extra state, which only the model's `load_state_dict` can put back.
    """

    def __init__(self, model: nn.Module) -> None:
        sync_devices_of(_tensors_of(model))  # A pending step runs as its usual graph, and reports its bad ids.
        self._model, self._state_dict = model, allowing(ALL_BUT_SAVE, live_state_without_keys, model)
        own = set(map(id, _tensors_of(model)))  # FSDP2 has just swapped its gathered Parameters for their shards.
        wrappers = _wrappers(model)
        self._keys = {_unwrapped(key, wrappers): key for key in self._state_dict}
        self.tables: dict[str, StoredTable] = {}
        self.refs: dict[str, TableRef] = {}
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, Any] = {}
        for key, value in zip(self._keys, self._state_dict.values(), strict=True):
            if ref := table_of(value):
                self.tables[key], self.refs[key] = ref.stored_table, ref
            elif id(value) in own and value.layout == torch.strided:
                self.tensors[key] = value
            else:
                self.others[key] = value
        self.modules: dict[str, TableModule] = {
            _unwrapped(f"{name}.{WEIGHT}" if name else WEIGHT, wrappers): module
            for name, module in table_modules(model)
        }
        keyed = [table_ref(module).table for module in self.modules.values() if table_ref(module).table.config.keys]
        by_value = {id(table if isinstance(table, StoredTable) else table.parameter): table for table in keyed}
        self.keyed: dict[str, Table] = {
            key: by_value[id(value)] for key, value in (self.tables | self.tensors).items() if id(value) in by_value
        }
        self._check()

    def keys(self) -> list[str]:
        return list(self._keys)

    def growing_tensors(self) -> set[int]:
        """The identities of the Parameters that are tables: this library's with no rule, and `torch.nn`'s."""
        kinds = TableModule, nn.Embedding, nn.EmbeddingBag
        return {id(module._parameters.get(WEIGHT)) for module in self._model.modules() if isinstance(module, kinds)}

    def readers(self) -> dict[str, list[str]]:
        """The features of each table whose name depends on them."""
        return {key: paths for key, module in self.modules.items() if (paths := readers_of_unnamed(module)) is not None}

    def _check(self) -> None:
        listed = {*self.tables.values(), *self.keyed.values()}
        vocabularies = [ref.table for ref in map(table_ref, self.modules.values()) if ref.table.key_map]
        for table in [*(ref.table for ref in stored_tables_in(self._model)), *vocabularies]:
            if table not in listed:
                raise ValueError(
                    f"The model's state_dict() leaves out or replaces the weight of table {table.name!r}, so a "
                    "checkpoint cannot hold it. Remove the hook that does so, or pass only the modules that you want."
                )
        stored = {key: table.parameter for key, table in self.tables.items()}
        for key, tensor in (stored | self.tensors).items():
            if isinstance(tensor, Constant):
                tensor.become_ordinary()
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{key!r} belongs to a lazy module and has no shape yet. Run the model once first.")
            if tensor.is_meta:
                raise ValueError(f"{key!r} is on the meta device. Call model.to_empty(device=...) first.")
            if key not in stored and type(tensor) not in (Tensor, nn.Parameter) and not is_dtensor(tensor):
                raise TypeError(f"{key!r} is a {type(tensor).__name__}, and a checkpoint holds only plain tensors.")
            if key not in stored:
                refuse_freed(tensor, repr(key))

    def load_others(self, others: dict[str, Any]) -> None:
        """Runs the model's `load_state_dict`, hooks included, on `others` and on the tensors as they are."""
        tensors = {key: tensor for key, tensor in self.tensors.items() if key not in self.keyed}
        state_dict = type(self._state_dict)((self._keys[key], value) for key, value in (tensors | others).items())
        if (metadata := _torch_compat.module_metadata(self._state_dict)) is not None:
            _torch_compat.set_module_metadata(state_dict, metadata)
        allowing(ALL_BUT_SAVE, lambda: self._model.load_state_dict(state_dict, strict=False))


def _tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _wrappers(model: nn.Module) -> list[tuple[str, str]]:
    """The prefix of each wrapper's keys, with and without what it adds. Inner wrappers come first."""
    found = []
    for name, module in model.named_modules(remove_duplicate=False):
        if child := wrapped_child_name(module):
            prefix = f"{name}." if name else ""
            found.append((f"{prefix}{child}.", prefix))
    return found[::-1]


def _unwrapped(key: str, wrappers: list[tuple[str, str]]) -> str:
    for wrapped, bare in wrappers:
        if key.startswith(wrapped):
            key = bare + key.removeprefix(wrapped)
    return key
