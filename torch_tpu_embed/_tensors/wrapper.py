"""`Wrapper`: a tensor whose values are kept elsewhere, and on which every op still gives torch's result.

An op that a subclass has no cheaper form of reads the whole matrix, runs, and writes back what it changed.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._torch_compat import map_operands, not_compiled_inside, operands, without_subclass_overrides

View = Callable[[Tensor], Tensor]
Self = TypeVar("Self", bound="Wrapper")
Function = TypeVar("Function", bound=Callable[..., Any])

_NO_MEMORY = (
    "This tensor stands for an embedding table or for its row gradient, and has no memory that another tensor or "
    "library could share. Use copy_() from it, or torch.empty(shape).copy_(tensor)."
)
_DETACH, _ALIAS = torch.ops.aten.detach.default, torch.ops.aten.alias.default
_MAX_PRINTED = 1 << 22
# On XLA, functionalization asserts if it meets one of these in-place ops on a wrapper.
_WITH_OPTIONAL_TENSORS = frozenset(["clamp_", "clip_"])
# torch has these as methods too, with the same arguments for each tensor of the list.
_FOREACH_METHODS = frozenset(["mul_", "div_", "add_", "sub_", "neg_", "clamp_min_", "clamp_max_", "zero_", "copy_"])


class Cell(abc.ABC):
    """Holds a `[rows, width]` matrix for a wrapper and for its aliases and views. `op` names the caller."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    @abc.abstractmethod
    def is_sharded(self) -> bool: ...

    @abc.abstractmethod
    def memory(self) -> Tensor | None:
        """The matrix, if it lies in an ordinary tensor on the CPU."""

    @abc.abstractmethod
    def read(self, op: str, *, to_write: bool = False) -> Tensor:
        """The matrix as an ordinary tensor. The caller may change it only `to_write` it."""

    @abc.abstractmethod
    def write(self, op: str, whole: Tensor, rows: range) -> None:
        """Takes back what `read` gave, which has changed in `rows` at most."""

    def note_gradient_through(self, op: str) -> None:  # noqa: B027
        """`op` has read the whole matrix, and autograd will give it a dense gradient."""


