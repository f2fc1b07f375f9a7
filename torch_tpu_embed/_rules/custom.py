"""`CustomRule`: an update rule that the user writes."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._rules import trial
from torch_tpu_embed._rules.base import WEIGHT, Rate, Rule, Slot, Slots, documents_shared_arguments

Step = Callable[[Tensor, dict[str, Tensor], Tensor, Tensor], tuple[Tensor, Mapping[str, Tensor]]]

MAX_SLOTS = 16
_TAKEN_NAMES = (WEIGHT, "gradient", "step")  # `read_rows` and the optimizer's state give these other meanings.
_TRIAL_WIDTH = 8


@documents_shared_arguments
@dataclass(frozen=True, init=False)
class CustomRule(Rule):
    """An update rule of your own, written once in torch ops for every device.

    On the CPU it is compiled like the built-in rules, if it has only elementwise arithmetic and reductions of each
    row. Otherwise it runs as torch ops, and `summary` says why.

    Args:
        step: `step(rows, slots, gradient, rate) -> (rows, slots)`. `rows` and `gradient` are float32 `[n, dim]`
            tensors, `slots` is a dict of such tensors, and the tensor `rate` broadcasts to them. It must treat each
            row by itself, change none of its arguments, and always give the same result for them.
        slots: The name and initial value of each slot.
        learning_rate: A number, or a function of no arguments that is called once per update.
        name: What checkpoints call the rule. It is the function's name by default.
        {shared arguments}

    Raises:
        ValueError: A trial run shows that `step` breaks one of these terms.

    Example:
        >>> def rmsprop(rows, slots, gradient, rate):
        ...     squares = 0.99 * slots["squares"] + 0.01 * gradient**2
        ...     return rows - rate * gradient / (squares.sqrt() + 1e-8), {"squares": squares}
        >>> rule = te.CustomRule(rmsprop, {"squares": 0.0}, learning_rate=0.01)
        >>> table = te.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, optimizer=rule)
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([1, 1])).sum().backward()  # row 1 has a gradient of 2
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.9000, 1.0000])
    """

    step: Step = field(kw_only=True, hash=False)
    slots: dict[str, float] = field(kw_only=True, hash=False)
    name: str = field(kw_only=True)

    def __init__(
        self,
        step: Step,
        slots: Mapping[str, float] | None = None,
        learning_rate: float | Callable[[], float] = 0.001,
        *,
        name: str | None = None,
        clip_weight_min: float | None = None,
        clip_weight_max: float | None = None,
        weight_decay_factor: float | None = None,
        multiply_weight_decay_factor_by_learning_rate: bool | None = None,
        clipvalue: float | tuple[float | None, float | None] | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function of (rows, slots, gradient, rate). Received: {_checks.show(step)}")
        name = _name_of(step) if name is None else name
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be a string that is not empty. Received: {_checks.show(name)}")
        vars(self).update(step=step, slots=_checked_slots(slots), name=name)
        super().__init__(
            learning_rate,
            clip_weight_min=clip_weight_min,
            clip_weight_max=clip_weight_max,
            weight_decay_factor=weight_decay_factor,
            multiply_weight_decay_factor_by_learning_rate=multiply_weight_decay_factor_by_learning_rate,
            clipvalue=clipvalue,
        )

    def _validate(self) -> None:
        try:
            self._check_width(_TRIAL_WIDTH)
        except ValueError as error:
            # torch raises this when shapes do not fit. The function may be meant for one width, which a table gives.
            if not isinstance(error.__cause__, RuntimeError):
                raise

    def _check_width(self, dim: int) -> None:
        trial.run(self.step, self.slots, dim, self.name)

    def _name(self) -> str:
        return self.name

    def _slots(self) -> tuple[Slot, ...]:
        return tuple(Slot(name, initial) for name, initial in self.slots.items())

    def _for_kernels(self) -> Rule:
        rule = copy.copy(self)  # This does not repeat the trial.
        vars(rule)["learning_rate"] = 1.0
        return rule

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        if not isinstance(rate, Tensor):
            rate = gradient.new_full((len(gradient), 1), rate)
        rows, new_slots = self.step(rows, dict(zip(self.slots, slots)), gradient, rate)
        return rows, tuple(new_slots[name] for name in self.slots)


def _name_of(step: Any) -> str:
    if isinstance(step, functools.partial):
        return _name_of(step.func)
    return getattr(step, "__name__", type(step).__name__)


def _checked_slots(slots: Any) -> dict[str, float]:
    if slots is None:
        return {}
    if not isinstance(slots, Mapping) or len(slots) > MAX_SLOTS:
        raise ValueError(
            f"slots must map at most {MAX_SLOTS} names to initial values, as in {{'momenta': 0.0}}. "
            f"Received: {_checks.show(slots)}"
        )
    for name in slots:
        if not isinstance(name, str) or not name or name in _TAKEN_NAMES:
            raise ValueError(f"A slot's name must be a string other than {_TAKEN_NAMES}. Received: {name!r}")
    return {name: _checks.finite(f"The initial value of slot {name!r}", value) for name, value in slots.items()}
