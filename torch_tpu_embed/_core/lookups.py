"""`Lookups`: takes a module's batches from the host to its stacks, in step with the other ranks."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from torch_tpu_embed._core.capacity import Capacity, Sizes
from torch_tpu_embed._core.device_checks import DeviceChecks
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.stack import Contribution, Stack
from torch_tpu_embed._core.usage import LatestLookup
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._core.vocabulary.stage import NO_CLAIMS, Claims, KeyStage
from torch_tpu_embed._exchange.ranks import Ranks
from torch_tpu_embed._inputs.batch import Batch, Contents, Inputs
from torch_tpu_embed._inputs.entries import StackBatch
from torch_tpu_embed._plan import ceil_div
from torch_tpu_embed._spans import span


class Accepted(NamedTuple):
    """One stack's share of a batch that every rank has found valid, with the sizes that they agreed on."""

    batch: StackBatch
    needs: Sizes
    capacity: Sizes
    skipped: tuple[int, ...]  # the module's features that were given as None
    claims: Claims = NO_CLAIMS


class Record(NamedTuple):
    """One stack's share of a lookup: what its gradient will need."""

    stack: Stack
    saved: Any
    features: Sequence[int]
    members: frozenset[int]  # the tables that were read
    fixed_id: int | None = None  # a row that was read but gets no gradient
    claims: Claims = NO_CLAIMS

    def contribution(self, gradients: Sequence[Tensor | None], members: frozenset[int]) -> Contribution:
        """The row gradients of `members`, from the gradients of all of the module's activations."""
        with span("gradient"), self.stack.runtime.tracing():
            gradient = self.stack.gradient(self.saved, [gradients[feature] for feature in self.features])
        contribution = Contribution(gradient, members, self.fixed_id)
        for member, claim in self.claims.items():
            if (freed := claim.freed_rows()) is not None:
                contribution = self._without_rows(contribution, member, freed)
        return contribution

    def _without_rows(self, contribution: Contribution, member: int, local_rows: Sequence[np.ndarray]) -> Contribution:
        assert isinstance(self.stack, RowStack)
        with self.stack.runtime.tracing():
            (kept,) = self.stack.without_rows(self.stack.merge([contribution]), member, local_rows)
        return Contribution(kept, contribution.members)


