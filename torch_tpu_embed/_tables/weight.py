"""`.weight` of a table with a rule: a tensor that stands for the table, whatever its layout."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.locking import CHANGE
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import outside_inference_mode
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.notices import calling_module
from torch_tpu_embed._tables.tables import StoredTable
from torch_tpu_embed._tables.tracers import refuse_transform_of_weight
from torch_tpu_embed._torch_compat import never_compiled, tree_map, tree_map_only

View = Callable[[Tensor], Tensor]

_SIZES = ["size", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous", "__len__"]
_METADATA = frozenset([*_SIZES, "element_size", "is_floating_point", "is_complex", "__hash__", "__dir__"])
_VIEW_PROPERTIES = frozenset(["T", "mT", "H", "mH", "real"])


class Source:
    """What a `Weight` reads: the table, or what the table held before it was assigned to."""

    def __init__(self, ref: TableRef, former: Tensor | None = None) -> None:
        self.ref, self.table, self.former = ref, ref.stored_table, former
        self._required_grad = former is not None and self.table.parameter.requires_grad

    @property
    def requires_grad(self) -> bool:
        return self.table.parameter.requires_grad if self.former is None else self._required_grad

    @property
    def is_viewable(self) -> bool:
        """Whether `read` gives the memory itself, so that a write to it needs no writing back."""
        return self.former is not None or self.table.rows.view(WEIGHT) is not None

    def read(self, views: tuple[View, ...], trains: bool, in_graph: bool = False) -> tuple[Tensor, Tensor]:
        """The whole table, and the view of it. With `in_graph`, they have a backward even if the table is frozen."""
        tracks = trains and torch.is_grad_enabled()
        if tracks and self.former is None and self.requires_grad:
            refuse_transform_of_weight(self.table)
        # Outside inference mode, tensors count the writes to them.
        with _torch_compat.inference_mode(False), torch.set_grad_enabled(tracks):
            whole = self.table.weight() if self.former is None else self.former
            if tracks and in_graph and not whole.requires_grad:
                whole = whole.detach().requires_grad_().clone()
            return whole, functools.reduce(lambda tensor, view: view(tensor), views, whole)


class _IsParameter:
    """The attribute through which `isinstance(weight, nn.Parameter)` asks. The answer depends on who wants to know.

    A `Weight` is no Parameter, since a module that took it for one would move, copy and save it apart from its table.
    But `torch.testing` compares only tensors of related classes, and a module's own refusal would name no fix.
    """

    def __get__(self, weight: "Weight | None", owner: type) -> bool:
        caller = sys._getframe(1).f_back
        if weight is None or caller is None:
            return False
        module, function = caller.f_globals.get("__name__"), caller.f_code.co_name
        if module == nn.Module.__module__ and function in ("__setattr__", "register_parameter"):
            scope = caller.f_locals
            if function == "register_parameter" or scope["name"] in vars(scope["self"]).get("_parameters", ()):
                raise TypeError(
                    f"Table {weight._source.table.name!r} has a rule, so its .weight cannot be the Parameter "
                    f"{scope['name']!r} of a module. Use it in forward, as in F.linear(x, table.weight), or tie the "
                    "modules before convert, which then leaves the table alone."
                )
        return module == _torch_compat.COMPARISON_MODULE


class Weight(Tensor):
    """It holds no values. Each op reads the table, and an op that changes what it read writes it back.

    Where the table is not stored as a plain tensor, a view of it is a `Weight` too, which remembers how it
    was taken. So views stay current, and `weight.data[0].zero_()` cannot land in a copy.
    """

    _source: Source
    _views: tuple[View, ...]
    _trains: bool
    _is_param = _IsParameter()
    _in_graph: bool  # As in torch, a view that was taken before the table was frozen keeps its backward.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _METADATA or (name == "__get__" and func.__self__.__name__ not in _VIEW_PROPERTIES):
            with _torch_compat.without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        if func is torch.detach:
            return args[0].detach()
        if func is torch.autograd.grad:
            raise RuntimeError("torch.autograd.grad cannot return the gradient of a table with a rule. Use backward().")
        if name.startswith("_foreach_") and name.endswith("_") and args:
            return _change_each(func, args, kwargs or {})
        return _run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.no_grad():
            return _run(func, args, kwargs or {})

    def detach(self) -> Tensor:
        if self._source.is_viewable:
            if calling_module() == nn.Parameter.__module__:
                self._refuse_parameter()
            return self._source.read(self._views, False)[1]
        return _new_weight(self._source, self._views, self, trains=False)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach().data if self._source.is_viewable else self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._require_whole("Assigning .data")
        assign(self._source.ref, values, stays_current=lambda weight: table_behind(weight) is not None)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self._trains and self._source.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:  # type: ignore[override]
        if requires_grad and calling_module() == nn.Parameter.__module__:
            self._refuse_parameter()
        if self._trains or requires_grad:
            self._require_whole("Changing requires_grad")
            self._source.table.parameter.requires_grad_(requires_grad)
        return self

    @property  # type: ignore[override]
    def grad(self) -> None:
        handle = self._source.table.handle
        if self._trains and handle.is_marked and not torch.compiler.is_compiling():
            handle.notices.warn(
                "weight.grad",
                f".weight.grad of table {handle.table_name!r} is None, since a table with a rule has row gradients, "
                "which only its EmbeddingOptimizer applies. Clip and measure them through the module's parameters(), "
                "and read them with read_rows(ids, 'gradient').",
            )

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.register_hook(None)
        self._source.table.parameter.grad = None

    def register_hook(self, hook: Any) -> Any:
        raise RuntimeError(
            f"Table {self._source.table.name!r} has row gradients, not a .weight.grad that could be hooked or "
            "set. Put the hook on the module's output."
        )

    register_post_accumulate_grad_hook = register_hook

    def _refuse_parameter(self) -> None:
        raise RuntimeError(
            f"A Parameter cannot share the memory of table {self._source.table.name!r}, which has a rule. Give it a "
            "copy: .weight.detach().clone()."
        )

    def _require_whole(self, action: str) -> None:
        if table_behind(self) is None:
            raise RuntimeError(f"{action} works on a table's .weight, not on a view of it. Use clone() first.")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


@never_compiled
def weight_of(ref: TableRef) -> Weight:
    return _new_weight(Source(ref))


def table_behind(value: object, *, detached: bool = False) -> TableRef | None:
    """The table, if `value` is its current, whole `.weight`. A detached one counts only with `detached`."""
    if isinstance(value, Weight) and not value._views and value._source.former is None and (value._trains or detached):
        return value._source.ref
    return None


def values_of(value: Any) -> Any:
    """What a `Weight` reads now, as a plain tensor. Anything else is returned as it is."""
    return value._source.read(value._views, False)[1] if isinstance(value, Weight) else value


def is_former_weight(value: object) -> bool:
    """Whether `value` was a table's whole `.weight` until another was assigned."""
    return isinstance(value, Weight) and value._trains and not value._views and value._source.former is not None


