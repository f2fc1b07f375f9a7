"""The lookups of `torch.nn.Embedding` and `torch.nn.EmbeddingBag`, in one table."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._core.kernels import Kernels
from torch_tpu_embed._core.pooling import pool_rows
from torch_tpu_embed._inputs import kinds
from torch_tpu_embed._inputs.bags import Bags, Feature, bag_of_entries, make_bags
from torch_tpu_embed._inputs.offsets import BagInput, bag_input, check_integers, on_host
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._runtime import outside_inference_mode, runtime_of
from torch_tpu_embed._tables.lookup import Lookup

T = TypeVar("T")


class Reader(NamedTuple):
    """One module's view of a table. Tied modules differ in their feature."""

    table: Lookup
    device: torch.device
    feature: Feature

    @property
    def kernels(self) -> Kernels:
        return self.table.row_stack().kernels

    def with_padding(self, padding_id: int | None) -> "Reader":
        if padding_id is None:
            return self
        return self._replace(feature=dataclasses.replace(self.feature, padding_id=padding_id))

    def is_on_device(self, *values: Any) -> bool:
        """Whether any of the values is on the table's device, and cannot be read there without cutting a graph."""
        kind = self.device.type
        return runtime_of(self.device).is_lazy and any(isinstance(v, Tensor) and v.device.type == kind for v in values)

    def lookup(self, read: Callable[[], Bags], fixed_id: int | None = None) -> Tensor:
        return self.table.of_batch(self.table.lookups.inputs.pack(lambda: [read()]), fixed_id)[0]


@outside_inference_mode
def embedding(reader: Reader, ids: Any, padding_idx: int | None, live: Tensor | None = None) -> Tensor:
    """`live` broadcasts against device ids. Where it is false, an id reads zeros and steps no row."""
    if isinstance(ids, Tensor) and ids.is_nested:
        return _jagged_rows(reader, ids, padding_idx)
    feature = reader.feature
    if feature.table_keys:  # Keys stay on the host, and the padding key has no row.
        feature, padding_idx = dataclasses.replace(feature, padding_id=padding_idx), None
    elif reader.is_on_device(ids):
        _, length = _agree(reader, lambda: check_integers("input", ids, feature.subject), Tensor.numel)
        reader.table.lookups.device_checks.note_shape(tuple(ids.shape), None)
        flat = ids.reshape(-1).long()
        samples = _runs(flat, math.prod(ids.shape[1:]))
        valid = reader.table.lookups.device_checks.valid_ids(feature, flat, samples)
        if live is not None:
            valid = valid & live.expand(ids.shape).reshape(-1)
        rows = _device_rows(reader, flat, valid, length, padding_idx)
        return rows.view(*ids.shape, rows.shape[1])

    def read() -> Bags:
        array = kinds.to_array(check_integers("input", ids, feature.subject), feature.subject)
        return make_bags(feature, kinds.Dense(np.atleast_1d(array)[..., None]))

    rows = reader.lookup(read, padding_idx)
    return rows if ids.ndim else rows[0]


def _jagged_rows(reader: Reader, ids: Any, padding_idx: int | None) -> Tensor:
    """The result shares the offsets of `ids`, so torch takes their jagged axes for the same."""
    subject = reader.feature.subject

    def check() -> None:
        if ids.layout != torch.jagged:
            raise TypeError(f"{subject}: a nested tensor must be made with layout=torch.jagged.")
        if runtime_of(reader.device).is_lazy:
            raise TypeError(f"{subject}: XLA has no jagged tensors. Look up ids.values(), and keep ids.offsets().")

    _agree(reader, check, lambda _: 0)
    feature = dataclasses.replace(reader.feature, subject=f"{subject}, in its values()")
    rows = embedding(reader._replace(feature=feature), ids.values(), padding_idx)
    axis = next(axis for axis, size in enumerate(ids.shape) if isinstance(size, torch.SymInt))
    offsets, lengths = (None if one is None else one.to(rows.device) for one in (ids.offsets(), ids.lengths()))
    return torch.nested.nested_tensor_from_jagged(rows, offsets, lengths, jagged_dim=axis)


@outside_inference_mode
def embedding_bag(
    reader: Reader,
    ids: Any,
    offsets: Any,
    weights: Any,
    mode: str,
    include_last_offset: bool,
    live: Tensor | None = None,
) -> Tensor:
    """`live` is as in `embedding`."""
    subject = reader.feature.subject
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights is only supported for mode='sum' (got mode='{mode}').")

    def parse() -> BagInput:
        return bag_input(ids, offsets, weights, include_last_offset, subject)

    if reader.is_on_device(_values(ids), offsets, _values(weights)):
        if reader.feature.table_keys:
            return _unpooled_bags(reader, parse, mode)
        return _device_bags(reader, parse, mode, live)
    if mode == "max" or (getattr(_values(weights), "requires_grad", False) and torch.is_grad_enabled()):
        return _unpooled_bags(reader, parse, mode)
    feature = dataclasses.replace(reader.feature, combiner=mode)
    return reader.lookup(lambda: _host_bags(feature, parse()))


def _values(value: Any) -> Any:
    return value.values if isinstance(value, Ragged) else value


def _host_bags(feature: Feature, bags: BagInput) -> Bags:
    weights = None if bags.weights is None else kinds.to_array(bags.weights.detach(), feature.subject).reshape(-1)
    ids = on_host(bags, feature.subject)
    return make_bags(feature, ids, None if weights is None else weights[: ids.values.size])


