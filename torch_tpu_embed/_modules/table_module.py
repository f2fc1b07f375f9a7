"""How a table appears in an `nn.Module`: its Parameter, `.weight`, `.to` and `state_dict`."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import CHANGE, COPY, LOAD, TableLock, locks_of_devices
from torch_tpu_embed._modules.metadata import HASH_SEED, add_metadata, hash_seed, problem_with_seed
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables.autograd import guard
from torch_tpu_embed._tables.collection import TableCollection, TableRef
from torch_tpu_embed._tables.handle import HANDLE
from torch_tpu_embed._tables.key_state import NAMES, KeyLoad, key_entries
from torch_tpu_embed._tables.tables import DenseTable, StoredTable
from torch_tpu_embed._tables.weight import Weight, assign, is_former_weight, table_behind, values_of, weight_of

_DELETED = "_weight_is_deleted"  # A module with a rule has this attribute from `del module.weight` until an assignment.
HAS_WARNED = "has_warned"  # in `local_metadata`: the caller has already warned of what a load will evict
_tables_by_old_parameter = WeakIdKeyDictionary()  # the table that each replaced Parameter's values went into
_old_parameters_lock = threading.RLock()


class TableModule(nn.Module):
    """A module that holds one table. Tying can change the table's kind, so one class serves both."""

    def __getattr__(self, name: str) -> Any:
        if name == WEIGHT and HANDLE in self.__dict__.get("_parameters", ()) and _DELETED not in self.__dict__:
            return weight_of(table_ref(self))
        if name in NAMES:
            raise AttributeError(
                f"{name} is an entry of a vocabulary's state dict, not an attribute. torch.distributed.checkpoint's "
                "helpers cannot save a vocabulary, whose state changes size. Use torch_tpu_embed.save."
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is not None:
            warn(
                f"torch's quantization knows modules by their exact class, so it leaves table "
                f"{table_ref(self).table.name!r} as it is. Use torch_tpu_embed.unconvert(model, dtype=torch.int8)."
            )
        if name == HANDLE and "_table" in self.__dict__:
            self._warn_if_handle_is_replaced(value)
        if name != WEIGHT or "_table" not in self.__dict__:
            super().__setattr__(name, value)
        else:
            self._set_weight(value)
            self.__dict__.pop(_DELETED, None)

    def __delattr__(self, name: str) -> None:
        """`mock.patch.object` deletes what it has set, and assigns the original only if that leaves nothing."""
        if name == WEIGHT and has_rule(self) and _DELETED not in self.__dict__:
            self.__dict__[_DELETED] = True
        else:
            super().__delattr__(name)

    def _set_weight(self, value: Any) -> None:
        if other := table_behind(value):
            self._tie(other)
        elif not has_rule(self):
            super().__setattr__(WEIGHT, value)
        elif isinstance(value, nn.Parameter):
            self._assign_parameter(value)
        elif isinstance(value, Weight) or not getattr(value, "requires_grad", False):
            assign(table_ref(self), value)
            if is_former_weight(value):
                table_ref(self).table.parameter.requires_grad_(value.requires_grad)
        else:
            raise TypeError(
                f"Table {table_ref(self).table.name!r} would only copy this tensor, and its gradient would be lost. "
                "Assign a Parameter or a detached tensor, or give the table no rule."
            )

    def __getstate__(self) -> dict[str, Any]:
        if device_lock := table_ref(self).table.lock.device_lock:
            device_lock.refuse_beside_training()
        for table in table_ref(self).collection.stored_tables.values():
            table.handle.expect_copy()
        # The table comes first, so that `deepcopy` reaches its Parameter under its lock.
        return {"_table": table_ref(self)} | super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        table_ref(self)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """As torch's. `torch.distributed.checkpoint` takes these names for the keys to load, so it gets the weight."""
        named = super().named_parameters(prefix, recurse, remove_duplicate)
        if recurse or torch.compiler.is_compiling() or not _torch_compat.is_listing_keys_to_load():
            return named
        return ((WEIGHT, self.weight) if name == HANDLE else (name, parameter) for name, parameter in named)

    def _warn_if_handle_is_replaced(self, value: object) -> None:
        table = table_ref(self).table
        if self._parameters.get(HANDLE) is table.parameter and value is not table.parameter:
            warn(
                f"The handle of table {table.name!r} is being replaced, so what goes through parameters(), such as "
                "torch's clipping, freezing and checkpoint helpers, will miss the table. Leave out the parameters "
                "with numel() == 0: for FSDP2, pass them as fully_shard's ignored_params."
            )

    def _assign_parameter(self, parameter: nn.Parameter) -> None:
        own = table_ref(self)
        with _old_parameters_lock:
            other = _tables_by_old_parameter.get(parameter, own)
        if other != own:  # One Parameter was given to two modules.
            self._tie(other)
            return
        assign(own, parameter)
        own.table.parameter.requires_grad_(parameter.requires_grad)
        refuse_gradients_of(parameter, own)

    def _tie(self, other: TableRef) -> None:
        own = table_ref(self)
        if other == own:
            return
        if not (other.collection.is_drop_in and own.collection.is_drop_in) or other.table.shape != own.table.shape:
            raise ValueError(
                "Only drop-in tables of one shape can be tied by assigning .weight. To copy values, use "
                "weight.data.copy_(); in a TPUEmbedding, give the features one TableConfig."
            )
        if other.table.config.keys != own.table.config.keys:
            raise ValueError(
                f"A table with keys={own.table.config.keys} cannot be tied to one with keys={other.table.config.keys}, "
                "in which the same ids mean other rows. Give both the same keys."
            )
        replace_table(self, other)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        ref = table_ref(self)
        CHANGE.run([ref.table.lock], ref.collection.apply, fn)
        table = ref.table
        if isinstance(table, DenseTable):
            return self._apply_to_parameter(table, fn, recurse)
        self._parameters[HANDLE] = None  # It has moved with its table, so torch must leave it alone.
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters[HANDLE] = table.parameter

    def _apply_to_parameter(self, table: DenseTable, fn: Callable[[Tensor], Tensor], recurse: bool) -> Any:
        if self._parameters.get(WEIGHT) is not table.parameter:  # The user has assigned or parametrized the weight.
            table.shared.unregister_from(self._parameters)
            return super()._apply(fn, recurse)
        was_meta = table.parameter.is_meta
        super()._apply(fn, recurse)
        table.note_move(self._parameters[WEIGHT], was_meta=was_meta)  # type: ignore[arg-type]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        table = table_ref(self).table
        weight, keys = COPY.run([table.lock], self._saved_entries, keep_vars)
        if has_rule(self):
            destination[prefix + WEIGHT] = weight
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if weight is not None and prefix + WEIGHT in destination:
            destination[prefix + WEIGHT] = weight
        destination.pop(prefix + HANDLE, None)
        destination.update({prefix + name: value for name, value in keys.items()})
        add_metadata(destination, prefix, HASH_SEED, hash_seed(table.config.keys))

    def _saved_entries(self, keep_vars: bool) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The weight, unless torch's own entry will do, and the vocabulary."""
        ref, weight = table_ref(self), None
        ref.collection.lookups.raise_device_errors()
        if has_rule(self):
            weight = weight_of(ref) if keep_vars else ref.stored_table.read([WEIGHT], beside_keys=True)[WEIGHT]
        elif ref.table.key_map and not keep_vars and (parameter := self._parameters.get(WEIGHT)) is not None:
            weight = ref.table.copy_of(parameter)
        return weight, key_entries(ref.table)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        arguments = (state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        table, weight, error_count = table_ref(self).table, self._parameters.get(WEIGHT), len(error_msgs)
        problem = problem_with_seed(table.name, table.config.keys, local_metadata.get(HASH_SEED))
        if problem and prefix + WEIGHT in state_dict:
            error_msgs.append(f"{prefix}{WEIGHT}: {problem}")
            return
        if has_rule(self) or not table.key_map:
            super()._load_from_state_dict(*arguments)  # This also runs the user's hooks, which may rename keys.
            if not has_rule(self):
                if state_dict.get(prefix + WEIGHT, weight) is not weight and len(error_msgs) == error_count:
                    table.end_load([WEIGHT])
                return
            missing_keys[:] = [name for name in missing_keys if name != prefix + HANDLE]
        else:  # A vocabulary's weights load by key, so torch must leave them alone.
            self._parameters[WEIGHT] = None
            try:
                super()._load_from_state_dict(*arguments)
            finally:
                self._parameters[WEIGHT] = weight
        keys = [prefix + name for name in state_names(self)]
        unexpected_keys[:] = [name for name in unexpected_keys if name not in keys]
        if not (entries := entries_of(self, state_dict, prefix)):
            missing_keys += keys
            return
        LOAD.run([table.lock], self._load, entries, keys[0], local_metadata, error_msgs)

    def _load(self, entries: dict[str, Any], key: str, options: dict[str, Any], error_msgs: list[str]) -> None:
        try:
            load = checked_load(self, entries)
        except (ValueError, RuntimeError) as problem:
            error_msgs.append(f"{key}: {problem}")
            return
        ref, values = table_ref(self), entries[WEIGHT]
        if load and not options.get(HAS_WARNED):
            load.reload.warn()
        if ref.table.parameter.is_meta:
            if not options.get("assign_to_params_buffers"):
                warn(f"{key} is on the meta device, so loading does nothing. Pass assign=True.")
                return
            ref.collection.apply(lambda tensor: torch.empty_like(tensor, device=values.device))
            if (old := ref.table.parameter).is_meta:  # It has no rule.
                ref.table.shared.replace(nn.Parameter(torch.empty_like(old, device=values.device), old.requires_grad))
        if load:
            load.apply(ref.table.parameter if has_rule(self) else tensor_of(self))  # That would warn of the copy.
        else:
            ref.stored_table.load_weight(values)


def hold_table(module: TableModule, ref: TableRef) -> None:
    module.__dict__["_table"] = ref
    ref.table.shared.register_in(module._parameters)


def replace_table(module: TableModule, ref: TableRef) -> None:
    shared = table_ref(module).table.shared
    shared.unregister_from(module._parameters)
    del module._parameters[shared.name]
    hold_table(module, ref)


def table_ref(module: TableModule) -> TableRef:
    """A module's table. After a copy or an unpickling, the first call makes it anew from its plain values.

    A drop-in with no rule takes the size of its weight, which `torch.nn` lets users change through `.data`.
    """
    ref = module.__dict__["_table"]
    if not isinstance(ref, TableRef):
        ref = module.__dict__["_table"] = TableRef.revived(ref)
        shared = ref.table.shared
        if module._parameters.get(shared.name) is shared.parameter:
            shared.register_in(module._parameters)
    if (weight := module._parameters.get(WEIGHT)) is not None and weight.shape != ref.table.shape:
        ref.collection.fit_to(weight)
    return ref


def lock_of(module: TableModule) -> list[TableLock]:
    return [table_ref(module).table.lock]


def locks_of(model: nn.Module) -> list[TableLock]:
    """The locks of all tables in a model, and of the devices of its dense weights."""
    tables = {table_ref(module).table.lock for _, module in table_modules(model)}
    return [*tables, *locks_of_devices(model.parameters())]


def has_rule(module: TableModule) -> bool:
    return HANDLE in module._parameters


def tensor_of(module: TableModule) -> Tensor:
    """What a lookup differentiates: the handle, or with no rule the weight, wherever torch has put it."""
    if not has_rule(module):
        return module.weight  # type: ignore[return-value]
    table = table_ref(module).table
    assert isinstance(table, StoredTable)
    if _DELETED in module.__dict__:
        raise AttributeError(f"The weight of table {table.name!r} was deleted. Assign one to its module's .weight.")
    if module._parameters[HANDLE] is not (parameter := table.parameter):
        table.handle.warn_of_use("Putting another tensor in the handle's place, as functional_call does,")
    if WEIGHT in module._parameters:
        table.handle.warn_of_use('Setting _parameters["weight"]')
    table.copies.warn_if_written(is_lookup=True)
    return parameter


def state_names(module: TableModule) -> tuple[str, ...]:
    """The names of a table's entries in a state dict."""
    return (WEIGHT, *NAMES) if table_ref(module).table.key_map else (WEIGHT,)


def entries_of(module: TableModule, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """An entry may be the `.weight` of a table that is about to be loaded, and so is read first."""
    return {name: values_of(state_dict[prefix + name]) for name in state_names(module) if prefix + name in state_dict}


def checked_load(module: TableModule, entries: dict[str, Any]) -> KeyLoad | None:
    """Raises if the table cannot load its entries. A vocabulary also gets the plan of its load."""
    ref = table_ref(module)
    if ref.table.key_map:
        return KeyLoad(ref, entries)
    ref.table.check(WEIGHT, entries[WEIGHT])
    return None


def refuse_gradients_of(parameter: nn.Parameter, ref: TableRef) -> None:
    """Makes a Parameter whose values went into a table refuse gradients, which the table would not get."""
    name = ref.table.name
    with _old_parameters_lock:
        _tables_by_old_parameter[parameter] = ref

    def refuse(gradient: Tensor | None) -> None:
        raise RuntimeError(
            f"A gradient reached the Parameter that table {name!r} replaced, and would be lost. Something still "
            "holds the old Parameter: read .weight from the module each time, or pass the module's name to "
            "convert in skip."
        )

    guard(parameter, refuse)


def table_modules(model: nn.Module) -> Iterator[tuple[str, TableModule]]:
    """Each module that holds a table, with its name. A tied table comes once for each of its modules."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected the model, an nn.Module. Received: {type(model)}")
    return ((name, child) for name, child in model.named_modules() if isinstance(child, TableModule))


def tables_with_rules(model: nn.Module) -> list[TableRef]:
    return list(dict.fromkeys(table_ref(child) for _, child in table_modules(model) if has_rule(child)))


def collections_of(refs: Sequence[TableRef]) -> list[TableCollection]:
    """The collections of tables with a rule, each of which steps as a whole."""
    collections = list(dict.fromkeys(ref.collection for ref in refs))
    if sum(len(collection.stored_tables) for collection in collections) > len(refs):
        raise ValueError("The tables of a TPUEmbedding step together. Pass that module, and freeze the ones to skip.")
    return collections
