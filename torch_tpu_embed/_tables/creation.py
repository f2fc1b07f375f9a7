"""Makes collections of tables, from configs or from a copy or a pickle."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _devices
from torch_tpu_embed._callers import warn
from torch_tpu_embed._config import TableConfig
from torch_tpu_embed._core.capacity import Capacity
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.batch import Inputs, plan_routes
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._plan import plan_stack, plan_stacks
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import outside_inference_mode
from torch_tpu_embed._tables.collection import TableCollection, TableRef
from torch_tpu_embed._tables.pickled_tables import restore_table
from torch_tpu_embed._tables.storage import make_parameter
from torch_tpu_embed._tables.stored_table import StoredTable


@outside_inference_mode
def create(
    configs: Sequence[TableConfig],
    structure: Structure,
    features: Sequence[Feature],
    placement: Placement,
    *,
    is_drop_in: bool = False,
    is_sparse: bool = False,
    weights: Sequence[Tensor | None] | None = None,
) -> TableCollection:
    """New tables. Stored ones have no Parameter yet: `make_parameter` gives them one.

    A table starts from its entry of `weights`, if it has one. For a dense table, that is its Parameter. A stored table
    shares the memory if it can.
    """
    exchange, runtime = placement.exchange, placement.runtime
    plans = plan_stacks(configs, exchange.shards)
    _devices.check_tables(configs, placement)
    placement.check_same_tables(plans)
    inputs = Inputs(structure, features, plan_routes(features, plans, exchange.parts))
    collection = TableCollection(configs, plans, inputs, placement, is_drop_in=is_drop_in, is_sparse=is_sparse)
    for table, weight in zip(collection.tables, weights or [None] * len(configs)):
        if not isinstance(table, StoredTable):
            if weight is not None:
                table.set_parameter(weight)  # type: ignore[arg-type]
                continue
            empty = torch.empty(table.shape, dtype=table.config.dtype, device=runtime.device)
            table.set_parameter(nn.Parameter(empty, table.config.trainable))
        elif _starts_from(table, weight):
            if weight is None or not table.rows.adopt(WEIGHT, weight.detach()):
                table.rows.write_first_ranks(WEIGHT, weight)
            table.rows.reset_slots([name for name in table.rows.fields if name != WEIGHT and runtime.holds_values])
            continue
        if runtime.holds_values:
            table.initialize()
    if placement.is_distributed and (dense := [config.name for config in configs if not config.optimizer]):
        warn(
            f"Tables {dense} have no update rule, so they are ordinary Parameters and are not sharded. "
            "Give them an optimizer to shard them."
        )
    return collection


def _starts_from(table: StoredTable, weight: Tensor | None) -> bool:
    """As under DDP, it is the first rank's values that count."""
    has_values, ranks = weight is not None and not weight.is_meta, table.rows.stack.exchange.ranks
    if not table.rows.is_on_several_ranks:
        return has_values
    return bool(ranks.agree([has_values and ranks.rank == 0], None)[0])


def revive(pickled: Sequence[Any]) -> TableRef:
    """The reference that a copied or unpickled one stands for. All that share a collection get the same one."""
    state, number = pickled
    if isinstance(state, TableCollection):  # A shallow copy has the live one.
        return TableRef(state, number)
    if "revived" not in state:
        revived = _restore(state), [one["parameter"] for one in state["tables"]]
        state.clear()  # This frees the copy of the tables.
        state["revived"] = revived
    return TableRef(state["revived"][0], number)


@outside_inference_mode
def _restore(state: dict[str, Any]) -> TableCollection:
    saved = state["tables"]
    configs = [one["config"] for one in saved]
    # The Parameters know where torch.load's map_location has put the module.
    device = next((one["parameter"].device for one in saved if "fields" in one), torch.device("meta"))
    placement = _devices.restore_placement(device, *state["placement"])
    plans = [plan_stack(configs, numbers, placement.exchange.shards) for numbers in state["stacks"]]
    kind = {"is_drop_in": state["is_drop_in"], "is_sparse": state.get("is_sparse", False)}
    collection = TableCollection(configs, plans, Inputs.restore(state["inputs"]), placement, **kind)
    collection.lock.move_to(saved[0]["parameter"].device)
    for number, (table, one) in enumerate(zip(collection.tables, saved)):
        restore_table(table, one)
        if isinstance(table, StoredTable):
            make_parameter(TableRef(collection, number), one["parameter"])
    *collection.lookups.capacities, collection.lookups.unpooled_capacity = map(Capacity, state["capacities"])
    collection.lookups.dropped = list(state["dropped"])
    return collection
