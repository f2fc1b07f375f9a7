"""Finds the code that called the library, so that a warning names the user's line."""

import sys
import traceback
import warnings

_PACKAGE = __name__.partition(".")[0]


def warn(message: str) -> None:
    """Warns at the nearest line that is neither this library's nor torch's, whose wrappers vary in depth."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (depth for depth, name in enumerate(modules, 1) if name.partition(".")[0] not in (_PACKAGE, "torch"))
    warnings.warn(message, stacklevel=next(outside, 1))


class Notices:
    """Gives one warning for each topic."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._given:
            warn(message)
            self._given.add(topic)  # Where warnings are errors, the next use raises again.
