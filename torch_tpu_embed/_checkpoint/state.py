"""A model's state, as a checkpoint names it, without reading its tables."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _xla
from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._nn.table_module import table_modules
from torch_tpu_embed._nn.weight import Weight


class ModelState:
    """The entries of `model.state_dict()`, under the keys that they have with no DDP or `torch.compile`.

    Making one may take a collective, in which the ranks share their deferred errors.

    Attributes:
        tables: The tables with a rule.
        tensors: The dense parameters and buffers themselves, which can be filled in place.
        others: The rest, such as extra state, which only the model's `load_state_dict` can put back.
    """

    def __init__(self, model: nn.Module) -> None:
        own = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
        if any(tensor.device.type == "xla" for tensor in own.values()):
            _xla.sync()  # a pending step runs as its usual graph, and reports its bad ids
        self._model, self._state_dict = model, model.state_dict(keep_vars=True)
        wrappers = _wrappers(model)
        self._keys = {_unwrapped(key, wrappers): key for key in self._state_dict}
        self.tables: dict[str, Table] = {}
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, Any] = {}
        for key, value in zip(self._keys, self._state_dict.values(), strict=True):
            if isinstance(value, Weight) and not value._views:
                self.tables[key] = value._table
            elif id(value) in own and value.layout == torch.strided:
                self.tensors[key] = value
            else:
                self.others[key] = value
        self._check()

    def keys(self) -> list[str]:
        return list(self._keys)

    def _check(self) -> None:
        for name, module in table_modules(self._model):
            if module._has_rule and module._table not in self.tables.values():
                raise ValueError(
                    f"The model's state_dict() leaves out or replaces the weight of table {name!r}, so a checkpoint "
                    "cannot hold it. Remove the hook that does so, or pass only the modules that you want."
                )
        handles = {key: table.handle.parameter for key, table in self.tables.items()}
        for key, tensor in (handles | self.tensors).items():
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{key!r} belongs to a lazy module and has no shape yet. Run the model once first.")
            if tensor.is_meta:
                raise ValueError(f"{key!r} is on the meta device. Call model.to_empty(device=...) first.")
            if type(tensor) not in (Tensor, nn.Parameter):
                raise TypeError(f"{key!r} is a {type(tensor).__name__}, and a checkpoint holds only plain tensors.")

    def load_others(self, others: dict[str, Any]) -> None:
        """Runs the model's `load_state_dict`, hooks included, on `others` and on the tensors as they are."""
        state_dict = type(self._state_dict)((self._keys[key], value) for key, value in (self.tensors | others).items())
        if hasattr(self._state_dict, "_metadata"):
            state_dict._metadata = self._state_dict._metadata  # type: ignore[attr-defined]
        self._model.load_state_dict(state_dict, strict=False)


def _wrappers(model: nn.Module) -> list[tuple[str, str]]:
    """The prefix of each wrapper's keys, with and without what it adds. Inner wrappers come first."""
    found = []
    for name, module in model.named_modules(remove_duplicate=False):
        is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if (child := "module" if is_parallel else "_orig_mod") in module._modules:
            prefix = f"{name}." if name else ""
            found.append((f"{prefix}{child}.", prefix))
    return found[::-1]


def _unwrapped(key: str, wrappers: list[tuple[str, str]]) -> str:
    for wrapped, bare in wrappers:
        if key.startswith(wrapped):
            key = bare + key.removeprefix(wrapped)
    return key
