"""Connects outputs that were computed outside autograd to the Parameters of their tables."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._callers import warn


class Need(enum.IntEnum):
    """What the running backward does with the gradient of a tensor."""

    NOTHING = 0
    RETURNED = 1  # by `torch.autograd.grad`
    ACCUMULATED = 2


# It takes the outputs' gradients and what is needed of each Parameter's. It returns the Parameters'.
Backward = Callable[[Sequence[Tensor | None], Sequence[Need]], Sequence[Tensor | None]]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], trains: list[bool], backward: Backward, *_: Tensor) -> Any:
        ctx.run = backward
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(output for output, flag in zip(outputs, trains) if not flag and output is not None)
        )
        return tuple(outputs)

    @staticmethod
    @_torch_compat.never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        with _torch_compat.without_subclass_overrides():
            needs = [_need(node) for node, _ in ctx.next_functions]
        return None, None, None, *ctx.run(gradients, needs)


def _need(node: Any) -> Need:
    try:
        if node is None or not _torch_compat.backward_will_reach(node):
            return Need.NOTHING
    except RuntimeError:  # The leaf is an input of torch.autograd.grad.
        return Need.RETURNED
    leaf = getattr(node, "variable", None)  # As in torch, one that was frozen after the forward gets nothing.
    return Need.ACCUMULATED if leaf is None or leaf.requires_grad else Need.NOTHING


def attach(outputs: list[Tensor], trains: list[bool], parameters: Sequence[Tensor], backward: Backward) -> list[Tensor]:
    """Makes the outputs that `trains` marks differentiable."""
    if not torch.is_grad_enabled() or not any(trains):
        return outputs
    if not (output := outputs[trains.index(True)]).is_cpu:
        _warn_if_unknown_to_autograd(output.device)
    return list(_Attach.apply(outputs, trains, backward, *parameters))


@functools.cache
def _warn_if_unknown_to_autograd(device: torch.device) -> None:
    """Autograd counts devices at the process's first backward, and torch-xla has none until one has been asked for."""
    try:
        probe = torch.empty(0, device="cpu").to(device).requires_grad_()
        torch.autograd.grad(probe, probe, probe)
    except RuntimeError as error:
        if "device_ready_queues_" in str(error):
            warn(
                f"backward on {device} will fail with an internal assert of autograd, because this process ran a "
                "backward before it first used that device. Call torch_xla.device() right after importing torch_xla. "
                "To carry on without a restart, call torch.autograd.set_multithreading_enabled(False)."
            )


def register_lasting_hook(parameter: Tensor, hook: Callable[[Any], Any]) -> Any:
    """Registers a gradient hook that also holds if the parameter is unfrozen later. It returns the hook's handle."""
    trainable = parameter.requires_grad
    handle = parameter.requires_grad_(True).register_hook(torch.utils.hooks.unserializable_hook(hook))
    parameter.requires_grad_(trainable)
    return handle
