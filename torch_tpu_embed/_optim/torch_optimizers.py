"""What a torch optimizer does with the stored tables among its parameters.

It skips a table that has a rule. It steps a sparse one by rows if it can, and otherwise through torch's ops.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_tpu_embed import _rules, _torch_compat
from torch_tpu_embed._core.locking import WRITE
from torch_tpu_embed._core.table_gradient import TableGradient
from torch_tpu_embed._optim import sparse_state
from torch_tpu_embed._optim.row_optimizers import Group, RowOptimizer, row_optimizer
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.rate import StepRate
from torch_tpu_embed._tables.step import Step, begin_step
from torch_tpu_embed._tables.storage import borrow_rule
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tensors.wrapper import Wrapper
from torch_tpu_embed._torch_compat import never_compiled, not_compiled_inside, without_subclass_overrides

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class RuleOptimizer(Optimizer):
    """An optimizer that applies tables' rules itself, and so is left alone."""


_ByRow = tuple[TableRef, Group, RowOptimizer]


class _RunningStep:
    """What `_after_step` has to undo and to finish."""

    def __init__(self) -> None:
        self.hidden: list[StoredTable] = []
        self.by_row: list[_ByRow] = []
        # The sparse tables that torch's ops may write, each with its counts of such writes and of steps by row
        self.dense: list[tuple[TableRef, int, int | None]] = []
        self.written: weakref.WeakSet[StoredTable] = weakref.WeakSet()  # those that they did write in some step

    def hide_gradient(self, table: StoredTable) -> None:
        """torch's optimizers skip a parameter whose `.grad` is None."""
        with without_subclass_overrides():
            table.hidden_gradient, table.parameter.grad = table.parameter.grad, None
        self.hidden.append(table)

    def show_gradients(self) -> None:
        while self.hidden:
            self.hidden.pop().show_gradient()


_running: "weakref.WeakKeyDictionary[Optimizer, _RunningStep]" = weakref.WeakKeyDictionary()


@not_compiled_inside
def _on_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, RuleOptimizer):
        _watch(optimizer)


@never_compiled
def _watch(optimizer: Optimizer) -> None:
    if sparse_state.note_use(optimizer):
        _torch_compat.run_around_step(optimizer, _before_step, _after_step)


@never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """It runs after the user's hooks. If there is a closure, the gradients come from that."""
    running = _running.get(optimizer) or _running.setdefault(optimizer, _RunningStep())
    running.show_gradients()  # The last step may have raised.
    running.by_row, running.dense = [], []
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _followed_by_tables(optimizer, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _followed_by_tables(optimizer, args[1]), *args[2:]), kwargs
    _take_tables(optimizer)
    return None


