"""`Ledger`: the gradients that a stack has received since its last step."""

from collections.abc import Collection, Sequence

from torch_tpu_embed._core.stack import Contribution, Gradient, WholeGradient

MAX_BACKWARDS = 1024


class Ledger:
    """Every gradient comes in through `add`: from a lookup, from `.weight` and from `apply_gradients`.

    It has no lock of its own.
    """

    def __init__(self) -> None:
        self.contributions: list[Contribution] = []
        self.members: frozenset[int] = frozenset()  # the tables that have gradients
        self._backwards: set[int | None] = set()

    def has_room_for(self, backward: int | None) -> bool:
        """Whether the gradients of the `backward` call of that number would stay within the limit."""
        return len(self._backwards) < MAX_BACKWARDS or backward in self._backwards

    def add(self, contribution: Contribution, backward: int | None) -> None:
        self._backwards.add(backward)
        self.members |= contribution.members
        if isinstance(contribution.gradient, WholeGradient):  # These are large, so each table keeps only their sum.
            for index, earlier in enumerate(self.contributions):
                if isinstance(earlier.gradient, WholeGradient) and earlier.members == contribution.members:
                    total = WholeGradient(earlier.gradient.values + contribution.gradient.values)
                    self.contributions[index] = earlier._replace(gradient=total)
                    return
        self.contributions.append(contribution)

    def replace(self, merged: Sequence[Gradient]) -> None:
        """Keeps the result of a merge, perhaps scaled, in place of the contributions."""
        self.contributions = [Contribution(gradient, self.members) for gradient in merged]

    def discard(self, members: Collection[int]) -> None:
        if self.members.isdisjoint(members):
            return
        self.members = self.members.difference(members)
        kept = (one._replace(members=one.members & self.members) for one in self.contributions)
        self.contributions = [one for one in kept if one.members]
        if not self.members:
            self._backwards.clear()

    def clear(self) -> None:
        self.members, self.contributions, self._backwards = frozenset(), [], set()
