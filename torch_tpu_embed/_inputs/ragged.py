"""`Ragged`: bags of different lengths."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._inputs.errors import check_size, hint_for_text


@dataclass(eq=False)  # It is not frozen, since Lightning sets the fields of a batch's dataclasses.
class Ragged:
    """Bags of ids, or of weights. Bag `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    Both fields take a tensor, an array or a list, and hold a tensor. The lookup checks their contents.

    Args:
        values: `[ids]`: the contents of all bags, one bag after another.
        row_splits: `[bags + 1]`: where each bag starts, and then the number of values.

    Example:
        >>> bags = te.Ragged.from_lists([[3, 14], [], [15]])
        >>> bags.values.tolist(), bags.row_splits.tolist()
        ([3, 14, 15], [0, 2, 2, 3])
    """

    values: Tensor
    row_splits: Tensor

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_tensor(name, value) if name in ("values", "row_splits") else value)

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any) -> "Ragged":
        """Bag `i` holds the next `lengths[i]` values."""
        values, lengths = as_tensor("values", values), as_tensor("lengths", lengths)
        if lengths.ndim != 1 or lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise ValueError(f"lengths must be integers of rank 1. Received: {lengths.dtype} {list(lengths.shape)}")
        check_size(len(lengths), "bags", "lengths")
        return cls(values, torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0)))

    @classmethod
    def from_lists(cls, rows: Iterable[Any]) -> "Ragged":
        """One bag for each list, array or tensor in `rows`, which may be a pandas or pyarrow column."""
        if hasattr(rows, "to_pylist"):
            rows = rows.to_pylist()
        bags = [_as_list(row, index) for index, row in enumerate(rows)]
        for index, bag in enumerate(bags):
            if not isinstance(bag, list | tuple | range):
                raise ValueError(
                    f"Row {index} is {_checks.show(bag)}. Each row must be a list of numbers." + hint_for_text(bag)
                )
        return cls(list(itertools.chain.from_iterable(bags)), [0, *itertools.accumulate(map(len, bags))])  # type: ignore[arg-type]


def _as_list(row: Any, index: int) -> Any:
    if isinstance(row, Tensor):
        return row.tolist()
    return as_array(row, f"Row {index}").tolist() if hasattr(row, "__array__") else row


def as_array(values: Any, subject: str) -> np.ndarray:
    """A NumPy, pandas or pyarrow array as NumPy's, laid out as torch can read it. It may be read-only.

    Conversion would hide its missing values, so they raise.
    """
    if isinstance(values, np.ndarray):
        check_size(values.size, "values", subject)  # A broadcast view takes no memory until it is copied.
    if np.ma.isMaskedArray(values):
        missing, fill = np.ma.count_masked(values), "filled"
    elif hasattr(values, "null_count"):
        missing, fill = values.null_count, "fill_null"
    elif hasattr(values, "isna"):
        missing, fill = np.sum(np.asarray(values.isna())), "fillna"
    else:
        missing, fill = 0, ""
    if isinstance(missing, int | np.integer) and missing:
        raise ValueError(
            f"{subject}: {missing} of the values are masked or missing. Give them an id, as in .{fill}(-1), and "
            "mark it as absent with a FeatureConfig's padding_id."
        )
    array = np.asarray(values)
    is_widened = array.dtype == np.float64 and isinstance(values, list | tuple) and array.ndim == 1
    if is_widened and array.max(initial=0) >= 2**63 and all(type(one) is int and one >= 0 for one in values):
        return np.array(values, np.uint64)  # NumPy makes floats of integers on both sides of 2**63.
    return _in_torch_layout(array) if array.dtype.kind in "fiub" else array


def _in_torch_layout(array: np.ndarray) -> np.ndarray:
    """The array, or a copy if torch lacks its dtype or refuses its strides.

    The flags do not tell: NumPy calls an axis of one element contiguous, whatever its stride.
    """
    dtype = np.dtype(f"{array.dtype.kind}{min(array.itemsize, 8)}")  # in native byte order, and no long double
    has_odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if has_odd_strides or not array.flags.aligned or array.dtype != dtype or array.dtype.char != dtype.char:
        return array.astype(dtype, order="C")
    return array


def as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    array = as_array(values, name)
    if array.size == 0 and not isinstance(values, np.ndarray):
        array = array.astype(np.int64)
    if array.dtype.kind not in "fiub":
        problem = f"{name} must hold numbers of at most 64 bits. Received: {_checks.show(values)}"
        raise ValueError(problem + hint_for_text(array))
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
