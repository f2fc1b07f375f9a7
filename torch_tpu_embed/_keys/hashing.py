"""The hashes of keys. Stored tables depend on them, so they never change."""

from typing import TypeVar

import numpy as np

Bits = TypeVar("Bits", np.ndarray, np.uint64)

INCREMENT, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def splitmix64(z: Bits) -> Bits:
    """Mixes unsigned 64-bit numbers, one to one. Kernels compile this same function for single numbers."""
    z = z + np.uint64(INCREMENT)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(FIRST_FACTOR)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(SECOND_FACTOR)
    return z ^ (z >> np.uint64(31))


def as_key(number: int) -> int:
    """The int64 that has the bits of a signed or unsigned 64-bit number."""
    return number - 2**64 if number >= 2**63 else number


def as_keys(integers: np.ndarray) -> np.ndarray:
    """`as_key` of each integer. The result may share the array's memory."""
    return integers.view(np.int64) if integers.dtype == np.uint64 else integers.astype(np.int64, copy=False)


def salt_of(seed: int) -> np.ndarray:
    return splitmix64(np.array([seed], np.uint64))


def hashed_rows(keys: np.ndarray, seed: int, size: int) -> np.ndarray:
    """The row of each int64 key in a `Hashed` table."""
    return (splitmix64(keys.view(np.uint64) ^ salt_of(seed)) % np.uint64(size)).view(np.int64)


def shard_of(keys: np.ndarray, shards: int) -> np.ndarray:
    """The shard that owns each int64 key of a `Vocabulary`."""
    return (splitmix64(keys.view(np.uint64)) % np.uint64(shards)).view(np.int64)