def _agree(reader: Reader, read: Callable[[], T], size: Callable[[T], int]) -> tuple[T, int]:
    """The result of `read`, and a length that holds its `size` in every process. If one raises, all do."""
    try:
        value = read()
    except Exception as error:
        reader.table.lookups.agree_on_length(0, error)
        raise
    return value, reader.table.lookups.agree_on_length(size(value), None)


def _unpooled_bags(reader: Reader, parse: Callable[[], BagInput], mode: str) -> Tensor:
    """Host ids whose rows are looked up one by one, up to a static length, and pooled under autograd."""
    feature, device = reader.feature, reader.device
    unpadded = dataclasses.replace(feature, padding_id=None)

    def read() -> Bags:
        bags = parse()
        if reader.is_on_device(bags.weights):
            return make_bags(unpadded, on_host(bags, feature.subject))
        return _host_bags(unpadded, bags)

    flat, length = _agree(reader, read, lambda flat: max(len(flat.ids), 1))
    if runtime_of(device).static_shapes:
        (length,) = reader.table.lookups.unpooled_capacity.grow([length], torch.is_grad_enabled())
    bags = parse()
    count, present = len(flat.ids), np.zeros(length, bool)
    present[:count] = flat.ids != feature.padding_id
    bag_of_row = np.full(length, bags.bag_count, np.int32)
    bag_of_row[present] = bag_of_entries(flat.explicit_splits())[present[:count]]
    splits = np.concatenate([[0], np.cumsum(present)])
    rows = reader.lookup(lambda: Bags(flat.ids[present[:count]], splits, None, (length,)))
    weights = None if bags.weights is None else F.pad(bags.weights.reshape(-1)[:count], (0, length - count)).to(device)
    samples = torch.from_numpy(bag_of_row).to(device)
    if weights is not None and reader.is_on_device(bags.weights):
        weights = weights.masked_fill(~reader.table.lookups.device_checks.valid_weights(feature, weights, samples), 0)
    return pool_rows(reader.kernels, rows, samples, bags.bag_count, mode, weights, None)


def _device_bags(reader: Reader, parse: Callable[[], BagInput], mode: str, live: Tensor | None) -> Tensor:
    feature, device, checks = reader.feature, reader.device, reader.table.lookups.device_checks

    def read() -> BagInput:
        bags = parse()
        if not reader.is_on_device(bags.ids, bags.offsets):  # Only the weights are, so the ids can raise now.
            make_bags(feature, on_host(bags, feature.subject))
        return bags

    bags, length = _agree(reader, read, lambda bags: bags.ids.numel())
    checks.note_shape(tuple(bags.ids.shape), None if bags.offsets is None else bags.bag_count)
    ids = bags.ids.to(device).reshape(-1).long()
    width = bags.ids.shape[1] if bags.offsets is None else None
    weights = None if bags.weights is None else bags.weights.to(device).reshape(-1)
    if bags.offsets is None:
        samples, valid = _runs(ids, width or 1), None
    else:
        offsets = bags.offsets.to(device).long()
        ends_at_count = bags.include_last_offset and not bags.may_have_tail
        valid = checks.valid_offsets(feature, offsets, ids.shape[0], ends_at_count)
        starts = offsets if bags.may_have_tail else offsets[: bags.bag_count]
        samples = _bag_of_ids(ids, starts).clamp(0, bags.bag_count)
        if bags.may_have_tail:  # The tail passes the checks, and reads no row.
            tail = samples == bags.bag_count
            ids, valid = ids.masked_fill(tail, 0), valid & ~tail
            weights = None if weights is None else weights.masked_fill(tail, 0)
    in_range = checks.valid_ids(feature, ids, samples)
    valid = in_range if valid is None else valid & in_range
    if weights is not None:
        valid = valid & checks.valid_weights(feature, weights, samples)
        weights = weights.masked_fill(~valid, 0)
    if feature.padding_id is not None:
        absent = ids == feature.padding_id
        valid, samples = valid & ~absent, samples.masked_fill(absent, bags.bag_count)
    if live is not None:
        valid = valid & live.expand(bags.ids.shape).reshape(-1)
    rows = _device_rows(reader, ids, valid, length, None)
    return pool_rows(reader.kernels, rows, samples, bags.bag_count, mode, weights, width)


def _device_rows(reader: Reader, ids: Tensor, valid: Tensor, length: int, fixed_id: int | None) -> Tensor:
    """The row of each valid id, and zeros for the others."""
    count, narrowed = ids.shape[0], ids.masked_fill(~valid, -1).int()
    if length == count:
        return reader.table.of_device_ids(narrowed, fixed_id)
    return reader.table.of_device_ids(F.pad(narrowed, (0, length - count), value=-1), fixed_id)[:count]


def _runs(ids: Tensor, width: int) -> Tensor:
    """The sample of each id, when samples have `width` ids each."""
    samples = torch.arange(ids.shape[0] // max(width, 1), dtype=torch.int32, device=ids.device)
    return samples if width == 1 else samples[:, None].expand(-1, width).reshape(-1)


def _bag_of_ids(ids: Tensor, starts: Tensor) -> Tensor:
    begun = torch.zeros(ids.shape[0] + 1, dtype=torch.int32, device=ids.device)
    begun = begun.index_add(0, starts.clamp(0, ids.shape[0]), torch.ones_like(starts, dtype=torch.int32))
    return begun.cumsum(0, dtype=torch.int32)[:-1] - 1
