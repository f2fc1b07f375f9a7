"""The rules of TensorFlow's `TPUEmbedding`, and row-wise Adagrad."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_tpu_embed._rules.base import Rate, Rule, Slot, Slots, documents_shared_arguments


def _descend(rows: Tensor, rate: Rate, direction: Tensor, divisor: Tensor | None = None) -> Tensor:
    """`rows - rate * direction / divisor`, in one pass over memory when `rate` is a number."""
    if isinstance(rate, Tensor):
        direction, rate = rate * direction, 1.0
    if divisor is None:
        return torch.sub(rows, direction, alpha=rate)
    return torch.addcdiv(rows, direction, divisor, value=-rate)


@documents_shared_arguments
@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent: `w -= lr * g`, for each row `w` that was looked up and its summed gradient `g`.

    It has no slots. Unlike `torch.optim.SGD`, it has no momentum.

    Args:
        learning_rate: `lr`: a number, or a function of no arguments that is called once per update.
        {shared arguments}

    Example:
        >>> table = te.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, optimizer=te.SGD(0.1))
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([1, 1])).sum().backward()  # row 1 has a gradient of 2
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.8000, 1.0000])
    """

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


@documents_shared_arguments
@dataclass(frozen=True)
class Adagrad(_Accumulating):
    """Adagrad: `a += g**2; w -= lr * g / (sqrt(a) + epsilon)`.

    `a` is the slot `accumulators`, of shape `[vocabulary_size, dim]`. The defaults are TensorFlow's;
    `initial_accumulator_value=0, epsilon=1e-10` gives `torch.optim.Adagrad`.

    Args:
        learning_rate: `lr`: a number, or a function of no arguments that is called once per update.
        initial_accumulator_value: What `a` starts at. It may be 0 only with a positive `epsilon`.
        epsilon: Added to the root.
        {shared arguments}

    Example:
        >>> table = te.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, optimizer=te.Adagrad(0.1))
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([1, 1])).sum().backward()  # row 1 has a gradient of 2
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.9012, 1.0000])
    """

    def _slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulators", self.initial_accumulator_value),)

    def _accumulate(self, total: Tensor, gradient: Tensor) -> Tensor:
        return torch.addcmul(total, gradient, gradient)


@documents_shared_arguments
@dataclass(frozen=True)
class RowwiseAdagrad(_Accumulating):
    """Adagrad with one accumulator for each row: `a += mean(g**2); w -= lr * g / (sqrt(a) + epsilon)`.

    `a` is the slot `accumulators`, of shape `[vocabulary_size]`, so a table takes about half of Adagrad's memory.

    Args:
        learning_rate: `lr`: a number, or a function of no arguments that is called once per update.
        initial_accumulator_value: What `a` starts at. It may be 0 only with a positive `epsilon`.
        epsilon: Added to the root.
        {shared arguments}

    Example:
        >>> table = te.Embedding.from_pretrained(torch.ones(3, 1), False, optimizer=te.RowwiseAdagrad(0.1))
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([1, 1])).sum().backward()  # row 1 has a gradient of 2
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.9012, 1.0000])
    """

    def _slots(self) -> tuple[Slot, ...]:
        return (Slot("accumulators", self.initial_accumulator_value, rowwise=True),)

    def _accumulate(self, total: Tensor, gradient: Tensor) -> Tensor:
        return total + (gradient * gradient).mean(1, keepdim=True)


@documents_shared_arguments
@dataclass(frozen=True, kw_only=True)
class AdagradMomentum(Rule):
    """Momentum over Adagrad's scaled gradient.

        a += g**2
        s = g * (a + epsilon) ** (-1 / exponent)
        m = momentum * m + s
        w -= lr * m

    `a` and `m` are the slots `accumulators` and `momenta`, of shape `[vocabulary_size, dim]`. Both start at 0.

    Args:
        learning_rate: `lr`: a number, or a function of no arguments that is called once per update.
        momentum: The share of `m` that each step keeps.
        use_nesterov: Whether to step by `momentum * m + s` in place of `m`.
        exponent: Which root of `a` divides the gradient.
        beta2: Below 1, `a` is the moving average `beta2 * a + (1 - beta2) * g**2`.
        epsilon: Added to `a`. It must be positive.
        {shared arguments}

    Example:
        >>> table = te.Embedding.from_pretrained(torch.ones(3, 1), False, optimizer=te.AdagradMomentum(0.1))
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([1, 1])).sum().backward()  # row 1 has a gradient of 2
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.9000, 1.0000])
    """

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


