"""The module that every pass returns, and copies of it."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from xla_utils._fixed_sizes import warn_of_other_sizes
from xla_utils._graph import all_nodes, named_arguments, op_name, state_of

_MODE_ARGUMENTS = ("train", "training", "use_input_stats")
_RATE_ARGUMENTS = ("p", "dropout", "dropout_p")


class Rebuilt(fx.GraphModule):
    """A graph over the weights of `source`.

    A plain `GraphModule` puts every tensor that its graph names in its state dict, and lets `eval()` pass for
    a graph that was traced with dropout on. This one keeps the keys of `source`, and warns.
    """

    def __init__(self, source: nn.Module, graph: fx.Graph) -> None:
        super().__init__(source, graph)
        self._keep_keys_of(source)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A pruned graph has lost the check of its inputs that torch.export gave it."""
        if not torch.compiler.is_dynamo_compiling():
            warn_of_other_sizes(self.graph, args, stacklevel=5)
        return super().__call__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rebuilt":
        duplicate = super().__deepcopy__(memo)
        duplicate._keep_keys_of(self)
        return duplicate

    def __copy__(self) -> "Rebuilt":
        return Rebuilt(self, self.graph)

    def train(self, mode: bool = True) -> "Rebuilt":
        if stuck := [node.name for node in all_nodes(self) if _traced_mode(node) not in (None, mode)]:
            call, traced = ("train()", "evaluation") if mode else ("eval()", "training")
            warnings.warn(
                f"{call} cannot change {_first_few(stuck)}, which the graph holds in {traced} mode; "
                f"call model.{call} before tracing",
                stacklevel=2 if mode else 3,
            )
        return super().train(mode)

    def _keep_keys_of(self, source: nn.Module) -> None:
        for key, _ in self.named_buffers(remove_duplicate=False):
            if not _is_persistent(source, key):
                path, _, name = key.rpartition(".")
                self.get_submodule(path)._non_persistent_buffers_set.add(name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Also takes the non-persistent buffers, which the state dict of a plain `GraphModule` holds."""
        for key, buffer in self.named_buffers(remove_duplicate=False):
            if not _is_persistent(self, key) and getattr(state_dict.get(prefix + key), "shape", None) == buffer.shape:
                buffer.detach().copy_(state_dict.pop(prefix + key).detach())
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    """A module with a graph of its own and the weights of `module`."""
    return Rebuilt(module, copy.deepcopy(module.graph))


def copy_weights(module: fx.GraphModule, device_of: Callable[[torch.Tensor], torch.device]) -> fx.GraphModule:
    """A deep copy whose tensors go straight to their devices. Unlike `Module.to`, it keeps ties."""
    memo: dict[int, Any] = {}
    for tensor in state_of(module):
        if id(tensor) not in memo:
            moved = tensor.detach().to(device_of(tensor), copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
    return copy.deepcopy(module, memo)


def _is_persistent(module: nn.Module, key: str) -> bool:
    path, _, name = key.rpartition(".")
    owner = module.get_submodule(path)
    return name in owner._buffers and name not in owner._non_persistent_buffers_set


def _traced_mode(node: fx.Node) -> bool | None:
    """Whether a node is fixed in training mode or in evaluation mode; None if the mode makes no difference to it."""
    if not op_name(node):
        return None
    arguments: dict[str, Any] = dict(node.kwargs)
    if isinstance(node.target, torch._ops.OpOverload):
        arguments = named_arguments(node.target, node.args, node.kwargs)
    elif op_name(node) == "batch_norm" and len(node.args) > 1:
        arguments["running_mean"] = node.args[1]
    if any(arguments.get(name) == 0 for name in _RATE_ARGUMENTS) or arguments.get("running_mean", True) is None:
        return None
    if op_name(node).endswith("_no_training"):
        return False
    modes = (arguments[name] for name in _MODE_ARGUMENTS if isinstance(arguments.get(name), bool))
    return next(modes, True if "dropout_p" in arguments else None)


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
