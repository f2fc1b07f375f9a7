"""Reads TorchRec's `KeyedJaggedTensor` through its methods, without importing TorchRec."""

from collections.abc import Sequence
from typing import Any

from torch_tpu_embed import _checks
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.ragged import Ragged


def is_keyed_jagged(value: object) -> bool:
    return all(hasattr(value, method) for method in ("keys", "values", "lengths", "weights_or_none"))


def split_keyed(keyed: Any, features: Sequence[Feature]) -> tuple[list[Ragged], list[Ragged | None]]:
    """The ids and weights of each feature. Keys that no feature reads are left for other modules."""
    keys, values, weights = list(keyed.keys()), keyed.values(), keyed.weights_or_none()
    splits = Ragged.from_lengths(values, keyed.lengths().reshape(-1)).row_splits
    if hasattr(keyed, "stride_per_key"):
        strides = keyed.stride_per_key()
    else:
        strides = [(len(splits) - 1) // max(len(keys), 1)] * len(keys)
    if sum(strides) != len(splits) - 1 or splits[-1] != len(values):
        raise ValueError(
            f"The KeyedJaggedTensor has {len(splits) - 1} lengths that add up to {int(splits[-1])}, "
            f"which does not fit its {len(keys)} keys and {len(values)} values."
        )
    if weights is not None and len(weights) != len(values):
        raise ValueError(f"The KeyedJaggedTensor has {len(weights)} weights for {len(values)} values.")

    ids, gains = [], []
    for feature in features:
        if keys.count(feature.key) != 1:
            raise ValueError(
                f"{feature.subject}: the KeyedJaggedTensor must have the key {feature.key!r} once, but has "
                f"{_checks.show(keys)}. Set the FeatureConfig's name to one of them."
            )
        index = keys.index(feature.key)
        first = sum(strides[:index])
        own_splits = splits[first : first + strides[index] + 1]
        run, own_splits = slice(int(own_splits[0]), int(own_splits[-1])), own_splits - own_splits[0]
        ids.append(Ragged(values[run], own_splits))
        gains.append(None if weights is None else Ragged(weights[run], own_splits))
    return ids, gains
