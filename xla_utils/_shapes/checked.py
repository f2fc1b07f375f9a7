"""The decorator: it routes operators to their rules, then settles the sizes with one read."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from xla_utils import _xla
from xla_utils._shapes import selection, writes
from xla_utils._shapes.functions import call_padded, call_unpadded
from xla_utils._shapes.padded import Check, Padded, overwrite, pending_checks, refuse

_P = ParamSpec("_P")
_R = TypeVar("_R")

_SELECTIONS: dict[str, Callable[..., Any]] = {
    "argwhere": selection.nonzero,
    "masked_select": selection.masked_select,
    "nonzero": selection.nonzero,
    "unique": selection.unique,
}
_UNSUPPORTED_SELECTIONS = frozenset({"bincount", "unique_consecutive"})


def shape_checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `unique`, `nonzero`, `masked_select` and mask indexing in `function` at static shapes.

    Their results are padded to the largest size that they could have, so XLA compiles once per input shape.
    Where two sizes must agree, they are compared when the function returns, and `ShapeMismatchError` is
    raised if they differ; a size of 1 that depends on data does not broadcast. A torch function that is given a
    padded tensor is traced down to core operators, which leave the padding out. If one of them cannot, the call
    raises `NotImplementedError` with the function's name.

    On XLA, a result whose size depends on data is returned on the host, since trimming it on the device would
    compile once per size. Other results stay where they are. Gradients flow through both.

    Args:
        function: A function or module, with any arguments. Its results may be in tuples, lists and dicts.

    Example:
        >>> loss = shape_checked(lambda x, y, keep: torch.nn.functional.mse_loss(x[keep], y[keep]))
        >>> loss(torch.tensor([1.0, 9.0, 3.0]), torch.zeros(3), torch.tensor([True, False, True]))
        tensor(5.)
    """
    if not callable(function):
        raise TypeError(f"shape_checked decorates a function, got {function!r}")

    @functools.wraps(function, updated=())
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if pending_checks.get() is not None:  # the enclosing call settles everything
            return function(*args, **kwargs)
        checks: list[Check] = []
        token = pending_checks.set(checks)
        try:
            with _Padding():
                results = function(*args, **kwargs)
        finally:
            pending_checks.reset(token)
        return _settle(results, checks)

    return checked


class _Padding(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if pending_checks.get() is None:  # inside a `table_lookup`
            return func(*args, **kwargs)
        name = getattr(func, "__name__", repr(func))
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        padded = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Padded)]
        if any(tensor.rows.requires_grad for tensor in padded) and _in_custom_function():
            refuse("a custom autograd.Function")

        if name in _SELECTIONS:
            return _SELECTIONS[name](*args, **kwargs)
        if name == "where" and len(args) + len(kwargs) == 1:
            return selection.nonzero(*args, *kwargs.values(), as_tuple=True)
        if name in _UNSUPPORTED_SELECTIONS or (name == "repeat_interleave" and _repeats_vary(args, kwargs)):
            refuse(name, "(the size of its result depends on data)")
        if name == "__getitem__" and _has_mask(args[1]):
            return selection.getitem(*args)
        if name == "__setitem__" and _has_mask(args[1]):
            return writes.assign_through_mask(*args)
        if name in ("masked_scatter", "masked_scatter_"):
            return _masked_scatter(name, *args, **kwargs)
        return call_padded(name, func, args, kwargs) if padded else call_unpadded(name, func, args, kwargs)


def _masked_scatter(name: str, input: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """It reads as many elements as the mask selects, so it needs a rule even if no operand is padded."""
    result = writes.masked_scatter(input, mask, source)
    return overwrite(name, input, result) if name.endswith("_") else result


def _in_custom_function() -> bool:
    """Autograd cannot see a padded argument's rows there. Only there is forward-mode AD switched off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _repeats_vary(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    repeats = kwargs.get("repeats", args[:2][-1] if args else None)
    return isinstance(repeats, torch.Tensor) and kwargs.get("output_size") is None


def _has_mask(key: Any) -> bool:
    return any(map(selection.is_mask, key if isinstance(key, tuple) else (key,)))


def _settle(results: Any, checks: list[Check]) -> Any:
    """Compute the results and all sizes together, run the checks, and cut the padding off."""
    leaves, structure = pytree.tree_flatten(results)
    padded = [leaf for leaf in leaves if isinstance(leaf, Padded)]
    sizes = [size for check in checks for size in check.sizes] + [p.count for p in padded]
    unread = [size for size in sizes if isinstance(size, torch.Tensor)]
    if not unread:
        return results

    packed = torch.stack([size.to(unread[0].device) for size in unread])
    if packed.device.type == "xla":
        tensors = [leaf.rows if isinstance(leaf, Padded) else leaf for leaf in leaves]
        _xla.compute([packed, *(t for t in tensors if getattr(t, "device", None) == packed.device)])
    read = iter(packed.cpu().tolist())
    values = iter([next(read) if isinstance(size, torch.Tensor) else size for size in sizes])
    for check in checks:
        found = [next(values) for _ in check.sizes]
        if not check.holds(*found):
            raise check.error(*found)

    def trim(leaf: Padded) -> torch.Tensor:
        rows = leaf.rows.cpu() if leaf.rows.device.type == "xla" else leaf.rows
        return rows[: next(values)]

    return pytree.tree_unflatten([trim(v) if isinstance(v, Padded) else v for v in leaves], structure)
