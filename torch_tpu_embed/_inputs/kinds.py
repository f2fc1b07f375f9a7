"""Reads each kind of input (dense, sparse, ragged) into checked NumPy arrays.

The work is NumPy's, since torch's parallel ops would hang in a forked process.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._inputs import errors
from torch_tpu_embed._inputs.ragged import Ragged, as_array
from torch_tpu_embed._inputs.structure import MISMATCH
from torch_tpu_embed._runtime import runtime_of


class Dense(NamedTuple):
    values: np.ndarray


class Sparse(NamedTuple):
    """Entries in row-major order, with no coordinate repeated."""

    values: np.ndarray
    rows: np.ndarray  # over all axes but the last
    columns: np.ndarray
    shape: tuple[int, ...]


class Jagged(NamedTuple):
    values: np.ndarray
    splits: np.ndarray


Input = Dense | Sparse | Jagged
_NAMES = {Dense: "Tensor", Sparse: "SparseTensor", Jagged: "RaggedTensor"}


def read(value: Any, subject: str) -> Input:
    """The arrays of `value`, which may share the caller's memory."""
    if isinstance(value, Ragged):
        return jagged(to_array(value.values, subject), to_array(value.row_splits, subject), subject)
    if not isinstance(value, Tensor):
        if hasattr(value, "__array__"):
            return Dense(as_array(value, subject))
        raise ValueError(
            f"{subject}: {_checks.show(value)} is of unknown type {type(value).__name__}; Tensor, "
            f"SparseTensor or RaggedTensor expected. {MISMATCH} For lists of ids, use Ragged.from_lists."
            + errors.hint_for_text(value)
        )
    if value.is_nested:
        return _nested(value, subject)
    if value.layout == torch.strided:
        return Dense(to_array(value, subject))
    return _sparse(value, subject)


def read_weights(value: Any, ids: Input, subject: str) -> np.ndarray:
    """The weights of `ids`, entry for entry."""
    if isinstance(ids, Dense):
        raise ValueError(f"{subject}: Weight specified for dense input, which takes none. Pass the ids as a Ragged.")
    weights = read(value, subject)
    if type(weights) is not type(ids):
        raise ValueError(
            f"{subject}: the weight is of type {_NAMES[type(weights)]} "
            f"which does not match type input which is {_NAMES[type(ids)]}."
        )
    if not all(np.array_equal(np.asarray(ours), np.asarray(theirs)) for ours, theirs in zip(ids[1:], weights[1:])):
        same = "row_splits" if isinstance(ids, Jagged) else "shape and coordinates"
        raise ValueError(
            f"{subject}: the {len(weights.values)} weights do not line up with the {len(ids.values)} ids. "
            f"Give both the same {same}."
        )
    return weights.values


def to_array(tensor: Tensor, subject: str) -> np.ndarray:
    errors.check_size(tensor.numel(), "values", subject)  # An expanded view takes no memory until it is copied.
    if not tensor.is_cpu:
        if runtime_of(tensor.device).is_lazy:
            raise ValueError(
                f"{subject}: received a tensor which is on a TPU input device ({tensor.device}). Ids are "
                "checked and deduplicated on the host: leave them there, or give a TPUEmbedding its prepared batch."
            )
        if tensor.is_meta:
            raise ValueError(f"{subject}: received a tensor on the meta device, which holds no ids.")
        tensor = tensor.cpu()
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{subject}: the weights require a gradient, which TPUEmbedding does not compute. "
            "Detach them, or use EmbeddingBag's per_sample_weights."
        )
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type, which is the high half of a float32.
        return np.asarray(tensor.detach().view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32)
    return tensor.numpy(force=tensor.requires_grad)


def jagged(values: np.ndarray, splits: np.ndarray, subject: str, field: str = "row_splits") -> Jagged:
    if values.ndim != 1 or splits.ndim != 1:
        raise ValueError(
            f"{subject}: Only rank 2 ragged tensor is supported, so its values and {field} must have rank 1. "
            f"Received shapes {list(values.shape)} and {list(splits.shape)}."
        )
    if splits.dtype.kind not in "iu" or not len(splits):
        raise ValueError(
            f"{subject}: {field} must be integers that start at 0. Received: {len(splits)} of {splits.dtype}"
        )
    falls = splits[1:] < splits[:-1]
    if splits[0] != 0 or splits[-1] != len(values) or falls.any():
        wrong = np.concatenate([[splits[0] != 0], falls]) | (splits > len(values))
        index = int(wrong.argmax()) if wrong.any() else len(splits) - 1
        raise errors.invalid_splits(subject, field, index, int(splits[index]), len(values))
    return Jagged(values, splits.astype(np.int64, copy=False))


