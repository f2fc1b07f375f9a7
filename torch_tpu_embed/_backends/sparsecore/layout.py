"""How the SparseCore ops want a stack stored, and how the host reads and writes it.

Each field is a buffer of its own, which holds `[cores, rows, width]` float32 values. Local row `r` is row
`r // cores` of core `r % cores`. The buffer's shape is `[lines, 128]`, since the TPU compiler would copy a table
of any other shape into plain row-major order on every step.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _xla
from torch_tpu_embed._backends import ops
from torch_tpu_embed._backends.buffers import Buffer, settle
from torch_tpu_embed._backends.packing import LANES
from torch_tpu_embed._backends.sparsecore.csr import ALIGNMENT, round_up
from torch_tpu_embed._distributed.exchange import Exchange
from torch_tpu_embed._plan import NO_ROW, WEIGHT, Stack
from torch_tpu_embed._xla import Op

_TILE = 8 * LANES
_WHOLE_LINES = LANES // ALIGNMENT  # so many rows of any padded width end at the end of a line


class Layout:
    def __init__(self, stack: Stack, exchange: Exchange, device: torch.device, cores: int, block_rows: int) -> None:
        self._stack, self._exchange, self._device, self._cores = stack, exchange, device, cores
        self.width = round_up(stack.dim, ALIGNMENT)
        self._grain = _WHOLE_LINES * cores
        # Every block is moved as a window of one size, so that all share one compiled program.
        self._window = round_up(block_rows, self._grain) + self._grain
        self.buffers: dict[str, Buffer] = {}

    @property
    def field_bytes(self) -> int:
        return 4 * self.width * round_up(self._stack.row_map.rows, self._grain)

    def allocate(self, abstract: bool) -> None:
        lines, unit = self.field_bytes // (4 * LANES), math.lcm(self._grain * self.width, _TILE) // _TILE
        for name in self._stack.fields:
            like = self.buffers.get(WEIGHT)
            self.buffers[name] = Buffer(
                lines, LANES, torch.float32, self._exchange, self._device, abstract, unit=unit, like=like
            )

    def read(self, start: int, stop: int, names: Sequence[str]) -> dict[str, Tensor]:
        settle(self.buffers.values())
        windows = self._trace_read(start, names)
        _xla.sync()
        skip, blocks = start % self._grain, {}
        for name, window in windows.items():
            by_core = window.cpu().view(self._exchange.parts, self._cores, -1, self.width)
            blocks[name] = by_core.transpose(1, 2).flatten(1, 2)[:, skip : skip + stop - start, : self._stack.dim]
        return blocks

    def _trace_read(self, start: int, names: Sequence[str]) -> dict[str, Tensor]:
        lines = self._lines(start)
        return {name: self._exchange.replicate(ops.take(self.buffers[name].local(), lines)[0]) for name in names}

    def write(self, start: int, values: Mapping[str, Tensor]) -> None:
        settle(self.buffers.values())
        self._trace_write(start, values)
        _xla.sync()

    def _trace_write(self, start: int, values: Mapping[str, Tensor]) -> None:
        lines, skip, parts = self._lines(start), start % self._grain, self._exchange.parts
        for name, block in values.items():
            window = np.full((parts, self._window, self.width), self._stack.fields[name].initial, np.float32)
            given, rows = np.zeros(window.shape, bool), slice(skip, skip + block.shape[1])
            torch.from_numpy(window)[:, rows, : self._stack.dim] = block
            given[:, rows] = True
            operands = self._exchange.upload([self._as_lines(given), self._as_lines(window)], self._device)
            self.buffers[name].replace(_write_lines(self.buffers[name].local(), lines, *operands)[0])

    def _as_lines(self, window: np.ndarray) -> np.ndarray:
        by_core = window.reshape(len(window), -1, self._cores, self.width).swapaxes(1, 2)
        return by_core.reshape(len(window), -1, LANES)

    def _lines(self, start: int) -> Tensor:
        """The lines of the window that holds local rows from `start` on, core after core."""
        core_lines = self.buffers[WEIGHT].tensor.shape[0] // self._exchange.parts // self._cores
        first = (start - start % self._grain) // self._cores * self.width // LANES
        own = first + np.arange(self._window // self._cores * self.width // LANES)
        lines = np.where(own < core_lines, own + core_lines * np.arange(self._cores)[:, None], NO_ROW)
        tiled = np.tile(lines.astype(np.int32).ravel(), (self._exchange.parts, 1))
        return self._exchange.upload([tiled], self._device)[0]

    def rows(self, start: int, stop: int) -> Tensor:
        """The weights of a lone chip's local rows, on the device."""
        first, last = start // self._cores, (stop - 1) // self._cores
        by_core = self.buffers[WEIGHT].tensor.view(self._cores, -1, self.width)[:, first : last + 1]
        skip = start % self._cores
        return by_core.transpose(0, 1).flatten(0, 1)[skip : skip + stop - start, : self._stack.dim].clone()


@_xla.kernel
def _write_lines(buffer: Op, lines: Op, given: Op, values: Op) -> Op:
    merged = given.select(values, ops.gather(buffer, lines))
    return ops.scatter(buffer, lines, merged, lambda _, new: new, ascending=False)
