"""Pairs a checkpoint's arrays with a model's tables and tensors, or says why they do not fit."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._checkpoint.casts import Cast, may_overflow
from torch_tpu_embed._checkpoint.manifest import (
    DTYPES,
    Manifest,
    SavedHashed,
    SavedKeys,
    SavedTable,
    SavedVocabulary,
)
from torch_tpu_embed._checkpoint.state import ModelState
from torch_tpu_embed._checkpoint.values import array_of
from torch_tpu_embed._config import Hashed, Keys, Vocabulary
from torch_tpu_embed._rules import SGD, WEIGHT, Adagrad, Adam, Formula, Rule
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.table import Table

# The rules whose slots a sparse table can hold for its optimizer, by name. The optimizer brings the constants.
_BORROWED_RULES = {Formula.of(rule).name: rule for rule in (SGD(), Adagrad(), Adam())}


@dataclass
class Targets:
    """The numbers of the arrays that fill each table's fields and each tensor, and how tables were saved."""

    saved: Manifest  # under the model's keys
    is_warm: bool  # whether the model may have grown or changed
    tables: dict[StoredTable, dict[str, int]] = field(default_factory=dict)
    tensors: list[tuple[Tensor, int]] = field(default_factory=list)
    sources: dict[StoredTable, SavedTable] = field(default_factory=dict)  # of the tables whose slots load
    # A table with a vocabulary may have been saved with another capacity. The number is of its weight's array.
    vocabularies: dict[Table, tuple[SavedVocabulary, int]] = field(default_factory=dict)
    borrowed: dict[StoredTable, Rule] = field(default_factory=dict)  # what each sparse table must be laid out for
    casts: list[Cast] = field(default_factory=list)  # those that some values would not survive
    outcomes: dict[str, str] = field(default_factory=dict)  # what `warm_start` reports, by key

    def lacks_slots(self, table: StoredTable) -> bool:
        return not table.is_sparse and len(self.tables[table]) < len(table.rows.fields)


def match_exactly(state: ModelState, saved: Manifest) -> Targets:
    problems, expected = [], set(state.keys())
    if missing := sorted(expected.difference(saved.model)):
        problems.append(f"it lacks {listed(missing)}")
    if unexpected := sorted(saved.model.keys() - expected):
        problems.append(f"the model has no {listed(unexpected)}")
    if problems:
        raise ValueError(f"{', and '.join(problems)}. Build the model as it was when it was saved, or use warm_start.")
    return match_shared(state, saved, is_warm=False)


def match_shared(state: ModelState, saved: Manifest, *, is_warm: bool) -> Targets:
    """Matches the keys that both sides have. Keys that are tied in the model share their outcome."""
    matcher = _Matcher(state, Targets(saved, is_warm))
    own: dict[str, StoredTable | Tensor] = state.tables | state.tensors
    firsts: dict[int, tuple[str, int, str]] = {}  # a key, its array and its outcome, by the identity of what it fills
    for key, target in own.items():
        if key not in saved.model:
            continue
        number = array_of(saved.model[key])
        if number is None or number >= len(saved.arrays):
            raise ValueError(f"{key!r} was not saved as a dense tensor.")
        if id(target) in firsts and firsts[id(target)][1] != number:
            first_key = firsts[id(target)][0]
            raise ValueError(f"{first_key!r} and {key!r} are tied in the model, but were saved apart. Untie them.")
        keyed = state.keyed.get(key)
        check_same_keys(key, keyed.config.keys if keyed else None, saved.keys.get(key))
        if id(target) not in firsts:
            firsts[id(target)] = key, number, matcher.add(key, target, number)
    outcomes = matcher.targets.outcomes = dict.fromkeys(state.keys(), "new")
    outcomes.update({key: "loaded" for key in state.others if key in saved.model})
    outcomes.update({key: firsts[id(target)][2] for key, target in own.items() if id(target) in firsts})
    return matcher.targets


def check_same_keys(key: str, keys: Keys, saved: SavedKeys | None) -> None:
    """Refuses a table in which the same ids would mean other rows. A vocabulary may have other settings."""
    was = Hashed(saved.seed) if isinstance(saved, SavedHashed) else saved and Vocabulary()
    if was != keys and not (isinstance(was, Vocabulary) and isinstance(keys, Vocabulary)):
        old = "Vocabulary(...)" if isinstance(was, Vocabulary) else was
        raise ValueError(f"table {key!r} was saved with keys={old}, but has keys={keys}. Give it the same keys.")


def listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:8])) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


class _Matcher:
    def __init__(self, state: ModelState, targets: Targets) -> None:
        self.targets, self._saved, self._is_warm = targets, targets.saved, targets.is_warm
        self._keyed, self._growing_tensors = state.keyed, state.growing_tensors()
        self._sources = {table.weight: table for table in self._saved.tables}

    def add(self, key: str, target: StoredTable | Tensor, number: int) -> str:
        """Checks and notes that array `number` fills `target`, and returns the outcome."""
        source, keys = self._sources.get(number), self._saved.keys.get(key)
        if isinstance(keys, SavedVocabulary):
            self.targets.vocabularies[self._keyed[key]] = keys, number
        rows = self._saved_rows(key, target, number)
        if isinstance(target, StoredTable):
            has_same_rule = self._add_table(key, target, number, source, rows)
        else:
            self._check(repr(key), number, tuple(target.shape), rows, target.dtype)
            has_same_rule = source is None
            if not isinstance(keys, SavedVocabulary):
                self.targets.tensors.append((target, number))
        if not has_same_rule:
            return "weights only"
        return "grown" if rows is not None and rows < target.shape[0] else "loaded"

    def _saved_rows(self, key: str, target: StoredTable | Tensor, number: int) -> int | None:
        """How many rows a table must have been saved with, if that may differ from its own number."""
        keys, shape = self._saved.keys.get(key), self._saved.arrays[number].shape
        if isinstance(keys, SavedVocabulary):
            return self._saved.arrays[keys.keys].rows
        if (
            not self._is_warm
            or not shape
            or not (isinstance(target, StoredTable) or id(target) in self._growing_tensors)
        ):
            return None
        if keys and shape[0] != target.shape[0]:
            raise ValueError(
                f"the hashed table {key!r} was saved with {shape[0]} rows, but has {target.shape[0]}, so its keys "
                f"would read other rows. Keep its size, or start it afresh with rename={{{key!r}: 'unused'}}."
            )
        return min(shape[0], target.shape[0])

    def _add_table(
        self, key: str, table: StoredTable, weight: int, source: SavedTable | None, rows: int | None
    ) -> bool:
        """Returns whether it was saved with the same kind of rule."""
        numbers, formula = {WEIGHT: weight}, table.formula
        if table.is_sparse:
            formula = Formula.of(rule := _BORROWED_RULES.get(source.rule if source else "", SGD()))
        if source and source.rule == formula.name and source.slots.keys() == {slot.name for slot in formula.slots}:
            numbers |= source.slots
            self.targets.sources[table] = source
        elif source and not self._is_warm:
            kind = "is sparse" if table.is_sparse else f"has {formula.name}"
            raise ValueError(
                f"table {key!r} was saved with {source.rule} and the slots {_checks.show(list(source.slots))}, but "
                f"{kind}. Give it the same rule, or load only its weights with warm_start."
            )
        for name, number in numbers.items():
            subject = f"table {key!r}" if name == WEIGHT else f"slot {name!r} of table {key!r}"
            dtype = table.rows.fields[WEIGHT].dtype if name == WEIGHT else torch.float32
            self._check(subject, number, table.shape if table.is_sparse else table.shapes()[name], rows, dtype)
        self.targets.tables[table] = numbers
        if table.is_sparse:
            self.targets.borrowed[table] = rule if len(numbers) > 1 else SGD()
        return table in self.targets.sources or (table.is_sparse and source is None)

    def _check(self, subject: str, number: int, shape: tuple[int, ...], rows: int | None, dtype: torch.dtype) -> None:
        array = self._saved.arrays[number]
        if tuple(array.shape) != (shape if rows is None else (rows, *shape[1:])):
            fix = "A model whose tables have grown needs warm_start."
            if self._is_warm:
                fix = "Only a table may grow, and only in its rows. To start this afresh, pass rename={key: 'unused'}."
            raise ValueError(f"{subject} was saved with shape {array.shape}, but has shape {list(shape)}. {fix}")
        if DTYPES[array.dtype] != dtype and not (self._is_warm and torch.can_cast(DTYPES[array.dtype], dtype)):
            raise ValueError(
                f"{subject} was saved as {DTYPES[array.dtype]}, but is {dtype}. Load it in the dtype that it was saved "
                "in, and then convert the model."
            )
        if may_overflow(DTYPES[array.dtype], dtype):
            self.targets.casts.append(Cast(subject, number, dtype))
