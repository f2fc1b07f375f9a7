"""Pairs a checkpoint's arrays with a model's tables and tensors, or says why they do not fit."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._checkpoint.manifest import DTYPES, Array, Manifest, Node, SavedTable
from torch_tpu_embed._checkpoint.state import ModelState
from torch_tpu_embed._checkpoint.values import array_of
from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._plan import WEIGHT


@dataclass
class Targets:
    """The numbers of the arrays that fill each table's fields and each tensor, and the tables' saved groups."""

    tables: dict[Table, dict[str, int]] = field(default_factory=dict)
    tensors: list[tuple[Tensor, int]] = field(default_factory=list)
    groups: dict[Table, Node] = field(default_factory=dict)

    def lacks_slots(self, table: Table) -> bool:
        return len(self.tables[table]) < len(table.storage.fields)


def match(state: ModelState, saved: Manifest, where: str) -> Targets:
    try:
        return _match(state, saved)
    except ValueError as error:
        raise ValueError(f"The checkpoint in {where} does not fit the model: {error}") from None


def _match(state: ModelState, saved: Manifest) -> Targets:
    _check_keys(state.keys(), list(saved.model))
    saved_tables = {table.weight: table for table in saved.tables}
    targets = Targets()
    seen: dict[object, tuple[str, int]] = {}
    for key, target in (state.tables | state.tensors).items():
        number = array_of(saved.model[key])
        if number is None or number >= len(saved.arrays):
            raise ValueError(f"{key!r} was not saved as a dense tensor.")
        first_key, first_number = seen.setdefault(target if isinstance(target, Table) else id(target), (key, number))
        if first_number != number:
            raise ValueError(f"{first_key!r} and {key!r} are tied in the model, but were saved apart. Untie them.")
        if first_key != key:
            continue
        if isinstance(target, Table):
            _match_table(key, target, number, saved_tables.get(number), saved, targets)
        else:
            _check_array(repr(key), saved.arrays[number], tuple(target.shape), target.dtype)
            targets.tensors.append((target, number))
    return targets


def _check_keys(expected: list[str], found: list[str]) -> None:
    problems = []
    if missing := sorted(set(expected).difference(found)):
        problems.append(f"it lacks {_list(missing)}")
    if unexpected := sorted(set(found).difference(expected)):
        problems.append(f"the model has no {_list(unexpected)}")
    if problems:
        raise ValueError(f"{', and '.join(problems)}. Build the model as it was when it was saved.")


def _list(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:8])) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


def _match_table(
    key: str, table: Table, weight: int, source: SavedTable | None, saved: Manifest, targets: Targets
) -> None:
    rule, numbers = table.handle.rule, {WEIGHT: weight}
    assert rule
    if source:
        numbers |= source.slots
        if source.rule != type(rule).__name__ or numbers.keys() != table.storage.fields.keys():
            raise ValueError(
                f"table {key!r} was saved with {source.rule} and the slots {_checks.show(list(source.slots))}, but "
                f"has {type(rule).__name__}. Give it the same rule, or none to load only its weights."
            )
        # What a function last returned, perhaps nothing yet, is no rate for a table that now has a number.
        if callable(rule.learning_rate) or not source.rate_is_callable:
            targets.groups[table] = source.group
    for name, number in numbers.items():
        subject = f"table {key!r}" if name == WEIGHT else f"slot {name!r} of table {key!r}"
        _check_array(subject, saved.arrays[number], table.shapes()[name], table.storage.fields[name].dtype)
    targets.tables[table] = numbers


def _check_array(subject: str, array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tuple(array.shape) != shape:
        raise ValueError(f"{subject} was saved with shape {array.shape}, but has shape {list(shape)}.")
    if DTYPES[array.dtype] != dtype:
        raise ValueError(
            f"{subject} was saved as {DTYPES[array.dtype]}, but is {dtype}. Load it in the dtype that it was saved "
            "in, and then convert the model."
        )
