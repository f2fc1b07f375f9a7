"""What modules that are not this library's need in order to hold a stored table, or to wrap a model that has one."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.locking import COPY
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.creation import revive
from torch_tpu_embed._tables.weight import table_of, table_of_parameter
from torch_tpu_embed._tensors.wrapper import Wrapper


class TableLink:
    """A state-dict hook that gives ordinary tensors. It also takes the table along when its module is copied."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter: Callable[[], Tensor | None] = weakref.ref(parameter)

    def __getstate__(self) -> dict[str, Any]:
        return {"ref": table_of_parameter(self.parameter())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """There is no table if the module has been given another Parameter since."""
        self.parameter = weakref.ref(revive(state["ref"]).table.parameter) if state["ref"] else type(None)

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, local_metadata: Any) -> None:
        make_entries_plain(module, state_dict, prefix)


def make_entries_plain(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Replaces the wrappers that torch has detached from a module's Parameters. `keep_vars=True` leaves none."""
    for name, parameter in module._parameters.items():
        entry = state_dict.get(prefix + name)
        if isinstance(entry, Wrapper) and entry is not parameter:
            if ref := table_of(entry):
                state_dict[prefix + name] = COPY.run([ref.table.lock], ref.stored_table.read, [WEIGHT])[WEIGHT]
            else:
                state_dict[prefix + name] = entry.plain("state_dict")


def link(module: nn.Module, ref: TableRef) -> None:
    """Prepares a module that holds a table's Parameter, such as a tied `nn.Linear`."""
    hooks = _torch_compat.state_dict_hooks(module)
    if "_table" not in vars(module) and not any(
        isinstance(one, TableLink) and one.parameter() is ref.table.parameter for one in hooks.values()
    ):
        hooks[torch.utils.hooks.RemovableHandle(hooks).id] = TableLink(ref.table.parameter)


def _on_parameter(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if ref := table_of_parameter(parameter):
        link(module, ref)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP has read its list of what to ignore when it registers the model, and has not used it yet."""
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or name != "module" or child is None:
        return
    ignored = set()
    for path, module in child.named_modules(remove_duplicate=False):
        for key in (key for key, one in module._parameters.items() if table_of_parameter(one)):
            ignored |= {f"{path}.{key}", f"{path}.{key}".removeprefix(".")}  # DDP spells the root's in both ways.
    if ignored:
        has_others = any(one.requires_grad and key not in ignored for key, one in child.named_parameters())
        _torch_compat.keep_from_ddp(parent, ignored, has_others=has_others)


@functools.cache
def install() -> None:
    register_module_parameter_registration_hook(_on_parameter)
    register_module_module_registration_hook(_on_submodule)
