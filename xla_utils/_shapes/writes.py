"""Writing padded values into a tensor, through a mask or through indices."""

import operator
from typing import Any

import torch

from xla_utils._lowerings import indexing
from xla_utils._shapes import selection
from xla_utils._shapes.padded import (
    Check,
    Padded,
    ShapeMismatchError,
    align,
    as_padded,
    defer,
    overwrite,
    refuse,
    rows_of,
)
from xla_utils._shapes.rules import Call, Rule, elementwise


def assign_through_mask(target: torch.Tensor, key: Any, value: Any) -> None:
    """`target[mask] = value`, where numbers and slices may follow the mask."""
    mask, *rest = key if isinstance(key, tuple) else (key,)
    is_basic = all(type(entry) in (int, slice) or entry is ... for entry in rest)
    if not selection.is_mask(mask) or not is_basic or (rest and isinstance(target, Padded)):
        refuse("__setitem__", "with a mask, unless it comes first and only numbers and slices follow")
    if rest:
        target = target[(*[slice(None)] * rows_of(mask).dim(), *rest)]
    if isinstance(target, Padded) or isinstance(mask, Padded):
        old, keep = align("mask indexing", [target, mask])
        rows, flags = old.rows, keep.filled(False)
    else:
        rows, flags = target, mask.to(target.device)
    if flags.shape != rows.shape[: flags.dim()]:
        raise IndexError(f"a mask of shape {list(flags.shape)} cannot index a tensor of {list(rows.shape)}")
    tail = rows.shape[flags.dim() :]
    values = _spread_out(value, flags, tail, rows)
    result = torch.where(flags.reshape(*flags.shape, *[1] * len(tail)), values, rows)
    overwrite(
        "__setitem__", target if isinstance(target, Padded) else target[: len(rows)], result[: len(rows_of(target))]
    )


def _spread_out(value: Any, flags: torch.Tensor, tail: torch.Size, like: torch.Tensor) -> torch.Tensor:
    """`value`, with a row of it at each true flag."""
    if not isinstance(value, torch.Tensor):
        return torch.as_tensor(value, dtype=like.dtype, device=like.device).expand(like.shape)
    while not isinstance(value, Padded) and value.dim() > len(tail) + 1 and len(value) == 1:
        value = value[0]
    rows = rows_of(value)
    if not isinstance(value, Padded) and (rows.dim() <= len(tail) or len(rows) == 1):
        return rows.to(like).expand(1, *tail)[0]
    if rows.dim() != len(tail) + 1:
        refuse("__setitem__", "when broadcasting moves a size that depends on data from the first dimension")
    taken = flags.reshape(-1).to(torch.int32)
    source, _ = align("__setitem__", [value, Padded.of(as_padded(value).rows, taken.sum(0, dtype=torch.int32))])
    order = (taken.cumsum(0, dtype=torch.int32) - 1).clamp(0, len(source.rows) - 1)
    return source.rows.to(like).index_select(0, order).expand(-1, *tail).reshape(like.shape)


def masked_scatter(input: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Any of the three may be padded. `source` needs at least as many elements as the mask selects."""

    def error(needed: int, given: int) -> Exception:
        return ShapeMismatchError(f"the mask of masked_scatter selects {needed} elements, but its source has {given}")

    dtypes = [rows_of(tensor).dtype for tensor in (input, mask, source)]
    if dtypes[1:] != [torch.bool, dtypes[0]]:
        raise RuntimeError(f"masked_scatter needs a bool mask and a source of its input's dtype, got {dtypes}")
    if isinstance(input, Padded) or isinstance(mask, Padded):
        input, mask = elementwise("masked_scatter", torch.broadcast_tensors, (input, mask), {})
    else:
        input, mask = torch.broadcast_tensors(input, mask)
    flags = mask.filled(False) if isinstance(mask, Padded) else mask
    # In inference mode, torch-xla can make no view of a tensor from before it; hence the copy.
    values = selection.flatten(source if isinstance(source, Padded) else source.clone())
    defer(Check([flags.sum(dtype=torch.int32), values.count], error, operator.le))
    rows = indexing.masked_scatter(rows_of(input), flags, values.rows)
    return input.with_rows(rows) if isinstance(input, Padded) else rows


def _with_spare_row(target: torch.Tensor) -> tuple[Padded, torch.Tensor]:
    """The target, and its rows followed by one that padding is written to."""
    padded = as_padded(target)
    spare = padded.rows.new_ones(1, *padded.rows.shape[1:])
    return padded, torch.cat([padded.rows, spare])


def _without_spare_row(target: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    rows = rows[: len(rows_of(target))]
    return target.with_rows(rows) if isinstance(target, Padded) else rows


def _destinations(index: Padded, target: Padded, allow_negative: bool) -> torch.Tensor:
    checked = selection.checked_index(index, target.count, target.rows, allow_negative)
    return index.with_rows(checked).filled(len(target.rows))


def _write_rows(call: Call) -> torch.Tensor:
    """The operators that write row `i` of a source, or a number, where row `i` of an index says."""
    sources = ["source"] if "source" in call.arguments else []
    if not rows_of(call.arguments["index"]).dim():
        refuse(call.name, "with an index of rank 0")
    index, *values = align(call.name, [call.arguments[key] for key in ("index", *sources)])
    target, rows = _with_spare_row(call.input)
    destinations = _destinations(index, target, call.name == "index_fill")
    changes = {key: value.filled(1) for key, value in zip(sources, values)}
    return _without_spare_row(call.input, call.run(rows, index=destinations, **changes))


def _index_put(call: Call) -> torch.Tensor:
    indices, value = call.arguments["indices"], call.arguments["values"]
    if any(index is None or rows_of(index).dim() != 1 or selection.is_mask(index) for index in indices):
        refuse(call.name, "unless its indices come first, and are integers of rank 1")
    target, rows = _with_spare_row(call.input)
    rank = rows.dim() - len(indices) + 1
    if isinstance(value, Padded) and value.rows.dim() != rank:
        refuse(call.name, "when broadcasting moves a size that depends on data from the first dimension")
    has_rows = isinstance(value, Padded) or (value.dim() == rank and len(value) != 1)
    first, *others = align(call.name, [*indices, value] if has_rows else indices)
    values = others.pop().filled(0) if has_rows else value
    columns = [selection.checked_index(index, size, rows, True) for index, size in zip(others, rows.shape[1:])]
    written = call.run(rows, indices=[_destinations(first, target, True), *columns], values=values.to(rows.device))
    return _without_spare_row(call.input, written)


def _copy_into(call: Call) -> torch.Tensor:
    """A trace has no side effects, but for a last copy into each argument that the function changed."""
    target, source = call.input, call.arguments["src"]
    if not isinstance(target, Padded):
        return overwrite(call.name, target, align(call.name, [source, target])[0].rows[: len(target)])
    return overwrite(
        call.name, target, elementwise(call.name, lambda old, new: new.expand_as(old), (target, source), {})
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(["index_add", "index_copy", "index_fill", "index_reduce"], _write_rows),
    "copy_": _copy_into,
    "index_put": _index_put,
}
