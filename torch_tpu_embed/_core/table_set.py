"""`TableSet`: the tables that the library stores for one module, by name."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu_embed._core import transfer
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.stack import Contribution, Stack
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._spans import span

MakeStack = Callable[..., Stack]  # from a plan, a placement and perhaps an existing store


class Rates(NamedTuple):
    """The float32 operands of a stack's update, by member."""

    learning: np.ndarray
    decay: np.ndarray | None = None  # the share of their weights that the rows lose first


class TableSet:
    """Stacks that live on one placement and move together."""

    def __init__(
        self, names: Sequence[str], plans: Sequence[StackPlan], placement: Placement, make_stack: MakeStack
    ) -> None:
        """Allocates the stacks, with their contents unset. `names` are by the table numbers of the plans."""
        for plan in plans:
            assert plan.formula is not None
            plan.formula.check_width(plan.dim)
        self._make_stack = make_stack
        self.placement, self.stacks = placement, self._allocate(plans, placement)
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

        `initialize` fills each table if it had no values, as on the meta device.
        """
        stacks = self._allocate(plans, placement)
        if placement.runtime.holds_values and self.placement.runtime.holds_values:
            for source, target in zip(self.stacks, stacks):
                transfer.copy_rows(source, target, list(source.plan.fields))
        elif placement.runtime.holds_values:
            for name, (number, member) in self.locations.items():
                initialize(name, TableRows(stacks[number], member))
        holds_values = placement.runtime.holds_values and self.placement.runtime.holds_values
        for source, target in zip(self.stacks, stacks):
            source.changes.hand_over(
                target.changes, keeps_values=holds_values and source.plan.dtype == target.plan.dtype
            )
        self.placement, self.stacks = placement, stacks

    def replace_stack(self, number: int, plan: StackPlan, keep: Collection[str]) -> None:
        """Lays a stack out anew, with the fields named in `keep`. Other slots start afresh. Other weights are unset.

        The old stack stays readable. Where a kept field is an ordinary tensor in both, they share it.
        """
        old, (new,) = self.stacks[number], self._allocate([plan], self.placement)
        members, is_resized = range(len(plan.tables)), plan.row_map != old.plan.row_map
        if new.runtime.holds_values:
            fresh = [name for name in plan.fields if name != WEIGHT and (is_resized or name not in keep)]
            for member in members:
                TableRows(new, member).reset_slots(fresh)
            shared = [
                name
                for name in keep
                if not is_resized
                and all(TableRows(new, one).adopt(name, TableRows(old, one).view(name)) for one in members)
            ]
            transfer.copy_rows(old, new, [name for name in keep if name not in shared])
        old.changes.hand_over(new.changes, keeps_values=WEIGHT in keep)
        self.stacks[number] = new

    def replace_formula(self, number: int, plan: StackPlan) -> None:
        """Gives a stack other constants for its rule. Its rows stay where they are."""
        old = self.stacks[number]
        self.stacks[number] = self._make_stack(plan, self.placement, old.store)
        self.stacks[number].changes = old.changes

    def update(self, number: int, contributions: list[Contribution], rates: Rates, consume: Callable[[], None]) -> None:
        """Applies gradients to one stack, and empties their list.

        It calls `consume` before the first row changes, so that no row steps twice after an interruption.
        """
        stack, self.update_was_cut_short = self.stacks[number], True
        with span("update"), stack.runtime.tracing():
            merged = (stack.merge_for_update if rates.decay is None else stack.merge)(contributions)
            with stack.changes.writing(range(len(stack.plan.tables)), functools.partial(stack.updated_rows, merged)):
                consume()
                if rates.decay is not None:
                    assert isinstance(stack, RowStack)  # SparseCore has no rule that asks for it.
                    stack.decay(merged, rates.decay)
                stack.update(merged, rates.learning)
            # A tensor that is alive at a sync, as eager mode makes one here, is an output of the graph.
            del merged, contributions[:]
        self.update_was_cut_short = False
