"""One moment's state: every reader and writer of tables runs through an `Access` of this module.

Ctrl-C can strike on entry to any Python function, a context manager's `__exit__` included, which would then never
release its lock. So an `Access` takes its work as a function, and C code alone takes and releases the locks.
A signal handler can run at the same points, so any other lock that a copy takes must be reentrant.
"""

import functools
import itertools
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._core.device_lock import device_lock

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_RLock: Any = type(threading.RLock())
_numbers = itertools.count()
_table_locks: "weakref.WeakSet[TableLock]" = weakref.WeakSet()
_turns: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_turns_lock = _RLock()


class TableLock:
    """Guards the tables of one module. A change takes both of its locks, so copies and lookups can run side by side.

    Attributes:
        copy_lock: Held while the tables are copied.
        lookup_lock: Held while a vocabulary is read, and while gradients are touched. It may be taken by itself.
        device_lock: That of the tables' device, if it is lazy. It is taken before the other two.
        partly_loaded: By a table's name, the fields that a load has begun to write and has not finished.
        repairs: By a table's name, what mends it if the change that is running is cut short. The next access calls it.
    """

    def __init__(self, device: torch.device) -> None:
        self.move_to(device)
        self.copy_lock, self.lookup_lock = _RLock(), _RLock()
        self.partly_loaded: dict[str, frozenset[str]] = {}
        self.repairs: dict[str, Callable[[], None]] = {}
        self.number = next(_numbers)
        _table_locks.add(self)

    def move_to(self, device: torch.device) -> None:
        self.device_lock = device_lock(device)

    def look_up(self, work: Callable[[], T], *, reads_keys: bool, admits_keys: bool) -> T:
        """Runs a lookup, a search or a backward. Most need no lock, and can run on many threads at once."""
        is_backward = _torch_compat.current_backward() is not None  # It may run on one of torch's own threads.
        if self.device_lock and not is_backward:
            self.device_lock.note_lookup()
        if reads_keys or self.device_lock or self.partly_loaded:
            return (CHANGE if admits_keys and not is_backward else LOOKUP).run([self], work)
        return work()

    def repair(self) -> None:
        with self.lookup_lock:
            for name, repair in list(self.repairs.items()):
                repair()
                del self.repairs[name]

    def require_loaded(self) -> None:
        """For readers that need no lock: it waits for a load that is running, and raises if one was cut short."""
        if self.partly_loaded:
            LOOKUP.run([self], lambda: None)


@dataclass(frozen=True, eq=False)
class Access:
    """One way of using tables. A thread is in one at a time, so a signal handler cannot start a second."""

    name: str
    takes_copy_lock: bool = False
    takes_lookup_lock: bool = False

    def run(self, locks: Sequence[TableLock], work: Callable[..., T], *arguments: Any) -> T:
        """Waits for other threads to be done with the tables, and returns `work(*arguments)`."""
        self.check_can_start(locks)
        return self.enter(locks, work, *arguments)

    def check_can_start(self, locks: Sequence[TableLock]) -> None:
        """Refuses to interrupt what this thread is doing. Only a save of other tables may interrupt a load."""
        running, is_held = _thread.running, any(map(_RLock._is_owned, map(_LOOKUP_LOCK, locks)))
        if running is None:
            if is_held:
                raise self._refusal("work on tables' gradients")
        elif self not in running.allowed and ((self, running.access) != (SAVE, LOAD) or is_held or not locks):
            raise self._refusal(running.access.name)

    def enter(self, locks: Sequence[TableLock], work: Callable[..., T], *arguments: Any) -> T:
        """`run` without its check, for an access that takes its locks in stages."""
        locks = sorted(locks, key=_NUMBER)  # One order for all threads, so that no two wait for each other.
        outer, had_gradients, held = _thread.running, torch.is_grad_enabled(), list[Any]()
        release = map(_RLock.release, held)
        try:
            _thread.running = _Running(self, held)
            for device in dict.fromkeys(filter(None, map(_DEVICE_LOCK, locks))):
                if _torch_compat.current_backward() is None:
                    device.acquire(held)
            if self.takes_copy_lock:
                held.extend(filter(_RLock.acquire, map(_COPY_LOCK, locks)))
            if self.takes_lookup_lock:
                held.extend(filter(_RLock.acquire, map(_LOOKUP_LOCK, locks)))
            for lock in locks:
                if lock.partly_loaded and LOAD not in (self, outer and outer.access):
                    raise _partly_loaded(lock)
                if lock.repairs:
                    lock.repair()
            return work(*arguments)
        except BaseException:
            torch.set_grad_enabled(had_gradients)  # The interruption may have struck `no_grad.__exit__`.
            raise
        finally:
            _thread.running = outer
            deque(release, 0)

    def method(self, locks_of: Callable[[Any], Sequence[TableLock]]) -> Callable[[Method], Method]:
        """A decorator that passes each call to `run`. `locks_of` takes the first argument."""

        def decorate(method: Method) -> Method:
            @functools.wraps(method)
            def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
                return self.run(locks_of(first), functools.partial(method, first, *args, **kwargs))

            return cast(Method, call)

        return decorate

    def _refusal(self, interrupted: str) -> RuntimeError:
        return RuntimeError(
            f"This thread is in the middle of {interrupted}, so it cannot start {self.name} from a signal handler or "
            "a hook. Nothing was written. Only set a flag there, and save after the step."
        )


COPY = Access("a copy of tables", takes_copy_lock=True)
LOOKUP = Access("a lookup", takes_lookup_lock=True)  # that gives out no rows; or a search, or clipping
CHANGE = Access("a step or another change to tables", takes_copy_lock=True, takes_lookup_lock=True)
LOAD = Access("a load", takes_copy_lock=True, takes_lookup_lock=True)  # Only it may use partly loaded tables.
SAVE = Access("a save")  # It locks the tables only while it copies them.

_NUMBER, _DEVICE_LOCK = operator.attrgetter("number"), operator.attrgetter("device_lock")
_COPY_LOCK, _LOOKUP_LOCK = operator.attrgetter("copy_lock"), operator.attrgetter("lookup_lock")


class _Running(NamedTuple):
    access: Access
    held: list[Any]  # the locks to release at its end
    allowed: Collection[Access] = ()  # what may start inside it


class _ThisThread(threading.local):
    running: _Running | None = None


_thread = _ThisThread()


def allowing(accesses: Collection[Access], work: Callable[..., T], *arguments: Any) -> T:
    """Runs a part of the current access that calls users' hooks, at a point where they may use the tables."""
    running = _thread.running
    assert running is not None
    try:
        _thread.running = running._replace(allowed=accesses)
        return work(*arguments)
    finally:
        _thread.running = running


def take_turn(resource: Hashable) -> None:
    """Waits until no other thread has `resource`, and keeps it until the current access ends."""
    assert _thread.running is not None
    with _turns_lock:
        turn = _turns.setdefault(resource, _RLock())
    _thread.running.held.extend(filter(_RLock.acquire, [turn]))


def _partly_loaded(lock: TableLock) -> RuntimeError:
    return RuntimeError(
        f"The tables {_checks.show(list(lock.partly_loaded))} are partly loaded, because an error or an interruption "
        "cut a load short. Load them again before you use or save them."
    )


def _release_in_child() -> None:
    """A forked child has no thread that would release these. To it, their changes were cut short."""
    global _turns_lock
    _turns_lock = _RLock()
    _turns.clear()
    for lock in _table_locks:
        lock.copy_lock, lock.lookup_lock = _RLock(), _RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
