"""The operators that create a size that depends on data, and indexing with such sizes."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from xla_utils import _xla
from xla_utils._shapes.padded import (
    Check,
    Padded,
    align,
    as_padded,
    defer,
    mark_aliased,
    positions,
    refuse,
    require_same_count,
    rows_of,
)


def compact(keep: torch.Tensor) -> Padded:
    """The positions at which a static 1-D mask is true, in order."""
    bound = len(keep)
    flags = keep.to(torch.int32)
    slots = torch.where(keep, flags.cumsum(0, dtype=torch.int32) - 1, bound)  # the rest share a spare slot
    order = flags.new_zeros(bound + 1).index_copy(0, slots.long(), positions(keep))
    return Padded.of(order[:bound].long(), flags.sum(0, dtype=torch.int32))


def reorder(rows: torch.Tensor, order: Padded) -> Padded:
    return order.with_rows(rows.index_select(0, order.rows))


def divide(sizes: torch.Tensor, divisor: torch.Tensor | int) -> torch.Tensor:
    """`sizes // divisor`, exactly, for numbers that are not negative."""
    if sizes.device.type != "xla":
        return sizes // divisor
    return _xla.divide_integers(sizes, torch.zeros_like(sizes) + divisor)


def flatten(tensor: torch.Tensor, dims: int | None = None) -> Padded:
    """Merge the first `dims` dimensions, or all of them. True rows stay in front."""
    rows = rows_of(tensor)
    dims = rows.dim() if dims is None else dims
    flat = as_padded(rows.reshape(math.prod(rows.shape[:dims]), *rows.shape[dims:]))
    if not isinstance(tensor, Padded):
        return flat
    return tensor if dims == 1 else Padded.of(flat.rows, tensor.count * math.prod(rows.shape[1:dims]))


def nonzero(input: torch.Tensor, *, as_tuple: bool = False) -> Padded | tuple[Padded, ...]:
    shape = rows_of(input).shape
    order = compact(flatten(input).filled(0) != 0)
    remainder, columns = order.rows, []
    for size in reversed(shape[1:]):
        columns.append(remainder % max(size, 1))
        remainder = divide(remainder, max(size, 1))
    columns = [remainder, *reversed(columns)]
    if as_tuple:
        return tuple(map(order.with_rows, columns))
    return order.with_rows(torch.stack(columns, 1)[:, : len(shape)])


def masked_select(input: torch.Tensor, mask: torch.Tensor) -> Padded:
    if rows_of(mask).dtype != torch.bool:
        raise ValueError(f"masked_select needs a bool mask, got {rows_of(mask).dtype}")
    if not isinstance(input, Padded) and not isinstance(mask, Padded):
        input, mask = torch.broadcast_tensors(input, mask)
    elif rows_of(input).dim() != rows_of(mask).dim():
        refuse("masked_select", "with a mask of another rank than its input")
    else:
        operands = input, mask
        tail = torch.broadcast_shapes(*(rows_of(operand).shape[1:] for operand in operands))
        input, mask = (_expand_tail(operand, tail) for operand in operands)
    return _select_rows(input, mask)


def _expand_tail(tensor: torch.Tensor, tail: Sequence[int]) -> torch.Tensor:
    rows = rows_of(tensor).expand(-1, *tail)
    return tensor.with_rows(rows) if isinstance(tensor, Padded) else rows


def _select_rows(source: torch.Tensor, mask: torch.Tensor) -> Padded:
    rows, flags = rows_of(source), rows_of(mask)
    dynamic = isinstance(source, Padded) or isinstance(mask, Padded)
    if flags.shape[dynamic:] != rows.shape[dynamic : flags.dim()]:
        raise IndexError(f"a mask of shape {list(flags.shape)} cannot index a tensor of {list(rows.shape)}")
    if dynamic:
        require_same_count("mask indexing", as_padded(source), as_padded(mask))
    values = flatten(source, flags.dim()).rows
    keep = flatten(mask).filled(False)[: len(values)]
    return reorder(values, compact(keep.to(values.device)))


def unique(
    input: torch.Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    source = rows_of(input)
    if dim is not None and (source.dim() != 1 or dim not in (0, -1)):
        refuse("unique", "with dim")
    flat = flatten(input)
    ordered, order = sort(flat)
    values = ordered.rows
    differs = torch.cat([values.new_ones(1, dtype=torch.bool), values[1:] != values[:-1]])
    is_first = differs & flat.live()
    starts = compact(is_first)
    results: list[torch.Tensor] = [reorder(values, starts)]
    if values.requires_grad:
        values.register_hook(_refuse_gradient)

    groups = (is_first.to(torch.int32).cumsum(0, dtype=torch.int32) - 1).clamp(min=0).long()
    if return_inverse:
        inverse = torch.zeros_like(groups).index_copy(0, order.rows, groups)[: source.numel()].reshape(source.shape)
        results.append(input.with_rows(inverse) if isinstance(input, Padded) else inverse)
    if return_counts:
        results.append(starts.with_rows(torch.zeros_like(groups).index_add(0, groups, flat.live().long())))
    return results[0] if len(results) == 1 else tuple(results)


def _refuse_gradient(gradient: torch.Tensor) -> NoReturn:
    raise NotImplementedError("unique has no derivative, as in PyTorch; detach its input")


def sort(input: Padded, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    """A stable sort. The padding of the indices completes them to a permutation of all rows."""
    if input.rows.dim() != 1 or dim not in (0, -1):
        refuse("sort", "on a padded tensor of rank 2 or more")
    keys = input.rows.detach()
    if keys.is_floating_point():
        # XLA orders NaNs by their sign, and -0.0 before 0.0.
        keys = keys.masked_fill(keys != keys, math.nan).masked_fill(keys == 0, 0.0)
    elif keys.dtype == torch.bool:
        keys = keys.to(torch.int32)
    # Used as an index, the bare output of a sort can abort torch-xla; hence the addition.
    order = torch.sort(keys, stable=True, dim=0, descending=descending).indices + 0
    is_live = order < input.count
    ranks = is_live.to(torch.int32).cumsum(0, dtype=torch.int32)
    slots = torch.where(is_live, ranks - 1, input.count + positions(order) - ranks)
    indices = input.with_rows(torch.zeros_like(order).index_copy(0, slots.long(), order))
    return torch.return_types.sort((reorder(input.rows, indices), indices))


def cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Padded:
    # PyTorch skips an empty vector, whatever the rank of the others.
    tensors = [tensor for tensor in tensors if isinstance(tensor, Padded) or tensor.shape != (0,)]
    parts = [as_padded(tensor) for tensor in tensors]
    if dim not in (0, -parts[0].rows.dim()):
        parts = align("cat", tensors)
        return parts[0].with_rows(torch.cat([part.rows for part in parts], dim))
    keep = torch.cat([part.live().reshape(-1) for part in parts])
    return reorder(torch.cat([part.rows for part in parts]), compact(keep))


def is_mask(value: object) -> bool:
    return isinstance(value, torch.Tensor) and rows_of(value).dtype == torch.bool and rows_of(value).dim() > 0


def getitem(source: torch.Tensor, key: Any) -> torch.Tensor:
    """Indexing in which masks and tensors come first, and only numbers, slices and None follow."""
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    if first is ... and sum(entry is not None for entry in rest) < rows_of(source).dim():
        first, rest = slice(None), [first, *rest]
    indices = [first]
    while rest and isinstance(rest[0], torch.Tensor):
        indices.append(rest.pop(0))
    if any(isinstance(entry, bool) for entry in rest):
        refuse("indexing", "by True or False")
    if not all(isinstance(entry, int | slice | None) or entry is ... for entry in rest):
        refuse("indexing", "with a mask or tensor index after the first dimensions")
    if len(indices) == 1 and is_mask(first):
        picked: torch.Tensor = _select_rows(source, first)
    elif all(isinstance(index, torch.Tensor) and not is_mask(index) for index in indices):
        picked = take(source, indices, allow_negative=True)
    elif len(indices) == 1 and isinstance(first, slice) and first == slice(None):
        picked = source
    else:
        refuse("indexing", "other than by a leading mask, leading index tensors or a leading ':'")
    if not rest:
        return picked
    kept_dims = 1 if is_mask(first) or isinstance(first, slice) else max(rows_of(i).dim() for i in indices)
    rows = rows_of(picked)[(*[slice(None)] * kept_dims, *rest)]
    result = picked.with_rows(rows) if isinstance(picked, Padded) else rows
    if picked is source:
        mark_aliased(source, result)
    return result


def take(source: torch.Tensor, indices: Sequence[torch.Tensor], *, allow_negative: bool) -> torch.Tensor:
    """`source[*indices]`, with every true index checked against the true size."""
    padded = [index for index in indices if isinstance(index, Padded)]
    if padded and (len(padded) < len(indices) or len({index.rows.dim() for index in padded}) > 1):
        refuse("indexing", "with padded indices that broadcast against others")
    for index in padded[1:]:
        require_same_count("indexing", padded[0], index)
    rows = as_padded(source).rows
    sizes = [as_padded(source).count, *rows.shape[1:]]
    bound = min((len(index.rows) for index in padded), default=None)
    safe = [checked_index(index, size, rows, allow_negative) for index, size in zip(indices, sizes)]
    if len(safe) < len(indices):
        raise IndexError(f"too many indices for a tensor of rank {rows.dim()}")
    if not padded:
        return rows[tuple(safe)]
    # The source's own padding may be read when it is empty, and then only by the indices' padding.
    return padded[0].with_rows(rows[tuple(index[:bound] for index in safe)])


def checked_index(
    index: torch.Tensor, size: torch.Tensor | int, source: torch.Tensor, allow_negative: bool
) -> torch.Tensor:
    """`index` with 0 for its padding and for entries out of range; the latter raise when the call ends."""

    def error(count: int, _: int) -> Exception:
        return IndexError(f"{count} of the indices are out of range for the tensor that they index")

    values = rows_of(index).to(source.device)
    if values.dtype not in (torch.int32, torch.int64):
        raise IndexError(f"indices must be int32, int64 or bool, got {values.dtype}")
    if allow_negative:
        values = torch.where(values < 0, values + size, values)
    is_bad = (values < 0) | (values >= size)
    counted = is_bad & index.live().to(source.device) if isinstance(index, Padded) else is_bad
    defer(Check((counted.sum(dtype=torch.int32), 0), error))
    return values.masked_fill(is_bad, 0)
