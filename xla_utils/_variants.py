"""A registry of operations on value types that PyTorch knows nothing about."""

import copy
import functools
import json
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

Callback = Callable[..., Any]

_DIRECTIONS = ("host_to_device", "device_to_host", "device_to_device")
_TENSOR_OPS: dict[tuple[Hashable, ...], Callback] = {
    ("unary", "zeros_like"): torch.zeros_like,
    ("unary", "conj"): torch.conj,
    ("binary", "add"): torch.add,
}
_IMMUTABLE = (bool, int, float, complex, str, bytes)
MAX_DEPTH = 100


class VariantRegistry:
    """Shape, decode, copy, unary and binary operations, looked up by exact type.

    It takes no arguments, and starts with no registrations. Dicts, lists and tuples are walked, up to 100 deep,
    and None stays None. Tensors have a shape, a copy, "zeros_like", "conj" and "add". Numbers and strings copy
    as themselves. A `PackedSequence` keeps its `batch_sizes` on the host, and operations apply to its `data`.
    A registration overrides any of these defaults.

    Registering a key twice, or dispatching on one that has no callback, is a `ValueError`. Errors raised by a
    callback pass through unchanged.

    Example:
        >>> registry = VariantRegistry()
        >>> registry.register_binary("add", "cpu", set, set.union)
        >>> a, b = {"seen": {1}, "sum": torch.ones(1)}, {"seen": {2}, "sum": torch.ones(1)}
        >>> registry.binary("add", "cpu", a, b)
        {'seen': {1, 2}, 'sum': tensor([2.])}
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
        """The logical shape of `value`; for a container, the same container of shapes."""
        return self._apply(_shape_key, [value])

    def decode(self, name: str, data: Any) -> Any:
        """Decode `data`. If the result has a `variant_name`, it must be `name`."""
        value = self._find(("decode", name))(data)
        if (decoded := getattr(value, "variant_name", name)) != name:
            raise ValueError(f"the decoder for {name!r} returned a value of type {decoded!r}")
        return value

    def copy(self, direction: str, value: object, copy_tensor: Callable[[torch.Tensor], Any]) -> Any:
        """A copy of `value` in which each tensor is `copy_tensor(tensor)`."""
        return self._apply(functools.partial(_copy_key, direction), [value], copy_tensor)

    def unary(self, op: str, device: str, value: object) -> Any:
        """`op` of `value`, as registered for a type of device such as "cpu"."""
        return self._apply(functools.partial(_op_key, "unary", op, device), [value])

    def binary(self, op: str, device: str, a: object, b: object) -> Any:
        """`op` of two values of one type. Containers must have the same keys or length."""
        return self._apply(functools.partial(_op_key, "binary", op, device), [a, b])

    def _apply(
        self, key_of: Callable[[type], tuple[Hashable, ...]], operands: list[Any], *extra: Any, depth: int = 0
    ) -> Any:
        first = operands[0]
        key = key_of(type(first))
        _check_same_type(key, operands)
        if key in self._callbacks:
            return self._callbacks[key](*operands, *extra)
        if isinstance(first, torch.Tensor):
            callback = self._callbacks.get(key_of(torch.Tensor)) or _tensor_default(key) or self._find(key)
            return callback(*operands, *extra)
        if first is None or (key[0] == "copy" and type(first) in _IMMUTABLE):
            return first
        if not isinstance(first, dict | list | tuple) or self._has_its_own_meaning(key):
            return self._find(key)(*operands, *extra)
        if depth == MAX_DEPTH:
            raise ValueError(f"the value is nested more than {MAX_DEPTH} deep, or contains itself; flatten it")

        def visit(entries: list[Any]) -> Any:
            return self._apply(key_of, entries, *extra, depth=depth + 1)

        if isinstance(first, PackedSequence) and key[0] != "shape":
            return _walk_packed(operands, visit, is_copy=key[0] == "copy")
        return _walk(operands, visit)

    def _has_its_own_meaning(self, key: tuple[Hashable, ...]) -> bool:
        """Whether a subclass of a container has this op on another device, so that walking it would be wrong."""
        if key[-1] in (dict, list, tuple):
            return False
        return any(other[:-2] == key[:-2] and other[-1] is key[-1] for other in list(self._callbacks) if other[2:])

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


def _check_same_type(key: tuple[Hashable, ...], operands: list[Any]) -> None:
    a, b = operands[0], operands[-1]
    if type(a) is not type(b) and not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        raise ValueError(
            f"the operands of {key[1]} have different type ids, {type(a).__name__} and {type(b).__name__}; "
            "convert one of them first"
        )


def _tensor_default(key: tuple[Hashable, ...]) -> Callback | None:
    if key[0] == "shape":
        return lambda tensor: tuple(tensor.shape)
    if key[0] == "copy":
        return lambda tensor, copy_tensor: copy_tensor(tensor)
    return _TENSOR_OPS.get(key[:2])


def _walk(containers: list[Any], visit: Callable[[list[Any]], Any]) -> Any:
    """A container like the first, of `visit(entries)` for the entries that have one key or position."""
    first, last = containers[0], containers[-1]
    if isinstance(first, dict):
        if unshared := first.keys() ^ last.keys():
            raise ValueError(f"the dicts must have the same keys, but only one has {sorted(unshared, key=repr)}")
        result = copy.copy(first)
        for key in first:
            result[key] = visit([container[key] for container in containers])
        return result
    if len(first) != len(last):
        raise ValueError(f"the sequences must have the same length, got {len(first)} and {len(last)}")
    build = getattr(first, "_make", tuple if isinstance(first, torch.Size) else type(first))
    return build([visit(list(entries)) for entries in zip(*containers)])


def _walk_packed(sequences: list[PackedSequence], visit: Callable[[list[Any]], Any], is_copy: bool) -> PackedSequence:
    """Only `data` holds values. The indices follow it to its device, and PyTorch reads `batch_sizes` on the host."""
    first, last = sequences[0], sequences[-1]
    if first is not last and _layout(first) != _layout(last):
        raise ValueError(
            "the packed sequences must have the same lengths and order, but their batch_sizes and sorted_indices are "
            f"{repr(_layout(first))[:100]} and {repr(_layout(last))[:100]}; unpack them with pad_packed_sequence"
        )
    fields = ("data", "sorted_indices", "unsorted_indices") if is_copy else ("data",)
    return first._replace(**{field: visit([getattr(one, field) for one in sequences]) for field in fields})


def _layout(sequence: PackedSequence) -> tuple[list[int], list[int]]:
    sizes, order = sequence.batch_sizes.tolist(), sequence.sorted_indices
    return sizes, list(range(sizes[0])) if order is None else order.tolist()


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
variants.__doc__ = """The global `VariantRegistry`, which also knows `int`, `float` and `bool`.

Example:
    >>> variants.shape({"ids": torch.zeros(4, 2), "step": 7})
    {'ids': (4, 2), 'step': ()}
"""