@documents_shared_arguments
@dataclass(frozen=True, kw_only=True)
class Adam(Rule):
    """Adam, as TensorFlow's `TPUEmbedding` has it.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        w -= lr * m / sqrt(v + epsilon**2)

    `m` and `v` are the slots `momenta` and `velocities`, of shape `[vocabulary_size, dim]`. Both start at 0.
    Unlike `torch.optim.Adam`, it corrects for that only if asked, and it steps only the rows that were looked up.
    `epsilon=1e-8, sum_inside_sqrt=False, bias_correction=True` gives `torch.optim.SparseAdam`.

    Args:
        learning_rate: `lr`: a number, or a function of no arguments that is called once per update.
        beta_1: The share of `m` that each step keeps.
        beta_2: The share of `v` that each step keeps.
        epsilon: Keeps the divisor from 0. It must be positive.
        lazy_adam: False steps every row of the table, so that a step costs what the table costs.
        sum_inside_sqrt: False divides by `sqrt(v) + epsilon`, as torch does.
        bias_correction: True scales the table's step number `t` by `sqrt(1 - beta_2**t) / (1 - beta_1**t)`. The
            count is saved with the slots. Weight decay is not scaled.
        {shared arguments}

    Example:
        >>> table = te.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, optimizer=te.Adam(0.1))
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([1, 1])).sum().backward()  # row 1 has a gradient of 2
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.6838, 1.0000])
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    lazy_adam: bool = True
    sum_inside_sqrt: bool = True
    bias_correction: bool = False

    def _validate(self) -> None:
        self._require(0 <= self.beta_1 < 1, "beta_1", "must be >= 0 and < 1")
        self._require(0 <= self.beta_2 < 1, "beta_2", "must be >= 0 and < 1")
        self._require(self.epsilon > 0, "epsilon", "must be positive")

    def _slots(self) -> tuple[Slot, ...]:
        return Slot("momenta", 0.0), Slot("velocities", 0.0)

    def _steps_every_row(self) -> bool:
        return not self.lazy_adam

    def _for_kernels(self) -> Rule:
        rule = replace(self, learning_rate=1.0, bias_correction=False)
        if (correction := BiasCorrection.of(self)) and correction.decay_factor:
            return replace(rule, weight_decay_factor=None, multiply_weight_decay_factor_by_learning_rate=None)
        return rule

    def _step(self, rows: Tensor, slots: Slots, gradient: Tensor, rate: Rate) -> tuple[Tensor, Slots]:
        moment = self.beta_1 * slots[0] + (1 - self.beta_1) * gradient
        velocity = self.beta_2 * slots[1] + (1 - self.beta_2) * (gradient * gradient)
        root = (velocity + self.epsilon**2).sqrt() if self.sum_inside_sqrt else velocity.sqrt() + self.epsilon
        return _descend(rows, rate, moment, root), (moment, velocity)


@dataclass(frozen=True)
class BiasCorrection:
    """Adam's bias correction. It is a factor on the rate, so the kernels know nothing of it.

    A weight decay that follows the rate must not get that factor, so it is taken out of the kernels' rule too.
    """

    beta_1: float
    beta_2: float
    decay_factor: float  # Each stepped row first loses this share of its value, times the uncorrected rate.

    @staticmethod
    def of(rule: Rule) -> "BiasCorrection | None":
        if not (isinstance(rule, Adam) and rule.bias_correction):
            return None
        decay = rule.weight_decay_factor if rule.multiply_weight_decay_factor_by_learning_rate else None
        return BiasCorrection(rule.beta_1, rule.beta_2, decay or 0.0)

    def factor(self, step: int) -> float:
        """The first step is number 1."""
        return math.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)


@documents_shared_arguments
@dataclass(frozen=True, kw_only=True)
class FTRL(Rule):
    """Follow the regularized leader (FTRL-Proximal), whose L1 term sets rarely useful weights to exactly 0.

        p = (a + g**2) ** -learning_rate_power
        z += g - (p - a ** -learning_rate_power) * w / lr
        a += g**2
        w = -sign(z) * max(abs(z) - l1, 0) / ((p + beta) / lr + 2 * l2)

    `a` and `z` are the slots `accumulators` and `linears`, of shape `[vocabulary_size, dim]`. A row is computed
    from its slots, so its first update replaces its initial value, and `weight_decay_factor` is refused.

    Args:
        learning_rate: `lr`: a number, or a function of no arguments that is called once per update.
        learning_rate_power: How fast a row's steps shrink as its gradients add up.
        l1_regularization_strength: `l1`.
        l2_regularization_strength: `l2`.
        beta: Added to `p`, which steadies the first steps.
        initial_accumulator_value: What `a` starts at. It must be positive.
        multiply_linear_by_learning_rate: Whether the slot holds `lr * z`, which allows a rate of 0.
        allow_zero_accumulator: It has no effect, as in TensorFlow.
        {shared arguments}

    Example:
        >>> table = te.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, optimizer=te.FTRL(0.1))
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([1, 1])).sum().backward()  # row 1 has a gradient of 2
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.7451, 1.0000])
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
