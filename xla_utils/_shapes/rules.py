"""What each operator does with a padded operand."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from xla_utils._shapes import selection
from xla_utils._shapes.padded import (
    Check,
    Padded,
    as_padded,
    defer,
    fill_padding,
    refuse,
    require_same_count,
    rows_of,
)

Function = Callable[..., Any]

# Elementwise, though PyTorch has not tagged them so, or knows them by other names.
_ELEMENTWISE = frozenset(
    {"radd", "rsub", "rmul", "rdiv", "rtruediv", "truediv", "floordiv", "rfloordiv", "floor_divide"}
    | {"mod", "rmod", "rpow", "and", "or", "xor", "invert", "leaky_relu", "hardswish", "log_sigmoid"}
    | {"float", "double", "half", "bfloat16", "int", "long", "bool", "detach", "contiguous"}
    | {"zeros_like", "ones_like", "full_like", "isclose"}
)
_CONVERSIONS = frozenset({"__bool__", "__int__", "__float__"})
_PROPERTIES = frozenset({"dtype", "device", "ndim", "dim", "requires_grad", "is_floating_point"})


def apply_rule(name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the operator `func`, of which at least one operand is padded."""
    is_special = name.startswith("__")
    if (name.endswith("_") and not is_special) or kwargs.get("inplace") or kwargs.get("out") is not None:
        refuse(name, "in place, on a tensor whose size depends on data")
    if name in _PROPERTIES:
        return func(args[0].rows)
    if name in ("max", "min") and any(isinstance(v, torch.Tensor) for v in (*args[1:], *kwargs.values())):
        return _elementwise(name, func, *args, **kwargs)
    if name in _RULES:
        return _RULES[name](name, func, *args, **kwargs)
    if not _is_elementwise(name.strip("_") if is_special else name) or name in _CONVERSIONS:
        refuse(name)
    return _elementwise(name, func, *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _is_elementwise(name: str) -> bool:
    if name in _ELEMENTWISE:
        return True
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or name in ("equal", "frexp"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _elementwise(name: str, func: Function, /, *args: Any, **kwargs: Any) -> Padded:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    padded = [tensor for tensor in tensors if isinstance(tensor, Padded)]
    first, rank = padded[0], max(rows_of(tensor).dim() for tensor in tensors)
    if any(operand.rows.dim() != rank for operand in padded):
        refuse(name, "when broadcasting moves a size that depends on data from the first dimension")

    def has_rows(tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Padded) or (tensor.dim() == rank and len(tensor) != 1)

    aligned = {id(tensor): as_padded(tensor) for tensor in tensors if has_rows(tensor)}
    for operand in aligned.values():
        require_same_count(name.strip("_"), first, operand)
    bound = min(len(operand.rows) for operand in aligned.values())

    def prepare(leaf: Any) -> Any:
        if id(leaf) in aligned:
            return fill_padding(aligned[id(leaf)].rows[:bound], first.count, 1)
        if not isinstance(leaf, torch.Tensor) or not leaf.requires_grad:
            return leaf
        # A broadcast operand sums its gradient over all rows, so it needs padding of its own.
        if leaf.dim() == 0:
            leaf = leaf.to(first.rows.device, torch.result_type(first.rows, leaf))
        shape = (bound, *([1] * rank + list(leaf.shape))[len(leaf.shape) + 1 :])
        return fill_padding(leaf.expand(shape), first.count, 1)

    args, kwargs = pytree.tree_unflatten([prepare(leaf) for leaf in leaves], structure)
    return first.with_rows(func(*args, **kwargs))


def _reduce(name: str, func: Function, input: Padded, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    rows = input.rows
    dims = [dim] if isinstance(dim, int) else dim or range(rows.dim())
    if "axis" in kwargs:
        refuse(name, "with axis (write dim)")
    if name in ("sum", "mean", "amax", "amin"):  # given no dims, torch-xla may reduce nothing
        args = (list(dims), *args)
    elif dim is not None:
        args = (dim, *args)
    if 0 not in dims and -rows.dim() not in dims:
        return pytree.tree_map(input.with_rows, func(input.filled(1), *args, **kwargs))
    if name == "mean":
        if not (kwargs.get("dtype") or rows.dtype).is_floating_point:
            raise ValueError(f"mean needs floating-point input, got {rows.dtype}; call .float() first")
        dtype = kwargs.pop("dtype", None) or rows.dtype
        wide = torch.promote_types(dtype, torch.float32)
        others = math.prod(rows.shape[d] for d in dims) // len(rows)
        return (input.filled(0).sum(*args, dtype=wide, **kwargs) / (input.count.to(wide) * others)).to(dtype)
    if name in ("sum", "any", "prod", "all"):
        return func(input.filled(name in ("prod", "all")), *args, **kwargs)
    return _extreme(name, func, input, *args, **kwargs)


def _extreme(name: str, func: Function, input: Padded, /, *args: Any, **kwargs: Any) -> Any:
    def error(*_: int) -> Exception:
        return ValueError(f"{name} has no result for an empty selection; check mask.any() first")

    defer(Check(input.count.clamp(max=1), 1, error))
    dtype, largest = input.rows.dtype, "max" in name
    if dtype.is_floating_point:
        loser = -math.inf if largest else math.inf
    elif dtype == torch.bool:
        loser = not largest
    else:
        loser = torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max
    return func(input.filled(loser), *args, **kwargs)


def _along(name: str, func: Function, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    """Scans and softmaxes: padding comes last, or has no weight."""
    dim = args[0] if args else kwargs.get("dim")
    masks_rows = "softmax" in name and dim in (None, 0, -input.rows.dim())
    return input.with_rows(func(input.filled(-math.inf if masks_rows else 1), *args, **kwargs))


def _per_row(name: str, func: Function, input: torch.Tensor, *args: Any, **kwargs: Any) -> Padded:
    """Layers that map each row by itself, with weights of a static shape."""
    others = pytree.tree_leaves((args, kwargs))
    if not isinstance(input, Padded) or any(isinstance(other, Padded) for other in others):
        refuse(name, "with weights whose size depends on data")
    if name == "layer_norm":
        mixes_rows = len(args[0] if args else kwargs["normalized_shape"]) >= input.rows.dim()
    else:
        mixes_rows = input.rows.dim() < 2 or any(getattr(other, "ndim", 0) > 2 for other in others)
    if mixes_rows:
        refuse(name, "across a dimension whose size depends on data")
    # Padding repeats a true row, so it brings no infinity into the weights' gradient that was not there.
    rows = input.filled(0)
    return input.with_rows(func(torch.where(input.live(), rows, rows[:1].detach()), *args, **kwargs))


def _embedding(name: str, func: Function, input: torch.Tensor, weight: torch.Tensor, **kwargs: Any) -> Any:
    if isinstance(weight, Padded):
        refuse(name, "with a table whose size depends on data (write table[ids])")
    for option in ("max_norm", "scale_grad_by_freq", "sparse"):
        if kwargs.get(option):
            refuse(name, f"with {option}")
    ids = selection.checked_index(input, len(weight), weight, allow_negative=False)
    return as_padded(input).with_rows(func(ids, weight, **kwargs))


def _index_select(name: str, func: Function, input: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    if dim not in (0, -rows_of(input).dim()):
        refuse(name, f"along dimension {dim}")
    return selection.take(input, [index], allow_negative=False)


def _unsqueeze(name: str, func: Function, input: Padded, dim: int) -> Padded:
    if dim in (0, -input.rows.dim() - 1):
        refuse(name, "before a dimension whose size depends on data")
    return input.with_rows(input.rows.unsqueeze(dim))


def _squeeze(name: str, func: Function, input: Padded, dim: int | None = None) -> Padded:
    if not isinstance(dim, int) or dim in (0, -input.rows.dim()):
        refuse(name, "of a dimension whose size depends on data")
    return input.with_rows(input.rows.squeeze(dim))


def _flatten(name: str, func: Function, input: Padded, start_dim: int = 0, end_dim: int = -1) -> Padded:
    rows = input.rows.flatten(start_dim, end_dim)
    if start_dim in (0, -input.rows.dim()):
        return selection.flatten(input, input.rows.dim() - rows.dim() + 1)
    return input.with_rows(rows)


def _size(name: str, func: Function, input: Padded, dim: int | None = None) -> int:
    if dim is None or dim in (0, -input.rows.dim()):
        refuse(name, "on a size that only the device knows (mask.sum() gives it as a tensor)")
    return input.rows.size(dim)


def _to(name: str, func: Function, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    rows = func(rows_of(input), *map(rows_of, args), **kwargs)
    if not isinstance(input, Padded):
        return rows
    if rows.device != input.rows.device:
        refuse(name, "another device")
    return input.with_rows(rows)


def _ignoring_func(rule: Function) -> Function:
    return lambda name, func, *args, **kwargs: rule(*args, **kwargs)


_RULES: dict[str, Function] = {
    **dict.fromkeys(["sum", "mean", "prod", "any", "all"], _reduce),
    **dict.fromkeys(["max", "min", "amax", "amin", "argmax", "argmin"], _reduce),
    **dict.fromkeys(["cumsum", "softmax", "log_softmax"], _along),
    **dict.fromkeys(["linear", "matmul", "__matmul__", "mm", "layer_norm"], _per_row),
    **dict.fromkeys(["cat", "concat"], _ignoring_func(selection.cat)),
    **dict.fromkeys(["size", "shape", "numel", "__len__"], _size),
    **dict.fromkeys(["to", "type_as"], _to),
    "__getitem__": _ignoring_func(selection.getitem),
    "embedding": _embedding,
    "flatten": _flatten,
    "index_select": _index_select,
    "sort": _ignoring_func(selection.sort),
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
}