def _new_weight(
    source: Source, views: tuple[View, ...] = (), like: Tensor | None = None, *, trains: bool = True
) -> Weight:
    table = source.table
    shape, dtype = (table.shape, table.parameter.dtype) if like is None else (like.shape, like.dtype)
    requires_grad = trains and table.parameter.requires_grad
    with _torch_compat.without_subclass_overrides(), _torch_compat.inference_mode(False):
        options = {"dtype": dtype, "device": table.parameter.device, "requires_grad": requires_grad}
        weight = _torch_compat.without_values(Weight, shape, **options)
        weight._source, weight._views, weight._trains = source, views, trains
        weight._in_graph = requires_grad and bool(views) and source.former is None
        if requires_grad:  # An autograd.Function takes it as a leaf, without any op.
            Tensor.register_hook(weight, functools.partial(_pass_back, source, views))
    with table.live_weights_lock:
        table.live_weights[id(weight)] = weight
    return weight


@outside_inference_mode
@CHANGE.method(lambda ref: [ref.table.lock])
def assign(ref: TableRef, values: Tensor, stays_current: Callable[[Weight], bool] = lambda _: False) -> None:
    """Replaces a table's values.

    As in torch, tensors that were taken from the table earlier keep the old values, so that they can be assigned back.
    """
    table = ref.stored_table
    try:
        table.check(WEIGHT, values)
    except ValueError as error:
        raise ValueError(f"{error} A table with a rule keeps its size, so resize the model before convert.") from None
    if held := [weight for weight in _current_weights(table) if not stays_current(weight)]:
        former = Source(ref, Source(ref).read((), False)[0])
        for weight in held:
            weight._source = former
    table.rows.renew(WEIGHT)
    table.write({WEIGHT: values})


