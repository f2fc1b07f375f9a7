"""The class of a handle's Parameter, which warns whoever takes it for the table's values."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._tables.notices import calling_module, is_called_by_torch
from torch_tpu_embed._tables.tensor_calls import arguments_of_type, is_metadata, name_of, names
from torch_tpu_embed._torch_compat import never_compiled, without_subclass_overrides

if TYPE_CHECKING:
    from torch_tpu_embed._tables.handle import Handle

_LINK = "_handle"
_UNCHANGED = names("to type type_as cpu cuda float bfloat16 contiguous")  # These may return the tensor itself.
_FOR_AUTOGRAD = names("register_post_accumulate_grad_hook grad backward")
_VIEWS = names("view_as expand_as")  # Wrappers make these only to find the node that accumulates the gradient.


def _untraced(function: Callable[..., Any]) -> Any:
    """As `never_compiled`, which is too slow for an attribute that steps read often."""
    hidden = never_compiled(function)
    return lambda tensor: hidden(tensor) if torch.compiler.is_compiling() else function(tensor)


def _plain_attribute(name: str) -> Any:
    """An attribute that is read without the detour through `__torch_function__`."""
    descriptor = getattr(Tensor, name)

    def get(tensor: Tensor) -> Any:
        with without_subclass_overrides():
            return descriptor.__get__(tensor)

    return property(_untraced(get), never_compiled(lambda tensor, value: descriptor.__set__(tensor, value)))


class _Empty(Tensor):
    """A handle, or what its `.data`, `detach()` and `view_as` give."""

    _handle: "weakref.ref[Handle]"  # An optimizer that holds the Parameter must not keep the table alive.

    device, dtype, is_meta, requires_grad = map(_plain_attribute, ("device", "dtype", "is_meta", "requires_grad"))

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if is_metadata(name) or name in _FOR_AUTOGRAD:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        return _call(func, name, args, kwargs)

    @never_compiled
    def detach(self) -> Tensor:
        alias = _torch_compat.as_subclass(_Empty, _plain(self))
        alias._handle = self._handle
        return alias

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @never_compiled
    def data(self, values: Tensor) -> None:
        _warn(self, "Assigning .data")
        with without_subclass_overrides():
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    @never_compiled
    def dim(self) -> int:
        """Loops that initialise or decay the matrices of a model ask only this before they pass the table by."""
        if not is_called_by_torch():
            _warn(self, "Choosing parameters by dim()")
        with without_subclass_overrides():
            return super().dim()

    ndimension, ndim = dim, property(dim)  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        handle = self._handle()
        return repr(_plain(self)) if handle is None else f"<the empty handle of table {handle.table_name!r}>"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._for_copying(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._for_copying().__reduce_ex__(protocol)

    def _for_copying(self) -> Tensor:
        _warn(self, "Copying or saving")
        return _plain(self)


class HandleParameter(_Empty, nn.Parameter):
    """Its `.grad` is the handle's. Copies and pickles are ordinary Parameters, until a new `Handle` adopts them."""

    @staticmethod
    def adopt(parameter: nn.Parameter, handle: "Handle") -> None:
        parameter.__class__ = HandleParameter
        setattr(parameter, _LINK, weakref.ref(handle))

    @staticmethod
    def release(parameter: nn.Parameter) -> None:
        parameter.__class__ = nn.Parameter
        delattr(parameter, _LINK)

    @property  # type: ignore[override]
    @_untraced
    def grad(self) -> Tensor | None:
        handle = self._handle()
        if handle is not None and handle.shows_gradient:
            return handle.marker()
        with without_subclass_overrides():
            return Tensor.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    @never_compiled
    def grad(self, gradient: Tensor | None) -> None:
        handle = self._handle()
        if handle is None:
            set_own_gradient(self, gradient)
        else:
            handle.assign_gradient(gradient)

    _grad = grad  # type: ignore[assignment]

    @never_compiled
    def detach(self) -> Tensor:
        if calling_module() != nn.Parameter.__module__:
            return super().detach()
        _warn(self, "Making a Parameter")
        parameter = _torch_compat.as_subclass(HandleParameter, _plain(self))  # torch insists on the same class.
        setattr(parameter, _LINK, lambda: None)
        return parameter

    def _for_copying(self) -> Tensor:
        handle = self._handle()
        if handle is not None and not handle.take_expected_copy():
            _warn(self, "Copying or saving")
        parameter = nn.Parameter(_plain(self), self.requires_grad)
        parameter.__dict__.update({name: value for name, value in self.__dict__.items() if name != _LINK})
        return parameter


def is_handle(value: object) -> bool:
    return type(value) is HandleParameter


def set_own_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """Sets the gradient that torch's C++ code sees, such as DDP's."""
    with without_subclass_overrides():
        Tensor.grad.__set__(parameter, gradient)  # type: ignore[union-attr]


def _plain(tensor: Tensor) -> Tensor:
    with without_subclass_overrides():
        return Tensor.detach(tensor)


def _call(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = next(arguments_of_type(_Empty, args, kwargs))
    if name == "detach":
        return tensor.detach()
    if name in _VIEWS:
        with without_subclass_overrides():
            view = func(*args, **kwargs)
        if tensor is args[0]:  # Otherwise it only gives the shape.
            view.__class__, view._handle = _Empty, tensor._handle
        return view
    if name not in _UNCHANGED:
        _warn(tensor, f"{name}()")
    with without_subclass_overrides():
        result = func(*args, **kwargs)
    if name in _UNCHANGED and tensor is args[0] and isinstance(result, Tensor) and result is not tensor:
        _warn(tensor, f"{name}()")
    return result


def _warn(tensor: _Empty, action: str) -> None:
    handle = tensor._handle()
    if handle is not None and not handle.notices.is_in_other_optimizer():
        handle.warn_of_use(action)
