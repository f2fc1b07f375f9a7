"""Checks a served module's input in torch ops, so that an exported program makes the same checks.

No shape here depends on a value, and none is compared with a number: either would fix the exported batch size.
A program does not check the dtypes, ranks or strides of its input, so its ops must suit or refuse any.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._inputs import errors
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.ragged import Ragged, as_array, as_tensor
from torch_tpu_embed._keys.hashing import as_key


class FlatBags(NamedTuple):
    """Bag `i` is `values[splits[i]:splits[i + 1]]`. The int64 splits have been checked."""

    values: Tensor
    splits: Tensor

    def bag_of(self, entry: int) -> int:
        return int(torch.searchsorted(self.splits, entry, right=True)) - 1


def checked(values: Tensor, valid: Tensor, message: str, explain: Callable[[int], Exception]) -> Tensor:
    """`values`, if all of `valid` is true.

    An exported program otherwise raises `message`. Run eagerly, `explain` takes the first false entry's number.
    """
    if torch.onnx.is_in_onnx_export() or torch.jit.is_tracing():  # Both drop asserts, but refuse a bad index.
        return values + values.new_zeros(1).index_select(0, (~valid.all()).long().view(1))
    try:
        _torch_compat.assert_true(valid.all(), message)
    except RuntimeError:
        raise explain(int(valid.flatten().int().argmin())) from None
    return values


def dense(value: Any, name: str, subject: str) -> Tensor:
    if not isinstance(value, Tensor) and hasattr(value, "__array__"):
        array = as_array(value, subject)
        if array.dtype.kind in "fiub":
            return as_tensor(name, array)
    if not isinstance(value, Tensor) or value.is_nested or value.layout != torch.strided:
        raise TypeError(
            f"{subject}: a served model takes {name} as a dense tensor, and bags also as the pair (values, offsets) "
            f"or a Ragged. Received: {_checks.show(value)}"
        )
    return value


def integers(value: Any, name: str, subject: str) -> Tensor:
    tensor = dense(value, name, subject)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(errors.not_integers(subject, name, tensor.dtype))
    return tensor


def widened(integers: Tensor) -> Tensor:
    return integers if integers.dtype == torch.int64 else integers.long()


def flat(ids: Tensor) -> Tensor:
    """The count is spelled out, so that an exported program refuses ids with more axes than its example had."""
    return ids.reshape(math.prod(ids.shape))


def runs_of_width(ids: Tensor, width: int, count: int) -> FlatBags:
    """`count` bags of `width` ids each."""
    return FlatBags(flat(ids), torch.arange(count + 1, device=ids.device) * width)


def runs_at(ids: Any, offsets: Any, has_last: bool, subject: str) -> FlatBags:
    """Bags that start at `offsets`, which end with the number of ids if `has_last`."""
    ids, splits = integers(ids, "ids", subject), widened(integers(offsets, "offsets", subject))
    if ids.ndim != 1 or splits.ndim != 1:
        raise ValueError(
            f"{subject}: values and offsets must have one axis each. Received shapes {list(ids.shape)} and "
            f"{list(splits.shape)}."
        )
    count, given = ids.shape[0], splits.shape[0]
    if has_last and not given:
        raise ValueError(f"{subject}: offsets is empty, but must start with 0.")
    end = splits.new_full((1,), count)
    splits = splits if has_last else torch.cat([splits, end])
    valid = torch.cat([splits[:1] == 0, splits[1:] >= splits[:-1], splits[-1:] == end])

    def explain(entry: int) -> Exception:
        entry = max(min(entry, given - 1), 0)
        return errors.invalid_splits(subject, "offsets", entry, int(splits[entry]), count)

    message = f"{subject}: the offsets must start at 0, never decrease, and cover exactly the values."
    return FlatBags(flat(ids), checked(splits, valid, message, explain))


def runs_of(value: Any, subject: str) -> FlatBags | None:
    """The bags of a pair `(values, offsets)` or of a `Ragged`, and None for any other input."""
    if isinstance(value, Ragged):
        return runs_at(value.values, value.row_splits, True, subject)
    return runs_at(*value, False, subject) if isinstance(value, tuple | list) else None  # type: ignore[call-arg]


def weights_of(value: Any, ids: FlatBags, subject: str) -> Tensor:
    """One finite weight for each id, from a tensor, or from a pair or a `Ragged` whose bags are those of the ids."""
    weights = value
    if isinstance(value, Ragged | tuple | list):
        weights, offsets = (value.values, value.row_splits) if isinstance(value, Ragged) else value
        offsets, own = (
            integers(offsets, "offsets", subject),
            ids.splits if isinstance(value, Ragged) else ids.splits[:-1],
        )
        problem = f"{subject}: the weights do not line up with the ids. Give both the same offsets."
        if offsets.shape != own.shape:
            raise ValueError(problem)
        weights = checked(
            dense(weights, "weights", subject), widened(offsets) == own, problem, lambda _: ValueError(problem)
        )
    weights = dense(weights, "weights", subject)
    if weights.is_complex() or weights.shape != ids.values.shape:
        raise ValueError(
            f"{subject}: there must be one real weight for each id. Received {weights.dtype} of shape "
            f"{list(weights.shape)} for {list(ids.values.shape)} ids."
        )
    floats = weights if weights.dtype == torch.float32 else weights.float()
    message = f"{subject}: weights must be finite float32 numbers."
    return checked(
        weights,
        floats.abs() < torch.inf,
        message,
        lambda entry: errors.invalid_weight(subject, ids.bag_of(entry), weights[entry].item()),
    )


def valid_keys(feature: Feature, ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """As `valid_ids`, for a table with keys, in which any 64 bits are valid."""
    # A program that was exported with int64 keys may get others. This widens integers there, and refuses floats.
    keys = widened(ids) | ids.new_zeros(1, dtype=torch.int64)
    return keys, None if feature.padding_id is None else keys != feature.padding_id


def valid_ids(feature: Feature, ids: Tensor, sample_of: Callable[[int], int]) -> tuple[Tensor, Tensor | None]:
    """Flat ids as int64, and which of them count. That is None if all do, by the feature's configuration."""
    size, limits, wide = feature.vocabulary_size, torch.iinfo(ids.dtype), widened(ids)
    present = None
    if feature.padding_id is not None and limits.min <= feature.padding_id <= limits.max:
        present = wide != as_key(feature.padding_id)
    in_range = wide.clamp(0, size - 1) == wide
    if feature.drops_invalid_ids:
        return wide, in_range if present is None else in_range & present

    def explain(entry: int) -> Exception:
        return errors.invalid_id(feature.subject, sample_of(entry), ids[entry].item(), feature.table_name, size)  # type: ignore[arg-type]

    message = f"{feature.subject}: an id is not in [0, {size}), the rows of table {feature.table_name!r}."
    valid = in_range if present is None else in_range | ~present
    rows = checked(wide, valid, message, explain)
    # A program loses its asserts if it is later converted to ONNX, but no runtime reads a row past the table's zeros.
    return torch.where(valid, rows, size + 1) if torch.compiler.is_exporting() else rows, present
