"""`EmbeddingOptimizer`: applies the tables' rules, and steps the optimizer of the other parameters."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import CHANGE, COPY, LOAD, LOOKUP, WRITE, allowing, locks_of_devices
from torch_tpu_embed._modules.table_module import locks_of
from torch_tpu_embed._optim import clipping, dense_view
from torch_tpu_embed._optim.checks import OptimizerChecks
from torch_tpu_embed._optim.sparse_state import forget_state
from torch_tpu_embed._optim.state import TableState, load_state, save_state
from torch_tpu_embed._optim.torch_optimizers import RuleOptimizer
from torch_tpu_embed._tables.creation import revive
from torch_tpu_embed._tables.step import RuleStep, begin_step, pending_gradients
from torch_tpu_embed._tables.weight import stored_tables_in
from torch_tpu_embed._tensors import dtensors
from torch_tpu_embed._torch_compat import never_compiled, optimizer_hooks


class EmbeddingOptimizer(RuleOptimizer):
    """Applies the update rules of every table in `module`, with one group, and its `"lr"`, for each.

    It is a view: the tables own their slots and rates, so a new one resets nothing.

    Args:
        module: The model.
        dense: The optimizer of the model's other trainable parameters, whose groups follow the tables' and
            which this one steps, zeroes and saves too. False says that you step them yourself.
        max_grad_norm: If given, each step starts with `clip_grad_norm_(module, max_grad_norm)`.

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
        self._tables = [ref for ref in stored_tables_in(module) if not ref.collection.is_sparse]
        if not self._tables:
            raise ValueError(
                f"{type(module).__name__} has no table with an update rule. Give its tables an optimizer, such as "
                "torch_tpu_embed.SGD(0.1), or train them with torch.optim, as dense or sparse tables."
            )
        if isinstance(dense, EmbeddingOptimizer) or not (
            dense is None or dense is False or isinstance(dense, Optimizer)
        ):
            raise TypeError(f"dense must be a torch.optim optimizer, or False. Received: {_checks.show(dense)}")
        if isinstance(dense, torch.optim.LBFGS):
            raise ValueError("LBFGS runs backward several times in a step, which tables cannot follow. Use another.")
        if sum(len(collection.stored_tables) for collection in {ref.collection for ref in self._tables}) > len(
            self._tables
        ):
            raise ValueError(
                "The tables of a TPUEmbedding step together. Pass that module, and freeze the ones to skip."
            )
        own = {id(ref.table.parameter) for ref in self._tables}
        others = [name for name, p in module.named_parameters() if p.requires_grad and id(p) not in own]
        if others and dense is None:
            raise ValueError(
                f"The model also has the trainable parameters {_checks.show(others)}. Pass their optimizer, as in "
                "dense=torch.optim.Adam(model.parameters()), or dense=False if you step them yourself."
            )
        self._max_grad_norm = None if max_grad_norm is None else clipping.checked_norm("max_grad_norm", max_grad_norm)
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
        # xm.optimizer_step looks here for the gradients to reduce.
        return {**own, "param_groups": self._dense.param_groups if self._dense else []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._max_grad_norm = self._clipped_module = None
        super().__setstate__({name: value for name, value in state.items() if name != "param_groups"})
        self._tables = [revive(ref) for ref in self._tables]
        self._take_tables(None)

    def _take_tables(self, module: nn.Module | None) -> None:
        self._collections = list(dict.fromkeys(ref.collection for ref in self._tables))
        self._locks = [collection.lock for collection in self._collections]
        # A step also changes the tables that have no rule, and traces on the devices of the dense weights.
        dense = [one for group in self._dense.param_groups for one in group["params"]] if self._dense else []
        self._step_locks = locks_of(module) if module is not None else self._locks + locks_of_devices(dense)
        self._stored_tables = [ref.stored_table for ref in self._tables]
        self.defaults.setdefault("lr", self._stored_tables[0].rate.group["lr"])
        self._parameters = [table.parameter for table in self._stored_tables]  # The tables do not keep them alive.
        for table in self._stored_tables:
            table.optimizers.add(self)
            weakref.finalize(self, table.rate.group.pop, "params", None).atexit = False
            if self._dense and "state" in vars(self._dense):
                forget_state(self._dense, table)
        if self._dense:
            dtensors.shard_state_on_load(self._dense)
        _number_equal_names([table.rate.group for table in self._stored_tables])
        self._checks = OptimizerChecks(self._stored_tables, self._dense, module)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        self._parameters = [table.parameter for table in self._stored_tables]  # An assignment gives a table another.
        groups = [table.rate.group for table in self._stored_tables]
        for group, parameter in zip(groups, self._parameters):
            if params := group.setdefault("params", [parameter]):
                params[0] = parameter
        tables = set(map(id, self._parameters))
        groups += (
            [dense_view.without_tables(group, tables) for group in self._dense.param_groups] if self._dense else []
        )
        return dense_view.WatchedList(groups, lambda _: self._checks.warn_of_groups())

    @property
    def state(self) -> Any:  # type: ignore[override]
        by_parameter = {id(table.parameter): TableState(table) for table in self._stored_tables}
        return dense_view.State(
            self._dense.state if self._dense else self._no_state, by_parameter, self._checks.warn_of_state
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
        tables = self._stored_tables
        for table in tables:
            table.show_gradient()  # The step of an optimizer around this one has hidden it.
            table.notice_zeroing()
        begin_step(tables)
        step = RuleStep(pending_gradients(tables))
        if zeroed := [table.name for table in tables if table.was_zeroed]:
            warn(
                f"The row gradients of {_checks.show(zeroed)} were discarded by the zero_grad() of a module or of "
                "another optimizer, so this step leaves those tables unchanged. Call step() before it."
            )
        if self._clipped_module is not None and self._max_grad_norm is not None:
            clipping.clip(self._clipped_module, self._max_grad_norm)
        if self._dense:
            try:  # Its hooks may evaluate and clip, and it may hold sparse tables.
                self._checks.is_stepping = True
                allowing([LOOKUP, WRITE], self._dense.step)
            finally:
                self._checks.is_stepping = False
                for table in tables:
                    table.show_gradient()
        may_have_changed = self._dense or self._max_grad_norm is not None
        step.apply(pending_gradients(tables) if may_have_changed else None)
        step.finish(self._collections)

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._stored_tables:
            table.drop_gradient()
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
