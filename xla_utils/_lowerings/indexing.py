"""Gathers and scatters, in time and memory that are linear in their operands, forward and backward.

On a TPU, torch-xla lowers `gather`, `take` and the `scatter` family to a comparison of every index with every
position. Its scatters then also drop their input if the index has its shape, and start each reduction from 0.
Indexing and `index_put` are XLA's own gather and scatter on every device, and stay so under `vmap`, which would turn
`index_select` into `gather` and `index_copy` into `scatter`.

The caller checks that the indices are in range.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_utils import _xla
from xla_utils._lowerings.arithmetic import divide


def gather(self: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    if not index.numel():
        return self.new_zeros(index.shape)
    return torch.atleast_1d(self)[_coordinates(index, dim)].reshape(index.shape)


def _coordinates(index: Tensor, dim: int) -> tuple[Tensor, ...]:
    """For each axis, the position that each entry of `index` stands for."""
    index = torch.atleast_1d(index).long()

    def along(axis: int) -> Tensor:
        steps = torch.arange(index.shape[axis], device=index.device)
        return steps.reshape(-1, *[1] * (index.dim() - axis - 1)).expand(index.shape)

    return tuple(index if axis == dim % index.dim() else along(axis) for axis in range(index.dim()))


def _scatter(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | None = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    """Every overload of `scatter`, and `scatter_reduce`."""
    if not index.numel():
        return self.clone()
    target, coordinates = torch.atleast_1d(self), _coordinates(index, dim)
    shape = coordinates[0].shape
    values = self.new_full(shape, value) if src is None else torch.atleast_1d(src)[tuple(map(slice, shape))]
    if reduce is None:
        return target.index_put(coordinates, values).reshape(self.shape)
    positions = sum(along * math.prod(target.shape[axis + 1 :]) for axis, along in enumerate(coordinates))
    assert isinstance(positions, Tensor)
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    return reduce_rows(self.flatten(), positions.flatten(), values.flatten(), reduce, include_self).reshape(self.shape)


def reduce_rows(target: Tensor, index: Tensor, rows: Tensor, reduce: str, include_self: bool) -> Tensor:
    """Combine each of `rows` into the row of `target` that `index` names, as `scatter_reduce` would."""
    if target.dtype == torch.bool:
        return reduce_rows(target.int(), index, rows.int(), reduce, include_self) != 0
    if reduce not in ("sum", "mean"):
        return _ReducedRows.apply(target, index, rows, reduce, include_self)
    total = _added(target if include_self else target.index_put((index,), torch.zeros_like(rows)), index, rows)
    if reduce == "sum":
        return total
    counts = _added(index.new_zeros(len(target)), index, torch.ones_like(index)) + int(include_self)
    divisor = counts.clamp(min=1).to(total.dtype).reshape(-1, *[1] * (total.dim() - 1))
    return divide(total, divisor, None if total.is_floating_point() else "floor")


def _added(target: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return target.index_put((index,), rows, accumulate=True)


class _ReducedRows(torch.autograd.Function):
    """A scatter that takes the maximum, the minimum or the product. It has PyTorch's gradients."""

    @staticmethod
    def forward(target: Tensor, index: Tensor, rows: Tensor, reduce: str, include_self: bool) -> Tensor:
        if not include_self:  # any of the values can start a maximum or a minimum
            target = target.index_put((index,), torch.ones_like(rows) if reduce == "prod" else rows)
        return _xla.reduce_rows(target, index, rows, reduce)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3], output)
        ctx.reduce, ctx.include_self = inputs[3:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        target, index, rows, result = ctx.saved_tensors
        if ctx.reduce == "prod":
            start = target if ctx.include_self else target.index_put((index,), torch.ones_like(rows))
            of_target, of_rows = _slopes_of_product(start, index, rows)
        else:  # ties share the gradient
            of_target, of_rows = (target == result).to(target.dtype), (rows == result[index]).to(target.dtype)
            gradient = gradient / _added(of_target, index, of_rows)
        if not ctx.include_self:
            of_target = of_target.index_put((index,), torch.zeros_like(rows))
        return gradient * of_target, None, gradient[index] * of_rows, None, None

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        """The groups become runs of rows in one target."""
        target, index, rows = (
            value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)
            for value, dim in zip(inputs[:3], dims)
        )
        index = index + torch.arange(info.batch_size, device=index.device)[:, None] * target.shape[1]
        result = _ReducedRows.apply(target.flatten(0, 1), index.flatten(), rows.flatten(0, 1), *inputs[3:])
        return result.reshape(target.shape), 0


def _slopes_of_product(start: Tensor, index: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """For `start` and for `rows`, the product of each entry's other factors, with no division by zero."""
    is_zero = (rows == 0).int()
    factors, zeros = rows.masked_fill(rows == 0, 1), _added(torch.zeros_like(start).int(), index, is_zero)
    products = _ReducedRows.apply(torch.ones_like(start), index, factors, "prod", True)
    others = (start * products)[index] / factors
    return products.masked_fill(zeros > 0, 0), others.masked_fill(zeros[index] > is_zero, 0)


def _index_select(self: Tensor, dim: int, index: Tensor) -> Any:
    if not self.dim() or not self.numel() or not index.numel():
        return NotImplemented
    return self.movedim(dim, 0)[index.reshape(-1)].movedim(0, dim)


def _index_write(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    """`index_copy` and `index_reduce`."""
    if not source.numel():
        return self.clone()
    target, rows = (torch.atleast_1d(value).movedim(dim, 0) for value in (self, source))
    index = index.reshape(-1).long()
    result = reduce_rows(target, index, rows, reduce, include_self) if reduce else target.index_put((index,), rows)
    return result.movedim(0, dim).reshape(self.shape)


def _index_put(self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """`x[mask] = number`, for which torch-xla would find the mask's positions on the host."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool or values.numel() != 1 or any(index is not None for index in skipped):
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (self.dim() - len(skipped) - mask.dim()))
    value = values.reshape(()).to(self.dtype)
    return torch.where(mask, self + value if accumulate else value, self)


def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """torch-xla would count the mask on the host. The caller checks that `source` is long enough."""
    self, mask = torch.broadcast_tensors(self, mask)
    if not source.numel() or not self.numel():
        return self.clone()
    order = (mask.flatten().long().cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.flatten()[order].reshape(self.shape), self)


def with_linear_gradient(self: Tensor, dim: int, values: Tensor, indices: Tensor) -> Tensor:
    """The `values` that an operator such as `sort` found at `indices` of `self`. Its own derivative is a scatter."""
    # Used as an index, the bare output of a sort aborts torch-xla; hence the addition.
    index = (indices if indices.dim() == self.dim() else indices.unsqueeze(dim)) + 0
    picked = gather(self, dim, index).reshape(values.shape)
    return torch.where(values == values, picked, values)  # XLA's index of a maximum may miss a NaN


LOWERINGS: dict[str, Callable[..., Any]] = {
    "gather": gather,
    "index_copy": _index_write,
    "index_put": _index_put,
    "index_reduce": _index_write,
    "index_select": _index_select,
    "masked_scatter": masked_scatter,
    "scatter": _scatter,
    "scatter_add": lambda **arguments: _scatter(**arguments, reduce="sum"),
    "scatter_reduce": _scatter,
}
