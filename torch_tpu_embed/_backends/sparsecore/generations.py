"""The TPUs that have SparseCores, and the sizes that their compiler accepts."""

from typing import NamedTuple

MAX_IDS = 1 << 20  # in a partition
MAX_SAMPLES = 1 << 16  # on a core
MAX_FIELD_BYTES = 15 << 30  # on a chip


class Generation(NamedTuple):
    name: str
    cores: int
    narrow_distinct: int

    def max_distinct(self, width: int) -> int:
        """The most distinct rows in a partition. They must fit into a core's scratch memory."""
        return self.narrow_distinct * 128 // max(width, 128) // 8 * 8


V5P, V6E = Generation("v5p", 4, 8192), Generation("v6e", 2, 4096)


def generation_named(name: str) -> Generation:
    for generation in (V5P, V6E):
        if generation.name == name:
            return generation
    raise ValueError(f"backend='sparsecore' needs the SparseCores of a v5p or v6e TPU, not {name}. Use backend='auto'.")
