"""A torch function with a padded argument. Most are traced; those here cannot be, or need not be."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from xla_utils._lowerings import reductions
from xla_utils._shapes import selection
from xla_utils._shapes.arithmetic import as_in_eager
from xla_utils._shapes.padded import Check, Padded, align, defer, mark_aliased, overwrite, refuse, rows_of
from xla_utils._shapes.replay import call_traced
from xla_utils._shapes.rules import elementwise

Function = Callable[..., Any]

# Python's operators, where PyTorch knows them by other names.
_OPERATORS = frozenset(
    {"radd", "rsub", "rmul", "rdiv", "rtruediv", "truediv", "floordiv", "rfloordiv", "mod", "rmod", "rpow"}
    | {"and", "or", "xor", "invert", "lshift", "rshift", "rlshift", "rrshift"}
)
# Elementwise, though PyTorch has not tagged them so.
_UNTAGGED = frozenset(
    {"divide", "floor_divide", "multiply", "subtract", "greater", "greater_equal", "less", "less_equal", "not_equal"}
    | {"hardswish", "special_logit", "_threshold"}
)
_NOT_ELEMENTWISE = frozenset({"equal", "frexp", "max", "min", "positive", "conj_physical"})
_REDUCTIONS = reductions.NAMES | {"max", "min"}
_PROPERTIES = frozenset(
    {"dtype", "device", "layout", "ndim", "dim", "ndimension", "requires_grad", "element_size"}
    | {"is_floating_point", "is_complex", "is_nested", "is_sparse", "is_cpu", "is_cuda", "is_xla", "is_meta"}
)
# A trace would show nothing of what these do.
_UNTRACEABLE = frozenset({"requires_grad_", "detach_", "cuda", "type", "__set__", "__deepcopy__"})
_RESHAPE_IN_PLACE = frozenset({"squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_"})


def call_padded(name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in _PROPERTIES:
        return func(args[0].rows)
    if name in _UNTRACEABLE or kwargs.get("out") is not None:
        refuse(name)
    if name in _RESHAPE_IN_PLACE:
        refuse(name, f"on a tensor whose size depends on data (write {name[:-1]})")
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](name, func, *args, **kwargs)
    # Arithmetic is not traced, since each new value of a Python number would be traced again.
    plain = _plain_name(name)
    eager = as_in_eager(func, [value.count for value in (*args, *kwargs.values()) if isinstance(value, Padded)])
    if _is_elementwise(plain) and not kwargs.get("inplace"):
        return elementwise(plain, eager, args, kwargs)
    if _is_elementwise_in_place(plain) and isinstance(args[0], Padded):
        result = elementwise(name, lambda first, *rest, **named: eager(first.clone(), *rest, **named), args, kwargs)
        return overwrite(name, args[0], result)
    return call_traced(name, func, args, kwargs)


def call_unpadded(name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Arithmetic and reductions give the same before a selection as after it. All else is left to the device."""
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and func.__module__ != "torch._ops.aten":
        return func(*args, **kwargs)
    plain = _plain_name(name.partition(".")[0])  # an overload has a name such as "clamp.default"
    if (out := kwargs.get("out")) is None:
        is_arithmetic = _is_elementwise(plain) or _is_elementwise_in_place(plain) or plain in _REDUCTIONS
        return (as_in_eager(func) if is_arithmetic else func)(*args, **kwargs)
    if not _is_elementwise(plain) or "." in name or out.device.type != "xla":
        return func(*args, **kwargs)
    result = as_in_eager(func)(*args, **{key: value for key, value in kwargs.items() if key != "out"})
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"the result of {name} is {result.dtype}, which can't be cast to its out, {out.dtype}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _plain_name(name: str) -> str:
    return name.strip("_") if name.startswith("__") else name


def _is_elementwise_in_place(name: str) -> bool:
    return (name.endswith("_") and _is_elementwise(name[:-1])) or (name.startswith("i") and name[1:] in _OPERATORS)


