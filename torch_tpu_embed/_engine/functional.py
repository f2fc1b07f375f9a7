"""The lookups of `torch.nn.Embedding` and `torch.nn.EmbeddingBag`, in an engine's lone table."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._backends.pooling import pool_rows
from torch_tpu_embed._engine.autograd import outside_inference_mode
from torch_tpu_embed._engine.engine import Engine
from torch_tpu_embed._inputs import kinds
from torch_tpu_embed._inputs.bags import Bags, Feature, bag_of_entries, make_bags
from torch_tpu_embed._inputs.offsets import BagInput, bag_input, check_integers, on_host
from torch_tpu_embed._inputs.ragged import Ragged

T = TypeVar("T")


class Reader(NamedTuple):
    """One module's view of a table. Tied modules differ in their feature."""

    engine: Engine
    parameter: Tensor
    feature: Feature

    def is_on_device(self, *values: Any) -> bool:
        on_xla = (isinstance(value, Tensor) and value.device.type == "xla" for value in values)
        return any(on_xla) and self.parameter.device.type == "xla"

    def lookup(self, read: Callable[[], Bags], fixed_id: int | None = None) -> Tensor:
        batch = self.engine.prepare._pack(lambda: [read()])
        return self.engine.lookup(batch, [self.parameter], fixed_id)[0]


@outside_inference_mode()
def embedding(reader: Reader, ids: Any, padding_idx: int | None) -> Tensor:
    feature = reader.feature
    if reader.is_on_device(ids):
        _, length = _agree(reader, lambda: check_integers("input", ids, feature.subject), Tensor.numel, headroom=False)
        reader.engine.deferred.note_shape(tuple(ids.shape), None)
        flat = ids.reshape(-1).long()
        samples = _runs(flat, math.prod(ids.shape[1:]))
        valid = reader.engine.deferred.valid_ids(feature, flat, samples)
        rows = _device_rows(reader, flat, valid, length, padding_idx)
        return rows.view(*ids.shape, rows.shape[1])

    def read() -> Bags:
        array = kinds.to_array(check_integers("input", ids, feature.subject), feature.subject)
        return make_bags(feature, kinds.Dense(np.atleast_1d(array)[..., None]))

    rows = reader.lookup(read, padding_idx)
    return rows if ids.ndim else rows[0]


@outside_inference_mode()
def embedding_bag(reader: Reader, ids: Any, offsets: Any, weights: Any, mode: str, include_last_offset: bool) -> Tensor:
    subject = reader.feature.subject
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights is only supported for mode='sum' (got mode='{mode}').")

    def parse() -> BagInput:
        return bag_input(ids, offsets, weights, include_last_offset, subject)

    if reader.is_on_device(_values(ids), offsets, _values(weights)):
        return _device_bags(reader, parse, mode)
    if mode == "max" or (getattr(_values(weights), "requires_grad", False) and torch.is_grad_enabled()):
        return _unpooled_bags(reader, parse, mode)
    feature = dataclasses.replace(reader.feature, combiner=mode)
    return reader.lookup(lambda: _host_bags(feature, parse()))


def _values(value: Any) -> Any:
    return value.values if isinstance(value, Ragged) else value


def _host_bags(feature: Feature, bags: BagInput) -> Bags:
    weights = None if bags.weights is None else kinds.to_array(bags.weights.detach(), feature.subject).reshape(-1)
    return make_bags(feature, on_host(bags, feature.subject), weights)


def _agree(reader: Reader, read: Callable[[], T], size: Callable[[T], int], *, headroom: bool) -> tuple[T, int]:
    """The result of `read`, and a length that holds its `size` in every process. If one raises, all do."""
    try:
        value = read()
    except Exception as error:
        reader.engine.static_length(0, error, headroom=headroom)
        raise
    return value, reader.engine.static_length(size(value), None, headroom=headroom)


