"""Which rows of a vocabulary must keep their keys, because a lookup or a gradient still refers to them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Pin:
    """One lookup's claim on rows. It lasts as long as the queued batch or the autograd graph that refers to it."""

    served_keys: Sequence[np.ndarray]  # what each own shard was asked, by any rank
    served_rows: Sequence[np.ndarray]  # their local rows, or -1
    seen_at: int  # the vocabulary's clock, if it was a training lookup, and else 0
    removals: int  # how often keys had left the vocabulary
    keys: np.ndarray | None = None  # this rank's query, and the rows that it got
    rows: np.ndarray | None = None
    predates_reset: bool = False  # whether the vocabulary has since been emptied or loaded
    predates_forget: bool = False  # whether `reset_rows` has since been called


class Pins:
    """Rows that training has seen since the last step are told by their age, so most pins need no looking at."""

    def __init__(self, *, is_replicated: bool) -> None:
        """Processes that each have a replica of a vocabulary must choose the same rows for new keys.

        They may let go of a lookup at different times, so there a lookup pins nothing until its backward.
        """
        self._is_replicated = is_replicated
        self.settled_at = 0  # the vocabulary's clock when the table last stepped or was zeroed
        self._of_lookups: weakref.WeakSet[Pin] = weakref.WeakSet()
        self._until_step: list[Pin] = []

    def add(self, pin: Pin) -> None:
        self._of_lookups.add(pin)

    def release(self, pin: Pin) -> None:
        self._of_lookups.discard(pin)

    def keep_until_step(self, pin: Pin) -> None:
        self._until_step.append(pin)

    def settle(self, clock: int) -> None:
        """The table has stepped or been zeroed."""
        self.settled_at, self._until_step = clock, []

    def note_reset(self) -> None:
        """The vocabulary has another state now, and so another clock."""
        for pin in self._of_lookups:
            pin.seen_at, pin.predates_reset = 0, True

    def note_forget(self) -> None:
        for pin in self._of_lookups:
            pin.predates_forget = True

    def rows(self, part: int) -> list[np.ndarray]:
        """The pinned local rows of one own shard, with some -1s, apart from those that their age protects."""
        pins = self._until_step if self._is_replicated else [*self._of_lookups, *self._until_step]
        return [pin.served_rows[part] for pin in pins if pin.seen_at <= self.settled_at]

    def answers_to(self, keys: np.ndarray) -> list[np.ndarray]:
        """The rows that each outstanding lookup of these very keys got."""
        pins = [pin for pin in self._of_lookups if pin.keys is not None and np.array_equal(pin.keys, keys)]
        return [pin.rows for pin in pins if pin.rows is not None]
