"""`TableSet`: the tables that the library stores for one module, by name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu_embed._core import transfer
from torch_tpu_embed._core.ledger import Ledger
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._spans import span

MakeStack = Callable[[StackPlan, Placement], Stack]


class Rates(NamedTuple):
    """The float32 operands of a stack's update, by member."""

    learning: np.ndarray
    decay: np.ndarray | None = None  # the share of their weights that the rows lose first


class TableSet:
    """Stacks that live on one placement and move together, each with the ledger of its gradients."""

    def __init__(
        self, names: Sequence[str], plans: Sequence[StackPlan], placement: Placement, make_stack: MakeStack
    ) -> None:
        """Allocates the stacks, with their contents unset. `names` are by the table numbers of the plans."""
        for plan in plans:
            assert plan.formula is not None
            plan.formula.check_width(plan.dim)
        self._make_stack = make_stack
        self.placement, self.stacks = placement, self._allocate(plans, placement)
        self.ledgers = [Ledger() for _ in plans]
        by_table = {
            table: (number, plan.tables.index(table)) for number, plan in enumerate(plans) for table in plan.tables
        }
        # Each table's stack and member number. They are in the order in which tables draw their initial values.
        self.locations = {names[table]: by_table[table] for table in sorted(by_table)}
        self.update_was_cut_short = False

    def _allocate(self, plans: Sequence[StackPlan], placement: Placement) -> list[Stack]:
        with placement.runtime.tracing():
            return [self._make_stack(plan, placement) for plan in plans]

    def move(
        self, placement: Placement, plans: Sequence[StackPlan], initialize: Callable[[str, TableRows], None]
    ) -> None:
        """Takes the tables to another device, or to the dtypes of `plans`. If it raises, they stay where they were.

        The ledgers must be empty. `initialize` fills each table if it had no values, as on the meta device.
        """
        stacks = self._allocate(plans, placement)
        if placement.runtime.holds_values and self.placement.runtime.holds_values:
            for source, target in zip(self.stacks, stacks):
                transfer.copy_rows(source, target)
        elif placement.runtime.holds_values:
            for name, (number, member) in self.locations.items():
                initialize(name, TableRows(stacks[number], member))
        holds_values = placement.runtime.holds_values and self.placement.runtime.holds_values
        for source, target in zip(self.stacks, stacks):
            source.changes.hand_over(
                target.changes, keeps_values=holds_values and source.plan.dtype == target.plan.dtype
            )
        self.placement, self.stacks = placement, stacks

    def check_update(self, number: int, rates: np.ndarray) -> None:
        """Refuses an update of one stack that `update` could not make."""
        self.placement.check_replicas()
        self.stacks[number].check_update(self.ledgers[number].contributions, rates)

    def update(self, rates_by_stack: Mapping[int, Rates]) -> None:
        """Applies the gradients of the given stacks.

        A ledger is emptied before its first row changes, so that no row steps twice after an interruption.
        """
        for number, rates in rates_by_stack.items():
            stack, ledger = self.stacks[number], self.ledgers[number]
            with span("update"), stack.runtime.tracing():
                merge = stack.merge_for_update if rates.decay is None else stack.merge
                merged = merge(ledger.contributions)
                with stack.changes.writing(
                    range(len(stack.plan.tables)), functools.partial(stack.updated_rows, merged)
                ):
                    self.update_was_cut_short = True
                    ledger.clear()
                    if rates.decay is not None:
                        assert isinstance(stack, RowStack)  # SparseCore has no rule that asks for it.
                        stack.decay(merged, rates.decay)
                    stack.update(merged, rates.learning)
                del merged  # A tensor that is alive at a sync, as eager mode makes one here, is an output of the graph.
        self.update_was_cut_short = False
