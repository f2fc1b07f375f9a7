"""`Rate`: a table's learning rate, which lives in an optimizer group that schedulers may change."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import warn
from torch_tpu_embed._rules import BiasCorrection, Rule


class StepRate(NamedTuple):
    """The rate of one table's step."""

    nominal: float  # as its group, its function or its optimizer gives it
    learning: float  # what the kernels take
    decay: float | None = None  # the share of their weights that the rows lose first, if not left to the kernels


class Rate:
    """It also counts the table's steps, if its rule corrects the rate by their number, or a torch optimizer does."""

    def __init__(self, rule: Rule, table_name: str, *, counts_steps: bool = False) -> None:
        self._table_name = table_name
        self._function = rule.learning_rate if callable(rule.learning_rate) else None
        # What the function last returned. If "lr" is something else, a scheduler has changed it.
        self.last_called = 0.0
        first = self.last_called if self._function else rule.learning_rate
        self.group: dict[str, Any] = {"lr": first, "name": table_name}
        self.weight_decay = rule.weight_decay_factor or 0.0
        self.group["weight_decay"] = self.weight_decay  # Loggers read it from every group.
        self._correction = BiasCorrection.of(rule)
        self.steps: int | None = 0 if self._correction or counts_steps else None

    @property
    def is_callable(self) -> bool:
        return self._function is not None

    def for_step(self, called: dict[int, float]) -> StepRate:
        """The rate of the next step. `called` keeps each function's result, so that tables share one call."""
        rate = self.group["lr"]
        if self._function is not None:
            if rate != self.last_called:
                raise RuntimeError(
                    f"Table {self._table_name!r} has a callable learning rate, which overrides the 'lr' of {rate} "
                    "that its group was given. Use either the callable, or a number and a scheduler."
                )
            if id(self._function) not in called:
                called[id(self._function)] = self._function()
            rate = called[id(self._function)]
        if type(rate) is not float or not math.isfinite(rate):
            rate = rate.item() if isinstance(rate, Tensor | np.ndarray) else rate
            rate = _checks.finite(f"The learning rate of table {self._table_name!r}", rate)
        if (correction := self._correction) is None:
            return StepRate(rate, rate)
        decay = rate * correction.decay_factor if correction.decay_factor else None
        return StepRate(rate, rate * correction.factor((self.steps or 0) + 1), decay)

    def note_step(self, rate: float) -> None:
        """Counts the step, and shows a function's result in the group, for loggers."""
        if self.steps is not None:
            self.steps += 1
        if self._function:
            self.group["lr"] = self.last_called = rate

    def saved(self) -> dict[str, Any]:
        """The rate, and whatever schedulers keep beside it."""
        return _without_identity(self.group)

    def restore(self, saved: dict[str, Any], *, was_callable: bool) -> None:
        """What a function last returned, perhaps nothing yet, does not replace a number."""
        if self.is_callable or not was_callable:
            self.group.update(_without_identity(saved))
            self.last_called = self.group["lr"]

    def warn_if_uncounted(self, saved_steps: int | None) -> None:
        """Call it before loading slots that came with `saved_steps`."""
        if self._correction and saved_steps is None:
            warn(
                f"Table {self._table_name!r} has bias_correction=True, but its slots were saved with no count of "
                "steps, as by Adam without it. The count starts at 0, which makes the next steps smaller."
            )

    def restore_steps(self, saved_steps: int | None) -> None:
        """None starts the count afresh."""
        if self.steps is not None:
            self.steps = saved_steps or 0


def _without_identity(group: dict[str, Any]) -> dict[str, Any]:
    """Without what describes the table and its rule, which a load does not change."""
    return {key: value for key, value in group.items() if key not in ("params", "name", "weight_decay")}
