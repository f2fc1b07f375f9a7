"""`summary`: what a model's tables hold, and what their last lookups asked of them."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.usage import lookup_figures
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._modules.named_tables import Tables
from torch_tpu_embed._modules.table_module import follow_resize, table_modules
from torch_tpu_embed._tables.collection import TableCollection, TableRef
from torch_tpu_embed._tables.lookup import Lookup
from torch_tpu_embed._tables.weight import table_of_parameter
from torch_tpu_embed._tensors.dtensors import local_part
from torch_tpu_embed._torch_compat import never_compiled

Figures = dict[str, int | float | str]


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summary`. It prints as a table."""

    tables: dict[str, Figures]

    def __repr__(self) -> str:
        if not self.tables:
            return "The model has no tables of torch_tpu_embed."
        keys = _merged_order([list(figures) for figures in self.tables.values()])
        columns = [_column("table", list(self.tables))]
        columns += [_column(key, [figures.get(key) for figures in self.tables.values()]) for key in keys]
        return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns))


@never_compiled
def summary(model: nn.Module) -> Summary:
    """Describes each table of a model. It runs no graph and no collective, so any rank may call it at any time.

    Args:
        model: The model.

    Returns:
        An object that prints as a table. Its `.tables` maps each table's path in the model, less a `TPUEmbedding`'s
        "tables.", to a dict of plain numbers and strings. A figure that does not apply to a table is left out.

        rows, dim, rule, device, shards: What the table is, and where.
        bytes: Its weights and slots on one device. Tables that share a stack share its padding, by their rows.
        stack: A number that it shares with the tables that are looked up and updated as one with it.
        kernels: The code that does its arithmetic.
        ids, distinct_rows: Of this process's last lookup, without absent ids. Ids on an XLA device are not read,
            so they all count, and their distinct rows are unknown.
        busiest_shard: The largest share of that lookup's requests for rows that went to one shard.
        capacity, capacity_growths: On XLA, how many ids a device's lookup in the stack is padded to, and how
            often that has grown. Each growth compiles.
        dropped_ids: How many this process has dropped under `invalid_ids="drop"`.
        keys, full, waiting_keys: How many keys of a vocabulary have rows, as a number and as a share of the rows, and
            how many have only a count. With a process group these are of this rank's shard.
        admitted_keys, evicted_keys: How many keys have gained and lost a row there, since the module was made.
        unknown_keys: How many ids of this process's lookups have read zeros for want of a row, repeats included.

    Example:
        >>> model = torch.nn.ModuleDict({"tags": te.EmbeddingBag(1000, 16, optimizer=te.Adagrad(0.1))})
        >>> _ = model["tags"](torch.tensor([[3, 14], [15, 3]]))
        >>> figures = te.summary(model).tables["tags"]
        >>> figures["bytes"], figures["ids"], figures["distinct_rows"]
        (128000, 4, 3)
    """
    first_holders: dict[TableRef, tuple[str, Tensor]] = {}
    for path, module in table_modules(model):
        ref = follow_resize(module)
        first_holders.setdefault(ref, (path, ref.table.parameter if ref.is_stored else module.weight))
    for path, parameter in model.named_parameters():
        if bare := table_of_parameter(parameter):
            first_holders.setdefault(bare, (path, parameter))
    short_paths = _short_paths(model)
    views = functools.cache(_CollectionView)
    stack_numbers: dict[tuple[TableCollection, int], int] = {}
    tables = {}
    for ref, (path, weight) in first_holders.items():
        view = views(ref.collection)
        number = stack_numbers.setdefault((ref.collection, view.places[ref.number][0]), len(stack_numbers))
        tables[short_paths.get(path, path) or ref.table.name] = _figures(ref, weight, view, number)
    return Summary(tables)


class _CollectionView:
    """What takes a pass over all of a module's tables or features, worked out once for all."""

    def __init__(self, collection: TableCollection) -> None:
        # Each table's stack and member number.
        self.places = {
            table: (index, member)
            for index, plan in enumerate(collection.plans)
            for member, table in enumerate(plan.tables)
        }
        self.dropped: Counter[int] = Counter()
        for feature, count in zip(collection.inputs.features, collection.lookups.dropped):
            self.dropped[feature.table] += count
        self.stack_bytes = functools.cache(_bytes_on_a_device)


def _short_paths(model: nn.Module) -> dict[str, str]:
    """The path of each table of a `TPUEmbedding`, and the same without "tables."."""
    parents = [(path, module) for path, module in model.named_modules() if path and isinstance(module, Tables)]
    return {f"{path}.{name}": path.removesuffix("tables") + name for path, tables in parents for name in tables}


def _figures(ref: TableRef, weight: Tensor, view: _CollectionView, stack_number: int) -> Figures:
    table, lookups, (index, member) = ref.table, ref.collection.lookups, view.places[ref.number]
    (stack,) = Lookup(ref.collection, {ref.number: weight}, lookups).stacks()
    start, stop = stack.plan.row_map.member_rows(member)
    figures: Figures = {
        "rows": table.shape[0],
        "dim": table.shape[1],
        "rule": "sparse" if ref.collection.is_sparse else stack.plan.formula.name if stack.plan.formula else "none",
        "device": str(stack.device),
        "shards": stack.plan.row_map.shards,
        "bytes": view.stack_bytes(stack) * (stop - start) // stack.plan.row_map.rows,
        "stack": stack_number,
        "kernels": stack.kernels_name,
        **lookup_figures(stack.plan.row_map, member, lookups.latest.get(ref.number)),
    }
    if stack.runtime.static_shapes and (capacity := lookups.capacities[index]).latest:
        figures |= {"capacity": stack.id_capacity(capacity.latest), "capacity_growths": capacity.growths}
    figures["dropped_ids"] = view.dropped[ref.number]
    return figures | _vocabulary_figures(table.key_map) if table.key_map else figures


def _vocabulary_figures(key_map: KeyMap) -> Figures:
    return {
        "keys": key_map.own_size,
        "full": key_map.own_size / len(key_map.own_rows) if key_map.own_rows else 1.0,
        "waiting_keys": sum(len(shard.waiting) for shard in key_map.shards),
        "unknown_keys": key_map.unknown_count,
        "admitted_keys": key_map.admitted_count,
        "evicted_keys": key_map.evicted_count,
    }


def _bytes_on_a_device(stack: Stack) -> int:
    return sum(local_part(tensor).nbytes for tensor in stack.store.tensors()) // stack.exchange.parts


def _merged_order(orders: Sequence[Sequence[str]]) -> list[str]:
    """Every key once, each after the one that it follows where it first occurs."""
    merged: list[str] = []
    for order in orders:
        position = 0
        for key in order:
            if key not in merged:
                merged.insert(position, key)
            position = merged.index(key) + 1
    return merged


def _column(key: str, values: Sequence[int | float | str | None]) -> list[str]:
    cells = [key, *(_cell(key, value) for value in values)]
    width, is_text = max(map(len, cells)), any(isinstance(value, str) for value in values)
    return [cell.ljust(width) if is_text else cell.rjust(width) for cell in cells]


def _cell(key: str, value: int | float | str | None) -> str:
    if value is None or isinstance(value, str):
        return "-" if value is None else value
    if key == "bytes" and value >= 1024:
        power = min((int(value).bit_length() - 1) // 10, 4)
        return f"{value / 1024**power:.1f} {' KMGT'[power]}iB"
    return f"{value:.0%}" if isinstance(value, float) else f"{value:,}"
