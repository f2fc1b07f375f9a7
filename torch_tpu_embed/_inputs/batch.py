"""`Batch`, and `Inputs`, which makes one from a user's features."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_tpu_embed._config import Hashed, Vocabulary
from torch_tpu_embed._inputs import errors, kinds
from torch_tpu_embed._inputs.bags import Bags, Feature, make_bags
from torch_tpu_embed._inputs.entries import StackBatch, stack_bags
from torch_tpu_embed._inputs.key_batch import KeyBatch
from torch_tpu_embed._inputs.keyed import is_keyed_jagged, split_keyed, with_weights
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._keys.hashing import hashed_rows
from torch_tpu_embed._plan import RowMap, StackPlan
from torch_tpu_embed._spans import span

# This stands for a feature that was given as None. To its stack it is a feature with no samples.
SKIPPED = Bags(np.empty(0, np.int64), None, None, (0,))


class Batch:
    """Checked, deduplicated ids, as `TPUEmbedding.prepare` returns them. Its constructor and contents are private.

    It holds no tensors, so loaders leave it on the host. Bad input travels inside it and is raised by the
    lookup, because `MpDeviceLoader` would turn an exception into a silent end of the epoch. It is pickled to travel
    between processes that run the same version of this package, and is no format for storing data.

    Example:
        >>> embedding = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(100, 4)), te.SGD())
        >>> batch = embedding.prepare(te.Ragged.from_lists([[3, 14], [15]]))
        >>> batch, embedding(batch).shape
        (Batch(ids=3), torch.Size([2, 4]))
    """

    __slots__ = ("_dropped", "_error", "_fingerprint", "_skipped", "_stacks")

    def __init__(
        self,
        fingerprint: str,
        stacks: Sequence[StackBatch | KeyBatch],
        dropped: Sequence[int],
        error: Exception | None,
        skipped: tuple[int, ...] = (),
    ) -> None:
        self._fingerprint, self._stacks, self._dropped, self._error = fingerprint, stacks, dropped, error
        self._skipped = skipped

    def __repr__(self) -> str:
        if self._error:
            return f"Batch(error={self._error!r})"
        return f"Batch(ids={sum(map(_id_count, self._stacks))})"


def _id_count(share: StackBatch | KeyBatch) -> int:
    if isinstance(share, KeyBatch):
        return sum(len(bags.ids) for bags in share.bags)
    return sum(len(part.addresses) for part in share.parts)


class Contents(NamedTuple):
    """What a `Batch` holds. With an `error`, the rest is empty."""

    stacks: Sequence[StackBatch | KeyBatch]
    dropped: Sequence[int]  # how many invalid ids each feature lost
    error: Exception | None
    skipped: tuple[int, ...] = ()  # the features that were given as None


class Route(NamedTuple):
    """The features that read one stack, in the order of their tables."""

    row_map: RowMap
    features: tuple[int, ...]
    members: tuple[int, ...]  # the table of each of the features
    parts: int

    def members_read(self, skipped: Sequence[int]) -> frozenset[int]:
        """The tables that are read by a feature other than the `skipped` ones."""
        return frozenset(member for feature, member in zip(self.features, self.members) if feature not in skipped)


def plan_routes(features: Sequence[Feature], plans: Sequence[StackPlan], parts: int) -> list[Route]:
    routes = []
    for plan in plans:
        member_of = {table: member for member, table in enumerate(plan.tables)}
        readers = sorted((member_of[one.table], i) for i, one in enumerate(features) if one.table in member_of)
        members, numbers = zip(*readers)
        routes.append(Route(plan.row_map, numbers, members, min(parts, plan.row_map.shards)))
    return routes


class Inputs:
    """Turns a module's features into batches. It never changes, so copies of it in loader workers stay right."""

    def __init__(self, structure: Structure, features: Sequence[Feature], routes: Sequence[Route]) -> None:
        self.structure, self.features, self.routes = structure, tuple(features), list(routes)
        description = repr((structure.outline(), self.features, self.routes))
        self._fingerprint = hashlib.sha256(description.encode()).hexdigest()

    def pickled(self) -> dict[str, Any]:
        """The plain values that `restore` takes."""
        return {
            "structure": self.structure.skeleton(),
            "features": [dict(vars(feature)) for feature in self.features],
            "routes": [(route.row_map.sizes, route.row_map.shards, *route[1:]) for route in self.routes],
        }

    @staticmethod
    def restore(pickled: dict[str, Any]) -> "Inputs":
        routes = [Route(RowMap(sizes, shards), *rest) for sizes, shards, *rest in pickled["routes"]]
        return Inputs(Structure(pickled["structure"]), [Feature(**one) for one in pickled["features"]], routes)

    def read(self, features: Any, weights: Any) -> list[Bags]:
        """The checked bags of each feature, or `SKIPPED`."""
        all_ids: Sequence[Any]
        all_weights: Sequence[Any]
        if is_keyed_jagged(features):
            all_ids, all_weights = split_keyed(features, self.features, weights)
        else:
            all_ids = self.structure.flatten(features, "features", optional=True)
            given = (
                [False] * len(all_ids)
                if weights is False
                else self.structure.flatten(weights, "weights", optional=True)
            )
            all_ids, all_weights = zip(*map(with_weights, all_ids, given))
        inputs = {i: kinds.read(ids, self.features[i].subject) for i, ids in enumerate(all_ids) if ids is not None}
        if not inputs:
            raise ValueError("Every feature is None. Give at least one; Tensor, SparseTensor or RaggedTensor expected.")
        for route in self.routes:
            errors.check_size(sum(inputs[i].values.size for i in route.features if i in inputs), "ids", "One lookup")
        bags = [SKIPPED] * len(self.features)
        for number, ids in inputs.items():
            feature, weight = self.features[number], all_weights[number]
            gains = None if weight is None else kinds.read_weights(weight, ids, feature.subject)
            bags[number] = make_bags(feature, ids, gains)
        return bags

    def pack(self, read: Callable[[], Sequence[Bags]]) -> Batch:
        """The batch of the bags that `read` returns, one for each feature, or of the error that it raises."""
        try:
            with span("prepare"):
                bags = read()
                stacks = [self._share(route, bags) for route in self.routes]
        except Exception as error:
            return Batch(self._fingerprint, (), (), error)
        skipped = tuple(number for number, feature in enumerate(bags) if feature is SKIPPED)
        return Batch(self._fingerprint, stacks, [feature.dropped for feature in bags], None, skipped)

    def _share(self, route: Route, bags: Sequence[Bags]) -> StackBatch | KeyBatch:
        """Vocabularies have stacks of their own, and only the training process knows their rows."""
        if isinstance(self.features[route.features[0]].table_keys, Vocabulary):
            return KeyBatch.of(route.members, [bags[i] for i in route.features])
        own = [with_hashed_rows(self.features[i], bags[i]) for i in route.features]
        return stack_bags(route.row_map, route.members, own, route.parts)

    def unpack(self, batch: Batch) -> Contents:
        """The only way into a batch. One that was made for other tables has only an error."""
        if batch._fingerprint != self._fingerprint:
            error = ValueError(
                "This Batch was prepared for another configuration of tables, features or shards, or by another "
                "version of this package. Make it with this module's own prepare."
            )
            return Contents((), (), error)
        return Contents(batch._stacks, batch._dropped, batch._error, batch._skipped)


def with_hashed_rows(feature: Feature, bags: Bags) -> Bags:
    if not isinstance(feature.table_keys, Hashed):
        return bags
    return bags._replace(ids=hashed_rows(bags.ids, feature.table_keys.seed, feature.vocabulary_size))
