"""`.weight` of a table with a rule: a tensor that stands for the table, whatever its layout."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._plan import WEIGHT

View = Callable[[Tensor], Tensor]

_SIZES = ["size", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous", "__len__"]
_METADATA = frozenset([*_SIZES, "element_size", "is_floating_point", "is_complex", "__hash__", "__dir__"])
_VIEW_PROPERTIES = frozenset(["T", "mT", "H", "mH", "real"])


_alive: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Former(Table):
    """What a table held before it was assigned to."""

    values: Tensor | None = field(default=None, compare=False)
    is_viewable = True

    def weight(self) -> Tensor:
        assert self.values is not None
        return self.values


class Weight(Tensor):
    """It holds no values. Each op reads the table, and an op that changes what it read writes it back.

    Where the table is not stored as a plain tensor, a view of it is a `Weight` too, which remembers how it
    was taken. So views stay current, and `weight.data[0].zero_()` cannot land in a copy.
    """

    _table: Table
    _views: tuple[View, ...]
    _trains: bool

    @staticmethod
    def of(table: Table, views: tuple[View, ...] = (), like: Tensor | None = None, trains: bool = True) -> "Weight":
        parameter = table.handle.parameter
        shape, dtype = (table.shape, parameter.dtype) if like is None else (like.shape, like.dtype)
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
            weight: Any = Tensor._make_wrapper_subclass(
                Weight,
                shape,
                dtype=dtype,
                device=parameter.device,
                requires_grad=trains and parameter.requires_grad,
            )
            weight._table, weight._views, weight._trains = table, views, trains
            if trains and parameter.requires_grad:  # an autograd.Function takes it as a leaf, without any op
                Tensor.register_hook(weight, functools.partial(_pass_back, table, views))
        _alive[id(weight)] = weight
        return weight

    @property
    def is_table(self) -> bool:
        """Whether this is `.weight` itself: not a view, not detached, and not replaced since."""
        return not self._views and self._trains and not isinstance(self._table, _Former)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _METADATA or (name == "__get__" and func.__self__.__name__ not in _VIEW_PROPERTIES):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is torch.detach:
            return args[0].detach()
        if func is torch.autograd.grad:
            raise RuntimeError("torch.autograd.grad cannot return the gradient of a table with a rule. Use backward().")
        return _run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.no_grad():
            return _run(func, args, kwargs or {})

    def detach(self) -> Tensor:
        if self._table.is_viewable:
            return _read(self._table, self._views, False)[1]
        return Weight.of(self._table, self._views, self, trains=False)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach().data if self._table.is_viewable else self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._require_whole("Assigning .data")
        assign(self._table, values, spared=lambda weight: weight.is_table)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self._trains and self._table.handle.parameter.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:  # type: ignore[override]
        if self._trains or requires_grad:
            self._require_whole("Changing requires_grad")
            self._table.handle.parameter.requires_grad_(requires_grad)
        return self

    @property  # type: ignore[override]
    def grad(self) -> None:
        return None

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.register_hook(None)
        self._table.handle.parameter.grad = None

    def register_hook(self, hook: Any) -> Any:
        raise RuntimeError(
            f"Table {self._table.handle.name!r} has row gradients, not a .weight.grad that could be hooked or "
            "set. Put the hook on the module's output."
        )

    register_post_accumulate_grad_hook = register_hook

    def _require_whole(self, action: str) -> None:
        if not self.is_table:
            raise RuntimeError(f"{action} works on a table's .weight, not on a view of it. Use clone() first.")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def assign(table: Table, values: Tensor, spared: Callable[[Weight], bool] = lambda _: False) -> None:
    """Replaces a table's values. As in torch, tensors that were taken from it earlier keep the old ones, so that
    they can be assigned back."""
    table.check(WEIGHT, values)
    if held := [weight for weight in list(_alive.values()) if weight._table == table and not spared(weight)]:
        former = _Former(table.engine, table.index, table.is_drop_in, _read(table, (), False)[0])
        for weight in held:
            weight._table = former
    table.storage.backend.replace_memory(Tensor.clone, [WEIGHT])
    table.write({WEIGHT: values})


def _read(table: Table, views: tuple[View, ...], trains: bool) -> tuple[Tensor, Tensor]:
    """The whole table, and the view of it."""
    tracks = trains and torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracks):  # writes are seen by version counter
        whole = table.weight()
        return whole, functools.reduce(lambda tensor, view: view(tensor), views, whole)


def _pass_back(table: Table, views: tuple[View, ...], gradient: Tensor | None) -> None:
    if gradient is not None:
        with torch.enable_grad():
            _read(table, views, True)[1].backward(gradient)


@torch._disable_dynamo
def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    reads: list[tuple[Weight, Tensor, Tensor, int]] = []

    def unwrap(weight: Weight) -> Tensor:
        whole, view = _read(weight._table, weight._views, weight._trains)
        reads.append((weight, whole, view, view._version))
        return view

    real_args, real_kwargs = tree_map_only(Weight, unwrap, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    for weight, whole, view, version in reads:
        if result is view:
            result = weight
        if weight._table.is_viewable:
            continue
        if view._version != version:
            weight._table.write({WEIGHT: whole})
        elif len(reads) == 1:
            result = _keep_views(weight, whole, result, functools.partial(_call, func, args, kwargs))
    return result


def _call(func: Any, args: Any, kwargs: dict[str, Any], tensor: Tensor) -> Any:
    args, kwargs = tree_map_only(Weight, lambda _: tensor, (args, kwargs))
    return func(*args, **kwargs)


def _keep_views(weight: Weight, whole: Tensor, result: Any, take: Callable[[Tensor], Any]) -> Any:
    """`result`, which is `take(weight)`, with each view of the table in it as a `Weight`."""
    if type(result) in (tuple, list):
        return type(result)(
            _keep_views(weight, whole, item, lambda tensor, index=index: take(tensor)[index])  # type: ignore[misc]
            for index, item in enumerate(result)
        )
    if type(result) is not Tensor or result._base is not (whole if whole._base is None else whole._base):
        return result
    trains = weight._trains and torch.is_grad_enabled()
    return Weight.of(weight._table, (*weight._views, take), result, trains)
