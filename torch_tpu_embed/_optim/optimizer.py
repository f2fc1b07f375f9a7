"""`EmbeddingOptimizer` and `clip_grad_norm_`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import CHANGE, COPY, LOAD, LOOKUP, allowing, locks_of_devices
from torch_tpu_embed._modules.table_module import collections_of, locks_of, tables_with_rules
from torch_tpu_embed._optim import dense_view
from torch_tpu_embed._optim.checks import OptimizerChecks
from torch_tpu_embed._optim.state import TableState, load_state, save_state
from torch_tpu_embed._tables.collection import TableCollection, TableRef
from torch_tpu_embed._tables.step import Step, clip_gradients
from torch_tpu_embed._tensors import dtensors
from torch_tpu_embed._torch_compat import never_compiled, optimizer_hooks


class EmbeddingOptimizer(Optimizer):
    """Applies the update rules of every table in `module`, with one group, and its `"lr"`, for each.

    It is a view: the tables own their slots and rates, so a new one resets nothing.

    Args:
        module: The model.
        dense: The optimizer of the model's other trainable parameters, whose groups follow the tables' and
            which this one steps, zeroes and saves too. False says that you step them yourself.
        max_grad_norm: If given, each step starts with `clip_grad_norm_(module, max_grad_norm)`. It is for trainers
            that own the loop, whose own clipping cannot reach tables on a process group.

    Example:
        >>> model = torch.nn.Sequential(te.EmbeddingBag(1000, 16, optimizer=te.Adagrad(0.1)), torch.nn.Linear(16, 1))
        >>> optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.Adam(model.parameters(), lr=0.01))
        >>> model(torch.tensor([[3, 14], [15, 92]])).sum().backward()
        >>> optimizer.step()
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.1, 0.01]
    """

    def __init__(
        self, module: nn.Module, dense: Optimizer | Literal[False] | None = None, *, max_grad_norm: float | None = None
    ) -> None:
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
        collections_of(self._tables)
        handles = {id(ref.table.parameter) for ref in self._tables}
        others = [name for name, p in module.named_parameters() if p.requires_grad and id(p) not in handles]
        if others and dense is None:
            raise ValueError(
                f"The model also has the trainable parameters {_checks.show(others)}. Pass their optimizer, as in "
                "dense=torch.optim.Adam(model.parameters()), or dense=False if you step them yourself."
            )
        self._max_grad_norm = None if max_grad_norm is None else _checked_norm("max_grad_norm", max_grad_norm)
        self._clipped_module = None if max_grad_norm is None else module
        self._dense = dense or None
        self._no_state: dict[Tensor, Any] = defaultdict(dict)
        super().__setstate__({"defaults": {}})  # This sets up torch's hooks, without the groups of its __init__.
        self._take_tables(module)

    def __getstate__(self) -> dict[str, Any]:
        names = ["defaults", "_tables", "_dense", "_no_state"]
        if self._max_grad_norm is not None:
            names += ["_max_grad_norm", "_clipped_module"]
        own = {name: self.__dict__[name] for name in names}
        for table in self._stored_tables:
            table.handle.expect_copy()
        # xm.optimizer_step looks here for the gradients to reduce, and the tables exchange their own.
        groups = self._dense.param_groups if self._dense else []
        return {**own, "param_groups": [{"params": [p for p in group["params"] if p.numel()]} for group in groups]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._max_grad_norm = self._clipped_module = None
        super().__setstate__({name: value for name, value in state.items() if name != "param_groups"})
        self._tables = [TableRef.revived(ref) for ref in self._tables]
        self._take_tables(None)

    def _take_tables(self, module: nn.Module | None) -> None:
        self._collections = collections_of(self._tables)
        self._locks = [collection.lock for collection in self._collections]
        # A step also changes the tables that have no rule, and traces on the devices of the dense weights.
        dense = [one for group in self._dense.param_groups for one in group["params"]] if self._dense else []
        self._step_locks = locks_of(module) if module is not None else self._locks + locks_of_devices(dense)
        self._stored_tables = [ref.stored_table for ref in self._tables]
        self.defaults.setdefault("lr", self._stored_tables[0].rate.group["lr"])
        for table in self._stored_tables:
            table.handle.has_optimizer = True
        if self._dense:
            dtensors.shard_state_on_load(self._dense)
        _number_equal_names([table.rate.group for table in self._stored_tables])
        self._checks = OptimizerChecks(self._stored_tables, self._dense, module)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        handles, dense = {id(table.parameter) for table in self._stored_tables}, self._dense
        shown = [dense_view.without_handles(group, handles) for group in dense.param_groups] if dense else []
        groups = [table.rate.group for table in self._stored_tables] + shown
        return dense_view.WatchedList(groups, lambda _: self._checks.warn_of_groups())

    @property
    def state(self) -> Any:  # type: ignore[override]
        by_handle = {id(table.parameter): TableState(table) for table in self._stored_tables}
        return dense_view.State(
            self._dense.state if self._dense else self._no_state, by_handle, self._checks.warn_of_state
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._dense is None:
            raise ValueError("Only a dense optimizer can take more parameters. Pass one as dense=.")
        self._dense.add_param_group(param_group)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Merges the row gradients of all backwards since the last step, applies them, and consumes them."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for collection in self._collections:
            collection.lookups.raise_device_errors(of_earlier_steps=True)
        self._checks.check()
        for lock in self._step_locks:
            if lock.device_lock:
                lock.device_lock.claim()
        CHANGE.run(self._step_locks, self._update)
        return loss

    def _update(self) -> None:
        step = Step(self._collections)
        if zeroed := [table.name for table in self._stored_tables if table.handle.was_zeroed]:
            warn(
                f"The row gradients of {_checks.show(zeroed)} were discarded by the zero_grad() of a module or of "
                "another optimizer, so this step leaves those tables unchanged. Call step() before it."
            )
        if self._clipped_module is not None and self._max_grad_norm is not None:
            _clip(self._clipped_module, self._collections, self._max_grad_norm)
        if self._dense:
            allowing([LOOKUP], self._step_dense, self._dense)  # Its hooks may evaluate and clip.
        step.apply()

    def _step_dense(self, dense: Optimizer) -> None:
        """The dense optimizer skips parameters that have no gradient, so the handles hide theirs."""
        shown = [table.handle for table in self._stored_tables if table.handle.shows_gradient]
        try:
            for table in self._stored_tables:  # torch.distributed.checkpoint gives all of them zeros, to make state.
                table.handle.hide_gradient()
            dense.step()
        finally:
            for handle in shown:
                handle.shows_gradient = True

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._stored_tables:
            table.gradients.discard(table.member)
        if self._dense:
            self._dense.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """In torch's format. Parameter `i` is table `i`, with its slots as state; the dense ones follow."""
        for hook in optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        result = COPY.run(self._locks, save_state, self._stored_tables, self._dense)
        for hook in optimizer_hooks(self, "state_dict_post"):
            result = hook(self, result) or result
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks everything, and then loads it.

        Tables match by name if their names are distinct and are those that were saved, and otherwise by position.
        """
        for hook in optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, dict(state_dict)) or state_dict
        LOAD.run(self._locks, load_state, self._stored_tables, self._dense, state_dict)
        for hook in optimizer_hooks(self, "load_state_dict_post"):
            hook(self)


def _number_equal_names(groups: list[dict[str, Any]]) -> None:
    """Loggers tell groups apart by their names, and drop-ins are named after their class."""
    counts = Counter(group["name"] for group in groups)
    for number, group in enumerate(groups):
        if counts[group["name"]] > 1:
            group["name"] = f"{group['name']}-{number}"


@never_compiled
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scales the dense and the row gradients of `module` to a joint 2-norm of at most `max_norm`.

    With a process group every rank must call it, after the dense gradients have been reduced.

    Args:
        module: The model.
        max_norm: The largest norm to leave. `math.inf` only measures.

    Returns:
        The norm before scaling, as a scalar tensor.

    Example:
        >>> table = te.Embedding(10, 4, optimizer=te.SGD(0.1))
        >>> optimizer = te.EmbeddingOptimizer(table)
        >>> table(torch.tensor([3, 3])).sum().backward()
        >>> te.clip_grad_norm_(table, max_norm=1.0)
        tensor(4.)
    """
    max_norm = _checked_norm("max_norm", max_norm)
    collections = collections_of(tables_with_rules(module))
    return LOOKUP.run([collection.lock for collection in collections], _clip, module, collections, max_norm)


@torch.no_grad()
def _clip(module: nn.Module, collections: list[TableCollection], max_norm: float) -> Tensor:
    dense = [p.grad for p in module.parameters() if p.grad is not None and p.numel()]
    return clip_gradients(collections, dense, max_norm)


def _checked_norm(name: str, norm: float) -> float:
    if norm != math.inf and _checks.finite(name, norm) < 0:
        raise ValueError(f"{name} must be >= 0. Received: {norm}")
    return float(norm)
