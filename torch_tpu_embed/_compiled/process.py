"""When this process imported the package, and whether it is a fork of another."""

import multiprocessing
import os
import time
from pathlib import Path

IMPORTED_AT = time.time()

_STATUS = Path("/proc/self/stat")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def _started_as_a_fork() -> bool:
    """Whether the fork came before this import. Some sandboxes report no flags, so `multiprocessing` is asked too."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) != "spawn":
        return True
    try:
        flags = int(_STATUS.read_bytes().rpartition(b")")[2].split()[6])  # the ninth field, after the name in brackets
    except OSError:
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC)


_original = set() if _started_as_a_fork() else {os.getpid()}
# The id reveals a fork that skips Python's hooks, and the hook reveals a descendant that gets the same id.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_original.clear)


def is_forked() -> bool:
    """In a fork, OpenMP would wait for ever for the threads that ran torch's ops in the parent."""
    return os.getpid() not in _original
