"""One differentiable operator for a list of unary ones."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from xla_utils import _xla
from xla_utils._graph import graph_function
from xla_utils._lowerings.arithmetic import elu

Unary = Callable[[torch.Tensor], torch.Tensor]


def _selu(x: torch.Tensor) -> torch.Tensor:
    return elu(x, alpha=1.6732632423543772, scale=1.0507009873554805)


OPS: dict[str, Unary] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Elu": elu,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "Inv": torch.reciprocal,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Neg": torch.neg,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Relu6": F.relu6,
    "Rint": torch.round,
    "Round": torch.round,
    "Rsqrt": torch.rsqrt,
    "Selu": _selu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Sqrt": torch.sqrt,
    "Square": torch.square,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
}

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def compose_unary(names: Iterable[str]) -> Unary:
    """A function that applies the named operators, such as `["Sqrt", "Sin"]`, from left to right.

    Autograd saves only its input, and recomputes the chain for the backward pass. On an XLA device it is
    traced as one node.

    Args:
        names: One or more of TensorFlow's 32 names; a wrong one is a `ValueError` that lists them.

    Example:
        >>> compose_unary(["Sqrt", "Neg"])(torch.tensor(81.0))
        tensor(-9.)
    """
    if isinstance(names, str):
        raise ValueError(f"names must be a list, such as [{names!r}]; got the string {names!r}")
    names = tuple(names)
    if not names:
        raise ValueError("a composition needs at least one op, such as ['Relu']")
    for name in names:
        if not isinstance(name, str) or name not in OPS:
            raise ValueError(f"{name!r} is not supported in _UnaryOpsComposition; use one of {', '.join(OPS)}")
    return functools.partial(unary_chain, names=names)


@graph_function
def unary_chain(x: torch.Tensor, names: tuple[str, ...]) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{', '.join(names)} needs a tensor, got {type(x).__name__}")
    return _Chain.apply(x, names) if _runs_as_one(x) else _apply_each(x, names)


def _runs_as_one(x: torch.Tensor) -> bool:
    """False if the dtype may change on the way, or if something else is watching the single operators."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.dtype in _FLOATS
        and not torch._C._are_functorch_transforms_active()
        and not (torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type))
    )


def _apply_each(x: torch.Tensor, names: tuple[str, ...]) -> torch.Tensor:
    for name in names:
        x = OPS[name](x)
    return x


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, names: tuple[str, ...]) -> torch.Tensor:
        ctx.names = names
        ctx.save_for_backward(x)
        if x.device.type == "xla" and (operator := _xla_operator(names, tuple(x.shape), x.dtype)):
            return operator([x])[0]
        return _apply_each(x, names)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            x = ctx.saved_tensors[0].clone()  # so that hooks on the input fire only once
            result = _apply_each(x, ctx.names)
        return torch.autograd.grad(result, x, gradient, create_graph=create_graph)[0], None


@functools.lru_cache(maxsize=256)
def _xla_operator(
    names: tuple[str, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]] | None:
    """The chain as one lazy operator, or None if it depends on anything but its input."""
    lowered = _xla.lower(lambda x: [_apply_each(x, names)], [_xla.placeholder(shape, dtype)])
    return _xla.hlo_operator(lowered.hlo) if lowered.parameters == [0] else None
