"""`Ragged`: bags of different lengths."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks


@dataclass(frozen=True, eq=False)
class Ragged:
    """Bags of ids, or of weights. Bag `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    Both fields take a tensor, an array or a list, and hold a tensor. The lookup checks their contents.
    """

    values: Tensor
    row_splits: Tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", _tensor("values", self.values))
        object.__setattr__(self, "row_splits", _tensor("row_splits", self.row_splits))

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any) -> "Ragged":
        """Bag `i` holds the next `lengths[i]` values."""
        values, lengths = _tensor("values", values), _tensor("lengths", lengths)
        if lengths.ndim != 1 or lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise ValueError(f"lengths must be integers of rank 1. Received: {lengths.dtype} {list(lengths.shape)}")
        return cls(values, torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0)))

    @classmethod
    def from_lists(cls, rows: Iterable[Any]) -> "Ragged":
        """One bag for each list, array or tensor in `rows`."""
        bags = [row.tolist() if isinstance(row, Tensor | np.ndarray) else row for row in rows]
        for index, bag in enumerate(bags):
            if not isinstance(bag, list | tuple | range):
                raise ValueError(f"Row {index} is {_checks.show(bag)}. Each row must be a list of numbers.")
        return cls.from_lengths(list(itertools.chain.from_iterable(bags)), [len(bag) for bag in bags])


def _tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    if array.size == 0 and not isinstance(values, np.ndarray):
        array = array.astype(np.int64)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold numbers of at most 64 bits. Received: {_checks.show(values)}")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
