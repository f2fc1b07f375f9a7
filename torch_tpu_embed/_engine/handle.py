"""The Parameter through which PyTorch sees a table."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed._plan import WEIGHT
from torch_tpu_embed._rules import Rule

HANDLE = "handle"


class _Marker(Tensor):
    """The `.grad` of a handle while its table has row gradients. It is empty, and notices being zeroed."""

    zeroed = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            raise RuntimeError(
                "GradScaler is not supported, since it cannot see or unscale row gradients. "
                "Use bfloat16 autocast, which needs no scaling, or pass enabled=False."
            )
        if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        if name in ("zero_", "_foreach_zero_"):
            for tensor in args[0] if isinstance(args[0], list | tuple) else args[:1]:
                if isinstance(tensor, cls):
                    tensor.zeroed = True
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Made on XLA, it would be an output of the first step's graph alone, and cost a second compile."""
    return torch.empty(0, dtype=dtype, device="cpu").to(device)


def _refuse_stray(name: str, gradient: Tensor | None) -> None:
    if gradient is not None:  # lookups send None
        raise RuntimeError(
            f"A gradient reached the empty handle of table {name!r}, as from a penalty over parameters(), and "
            "would be lost. Skip parameters with numel() == 0, and use the rule's weight_decay_factor, or "
            "penalise the looked-up rows or .weight."
        )


class Handle:
    """For a table with a rule, an empty Parameter that carries its freezing, its optimizer group and the fact
    that it has gradients. For a table with none, the weight itself."""

    def __init__(self, name: str, rule: Rule | None, parameter: nn.Parameter) -> None:
        self.name, self.rule = name, rule
        self.key = HANDLE if rule else WEIGHT
        rate = rule.learning_rate if rule else 0.0
        # What a callable rate last returned, so that a scheduler's change to "lr" is noticed.
        self.last_called_rate = 0.0
        self.group: dict[str, Any] = {
            "params": [parameter],
            "lr": 0.0 if callable(rate) else rate,
            "name": name,
        }
        self.has_optimizer = False
        self.was_discarded = False  # by a zero_grad other than its EmbeddingOptimizer's
        self._homes: list[dict[str, Any]] = []
        self._marker: _Marker | None = None
        self._guard()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_marker": None, "has_optimizer": False, "was_discarded": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._guard()

    def _guard(self) -> None:
        if self.rule:
            guard(self.parameter, functools.partial(_refuse_stray, self.name))

    @property
    def parameter(self) -> nn.Parameter:
        return self.group["params"][0]

    def live_in(self, parameters: dict[str, Any]) -> None:
        """Registers the Parameter with a module. Modules that share a table all follow its replacement."""
        parameters[self.key] = self.parameter
        self._homes.append(parameters)

    def release(self, parameters: dict[str, Any]) -> None:
        self._homes = [home for home in self._homes if home is not parameters]

    def replace(self, parameter: nn.Parameter) -> None:
        if parameter is not self.parameter:
            self.group["params"][0], self._marker = parameter, None
            self._guard()
            for home in self._homes:
                home[self.key] = parameter

    def follow(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves an empty handle after its storage, keeping its identity where `nn.Module.to` would."""
        old, empty = self.parameter, _empty(device, dtype)
        old.grad = self._marker = None
        if torch._has_compatible_shallow_copy_type(old, empty):
            old.data = empty
        else:
            self.replace(nn.Parameter(empty, old.requires_grad))

    def saved_group(self) -> dict[str, Any]:
        """The rate, and whatever schedulers keep beside it."""
        return {key: value for key, value in self.group.items() if key not in ("params", "name")}

    def restore_group(self, saved: dict[str, Any]) -> None:
        self.group.update({key: value for key, value in saved.items() if key not in ("params", "name")})
        self.last_called_rate = self.group["lr"]

    def mark(self) -> None:
        """Shows that the table has gradients."""
        if self._marker is None:
            self._marker = Tensor._make_subclass(_Marker, _empty(self.parameter.device, self.parameter.dtype))
        self._marker.zeroed = self.was_discarded = False
        self.parameter.grad = self._marker

    def unmark(self) -> None:
        self.parameter.grad, self.was_discarded = None, False

    @property
    def is_marked(self) -> bool:
        """False once any `zero_grad` has reached the handle."""
        gradient = self.parameter.grad
        return gradient is not None and not getattr(gradient, "zeroed", False)


def guard(parameter: Tensor, hook: Callable[[Tensor | None], None]) -> None:
    """Registers a gradient hook that also holds if the parameter is unfrozen later."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True).register_hook(torch.utils.hooks.unserializable_hook(hook))
    parameter.requires_grad_(trainable)
