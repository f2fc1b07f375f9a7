"""`Requests`: takes keys to the shards that own them, and their rows back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torch_tpu_embed._exchange.base import ONE_PROCESS
from torch_tpu_embed._exchange.ranks import Ranks
from torch_tpu_embed._inputs.key_batch import Query, query_of
from torch_tpu_embed._keys.hashing import shard_of


class Sharding(NamedTuple):
    """How a vocabulary is divided. This process holds all shards, or else the one of its rank."""

    shards: int = 1
    ranks: Ranks = ONE_PROCESS

    @property
    def own(self) -> range:
        return range(self.ranks.rank, self.shards, self.ranks.size)


class Requests:
    """The queries of several vocabularies, which travel together. Every rank must make one, and then `answer` it."""

    def __init__(self, shardings: Sequence[Sharding], queries: Sequence[Query]) -> None:
        self._picks = [_by_shard(query.keys, sharding.shards) for sharding, query in zip(shardings, queries)]
        # For each vocabulary, this has what all ranks ask of each shard that this process holds.
        self.received = [
            [Query(query.keys[pick], query.counts[pick]) for pick in picks]
            for query, picks in zip(queries, self._picks)
        ]
        self._places: dict[int, list[np.ndarray]] = {}  # of each rank's keys in `received`, if a group shares them
        remote = [number for number, sharding in enumerate(shardings) if sharding.ranks.size > 1]
        self._ranks = shardings[remote[0]].ranks if remote else ONE_PROCESS
        messages = [[np.concatenate(query) for query in self.received[number]] for number in remote]
        for number, by_rank in zip(remote, self._swap(messages)):
            keys, counts = np.concatenate([message.reshape(2, -1) for message in by_rank], 1)
            merged, places = query_of(keys)
            totals = np.bincount(places, counts, len(merged.keys)).astype(np.int64)
            self.received[number] = [Query(merged.keys, totals)]
            self._places[number] = np.split(places, np.cumsum([len(message) // 2 for message in by_rank])[:-1])

    def answer(self, local_rows: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """From a local row or -1 for each key of `received`, the row or -1 of each key of this rank's queries."""
        by_shard = list(local_rows)
        messages = [[local_rows[number][0][own] for own in places] for number, places in self._places.items()]
        for number, by_rank in zip(self._places, self._swap(messages)):
            by_shard[number] = by_rank
        return [_join(picks, answers) for picks, answers in zip(self._picks, by_shard)]

    def _swap(self, messages: Sequence[Sequence[np.ndarray]]) -> list[Sequence[np.ndarray]]:
        """One all-to-all of int64 arrays, which are by vocabulary and then by rank."""
        if not messages:
            return []
        sent = [torch.from_numpy(np.concatenate([list(map(len, arrays)), *arrays])) for arrays in zip(*messages)]
        count, received = len(messages), [tensor.numpy() for tensor in self._ranks.all_to_all(sent)]
        return list(zip(*(np.split(one[count:], np.cumsum(one[: count - 1])) for one in received)))


def _by_shard(keys: np.ndarray, shards: int) -> Sequence[np.ndarray | slice]:
    """What picks each shard's keys, in their order."""
    if shards == 1:
        return [slice(None)]
    owners = shard_of(keys, shards)
    order = np.argsort(owners.astype(np.min_scalar_type(shards)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(owners, minlength=shards))[:-1])


def _join(picks: Sequence[np.ndarray | slice], local_rows: Sequence[np.ndarray]) -> np.ndarray:
    if len(picks) == 1:
        return local_rows[0]
    rows = np.empty(sum(map(len, local_rows)), np.int64)
    for shard, (pick, own) in enumerate(zip(picks, local_rows)):
        rows[pick] = np.where(own < 0, -1, own * len(picks) + shard)
    return rows