@functools.lru_cache(maxsize=1024)
def _is_elementwise(name: str) -> bool:
    if name in _OPERATORS or name in _UNTAGGED:
        return True
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or name in _NOT_ELEMENTWISE or name.endswith("_"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _size(name: str, func: Function, input: Padded, dim: int | None = None) -> int:
    if dim is None or dim in (0, -input.rows.dim()):
        refuse(
            name,
            "on a size that only the device knows (write -1, mask.sum() for it as a tensor, or size(1) for another)",
        )
    return input.rows.size(dim)


def _to(name: str, func: Function, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    rows = func(rows_of(input), *map(rows_of, args), **kwargs)
    if not isinstance(input, Padded):
        return rows
    if rows.device != input.rows.device:
        refuse(name, "another device")
    return input if rows is input.rows else input.with_rows(rows)


def _squeeze(name: str, func: Function, input: Padded, dim: Any = None, axis: Any = None) -> Padded:
    """A trace assumes two rows or more, but with one row, eager PyTorch would drop the first dimension too."""
    dim = axis if dim is None else dim
    dims = dim if isinstance(dim, tuple | list) else [dim]
    if any(one in (None, 0, -input.rows.dim()) for one in dims):
        refuse(name, "of a dimension whose size depends on data (name another dimension)")
    result = input.with_rows(input.rows.squeeze(dim))
    mark_aliased(input, result)
    return result


def _cross_entropy(name: str, func: Function, input: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
    """With probabilities as targets, PyTorch reads the size as a plain number, which no trace can hold."""
    scores, targets = rows_of(input), rows_of(target)
    is_soft = targets.is_floating_point() and scores.dim() > 1 and scores.shape[1:] == targets.shape[1:]
    if not is_soft or not _has_plain_reduction(options):
        return call_traced(name, func, (input, target), options)
    input, target = align(name, [input, target])
    losses = func(input.filled(0), target.filled(0), **{**options, "reduction": "none"})
    return _reduced(name, input.with_rows(losses), options["reduction"])


def _binary_cross_entropy(name: str, func: Function, input: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
    """To broadcast a weight, PyTorch reads the size as a plain number."""
    if options["weight"] is None or not _has_plain_reduction(options):
        return call_traced(name, func, (input, target), options)
    losses = call_traced(name, func, (input, target), {"reduction": "none"})
    return _reduced(name, elementwise(name, torch.mul, (losses, options["weight"]), {}), options["reduction"])


def _cosine_similarity(x1: torch.Tensor, x2: torch.Tensor, dim: int = 1, eps: float = 1e-8) -> torch.Tensor:
    """PyTorch raises a norm to `eps` under `no_grad`, which a trace does not record."""

    def unit(x: torch.Tensor) -> torch.Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)

    dtype = F.cosine_similarity(x1, x2, dim, eps).dtype  # this also checks the arguments
    x1, x2 = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    return (unit(x1) * unit(x2)).sum(dim)


def _has_plain_reduction(options: dict[str, Any]) -> bool:
    is_legacy = options["size_average"] is not None or options["reduce"] is not None
    return not is_legacy and options["reduction"] in ("none", "mean", "sum")


def _reduced(name: str, losses: Padded, reduction: str) -> torch.Tensor:
    return losses if reduction == "none" else call_traced(name, getattr(torch, reduction), (losses,), {})


def _batch_norm(name: str, func: Function, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A trace assumes two rows or more. In training, fewer values would turn the running statistics into NaN."""
    if func is not F.batch_norm or not isinstance(input, Padded):
        refuse(name, "other than through torch.nn.functional")
    statistics = [(tensor, tensor.clone()) for tensor in args if tensor is not None and kwargs["training"]]
    result = call_traced(name, func, (input, *args), kwargs)
    values = input.count * math.prod(input.rows.shape[2:])
    for tensor, before in statistics:
        tensor.copy_(torch.where(values > 1, tensor, before))
    if kwargs["training"]:
        message = "batch_norm needs more than 1 value per channel when training; check mask.sum() first"
        defer(Check([values], lambda _: ValueError(message), lambda count: count != 1))
    return result


_FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(["size", "shape", "numel", "__len__"], _size),
    **dict.fromkeys(["to", "type_as", "cpu"], _to),
    "__getitem__": lambda name, func, *args: selection.getitem(*args),
    "batch_norm": _batch_norm,
    "binary_cross_entropy": _binary_cross_entropy,
    "cosine_similarity": lambda name, func, *args, **kwargs: call_traced(name, _cosine_similarity, args, kwargs),
    "cross_entropy": _cross_entropy,
    "squeeze": _squeeze,
}
