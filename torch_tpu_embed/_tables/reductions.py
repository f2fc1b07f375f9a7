"""torch's reductions over all elements, for a matrix that is given as `Piece`s.

Each reduces by row before it leaves out rows. On XLA the tables of a stack have the same values and differ in their
counts, so the compiler makes one pass over the values for all of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu_embed._core.table_gradient import Piece

Pieces = Sequence[Piece]


def _by_row(pieces: Pieces, reduce: Callable[[Tensor], Tensor], neutral: float, *, repeat: bool = False) -> Tensor:
    """What `reduce` makes of each row, with `neutral` for the rows that do not count."""
    results = []
    for values, counts in pieces:
        result = reduce(values)
        if counts is not None:
            result = (result * counts if repeat else result).masked_fill(counts == 0, neutral)
        results.append(result)
    return torch.cat(results)


def _sum(pieces: Pieces, term: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
    return _by_row(pieces, lambda values: term(values).sum(1), 0, repeat=True).sum()


def _size(pieces: Pieces) -> Tensor:
    return _sum(pieces, lambda values: torch.ones_like(values, dtype=torch.float32))


def _mean(pieces: Pieces) -> Tensor:
    return _sum(pieces) / _size(pieces)


def _variance(pieces: Pieces, correction: float = 1) -> Tensor:
    mean = _mean(pieces)
    return _sum(pieces, lambda values: (values - mean).square()) / (_size(pieces) - correction)


def _max(pieces: Pieces, term: Callable[[Tensor], Tensor] = Tensor.float) -> Tensor:
    return _by_row(pieces, lambda values: term(values).amax(1), -math.inf).max()


def _min(pieces: Pieces, term: Callable[[Tensor], Tensor] = Tensor.float) -> Tensor:
    return _by_row(pieces, lambda values: term(values).amin(1), math.inf).min()


def _count_nonzero(pieces: Pieces) -> Tensor:
    return _sum(pieces, lambda values: values != 0)


def _norm(pieces: Pieces, order: Any = None) -> Tensor:
    order = 2.0 if order in (None, "fro") else float(order)
    if order == 2:
        return _sum(pieces, lambda values: values * values).sqrt()
    if math.isinf(order):
        return (_max if order > 0 else _min)(pieces, Tensor.abs)
    if order == 0:
        return _count_nonzero(pieces).float()
    return _sum(pieces, lambda values: values.abs().pow(order)).pow(1 / order)


_WITHOUT_OPTIONS: dict[str, Callable[[Pieces], Tensor]] = {
    "sum": _sum,
    "mean": _mean,
    "max": _max,
    "amax": _max,
    "min": _min,
    "amin": _min,
    "var": _variance,
    "std": lambda pieces: _variance(pieces).sqrt(),
    "count_nonzero": _count_nonzero,
    "any": lambda pieces: _by_row(pieces, lambda values: (values != 0).any(1), False).any(),
    "all": lambda pieces: _by_row(pieces, lambda values: (values != 0).all(1), True).all(),
}
_NORMS = ("norm", "linalg_vector_norm", "linalg_norm")


def find_reduction(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[Pieces], Tensor] | None:
    """The reduction that a torch function makes, given its arguments after the tensor, if it is over all elements."""
    options = {key: value for key, value in kwargs.items() if key != "dtype" and value is not None}
    if options.pop("keepdim", False):
        return None
    if name not in _NORMS:
        return None if args or options else _WITHOUT_OPTIONS.get(name)
    order = args[0] if args else options.pop("p", options.pop("ord", None))
    if name == "linalg_norm" and order not in (None, "fro"):  # On a matrix, these are not norms of the elements.
        return None
    return None if args[1:] or options or order == "nuc" else lambda pieces: _norm(pieces, order)
