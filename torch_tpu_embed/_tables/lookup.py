"""`Lookup`: one differentiable lookup in a collection. It reads, looks up, and gives autograd the row gradients."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_tpu_embed import _devices, _torch_compat
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.lookups import Accepted, Lookups, Record
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.table_gradient import TableGradient, Term
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._inputs.batch import Batch
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._rules import SGD, WEIGHT, Formula
from torch_tpu_embed._runtime import runtime_of
from torch_tpu_embed._spans import span
from torch_tpu_embed._tables.autograd import Need, attach
from torch_tpu_embed._tables.collection import TableCollection
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.weight import table_of
from torch_tpu_embed._tensors.gradient import RowTensor
from torch_tpu_embed._tensors.wrapper import plain
from torch_tpu_embed._torch_compat import without_subclass_overrides

Run = Callable[[Sequence[Stack]], tuple[list[Any], list[Record]]]  # It reads the same ids from any stacks.


@dataclasses.dataclass
class Lookup:
    """Attributes:
    weights: By the number of each table, the tensor to read. That is its Parameter, unless a tool such as
        `functional_call` or `parametrize` has put another in its place.
    lookups: The collection's own, or its `lookups_by_row`.
    evaluating: The numbers of the tables whose modules are in evaluation mode.
    max_norm: With the order of that norm.
    """

    collection: TableCollection
    weights: Mapping[int, Tensor]
    lookups: Lookups
    evaluating: Collection[int] = ()
    max_norm: tuple[float, float] | None = None

    # The stacks

    def stacks(self) -> list[Stack]:
        return [self._stack(plan) for plan in self.collection.plans if not self.weights.keys().isdisjoint(plan.tables)]

    def row_stack(self) -> RowStack:
        """The stack of a lookup in one table."""
        (stack,) = self.stacks()
        assert isinstance(stack, RowStack)
        return stack

    def _stack(self, plan: StackPlan) -> Stack:
        tables = self.collection.tables
        weights = {number: self.weights[number] for number in self.weights.keys() & plan.tables}
        first: Any = tables[next(iter(weights))]
        if plan.formula and all(weight is tables[number].parameter for number, weight in weights.items()):
            return first.rows.stack
        for number, weight in weights.items():
            if forward_ad.unpack_dual(weight).tangent is not None:
                raise RuntimeError(
                    f"The lookup in table {tables[number].name!r} has no forward-mode derivative. Use torch.func.jvp."
                )
            if tuple(weight.shape) != tables[number].shape:
                raise ValueError(
                    f"The weight has shape {list(weight.shape)}, but the table is {list(tables[number].shape)}. To "
                    "resize a table, make a new module."
                )
        if plan.formula and (stack := self._stack_of_other_tables(weights)):
            return stack
        return self._stack_over({number: plain(weight, "forward") for number, weight in weights.items()}, plan)

    def _stack_of_other_tables(self, weights: Mapping[int, Tensor]) -> Stack | None:
        """The stack that stores all of `weights`, if it is laid out as this collection's own."""
        stacks = set()
        for number, weight in weights.items():
            own: Any = self.collection.tables[number]
            ref = table_of(weight)
            stacks.add(ref.stored_table.rows.stack if ref and ref.stored_table.rows.has_layout_of(own.rows) else None)
        return stacks.pop() if len(stacks) == 1 else None

    def _stack_over(self, weights: Mapping[int, Tensor], plan: StackPlan) -> Stack:
        """A stack that reads ordinary tensors. For tables that are stacked or sharded, it has a copy of them."""
        first = next(iter(weights.values()))
        if len(plan.tables) == 1 and plan.row_map.shards == 1:
            return _devices.stack_over(dataclasses.replace(plan, formula=None) if plan.formula else plan, first)
        placement = self.collection.placement.on(runtime_of(first.device))
        with placement.runtime.tracing():
            stack = _devices.make_stack(dataclasses.replace(plan, formula=Formula.of(SGD())), placement)
        for number, weight in weights.items():
            TableRows(stack, plan.tables.index(number)).write_all({WEIGHT: weight})
        return stack

    def _own_stored(self, number: int) -> StoredTable | None:
        table = self.collection.tables[number]
        return table if isinstance(table, StoredTable) and self.weights[number] is table.parameter else None

    # Forward

    def admitting(self) -> list[int]:
        """The numbers of the tables whose vocabularies can learn: those that have a rule, and are not frozen."""
        return [n for n in self.lookups.key_maps if self._own_stored(n) and self.weights[n].requires_grad]

    def _admitting_in_forward(self) -> list[int]:
        admitting = [number for number in self.admitting() if number not in self.evaluating]
        if admitting and not torch.is_grad_enabled() and _torch_compat.is_in_function_forward():
            raise RuntimeError(
                f"Table {self.collection.tables[admitting[0]].name!r} has a Vocabulary, and is looked up without "
                "gradients in an autograd.Function, as under checkpoint(use_reentrant=True), so it would never admit a "
                "key. Look up outside the checkpointed function, or pass use_reentrant=False. To evaluate, call eval() "
                "first."
            )
        if not torch.is_grad_enabled():
            return []
        for number, key_map in self.lookups.key_maps.items():
            trains = number not in self.evaluating and self.weights[number].requires_grad
            if trains and number not in admitting and not key_map.own_size and not key_map.has_warned:
                key_map.has_warned = True
                warn(
                    f"Table {key_map.name!r} has no rule, so its Vocabulary admits no keys, and it reads zeros. Give "
                    "it an optimizer, such as torch_tpu_embed.Adagrad(0.1), or load keys into it."
                )
        return admitting

    def readable_stacks(self) -> list[Stack]:
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit.trace would record these ids as constants. Trace the layers above the tables."
            )
        with without_subclass_overrides():
            if any(weight.is_meta for weight in self.weights.values()):
                raise RuntimeError("The tables are on the meta device. Call to_empty(device=...) first.")
        for table in self.collection.stored_tables.values():
            table.land_writes()
        return self.stacks()

    def accept(self, batch: Batch, training: bool, admitting: Collection[int]) -> tuple[list[Stack], list[Accepted]]:
        """The stacks, and each one's share of the batch. A batch that is bad on any rank raises on all."""
        stacks = self.readable_stacks()
        repeated = _torch_compat.current_backward() is not None  # Activation checkpointing repeats lookups there.
        for table in self.collection.stored_tables.values() if admitting else ():
            table.notice_zeroing()
        return stacks, self.lookups.accept(stacks, batch, training=training, repeated=repeated, admitting=admitting)

    def of_batch(self, batch: Batch, fixed_id: int | None = None) -> list[Any]:
        """Each feature's activations, or None if it is skipped. Row `fixed_id` gets no gradient."""
        admitting = self._admitting_in_forward() if self.lookups.key_maps else []

        def prepare() -> tuple[list[Stack], Run]:
            stacks, accepted = self.accept(batch, torch.is_grad_enabled(), admitting)
            return stacks, functools.partial(self.lookups.run, accepted=accepted)

        return self._differentiable(prepare, fixed_id, writes_rows=bool(admitting))

    def of_device_ids(self, ids: Tensor, fixed_id: int | None) -> Tensor:
        """Rows of one table, for int32 ids on its device, which are valid or -1."""
        (number,) = self.weights
        self.lookups.latest[number] = ids.shape[0]

        def run(stacks: Sequence[Stack]) -> tuple[list[Any], list[Record]]:
            (stack,) = stacks
            assert isinstance(stack, RowStack)
            member = stack.plan.tables.index(number)
            with span("lookup"), stack.runtime.tracing():
                own = torch.where(ids < 0, ids, ids + stack.plan.row_map.first_id(member)) if member else ids
                outputs, saved = stack.lookup_ids(own)
            return outputs, [Record(stack, saved, [0], frozenset([member]))]

        return self._differentiable(lambda: (self.readable_stacks(), run), fixed_id)[0]

    def _differentiable(
        self, prepare: Callable[[], tuple[list[Stack], Run]], fixed_id: int | None, *, writes_rows: bool = False
    ) -> list[Any]:
        def look_up() -> tuple[Run, list[Any], list[Record]]:
            stacks, run = prepare()
            if self.max_norm:  # A first lookup finds the rows.
                (stack, saved, *_) = run(stacks)[1][0]
                assert isinstance(stack, RowStack)
                with stack.runtime.tracing():
                    stack.renormalize(saved, *self.max_norm)
                torch.autograd.graph.increment_version(list(self.weights.values()))
            return run, *run(stacks)

        run, outputs, records = self.collection.locked(look_up, writes_rows=writes_rows or bool(self.max_norm))
        if not torch.is_grad_enabled():
            return outputs
        # Autograd sees only the tables that were read, so that DDP can tell which were not.
        tables = [feature.table for feature in self.lookups.inputs.features]
        read = sorted({table for table, output in zip(tables, outputs) if output is not None})
        with without_subclass_overrides():
            trains = [one is not None and self.weights[table].requires_grad for table, one in zip(tables, outputs)]
        saved = _Saved(run, records, read, fixed_id, self.lookups.agreements)
        return attach(
            outputs, trains, [self.weights[table] for table in read], functools.partial(self._backward, saved)
        )

    # Backward

    def _backward(self, saved: "_Saved", gradients: Sequence[Tensor | None], needs: Sequence[Need]) -> list[Any]:
        trained = {table: need for table, need in zip(saved.read, needs) if need}
        by_table = self.collection.locked(lambda: self._gradients(saved, gradients, trained))
        results: list[Any] = [by_table.get(table) for table in saved.read]
        if not torch.is_grad_enabled():
            return results
        # With create_graph=True the result is dense. It is linear in `gradients`, so its own gradient is a lookup.
        given = [number for number, one in enumerate(gradients) if one is not None]

        def transposed(cotangents: Sequence[Tensor | None], _: Sequence[Need]) -> list[Tensor | None]:
            weights = {
                number: torch.zeros(one.shape, dtype=one.dtype, device=one.device)
                for number, one in self.weights.items()
            }
            weights.update(
                (table, plain(one, "backward")) for table, one in zip(saved.read, cotangents) if one is not None
            )
            if saved.fixed_id is not None:
                weights = {
                    n: one.index_fill(0, torch.tensor([saved.fixed_id], device=one.device), 0)
                    for n, one in weights.items()
                }
            other = Lookup(self.collection, weights, self.lookups)
            outputs = other._differentiable(lambda: (other.stacks(), saved.run), saved.fixed_id)
            return [outputs[number] for number in given]

        sources: list[Any] = [gradients[number] for number in given]
        trains = any(one.requires_grad for one in sources)
        return attach(results, [trains and one is not None for one in results], sources, transposed)

    def _gradients(
        self, saved: "_Saved", gradients: Sequence[Tensor | None], trained: Mapping[int, Need]
    ) -> dict[int, Tensor]:
        """The gradient of the weight of each table in `trained`."""
        receivers = [
            (record, members)
            for record in saved.records
            if (members := {m: table for m, table in enumerate(record.stack.plan.tables) if table in trained})
        ]
        error = None
        try:
            refuse_freed_gradients(self.lookups, gradients)
            for record, members in receivers:
                self._check_backward(record, members)
        except RuntimeError as refusal:
            error = refusal
        self.lookups.agree_before("running backward through", error, forward=saved.agreements)
        by_table = {}
        for record, members in receivers:
            if saved.fixed_id is not None:
                record = record._replace(fixed_id=record.stack.plan.row_map.first_id(min(members)) + saved.fixed_id)
            term = Term(record.contribution(gradients, frozenset(members)))
            for member, number in members.items():
                gradient = TableGradient(TableRows(record.stack, member), (term,))
                by_table[number] = self.for_autograd(number, gradient, trained[number])
        for record in saved.records:
            for member, claim in record.claims.items():
                number = record.stack.plan.tables[member]
                awaits_step = trained.get(number) is Need.ACCUMULATED and bool(self._own_stored(number))
                claim.note_backward(awaits_step=awaits_step, is_last=not _torch_compat.backward_keeps_graph())
                if awaits_step and number in self.evaluating:
                    claim.warn_if_not_learning()
        return by_table

    def _check_backward(self, record: Record, members: Mapping[int, int]) -> None:
        stack = record.stack
        if torch.is_grad_enabled() and (
            stack.plan.quantization or stack.exchange.shards > 1 or not isinstance(stack, RowStack)
        ):
            raise RuntimeError(
                "create_graph=True cannot differentiate the gradient of a table that is sharded, quantized or on "
                "SparseCore. Take the gradient of the activations instead."
            )
        for member in members.keys() & record.claims.keys():
            record.claims[member].check()

    def for_autograd(self, number: int, gradient: TableGradient, need: Need) -> Tensor:
        """A row gradient for a stored table's weight, and a dense one for any other tensor."""
        weight, stack = self.weights[number], gradient.table.stack
        if (ref := table_of(weight)) is None or torch.is_grad_enabled():
            with stack.runtime.tracing():
                return gradient.dense().to(weight.dtype)
        table = ref.stored_table
        if table.hidden_gradient is not None and table.is_sparse:  # A step that raised has left it.
            table.show_gradient()
        if need is Need.ACCUMULATED and not table.is_sparse and weight is table.parameter:
            table.notice_zeroing()
            table.expect_step(gradient.terms[-1])
        return RowTensor.of(table, gradient, stack.plan.dtype)


@dataclasses.dataclass
class _Saved:
    """What the backward of a lookup needs."""

    run: Run
    records: list[Record]
    read: list[int]  # the numbers of the tables that were read
    fixed_id: int | None
    agreements: int  # It names the lookup among ranks.


def refuse_freed_gradients(lookups: Lookups, gradients: Sequence[Tensor | None]) -> None:
    for feature, gradient in zip(lookups.inputs.features, gradients):
        if gradient is not None and _torch_compat.is_freed(gradient):
            raise RuntimeError(
                f"{feature.subject}: its gradient of shape {list(gradient.shape)} has lost its memory, as after "
                "untyped_storage().resize_(0). Free it only after the table has received it."
            )
