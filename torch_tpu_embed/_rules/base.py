"""What all update rules share, and `Formula`, through which the rest of the library uses one."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

from torch_tpu_embed import _checks

WEIGHT = "weight"  # the name of a row's own values, beside those of its slots

Rate = Tensor | float
Slots = tuple[Tensor, ...]


class Slot(NamedTuple):
    """Optimizer state of a table: one float32 per element, or one per row."""

    name: str
    initial: float
    rowwise: bool = False


@dataclass(frozen=True)
class Rule:
    """The arguments and checks that all update rules share. A subclass adds its slots and its arithmetic."""

    learning_rate: float | Callable[[], float] = 0.001
    _: KW_ONLY
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
    weight_decay_factor: float | None = None
    multiply_weight_decay_factor_by_learning_rate: bool | None = None
    clipvalue: float | tuple[float | None, float | None] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool or (field.type == bool | None and value is not None):
                _checks.boolean(field.name, value)
            elif field.type is float or (field.type == float | None and value is not None):
                object.__setattr__(self, field.name, _checks.finite(field.name, value))
        if not callable(self.learning_rate):
            rate = _checks.finite("learning_rate", self.learning_rate)
            object.__setattr__(self, "learning_rate", rate)
            self._require(rate >= 0, "learning_rate", "must be >= 0")
        _check_bounds("clip_weight_min and clip_weight_max", self.clip_weight_min, self.clip_weight_max)
        _check_bounds("clipvalue", *self._gradient_bounds())
        self._validate()

    def _require(self, holds: bool, name: str, demand: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: {name} {demand}. Received: {getattr(self, name)}")

    def _gradient_bounds(self) -> tuple[float | None, float | None]:
        clip = self.clipvalue
        if clip is None:
            return None, None
        if isinstance(clip, list) or (isinstance(clip, tuple) and len(clip) != 2):
            raise TypeError(f"clipvalue must be a number or a tuple (min, max). Received: {clip}")
        if isinstance(clip, tuple):
            low, high = (None if bound is None else _checks.finite("clipvalue", bound) for bound in clip)
            return low, high
        bound = _checks.finite("clipvalue", clip)
        return -bound, bound

    def _validate(self) -> None:
        """Checks the arguments of one rule."""

    def _check_rate(self, rate: float) -> None:
        """Refuses a rate, perhaps a scheduler's, with which the step is undefined."""

    def _check_width(self, dim: int) -> None:
        """Refuses a table of a width that the rule cannot step."""

    def _name(self) -> str:
        return type(self).__name__

    def _slots(self) -> tuple[Slot, ...]:
        return ()

    def _steps_every_row(self) -> bool:
        return False

    def _for_kernels(self) -> "Rule":
        """The rule without what the host computes for each step."""
        return dataclasses.replace(self, learning_rate=1.0)

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        """The rule's own arithmetic, without clipping and decay."""
        raise NotImplementedError


_SHARED_ARGUMENTS = """\
        clipvalue: A bound `c`, or `(min, max)`, on each element of `g`.
        weight_decay_factor: The share of its value before the step that each stepped row loses.
        multiply_weight_decay_factor_by_learning_rate: Whether to scale that share by `lr`.
        clip_weight_min: A lower bound on stepped rows.
        clip_weight_max: An upper bound on stepped rows."""

RuleClass = TypeVar("RuleClass", bound=type[Rule])


def documents_shared_arguments(rule: RuleClass) -> RuleClass:
    """Writes the keywords that all rules take into a rule's docstring, in place of `{shared arguments}`."""
    rule.__doc__ = rule.__doc__ and rule.__doc__.replace("{shared arguments}", _SHARED_ARGUMENTS.lstrip())
    return rule


def _check_bounds(name: str, low: float | None, high: float | None) -> None:
    if low is not None and high is not None and low > high:
        raise ValueError(f"{name}: the lower bound {low} must not exceed the upper bound {high}.")


@dataclass(frozen=True)
class Formula:
    """A rule apart from its learning rate, which is an operand of each step.

    Tables with equal formulas can be stepped as one.
    """

    rule: Rule  # Its learning rate is 1, and is never used.

    @staticmethod
    def of(rule: Rule) -> "Formula":
        return Formula(rule._for_kernels())

    @property
    def name(self) -> str:
        """What messages and checkpoints call the rule."""
        return self.rule._name()

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.rule._slots()

    @property
    def steps_every_row(self) -> bool:
        """Whether rows that were not looked up step too."""
        return self.rule._steps_every_row()

    def check_rate(self, rate: float) -> None:
        self.rule._check_rate(rate)

    def check_width(self, dim: int) -> None:
        self.rule._check_width(dim)

    def step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        """One step of float32 `[n, dim]` rows. `rate` is a number or `[n, 1]`; a rowwise slot is `[n, 1]`."""
        rule = self.rule
        if (bounds := rule._gradient_bounds()) != (None, None):
            gradient = gradient.clamp(*bounds)
        new, slots = rule._step(rows, slots, gradient, rate)
        if decay := rule.weight_decay_factor:
            new = new - rows * (decay * rate if rule.multiply_weight_decay_factor_by_learning_rate else decay)
        if (rule.clip_weight_min, rule.clip_weight_max) != (None, None):
            new = new.clamp(rule.clip_weight_min, rule.clip_weight_max)
        return new, slots

    def step_fields(self, fields: Mapping[str, Tensor], gradient: Tensor, rate: Rate) -> dict[str, Tensor]:
        """`step` on the weights and slots by name. The new weights are float32, whatever the old ones are."""
        names = [slot.name for slot in self.slots]
        rows, slots = self.step(fields[WEIGHT].float(), tuple(fields[name] for name in names), gradient, rate)
        return {WEIGHT: rows, **dict(zip(names, slots))}