def _current_weights(table: StoredTable) -> list[Weight]:
    with table.live_weights_lock:
        return [weight for weight in table.live_weights.values() if weight._source.former is None]


def _pass_back(source: Source, views: tuple[View, ...], gradient: Tensor | None) -> None:
    if gradient is not None:
        with torch.enable_grad():
            view = source.read(views, True)[1]
        if view.requires_grad:  # The table may have been frozen since the forward.
            view.backward(gradient)


@never_compiled
def _change_each(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an in-place `_foreach_` op on one tensor at a time, since two of them may be views of one table."""
    count = len(args[0])
    if any(isinstance(one, list | tuple) and len(one) != count for one in args):
        return _run(func, args, kwargs)  # torch raises.

    def share(argument: Any, index: int) -> Any:
        is_by_tensor = isinstance(argument, list | tuple) or (isinstance(argument, Tensor) and argument.ndim == 1)
        return argument[index : index + 1] if is_by_tensor else argument

    for index, target in enumerate(args[0]):
        keywords = {key: share(value, index) for key, value in kwargs.items()}
        _run(func, [share(one, index) for one in args], keywords, target)
    return args[0]


@never_compiled
def _run(func: Any, args: Any, kwargs: dict[str, Any], target: Tensor | None = None) -> Any:
    """`target` is changed by `func`, though XLA may not count that as a write."""
    reads: list[tuple[Weight, Tensor, Tensor, int]] = []

    def unwrap(weight: Weight) -> Tensor:
        whole, view = weight._source.read(weight._views, weight._trains, weight._in_graph)
        reads.append((weight, whole, view, _torch_compat.write_count(view)))
        return view

    real_args, real_kwargs = tree_map_only(Weight, unwrap, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    for weight, whole, view, writes in reads:
        if result is view:
            result = weight
        if weight._source.is_viewable:
            continue
        if weight is target or _torch_compat.write_count(view) != writes:
            table = weight._source.table
            CHANGE.run([table.lock], table.write, {WEIGHT: whole})
        elif len(reads) == 1 and _holds_view(result, whole):
            result = _keep_views(weight, whole, result, functools.partial(_call, func, _snapshot((args, kwargs))))
    return result


def _snapshot(arguments: Any) -> Any:
    """A copy of a call's arguments that the caller cannot change, for taking the same view again later."""

    def copy(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(copy(value.start), copy(value.stop), copy(value.step))
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, Tensor) and not isinstance(value, Weight) and not value.is_floating_point():
            return value.clone()  # A floating-point tensor can give a view only its shape or dtype.
        return value

    return tree_map(copy, arguments)


def _call(func: Any, arguments: Any, tensor: Tensor) -> Any:
    args, kwargs = tree_map_only(Weight, lambda _: tensor, arguments)
    return func(*args, **kwargs)


def _holds_view(result: Any, whole: Tensor) -> bool:
    if type(result) in (tuple, list):
        return any(_holds_view(item, whole) for item in result)
    base = _torch_compat.view_base(whole)
    return type(result) is Tensor and _torch_compat.view_base(result) is (whole if base is None else base)


def _keep_views(weight: Weight, whole: Tensor, result: Any, take: Callable[[Tensor], Any]) -> Any:
    """`result`, which is `take(weight)`, with each view of the table in it as a `Weight`."""
    if type(result) in (tuple, list):
        return type(result)(
            _keep_views(weight, whole, item, lambda tensor, index=index: take(tensor)[index])  # type: ignore[misc]
            for index, item in enumerate(result)
        )
    if not _holds_view(result, whole):
        return result
    trains = weight._trains and torch.is_grad_enabled()
    return _new_weight(weight._source, (*weight._views, take), result, trains=trains)
