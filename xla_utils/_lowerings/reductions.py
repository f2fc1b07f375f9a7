"""Reductions and scans that torch-xla gets wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# torch-xla would work in the input's dtype, though the result has another: a sum of booleans would be 0 or 1.
_IN_RESULT_DTYPE = frozenset({"sum", "mean", "prod", "cumsum", "cumprod", "logsumexp"})
# To these an empty list of dims means all of them; to torch-xla it means none.
_EMPTY_MEANS_ALL = frozenset({"sum", "mean", "amax", "amin", "logsumexp", "linalg_vector_norm"})


def corrected(name: str, arguments: dict[str, Any], result: torch.dtype | None) -> dict[str, Any]:
    """`arguments`, in a form that torch-xla reads as PyTorch does."""
    if name in _IN_RESULT_DTYPE and result:
        arguments = arguments | {"self": arguments["self"].to(result)}
    if name in _EMPTY_MEANS_ALL and arguments.get("dim", 0) in (None, [], ()):
        arguments = arguments | {"dim": list(range(arguments["self"].dim()))}
    return arguments


def _cumprod(self: Tensor, dim: int, **_: Any) -> Any:
    """In steps that double, since torch-xla runs that of int64 on the host."""
    if self.dtype != torch.int64 or not self.dim():
        return NotImplemented
    values, step = self.clone().movedim(dim, 0), 1
    while step < len(values):
        values, step = torch.cat([values[:step], values[step:] * values[:-step]]), 2 * step
    return values.movedim(0, dim)


def _count_nonzero(self: Tensor, dim: Any) -> Tensor:
    return (self != 0).long().sum(list(range(self.dim())) if dim in (None, [], ()) else dim)


LOWERINGS: dict[str, Callable[..., Any]] = {"count_nonzero": _count_nonzero, "cumprod": _cumprod}
NAMES = _IN_RESULT_DTYPE | _EMPTY_MEANS_ALL | LOWERINGS.keys()
