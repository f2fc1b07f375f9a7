"""The gradients that a stack has received since its last step."""

from collections.abc import Sequence

from torch import Tensor

from torch_tpu_embed._backends.base import Backend, Contribution, Gradient
from torch_tpu_embed._engine.handle import Handle

MAX_BACKWARDS = 1024


class Pending:
    def __init__(self, handles: Sequence[Handle]) -> None:
        self._handles = handles
        self.contributions: list[Contribution] = []
        self._dense: dict[int, Tensor] = {}  # through .weight
        self._backwards: set[int] = set()

    def members(self) -> frozenset[int]:
        """The tables that have gradients, after forgetting those that a `zero_grad` has discarded."""
        members = frozenset(self._dense).union(*(one.members for one in self.contributions))
        discarded = {member for member in members if not self._handles[member].is_marked}
        for member in discarded:
            self._handles[member].was_discarded = True
        self._forget(discarded)
        return members - discarded

    def trainable_members(self) -> frozenset[int]:
        """As `members`, also forgetting tables that were frozen after their backward."""
        members = self.members()
        frozen = {member for member in members if not self._handles[member].parameter.requires_grad}
        self._forget(frozen)
        return members - frozen

    def _forget(self, members: set[int]) -> None:
        if members:
            kept = (one._replace(members=one.members - members) for one in self.contributions)
            self.contributions = [one for one in kept if one.members]
            self._dense = {member: dense for member, dense in self._dense.items() if member not in members}
        if not self.contributions and not self._dense:
            self._backwards.clear()

    def check_room(self, members: frozenset[int], backward: int) -> None:
        """Refuses a gradient that nothing will apply. `backward` numbers the call that it comes from."""
        self.members()
        for handle in (self._handles[member] for member in sorted(members)):
            if not handle.has_optimizer:
                raise RuntimeError(
                    f"backward reached table {handle.name!r}, whose rule no optimizer applies. Create "
                    "torch_tpu_embed.EmbeddingOptimizer(model, dense=...) and call its step(), or freeze "
                    "the table with requires_grad_(False)."
                )
            if len(self._backwards) >= MAX_BACKWARDS and backward not in self._backwards:
                raise RuntimeError(
                    f"Table {handle.name!r} holds the gradients of {MAX_BACKWARDS} backwards, which is the "
                    "limit. Call the EmbeddingOptimizer's step() or zero_grad()."
                )

    def add(self, contribution: Contribution, backward: int) -> None:
        self.contributions.append(contribution)
        self._received(contribution.members, backward)

    def add_dense(self, member: int, gradient: Tensor, backward: int) -> None:
        self._dense[member] = self._dense[member] + gradient if member in self._dense else gradient
        self._received(frozenset([member]), backward)

    def _received(self, members: frozenset[int], backward: int) -> None:
        self._backwards.add(backward)
        for member in members:
            self._handles[member].mark()

    def merged(self, backend: Backend) -> list[Gradient]:
        return merge(backend, self.contributions, self._dense)

    def replace(self, merged: Sequence[Gradient], members: frozenset[int]) -> None:
        self.contributions, self._dense = [Contribution(gradient, members) for gradient in merged], {}

    def clear(self) -> None:
        self.contributions, self._dense = [], {}
        self._backwards.clear()
        for handle in self._handles:
            handle.unmark()

    def discard(self, member: int) -> None:
        self._forget({member})
        self._handles[member].unmark()


def merge(backend: Backend, contributions: Sequence[Contribution], dense: dict[int, Tensor]) -> list[Gradient]:
    rule = backend.stack.rule
    every_row: dict[int, Tensor | None] = {0: None} if rule is None or rule._steps_every_row() else {}
    return backend.merge(contributions, every_row | dense)
