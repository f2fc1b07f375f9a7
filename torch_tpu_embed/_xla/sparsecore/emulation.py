"""The two SparseCore ops in ordinary XLA ops, on the same buffers and the same table layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tpu_embed._plan import NO_ROW
from torch_tpu_embed._xla import adapter, ops
from torch_tpu_embed._xla.adapter import Op
from torch_tpu_embed._xla.ops import constant, iota, sizes
from torch_tpu_embed._xla.sparsecore.csr import ALIGNMENT, Grid, Limits
from torch_tpu_embed._xla.sparsecore.ops import CoreOps


class Emulation(CoreOps):
    def lookup(self, csr: Sequence[Tensor], limits: Limits, table: Tensor, samples: int) -> Tensor:
        rows, bags, gains = self._unpack(csr, limits, table, samples)
        (values,) = _read(self.exchange.all_to_all(rows), table, width=self.width)
        zeros = torch.zeros(self.grid.cores * samples, self.width, dtype=torch.float32, device=table.device)
        return ops.add_rows(zeros, bags, self.exchange.all_to_all(values) * gains.unsqueeze(1))[0]

    def update(
        self, csr: Sequence[Tensor], limits: Limits, gradient: Tensor, rate: Tensor, tables: Sequence[Tensor]
    ) -> list[Tensor]:
        rows, sums = self.row_gradients(csr, limits, gradient, tables[0])
        *slots, weights = _read(rows, *reversed(tables), width=self.width)
        weights, new_slots = self.formula.step(weights, tuple(reversed(slots)), sums, rate.unsqueeze(1))
        return _write(rows, weights, *new_slots, *reversed(tables))

    def row_gradients(self, csr: Sequence[Tensor], limits: Limits, gradient: Tensor, table: Tensor) -> list[Tensor]:
        """This chip's distinct rows of `table`, padded with `NO_ROW`, and the sum of each one's gradients."""
        rows, bags, gains = self._unpack(csr, limits, table, gradient.shape[0] // self.grid.cores)
        values = ops.take(gradient, bags)[0] * gains.unsqueeze(1)
        rows, values = self.exchange.all_to_all(rows), self.exchange.all_to_all(values)
        return ops.sum_by_row(rows, values, count=self.grid.size * self.grid.cores * limits.distinct)

    def _unpack(self, csr: Sequence[Tensor], limits: Limits, table: Tensor, samples: int) -> list[Tensor]:
        core_rows = table.numel() // self.width // self.grid.cores
        return _unpack(*csr, grid=self.grid, ids=limits.ids, core_rows=core_rows, core_samples=samples)


@adapter.kernel
def _unpack(
    pointers: Op, rows: Op, samples: Op, gains: Op, *, grid: Grid, ids: int, core_rows: int, core_samples: int
) -> list[Op]:
    """`ids` positions for each partition, by owning core: the row on its chip, the bag on this one, and the gain.

    Only the pointers say where entries are. An empty position has `NO_ROW` for its row and its bag.
    """
    shape, count = (grid.size, grid.cores, ids), grid.size * grid.cores * ids

    def number(value: int) -> Op:
        return constant(pointers, value)

    ends = pointers.reshape((grid.cores, sizes(pointers)[0] // grid.cores)).slice_in_dim(0, grid.size, 1)
    previous = ends.pad(number(0), ((0, 0, 0), (1, -1, 0)))
    starts = (previous + number(ALIGNMENT - 1)) & number(-ALIGNMENT)
    starts, ends = (edge.transpose((1, 0)).broadcast_in_dim(shape, (0, 1)) for edge in (starts, ends))
    owner, asker, position = iota(pointers, shape, 0), iota(pointers, shape, 1), starts + iota(pointers, shape, 2)

    live = (position < ends).reshape((count,))
    entries = (asker * number(sizes(rows)[0] // grid.cores) + position).reshape((count,))
    chip_rows = ops.gather(rows, entries) + (owner % number(grid.cores) * number(core_rows)).reshape((count,))
    bags = ops.gather(samples, entries) + (asker * number(core_samples)).reshape((count,))
    nowhere = constant(pointers, NO_ROW, (count,))
    return [live.select(chip_rows, nowhere), live.select(bags, nowhere), ops.gather(gains, entries)]


def _as_rows(table: Op, width: int) -> Op:
    lines, lanes = sizes(table)
    return table.reshape((lines * lanes // width, width))


@adapter.kernel
def _read(rows: Op, *tables: Op, width: int) -> list[Op]:
    return [ops.gather(_as_rows(table, width), rows) for table in tables]


@adapter.kernel
def _write(rows: Op, *operands: Op) -> list[Op]:
    """`operands` are each table's new rows, and then the tables in reverse."""
    values, tables = operands[: len(operands) // 2], operands[len(operands) // 2 :][::-1]
    return [
        ops.scatter(_as_rows(table, sizes(new)[1]), rows, new, lambda _, b: b, ascending=True).reshape(sizes(table))
        for table, new in zip(tables, values)
    ]
