"""The torch optimizers that step only the rows of a batch, each as the rule that gives its numbers."""

import abc
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_tpu_embed import _rules
from torch_tpu_embed._rules import BiasCorrection, Rule

Group = Mapping[str, Any]


class RowOptimizer(abc.ABC):
    """A torch optimizer that leaves alone the rows that have no gradient, in the terms of a rule."""

    slots: ClassVar[dict[str, str]] = {}  # the rule's name for each tensor of the optimizer's state
    takes_dense_gradients = True

    @abc.abstractmethod
    def rule(self, group: Group) -> Rule: ...

    def rate(self, group: Group, rule: Rule, step: int) -> float:
        """The rate of step number `step`, from 1."""
        return float(group["lr"])

    def count(self, steps: int) -> Any:
        """The number of steps, as the state holds it."""
        return steps


class _SGD(RowOptimizer):
    _RULE = _rules.SGD()

    def rule(self, group: Group) -> Rule:
        return self._RULE


class _Adagrad(RowOptimizer):
    slots: ClassVar = {"sum": "accumulators"}

    def rule(self, group: Group) -> Rule:
        # The state gives the first values. The rule's own only has to be valid.
        start = group["initial_accumulator_value"] or float(not group["eps"])
        return _rules.Adagrad(initial_accumulator_value=start, epsilon=group["eps"])

    def rate(self, group: Group, rule: Rule, step: int) -> float:
        return float(group["lr"]) / (1 + (step - 1) * group["lr_decay"])

    def count(self, steps: int) -> Tensor:
        return torch.tensor(float(steps), dtype=torch.float32, device="cpu")


class _SparseAdam(RowOptimizer):
    slots: ClassVar = {"exp_avg": "momenta", "exp_avg_sq": "velocities"}
    takes_dense_gradients = False  # Rows outside the batch would move on their momentum.

    def rule(self, group: Group) -> Rule:
        beta_1, beta_2 = map(float, group["betas"])
        return _rules.Adam(
            beta_1=beta_1, beta_2=beta_2, epsilon=group["eps"], sum_inside_sqrt=False, bias_correction=True
        )

    def rate(self, group: Group, rule: Rule, step: int) -> float:
        correction = BiasCorrection.of(rule)
        assert correction is not None
        return float(group["lr"]) * correction.factor(step)


# A subclass counts as long as it has no `step` of its own.
_BY_STEP_METHOD = {
    inspect.unwrap(torch.optim.SGD.step): _SGD(),
    inspect.unwrap(torch.optim.Adagrad.step): _Adagrad(),
    inspect.unwrap(torch.optim.SparseAdam.step): _SparseAdam(),
}


def row_optimizer(optimizer: Optimizer, group: Group) -> RowOptimizer | None:
    """None if the optimizer would also change rows that have no gradient, or is none of those above."""
    if group.get("momentum") or group.get("weight_decay") or group.get("differentiable"):
        return None
    if getattr(optimizer, "found_inf", None) is not None:  # `GradScaler` has left the unscaling to a fused step.
        return None
    return _BY_STEP_METHOD.get(inspect.unwrap(type(optimizer).step))
