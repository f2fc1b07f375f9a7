"""`empty`: arrays whose memory is used again once nothing refers to it.

The C allocator hands large blocks back to the system, and faulting their pages in again on every step takes
longer than the arithmetic.
"""

import math
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE = 64

_SMALLEST_BLOCK = 1 << 17  # The C allocator keeps smaller ones itself.
_MOST_IDLE_BYTES = 1 << 30


def aligned(size: int) -> np.ndarray:
    """New bytes that start on a cache line. NumPy asks for huge pages, with which random rows miss the TLB less."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `np.zeros`, starting on a cache line. Its pages take no memory until they are used."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


class _IdleBlocks:
    """A block can come back at any point of any thread, so nobody waits for the lock: they do without."""

    def __init__(self) -> None:
        self._by_size: dict[int, list[memoryview]] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> memoryview:
        if self._lock.acquire(blocking=False):
            try:
                if blocks := self._by_size.get(size):
                    self._bytes -= size
                    return blocks.pop()
            finally:
                self._lock.release()
        return aligned(size).data

    def give_back(self, block: memoryview) -> None:
        if len(block) <= _MOST_IDLE_BYTES // 2 and self._lock.acquire(blocking=False):
            try:
                if self._bytes + len(block) > _MOST_IDLE_BYTES:
                    self._by_size, self._bytes = {}, 0
                self._by_size.setdefault(len(block), []).append(block)
                self._bytes += len(block)
            finally:
                self._lock.release()


_idle = _IdleBlocks()
_lent: dict[int, tuple[object, memoryview]] = {}  # each weak reference to an array, with its block, by its identity


def _take_back(reference: object, lent: dict[int, Any] = _lent, idle: _IdleBlocks = _idle) -> None:
    """The defaults keep it working while the interpreter exits."""
    idle.give_back(lent.pop(id(reference))[1])


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `np.empty`."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if size < _SMALLEST_BLOCK:
        return np.empty(shape, dtype)
    step = 1 << (size.bit_length() - 3)  # Sizes that are near each other share blocks.
    block = _idle.take(-(-size // step) * step)
    # Every view of this array refers to it, so it is the last of them to go.
    array = np.frombuffer(block, dtype, count)
    reference = weakref.ref(array, _take_back)
    _lent[id(reference)] = reference, block
    return array.reshape(shape)
