"""One feature's lookup in a served table. `_inputs/bags.py` gives the same meanings to input on the host."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._serving import inputs
from torch_tpu_embed._serving.inputs import FlatBags
from torch_tpu_embed._serving.table import ServedTable, pool


def look_up(table: ServedTable, feature: Feature, value: Any, weights: Any) -> Tensor:
    """The activations of a feature of a `TPUEmbedding`."""
    if (runs := inputs.runs_of(value, feature.subject)) is not None:
        return _look_up_ragged(table, feature, runs, weights)
    if weights is not None:
        raise ValueError(f"{feature.subject}: dense ids take no weights. Pass the ids as a pair (values, offsets).")
    return _look_up_dense(table, feature, inputs.integers(value, "ids", feature.subject))


def _look_up_ragged(table: ServedTable, feature: Feature, runs: FlatBags, weights: Any) -> Tensor:
    count, shape, length = runs.splits.shape[0] - 1, feature.output_shape, feature.max_sequence_length
    if shape is not None and count == math.prod(shape):
        length = 0
    elif shape is not None and len(shape) > 1 and shape[-1] and count == math.prod(shape[:-1]):
        length = shape[-1]
    elif shape is not None:
        raise ValueError(
            f"{feature.subject}: the input has {count} bags, which does not fit output_shape {list(shape)}."
        )
    if length and weights is not None:
        raise ValueError(f"{feature.subject}: this is a sequence feature, which takes no weights. Scale the result.")
    if length:
        vectors = sequences(table, feature, runs, length)
    else:
        gains = None if weights is None else inputs.weights_of(weights, runs, feature.subject)
        vectors = combined(table, feature, runs, gains)
    return vectors if shape is None else vectors.reshape(*shape, table.dim)


def _look_up_dense(table: ServedTable, feature: Feature, ids: Tensor) -> Tensor:
    shape, fixed = tuple(ids.shape), feature.output_shape
    if not shape:
        raise ValueError(f"{feature.subject}: the ids have no axis. Add one for the batch.")
    is_one_each = len(shape) == 1 or (fixed is not None and len(fixed) == len(shape) and shape == fixed)
    outer, width = (shape, 1) if is_one_each else (shape[:-1], shape[-1])
    count = math.prod(outer)
    if fixed is not None and math.prod(fixed) != count:
        raise ValueError(
            f"{feature.subject}: ids of shape {list(shape)} give {list(outer)}, but output_shape is {list(fixed)}."
        )
    if fixed is None and (length := feature.max_sequence_length):
        vectors = sequences(table, feature, inputs.runs_of_width(ids, width, count), length)
        return vectors.reshape(*outer, length, table.dim)
    if is_one_each:
        vectors = one_each(table, feature, ids)
    else:
        vectors = combined(table, feature, inputs.runs_of_width(ids, width, count), None)
    return vectors.reshape(*(fixed or outer), table.dim)


def one_each(table: ServedTable, feature: Feature, ids: Tensor) -> Tensor:
    """A vector for each id: `[..., dim]`."""
    rows, _ = table.find(feature, inputs.flat(ids), lambda entry: entry // math.prod(ids.shape[1:]))
    return table.as_activations(table.take(rows)).reshape(*ids.shape, table.dim)


def sequences(table: ServedTable, feature: Feature, runs: FlatBags, length: int) -> Tensor:
    """The first `length` vectors of each bag, padded with zeros: `[bags, length, dim]`."""
    rows, _ = table.find(feature, runs.values, runs.bag_of)
    entries = runs.splits[:-1, None] + torch.arange(length, device=rows.device)
    entries = torch.where(entries < runs.splits[1:, None], entries + 1, 0)
    chosen = F.pad(rows, (1, 0), value=table.size).index_select(0, entries.reshape(-1))
    return table.as_activations(table.take(chosen)).reshape(entries.shape[0], length, table.dim)


def combined(table: ServedTable, feature: Feature, runs: FlatBags, gains: Tensor | None) -> Tensor:
    """A vector for each bag: `[bags, dim]`."""
    (rows, present), splits = table.find(feature, runs.values, runs.bag_of), runs.splits
    if feature.combiner == "max":
        values = table.take(rows)
        values = values if present is None else values.masked_fill(~present[:, None], -torch.inf)
        return table.as_activations(pool(values, splits, "max").masked_fill(_counts(splits, present) == 0, 0))
    if feature.combiner == "sum":
        return table.as_activations(table.sum(rows, splits, gains))
    if gains is None:
        sums, counts = table.sum(rows, splits, None), _counts(splits, present).clamp(min=1)
        return table.as_activations(sums / (counts if feature.combiner == "mean" else counts.to(sums.dtype).sqrt()))
    # The totals are float64, as in training, so that the squares of tiny or huge weights stay in range.
    terms = (gains if present is None else gains.masked_fill(~present, 0)).float().double()[:, None]
    totals = pool(terms, splits, "sum") if feature.combiner == "mean" else pool(terms * terms, splits, "sum").sqrt()
    sums = table.sum(rows, splits, gains)
    return table.as_activations(sums * torch.where(totals == 0, 0, 1 / totals).to(sums.dtype))


def _counts(splits: Tensor, present: Tensor | None) -> Tensor:
    """`[bags, 1]`: how many entries of each bag count."""
    before = splits if present is None else F.pad(present.long(), (1, 0)).cumsum(0).index_select(0, splits)
    return (before[1:] - before[:-1])[:, None]
