"""Arithmetic that torch-xla gets wrong, or runs on the host. The operands have one dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_utils import _xla


class _Quotient(torch.autograd.Function):
    """Exact division of integers, also under the `vmap` that maps a graph over groups of samples."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return _xla.divide_integers(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Integers have no gradient, so there is nothing to save."""

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *operands: Tensor) -> tuple[Tensor, int]:
        stacked = [value[None] if dim is None else value.movedim(dim, 0) for value, dim in zip(operands, dims)]
        return _xla.divide_integers(*torch.broadcast_tensors(*stacked)), 0


def _tensor(value: Any, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else like.new_full((), value)


def _widened(tensor: Tensor) -> Tensor:
    """PyTorch rounds a 16-bit float once, after all the steps of an operator."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def divide(self: Tensor, other: Any, rounding_mode: str | None = None) -> Tensor:
    """torch-xla divides integers in float32, and floors a rounded quotient, so that `1.0 // 0.1` would be 10."""
    if rounding_mode is None or (rounding_mode == "trunc" and self.is_floating_point()):
        return torch.div(self, other, rounding_mode=rounding_mode)
    a, b = torch.broadcast_tensors(_widened(self), _widened(_tensor(other, self)))
    if not self.is_floating_point():
        quotient = _Quotient.apply(a, b)
        return quotient if rounding_mode == "trunc" else quotient - _signs_differ(a - quotient * b, b).to(a.dtype)
    rest = torch.fmod(a, b)
    quotient = (a - rest) / b - _signs_differ(rest, b).to(a.dtype)
    return torch.where(b == 0, a / b, quotient).round().to(self.dtype)


def _remainder(self: Tensor, other: Any) -> Tensor:
    a, b = _widened(self), _widened(_tensor(other, self))
    rest = torch.fmod(a, b)
    return torch.where(_signs_differ(rest, b), rest + b, rest).to(self.dtype)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _pow(self: Tensor, exponent: Any) -> Any:
    """Integers are squared and multiplied. XLA would read only the lowest six bits of the exponent."""
    if self.is_floating_point() or self.is_complex():
        return NotImplemented
    bits = torch.iinfo(self.dtype).bits if isinstance(exponent, Tensor) else int(exponent).bit_length()
    square, exponent = torch.broadcast_tensors(self, _tensor(exponent, self))
    result, rest = torch.ones_like(square), exponent
    for _ in range(bits):
        result = torch.where(rest & 1 != 0, result * square, result)
        square, rest = square * square, torch.bitwise_right_shift(rest, 1)
    return result.masked_fill((exponent < 0) & (self != 1) & (self + 1 != 0), 0)


def _clamp(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """torch-xla would fill in a missing bound with the largest finite number, and may drop a NaN."""
    for bound, is_beyond in ((min, torch.lt), (max, torch.gt)):
        if bound is not None:
            bound = _tensor(bound, self)
            self = torch.where(is_beyond(self, bound) | (bound != bound), bound, self)
    return self


def _hardtanh(self: Tensor, min_val: Any, max_val: Any) -> Tensor:
    """Unlike `clamp`, it has no gradient at its bounds."""
    low, high = (_tensor(bound if self.is_floating_point() else int(bound), self) for bound in (min_val, max_val))
    return torch.where(self <= low, low, torch.where(self >= high, high, self))


def _hardswish(self: Tensor) -> Tensor:
    x = _widened(self)
    return (x * _hardtanh(x + 3, 0, 6) / 6).to(self.dtype)


def elu(self: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    """torch-xla's derivative is wrong below zero."""
    below = self.masked_fill(self > 0, 0)
    result = torch.where(self > 0, self, alpha * torch.expm1(below if input_scale == 1 else below * input_scale))
    return result if scale == 1 else scale * result


def _logit(self: Tensor, eps: float | None) -> Tensor:
    """torch-xla ignores `eps`."""
    if eps is not None and eps >= 0:
        self = torch.where(self < eps, _tensor(eps, self), _clamp(self, max=1 - eps))
    x = _widened(self)
    return torch.log(x / (1 - x)).to(self.dtype)


def _nan_to_num(self: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Any:
    """torch-xla's largest bfloat16 is infinite."""
    if not self.is_floating_point():
        return NotImplemented
    limits = torch.finfo(self.dtype)
    result = self.masked_fill(self != self, nan or 0.0)
    result = result.masked_fill(self == math.inf, limits.max if posinf is None else posinf)
    return result.masked_fill(self == -math.inf, limits.min if neginf is None else neginf)


def _cross(self: Tensor, other: Tensor, dim: int) -> Tensor:
    """torch-xla runs it on the host."""
    return self.roll(-1, dim) * other.roll(1, dim) - self.roll(1, dim) * other.roll(-1, dim)


def _is_infinity(infinity: float, self: Tensor) -> Tensor:
    """torch-xla takes an integer's largest and smallest values for infinite."""
    return self == infinity if self.is_floating_point() else self != self


def _keeping_nan(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """XLA's comparisons may turn a NaN into a number."""

    def lowering(**arguments: Any) -> Tensor:
        result = op(*arguments.values())
        for operand in arguments.values():
            if isinstance(operand, Tensor) and operand.is_floating_point():
                result = torch.where(operand != operand, operand, result)
        return result

    return lowering


LOWERINGS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], _clamp),
    **{name: _keeping_nan(getattr(torch.ops.aten, name)) for name in ("maximum", "minimum", "softshrink", "threshold")},
    "celu": lambda self, alpha: elu(self, alpha, input_scale=1 / alpha),
    "div": divide,
    "elu": elu,
    "floor_divide": functools.partial(divide, rounding_mode="floor"),
    "hardswish": _hardswish,
    "hardtanh": _hardtanh,
    "isneginf": functools.partial(_is_infinity, -math.inf),
    "isposinf": functools.partial(_is_infinity, math.inf),
    "linalg_cross": _cross,
    "logit": _logit,
    "nan_to_num": _nan_to_num,
    "pow": _pow,
    "remainder": _remainder,
    "xlogy": lambda self, other: torch.xlogy(self, _tensor(other, self)),
    # torch-xla shifts by multiplying and dividing, which rounds negative and large numbers wrongly.
    "__lshift__": lambda self, other: torch.bitwise_left_shift(self, other),
    "__rshift__": lambda self, other: torch.bitwise_right_shift(self, other),
}
