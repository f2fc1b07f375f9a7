"""`TableGradient`: the gradient of one table, held as the rows that were looked up.

A backward gives one gradient for a whole stack. Each table of the stack refers to that `Term`, so a step that never
looks at a table's gradient does no work for it.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._core.chosen_rows import ChosenRows
from torch_tpu_embed._core.kernels import RowGradient
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.stack import Contribution, WholeGradient
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._plan import NO_ROW

Reduction = Literal["sum", "amax", "amin"]

_NEUTRAL = {"sum": 0, "amax": -math.inf, "amin": math.inf}
_MAX_TERMS = 256  # A longer sum is added up, so that its memory stops growing.
_numbers = itertools.count()


class Term:
    """A gradient of a stack, which some of its tables share. Its values never change."""

    def __init__(self, contribution: Contribution, *, is_of_one_table: bool = False) -> None:
        """With `is_of_one_table`, the live rows are distinct, and all belong to the one member."""
        self.contribution, self.is_of_one_table = contribution, is_of_one_table
        self.number = next(_numbers)  # Every rank adds terms in this order.
        # The first table to need a sum that ends in this term, or a multiple of it, leaves it here for the others.
        self.sums: dict[tuple[int, ...], tuple[Term, ...]] = {}
        self.multiple: tuple[object, Term] | None = None

    @property
    def whole_table(self) -> int | None:
        """The member, if this is a gradient of all rows of one table."""
        gradient, members, _ = self.contribution
        return min(members) if isinstance(gradient, WholeGradient) else getattr(gradient, "member", None)


class TableGradient:
    """A `[rows, dim]` matrix: the sum of `terms` in the rows that they have, and `fill` in all others.

    It is immutable. With a process group every rank holds its own rows, and all must call `dense`, `read` and `reduce`.
    Call the methods that compute inside `runtime.tracing()`.
    """

    def __init__(self, table: TableRows, terms: tuple[Term, ...] = (), fill: float = 0) -> None:
        self.table, self.terms, self.fill = table, terms, fill

    @classmethod
    def of_local_rows(cls, table: TableRows, values: Tensor) -> "TableGradient":
        """A gradient of every row, from `values` in the order in which the shards of this process store them."""
        return cls(table, (Term(Contribution(WholeGradient(values), frozenset([table.member]))),))

    @classmethod
    def of_dense(cls, table: TableRows, dense: Tensor) -> "TableGradient":
        """From a `[rows, dim]` tensor that is the same on all ranks."""
        exchange = table.stack.exchange
        if not table.is_sharded:
            return cls.of_local_rows(table, dense.to(table.stack.plan.precision))
        own = table.in_order_of_shards(dense)[exchange.first_shard : exchange.first_shard + exchange.parts]
        return cls.of_local_rows(table, own.flatten(0, 1))

    @classmethod
    def mean_over_ranks(cls, table: TableRows, dense: Tensor) -> "TableGradient":
        """From each rank's own `[rows, dim]` tensor. Every rank must call."""
        exchange = table.stack.exchange
        by_shard = table.in_order_of_shards(dense)
        return cls.of_local_rows(table, exchange.all_to_all(by_shard.flatten(0, 1)).view(by_shard.shape).mean(0))

    @property
    def can_step(self) -> bool:
        """Whether a stack can take the terms as they are. SparseCore takes only gradients of bags."""
        is_edited = any(term.is_of_one_table for term in self.terms)
        return self.fill == 0 and (not is_edited or isinstance(self.table.stack, RowStack))

    # Arithmetic

    def plus(self, other: "TableGradient") -> "TableGradient":
        """Both must be able to step."""
        added = tuple(Term(term.contribution) if term in self.terms else term for term in other.terms)
        total = TableGradient(self.table, self.terms + added)
        if len(total.terms) > _MAX_TERMS or sum(term.whole_table is not None for term in total.terms) > 1:
            total._merge()
        return total

    def scaled(self, factor: Tensor, identity: object) -> "TableGradient":
        """Scales the whole stack's gradient, once for all of its tables whose factors have the same `identity`."""
        self._merge()
        for term in self.terms:
            if term.multiple is None or term.multiple[0] is not identity:
                gradient = self.table.stack.scaled(term.contribution.gradient, factor)
                term.multiple = identity, Term(term.contribution._replace(gradient=gradient))
        return TableGradient(self.table, tuple(term.multiple[1] for term in self.terms if term.multiple))

    def with_values(self, values: Tensor | None, fill: float) -> "TableGradient":
        """The matrix that has `values` in place of `summed.values`."""
        if self.summed is None or values is None:
            return TableGradient(self.table, (), fill)
        contribution = Contribution(self.summed._replace(values=values), frozenset([self.table.member]))
        return TableGradient(self.table, (Term(contribution, is_of_one_table=True),), fill)

    def at_own_rows(self, matrix: Tensor) -> Tensor:
        """The rows of a `[rows, width]` tensor that line up with `summed.values`. The table must not be sharded."""
        assert self.summed is not None
        ids = self.summed.rows - self.table.stack.plan.row_map.splits[self.table.member]
        return matrix.index_select(0, ids.clamp(0, self.table.size - 1))

    def without_rows(self, local_rows: Sequence[np.ndarray]) -> "TableGradient":
        """`local_rows` are by part."""
        stack = self.table.stack
        assert isinstance(stack, RowStack)
        if self.summed is None:
            return self
        (kept,) = stack.without_rows([self.summed], self.table.member, local_rows)
        return TableGradient(self.table, (Term(Contribution(kept, frozenset([self.table.member]))),), self.fill)

    def moved_to(self, table: TableRows) -> "TableGradient":
        """The same rows, for a table that has moved to another device."""
        if self.summed is None:
            return TableGradient(table, (), self.fill)
        moved = RowGradient(*(one.to(table.stack.device) if isinstance(one, Tensor) else one for one in self.summed))  # type: ignore[arg-type]
        return TableGradient(table, (Term(Contribution(moved, frozenset([table.member]))),), self.fill)

    # The sum of the terms

    def _merge(self) -> None:
        """Replaces the terms by their sum."""
        if not self.terms:
            return
        key, last = tuple(term.number for term in self.terms), self.terms[-1]
        if key not in last.sums:
            contributions = [term.contribution for term in self.terms]
            members = frozenset().union(*(one.members for one in contributions))
            last.sums[key] = tuple(Term(Contribution(one, members)) for one in self.table.stack.merge(contributions))
        whole = tuple(term for term in last.sums[key] if term.whole_table == self.table.member)
        self.terms = whole or tuple(term for term in last.sums[key] if term.whole_table is None)

    @functools.cached_property
    def summed(self) -> RowGradient | None:
        """The table's distinct rows and their values. Where shapes are static, other rows are there too, not live."""
        if len(self.terms) == 1 and self.terms[0].is_of_one_table:
            return self.terms[0].contribution.gradient
        self._merge()
        if not self.terms:
            return None
        stack = self.table.stack
        (gradient,) = stack.by_row([term.contribution.gradient for term in self.terms])
        if gradient.member is not None or stack.plan.has_dense_gradient:
            return gradient._replace(live=self._rows_with_ids())
        rows, values, _, live, _ = gradient
        start, stop = stack.plan.row_map.member_rows(self.table.member)
        if stack.runtime.static_shapes or not gradient.distinct:
            own = (rows >= start) & (rows < stop)
            return gradient._replace(live=own if live is None else own & live)
        run = slice(*torch.searchsorted(rows, rows.new_tensor([start, stop])).tolist())
        if live is None:
            return RowGradient(rows[run], values[run], distinct=True)
        return RowGradient(rows[run][live[run]], values[run][live[run]], distinct=True)

    def _rows_with_ids(self) -> Tensor | None:
        """Marks the table's local rows, apart from those that only give all shards the same length."""
        exchange, size = self.table.stack.exchange, self.table.size
        if not size % exchange.shards:
            return None
        shards = exchange.first_shard + np.arange(exchange.parts)[:, None]
        return exchange.to_global(*exchange.upload([np.arange(0, size, exchange.shards) + shards < size]))

    # Reading

    def reduce(self, reduction: Reduction) -> Tensor:
        """A scalar: the sum, the largest or the smallest of all elements."""
        stack, reduce, neutral = self.table.stack, getattr(torch, reduction), _NEUTRAL[reduction]
        live: Tensor | None
        if self.summed is None:
            values, live = torch.zeros(1, 1, device=stack.device), torch.zeros(1, dtype=torch.bool, device=stack.device)
        else:
            values, live = self.summed.values, self.summed.live
        by_row = reduce(values if reduction == "sum" or values.is_floating_point() else values.float(), 1)
        if live is not None:
            by_row = by_row.masked_fill(~live, neutral)
        total = reduce(stack.exchange.gather(reduce(F.pad(by_row, (0, 1), value=neutral), 0)), 0)
        if reduction == "sum" and self.fill == 0:
            return total
        count = torch.full((), len(by_row), device=stack.device) if live is None else live.sum()
        others = self.table.size - stack.exchange.gather(count).sum()
        if reduction == "sum":
            return torch.where(others > 0, total + others * (self.fill * stack.plan.dim), total)
        return torch.where(others > 0, reduce(torch.stack([total, torch.full_like(total, self.fill)]), 0), total)

    def read(self, ids: np.ndarray) -> Tensor:
        """Some rows, on the host."""
        chosen = ChosenRows(self.table, ids)
        self.table.stack.runtime.sync()  # The graph of the backward is then the same for any ids.
        return chosen.gradient(self.summed, self.fill)

    def dense(self) -> Tensor:
        """All rows, on the table's device, in float32 or wider. The result may be a term's own memory."""
        stack, size = self.table.stack, self.table.size
        if not self.terms:
            return torch.full((size, stack.plan.dim), self.fill, dtype=stack.plan.precision, device=stack.device)
        if self.table.is_on_several_ranks or not isinstance(stack, RowStack) or (self.table.is_sharded and self.fill):
            return self.read(np.arange(size)).to(stack.device)
        if self.table.is_sharded:
            whole = stack.whole_gradient(self.table.member, [term.contribution for term in self.terms])
            return self.table.in_order_of_ids(whole)
        if (summed := self.summed) is None:
            return TableGradient(self.table, (), self.fill).dense()
        values = summed.values.to(torch.promote_types(summed.values.dtype, torch.float32))
        if summed.member is not None or stack.plan.has_dense_gradient:
            return values
        rows = summed.live_rows()
        rows = torch.where(rows == NO_ROW, rows, rows - stack.plan.row_map.splits[self.table.member])
        dense = stack.kernels.add_rows(values.new_zeros(()).expand(size, stack.plan.dim), rows, values)
        if self.fill == 0:
            return dense
        is_present = stack.kernels.add_rows(values.new_zeros(size, 1), rows, values.new_ones(len(rows), 1))
        return dense.masked_fill(is_present == 0, self.fill)


