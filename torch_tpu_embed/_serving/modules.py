"""The modules that stand in for a `TPUEmbedding`, and for the drop-ins that `torch.nn`'s own cannot replace."""

import copyreg
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from torch_tpu_embed import _checks
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._serving import inputs, lookups
from torch_tpu_embed._serving.table import ServedTable

_SUBCLASS = "served for the subclass"  # A pickle names a user's class under this key.


class ServedTables(nn.Module):
    """The tables of a served `TPUEmbedding`, by name.

    They are registered under their numbers, since `torch.export` would read a name with a dot as a path.
    """

    def __init__(self, tables: Mapping[str, ServedTable]) -> None:
        super().__init__()
        self.numbers = {name: str(number) for number, name in enumerate(tables)}
        for name, number in self.numbers.items():
            self.add_module(number, tables[name])

    def __getitem__(self, name: str) -> ServedTable:
        if name not in self.numbers:
            raise KeyError(f"There is no table named {name!r}. The tables are {_checks.show(list(self))}.")
        return getattr(self, self.numbers[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)


class ServedFeatures(nn.Module):
    """A served `TPUEmbedding`. Its attributes are plain values, which a pickle may hold."""

    tables: ServedTables
    skeleton: Any  # the structure of the features, around leaves of None
    features: list[dict[str, Any]]  # the fields of each `Feature`

    def forward(self, features: Any, weights: Any = None) -> Any:
        """Each feature is dense ids, a pair `(values, offsets)`, a `Ragged`, or None to skip it.

        A ragged feature's weights come in the same form, or as one tensor with a weight for each id.
        """
        structure = Structure(self.skeleton)
        all_ids = structure.flatten(features, "features", optional=True, pairs=True)
        all_weights = structure.flatten(weights, "weights", optional=True, pairs=True)
        if all(ids is None for ids in all_ids):
            raise ValueError("Every feature is None. Give at least one.")
        activations = [
            None if ids is None else lookups.look_up(self.tables[one["table_name"]], Feature(**one), ids, gains)
            for one, ids, gains in zip(self.features, all_ids, all_weights)
        ]
        return structure.unflatten(activations)


class _ServedDropIn(nn.Module):
    """It keeps the attributes of `torch.nn`'s module, and its rows are in `table`."""

    table: ServedTable
    feature: dict[str, Any]  # the fields of its `Feature`

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "keys", "read_rows", "write_rows", "reset_rows"):
            return getattr(self.table, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(
                "A served table's rows are in .table, so no lookup would read a new .weight. Use write_rows."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _SUBCLASS in state:
            served: type = type(self)
            self.__class__, state = served_class(served, state[_SUBCLASS]), state["state"]
        nn.Module.__setstate__(self, state)


class ServedEmbedding(_ServedDropIn, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        feature = Feature(**self.feature)
        if feature.table_keys:  # A padding key has no row of its own.
            feature = dataclasses.replace(feature, padding_id=self.padding_idx)
        return lookups.one_each(self.table, feature, inputs.integers(input, "ids", feature.subject))


class ServedEmbeddingBag(_ServedDropIn, nn.EmbeddingBag):
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        feature = dataclasses.replace(Feature(**self.feature), combiner=self.mode, padding_id=self.padding_idx)
        subject, weights = feature.subject, per_sample_weights
        if weights is not None and self.mode != "sum":
            raise NotImplementedError(f"per_sample_weights is only supported for mode='sum' (got mode='{self.mode}').")
        ids = input if isinstance(input, Ragged) else inputs.integers(input, "ids", subject)
        if (offsets is None) != (isinstance(ids, Ragged) or ids.ndim == 2):
            raise ValueError(f"{subject}: pass 1D ids with offsets, or else 2D ids or a Ragged with none.")
        if isinstance(ids, Ragged):
            runs = inputs.runs_at(ids.values, ids.row_splits, True, subject)
        elif offsets is not None:
            runs = inputs.runs_at(ids, offsets, self.include_last_offset, subject)
        else:
            runs = inputs.runs_of_width(ids, ids.shape[1], ids.shape[0])
            if weights is not None and inputs.dense(weights, "weights", subject).shape != ids.shape:
                raise ValueError(f"{subject}: per_sample_weights must have the shape of the input, {list(ids.shape)}.")
            weights = None if weights is None else weights.reshape(-1)
        gains = None if weights is None else inputs.weights_of(weights, runs, subject)
        return lookups.combined(self.table, feature, runs, gains)


@functools.cache
def served_class(served: type, subclass: type) -> type[Any]:
    """A class like `served` that keeps the methods of a user's subclass of `torch.nn`'s module."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        """The new class has no name to be pickled under, so the module starts as a `served` and changes its class."""
        return copyreg._reconstructor, (served, object, None), {_SUBCLASS: subclass, "state": self.__getstate__()}  # type: ignore[attr-defined]

    return type(subclass.__name__, (served, subclass), {"__reduce_ex__": reduce})
