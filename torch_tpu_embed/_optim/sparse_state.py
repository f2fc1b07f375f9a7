"""Makes a row optimizer's state and a sparse table's slots the same tensors.

Several optimizers may hold a table. Its slots are those of the one that was last made, loaded or stepped.
"""

import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_tpu_embed._core.locking import COPY, WRITE
from torch_tpu_embed._optim.row_optimizers import Group, RowOptimizer, row_optimizer
from torch_tpu_embed._optim.state import STEP
from torch_tpu_embed._rules import Formula, Rule
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.storage import borrow_rule
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.weight import FieldCell, TableTensor, table_of_parameter
from torch_tpu_embed._tensors.gradient import constant_in
from torch_tpu_embed._tensors.wrapper import plain

_last_use: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
_clock = itertools.count()


def tables_of(optimizer: Optimizer) -> Iterator[tuple[TableRef, Group]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) is TableTensor and (ref := table_of_parameter(parameter)):
                yield ref, group


def note_use(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer holds a table. One that does not may still, after `convert`."""
    _last_use[optimizer] = next(_clock)
    if (has_tables := any(tables_of(optimizer))) and not vars(optimizer).get("_has_table_hooks"):
        vars(optimizer)["_has_table_hooks"] = True
        optimizer.register_state_dict_pre_hook(_before_state_dict)
        optimizer.register_state_dict_post_hook(_with_plain_state, prepend=True)
    return has_tables


def prepare_slots(optimizer: Optimizer, group: Group) -> None:
    """Makes a new group's slots on a lazy device at once. That runs graphs, which a compiled step must not."""
    for ref in filter(None, map(table_of_parameter, group["params"])):
        table, kind = ref.stored_table, row_optimizer(optimizer, group)
        is_free = table.is_sparse and len(table.rows.fields) == 1 and not table.partly_loaded
        if kind and kind.slots and is_free and table.rows.stack.runtime.is_lazy:
            WRITE.run([table.lock], borrow_rule, ref, kind.rule(group))
            table.has_unclaimed_slots = True


def _owners(tables: Collection[StoredTable]) -> Iterable[tuple[Optimizer, TableRef, Group, RowOptimizer]]:
    """For each sparse table, the row optimizer that used it last."""
    if not any(table.is_sparse for table in tables):
        return ()
    owners = {}
    for optimizer, _ in sorted(_last_use.items(), key=lambda item: item[1]):
        for ref, group in tables_of(optimizer):
            kind = row_optimizer(optimizer, group)
            if kind and kind.slots and ref.collection.is_sparse and ref.table in tables:
                owners[ref] = optimizer, ref, group, kind
    return owners.values()


def link_before_save(tables: Collection[StoredTable]) -> None:
    """An optimizer that was made or loaded since the last step has state that its tables lack."""
    for optimizer, ref, group, kind in _owners(tables):
        table, state = ref.stored_table, optimizer.state.get(ref.table.parameter, {})
        if not _is_linked(table, kind, state) and table.rows.stack.runtime.holds_values:
            WRITE.run([table.lock], link, optimizer, ref, kind, kind.rule(group))


def link_after_load(tables: Collection[StoredTable]) -> None:
    """Loaded slots replace their optimizer's state. Until its next step, a new optimizer may take them too."""
    for optimizer, ref, _, kind in _owners(tables):
        table = ref.stored_table
        if table.has_unclaimed_slots and _has_slots(table, kind):
            _claim_slots(optimizer, ref, kind)
        elif _is_linked(table, kind, state := optimizer.state.get(table.parameter, {})):
            table.rate.restore_steps(int(state[STEP]))


def link(optimizer: Optimizer, ref: TableRef, kind: RowOptimizer, rule: Rule) -> None:
    """Lays the table out for `rule`, with the optimizer's state as its slots. Call it inside a `WRITE`."""
    table = ref.stored_table
    state = optimizer.state[table.parameter] if kind.slots else {}
    if not _is_linked(table, kind, state):
        entries = {slot: state.get(key) for key, slot in kind.slots.items()}
        if not (table.has_unclaimed_slots and _has_slots(table, kind) and _can_be_replaced(table, entries)):
            _replace_slots(ref, rule, entries)
            table.rate.restore_steps(int(state.get(STEP, 0)))
        _claim_slots(optimizer, ref, kind)
    elif kind.slots:
        table.rate.restore_steps(int(state[STEP]))
    table.has_unclaimed_slots = False
    if rule != table.config.optimizer:
        borrow_rule(ref, rule, keeps_slots=True)


def note_steps(state: dict[str, Any], kind: RowOptimizer, steps: int) -> None:
    if isinstance(state.get(STEP), Tensor):
        state[STEP].fill_(steps)
    else:
        state[STEP] = kind.count(steps)


def _has_slots(table: StoredTable, kind: RowOptimizer) -> bool:
    formula = table.rows.stack.plan.formula
    return formula is not None and [slot.name for slot in formula.slots] == list(kind.slots.values())


def _is_linked(table: StoredTable, kind: RowOptimizer, state: Mapping[str, Any]) -> bool:
    entries = ((state.get(key), table.cells.get(slot)) for key, slot in kind.slots.items())
    return _has_slots(table, kind) and all(type(one) is TableTensor and one.cell is cell for one, cell in entries)


def _can_be_replaced(table: StoredTable, entries: Mapping[str, Any]) -> bool:
    """Whether the optimizer is new, and the slots were loaded or have the values that it starts with."""
    constants = {slot: 0.0 if entry is None else constant_in(entry) for slot, entry in entries.items()}
    is_same = constants == {slot.name: slot.initial for slot in table.formula.slots}
    return None not in constants.values() and (is_same or bool(table.rate.steps))


def _claim_slots(optimizer: Optimizer, ref: TableRef, kind: RowOptimizer) -> None:
    table = ref.stored_table
    if kind.slots:
        state = optimizer.state[table.parameter]
        note_steps(state, kind, table.rate.steps or 0)
        state.update({key: TableTensor.over(FieldCell.of(ref, slot)) for key, slot in kind.slots.items()})
        note_use(optimizer)


def _replace_slots(ref: TableRef, rule: Rule, entries: Mapping[str, Any]) -> None:
    table, first_values = ref.stored_table, {slot.name: slot.initial for slot in Formula.of(rule).slots}
    values = {}
    for slot, entry in entries.items():
        if (constant := 0.0 if entry is None else constant_in(entry)) is None:
            values[slot] = plain(entry, "step").detach()
            table.check(slot, values[slot], table.shape)
        elif constant != first_values[slot]:
            values[slot] = torch.tensor(constant, dtype=torch.float32, device="cpu").expand(table.shape)
    borrow_rule(ref, rule)
    # State in shared memory must stay there, for the other processes that train the table.
    table.write(
        {
            slot: one
            for slot, one in values.items()
            if not (one.is_cpu and one.is_shared() and table.rows.adopt(slot, one))
        }
    )


def forget_state(optimizer: Optimizer, table: StoredTable) -> None:
    """Empties the state that a constructor, such as Adagrad's, has made for a table with a rule."""
    state = optimizer.state.get(table.parameter, {})
    if (matrices := [key for key, one in state.items() if getattr(one, "ndim", 0) == 2]) and state.get(STEP) == 0:
        state.update({key: torch.empty(0, dtype=state[key].dtype, device="cpu") for key in matrices})


def _before_state_dict(optimizer: Optimizer) -> None:
    for ref, group in tables_of(optimizer):
        table, kind = ref.stored_table, row_optimizer(optimizer, group)
        if not table.is_sparse:
            forget_state(optimizer, table)
        elif kind and table.has_unclaimed_slots and table.rate.steps and _has_slots(table, kind):
            WRITE.run([table.lock], link, optimizer, ref, kind, kind.rule(group))


def _with_plain_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    def read(entry: Any) -> Any:
        cell = entry.cell if type(entry) is TableTensor else None
        if isinstance(cell, FieldCell) and cell.old_rows is None:
            return COPY.run([cell.table.lock], cell.table.read, [cell.name])[cell.name]
        return plain(entry, "state_dict")

    states = state_dict["state"].items()
    state_dict["state"] = {number: {key: read(entry) for key, entry in state.items()} for number, state in states}
