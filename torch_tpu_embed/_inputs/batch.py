"""`Batch`, and the callable that makes one from a user's features."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_tpu_embed._inputs import kinds
from torch_tpu_embed._inputs.bags import Bags, Feature, make_bags
from torch_tpu_embed._inputs.entries import StackBatch, stack_bags
from torch_tpu_embed._inputs.keyed import is_keyed_jagged, split_keyed
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._plan import RowMap, Stack


class Batch:
    """Checked, deduplicated ids, as `TPUEmbedding.prepare` returns them. Its contents are private.

    It holds no tensors, so loaders leave it on the host. Bad input travels inside it and is raised by the
    lookup, because `MpDeviceLoader` would turn an exception into a silent end of the epoch.
    """

    __slots__ = ("_dropped", "_error", "_fingerprint", "_stacks")

    def __init__(
        self, fingerprint: str, stacks: Sequence[StackBatch], dropped: Sequence[int], error: Exception | None
    ) -> None:
        self._fingerprint, self._stacks, self._dropped, self._error = fingerprint, stacks, dropped, error

    def __repr__(self) -> str:
        if self._error:
            return f"Batch(error={self._error!r})"
        return f"Batch(ids={sum(len(part.keys) for stack in self._stacks for part in stack.parts)})"


class Route(NamedTuple):
    """The features that read one stack, in the order of their tables."""

    row_map: RowMap
    features: tuple[int, ...]
    members: tuple[int, ...]
    parts: int


class Preparer:
    """The host half of a lookup: `prepare(features, weights=None) -> Batch`.

    It is small, stateless and picklable, so it can run in loader workers.
    """

    def __init__(self, structure: Structure, features: Sequence[Feature], stacks: Sequence[Stack], parts: int) -> None:
        self._structure, self._features = structure, tuple(features)
        self._routes = []
        for stack in stacks:
            member_of = {table: member for member, table in enumerate(stack.tables)}
            readers = sorted((member_of[f.table], i) for i, f in enumerate(features) if f.table in member_of)
            members, indices = zip(*readers)
            self._routes.append(Route(stack.row_map, indices, members, parts if stack.rule else 1))
        description = repr((structure.outline(), self._features, self._routes))
        self._fingerprint = hashlib.sha256(description.encode()).hexdigest()

    def __call__(self, features: Any, weights: Any = None) -> Batch:
        return self._pack(lambda: self._read(features, weights))

    def _pack(self, read: Callable[[], Sequence[Bags]]) -> Batch:
        """The batch of the bags that `read` returns, one for each feature, or of the error that it raises."""
        try:
            bags = read()
            stacks = [
                stack_bags(route.row_map, route.members, [bags[i] for i in route.features], route.parts)
                for route in self._routes
            ]
        except Exception as error:
            return Batch(self._fingerprint, (), (), error)
        return Batch(self._fingerprint, stacks, [feature.dropped for feature in bags], None)

    def _error_in(self, batch: Batch) -> Exception | None:
        if batch._fingerprint != self._fingerprint:
            return ValueError(
                "This Batch was prepared for another configuration of tables, features or shards. "
                "Make it with this module's own prepare."
            )
        return batch._error

    def _read(self, features: Any, weights: Any) -> list[Bags]:
        all_ids: Sequence[Any]
        if is_keyed_jagged(features):
            if weights is not None:
                raise ValueError("A KeyedJaggedTensor carries its own weights. Leave `weights` out.")
            all_ids, all_weights = split_keyed(features, self._features)
        else:
            all_ids = self._structure.flatten(features, "features")
            all_weights = self._structure.flatten(weights, "weights", optional=True)
        bags = []
        for feature, value, weight in zip(self._features, all_ids, all_weights):
            ids = kinds.read(value, feature.subject)
            gains = None if weight is None else kinds.read_weights(weight, ids, feature.subject)
            bags.append(make_bags(feature, ids, gains))
        return bags
