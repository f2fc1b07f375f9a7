"""How a table appears in an `nn.Module`: its Parameter, `.weight`, `.to` and `state_dict`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torch_tpu_embed._engine.engine import Engine
from torch_tpu_embed._engine.handle import HANDLE, guard
from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._nn.weight import Weight, assign
from torch_tpu_embed._plan import WEIGHT

_successors = WeakIdKeyDictionary()  # the table that each retired Parameter went into


class TableModule(nn.Module):
    _table: Table

    def _hold(self, table: Table) -> None:
        self._table = table
        table.handle.live_in(self._parameters)

    @property
    def _has_rule(self) -> bool:
        return HANDLE in self._parameters

    def _parameter(self) -> Tensor:
        """What a lookup differentiates: the handle, or with no rule the weight, wherever torch has put it."""
        return self._table.handle.parameter if self._has_rule else self.weight  # type: ignore[return-value]

    def __getattr__(self, name: str) -> Any:
        if name == WEIGHT and HANDLE in self.__dict__.get("_parameters", ()):
            return _weight_of(self._table)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != WEIGHT or "_table" not in self.__dict__:
            super().__setattr__(name, value)
        elif isinstance(value, Weight) and value.is_table:
            self._tie(value._table)
        elif not self._has_rule:
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter):
            self._assign_parameter(value)
        elif isinstance(value, Weight) or not getattr(value, "requires_grad", False):
            assign(self._table, value)
        else:
            raise TypeError(
                f"Table {self._table.handle.name!r} would only copy this tensor, and its gradient would be lost. "
                "Assign a Parameter or a detached tensor, or give the table no rule."
            )

    def _assign_parameter(self, parameter: nn.Parameter) -> None:
        if (table := _successors.get(parameter, self._table)) != self._table:
            self._tie(table)  # one Parameter, given to two modules
            return
        assign(table, parameter)
        table.handle.parameter.requires_grad_(parameter.requires_grad)
        retire(parameter, table)

    def _tie(self, table: Table) -> None:
        if table == self._table:
            return
        if not (table.is_drop_in and self._table.is_drop_in) or table.shape != self._table.shape:
            raise ValueError(
                "Only drop-in tables of one shape can be tied by assigning .weight. To copy values, use "
                "weight.data.copy_(); in a TPUEmbedding, give the features one TableConfig."
            )
        self._table.handle.release(self._parameters)
        del self._parameters[self._table.handle.key]
        self._hold(table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        handle = self._table.handle
        if not self._has_rule and self._parameters.get(WEIGHT) is not handle.parameter:
            return self._apply_to_foreign_weight(fn, recurse)
        self._table.engine.follow(fn)
        if not self._has_rule:
            super()._apply(fn, recurse)
            self._table.engine.follow_parameter(self._table.index, self._parameters[WEIGHT])  # type: ignore[arg-type]
            return self
        self._parameters[HANDLE] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters[HANDLE] = handle.parameter

    def _apply_to_foreign_weight(self, fn: Callable[[Tensor], Tensor], recurse: bool) -> Any:
        """The user has assigned or parametrized the weight, so it is theirs alone."""
        self._table.handle.release(self._parameters)
        self._table.engine.follow(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._table.engine.check_deferred()
        if self._has_rule:
            destination[prefix + WEIGHT] = self.weight if keep_vars else self._table.read([WEIGHT])[WEIGHT]
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + HANDLE, None)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        arguments = (state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        super()._load_from_state_dict(*arguments)  # also runs the user's hooks, which may rename keys
        if not self._has_rule:
            return
        key = prefix + WEIGHT
        missing_keys[:] = [name for name in missing_keys if name != prefix + HANDLE]
        unexpected_keys[:] = [name for name in unexpected_keys if name != key]
        if key not in state_dict:
            missing_keys.append(key)
        elif problem := self._problem_with(state_dict[key]):
            error_msgs.append(f"{key}: {problem}")
        else:
            self._load_weight(state_dict[key], key, local_metadata.get("assign_to_params_buffers", False))

    def _problem_with(self, values: object) -> str | None:
        try:
            self._table.check(WEIGHT, values)
        except ValueError as error:
            return str(error)
        return None

    def _load_weight(self, values: Tensor, key: str, adopts: bool) -> None:
        engine = self._table.engine
        if engine.placement.device.type == "meta":
            if not adopts:
                warnings.warn(f"{key} is on the meta device, so loading does nothing. Pass assign=True.", stacklevel=2)
                return
            engine.follow(lambda tensor: torch.empty_like(tensor, device=values.device))
        self._table.write({WEIGHT: values})


@torch._disable_dynamo
def _weight_of(table: Table) -> Weight:
    return Weight.of(table)


def retire(parameter: nn.Parameter, table: Table) -> None:
    """Makes a Parameter whose values went into a table refuse gradients, which the table would not get."""
    name, _successors[parameter] = table.handle.name, table

    def refuse(gradient: Tensor | None) -> None:
        raise RuntimeError(
            f"A gradient reached the Parameter that table {name!r} replaced, and would be lost. Something still "
            "holds the old Parameter: read .weight from the module each time, or pass the module's name to "
            "convert in skip."
        )

    guard(parameter, refuse)


def table_modules(module: nn.Module) -> Iterator[tuple[str, TableModule]]:
    """Each module that holds a table, with its name. A tied table comes once for each of its modules."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected the model, an nn.Module. Received: {type(module)}")
    return ((name, child) for name, child in module.named_modules() if isinstance(child, TableModule))


def tables_with_rules(module: nn.Module) -> list[Table]:
    return list(dict.fromkeys(child._table for _, child in table_modules(module) if child._has_rule))


def engines_of(tables: list[Table]) -> list[Engine]:
    """Their engines, which step as a whole."""
    engines = list(dict.fromkeys(table.engine for table in tables))
    if sum(bool(handle.rule) for engine in engines for handle in engine.handles) > len(tables):
        raise ValueError("The tables of a TPUEmbedding step together. Pass that module, and freeze the ones to skip.")
    return engines
