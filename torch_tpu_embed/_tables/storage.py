"""Changes where a stored table's rows are, and keeps its Parameter the same object while they move."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._config import TABLE_DTYPES
from torch_tpu_embed._core.locking import CHANGE, LOAD
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.table_gradient import TableGradient
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._rules import WEIGHT, Formula, Rule
from torch_tpu_embed._runtime import Runtime, outside_inference_mode, runtime_of
from torch_tpu_embed._tables.autograd import register_lasting_hook
from torch_tpu_embed._tables.collection import TableCollection, TableRef
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.weight import FieldCell, TableTensor, table_of, table_of_parameter
from torch_tpu_embed._tensors import gradient as row_tensors
from torch_tpu_embed._tensors.gradient import Constant, RowCell, RowTensor, rows_in
from torch_tpu_embed._tensors.wrapper import Wrapper, plain, without_functional_wrapper
from torch_tpu_embed._torch_compat import without_subclass_overrides

_CONVERTED = "_is_converted_table"  # marks the tensor that `nn.Module.to` is about to assign to `.data`


# The Parameter


@outside_inference_mode
def make_parameter(ref: TableRef, parameter: nn.Parameter | None = None) -> nn.Parameter:
    """Gives a stored table a new Parameter, or turns `parameter` into it, so that whatever holds that stays tied."""
    table, tensor = ref.stored_table, TableTensor.over(FieldCell.of(ref, WEIGHT))
    if parameter is None:
        parameter = _torch_compat.as_parameter(tensor, table.config.trainable)
    else:
        _point(parameter, tensor)
    table.set_parameter(parameter)
    table.rows.stack.runtime.exempt_from_replication(_differs_by_replica)
    if table.gradient_hook:
        table.gradient_hook.remove()
    if table.rows.is_on_several_ranks or not isinstance(table.rows.stack, RowStack):
        table.gradient_hook = register_lasting_hook(parameter, functools.partial(_reduce_dense_gradient, table))
    return parameter


def _differs_by_replica(tensor: Tensor) -> bool:
    return isinstance(tensor, RowTensor) or (isinstance(tensor, TableTensor) and tensor.cell.is_sharded)


def _point(parameter: Any, tensor: TableTensor) -> None:
    with without_subclass_overrides():
        if type(parameter) is TableTensor and parameter.device.type == tensor.device.type:
            parameter.point_at(tensor)
            return
        cell, requires_grad = tensor.cell, parameter.requires_grad
        tensor.cell, tensor.views = getattr(parameter, "cell", None), ()  # type: ignore[assignment]
        _torch_compat.swap_contents(parameter, tensor.requires_grad_(requires_grad))
        parameter.cell, parameter.views, parameter.has_memory = cell, (), tensor.has_memory
        _torch_compat.as_parameter(parameter, requires_grad)
        if requires_grad and not tensor.is_inference():  # Only graphs and wrappers from before still refer to this.
            tensor.register_hook(functools.partial(_refuse_old_graph, cell.table.name))  # type: ignore[attr-defined]


def _refuse_old_graph(name: str, gradient: Tensor | None) -> None:
    raise RuntimeError(
        f"Table {name!r} was converted or moved after this forward, so its gradient would be lost. Repeat the forward. "
        "Convert and move a model before you wrap it."
    )


def _reduce_dense_gradient(table: StoredTable, gradient: Tensor | None) -> Tensor | None:
    """Each rank's loss gives its own dense gradient, and DDP does not average those of a table."""
    if gradient is None or rows_in(gradient := without_functional_wrapper(gradient)):
        return gradient
    rows = table.rows
    rows.stack.check_whole_gradient(table.name)
    if rows.stack.exchange.gradient_scale == 1:
        raise RuntimeError(
            f"A dense gradient reached the sharded table {table.name!r}, which gradient_reduction='sum' cannot take. "
            "Look up the rows that the loss needs, or use 'mean'."
        )
    table.agree_before("averaging a dense gradient of")
    table.warn_of_dense_step(f"{table.densifying_op}()")
    with rows.stack.runtime.tracing():
        mean = TableGradient.mean_over_ranks(rows, plain(gradient, "backward").to_dense())
    return RowTensor.of(table, mean, gradient.dtype)


def _leave(table: StoredTable, rows: TableRows, names: Sequence[str]) -> None:
    """Leaves the tensors that were taken from some fields with their values in `rows`."""
    for cell in [table.cells.get(name) for name in names]:
        if cell is not None:
            cell.keep_old_values(rows)


# Moves


