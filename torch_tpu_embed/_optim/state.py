"""An `EmbeddingOptimizer`'s state dict, in torch's format.

Parameters are numbered as in its `param_groups`: table `i` is parameter `i`, and the dense ones follow. As in torch,
a dict that is loaded may give them other keys, as `torch.distributed.checkpoint` gives them their names.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import ALL_BUT_SAVE, COPY, LOOKUP, WRITE, allowing
from torch_tpu_embed._tables.key_state import KEYS, LAST_SEEN, SlotLoad, slot_keys
from torch_tpu_embed._tables.stored_table import StoredTable

STEP = "step"  # torch's name for the count of steps

# A saved group has this key where its "lr" alone would not tell whether it came from a function.
_RATE_IS_CALLABLE = "rate_is_callable"

Group = dict[str, Any]


class TableState(Mapping[str, Any]):
    """A table's slots, each of which is read when it is asked for, and its count of steps if it keeps one."""

    def __init__(self, table: StoredTable) -> None:
        self._table = table

    def __iter__(self) -> Iterator[str]:
        return iter([*(slot.name for slot in self._table.formula.slots), *_count_of(self._table)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        return any(name == own for own in self)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        count = _count_of(self._table)
        return count[name] if name in count else COPY.run([self._table.lock], self._table.read, [name])[name]


def _count_of(table: StoredTable) -> dict[str, int]:
    return {} if table.rate.steps is None else {STEP: table.rate.steps}


def _saved_slots(table: StoredTable) -> dict[str, Tensor]:
    return table.read([slot.name for slot in table.formula.slots], beside_keys=True) | slot_keys(table)


def save_state(tables: Sequence[StoredTable], dense: Optimizer | None) -> dict[str, Any]:
    state = {number: _saved_slots(table) | _count_of(table) for number, table in enumerate(tables)}
    groups = [_saved_group(table, number) for number, table in enumerate(tables)]
    if dense:
        saved, numbers = allowing([COPY, LOOKUP, WRITE], dense.state_dict), itertools.count(len(tables))
        for group, shown in zip(saved["param_groups"], _shown(tables, dense)):
            renumbered = {key: next(numbers) for key in itertools.compress(group["params"], shown)}
            # torch.distributed.checkpoint wants an entry for every parameter, once any has one.
            state |= {number: saved["state"].get(key, {}) for key, number in renumbered.items()}
            groups.append({**group, "params": list(renumbered.values())})
    return {"state": state, "param_groups": groups}


def _shown(tables: Sequence[StoredTable], dense: Optimizer) -> list[list[bool]]:
    """For each parameter of each dense group, whether it is not one of the tables."""
    own = {id(table.parameter) for table in tables}
    return [[id(parameter) not in own for parameter in group["params"]] for group in dense.param_groups]


def _saved_group(table: StoredTable, number: int) -> Group:
    group = {**table.rate.group, "params": [number], "name": table.name}
    if table.rate.is_callable or _could_be_an_unstepped_function(group):
        group[_RATE_IS_CALLABLE] = table.rate.is_callable
    return group


def _could_be_an_unstepped_function(group: Group) -> bool:
    return bool(group.get("lr") == 0) and "initial_lr" not in group  # Every scheduler adds that key.


def load_state(tables: Sequence[StoredTable], dense: Optimizer | None, state_dict: Mapping[str, Any]) -> None:
    """Checks everything, and then loads it."""
    count, groups, state = len(tables), state_dict["param_groups"], state_dict.get("state", {})
    if len(groups) != (expected := count + len(dense.param_groups if dense else ())):
        raise ValueError(
            f"The loaded state dict has {len(groups)} parameter groups, but this optimizer has "
            f"{expected}: {count} of tables, and the rest dense."
        )
    matches = [
        (table, group, *_checked_state(table, group, state))
        for table, group in zip(tables, _groups_of(tables, groups[:count]))
    ]
    if dense:
        allowing(ALL_BUT_SAVE, dense.load_state_dict, _dense_state(groups[count:], state, _shown(tables, dense)))
    for table, group, slots, steps in matches:
        if slots is not None:
            names = [slot.name for slot in table.formula.slots]
            table.begin_load(names)
            if isinstance(slots, SlotLoad):
                slots.apply()
            else:
                table.write(slots)
            table.rate.restore_steps(steps)
            table.end_load(names)
        saved = {key: value for key, value in group.items() if key != _RATE_IS_CALLABLE}
        table.rate.restore(saved, was_callable=group.get(_RATE_IS_CALLABLE, False))


def _groups_of(tables: Sequence[StoredTable], groups: Sequence[Group]) -> Sequence[Group]:
    """The saved group of each table."""
    names, by_name = [table.name for table in tables], {group.get("name"): group for group in groups}
    return [by_name[name] for name in names] if len(by_name) == len(names) and by_name.keys() == set(names) else groups


def _checked_state(
    table: StoredTable, group: Group, state: Mapping[Any, Any]
) -> tuple[dict[str, Tensor] | SlotLoad | None, int | None]:
    """A table's saved slots and count of steps. The slots are None if the table is to keep its own."""
    key = next(iter(group["params"]), None)
    if isinstance(key, str) and key not in state and not table.parameter.requires_grad:
        return None, None  # torch.distributed.checkpoint passes on no state for what is frozen.
    slots, expected = dict(state.get(key, {})), {slot.name for slot in table.formula.slots}
    if is_by_key := bool(table.key_map and expected):
        expected |= {KEYS, LAST_SEEN}
    steps = None if STEP in expected else slots.pop(STEP, None)
    if "name" not in group or slots.keys() != expected:
        raise ValueError(
            f"Table {table.name!r} has the slots {sorted(expected)}, but the loaded state dict has "
            f"{sorted(slots)} for it. Load the state of an EmbeddingOptimizer over the same rules."
        )
    checked = SlotLoad(table, slots) if is_by_key else slots
    if not is_by_key:
        for name, values in slots.items():
            table.check(name, values)
    if steps is not None:
        if isinstance(steps, Tensor) and steps.numel() == 1 and steps % 1 == 0:  # torch.optim.Adam's is a float.
            steps = int(steps)
        steps = _checks.integer(f"The count of steps of table {table.name!r}", steps, 0)
    table.rate.warn_if_uncounted(steps)
    if _RATE_IS_CALLABLE not in group and _could_be_an_unstepped_function(group) and not table.rate.is_callable:
        warn(
            f"Table {table.name!r} gets a learning rate of 0 from this state dict. If it was saved with a callable "
            "rate that had not stepped yet, set the 'lr' of the table's group after loading."
        )
    return checked, steps


def _dense_state(groups: Sequence[Group], state: Mapping[Any, Any], all_shown: Sequence[list[bool]]) -> dict[str, Any]:
    """The dense optimizer's own state dict, which has a place for each table that it holds."""
    numbers, own_groups = itertools.count(), []
    own_state: dict[int, Any] = {}
    for group, shown in zip(groups, all_shown):
        keys = list(group["params"])
        if len(keys) == sum(shown):  # Older state dicts have the tables' places already.
            remaining = iter(keys)
            keys = [next(remaining) if is_shown else None for is_shown in shown]
        own_groups.append({**group, "params": [next(numbers) for _ in keys]})
        own_state |= {number: state[key] for number, key in zip(own_groups[-1]["params"], keys) if state.get(key)}
    return {"state": own_state, "param_groups": own_groups}
