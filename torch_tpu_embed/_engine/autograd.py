"""Connects outputs that were computed outside autograd to the Parameters of their tables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu_embed import _xla

# Takes the outputs' gradients and, for each Parameter, whether it is due one. Returns the Parameters'.
Backward = Callable[[Sequence[Tensor | None], Sequence[bool]], Sequence[Tensor | None]]


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Turns inference mode into `no_grad`. Its tensors cannot join a later training step, nor on XLA be views
    of ordinary ones."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


@contextlib.contextmanager
def device_work(device: torch.device) -> Iterator[None]:
    """Runs a backend's ops as they are written, whatever modes the caller is in."""
    with contextlib.ExitStack() as modes:
        modes.enter_context(outside_inference_mode())
        modes.enter_context(torch.no_grad())
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            modes.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "xla":
            modes.enter_context(_xla.lazily())
        yield


def current_backward() -> int:
    """A number for the `backward` call that is running, or -1."""
    return torch._C._current_graph_task_id()


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], trains: list[bool], backward: Backward, *_: Tensor) -> Any:
        ctx.run = backward
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, trains) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, None, *ctx.run(gradients, [_is_due(node) for node, _ in ctx.next_functions])


def _is_due(node: Any) -> bool:
    if node is None:
        return False
    try:
        return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]
    except RuntimeError:  # the leaf is an input of torch.autograd.grad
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
    return list(_Attach.apply(outputs, trains, backward, *parameters))
