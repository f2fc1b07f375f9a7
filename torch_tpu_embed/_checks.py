"""Checks on the scalar arguments that users declare."""

import math
import numbers
import reprlib


def show(value: object) -> str:
    """A bounded `repr`, for messages about values of unknown size."""
    return reprlib.repr(value)


def integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an int and must be >= {minimum}. Received: {show(value)}")
    return int(value)


def key(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not -(2**63) <= int(value) < 2**64:
        raise ValueError(f"{name} must be an int of at most 64 bits, signed or not. Received: {show(value)}")
    return int(value)


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number. Received: {show(value)}")
    return float(value)


def boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be a boolean. Received: {show(value)}")


def choice(name: str, value: object, options: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be in {options}. Received: {show(value)}")
