"""A registry of operations on value types that PyTorch knows nothing about."""

import functools
import json
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

Callback = Callable[..., Any]

_DIRECTIONS = ("host_to_device", "device_to_host", "device_to_device")


class VariantRegistry:
    """Shape, decode, copy, unary and binary operations, looked up by exact type.

    A new registry is empty. Registering a key twice, or dispatching on one that has no callback, is a
    `ValueError`. Errors raised by a callback pass through unchanged.
    """

    def __init__(self) -> None:
        self._callbacks: dict[tuple[Hashable, ...], Callback] = {}
        self._lock = threading.Lock()

    def register_shape(self, cls: type, fn: Callback) -> None:
        """`fn(value)` gives the value's logical shape."""
        self._register(_shape_key(cls), fn)

    def register_decode(self, name: str, fn: Callback) -> None:
        """`fn(data)` rebuilds a value of the type stored under `name`."""
        self._register(("decode", _text("name", name)), fn)

    def register_copy(self, direction: str, cls: type, fn: Callback) -> None:
        """`fn(value, copy_tensor)` gives a copy whose tensors have each been through `copy_tensor`."""
        self._register(_copy_key(direction, cls), fn)

    def register_unary(self, op: str, device: str, cls: type, fn: Callback) -> None:
        """`fn(value)` computes `op`, such as "zeros_like", on one type of device."""
        self._register(_op_key("unary", op, device, cls), fn)

    def register_binary(self, op: str, device: str, cls: type, fn: Callback) -> None:
        """`fn(a, b)` computes `op`, such as "add", on one type of device."""
        self._register(_op_key("binary", op, device, cls), fn)

    def get_shape(self, cls: type) -> Callback | None:
        return self._callbacks.get(_shape_key(cls))

    def get_decode(self, name: str) -> Callback | None:
        return self._callbacks.get(("decode", name))

    def get_copy(self, direction: str, cls: type) -> Callback | None:
        return self._callbacks.get(_copy_key(direction, cls))

    def get_unary(self, op: str, device: str, cls: type) -> Callback | None:
        return self._callbacks.get(_op_key("unary", op, device, cls))

    def get_binary(self, op: str, device: str, cls: type) -> Callback | None:
        return self._callbacks.get(_op_key("binary", op, device, cls))

    def shape(self, value: object) -> Any:
        return self._find(_shape_key(type(value)))(value)

    def decode(self, name: str, data: Any) -> Any:
        """Decode `data`. If the result has a `variant_name`, it must be `name`."""
        value = self._find(("decode", name))(data)
        if (decoded := getattr(value, "variant_name", name)) != name:
            raise ValueError(f"the decoder for {name!r} returned a value of type {decoded!r}")
        return value

    def copy(self, direction: str, value: object, copy_tensor: Callable[[torch.Tensor], Any]) -> Any:
        return self._find(_copy_key(direction, type(value)))(value, copy_tensor)

    def unary(self, op: str, device: str, value: object) -> Any:
        return self._find(_op_key("unary", op, device, type(value)))(value)

    def binary(self, op: str, device: str, a: object, b: object) -> Any:
        if type(a) is not type(b):
            raise ValueError(
                f"the operands of {op} have different type ids, {type(a).__name__} and {type(b).__name__}; "
                "convert one of them first"
            )
        return self._find(_op_key("binary", op, device, type(a)))(a, b)

    def _register(self, key: tuple[Hashable, ...], fn: Callback) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r}")
        with self._lock:
            if key in self._callbacks:
                raise ValueError(f"{_describe(key)} already registered")
            self._callbacks[key] = fn

    def _find(self, key: tuple[Hashable, ...]) -> Callback:
        if key not in self._callbacks:
            raise ValueError(f"no {_describe(key)} is registered; add one with register_{key[0]}")
        return self._callbacks[key]


def _shape_key(cls: type) -> tuple[Hashable, ...]:
    return "shape", _class(cls)


def _copy_key(direction: str, cls: type) -> tuple[Hashable, ...]:
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction must be one of {', '.join(_DIRECTIONS)}; got {direction!r}")
    return "copy", direction, _class(cls)


def _op_key(kind: str, op: str, device: str, cls: type) -> tuple[Hashable, ...]:
    return kind, _text("op", op), _text("device", device), _class(cls)


def _class(cls: type) -> type:
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, got {cls!r}; pass type(value)")
    return cls


def _text(what: str, value: str) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{what} must be a non-empty string, got {value!r}")
    return value


def _describe(key: tuple[Hashable, ...]) -> str:
    kind, *details, subject = key
    qualifier = f" ({' on '.join(map(str, details))})" if details else ""
    return f"{kind} function{qualifier} for {subject.__name__ if isinstance(subject, type) else subject}"


def _decode_number(cls: type, data: bytes | str) -> object:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if type(value) is not cls:
        raise ValueError(f"expected the JSON text of one {cls.__name__}, got {data[:40]!r}")
    return value


def _registry_with_numbers() -> VariantRegistry:
    registry = VariantRegistry()
    for cls, add in ((int, operator.add), (float, operator.add), (bool, operator.or_)):
        registry.register_shape(cls, lambda value: ())
        registry.register_decode(cls.__name__, functools.partial(_decode_number, cls))
        registry.register_unary("zeros_like", "cpu", cls, lambda value: type(value)())
        registry.register_binary("add", "cpu", cls, add)
    return registry


variants = _registry_with_numbers()
