"""Rules for `gather` and the `scatter` family, whose index names one element at a time, along any dimension."""

import operator

import torch

from xla_utils._shapes import selection
from xla_utils._shapes.padded import Check, Padded, ShapeMismatchError, as_padded, defer, refuse, rows_of
from xla_utils._shapes.rules import BY_ELEMENT, Call, Rule


def _gather(call: Call) -> torch.Tensor:
    index, rows, _ = _operands(call)
    result = call.run(rows, index=index.rows)
    return _like(call.arguments["index"], result)


def _scatter(call: Call) -> torch.Tensor:
    """The index's padding writes to a spare slice at the end of the dimension."""
    index, rows, dim = _operands(call)
    changes = {"index": index.filled(rows.size(dim))}
    if "src" in call.arguments:
        source = _rows_for(call, index, call.arguments["src"])[: len(index.rows)]
        changes["src"] = index.with_rows(source).filled(1)
    spare = rows.new_ones(*rows.shape[:dim], 1, *rows.shape[dim + 1 :])
    result = call.run(torch.cat([rows, spare], dim), **changes)
    return _like(call.input, result.narrow(dim, 0, rows.size(dim)))


def _operands(call: Call) -> tuple[Padded, torch.Tensor, int]:
    """The checked index, the rows that it indexes, and the dimension."""
    index, (dim,) = call.arguments["index"], call.dims() or [0]
    if any(isinstance(value, torch.Tensor) and not rows_of(value).dim() for value in call.arguments.values()):
        refuse(call.name, "with an operand of rank 0")
    target, padded = as_padded(call.input), as_padded(index)
    rows = _rows_for(call, padded, target) if dim else target.filled(1)
    checked = selection.checked_index(padded, rows.size(dim) if dim else target.count, rows, False)
    return padded.with_rows(checked.long()), rows, dim


def _rows_for(call: Call, index: Padded, operand: torch.Tensor) -> torch.Tensor:
    """An operand with a row for each of the index, padding included. As in PyTorch, it may have more."""

    def error(needed: int, given: int) -> Exception:
        return ShapeMismatchError(
            f"the operands of {call.name} have different sizes: its index has {needed} rows, and another only {given}"
        )

    padded = as_padded(operand)
    if padded.count is not index.count:
        defer(Check([index.count, padded.count], error, operator.le))
    rows, missing = padded.filled(1), len(index.rows) - len(padded.rows)
    return torch.cat([rows, rows.new_ones(missing, *rows.shape[1:])]) if missing > 0 else rows


def _like(operand: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    rows = rows[: len(rows_of(operand))]
    return operand.with_rows(rows) if isinstance(operand, Padded) else rows


RULES: dict[str, Rule] = {**dict.fromkeys(BY_ELEMENT, _scatter), "gather": _gather}
