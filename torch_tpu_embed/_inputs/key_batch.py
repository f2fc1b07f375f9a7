"""`KeyBatch`: a batch's lookups in a stack of vocabularies, before anyone has said which row a key has."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.errors import check_size


class Query(NamedTuple):
    """What is asked of one vocabulary."""

    keys: np.ndarray  # distinct and ascending
    counts: np.ndarray  # how often each occurs


def query_of(keys: np.ndarray) -> tuple[Query, np.ndarray]:
    """The query for int64 keys, and the place of each in it."""
    from torch_tpu_embed._keys.distinct import distinct_keys

    distinct, counts, places = distinct_keys(keys)
    return Query(distinct, counts), places


class KeyBatch(NamedTuple):
    """It shares no memory with the user's input."""

    queries: tuple[Query, ...]  # by member
    bags: tuple[Bags, ...]  # by feature, with each key's place in its table's query as its id

    @staticmethod
    def of(members: Sequence[int], bags: Sequence[Bags]) -> "KeyBatch":
        """`bags[i]` holds keys of the stack's table number `members[i]`. The members ascend, and none is left out."""
        check_size(sum(math.prod(feature.shape) for feature in bags), "output vectors", "One lookup")
        queries, placed = [], []
        for member in range(members[-1] + 1):
            own = [feature for feature, table in zip(bags, members) if table == member]
            query, places = query_of(np.concatenate([feature.ids for feature in own]))
            queries.append(query)
            for feature, ids in zip(own, np.split(places, np.cumsum([len(one.ids) for one in own]))):
                # Any key may turn out to have no row, so even bags of one id need their splits.
                gains = None if feature.gains is None else feature.gains.copy()
                placed.append(Bags(ids, feature.explicit_splits().copy(), gains, feature.shape))
        return KeyBatch(tuple(queries), tuple(placed))

    def with_keys(self, members: Sequence[int]) -> list[Bags]:
        """The inverse of `of`."""
        return [bags._replace(ids=self.queries[member].keys[bags.ids]) for member, bags in zip(members, self.bags)]

    def with_rows(self, members: Sequence[int], rows: Sequence[np.ndarray]) -> list[Bags]:
        """The bags with rows as ids, given the row or -1 of each key of each query.

        A key with no row is left out. The gains were computed with it, so it still counts in its bag's mean.
        """
        resolved = []
        for member, (places, splits, gains, shape, _) in zip(members, self.bags):
            ids = rows[member].take(places)
            if len(ids) and ids.min() < 0:
                known = ids >= 0
                ids, gains = ids[known], None if gains is None else gains[known]
                splits = np.concatenate([[0], np.cumsum(known)])[splits]
            resolved.append(Bags(ids, splits, gains, shape))
        return resolved
