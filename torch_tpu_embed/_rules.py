"""Update rules. Each is a pure function of rows, slots and gradient, shared by every backend."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu_embed import _checks

Rate = Tensor | float
Slots = tuple[Tensor, ...]


class Slot(NamedTuple):
    """Optimizer state of a table: one float32 per element, or one per row."""

    name: str
    initial: float
    rowwise: bool = False


@dataclass(frozen=True)
class Rule:
    """What all update rules share.

    Attributes:
        learning_rate: A number, or a function of no arguments that is called once per update.
        clip_weight_min: A lower bound on updated rows.
        clip_weight_max: An upper bound on updated rows.
        weight_decay_factor: The share of its value before the step that each updated row loses.
        multiply_weight_decay_factor_by_learning_rate: Scales that share by the learning rate.
        clipvalue: A bound `c`, or `(min, max)`, on each element of a row's summed gradient.
    """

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

    def _apply(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        """One step of float32 `[n, dim]` rows. `rate` is a number or `[n, 1]`; a rowwise slot is `[n, 1]`."""
        if (bounds := self._gradient_bounds()) != (None, None):
            gradient = gradient.clamp(*bounds)
        new, slots = self._step(rows, slots, gradient, rate)
        if decay := self.weight_decay_factor:
            new = new - rows * (decay * rate if self.multiply_weight_decay_factor_by_learning_rate else decay)
        if (self.clip_weight_min, self.clip_weight_max) != (None, None):
            new = new.clamp(self.clip_weight_min, self.clip_weight_max)
        return new, slots

    def _without_rate(self) -> "Rule":
        """This rule at a fixed rate, for where the rate comes separately."""
        return dataclasses.replace(self, learning_rate=1.0)

    def _validate(self) -> None:
        """Checks the arguments of one rule."""

    def _check_rate(self, rate: float) -> None:
        """Refuses a rate, perhaps a scheduler's, with which the step is undefined."""

    def _slots(self) -> tuple[Slot, ...]:
        return ()

    def _steps_every_row(self) -> bool:
        return False

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        raise NotImplementedError


def _check_bounds(name: str, low: float | None, high: float | None) -> None:
    if low is not None and high is not None and low > high:
        raise ValueError(f"{name}: the lower bound {low} must not exceed the upper bound {high}.")


def _descend(rows: Tensor, rate: Rate, direction: Tensor, divisor: Tensor | None = None) -> Tensor:
    """`rows - rate * direction / divisor`, in one pass over memory when `rate` is a number."""
    if isinstance(rate, Tensor):
        direction, rate = rate * direction, 1.0
    if divisor is None:
        return torch.sub(rows, direction, alpha=rate)
    return torch.addcdiv(rows, direction, divisor, value=-rate)


@dataclass(frozen=True)
class SGD(Rule):
    """`w -= lr * g`, with no slots."""

    learning_rate: float | Callable[[], float] = 0.01

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        return _descend(rows, rate, gradient), ()


