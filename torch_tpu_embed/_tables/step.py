"""One merged update of every table that has a gradient."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.table_gradient import TableGradient, contributions_of
from torch_tpu_embed._core.table_set import Rates, TableSet
from torch_tpu_embed._tables.collection import TableCollection
from torch_tpu_embed._tables.rate import StepRate
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._torch_compat import without_subclass_overrides

Gradients = dict[StoredTable, TableGradient]


def by_stack(tables: Iterable[StoredTable]) -> dict[tuple[TableSet, int], list[StoredTable]]:
    """The tables of each stack. The stacks of a module come in their own order."""
    stacks: dict[TableSet, dict[int, list[StoredTable]]] = defaultdict(lambda: defaultdict(list))
    for table in tables:
        stacks[table.table_set][table.stack_number].append(table)
    return {(table_set, number): own[number] for table_set, own in stacks.items() for number in sorted(own)}


def begin_step(tables: Iterable[StoredTable]) -> None:
    """A rank that has reduced a gradient alone raises here, since by the next lookup DDP may be waiting for it."""
    agreed = set()
    for table in tables:
        if table.table_set.update_was_cut_short:
            table.table_set.update_was_cut_short = False
            warn(
                f"The last update of {_checks.show(list(table.table_set.locations))} was interrupted, so only some of "
                "its rows may have stepped. The gradients that it had begun to apply are dropped, so none steps twice."
            )
        if (group := table.lock.group) and group not in agreed and table.has_gradient:
            agreed.add(group)
            table.agree_before("stepping")


class Step:
    """Validates all updates before `apply` changes any table. Make it and apply it under the tables' locks."""

    def __init__(self, gradients: Gradients, rates: Mapping[StoredTable, StepRate]) -> None:
        self._updates = []
        for (table_set, number), tables in by_stack(gradients).items():
            for table in tables:
                table.land_writes()
            stack, contributions = table_set.stacks[number], contributions_of(map(gradients.__getitem__, tables))
            own = _by_member({table.member: rates[table] for table in tables}, len(stack.plan.tables))
            table_set.placement.check_replicas()
            stack.check_update(contributions, own.learning)
            self._updates.append((table_set, number, tables, own, contributions))

    def apply(self, changed: Gradients | None = None) -> None:
        """`changed` has the gradients, if clipping or a hook may have changed them since."""
        for table_set, number, tables, rates, contributions in self._updates:
            if changed is not None:
                tables = [table for table in tables if table in changed]
                contributions[:] = contributions_of([changed.pop(table) for table in tables])
            if tables:
                # Autograd then refuses a backward that has saved the old weights.
                torch.autograd.graph.increment_version([table.parameter for table in tables])
                table_set.update(number, contributions, rates, functools.partial(self._consume, tables))

    def _consume(self, tables: Iterable[StoredTable]) -> None:
        """Runs just before the rows of `tables` change."""


def _by_member(rates: Mapping[int, StepRate], count: int) -> Rates:
    """A table that does not step takes another's rate, so that it causes no second pass."""
    other = next(iter(rates.values()))._replace(decay=None)
    _, learning, decay = zip(*(rates.get(member, other) for member in range(count)))
    decays = any(share is not None for share in decay)
    return Rates(np.array(learning, np.float32), np.array([one or 0 for one in decay], np.float32) if decays else None)


class RuleStep(Step):
    """The step of tables that have a rule. It consumes their gradients."""

    def __init__(self, gradients: Gradients) -> None:
        called: dict[int, float] = {}
        self._rates, self._consumed = dict[StoredTable, StepRate](), set[StoredTable]()
        for table in gradients:
            if table.is_unshared_copy:
                raise RuntimeError(
                    f"Table {table.name!r} has a Vocabulary, so this process got a copy of it, but shares the model's "
                    "other weights with its parent, which would miss this step. To train a model of its own, call "
                    "copy.deepcopy(model) first. To train the parent's, use keys=Hashed(), or a process_group."
                )
            self._rates[table], formula = table.rate.for_step(called), table.rows.stack.plan.formula
            assert formula is not None
            formula.check_rate(self._rates[table].nominal)
        super().__init__(gradients, self._rates)

    def _consume(self, tables: Iterable[StoredTable]) -> None:
        for table in tables:
            table.drop_gradient()
            table.rate.note_step(self._rates[table].nominal)
            self._consumed.add(table)

    def finish(self, collections: Iterable[TableCollection]) -> None:
        """A step also ends the wait of the tables that it had nothing to apply to."""
        for collection in collections:
            collection.lookups.device_checks.note_step()
            for table in collection.stored_tables.values():
                if table not in self._consumed:
                    table.drop_gradient()


def pending_gradients(tables: Iterable[StoredTable]) -> Gradients:
    """What the next step of tables with a rule would apply: nothing for those that are frozen or were zeroed."""
    with without_subclass_overrides():
        gradients = {table: table.gradient() for table in tables if table.parameter.requires_grad}
    return {table: gradient for table, gradient in gradients.items() if gradient and gradient.terms}
