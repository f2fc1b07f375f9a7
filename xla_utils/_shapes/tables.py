"""Lookups in tables that have kernels of their own, which a trace could not follow."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils import _pytree as pytree

from xla_utils._shapes.padded import Padded, align, pending_checks, refuse, rows_of

_Forward = TypeVar("_Forward", bound=Callable[..., Any])


def table_lookup(forward: _Forward) -> _Forward:
    """Make `shape_checked` run a module's `forward` as one operator, and hand it ordinary tensors.

    Where those are padded, `forward` also gets `live`: a mask that broadcasts against the ids, and is false for
    the padding. It must not read or step a row for those entries.
    """

    @functools.wraps(forward)
    def call(table: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if pending_checks.get() is None:
            return forward(table, *args, **kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))

        def run(operands: list[Any], **live: torch.Tensor) -> Any:
            args, kwargs = pytree.tree_unflatten(operands, structure)
            token = pending_checks.set(None)
            try:
                return forward(table, *args, **kwargs, **live)
            finally:
                pending_checks.reset(token)

        if any(isinstance(leaf, Padded) and leaf.rows.device.type == "xla" for leaf in leaves):
            return _run_padded(table, leaves, run)
        # Any other device can be asked for the true size without a compile.
        return run([leaf.rows[: int(leaf.count)] if isinstance(leaf, Padded) else leaf for leaf in leaves])

    return cast(_Forward, call)


def _run_padded(table: nn.Module, leaves: list[Any], run: Callable[..., torch.Tensor]) -> Padded:
    """Padding repeats a true row of each argument, so it passes the table's checks of ids and weights."""
    name, tensors = type(table).__name__, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not isinstance(table, nn.Embedding | nn.EmbeddingBag):
        refuse(name, "on device ids whose number depends on data (look up all of them, then select)")
    if isinstance(table, nn.EmbeddingBag) and any(rows_of(tensor).dim() != 2 for tensor in tensors):
        refuse(name, "with offsets, on ids whose number depends on data (pass a matrix of bags)")
    aligned = align(name, tensors)
    rows = (operand.repeating() for operand in aligned)
    operands = [next(rows) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return aligned[0].with_rows(run(operands, live=aligned[0].live()))
