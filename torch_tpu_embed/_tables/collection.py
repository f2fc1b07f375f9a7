"""`TableCollection`: the tables that one module looks up together, apart from their Parameters and from autograd."""

import copy
import dataclasses
import functools
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import torch

from torch_tpu_embed import _checks, _devices
from torch_tpu_embed._config import TableConfig, Vocabulary
from torch_tpu_embed._core.locking import COPY, TableLock
from torch_tpu_embed._core.lookups import Lookups
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._core.table_set import TableSet
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._core.vocabulary.owners import Sharding
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.batch import Inputs, plan_routes
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._plan import StackPlan, plan_stacks
from torch_tpu_embed._runtime import host_count
from torch_tpu_embed._tables.pickled_tables import pickled_table
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.table import DenseTable, Table

T = TypeVar("T")


class TableCollection:
    """The tables of one `TPUEmbedding`, or the one table of drop-ins that are tied."""

    def __init__(
        self,
        configs: Sequence[TableConfig],
        plans: Sequence[StackPlan],
        inputs: Inputs,
        placement: Placement,
        *,
        is_drop_in: bool,
        is_sparse: bool = False,
    ) -> None:
        """Allocates the stored tables, with their contents unset. `configs` have their final names."""
        names = [str(config.name) for config in configs]
        self.plans, self.is_drop_in, self.is_sparse = list(plans), is_drop_in, is_sparse
        self.table_set = TableSet(names, [plan for plan in plans if plan.formula], placement, _devices.make_stack)
        self.lock = TableLock(placement.runtime.device, placement.exchange.ranks)
        key_maps = {
            number: _key_map(config, placement, self.lock)
            for number, config in enumerate(configs)
            if isinstance(config.keys, Vocabulary)
        }
        self.lookups = Lookups(inputs, placement.exchange.ranks, _subject(names), key_maps)
        self.tables: list[Table] = [
            StoredTable(config, self.table_set, self.lookups, self.lock, is_sparse=is_sparse)
            if config.optimizer
            else DenseTable(config, self.lock)
            for config in configs
        ]
        for number, key_map in key_maps.items():
            self.tables[number].key_map = key_map
        self.stored_tables = {table.name: table for table in self.tables if isinstance(table, StoredTable)}
        self._lookups_by_row: dict[int, Lookups] = {}

    @property
    def inputs(self) -> Inputs:
        return self.lookups.inputs

    @property
    def placement(self) -> Placement:
        """Where the stored tables live. Dense ones are wherever their Parameters are."""
        return self.table_set.placement

    @property
    def device(self) -> torch.device:
        return self.placement.runtime.device if self.stored_tables else self.tables[0].parameter.device

    def locked(self, work: Callable[[], T], *, writes_rows: bool = False) -> T:
        return self.lock.look_up(work, reads_keys=bool(self.lookups.key_maps), writes_rows=writes_rows)

    def lookups_by_row(self, number: int) -> Lookups:
        """What serves `F.embedding` and the like on one table's weight: one feature, whose ids are row numbers."""
        if number not in self._lookups_by_row:
            table, exchange = self.tables[number], self.placement.exchange
            features = [Feature(f"The ids for the weight of {table.name!r}", number, table.name, table.shape[0])]
            routes = plan_routes(features, [plan for plan in self.plans if number in plan.tables], exchange.parts)
            lookups = Lookups(Inputs(Structure(None), features, routes), exchange.ranks, f"rows of {table.name!r}", {})
            lookups.device_checks, lookups.latest = self.lookups.device_checks, self.lookups.latest
            lookups.unconfirmed_loads = self.lookups.unconfirmed_loads
            self._lookups_by_row[number] = lookups
        return self._lookups_by_row[number]

    @property
    def can_resize(self) -> bool:
        return self.is_drop_in and not self.tables[0].config.keys

    def resize(self, size: int, dim: int) -> None:
        """Plans the lookups of a drop-in's table for another shape."""
        (table,), exchange = self.tables, self.placement.exchange
        table.resize(size, dim)
        self.plans = plan_stacks([table.config], exchange.shards)
        features = [dataclasses.replace(feature, vocabulary_size=size) for feature in self.inputs.features]
        self.lookups.inputs = Inputs(self.inputs.structure, features, plan_routes(features, self.plans, exchange.parts))
        self.lookups.latest.clear()
        self._lookups_by_row.clear()

    # Copies and pickles

    def __reduce__(self, *, shares_rows: bool = False) -> Any:
        """A collection is copied and pickled as a dict of plain values, which `creation.revive` turns back into one.

        Modules that share a collection get one dict. As with a Parameter, gradients are left out.
        """
        # The placement comes first, so that a pickle refuses a process group before it waits for other ranks' rows.
        return OrderedDict, (self._pickled_placement(),), None, None, self._pickled_items(shares_rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """It does not copy the copies of the tables again."""
        result = memo[id(self)] = {}
        result.update(copy.deepcopy(self._pickled_placement() | COPY.run([self.lock], self._copied_state, memo), memo))
        return result

    def _copied_state(self, memo: dict[int, Any]) -> dict[str, Any]:
        """It leaves the copies of all rows in `memo`, those of dense tables included."""
        state = self._pickled_state(shares_rows=False)
        for table in state["tables"]:
            copy.deepcopy(table["parameter"], memo)
            memo.update({id(whole): whole for whole in table.get("fields", {}).values()})
        return state

    def _pickled_placement(self) -> dict[str, Any]:
        placement = self.placement
        return {"placement": (placement.exchange.pickled(), placement.backend, placement.is_distributed)}

    def _pickled_items(self, shares_rows: bool) -> Iterator[tuple[str, Any]]:
        state = COPY.run([self.lock], self._pickled_state, shares_rows)
        if child := get_spawning_popen():  # It starts after the pickling, and needs the copies' files to be open.
            vars(child).setdefault("pickled_tables", []).append(state)
        yield from state.items()

    def _pickled_state(self, shares_rows: bool) -> dict[str, Any]:
        self.lookups.agree_before("copying")
        capacities = *self.lookups.capacities, self.lookups.unpooled_capacity
        return {
            "is_drop_in": self.is_drop_in,
            "is_sparse": self.is_sparse,
            "inputs": self.inputs.pickled(),
            "stacks": [plan.tables for plan in self.plans],
            "tables": [pickled_table(table, shares_rows=shares_rows) for table in self.tables],
            "capacities": [dict(capacity.by_training) for capacity in capacities],
            "dropped": self.lookups.dropped,
        }


# As with any Parameter, a process that gets a module from torch.multiprocessing trains the same memory.
ForkingPickler.register(TableCollection, functools.partial(TableCollection.__reduce__, shares_rows=True))


class TableRef(NamedTuple):
    """One table, with the collection that it is looked up in."""

    collection: TableCollection
    number: int

    @property
    def table(self) -> Table:
        return self.collection.tables[self.number]

    @property
    def stored_table(self) -> StoredTable:
        table = self.collection.tables[self.number]
        assert isinstance(table, StoredTable)
        return table

    @property
    def is_stored(self) -> bool:
        return isinstance(self.table, StoredTable)

    def __reduce__(self) -> Any:
        return tuple, ((self.collection, self.number),)


def _key_map(config: TableConfig, placement: Placement, lock: TableLock) -> KeyMap:
    """Every host of a mesh has all of a vocabulary, and so has every rank if the table has no rule."""
    exchange = placement.exchange
    if config.optimizer:
        return KeyMap(config, Sharding(exchange.shards, exchange.ranks), lock, is_replicated=host_count() > 1)
    return KeyMap(config, Sharding(), lock, is_replicated=host_count() > 1 or exchange.ranks.size > 1)


def _subject(names: list[str]) -> str:
    """Ranks compare this text, so where it leaves some names out, it has a checksum of them all."""
    if len(names) == 1:
        return f"table {names[0]!r}"
    shown, whole = _checks.show(names), repr(names)
    return f"the tables {shown}" + ("" if shown == whole else f" (checksum {zlib.crc32(whole.encode()):08x})")
