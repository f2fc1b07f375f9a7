"""`KeyStage`: the part of one lookup that turns keys into rows, on the host, before rows are sharded."""

import types
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.capacity import Sizes
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.vocabulary.key_map import Admitted, Claim, KeyMap
from torch_tpu_embed._core.vocabulary.new_rows import write_new_rows
from torch_tpu_embed._core.vocabulary.owners import Requests
from torch_tpu_embed._core.vocabulary.pins import Pin
from torch_tpu_embed._inputs.batch import Route
from torch_tpu_embed._inputs.entries import StackBatch, stack_bags
from torch_tpu_embed._inputs.key_batch import KeyBatch, Query

Claims = Mapping[int, Claim]  # by member
NO_CLAIMS: Claims = types.MappingProxyType({})


class KeyStage:
    """Making it changes nothing. Tables go by their numbers in their module."""

    def __init__(
        self,
        key_maps: Mapping[int, KeyMap],
        stacks: Sequence[Stack],
        shares: Sequence[StackBatch | KeyBatch],
        learning: Collection[int],
        *,
        repeated: bool,
    ) -> None:
        """`learning` are the tables for which this is a training lookup. A `repeated` one is run by a backward."""
        self._key_maps, self._stacks, self._shares, self._is_repeated = key_maps, stacks, shares, repeated
        self._learning = learning
        self._queries: dict[int, Query] = {
            table: query
            for stack, share in zip(stacks, shares)
            if isinstance(share, KeyBatch)
            for table, query in zip(stack.plan.tables, share.queries)
        }
        self._pins: dict[int, Pin] = {}
        self._admitted: dict[int, list[Admitted]] = {}
        self.error: Exception | None = None  # why `resolve` must not be called
        self._first_answers = {table: self._first_answer(table) for table in self._queries} if repeated else {}

    def _first_answer(self, table: int) -> np.ndarray | None:
        """A recomputation must read what its first run read, though later lookups may have admitted more keys."""
        answers = self._key_maps[table].pins.answers_to(self._queries[table].keys)
        if any(not np.array_equal(answers[0], other) for other in answers[1:]):
            self.error = RuntimeError(
                f"Table {self._key_maps[table].name!r} was asked twice for the same keys and admitted some in "
                "between, so it cannot tell which lookup is being recomputed. Look up outside the checkpointed "
                "function, and pass the activations in."
            )
        return answers[0] if answers else None

    def resolve(self, routes: Sequence[Route]) -> list[StackBatch]:
        """Each stack's share of the batch, with rows for keys. It admits keys, and every rank must call."""
        key_maps = {table: self._key_maps[table] for table in self._queries}
        requests = Requests([one.sharding for one in key_maps.values()], list(self._queries.values()))
        served = [self._serve(table, asked) for table, asked in zip(key_maps, requests.received)]
        rows = dict(zip(key_maps, requests.answer(served)))
        self._age_waiting()
        for table, query in self._queries.items():
            if (first := self._first_answers.get(table)) is not None:
                rows[table] = first
            elif not self._is_repeated:
                self._pins[table].keys, self._pins[table].rows = query.keys, rows[table]
                key_maps[table].unknown_count += int(query.counts[rows[table] < 0].sum())
        resolved = []
        for route, stack, share in zip(routes, self._stacks, self._shares):
            if isinstance(share, KeyBatch):
                bags = share.with_rows(route.members, [rows[table] for table in stack.plan.tables])
                share = stack_bags(route.row_map, route.members, bags, route.parts)
            resolved.append(share)
        return resolved

    def _serve(self, table: int, asked: Sequence[Query]) -> list[np.ndarray]:
        key_map = self._key_maps[table]
        if table in self._learning:
            local_rows, self._admitted[table] = key_map.learn(asked)
        else:
            local_rows = key_map.find(asked)
        self._pins[table] = key_map.pin(asked, local_rows, has_learned=table in self._learning)
        return local_rows

    def _age_waiting(self) -> None:
        counting = [self._key_maps[table] for table in self._admitted if self._key_maps[table].policy.min_count > 1]
        if counting:
            totals = np.sum(counting[0].gather(np.array([one.recently_waiting for one in counting])), 0)
            for key_map, total in zip(counting, totals):
                key_map.age_waiting(total)

    def write_new_rows(self, capacities: Sequence[Sizes]) -> None:
        """No shard has more new rows than it serves, so padding them to that number adds no compile."""
        for stack, (*_, run) in zip(self._stacks, capacities):
            tables, row_map = enumerate(stack.plan.tables), stack.plan.row_map
            new = {member: (self._key_maps[n], self._admitted[n]) for member, n in tables if n in self._admitted}
            if new:
                length = min(run * row_map.shards, row_map.rows) if stack.runtime.static_shapes else None
                write_new_rows(stack, new, length)
        for table in self._admitted:
            self._key_maps[table].commit()

    def warn_if_full(self) -> None:
        for key_map in (self._key_maps[table] for table in self._admitted):
            if key_map.has_refused_keys and not key_map.has_warned:
                key_map.has_warned = True
                warn(f"Table {key_map.name!r} is full, so new keys read zeros and learn nothing. {key_map.why_full()}")

    def claims(self, stack: Stack) -> Claims:
        """What keeps the rows of this lookup in one stack from being evicted."""
        tables = enumerate(stack.plan.tables)
        return {member: Claim(self._key_maps[n], self._pins[n]) for member, n in tables if n in self._pins}
