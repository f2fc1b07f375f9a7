"""Turns every kind of input into one form: valid ids, the bags that they fall in, and their gains."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torch_tpu_embed._config import Keys
from torch_tpu_embed._inputs import errors
from torch_tpu_embed._inputs.kinds import Dense, Input, Jagged, Sparse
from torch_tpu_embed._keys.hashing import as_keys

_ID_DTYPES = frozenset(map(np.dtype, [np.int64, np.int32, np.uint64]))


@dataclass(frozen=True)
class Feature:
    """What the host needs to know about one feature."""

    subject: str  # how messages name it
    table: int
    table_name: str
    vocabulary_size: int
    combiner: str = "sum"
    max_sequence_length: int = 0
    output_shape: tuple[int, ...] | None = None
    padding_id: int | None = None
    drops_invalid_ids: bool = False
    key: str = ""  # in a KeyedJaggedTensor
    table_keys: Keys = None


class Bags(NamedTuple):
    """Output vector `b` is the sum of `gains[e] * table[ids[e]]` over `splits[b] <= e < splits[b + 1]`.

    Whether `splits` and `gains` are None follows from the configuration and the kind of input, never from
    the ids, so that it cannot cause a compile. For a table with keys, `make_bags` leaves the int64 keys as `ids`.
    """

    ids: np.ndarray
    splits: np.ndarray | None  # None: each bag is one id
    gains: np.ndarray | None  # None: all are 1
    shape: tuple[int, ...]  # of the output, without dim
    dropped: int = 0

    def explicit_splits(self) -> np.ndarray:
        """`splits`, also where each bag is one id."""
        return np.arange(len(self.ids) + 1) if self.splits is None else self.splits


class _Grouped(NamedTuple):
    """An input's entries by sample row, before any is removed."""

    ids: np.ndarray
    splits: np.ndarray | None
    shape: tuple[int, ...]
    sequence_length: int = 0
    columns: np.ndarray | None = None  # a sparse entry's place in its sequence

    def sample_of(self, entry: int) -> int:
        row = entry if self.splits is None else int(np.searchsorted(self.splits, entry, "right")) - 1
        per_sample = math.prod(self.shape[1:]) // (self.sequence_length or 1)
        return row // max(per_sample, 1)


def make_bags(feature: Feature, value: Input, weights: np.ndarray | None = None) -> Bags:
    """Validates one feature's input, and applies its padding, sequence length and combiner."""
    grouped = _group(feature, value)
    errors.check_size(math.prod(grouped.shape), "output vectors", feature.subject)
    ids = _as_integers(feature, grouped.ids)
    if feature.table_keys:
        ids = as_keys(ids)
    present, dropped = _present(feature, grouped, ids)
    if weights is not None:
        weights = _checked_weights(feature, grouped, weights)

    splits = grouped.splits
    if grouped.sequence_length:
        ids, splits = _spread(grouped, ids, present)
        return Bags(ids, splits, None, grouped.shape, dropped)
    if present is not None:
        kept_before = np.concatenate([[0], np.cumsum(present)])
        ids, splits = ids[present], kept_before if splits is None else kept_before[splits]
        weights = None if weights is None else weights[present]
    gains = None if grouped.splits is None or splits is None else _gains(feature.combiner, splits, weights)
    return Bags(ids, splits, gains, grouped.shape, dropped)


def _group(feature: Feature, value: Input) -> _Grouped:
    if isinstance(value, Jagged):
        return _group_jagged(feature, value)
    shape = value.values.shape if isinstance(value, Dense) else value.shape
    if not shape:
        raise ValueError(f"{feature.subject}: Only rank 1 and above dense tensor is supported. Add an axis.")
    length = feature.max_sequence_length if feature.output_shape is None else 0
    one_each = len(shape) == 1 or (isinstance(value, Dense) and shape == feature.output_shape)
    outer, width = (shape, 1) if one_each else (shape[:-1], shape[-1])
    count = math.prod(outer)
    errors.check_size(count, "bags", feature.subject)
    if feature.output_shape is not None and math.prod(feature.output_shape) != count:
        raise ValueError(
            f"{feature.subject}: Inconsistent shape founded for input feature. Its input of shape "
            f"{list(shape)} gives {list(outer)}, but output_shape is {list(feature.output_shape)}."
        )
    outer = feature.output_shape or outer
    if isinstance(value, Sparse):
        splits = np.concatenate([[0], np.cumsum(np.bincount(value.rows, minlength=count))])
        if length and len(shape) == 2:
            return _Grouped(value.values, splits, (*outer, length), length, value.columns)
        return _Grouped(value.values, splits, outer)
    ids = value.values.reshape(-1)
    if length:
        return _Grouped(ids, np.arange(count + 1) * width, (*outer, length), length)
    return _Grouped(ids, None if width == 1 else np.arange(count + 1) * width, outer)


