"""torch's own ways of looking rows up in a weight, at the cost of those rows, and with checked ids.

Each returns `NotImplemented` for what it cannot do, which then runs on the whole table.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._tables import functional
from torch_tpu_embed._tables.lookup import Lookup
from torch_tpu_embed._tables.tracers import active_tracer
from torch_tpu_embed._tables.weight import TableTensor, table_of


def _reader(weight: Any, ids: Any, max_norm: float | None = None, norm_type: float = 2.0) -> functional.Reader | None:
    ref = table_of(weight)
    if ref is None or type(ids) is not Tensor or ids.dtype not in (torch.int32, torch.int64) or active_tracer():
        return None
    stack, (collection, number) = ref.stored_table.rows.stack, ref
    if not isinstance(stack, RowStack) or stack.plan.quantization or not stack.runtime.holds_values:
        return None
    lookups = collection.lookups_by_row(number)
    lookup = Lookup(collection, {number: weight}, lookups, max_norm=None if max_norm is None else (max_norm, norm_type))
    return functional.Reader(lookup, stack.device, lookups.inputs.features[0])


def _padding_id(padding_idx: int | None, weight: Tensor) -> int | None:
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"padding_idx must be within the {len(weight)} rows of the weight. Received: {padding_idx}")
    return None if padding_idx is None else padding_idx % len(weight)


@TableTensor.implements(F.embedding)
def _embedding(
    input: Any,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if scale_grad_by_freq or (reader := _reader(weight, input, max_norm, norm_type)) is None:
        return NotImplemented
    return functional.embedding(reader, input, _padding_id(padding_idx, weight))


@TableTensor.implements(F.embedding_bag)
def _embedding_bag(
    input: Any,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    reader = _reader(weight, input, max_norm, norm_type)
    if reader is None or scale_grad_by_freq or mode not in ("sum", "mean", "max"):
        return NotImplemented
    reader = reader.with_padding(_padding_id(padding_idx, weight))
    return functional.embedding_bag(reader, input, offsets, per_sample_weights, mode, include_last_offset)


@TableTensor.implements(Tensor.__getitem__)
def _index(weight: Tensor, index: Any) -> Any:
    """`weight[ids]`, and `weight[ids, columns]` with a slice. As in torch, a negative id counts from the end."""
    ids, *columns = index if isinstance(index, tuple) and index else (index,)
    if isinstance(ids, list) and ids and all(type(one) is int for one in ids):
        ids = torch.tensor(ids, device="cpu")
    reader = _reader(weight, ids)
    if reader is None or not ids.ndim or len(columns) > 1 or not all(isinstance(one, slice) for one in columns):
        return NotImplemented
    rows = functional.embedding(reader, torch.where((ids < 0) & (ids >= -len(weight)), ids + len(weight), ids), None)
    return rows[..., columns[0]] if columns else rows


@TableTensor.implements(torch.index_select, Tensor.index_select)
def _index_select(input: Tensor, dim: int, index: Tensor, **options: Any) -> Any:
    if options or dim not in (0, -2) or (reader := _reader(input, index)) is None or index.ndim > 1:
        return NotImplemented
    return functional.embedding(reader, index.reshape(-1), None)