class Lookups:
    """What outlasts one lookup: vocabularies, capacities, counts, checks that have yet to run, and queued batches.

    It holds no tables. Each call is given the stacks, one for each route of `inputs`.
    """

    def __init__(self, inputs: Inputs, ranks: Ranks, subject: str, key_maps: dict[int, KeyMap]) -> None:
        """`subject` names the tables in messages. Where ranks share them, it also tells them from all others.

        `key_maps` are by the numbers of their tables.
        """
        self.inputs, self._ranks, self.key_maps = inputs, ranks, key_maps
        self._is_shared = ranks.size > 1 and any(route.row_map.shards > 1 for route in inputs.routes)
        self._subject = ranks.distinct_name(subject) if self._is_shared else subject
        self.agreements = 0  # It is equal on all ranks, so it can name a lookup.
        self.unconfirmed_loads: set[str] = set()  # the tables that this rank has loaded since the last agreement
        self.capacities = [Capacity() for _ in inputs.routes]
        self.unpooled_capacity = Capacity()
        self.latest: dict[int, LatestLookup] = {}  # by the number of each table that has been read
        self.dropped = [0] * len(inputs.features)
        self._dropped_lock = threading.RLock()
        self.device_checks = DeviceChecks()
        self.enqueued: deque[tuple[list[Accepted], bool]] = deque()  # with whether each is for training
        self.dequeued: deque[tuple[list[Record], list[Any]]] = deque()  # with each activation's shape, or None

    # Agreements

    def _agree(self, verb: str, needs: Sequence[int], error: Exception | None, detail: str = "") -> list[int]:
        """If ranks were at different tables, each would be sent rows of the wrong one, so they compare names."""
        if self.unconfirmed_loads:
            detail += f", after a load of {sorted(self.unconfirmed_loads)} that every rank must make"
        largest = self._ranks.agree(needs, error, f"{verb} {self._subject}{detail}" if self._is_shared else "")
        self.unconfirmed_loads.clear()
        self.agreements += 1
        return largest

    def agree_before(self, verb: str, error: Exception | None = None, *, forward: int | None = None) -> None:
        """Starts an exchange other than a lookup's. If any rank has an error, or is elsewhere, all raise.

        A backward passes as `forward` what `agreements` was after its forward.
        """
        if self._is_shared:
            self._agree(verb, (), error, "" if forward is None else f", as read in exchange {forward}")
        elif error is not None:
            raise error

    def raise_device_errors(self, *, of_earlier_steps: bool = False) -> None:
        """Raises what the device has found wrong with the lookups that have run, or with those of earlier steps."""
        checks = self.device_checks
        if checks.overdue if of_earlier_steps else checks:
            self._agree("checking", (), checks.take_overdue_error() if of_earlier_steps else checks.take_error())

    def agree_on_length(self, length: int, error: Exception | None) -> int:
        """The most ids that any rank looks up one by one. If one has an error, all raise."""
        self._ranks.begin_lookup()
        return self._agree("counting ids for", [length], error or self.device_checks.take_error())[0]

    # Lookups

    def reserve(self, stacks: Sequence[Stack], batch_size: int, ids_per_sample: Sequence[int]) -> None:
        """Grows the capacities to hold any batch with at most so many ids in each feature."""
        for route, stack, capacity in zip(self.inputs.routes, stacks, self.capacities):
            counts = [0] * len(route.row_map.sizes)
            for feature, member in zip(route.features, route.members):
                samples, *inner = self.inputs.features[feature].output_shape or (batch_size,)
                counts[member] += ceil_div(samples, route.parts) * math.prod(inner) * ids_per_sample[feature]
            for training in (False, True):
                capacity.grow(stack.worst_needs(counts), training)

    def accept(
        self, stacks: Sequence[Stack], batch: Batch, *, training: bool, repeated: bool, admitting: Collection[int] = ()
    ) -> list[Accepted]:
        """Raises a batch's error, or grows the capacities to hold it. A `repeated` lookup is not counted again.

        For the vocabularies of the tables numbered in `admitting`, this is a training lookup.
        """
        contents = self.inputs.unpack(batch)
        if contents.error is None and self.device_checks:
            contents = contents._replace(error=self.device_checks.take_error())
        verb = "looking up"
        if contents.skipped:
            paths = self.inputs.structure.paths()
            verb = f"looking up, with None for {[paths[number] for number in contents.skipped]},"
        if not self.key_maps:
            return self._accept_rows(stacks, contents, verb, training=training, repeated=repeated)

        read = {one.table for number, one in enumerate(self.inputs.features) if number not in contents.skipped}
        admitting = [] if repeated else sorted(read.intersection(admitting))
        stage = KeyStage(self.key_maps, stacks, contents.stacks, admitting, repeated=repeated)
        names = [self.key_maps[table].name for table in admitting]
        self._agree(f"{verb} and admitting keys to {names} of", (), contents.error or stage.error)
        with span("keys"):
            contents = contents._replace(stacks=stage.resolve(self.inputs.routes))
            accepted = self._accept_rows(stacks, contents, verb, training=training, repeated=repeated)
            stage.write_new_rows([one.capacity for one in accepted])
        stage.warn_if_full()
        return [one._replace(claims=stage.claims(stack)) for one, stack in zip(accepted, stacks)]

    def _accept_rows(
        self, stacks: Sequence[Stack], contents: Contents, verb: str, *, training: bool, repeated: bool
    ) -> list[Accepted]:
        """`accept`, once every key has been given its row."""
        error, shares = contents.error, cast(Sequence[StackBatch], contents.stacks)
        own = [stack.needs(None if error else shares[number]) for number, stack in enumerate(stacks)]
        agreed = iter(self._agree(verb, list(itertools.chain(*own)), error))
        all_needs = [tuple(itertools.islice(agreed, len(sizes))) for sizes in own]
        if any(contents.dropped) and not repeated:
            with self._dropped_lock:
                self.dropped = [total + count for total, count in zip(self.dropped, contents.dropped)]
        return [
            Accepted(share, needs, capacity.grow(needs, training), contents.skipped)
            for share, needs, capacity in zip(shares, all_needs, self.capacities)
        ]

    def run(self, stacks: Sequence[Stack], accepted: Sequence[Accepted]) -> tuple[list[Tensor | None], list[Record]]:
        """Each feature's activations, with no link to the tables, and each stack's record of the lookup.

        A skipped feature has None. A stack with no other feature does no work.
        """
        outputs: dict[int, Tensor] = {}
        records = []
        for route, stack, (batch, needs, capacity, skipped, claims) in zip(self.inputs.routes, stacks, accepted):
            members, saved = route.members_read(skipped), None
            if members:
                self.latest.update({stack.plan.tables[member]: batch for member in members})
                with span("lookup"), stack.runtime.tracing():
                    activations, saved = stack.lookup(batch, capacity if stack.runtime.static_shapes else needs)
                outputs.update(pair for pair in zip(route.features, activations) if pair[0] not in skipped)
            records.append(Record(stack, saved, route.features, members, claims=claims))
        return [outputs.get(feature) for feature in range(len(self.inputs.features))], records
