"""Static sizes for data of changing size."""

import math
from collections.abc import Mapping, Sequence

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


class Capacity:
    """The sizes that one kind of lookup is padded to. They only grow.

    Training has sizes of its own, so that large evaluation batches do not slow it down.
    """

    def __init__(self, by_training: Mapping[bool, Sizes] | None = None) -> None:
        self.by_training = dict(by_training or {})
        self.latest: Sizes = ()  # what `grow` last returned
        self.growths = 0  # how often sizes that were in use have been replaced

    def grow(self, needs: Sequence[int], training: bool) -> Sizes:
        """The sizes, once they hold `needs`."""
        old = self.by_training.get(training, ())
        sizes = self.latest = self.by_training[training] = grown(old, needs)
        if old and sizes != old:
            self.growths += 1
        return sizes
