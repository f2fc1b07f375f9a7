"""How a table appears in an `nn.Module`: its `weight`, `.to` and `state_dict`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import CHANGE, COPY, LOAD, TableLock, locks_of_devices
from torch_tpu_embed._modules.metadata import HASH_SEED, add_metadata, hash_seed, problem_with_seed
from torch_tpu_embed._modules.other_modules import make_entries_plain
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables import storage
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.creation import revive
from torch_tpu_embed._tables.key_state import NAMES, KeyLoad, key_entries
from torch_tpu_embed._tables.table import OWN_WEIGHT, DenseTable
from torch_tpu_embed._tables.weight import stored_tables_in, table_of_parameter
from torch_tpu_embed._tensors.dtensors import is_dtensor
from torch_tpu_embed._tensors.wrapper import plain

HAS_WARNED = "has_warned"  # in `local_metadata`: the caller has already warned of what a load will evict
_PICKLED_NAME = "handle"  # what pickles of earlier releases call the Parameter of a table with a rule


class TableModule(nn.Module):
    """A module that holds one table. Tying can change the table's kind, so one class serves both."""

    weight: Tensor

    def __getattr__(self, name: str) -> Any:
        if name in NAMES:
            raise AttributeError(
                f"{name} is an entry of a vocabulary's state dict, not an attribute. torch.distributed.checkpoint's "
                "helpers cannot save a vocabulary, whose state changes size. Use torch_tpu_embed.save."
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == WEIGHT and "_table" in vars(self):
            value = self._as_weight(value)
        elif name == "qconfig" and value is not None:
            raise TypeError(
                f"torch's quantization cannot take table {table_ref(self).table.name!r}. Give it "
                "torch_tpu_embed.unconvert(model), or call unconvert(model, dtype=torch.int8)."
            )
        super().__setattr__(name, value)

    def _as_weight(self, value: Any) -> Any:
        """Ties the module to the table of `value`, or gives its own stored table those values."""
        ref = table_ref(self)
        if other := table_of_parameter(value):
            self._tie(other)
            return value
        if (
            not ref.is_stored
            or value is None
            or (WEIGHT not in self._parameters and not isinstance(value, nn.Parameter))
        ):
            return value  # `prune` and the like have taken the Parameter out, and compute the weight from it.
        if is_dtensor(value):
            raise TypeError(
                f"Table {ref.table.name!r} shards itself, over a process_group, and cannot become a DTensor. Call "
                "fully_shard(model, ignored_params=set(torch_tpu_embed.table_parameters(model)))."
            )
        if not isinstance(value, nn.Parameter):
            if not isinstance(value, Tensor) or value.requires_grad:
                raise TypeError(
                    f"The weight of table {ref.table.name!r} must be a Parameter or a detached tensor. Received a "
                    f"{type(value).__name__}{', whose gradient would be lost' if isinstance(value, Tensor) else ''}."
                )
            value = nn.Parameter(plain(value, "assign").to(self.weight.dtype, copy=True), self.weight.requires_grad)
        storage.assign(ref, value, value)
        return value

    def __getstate__(self) -> dict[str, Any]:
        if device_lock := table_ref(self).table.lock.device_lock:
            device_lock.refuse_beside_training()
        # The table comes first, so that `deepcopy` reaches its Parameter under its lock.
        return {"_table": table_ref(self)} | super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        table_ref(self)

    def _replicate_for_data_parallel(self) -> Any:
        if table_ref(self).is_stored:
            raise RuntimeError(
                f"nn.DataParallel would copy all of table {table_ref(self).table.name!r} to each device in every step. "
                "Start one process for each device with torchrun, and give the tables a process_group."
            )
        return super()._replicate_for_data_parallel()

    def _tie(self, other: TableRef) -> None:
        own = table_ref(self)
        if other == own:
            return
        if not (other.collection.is_drop_in and own.collection.is_drop_in):
            raise ValueError(
                "Only drop-in tables can be tied by assigning .weight. To copy values, use "
                "weight.data.copy_(); in a TPUEmbedding, give the features one TableConfig."
            )
        if other.table.config.keys != own.table.config.keys:
            raise ValueError(
                f"A table with keys={own.table.config.keys} cannot be tied to one with keys={other.table.config.keys}, "
                "in which the same ids mean other rows. Give both the same keys."
            )
        hold_table(self, other)

    @contextlib.contextmanager
    def _weight_left_out(self) -> Iterator[None]:
        """Hides the weight from torch's loops over `_parameters`. Lookups on other threads still find it."""
        weight = vars(self)[WEIGHT] = self._parameters[WEIGHT]
        try:
            self._parameters[WEIGHT] = None
            yield
        finally:
            self._parameters[WEIGHT] = weight
            del vars(self)[WEIGHT]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        collection, table = table_ref(self).collection, follow_resize(self).table
        CHANGE.run([table.lock], storage.convert_tables, collection, fn)
        if self._parameters.get(WEIGHT) is not table.parameter:  # The user has assigned or parametrized the weight.
            return super()._apply(fn, recurse)
        if isinstance(table, DenseTable):
            was_meta = table.parameter.is_meta
            super()._apply(fn, recurse)
            table.note_move(self._parameters[WEIGHT], was_meta=was_meta)  # type: ignore[arg-type]
            return self
        with self._weight_left_out():  # It has moved with its table.
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        table = table_ref(self).table
        weight, keys = COPY.run([table.lock], self._saved_entries, keep_vars)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if weight is not None:
            destination[prefix + WEIGHT] = weight
        make_entries_plain(self, destination, prefix)
        destination.update({prefix + name: value for name, value in keys.items()})
        add_metadata(destination, prefix, HASH_SEED, hash_seed(table.config.keys))

    def _saved_entries(self, keep_vars: bool) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The weight, unless torch's own entry will do, and the vocabulary."""
        ref, parameter, weight = table_ref(self), self._parameters.get(WEIGHT), None
        ref.collection.lookups.raise_device_errors()
        if parameter is not None and not keep_vars:
            if ref.is_stored and parameter is ref.table.parameter:
                weight = ref.stored_table.read([WEIGHT], beside_keys=True)[WEIGHT]
            elif ref.table.key_map:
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
        if not table.key_map:
            # torch would swap the Parameter's contents for those that it has just copied into it.
            swaps = torch.__future__.get_swap_module_params_on_conversion()
            torch.__future__.set_swap_module_params_on_conversion(swaps and isinstance(table, DenseTable))
            try:
                super()._load_from_state_dict(*arguments)
            finally:
                torch.__future__.set_swap_module_params_on_conversion(swaps)
            if state_dict.get(prefix + WEIGHT, weight) is not weight and len(error_msgs) == error_count:
                table.end_load([WEIGHT])
            return
        with self._weight_left_out():  # A vocabulary's weights load by key. This runs the user's hooks.
            super()._load_from_state_dict(*arguments)
        keys = [prefix + name for name in state_names(self)]
        unexpected_keys[:] = [name for name in unexpected_keys if name not in keys]
        if not (entries := entries_of(self, state_dict, prefix)):
            missing_keys += keys
            return
        LOAD.run([table.lock], self._load_keys, entries, keys[0], local_metadata, error_msgs)

    def _load_keys(self, entries: dict[str, Any], key: str, options: dict[str, Any], error_msgs: list[str]) -> None:
        ref, device = table_ref(self), getattr(entries.get(WEIGHT), "device", None)
        try:
            load = KeyLoad(ref, entries)
        except (ValueError, RuntimeError) as problem:
            error_msgs.append(f"{key}: {problem}")
            return
        if not options.get(HAS_WARNED):
            load.reload.warn()
        if ref.table.parameter.is_meta:
            if not options.get("assign_to_params_buffers"):
                warn(f"{key} is on the meta device, so loading does nothing. Pass assign=True.")
                return
            storage.convert_tables(ref.collection, lambda tensor: torch.empty_like(tensor, device=device))
            if (old := ref.table.parameter).is_meta:  # It has no rule.
                ref.table.set_parameter(nn.Parameter(torch.empty_like(old, device=device), old.requires_grad))
        load.apply(self.weight)


def hold_table(module: TableModule, ref: TableRef) -> None:
    """Makes a table the module's, in place of any that it had."""
    if isinstance(old := vars(module).get("_table"), TableRef):
        old.table.modules.discard(module)
    parameter = storage.make_parameter(ref) if ref.table.parameter is None else ref.table.parameter
    vars(module).update({"_table": ref, OWN_WEIGHT: parameter})
    module._parameters[WEIGHT] = parameter
    ref.table.modules.add(module)


def table_ref(module: TableModule) -> TableRef:
    """A module's table. A copy or a pickle holds plain values in its place, until they are first needed."""
    ref = vars(module)["_table"]
    if not isinstance(ref, TableRef):
        ref = revive(ref)
        vars(module).update({"_table": ref, OWN_WEIGHT: ref.table.parameter})
        if module._parameters.get(_PICKLED_NAME) is ref.table.parameter:
            module._parameters = {
                WEIGHT if name == _PICKLED_NAME else name: p for name, p in module._parameters.items()
            }
        ref.table.modules.add(module)
    return ref


def follow_resize(module: TableModule) -> TableRef:
    """Gives a dense drop-in the size of its weight, which `torch.nn` lets users change through `.data`."""
    ref = table_ref(module)
    weight: Any = module._parameters.get(WEIGHT)
    # A weight that is no matrix, or is empty, is one that a wrapper has flattened or freed.
    is_resized = weight is not None and not ref.collection.stored_tables and weight.shape != ref.table.shape
    if is_resized and ref.collection.can_resize and weight.ndim == 2 and weight.numel():
        ref.collection.resize(*weight.shape)
    return ref


def lock_of(module: TableModule) -> list[TableLock]:
    return [table_ref(module).table.lock]


def locks_of(model: nn.Module) -> list[TableLock]:
    """The locks of all tables in a model, and of the devices of its dense weights."""
    return [*{ref.table.lock for ref in tables_in(model)}, *locks_of_devices(model.parameters())]


def state_names(module: TableModule) -> tuple[str, ...]:
    """The names of a table's entries in a state dict."""
    return (WEIGHT, *NAMES) if table_ref(module).table.key_map else (WEIGHT,)


def entries_of(module: TableModule, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """An entry may be the `weight` of a table that is about to be loaded, and so is read first."""
    return {
        name: plain(state_dict[prefix + name], "load_state_dict")
        for name in state_names(module)
        if prefix + name in state_dict
    }


def checked_load(module: TableModule, entries: dict[str, Any]) -> KeyLoad | None:
    """Raises if the table cannot load its entries. A vocabulary also gets the plan of its load."""
    ref = table_ref(module)
    if ref.table.key_map:
        return KeyLoad(ref, entries)
    ref.table.check(WEIGHT, entries[WEIGHT])
    return None


def table_modules(model: nn.Module) -> Iterator[tuple[str, TableModule]]:
    """Each module that holds a table, with its name. A tied table comes once for each of its modules."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected the model, an nn.Module. Received: {type(model)}")
    return ((name, child) for name, child in model.named_modules() if isinstance(child, TableModule))


def tables_in(model: nn.Module) -> list[TableRef]:
    """The tables of a model's modules, and those that are bare Parameters."""
    return list(dict.fromkeys([*(table_ref(module) for _, module in table_modules(model)), *stored_tables_in(model)]))