@dataclass(frozen=True, kw_only=True)
class _Accumulating(Rule):
    initial_accumulator_value: float = 0.1
    epsilon: float = 0.0

    def _validate(self) -> None:
        self._require(self.epsilon >= 0, "epsilon", "must be >= 0")
        start = self.initial_accumulator_value
        self._require(
            start > 0 or (start == 0 and self.epsilon > 0),
            "initial_accumulator_value",
            "must be a positive float, or 0 with a positive epsilon",
        )

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        total = self._accumulate(slots[0], gradient)
        root = total.rsqrt().reciprocal_()  # torch leaves sqrt to MKL, which is several times slower on AMD
        return _descend(rows, rate, gradient, root.add_(self.epsilon) if self.epsilon else root), (total,)

    def _accumulate(self, total: Tensor, gradient: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Adagrad(_Accumulating):
    """`a += g**2; w -= lr * g / (sqrt(a) + epsilon)`, with the slot `accumulators`.

    `initial_accumulator_value=0, epsilon=1e-10` gives `torch.optim.Adagrad`.
    """

    def _slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulators", self.initial_accumulator_value),)

    def _accumulate(self, total: Tensor, gradient: Tensor) -> Tensor:
        return torch.addcmul(total, gradient, gradient)


@dataclass(frozen=True)
class RowwiseAdagrad(_Accumulating):
    """Adagrad on each row's mean squared gradient. The slot `accumulators` is `[vocabulary_size]`."""

    def _slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulators", self.initial_accumulator_value, rowwise=True),)

    def _accumulate(self, total: Tensor, gradient: Tensor) -> Tensor:
        return total + (gradient * gradient).mean(1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class AdagradMomentum(Rule):
    """Momentum over Adagrad's scaled gradient, with the slots `accumulators` and `momenta`."""

    momentum: float = 0.0
    use_nesterov: bool = False
    exponent: float = 2
    beta2: float = 1
    epsilon: float = 1e-10

    def _validate(self) -> None:
        self._require(self.epsilon > 0, "epsilon", "must be positive")
        self._require(0 <= self.beta2 <= 1, "beta2", "must be >= 0 and <= 1")
        if self.exponent <= 0:
            raise ValueError(f"AdagradMomentum: Precondition exponent must >0. Received: {self.exponent}")

    def _slots(self) -> tuple[Slot, ...]:
        return Slot("accumulators", 0.0), Slot("momenta", 0.0)

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        total, moment = slots
        square = gradient * gradient
        total = total + square if self.beta2 == 1 else self.beta2 * total + (1 - self.beta2) * square
        scaled = gradient * (total + self.epsilon).pow(-1 / self.exponent)
        moment = self.momentum * moment + scaled
        direction = self.momentum * moment + scaled if self.use_nesterov else moment
        return _descend(rows, rate, direction), (total, moment)


@dataclass(frozen=True, kw_only=True)
class Adam(Rule):
    """Adam without bias correction, with the slots `momenta` and `velocities`.

    `lazy_adam=False` steps every row of the table, so a step then costs what the table costs.
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    lazy_adam: bool = True
    sum_inside_sqrt: bool = True

    def _validate(self) -> None:
        self._require(0 <= self.beta_1 < 1, "beta_1", "must be >= 0 and < 1")
        self._require(0 <= self.beta_2 < 1, "beta_2", "must be >= 0 and < 1")
        self._require(self.epsilon > 0, "epsilon", "must be positive")

    def _slots(self) -> tuple[Slot, ...]:
        return Slot("momenta", 0.0), Slot("velocities", 0.0)

    def _steps_every_row(self) -> bool:
        return not self.lazy_adam

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        moment = self.beta_1 * slots[0] + (1 - self.beta_1) * gradient
        velocity = self.beta_2 * slots[1] + (1 - self.beta_2) * (gradient * gradient)
        root = (velocity + self.epsilon**2).sqrt() if self.sum_inside_sqrt else velocity.sqrt() + self.epsilon
        return _descend(rows, rate, moment, root), (moment, velocity)


@dataclass(frozen=True, kw_only=True)
class FTRL(Rule):
    """Follow the regularized leader, with the slots `accumulators` and `linears`.

    A row is computed from its slots, so its first update replaces its initial value.
    """

    learning_rate_power: float = -0.5
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1
    multiply_linear_by_learning_rate: bool = False
    allow_zero_accumulator: bool = False

    def _validate(self) -> None:
        start = self.initial_accumulator_value
        self._require(start > 0, "initial_accumulator_value", "must be a positive float")
        self._require(self.l1_regularization_strength >= 0, "l1_regularization_strength", "must be >= 0")
        self._require(
            not self.weight_decay_factor,
            "weight_decay_factor",
            "would be overwritten, since FTRL replaces each row; use l2_regularization_strength",
        )

    def _check_rate(self, rate: float) -> None:
        if rate == 0 and not self.multiply_linear_by_learning_rate:
            raise ValueError(
                "FTRL divides by its learning rate, which is 0. Start the schedule above 0, "
                "or set multiply_linear_by_learning_rate=True."
            )

    def _slots(self) -> tuple[Slot, ...]:
        return Slot("accumulators", self.initial_accumulator_value), Slot("linears", 0.0)

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        l1, l2 = self.l1_regularization_strength, self.l2_regularization_strength
        total = slots[0] + gradient * gradient
        power = total.pow(-self.learning_rate_power)
        growth = (power - slots[0].pow(-self.learning_rate_power)) * rows
        if self.multiply_linear_by_learning_rate:
            linear = slots[1] + rate * gradient - growth
            threshold, quadratic = rate * l1, power + self.beta + 2 * l2 * rate
        else:
            linear = slots[1] + gradient - growth / rate
            threshold, quadratic = l1, (power + self.beta) / rate + 2 * l2
        return -linear.sign() * (linear.abs() - threshold).clamp(min=0) / quadratic, (total, linear)


RULES = (SGD, Adagrad, RowwiseAdagrad, AdagradMomentum, Adam, FTRL)


def check_rule(rule: object) -> None:
    """Accepts None or one of the rules."""
    if rule is not None and not isinstance(rule, RULES):
        names = ", ".join(known.__name__ for known in RULES)
        raise ValueError(
            f"{rule if isinstance(rule, type) else type(rule)} is an unsupported optimizer class. "
            f"Pass an instance of one of torch_tpu_embed's {names}."
        )
