"""Warnings that are given once, at the line of the user or the tool that caused them."""

from collections.abc import Iterable

from torch.optim import Optimizer

from torch_tpu_embed._callers import PACKAGE, frames, package_of, warn
from torch_tpu_embed._torch_compat import WRAPPER_MODULES


class Notices:
    """Remembers the topics that have been warned about. The tables of one `EmbeddingOptimizer` share one."""

    def __init__(self, groups: Iterable[object] = ()) -> None:
        """`groups` are the tables' own parameter groups."""
        self._groups = frozenset(map(id, groups))
        self._given: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._given:
            warn(message)
            self._given.add(topic)  # Where warnings are errors, the next use raises again.

    def is_in_other_optimizer(self) -> bool:
        """Whether the caller is the `step` of an optimizer that holds a handle only as one of the model's parameters.

        Such an optimizer steps the empty handles too, which is harmless. Its hooks would say when, but only the global
        ones reach an optimizer that the library was never given, and those slow down all others. A closure is the
        user's code, and a subclass or a wrapper of the `EmbeddingOptimizer` means to reach the tables.
        """
        inner = set()
        for frame in frames():
            if frame.f_code.co_name == "step" and isinstance(optimizer := frame.f_locals.get("self"), Optimizer):
                if package_of(frame) == PACKAGE or getattr(frame.f_locals.get("closure"), "__code__", None) in inner:
                    return False
                return self._groups.isdisjoint(map(id, getattr(optimizer, "param_groups", ())))
            inner.add(frame.f_code)
        return False


def is_called_by_torch() -> bool:
    """Whether the nearest caller outside this library is torch itself."""
    return calling_module().partition(".")[0] == "torch"


def calling_module() -> str:
    """The name of the module of the nearest caller outside this library."""
    modules = (str(frame.f_globals.get("__name__")) for frame in frames() if package_of(frame) != PACKAGE)
    return next((name for name in modules if name not in WRAPPER_MODULES), "")


def is_inside(package: str) -> bool:
    """Whether any caller is in `package`."""
    return any(str(frame.f_globals.get("__name__")).startswith(package) for frame in frames())
