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
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._core.device_lock import device_lock
from torch_tpu_embed._exchange.base import ONE_PROCESS
from torch_tpu_embed._exchange.ranks import Ranks

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_RLock: Any = type(threading.RLock())
_TRY_TO_ACQUIRE = operator.methodcaller("acquire", False)
_LOOKUP_LOCK = operator.attrgetter("lookup_lock")
_table_locks: "weakref.WeakSet[TableLock]" = weakref.WeakSet()
_turns: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_turns_lock, _nested_wait = _RLock(), _RLock()


class TableLock:
    """Guards the tables of one module. A change takes both of its locks, so copies and lookups can run side by side.

    Attributes:
        copy_lock: Held while the tables are copied.
        lookup_lock: Held while a vocabulary is read, and while gradients are touched. It may be taken by itself.
        device_lock: That of the tables' device, if it is lazy. It is taken before the other two.
        partly_loaded: By a table's name, the fields that a load has begun to write and has not finished.
        repairs: By a table's name, what mends it if the change that is running is cut short. The next access calls it.
    """

    def __init__(self, device: torch.device, ranks: Ranks = ONE_PROCESS) -> None:
        self.move_to(device)
        self.group = ranks if ranks.size > 1 else None
        self.copy_lock, self.lookup_lock = _RLock(), _RLock()
        self.partly_loaded: dict[str, frozenset[str]] = {}
        self.repairs: dict[str, Callable[[], None]] = {}
        _table_locks.add(self)

    def move_to(self, device: torch.device) -> None:
        self.device_lock = device_lock(device)

    def look_up(self, work: Callable[[], T], *, reads_keys: bool, writes_rows: bool) -> T:
        """Runs a lookup, a search or a backward. Most need no lock, and can run on many threads at once."""
        if not (reads_keys or writes_rows or self.device_lock or self.group or self.partly_loaded):
            modes = _torch_compat.thread_modes()
            try:
                return work()
            except BaseException as error:
                _torch_compat.restore_thread_modes(modes, error)
                raise
        if _torch_compat.current_backward() is not None:  # It may run on one of torch's own threads.
            return LOOKUP.run([self], work)
        if self.device_lock:
            self.device_lock.claim()
        if self.group:
            self.group.begin_lookup()
        return (CHANGE if writes_rows else LOOKUP).run([self], work)

    def repair(self) -> None:
        with self.lookup_lock:
            for name, repair in list(self.repairs.items()):
                repair()
                del self.repairs[name]

    def require_loaded(self) -> None:
        """For readers that need no lock: it waits for a load that is running, and raises if one was cut short."""
        if self.partly_loaded:
            LOOKUP.run([self], lambda: None)


def locks_of_devices(tensors: Iterable[torch.Tensor]) -> list[TableLock]:
    """Locks that guard no table, but the lazy devices of dense tensors."""
    return [TableLock(device) for device in {tensor.device for tensor in tensors} if device_lock(device)]


@dataclass(frozen=True, eq=False)
class Access:
    """One way of using tables. A signal handler or a hook cannot start one that would disturb the one it is in."""

    name: str
    takes_copy_lock: bool = False
    takes_lookup_lock: bool = False

    def run(self, locks: Sequence[TableLock], work: Callable[..., T], *arguments: Any) -> T:
        """Waits for other threads to be done with the tables, and returns `work(*arguments)`."""
        self._check_can_start(locks)
        return self._hold(locks, locks, work, arguments, is_nested=_thread.running is not None)

    def reserve(self, locks: Sequence[TableLock], work: Callable[..., T], *arguments: Any) -> T:
        """As `run`, but it takes no lock yet. `work` does, through `run_reserved`."""
        self._check_can_start(locks)
        return self._hold(locks, (), work, arguments)

    def run_reserved(self, locks: Sequence[TableLock], work: Callable[..., T], *arguments: Any) -> T:
        return self._hold(locks, locks, work, arguments)

    def method(self, locks_of: Callable[[Any], Sequence[TableLock]]) -> Callable[[Method], Method]:
        """A decorator that passes each call to `run`. `locks_of` takes the first argument."""

        def decorate(method: Method) -> Method:
            @functools.wraps(method)
            def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
                return self.run(locks_of(first), functools.partial(method, first, *args, **kwargs))

            return cast(Method, call)

        return decorate

    def _check_can_start(self, locks: Sequence[TableLock]) -> None:
        running = _thread.running
        if running is None and any(map(_RLock._is_owned, map(_LOOKUP_LOCK, locks))):
            raise self._refusal("work on tables' gradients")
        while running is not None and self not in running.allowed:
            # A model with no tables may be a part of any other.
            if not locks or self is running.access is SAVE or _resources(locks) & _resources(running.locks):
                raise self._refusal(running.access.name)
            running = running.outer

    def _refusal(self, interrupted: str) -> RuntimeError:
        return RuntimeError(
            f"This thread is in the middle of {interrupted}, so {self.name} cannot start. Nothing was written. If this "
            "is a signal handler, only set a flag there, and save after the step. If it is a hook, move the call out."
        )

    def _hold(
        self,
        locks: Sequence[TableLock],
        taken: Sequence[TableLock],
        work: Callable[..., T],
        args: Any,
        *,
        is_nested: bool = False,
    ) -> T:
        outer, modes = _thread.running, _torch_compat.thread_modes()
        held: list[Any] = []
        devices, wanted = set(), []
        for lock in taken:
            if lock.device_lock and _torch_compat.current_backward() is None:
                devices.add(lock.device_lock)
            if self.takes_copy_lock:
                wanted.append(lock.copy_lock)
            if self.takes_lookup_lock:
                wanted.append(lock.lookup_lock)
        release = map(_RLock.release, held)
        try:
            _thread.running = _Running(self, locks, held, outer)
            for device in devices:
                device.acquire(held)
            _acquire_all(wanted, held, is_nested)
            for lock in taken:
                if lock.partly_loaded and self is not LOAD and not _is_hook_of_load(self, outer):
                    raise _partly_loaded(lock)
                if lock.repairs:
                    lock.repair()
            result = work(*args)
            for device in devices:
                device.note_activity()
            return result
        except BaseException as error:
            _torch_compat.restore_thread_modes(modes, error)
            raise
        finally:
            _thread.running = outer
            deque(release, 0)