def splits_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def join_runs(starts: np.ndarray, lengths: np.ndarray, subject: str) -> tuple[np.ndarray, np.ndarray]:
    """The positions of runs that may repeat or leave gaps, one run after another, and their splits in that order."""
    splits = splits_of(lengths)
    errors.check_size(int(splits[-1]), "values", subject)
    return np.repeat(starts - splits[:-1], lengths) + np.arange(splits[-1]), splits


def _nested(tensor: Any, subject: str) -> Jagged:
    if tensor.dim() != 2:
        raise ValueError(f"{subject}: Only rank 2 ragged tensor is supported. Received rank {tensor.dim()}.")
    if tensor.layout != torch.jagged:
        raise ValueError(f"{subject}: a nested tensor must be made with layout=torch.jagged.")
    values, offsets = to_array(tensor.values(), subject), to_array(tensor.offsets(), subject)
    if tensor.lengths() is None:
        return jagged(values, offsets, subject, "offsets")
    starts, lengths = offsets[:-1], to_array(tensor.lengths(), subject)  # a view with holes
    if (outside := (starts < 0) | (lengths < 0) | (lengths > len(values) - starts)).any():
        bag = int(outside.argmax())
        raise ValueError(
            f"{subject}: bag {bag} has offset {starts[bag]} and length {lengths[bag]}, but there are "
            f"{len(values)} values. Keep each bag inside them."
        )
    entries, splits = join_runs(starts, lengths, subject)
    return jagged(values[entries], splits, subject)


def _sparse(tensor: Tensor, subject: str) -> Sparse:
    shape = tuple(tensor.shape)
    if len(shape) < 2:
        raise ValueError(f"{subject}: Only rank 2 and above sparse tensor is supported. Received shape {list(shape)}.")
    if tensor.layout not in (torch.sparse_coo, torch.sparse_csr) or tensor.dense_dim():
        raise ValueError(
            f"{subject}: a sparse tensor must be COO or CSR with no dense dimension. Received {tensor.layout} "
            f"with {tensor.dense_dim()}."
        )
    errors.check_size(math.prod(shape[:-1]), "bags", subject)
    # Coalescing would add up the ids of a repeated coordinate.
    if tensor.layout == torch.sparse_coo:
        indices, entries = _torch_compat.raw_coo_entries(tensor)
        values = to_array(entries.detach().requires_grad_(tensor.requires_grad), subject)
        coordinates = np.stack([to_array(axis, subject) for axis in indices])
    else:
        values, coordinates = _csr_entries(tensor, subject)
    outside = ((coordinates < 0) | (coordinates >= np.array(shape)[:, None])).any(0)
    if outside.any():
        at = coordinates[:, outside.argmax()].tolist()
        raise ValueError(f"{subject}: the coordinate {at} lies outside the shape {list(shape)}.")
    rows = np.ravel_multi_index(tuple(coordinates[:-1]), shape[:-1]) if len(values) else coordinates[0]
    columns = coordinates[-1]
    if not _ascends(rows, columns).all():
        order = np.lexsort((columns, rows))
        values, rows, columns = values[order], rows[order], columns[order]
        if not (ascends := _ascends(rows, columns)).all():
            at = coordinates[:, order[ascends.argmin()]].tolist()
            raise ValueError(f"{subject}: the coordinate {at} is repeated. Give each entry its own column.")
    return Sparse(values, rows, columns, shape)


def _ascends(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return (rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (columns[1:] > columns[:-1]))


def _csr_entries(tensor: Tensor, subject: str) -> tuple[np.ndarray, np.ndarray]:
    if tensor.dim() != 2:
        raise ValueError(f"{subject}: a CSR tensor must have rank 2. For rank {tensor.dim()}, use COO.")
    values, splits = jagged(
        to_array(tensor.values(), subject), to_array(tensor.crow_indices(), subject), subject, "crow_indices"
    )
    columns = to_array(tensor.col_indices(), subject)
    if columns.shape != values.shape:
        raise ValueError(f"{subject}: there are {len(columns)} col_indices for {len(values)} values.")
    return values, np.stack([np.repeat(np.arange(len(splits) - 1), np.diff(splits)), columns])
