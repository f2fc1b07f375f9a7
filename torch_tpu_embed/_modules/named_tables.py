"""`embedding.tables`, and the modules that it holds."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import LOAD, allowing
from torch_tpu_embed._modules.metadata import HASH_SEED, add_metadata, hash_seed, problem_with_seed
from torch_tpu_embed._modules.retrieval import Retrieval
from torch_tpu_embed._modules.table_methods import TableMethods
from torch_tpu_embed._modules.table_module import (
    HAS_WARNED,
    TableModule,
    checked_load,
    entries_of,
    hold_table,
    lock_of,
    state_names,
    table_ref,
)
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables.collection import TableCollection, TableRef

# `Tables` leaves this in a state dict in place of each weight that it has dealt with.
_LOADED = object()
_HASH_SEEDS = f"{HASH_SEED}s"  # `Tables` sees only its own metadata, and so keeps its tables' seeds there too.
_Loads = dict[str, tuple["NamedTable", dict[str, Any]]]  # each table and its entries, by the prefix of their keys


def default_table_name(number: int) -> str:
    return f"table_{number}"


class NamedTable(TableMethods, Retrieval):
    """One table of a `TPUEmbedding`. Its `.weight` is `[vocabulary_size, dim]`."""

    def __init__(self, ref: TableRef) -> None:
        super().__init__()
        hold_table(self, ref)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        add_metadata(destination, prefix, "features", readers_of_unnamed(self))

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *arguments: Any
    ) -> None:
        """Loads nothing inside a `TPUEmbedding`, whose `Tables` has loaded all tables at once."""
        if state_dict.get(prefix + WEIGHT) is not _LOADED:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)
        warn_of_other_readers(self, local_metadata.get("features"))

    def _get_name(self) -> str:
        return "Table"

    def extra_repr(self) -> str:
        config = table_ref(self).table.config
        rule = config.optimizer and type(config.optimizer).__name__
        keys = f", keys={config.keys}" if config.keys else ""
        return f"{config.vocabulary_size}, {config.dim}, combiner={config.combiner!r}, optimizer={rule}{keys}"


def readers_of_unnamed(module: TableModule) -> list[str] | None:
    """The paths of the features that read a table, if its name is a default one.

    Such a name depends on the order of the features, so renaming a feature can give it to another table.
    """
    ref = table_ref(module)
    if ref.collection.is_drop_in or ref.table.name != default_table_name(ref.number):
        return None
    inputs = ref.collection.inputs
    return [path for path, feature in zip(inputs.structure.paths(), inputs.features) if feature.table == ref.number]


def warn_of_other_readers(module: TableModule, saved: Sequence[str] | None) -> None:
    """`saved` is what `readers_of_unnamed` gave when the values that are being loaded were saved."""
    readers = readers_of_unnamed(module)
    if saved is not None and readers is not None and list(saved) != readers:
        warn(
            f"NamedTable {table_ref(module).table.name!r} is read by the features {_checks.show(readers)}, but had "
            f"other features when it was saved: {_checks.show(saved)}. Tables with no name are numbered in the "
            "sorted order of their features, so it may get another table's values. Give each TableConfig the name "
            "that its table was saved under."
        )


class Tables(nn.Module):
    """The tables of a `TPUEmbedding` by name. Unlike in a `ModuleDict`, a name may be any string, dots included."""

    _modules: dict[str, NamedTable]  # type: ignore[assignment]

    def __init__(self, collection: TableCollection) -> None:
        super().__init__()
        for number, table in enumerate(collection.tables):
            self._modules[table.name] = NamedTable(TableRef(collection, number))

    def __getitem__(self, name: str) -> NamedTable:
        if name not in self._modules:
            raise KeyError(f"There is no table named {name!r}. The tables are {_checks.show(list(self))}.")
        return self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        seeds = {name: hash_seed(table_ref(table).table.config.keys) for name, table in self._modules.items()}
        add_metadata(
            destination, prefix, _HASH_SEEDS, {name: seed for name, seed in seeds.items() if seed is not None} or None
        )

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
        """Loads all tables or none. torch would tell keys apart by their dots, and so misread names."""
        tables = {f"{prefix}{name}.": table for name, table in self._modules.items()}
        expected = {start + name for start, table in tables.items() for name in state_names(table)}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in expected]
        loads, error_count = {}, len(error_msgs)
        for start, table in tables.items():
            if own := {start + name: value for name, value in entries_of(table, state_dict, start).items()}:
                for hook in _torch_compat.load_hooks(table):  # They may change the entries, or refuse them.
                    hook(own, start, local_metadata, strict, [], [], error_msgs)
            if entries := entries_of(table, own, start):
                loads[start] = table, entries
            else:
                missing_keys += [start + name for name in state_names(table)]
            state_dict[start + WEIGHT] = _LOADED  # torch gives each module a copy of the caller's dict.
        if loads and len(error_msgs) == error_count:
            lock = lock_of(next(iter(tables.values())))
            LOAD.run(lock, _load_together, loads, local_metadata, unexpected_keys, error_msgs)


def _load_together(loads: _Loads, metadata: dict[str, Any], unexpected_keys: list[str], error_msgs: list[str]) -> None:
    if problems := _check_loads(loads, metadata.get(_HASH_SEEDS, {})):
        error_msgs += problems
        return
    for module, _ in loads.values():
        if not (table := table_ref(module).table).parameter.is_meta:
            table.begin_load([WEIGHT])
    options, error_count = {**metadata, HAS_WARNED: True}, len(error_msgs)
    for start, (module, entries) in loads.items():
        own = {start + name: value for name, value in entries.items()}
        arguments: tuple[Any, ...] = (own, start, options, True, [], unexpected_keys, error_msgs)
        allowing([LOAD], TableModule._load_from_state_dict, _torch_compat.without_load_hooks(module), *arguments)
        if len(error_msgs) > error_count:
            return
        table_ref(module).table.end_load([WEIGHT])


def _check_loads(loads: _Loads, seeds: dict[str, int]) -> list[str]:
    """What keeps tables from loading their entries. If nothing does, it warns of the keys that will not fit."""
    key_loads, problems = [], []
    for start, (module, entries) in loads.items():
        table = table_ref(module).table
        if problem := problem_with_seed(table.name, table.config.keys, seeds.get(table.name)):
            problems.append(f"{start}{WEIGHT}: {problem}")
            continue
        try:
            key_loads.append(checked_load(module, entries))
        except (ValueError, RuntimeError) as error:
            problems.append(f"{start}{WEIGHT}: {error}")
    if not problems:
        for load in filter(None, key_loads):
            load.reload.warn()
    return problems
