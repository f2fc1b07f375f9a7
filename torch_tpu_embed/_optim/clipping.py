"""`clip_grad_norm_`: clips dense and row gradients together, with one pass over each stack."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_tpu_embed import _checks
from torch_tpu_embed._core.locking import LOOKUP
from torch_tpu_embed._core.stack import Contribution
from torch_tpu_embed._core.table_gradient import TableGradient, Term, contributions_of
from torch_tpu_embed._tables.step import by_stack
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.weight import stored_tables_in, table_of_parameter
from torch_tpu_embed._tensors import dtensors
from torch_tpu_embed._tensors.gradient import rows_in, set_rows
from torch_tpu_embed._torch_compat import never_compiled


@never_compiled
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scales the dense and the row gradients of `module` to a joint 2-norm of at most `max_norm`.

    It gives the result of torch's function, and is faster for tables that share a stack. With a process group every
    rank must call it, after the dense gradients have been reduced.

    Args:
        module: The model.
        max_norm: The largest norm to leave. `math.inf` only measures.

    Returns:
        The norm before scaling, as a scalar tensor.

    Example:
        >>> table = te.Embedding(10, 4, optimizer=te.SGD(0.1))
        >>> table(torch.tensor([3, 3])).sum().backward()
        >>> te.clip_grad_norm_(table, max_norm=1.0)
        tensor(4.)
    """
    max_norm = checked_norm("max_norm", max_norm)
    return LOOKUP.run(list({ref.table.lock for ref in stored_tables_in(module)}), clip, module, max_norm)


def checked_norm(name: str, norm: float) -> float:
    if norm != math.inf and _checks.finite(name, norm) < 0:
        raise ValueError(f"{name} must be >= 0. Received: {norm}")
    return float(norm)


@torch.no_grad()
def clip(module: nn.Module, max_norm: float) -> Tensor:
    """Call it under the tables' locks."""
    by_row: dict[StoredTable, Tensor] = {}
    dense = []
    for parameter in module.parameters():
        ref, gradient = table_of_parameter(parameter), parameter.grad
        if gradient is None or (ref and not ref.stored_table.is_sparse and not parameter.requires_grad):
            continue
        rows = rows_in(gradient)
        if not (ref and rows and rows.can_step and rows.table.has_layout_of(ref.stored_table.rows)):
            dense.append(gradient)
        elif rows.terms:
            by_row[ref.stored_table] = gradient
    return _scale_together(by_row, dense, max_norm)


def _scale_together(by_row: dict[StoredTable, Tensor], dense: Sequence[Tensor], max_norm: float) -> Tensor:
    merges, squares = [], dtensors.reduced([_squared_norm(gradient) for gradient in dense])
    for tables in by_stack(by_row).values():
        tables[0].agree_before("clipping the gradient of")
        stack = tables[0].rows.stack
        with stack.runtime.tracing():
            merged = stack.merge(contributions_of(filter(None, (rows_in(by_row[table]) for table in tables))))
            squares.append(stack.squared_norm(merged))
        merges.append((stack, tables, merged))
    if not squares:
        return torch.tensor(0.0, dtype=torch.float32)
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for stack, tables, merged in merges:
        members = frozenset(table.member for table in tables)
        terms = tuple(Term(Contribution(stack.scaled(gradient, factor), members)) for gradient in merged)
        for table in tables:
            set_rows(by_row[table], TableGradient(table.rows, terms))
    for gradient in dense:
        dtensors.local_part(gradient).mul_(factor.to(gradient.device))
    return norm


def _squared_norm(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return values.abs().float().square().sum()
