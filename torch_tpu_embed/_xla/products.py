"""`matmul`: a differentiable product at full precision. On a TPU, `a @ b` rounds float32 factors to bfloat16."""

from typing import Any

import torch
from torch import Tensor

from torch_tpu_embed._xla import adapter, ops

_dot = adapter.kernel(ops.dot)

# As an operator it also reaches XLA from inside `torch.compile` and `torch.func`, which pass tensors of their own.
_library = torch.library.Library("torch_tpu_embed", "FRAGMENT")
_library.define("precise_matmul(Tensor a, Tensor b) -> Tensor")
_library.impl("precise_matmul", lambda a, b: _dot(a, b)[0], "XLA")
_library.impl("precise_matmul", torch.mm, "Meta")


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return torch.ops.torch_tpu_embed.precise_matmul(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:  # type: ignore[override]
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        return _precise(gradient, b.T) if needs_a else None, _precise(a.T, gradient) if needs_b else None


class _ProductWithTangents(_Product):
    """It adds forward-mode derivatives, which `torch.compile` refuses in a Function."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, along_a: Tensor, along_b: Tensor) -> Tensor:  # type: ignore[override]
        a, b = ctx.saved_tensors
        return _precise(along_a, b) + _precise(a, along_b)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of two XLA matrices of one dtype. Autocast may lower it, and an export gets torch's own op."""
    if torch.is_autocast_enabled("xla") or torch.compiler.is_exporting():
        return a @ b
    return _precise(a, b)


def _precise(a: Tensor, b: Tensor) -> Tensor:
    return (_Product if torch.compiler.is_compiling() else _ProductWithTangents).apply(a, b)
