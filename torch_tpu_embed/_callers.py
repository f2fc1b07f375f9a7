"""Finds the code that called the library, so that a warning names the user's line."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType

PACKAGE = __name__.partition(".")[0]


def warn(message: str) -> None:
    """Warns at the nearest line that is neither this library's nor torch's, whose wrappers vary in depth."""
    packages = [package_of(frame) for frame in frames()]
    outside = (depth for depth, package in enumerate(packages, 1) if package not in (PACKAGE, "torch"))
    warnings.warn(message, stacklevel=next(outside, 1))


def frames() -> Iterator[FrameType]:
    """The caller's frame, and then those that led to it."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