@outside_inference_mode
def convert_tables(collection: TableCollection, convert: Callable[[Tensor], Tensor]) -> None:
    """Takes the stored tables to where `nn.Module.to`'s function `convert` would take a tensor like them."""
    key_maps = collection.lookups.key_maps
    if key_maps and collection.device.type == "cpu" and _is_shared(convert(torch.empty(0, device="cpu"))):
        raise RuntimeError(
            f"The tables {_checks.show([one.name for one in key_maps.values()])} have vocabularies, which cannot be in "
            "shared memory: each process would give the same rows to other keys. Use keys=Hashed(), or a process_group."
        )
    stacks = collection.table_set.stacks
    probes = [convert(torch.empty(0, dtype=stack.plan.dtype, device=stack.device)) for stack in stacks]
    if any((probe.device, probe.dtype) != (stack.device, stack.plan.dtype) for probe, stack in zip(probes, stacks)):
        move(collection, runtime_of(probes[0].device), [probe.dtype for probe in probes])
    elif probes and _is_shared(probes[0]):
        for stack in stacks:
            for tensor in stack.store.tensors():
                tensor.share_memory_()


def _is_shared(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()


def move(collection: TableCollection, runtime: Runtime, dtypes: Sequence[torch.dtype] | None = None) -> None:
    """The gradients move too. `dtypes` are by stored stack."""
    table_set, tables = collection.table_set, collection.stored_tables
    plans = [stack.plan for stack in table_set.stacks]
    plans = [dataclasses.replace(plan, dtype=dtype) for plan, dtype in zip(plans, dtypes)] if dtypes else plans
    if refused := {plan.dtype for plan in plans}.difference(TABLE_DTYPES):
        raise ValueError(
            f"A table that has a rule or is sparse must be either float32 or bfloat16, not {refused.pop()}. To serve "
            "it in another dtype, use torch_tpu_embed.unconvert."
        )
    if collection.placement.backend == "sparsecore" and any(table.has_gradient for table in tables.values()):
        raise RuntimeError("The tables have gradients. Call step() or zero_grad() before moving them.")
    collection.lookups.raise_device_errors()
    for table in tables.values():
        table.land_writes()
    before = {name: (table.rows, table.gradient() if runtime.holds_values else None) for name, table in tables.items()}
    table_set.move(collection.placement.on(runtime), plans, lambda name, rows: tables[name].fill(rows))
    collection.lock.move_to(runtime.device)
    for ref in (TableRef(collection, number) for number in range(len(collection.tables))):
        if ref.is_stored:
            _follow_move(ref, *before[ref.table.name])


def _follow_move(ref: TableRef, old_rows: TableRows, gradient: TableGradient | None) -> None:
    table = ref.stored_table
    _leave(table, old_rows, list(table.cells))
    table.config = dataclasses.replace(table.config, dtype=table.rows.stack.plan.dtype)
    table.is_unshared_copy = False
    table.set_gradient(None)
    if table.parameter is not None:
        make_parameter(ref, table.parameter)
    if gradient and old_rows.stack.runtime.holds_values:
        with old_rows.stack.runtime.tracing():
            table.set_gradient(gradient.moved_to(table.rows))
    if table.rows.stack.runtime.holds_values:
        table.release_initializer()
    else:
        table.rate.restore_steps(None)  # The slots that it counted for are gone.


# The rule of a sparse table


@outside_inference_mode
def borrow_rule(ref: TableRef, rule: Rule, *, keeps_slots: bool = False, is_plain: bool = False) -> None:
    """Lays a sparse table out for `rule`. The optimizer that had its slots keeps them, unless it `keeps_slots`.

    A table that `is_plain` is one ordinary tensor on any device, which suits an optimizer that steps every row.
    """
    table = ref.stored_table
    old = table.rows
    plan = dataclasses.replace(old.stack.plan, formula=None if is_plain else Formula.of(rule))
    if keeps_slots and plan.formula and old.stack.plan.formula:
        table.table_set.replace_formula(table.stack_number, plan)
    else:
        table.land_writes()
        table.table_set.replace_stack(table.stack_number, plan, [WEIGHT])
        _leave(table, old, [name for name in table.cells if name != WEIGHT])
        table.rate.restore_steps(None)
        table.has_unclaimed_slots = False
    table.config = dataclasses.replace(table.config, optimizer=rule)


# Assignment


@outside_inference_mode
@CHANGE.method(lambda ref: [ref.table.lock])
def assign(ref: TableRef, values: Tensor, parameter: nn.Parameter) -> None:
    """Makes `parameter` the table's, with `values`, whose memory it shares on one CPU.

    As in torch, tensors that were taken from the table earlier keep the old values, so that they can be assigned back.
    """
    table, (collection, _) = ref.stored_table, ref
    is_converted = getattr(values, _CONVERTED, False)
    values = plain(values, "assign").detach() if isinstance(values, Tensor) else values
    is_resized = isinstance(values, Tensor) and values.ndim == 2 and values.numel() > 0 and values.shape != table.shape
    is_resized = is_resized and collection.can_resize
    if not (is_converted and values.is_meta):
        table.check(WEIGHT, values, tuple(values.shape) if is_resized else None)
    stack = table.rows.stack
    device = values.device if is_converted or stack.device.type == "meta" else stack.device
    dtype = (
        values.dtype if is_converted or (collection.is_drop_in and values.dtype in TABLE_DTYPES) else stack.plan.dtype
    )
    if (device, dtype) != (stack.device, stack.plan.dtype):
        dtypes = [dtype if one is stack else one.plan.dtype for one in collection.table_set.stacks]
        move(collection, runtime_of(device), dtypes)
    if parameter is not table.parameter or is_resized:
        table.drop_gradient()
    _renew(ref, values.shape if is_resized else None, is_same_parameter=parameter is table.parameter)
    if not table.rows.adopt(WEIGHT, values):
        if (view := table.rows.view(WEIGHT)) is not None:
            table.rows.adopt(WEIGHT, torch.empty_like(view))
        table.rows.write_all({WEIGHT: values})
    elif table.rows.stack.runtime.holds_values:
        with table.rows.writing(range(table.shape[0])):
            pass
    table.note_load([WEIGHT])
    make_parameter(ref, parameter)


def _renew(ref: TableRef, shape: Sequence[int] | None, *, is_same_parameter: bool) -> None:
    """Gives the table a new stack if it changes its shape, or if a tensor still needs the old weights."""
    table = ref.stored_table
    old, earlier = table.rows, weakref.ref(FieldCell.of(ref, WEIGHT))
    table.cells.pop(WEIGHT, None)
    if is_same_parameter:
        make_parameter(ref, table.parameter)
    if shape is not None:
        keep = [name for name in old.fields if name != WEIGHT and shape[1] == table.shape[1]]
        ref.collection.resize(*shape)
        table.table_set.replace_stack(0, ref.collection.plans[0], keep)
        _leave(table, old, list(table.cells))
    elif earlier() is not None:
        table.table_set.replace_stack(table.stack_number, old.stack.plan, list(old.fields))
    if cell := earlier():
        cell.keep_old_values(old)


@Wrapper.implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(tensor: Any, values: Any) -> Any:
    if not isinstance(tensor, Wrapper) or not isinstance(values, Tensor):
        return NotImplemented
    if (ref := table_of_parameter(tensor)) is None:
        cell: Any = tensor.cell
        row_tensors.assign_data(tensor, values, cell.owner if isinstance(cell, RowCell) else cell.table)
    elif table_of(values) != ref:
        assign(ref, values, tensor)  # type: ignore[arg-type]
    return None


@Wrapper.implements(Tensor.grad.__get__)  # type: ignore[union-attr]
def _get_gradient(tensor: Tensor) -> Any:
    """A row optimizer steps under `no_grad`. A gradient that is hidden outside that was left by a step that raised."""
    table = getattr(getattr(tensor, "cell", None), "table", None)
    if table is not None and table.hidden_gradient is not None and table.is_sparse and torch.is_grad_enabled():
        table.show_gradient()
    return NotImplemented


@Wrapper.implements(Tensor.grad.__set__)  # type: ignore[union-attr]
def _set_gradient(tensor: Tensor, gradient: Any) -> Any:
    if type(gradient) is Constant and table_of_parameter(tensor):
        gradient.__class__ = RowTensor  # type: ignore[assignment]
    return NotImplemented


@Wrapper.implements(_torch_compat.can_assign_data)
def _can_set_data(tensor: Tensor, values: Tensor) -> Any:
    """It makes a table follow `nn.Module.to`, and stay tied, in any kind of module."""
    if table_of_parameter(tensor) is None:
        return NotImplemented
    if values is not tensor:
        setattr(values, _CONVERTED, True)
    return True


@Wrapper.implements(Tensor.copy_)
def _load(tensor: Tensor, values: Any, non_blocking: bool = False) -> Any:
    """`load_state_dict`'s op. It streams host values to the table, and marks one that it leaves half written."""
    ref = table_of(tensor)
    if ref is None or not isinstance(values, Tensor) or values.shape != tensor.shape or values.layout != torch.strided:
        return NotImplemented
    if torch.is_grad_enabled() and (tensor.requires_grad or values.requires_grad):
        return NotImplemented
    if tensor.is_meta or values.is_meta:
        return NotImplemented
    if runtime_of(values.device).is_lazy and not ref.table.lock.partly_loaded:  # One write in the graph will do.
        return NotImplemented
    ref.stored_table.written_by_ops += 1
    LOAD.run([ref.table.lock], ref.stored_table.load_weight, plain(values, "copy_").detach())
    return tensor
