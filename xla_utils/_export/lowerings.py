"""Bags and searches, which torch-xla would run on the host, written in operators that it runs on the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_utils._lowerings.indexing import gather, reduce_rows

_REDUCTIONS = ("sum", "mean", "amax")  # by the mode of an embedding bag


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
    **_: Any,
) -> tuple[Tensor]:
    """The pooled rows. The operator's other results serve only its backward pass."""
    count = len(offsets) - include_last_offset
    if not len(indices) or not count:
        return (weight.new_zeros(count, weight.shape[1]),)
    bags = bag_of_each(indices, offsets)
    # Padding, and what follows the last offset, go to a spare bag.
    bags = bags.masked_fill(indices == padding_idx, count) if padding_idx >= 0 else bags
    rows = weight[indices].to(torch.promote_types(weight.dtype, torch.float32))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    pooled = reduce_rows(rows.new_zeros(count + 1, rows.shape[1]), bags, rows, _REDUCTIONS[mode], include_self=False)
    return (pooled[:count].to(weight.dtype),)


def bag_of_each(indices: Tensor, offsets: Tensor) -> Tensor:
    """For each of `indices`, the last of `offsets` that is not beyond it."""
    begun = torch.zeros(len(indices) + 1, dtype=torch.int64, device=indices.device)
    begun = begun.index_add(0, offsets.clamp(0, len(indices)), torch.ones_like(offsets, dtype=torch.int64))
    return (begun.cumsum(0)[:-1] - 1).clamp(min=0)


def searchsorted(
    sorted_sequence: Tensor, self: Any, out_int32: bool, right: bool, side: str | None = None, sorter: Any = None
) -> Tensor:
    """A binary search, unrolled: each step settles one bit of the result."""
    sequence = sorted_sequence if sorter is None else gather(sorted_sequence, -1, sorter)
    dtype, length = torch.result_type(sequence, self), sequence.shape[-1]
    values = self.to(dtype) if isinstance(self, Tensor) else sequence.new_full((), self, dtype=dtype)
    queries = values.reshape(-1) if sequence.dim() == 1 else values
    found = torch.zeros_like(queries, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        further = found + (1 << bit)
        probe = gather(sequence, -1, further.clamp(max=length) - 1).to(dtype)
        is_beyond = probe > queries if right or side == "right" else probe >= queries
        found = torch.where((further > length) | is_beyond, found, further)
    return found.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def _bucketize(self: Any, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, self, out_int32, right)


def _repeat_interleave(repeats: Tensor, output_size: int) -> Tensor:
    return bag_of_each(repeats.new_zeros(output_size), repeats.cumsum(0) - repeats).to(repeats.dtype)


# Each takes the operator's arguments by their names in its schema.
LOWERINGS: dict[str, Callable[..., Any]] = {
    "_embedding_bag": embedding_bag,
    "_embedding_bag_forward_only": embedding_bag,
    "searchsorted": searchsorted,
    "bucketize": _bucketize,
    "repeat_interleave": _repeat_interleave,
}
