"""Device memory that XLA updates in place."""

import itertools
import math
import threading
import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from torch_tpu_embed import _xla
from torch_tpu_embed._backends.packing import LANES, Packing, read_fields, write_fields
from torch_tpu_embed._distributed.exchange import Exchange
from torch_tpu_embed._plan import ceil_div

_TILE_LINES = 8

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
        device: torch.device,
        abstract: bool,
        *,
        unit: int = 1,
        like: "Buffer | None" = None,
    ) -> None:
        """The number of tiles is a prime times `unit`. A buffer `like` another takes its size instead; the two are
        then paired correctly only if every graph reads and writes them in one order."""
        self._exchange = exchange
        self._token: Tensor | None = None
        self._tiles: int = like._tiles if like else self._claim_tiles(lines, lanes, unit, device)
        shape = (exchange.parts * self._tiles * _TILE_LINES, lanes)
        if abstract:
            self.tensor = exchange.distribute(_xla.placeholder(shape, dtype).view(shape))
        else:
            self.tensor = exchange.distribute(torch.zeros(shape, dtype=dtype, device=device))
            _xla.sync()

    def _claim_tiles(self, lines: int, lanes: int, unit: int, device: torch.device) -> int:
        with _owners_lock:
            tiles = next(
                prime * unit
                for prime in itertools.count(max(ceil_div(lines, _TILE_LINES * unit) + 1, 5))
                if all(prime % factor for factor in range(2, math.isqrt(prime) + 1))
                and (device, prime * unit * lanes // LANES) not in _owners
            )
            # Processes that run one program must choose the same sizes, whenever each collects its garbage.
            _owners[device, tiles * lanes // LANES] = Buffer if _xla.shares_programs() else self
        return tiles

    def local(self) -> Tensor:
        return self._exchange.local(self.tensor)

    def token(self) -> Tensor:
        """A local int32 `[1]` zero that depends on every read of this buffer in the pending graph."""
        if self._token is None or not _xla.is_pending(self._token):
            return torch.zeros(1, dtype=torch.int32, device=self.tensor.device)
        return self._exchange.local(self._token)

    def note_read(self, token: Tensor) -> None:
        self._token = self._exchange.joined(token)

    def replace(self, local: Tensor) -> None:
        """Copying into the same tensor is what makes torch-xla donate its memory."""
        self.tensor.copy_(self._exchange.joined(local))
        self._token = None


def settle(buffers: Iterable[Buffer]) -> None:
    """Runs a pending step by itself, so that its graph is the one that every other step uses."""
    if any(_xla.is_pending(buffer.tensor) for buffer in buffers):
        _xla.sync()


class PackedBuffer(Buffer):
    """The fields of one `Packing`, for every local row."""

    def __init__(self, packing: Packing, rows: int, exchange: Exchange, device: torch.device, abstract: bool) -> None:
        lines = ceil_div(rows, packing.records_per_line)
        super().__init__(lines, packing.line_lanes, torch.int32, exchange, device, abstract)
        self.packing = packing
        self.names = [field.name for field in packing.fields]

    def read(self, rows: Tensor) -> dict[str, Tensor]:
        *fields, token = read_fields(self.local(), rows, self.token(), packing=self.packing)
        self.note_read(token)
        return dict(zip(self.names, fields))

    def write(self, rows: Tensor, values: Mapping[str, Tensor], live: Tensor | None = None) -> None:
        if names := tuple(name for name in self.names if name in values):
            operands = [*(values[name] for name in names), *([] if live is None else [live])]
            (updated,) = write_fields(
                self.local(),
                rows,
                self.token(),
                *operands,
                packing=self.packing,
                names=names,
                masked=live is not None,
            )
            self.replace(updated)