class Wrapper(Tensor):
    """A view of a wrapper is a wrapper too, which remembers how it was taken, so that a write to it lands."""

    cell: Cell
    views: tuple[View, ...]
    has_memory: bool  # whether torch's own pointer leads to the values
    functions: ClassVar[dict[Any, Callable[..., Any]]] = {}

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Loaders make a Parameter anew as `type(old)(values, requires_grad)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def over(cls: type[Self], cell: Cell, views: tuple[View, ...] = (), layout: Tensor | None = None) -> Self:
        """`layout` has the shape, strides and dtype that `views` give."""
        if torch.is_inference_mode_enabled():  # An inference tensor could not share a Parameter's version counter.
            with _torch_compat.inference_mode(False):
                return cls.over(cell, views, layout)
        if (memory := cell.memory()) is not None:  # Then `other.data = self.data` shares the rows, as in torch.
            self = _torch_compat.as_subclass(cls, _viewed(memory.data, views))
        elif layout is None:
            self = _torch_compat.without_memory(cls, cell.shape, dtype=cell.dtype, device=cell.device)
        else:
            options = {"strides": layout.stride(), "storage_offset": layout.storage_offset(), "dtype": layout.dtype}
            self = _torch_compat.without_memory(cls, layout.shape, device=cell.device, **options)
        self.cell, self.views, self.has_memory = cell, views, memory is not None
        return self

    def plain(self, op: str) -> Tensor:
        """The values as an ordinary tensor, which the caller must not change."""
        return _viewed(self.cell.read(op), self.views)

    def point_at(self, other: "Wrapper") -> None:
        """As `self.data = other`: it takes the values and the shape of `other`, and keeps its place in autograd."""
        with without_subclass_overrides():
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.cell, self.views, self.has_memory = other.cell, other.views, other.has_memory

    # torch's Python functions

    @classmethod
    def implements(cls, *functions: Any) -> Callable[[Function], Function]:
        """Registers a form of some of torch's functions, which may return `NotImplemented`. It runs above autograd."""

        def register(form: Function) -> Function:
            cls.functions.update(dict.fromkeys(functions, form))
            return form

        return register

    @classmethod
    @not_compiled_inside
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_overrides():
            if (form := cls.functions.get(func)) and (result := form(*args, **kwargs)) is not NotImplemented:
                return result
            is_for_each = getattr(func, "__name__", "").startswith("_foreach_")
            return (_for_each if is_for_each else _call)(func, args, kwargs)

    # ATen's operators

    @classmethod
    def cheap_form(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an operator, without reading the whole matrix, or `NotImplemented`."""
        return NotImplemented

    @classmethod
    @not_compiled_inside
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_subclass_overrides():
            if op is _DETACH or op is _ALIAS:
                return cls.over(args[0].cell, args[0].views, args[0] if args[0].views else None)
            kwargs = kwargs or {}
            if any(map(_torch_compat.is_xla, operands(args, kwargs))):
                return _torch_compat.with_functionalization(functools.partial(cls._dispatch, op), args, kwargs)
            return cls._dispatch(op, args, kwargs)

    @classmethod
    def _dispatch(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (result := cls.cheap_form(op, args, kwargs)) is not NotImplemented:
            return result
        name, first = op.overloadpacket.__name__, args[0] if args else None
        if isinstance(first, Wrapper):
            if op.is_view:
                return first._view(op, args[1:], kwargs)
            if name.endswith("_like") or name.startswith("new_"):  # These read no values.
                return op(
                    torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape), *args[1:], **kwargs
                )
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"{name}() cannot change the shape of a table or of its gradient. Assign to .data.")
        written = _torch_compat.written_arguments(op).items()
        targets = [args[at] if at < len(args) else kwargs.get(key) for at, key in written]
        return _run_densely(op, name, args, kwargs, operands(targets, {}))

    def _view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def take(tensor: Tensor, index: int | None = None) -> Tensor:
            return op(tensor, *args, **kwargs) if index is None else op(tensor, *args, **kwargs)[index]

        before = _viewed(torch.empty(self.cell.shape, dtype=self.cell.dtype, device="meta"), self.views)
        if not isinstance(after := take(before), Tensor):
            views = [functools.partial(take, index=index) for index in range(len(after))]
            return [self.over(self.cell, (*self.views, view), layout) for view, layout in zip(views, after)]
        is_same = after.dtype == before.dtype and after.shape == before.shape and after.stride() == before.stride()
        is_same = is_same and after.storage_offset() == before.storage_offset() and after.is_neg() == before.is_neg()
        return self.over(self.cell, self.views if is_same else (*self.views, take), after)

    def _rows_spanned(self) -> range:
        rows, width = self.cell.shape
        if not self.views:
            return range(rows)
        layout = _viewed(torch.empty(rows, width, dtype=self.cell.dtype, device="meta"), self.views)
        if layout.dtype != self.cell.dtype or not layout.numel():
            return range(rows if layout.numel() else 0)
        first = int(layout.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride()))
        return range(first // width, last // width + 1)

    # Calls that take a tensor's memory, and reach no operator

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The array is read-only unless it shares the memory of the values."""
        array = self.plain("numpy").detach().requires_grad_(self.requires_grad).numpy(force=force)
        if self.cell.memory() is None:
            array.flags.writeable = False
        return array

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """`parametrize` sets a Parameter's values in this way."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    def tolist(self) -> Any:
        return self.plain("tolist").tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if self.cell.memory() is None:
            raise BufferError(_NO_MEMORY)
        return self.plain("dlpack").detach().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.ndim else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """It leaves out values that are sharded or costly to fetch, so that any rank and any debugger may print."""
        if self.cell.is_sharded or (self.cell.memory() is None and math.prod(self.cell.shape) > _MAX_PRINTED):
            return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        return repr(self._as_ordinary(self.plain("repr")))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._as_ordinary(self.plain("deepcopy").clone()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary(self.plain("pickle")).__reduce_ex__(protocol)

    def _as_ordinary(self, values: Tensor) -> Tensor:
        """A copy or a pickle is an ordinary tensor, with the attributes that users have set."""
        is_parameter = isinstance(self, nn.Parameter)
        tensor = nn.Parameter(values, self.requires_grad) if is_parameter else values.detach()
        vars(tensor).update({name: one for name, one in vars(self).items() if name not in OWN_ATTRIBUTES})
        return tensor.requires_grad_(self.requires_grad)


OWN_ATTRIBUTES = ("cell", "views", "has_memory", "_is_param")


def _before_data_assignment(tensor: Tensor, source: Tensor) -> None:
    """An ordinary tensor would take a null pointer for its memory, and the next op on it would end the process."""
    if isinstance(source, Wrapper) and not isinstance(tensor, Wrapper) and not source.has_memory:
        if source.cell.device.type != "cpu" or source.cell.is_sharded:
            raise RuntimeError(_NO_MEMORY)
        with without_subclass_overrides():
            source.cell.read("data", to_write=True)
            source.point_at(source.over(source.cell, source.views))


_DATA_CHECK = _torch_compat.check_data_assignments(_before_data_assignment)


def plain(value: Any, op: str) -> Any:
    """The values of a wrapper as an ordinary tensor. Anything else is returned as it is."""
    return value.plain(op) if isinstance(value, Wrapper) else value


def without_functional_wrapper(result: Any) -> Any:
    """On XLA torch wraps the result of each op that has an ordinary operand, even if that result is a `Wrapper`."""
    is_wrapped = type(result) is Tensor and _torch_compat.is_xla(result)
    return inner if is_wrapped and isinstance(inner := _torch_compat.inside_functional(result), Wrapper) else result


def _viewed(whole: Tensor, views: Sequence[View]) -> Tensor:
    for view in views:
        whole = view(whole)
    return whole


def _run_densely(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Any]) -> Any:
    """Each cell is read once, so that two aliases of it are aliases in the op too."""
    changed = [one for one in written if isinstance(one, Wrapper)]
    wholes = {cell: cell.read(name, to_write=True) for cell in dict.fromkeys(one.cell for one in changed)}

    def read(wrapper: Tensor) -> Tensor:
        if not isinstance(wrapper, Wrapper):
            return wrapper
        if wrapper.cell not in wholes:
            wholes[wrapper.cell] = wrapper.cell.read(name)
        return _viewed(wholes[wrapper.cell], wrapper.views)

    plain_args, plain_kwargs = map_operands(read, args, kwargs)
    result = op(*plain_args, **plain_kwargs)
    _torch_compat.wait_for_collective(op, result)
    if torch.is_grad_enabled() and isinstance(result, Tensor) and result.is_floating_point():
        for one in operands(args, kwargs):
            if isinstance(one, Wrapper) and one.requires_grad:
                one.cell.note_gradient_through(name)
    for wrapper in changed:
        wrapper.cell.write(name, wholes[wrapper.cell], wrapper._rows_spanned())
    return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls one of torch's functions, in a way that XLA's functionalization can follow."""
    name = getattr(func, "__name__", "")
    if name in _WITH_OPTIONAL_TENSORS and isinstance(args[0], Wrapper):
        with _torch_compat.without_functionalization():
            return func(*args, **kwargs)
    written = args[:1] if name.endswith("_") and not name.endswith("__") else kwargs.get("out")
    targets = () if written is None else operands([written], {})
    if targets and all(_torch_compat.is_xla(one) and not isinstance(one, Wrapper) for one in targets):
        # A write becomes an op whose result replaces the target's contents, and a cheap form would give a wrapper.
        args, kwargs = map_operands(lambda one: one if one.requires_grad else plain(one, name), args, kwargs)
    return without_functional_wrapper(func(*args, **kwargs))


def _for_each(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a `_foreach_` op. On XLA, torch's own would end the process on a list that has ordinary tensors too."""
    name = func.__name__.removeprefix("_foreach_")
    lists = [one for one in args if isinstance(one, list | tuple)]
    if (
        lists
        and lists[0] is args[0]
        and len(set(map(len, lists))) == 1
        and (name in _FOREACH_METHODS or name == "norm")
    ):
        method = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
        by_tensor = zip(*(one if isinstance(one, list | tuple) else [one] * len(args[0]) for one in args))
        results = [_call(method, own, kwargs) for own in by_tensor]
        return tuple(results) if name == "norm" else args[0]
    if not name.endswith("_"):
        return func(*args, **kwargs)
    if torch.is_grad_enabled() and any(one.requires_grad for one in args[0]):
        raise RuntimeError(f"{func.__name__}() on a table's weight needs torch.no_grad().")
    _run_densely(func, func.__name__, args, kwargs, args[0])
    torch.autograd.graph.increment_version(args[0])
    return args[0]
