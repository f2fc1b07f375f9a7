"""Static sizes for data of changing size."""

import math
from collections.abc import Sequence

from torch_tpu_embed._plan import ceil_div

Sizes = tuple[int, ...]


def with_headroom(need: int) -> int:
    """Room for the batches that follow one of size `need`.

    A sum of independent bag lengths varies with its square root, so small batches get more in proportion.
    """
    return ceil_div(need + need // 32 + 16 * math.isqrt(need) + 64, 128) * 128


def grown(capacity: Sizes, needs: Sequence[int]) -> Sizes:
    """`capacity` if it holds `needs`, and otherwise one that does and is smaller in nothing.

    All sizes gain headroom together, so that one compile serves. A size that overflows gains at least a
    quarter, so that a run whose batches keep growing compiles a logarithmic number of times.
    """
    if not capacity:
        return tuple(with_headroom(need) for need in needs)
    if all(need <= size for need, size in zip(needs, capacity)):
        return capacity
    return tuple(
        max(size, with_headroom(need if need <= size else max(need, size + size // 4)))
        for need, size in zip(needs, capacity)
    )
