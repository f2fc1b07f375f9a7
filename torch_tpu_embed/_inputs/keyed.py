"""Reads TorchRec's `KeyedJaggedTensor` and `JaggedTensor` through their methods, without importing TorchRec."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._inputs import kinds
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.ragged import Ragged

_SUBJECT = "The KeyedJaggedTensor"


def is_keyed_jagged(value: object) -> bool:
    return all(hasattr(value, method) for method in ("keys", "values", "lengths", "weights_or_none"))


def as_ragged(value: Any) -> Any:
    """The bags of a `JaggedTensor` as a `Ragged`, and any other value as it is."""
    is_jagged = not isinstance(value, Tensor) and hasattr(value, "weights_or_none") and not hasattr(value, "keys")
    return Ragged(value.values(), value.offsets()) if is_jagged else value


def with_weights(ids: Any, weights: Any) -> tuple[Any, Any]:
    """One feature's ids, and its weights or None.

    A `JaggedTensor` becomes a `Ragged`. Its own weights count if `weights` is None, and False stands for no weights.
    """
    bags = as_ragged(ids)
    if weights is None and bags is not ids and (own := ids.weights_or_none()) is not None:
        return bags, Ragged(own, bags.row_splits)
    return bags, None if weights is None or weights is False else as_ragged(weights)


def split_keyed(keyed: Any, features: Sequence[Feature], weights: Any) -> tuple[list[Ragged], list[Ragged | None]]:
    """The ids and weights of each feature. Keys that no feature reads are left for other modules."""
    if weights is not None and weights is not False:
        raise ValueError(
            "A KeyedJaggedTensor carries its own weights. Leave `weights` out to use them, or pass weights=False to "
            f"ignore them. Received: {_checks.show(weights)}"
        )
    keys, values = list(keyed.keys()), kinds.to_array(keyed.values(), _SUBJECT)
    splits, first_bags = _bags_of(keyed, len(keys), len(values))
    gains = None if weights is False else keyed.weights_or_none()
    if gains is not None and len(gains := kinds.to_array(gains, _SUBJECT)) != len(values):
        raise ValueError(f"{_SUBJECT} has {len(gains)} weights for {len(values)} values.")
    inverse = _inverse_indices(keyed)

    all_ids, all_gains = [], []
    for feature in features:
        index = _position(feature, keys, "keys")
        own_splits = splits[first_bags[index] : first_bags[index + 1] + 1]
        entries: slice | np.ndarray
        if inverse is None:
            entries, own_splits = slice(own_splits[0], own_splits[-1]), own_splits - own_splits[0]
        else:
            bags = _bag_of_samples(feature, *inverse, len(own_splits) - 1)
            entries, own_splits = kinds.join_runs(own_splits[bags], np.diff(own_splits)[bags], feature.subject)
        all_ids.append(Ragged(values[entries], own_splits))  # type: ignore[arg-type]
        all_gains.append(None if gains is None else Ragged(gains[entries], own_splits))  # type: ignore[arg-type]
    return all_ids, all_gains


def _bags_of(keyed: Any, key_count: int, value_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The splits of the values into bags, and those of the bags into keys."""
    lengths = kinds.to_array(keyed.lengths(), _SUBJECT).reshape(-1)
    if len(lengths) and (lengths.dtype.kind not in "iu" or lengths.min() < 0):
        raise ValueError(f"{_SUBJECT}'s lengths must be integers from 0 on. Received: {_checks.show(lengths.tolist())}")
    splits = kinds.splits_of(lengths)
    if hasattr(keyed, "stride_per_key"):
        strides = keyed.stride_per_key()
    else:
        strides = [len(lengths) // max(key_count, 1)] * key_count
    if sum(strides) != len(lengths) or splits[-1] != value_count:
        raise ValueError(
            f"{_SUBJECT} has {len(lengths)} lengths that add up to {splits[-1]}, "
            f"which does not fit its {key_count} keys and {value_count} values."
        )
    return splits, kinds.splits_of(np.array(strides))


def _position(feature: Feature, keys: list[str], what: str) -> int:
    if keys.count(feature.key) != 1:
        raise ValueError(
            f"{feature.subject}: the KeyedJaggedTensor must have the key {feature.key!r} once among its {what}, but "
            f"has {_checks.show(keys)}. Set the FeatureConfig's name to one of them."
        )
    return keys.index(feature.key)


def _inverse_indices(keyed: Any) -> tuple[list[str], np.ndarray] | None:
    """Keys, and `[keys, samples]`: the bag that each sample reads, where equal bags are stored once."""
    given = keyed.inverse_indices_or_none() if hasattr(keyed, "inverse_indices_or_none") else None
    if given is None or not given[1].numel():  # TorchRec also takes an empty tensor for none.
        return None
    keys, indices = list(given[0]), kinds.to_array(given[1], _SUBJECT)
    if indices.ndim != 2 or len(indices) != len(keys) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"{_SUBJECT}'s inverse_indices must be integers of shape [{len(keys)}, samples], with a row for each of "
            f"{_checks.show(keys)}. Received: {indices.dtype} {list(indices.shape)}"
        )
    return keys, indices


def _bag_of_samples(feature: Feature, keys: list[str], indices: np.ndarray, bag_count: int) -> np.ndarray:
    bags = indices[_position(feature, keys, "inverse_indices")]
    if (invalid := (bags < 0) | (bags >= bag_count)).any():
        sample = int(invalid.argmax())
        raise ValueError(
            f"{feature.subject}, sample {sample}: its entry in inverse_indices is {bags[sample]}, which is not in "
            f"[0, {bag_count}), the bags of the key {feature.key!r}."
        )
    return bags