def _unpooled_bags(reader: Reader, parse: Callable[[], BagInput], mode: str) -> Tensor:
    """Host ids whose rows are looked up one by one, up to a static length, and pooled under autograd."""
    feature, device = reader.feature, reader.parameter.device
    unpadded = dataclasses.replace(feature, padding_id=None)
    flat, length = _agree(
        reader,
        lambda: _host_bags(unpadded, parse()),
        lambda flat: max(len(flat.ids), 1),
        headroom=device.type == "xla",
    )
    bags = parse()
    count, present = len(flat.ids), np.zeros(length, bool)
    present[:count] = flat.ids != feature.padding_id
    bag_of_row = np.full(length, bags.count, np.int32)
    bag_of_row[present] = bag_of_entries(flat.bounds())[present[:count]]
    splits = np.concatenate([[0], np.cumsum(present)])
    rows = reader.lookup(lambda: Bags(flat.ids[present[:count]], splits, None, (length,)))
    weights = None if bags.weights is None else F.pad(bags.weights.reshape(-1), (0, length - count)).to(device)
    return pool_rows(rows, torch.from_numpy(bag_of_row).to(device), bags.count, mode, weights, None)


def _device_bags(reader: Reader, parse: Callable[[], BagInput], mode: str) -> Tensor:
    feature, device, checks = reader.feature, reader.parameter.device, reader.engine.deferred

    def read() -> BagInput:
        bags = parse()
        if not reader.is_on_device(bags.ids, bags.offsets):  # only the weights are, so the ids can raise now
            make_bags(feature, on_host(bags, feature.subject))
        return bags

    bags, length = _agree(reader, read, lambda bags: bags.ids.numel(), headroom=False)
    checks.note_shape(tuple(bags.ids.shape), None if bags.offsets is None else bags.count)
    ids = bags.ids.to(device).reshape(-1).long()
    width = bags.ids.shape[1] if bags.offsets is None else None
    if bags.offsets is None:
        samples, valid = _runs(ids, width or 1), None
    else:
        offsets = bags.offsets.to(device).long()
        valid = checks.valid_offsets(feature, offsets, ids.shape[0], bags.include_last_offset)
        samples = _bag_of_ids(ids, offsets[: bags.count]).clamp(0, bags.count)
    in_range = checks.valid_ids(feature, ids, samples)
    valid = in_range if valid is None else valid & in_range
    weights = None if bags.weights is None else bags.weights.to(device).reshape(-1)
    if weights is not None:
        valid = valid & checks.valid_weights(feature, weights, samples)
        weights = weights.masked_fill(~valid, 0)
    if feature.padding_id is not None:
        absent = ids == feature.padding_id
        valid, samples = valid & ~absent, samples.masked_fill(absent, bags.count)
    return pool_rows(_device_rows(reader, ids, valid, length, None), samples, bags.count, mode, weights, width)


def _device_rows(reader: Reader, ids: Tensor, valid: Tensor, length: int, fixed_id: int | None) -> Tensor:
    """The row of each valid id, and zeros for the others."""
    count, narrowed = ids.shape[0], ids.masked_fill(~valid, -1).int()
    if length == count:
        return reader.engine.lookup_ids(narrowed, reader.parameter, fixed_id)
    return reader.engine.lookup_ids(F.pad(narrowed, (0, length - count), value=-1), reader.parameter, fixed_id)[:count]


def _runs(ids: Tensor, width: int) -> Tensor:
    """The sample of each id, when samples have `width` ids each."""
    samples = torch.arange(ids.shape[0] // max(width, 1), dtype=torch.int32, device=ids.device)
    return samples if width == 1 else samples[:, None].expand(-1, width).reshape(-1)


def _bag_of_ids(ids: Tensor, starts: Tensor) -> Tensor:
    begun = torch.zeros(ids.shape[0] + 1, dtype=torch.int32, device=ids.device)
    begun = begun.index_add(0, starts.clamp(0, ids.shape[0]), torch.ones_like(starts, dtype=torch.int32))
    return begun.cumsum(0, dtype=torch.int32)[:-1] - 1
