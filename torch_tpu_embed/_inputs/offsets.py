"""The input of `torch.nn.Embedding` and `torch.nn.EmbeddingBag`: flat ids with offsets, or a matrix."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._inputs import errors, kinds
from torch_tpu_embed._inputs.ragged import Ragged


class BagInput(NamedTuple):
    """Tensors of the right ranks and types, on any device, whose values are still unchecked."""

    ids: Tensor  # [n] with offsets, or [bags, width]
    offsets: Tensor | None
    weights: Tensor | None
    include_last_offset: bool
    may_have_tail: bool  # whether ids may follow the last offset, which are in no bag

    @property
    def bag_count(self) -> int:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0] - self.include_last_offset


def check_integers(name: str, value: Any, subject: str) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise TypeError(
            f"{subject}: {name} must be a dense tensor. Received: {_checks.show(value)}. Convert a list or an array "
            "with torch.tensor(ids), and a pandas or pyarrow column with torch.tensor(column.to_numpy())."
            + errors.hint_for_text(value)
        )
    errors.check_size(value.numel(), "values", subject)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise errors.InvalidInputError(errors.not_integers(subject, name, value.dtype))
    return value


def bag_input(ids: Any, offsets: Any, weights: Any, include_last_offset: bool, subject: str) -> BagInput:
    may_have_tail = include_last_offset and offsets is not None
    if isinstance(ids, Ragged) or (isinstance(ids, Tensor) and ids.is_nested):
        if offsets is not None:
            raise ValueError(f"{subject}: ragged input carries its own offsets, so offsets has to be None.")
        ids, offsets, weights = _unpack_ragged(ids, weights, subject)
        include_last_offset = True
    check_integers("input", ids, subject)
    if ids.ndim not in (1, 2):
        raise ValueError(f"{subject}: input has to be 1D or 2D Tensor, but got Tensor of dimension {ids.ndim}.")
    if ids.ndim == 2 and offsets is not None:
        raise ValueError(f"{subject}: if input is 2D, then offsets has to be None: each row is a bag.")
    errors.check_size(ids.shape[0], "bags", subject)
    if ids.ndim == 1:
        if offsets is None or check_integers("offsets", offsets, subject).ndim != 1:
            raise ValueError(f"{subject}: with 1D input, offsets has to be a 1D Tensor of where bags start.")
        if not offsets.shape[0] and (include_last_offset or ids.shape[0]):
            raise errors.InvalidInputError(
                f"{subject}: offsets is empty, but must start with 0 for {ids.shape[0]} ids."
            )
    if weights is not None and not (isinstance(weights, Tensor) and weights.shape == ids.shape):
        raise ValueError(
            f"{subject}: per_sample_weights must be a tensor with the same shape as the input, "
            f"{list(ids.shape)}. Received: {_checks.show(getattr(weights, 'shape', weights))}"
        )
    return BagInput(ids, offsets, weights, include_last_offset, may_have_tail)


def _unpack_ragged(ids: Any, weights: Any, subject: str) -> tuple[Tensor, Tensor, Any]:
    if isinstance(ids, Tensor):
        values, splits = map(torch.from_numpy, kinds.read(ids, subject))  # type: ignore[arg-type]
    else:
        values, splits = ids.values, ids.row_splits
    if isinstance(weights, Ragged) or (isinstance(weights, Tensor) and weights.is_nested):
        ragged = weights if isinstance(weights, Ragged) else Ragged(weights.values(), weights.offsets())  # type: ignore[attr-defined]
        if ragged.row_splits is not splits and not torch.equal(ragged.row_splits.long(), splits.long()):
            raise ValueError(f"{subject}: per_sample_weights must have the same row_splits as the input.")
        weights = ragged.values
    return values, splits, weights


def on_host(bags: BagInput, subject: str) -> kinds.Dense | kinds.Jagged:
    """The ids and their bags as checked arrays, without a tail."""
    ids = kinds.to_array(bags.ids, subject)
    if bags.offsets is None:
        if bags.weights is None:
            return kinds.Dense(ids)
        return kinds.Jagged(ids.reshape(-1), np.arange(len(ids) + 1) * ids.shape[1])
    splits = kinds.to_array(bags.offsets, subject)
    if not bags.include_last_offset:
        if len(splits) and splits[-1] > len(ids):
            raise errors.invalid_splits(subject, "offsets", len(splits) - 1, int(splits[-1]), len(ids))
        splits = np.append(splits.astype(np.int64), len(ids))
    elif bags.may_have_tail and splits[-1] >= 0:
        ids = ids[: splits.max()]
    return kinds.jagged(ids, splits, subject, "offsets")