def _group_jagged(feature: Feature, value: Jagged) -> _Grouped:
    rows, shape, length = len(value.splits) - 1, feature.output_shape, feature.max_sequence_length
    if shape is None:
        return _Grouped(*value, (rows, length) if length else (rows,), length)
    if rows == math.prod(shape):
        return _Grouped(*value, shape)
    if len(shape) > 1 and shape[-1] and rows == math.prod(shape[:-1]):
        return _Grouped(*value, shape, shape[-1])
    raise ValueError(
        f"{feature.subject}: the input has {rows} rows, which does not fit output_shape {list(shape)}. The "
        "product of output_shape, without its last axis for sequences, should be the factor of the input data "
        "batch size that equals it."
    )


def _as_integers(feature: Feature, ids: np.ndarray) -> np.ndarray:
    if ids.dtype in _ID_DTYPES:
        return ids
    if ids.dtype.kind not in "iu" and len(ids):
        fix = "convert them with .long(), or an array with .astype('int64'), once missing values are filled"
        if errors.holds_text(ids):
            fix = errors.HASH_STRINGS
        elif ids.dtype.kind == "f" and feature.table_keys:
            fix = errors.KEYS_AS_FLOATS
        elif ids.dtype.kind == "O":
            fix = "for a column of lists, use Ragged.from_lists(column)"
        raise ValueError(f"{feature.subject}: ids must be integers. Received {ids.dtype}; {fix}.")
    return ids.astype(np.int64)


def _present(feature: Feature, grouped: _Grouped, ids: np.ndarray) -> tuple[np.ndarray | None, int]:
    """Which entries count (None if all do, by configuration), and how many invalid ids are dropped."""
    present = None if feature.padding_id is None else ids != feature.padding_id
    if feature.table_keys:
        return present, 0
    unsigned: np.ndarray = ids.view(np.uint32 if ids.itemsize == 4 else np.uint64)  # negative ids become large
    size = feature.vocabulary_size
    if not feature.drops_invalid_ids and (not len(ids) or unsigned.max() < size):
        return present, 0
    invalid = unsigned >= size if present is None else (unsigned >= size) & present
    if feature.drops_invalid_ids:
        return ~invalid if present is None else present & ~invalid, int(invalid.sum())
    if invalid.any():
        entry = int(invalid.argmax())
        sample = grouped.sample_of(entry)
        raise errors.invalid_id(feature.subject, sample, int(ids[entry]), feature.table_name, size)
    return present, 0


def _checked_weights(feature: Feature, grouped: _Grouped, weights: np.ndarray) -> np.ndarray:
    if grouped.sequence_length:
        raise ValueError(
            f"{feature.subject}: weights were given, but this is a sequence feature, whose ids are not "
            "combined. Pass weights=False, and scale the result."
        )
    if weights.dtype.kind not in "fiub":
        raise ValueError(f"{feature.subject}: weights must be real numbers. Received {weights.dtype}.")
    with np.errstate(over="ignore"):
        narrowed = weights.astype(np.float32)
    if not (finite := np.isfinite(narrowed)).all():
        entry = int(finite.argmin())
        raise errors.invalid_weight(feature.subject, grouped.sample_of(entry), weights[entry])
    return narrowed


def bag_of_entries(splits: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(splits) - 1, dtype=np.int32), np.diff(splits))


def _spread(grouped: _Grouped, ids: np.ndarray, present: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Gives each entry of a sequence its own bag. An absent entry leaves a gap."""
    assert grouped.splits is not None
    rows = bag_of_entries(grouped.splits)
    columns = np.arange(len(ids)) - grouped.splits[rows] if grouped.columns is None else grouped.columns
    keep = columns < grouped.sequence_length
    if present is not None:
        keep &= present
    filled = np.zeros(math.prod(grouped.shape) + 1, np.int64)
    filled[1 + rows[keep].astype(np.int64) * grouped.sequence_length + columns[keep]] = 1
    return ids[keep], np.cumsum(filled)


def _gains(combiner: str, splits: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
    if combiner == "sum":
        return weights
    lengths = np.diff(splits)
    if weights is None:
        totals = lengths.astype(np.float64)
    else:
        terms = weights if combiner == "mean" else np.square(weights, dtype=np.float64)
        totals = np.bincount(bag_of_entries(splits), terms, len(lengths)).astype(np.float64)
    denominators = totals if combiner == "mean" else np.sqrt(totals)
    scales = np.divide(1, denominators, out=np.zeros_like(totals), where=denominators != 0)
    if weights is None:
        return np.repeat(scales.astype(np.float32), lengths)
    return (np.repeat(scales, lengths) * weights).astype(np.float32)
