"""Device memory that XLA updates in place."""

import functools
import itertools
import math
import operator
import threading
import weakref
from collections import deque

import torch
from torch import Tensor

from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import ceil_div
from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.packing import LANES
from torch_tpu_embed._xla.runtime import XlaRuntime

_TILE_LINES = 8
_TILE_BYTES = 4 * _TILE_LINES * LANES

# Copying a buffer under the first size costs too little to pad it for. One from the second on is never left to chance.
_SMALL_BYTES, _LARGE_BYTES = 1 << 20, 16 << 20

# A write is ordered after this many of the latest reads. A loop that never syncs would otherwise keep them all.
_REMEMBERED_READS = 32

_owners: "weakref.WeakValueDictionary[tuple[torch.device, int], object]" = weakref.WeakValueDictionary()
_owners_lock = threading.Lock()


class Buffer:
    """At least `lines` lines on each shard, of a byte size that nothing else in the graph has.

    torch-xla donates buffers without saying to which output, and the compiler pairs them by size. When two of
    one size are crossed, both are copied on every step. So each buffer takes a prime number of tiles, as
    dense weights seldom do, and one that no other live buffer has.
    """

    def __init__(
        self,
        lines: int,
        lanes: int,
        dtype: torch.dtype,
        exchange: Exchange,
        *,
        unit: int = 1,
        like: "Buffer | None" = None,
    ) -> None:
        """The number of tiles is a multiple of `unit`.

        A buffer `like` another takes its size instead. The two are then paired correctly only if every graph
        reads and writes them in one order.
        """
        assert isinstance(exchange.runtime, XlaRuntime)
        self._exchange, self._runtime = exchange, exchange.runtime
        self._read_tokens: deque[Tensor] = deque(maxlen=_REMEMBERED_READS)
        if like is None:
            units = self._claim_units(ceil_div(lines, _TILE_LINES * unit), _TILE_BYTES * unit * lanes // LANES)
            shape = (exchange.parts * units * unit * _TILE_LINES, lanes)
        else:
            shape = (like.tensor.shape[0], lanes)
        self.tensor: Tensor = self._runtime.allocate(shape, dtype, exchange.distribute)

    def _claim_units(self, needed: int, unit_bytes: int) -> int:
        """A size of this buffer's own, at most half over what is needed, unless the buffer is large."""
        if needed * unit_bytes < _SMALL_BYTES:
            return needed
        near = range(needed + 1, needed + needed // 2 + 1)
        far = itertools.count(near.stop) if needed * unit_bytes >= _LARGE_BYTES else ()
        with _owners_lock:
            for units in itertools.chain(filter(_is_prime, near), near, far):
                if (size := (self._runtime.device, units * unit_bytes)) not in _owners:
                    # Processes that run one program must choose the same sizes, whenever each collects its garbage.
                    _owners[size] = Buffer if adapter.shares_programs() else self
                    return units
        return needed

    def local(self) -> Tensor:
        return self._exchange.to_local(self.tensor)

    # A token is a local int32 `[1]` zero that XLA cannot know without some reads. An op whose index depends on one
    # comes after them. Without that, XLA may find a read unordered with a write, and copy the buffer to keep both.

    def blank_token(self) -> Tensor:
        """A token that depends on nothing, so that a read's graph holds no earlier read."""
        return torch.zeros(1, dtype=torch.int32, device=self._runtime.device)

    def note_read(self, token: Tensor) -> None:
        if self._read_tokens and not self._runtime.is_pending(self._read_tokens[-1]):
            self._read_tokens.clear()
        self._read_tokens.append(self._exchange.to_global(token))

    def take_token(self) -> Tensor:
        """A token that depends on the reads in the pending graph, which are then forgotten."""
        tokens = [self._exchange.to_local(token) for token in self._read_tokens if self._runtime.is_pending(token)]
        self._read_tokens.clear()
        return functools.reduce(operator.or_, tokens) if tokens else self.blank_token()

    def replace(self, local: Tensor) -> None:
        """Copying into the same tensor is what makes torch-xla donate its memory."""
        self.tensor.copy_(self._exchange.to_global(local))
        self._read_tokens.clear()


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))