COPY = Access("a copy of tables", takes_copy_lock=True)
LOOKUP = Access("a lookup", takes_lookup_lock=True)  # that gives out no rows; or a search, or clipping
CHANGE = Access("a step or another change to tables", takes_copy_lock=True, takes_lookup_lock=True)
WRITE = Access("a write by a torch op or optimizer", takes_copy_lock=True, takes_lookup_lock=True)
LOAD = Access("a load", takes_copy_lock=True, takes_lookup_lock=True)  # Only it may use partly loaded tables.
SAVE = Access("a save")  # It locks the tables only while it copies them.
ALL_BUT_SAVE = (COPY, LOOKUP, CHANGE, WRITE, LOAD)


class _Running(NamedTuple):
    access: Access
    locks: Sequence[TableLock]
    held: list[Any]  # the locks to release at its end
    outer: "_Running | None"
    allowed: Collection[Access] = ()  # what may start inside it, even on its own tables


class _ThisThread(threading.local):
    running: _Running | None = None


_thread = _ThisThread()


def _is_hook_of_load(access: Access, outer: _Running | None) -> bool:
    return outer is not None and outer.access is LOAD and access in outer.allowed


def _resources(locks: Sequence[TableLock]) -> set[object]:
    """What two accesses on one thread must not have in common."""
    return {one for lock in locks for one in (lock, lock.device_lock, lock.group) if one}


def _acquire_all(wanted: Sequence[Any], held: list[Any], is_nested: bool) -> None:
    """It lets go of the others while it waits for one, so that threads need not agree on an order.

    A nested access must keep the outer one's locks. A deadlock would take two such threads, so only one may wait.
    """
    first = len(held)
    held.extend(itertools.takewhile(_TRY_TO_ACQUIRE, wanted))
    while (count := len(held) - first) < len(wanted):
        deque(map(_RLock.release, map(held.pop, [-1] * count)), 0)
        wanted = [*wanted[count:], *wanted[:count]]
        if is_nested:
            held.extend(filter(_TRY_TO_ACQUIRE, [_nested_wait]))
            if len(held) == first:
                raise RuntimeError(
                    "Hooks or handlers on two threads each wait for tables that the other may hold. Run one at a time."
                )
        held.extend(filter(_RLock.acquire, wanted[:1]))
        if is_nested:
            deque(map(_RLock.release, map(held.pop, [first])), 0)
        held.extend(itertools.takewhile(_TRY_TO_ACQUIRE, wanted[1:]))


def allowing(accesses: Collection[Access], work: Callable[..., T], *arguments: Any) -> T:
    """Runs a part of the current access that calls users' hooks, at a point where they may use its tables."""
    running, used_threads = _thread.running, _torch_compat.uses_backward_threads()
    assert running is not None
    try:
        _thread.running = running._replace(allowed=accesses)
        _torch_compat.use_backward_threads(False)  # On another thread, a hook's backward would wait for this one.
        return work(*arguments)
    finally:
        _thread.running = running
        _torch_compat.use_backward_threads(used_threads)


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
    global _turns_lock, _nested_wait
    _turns_lock, _nested_wait = _RLock(), _RLock()
    _turns.clear()
    for lock in _table_locks:
        lock.copy_lock, lock.lookup_lock = _RLock(), _RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
