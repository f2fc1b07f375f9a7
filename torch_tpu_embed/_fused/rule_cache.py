"""`RuleCache`: a stack's compiled rule, from its first use on."""

from typing import Any, NamedTuple

import numpy as np

from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._rules import CustomRule
from torch_tpu_embed._rules.trace import Untraceable, sample_operands, signature


class CompiledRule(NamedTuple):
    """`address` is that of a function with the arguments of `rule._step_row`."""

    address: int
    constants: np.ndarray


class RuleCache:
    def __init__(self, plan: StackPlan) -> None:
        assert plan.formula is not None
        self._plan, self._formula = plan, plan.formula
        self._sample = sample_operands(plan.formula, 2, plan.dim) if isinstance(plan.formula.rule, CustomRule) else None
        self._compiled_for: list[Any] | None = None
        self._compiled: CompiledRule | None = None
        self.obstacle = ""  # what keeps the rule from being compiled

    def compiled(self) -> CompiledRule | None:
        # A user's function may read a number that changes, as other devices would see.
        behaviour = [] if self._sample is None else signature(self._formula, self._sample)
        if behaviour != self._compiled_for:
            from torch_tpu_embed._fused.rule import compile_rule

            try:
                self._compiled = CompiledRule(*compile_rule(self._plan))
            except Untraceable as error:
                self._compiled, self.obstacle = None, str(error)
            self._compiled_for = behaviour
        return self._compiled
