"""`EmbeddingOptimizer` and `clip_grad_norm_`."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_tpu_embed import _checks
from torch_tpu_embed._engine.update import Step, clip_gradients
from torch_tpu_embed._nn.table_module import engines_of, tables_with_rules
from torch_tpu_embed._plan import WEIGHT


class EmbeddingOptimizer(Optimizer):
    """Applies the update rules of every table in `module`, with one group, and its `"lr"`, for each.

    It is a view: the tables own their slots and rates, so a new one resets nothing.

    Args:
        module: The model.
        dense: The optimizer of the model's other trainable parameters, whose groups follow the tables' and
            which this one steps, zeroes and saves too. False says that you step them yourself.
    """

    def __init__(self, module: nn.Module, dense: Optimizer | Literal[False] | None = None) -> None:
        self._tables = tables_with_rules(module)
        if not self._tables:
            raise ValueError(
                f"{type(module).__name__} has no table with an update rule. Give its tables an optimizer, such as "
                "torch_tpu_embed.SGD(0.1), or train them as ordinary Parameters with torch.optim."
            )
        if isinstance(dense, EmbeddingOptimizer) or not (
            dense is None or dense is False or isinstance(dense, Optimizer)
        ):
            raise TypeError(f"dense must be a torch.optim optimizer, or False. Received: {_checks.show(dense)}")
        if isinstance(dense, torch.optim.LBFGS):
            raise ValueError("LBFGS runs backward several times in a step, which tables cannot follow. Use another.")
        engines_of(self._tables)
        handles = {id(table.handle.parameter) for table in self._tables}
        others = [name for name, p in module.named_parameters() if p.requires_grad and id(p) not in handles]
        if others and dense is None:
            raise ValueError(
                f"The model also has the trainable parameters {_checks.show(others)}. Pass their optimizer, as in "
                "dense=torch.optim.Adam(model.parameters()), or dense=False if you step them yourself."
            )
        self._dense = dense or None
        self._no_state: dict[Tensor, Any] = defaultdict(dict)
        self.__setstate__({"defaults": {}})

    def __getstate__(self) -> dict[str, Any]:
        own = {name: self.__dict__[name] for name in ("defaults", "_tables", "_dense", "_no_state")}
        # xm.optimizer_step looks here for the gradients to reduce, and the tables exchange their own.
        groups = self._dense.param_groups if self._dense else []
        return {**own, "param_groups": [{"params": [p for p in group["params"] if p.numel()]} for group in groups]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # This sets up torch's hooks, without the copying of groups in its __init__.
        super().__setstate__({name: value for name, value in state.items() if name != "param_groups"})
        self.defaults.setdefault("lr", self._tables[0].handle.group["lr"])
        for table in self._tables:
            table.handle.has_optimizer = True

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [table.handle.group for table in self._tables] + (self._dense.param_groups if self._dense else [])

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self._dense.state if self._dense else self._no_state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._dense is None:
            raise ValueError("Only a dense optimizer can take more parameters. Pass one as dense=.")
        self._dense.add_param_group(param_group)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Merges the row gradients of all backwards since the last step, applies them, and consumes them."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step = Step()
        for engine in engines_of(self._tables):
            step.add_pending(engine)
        if discarded := [table.handle.name for table in self._tables if table.handle.was_discarded]:
            warnings.warn(
                f"The row gradients of {_checks.show(discarded)} were discarded by the zero_grad() of a module or of "
                "another optimizer, so this step leaves those tables unchanged. Call step() before it.",
                stacklevel=2,
            )
        if self._dense:
            self._step_dense(self._dense)
        step.apply()
        return loss

    def _step_dense(self, dense: Optimizer) -> None:
        """It skips parameters that have no gradient, so the handles hide theirs."""
        marks = [(table.handle.parameter, table.handle.parameter.grad) for table in self._tables]
        for handle, _ in marks:
            handle.grad = None
        try:
            dense.step()
        finally:
            for handle, mark in marks:
                handle.grad = mark

    @torch._disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables:
            table.discard_gradients()
        if self._dense:
            self._dense.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """In torch's format. Parameter `i` is table `i`, with its slots as state; the dense ones follow."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = _shifted(self._dense.state_dict() if self._dense else _NOTHING, len(self._tables))
        result = {
            "state": {index: table.slots() for index, table in enumerate(self._tables)} | saved["state"],
            "param_groups": [{**t.handle.group, "params": [i]} for i, t in enumerate(self._tables)]
            + saved["param_groups"],
        }
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, result) or result
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks everything, and then loads it."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        count, groups, state = len(self._tables), state_dict["param_groups"], state_dict["state"]
        if len(groups) != len(self.param_groups):
            raise ValueError(
                f"The loaded state dict has {len(groups)} parameter groups, but this optimizer has "
                f"{len(self.param_groups)}: {count} of tables, and the rest dense."
            )
        for index, (table, group) in enumerate(zip(self._tables, groups)):
            slots, expected = state.get(index, {}), table.shapes().keys() - {WEIGHT}
            if "name" not in group or slots.keys() != expected:
                raise ValueError(
                    f"Table {table.handle.name!r} has the slots {sorted(expected)}, but the loaded state dict has "
                    f"{sorted(slots)} for it. Load the state of an EmbeddingOptimizer over the same rules."
                )
            for name, values in slots.items():
                table.check(name, values)
        if self._dense:
            rest = {"state": {i: s for i, s in state.items() if i >= count}, "param_groups": groups[count:]}
            self._dense.load_state_dict(_shifted(rest, -count))
        for index, (table, group) in enumerate(zip(self._tables, groups)):
            table.write(state.get(index, {}))
            table.handle.restore_group(group)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


_NOTHING: dict[str, Any] = {"state": {}, "param_groups": []}


def _shifted(state_dict: dict[str, Any], offset: int) -> dict[str, Any]:
    """An optimizer's state dict with its parameters renumbered."""
    return {
        "state": {index + offset: state for index, state in state_dict["state"].items()},
        "param_groups": [{**g, "params": [i + offset for i in g["params"]]} for g in state_dict["param_groups"]],
    }


@torch._disable_dynamo
@torch.no_grad()
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scales the dense and the row gradients of `module` to a joint 2-norm of at most `max_norm`.

    Returns the norm before scaling. With a process group every rank must call it, after the dense gradients
    have been reduced.
    """
    if max_norm != math.inf and _checks.finite("max_norm", max_norm) < 0:
        raise ValueError(f"max_norm must be >= 0. Received: {max_norm}")
    engines = engines_of(tables_with_rules(module))
    dense = [p.grad for p in module.parameters() if p.grad is not None and p.numel()]
    return clip_gradients(engines, dense, float(max_norm))
