"""`ChosenRows`: reads and writes rows that the caller names, at a cost that follows their number."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._core import transfer
from torch_tpu_embed._core.kernels import RowGradient
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._plan import NO_ROW


class ChosenRows:
    """Some rows of one table. Every rank must make one, each with its own ids, and then make the same calls.

    Values are `[len(ids), width]` on the host, in the order of the ids.
    """

    def __init__(self, table: TableRows, ids: np.ndarray) -> None:
        """`ids` are valid int64 row numbers, which may repeat. They are sent to the ranks that hold them."""
        self._stack, exchange = table.stack, table.stack.exchange
        self._ranks, row_map = exchange.ranks, table.stack.plan.row_map
        owners = ids % self._ranks.size
        self._by_owner = torch.from_numpy(np.argsort(owners, kind="stable"))
        self._sent_counts = np.bincount(owners, minlength=self._ranks.size).tolist()
        received = self._send(torch.from_numpy(ids))
        self._received_counts = [len(one) for one in received]
        self.own_ids = torch.cat(received).numpy()  # what all ranks have named of this process's rows

        shards, rows = row_map.locate(table.member, self.own_ids)
        addresses, inverse = np.unique((shards - exchange.first_shard) * row_map.rows + rows, return_inverse=True)
        parts, rows = np.divmod(addresses, row_map.rows)
        columns = np.arange(len(parts)) - np.searchsorted(parts, parts)
        # All ranks pad alike, so that they run the same programs.
        (longest,) = self._ranks.agree([int(columns.max(initial=-1)) + 1], None)
        self._rows = np.full((exchange.parts, longest), NO_ROW, np.int32)  # Each part's are distinct, and ascend.
        self._rows[parts, columns] = rows
        self._positions = torch.from_numpy((parts * longest + columns)[inverse])  # of `own_ids` in `_rows`

    def _send(self, values: Tensor) -> list[Tensor]:
        if self._ranks.size == 1:
            return [values]
        return self._ranks.all_to_all(values.index_select(0, self._by_owner).split(self._sent_counts))

    def _answer(self, by_part: Tensor) -> Tensor:
        """Takes the `[parts, n, width]` values of `_rows` back to the ranks that asked for them."""
        own = by_part.flatten(0, 1).index_select(0, self._positions)
        if self._ranks.size == 1:
            return own
        answers = torch.cat(self._ranks.all_to_all(own.split(self._received_counts)))
        return torch.empty_like(answers).index_copy_(0, self._by_owner, answers)

    def _blocks(self) -> Iterator[tuple[slice, int]]:
        """Runs of the columns of `_rows` that one transfer takes, each with the length to pad it to."""
        count, most = self._rows.shape[1], transfer.block_rows(self._stack)
        for start in range(0, count, most):
            yield slice(start, start + most), min(transfer.static_length(count), most)

    def read(self, name: str) -> Tensor:
        field = self._stack.plan.fields[name]
        by_part = torch.empty(*self._rows.shape, field.width, dtype=field.dtype, device="cpu")
        for block, length in self._blocks():
            by_part[:, block] = transfer.read_rows(self._stack, self._rows[:, block], [name], length)[name]
        return self._answer(by_part)

    def write(self, values: Mapping[str, Tensor]) -> None:
        """Sets the named fields. No id may have been named twice, by one rank or by two."""
        sources = torch.zeros(self._rows.size, dtype=torch.int64, device="cpu")  # Padding takes the first values.
        sources[self._positions] = torch.arange(len(self._positions), device="cpu")
        own = {name: torch.cat(self._send(rows.float())) for name, rows in values.items()}
        if not len(self.own_ids):
            own = {name: rows.new_zeros(1, rows.shape[1]) for name, rows in own.items()}
        for block, length in self._blocks():
            fields = {name: rows[sources.view(self._rows.shape)[:, block]] for name, rows in own.items()}
            transfer.write_rows(self._stack, self._rows[:, block], fields, length)

    def gradient(self, summed: RowGradient | None, fill: float) -> Tensor:
        """Reads a gradient whose rows are distinct, in float32 or wider. The rows that it lacks hold `fill`."""
        dtype = torch.float32 if summed is None else torch.promote_types(summed.values.dtype, torch.float32)
        by_part = torch.full((*self._rows.shape, self._stack.plan.dim), fill, dtype=dtype, device="cpu")
        if summed is not None and self._rows.size:
            self._copy_gradient(summed._replace(values=summed.values.to(dtype)), by_part)
        return self._answer(by_part)

    def _copy_gradient(self, gradient: RowGradient, by_part: Tensor) -> None:
        """Only the gradient's row numbers come to the host whole."""
        stack, parts = self._stack, len(self._rows)
        if not gradient.rows.shape[0]:
            return
        rows = stack.live_rows(gradient)
        stack.runtime.sync()
        positions = np.stack(list(map(_find, self._rows, rows.cpu().numpy().reshape(parts, -1))))
        for block, length in self._blocks():
            values = _trace_take(stack, gradient.values, positions[:, block].clip(0), length)
            stack.runtime.sync()
            found = torch.from_numpy(positions[:, block] >= 0)
            by_part[:, block][found] = values.cpu().view(parts, -1, stack.plan.dim)[:, : found.shape[1]][found]


def _find(wanted: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where each wanted row stands in `rows`, or -1."""
    order = np.argsort(rows, kind="stable")
    positions = order[np.searchsorted(rows, wanted, sorter=order).clip(max=len(rows) - 1)]
    return np.where(rows[positions] == wanted, positions, -1).astype(np.int32)


def _trace_take(stack: Stack, values: Tensor, positions: np.ndarray, length: int) -> Tensor:
    """A local tensor on a mesh must be gone by the sync, so this keeps its own inside a function."""
    (index,) = stack.exchange.upload([transfer.padded(stack, positions, 0, length)])
    return stack.exchange.replicate(stack.exchange.to_local(values).index_select(0, index))
