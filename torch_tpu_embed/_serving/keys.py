"""Finds the rows of keys in torch ops, which an exported program can hold."""

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed._keys import hashing

_LAST_KEY = 2**63 - 1


def hashed_rows(keys: Tensor, seed: int, size: int) -> Tensor:
    """As `hashing.hashed_rows`. torch has no unsigned arithmetic, but signed sums and products have the same bits."""
    z = (keys ^ hashing.as_key(int(hashing.salt_of(seed)[0]))) + hashing.as_key(hashing.INCREMENT)
    z = _fold(z, 30) * hashing.as_key(hashing.FIRST_FACTOR)
    z = _fold(_fold(z, 27) * hashing.as_key(hashing.SECOND_FACTOR), 31)
    return (z % size + (z < 0) * (2**64 % size)) % size


def _fold(z: Tensor, bits: int) -> Tensor:
    return z ^ ((z >> bits) & (2 ** (64 - bits) - 1))  # The mask removes the copies of the sign.


class KeyIndex(nn.Module):
    """A served vocabulary. Its buffers keep their shape, so that an exported program can take new ones.

    Attributes:
        keys: The keys, ascending, and then the largest int64 at least once, so that every search ends in range.
        rows: The row of each. After the keys it is `size`, the table's row of zeros.
    """

    keys: Tensor
    rows: Tensor

    def __init__(self, size: int, keys: np.ndarray, rows: np.ndarray) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("keys", torch.empty(size + 1, dtype=torch.int64, device="cpu"))
        self.register_buffer("rows", torch.empty(size + 1, dtype=torch.int64, device="cpu"))
        self._fill(torch.from_numpy(keys), torch.from_numpy(rows))

    def _fill(self, keys: Tensor, rows: Tensor) -> None:
        order = torch.from_numpy(np.argsort(keys.numpy(), kind="stable"))
        self.keys[: len(keys)], self.rows[: len(keys)] = keys[order], rows[order]
        self.keys[len(keys) :], self.rows[len(keys) :] = _LAST_KEY, self.size

    def forward(self, keys: Tensor) -> Tensor:
        """The row of each of flat int64 keys, or `size`."""
        places = torch.searchsorted(self.keys, keys.contiguous())
        return torch.where(self.keys.index_select(0, places) == keys, self.rows.index_select(0, places), self.size)

    def held(self) -> tuple[Tensor, Tensor]:
        """Host copies of the keys that have rows, and of those rows."""
        is_used = self.rows < self.size
        return self.keys[is_used].cpu(), self.rows[is_used].cpu()

    def insert(self, keys: Tensor, table: str) -> None:
        """Gives a free row to each of some distinct host keys that has none, or else changes nothing."""
        if not len(new := keys[self(keys.to(self.keys.device)).cpu() == self.size]):
            return
        (held, rows), is_free = self.held(), torch.ones(self.size, dtype=torch.bool, device="cpu")
        if len(held) + len(new) > self.size:
            raise ValueError(
                f"The served table {table!r} has {self.size - len(held)} free rows for {len(new)} new keys. First pass "
                "the keys that training has evicted to reset_rows."
            )
        is_free[rows] = False
        self._fill(torch.cat([held, new]), torch.cat([rows, is_free.nonzero()[: len(new), 0]]))

    def remove(self, keys: Tensor) -> None:
        held, rows = self.held()
        stays = ~torch.isin(held, keys)
        self._fill(held[stays], rows[stays])
