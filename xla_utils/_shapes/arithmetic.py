"""Arithmetic on XLA with eager PyTorch's results, whether or not their operands are padded.

A call is first made on the host, with one element in place of each tensor. That shows its ATen operators and their
dtypes, and raises what eager PyTorch would. It costs far less than a trace, which matters because each new value of
a Python number is a new call.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from xla_utils._graph import call_with_names, named_arguments
from xla_utils._lowerings.operators import integer_divisor, is_pointwise, run_aten
from xla_utils._shapes.padded import Check, defer

_CONSTANTS = (numbers.Number, str, list, tuple, torch.dtype, type(None))


class _Slot(NamedTuple):
    """A tensor, by its position among the call's tensors followed by the result of each step."""

    position: int


class _Step(NamedTuple):
    """An operator with slots for its tensors. One that works in place is held as its plain form, with `writes`."""

    op: OpOverload
    arguments: dict[str, Any]
    dtype: torch.dtype | None
    writes: bool


class _ReadAsNumber(Exception):
    """A call takes a tensor for a number, as `x.clamp(0, bound)` does, so a stand-in would give it the wrong one."""

    def __init__(self, position: int) -> None:
        self.position = position


class _StandIn(NamedTuple):
    dtype: torch.dtype
    rank: int


class _Constant(NamedTuple):
    """Any argument but a tensor. Its text keeps 1, 1.0 and True apart, and 0.0 from -0.0."""

    value: Any
    text: str


def _is_plain(value: Any) -> bool:
    """A subclass of Tensor may give a function a meaning of its own."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) or isinstance(value, _CONSTANTS)


def _describe(value: Any) -> _StandIn | _Constant:
    if isinstance(value, torch.Tensor):
        return _StandIn(value.dtype, value.dim())
    return _Constant(tuple(value) if isinstance(value, list) else value, repr(value))


def as_in_eager(func: Callable[..., Any], counts: Sequence[torch.Tensor] = ()) -> Callable[..., Any]:
    """`func`, whose operators must not depend on sizes. `counts` has the true size of each padded operand."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        values = [value for value in given if isinstance(value, torch.Tensor)]
        device = next((tensor.device for tensor in values if tensor.device.type == "xla"), None)
        if device is None or not all(map(_is_plain, given)):
            return func(*args, **kwargs)
        try:
            steps, result = _record(func, tuple(map(_describe, given)), tuple(kwargs), torch.get_default_dtype())
        except _ReadAsNumber as read:
            # The call branches on a value that it computed, or PyTorch will refuse to drop a gradient.
            if read.position >= len(values) or values[read.position].requires_grad:
                return func(*args, **kwargs)
            place = [i for i, value in enumerate(given) if isinstance(value, torch.Tensor)][read.position]
            given[place] = given[place].item()
            return as_in_eager(func, counts)(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
        if not isinstance(result, _Slot):
            return func(*args, **kwargs)

        def fetch(value: Any) -> Any:
            if isinstance(value, _Slot):
                return values[value.position]
            if isinstance(value, torch.device):
                return device
            return value.to(device) if isinstance(value, torch.Tensor) else value

        for step in steps:
            values.append(_run(step, {key: fetch(value) for key, value in step.arguments.items()}, counts))
        return fetch(result)

    return call


def _run(step: _Step, arguments: dict[str, Any], counts: Sequence[torch.Tensor]) -> Any:
    op = step.op
    if op._schema.is_mutable:
        return call_with_names(op, arguments)
    if step.writes:
        target = arguments["self"]
        return target.copy_(_run(step._replace(writes=False), arguments | {"self": target.clone()}, counts))
    if (divisor := integer_divisor(op, arguments, step.dtype)) is not None:
        zeros = torch.func.debug_unwrap(divisor == 0)  # the check outlives any `vmap` around this call
        sizes = [zeros.sum(dtype=torch.int32), *counts]
        message = f"ZeroDivisionError: {op.overloadpacket.__name__} divides integers by 0; mask those entries out"
        defer(Check(sizes, lambda *_: RuntimeError(message), lambda *found: 0 in found))
    return run_aten(op, arguments, step.dtype)


@functools.cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    """The elementwise operator that `op` does in place, if any."""
    if not op._schema.is_mutable:
        return None
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name.replace("__i", "__") if name.startswith("__") else name[:-1], None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((one for one in overloads if is_pointwise(one) and _formals(one) == _formals(op)), None)


def _formals(op: OpOverload) -> list[tuple[str, str]]:
    return [(formal.name, str(formal.type)) for formal in op._schema.arguments]


@functools.lru_cache(maxsize=4096)
def _record(
    func: Callable[..., Any],
    given: tuple[_StandIn | _Constant, ...],
    keywords: tuple[str, ...],
    default_dtype: torch.dtype,
) -> tuple[list[_Step], Any]:
    """The steps of a call, and its result. The last of `given` are the arguments that `keywords` name."""
    with (
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        values = [
            torch.ones([1] * one.rank, dtype=one.dtype, device="cpu") if isinstance(one, _StandIn) else one.value
            for one in given
        ]
        positional = len(values) - len(keywords)
        with _Recorder([value for value in values if isinstance(value, torch.Tensor)]) as recorder:
            result = func(*values[:positional], **dict(zip(keywords, values[positional:])))
    return recorder.steps, recorder.slot_of(result)


class _Recorder(TorchDispatchMode):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self._values: list[Any] = tensors

    def slot_of(self, value: Any) -> Any:
        """Anything but a known tensor stays as it is."""
        known = (_Slot(i) for i, other in enumerate(self._values) if other is value)
        return next(known, value) if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = named_arguments(func, args, kwargs or {})
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(slot := self.slot_of(args[0]), _Slot):
            raise _ReadAsNumber(slot.position)
        plain = _out_of_place(func)
        example = call_with_names(plain, arguments) if plain else None
        result = func(*args, **(kwargs or {}))
        slots = {key: self.slot_of(value) for key, value in arguments.items()}
        dtype = getattr(example if plain else result, "dtype", None)
        self.steps.append(_Step(plain or func, slots, dtype, writes=plain is not None))
        self._values.append(result)
        return result
