"""Spreads calls of kernels over as many threads as torch uses.

Numba's own threads are not used: none of its layers is both always installed and safe after a fork.
"""

import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Task = TypeVar("Task")

_MOST_THREADS = 256


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has a pool of its own."""
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="torch_tpu_embed")


def count() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


def run(function: Callable[[Task], object], tasks: Sequence[Task], at_once: int | None = None) -> None:
    """Calls `function` on every task, in any order and at the same time. When it ends, no call is running.

    The calling thread works too, so a helper that is slow to wake delays nothing. `at_once` is by default `count()`.
    """
    waiting = deque(tasks)

    def work() -> None:
        while waiting:
            try:
                task = waiting.popleft()
            except IndexError:  # Another thread took the last one.
                return
            function(task)

    helpers = []
    try:
        for _ in range(min(at_once or count(), len(tasks)) - 1):
            try:
                helpers.append(_pool(os.getpid()).submit(work))
            except RuntimeError:  # The interpreter is shutting down, or has no more threads.
                break
        work()
    finally:
        waiting.clear()
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
