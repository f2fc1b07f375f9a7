"""Operators that torch-xla would run on the host, or get wrong, written in those that it gets right."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_utils import _xla

_SUM, _MEAN, _MAX = range(3)  # the modes of an embedding bag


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
    rows = weight.index_select(0, indices).to(torch.promote_types(weight.dtype, torch.float32))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    pooled = rows.new_zeros(count + 1, rows.shape[1])
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:, None]
    if mode == _MAX:
        largest = (pooled - math.inf).scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax")
        pooled = torch.where(sizes > 0, largest, pooled)
    else:
        pooled = pooled.index_add(0, bags, rows)
    if mode == _MEAN:
        pooled = pooled / sizes.clamp(min=1)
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
    sequence = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    dtype, length = torch.result_type(sequence, self), sequence.shape[-1]
    values = self.to(dtype) if isinstance(self, Tensor) else sequence.new_full((), self, dtype=dtype)
    queries = values.reshape(-1) if sequence.dim() == 1 else values
    found = torch.zeros_like(queries, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        further = found + (1 << bit)
        probe = sequence.gather(-1, further.clamp(max=length) - 1).to(dtype)
        is_beyond = probe > queries if right or side == "right" else probe >= queries
        found = torch.where((further > length) | is_beyond, found, further)
    return found.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def _bucketize(self: Any, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, self, out_int32, right)


def _repeat_interleave(repeats: Tensor, output_size: int) -> Tensor:
    return bag_of_each(repeats.new_zeros(output_size), repeats.cumsum(0) - repeats).to(repeats.dtype)


def _cumsum(self: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """torch-xla would sum booleans and narrow integers in their own type."""
    is_integral = not self.is_floating_point() and not self.is_complex()
    return self.to(dtype or (torch.int64 if is_integral else self.dtype)).cumsum(dim)


def _index_put(self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """`x[mask] = number`, for which torch-xla would find the mask's positions on the host."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or values.numel() != 1 or any(index is not None for index in skipped):
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (self.dim() - len(skipped) - mask.dim()))
    value = values.reshape(()).to(self.dtype)
    return torch.where(mask, self + value if accumulate else value, self)


def _scatter(self: Tensor, dim: int, index: Tensor, **source: Any) -> Any:
    """torch-xla cannot scatter a number through an index that is longer than the target."""
    if source.keys() != {"value"}:
        return NotImplemented
    return self.scatter(dim, index, self.new_full(index.shape, source["value"]))


class _Quotient(torch.autograd.Function):
    """Exact division of integers, also under the `vmap` that maps a graph over groups of samples."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return _xla.divide_integers(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Integers have no gradient, so there is nothing to save."""

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *operands: Tensor) -> tuple[Tensor, int]:
        stacked = [value[None] if dim is None else value.movedim(dim, 0) for value, dim in zip(operands, dims)]
        return _xla.divide_integers(*torch.broadcast_tensors(*stacked)), 0


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    dtype = torch.result_type(self, other)
    if rounding_mode is None or dtype.is_floating_point:
        return torch.div(self, other, rounding_mode=rounding_mode)
    divisor = other if isinstance(other, Tensor) else self.new_full((), other, dtype=dtype)
    a, b = torch.broadcast_tensors(self.to(dtype), divisor.to(dtype))
    quotient = _Quotient.apply(a, b)
    if rounding_mode == "trunc":
        return quotient
    return quotient - ((quotient * b != a) & ((a < 0) != (b < 0))).to(dtype)


# Each takes the operator's arguments by their names in its schema. `NotImplemented` leaves it to torch-xla.
LOWERINGS: dict[str, Callable[..., Any]] = {
    "_embedding_bag": embedding_bag,
    "_embedding_bag_forward_only": embedding_bag,
    "searchsorted": searchsorted,
    "bucketize": _bucketize,
    "repeat_interleave": _repeat_interleave,
    "cumsum": _cumsum,
    "div": _divide,
    "index_put": _index_put,
    "scatter": _scatter,
    # torch-xla shifts by multiplying and dividing, which rounds negative and large numbers wrongly.
    "__lshift__": lambda self, other: torch.bitwise_left_shift(self, other),
    "__rshift__": lambda self, other: torch.bitwise_right_shift(self, other),
}
