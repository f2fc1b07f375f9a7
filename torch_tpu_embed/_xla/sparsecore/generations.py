"""The TPUs that have SparseCores, and the sizes that their compiler accepts.

Rows and samples share a core's scratch memory, so each limit leaves room for the others to be reached too.
"""

from typing import NamedTuple

MAX_DIM = 512
MAX_IDS = 1 << 15  # in a partition
MAX_SAMPLES = 1 << 16  # on a core
MAX_FIELD_BYTES = 15 << 30  # on a chip


class Generation(NamedTuple):
    name: str
    cores: int
    narrow_distinct: int  # `max_distinct` up to a width of 128

    def max_distinct(self, width: int) -> int:
        """The most distinct rows in a partition. They must fit into a core's scratch memory."""
        return self.narrow_distinct * 128 // max(width, 128) // 8 * 8


V5P, V6E = Generation("v5p", 4, 4096), Generation("v6e", 2, 2048)


def generation_named(name: str) -> Generation:
    for generation in (V5P, V6E):
        if generation.name == name:
            return generation
    raise ValueError(f"backend='sparsecore' needs the SparseCores of a v5p or v6e TPU, not {name}. Use backend='auto'.")