def _followed_by_tables(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        _running[optimizer].show_gradients()
        loss = closure(*args, **kwargs)
        _take_tables(optimizer)
        return loss

    return call


@torch.no_grad()
def _take_tables(optimizer: Optimizer) -> None:
    """Checks all tables before the optimizer changes anything, and hides from it those that it must not step."""
    running, hidden, by_row, dense = _running[optimizer], [], [], []
    for ref, group in sparse_state.tables_of(optimizer):
        table = ref.stored_table
        if not table.is_sparse:
            sparse_state.forget_state(optimizer, table)
        with without_subclass_overrides():
            if table.parameter.grad is None:
                continue
        if not table.is_sparse:
            _require_own_optimizer(optimizer, table)
        elif kind := row_optimizer(optimizer, group):
            _check_row_step(optimizer, ref, kind)
            by_row.append((ref, group, kind))
        else:
            _prepare_dense_step(optimizer, ref)
            dense.append((ref, table.written_by_ops, table.rate.steps))
            continue
        hidden.append(table)
    begin_step(ref.stored_table for ref, _, _ in by_row)
    running.by_row, running.dense = by_row, dense
    for table in hidden:
        running.hide_gradient(table)


@never_compiled
@torch.no_grad()
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    running = _running[optimizer]
    running.show_gradients()
    (by_row, dense), (running.by_row, running.dense) = (running.by_row, running.dense), ([], [])
    if by_row:
        WRITE.run([ref.table.lock for ref, _, _ in by_row], _step_by_row, optimizer, by_row)
    for ref, writes, row_steps in dense:
        table = ref.stored_table
        if table.written_by_ops != writes and table.rate.steps == row_steps:  # A wrapper leaves it to an inner one.
            running.written.add(table)
            _note_dense_step(optimizer, ref)


def _require_own_optimizer(optimizer: Optimizer, table: StoredTable) -> None:
    if not table.optimizers and table.has_gradient:
        raise RuntimeError(
            f"{type(optimizer).__name__} cannot step table {table.name!r}, whose rule no optimizer applies. Create "
            "torch_tpu_embed.EmbeddingOptimizer(model, dense=...) and call its step(); or give the table sparse=True "
            "in place of a rule; or freeze it with requires_grad_(False)."
        )


# Steps by row


def _check_row_step(optimizer: Optimizer, ref: TableRef, kind: RowOptimizer) -> None:
    table = ref.stored_table
    ref.collection.lookups.raise_device_errors(of_earlier_steps=True)
    ref.collection.placement.check_replicas()
    if table.lock.device_lock:
        table.lock.device_lock.claim()
    if not kind.takes_dense_gradients and table.has_dense_gradient:
        raise RuntimeError(
            f"{type(optimizer).__name__} steps only the rows of the batch, but {table.cause_of_dense_step} has given "
            f"table {table.name!r} a gradient of all rows. Look up the rows that you need instead, or use Adam."
        )


def _step_by_row(optimizer: Optimizer, tables: Sequence[_ByRow]) -> None:
    """The gradients stay."""
    gradients, rates = {}, {}
    for ref, group, kind in tables:
        table, rule = ref.stored_table, kind.rule(group)
        sparse_state.link(optimizer, ref, kind, rule)
        if (gradient := table.gradient()) and gradient.terms:
            gradients[table] = _negated(gradient) if group.get("maximize") else gradient
            rates[table] = StepRate(float(group["lr"]), kind.rate(group, rule, (table.rate.steps or 0) + 1))
    Step(gradients, rates).apply()
    for ref, group, kind in tables:
        table = ref.stored_table
        table.rate.group["lr"] = float(group["lr"])
        table.rate.note_step(table.rate.group["lr"])
        if kind.slots:
            sparse_state.note_steps(optimizer.state[table.parameter], kind, table.rate.steps or 0)
        ref.collection.lookups.device_checks.note_step()


def _negated(gradient: TableGradient) -> TableGradient:
    with gradient.table.stack.runtime.tracing():
        return gradient.scaled(torch.tensor(-1, dtype=torch.float32, device="cpu"), identity=_negated)


# Steps through torch's ops


def _prepare_dense_step(optimizer: Optimizer, ref: TableRef) -> None:
    table = ref.stored_table
    ref.collection.placement.check_replicas()
    if table.rows.is_on_several_ranks:
        raise RuntimeError(
            f"{type(optimizer).__name__} with these options needs every row of table {table.name!r}, which it cannot "
            f"have over a process group. {_advice(optimizer)}"
        )
    state = optimizer.state.get(table.parameter, {})  # Beside stock's sparse gradients, SGD's momentum is sparse too.
    state.update({key: entry.to_dense() for key, entry in state.items() if type(entry) is Tensor and entry.is_sparse})
    if table in _running[optimizer].written:
        table.parameter.grad = _ordinary(table.parameter.grad)


def _advice(optimizer: Optimizer) -> str:
    name = type(optimizer).__name__.lower()
    rule = "Adam" if "adam" in name else "SGD" if "sgd" in name else "Adagrad"
    return (
        f"To step only the rows of the batch, give the table the nearest rule, torch_tpu_embed.{rule}. Or give it to "
        "torch.optim's own SparseAdam, or to its SGD or Adagrad with no momentum and no weight_decay."
    )


def _ordinary(value: Any) -> Any:
    """A wrapper's values, in a tensor on which ops run at torch's own speed."""
    return value.cell.read("step", to_write=True) if isinstance(value, Wrapper) and not value.views else value


def _note_dense_step(optimizer: Optimizer, ref: TableRef) -> None:
    """Makes the next such step cost what it costs in torch."""
    table = ref.stored_table
    state = optimizer.state.get(table.parameter, {})
    state.update({key: _ordinary(entry) for key, entry in state.items()})
    is_packed = table.rows.view(WEIGHT) is None and not ref.collection.placement.is_distributed
    if (is_packed or len(table.rows.fields) > 1) and table.rows.stack.runtime.may_sync():
        WRITE.run([table.lock], functools.partial(borrow_rule, ref, _rules.SGD(), is_plain=is_packed))
    ref.collection.lookups.device_checks.note_step()
    table.warn_of_dense_step(type(optimizer).__name__, _advice(optimizer))


@functools.cache
def install() -> None:
    """torch has a global hook for steps. It has none for making or loading an optimizer, so those are wrapped."""
    register_optimizer_step_pre_hook(_on_any_step)
    add_param_group, set_state = Optimizer.add_param_group, Optimizer.__setstate__

    @functools.wraps(add_param_group)
    def add_and_note(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        if _is_ordinary(optimizer) and sparse_state.note_use(optimizer):
            sparse_state.prepare_slots(optimizer, optimizer.param_groups[-1])

    @functools.wraps(set_state)
    def set_and_note(optimizer: Optimizer, state: dict[str, Any]) -> None:
        set_state(optimizer, state)
        if _is_ordinary(optimizer):
            sparse_state.note_use(optimizer)

    Optimizer.add_param_group, Optimizer.__setstate__ = never_compiled(add_and_note), set_and_note  # type: ignore[method-assign, assignment]


def _is_ordinary(optimizer: Optimizer) -> bool:
    """A trainer's wrapper, like an `EmbeddingOptimizer`, has no groups of its own."""
    return "param_groups" in vars(optimizer)
