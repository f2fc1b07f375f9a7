"""Differentiable pooling of rows that were looked up one by one, at static shapes.

Bags are summed inside the lookup where they can be. This is for the rest: device ids, maxima, and weights
that need a gradient.
"""

import torch
from torch import Tensor

from torch_tpu_embed._core.kernels import Kernels


def pool_rows(
    kernels: Kernels, rows: Tensor, bags: Tensor, count: int, mode: str, weights: Tensor | None, width: int | None
) -> Tensor:
    """Combines `[n, dim]` rows into `[count, dim]`.

    Row `e` belongs to bag `bags[e]`, or if that is `count`, to none, and is then zeros. `width` says that
    every bag is a run of that many rows.
    """

    def total(values: Tensor) -> Tensor:
        if width is not None:
            return values.view(count, width, values.shape[1]).sum(1)
        return values.new_zeros(count + 1, values.shape[1]).index_add(0, bags, values)[:count]

    values = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if weights is not None:
        values = values * weights[:, None]
    if mode == "max" and len(bags):
        values = values.masked_fill(~_first_largest(kernels, values.detach(), bags, count), 0)
    pooled = total(values)
    if mode == "mean":
        pooled = pooled / total((bags != count).to(values.dtype)[:, None]).clamp(min=1)
    return pooled.to(rows.dtype)


def _first_largest(kernels: Kernels, values: Tensor, bags: Tensor, count: int) -> Tensor:
    """Marks each bag's first maximum in each column, which is where `torch.nn` sends the gradient."""
    largest = _extreme(kernels, values, bags, count, -torch.inf, largest=True)
    entries = torch.arange(len(bags), dtype=torch.int32, device=values.device)[:, None]
    candidates = torch.where((values == largest) | (values != values), entries, len(bags)).int()
    return entries == _extreme(kernels, candidates, bags, count, len(bags), largest=False)


def _extreme(kernels: Kernels, values: Tensor, bags: Tensor, count: int, neutral: float, *, largest: bool) -> Tensor:
    """For each row, the largest or smallest values of its bag."""
    neutrals = values.new_full((count + 1, values.shape[1]), neutral)
    return kernels.extreme_by_row(neutrals, bags, values, largest=largest).index_select(0, bags)