def contributions_of(gradients: Iterable[TableGradient]) -> list[Contribution]:
    """What a stack's update takes, from the gradients of some of its tables, which must all be able to step."""
    members: dict[Term, list[int]] = defaultdict(list)
    edited: dict[object, list[Contribution]] = defaultdict(list)  # those that `_joined` can make one
    for gradient in gradients:
        for term in gradient.terms:
            if term.is_of_one_table and len(gradient.terms) == 1 and term.whole_table is None:
                is_static = gradient.table.stack.runtime.static_shapes
                edited[is_static and id(term.contribution.gradient.rows)].append(term.contribution)
            else:
                members[term].append(gradient.table.member)
    terms = sorted(members, key=lambda term: term.number)
    shared = [term.contribution._replace(members=frozenset(members[term])) for term in terms]
    return shared + [_joined(sorted(group, key=lambda one: min(one.members))) for group in edited.values()]


def _joined(contributions: Sequence[Contribution]) -> Contribution:
    """One gradient from those of different tables, so that the update need not sort their rows."""
    first, *rest = gradients = [one.gradient for one in contributions]
    if rest and all(one.rows is first.rows and one.live is not None for one in gradients):
        for other in rest:
            values = torch.where(other.live[:, None], other.values, first.values)
            first = first._replace(values=values, live=first.live | other.live)
    elif rest:
        first = RowGradient(
            torch.cat([one.rows for one in gradients]), torch.cat([one.values for one in gradients]), True
        )
    return Contribution(first, frozenset().union(*(one.members for one in contributions)))
