"""`OptimizerChecks`: warns of what was meant for the tables but given to the dense optimizer, and the reverse."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import Notices
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.weight import table_of_parameter

# Options of torch's optimizers that users and schedulers set in every group.
_DENSE_OPTIONS = frozenset(["weight_decay", "momentum", "betas", "eps", "maximize", "lr_decay"])


class OptimizerChecks:
    """Each warning is given once. `check` runs before every step, so it reads no tensor."""

    def __init__(self, tables: Sequence[StoredTable], dense: Optimizer | None, module: nn.Module | None) -> None:
        """`module` is None in a copy of the optimizer."""
        self._tables, self._dense, self._notices = tables, dense, Notices()
        self._module = None if module is None else weakref.ref(module)
        self.is_stepping = False  # whether the EmbeddingOptimizer is stepping the dense one
        self._last_device: torch.device | None = None
        self._last_rates: tuple[list[Any], list[Any]] | None = None  # the tables', and the dense groups'
        self._rates_have_changed = False
        # A trainer's wrapper may have skipped the set-up of hooks, and then has none of an optimizer's attributes.
        if dense is not None and "param_groups" in vars(dense):
            dense.register_step_post_hook(functools.partial(_warn_if_tables_wait, weakref.ref(self)))

    def check(self) -> None:
        for table in self._tables:
            table.unstepped = 0
            self._check_options(table)
        if self._dense is not None:
            self._check_move(self._dense)
            self._check_schedule(self._dense)
            self._check_own_groups(self._dense)
            self._check_state(self._dense)

    def note_dense_step(self) -> None:
        if not self.is_stepping and (table := next((one for one in self._tables if one.has_gradient), None)):
            table.warn_unstepped("The dense optimizer was stepped by itself")

    def warn_of_groups(self) -> None:
        self._notices.warn(
            "groups",
            "Adding to or removing from an EmbeddingOptimizer's param_groups changes nothing that it steps. Use "
            "add_param_group() for dense parameters, and requires_grad_(False) to stop a table.",
        )

    def warn_of_state(self) -> None:
        self._notices.warn(
            "cleared state",
            "Removing entries of an EmbeddingOptimizer's state leaves the tables' slots as they are. To reset them, "
            "keep a deepcopy of its state_dict() from before the first step, and pass that to load_state_dict().",
        )

    def _check_options(self, table: StoredTable) -> None:
        if not table.rate.group.get("params", True):
            self.warn_of_groups()
        for option in _DENSE_OPTIONS.intersection(table.rate.group):
            if ((value := table.rate.group[option]) or 0) != (
                table.rate.weight_decay if option == "weight_decay" else 0
            ):
                self._notices.warn(
                    "group options",
                    f"The group of table {table.name!r} was given {option}={_checks.show(value)}, but a table reads "
                    "only its group's 'lr'. Give such options to its rule, as in SGD(0.1, weight_decay_factor=...).",
                )

    def _check_move(self, dense: Optimizer) -> None:
        """A move to another kind of device replaces every Parameter but those of stored tables."""
        device, module = self._tables[0].rows.stack.device, None if self._module is None else self._module()
        if device == self._last_device or module is None:
            return
        held = {id(p): p for group in dense.param_groups for p in group["params"]}
        own = {name: p for name, p in module.named_parameters() if held.pop(id(p), None) is None}
        unknown = {(p.shape, p.device) for p in held.values()}
        left_behind = [
            name
            for name, p in own.items()
            if p.requires_grad and any(shape == p.shape and other != p.device for shape, other in unknown)
        ]
        if left_behind:
            self._notices.warn(
                "move",
                f"The dense optimizer was made before the model moved, which replaced its Parameters, so the tables "
                f"train but {_checks.show(left_behind)} do not. Make the optimizers after .to(device).",
            )
        self._last_device = device

    def _check_schedule(self, dense: Optimizer) -> None:
        """Most schedulers leave "initial_lr" in each group. Others, and loops, show only by changing a rate."""
        tables = [table for table in self._tables if not table.rate.is_callable]
        if self._rates_have_changed or not tables or any("initial_lr" in table.rate.group for table in tables):
            return
        groups = dense.param_groups
        rates = [_number(table.rate.group["lr"]) for table in tables], [_number(group.get("lr")) for group in groups]
        last, self._last_rates = self._last_rates or rates, rates
        self._rates_have_changed = last[0] != rates[0]
        changed = [group for group, old, new in zip(groups, last[1], rates[1]) if old != new]
        if any("initial_lr" in group for group in groups) or (
            not self._rates_have_changed and any(_has_rule(p) for group in changed for p in group["params"])
        ):
            self._notices.warn(
                "schedule",
                f"Only the dense optimizer's learning rate has a scheduler or a schedule, so that of table "
                f"{tables[0].name!r} stays at {rates[0][0]}. Move the scheduler to the EmbeddingOptimizer, whose "
                "param_groups hold both. For a constant rate, give the tables' rule a function that returns it.",
            )

    def _check_own_groups(self, dense: Optimizer) -> None:
        """A group that holds nothing but tables with a rule was made for them."""
        for group in dense.param_groups:
            if group["params"] and all(map(_has_rule, group["params"])):
                held = set(map(id, group["params"]))
                for table in self._tables:
                    if id(table.parameter) in held:
                        self._check_own_group(table, group)

    def _check_own_group(self, table: StoredTable, group: dict[str, Any]) -> None:
        rule = table.config.optimizer
        assert rule is not None
        given = _number(group.get("initial_lr", group.get("lr")))
        if given not in (None, rule.learning_rate, _number(table.rate.group["lr"])):
            ignored, fix = f"lr={given}", f"{type(rule).__name__}({given})"
        elif group.get("weight_decay") and not rule.weight_decay_factor:
            ignored, fix = f"weight_decay={group['weight_decay']}", f"{type(rule).__name__}(weight_decay_factor=...)"
        else:
            return
        self._notices.warn(
            "own group",
            f"The dense optimizer gives table {table.name!r} a group of its own with {ignored}, which is ignored: a "
            f"table follows its rule. Give it the rule {fix}, and leave that group out.",
        )

    def _check_state(self, dense: Optimizer) -> None:
        for table in self._tables:
            state = dense.state.get(table.parameter, {})
            if names := [name for name, value in state.items() if isinstance(value, Tensor) and value.ndim == 2]:
                self._notices.warn(
                    "state",
                    f"The dense optimizer has loaded the state {names} of table {table.name!r}, which is ignored: the "
                    "table keeps its own slots. Carry it over with the EmbeddingOptimizer's load_state_dict(), as "
                    "docs/migrating-from-torch.md shows, and delete it from the dense optimizer's state.",
                )


def _number(rate: Any) -> float | None:
    """A rate that is a tensor is not read, since that could run a graph."""
    return None if isinstance(rate, Tensor) else rate


def _has_rule(parameter: Tensor) -> bool:
    ref = table_of_parameter(parameter)
    return ref is not None and not ref.collection.is_sparse


def _warn_if_tables_wait(reference: "weakref.ref[OptimizerChecks]", *_: Any) -> None:
    if (checks := reference()) is not None:
        checks.note_dense_step()
