"""Connects outputs that were computed outside autograd to the Parameters of their tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._callers import warn

# It takes the outputs' gradients and, for each Parameter, whether it needs one. It returns the Parameters'.
Backward = Callable[[Sequence[Tensor | None], Sequence[bool]], Sequence[Tensor | None]]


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
        return None, None, None, *ctx.run(gradients, [_needs_gradient(node) for node, _ in ctx.next_functions])


def _needs_gradient(node: Any) -> bool:
    if node is None:
        return False
    leaf = getattr(node, "variable", None)
    try:
        # As in torch, a leaf that was frozen after the forward gets nothing.
        return _torch_compat.backward_will_reach(node) and (leaf is None or leaf.requires_grad)
    except RuntimeError:  # The leaf is an input of torch.autograd.grad.
        if node.variable.numel():
            return True
        raise RuntimeError(
            "torch.autograd.grad cannot return the row gradients of a table with a rule. Use backward(), or "
            "leave the parameters with numel() == 0 out of its inputs."
        ) from None


def attach(outputs: list[Tensor], trains: list[bool], parameters: Sequence[Tensor], backward: Backward) -> list[Tensor]:
    """Makes the outputs that `trains` marks differentiable."""
    if not torch.is_grad_enabled() or not any(trains):
        return outputs
    if not (parameter := parameters[0]).is_cpu:
        _warn_if_unknown_to_autograd(parameter.device)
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


def guard(parameter: Tensor, hook: Callable[[Tensor | None], None]) -> None:
    """Registers a gradient hook that also holds if the parameter is unfrozen later."""
    trainable = parameter.requires_grad
    with _torch_compat.inference_mode(parameter.is_inference()):  # A copy from that mode changes only in it.
        parameter.requires_grad_(True).register_hook(torch.utils.hooks.unserializable_hook(hook))
        parameter.requires_grad_(trainable)
