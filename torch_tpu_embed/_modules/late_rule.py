"""Gives a rule to this library's own modules that were made with none, or makes dense drop-ins sparse."""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Mapping

from torch import nn

from torch_tpu_embed._config import TABLE_DTYPES
from torch_tpu_embed._core.locking import COPY
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._modules.table_module import TableModule, follow_resize, hold_table, table_ref
from torch_tpu_embed._rules import SGD, WEIGHT, Rule
from torch_tpu_embed._tables import creation
from torch_tpu_embed._tables.collection import TableCollection, TableRef
from torch_tpu_embed._tables.key_state import KeyLoad, key_entries
from torch_tpu_embed._tables.storage import make_parameter
from torch_tpu_embed._tables.weight import table_of_parameter
from torch_tpu_embed._tensors.wrapper import plain

Holders = dict[str, TableModule]  # the modules of one `TPUEmbedding`, or drop-ins that have one weight, by path


def candidates(modules: Mapping[str, nn.Module], skipped: Container[int], rule: Rule | None) -> list[Holders]:
    """The modules that can get `rule`, or with none, that can become sparse."""
    groups: dict[int, Holders] = defaultdict(dict)
    for path, module in modules.items():
        if isinstance(module, TableModule) and id(module) not in skipped:
            ref = follow_resize(module)
            collection, is_dense = ref.collection, not ref.is_stored
            if (is_dense or collection.is_sparse) if rule else (is_dense and collection.can_resize):
                groups[id(module._parameters.get(WEIGHT, module) if collection.is_drop_in else collection)][path] = (
                    module
                )
    return list(groups.values())


def obstacle(holders: Holders, modules: Mapping[str, nn.Module]) -> str | None:
    """Why the tables of `holders` must keep their Parameters."""
    tables = _collection_of(holders).tables
    if len({table_ref(module).number for module in holders.values()}) < len(tables):
        return "the tables of a TPUEmbedding get a rule together, and another of them has one or is skipped."
    for module in holders.values():
        weight = module._parameters.get(WEIGHT)
        if weight is None or (type(weight) is not nn.Parameter and not table_of_parameter(weight)):
            return "its weight is not an ordinary Parameter."
        if weight.dtype not in TABLE_DTYPES:
            return f"dtype must be either float32 or bfloat16. Received: {weight.dtype}"
        own, first = table_ref(module).table, tables[table_ref(module).number]
        if own is not first and (own.key_map or own.config.keys != first.config.keys):
            return "it shares its weight with another module, but not its keys."
    weights = {id(module.weight) for module in holders.values()}
    if len(weights) < len(tables):
        return "two of its tables have one weight."
    for path, other in modules.items():
        for key, parameter in other._parameters.items():
            if id(parameter) in weights and (path not in holders or key != WEIGHT):
                return f"its weight is tied to {f'{path}.{key}'.lstrip('.')!r}, which is not converted."
    return None


@COPY.method(lambda holders: [_collection_of(holders).lock])
def stored_copy(holders: Holders, rule: Rule | None, placement: Placement) -> TableCollection:
    """New tables with the values of those of `holders`, which stay as they are."""
    old = _collection_of(holders)
    weights = {table_ref(module).number: module.get_parameter(WEIGHT) for module in holders.values()}
    values = [plain(weights[number], "convert").detach() for number in range(len(old.tables))]
    configs = [
        dataclasses.replace(table.config, optimizer=rule or SGD(), dtype=one.dtype, trainable=weights[n].requires_grad)
        for n, (table, one) in enumerate(zip(old.tables, values))
    ]
    new = creation.create(
        configs,
        old.inputs.structure,
        old.inputs.features,
        placement,
        is_drop_in=old.is_drop_in,
        is_sparse=rule is None,
        weights=[None if table.key_map else one for table, one in zip(old.tables, values)],
    )
    for number, (before, after) in enumerate(zip(old.tables, new.tables)):
        if before.key_map and not weights[number].is_meta:
            load = KeyLoad(TableRef(new, number), {WEIGHT: values[number], **key_entries(before)})
            load.reload.warn()
            load.apply(values[number])
        after.set_initializer(before.config.initializer)
        after.draws_by_row = before.draws_by_row
    return new


def hand_over(holders: Holders, collection: TableCollection) -> None:
    for module in dict.fromkeys(holders.values()):
        ref = TableRef(collection, table_ref(module).number)
        ref.table.padding_ids |= table_ref(module).table.padding_ids
        if ref.table.parameter is None:
            make_parameter(ref, module.get_parameter(WEIGHT))
        hold_table(module, ref)


def _collection_of(holders: Holders) -> TableCollection:
    return table_ref(next(iter(holders.values()))).collection
